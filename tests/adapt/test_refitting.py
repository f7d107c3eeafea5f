"""The arithmetic of adapting, on arrays."""

import numpy as np
import pytest
from scipy import optimize, special

from dg_keras.adapt import classifier
from dg_keras.adapt.classifier import (
    NEW_MODEL,
    SPREAD_MODEL,
    ClassLayer,
    FeatureRows,
    Refitter,
    neighbour_graph,
    refitted,
    spread,
)
from dg_keras.adapt.detector import ThresholdFit
from dg_keras.adapt.evidence import OLD_MODEL
from dg_keras.adapt.site_data import Site
from dg_keras.data.dataset import Example
from dg_keras.data.prediction import Prediction

OLD = ClassLayer(np.eye(12, 3, dtype=np.float32), np.zeros(3, np.float32))
NAMES = "abc"
NO_SOURCES = FeatureRows(np.zeros((0, 12), np.float32), np.zeros(0, int))


def clusters(classes, strength, seed=0, clue=0.0):
    """The old layer reads the first three features. A site may show its classes in three others."""
    classes = np.asarray(classes)
    centres = strength * np.eye(3, 12) + clue * np.eye(3, 12, k=3)
    noise = np.random.default_rng(seed).normal(size=(len(classes), 12))
    return FeatureRows((centres[classes] + noise).astype(np.float32), classes)


def accuracy(layer, rows):
    return np.mean(layer.logits(rows.features).argmax(axis=1) == rows.classes)


def examples(count):
    return [Example(str(at), "site", b"") for at in range(count)]


def test_the_refitted_layer_is_the_minimum_of_the_stated_objective(monkeypatch):
    monkeypatch.setattr(classifier, "ITERATIONS", 500)
    site, sources = clusters(np.arange(9) % 3, 1), clusters(np.arange(30) % 3, 2, seed=1)
    site, sources = (FeatureRows(rows.features + 5, rows.classes) for rows in (site, sources))
    centre = sources.features.mean(axis=0)
    spread_out = np.concatenate([site.features, sources.features]) - centre
    scale = 10 / np.sqrt(np.mean(np.sum(spread_out**2, axis=1)))

    def logits(flat, features):
        change = flat.reshape(13, 3)
        return OLD.logits(features) + scale * (features - centre) @ change[:12] + change[12]

    def losses(flat, rows):
        logs = special.log_softmax(logits(flat, rows.features), axis=1)
        return -np.take_along_axis(logs, rows.classes[:, None], axis=1)

    def objective(flat):
        of_site = classifier.LABELLED_WEIGHT * losses(flat, site).sum()
        of_sources = losses(flat, sources).mean()
        return of_site + of_sources + classifier.PULL * flat @ flat / 2

    wanted = logits(optimize.minimize(objective, np.zeros(39)).x, site.features)
    found = Refitter(OLD, site.features, sources, spreads=False).fitted(site.classes)
    assert np.abs(wanted - OLD.logits(site.features)).max() > 0.5
    np.testing.assert_allclose(found.logits(site.features), wanted, atol=0.03)


def test_a_few_labels_help_on_other_images_and_replay_keeps_the_sources():
    def swapped(rows):
        return FeatureRows(
            rows.features + 6 * np.eye(12, dtype=np.float32)[7], (rows.classes + 1) % 3
        )

    site, rest = (swapped(clusters(np.arange(n) % 3, 3, seed=n, clue=8)) for n in (30, 300))
    sources, val = (clusters(np.arange(300) % 3, 3, seed) for seed in (1, 2))
    layer, change = refitted(OLD, Site(examples(30)), site, sources, NAMES, seed=0)
    assert change.kept == NEW_MODEL and accuracy(layer, rest) > accuracy(OLD, rest) + 0.5
    forgetful, _ = refitted(OLD, Site(examples(30)), site, NO_SOURCES, NAMES, seed=0)
    assert accuracy(layer, val) > max(0.9, accuracy(forgetful, val) + 0.05)


def test_labels_that_could_only_be_memorised_leave_the_old_layer():
    features = 10 * np.eye(12, dtype=np.float32)[3:9]
    sure = ClassLayer(OLD.kernel, np.array([0.2, 0.1, 0], np.float32))
    rows = FeatureRows(features, np.arange(6) % 3)
    assert (
        accuracy(Refitter(sure, features, NO_SOURCES, spreads=False).fitted(rows.classes), rows)
        == 1
    )
    layer, change = refitted(sure, Site(examples(6)), rows, NO_SOURCES, NAMES, seed=0)
    assert layer is sure and change.kept == OLD_MODEL
    assert change.cross_validation[OLD_MODEL]["accuracy"] == pytest.approx(1 / 3)


@pytest.mark.parametrize("shares", [(1, 1, 1), (20, 4, 1), (1, 0, 0)])
def test_images_alone_change_nothing_until_the_disputed_ones_bear_it_out(shares):
    classes = np.repeat(np.arange(3), 400 * np.array(shares) // sum(shares))
    rows, later = (clusters(classes, 1.5, seed, clue=6) for seed in (0, 1))
    site, hidden = examples(len(classes)), np.full(len(classes), -1)
    alone = FeatureRows(rows.features, hidden)
    layer, change = refitted(OLD, Site(unlabelled=site), alone, NO_SOURCES, NAMES, seed=0)
    assert layer is OLD and change.kept == OLD_MODEL

    asked = np.random.default_rng(0).permutation([int(e.name) for e in change.disputed])[:20]
    order = [*asked, *np.setdiff1d(np.arange(len(classes)), asked)]
    hidden[:20], site = classes[asked], [site[at] for at in order]
    answered = Site(site[:20], site[20:]), FeatureRows(rows.features[order], hidden)
    layer, change = refitted(OLD, *answered, NO_SOURCES, NAMES, seed=0)
    assert change.evidence[SPREAD_MODEL].suffices
    assert accuracy(layer, later) > accuracy(OLD, later) + 0.1


def test_a_label_outweighs_the_model_and_reaches_its_neighbours_only():
    features = np.repeat(np.eye(2), 20, axis=0) + np.random.default_rng(0).normal(0, 0.1, (40, 2))
    graph, known = neighbour_graph(features), np.full(40, -1)
    known[:20:2] = 1
    found = spread(graph, np.tile([0.55, 0.45], (40, 1)), known)
    assert found[:20].mean() > 0.8 and not found[20:].any()


def test_folds_hold_each_image_once_and_never_divide_related_ones():
    some = examples(12)
    site = Site(some, related={example: at % 4 for at, example in enumerate(some)})
    folds = site.folds_of(some, 3, seed=0)
    assert sorted(np.concatenate(folds)) == list(range(12))
    assert sorted(len(set(fold % 4)) for fold in folds) == [1, 1, 2]
    assert [len(fold) for fold in site.folds_of(some, 10, seed=0)] == [3] * 4
    assert [len(fold) for fold in Site(some).folds_of(some[:5], 3, seed=0)] == [2, 2, 1]


def boxes(*scores):
    return Prediction(("a",) * len(scores), np.array(scores), np.zeros((len(scores), 4)))


def test_the_threshold_and_its_held_out_errors_by_hand():
    said = [boxes(0.9, 0.45, 0.25), boxes(0.8, 0.42, 0.1), boxes(0.7, 0.35, 0.22)]
    fit = ThresholdFit(said, [2, 2, 2], old=0.5, lowest=0.2)
    assert fit.threshold == 0.34 and fit.excess[:, 0].tolist() == [-1, -1, -1]
    # Without the third image, nothing says that the threshold must go below 0.41.
    assert fit.held_out_errors([np.array([at]) for at in range(3)]).tolist() == [0, 0, -1]
    assert ThresholdFit(said, [9, 9, 9], old=0.5, lowest=0.2).threshold == 0.21
