"""Counts, plots and memory on a 20,000 px GeoTIFF that is made of a run's own photos.

    python -m benchmarks.orthomosaic RUN               # 100 test photos in blocks, amid no-data
    python -m benchmarks.orthomosaic RUN --full        # photos from edge to edge, repeated
    python -m benchmarks.orthomosaic RUN --split val   # to choose anything on

No label is read: the mosaic is compared with the same model on the single photos, which must be
squares of one size. The mosaic is in UTM, and each photo's outline is a plot in Lambert-93.
"""

import argparse
import csv
import json
import math
import sys
import tempfile
from pathlib import Path

import numpy as np
import rasterio
import rasterio.warp
from PIL import Image

from benchmarks.tiling import run_measured
from dg_keras.runs.run_data import dataset_of, split_as_configured
from dg_keras.runs.run_folder import RunFolder

SIDE, BLOCK = 20_000, 5
PIXEL_SIZE = 0.0005
MOSAIC_CRS, PLOTS_CRS = "EPSG:32631", "EPSG:2154"
TRANSFORM = rasterio.Affine(PIXEL_SIZE, 0, 500_000, 0, -PIXEL_SIZE, 5_300_000)
RIM = 1 / 16
"""The share of a photo's side, along each border, in which objects may be cut by it."""
PROGRAM = (sys.executable, "-c", "import sys, dg_keras.cli as c; sys.exit(c.main())")


def chosen_photos(run: Path, split: str, count: int) -> list[Path]:
    config = RunFolder(run).read_config()[0]
    examples = split_as_configured(dataset_of(config, download=False), config).parts[split]
    drawn = np.random.default_rng(0).permutation(len(examples))[:count]
    return [examples[at].source for at in sorted(drawn)]


def corners_of(count: int, side: int, full: bool) -> np.ndarray:
    """Each photo's top left. The blocks lie at random, so not along the windows."""
    if full:
        across = SIDE // side
        return np.array([(x, y) for y, x in np.ndindex(across, across)]) * side + SIDE % side // 2
    blocks = math.ceil(count / BLOCK**2)
    across = math.ceil(math.sqrt(blocks))
    room = SIDE // across
    starts = np.array([*np.ndindex(across, across)]) * room
    starts += np.random.default_rng(0).integers(room - BLOCK * side, size=starts.shape)
    within = np.array([(x, y) for y, x in np.ndindex(BLOCK, BLOCK)]) * side
    return (starts[:, None] + within).reshape(-1, 2)[:count]


def write_mosaic(path: Path, photos: list[Path], corners: np.ndarray, side: int) -> None:
    shape = {"width": SIDE, "height": SIDE, "count": 4, "dtype": "uint8"}
    layout = {"tiled": True, "sparse_ok": True, "bigtiff": "yes", "photometric": "rgb"}
    place = {"crs": MOSAIC_CRS, "transform": TRANSFORM}
    with (
        rasterio.Env(GDAL_CACHEMAX=128 << 20),
        rasterio.open(path, "w", "GTiff", alpha="yes", **shape, **layout, **place) as file,
    ):
        for at, (x, y) in enumerate(corners.tolist()):
            pixels = np.asarray(Image.open(photos[at % len(photos)]).convert("RGBA"))
            file.write(np.moveaxis(pixels, -1, 0), window=((y, y + side), (x, x + side)))


def write_plots(path: Path, corners: np.ndarray, side: int) -> None:
    features = []
    for corner in corners:
        columns, rows = (corner + side * np.array([(0, 0), (0, 1), (1, 1), (1, 0), (0, 0)])).T
        own = rasterio.transform.xy(TRANSFORM, rows, columns, offset="ul")
        ring = np.column_stack(rasterio.warp.transform(MOSAIC_CRS, PLOTS_CRS, *own)).tolist()
        features.append({"type": "Feature", "geometry": {"type": "Polygon", "coordinates": [ring]}})
    crs = {"type": "name", "properties": {"name": PLOTS_CRS}}
    path.write_text(json.dumps({"type": "FeatureCollection", "crs": crs, "features": features}))


def counted_centres(coco: Path) -> list[np.ndarray]:
    """For each image, in order."""
    document = json.loads(coco.read_text())
    boxes = np.reshape([each["bbox"] for each in document["annotations"]], (-1, 4))
    owners = np.array([each["image_id"] for each in document["annotations"]])
    centres = boxes[:, :2] + boxes[:, 2:] / 2
    return [centres[owners == image["id"]] for image in document["images"]]


def measure(work: Path, run: Path, photos: list[Path], full: bool) -> None:
    (side, *others) = {length for photo in photos for length in Image.open(photo).size}
    if others:
        sys.exit("The photos must be squares of one size.")
    corners = corners_of(len(photos), side, full)
    write_mosaic(work / "field.tif", photos, corners, side)
    write_plots(work / "plots.geojson", corners, side)
    (work / "photos").mkdir()
    for at, photo in enumerate(photos):
        (work / "photos" / f"{at:05}{photo.suffix}").symlink_to(photo)

    def predict(name: str, *flags: str) -> tuple[list[np.ndarray], float]:
        out, coco = work / f"{name}.csv", work / f"{name}.json"
        files = f"--images={work / name}", f"--out={out}", f"--coco={coco}"
        _, peak = run_measured(*PROGRAM, "predict", f"--run={run}", *files, *flags)
        return counted_centres(coco), peak

    alone, peak_alone = predict("photos", "--scale=off")  # As the mosaic, at training's scale.
    maps = f"--geojson={work / 'heads.geojson'}", f"--plots={work / 'plots.geojson'}"
    (centres,), peak = predict("field.tif", *maps, f"--training_pixel_size={PIXEL_SIZE}")
    apart = [alone[at % len(photos)] for at in range(len(corners))]
    joined = [own[((own >= 0) & (own < side)).all(1)] for own in (centres - c for c in corners)]
    with (work / "field.tif.plots.csv").open() as file:
        plots = list(csv.DictReader(file))
    in_plots = np.array([int(row["count"]) for row in plots])

    def inner(each: list[np.ndarray]) -> int:
        return int((np.abs(np.concatenate(each) / side - 0.5) < 0.5 - RIM).all(axis=1).sum())

    total = sum(map(len, apart))
    print(f"| Objects in {len(corners):,} photos | alone | in the mosaic | change |")
    for name, before, after in (
        ("all", total, len(centres)),
        ("away from the photos' borders", inner(apart), inner(joined)),
        (f"within {RIM * side:.0f} px of them", total - inner(apart), len(centres) - inner(joined)),
    ):
        print(f"| {name} | {before:,} | {after:,} | {after / max(before, 1) - 1:+.1%} |")
    right = int(np.sum(in_plots == list(map(len, joined))))
    miss = np.abs(in_plots - list(map(len, apart))).mean()
    print(f"{right:,} of {len(plots):,} plots hold just the objects in their photo's pixels.")
    print(f"A plot differs from its photo alone by {miss:.1f} of {total / len(plots):.1f} objects.")
    print(
        f"A plot's area is {plots[0]['area_m2']} m², and {(side * PIXEL_SIZE) ** 2:g} on the grid."
    )
    print(f"Peak memory: {peak:,.0f} MB for the mosaic, {peak_alone:,.0f} MB for the photos.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--split", default="test")
    parser.add_argument("--photos", type=int, default=100, help="how many different ones")
    parser.add_argument("--full", action="store_true", help="it takes 1.6 GB of disk")
    parser.add_argument("--keep", type=Path, help="a new folder for the mosaic and the outputs")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        (folder := given.keep or Path(temporary)).mkdir(exist_ok=True)
        measure(folder, given.run, chosen_photos(given.run, given.split, given.photos), given.full)
