"""Counts across seams, and the memory of `predict`.

    python benchmarks/tiling.py mosaic RUN IMAGES   # RUN is tiled, and each image fills one tile
    python benchmarks/tiling.py photo RUN IMAGES    # peak memory on 20 megapixels
    python benchmarks/tiling.py many RUN            # peak memory on 100 and on 1,000 images

No label is read: the mosaic is compared with the same model on the single images. No scale is
searched for, so that only the tiles differ.
"""

import csv
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

MOSAIC_COLUMNS, SHUFFLES = 4, 5
PHOTO_SIZE = (5472, 3648)
SERVE = """
import sys, tensorflow as tf
model = tf.saved_model.load(sys.argv[1])
served = model.signatures["serving_default"](image_bytes=tf.io.read_file(sys.argv[2])[None])
print(int(served["count"][0]))
"""


def run_measured(*command: object) -> tuple[str, float]:
    """A command's output, and its peak resident memory in megabytes."""
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command[0]} failed.")
    return output, usage.ru_maxrss * 1024 / 1e6


def predict(run: Path, images: Path, out: Path) -> tuple[dict[str, int], float]:
    program = Path(sys.executable).with_name("dg-keras")
    flags = f"--run={run}", f"--images={images}", f"--out={out}", "--scale=off"
    _, peak = run_measured(program, "predict", *flags)
    with out.with_suffix(".counts.csv").open() as file:
        return {row["image_name"]: int(row["count"]) for row in csv.DictReader(file)}, peak


def pixels_in(folder: Path) -> list[np.ndarray]:
    return [np.asarray(Image.open(path).convert("RGB")) for path in sorted(folder.iterdir())]


def joined(singles: list[np.ndarray]) -> np.ndarray:
    starts = range(0, len(singles), MOSAIC_COLUMNS)
    return np.vstack([np.hstack(singles[at : at + MOSAIC_COLUMNS]) for at in starts])


def mosaic(work: Path, run: Path, images: Path) -> None:
    """One pass over a whole mosaic has no seams, so it shows what joining the images does alone."""
    import tensorflow as tf

    import dg_keras as dg
    from dg_keras.pipeline.preprocessing import scaled
    from dg_keras.runs.run_folder import RunFolder
    from dg_keras.tasks import task_named
    from dg_keras.tasks.detector_models import tiling_of

    singles, tiling = pixels_in(images), tiling_of(RunFolder(run).read_config()[0])
    if not tiling or any(single.shape[:2] != (tiling.span,) * 2 for single in singles):
        sys.exit("Each image must fill exactly one of the run's tiles.")
    mosaics = {"by_name.png": joined(singles)} | {
        f"shuffle_{seed}.png": joined(list(np.random.default_rng(seed).permutation(singles)))
        for seed in range(SHUFFLES)
    }
    for name, pixels in (mosaics | {f"{at}.png": one for at, one in enumerate(singles)}).items():
        Image.fromarray(pixels).save(work / name, compress_level=1)
    counts, _ = predict(run, work, work / "found.csv")
    found = task_named("detection").read_predictions(work / "found.csv")
    apart = sum(count for name, count in counts.items() if name not in mosaics)

    network = dg.load_model(run)
    network.max_detections *= len(singles)
    network.candidates *= len(singles)
    one_pass = tf.function(network.predictions, autograph=False)
    print(f"The single images count {apart}.")
    print("| mosaic | cut by a tile's edge | tiled | in one pass |")
    for name, pixels in mosaics.items():
        windows = tiling.windows(np.array(pixels.shape, np.int32)).numpy().reshape(-1, 4)
        boxes, cut = found[name].boxes[: counts[name]], False
        for axis in (0, 1):
            edges = np.unique(windows[:, axis::2])
            cut |= ((boxes[:, axis, None] < edges) & (edges < boxes[:, axis + 2, None])).any(axis=1)
        scores = one_pass(scaled(pixels, tiling.span, tiling.size)[None])["scores"]
        both = (counts[name], int(np.sum(scores > network.score_threshold)))
        cells = " | ".join(f"{count} ({count / apart - 1:+.1%})" for count in both)
        print(f"| {name} | {np.sum(cut)} | {cells} |")


def photo(work: Path, run: Path, images: Path) -> None:
    (width, height), path = PHOTO_SIZE, work / "photo.jpg"
    pixels = joined(pixels_in(images))
    repeats = (-(-height // pixels.shape[0]), -(-width // pixels.shape[1]), 1)
    Image.fromarray(np.tile(pixels, repeats)[:height, :width]).save(path, quality=92)
    counts, peak = predict(run, path, work / "found.csv")
    served, served_peak = run_measured(sys.executable, "-c", SERVE, run / "saved_model", path)
    print("| | count | peak, MB |")
    print(f"| predict | {counts[path.name]} | {peak:.0f} |")
    print(f"| SavedModel | {int(served)} | {served_peak:.0f} |")


def many(work: Path, run: Path) -> None:
    """Images of many sizes, so that nothing cached by shape can hide."""
    random = np.random.default_rng(0)
    print("| images | peak, MB |")
    for first, count in ((0, 100), (100, 1000)):
        for number in range(first, count):
            pixels = random.integers(256, size=(*random.integers(100, 200, 2), 3), dtype=np.uint8)
            Image.fromarray(pixels).save(work / f"{number}.jpg")
        counts, peak = predict(run, work, work / "found.csv")
        print(f"| {len(counts):,} | {peak:.0f} |", flush=True)


if __name__ == "__main__":
    measures = {"mosaic": mosaic, "photo": photo, "many": many}
    if len(sys.argv) < 3 or sys.argv[1] not in measures:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as temporary:
        measures[sys.argv[1]](Path(temporary), *map(Path, sys.argv[2:]))
