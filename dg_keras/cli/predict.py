"""Predict on images with a finished run. A detector's counts go to FILE.counts.csv.

dg-keras predict --run DIR --images PATH --out FILE.csv [--draw DIR] [--coco FILE.json]
dg-keras predict --run DIR --images PATH --out FILE.csv --side_csv PLOTS.csv --total_by plot
dg-keras predict --run DIR --images FIELD.tif --out FILE.csv --geojson FILE --plots PLOTS.geojson
"""

from absl import flags as absl_flags
from absl.flags import FlagValues

from dg_keras.cli import common
from dg_keras.errors import counted


def define(flags: FlagValues) -> None:
    common.define_run_flag(flags)
    for name, text in {
        "images": "An image or orthomosaic, or a folder that is searched to any depth. Repeat the "
        "flag for more.",
        "out": "The CSV file to write.",
        "draw": "A folder for copies of the images with the predictions drawn on them.",
        "coco": "A COCO JSON file of the counted boxes, to correct in a labelling tool.",
        "side_csv": "A table with a row per image, and columns such as site, date and plot.",
        "geojson": "A GeoJSON file of the objects that are counted in georeferenced TIFFs.",
        "plots": "A GeoJSON file of polygons, in any CRS. Their counts go to FILE.plots.csv.",
    }.items():
        absl_flags.DEFINE_string(name, None, text, flag_values=flags)
    common.define_reading_flags(flags, common.READING_FLAGS)
    absl_flags.DEFINE_float(
        "threshold",
        None,
        "Boxes that score above it are counted. Default: the run's own.",
        flag_values=flags,
    )
    absl_flags.DEFINE_string(
        "precision",
        "float32",
        "Of a frozen DINOv2 or SigLIP: float32; or bf16, which halves the wait, and rounds.",
        flag_values=flags,
    )
    absl_flags.DEFINE_list(
        "total_by",
        [],
        "Columns of --side_csv, comma-separated. Their totals go to FILE.totals.csv.",
        flag_values=flags,
    )


def run(flags: FlagValues, arguments: list[str]) -> int:
    common.require(flags, arguments, "run", "images", "out", *["side_csv"] * bool(flags.total_by))
    from dg_keras.predict.predicting import BrokenImages
    from dg_keras.run import Run

    files = ["out", "draw", "coco", "side_csv", "total_by", "geojson", "plots"]
    options = common.given_flags(flags, [*files, "threshold", "precision", *common.READING_FLAGS])
    run, images, objects, broken = Run(flags.run, before_model=common.import_tensorflow), 0, 0, None
    try:
        for item in run.predict_each(flags.images, **options):
            if item.image_name not in run.copies:
                images, objects = images + 1, objects + getattr(item, "count", 0)
    except BrokenImages as error:
        broken = error
    has_total = "counts" in run.files and not run.same_ground
    found = f": {counted(objects, 'object')}" if has_total else ""
    print(f"Predicted {counted(images, 'image')}{found}.")
    for kind, path in run.files.items():
        print(f"Wrote the {kind} to {path}")
    print(_on_familiarity(run.unfamiliar, images))
    if broken:
        raise broken
    return 0


def _on_familiarity(unfamiliar: int | None, images: int) -> str:
    if unfamiliar is None:
        return "To learn whether the model is familiar with such images, run `dg-keras assess`."
    count = f"{unfamiliar:,} of {counted(images, 'image')} {'was' if unfamiliar == 1 else 'were'}"
    told = "which, and why" if unfamiliar else "how far to trust the answers"
    return f"{count} unfamiliar to the model. `dg-keras assess` says {told}."
