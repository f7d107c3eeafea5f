import numpy as np
import pytest
import tensorflow as tf

from dg_keras.networks import convolution
from dg_keras.networks.convolution import SMALL_TILES, convolve

FORMS = {
    "whole tiles": (8, 12, 1, 128, 130),
    "part tiles": (7, 14, 1, 128, 130),
    "fused tiles": (17, 18, 1, 64, 65),
    "patches": (2, 3, 1, 128, 130),
    "one pixel": (1, 1, 1, 128, 130),
    "strided patches": (7, 8, 2, 128, 130),
    "shifts": (5, 7, 1, 64, 5),
}


@pytest.fixture(autouse=True)
def every_form(monkeypatch):
    monkeypatch.setattr(convolution, "lacks_avx512", lambda: True)


def plain(maps, kernel, stride):
    return tf.nn.conv2d(tf.pad(maps, [[0, 0], [1, 1], [1, 1], [0, 0]]), kernel, stride, "VALID")


def with_derivatives(function, maps, kernel):
    with tf.GradientTape() as outer:
        outer.watch([maps, kernel])
        with tf.GradientTape() as inner:
            inner.watch([maps, kernel])
            outputs = function(maps, kernel)
            loss = tf.reduce_sum(tf.sin(outputs))
        first = inner.gradient(loss, [maps, kernel])
        length = tf.add_n([tf.reduce_sum(tf.square(part)) for part in first])
    return outputs, *first, *outer.gradient(length, [maps, kernel])


@pytest.mark.parametrize("dtype, tolerance", [("float32", 2e-5), ("float64", 1e-12)])
@pytest.mark.parametrize("rows, columns, stride, channels, filters", FORMS.values(), ids=FORMS)
def test_training_forms_equal_a_plain_convolution_to_second_order(
    rows, columns, stride, channels, filters, dtype, tolerance
):
    maps = tf.random.stateless_normal((2, rows, columns, channels), (0, 0), dtype=dtype)
    kernel = tf.random.stateless_normal((3, 3, channels, filters), (0, 1), stddev=0.03, dtype=dtype)

    def ours(maps, kernel):
        return convolve(maps, kernel, stride, training=True)

    any_batch = [tf.TensorSpec((None, *maps.shape[1:]), dtype), tf.TensorSpec(kernel.shape, dtype)]
    traced = tf.function(lambda *both: with_derivatives(ours, *both), autograph=False)
    graph = traced.get_concrete_function(*any_batch)
    assert "Conv2D" not in {operation.type for operation in graph.graph.get_operations()}
    expected = with_derivatives(lambda *both: plain(*both, stride), maps, kernel)
    for found, wanted in zip(graph(maps, kernel), expected, strict=True):
        assert found.shape == wanted.shape
        assert tf.norm(found - wanted) < tolerance * tf.norm(wanted)


def test_small_tiles_equal_a_plain_convolution_on_any_processor():
    maps = tf.random.stateless_normal((2, 9, 10, 3), (0, 0), dtype="float64")
    kernel = tf.random.stateless_normal((3, 3, 3, 4), (0, 1), dtype="float64")
    np.testing.assert_allclose(SMALL_TILES.convolve(maps, kernel), plain(maps, kernel, 1))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_in_16_bits_it_rounds_at_most_three_times_as_much_as_a_plain_convolution(dtype):
    maps = tf.random.stateless_normal((1, 9, 10, 256), (0, 0))
    kernel = tf.random.stateless_normal((3, 3, 256, 256), (0, 1), stddev=0.01)
    short = tf.cast(maps, dtype), tf.cast(kernel, dtype)

    def errors(results):
        pairs = zip(results, with_derivatives(lambda *b: plain(*b, 1), maps, kernel), strict=True)
        return np.array([tf.norm(tf.cast(found, "float32") - wanted) for found, wanted in pairs])

    def ours(*both):
        return tf.cast(convolve(*both, training=True), "float32")

    def rounded(*both):
        return tf.cast(tf.cast(plain(*(tf.cast(x, "float32") for x in both), 1), dtype), "float32")

    graph = tf.function(ours, autograph=False).get_concrete_function(*short).graph
    assert "Conv2D" not in {operation.type for operation in graph.get_operations()}
    found, least = (errors(with_derivatives(f, *short))[:3] for f in (ours, rounded))
    assert (found < 3 * least).all()


@pytest.mark.parametrize("filters", [128, 2])
def test_a_replicas_empty_share_gives_the_kernel_no_gradient(filters):
    def derivatives(*both):
        return with_derivatives(lambda *both: convolve(*both, training=True), *both)

    outputs, _, of_kernel, _, second = tf.function(derivatives, autograph=False)(
        tf.zeros((0, 9, 8, 128)), tf.ones((3, 3, 128, filters))
    )
    assert outputs.shape == (0, 9, 8, filters)
    assert not np.any(of_kernel) and not np.any(second)


def test_inference_keeps_the_plain_convolution():
    traced = tf.function(convolve, autograph=False)
    graph = traced.get_concrete_function(tf.zeros((1, 8, 8, 128)), tf.zeros((3, 3, 128, 128))).graph
    assert "Conv2D" in {operation.type for operation in graph.get_operations()}
