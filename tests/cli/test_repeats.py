import shlex

import pytest
from absl import flags as absl_flags

from dg_keras import cli
from dg_keras.cli import repeats
from dg_keras.cli.train import config_from
from dg_keras.errors import UserError


def parsed(line):
    arguments = shlex.split(line)
    flags = cli.flags_of(arguments[0])
    flags(arguments)
    repeats.warn_of_disagreement(flags)
    return flags


@pytest.mark.parametrize(
    ("line", "name", "value"),
    [
        ("train --dataset a,b", "dataset", "a,b"),
        ("train --dataset a --dataset a", "dataset", "a"),
        ("check --dataset a --dataset=b --dataset c", "dataset", ["a", "b", "c"]),
        ("predict --images a --images b --images a", "images", ["a", "b"]),
        ("assess --images a,b", "images", "a,b"),
        ("train --unseen a,b --unseen 010 --unseen a", "unseen", ["a", "b", "010"]),
        ("evaluate --val_domains a --val_domains b", "val_domains", ["a", "b"]),
        ("check --domain_field site --domain_field date", "domain_field", "site,date"),
        ("predict --total_by site --total_by plot", "total_by", ["site", "plot"]),
        ("sweep --algos erm --algos dp", "algos", ["erm", "dp"]),
        ("sweep --split_scheme a --split_scheme b", "split_scheme", "a,b"),
        ("train --lr 1e-3 --lr 0.001 --set lr=1e-3 --set lr=0.0010", "lr", 0.001),
        (
            "train --unseen a --set unseen=[a] --set mldg.alpha=1 --set 'mldg={beta: 2}'",
            "unseen",
            ["a"],
        ),
        ("sweep --lr 0.5 --search 'lr=[1, 2]' --search lr=[1,2]", "lr", 0.5),
    ],
)
def test_lists_join_and_equal_values_agree(line, name, value, caplog):
    assert parsed(line)[name].value == value
    assert not caplog.messages


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("train --steps 1 --steps 2", "--steps"),
        ("train --tile --notile", "--tile"),
        ("train --split_scheme a --split_scheme b", "--split_scheme"),
        ("train --set alpha=1 --set alpha=2", "alpha"),
        ("train --set unseen=1.10 --set unseen=1.1", "unseen"),
        ("train --set mldg.alpha=1 --set 'mldg={alpha: 2}'", "mldg.alpha"),
        ("train --set lr=0.2 --lr 0.1", "lr"),
        ("train --config pacs --set preset=shapes", "preset"),
        ("sweep --search lr=[1] --search lr=[2]", "lr"),
    ],
)
def test_two_values_for_one_thing_are_warned_of_by_name(caplog, line, name):
    parsed(line)
    assert f"Warning: {name} is given twice" in caplog.text


def test_an_appended_flag_overrides():
    line = "train --steps 1 --steps 2 --set alpha=1 --set alpha=3 --set lr=0.2 --lr 0.1"
    config = config_from(parsed(line))
    assert (config.steps, config.settings["alpha"], config.lr) == (2, 3, 0.2)


@pytest.mark.parametrize(
    "line",
    [
        "predict --run a --run b",
        "predict --plots a --plots b",
        "assess --checked a --checked b",
        "evaluate --predictions a --predictions b",
        "export --format onnx --format litert",
        "train --config a --config b",
        "train --side_csv a --set side_csv=b",
    ],
)
def test_a_second_input_is_refused_and_not_dropped(line):
    with pytest.raises(UserError, match="is given twice"):
        parsed(line)


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_no_flag_drops_its_first_value_silently(command, caplog):
    for name, flag in ((name, cli.flags_of(command)[name]) for name in cli.flags_of(command)):
        if type(flag.parser) in (absl_flags.ArgumentParser, absl_flags.ListParser):
            try:
                kept = "first" in str(parsed(f"{command} --{name} first --{name} 2")[name].value)
            except UserError as error:
                assert f"--{name} is given twice" in str(error)
            else:
                assert kept != (f"--{name} is given twice" in caplog.text)
