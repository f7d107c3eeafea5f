"""Join several classifiers: by the mean of their probabilities, or of their weights."""

from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from dg_keras.errors import UserError
from dg_keras.networks.classifier import Classifier, FeatureScaling
from dg_keras.networks.network import Network, SavesArguments, register
from dg_keras.tensors import Batch, Tensor


@register
class Ensemble(SavesArguments, Network):
    """Classifiers whose probabilities are averaged. A call gives the logarithms, as logits.

    Args:
        members: The classifiers.
        backbone: A frozen layer whose features every member takes. It runs once.
        shares_prefix: Whether the members' frozen stages are the same, and so run once.
    """

    def __init__(
        self,
        members: Sequence[Classifier],
        backbone: keras.Layer | None = None,
        shares_prefix: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.members, self.backbone, self.shares_prefix = list(members), backbone, shares_prefix
        self.num_classes = self.members[0].num_classes
        self.built = True

    @property
    def encoder(self) -> keras.Layer:
        """The first member's encoder, whose features tell how familiar an image is."""
        return self.members[0].encoder

    def predictions(self, inputs: Tensor) -> Tensor:
        if self.backbone is not None:
            inputs = self.backbone(inputs, training=False)
        elif self.shares_prefix:
            inputs = self.encoder.prefix(inputs)
        return sum(member.predictions(inputs) for member in self.members) / len(self.members)

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        return ops.log(ops.maximum(self.predictions(inputs), np.finfo(np.float32).tiny))

    def example_losses(self, batch: Batch, training: bool = False) -> Tensor:
        labels = ops.reshape(ops.cast(batch["labels"], "int32"), (-1,))
        return ops.sparse_categorical_crossentropy(labels, self(batch["inputs"]), from_logits=True)


def average_into(first: Network, others: Iterable[Network]) -> None:
    """Give `first` the mean of all these networks' weights, as DiWA does (Ramé et al. 2022).

    BatchNorm's running statistics are averaged with the rest. `others` may be changed.
    """
    # In float64, so that frozen weights come out to the bit, and their cached maps still serve.
    sums, count = [np.asarray(weight, np.float64) for weight in first.get_weights()], 1
    for other in others:
        if [tuple(weight.shape) for weight in other.weights] != [total.shape for total in sums]:
            raise UserError("These runs' networks differ in shape, so they cannot be averaged.")
        if isinstance(getattr(first, "encoder", None), FeatureScaling):
            _rescale(other, first.encoder)
        sums = [total + weight for total, weight in zip(sums, other.get_weights(), strict=True)]
        count += 1
    pairs = zip(sums, first.get_weights(), strict=True)
    first.set_weights([(total / count).astype(own.dtype) for total, own in pairs])


def _rescale(head: Network, scaling: FeatureScaling) -> None:
    """Give a head another feature scaling than its own, without changing its answers."""
    (centre, scale), (new_centre, new_scale) = head.encoder.get_weights(), scaling.get_weights()
    dense = [*head.hidden_layers, head.class_layer][0]
    kernel, bias = dense.get_weights()
    dense.set_weights([kernel * scale / new_scale, bias + (new_centre - centre) @ kernel * scale])
    head.encoder.set_weights([new_centre, new_scale])
