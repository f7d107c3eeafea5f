"""D-MTAE and DSN, which shape the features by reconstructing the inputs from them."""

import math
from typing import Any

import keras
import tensorflow as tf

from dg_keras import randomness
from dg_keras.algorithms.algorithm import Algorithm
from dg_keras.algorithms.alignment import mean_pair_distance, mean_shares
from dg_keras.errors import UserError
from dg_keras.networks.network import register
from dg_keras.tensors import Batch, Tensor

BANDWIDTHS = (0.25, 0.5, 1.0, 2.0)
"""The widths of DSN's Gaussian kernels, in squared distance between codes of length 1."""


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
        """Flatten the inputs and standardise them over the batch, which removes their scale."""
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


@register
class DMTAE(Reconstructing):
    """Minimises the error of reconstructing each source domain's examples of the same class.
    It is the denoising multi-task autoencoder of Ghifary et al. (2015).

    Inputs are masked, and each source has its own decoder. The class layer is fitted on the codes,
    and its loss never shapes them. So it needs pretrained features: it learns little from scratch.

    Args:
        masked: the share of an input's values that are set to zero.
        thumbnail: the side to which images are shrunk, to be reconstructed.

    Example:
        >>> import dg_keras as dg, keras
        >>> net = dg.Classifier(keras.Sequential([keras.Input((4,)), keras.layers.Dense(8)]), 2)
        >>> method = dg.DMTAE(net, num_domains=2, masked=0.2)
    """

    search_ranges = (("masked", "uniform(0, 0.6)"),)

    def __init__(
        self, network: keras.Model, num_domains: int, masked: float = 0.3, **kwargs: Any
    ) -> None:
        super().__init__(network, num_domains, **kwargs)
        if not 0 <= masked < 1:
            raise UserError(f"masked must be at least 0 and below 1, not {masked}.")
        self.masked = masked
        self.decoders = self.add_dense("decoders", self.code_width, num_domains, self.target_width)

    def objective(self, batch: Batch) -> Tensor:
        network = self.network
        # BatchNorm's running statistics should be those of whole inputs, as in testing.
        with keras.StatelessScope(collect_losses=True):
            noisy_codes = network.features(self.with_mask(batch), training=True)
        error = self.reconstruction_error(tf.cast(noisy_codes, self.variable_dtype), batch)
        self.log("reconstruction", error)

        codes = tf.stop_gradient(network.features(batch["inputs"], training=True))
        logits = network.classify(codes, training=True, seeds=batch["seeds"])
        losses = network.losses_of_logits(logits, batch["labels"])
        return error + self.mean(self.logged_losses({"loss": losses}, batch))

    def with_mask(self, batch: Batch) -> Tensor:
        seeds, inputs = batch["seeds"], batch["inputs"]
        if isinstance(inputs, dict):
            return {key: self._masked(maps, seeds, f"mask {key}") for key, maps in inputs.items()}
        return self._masked(tf.convert_to_tensor(inputs), seeds, "mask")

    def _masked(self, inputs: Tensor, seeds: Tensor, stream: str) -> Tensor:
        draws = randomness.uniform(seeds, tf.reduce_prod(tf.shape(inputs)[1:]), stream)
        return inputs * tf.cast(tf.reshape(draws, tf.shape(inputs)) >= self.masked, inputs.dtype)

    def reconstruction_error(self, codes: Tensor, batch: Batch) -> Tensor:
        """Average each decoder's squared error to all its source's examples of the same class."""
        targets, labels = self.targets(batch["inputs"]), self.network.class_numbers(batch["labels"])
        cells = self.network.num_classes * self.num_domains

        def sums_for_own_class(values: Tensor) -> Tensor:
            cell = labels * self.num_domains + batch["domains"]
            sums = self.total(tf.math.unsorted_segment_sum(values, cell, cells))
            return tf.gather(tf.reshape(sums, (-1, self.num_domains, values.shape[1])), labels)

        counts = sums_for_own_class(tf.ones_like(targets[:, :1]))
        means, squares = (
            sums_for_own_class(values) / tf.maximum(counts, 1) for values in (targets, targets**2)
        )
        guesses = _through(self.decoders, codes)
        errors = tf.reduce_mean(guesses**2 - 2 * guesses * means + squares, axis=2)
        paired = tf.cast(counts[..., 0] > 0, errors.dtype)
        return self.total(tf.reduce_sum(errors * paired)) / self.total(tf.reduce_sum(paired))


@register
class DSN(Reconstructing):
    """Minimises the task loss on the shared code, which is the network's features, + three terms.
    It is Bousmalis et al.'s (2016) domain separation, with a private encoder for each source.

    Args:
        reconstruction: the weight of the error of a decoder of shared + private codes.
        difference: the weight of ‖sharedᵀ·private / n‖² within a domain, for codes of length 1.
        similarity: the weight of the mean MMD² between two domains' shared codes, likewise.
        thumbnail: the side to which images are shrunk, to be reconstructed.

    Example:
        >>> import dg_keras as dg, keras
        >>> net = dg.Classifier(keras.Sequential([keras.Input((4,)), keras.layers.Dense(8)]), 2)
        >>> method = dg.DSN(net, num_domains=2, similarity=0.5)
    """

    search_ranges = tuple((n, "around(10)") for n in ("reconstruction", "difference", "similarity"))

    def __init__(
        self,
        network: keras.Model,
        num_domains: int,
        reconstruction: float = 0.1,
        difference: float = 0.05,
        similarity: float = 0.25,
        **kwargs: Any,
    ) -> None:
        super().__init__(network, num_domains, **kwargs)
        self.reconstruction, self.difference = reconstruction, difference
        self.similarity = similarity
        self.private = self.add_dense("private", self.target_width, num_domains, self.code_width)
        self.decoder = self.add_dense("decoder", self.code_width, self.target_width)

    def objective(self, batch: Batch) -> Tensor:
        losses, shared = self.losses_and_features(batch)
        targets = self.targets(batch["inputs"])
        members = tf.one_hot(batch["domains"], self.num_domains, dtype=shared.dtype)
        private = tf.nn.relu(tf.reduce_sum(_through(self.private, targets) * members[..., None], 1))
        errors = tf.square(_through(self.decoder, shared + private) - targets)

        shares = mean_shares(self.gathered(members))
        shared_products, private_products = map(self._cosines, (shared, private))
        # ‖AᵀB‖² is the sum of the elementwise product of AAᵀ and BBᵀ.
        overlaps = tf.reduce_sum(shares * ((shared_products * private_products) @ shares), axis=0)
        kernel = tf.add_n([tf.exp((2 * shared_products - 2) / width) for width in BANDWIDTHS])
        terms = {
            "reconstruction": self.mean(tf.reduce_mean(errors, axis=1)),
            "difference": tf.reduce_sum(overlaps) / tf.reduce_sum(shares),
            "similarity": mean_pair_distance(kernel / len(BANDWIDTHS), shares),
        }
        for name, term in terms.items():
            self.log(name, term)
        return self.mean(losses) + sum(getattr(self, name) * term for name, term in terms.items())

    def _cosines(self, codes: Tensor) -> Tensor:
        units = self.gathered(tf.math.l2_normalize(codes, axis=1, epsilon=1e-6))
        return tf.matmul(units, units, transpose_b=True)


def _through(dense: list[keras.Variable], inputs: Tensor) -> Tensor:
    kernel, bias = dense
    return tf.tensordot(inputs, kernel.value, axes=1) + bias.value
