"""What replicas exchange, under the collective operations that GPUs use too."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import dg_keras as dg
from dg_keras.backend import replicas
from dg_keras.backend.devices import Devices
from dg_keras.config.namespaces import ALGORITHMS
from tests.algorithms.toys import compiled, every_method

WORKERS_WITH_GPUS_SUM = {tf.float16, tf.float32, tf.float64, tf.int64}


@pytest.fixture
def strategy():
    return Devices(2).strategy


@pytest.fixture
def as_workers(strategy, monkeypatch):
    """Workers have no way but a collective; MirroredStrategy has another for int32."""
    collective = strategy.extended._collective_ops
    monkeypatch.setattr(strategy.extended, "_get_cross_device_ops", lambda _: collective)
    monkeypatch.setattr(replicas, "_in_one_process", lambda: False)


def traced(strategy, step):
    return tf.function(lambda: strategy.run(step), autograph=False).get_concrete_function()


def summed_types(function):
    ops = function.graph.get_operations()
    return {op.get_attr("T") for op in ops if op.type.startswith("Collective")}


def test_logical_cpus_use_collectives(strategy):
    assert summed_types(traced(strategy, lambda: replicas.total(tf.ones(3)))) == {tf.float32}


@pytest.mark.parametrize("name", every_method("mixup"))
def test_a_step_sums_only_types_that_workers_with_gpus_can(name, strategy, as_workers):
    with Devices(2).scope("bf16"):
        encoder = keras.Sequential([keras.Input((3,)), keras.layers.BatchNormalization()])
        model = compiled(ALGORITHMS[name](dg.Classifier(encoder, 2), 2))
        model.build_optimizer()

    def steps():
        batch = {"inputs": tf.ones((4, 3)), "labels": tf.range(4) % 2, "domains": tf.range(4) // 2}
        return model.train_step(batch), model.test_step(batch) if name == "erm" else {}

    assert {tf.float32} <= summed_types(traced(strategy, steps)) <= WORKERS_WITH_GPUS_SUM


def test_an_error_in_a_step_spoils_no_later_step(strategy):
    def checked(at):
        return tf.debugging.check_numerics(1 / (tf.cast(at, "float32") - 3), "three")

    def stepper():
        feed = Devices(2).feed(lambda _: tf.data.Dataset.counter().map(checked))
        return tf.function(lambda: strategy.run(replicas.total, (feed(),)), autograph=False)

    step = stepper()
    step()
    with pytest.raises(tf.errors.InvalidArgumentError, match="three"):
        step()  # Only the second replica's share fails.
    assert float(strategy.experimental_local_results(stepper()())[0]) == pytest.approx(-5 / 6)


def test_any_type_is_summed_and_gathered_as_itself(strategy, as_workers):
    rows = [
        np.array([[2**30 + 1, 0, -3], [1, 0, 5]], "int32"),
        np.array([[2**32 - 2, 0, 3], [1, 0, 5]], "uint32"),
        np.array([[1.5, 0, -3], [1, 0, 5]], tf.bfloat16.as_numpy_dtype),
        np.array([[True, False, False], [True, False, True]]),
        np.array([[0.1, 0, -3], [1, 0, 5]], "float64"),
    ]

    def exchange():
        own = [tf.constant(both)[replicas.index()] for both in rows]
        return replicas.total(own), [replicas.gathered(part) for part in own]

    function = traced(strategy, exchange)
    assert summed_types(function) <= WORKERS_WITH_GPUS_SUM
    for totals, wholes in strategy.experimental_local_results(function()):
        for both, total, whole in zip(rows, totals, wholes, strict=True):
            np.testing.assert_array_equal(total.numpy(), both[0] + both[1], strict=True)
            np.testing.assert_array_equal(whole.numpy(), both.ravel(), strict=True)


def test_gathering_in_a_loop_takes_batches_of_any_size_to_second_order(strategy):
    def curvature(size):
        """Replica 0 holds `size` twos and replica 1 a single one; the objective is Σ x³."""
        rows = tf.fill([tf.where(replicas.index() == 0, size, 1)], 2.0)
        with tf.GradientTape() as outer:
            outer.watch(rows)
            with tf.GradientTape() as inner:
                inner.watch(rows)
                share = tf.reduce_sum(replicas.gathered(rows) ** 3) / replicas.count()
            slopes = tf.reduce_sum(inner.gradient(share, rows))
        return replicas.total(tf.reduce_sum(outer.gradient(slopes, rows)))

    def turn(size, found):
        own = strategy.experimental_local_results(strategy.run(curvature, (size,)))[0]
        return size + 1, found + own

    @tf.function(autograph=False)
    def loop():
        return tf.while_loop(lambda size, _: size < 4, turn, (0, 0.0), parallel_iterations=1)[1]

    assert float(loop()) == 6 * 2 * (1 + 2 + 3 + 4)
