import numpy as np
import pytest

from dg_keras.data.prediction import Prediction
from dg_keras.labelling.usefulness import uncertainty_of, worth_labelling


def clumps(sizes):
    kinds = np.repeat(np.arange(len(sizes)), sizes)
    noise = np.random.default_rng(0).normal(0, 0.02, (len(kinds), 8))
    return np.eye(8)[kinds] + noise, kinds


def test_each_kind_of_image_is_chosen_once_and_the_commonest_first():
    features, kinds = clumps([30, 200, 60, 100])
    assert kinds[worth_labelling(features, np.zeros(390), 4, seed=0)].tolist() == [1, 3, 2, 0]


def test_an_uncertain_kind_comes_before_a_commoner_sure_one():
    features, kinds = clumps([100, 70])
    assert kinds[worth_labelling(features, 0.5 * kinds, 2, seed=0)].tolist() == [1, 0]


def test_no_image_is_chosen_twice_even_among_copies():
    assert sorted(worth_labelling(np.ones((5, 3)), np.zeros(5), 9, seed=0)) == [0, 1, 2, 3, 4]
    assert worth_labelling(np.ones((0, 3)), np.zeros(0), 9, seed=0) == []


def test_a_large_site_is_sampled_from_end_to_end_and_repeatably():
    features, kinds = clumps([50_000, 50_000])
    chosen = worth_labelling(features, np.zeros(len(kinds)), 2, seed=3)
    assert sorted(kinds[chosen]) == [0, 1]
    assert chosen == worth_labelling(features, np.zeros(len(kinds)), 2, seed=3)


def test_uncertainty_by_hand():
    assert uncertainty_of(Prediction(("a",), np.float32(0.7)), 0.0) == pytest.approx(0.3)
    boxes = Prediction(("a",) * 3, np.array([1.0, 0.4, 0.1]), np.zeros((3, 4)))
    assert uncertainty_of(boxes, 0.4) == pytest.approx((0.4 * 1 + 0.1 * 0.25) / 1.5)
    assert uncertainty_of(Prediction((), np.zeros(0), np.zeros((0, 4))), 0.4) == 0
