"""The methods that DomainBed compares, each against its formula written out plainly in NumPy."""

from itertools import combinations

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import special, stats

import dg_keras as dg
from dg_keras.networks.backbones.simple_cnns import SmallCNN
from tests.algorithms.test_defining_terms import (
    BATCH,
    DOMAINS,
    INPUTS,
    LABELS,
    PRESENT,
    assert_descends,
    cross_entropy,
    encode,
    losses,
    network,
    slopes,
    vector,
)
from tests.algorithms.toys import Line, compiled, flat, line_batch, stream

NINE = (dg.MMD, dg.VREx, dg.Mixup, dg.DANN, dg.CDANN, dg.Fish, dg.Fishr, dg.RSC, dg.MIRO)
EACH = np.arange(len(LABELS))


def values(variables):
    return [variable.numpy() for variable in variables]


def test_mmd():
    def kernel(a, b):
        distances = np.square(a[:, None] - b).sum(axis=2)
        return sum(np.exp(-(10.0**power) * distances) for power in range(-3, 4)).mean()

    def objective(w):
        pairs = combinations([encode(w)[domain == DOMAINS] for domain in PRESENT], 2)
        squares = [kernel(a, a) + kernel(b, b) - 2 * kernel(a, b) for a, b in pairs]
        return losses(w).mean() + 3 * np.mean(squares)

    model = dg.MMD(network(), 4, penalty=3)
    assert_descends(model, model.network.weights, objective)


def risks(w):
    return np.array([losses(w)[domain == DOMAINS].mean() for domain in PRESENT])


@pytest.mark.parametrize(("anneal_steps", "weight"), [(0, 5), (1, 1)])
def test_vrex(anneal_steps, weight):
    model = dg.VREx(network(), 4, penalty=5, anneal_steps=anneal_steps)
    assert_descends(
        model, model.network.weights, lambda w: risks(w).mean() + weight * risks(w).var()
    )


def test_rescaling_divides_the_whole_loss_with_its_l2():
    def unscaled(w):
        return risks(w).mean() + 5 * risks(w).var()

    model = dg.VREx(network(), 4, penalty=5, anneal_steps=0, rescale=True, l2=0.3)
    weights = model.network.weights
    logged = unscaled(values(weights))
    assert_descends(
        model, weights, lambda w: (unscaled(w) + 0.15 * sum(vector(w) ** 2)) / 5, logged
    )


def test_irm_without_halves_squares_each_domains_slope():
    def objective(w):
        logits = encode(w) @ w[2] + w[3]
        slope = (cross_entropy(1.00001 * logits) - cross_entropy(0.99999 * logits)) / 2e-5
        return losses(w).mean() + np.mean([slope[d == DOMAINS].mean() ** 2 for d in PRESENT])

    model = dg.IRM(network(), 4, halves=False)
    assert_descends(model, model.network.weights, objective)


def test_mixup():
    model = dg.Mixup(network(), 4, alpha=2)
    batch = model.begin_step(BATCH)
    partners, shares = model.partners(batch).numpy(), model.shares(batch).numpy()

    def objective(w):
        blends = shares[:, None] * INPUTS + (1 - shares[:, None]) * INPUTS[partners]
        chances = special.log_softmax(encode(w, blends) @ w[2] + w[3], axis=1)
        own, other = chances[EACH, LABELS], chances[EACH, LABELS[partners]]
        return -np.mean(shares * own + (1 - shares) * other)

    assert_descends(model, model.network.weights, objective)


def test_mixup_draws_beta_shares_and_partners_evenly_from_other_domains():
    model, domains = dg.Mixup(Line(), 4), np.tile(DOMAINS, 400)
    batch = model.begin_step({"domains": domains})
    assert stats.kstest(model.shares(batch).numpy(), stats.beta(0.2, 0.2).cdf).pvalue > 0.01
    met = domains[model.partners(batch)]
    assert (met != domains).all()
    assert np.mean(met[domains == 1] == 3) == pytest.approx(1 / 6, abs=0.03)
    alone = model.partners(model.begin_step({"domains": np.ones(50, int)})).numpy()
    assert len(set(alone)) > 20


def test_mixup_blends_the_losses_of_a_network_that_has_no_logits():
    model, batch = dg.Mixup(Line(), 2, alpha=2), line_batch([2, 6], [0, 1])
    a, b = model.shares(model.begin_step(batch)).numpy()
    compiled(model, 1.0).train_step(batch)
    assert float(model.network.w) == pytest.approx((2 * a + 6 * (1 - a) + 6 * b + 2 * (1 - b)) / 2)


@pytest.mark.parametrize("algorithm", [dg.DANN, dg.CDANN])
def test_the_discriminator_descends_its_loss_and_the_network_climbs_it(algorithm):
    model = algorithm(network(), 4, penalty=0.7, discriminator_width=3, discriminator_layers=1)
    own = [weight for layer in model.discriminator for weight in layer.weights]
    own += [model.embeddings] if algorithm is dg.CDANN else []
    first_w, first_d = values(model.network.weights), values(own)

    def confusion(w, d):
        seen = encode(w) + (d[4][LABELS] if d[4:] else 0)
        logits = np.maximum(seen @ d[0] + d[1], 0) @ d[2] + d[3]
        each = -special.log_softmax(logits, axis=1)[EACH, DOMAINS]
        return np.mean([each[c == LABELS].mean() for c in range(3)] if d[4:] else each)

    def objective(both):
        w, d = both[:4], both[4:]
        return losses(w).mean() - 0.7 * confusion(w, first_d) + confusion(first_w, d)

    logged = losses(first_w).mean() + confusion(first_w, first_d)
    assert_descends(model, [*model.network.weights, *own], objective, logged)


def test_cdann_gives_a_rare_class_an_equal_share():
    model, features = dg.CDANN(network(), 2), tf.zeros((4, 4), tf.float64)
    batch = {"labels": np.array([0, 0, 0, 2]), "domains": np.array([0, 0, 0, 1])}
    pair = {key: ids[2:] for key, ids in batch.items()}
    expected = float(model.discriminator_loss(features[2:], pair))
    assert float(model.discriminator_loss(features, batch)) == pytest.approx(expected)


@pytest.mark.parametrize(("inner_steps", "taken"), [(5, 3), (2, 2)])
def test_fish(inner_steps, taken):
    """Over two steps with momentum, which an absent domain must not touch."""
    model = dg.Fish(network(), 4, meta_lr=0.3, inner_steps=inner_steps)
    model.compile(keras.optimizers.SGD(0.5, momentum=0.5))
    w = values(model.network.weights)
    velocity = [0 * weight for weight in w]
    for _ in range(2):
        turns, inner = model.turns(model.begin_step(BATCH))[0].numpy(), w
        assert set(turns) == set(range(taken)) and len({*zip(DOMAINS, turns, strict=True)}) == 3
        for rows in (turns == turn for turn in range(taken)):
            gradient = slopes(lambda at, rows=rows: losses(at)[rows].mean(), inner)
            velocity = [0.5 * v - 0.5 * g for v, g in zip(velocity, gradient, strict=True)]
            inner = [weight + v for weight, v in zip(inner, velocity, strict=True)]
        w = [old + 0.3 * (new - old) for old, new in zip(w, inner, strict=True)]
        model.train_step(BATCH)
    np.testing.assert_allclose(flat(model.network.weights), vector(w), atol=1e-7)
    assert int(model.optimizer.iterations) == 2


def test_fish_meets_the_domains_in_every_order():
    model, orders = dg.Fish(Line(), 3), set()
    for step in range(40):
        model.steps_taken.assign(step)
        orders.add(tuple(model.turns({"domains": tf.range(3)})[0].numpy()))
    assert len(orders) == 6


def gradient_variances(w):
    """Of the two domains that have two examples."""
    errors = special.softmax(encode(w) @ w[2] + w[3], axis=1) - np.eye(3)[LABELS]
    each = np.array([[*np.outer(z, e).ravel(), *e] for z, e in zip(encode(w), errors, strict=True)])
    return np.array([each[domain == DOMAINS].var(axis=0) for domain in (0, 1)])


def test_fishr_begins_late_with_what_it_has_averaged():
    model = dg.Fishr(network(), 4, penalty=50, anneal_steps=1, decay=0.8)
    weights = model.network.weights
    earlier = gradient_variances(values(weights))
    assert_descends(model, weights, lambda w: losses(w).mean())

    def objective(w):
        return losses(w).mean() + 50 * (0.8 * earlier + gradient_variances(w)).var(axis=0).mean()

    assert_descends(model, weights, objective)


def test_fishr_sees_no_difference_in_a_domain_that_has_missed_steps():
    model, same = dg.Fishr(network(), 2), tf.ones((2, 15), tf.float64)
    model.distance(same, tf.constant([[1], [0]], tf.float64))
    assert float(model.distance(same, tf.ones((2, 1), tf.float64))) == pytest.approx(0, abs=1e-12)


@pytest.mark.parametrize(("features", "examples"), [(1 / 3, 1 / 3), (0.1, 0.7)])
def test_rsc(features, examples):
    model = dg.RSC(network(), 4, features, examples)
    first = values(model.network.weights)
    gradients = first[2].T[LABELS]
    stays = gradients < np.quantile(gradients, 1 - features, axis=1, keepdims=True) - 1e-12
    whole, muted = (
        np.exp(-cross_entropy((encode(first) * mask) @ first[2] + first[3])) for mask in (1, stays)
    )
    stays |= (whole - muted < np.quantile(whole - muted, 1 - examples))[:, None]
    assert 0 < (~stays).any(axis=1).sum() < len(LABELS)

    def objective(w):
        return cross_entropy((encode(w) * stays) @ w[2] + w[3]).mean()

    assert_descends(model, model.network.weights, objective)


def test_miro():
    model = dg.MIRO(network(), 4, penalty=0.5)
    oracle = encode(values(model.network.weights))
    for weight in (*model.network.weights, *model.spreads):
        weight.assign(weight.numpy() + np.random.default_rng(2).normal(0, 0.05, weight.shape))

    def objective(w):
        variance = np.logaddexp(0, np.log(np.exp(0.1 - 1e-5) - 1) + 10 * w[4]) + 1e-5
        bound = (encode(w) - oracle) ** 2 / variance + np.log(variance)
        return losses(w).mean() + 0.5 * bound.mean() / 2

    assert_descends(model, [*model.network.weights, *model.spreads], objective)


@pytest.mark.parametrize("frozen", [False, True])
def test_miro_warns_if_it_has_only_hidden_layers_to_hold(frozen):
    encoder = keras.Sequential([keras.Input((5,)), keras.layers.Dense(4, trainable=not frozen)])
    advice = dg.MIRO(dg.Classifier(encoder, 3, hidden=[4]), 2).run_advice(100)
    assert ("the backbone is frozen" in str(advice)) == frozen


def test_miro_holds_each_unfrozen_stage_to_its_first_weights_and_statistics():
    classifier = dg.Classifier(SmallCNN((2, 3, 4, 5, 6), frozen_stages=3), 3, hidden=[7])
    classifier.build((None, 32, 32, 3))
    model = compiled(dg.MIRO(classifier, 2))
    assert [spread.shape for spread in model.spreads] == [(5,), (6,)]
    images = np.random.default_rng(0).uniform(0, 255, (4, 32, 32, 3)).astype("float32")
    batch = {"inputs": images, "labels": np.arange(4) % 3, "domains": np.arange(4) % 2}
    oracles = classifier.encoder.feature_maps(images)[-2:]
    model.train_step(batch)
    now = zip(classifier.encoder.feature_maps(images, True)[-2:], model.variances(), strict=True)
    parts = [(z - z0) ** 2 / v + np.log(v) for (z, v), z0 in zip(now, oracles, strict=True)]
    model.reset_metrics()
    found = model.train_step(batch)["oracle_distance"]
    assert float(found) == pytest.approx(sum(map(np.mean, parts)) / 2, rel=1e-4)


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        (dg.Mixup, {"alpha": 0}),
        (dg.DANN, {"discriminator_width": 0}),
        (dg.Fish, {"inner_steps": 0}),
        (dg.Fishr, {"decay": 1}),
        (dg.RSC, {"muted_features": 1}),
    ],
)
def test_a_setting_out_of_range_is_refused(algorithm, settings):
    with pytest.raises(dg.UserError, match=next(iter(settings))):
        algorithm(network(), 3, **settings)


@pytest.mark.parametrize("algorithm", NINE)
def test_a_batch_of_one_example_gives_a_finite_step(algorithm):
    model = compiled(algorithm(network(), 4))
    before = flat(model.network.weights)
    model.train_step({key: rows[:1] for key, rows in BATCH.items()})
    assert np.isfinite(flat(model.weights)).all() and (flat(model.network.weights) != before).any()


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", NINE)
@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_it_learns_in_mixed_precision(algorithm, policy):
    layers = [keras.Input((5,)), keras.layers.Dense(8, "tanh", dtype=policy)]
    classifier = dg.Classifier(keras.Sequential(layers), 3, dropout=0.1, dtype=policy)
    model, batches = compiled(algorithm(classifier, 4)), stream(*[BATCH] * 30)
    before = model.evaluate(batches, verbose=0)
    model.fit(batches, verbose=0)
    assert model.evaluate(batches, verbose=0) < 0.9 * before
