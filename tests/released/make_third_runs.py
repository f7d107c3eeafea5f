"""A program for the code of c1d5ffc, whose runs are of format 2 but record no presets.

It makes detectors and a sweep of them in the working folder, on stand-in backbones.
"""

from pathlib import Path

from dg_keras.cli import main
from tests.released import make_second_runs, stand_ins

STEPS = 40
_COMMON = (
    "--dataset=data/boxes/boxes.csv --unseen=sketch --image_size=128 --set=checkpoint_seconds=0 "
    "--set=devices=1 --set=export=false"
)
TRAINING = {
    "default": "",
    "named": "--config=detection_frozen",
    "own_file": "--config=data/mine.yaml",
}


def train_command(kind, steps=STEPS):
    flags = f"{_COMMON} {TRAINING[kind]}".split()
    return ["train", *flags, f"--steps={steps}", f"--out={kind}/run"]


def sweep_command():
    return ["sweep", *_COMMON.split(), "--algos=erm", "--seeds=2", "--steps=3", "--out=sweep"]


if __name__ == "__main__":
    with stand_ins.installed():
        make_second_runs._write_data()
        Path("data/mine.yaml").write_text("{preset: detection, backbone: small_cnn}")
        for kind in TRAINING:
            assert main(train_command(kind)) == 0
        assert main(sweep_command()) == 0
        predict = ["predict", "--run=default/run", "--images=data/site", "--threshold=0.01"]
        assert main([*predict, "--out=expected/found.csv"]) == 0
