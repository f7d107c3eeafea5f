"""The accuracy estimate on simulated sites, whose truth is known; and the verdict."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import softmax

from dg_keras.assess.classifier import estimate_accuracy
from dg_keras.assess.verdict import verdict_on

CLASSES, CENTRES = list("abcd"), 5 * np.eye(4, 16)


def site(random, labels, shift):
    return (CENTRES[labels] + shift + random.normal(size=(len(labels), 16))).astype(np.float32)


def sources(random, count=3):
    labels = np.arange(120) % 4
    features = [site(random, labels, random.normal(0, 0.3, 16)) for _ in range(count)]
    return SimpleNamespace(
        features=np.concatenate(features),
        labels=np.tile(np.array(CLASSES)[labels], count),
        domains=np.repeat(np.arange(count).astype(str), len(labels)),
    )


def tried(reference, features, labels, temperature=1.0, overconfidence=0.0, is_fine_tuned=False):
    found = softmax(features @ CENTRES.T / temperature, axis=1)
    estimate, _ = estimate_accuracy(
        features, found, reference, CLASSES, overconfidence, is_fine_tuned
    )
    return estimate, np.mean(found.argmax(axis=1) == labels), found.max(axis=1).mean()


def test_it_sees_errors_that_the_model_is_sure_of():
    random, labels = np.random.default_rng(0), np.arange(600) % 4
    found, truth, confidence = tried(
        sources(random), site(random, labels, 0.8 * CENTRES[0]), labels
    )
    assert confidence - truth > 0.12
    assert found.estimate == pytest.approx(truth, abs=0.02)


@pytest.mark.parametrize("labels", [np.zeros(300, int), np.repeat([0, 1, 2], [270, 25, 5])])
def test_absent_and_rare_classes_are_not_taken_for_errors(labels):
    random = np.random.default_rng(0)
    found, truth, _ = tried(sources(random), site(random, labels, 0), labels)
    assert found.estimate == pytest.approx(truth, abs=0.03)


def test_a_model_that_is_always_timid_is_not_taken_to_be_wrong():
    random, labels = np.random.default_rng(0), np.arange(600) % 4
    reference, features = sources(random), site(random, labels, 0)
    _, right, sure = tried(reference, site(random, labels, 0), labels, 12)
    found, truth, confidence = tried(reference, features, labels, 12, sure - right)
    assert confidence < 0.75 and found.estimate == pytest.approx(truth, abs=0.02)


def test_the_range_widens_with_what_is_not_known():
    random, labels = np.random.default_rng(0), np.arange(600) % 4
    features, alike = site(random, labels, 0), sources(random)

    def reach(reference, count=600, **options):
        found, *_ = tried(reference, features[:count], labels[:count], **options)
        return found.estimate - found.low

    assert reach(alike) < 0.04
    misleading = sources(random)
    misleading.labels[:24] = "a"  # In one source, nothing in the features shows these errors.
    assert reach(misleading) > 0.1
    assert reach(alike, count=8) > 0.15
    assert reach(alike, is_fine_tuned=True) > 0.1 and reach(sources(random, count=1)) > 0.15


TOTAL = {"estimate": 9, "low": 8, "high": 10}


@pytest.mark.parametrize(
    ("entries", "level"),
    [
        ({"unfamiliar": 10}, "familiar"),
        ({"unfamiliar": 30}, "doubtful"),
        ({"unfamiliar": 60}, "unfamiliar"),
        ({"unfamiliar": 0, "accuracy": {"estimate": 0.6}}, "doubtful"),
        ({"unfamiliar": 60, "total": TOTAL, "checked": {"as_drawn": True}}, "checked"),
        ({"unfamiliar": 0, "total": TOTAL, "checked": {"as_drawn": False}}, "doubtful"),
    ],
)
def test_the_verdict(entries, level):
    assert verdict_on({"images": 100, **entries}).level == level
