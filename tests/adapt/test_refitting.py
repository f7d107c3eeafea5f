"""The arithmetic of adapting, on arrays."""

import numpy as np
import pytest
from scipy import optimize, special

from dg_keras.adapt import classifier
from dg_keras.adapt.classifier import (
    NEW_MODEL,
    SPREAD_MODEL,
    WIDER_MODEL,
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
        of_sources = classifier.REPLAYED_WEIGHT * losses(flat, sources).mean()
        return of_site + of_sources + classifier.PULL * flat @ flat / 2

    wanted = logits(optimize.minimize(objective, np.zeros(39)).x, site.features)
    found = Refitter(OLD, site.features, sources, 3).fitted(site.classes)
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
    assert accuracy(Refitter(sure, features, NO_SOURCES, 3).fitted(rows.classes), rows) == 1
    layer, change = refitted(sure, Site(examples(6)), rows, NO_SOURCES, NAMES, seed=0)
    assert layer is sure and change.kept == OLD_MODEL
    assert change.cross_validation[OLD_MODEL]["accuracy"] == pytest.approx(1 / 3)


@pytest.mark.parametrize("shares", [(1, 1, 1), (20, 4, 1), (1, 0, 0)])
def test_images_alone_change_nothing_and_help_beside_labels(shares):
    classes = np.repeat(np.arange(3), 400 * np.array(shares) // sum(shares))
    classes = np.random.default_rng(0).permutation(classes)
    rows, later = (clusters(classes, 1.5, seed, clue=6) for seed in (0, 1))
    site, hidden = examples(len(classes)), np.full(len(classes), -1)
    alone = FeatureRows(rows.features, hidden)
    layer, change = refitted(OLD, Site(unlabelled=site), alone, NO_SOURCES, NAMES, seed=0)
    assert layer is OLD and change.kept == OLD_MODEL

    hidden[:30] = classes[:30]
    layer, change = refitted(OLD, Site(site[:30], site[30:]), alone, NO_SOURCES, NAMES, seed=0)
    assert change.evidence[SPREAD_MODEL].suffices
    assert accuracy(layer, later) > accuracy(OLD, later) + 0.1


def far_site(classes, seed, strength=4.0):
    """A site that lies far from the sources. The class 3 shows in a feature of its own."""
    classes, centres = np.asarray(classes), strength * np.eye(4, 12) + 12 * np.eye(12)[8]
    noise = np.random.default_rng(seed).normal(size=(len(classes), 12))
    return FeatureRows((centres[classes] + noise).astype(np.float32), classes)


def with_other(rows, old=OLD):
    site = Site(examples(len(rows.classes)), added_classes=["other"])
    return refitted(old, site, rows, clusters(np.arange(90) % 3, 4, 9), [*NAMES, "other"], seed=0)


def test_a_few_labels_teach_other_and_its_gain_is_not_credited_to_a_refit():
    layer, change = with_other(far_site([3] * 6 + [0, 1, 2] * 8, seed=0))
    assert accuracy(layer, far_site([3] * 200, seed=1)) > 0.8
    assert accuracy(layer, far_site([0, 1, 2] * 200, seed=1)) > 0.95
    assert change.kept == WIDER_MODEL
    np.testing.assert_allclose(layer.kernel[:, :3], OLD.kernel, atol=1e-4)
    before, after = (change.cross_validation[model] for model in (OLD_MODEL, WIDER_MODEL))
    assert before["old_classes"] * 24 / 30 == pytest.approx(before["accuracy"])
    assert after["accuracy"] > before["accuracy"] + 0.1 and np.isfinite(before["log_loss"])


def test_a_collection_of_others_does_not_claim_the_site():
    old = ClassLayer(0.3 * OLD.kernel, OLD.bias)
    layer, change = with_other(far_site([3] * 40 + [0, 1, 2] * 2, seed=0, strength=3), old)
    said = layer.logits(far_site([0, 1, 2] * 200, seed=1, strength=3).features).argmax(axis=1)
    assert change.kept != OLD_MODEL and np.mean(said == 3) < 0.05


def test_a_class_that_only_spoils_answers_is_not_added():
    rows = far_site([0, 1, 2] * 8, seed=0)
    # Each `other` is the twin of an image of the first class, so neither can be right unseen.
    twins = 8 * np.random.default_rng(0).normal(size=(4, 12)).astype(np.float32)
    twins[:, :3] = [2, 0, 0]
    features = np.concatenate([rows.features, twins, twins])
    layer, change = with_other(FeatureRows(features, np.r_[rows.classes, [0] * 4, [3] * 4]))
    assert layer is OLD and "cannot answer 'other'" in change.notes[0]


def test_a_model_that_only_grows_surer_is_not_kept():
    timid = ClassLayer(0.2 * OLD.kernel, OLD.bias)
    rows = clusters(np.arange(45) % 3, 6)
    layer, change = refitted(timid, Site(examples(45)), rows, NO_SOURCES, NAMES, seed=0)
    losses = [scores["log_loss"] for scores in change.cross_validation.values()]
    assert losses[1] < losses[0] / 2 and layer is timid


def test_a_gain_is_seen_where_too_few_answers_change_to_show_it_by_accuracy():
    rows = clusters(np.arange(30) % 3, 2, seed=0, clue=6)
    layer, change = refitted(OLD, Site(examples(30)), rows, NO_SOURCES, NAMES, seed=0)
    assert accuracy(OLD, rows) > 25 / 30 and change.kept == NEW_MODEL
    later = clusters(np.arange(600) % 3, 2, seed=1, clue=6)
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
