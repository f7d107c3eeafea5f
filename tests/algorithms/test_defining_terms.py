"""Each method's objective, against the same formula written out plainly in NumPy.

The update is then checked against finite differences of that formula.
"""

from itertools import combinations

import keras
import numpy as np
import pytest
import tensorflow as tf

import dg_keras as dg
from dg_keras.config.namespaces import ALGORITHMS
from tests.algorithms.toys import compiled, conv_classifier, flat, image_batch, stream

# Of four declared domains one is absent and one has a single example.
DOMAINS = np.array([0, 1, 0, 3, 1, 0, 1, 0, 0])
LABELS = np.array([0, 0, 1, 2, 1, 0, 2, 2, 1])
INPUTS = np.random.default_rng(0).normal(1, 2, size=(9, 5))
BATCH = {"inputs": INPUTS, "labels": LABELS, "domains": DOMAINS}
PRESENT = (0, 1, 3)


def network(**head):
    keras.utils.set_random_seed(0)
    layers = [keras.Input((5,), dtype="float64"), keras.layers.Dense(4, "tanh", dtype="float64")]
    return dg.Classifier(keras.Sequential(layers), 3, dtype="float64", **head)


def encode(w, inputs=INPUTS):
    return np.tanh(inputs @ w[0] + w[1])


def cross_entropy(logits):
    return np.log(np.exp(logits).sum(1)) - logits[np.arange(len(LABELS)), LABELS]


def losses(w):
    return cross_entropy(encode(w) @ w[2] + w[3])


def slopes(function, weights, step=1e-5):
    """Central differences in every weight."""
    found = [np.zeros_like(weight) for weight in weights]
    for number, weight in enumerate(weights):
        for at in np.ndindex(weight.shape):
            for sign in (1, -1):
                moved = [w.copy() for w in weights]
                moved[number][at] += sign * step
                found[number][at] += sign * function(moved) / (2 * step)
    return found


def assert_descends(model, variables, objective, value=None):
    """One SGD step of size 1 logs `objective` and moves `variables` down its gradient."""
    before = [variable.numpy() for variable in variables]
    logs = compiled(model, 1.0, run_eagerly=True).fit(stream(BATCH), verbose=0).history
    assert logs["loss"][0] == pytest.approx(value or objective(before), rel=1e-5)
    expected = np.concatenate([slope.ravel() for slope in slopes(objective, before, 1e-4)])
    update = np.concatenate([w.ravel() for w in before]) - flat(variables)
    np.testing.assert_allclose(update, expected, atol=2e-5)


def meta_losses(model):
    held_out = int(model.meta_split(model.begin_step(BATCH))[1]["domains"][0])
    others = [domain for domain in PRESENT if domain != held_out]
    return (
        lambda w: np.mean([losses(w)[domain == DOMAINS].mean() for domain in others]),
        lambda w: losses(w)[held_out == DOMAINS].mean(),
    )


def vector(parts):
    return np.concatenate([part.ravel() for part in parts])


def test_mldg_gc():
    model = dg.MLDGGC(network(), 4, alpha=0.6, beta=0.7)
    f, g = meta_losses(model)

    def objective(w):
        grad_f, grad_g = vector(slopes(f, w)), vector(slopes(g, w))
        cosine = grad_f @ grad_g / np.linalg.norm(grad_f) / np.linalg.norm(grad_g)
        return f(w) + 0.7 * g(w) - 0.7 * 0.6 * cosine

    assert_descends(model, model.network.weights, objective)


def test_mldg_gn():
    model = dg.MLDGGN(network(), 4, alpha=0.3, beta=0.7)
    f, g = meta_losses(model)

    def objective(w):
        adapted = [weight - 0.3 * slope for weight, slope in zip(w, slopes(f, w), strict=True)]
        return f(w) + 0.7 * np.sum(vector(slopes(g, adapted, 1e-4)) ** 2)

    before = [weight.numpy() for weight in model.network.weights]
    logs = compiled(model, 1.0).fit(stream(BATCH), verbose=0).history
    assert logs["loss"][0] == pytest.approx(objective(before), rel=1e-5)
    # Three nested differences lose too many digits for more than one direction and 1%.
    along = [np.random.default_rng(1).normal(size=w.shape) for w in before]
    ahead, behind = ([w + s * d for w, d in zip(before, along, strict=True)] for s in (1e-3, -1e-3))
    update = vector(before) - flat(model.network.weights)
    expected = (objective(ahead) - objective(behind)) / 2e-3
    assert update @ vector(along) == pytest.approx(expected, rel=1e-2)


def test_coral():
    def objective(w):
        codes = [encode(w)[domain == DOMAINS] for domain in PRESENT]
        means = [np.mean((a.mean(0) - b.mean(0)) ** 2) for a, b in combinations(codes, 2)]
        covariances = np.mean((np.cov(codes[0].T) - np.cov(codes[1].T)) ** 2)
        return losses(w).mean() + 3 * (np.mean(means) + covariances)

    model = dg.CORAL(network(), 4, penalty=3)
    assert_descends(model, model.network.weights, objective)


@pytest.mark.parametrize(("anneal_steps", "weight"), [(0, 5), (1, 1)])
def test_irm(anneal_steps, weight):
    def objective(w):
        logits = encode(w) @ w[2] + w[3]
        slope = (cross_entropy(1.00001 * logits) - cross_entropy(0.99999 * logits)) / 2e-5
        own = [slope[domain == DOMAINS] for domain in (0, 1)]
        return losses(w).mean() + weight * np.mean([s[::2].mean() * s[1::2].mean() for s in own])

    model = dg.IRM(network(), 4, penalty=5, anneal_steps=anneal_steps)
    assert_descends(model, model.network.weights, objective)


def standardised():
    centred = INPUTS - INPUTS.mean(0)
    return centred / np.sqrt(np.mean(centred**2))


def test_dmtae():
    model = dg.DMTAE(network(), 4)
    masked, targets = model.with_mask(model.begin_step(BATCH)).numpy(), standardised()
    fixed_codes = encode([weight.numpy() for weight in model.network.weights])

    def objective(w):
        errors = []
        for code, label in zip(encode(w, masked), LABELS, strict=True):
            for domain in PRESENT:
                if len(partners := targets[(domain == DOMAINS) & (label == LABELS)]):
                    guess = code @ w[4][:, domain] + w[5][domain]
                    errors.append(np.mean((guess - partners) ** 2))
        return np.mean(errors) + cross_entropy(fixed_codes @ w[2] + w[3]).mean()

    assert_descends(model, [*model.network.weights, *model.decoders], objective)


def test_dmtae_masks_three_tenths_of_the_values():
    model = dg.DMTAE(network(), 1)
    batch = model.begin_step({"inputs": np.ones((400, 5)), "domains": np.zeros(400, int)})
    assert np.mean(model.with_mask(batch) == 0) == pytest.approx(0.3, abs=0.03)


def test_dsn():
    def unit(codes):
        return codes / np.maximum(np.linalg.norm(codes, axis=1, keepdims=True), 1e-3)

    def kernel(a, b):
        distances = ((a[:, None] - b) ** 2).sum(2)
        return np.mean([np.exp(-distances / width) for width in (0.25, 0.5, 1, 2)])

    def objective(w):
        shared, targets = encode(w), standardised()
        rows = zip(targets, DOMAINS, strict=True)
        private = np.maximum([row @ w[4][:, domain] + w[5][domain] for row, domain in rows], 0)
        error = np.mean(((shared + private) @ w[6] + w[7] - targets) ** 2)
        parts = [(unit(shared[d == DOMAINS]), unit(private[d == DOMAINS])) for d in PRESENT]
        difference = np.mean([np.sum((s.T @ p / len(s)) ** 2) for s, p in parts])
        pairs = combinations([s for s, _ in parts], 2)
        mmd = np.mean([kernel(a, a) + kernel(b, b) - 2 * kernel(a, b) for a, b in pairs])
        return losses(w).mean() + 0.5 * error + 2 * difference + 3 * mmd

    model = dg.DSN(network(), 4, reconstruction=0.5, difference=2, similarity=3)
    assert_descends(model, [*model.network.weights, *model.private, *model.decoder], objective)


def stacked(factors):
    return np.einsum("abc,ia,jb,kc->kij", *factors)


def test_lowrank_trains_shared_plus_own_and_keeps_the_shared():
    model = dg.LowRank(network(), 4, rank=2, domain_rank=3)
    encoder, head = model.network.encoder, model.network.class_layer
    assert model.factors[0][0].shape == (2, 2, 3)

    def objective(w):
        slices = stacked(w[3:])
        rows = zip(encode(w), DOMAINS, strict=True)
        logits = [code @ (slices[0] + slices[domain + 1]) + w[2] for code, domain in rows]
        return cross_entropy(np.array(logits)).mean()

    assert_descends(model, [*encoder.weights, head.bias, *model.factors[0]], objective)
    shared = stacked([factor.numpy() for factor in model.factors[0]])[0]
    np.testing.assert_allclose(head.kernel.numpy(), shared, atol=1e-12)


def test_lowrank_at_full_rank_starts_from_the_networks_kernels():
    model = dg.LowRank(network(hidden=[6]), 2)
    layers = [*model.network.hidden_layers, model.network.class_layer]
    for layer, factors in zip(layers, model.factors, strict=True):
        shared = stacked([factor.numpy() for factor in factors])[0]
        np.testing.assert_allclose(shared, layer.kernel.numpy(), atol=1e-12)


@pytest.mark.parametrize("algorithm", [dg.CORAL, dg.DMTAE, dg.DSN, dg.MMD, dg.DANN, dg.MIRO])
def test_fixed_features_are_refused(algorithm):
    fixed = network()
    fixed.encoder.trainable = False
    with pytest.raises(dg.UserError, match="hidden=256"):
        algorithm(fixed, 3)


@pytest.mark.parametrize("algorithm", [dg.MLDGGC, dg.MLDGGN])
def test_the_variants_have_no_first_order_form(algorithm):
    with pytest.raises(dg.UserError, match="no first-order form"):
        algorithm(network(), 3, first_order=True)


@pytest.mark.parametrize("name", ["mldg_gc", "mldg_gn", "coral", "irm", "dmtae", "dsn", "lowrank"])
def test_it_takes_one_domain_of_images_and_is_saved_whole(name, tmp_path):
    settings = {"thumbnail": 3} if name in ("dmtae", "dsn") else {}
    model = compiled(ALGORITHMS[name](conv_classifier(), 3, **settings), run_eagerly=True)
    model.fit(stream(image_batch([1, 1, 1]), image_batch([0, 1, 2, 0, 1, 2])), verbose=0)
    assert tf.reduce_all(tf.math.is_finite(flat(model.weights)))
    model.save(tmp_path / "model.keras")
    reopened = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(flat(reopened.weights), flat(model.weights))
