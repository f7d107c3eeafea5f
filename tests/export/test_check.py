"""An export's check forgives rounding, ties and flips at a threshold, and nothing else."""

import numpy as np
import pytest
from scipy.special import softmax

from dg_keras.export.conversion import TOLERANCES, compare_boxes, compare_labels

THRESHOLD, SLOTS = np.float32(0.5), 300


def rows(seed):
    """Of x1 y1 x2 y2 score class: four that count, and a crowd of faint ones."""
    random = np.random.default_rng(seed)
    corners = random.uniform(0, 400, (200, 2))
    scores = np.r_[0.9, 0.8, 0.7, 0.50001, np.linspace(0.4, 0.2, 196)]
    return np.column_stack([corners, corners + 30, scores, random.integers(0, 2, 200)])


def outputs(table):
    table = table[np.argsort(-table[:, 4])]
    padded = np.pad(table, ((0, SLOTS - len(table)), (0, 0))).astype("float32")[None]
    found = {"boxes": padded[..., :4], "scores": padded[..., 4], "classes": padded[..., 5]}
    return {**found, "num_detections": [len(table)], "count": [np.sum(table[:, 4] > 0.5)]}


def compared(change, quantise=None):
    tables = [rows(seed) for seed in range(3)]
    found = [outputs(change(table)) for table in tables]
    return compare_boxes(list(map(outputs, tables)), found, quantise, THRESHOLD)


def with_a_tie_the_other_way(table):
    return table + np.outer(np.arange(200) == 50, [8, 0, 8, 0, 0, 0])


@pytest.mark.parametrize(
    "change", [lambda t: t - [0.01, 0, 0, 0, 2e-5, 0], lambda t: t[:-1], with_a_tie_the_other_way]
)
def test_rounding_flips_and_ties_pass(change):
    assert compared(change).holds


GROSS_FAULTS = {
    "x for y": lambda t: t[:, [1, 0, 3, 2, 4, 5]],
    "one class": lambda t: t * [1, 1, 1, 1, 1, 0],
    "the best lost": lambda t: t[2:],
    "nothing found": lambda t: t[:0],
    "squared scores": lambda t: t ** [1, 1, 1, 1, 2, 1],
}


@pytest.mark.parametrize("quantise", TOLERANCES)
@pytest.mark.parametrize("fault", GROSS_FAULTS)
def test_a_gross_fault_fails_at_any_precision(fault, quantise):
    assert not compared(GROSS_FAULTS[fault], quantise).holds


@pytest.mark.parametrize("shift", [[0.5, 0, 0.5, 0, 0, 0], [0, 0, 0, 0, 0.005, 0]])
def test_a_slight_fault_passes_only_for_quantised_weights(shift):
    assert not compared(lambda t: t + shift).holds
    assert compared(lambda t: t + shift, "int8").holds


def test_a_count_by_another_threshold_fails():
    sound = outputs(rows(0))
    assert not compare_boxes([sound], [{**sound, "count": [3]}], "int8", THRESHOLD).holds


def test_finding_nothing_on_both_sides_proves_nothing():
    nothing = [outputs(rows(0)[:0])]
    assert not compare_boxes(nothing, nothing, None, THRESHOLD).evidence
    assert compared(lambda t: t).evidence >= 1


def test_among_a_few_boxes_none_is_spared():
    one = rows(0)[:1]
    assert not compare_boxes([outputs(one)], [outputs(one * 0.9)], None, THRESHOLD).holds


@pytest.mark.parametrize(("factor", "holds"), [(1.0001, True), (1.1, False)])
def test_a_classifier_that_is_always_sure_still_shows_a_fault(factor, holds):
    logits = np.array([[20.0, 0, 1], [2, 25, 0]])
    ours, theirs = ({"probabilities": softmax(logits * x, axis=1)} for x in (1, factor))
    assert np.abs(ours["probabilities"] - theirs["probabilities"]).max() < 1e-6
    assert compare_labels([ours], [theirs], None).holds == holds
