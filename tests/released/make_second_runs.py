"""A program for the code of 0c16c73: it makes what that release stores, in the working folder.

The tests repeat its commands in a copy of that folder. The runs use the default recipes, on
stand-in backbones.
"""

import csv
import shutil
import sys
from pathlib import Path

import numpy as np
from PIL import Image

import dg_keras as dg
from dg_keras.cli import main
from tests.released import stand_ins

STEPS, LOGGED = 120, 10
BOXY = """from dg_keras.networks.detection.fcos import FCOS


class Boxy(FCOS):
    pass
"""

# A checkpoint at every step, so that the one before the last is kept.
_COMMON = f"--unseen=sketch --set=log_every={LOGGED} --set=checkpoint_seconds=0 --set=devices=1"
_DETECTOR = f"{_COMMON} --set=export=false --image_size=128"
_CLASSIFIER = f"{_COMMON} --dataset=data/colours --image_size=28"
TRAINING = {
    "detector": f"{_DETECTOR} --dataset=data/boxes/boxes.csv",
    "own_detector": f"{_DETECTOR} --dataset=data/boxes/boxes.csv --detector=data/boxy.py:Boxy"
    " --backbone=dinov2_small",
    "unsound": f"{_DETECTOR} --dataset=data/unsound/boxes.csv",
    "best": f"{_CLASSIFIER} --config=best",
}
DERIVING = {
    "ensemble": "combine sweep/erm-sketch-0 sweep/mldg-sketch-0",
    "average": "combine sweep/erm-sketch-0 sweep/erm-sketch-1 --how=average",
    "adapted_best": "adapt --run=best/run --dataset=data/site_colours",
    "adapted_detector": "adapt --run=detector/run --images=data/site --dataset=site/to_check.csv",
}
ASSESS = ["assess", "--run=detector/run", "--images=data/site"]


def train_command(kind, steps=STEPS):
    return ["train", *TRAINING[kind].split(), f"--steps={steps}", f"--out={kind}/run"]


def derive_command(kind):
    return [*DERIVING[kind].split(), f"--out={kind}/run"]


def sweep_command(steps=STEPS):
    design = ["--algos=erm,mldg", "--seeds=2", "--combine=ensemble", f"--steps={steps}"]
    return ["sweep", *_CLASSIFIER.split(), *design, "--out=sweep"]


def predict_command(kind, out):
    counts = "detector" in kind or kind == "unsound"
    images = "data/site" if counts else "data/colours/sketch"
    return ["predict", f"--run={kind}/run", f"--images={images}", f"--out={out}/found.csv"]


def _write_boxes(folder, examples, as_text=lambda box: box):
    """`examples` are pairs of a domain and an example."""
    rows = ["image_name,domain,BoxesString"]
    for number, (domain, example) in enumerate(examples):
        Path(folder, domain).mkdir(parents=True, exist_ok=True)
        Path(folder, domain, f"{number}.png").write_bytes(example.source)
        boxes = ";".join(" ".join(map(str, as_text(box))) for box in example.boxes)
        rows.append(f"{domain}/{number}.png,{domain},{boxes or 'no_box'}")
    Path(folder, "boxes.csv").write_text("\n".join(rows))


def _write_colours(folder, count, random, cast=0):
    for channel, name in enumerate(stand_ins.COLOURS):
        Path(folder, name).mkdir(parents=True)
        for number in range(count):
            pixels = random.integers(0, 130, (7, 7, 3)) + random.integers(0, 30, 3) + cast
            pixels[..., channel] += 30
            picture = Image.fromarray(np.uint8(pixels)).resize((28, 28))
            picture.save(Path(folder, name, f"{number}.png"))


def _write_data():
    """It gives the true count of each of the site's images."""
    shapes, random = dg.load_dataset("shapes_boxes"), np.random.default_rng(0)
    by_domain = {name: [e for e in shapes.examples if e.domain == name] for name in shapes.domains}
    chosen = [(domain, e) for domain, examples in by_domain.items() for e in examples[:10]]
    _write_boxes("data/boxes", chosen)
    # Its boxes are `x y w h`, and its test domain holds copies of training images.
    sources = [(domain, e) for domain, e in chosen if domain != "sketch"]
    copies = [("sketch", e) for _, e in sources[::3]]
    _write_boxes("data/unsound", sources + copies, lambda b: [*b[:2], *(b[2:] - b[:2])])
    Path("data/boxy.py").write_text(BOXY)
    for domain in ("cartoon", "painting", "sketch"):
        _write_colours(f"data/colours/{domain}", 10, random)
    _write_colours("data/site_colours/lamp", 8, random, cast=np.array([60, 0, 0]))
    Path("data/site").mkdir()
    for number, example in enumerate(site := by_domain["painting"][10:34]):
        Path(f"data/site/{number}.png").write_bytes(example.source)
    return {f"{number}.png": len(example.boxes) for number, example in enumerate(site)}


def _count_by_hand(counts):
    assert main([*ASSESS, "--out=site"]) == 0
    sheet = Path("site/to_check.csv")
    with sheet.open(newline="", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    with sheet.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(row | {"count": counts[row["image_name"]]} for row in rows)
    shutil.copy(sheet, "data/emailed.csv")
    assert main([*ASSESS, "--out=site", f"--checked={sheet}"]) == 0


def _make(everything):
    counts = _write_data()
    for kind in TRAINING if everything else ["detector"]:
        assert main(train_command(kind)) == 0
    if not everything:
        return
    assert main(sweep_command()) == 0
    _count_by_hand(counts)
    for kind in DERIVING:
        assert main(derive_command(kind)) == 0
    for kind in (*TRAINING, *DERIVING):
        assert main(predict_command(kind, f"expected/{kind}")) == 0
        assert main(["report", kind]) == 0
    assert main(["export", "--run=best/run", "--format=onnx"]) == 0


if __name__ == "__main__":
    with stand_ins.installed():
        _make(everything="--detector_only" not in sys.argv)
