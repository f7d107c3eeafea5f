import shlex

import pytest

from dg_keras.cli import COMMANDS
from dg_keras.errors import UserError
from tests.cli.calling import config_from


def parsed(line):
    name, *words = shlex.split(line)
    required = ["--run=a", "--images=a", "--out=a", "--dataset=a"]
    needed = [
        flag
        for flag in required
        if flag[2:-2] in COMMANDS[name].flags and not any(w.startswith(flag[:-2]) for w in words)
    ]
    return COMMANDS[name].parse([*needed, *words])


@pytest.mark.parametrize(
    ("line", "name", "value"),
    [
        ("train --dataset a,b", "dataset", "a,b"),
        ("train --dataset a --dataset a", "dataset", "a"),
        ("check --dataset a --dataset=b --dataset c", "dataset", ["a", "b", "c"]),
        ("predict --images a --images b --images a", "images", ["a", "b"]),
        ("assess --checked a --checked b", "checked", ["a", "b"]),
        ("assess --images a,b", "images", "a,b"),
        ("train --unseen a,b --unseen 010 --unseen a", "unseen", ["a", "b", "010"]),
        ("evaluate --val_domains a --val_domains b", "val_domains", ["a", "b"]),
        ("check --domain_field site --domain_field date", "domain_field", "site,date"),
        ("predict --total_by site --total_by plot", "total_by", ["site", "plot"]),
        ("sweep --algos erm --algos dp", "algos", ["erm", "dp"]),
        ("sweep --split_scheme a --split_scheme b", "split_scheme", "a,b"),
        ("train --steps 1 --steps 2", "steps", "2"),
        ("train --tile --notile", "tile", False),
        ("assess --margin 0.1 --margin 0.2", "margin", 0.2),
        ("sweep --search a=[1] --search b=[2]", "search", ["a=[1]", "b=[2]"]),
    ],
)
def test_lists_join_and_the_last_setting_holds(line, name, value):
    assert parsed(line)[name] == value


def test_an_appended_flag_overrides():
    line = "--steps 1 --steps 2 --set alpha=1 --set alpha=3 --set lr=0.2 --lr 0.1"
    config = config_from(*line.split())
    assert (config.steps, config.settings["alpha"], config.lr) == (2, 3, 0.2)


@pytest.mark.parametrize(
    "line",
    [
        "predict --run a --run b",
        "predict --plots a --plots b",
        "assess --plots a --plots b",
        "evaluate --predictions a --predictions b",
        "export --format onnx --format litert",
        "train --config a --config b",
    ],
)
def test_a_second_input_is_refused_and_not_dropped(line):
    with pytest.raises(UserError, match="is given twice"):
        parsed(line)


def test_set_does_not_drop_an_input_either():
    with pytest.raises(UserError, match="side_csv is given twice, as a and as b"):
        config_from("--side_csv=a", "--set=side_csv=b")
    assert config_from("--side_csv=010", "--set=side_csv=010").side_csv == "010"


def test_a_flag_takes_whatever_its_config_key_takes():
    config = config_from("--image_size=auto", "--lr=1e-3", "--steps=12", "--bands=3,2,1")
    assert (config.image_size, config.lr, config.steps) == ("auto", 0.001, 12)
    assert config.bands == (3, 2, 1)
