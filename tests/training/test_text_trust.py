"""Choosing how far to trust classes' texts, on simulated features."""

import numpy as np
import pytest
from scipy import special

from dg_keras.data.dataset import Example
from dg_keras.tasks.softmax import fit_softmax
from dg_keras.tasks.text_head import PULLS, choose_trust, folds_of

TEXTS = 3 * np.eye(7, 4, dtype="float32")
"""Class c lies along axis c, and these texts know it."""


def simulated(domains=3, noise=0.6, cue=0.0):
    """`cue` puts the label on a further axis too, in another order in each domain."""
    labels, places = np.arange(600) % 4, np.arange(600) * domains // 600
    rows = 2 * np.eye(4, 7)[labels] + np.random.default_rng(0).normal(0, noise, (600, 7))
    rows[:, 4] += cue * ((labels + (places == 0)) % 4 - 1.5)
    rows[:, -1] = 1
    examples = [Example(str(at), f"d{place}", b"") for at, place in enumerate(places)]
    return rows.astype("float32"), labels, examples


def test_a_fit_is_where_the_gradient_of_its_objective_vanishes():
    rows, labels, _ = simulated()
    pulls = np.array([1, 0.1, 0.1, 0.01])
    change = fit_softmax(rows, labels, rows @ TEXTS, pulls, iterations=40, start=-TEXTS)
    head = (TEXTS + change).astype(float)

    def objective(head):
        losses = -special.log_softmax(rows @ head, axis=1)[np.arange(600), labels]
        return losses.mean() + (pulls * (head - TEXTS) ** 2).sum() / 2

    steps = 1e-5 * np.eye(28).reshape(28, 7, 4)
    slopes = [
        [(objective(at + s) - objective(at - s)) / 2e-5 for s in steps] for at in (head, TEXTS)
    ]
    assert np.abs(slopes[0]).max() < 0.1 * np.abs(slopes[1]).max()


@pytest.mark.parametrize(
    ("domains", "left_out"), [(3, "domains"), (12, "domains"), (1, "examples")]
)
def test_true_texts_are_held_to_firmly(domains, left_out):
    trust = choose_trust(*simulated(domains), TEXTS, 0.001)
    assert trust.pull > 0.1 and trust.left_out == left_out and trust.fits.all()


def test_a_tie_goes_to_the_strongest_pull():
    trust = choose_trust(*simulated(noise=0.1), TEXTS, 0.001)
    assert trust.pull == PULLS[0] and trust.accuracies[None] == pytest.approx(1)


def test_a_cue_that_fails_in_another_domain_counts_against_the_plain_head():
    scores = choose_trust(*simulated(cue=2), TEXTS, 0.001).accuracies
    assert scores[PULLS[0]] > scores[None] + 0.05


def test_the_texts_scores_are_those_of_each_domain_weighted_equally():
    rows, labels, examples = (part[150:] for part in simulated())
    right = (rows @ (100 * TEXTS)).argmax(1) == labels
    expected = np.mean([right[:50].mean(), right[50:250].mean(), right[250:].mean()])
    found = choose_trust(rows, labels, examples, 100 * TEXTS, 0.001).accuracies[PULLS[0]]
    assert found == pytest.approx(expected)


def test_rough_texts_are_left_for_the_examples():
    rough = TEXTS.copy()
    rough[5] = [3, -3, 2, -2]
    trust = choose_trust(*simulated(), rough, 0.001)
    assert trust.fits.all() and trust.pull is None
    assert trust.accuracies[None] > trust.accuracies[PULLS[0]] + 0.05


@pytest.mark.parametrize("texts", [np.roll(TEXTS, 1, axis=1), TEXTS[:, [0] * 4], TEXTS[::-1]])
def test_shuffled_equal_or_unrelated_texts_are_not_used(texts):
    assert choose_trust(*simulated(), texts, 0.001).pull is None


def test_one_wrong_text_is_named_and_the_rest_are_used_only_if_they_clearly_help():
    texts = TEXTS.copy()
    texts[:, 3] *= -1
    idle, helpful = (choose_trust(*simulated(cue=cue), texts, 0.001) for cue in (0, 2))
    assert idle.fits.tolist() == helpful.fits.tolist() == [True, True, True, False]
    assert idle.pull is None and helpful.pull is not None


def test_domains_that_share_no_class_are_not_left_out_and_groups_stay_whole():
    labels = np.arange(40) % 4
    examples = [Example(str(at), f"d{at % 2}", b"", group=str(at // 4)) for at in range(40)]
    folds, left_out = folds_of(examples, labels)
    assert left_out == "examples" and len(set(folds)) == 5
    assert (folds.reshape(10, 4) == folds[::4, None]).all()


def test_with_one_image_of_each_class_fitting_texts_are_used():
    assert choose_trust(*(part[:4] for part in simulated(noise=0.1)), TEXTS, 0).pull == PULLS[0]
