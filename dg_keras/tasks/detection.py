"""The detection task: a box or a point, and a class, for each object."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from dg_keras.config import user_code
from dg_keras.config.keys import Config
from dg_keras.config.presets import saved_architecture
from dg_keras.config.trust import UNTRUSTED
from dg_keras.data.dataset import DomainDataset, Example, are_points, domains_of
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
from dg_keras.metrics.points import found_points
from dg_keras.metrics.scoring import ByClass, ExampleScores, by_class
from dg_keras.networks.detection.catalogue import POINT_DETECTOR
from dg_keras.runs.run_folder import RunFolder
from dg_keras.tasks import object_scale
from dg_keras.tasks.object_size import estimated_size
from dg_keras.tasks.predictions_csv import CORNERS, Entry, entries_by_image, number_in
from dg_keras.tasks.task import Task, Thresholds


@dataclass(frozen=True)
class Detection(Task):
    match_distance: float | None = None
    """The pixels within which centres match. Without it, boxes match by their overlap."""

    name = "detection"
    metric = DETECTION_ACCURACY
    number_columns = ("score", *CORNERS)
    counts_objects = True

    def configured(self, config: Config) -> Task:
        return Detection(config.match_distance or config.object_size)

    @property
    def models(self) -> ModuleType:
        from dg_keras.tasks import detector_models

        return detector_models

    def default_preset(self, own: Config) -> str:
        """Freeze a pretrained plain transformer, and fine-tune any other backbone."""
        if own.detector_weights and not own.init_from:
            is_frozen = b'"tapped_blocks"' in saved_architecture(own.detector_weights)
        elif own.detector in ("retinanet", "yolov8") or not own.pretrained:
            is_frozen = False
        elif "backbone" in own.model_fields_set:
            is_frozen = _is_plain_transformer(own.backbone)
        else:  # A user's own detector gets a ResNet.
            is_frozen = not user_code.is_users(own.detector or "")
        return "detection_frozen" if is_frozen else "detection"

    def require_suitable(self, config: Config, dataset: DomainDataset) -> None:
        if not config.detector:
            marks = "points" if dataset.has_points else "boxes"
            raise UserError(
                f"{dataset.name} holds {marks}: use a detection preset (--config detection_frozen)."
            )
        if config.object_size and not dataset.has_points and config.detector != POINT_DETECTOR:
            raise UserError(f"object_size is for points, and {dataset.name} holds boxes.")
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

    def for_marks(self, own: Config, dataset: DomainDataset) -> dict[str, Any]:
        is_open = not (own.detector or own.detector_weights or own.init_from)
        return {"detector": POINT_DETECTOR} if dataset.has_points and is_open else {}

    def sizes(self, config: Config, sources: Sequence[Example]) -> dict[str, Any]:
        if config.object_size or not (are_points(sources) or config.detector == POINT_DETECTOR):
            return {}
        if not are_points(sources):
            return {"object_size": max(object_scale.usual_box_side(sources), 1)}
        return {"object_size": estimated_size(sources)}

    def least_image_size(self, config: Config, train: Sequence[Example], facts: Facts) -> float:
        on_tokens = not config.tile and _is_plain_transformer(config.backbone)
        return object_scale.size_for_tokens(config, train, facts) if on_tokens else 0

    def settled(self, config: Config, train: Sequence[Example], facts: Facts) -> dict[str, Any]:
        return {"tile_overlap": object_scale.settled_overlap(config, train)} if config.tile else {}

    def epoch(self, config: Config, train: list[Example], facts: Facts) -> list[Example]:
        return object_scale.once_a_crop(config, train, facts) if config.tile else train

    def recorded(self, config: Config, train: Sequence[Example]) -> dict[str, Any]:
        return {"box_side": config.object_size or object_scale.usual_box_side(train)}

    def uses_backbone(self, config: Config) -> bool:
        return config.detector != "yolov8" and not (config.detector_weights or config.init_from)

    def shows_stages(self, config: Config) -> bool:
        return config.detector != "yolov8"

    def network_code(self, config: Config) -> Path | None:
        return user_code.file_in(str(config.detector))

    def stored_code(self, folder: RunFolder) -> str | None:
        config, recorded = folder.read_config()
        named = config.detector or ""
        if not user_code.is_users(named):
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
        count_threshold: Thresholds,
    ) -> ExampleScores:
        assert self.match_distance or not are_points(examples), "Points need a distance."
        ids = {name: number for number, name in enumerate(classes)}
        with_ap = with_ap and not self.match_distance  # It rests on overlaps.
        pairs = list(zip(examples, answers, strict=True))
        # A benchmark's limit on boxes holds for its scores, but a count is never capped.
        images = [_image_boxes(e, a.within_limits or a, ids) for e, a in pairs]
        if not isinstance(count_threshold, Mapping):
            count_threshold = dict.fromkeys(domains_of(examples), count_threshold)
        excess = [
            count_above(a.scores, count_threshold[e.domain]) - len(e.box_labels) for e, a in pairs
        ]

        def metrics_of(rows: Sequence[int]) -> dict[str, float]:
            precisions = average_precisions([images[row] for row in rows]) if with_ap else {}
            return precisions | count_errors([excess[row] for row in rows])

        counts = []
        for image in images:
            confident = count_above(image.scores, SCORE_THRESHOLD)
            hits = self._found(image, SCORE_THRESHOLD).sum()
            counts.append((len(image.true_boxes), confident, int(hits)))
        values, boxes = [accuracy_of(*own) for own in counts], np.reshape(counts, (-1, 3))
        thresholds = [count_threshold[example.domain] for example in examples]
        of_classes = (
            _by_class(images, classes, thresholds, self._found) if len(classes) > 1 else None
        )
        return ExampleScores(values, metrics_of, excess, boxes, of_classes)

    def _found(self, image: ImageBoxes, threshold: float) -> np.ndarray:
        if self.match_distance:
            return found_points(image, self.match_distance, threshold)
        return found_boxes(*image, threshold=threshold)

    def scoring(self) -> dict[str, Any]:
        return {"match_distance": self.match_distance} if self.match_distance else {}

    def counting(self, threshold: float | None) -> dict[str, Any]:
        if threshold is None:
            return {"counting": {"threshold": DEFAULT_THRESHOLD, "source": "default"}}
        if not 0 <= threshold <= 1:
            raise UserError(f"The threshold must be from 0 to 1, not {threshold}.")
        return {"counting": {"threshold": threshold, "source": "given"}}

    def read_predictions(self, path: Path) -> dict[str, Prediction]:
        table = text_files.read_table(path, ["image_name", *self.number_columns], ["label"])
        found = {}
        for name, entries in entries_by_image(table, _add_box).items():
            rows = np.reshape([numbers for _, numbers in entries], (-1, 5))
            found[name] = Prediction(tuple(label for label, _ in entries), rows[:, 0], rows[:, 1:])
        return found


def _is_plain_transformer(backbone: str) -> bool:
    from dg_keras.networks.backbones.catalogue import backbone_spec  # It needs TensorFlow.

    return bool(backbone_spec(backbone).tapped_blocks)


def _add_box(entries: list[Entry], label: str, row: text_files.Row) -> None:
    score, x1, y1, x2, y2 = numbers = [number_in(row, name) for name in Detection.number_columns]
    if not 0 <= score <= 1:
        raise UserError(f"the score is {score:g}; it must be from 0 to 1")
    if x2 < x1 or y2 < y1:
        raise UserError("the box is reversed; x2 and y2 are its far corner, not its size")
    entries.append((label, numbers))
    if len(entries) == limits.MAX_BOXES_PER_IMAGE + 1:  # say it once an image
        limits.require_box_count(len(entries))


def _by_class(
    images: Sequence[ImageBoxes],
    classes: Sequence[str],
    thresholds: Sequence[float],
    found: Callable[[ImageBoxes, float], np.ndarray],
) -> ByClass:
    """Tally, by class, the boxes above each image's threshold: those that a user is given."""
    pairs = list(zip(images, thresholds, strict=True))
    true = (image.true_classes for image in images)
    said = (image.classes[image.scores > np.float32(cut)] for image, cut in pairs)
    hits = (image.true_classes[found(image, cut)] for image, cut in pairs)

    def names(parts: Iterable[np.ndarray]) -> list[str]:
        return [classes[at] for ids in parts for at in ids if at >= 0]

    return by_class(names(true), names(said), names(hits))


def _image_boxes(example: Example, answer: Prediction, class_ids: Mapping[str, int]) -> ImageBoxes:
    true_boxes = example.as_boxes(0)
    boxes = NO_BOXES if answer.boxes is None else answer.boxes

    def ids(labels: Sequence[str], count: int) -> np.ndarray:
        if len(class_ids) <= 1:  # with one class, labels are not compared
            return np.zeros(count, int)
        return np.array([class_ids.get(label, -1) for label in labels], int)

    true_classes, classes = ids(example.box_labels, len(true_boxes)), ids(answer.labels, len(boxes))
    return ImageBoxes(true_boxes, boxes, answer.scores, true_classes, classes)
