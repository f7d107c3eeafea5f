"""What became of a planned run, as its folder tells."""

import json
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import pydantic

from dg_keras.config.keys import Config
from dg_keras.data.splits.schemes import ORACLE_SPLIT
from dg_keras.errors import DIVERGED, UserError
from dg_keras.metrics import detection
from dg_keras.metrics.detection import DEFAULT_THRESHOLD, DETECTION_ACCURACY, DETECTION_F1, boxes_in
from dg_keras.metrics.scoring import box_totals, positions_by_key, selection_score
from dg_keras.runs.image_scores import ImageScores, read_image_scores, with_boxes
from dg_keras.runs.recorded import Recorded
from dg_keras.runs.run_folder import RunFolder
from dg_keras.study.plan_file import FAILURE_NAME, PlannedRun, Selection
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


class StoredResults(pydantic.BaseModel):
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
    def _tell_test_domains_apart(self) -> "StoredResults":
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
    results: StoredResults | None = None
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
        if detection.is_wheat_benchmark(self.results.dataset):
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
                for name, rows in positions_by_key(scores.domains.tolist()).items():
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
        fewest = _FEWEST_EMPTY_IN_VAL if split == "val" else detection.FEWEST_EMPTY
        if (own := self.split(split)) is None:
            return False
        if not own.has_boxes and (scores := scores or self.image_scores(split)):
            # An empty image scores 0 or 1. If few do, the predictions need not be read.
            may_be_empty = np.isin(scores.values, (0, 1))
            of_domains = positions_by_key(scores.domains.tolist()).values()
            most = [(int(may_be_empty[rows].sum()), len(rows)) for rows in of_domains]
            if detection.often_empty(most, fewest):
                self.count_boxes(split, scores)
        known = [(d.boxes["empty_images"], d.count) for d in own.domains.values() if d.boxes]
        return bool(known) and detection.often_empty(known, fewest)

    def history(self) -> list[dict[str, Any]]:
        """Empty if the file is gone or damaged: the tables do not need it."""
        try:
            return [json.loads(line) for line in self.folder.history.read_bytes().splitlines()]
        except (FileNotFoundError, ValueError):
            return []


def read_record(root: Path, planned: PlannedRun) -> Record:
    folder = RunFolder(root / planned.folder)
    try:
        results = StoredResults.model_validate_json(folder.results_file.read_bytes())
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


# SEAM Which trial stands for a method, a fold and a seed. No score of `test` is read here.


TIE_DIGITS = 12
"""Means of equal scores may differ beyond this, by rounding."""


@dataclass(frozen=True)
class Choice:
    record: Record | None = None
    """The finished run to report."""
    problem: str | None = None
    """Why there is none."""
    validation: float | None = None
    """The score that won, if there were trials to choose among."""


def choose(records: Sequence[Record], selection: Selection) -> Choice:
    """The best trial on validation, and the lowest of equals. One that diverged has lost.

    It is never the best of only those that have finished.
    """
    reported = {r.planned.trial: r for r in records if r.planned.held_out is None}
    trials = sorted({record.planned.trial for record in records})
    best, validation = trials[0], None
    split = ORACLE_SPLIT if selection == "oracle" else "val"
    if len(trials) > 1:
        by_domain = selection == "leave_one_domain_out"
        judges = [r for r in records if (r.planned.held_out is not None) == by_domain]
        lost = {r.planned.trial for r in judges if DIVERGED in (r.failure or "")}
        if len(lost) < len(trials):
            trials = [trial for trial in trials if trial not in lost]
            judges = [r for r in judges if r.planned.trial not in lost]
        if problem := _setback(judges):
            return Choice(problem=problem)
        if not all(record.split(split) for record in judges):
            return Choice(problem="no validation split")
        metric = _metric_of(judges, split)
        if metric == DETECTION_F1 and not all(record.count_boxes(split) for record in judges):
            return Choice(problem="not scored")
        domains = defaultdict[int, list[dict[str, Any]]](list)
        for record in judges:
            domains[record.planned.trial] += _validation_domains(record, split)
        if len(domains) < len(trials):
            return Choice(problem="missing")
        scores = {trial: selection_score(domains[trial], metric) for trial in trials}
        best = max(trials, key=lambda trial: round(scores[trial], TIE_DIGITS))
        validation = scores[best]
    if problem := reported[best].setback if best in reported else "missing":
        return Choice(problem=problem)
    return Choice(reported[best], validation=validation)


def _metric_of(judges: Sequence[Record], split: str) -> str:
    """One for all trials. Like each run's own, it rests on no test image."""
    for run in judges:
        by_f1 = run.results and run.results.selected_by == DETECTION_F1
        by_f1 = by_f1 or (split == ORACLE_SPLIT and run.metric == DETECTION_F1)
        if by_f1 or (run.is_before_f1 and run.often_empty("val")):
            return DETECTION_F1
    return "accuracy"


def _validation_domains(record: Record, name: str) -> list[dict[str, Any]]:
    split = record.split(name)
    assert split
    return [own.model_dump() | {"value": own.accuracy} for own in split.domains.values()]


def _setback(records: Sequence[Record]) -> str | None:
    setbacks = {record.setback for record in records}
    return next((kind for kind in ("failed", "missing") if kind in setbacks), None)
