"""Which trial stands for a method, a fold and a seed. No score of `test` is read here."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dg_keras.data.schemes import ORACLE_SPLIT
from dg_keras.errors import DIVERGED
from dg_keras.metrics.detection_f1 import DETECTION_F1
from dg_keras.metrics.scoring import selection_score
from dg_keras.sweep.plan_file import Selection
from dg_keras.sweep.records import Record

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
