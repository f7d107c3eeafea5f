import keras
import numpy as np
import pytest

import dg_keras as dg
from dg_keras.config.namespaces import ALGORITHMS
from tests.algorithms.toys import (
    Line,
    compiled,
    conv_classifier,
    every_method,
    flat,
    image_batch,
    line_batch,
    stream,
)


def test_erm_logs_the_epochs_mean_and_each_domains():
    model = compiled(dg.ERM(Line(), 2), rate=0.0)
    history = model.fit(stream(line_batch([2, 0], [0, 1]), line_batch([4, 2], [0, 0])), verbose=0)
    assert history.history == {"loss": [3.0], "loss.0": [4.0], "loss.1": [0.0], "loss.worst": [4.0]}


def test_evaluate_weighs_examples_equally():
    model = compiled(dg.ERM(Line()))
    batches = stream(line_batch([2, 0, 0], [0, 1, 7]), line_batch([4], [0]))
    assert model.evaluate(batches, verbose=0) == 2.5


def test_l2_joins_the_gradient_after_clipping():
    model = compiled(dg.ERM(Line(1.0), l2=0.5, clip_norm=2.0), rate=1.0)
    model.train_step(line_batch([11], [0]))
    assert float(model.network.w) == pytest.approx(1 - (-2 + 0.5))


def test_a_layers_regulariser_counts():
    def step(regulariser):
        keras.utils.set_random_seed(0)
        dense = keras.layers.Dense(2, kernel_regularizer=regulariser)
        model = compiled(
            dg.ERM(dg.Classifier(keras.Sequential([keras.Input((2,)), dense]), 2)), 1.0
        )
        before = dense.kernel.numpy()
        model.train_step({"inputs": np.eye(2, dtype="f"), "labels": [0, 1], "domains": [0, 0]})
        return before, dense.kernel.numpy()

    (before, plain), (_, regularised) = step(None), step(keras.regularizers.L2(0.1))
    np.testing.assert_allclose(plain - regularised, 0.2 * before, atol=1e-6)


def test_a_domain_id_out_of_range_is_an_error():
    with pytest.raises(dg.UserError, match=r"must lie in 0\.\.1"):
        compiled(dg.GroupDRO(Line(), 2)).fit(stream(line_batch([1, 1], [0, 2])), verbose=0)


def test_a_network_that_lacks_what_the_method_needs_is_refused():
    class NeedsFeatures(dg.Algorithm):
        needs = ("features",)

    with pytest.raises(dg.UserError, match="needs a network's `features`, which Line"):
        NeedsFeatures(Line(), 2)


def test_a_users_algorithm_needs_only_an_objective():
    class WorstDomain(dg.Algorithm):
        def objective(self, batch):
            means, _ = self.domain_means(self.example_losses(batch), batch["domains"])
            return keras.ops.max(means)

    model = compiled(WorstDomain(Line(), 2), rate=1.0)
    model.fit(stream(line_batch([1, 3, 5], [0, 1, 1])), verbose=0)
    assert float(model.network.w) == 4.0


# Tracing takes most of the time, and the tests of replicas trace every algorithm.
@pytest.mark.parametrize(
    ("name", "eagerly"),
    [
        *(
            pytest.param(*case.values, case.values != ("dp",), marks=case.marks)
            for case in every_method("cdann", "miro")
        ),
        *(pytest.param(name, False, marks=pytest.mark.slow) for name in ALGORITHMS if name != "dp"),
    ],
)
def test_stock_callbacks_metrics_and_saving(name, eagerly, tmp_path):
    batches = stream(image_batch([0, 1, 2, 1]), image_batch([2, 2, 0], seed=1))
    # A squared gradient norm curves so sharply that mldg_gn diverges at the usual rate.
    model = ALGORITHMS[name](conv_classifier(), 3, seed=5)
    compiled(model, 0.005, metrics=["accuracy"], run_eagerly=eagerly)
    saving = keras.callbacks.ModelCheckpoint(tmp_path / "model.keras")
    history = model.fit(batches, epochs=2, validation_data=batches, callbacks=[saving], verbose=0)
    assert {"loss", "accuracy", "val_loss", "val_accuracy"} <= set(history.history)
    assert history.history["val_loss"][1] < history.history["val_loss"][0]

    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert (type(loaded), loaded.seed, int(loaded.optimizer.iterations)) == (type(model), 5, 4)
    np.testing.assert_array_equal(flat(loaded.weights), flat(model.weights))
    np.testing.assert_allclose(loaded.predict(batches, verbose=0).sum(axis=1), [1] * 7, rtol=1e-6)


@pytest.mark.parametrize("name", ["erm", "mldg"])
def test_an_encoder_that_is_not_built_yet_trains(name):
    encoder = keras.Sequential([keras.layers.Flatten(), keras.layers.Dense(4)])
    model = compiled(ALGORITHMS[name](dg.Classifier(encoder, 3), 2))
    losses = model.fit(stream(image_batch([0, 1, 0, 1])), epochs=3, verbose=0).history["loss"]
    assert losses[-1] < losses[0]


def test_a_float16_network_gets_loss_scaling():
    network = dg.Classifier(keras.layers.Identity(), 2, dtype="mixed_float16")
    assert isinstance(compiled(dg.ERM(network)).optimizer, keras.optimizers.LossScaleOptimizer)


@pytest.mark.parametrize("name", ["coral", "mmd", "vrex"])
def test_a_method_that_compares_domains_advises_two_examples_of_each(name):
    model = ALGORITHMS[name](conv_classifier(), 3)
    assert f"--batch_size under 6, {name} " in model.batch_advice(5)
    assert model.batch_advice(6) is dg.ERM(Line(), 3).batch_advice(1) is None
