import random
from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import dg_keras as dg
from dg_keras.config.namespaces import ALGORITHMS
from tests.algorithms.toys import flat
from tests.plain_keras.scripts import (
    CLASSES,
    COUNT,
    DOMAINS,
    IMAGES,
    MASKS,
    ROWS,
    SPARSE,
    WEIGHTS,
    Subclassed,
    mlp,
    one_number,
    penalised,
    segmenter,
)


def batches(*parts, size=COUNT):
    return tf.data.Dataset.from_tensor_slices(parts if parts[1:] else parts[0]).batch(size)


def made(method=dg.DomainPenalisation, make=mlp, rate=0.1, domains=3, **compiling):
    keras.utils.set_random_seed(0)
    model = method(make(), domains)
    model.compile(keras.optimizers.SGD(rate), **{"loss": SPARSE, **compiling})
    return model


def cross_entropies(model):
    return -np.log(model(ROWS).numpy()[np.arange(COUNT), CLASSES])


class Pages(keras.utils.PyDataset):
    def __len__(self):
        return 1

    def __getitem__(self, _):
        return ROWS, CLASSES, DOMAINS, WEIGHTS


def test_every_form_of_data_trains_alike():
    parts = ROWS, CLASSES, DOMAINS, WEIGHTS
    named = dict(zip(("inputs", "labels", "domains", "sample_weight"), parts, strict=True))
    forms = [
        lambda m: m.fit(batches(*parts), verbose=0),
        lambda m: m.fit(batches(named), verbose=0),
        lambda m: m.fit(ROWS, CLASSES, domains=DOMAINS.tolist(), sample_weight=WEIGHTS, verbose=0),
        lambda m: m.fit(parts, verbose=0),
        lambda m: m.fit(Pages(), verbose=0),
        lambda m: m.fit((named for _ in range(2)), steps_per_epoch=1, verbose=0),
        lambda m: m.train_on_batch(ROWS, CLASSES, WEIGHTS, domains=DOMAINS),
        lambda m: m.train_step(parts),
    ]
    model, plain = made(dg.ERM), made(lambda own, _: own)
    start = model.get_weights()
    plain.train_on_batch(ROWS, CLASSES, WEIGHTS)
    for form in forms:
        model.set_weights(start)
        form(model)
        np.testing.assert_allclose(flat(model.network.weights), flat(plain.weights), atol=1e-6)
    np.testing.assert_allclose(model.predict(Pages(), verbose=0), plain(ROWS), atol=1e-6)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ((ROWS, CLASSES, DOMAINS.astype(str)), "The domains are text"),
        ((ROWS, CLASSES, DOMAINS + 1), r"the domain 3, but domain ids must lie in 0\.\.2"),
        ((ROWS, CLASSES, WEIGHTS), "not a whole number"),
        ((ROWS, CLASSES, np.eye(3)[DOMAINS]), "one id for each example"),
        ((ROWS, CLASSES), "which domain each example is from"),
        ((ROWS, CLASSES + 1, DOMAINS), "A label is 3, but the model has 3 classes"),
        ((ROWS, np.eye(3)[CLASSES], DOMAINS), "use categorical_crossentropy"),
    ],
)
def test_a_wrong_batch_gets_a_plain_error_and_no_step(parts, message):
    model = made(dg.ERM)
    with pytest.raises(dg.UserError, match=message):
        model.fit(batches(*parts), verbose=0)
    assert model.optimizer.iterations.numpy() == 0


@pytest.mark.parametrize(
    ("labels", "domains", "message"),
    [
        (CLASSES, DOMAINS.astype(str), "The domains are text"),
        (CLASSES, DOMAINS.astype(str).tolist(), "The domains are text"),
        (CLASSES.astype(str), DOMAINS, "The labels are text"),
        (CLASSES, DOMAINS[:5], "differ in length: 5 domains, 21 inputs, 21 labels"),
    ],
)
def test_so_do_wrong_arrays(labels, domains, message):
    with pytest.raises(dg.UserError, match=message):
        made().fit(ROWS, labels, domains=domains, verbose=0)


def test_whole_sample_weights_are_not_taken_for_domains_and_dropped():
    with pytest.raises(dg.UserError, match="Sample weights come after it"):
        made(dg.ERM, domains=1).fit(batches(ROWS, CLASSES, 1.0 + CLASSES), verbose=0)


def test_a_wrong_batch_stops_two_replicas_which_can_then_go_on(two_replicas):
    with two_replicas.scope():
        model = made(dg.ERM)
    with pytest.raises(dg.UserError, match="the domain 7"):
        model.fit(batches(ROWS, CLASSES, np.append(DOMAINS[1:], 7)), verbose=0)
    spread = two_replicas.experimental_distribute_dataset(batches(ROWS, CLASSES, DOMAINS))
    model.fit(spread, verbose=0)
    assert model.optimizer.iterations.numpy() == 1


@pytest.mark.parametrize(
    ("option", "compiling"),
    [
        ("jit_compile", lambda: {"jit_compile": True}),
        ("steps_per_execution", lambda: {"steps_per_execution": 4}),
        (
            "gradient_accumulation_steps",
            lambda: {"optimizer": keras.optimizers.SGD(gradient_accumulation_steps=2)},
        ),
    ],
)
def test_what_cannot_work_on_replicas_is_refused_by_name(option, compiling, two_replicas):
    with two_replicas.scope(), pytest.raises(dg.UserError, match=option):
        dg.ERM(mlp()).compile(loss=SPARSE, **compiling())


def test_a_model_from_outside_the_scope_is_refused(two_replicas):
    outside = mlp()
    with two_replicas.scope(), pytest.raises(dg.UserError, match="all inside strategy"):
        dg.ERM(outside).compile(loss=SPARSE)


@pytest.mark.parametrize("method", [dg.DomainPenalisation, partial(dg.MLDG, alpha=0.0)])
def test_logs_hold_each_domains_scores_also_of_one_that_training_lacks(method):
    model = made(method, rate=0.0, metrics=["accuracy"])
    losses, right = cross_entropies(model), model(ROWS).numpy().argmax(1) == CLASSES
    others = batches(ROWS, CLASSES, DOMAINS * 2, size=8)
    stopping = keras.callbacks.EarlyStopping("val_accuracy.worst")
    given = {"validation_data": others, "callbacks": [stopping], "epochs": 5, "verbose": 0}
    history = model.fit(batches(ROWS, CLASSES, DOMAINS, size=8), **given).history
    logs = {name: values[0] for name, values in history.items()}
    assert len(history["loss"]) == 2
    assert logs["accuracy"] == pytest.approx(right.mean())
    means = [losses[domain == DOMAINS].mean() for domain in range(3)]
    accuracies = [right[domain == DOMAINS].mean() for domain in range(3)]
    assert [logs[f"loss.{k}"] for k in (0, 1, 2)] == pytest.approx(means)
    assert [logs[f"val_loss.{k}"] for k in (0, 2, 4)] == pytest.approx(means)
    assert [logs[f"val_accuracy.{k}"] for k in (0, 2, 4)] == pytest.approx(accuracies)
    assert logs["val_loss.worst"] == pytest.approx(max(means))
    assert logs["val_accuracy.worst"] == pytest.approx(min(accuracies))
    if method is dg.DomainPenalisation:
        weights = np.exp(means) / np.exp(means).mean()
        assert [logs[f"weight.{k}"] for k in range(3)] == pytest.approx(weights)
    assert model.evaluate(ROWS, CLASSES, verbose=0) == pytest.approx([losses.mean(), right.mean()])


def test_a_metric_that_makes_its_variables_late_is_given_for_each_domain(two_replicas):
    one_hot = np.eye(3, dtype="float32")[CLASSES]
    with two_replicas.scope():
        model = made(loss="categorical_crossentropy", metrics=[keras.metrics.F1Score("macro")])
    logs = model.evaluate(batches(ROWS, one_hot, DOMAINS), return_dict=True, verbose=0)
    found = model.predict_on_batch(ROWS)
    for domain in range(3):
        expected = keras.metrics.F1Score("macro")(one_hot[domain::3], found[domain::3])
        assert logs[f"f1_score.{domain}"] == pytest.approx(float(expected))


def test_an_algorithm_that_was_never_compiled_follows_each_compile_of_its_model():
    model = dg.DomainPenalisation(own := mlp(), 3)
    for is_trainable in (False, True):
        hidden = own.get_layer("hidden")
        hidden.trainable, before = is_trainable, flat(hidden.weights)
        own.compile(keras.optimizers.SGD(0.1), SPARSE)
        model.fit(batches(ROWS, CLASSES, DOMAINS), verbose=0)
        assert own.optimizer.iterations.numpy() == 1
        assert (flat(hidden.weights) != before).any() == is_trainable
    model.compile(chosen := keras.optimizers.SGD(0.1))
    own.compile("adam", SPARSE)
    model.evaluate(ROWS, CLASSES, verbose=0)
    assert model.optimizer is chosen


def test_a_callback_can_ask_for_the_metrics_so_far():
    model = made(metrics=["accuracy"])
    logs = model.evaluate(ROWS, CLASSES, return_dict=True, verbose=0)
    assert model.get_metrics_result() == logs
    results = {metric.name: metric.result() for metric in model.metrics}
    assert float(results["compile_metrics"]["accuracy"]) == logs["accuracy"]


def test_the_layers_on_show_are_the_users(capsys):
    model = dg.ERM(own := mlp())
    assert model.get_layer("hidden") is own.layers[0]
    model.summary()
    assert "hidden (Dense)" in capsys.readouterr().out


def test_a_loss_of_one_number_tells_the_domains_apart():
    model = made(make=lambda: mlp(outputs=4, activation=None), rate=0.0, loss=one_number)
    logs = model.fit(batches(ROWS, ROWS, DOMAINS), verbose=0).history
    errors = np.abs(model(ROWS) - ROWS)
    for domain in range(3):
        assert logs[f"loss.{domain}"] == pytest.approx([errors[domain == DOMAINS].mean()])


@pytest.mark.parametrize("loss", [one_number, "mae"])
def test_mldg_on_a_plain_model_is_two_nested_tapes(loss):
    """With two domains, either may be the meta-test one."""

    def make():
        return mlp(outputs=4, activation=None, activity_regularizer="l2")

    model = made(partial(dg.MLDG, alpha=0.3), make, 1.0, 2, loss=loss)
    own, halves = model.network.model, DOMAINS % 2
    start = [tf.constant(weight.numpy()) for weight in own.trainable_weights]

    def loss_at(weights, domain):
        rows = ROWS[halves == domain]
        found, _, added = own.stateless_call(weights, [], rows, return_losses=True)
        return one_number(rows, found) + sum(added)

    def stepped(held_out):
        with tf.GradientTape() as outer:
            outer.watch(start)
            with tf.GradientTape() as inner:
                inner.watch(start)
                f = loss_at(start, 1 - held_out)
            slopes = inner.gradient(f, start)
            both = f + loss_at([w - 0.3 * g for w, g in zip(start, slopes, strict=True)], held_out)
        return flat(start) - flat(outer.gradient(both, start))

    expected = [stepped(0), stepped(1)]
    model.fit(batches(ROWS, ROWS, halves), verbose=0)
    assert min(np.abs(flat(own.weights) - each).max() for each in expected) < 1e-5


@pytest.mark.parametrize("size", [7, 2])
def test_data_that_is_sorted_by_domain_stops_mldg(size):
    with pytest.raises(dg.UserError, match="interleave_domains"):
        made(dg.MLDG).fit(batches(ROWS, CLASSES, np.sort(DOMAINS), size=size), verbose=0)


def test_a_compiled_model_needs_no_second_compile_and_is_saved_with_all_its_state(tmp_path):
    def make():
        own = Subclassed()
        own.compile(keras.optimizers.Adam(0.05), "binary_crossentropy", metrics=["accuracy"])
        return own

    model, data = dg.DomainPenalisation(make(), 3), batches(ROWS, CLASSES % 2, DOMAINS, size=8)
    board = keras.callbacks.TensorBoard(tmp_path / "board", histogram_freq=1)
    model.fit(data, validation_data=data, callbacks=[board], verbose=0)
    events = next((tmp_path / "board/validation").iterdir()).read_bytes()
    assert b"epoch_accuracy.worst" in events
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    loaded.export(tmp_path / "served", verbose=False)
    served = tf.saved_model.load(str(tmp_path / "served"))
    np.testing.assert_allclose(served.serve(ROWS), model.predict(ROWS, verbose=0), atol=1e-6)
    assert np.ptp(loaded.domain_weights) > 0
    assert loaded.fit(data, verbose=0).history == model.fit(data, verbose=0).history
    np.testing.assert_array_equal(flat(loaded.weights), flat(model.weights))


@pytest.mark.parametrize(
    "name",
    [
        "coral",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("mmd", "dann", "miro")),
    ],
)
def test_a_named_layer_gives_the_features_of_a_classifier(name, two_replicas):
    def trained(wrap, loss=SPARSE, **settings):
        model = made(lambda own, k: ALGORITHMS[name](wrap(own), k, **settings), loss=loss)
        model.fit(batches(ROWS, CLASSES, DOMAINS, size=10), verbose=0)
        return flat(model.network.weights)

    def as_classifier(own):
        state = random.getstate()  # So that a method's own weights start alike.
        network = dg.Classifier(keras.Sequential([keras.Input((4,)), own.layers[0]]), 3)
        network.class_layer.set_weights(own.layers[1].get_weights())
        random.setstate(state)
        return network

    expected = trained(as_classifier, loss=None)
    np.testing.assert_allclose(
        trained(lambda own: own, feature_layer="hidden"), expected, atol=1e-5
    )
    with two_replicas.scope():
        shared = trained(lambda own: own, feature_layer="hidden")
    np.testing.assert_allclose(shared, expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mldg_gc", "mldg_gn", "groupdro", "vrex", "mixup", "fish"])
def test_the_other_methods_of_losses_take_a_plain_model_on_any_replicas(name, two_replicas):
    def trained():
        model = made(ALGORITHMS[name], penalised, 0.02, metrics=["accuracy"])
        before = cross_entropies(model).mean()
        model.fit(batches(ROWS, CLASSES, DOMAINS, WEIGHTS, size=10), epochs=3, verbose=0)
        assert cross_entropies(model).mean() < before
        return flat(model.network.weights)

    expected = trained()
    with two_replicas.scope():
        np.testing.assert_allclose(trained(), expected, atol=1e-4)


def test_the_end_of_data_of_unknown_size_is_no_step():
    model = made(dg.ERM)
    with pytest.warns(UserWarning, match="ran out of data"):
        model.fit(batches(ROWS, CLASSES, DOMAINS).filter(lambda *_: True), epochs=3, verbose=0)
    assert model.optimizer.iterations.numpy() == model.steps_taken.numpy() == 3


def test_a_models_own_predict_step_gives_the_predictions():
    class Deciding(Subclassed):
        def predict_step(self, data):
            return super().predict_step(data) > 0.5

    own = Deciding()
    np.testing.assert_array_equal(dg.ERM(own).predict(ROWS, verbose=0), own(ROWS) > 0.5)


class OwnStep(Subclassed):
    def train_step(self, data):
        return {}


def frozen_below():
    return mlp(trainable=False)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: dg.CORAL(mlp(), 3), "feature_layer="),
        (lambda: dg.CORAL(mlp(), 3, feature_layer="hiden"), "Did you mean 'hidden'"),
        (lambda: dg.CORAL(frozen_below(), 3, feature_layer="hidden"), "no weight here changes"),
        *((lambda n=name: ALGORITHMS[n](mlp(), 3), r"dg\.Classifier") for name in ("irm", "rsc")),
        (lambda: dg.ERM(OwnStep()), "has its own train_step"),
        (lambda: dg.ERM(mlp()).compile(), "Give compile a loss"),
        (lambda: dg.ERM(mlp()).compile(loss=SPARSE, box_loss="huber"), "no box_loss"),
        (lambda: made().fit(batches(ROWS, CLASSES), domains=DOMAINS), "domains goes with arrays"),
    ],
)
def test_what_would_be_passed_over_is_refused(attempt, message):
    with pytest.raises(dg.UserError, match=message):
        attempt()


def test_xla_is_refused_where_it_gets_a_second_derivative_wrong():
    model = made(dg.MLDG, segmenter, jit_compile=True)
    with pytest.raises(dg.UserError, match=r"MaxPool.* with jit_compile"):
        model.fit(batches(IMAGES, MASKS, DOMAINS), verbose=0)


@pytest.mark.parametrize(
    ("labels", "loss", "factor"),
    [
        (np.eye(3)[CLASSES], None, 1),
        (CLASSES, keras.losses.SparseCategoricalCrossentropy(from_logits=True), 1),
        (CLASSES, lambda y, p: 5 * keras.losses.sparse_categorical_crossentropy(y, p), 5),
    ],
)
def test_a_classifier_takes_one_hot_labels_weights_and_a_compiled_loss(labels, loss, factor):
    encoder = keras.Sequential([keras.Input((4,)), layers.Dense(3)])
    model = made(dg.ERM, lambda: dg.Classifier(encoder, 3), rate=0.0, loss=loss)
    history = model.fit(batches(ROWS, labels, DOMAINS), class_weight={1: 4}, verbose=0).history
    expected = factor * cross_entropies(model) * np.where(CLASSES == 1, 4, 1)
    assert history["loss"] == pytest.approx([expected.mean()], rel=1e-5)
