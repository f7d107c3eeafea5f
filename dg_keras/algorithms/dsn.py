"""Domain separation networks (Bousmalis et al. 2016), with a private encoder for each source."""

from typing import Any

import keras
import tensorflow as tf

from dg_keras.algorithms.mmd import mean_pair_distance, mean_shares
from dg_keras.algorithms.reconstruction import Reconstructing, through
from dg_keras.networks.network import register
from dg_keras.tensors import Batch, Tensor

BANDWIDTHS = (0.25, 0.5, 1.0, 2.0)
"""The widths of the MMD's Gaussian kernels, in squared distance between codes of length 1."""


@register
class DSN(Reconstructing):
    """Minimises the task loss on the shared code, which is the network's features, + three terms.
    It is by Bousmalis et al. (2016).

    Args:
        reconstruction: the weight of the error of a decoder of shared + private codes.
        difference: the weight of ‖sharedᵀ·private / n‖² within a domain, for codes of length 1.
        similarity: the weight of the mean MMD² between two domains' shared codes, likewise.
        thumbnail: the side to which images are shrunk, to be reconstructed.

    Example:
        >>> import dg_keras as dg, keras, numpy as np
        >>> net = dg.Classifier(keras.Sequential([keras.Input((4,)), keras.layers.Dense(8)]), 2)
        >>> method = dg.DSN(net, num_domains=2, similarity=0.5)
        >>> method.compile(optimizer="adam")
        >>> history = method.fit(np.eye(4), [0, 1, 0, 1], domains=[0, 0, 1, 1], verbose=0)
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
        private = tf.nn.relu(tf.reduce_sum(through(self.private, targets) * members[..., None], 1))
        errors = tf.square(through(self.decoder, shared + private) - targets)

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
