"""How much a difference between two rows owes to the choice of test images."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dg_keras.metrics.detection import DETECTION_F1, mean_f1
from dg_keras.metrics.intervals import interval_over_halves, resampled_interval
from dg_keras.metrics.pairing import match_names
from dg_keras.runs.image_scores import ImageScores
from dg_keras.study.naming import groups_by
from dg_keras.study.records import Record
from dg_keras.study.scores import COUNT_ERROR, MAIN, NOT_A_MEAN, Score
from dg_keras.study.study_data import StudyData


class _Fold(NamedTuple):
    numbers: np.ndarray
    """By run and then by image. A row's run is followed by its baseline's."""
    domains: np.ndarray
    units: list[str]
    """Images of one unit are resampled together."""


def resampled(difference: Score, pairs: Sequence[tuple[Record, Record]], data: StudyData) -> Score:
    """With its interval over images, or over their groups. Seeds are averaged within it."""
    if difference.metric not in (MAIN, COUNT_ERROR):
        return replace(difference, not_resampled=NOT_A_MEAN)
    is_main = difference.metric == MAIN
    by_f1 = is_main and pairs[0][0].metric == DETECTION_F1
    read = data.test_boxes if by_f1 else data.image_scores
    folds = []
    for of_fold in groups_by(pairs, lambda pair: pair[0].planned.fold):
        found = [read(run) for pair in of_fold for run in pair]
        kept = [each for each in found if each]
        scores = [_by_name(each, kept[0]) for each in kept]
        numbers = [s.boxes if by_f1 else s.values if is_main else s.count_errors for s in scores]
        if len(scores) < len(found) or any(each is None for each in numbers):
            return difference
        first = scores[0]
        if not all(np.array_equal(each.names, first.names) for each in scores):
            return replace(difference, not_resampled="other test images")
        units = _units(scores, data.todays_groups(of_fold[0][0]))
        folds.append(_Fold(np.abs(np.array(numbers)), first.domains, units))
    if by_f1:
        return replace(difference, over_images=_f1_interval(folds, difference.comparisons))
    interval = resampled_interval(
        np.concatenate([(f.numbers[0::2] - f.numbers[1::2]).mean(axis=0) for f in folds]),
        np.concatenate([_weights(fold.domains, by_domain=is_main) for fold in folds]),
        np.concatenate([fold.units for fold in folds]),
        difference.comparisons,
    )
    return replace(difference, over_images=interval)


def _units(scores: Sequence[ImageScores], todays: dict[tuple[str, str], str]) -> list[str]:
    # Where only some runs know of groups, theirs hold.
    groups = max((each.groups for each in scores), key=lambda g: np.count_nonzero(g != ""))
    units = []
    for kept, domain, name in zip(groups, scores[0].domains, scores[0].names, strict=True):
        group = kept or todays.get((domain, name))
        units.append(f"group/{group}" if group else f"image/{domain}/{name}")
    return units


def _f1_interval(folds: Sequence[_Fold], comparisons: int) -> tuple[float, float]:
    """F1 is no mean over images, so it is computed anew from each half's counts of boxes."""
    from scipy import sparse  # Slow to import.

    domains: dict[tuple[int, str], int] = {}
    units = defaultdict[str, Counter[int]](Counter)
    runs = len(folds[0].numbers)
    for number, fold in enumerate(folds):
        rows = fold.numbers.swapaxes(0, 1).reshape(len(fold.units), -1)
        for unit, domain, row in zip(fold.units, fold.domains, rows, strict=True):
            start = domains.setdefault((number, domain), len(domains)) * len(row)
            units[unit].update({start + at: row[at] for at in np.flatnonzero(row).tolist()})
    kinds = Counter(tuple(sorted(boxes.items())) for boxes in units.values())
    matrix = sparse.dok_array((len(kinds), len(domains) * runs * 3))
    for at, kind in enumerate(kinds):
        for column, count in kind:
            matrix[at, column] = count

    def difference(halves: np.ndarray) -> np.ndarray:
        scores = mean_f1(halves.reshape(len(halves), len(domains), runs, 3).swapaxes(1, 2))
        return (scores[:, 0::2] - scores[:, 1::2]).mean(axis=1)

    counts = np.array(list(kinds.values()))
    return interval_over_halves(matrix.tocsc(), counts, difference, comparisons)


def _by_name(scores: ImageScores, first: ImageScores) -> ImageScores:
    """In order, and named as in `first`: a stored run may have kept whole paths."""
    if not np.array_equal(scores.names, first.names):
        names = match_names(scores.names.tolist(), first.names.tolist())
        scores = scores._replace(names=np.array([names.get(n, n) for n in scores.names.tolist()]))
    order = np.lexsort((scores.names, scores.domains))
    return ImageScores._make(None if each is None else each[order] for each in scores)


def _weights(domains: np.ndarray, *, by_domain: bool) -> np.ndarray:
    """Each image's share of its fold's score."""
    if not by_domain:
        return np.full(len(domains), 1 / len(domains))
    _, members, counts = np.unique(domains, return_inverse=True, return_counts=True)
    return 1 / (len(counts) * counts[members])
