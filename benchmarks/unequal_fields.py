"""Wheat sources of very unequal size and difficulty, for the study of domain penalisation.

    python benchmarks/unequal_fields.py $DG_KERAS_DATA/wheat_fields OUT    # writes OUT/manifest.csv

Two training fields stay as they are. Each of the other three keeps a few photos, which are made
dark, blurred and noisy. Every second photo of a test field is spoilt alike, as a domain of its own.
"""

import csv
import sys
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter

WHOLE_FIELDS = ("Arvalis_3", "ETHZ_1")
FEW_PHOTOS = 6
BRIGHTNESS, BLUR, NOISE = 0.3, 4, 8


def spoilt(picture: Image.Image, generator: np.random.Generator) -> Image.Image:
    pixels = BRIGHTNESS * np.asarray(picture.filter(ImageFilter.GaussianBlur(BLUR)))
    pixels += generator.normal(0, NOISE, pixels.shape)
    return Image.fromarray(pixels.round().clip(0, 255).astype(np.uint8))


def write_manifest(wheat: Path, out: Path) -> None:
    with (wheat / "manifest.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    generator, met, kept = np.random.default_rng(0), Counter[str](), []
    out.mkdir(parents=True)
    for row in rows:
        field, path = row["domain"], wheat / row["image_name"]
        met[field] += 1
        is_small = row["split"] == "train" and field not in WHOLE_FIELDS
        if is_small and met[field] > FEW_PHOTOS:
            continue
        if is_small or (row["split"] == "test" and met[field] % 2):
            name, field = f"{path.stem}.png", f"{field}_spoilt"
            spoilt(Image.open(path).convert("RGB"), generator).save(out / name)
        else:
            name = path.name
            (out / name).write_bytes(path.read_bytes())
        kept.append(row | {"image_name": name, "domain": field})
    with (out / "manifest.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(kept)


if __name__ == "__main__":
    write_manifest(*map(Path, sys.argv[1:]))
