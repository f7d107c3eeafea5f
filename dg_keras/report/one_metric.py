"""Putting all of a study's detectors on one score, whichever version or data chose theirs."""

from collections.abc import Sequence

from dg_keras.errors import counted
from dg_keras.metrics.detection_f1 import DETECTION_ACCURACY, DETECTION_F1, led_by_f1
from dg_keras.report.study_data import StudyData
from dg_keras.sweep.records import Record, SplitScores

_WHY = (
    "Empty images are common, so detectors are compared by F1: detection accuracy would reward "
    "finding nothing."
)


def put_on_one_metric(records: Sequence[Record], data: StudyData) -> list[str]:
    """If any run needs F1, change the results of all to it, in memory. Returns notes."""
    runs = {id(run.results): run for run in records if run.results}.values()
    others = [run for run in runs if run.metric == DETECTION_ACCURACY]
    if not any(run.metric == DETECTION_F1 or _needs_f1(run, data) for run in runs):
        return []
    lost = [run for run in others if not _change_to_f1(run, data)]
    notes = [_WHY]
    if lost:
        notes.append(
            f"Warning: {counted(len(lost), 'run')}, such as {lost[0].planned.folder}, cannot be "
            "scored by F1, since predictions or data are gone. Those scores are left out."
        )
    if misled := list(filter(_may_have_kept_a_blind_model, others)):
        notes.append(
            f"Warning: {counted(len(misled), 'run')}, such as {misled[0].planned.folder}, kept the "
            "checkpoint with the best detection accuracy, which may find less than a later one. "
            "Train anew to choose by F1."
        )
    return notes


def _needs_f1(run: Record, data: StudyData) -> bool:
    if not run.is_before_f1:
        return False
    return any(run.often_empty(name, data.image_scores(run, name)) for name in ("test", "val"))


def _may_have_kept_a_blind_model(run: Record) -> bool:
    is_early = run.results and run.results.selected_step != run.results.steps
    return bool(is_early and run.is_before_f1 and run.often_empty("val"))


def _change_to_f1(run: Record, data: StudyData) -> bool:
    """Whether all of its splits could be changed. Any other is dropped."""
    assert run.results
    before = run.results.splits
    changed = {
        name: SplitScores.model_validate(led_by_f1(split.model_dump()))
        for name, split in before.items()
        if split.has_boxes or run.count_boxes(name, data.image_scores(run, name))
    }
    run.results.splits, run.results.metric = changed, DETECTION_F1
    return len(changed) == len(before)
