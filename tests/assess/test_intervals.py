"""The intervals, against hand calculations, exact sums and simulation."""

import numpy as np
import pytest
from scipy import stats

from dg_keras.assess.classifier import class_share_intervals, hits_interval
from dg_keras.assess.estimates import Pieces
from dg_keras.assess.shared_errors import SharedErrors
from dg_keras.assess.totals import StratifiedTotal, subtotal, total_interval


def sampled(true, rows):
    known = np.full(len(true), np.nan)
    known[rows] = true[rows]
    return known


def test_a_total_by_hand():
    # Errors 1 2 3 4 5: mean 3, variance 2.5, and 13 / 5 imagined. So 1000 + 100 * 3, less
    # t(4) = 2.776 times sqrt(100^2 * (1 - 5 / 100) * 5.1 / 5) = 273.3.
    total = total_interval([subtotal(np.full(100, 10.0), sampled(11.0 + np.arange(100), range(5)))])
    assert (total.estimate, total.low) == (1300, 1026)
    assert 1300 + 273.3 < total.high < 1300 + 1.2 * 273.3


def test_a_clear_slope_gives_the_least_squares_total():
    random = np.random.default_rng(0)
    predicted = random.uniform(0, 200, 500).round()
    known = sampled(0.6 * predicted + random.normal(9, 2, 500), range(100))
    line = np.polyfit(predicted[:100], known[:100], 1)
    expected = known[:100].sum() + np.polyval(line, predicted[100:]).sum()
    assert subtotal(predicted, known).estimate == pytest.approx(expected, rel=1e-3)
    assert (known - predicted)[:100].mean() * 500 + predicted.sum() != pytest.approx(
        expected, rel=0.01
    )


def test_a_total_is_exact_only_when_all_were_counted():
    true = np.full(30, 7.0)
    assert total_interval([subtotal(true - 2, true)]) == (210, 210, 210)
    for checked in (5, 29):
        total = total_interval([subtotal(true - 2, sampled(true, range(checked)))])
        assert total.low < total.estimate == 210 < total.high
    nothing = total_interval([subtotal(np.zeros(100), sampled(np.zeros(100), range(10)))])
    assert nothing.low == nothing.estimate == 0 < nothing.high


def test_a_total_is_never_below_what_was_counted():
    predicted, true = np.array([50.0] * 5 + [1.0] * 20), np.ones(25)
    total = total_interval([subtotal(predicted, sampled(true, range(5)))])
    assert total.low == total.estimate == 5 < total.high


def field(random, images, mean, recall):
    true = random.negative_binomial(20, 20 / (20 + mean), images)
    return random.binomial(true, recall) + random.poisson(mean / 20, images) * 1.0, true * 1.0


@pytest.mark.parametrize(("mean", "most_error"), [(40, 0.04), (2, 0.15), (0.2, 0.6)])
def test_ten_counts_a_field_cover_the_total(mean, most_error):
    random = np.random.default_rng(0)
    fields = [field(random, 80, mean, 0.7), field(random, 300, mean, 0.9)]
    for chosen in (fields[:1], fields):
        truth, totals = sum(true.sum() for _, true in chosen), []
        for _ in range(400):
            parts = [subtotal(x, sampled(y, random.permutation(len(y))[:10])) for x, y in chosen]
            totals.append(total_interval(parts))
        estimate, low, high = np.transpose(totals) / truth
        assert np.mean((low <= 1) & (high >= 1)) >= 0.93
        assert np.abs(estimate - 1).mean() < most_error
        assert estimate.mean() == pytest.approx(1, abs=most_error / 4)


def test_a_few_images_in_which_the_model_fails_are_allowed_for():
    random = np.random.default_rng(0)
    true = random.poisson(50, 400) * 1.0
    predicted = np.where(np.arange(400) < 20, 0.0, true - random.poisson(3, 400))
    draws = (sampled(true, random.permutation(400)[:10]) for _ in range(300))
    _, low, high = np.transpose([total_interval([subtotal(predicted, known)]) for known in draws])
    assert np.mean((low <= true.sum()) & (true.sum() <= high)) >= 0.92


def test_a_borrowed_interval_covers_plots_whose_images_err_alike():
    random, plots = np.random.default_rng(0), np.arange(600).reshape(60, 10)
    true = random.poisson(50, 600) * 1.0
    predicted, covered = true - np.repeat(random.normal(8, 6, 60).round(), 10), []
    pieces = Pieces.whole(predicted, [np.arange(600) // 10])
    for _ in range(20):
        known = sampled(true, random.permutation(600)[:20])
        site = StratifiedTotal(predicted, known, [np.arange(600)], pieces)
        for plot, total in zip(plots, site.totals(list(plots), None)[1:], strict=True):
            _, low, high = total_interval(total.parts)
            covered.append(low <= true[plot].sum() <= high)
    assert 0.93 <= np.mean(covered) < 1


def test_groups_that_err_alike_share_their_counts_and_others_keep_their_own():
    random, group = np.random.default_rng(0), np.arange(200) // 20
    predicted, counted = random.poisson(50, 200) * 1.0, np.flatnonzero(np.arange(180) % 20 < 4)
    last = np.flatnonzero(group == 9)  # It has no count.

    def fit(errors):
        known = sampled(predicted + errors[group] + random.normal(0, 1, 200), counted)
        shared = SharedErrors(predicted, known, Pieces.whole(predicted, [group]), 0 * group)
        found = np.bincount(group, shared.expected - predicted) / 20
        return found, np.sqrt(shared.variances([last])[0]) / 20

    found, alike = fit(np.full(10, 6))
    assert found == pytest.approx(6, abs=1) and alike < 1.5
    errors = np.array([-12, -9, -6, -3, 0, 3, 6, 9, 12, 0])
    found, apart = fit(errors)
    assert found == pytest.approx(errors, abs=2)
    assert apart == pytest.approx(errors[:9].std(ddof=1), rel=0.3)


def test_an_accuracy_is_covered_whatever_it_is():
    limits = np.array([hits_interval(hits, 10, 60)[1:] for hits in range(11)])
    for truth in range(61):
        inside = np.flatnonzero((limits[:, 0] <= truth) & (truth <= limits[:, 1]))
        assert stats.hypergeom.pmf(inside, 60, truth, 10).sum() >= 0.95
    assert hits_interval(7, 10, 10) == (7, 7, 7)


def test_in_a_large_site_the_interval_is_clopper_and_pearsons():
    peer = stats.binomtest(17, 20).proportion_ci()
    assert hits_interval(17, 20, 10**5).per(10**5) == pytest.approx((0.85, *peer), abs=1e-3)


def test_class_shares_are_corrected_and_covered():
    random, names = np.random.default_rng(0), np.array(["a", "b", "c"])
    true = random.choice(names, 200, p=[0.6, 0.35, 0.05]).tolist()
    predicted = ["a" if name == "b" and random.random() < 0.5 else name for name in true]
    found = []
    for _ in range(150):
        rows = set(random.permutation(200)[:20])
        known = [name if at in rows else None for at, name in enumerate(true)]
        found.append(list(class_share_intervals(predicted, known, names).values()))
    estimate, low, high = np.moveaxis(found, 2, 0)
    truth = np.array([true.count(name) / 200 for name in names])
    assert ((low <= truth) & (truth <= high)).mean(axis=0).min() >= 0.95
    assert estimate.sum(axis=1) == pytest.approx(1)
    assert estimate.mean(axis=0) == pytest.approx(truth, abs=0.02)
    exact = class_share_intervals(predicted, true, names)
    assert np.array(list(exact.values())) == pytest.approx(np.tile(truth[:, None], 3))
