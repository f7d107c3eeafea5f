"""What the methods that reconstruct their inputs share."""

import math
from typing import Any

import keras
import tensorflow as tf

from dg_keras.algorithms.algorithm import Algorithm
from dg_keras.errors import UserError
from dg_keras.tensors import Tensor


class Reconstructing(Algorithm):
    """A method that reconstructs its inputs: vectors whole, and images as thumbnails.

    Cached maps are reconstructed as each channel's mean. A network that is to be fed maps says how
    many channels they have in `map_channels`.
    """

    sampling = "balanced"
    needs = ("classify", "features")
    shapes_features = True
    reads_inputs = True

    def __init__(
        self, network: keras.Model, num_domains: int, thumbnail: int = 16, **kwargs: Any
    ) -> None:
        super().__init__(network, num_domains, **kwargs)
        if not network.built:
            raise UserError(
                f"{type(self).__name__} sizes its decoders from the network. Begin the encoder "
                "with keras.Input, or call network.build(input_shape) first."
            )
        if thumbnail < 1:
            raise UserError(f"thumbnail must be at least 1, not {thumbnail}.")
        self.thumbnail, shape = thumbnail, network.example_shape
        if channels := getattr(network, "map_channels", None):
            shape = (channels,)
        self.code_width = network.class_layer.kernel.shape[0]
        self.target_width = math.prod((thumbnail**2, shape[2]) if len(shape) == 3 else shape)

    def targets(self, inputs: Tensor) -> Tensor:
        """Flatten and standardise the inputs over the batch, so that settings suit any."""
        if isinstance(inputs, dict):
            maps = [tf.cast(part, self.variable_dtype) for part in tf.nest.flatten(inputs)]
            means = [tf.reduce_mean(part, list(range(1, part.shape.rank - 1))) for part in maps]
            inputs = tf.concat(means, 1)
        elif inputs.shape.rank == 4:
            inputs = tf.image.resize(inputs, (self.thumbnail,) * 2, "area")
        flat = tf.reshape(tf.cast(inputs, self.variable_dtype), (-1, self.target_width))
        count = self.total(tf.cast(tf.shape(flat)[0], flat.dtype))
        centred = flat - self.total(tf.reduce_sum(flat, axis=0)) / count
        spread = tf.sqrt(self.mean(tf.reduce_mean(tf.square(centred), axis=1)))
        return tf.math.divide_no_nan(centred, spread)

    def add_dense(self, name: str, *shape: int) -> list[keras.Variable]:
        """Add a kernel whose first axis is its input, and its bias."""
        scale = keras.initializers.RandomNormal(stddev=shape[0] ** -0.5)
        return [
            self.add_weight(shape, scale, name=f"{name}_kernel"),
            self.add_weight(shape[1:], "zeros", name=f"{name}_bias"),
        ]


def through(dense: list[keras.Variable], inputs: Tensor) -> Tensor:
    kernel, bias = dense
    return tf.tensordot(inputs, kernel.value, axes=1) + bias.value
