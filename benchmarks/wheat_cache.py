"""The default detector's cache for WILDS's wheat, on stand-in images of its size and number.

    python benchmarks/wheat_cache.py FOLDER [--maps N] [FLAGS OF TRAIN]

It needs only WILDS's CSV files, in $DG_KERAS_DATA/globalwheat_v1.1. FOLDER gets the stand-ins, the
cache and the run. Training is stopped once all its maps are on disk, which is slow. With --maps it
is stopped after N, and their size is scaled to the run's exact count.
"""

import argparse
import csv
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import yaml
from PIL import Image

from dg_keras.data.named.wilds import WHEAT_SCHEMES, WILDS_FOLDER
from dg_keras.files import in_words

SIDE, BLOCKS = 1024, 16
PLANNED = re.compile(r".*' ([\d,]+) maps take .*")
SHOWN_KEYS = ("image_size", "views", "map_bits", "steps", "validate_every")
LEAST_MAP_BYTES = 100_000  # A smaller file holds a view's boxes.


def write_stand_ins(source: Path, target: Path) -> int:
    """Copy the annotations, and draw each image as its own pattern of coloured blocks."""
    (target / "images").mkdir(parents=True, exist_ok=True)
    names = set()
    for stem in WHEAT_SCHEMES["official"].values():
        with Path(shutil.copyfile(source / f"{stem}.csv", target / f"{stem}.csv")).open() as file:
            names |= {row["image_name"] for row in csv.DictReader(file)}
    for number, name in enumerate(sorted(names)):
        if not (path := target / "images" / name).exists():
            random = np.random.default_rng(number)
            blocks = Image.fromarray(random.integers(4, size=(BLOCKS, BLOCKS), dtype=np.uint8))
            blocks.putpalette((random.integers(40, size=(4, 3)) + 60 * np.c_[:4]).ravel().tolist())
            blocks.resize((SIDE, SIDE), Image.Resampling.NEAREST).save(path, compress_level=1)
    return len(names)


def on_disk(cache: Path) -> tuple[int, int]:
    """Count the finished maps, and the bytes of disk that they and their boxes take."""
    maps = size = 0
    for place, folders, names in os.walk(cache / "maps"):
        folders[:] = [name for name in folders if not name.startswith(".")]
        for found in (Path(place, name).stat() for name in names if name.endswith(".npz")):
            maps += found.st_size >= LEAST_MAP_BYTES
            size += 512 * found.st_blocks
    return maps, size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--maps", type=int)
    arguments, flags = parser.parse_known_args()
    data, cache, run, log = (arguments.folder / x for x in ("wheat", "cache", "run", "train.log"))
    if (cache / "maps").exists() or run.exists():
        sys.exit(f"First remove {cache / 'maps'} and {run}, which an earlier measurement left.")
    images = write_stand_ins(Path(os.environ["DG_KERAS_DATA"], WILDS_FOLDER), data)
    print(f"{images:,} stand-in images of {SIDE} px.", flush=True)

    command = [sys.executable, Path(__file__).parents[1] / "train.py", "--dataset", data, *flags]
    environment = os.environ | {"DG_KERAS_CACHE": str(cache)}
    with (
        log.open("w") as output,
        subprocess.Popen([*command, "--out", run], env=environment, stderr=output) as process,
    ):
        try:
            while True:
                is_running, planned = process.poll() is None, PLANNED.search(log.read_text())
                count = int(planned[1].replace(",", "")) if planned else 0
                if planned and on_disk(cache)[0] >= min(arguments.maps or count, count):
                    break
                if not is_running:
                    sys.exit(f"Training ended before its maps were all cached. See {log}.")
                time.sleep(1)
        finally:
            process.kill()

    maps, size = on_disk(cache)
    print(planned[0])
    config = yaml.safe_load((run / "config.yaml").read_text())
    print(", ".join(f"{key} {config[key]}" for key in SHOWN_KEYS))
    print(f"{maps:,} maps take {in_words(size)} of disk.")
    if maps < count:
        print(f"So all {count:,} would take {in_words(size * count // maps)}.")


if __name__ == "__main__":
    main()
