"""What a GPU would be asked to run. None is needed: the graphs are only traced."""

import numpy as np
import pytest
import tensorflow as tf

from dg_keras.networks.detection import targets
from dg_keras.networks.detection.catalogue import DETECTORS
from dg_keras.networks.detection.faster_rcnn import weighted_sums
from tests.networks import gpu_kernels
from tests.networks.detection import tiny
from tests.networks.detection.tiny import OURS, new_batch

RANDOM = np.random.default_rng(0)
TABLE, WEIGHTS = RANDOM.normal(size=(9, 2)), RANDOM.normal(size=(5, 4))
ROWS = RANDOM.integers(0, 8, (5, 4), "int32")


@pytest.fixture
def visible_gpu(monkeypatch):
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind=None: ["a GPU"])


def with_derivatives(function):
    table = tf.constant(TABLE)
    with tf.GradientTape() as outer:
        outer.watch(table)
        with tf.GradientTape() as inner:
            inner.watch(table)
            sums = function(table)
            loss = tf.reduce_sum(tf.sin(sums))
        first = inner.gradient(loss, table)
        length = tf.reduce_sum(tf.square(first))
    return sums, first, outer.gradient(length, table)


def ours():
    return with_derivatives(lambda table: weighted_sums(table, ROWS, WEIGHTS))


@pytest.mark.parametrize("traced", [False, True])
def test_pooling_equals_a_dense_product_to_second_order(traced):
    matrix = np.einsum("nt,ntr->nr", WEIGHTS, np.eye(len(TABLE))[ROWS])
    expected = with_derivatives(lambda table: tf.matmul(matrix, table))
    found = (tf.function(ours, autograph=False) if traced else ours)()
    for values, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(values, wanted, atol=1e-12)


@pytest.mark.usefixtures("visible_gpu")
@pytest.mark.parametrize(
    ("step", "policy"),
    [
        (tiny.gradient, "float32"),
        pytest.param(tiny.gradient, "mixed_float16", marks=pytest.mark.slow),
        pytest.param(tiny.second_order_step, "mixed_bfloat16", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("name", tiny.slow_except(*OURS, "retinanet"))
def test_a_training_step_suits_a_deterministic_gpu(name, step, policy):
    network = tiny.new_detector(name, policy, norm="batch")
    operations = tiny.traced(lambda batch: step(network, batch), new_batch())
    assert not {op.type for op in operations} & gpu_kernels.REFUSE_DETERMINISM
    if gpu_kernels.has_gpu_kernels():  # Builds for macOS and ARM have none.
        suppression = {("CombinedNonMaxSuppression", "float32")} if name == "faster_rcnn" else set()
        assert gpu_kernels.left_to_the_cpu(operations) == suppression


@pytest.mark.slow
@pytest.mark.usefixtures("visible_gpu")
@pytest.mark.parametrize("name", DETECTORS)
def test_a_replicas_second_order_step_on_dense_images_is_the_plain_one(name, monkeypatch):
    network, batch = tiny.new_detector(name), new_batch()
    spec = tf.nest.map_structure(lambda x: tf.TensorSpec((None, *x.shape[1:]), x.dtype), batch)
    monkeypatch.setattr(targets, "VALUES_AT_ONCE", 600)
    step = tf.function(lambda batch: tiny.second_order_step(network, batch), autograph=False)
    step = step.get_concrete_function(spec)
    monkeypatch.undo()
    found, expected = (
        tiny.flat(gradients)
        for _, gradients in (step(batch), tiny.second_order_step(network, batch))
    )
    assert np.linalg.norm(found - expected) < 1e-2 * np.linalg.norm(expected)
    assert not tiny.flat(step(tiny.rows(batch, []))[1]).any()
