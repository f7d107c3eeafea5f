"""Empirical risk minimisation: the baseline that ignores domains."""

from dg_keras.algorithms.algorithm import Algorithm
from dg_keras.networks.network import register
from dg_keras.tensors import Batch, Tensor


@register
class ERM(Algorithm):
    """Minimises the mean loss over the pooled source domains.

    Args:
        network: the model to train.
        num_domains: the number of source domains, whose losses are then logged apart.

    Example:
        >>> import dg_keras as dg, keras, numpy as np
        >>> net = dg.Classifier(keras.Sequential([keras.Input((4,)), keras.layers.Dense(8)]), 2)
        >>> method = dg.ERM(net, num_domains=2)
        >>> method.compile(optimizer="adam")
        >>> history = method.fit(np.eye(4), [0, 1, 0, 1], domains=[0, 0, 1, 1], verbose=0)
    """

    def objective(self, batch: Batch) -> Tensor:
        return self.mean(self.example_losses(batch))
