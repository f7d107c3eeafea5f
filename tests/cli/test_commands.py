import json
import subprocess
import sys

import pytest

from dg_keras.cli import COMMANDS, main
from tests.training.samples import write_features

WITHOUT_TENSORFLOW = """
import sys
from dg_keras.cli import COMMANDS, main

assert [main([name, "--help"]) for name in COMMANDS] == [0] * len(COMMANDS)
assert main(["check", "--dataset=boxes.csv"]) == 2
print("RESULT")
assert main(["evaluate", "--dataset=boxes.csv", "--predictions=found.csv", "--json"]) == 0
assert not {"tensorflow", "keras"} & sys.modules.keys()
"""


def test_help_check_and_scoring_need_neither_tensorflow_nor_images(tmp_path):
    (tmp_path / "boxes.csv").write_text(
        "image_name,BoxesString,domain\na.png,0 0 9 9;20 20 30 30,north\nb.png,no_box,south\n"
    )
    (tmp_path / "found.csv").write_text("image_name,label,score,x1,y1,x2,y2\na.png,x,0.9,0,0,9,9\n")
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_TENSORFLOW], cwd=tmp_path, text=True, capture_output=True
    )
    assert done.returncode == 0, done.stderr
    helps, scored = done.stdout.split("RESULT")
    assert all(f"dg-keras {name}" in helps for name in COMMANDS)
    test = json.loads(scored)["splits"]["test"]
    assert (test["mean"], test["worst"]) == (0.75, 0.5)
    assert "1 of 2 images are absent" in done.stderr


def test_train_prints_a_table_and_how_to_open_tensorboard(tmp_path, capsys):
    data = write_features(tmp_path / "data")
    flags = [
        "--dataset",
        str(data),
        "--unseen",
        "sketch",
        "--steps",
        "30",
        "--out",
        str(tmp_path / "run"),
    ]
    assert (
        main(["train", "--algo", "mldg", *flags, "--set", "mldg.beta=0.5", "--set", "alpha=1e-2"])
        == 0
    )
    printed = capsys.readouterr()
    results = json.loads((tmp_path / "run/results.json").read_text())
    (row,) = [line for line in printed.out.splitlines() if line.split()[:2] == ["test", "sketch"]]
    assert row.split() == ["test", "sketch", "24", f"{100 * results['splits']['test']['mean']:.1f}"]
    assert f"--logdir {tmp_path}/run/tensorboard" in printed.out
    assert "30/30" in printed.err
    assert "alpha: 0.01\n    beta: 0.5" in (tmp_path / "run/config.yaml").read_text()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("trian", "Did you mean 'train'"),
        ("train --unsen sketch", "Did you mean '--unseen'"),
        ("train --steps many", "steps cannot be 'many'"),
        ("train --dropout 0.1", "Give dropout as --set dropout=VALUE"),
        ("sweep --out a --seeds many", "--seeds"),
        ("evaluate --dataset a --predictions b --count_threshold 5", "from 0 to 1"),
        ("train --steps 0", "steps cannot be '0'"),
        ("train --unseen a b", "Unexpected argument 'b'"),
        ("train --set lr", "key=value"),
        ("train --config absent.yaml", "absent.yaml"),
        ("train --dataset shapes", "cartoon, neon, painting, sketch"),
        ("evaluate", "either --run"),
        ("evaluate --predictions a.csv", "--dataset"),
        ("evaluate --dataset a --predictions b --shifts", "--shifts goes with --run"),
        ("predict --run nowhere", "--images and --out"),
        ("export --run nowhere", "not a run folder"),
    ],
)
def test_a_mistake_exits_2_with_its_cause(arguments, cause, capsys):
    assert main(arguments.split()) == 2
    printed = capsys.readouterr()
    assert cause in printed.err
    assert not printed.out
