"""The subcommands. Each passes its flags to the Python function of its verb, and prints the result.

Verbs are imported when they are called, so that `--help` and a mistake's message come at once.
"""

import importlib
import json as json_text
import logging
import os
import shlex
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import platformdirs

from dg_keras.cli import flags
from dg_keras.cli.flags import Command, Flag
from dg_keras.config.keys import RUN, Config, merged, nested
from dg_keras.config.value_types import read_descriptions
from dg_keras.data.io import yaml_files
from dg_keras.errors import UserError, counted

if TYPE_CHECKING:
    from dg_keras.run import Run

log = logging.getLogger(__name__)
COMMANDS: dict[str, Command] = {}


def command(*shared: dict[str, Flag], **own: Flag) -> Callable[[Callable[..., Any]], None]:
    table = {name: flag for group in shared for name, flag in group.items()} | own

    def add(function: Callable[..., Any]) -> None:
        COMMANDS[function.__name__] = Command(function, table)

    return add


@command(
    flags.IMAGES,
    flags.TRUST,
    out=Flag("The folder for label.html."),
    classes=Flag("The classes to choose from, comma-separated. Default: one, or the run's.", list),
    marks=Flag(
        "points or boxes on objects, or labels for whole images. Default: what the run trained "
        "on, or else points."
    ),
    run=Flag("A finished run, whose answers to start from. The most useful images come first."),
)
def label(images: Any, out: str, run: str = "", **options: Any) -> None:
    """Write a page on which to mark images: with dots, boxes or a class each.

        dg-keras label --images PATH --out DIR [--classes a,b] [--run DIR]
        dg-keras label --images PATH --out DIR --classes a,b --marks labels

    Open DIR/label.html in a browser; it needs no server and no network. It saves a CSV that train,
    adapt and assess --checked read as it is.
    """
    from dg_keras.labelling.marking import label_with, saved_name

    page = label_with(_open(run).model if run else None, images, out=out, **options)
    saved = str(platformdirs.user_downloads_path() / saved_name(page))
    then = ["adapt", "--run", run] if run else ["train", "--unseen", "none"]
    words = ["dg-keras", *then, "--dataset", saved, "--out", str(page.with_name("run"))]
    print(f"Wrote the page to {page}")
    print("Open it in a browser, mark five images or more, and press Save.")
    print(f"Then, with the file that it saved:\n\n    {shlex.join(words)}")


@command(
    flags.DATA,
    flags.JSON,
    sheets=Flag("A folder for the contact sheets, or none to draw none. Default: in the cache."),
)
def check(dataset: Any, json: bool = False, **keys: Any) -> int:
    """Summarise a data set and list everything that is wrong with it.

        dg-keras check --dataset DATA [--unseen DOMAINS] [--sheets DIR] [--json]

    Every image is decoded, and each domain gets a contact sheet with its boxes. The exit status is
    2 if a problem would stop training, and 0 if there are only warnings.
    """
    from dg_keras.checking import check

    summary = check(dataset, **keys)
    print(json_text.dumps(summary, indent=2) if json else summary)
    if not summary.errors:
        return 0
    count = counted(len(summary.errors), "error")
    print(f"{count} would stop training. The first: {summary.errors[0]}", file=sys.stderr)
    return 2


@command(
    flags.TRAINING,
    cluster=Flag("The address of a Dask scheduler, whose workers fill a frozen backbone's cache."),
)
def train(cluster: str | None = None, **given: Any) -> None:
    """Train a model. The same command again resumes it.

    dg-keras train --algo mldg --unseen sketch
    dg-keras train --algo dp --detector fcos --dataset boxes.csv --unseen farm_3
    """
    config = config_of(given)
    _import_tensorflow()
    from dg_keras.training.trainer import train

    results = train(config, cluster=cluster)
    if "splits" in results:  # Of several workers, only the chief has them.
        logs = shlex.quote(str(Path(results["run"], "tensorboard")))
        print(results.table())
        print(f"\nRun folder:  {results['run']}\nTensorBoard: {_tensorboard()} --logdir {logs}")


@command(
    flags.TRAINING,
    flags.REPORT,
    flags.CLUSTER,
    out=Flag("The sweep's folder. Each run gets a run folder in it.", combine=flags.last),
    split_scheme=Flag("Split schemes to take in turn.", combine=flags.joined_by_commas),
    algos=Flag("The methods, comma-separated, as for --algo; or all.", list),
    arm=Flag(
        "name={key: value, ...}: a further row, with these config keys. Repeat the flag for more.",
        combine=list,
    ),
    vary=Flag(
        "key=[a, b, ...]: each row once with each value. Repeat the flag to cross more keys.",
        combine=list,
    ),
    seeds=Flag("How many seeds to run, counting from --seed. Default: 3.", int),
    trials=Flag("Settings to try for each method, fold and seed. The first is as given.", int),
    selection=Flag(
        "How a trial is chosen: source_validation (default); leave_one_domain_out, which also adds "
        "the row `chosen`: the best of the other rows on source domains left out; or oracle, which "
        "chooses on a fifth of the test domain, and marks its rows."
    ),
    search=Flag(
        "key=range for trials to draw from: uniform(a, b), log(a, b), int(a, b), log_int(a, b) or "
        "[a, b, c]. Repeat the flag for more. Default: lr, and each method's own settings.",
        combine=list,
    ),
    combine=Flag(
        "ensemble, average or both, comma-separated: further rows that combine each row's trials, "
        "and its seeds. A finished sweep trains nothing for them."
    ),
    shard=Flag("i/n: do only the i-th of n parts of the plan."),
)
def sweep(out: str, **given: Any) -> int:
    """Run a study: rows × unseen domains × seeds. The same command again resumes it.

        dg-keras sweep --dataset pacs --algos erm,mldg,dp --seeds 3 --out DIR
        dg-keras sweep --dataset pacs --algos erm,coral --arm 'swad={average: swad}' --out DIR

    The domains of --unseen, or the schemes of --split_scheme, are taken in turn; by default every
    domain is, unless the data brings its own splits (then say --unseen each). The exit status is 1
    if a run failed.
    """
    design = {name: given.pop(name) for name in given.keys() - flags.TRAINING.keys()}
    if "algo" in given:
        if "algos" in design:
            raise UserError("Give --algos or --algo, not both.")
        design["algos"] = given["algo"]
    config = config_of({**given, "out": out})
    _import_tensorflow()
    from dg_keras.study.sweeping import sweep

    report = sweep(config, **design)
    print(report)
    if not report.failures:
        return 0
    run, reason = next(iter(report.failures.items()))
    failed = f"{len(report.failures)} of the runs failed. The same command tries them again."
    print(f"{failed} The first, {run}: {reason}", file=sys.stderr)
    return 1


@command(
    flags.REPORT,
    flags.TRUST,
    out=Flag("Where to write the files. Default: into DIR, and nowhere if there are several."),
)
def report(arguments: list[str], **options: Any) -> None:
    """Print a study's table, and write it as an HTML page, Markdown, LaTeX and CSV.

        dg-keras report DIR [DIR ...] [--out DIR] [--baseline NAME] [--nopictures]

    DIR is a sweep's folder, finished or not, or any folder of run folders. The rows of several make
    one table. The files are report.html, report.md, report.tex and report.csv.
    """
    if not arguments:
        raise UserError("Name one folder or more: dg-keras report DIR.")
    from dg_keras.study.reporting import report

    written = report(arguments, **options)
    print(written)
    if written.folder:
        log.info("\nWrote %s, and beside it .md, .tex and .csv.", written.folder / "report.html")
    else:
        log.info("\nAdd --out DIR to write this as a page, Markdown, LaTeX and CSV.")


@command(
    flags.TRUST,
    flags.JSON,
    how=Flag(
        "ensemble (default): the mean of classifiers' probabilities. average: the mean of the "
        "weights, for linear heads, or for runs that share a seed or an --init_from."
    ),
    out=Flag("A new folder for the combined run."),
    dataset=Flag("Where the runs' data is now, if it has moved.", combine=flags.one_or_several),
)
def combine(arguments: list[str], out: str, json: bool = False, **options: Any) -> None:
    """Make one run of several finished ones: an ensemble, or the average of their weights.

        dg-keras combine RUN RUN [RUN ...] [--how ensemble|average] --out DIR

    The runs must share their data, their unseen domain and their classes. Nothing is trained.
    """
    _import_tensorflow()
    from dg_keras.study.combining import combine

    results = combine(arguments, out=out, **options)
    parts = [results.table(), *results["combination"]["notes"], f"The run is in {results['run']}"]
    print(json_text.dumps(results, indent=1) if json else "\n\n".join(parts))


@command(
    flags.RUN,
    flags.DATA,
    flags.JSON,
    flags.key_flags("match_distance"),
    predictions=Flag("A CSV of predictions to score, in place of a run. It needs no images."),
    split=Flag("The split to score. Default: all but train for a run, and test for predictions."),
    seed=Flag("With --predictions: the seed of the validation split.", int),
    count_threshold=Flag("With --predictions: boxes above it are counted. Default: 0.5.", float),
    draw=Flag("A folder for a gallery of truth against prediction, worst first."),
    scale=Flag(
        "A factor to resize a detector's images by; auto, to choose one for each domain that it "
        "did not train on; or off. Default: as the run's search_scale says."
    ),
    shifts=Flag(
        "Score some validation images made higher, lower, wider, darker, blurred and recoloured.",
        bool,
    ),
)
def evaluate(run: str = "", predictions: str = "", json: bool = False, **keys: Any) -> None:
    """Score a finished run, or anyone's predictions, domain by domain.

    dg-keras evaluate --run DIR [--dataset D] [--split test] [--draw DIR] [--json]
    dg-keras evaluate --run DIR --shifts
    dg-keras evaluate --dataset D --predictions FILE.csv [--count_threshold T] [--draw DIR]
    """
    if bool(run) == bool(predictions) or (predictions and "dataset" not in keys):
        raise UserError("Give either --run DIR, or --dataset D with --predictions FILE.csv.")
    split, draw = keys.pop("split", None), keys.pop("draw", None)
    gallery = Path(draw).expanduser() if draw else None
    if run:
        if misplaced := keys.keys() & {"seed", "count_threshold"}:
            raise UserError(f"--{min(misplaced)} goes with --predictions: a run has its own.")
        results = _open(run).evaluate(split=split, draw=gallery, **keys)
    else:
        from dg_keras.evaluation import score_file

        if misplaced := keys.keys() & {"scale", "shifts"}:
            raise UserError(f"--{min(misplaced)} goes with --run: it needs a model and the images.")
        threshold = keys.pop("count_threshold", None)
        if threshold is not None and not 0 <= threshold <= 1:
            raise UserError(f"--count_threshold is a score from 0 to 1, not {threshold}.")
        results = score_file(Config(**keys), Path(predictions), split, threshold, gallery)
    print(json_text.dumps(results, indent=1) if json else results.table())


@command(
    flags.RUN,
    flags.SITE,
    flags.CLUSTER,
    flags.JSON,
    out=Flag("The folder for assessment.html and its tables."),
    checked=Flag(
        "The CSV that check.html saved, or to_check.csv filled in by hand. Repeat the flag to join "
        "several.",
        combine=flags.one_or_several,
    ),
    plots=Flag("A GIS layer of polygons on a mosaic. Each gets its corrected count."),
    margin=Flag("The interval's half-width to aim for, as a share. Default: 0.05.", float),
    max_error=Flag(
        "With a classifier's --checked: find the --min_confidence for predict at which at most "
        "this share of the accepted labels are wrong, such as 0.05.",
        float,
    ),
    seed=Flag("Decides the sample to check. Default: 0.", int),
    neighbours=Flag(
        "Put the nearest training images on the page, which then shows them to whoever gets it.",
        bool,
    ),
    dataset=Flag(
        "Where the training data is now, for --neighbours or a run with no reference.",
        combine=flags.one_or_several,
    ),
)
def assess(run: str, images: Any, out: str, json: bool = False, **options: Any) -> None:
    """Say whether to trust a finished run on a new site's images, and correct it by hand checks.

    dg-keras assess --run DIR --images PATH --out DIR [--json]
    dg-keras assess --run DIR --images PATH --out DIR --checked DIR/to_check.csv [--max_error 0.05]
    dg-keras assess --run DIR --images PATH --out DIR --side_csv PLOTS.csv --total_by plot
    dg-keras assess --run DIR --images MAP.tif --out DIR --plots PLOTS.geojson
    """
    from dg_keras.predict.predicting import BrokenImages

    broken = None
    try:
        assessment = _open(run).assess(images, out=out, **options)
    except BrokenImages as error:  # The other images' result comes first.
        assessment, broken = error.assessment, error
    if json:
        print(json_text.dumps(assessment, indent=1))
    else:
        print(assessment)
        _print_files(assessment.files)
    if broken:
        raise broken


@command(
    flags.RUN,
    flags.BANDS,
    flags.key_flags("columns"),
    flags.JSON,
    images=Flag(
        "The site's images, which need no labels. From them alone, a detector settles its scale.",
        combine=flags.one_or_several,
    ),
    dataset=Flag(
        "Five or more of its images with boxes or classes, in any format that train reads; or a "
        "table of image_name with count or label. Repeat the flag to join several.",
        combine=flags.one_or_several,
    ),
    new_classes=Flag(
        "Classes to add to a classifier, comma-separated, as the labels name them. The label "
        "other, for none of its classes, needs no flag.",
        list,
    ),
    out=Flag("A new folder for the adapted run."),
    seed=Flag("Decides the folds, the batches and what is replayed. Default: 0.", int),
    score=Flag(
        "Score the new model on val and test. Default: if that is quick. --noscore skips it.", bool
    ),
)
def adapt(run: str, out: str, json: bool = False, **options: Any) -> None:
    """Fit a finished run to a new site, from a few labels, as a new run.

    dg-keras adapt --run DIR --dataset LABELLED --out DIR
    dg-keras adapt --run DIR --images PATH --dataset to_check.csv --out DIR
    dg-keras adapt --run DIR --images PATH --out DIR
    """
    finished = _open(run)
    _import_tensorflow()
    results = finished.adapt(out=out, **options)
    text = f"{results.table()}\n\nThe adapted run is in {results['run']}"
    print(json_text.dumps(results, indent=1) if json else text)


@command(
    flags.RUN,
    flags.SITE,
    flags.CLUSTER,
    out=Flag("The CSV file to write. Counts and totals go beside it."),
    draw=Flag("A folder for copies of the images with the predictions drawn on them."),
    coco=Flag("A COCO JSON file of the counted boxes, to correct in a labelling tool."),
    geojson=Flag("A GeoJSON file of the objects that are counted in georeferenced TIFFs."),
    plots=Flag("A GIS layer of polygons, in any CRS. Their counts go to FILE.plots.csv."),
    min_confidence=Flag(
        "For a classifier: add the column accepted, which is 1 where an image is familiar and its "
        "score is at least this. assess --max_error finds it.",
        float,
    ),
    precision=Flag(
        "The precision of a frozen DINOv2 or SigLIP: auto, which is the run's own (default); "
        "float32, which answers as the exports do; bf16; or int8.",
        combine=flags.last,
    ),
)
def predict(run: str, images: Any, out: str, **options: Any) -> None:
    """Predict on images with a finished run. A detector's counts go to FILE.counts.csv.

    dg-keras predict --run DIR --images PATH --out FILE.csv [--draw DIR] [--coco FILE.json]
    dg-keras predict --run DIR --images PATH --out FILE.csv --min_confidence 0.9
    dg-keras predict --run DIR --images PATH --out FILE.csv --side_csv PLOTS.csv --total_by plot
    dg-keras predict --run DIR --images MAP.tif --out FILE.csv --geojson FILE --plots PLOTS.geojson
    """
    from dg_keras.predict.predicting import BrokenImages

    finished, broken = _open(run), None
    predicted = objects = 0
    try:
        for item in finished.predict_each(images, out=out, **options):
            if item.image_name not in finished.copies:
                predicted += 1
                objects += getattr(item, "count", 0)
    except BrokenImages as error:  # The other images' result comes first.
        broken = error
    summary = f"Predicted {counted(predicted, 'image')}"
    if "counts" in finished.latest.files and not finished.latest.same_ground:
        summary += f": {counted(objects, 'object')}"
    if "min_confidence" in options:
        accepted = finished.latest.accepted
        summary += f": {accepted:,} accepted, and {predicted - accepted:,} for review"
    print(f"{summary}.")
    _print_files(finished.latest.files)
    print(finished.latest.familiarity(predicted))
    if broken:
        raise broken


@command(
    flags.RUN,
    format=Flag("saved_model (default), onnx or litert."),
    out=Flag("Where to write it. Default: saved_model, model.onnx or model.tflite in the run."),
    quantise=Flag("int8 or float16: store an ONNX or LiteRT file's weights in fewer bits."),
    images=Flag(
        "An image or a folder to check an ONNX or LiteRT file on. Default: the run's data.",
        combine=flags.one_or_several,
    ),
    max_detections=Flag(
        "The most objects that an ONNX or LiteRT file can count in one input. Beyond it, its count "
        "is -1. Default: the run's.",
        int,
    ),
)
def export(run: str, **options: Any) -> None:
    """Write a finished run's model as a SavedModel, or as one ONNX or LiteRT file.

        dg-keras export --run DIR [--format saved_model|onnx|litert] [--out PATH]

    An ONNX or LiteRT file needs no TensorFlow. It is checked against the run before it is written,
    and PATH.json beside it says how to feed it. Quantised, it is named as in model.int8.onnx.
    """
    print(_open(run).export(**options))


@command(
    checkpoint=Flag("The PyTorch file, if it is not given as an argument."),
    out=Flag("The .keras file to write."),
    epsilon=Flag(
        "BatchNorm's epsilon. Default: 0 for the published COCO Faster R-CNN, otherwise 1e-5.",
        float,
    ),
)
def convert(
    arguments: list[str], checkpoint: str = "", out: str = "", epsilon: float | None = None
) -> None:
    """Convert a torchvision checkpoint into a .keras file to start training from.

        dg-keras convert CHECKPOINT --out FILE.keras

    It reads fasterrcnn_resnet50_fpn and fcos_resnet50_fpn, under today's key names or the older
    ones, and alexnet. It needs PyTorch, which the extra `convert` installs.
    """
    sources = [*arguments, checkpoint] if checkpoint else arguments
    if len(sources) != 1:
        raise UserError("Name one checkpoint: dg-keras convert CHECKPOINT --out FILE.keras")
    _import_tensorflow()
    from dg_keras.networks.torch_checkpoints import convert

    source, target = Path(sources[0]).expanduser(), Path(out).expanduser()
    print(f"Wrote {target}: {convert(source, target, epsilon)}")


@command(
    clear=Flag(
        "Entries as they are listed; answers, features, maps or sheets for a whole kind; or all "
        "for those four. A data set goes only if it is named.",
        list,
    )
)
def cache(clear: list[str] | None = None) -> None:
    """List what the cache folder holds, or clear some of it.

    dg-keras cache [--clear NAME,...]
    """
    from dg_keras.cache import folder

    print(folder.clear(clear) if clear else folder.listing())


def config_of(given: dict[str, Any]) -> Config:
    """Make a `Config` of `train`'s flags, and raise for the mistakes that need no data to show."""
    from dg_keras.training.request import resolve

    values = {name: value for name, value in given.items() if name in Config.model_fields}
    # A flag is the run's own key, even where a method has a setting of its name.
    values["settings"] = {RUN: dict.fromkeys(values)}
    if "descriptions" in given:  # Read here, so that --set can add to them.
        values["descriptions"] = read_descriptions(given["descriptions"])
    if given.get("config"):
        values["preset"] = given["config"]
    for assignment in given.get("set", ()):
        key, equals, text = assignment.partition("=")
        key = key.strip()
        if not (key and equals):
            raise UserError(f"--set takes key=value, not {assignment!r}.")
        value = yaml_files.parse(text, f"--set {assignment}")
        if key in {"dataset", *flags.INPUT_KEYS} and values.get(key, value) not in (value, text):
            raise flags.given_twice(key, values[key], text)
        values = merged(values, nested(key, value))
    config = Config(**values)
    resolve(config)
    return config


def _open(run: str) -> "Run":
    from dg_keras.run import Run

    return Run(run, before_model=_import_tensorflow)


def _import_tensorflow() -> None:
    """Import TensorFlow without the notices that it prints before it reads its own log level."""
    if "tensorflow" in sys.modules or os.environ.get("TF_CPP_MIN_LOG_LEVEL") != "3":
        return
    stderr = os.dup(2)
    try:
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
            importlib.import_module("tensorflow").config.list_physical_devices()
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)


def _tensorboard() -> str:
    """Name TensorBoard's program, by its path if its environment is not activated."""
    beside = Path(sys.executable).with_name("tensorboard")
    on_path = shutil.which("tensorboard") == str(beside)
    return shlex.quote(str(beside)) if beside.exists() and not on_path else "tensorboard"


def _print_files(files: dict[str, Path]) -> None:
    for kind, path in files.items():
        print(f"Wrote the {kind} to {path}")
