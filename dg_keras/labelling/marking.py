"""The verb `label`: choose a user's images, their order and their first marks, and write the page.

Without a run it needs no TensorFlow.
"""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast, get_args

import numpy as np

from dg_keras import outputs
from dg_keras.config import trust
from dg_keras.config.keys import Config
from dg_keras.data.class_names import ClassNames
from dg_keras.data.dataset import group_by
from dg_keras.data.io.bands import BandChoice
from dg_keras.data.io.layout import DEFAULT_CLASS
from dg_keras.data.prediction import Prediction
from dg_keras.errors import UserError, counted, unknown
from dg_keras.geo.mosaic import Mosaic, Patch, centres_of
from dg_keras.labelling.page import Marks, write_page
from dg_keras.labelling.usefulness import uncertainty_of, worth_labelling
from dg_keras.pages.drawing import shown
from dg_keras.predict.given_copies import without_copies
from dg_keras.predict.given_images import GivenImages
from dg_keras.predict.model import Model
from dg_keras.predict.predicting import predict_images
from dg_keras.predict.reading import READING_FLAGS, read_images
from dg_keras.runs.seen_images import TrainedOn

log = logging.getLogger(__name__)
MOST_VARIED = 20
"""How many of the first images are chosen to differ from each other. People seldom mark more."""
MOST_PATCHES = 100  # Each is written as a file, and a mosaic may have thousands.


def label(
    images: Any,
    *,
    out: str | Path,
    classes: str | Sequence[str] = (),
    marks: str | None = None,
    run: str | Path | None = None,
    trust_code: bool = False,
    **flags: Any,
) -> Path:
    """Write a page on which to mark images, and return its path. It opens from disk.

    The page saves a CSV that `train`, `adapt` and `assess` read as it is.

    Args:
        images: a folder, a path, a uint8 RGB array or a Pillow image, or a list of these.
        out: the folder for label.html.
        classes: those to choose from, besides a run's. By default there is one, `object`.
        marks: `points` or `boxes` on objects, or `labels` for whole images. By default, what the
            run trained on, or else points.
        run: a finished run's folder. The page then starts from its answers, and offers the most
            useful images first.
        trust_code: run the Python files that the run names, though someone else trained it.
        **flags: `bands` and `value_range`; and with a run, `threshold`, `scale` and
            `training_pixel_size`. They are as `Run.predict` takes them.

    Example:
        >>> import numpy as np
        >>> import dg_keras as dg
        >>> photos = np.zeros((2, 40, 60, 3), "uint8")
        >>> dg.label(photos, out="field", classes=["head", "weed"]).name
        'label.html'
    """
    model = Model(run, trust_code=trust_code) if run else None
    return label_with(model, images, out=out, classes=classes, marks=marks, **flags)


def label_with(
    model: Model | None,
    images: Any,
    *,
    out: str | Path,
    classes: str | Sequence[str] = (),
    marks: str | None = None,
    threshold: float | None = None,
    **reading: Any,
) -> Path:
    """Do what `label` describes, with an opened run or none. Mistakes show before a model runs."""
    if stray := reading.keys() - set(READING_FLAGS):
        raise unknown("argument", min(stray), [*READING_FLAGS, "classes", "marks", "threshold"])
    kind = _kind_of_marks(marks, model)
    offered = _classes_to_offer(classes, kind, model)
    given = GivenImages.of(images)
    if given.are_features or not given.named:
        raise UserError("There are no images to mark.")
    page = Path(out).expanduser() / "label.html"
    if model and model.folder.holds(page):
        raise UserError(f"{out} is part of the run in {model.path}. Choose another --out.")
    made_from = list(given.fingerprints.values())
    outputs.require_replaceable([page], made_from=made_from)

    given, start = without_copies(given), None
    if model:
        with trust.granted(model.trust_code):
            named, start = _most_useful_first(model, given, threshold, reading)
    else:
        named = _as_they_are(given, threshold=threshold, **reading)
    name = saved_name(page)
    if not write_page(page, named, offered, kind, start=start, csv_name=name, made_from=made_from):
        raise UserError("None of the images could be read, so no page was written.")
    return page


def saved_name(page: Path) -> str:
    """Name a page's CSV after its folder, since all pages save into one folder of downloads."""
    return f"{Path(os.path.abspath(page)).parent.name}_marked.csv"  # noqa: PTH100


def marks_of(model: Model) -> Marks:
    """Give the kind of mark that a run trained on."""
    if not model.task.counts_objects:
        return "labels"
    return "points" if model.config.object_size else "boxes"


def _kind_of_marks(marks: str | None, model: Model | None) -> Marks:
    if marks is None:
        return marks_of(model) if model else "points"
    if marks not in get_args(Marks):
        raise unknown("kind of mark", marks, get_args(Marks))
    if model and (marks == "labels") == model.task.counts_objects:
        raise UserError(f"This run is for {model.task.name}, so it cannot start --marks {marks}.")
    return cast(Marks, marks)


def _classes_to_offer(classes: str | Sequence[str], kind: Marks, model: Model | None) -> list[str]:
    typed = classes.split(",") if isinstance(classes, str) else map(str, classes)
    names = list(filter(None, map(str.strip, typed)))
    if model:
        known = ClassNames(model.classes)
        own = [*model.classes, known.other] if kind == "labels" else model.classes
        names = [*own, *map(known.meant_by, names)]
        if new := [name for name in names if name not in own]:
            log.warning("Warning: the run knows %s, and not %r.", ", ".join(own), new[0])
    names = list(dict.fromkeys(names))
    if kind == "labels" and len(names) < 2:
        raise UserError("Name two classes or more to choose from, as in --classes healthy,rust.")
    return names or [DEFAULT_CLASS]


def _as_they_are(
    given: GivenImages, bands: Any = None, value_range: Any = None, **of_a_run: Any
) -> dict[str, Any]:
    """Give the images in their own order, with the bands to show."""
    if misplaced := [flag for flag, value in of_a_run.items() if value is not None]:
        raise UserError(f"--{misplaced[0]} goes with --run: it says how a model reads the images.")
    keys = Config(bands=bands, value_range=value_range)
    choice = BandChoice(keys.bands, keys.value_range)
    named = {name: choice.applied(source) for name, source in given.named.items()}
    for text in choice.unused(named.values()):
        given.warn(f"{text}.")
    return named


def _most_useful_first(
    model: Model, given: GivenImages, threshold: float | None, reading: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Prediction]]:
    """Give the images in the order to offer them, a mosaic as patches; and the model's answers."""
    model.task.counting(threshold)
    given, named = read_images(model, given, reading), dict[str, Any]()
    for name, source in given.named.items():
        named |= source.patches(name) if isinstance(source, Mosaic) else {name: source}
    threshold, attempts = predict_images(model, replace(given, named=named), threshold)
    answers, features, uncertainty = {}, {}, {}
    for name, attempt in attempts:
        if isinstance(attempt, UserError):
            log.warning("Warning: the model has no answer for %s. %s", name, attempt)
            continue
        answers[name] = replace(shown(attempt, threshold), observation=None)
        if attempt.observation:
            features[name] = attempt.observation.features.mean(0)
            uncertainty[name] = uncertainty_of(attempt, threshold)

    # The run has the labels of the images that it trained on, so those come last.
    trained_on = TrainedOn.of_run(model.folder).strict().among_sources([named[n] for n in features])
    new = [name for name, is_known in zip(features, trained_on, strict=True) if not is_known]
    rows, doubts = np.array([features[n] for n in new]), np.array([uncertainty[n] for n in new])
    varied = [new[at] for at in worth_labelling(rows, doubts, MOST_VARIED, seed=0)]
    by_doubt = sorted(new, key=uncertainty.__getitem__, reverse=True)
    ordered = {name: named[name] for name in [*varied, *by_doubt, *named]}

    patches = [name for name, source in ordered.items() if isinstance(source, Patch)]
    if len(patches) > MOST_PATCHES:
        total = counted(len(patches), "patch", "patches")
        log.info("The page offers the most useful %s of %s.", MOST_PATCHES, total)
    for name in patches[MOST_PATCHES:]:
        del ordered[name]
    return ordered, answers | _on_patches(named, patches[:MOST_PATCHES], answers)


def _on_patches(
    named: Mapping[str, Any], wanted: Sequence[str], answers: Mapping[str, Prediction]
) -> dict[str, Prediction]:
    """Place on each patch's picture all that it shows: its own objects, and its neighbours'."""
    placed = {}
    for mosaic, names in group_by(wanted, lambda name: named[name].mosaic).items():
        parts = [answers[name] for name in answers if getattr(named[name], "mosaic", 0) is mosaic]
        labels = [label for part in parts for label in part.labels]
        boxes = np.concatenate([cast(np.ndarray, part.boxes) for part in parts])
        centres = centres_of(boxes)
        factors = np.divide(mosaic.window_size.span, mosaic.windows.spans)
        for name in names:
            first, last = np.reshape(mosaic.windows.frame(*named[name].place), (2, 2))
            rows = np.flatnonzero(((first <= centres) & (centres < last)).all(axis=1))
            corners = (boxes[rows].reshape(-1, 2, 2) - first) * factors
            placed[name] = Prediction(tuple(labels[at] for at in rows), np.ones(len(rows)), corners)
    return placed
