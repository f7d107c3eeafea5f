"""The accuracy estimate on simulated sites, whose truth is known; and the verdict."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax

from dg_keras.assess.unlabelled import Sources, Validation, estimate_accuracy
from dg_keras.assess.verdict import verdict_on

WIDTH = 16
# Four classes and an unknown one; and the shifts of three sources and of a new site.
CENTRES, SHIFTS = 6 * np.eye(WIDTH)[:5], 7 * np.eye(WIDTH)[5:9]
NEW, EVEN = SHIFTS[3], np.arange(240) % 4


def site(labels, shift, seed=0):
    noise = np.random.default_rng(seed).normal(size=(len(labels), WIDTH))
    return (CENTRES[labels] + shift + noise).astype(np.float32)


def sources(count=3, shifts=SHIFTS, **changes):
    labels = EVEN[:80]
    features = np.concatenate([site(labels, shifts[at], at + 1) for at in range(count)])
    domains = np.repeat(list("abc"[:count]), len(labels))
    return replace(
        Sources(features, np.tile(labels, count), domains, 4, Validation(200)), **changes
    )


def left_out(*accuracies):
    return {"domains": dict(zip("abc", accuracies, strict=True))}


def tried(known, labels=EVEN, shift=NEW, temperature=1.0, novelty=0.5):
    features = site(labels, shift)
    said = softmax(features @ CENTRES[: known.class_count].T / temperature, axis=1)
    found = estimate_accuracy(features, said, np.broadcast_to(novelty, len(labels)), known)
    return found, np.mean(said.argmax(axis=1) == labels), said.max(axis=1).mean()


def test_it_sees_errors_that_the_model_is_sure_of():
    found, truth, confidence = tried(sources(), shift=NEW + 0.9 * CENTRES[0])
    assert confidence - truth > 0.15
    assert found.interval.estimate == pytest.approx(truth, abs=0.03)


@pytest.mark.parametrize("labels", [np.zeros(200, int), np.repeat([0, 1, 2], [180, 15, 5])])
def test_absent_and_rare_classes_are_not_taken_for_errors(labels):
    found, truth, _ = tried(sources(), labels)
    assert found.interval.estimate == pytest.approx(truth, abs=0.03)


def test_two_kinds_of_one_class_are_not_taken_for_two_classes():
    second_kind = np.outer(np.arange(200) % 2, 10 * np.eye(WIDTH)[12] + 0.25 * CENTRES[1])
    found, truth, _ = tried(sources(), np.zeros(200, int), NEW + second_kind)
    assert truth > 0.98 and found.interval.estimate > 0.95 and found.interval.low < 0.55


def test_classes_that_are_never_named_but_are_there_count_as_errors():
    found, truth, _ = tried(sources(), shift=NEW + 1.5 * CENTRES[0])
    assert truth < 0.3 and found.interval.estimate == pytest.approx(truth, abs=0.03)


@pytest.mark.parametrize("shift", [NEW, SHIFTS[0]])
def test_a_model_that_is_always_timid_is_not_taken_to_be_wrong(shift):
    _, right, sure = tried(sources(), shift=SHIFTS[1], temperature=20)
    known = sources(validation=Validation(200, sure - right))
    found, truth, confidence = tried(known, shift=shift, temperature=20)
    assert confidence < 0.75 and found.interval.estimate == pytest.approx(truth, abs=0.03)


def misleading(**changes):
    """Sources whose clusters hid a third of the errors that their left-out models made."""
    known = sources(**changes)
    labels = np.where(np.arange(len(known.labels)) % 3, known.labels, (known.labels + 1) % 4)
    scores = left_out(*[2 / 3] * 3)
    return replace(known, labels=labels, left_out=scores, left_out_labels=known.labels)


def test_a_new_site_starts_from_the_left_out_sources_and_a_source_from_validation():
    new, own = (tried(misleading(), shift=shift)[0] for shift in (NEW, SHIFTS[0]))
    assert new.like_sources == 0 and new.interval.estimate == pytest.approx(2 / 3, abs=0.04)
    assert own.like_sources > 0.8 and own.interval.estimate > 0.92


def test_looking_like_the_sources_is_no_comfort_if_the_left_out_ones_did_too():
    found, *_ = tried(misleading(shifts=0 * SHIFTS), shift=0)
    assert found.like_sources == 0 and found.interval.estimate < 0.72


def test_the_trials_are_of_the_runs_own_answers_and_skip_images_that_it_did_not_score():
    known = sources()
    stored = np.where(known.domains == "a", -1, known.labels)
    stored[known.domains == "b"] = 0
    known.labels[known.domains == "b"] = 0  # So the run was right there, and no probe would be.
    found, *_ = tried(replace(known, left_out=left_out(1, 1, 1), left_out_labels=stored))
    assert found.errors == pytest.approx({"b": 0, "c": 0}, abs=0.1)


def test_a_few_images_say_less_than_the_left_out_sources():
    known = sources(left_out=left_out(0.5, 0.6, 0.7))
    few, many = (tried(known, EVEN[:count])[0].interval for count in (4, 240))
    assert few.estimate < 0.75 < 0.95 < many.estimate and few.low < 0.5 < 0.9 < many.low


@pytest.mark.parametrize(
    ("known", "estimate", "least_reach"),
    [
        (sources(1), 1, 0.24),
        (sources(is_adapted=True), 1, 0.24),
        (sources(is_fine_tuned=True), 1, 0.24),
        (sources(is_fine_tuned=True, left_out=left_out(0.5, 0.6, 0.7)), 0.6, 0.3),
    ],
)
def test_the_range_widens_with_what_is_not_known(known, estimate, least_reach):
    found = tried(known)[0].interval
    assert found.estimate == pytest.approx(estimate, abs=0.03)
    assert found.estimate - found.low > least_reach


def test_sources_too_small_to_play_a_site_are_joined():
    found, *_ = tried(sources(domains=np.repeat(np.arange(60), 4).astype(str)))
    assert len(found.errors) == 6 and all(name.endswith("and 7 more") for name in found.errors)


def test_a_fifth_of_an_unknown_class_is_noticed_though_the_model_is_sure_of_it():
    labels = np.concatenate([EVEN, np.full(60, 4)])
    found, truth, confidence = tried(sources(), labels)
    assert confidence > 0.95 and found.interval.estimate == pytest.approx(truth, abs=0.04)
    assert np.mean(labels[found.strays] == 4) > 0.85 and found.interval.high > 0.95
    assert not len(tried(sources())[0].strays)


def test_where_classes_are_unclear_only_images_far_from_all_are_strays():
    labels = np.concatenate([EVEN, np.full(60, 4)])
    found, *_ = tried(misleading(), labels, novelty=np.where(np.arange(300) < 290, 1.2, 2))
    assert sorted(found.strays) == list(range(290, 300))
    assert tried(misleading(), novelty=2)[0].interval[:2] == (0, 0)


def test_a_class_that_adapting_added_is_neither_a_stray_nor_an_error():
    known = sources(class_count=5, is_adapted=True)
    found, truth, _ = tried(known, np.concatenate([EVEN, np.full(60, 4)]))
    assert not len(found.strays) and found.interval.estimate == pytest.approx(truth, abs=0.03)


TOTAL = {"estimate": 9, "low": 8, "high": 10}
GOOD, POOR_LEFT_OUT = {"estimate": 0.8, "low": 0.7}, {"left_out_sources": {"mean": 0.6}}


@pytest.mark.parametrize(
    ("entries", "level"),
    [
        ({"unfamiliar": 10}, "familiar"),
        ({"unfamiliar": 30}, "doubtful"),
        ({"unfamiliar": 60}, "unfamiliar"),
        ({"unfamiliar": 0, "accuracy": {"estimate": 0.6}}, "doubtful"),
        ({"unfamiliar": 0, "accuracy": {"estimate": 0.8, "low": 0.55}}, "doubtful"),
        ({"unfamiliar": 0, "accuracy": GOOD}, "familiar"),
        ({"unfamiliar": 0, "accuracy": GOOD | {"no_class": {"share": 0.15}}}, "doubtful"),
        ({"unfamiliar": 0, "accuracy": GOOD | POOR_LEFT_OUT}, "doubtful"),
        ({"unfamiliar": 0, "accuracy": GOOD | POOR_LEFT_OUT | {"like_sources": 0.9}}, "familiar"),
        ({"unfamiliar": 60, "total": TOTAL, "checked": {"as_drawn": True}}, "checked"),
        ({"unfamiliar": 0, "total": TOTAL, "checked": {"as_drawn": False}}, "doubtful"),
    ],
)
def test_the_verdict(entries, level):
    assert verdict_on({"images": 100, **entries}).level == level
