"""A change is kept on a gain that noise would rarely give: simulated, and against exact values."""

from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from dg_keras import Config
from dg_keras.adapt import detector
from dg_keras.adapt.classifier import NEW_MODEL, ClassLayer, FeatureRows, refitted
from dg_keras.adapt.evidence import OLD_MODEL, Evidence, PooledScore, chance_of
from dg_keras.adapt.site_data import Site
from dg_keras.data.dataset import Example
from dg_keras.data.prediction import Prediction
from dg_keras.tasks import task_named
from tests.adapt.test_refitting import NAMES, NO_SOURCES, OLD, clusters, examples


@pytest.mark.parametrize(("wins", "losses"), [(1, 0), (4, 0), (5, 0), (8, 2), (30, 18), (270, 230)])
def test_on_right_and_wrong_answers_the_chance_is_the_binomial_one(wins, losses):
    gains = np.random.default_rng(0).permutation(np.repeat([1.0, -1, 0], [wins, losses, 7]))
    assert chance_of(gains) == pytest.approx(stats.binom.sf(wins - 1, wins + losses, 0.5), abs=0.01)


def test_the_chance_weighs_the_size_of_each_gain():
    gains = np.array([9, 7, 6, 5, 4, 3, -1, -0.5])
    sums = [gains @ signs for signs in product((1, -1), repeat=len(gains))]
    assert chance_of(gains) == np.mean(sums >= gains.sum()) == 4 / 256
    assert chance_of(-gains) == 1


def test_the_gains_of_a_pooled_score_add_up_to_its_change():
    old, new = (PooledScore(*np.random.default_rng(seed).uniform(1, 9, (2, 12))) for seed in (0, 1))
    assert new.gains_over(old).sum() / new.out_of.sum() == pytest.approx(new.value - old.value)


def test_a_gain_on_two_photos_is_no_surer_for_being_copied():
    old, new = ({"accuracy": PooledScore.mean_of([value] * 10)} for value in (0, 1))
    assert Evidence.of("accuracy", old, new, np.arange(10)).chance == 2**-10
    assert Evidence.of("accuracy", old, new, np.arange(10) % 2).chance == 1 / 4


def kept_layers(rows_for, draws, old=OLD):
    sources = clusters(np.arange(30) % 3, 2, seed=999)
    changes = (
        refitted(old, Site(examples(len(rows.classes))), rows, sources, NAMES, seed)[1]
        for seed in range(draws)
        for rows in [rows_for(seed)]
    )
    return np.mean([change.kept != OLD_MODEL for change in changes])


def test_a_class_layer_is_rarely_kept_on_labels_that_are_noise():
    def noise(seed):
        features = clusters(np.arange(20) % 3, 1, seed).features
        return FeatureRows(features, np.random.default_rng(seed).integers(3, size=20))

    assert kept_layers(noise, 60) <= 0.05


def test_a_class_layer_is_kept_where_twenty_labels_can_teach_it():
    assert kept_layers(lambda seed: clusters(np.arange(20) % 3, 0, seed, clue=6), 20) >= 0.9


def test_accuracy_that_is_bought_by_giving_up_the_rare_classes_is_refused():
    classes = np.repeat([0, 1, 2], [90, 5, 5])
    said = np.where(np.arange(100) < 20, 1, classes)
    features = np.eye(3, 12, dtype=np.float32)[said]
    unsure = ClassLayer(0.1 * OLD.kernel, OLD.bias)
    features[:, :3] *= 0.01
    features[:, 3] = 10
    layer, change = refitted(
        unsure, Site(examples(100)), FeatureRows(features, classes), NO_SOURCES, NAMES, 0
    )
    evidence = change.evidence[NEW_MODEL]
    assert evidence.chance < 0.05 and evidence.losses == ["mean_recall"] and layer is unsure
    assert change.classes["b"]["recall"] == 1 and change.classes["b"]["precision"] == 5 / 25


BOXES = np.array([[20 * at, 0, 20 * at + 10, 10] for at in range(40)], float)


def found(*scores):
    """Boxes on the first objects."""
    return Prediction(("a",) * len(scores), np.array(scores), BOXES[: len(scores)])


@pytest.fixture
def detector_keeps(monkeypatch):
    """What adapting keeps of a detector that says `old`, and whose new head would say `new`."""
    tuner = SimpleNamespace(tune=lambda *_: None)
    monkeypatch.setattr(detector, "HeadTuner", lambda *_: tuner)
    monkeypatch.setattr(detector, "head_variables", lambda _: [1])

    def keeps(counts, old, new=None):
        images = [
            Example(str(at), "site", b"", boxes=BOXES[:count], box_labels=("a",) * count)
            for at, count in enumerate(counts)
        ]
        held_out = dict(zip(images, new or old, strict=True))
        monkeypatch.setattr(detector.CrossValidation, "held_out_predictions", lambda *_: held_out)
        predictor = SimpleNamespace(threshold=0.5, classes=["a"], network=SimpleNamespace())
        predictor.counting_above = lambda _: SimpleNamespace(predict=lambda _: old)
        site = Site(images, counts={} if new else dict(zip(images, counts, strict=True)))
        model = SimpleNamespace(
            predictor=predictor, task=task_named("detection"), config=Config(), recorded=None
        )
        return detector.refit(model, SimpleNamespace(inputs=list), site, [], seed=0).kept

    return keeps


def detections(random, counts, centre):
    """Each object is scored about `centre`, and as many decoys 0.4 lower."""
    return [
        found(*random.normal([centre] * n + [centre - 0.4] * n, 0.15).clip(0, 1)) for n in counts
    ]


@pytest.mark.parametrize(("centre", "least", "most"), [(0.7, 0, 0.05), (0.55, 0.95, 1)])
def test_twenty_counts_move_a_threshold_only_if_it_was_off(detector_keeps, centre, least, most):
    random, kept = np.random.default_rng(0), []
    for counts in random.integers(5, 20, (100 if most < 1 else 30, 20)).tolist():
        kept.append(detector_keeps(counts, detections(random, counts, centre)) != OLD_MODEL)
    assert least <= np.mean(kept) <= most


@pytest.mark.parametrize(("centre", "least", "most"), [(0.55, 0, 0.05), (0.7, 0.8, 1)])
def test_ten_boxed_photos_keep_a_head_only_if_it_is_better(detector_keeps, centre, least, most):
    random, kept = np.random.default_rng(0), []
    for counts in random.integers(5, 20, (200 if most < 1 else 30, 10)).tolist():
        old, new = (detections(random, counts, each) for each in (0.55, centre))
        kept.append(detector_keeps(counts, old, new) in detector.NEW_HEADS)
    assert least <= np.mean(kept) <= most


@pytest.mark.parametrize("with_objects", [0, 4])
def test_empty_images_cannot_carry_a_head_or_a_threshold_that_finds_nothing(
    detector_keeps, with_objects
):
    counts = [1] * with_objects + [0] * 36
    old = [found(0.6)] * with_objects + [found(0.9), found()] * 18
    assert detector_keeps(counts, old, [found()] * len(counts)) == OLD_MODEL
    assert detector_keeps(counts, old) == OLD_MODEL


def test_a_head_that_only_ends_false_alarms_on_empty_images_is_kept(detector_keeps):
    old = [found(0.6)] * 4 + [found(0.9), found()] * 18
    new = [found(0.6)] * 4 + [found()] * 36
    assert detector_keeps([1] * 4 + [0] * 36, old, new) in detector.NEW_HEADS
