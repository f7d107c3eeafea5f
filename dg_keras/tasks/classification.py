"""The classification task: one label for each image."""

import logging
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from dg_keras.config.keys import Config
from dg_keras.data.dataset import DomainDataset, Example
from dg_keras.data.io import text_files
from dg_keras.data.io.image_facts import Facts
from dg_keras.data.prediction import Prediction
from dg_keras.errors import UserError
from dg_keras.metrics.scoring import ByClass, ExampleScores, balanced_accuracy, by_class, macro_f1
from dg_keras.runs.run_folder import RunFolder
from dg_keras.tasks.predictions_csv import CORNERS, Entry, entries_by_image, number_in
from dg_keras.tasks.task import Task

log = logging.getLogger(__name__)


class Classification(Task):
    name = "classification"
    metric = "accuracy"
    number_columns = ("score",)
    counts_objects = False

    @property
    def models(self) -> ModuleType:
        from dg_keras.tasks import classifier_models

        return classifier_models

    def require_suitable(self, config: Config, dataset: DomainDataset) -> None:
        if config.detector or config.detector_weights:
            raise UserError(f"{dataset.name} holds labels, not boxes, so it takes no detector.")
        if config.tapped_blocks:
            raise UserError("tapped_blocks is for detectors; a classifier reads the last block.")
        if config.lora and config.freeze == "all":
            raise UserError(
                "lora adapts the blocks after the frozen stages, and freeze=all leaves none. "
                "Freeze a number of them: --set freeze=9 adapts the last 4 of 12 blocks."
            )
        if config.tile:
            raise UserError(f"{dataset.name} holds labels, not boxes, so it takes no tiles.")
        for kind in ("scale", "zoom"):
            if kind in config.augment:
                raise UserError(f"The augmentation {kind} is not for classification; crop is.")
        if config.text_pull != "none":
            from dg_keras.tasks import text_head  # It needs TensorFlow.

            text_head.require_suitable(config, dataset)

    def settled(self, config: Config, train: Sequence[Example], facts: Facts) -> dict[str, Any]:
        if config.descriptions and config.text_pull == "none":
            log.warning("Warning: descriptions need SigLIP and text_pull: see --config best.")
            return {"descriptions": {}}
        return {}

    def caches_backbone(self, config: Config) -> bool:
        return config.freeze == "all"

    def inherited(self, earlier: Config, folder: RunFolder) -> dict[str, Any]:
        # A backbone that trained brings its weights with it.
        keys: dict[str, Any] = {"pretrained": earlier.pretrained and self.caches_backbone(earlier)}
        if folder.own_backbone:
            keys["backbone"] = folder.own_backbone
        return keys

    def judge(
        self, examples: Sequence[Example], answers: Sequence[Prediction], *_: Any, **__: Any
    ) -> ExampleScores:
        pairs = zip(examples, answers, strict=True)
        values = [float(answer.labels[:1] == (example.label,)) for example, answer in pairs]

        def classes_at(rows: Sequence[int]) -> ByClass:
            return by_class(
                (str(examples[row].label) for row in rows),
                (label for row in rows for label in answers[row].labels[:1]),
                (str(examples[row].label) for row in rows if values[row]),
            )

        def metrics_of(rows: Sequence[int]) -> dict[str, float]:
            classes = classes_at(rows)
            return {"balanced_accuracy": balanced_accuracy(classes), "macro_f1": macro_f1(classes)}

        return ExampleScores(values, metrics_of, classes=classes_at(range(len(examples))))

    def counting(self, threshold: float | None) -> dict[str, Any]:
        if threshold is not None:
            raise UserError("A classifier has no boxes to count: leave out the threshold.")
        return {}

    def read_predictions(self, path: Path) -> dict[str, Prediction]:
        table = text_files.read_table(path, ["image_name", "label"], ["score", *CORNERS])
        return {
            name: Prediction(tuple(label for label, _ in rows), np.array([n for _, n in rows]))
            for name, rows in entries_by_image(table, _add_label).items()
        }


def _add_label(entries: list[Entry], label: str, row: text_files.Row) -> None:
    if entries:
        if label != entries[0][0]:
            raise UserError(f"an earlier row gives this image the label {entries[0][0]!r}")
    elif not label:
        raise UserError("'label' is empty")
    elif any(row.get(corner) for corner in CORNERS):
        raise UserError("this row has a box, but the data set is for classification")
    else:
        entries.append((label, [number_in(row, "score") if row.get("score") else 1.0]))
