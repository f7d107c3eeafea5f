"""What became of a planned run, as its folder tells."""

import json
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import pydantic

from dg_keras.errors import UserError
from dg_keras.metrics import detection_f1
from dg_keras.metrics.counting import DEFAULT_THRESHOLD
from dg_keras.metrics.detection_f1 import DETECTION_ACCURACY, boxes_in
from dg_keras.metrics.scoring import box_totals, grouped
from dg_keras.runs.image_scores import ImageScores, read_image_scores, with_boxes
from dg_keras.runs.recorded import Recorded
from dg_keras.runs.run_folder import RunFolder
from dg_keras.settings.config import Config
from dg_keras.sweep.plan_file import FAILURE_NAME, PlannedRun
from dg_keras.tasks import task_named, task_scored_by

Setback = Literal["missing", "failed"]
_TOLERANCE = 1e-7
_FEWEST_EMPTY_IN_VAL = 20
"""A small validation split may draw many empty images by chance."""


class DomainScore(pydantic.BaseModel, allow_inf_nan=False):
    value: float | None
    """None for the F1 of a domain with no objects."""
    count: int
    metrics: dict[str, Any] = {}
    boxes: dict[str, int] | None = None

    @property
    def accuracy(self) -> float:
        """The mean of its images' scores, also where F1 leads."""
        return self.metrics.get(DETECTION_ACCURACY, self.value or 0.0)


class SplitScores(pydantic.BaseModel, allow_inf_nan=False):
    mean: float | None
    worst: float | None
    domains: dict[str, DomainScore]
    metrics: dict[str, float] = {}
    classes: dict[str, dict[str, int | float | None]] | None = None

    @property
    def has_boxes(self) -> bool:
        return all(domain.boxes for domain in self.domains.values())

    @property
    def boxes(self) -> np.ndarray:
        """The `BOX_COUNTS` of each domain, if it `has_boxes`."""
        return boxes_in({"boxes": domain.boxes} for domain in self.domains.values())

    @property
    def finds_nothing(self) -> bool:
        """Whether a detector hits none of the objects."""
        if not self.has_boxes:
            return self.metrics.get("ap50") == 0
        true, _, hits = self.boxes.sum(axis=0)
        return bool(true and not hits)

    def are_those_of(self, scores: ImageScores) -> bool:
        """Whether the images' scores add up to these."""
        if set(scores.domains) != self.domains.keys():
            return False
        for name, domain in self.domains.items():
            values = scores.values[scores.domains == name]
            if len(values) != domain.count or abs(values.mean() - domain.accuracy) > _TOLERANCE:
                return False
        return True

    @property
    def counts(self) -> dict[str, int]:
        return {name: domain.count for name, domain in self.domains.items()}


class Results(pydantic.BaseModel):
    """The part of results.json that a report reads."""

    format: Literal[1]
    algo: str
    dataset: str
    seed: int
    steps: int
    metric: str
    selection: str
    selected_by: str | None = None
    selected_step: int | None = None
    splits: dict[str, SplitScores]
    in_distribution: list[str]
    data_fingerprint: str
    data_digest: str | None = None
    counting: dict[str, Any] = {}
    drawn_scheme: str | None = None

    @property
    def task(self) -> str:
        return task_scored_by(self.metric).name

    @pydantic.model_validator(mode="after")
    def _tell_test_domains_apart(self) -> "Results":
        """Some stored runs do not say that they validated on a domain that they test on."""
        val, test = (self.splits.get(name) for name in ("val", "test"))
        untrained = self.selection == "held_out_domains" or "test" not in self.in_distribution
        if untrained and val and test and {*val.counts} & {*test.counts}:
            self.selection = "test_domain"
        return self


class Stored(NamedTuple):
    config: Config
    recorded: Recorded


@dataclass(eq=False)
class Record:
    planned: PlannedRun
    folder: RunFolder
    results: Results | None = None
    failure: str | None = None

    @property
    def setback(self) -> Setback | None:
        return None if self.results else "missing" if self.failure is None else "failed"

    @cached_property
    def stored(self) -> Stored | None:
        """What its config.yaml holds, which the scores can do without."""
        try:
            return Stored(*self.folder.read_config())
        except UserError:
            return None

    def split(self, name: str) -> SplitScores | None:
        return self.results.splits.get(name) if self.results else None

    @property
    def metric(self) -> str | None:
        return self.results.metric if self.results else None

    @property
    def is_oracle(self) -> bool:
        """Whether a part of its test domain is set apart, to choose among trials."""
        return self.stored.config.oracle if self.stored else bool(self.planned.config.get("oracle"))

    @property
    def is_before_f1(self) -> bool:
        """Whether it is a detector's run that was stored with no regard to empty images."""
        if not self.results or self.results.selected_by:
            return False
        if detection_f1.is_wheat_benchmark(self.results.dataset):
            return False
        return task_scored_by(self.results.metric).counts_objects

    def image_scores(self, split: str) -> ImageScores | None:
        """As the run kept them, if they give its results."""
        with suppress(UserError, ValueError):
            scores, own = read_image_scores(self.folder, split), self.split(split)
            if scores and own and own.are_those_of(scores):
                return scores
        return None

    def count_boxes(self, split: str, scores: ImageScores | None = None) -> bool:
        """Give a stored run's domains their `boxes`. False if its files no longer tell them."""
        if (own := self.split(split)) and not own.has_boxes:
            scores = self.with_boxes(split, scores or self.image_scores(split))
            if scores and scores.boxes is not None:
                for name, rows in grouped(scores.domains.tolist()).items():
                    own.domains[name].boxes = box_totals(scores.boxes[rows])
        return bool(own and own.has_boxes)

    def with_boxes(self, split: str, scores: ImageScores | None) -> ImageScores | None:
        if scores and scores.boxes is None and scores.count_errors is not None and self.results:
            threshold = self.results.counting.get("threshold", DEFAULT_THRESHOLD)
            with suppress(UserError, KeyError, OSError):
                file = self.folder.predictions / f"{split}.csv"
                return with_boxes(scores, task_named("detection").read_predictions(file), threshold)
        return scores

    def often_empty(self, split: str, scores: ImageScores | None = None) -> bool:
        """Whether a split of a detector's run is known to hold many empty images."""
        fewest = _FEWEST_EMPTY_IN_VAL if split == "val" else detection_f1.FEWEST_EMPTY
        if (own := self.split(split)) is None:
            return False
        if not own.has_boxes and (scores := scores or self.image_scores(split)):
            # An empty image scores 0 or 1. If few do, the predictions need not be read.
            may_be_empty = np.isin(scores.values, (0, 1))
            of_domains = grouped(scores.domains.tolist()).values()
            most = [(int(may_be_empty[rows].sum()), len(rows)) for rows in of_domains]
            if detection_f1.often_empty(most, fewest):
                self.count_boxes(split, scores)
        known = [(d.boxes["empty_images"], d.count) for d in own.domains.values() if d.boxes]
        return bool(known) and detection_f1.often_empty(known, fewest)

    def history(self) -> list[dict[str, Any]]:
        """Empty if the file is gone or damaged: the tables do not need it."""
        try:
            return [json.loads(line) for line in self.folder.history.read_bytes().splitlines()]
        except (FileNotFoundError, ValueError):
            return []


def read_record(root: Path, planned: PlannedRun) -> Record:
    folder = RunFolder(root / planned.folder)
    try:
        results = Results.model_validate_json(folder.results_file.read_bytes())
    except FileNotFoundError:
        return Record(planned, folder, failure=_failure(folder.path / FAILURE_NAME))
    except pydantic.ValidationError:
        damage = "results.json is damaged, or from a newer dg_keras. Delete it and run again."
        return Record(planned, folder, failure=damage)
    if planned.extended_to not in (None, results.steps):
        return Record(planned, folder, failure=_failure(folder.path / FAILURE_NAME))
    return Record(planned, folder, results)


def _failure(path: Path) -> str | None:
    try:
        text = path.read_text("utf-8", errors="replace").strip()
    except FileNotFoundError:
        return None
    return " ".join(text.partition("\n\n")[0].split())  # A traceback may follow.
