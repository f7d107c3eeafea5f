from functools import partial
from unittest.mock import Mock

import keras
import numpy as np
import pytest
import tensorflow as tf

import dg_keras as dg
from dg_keras.algorithms import thin_steps
from tests.algorithms.toys import (
    Line,
    compiled,
    conv_classifier,
    flat,
    image_batch,
    line_batch,
    stream,
)

DOMAINS = [0, 2, 1, 0, 0, 2, 1, 2, 0, 1, 0]
ALPHA, BETA = 0.3, 0.7


def assign(network, values):
    sizes = np.cumsum([np.prod(weight.shape) for weight in network.trainable_weights])
    for weight, part in zip(network.trainable_weights, np.split(values, sizes[:-1]), strict=True):
        weight.assign(part.reshape(weight.shape))


def wide_classifier(dtype, dropout):
    """Its two hidden layers are wide for a batch of 11, and its class layer is not."""
    keras.utils.set_random_seed(0)
    encoder = keras.Sequential(
        [keras.Input((6, 6, 2), dtype=dtype), keras.layers.Flatten(dtype=dtype)]
    )
    return dg.Classifier(encoder, 3, hidden=[24, 24], dropout=dropout, dtype=dtype)


def update_of(batch, dropout, make=conv_classifier, batch_size=np.inf, kind=dg.MLDG, **settings):
    network = make("float64", dropout=dropout)
    model = kind(network, 3, alpha=ALPHA, beta=BETA, **settings)
    model.batch_size = batch_size
    # Only the update that must be exact is worth tracing.
    compiled(model, rate=1.0, run_eagerly=model.first_order and batch_size == np.inf)
    before = flat(network.trainable_weights)
    model.fit(stream(batch), verbose=0)
    return before - flat(network.trainable_weights)


def objective_by_assignment(batch, dropout, make=conv_classifier):
    """F + βG as a function of a flat θ, using plain assignment and first derivatives only."""
    network = make("float64", dropout=dropout)
    model = dg.MLDG(network, 3)
    held_out = int(model.meta_split(model.begin_step(batch))[1]["domains"][0])

    def loss_over(domains):
        rows = np.isin(batch["domains"], domains)
        losses = network.example_losses({key: batch[key][rows] for key in batch}, training=True)
        means = [tf.reduce_mean(losses[batch["domains"][rows] == domain]) for domain in domains]
        return sum(means) / len(means)

    def objective(theta):
        model.begin_step(batch)  # The same dropout masks each time.
        assign(network, theta)
        with tf.GradientTape() as tape:
            f = loss_over([domain for domain in range(3) if domain != held_out])
        assign(network, theta - ALPHA * flat(tape.gradient(f, network.trainable_weights)))
        return float(f + BETA * loss_over([held_out]))

    return objective, flat(network.trainable_weights)


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_update_equals_finite_differences_and_first_order_does_not(dropout):
    batch = image_batch(DOMAINS, "float64")
    objective, theta = objective_by_assignment(batch, dropout)
    directions = np.random.default_rng(1).normal(size=(6, len(theta)))
    slopes = [
        (objective(theta + 1e-6 * d) - objective(theta - 1e-6 * d)) / 2e-6 for d in directions
    ]

    np.testing.assert_allclose(directions @ update_of(batch, dropout), slopes, rtol=1e-5)
    first_order = directions @ update_of(batch, dropout, first_order=True)
    assert np.linalg.norm(first_order - slopes) > 0.1 * np.linalg.norm(slopes)


def test_wide_layers_step_exactly_without_forming_their_kernels(monkeypatch):
    monkeypatch.setattr(thin_steps, "_stepped", stepped := Mock(wraps=thin_steps._stepped))
    batch = image_batch(DOMAINS, "float64")
    objective, theta = objective_by_assignment(batch, 0.0, wide_classifier)
    directions = np.random.default_rng(1).normal(size=(4, len(theta)))
    slopes = [
        (objective(theta + 1e-7 * d) - objective(theta - 1e-7 * d)) / 2e-7 for d in directions
    ]
    update = partial(update_of, batch, 0.0, wide_classifier)
    np.testing.assert_allclose(directions @ update(len(DOMAINS)), slopes, rtol=1e-5)
    assert {call.args[0].kernel.shape for call in stepped.mock_calls} == {(72, 24), (24, 24)}

    stepped.reset_mock()
    whole = update(first_order=True)
    assert not stepped.called
    np.testing.assert_allclose(update(len(DOMAINS), first_order=True), whole, atol=1e-12)
    assert stepped.called


class ClippedStep(dg.MLDG):
    def adapted(self, grad_f):
        return super().adapted([tf.clip_by_value(part, -0.01, 0.01) for part in grad_f])


def with_a_hook(dtype, dropout):
    network = wide_classifier(dtype, dropout)
    layer = network.hidden_layers[0]
    layer.call = partial(lambda call, inputs, training=None: 2 * call(inputs), layer.call)
    return network


@pytest.mark.parametrize("changed", [{"kind": ClippedStep}, {"make": with_a_hook}])
def test_wide_layers_keep_a_users_own_step_or_call(changed):
    batch, keys = image_batch(DOMAINS, "float64"), {"make": wide_classifier, **changed}
    thin, whole = (update_of(batch, 0.0, batch_size=size, **keys) for size in (11, np.inf))
    np.testing.assert_allclose(thin, whole, atol=1e-12)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        # Every domain's loss is (w − 2)²/2, at w = 0: ∇F = −2, θ' = 0.5, ∇G(θ') = −1.5.
        ({}, 2 + 2 * 1.5 * 0.75),
        ({"first_order": True}, 2 + 2 * 1.5),
        # Summed over two domains: ∇F = −4, θ' = 1, ∇G(θ') = −1, dθ'/dθ = 0.5.
        ({"sum_meta_train": True}, 4 + 2 * 1 * 0.5),
        # Two held out leave one to sum over.
        ({"sum_meta_train": True, "meta_test_domains": 2}, 2 + 2 * 1.5 * 0.75),
    ],
)
def test_options_against_hand_calculation(settings, expected):
    model = compiled(dg.MLDG(Line(), 3, alpha=0.25, beta=2.0, **settings), rate=1.0)
    model.train_step(line_batch([2, 2, 2, 2], [0, 1, 2, 2]))
    assert float(model.network.w) == pytest.approx(expected)


def test_logs_the_meta_losses():
    model = compiled(dg.MLDG(Line(), 2, alpha=0.25, beta=2.0, log_inner_step=True))
    logs = model.train_step(line_batch([2, 2], [0, 1]))
    assert {name: float(value) for name, value in logs.items()} == {
        "meta_train_loss": 2.0,
        "meta_test_loss_before_step": 2.0,
        "meta_test_loss": 1.125,
        "loss": 4.25,
    }


def test_one_domain_present_is_a_plain_step():
    batch = image_batch([1] * 5)
    mldg, erm = (
        compiled(dg.MLDG(conv_classifier(), 3, alpha=1)),
        compiled(dg.ERM(conv_classifier())),
    )
    for model in (mldg, erm):
        model.train_step(batch)
    np.testing.assert_allclose(flat(mldg.network.weights), flat(erm.network.weights), atol=1e-6)


def test_meta_test_is_drawn_evenly_among_the_domains_present():
    model = dg.MLDG(Line(), 5)
    batch = line_batch([0] * 4, [4, 1, 3, 1])
    draw = tf.function(lambda: model.meta_split(model.begin_step(batch))[1]["domains"][0])
    drawn = []
    for step in range(600):
        model.steps_taken.assign(step)
        drawn.append(int(draw()))
    np.testing.assert_allclose(np.bincount(drawn, minlength=5), [0, 200, 0, 200, 200], rtol=0.2)


def test_dropout_masks_change_with_the_step_and_repeat_with_it():
    model = compiled(dg.MLDG(conv_classifier(dropout=0.5), 1), rate=0.0)
    batch = image_batch([0] * 4)

    def loss_at(step):
        model.steps_taken.assign(step)
        model.reset_metrics()
        return float(model.train_step(batch)["loss"])

    assert loss_at(0) != loss_at(1)
    assert loss_at(1) == loss_at(1)


def test_float16_loss_scaling_leaves_the_inner_step_unscaled():
    batch = image_batch(DOMAINS)
    plain = compiled(dg.MLDG(conv_classifier(), 3, alpha=ALPHA))
    scaled = dg.MLDG(conv_classifier(), 3, alpha=ALPHA)
    scaled.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1)))
    for model in (plain, scaled):
        model.train_step(batch)
    np.testing.assert_allclose(flat(scaled.network.weights), flat(plain.network.weights), atol=1e-6)


def test_refuses_a_network_without_a_second_derivative():
    network = Line()
    network.second_order_obstacle = "It resizes bilinearly."
    with pytest.raises(dg.UserError, match=r"bilinearly.*first_order"):
        dg.MLDG(network, 3)
    assert dg.MLDG(network, 3, first_order=True).first_order
