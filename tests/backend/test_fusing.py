import numpy as np
import tensorflow as tf

from dg_keras.backend.fusing import fused


def test_derivatives_of_every_order_are_those_by_hand():
    function = fused(lambda x, y, _: x**4 * y)

    @tf.function(autograph=False)
    def derivatives(x, y, unused):
        with tf.GradientTape() as third:
            third.watch(y)
            with tf.GradientTape() as second:
                second.watch(x)
                with tf.GradientTape() as first:
                    first.watch([x, unused])
                    value = function(x, y, unused)
                by_x, by_unused = first.gradient(value, [x, unused])
            by_x_twice = second.gradient(by_x, x)
        return value, by_x, by_unused, by_x_twice, third.gradient(by_x_twice, y)

    found = derivatives(*map(tf.constant, (2.0, 3.0, 5.0)))
    np.testing.assert_allclose(found, [16 * 3, 4 * 8 * 3, 0, 12 * 4 * 3, 12 * 4])


def test_the_forward_pass_keeps_nothing_for_the_backward_one():
    function = fused(lambda x: tf.sin(tf.exp(x)))

    def slope(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            value = function(x)
        return tape.gradient(value, x)

    graph = tf.function(slope, autograph=False).get_concrete_function(tf.zeros(3)).graph
    calls = [op for op in graph.get_operations() if op.type.endswith("PartitionedCall")]
    assert [(len(op.outputs), op.get_attr("_XlaMustCompile")) for op in calls] == [(1, True)] * 2
