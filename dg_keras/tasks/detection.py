"""A box and a class for each object."""

import logging
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from dg_keras.config import user_code
from dg_keras.config.keys import Config
from dg_keras.config.trust import UNTRUSTED
from dg_keras.data.dataset import DomainDataset, Example
from dg_keras.data.io import limits, text_files
from dg_keras.data.io.image_facts import Facts
from dg_keras.data.prediction import NO_BOXES, Prediction
from dg_keras.errors import UserError
from dg_keras.files import sha256_of
from dg_keras.metrics.detection import (
    DEFAULT_THRESHOLD,
    DETECTION_ACCURACY,
    SCORE_THRESHOLD,
    ImageBoxes,
    accuracy_of,
    average_precisions,
    count_above,
    count_errors,
    found_boxes,
)
from dg_keras.metrics.scoring import ByClass, ExampleScores, by_class
from dg_keras.runs.recorded import Recorded
from dg_keras.runs.run_folder import RunFolder
from dg_keras.tasks import object_scale
from dg_keras.tasks.output_files import OutputFiles
from dg_keras.tasks.predictions_csv import CORNERS, Entry, entries_by_image, number_in
from dg_keras.tasks.task import Task

# SEAM Which of the two default recipes suits what a user has asked for.


FROZEN, FINE_TUNED = "detection_frozen", "detection"
ON_TOKENS, ON_MAPS = (None, "fcos", "faster_rcnn"), ("retinanet", "yolov8")
RESNET_EXTENTS = ("none", 0, 1, 2, 3, 4, 5)


def default_preset(own: Config) -> str:
    """The frozen transformer, unless `own` has a key that presumes a convolutional network."""
    given = own.model_fields_set
    if own.detector_weights and not own.init_from:
        return FROZEN if _holds_transformer(own.detector_weights) else FINE_TUNED
    if own.detector in ON_MAPS or not own.pretrained:
        return FINE_TUNED
    if "backbone" in given:
        return FROZEN if is_plain_transformer(own.backbone) else FINE_TUNED
    tunes_stages = "freeze" in given and own.freeze in RESNET_EXTENTS and not own.lora
    presumes = tunes_stages or "norm" in given or own.detector not in ON_TOKENS
    return FINE_TUNED if presumes else FROZEN


def is_plain_transformer(backbone: str) -> bool:
    from dg_keras.networks.backbones.catalogue import backbone_spec  # It needs TensorFlow.

    return bool(backbone_spec(backbone).tapped_blocks)


def _holds_transformer(file: str) -> bool:
    """A file that cannot be read gets its message when it is loaded."""
    with (
        suppress(OSError, KeyError, zipfile.BadZipFile),
        zipfile.ZipFile(Path(file).expanduser()) as model,
    ):
        return b'"tapped_blocks"' in model.read("config.json")
    return False


log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Detected:
    """The objects that count in an image, surest first."""

    image_name: str
    count: int
    boxes: np.ndarray = field(repr=False)
    """Rows of `x1 y1 x2 y2` in the upright image's pixels."""
    labels: list[str] = field(repr=False)
    scores: np.ndarray = field(repr=False)
    copy_of: str | None = None
    """The earlier image with the same content, if there is one. Leave this one out of a total."""


class Detection(Task):
    name, metric, number_columns = "detection", DETECTION_ACCURACY, ("score", *CORNERS)

    def default_preset(self, own: Config) -> str:
        return default_preset(own)

    def require_suitable(self, config: Config, dataset: DomainDataset) -> None:
        if not config.detector:
            raise UserError(
                f"{dataset.name} holds boxes: use a detection preset (--config detection_frozen)."
            )
        if "crop" in config.augment:
            raise UserError("The augmentation crop is not for detection; scale is.")
        if config.descriptions:
            raise UserError("descriptions are for a classifier's classes. Leave them out.")
        if config.detector == "yolov8" and (config.lora or config.tapped_blocks):
            raise UserError(
                "yolov8 has its own convolutional backbone, so it takes neither lora nor "
                "tapped_blocks. Leave them out, or use --detector fcos."
            )
        if config.image_size != "auto" and config.image_size % 32:
            raise UserError(
                f"A detector's image_size is a multiple of 32, not {config.image_size}."
            )

    def least_image_size(self, config: Config, train: Sequence[Example], facts: Facts) -> float:
        on_tokens = not config.tile and is_plain_transformer(config.backbone)
        return object_scale.size_for_tokens(train, facts) if on_tokens else 0

    def settled(self, config: Config, train: Sequence[Example], facts: Facts) -> dict[str, Any]:
        tiles = {"tile_overlap": object_scale.settled_overlap(config, train)} if config.tile else {}
        for warning in object_scale.scale_warnings(config, train, facts):
            log.warning("Warning: %s", warning)
        return tiles

    def require_visible(
        self,
        config: Config,
        recorded: Recorded,
        examples: Iterable[Example],
        facts: Facts,
        *,
        is_auto: bool = False,
    ) -> None:
        object_scale.require_visible(config, recorded, examples, facts, is_auto=is_auto)

    def epoch(self, config: Config, train: list[Example], facts: Facts) -> list[Example]:
        return object_scale.once_a_crop(config, train, facts) if config.tile else train

    def recorded(self, train: Sequence[Example]) -> dict[str, Any]:
        return {"box_side": object_scale.usual_box_side(train)}

    def uses_backbone(self, config: Config) -> bool:
        return config.detector != "yolov8" and not (config.detector_weights or config.init_from)

    def shows_stages(self, config: Config) -> bool:
        return config.detector != "yolov8"

    def network_code(self, config: Config) -> Path | None:
        return user_code.file_in(str(config.detector))

    def stored_code(self, folder: RunFolder) -> str | None:
        config, recorded = folder.read_config()
        if not user_code.is_users(named := config.detector or ""):
            return None
        if not user_code.file_in(named) or not folder.detector_code.exists():
            return named
        is_as_trained = sha256_of(folder.detector_code) == recorded.checksums.get("detector")
        is_own = is_as_trained and not named.startswith(UNTRUSTED)
        copy = f"{folder.detector_code}:{config.detector_name}"
        return copy if is_own or folder.trust_code else UNTRUSTED + copy

    def inherited(self, earlier: Config, folder: RunFolder) -> dict[str, Any]:
        # As a file of weights, it brings its own sizes in place of any preset's.
        return {
            "detector_weights": folder.model,
            "detector": self.stored_code(folder) or earlier.detector,
        }

    def judge(
        self,
        examples: Sequence[Example],
        answers: Sequence[Prediction],
        classes: Sequence[str],
        with_ap: bool,
        count_threshold: float,
    ) -> ExampleScores:
        ids = {name: number for number, name in enumerate(classes)}
        pairs = list(zip(examples, answers, strict=True))
        # A benchmark's limit on boxes holds for its scores, but a count is never capped.
        images = [_image_boxes(e, a.within_limits or a, ids) for e, a in pairs]
        excess = [count_above(a.scores, count_threshold) - len(e.box_labels) for e, a in pairs]

        def metrics_of(rows: Sequence[int]) -> dict[str, float]:
            precisions = average_precisions([images[row] for row in rows]) if with_ap else {}
            return precisions | count_errors([excess[row] for row in rows])

        counts = [
            (len(i.true_boxes), count_above(i.scores, SCORE_THRESHOLD), int(found_boxes(*i).sum()))
            for i in images
        ]
        values, boxes = [accuracy_of(*own) for own in counts], np.reshape(counts, (-1, 3))
        of_classes = _by_class(images, classes, count_threshold) if len(classes) > 1 else None
        return ExampleScores(values, metrics_of, excess, boxes, of_classes)

    def counting(self, threshold: float | None) -> dict[str, Any]:
        if threshold is None:
            return {"counting": {"threshold": DEFAULT_THRESHOLD, "source": "default"}}
        if not 0 <= threshold <= 1:
            raise UserError(f"The threshold must be from 0 to 1, not {threshold}.")
        return {"counting": {"threshold": threshold, "source": "given"}}

    def answer(self, name: str, prediction: Prediction, threshold: float) -> Detected:
        sure = prediction.above(threshold)
        assert sure.boxes is not None
        return Detected(name, len(sure.labels), sure.boxes, list(sure.labels), sure.scores)

    def further_files(self, wanted: OutputFiles) -> dict[str, Path]:
        asked = {
            "counts": wanted.out and wanted.beside("counts"),
            "totals": wanted.side_csv and wanted.beside("totals"),
            "COCO JSON": wanted.coco,
            "GeoJSON": wanted.geojson,
            "plots' counts": wanted.plots and wanted.out and wanted.beside("plots"),
        }
        return {kind: path for kind, path in asked.items() if path}

    def read_predictions(self, path: Path) -> dict[str, Prediction]:
        table = text_files.read_table(path, ["image_name", *self.number_columns], ["label"])
        found = {}
        for name, entries in entries_by_image(table, _add_box).items():
            rows = np.reshape([numbers for _, numbers in entries], (-1, 5))
            found[name] = Prediction(tuple(label for label, _ in entries), rows[:, 0], rows[:, 1:])
        return found


def _add_box(entries: list[Entry], label: str, row: text_files.Row) -> None:
    score, x1, y1, x2, y2 = numbers = [number_in(row, name) for name in Detection.number_columns]
    if not 0 <= score <= 1:
        raise UserError(f"the score is {score:g}; it must be from 0 to 1")
    if x2 < x1 or y2 < y1:
        raise UserError("the box is reversed; x2 and y2 are its far corner, not its size")
    entries.append((label, numbers))
    if len(entries) == limits.MAX_BOXES_PER_IMAGE + 1:  # say it once an image
        limits.require_box_count(len(entries))


def _by_class(images: Sequence[ImageBoxes], classes: Sequence[str], threshold: float) -> ByClass:
    """Of the boxes that count, which are those that a user is given."""
    true = (image.true_classes for image in images)
    said = (image.classes[image.scores > np.float32(threshold)] for image in images)
    hits = (image.true_classes[found_boxes(*image, threshold=threshold)] for image in images)
    return by_class(
        *([classes[at] for ids in part for at in ids if at >= 0] for part in (true, said, hits))
    )


def _image_boxes(example: Example, answer: Prediction, class_ids: Mapping[str, int]) -> ImageBoxes:
    true_boxes = NO_BOXES if example.boxes is None else example.boxes
    boxes = NO_BOXES if answer.boxes is None else answer.boxes

    def ids(labels: Sequence[str], count: int) -> np.ndarray:
        if len(class_ids) <= 1:  # with one class, labels are not compared
            return np.zeros(count, int)
        return np.array([class_ids.get(label, -1) for label in labels], int)

    true_classes, classes = ids(example.box_labels, len(true_boxes)), ids(answer.labels, len(boxes))
    return ImageBoxes(true_boxes, boxes, answer.scores, true_classes, classes)
