"""What became of each planned run, as its folder tells, and the choice among trials."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pydantic

from dg_keras.config.keys import Config
from dg_keras.data.splits.schemes import ORACLE_SPLIT
from dg_keras.errors import DIVERGED, UserError
from dg_keras.metrics.detection import (
    DEFAULT_THRESHOLD,
    DETECTION_ACCURACY,
    DETECTION_F1,
    FEWEST_EMPTY,
    boxes_in,
    is_wheat_benchmark,
    often_empty,
)
from dg_keras.metrics.scoring import box_totals, selection_score
from dg_keras.runs.image_scores import ImageScores, read_image_scores
from dg_keras.runs.migrate import box_counts
from dg_keras.runs.recorded import Combination, Recorded
from dg_keras.runs.run_folder import RunFolder
from dg_keras.study.plan_file import PlannedRun, Selection, read_failure
from dg_keras.tasks import task_named

_TOLERANCE = 1e-7
_TIE_DIGITS = 12
"""Means of equal scores may differ beyond this digit, by rounding."""
_FEWEST_EMPTY_IN_VAL = 20
"""A small validation split may draw many empty images by chance."""


class DomainScore(pydantic.BaseModel, allow_inf_nan=False):
    value: float | None
    """The F1 of a domain with no objects is None."""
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
    def counts(self) -> dict[str, int]:
        return {name: domain.count for name, domain in self.domains.items()}

    @property
    def has_boxes(self) -> bool:
        return all(domain.boxes for domain in self.domains.values())

    @property
    def boxes(self) -> np.ndarray:
        """Each domain's numbers of true boxes, confident ones and hits."""
        return boxes_in({"boxes": domain.boxes} for domain in self.domains.values())

    @property
    def finds_nothing(self) -> bool:
        """Tell whether a detector hits none of the objects."""
        if not self.has_boxes:
            return self.metrics.get("ap50") == 0
        true, _, hits = self.boxes.sum(axis=0)
        return bool(true and not hits)

    def follow_from(self, scores: ImageScores) -> bool:
        """Tell whether the images' scores add up to these."""
        if set(scores.domains) != self.domains.keys():
            return False
        for name, domain in self.domains.items():
            values = scores.values[scores.domains == name]
            if len(values) != domain.count or abs(values.mean() - domain.accuracy) > _TOLERANCE:
                return False
        return True


class StoredResults(pydantic.BaseModel):
    """The part of results.json that a report reads."""

    algo: str
    dataset: str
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
    def count_threshold(self) -> float:
        return self.counting.get("threshold", DEFAULT_THRESHOLD)


class StoredConfig(NamedTuple):
    config: Config
    recorded: Recorded


@dataclass(eq=False)
class Record:
    """A planned run, with its results or the reason that it failed. With neither, it is missing."""

    planned: PlannedRun
    folder: RunFolder
    results: StoredResults | None = None
    failure: str | None = None

    def move(self, **place: Any) -> Self:
        """Give it another place in the table, such as the `method` of another row."""
        self.planned = self.planned.model_copy(update=place)
        return self

    @property
    def setback(self) -> str | None:
        if self.results:
            return None
        return "missing" if self.failure is None else "failed"

    @cached_property
    def stored(self) -> StoredConfig | None:
        """What its config.yaml holds, which the scores can do without."""
        with suppress(UserError):
            return StoredConfig(*self.folder.read_config())
        return None

    @property
    def metric(self) -> str | None:
        return self.results.metric if self.results else None

    @property
    def is_oracle(self) -> bool:
        """Tell whether a part of its test domain is set apart, to choose among trials."""
        return self.stored.config.oracle if self.stored else bool(self.planned.config.get("oracle"))

    @property
    def is_adapted(self) -> bool:
        return bool(self.stored and self.stored.recorded.adaptations)

    @property
    def combination(self) -> Combination | None:
        return self.stored.recorded.combination if self.stored else None

    def split(self, name: str) -> SplitScores | None:
        return self.results.splits.get(name) if self.results else None

    def image_scores(self, split: str) -> ImageScores | None:
        """Read the score of each image, if the run kept them and they give its results."""
        with suppress(UserError, ValueError):
            scores, own = read_image_scores(self.folder, split), self.split(split)
            if scores and own and own.follow_from(scores):
                return scores
        return None

    @property
    def ignored_empty_images(self) -> bool:
        """Tell whether it is a detector whose model was chosen with no regard to empty images."""
        if not self.results or self.results.selected_by or is_wheat_benchmark(self.results.dataset):
            return False
        return self.results.metric in (DETECTION_ACCURACY, DETECTION_F1)

    def with_boxes(self, split: str, scores: ImageScores | None) -> ImageScores | None:
        """Add the counts of boxes to images' scores that lack them, from the predictions."""
        if scores and scores.boxes is None and scores.count_errors is not None and self.results:
            with suppress(UserError, KeyError, OSError):
                file = self.folder.predictions / f"{split}.csv"
                said = task_named("detection").read_predictions(file)
                answers, threshold = [said[n] for n in scores.names], self.results.count_threshold
                boxes = box_counts(scores.values, scores.count_errors, answers, threshold)
                return scores._replace(boxes=boxes)
        return scores

    def count_boxes(self, split: str, scores: ImageScores | None = None) -> bool:
        """Give a split's domains their `boxes`. Return False if its files no longer tell them."""
        own = self.split(split)
        if own and not own.has_boxes:
            scores = self.with_boxes(split, scores or self.image_scores(split))
            if scores and scores.boxes is not None:
                for name, domain in own.domains.items():
                    domain.boxes = box_totals(scores.boxes[scores.domains == name])
        return bool(own and own.has_boxes)

    def often_empty(self, split: str, scores: ImageScores | None = None) -> bool:
        """Tell whether a split of a detector's run is known to hold many empty images."""
        fewest = _FEWEST_EMPTY_IN_VAL if split == "val" else FEWEST_EMPTY
        if (own := self.split(split)) is None:
            return False
        if not own.has_boxes and (scores := scores or self.image_scores(split)):
            # An empty image scores 0 or 1. If few do, the predictions need not be read.
            maybe_empty = Counter(scores.domains[np.isin(scores.values, (0, 1))])
            if often_empty([(maybe_empty[name], n) for name, n in own.counts.items()], fewest):
                self.count_boxes(split, scores)
        known = [(d.boxes["empty_images"], d.count) for d in own.domains.values() if d.boxes]
        return bool(known) and often_empty(known, fewest)


def read_record(root: Path, planned: PlannedRun) -> Record:
    folder = RunFolder(root / planned.folder)
    if folder.results_file.exists():
        try:
            results = StoredResults.model_validate(folder.read_results())
        except (UserError, pydantic.ValidationError):
            damage = "results.json is damaged, or from a newer dg_keras. Delete it and run again."
            return Record(planned, folder, failure=damage)
        if planned.extended_to in (None, results.steps):
            return Record(planned, folder, results)
    return Record(planned, folder, failure=read_failure(folder.path))


@dataclass(frozen=True)
class Choice:
    """The finished run that stands for a row, a fold and a seed, or the reason that none does."""

    record: Record | None = None
    problem: str | None = None
    validation: float | None = None
    """The score that won, if there were trials to choose among."""


def choose(records: Sequence[Record], selection: Selection) -> Choice:
    """Choose the best trial on validation, and the lowest of equals. No test score is read.

    A trial that diverged has lost. While any other is unfinished, nothing is chosen.
    """
    trials = sorted({run.planned.trial for run in records})
    best, validation = trials[0], None
    if len(trials) > 1:
        by_domain = selection == "leave_one_domain_out"
        judged = [run for run in records if (run.planned.held_out is not None) == by_domain]
        diverged = {run.planned.trial for run in judged if DIVERGED in (run.failure or "")}
        trials = [trial for trial in trials if trial not in diverged] or trials
        judged = [run for run in judged if run.planned.trial in trials]
        scores = _validation_scores(judged, ORACLE_SPLIT if selection == "oracle" else "val")
        if isinstance(scores, str):
            return Choice(problem=scores)
        if len(scores) < len(trials):
            return Choice(problem="missing")
        best = max(trials, key=lambda trial: round(scores[trial], _TIE_DIGITS))
        validation = scores[best]
    reported = {run.planned.trial: run for run in records if run.planned.held_out is None}
    if problem := reported[best].setback if best in reported else "missing":
        return Choice(problem=problem)
    return Choice(reported[best], validation=validation)


def _validation_scores(runs: Sequence[Record], split: str) -> dict[int, float] | str:
    """Score every trial by one metric, or say why that cannot be done."""
    if setbacks := {run.setback for run in runs if run.setback}:
        return "failed" if "failed" in setbacks else "missing"
    if not all(run.split(split) for run in runs):
        return "no validation split"
    by_f1 = any(_selects_by_f1(run, split) for run in runs)
    if by_f1 and not all(run.count_boxes(split) for run in runs):
        return "not scored"
    domains = defaultdict[int, list[dict[str, Any]]](list)
    for run in runs:
        assert run.results
        for own in run.results.splits[split].domains.values():
            domains[run.planned.trial].append(own.model_dump() | {"value": own.accuracy})
    metric = DETECTION_F1 if by_f1 else "accuracy"
    return {trial: selection_score(own, metric) for trial, own in domains.items()}


def _selects_by_f1(run: Record, split: str) -> bool:
    if run.results and run.results.selected_by == DETECTION_F1:
        return True
    if split == ORACLE_SPLIT and run.metric == DETECTION_F1:
        return True
    return run.ignored_empty_images and run.often_empty("val")
