import numpy as np
import pytest

from dg_keras.pipeline.sampling import Sampler

DOMAINS = np.random.default_rng(0).permutation(np.repeat([0, 1, 2], [3, 10, 40]))


def drawn(sampler, steps):
    return np.concatenate([sampler.batch(step) for step in steps])


def test_a_uniform_epoch_is_every_example_once_in_a_new_order():
    sampler = Sampler(DOMAINS, 8, "uniform", seed=0)
    first, second = drawn(sampler, range(7)), drawn(sampler, range(7, 14))
    assert sorted(first) == sorted(second) == list(range(53))
    assert list(first) != list(second)


def test_a_balanced_batch_has_equal_shares_and_goes_through_each_domain():
    sampler = Sampler(DOMAINS, 12, "balanced", seed=0)
    assert all(list(np.bincount(DOMAINS[sampler.batch(step)])) == [4, 4, 4] for step in range(30))
    counts = np.bincount(drawn(sampler, range(30)))
    np.testing.assert_array_equal(counts, np.array([40, 12, 3])[DOMAINS])


@pytest.mark.parametrize("size", [2, 7])
def test_spare_places_go_to_different_domains_evenly(size):
    sampler = Sampler(DOMAINS, size, "balanced", seed=0)
    counts = np.array([np.bincount(DOMAINS[sampler.batch(s)], minlength=3) for s in range(600)])
    assert (np.ptp(counts, axis=1) == 1).all()
    np.testing.assert_allclose(counts.mean(axis=0), size / 3, atol=0.06)


def test_inverse_size_draws_domains_equally_often():
    counts = np.bincount(drawn(Sampler(DOMAINS, 100, "inverse_size", seed=0), range(600)))
    np.testing.assert_allclose(counts, 20_000 / np.array([3, 10, 40])[DOMAINS], rtol=0.2)


@pytest.mark.parametrize("sampling", ["uniform", "balanced", "inverse_size"])
def test_a_batch_depends_on_the_seed_and_the_step_alone(sampling):
    used = Sampler(DOMAINS, 8, sampling, seed=3)
    drawn(used, range(40))
    assert list(used.batch(17)) == list(Sampler(DOMAINS, 8, sampling, seed=3).batch(17))
    assert list(used.batch(17)) != list(Sampler(DOMAINS, 8, sampling, seed=4).batch(17))


@pytest.mark.parametrize(
    ("sampling", "shares"),
    [
        ("uniform", [1 / 18, 1 / 2, 4 / 9]),
        ("balanced", [1 / 4, 1 / 4, 1 / 2]),
        ("inverse_size", [1 / 4, 1 / 4, 1 / 2]),
    ],
)
def test_classes_are_drawn_equally_often_within_a_pool(sampling, shares):
    kinds = np.repeat([0, 1, 2], [4, 1, 32])
    domains, classes = np.array([0, 0, 1])[kinds], np.array(["x", "y", "x"])[kinds]
    positions = drawn(Sampler(domains, 37, sampling, 0, classes), range(400))
    np.testing.assert_allclose(np.bincount(kinds[positions]) / len(positions), shares, atol=0.015)
