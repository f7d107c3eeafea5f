"""timm's convolutional networks: KerasHub's model, cut into five stages where its maps shrink."""

import json
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import keras
import numpy as np
from keras import ops

from dg_keras.backend.keras_internals import all_layers
from dg_keras.errors import UserError
from dg_keras.networks.backbones.backbone import (
    CONVOLUTIONAL_PYRAMID,
    ConvolutionalBackbone,
    Freeze,
    Normalisation,
    freeze_leading,
)
from dg_keras.networks.backbones.hub.converting import Converted
from dg_keras.networks.empty_batches import accepts_empty_batch
from dg_keras.networks.network import register
from dg_keras.networks.stored_statistics import NormMode
from dg_keras.tensors import Tensor

STEM_STRIDE = 2
PROBE_SIDE = 64


@register
class TimmNetwork(ConvolutionalBackbone):
    """Unless `norm` is `batch`, it trains as it predicts, with no dropout."""

    stem_stride = STEM_STRIDE

    def __init__(
        self,
        architecture: str,
        normalisation: Sequence[Any],
        frozen_stages: Freeze = 0,
        norm: NormMode = "batch",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.architecture, self.normalisation = architecture, Normalisation(*normalisation)
        self.norm, self._converted = norm, Converted(json.loads(architecture), self.dtype_policy)
        model = self._converted.model
        ends = [model.inputs[0], *_stage_ends(model)]
        stages = [keras.Model(start, end) for start, end in pairwise(ends)]
        if self._converted.architecture["family"] == "densenet":
            stages[:2] = map(_padded_evenly, stages[:2])
        self.stages = stages
        for layer in all_layers(model):
            if norm == "frozen" and isinstance(layer, keras.layers.BatchNormalization):
                layer.trainable = False
        self.frozen_stages = freeze_leading(self.stages, frozen_stages)
        self.built = True

    def load_torch(self, state: Mapping[str, np.ndarray]) -> None:
        self._converted.load(state)

    def get_config(self) -> dict[str, Any]:
        own = ("architecture", "frozen_stages", "norm")
        config = {**super().get_config(), **{name: getattr(self, name) for name in own}}
        return {**config, "normalisation": list(map(list, self.normalisation))}

    def _through(self, index: int, maps: Tensor, training: bool) -> Tensor:
        stage = self.stages[index]
        if training and self.norm == "batch" and stage.trainable:
            return stage(maps, training=True)  # A blank image must stay out of the statistics.
        return accepts_empty_batch(type(stage).__call__)(stage, maps, training=False)


def _padded_evenly(stage: keras.Model) -> keras.Model:
    """KerasHub's DenseNet pads its two strided windows on one side, which shifts every map."""
    first = stage.layers[1]
    first.padding, (size, _) = "valid", getattr(first, "kernel_size", None) or first.pool_size
    maps = keras.Input(stage.input_shape[1:], dtype=first.compute_dtype)
    padding = keras.layers.ZeroPadding2D(size // 2, dtype=first.dtype_policy)
    return keras.Model(maps, stage(padding(maps)))


def _stage_ends(model: keras.Model) -> list[keras.KerasTensor]:
    """For each stride, the last map that everything after it depends on alone."""
    operations, flatten = model.operations[1:], keras.tree.flatten
    last_use = {id(x): at for at, step in enumerate(operations) for x in flatten(step.input)}
    cuts, needed_until = [], 0
    for at, step in enumerate(operations):
        outputs = flatten(step.output)
        if needed_until <= at and len(outputs) == 1 and len(outputs[0].shape) == 4:
            cuts += outputs
        needed_until = max(needed_until, *(last_use.get(id(x), at) for x in outputs))
    probes = keras.Model(model.inputs[0], cuts)(ops.zeros((1, PROBE_SIDE, PROBE_SIDE, 3)))
    by_stride = {PROBE_SIDE / maps.shape[1]: cut for cut, maps in zip(cuts, probes, strict=True)}
    ends = [by_stride.get(stride) for stride in (STEM_STRIDE, *CONVOLUTIONAL_PYRAMID)]
    if any(end is None for end in ends) or ends[-1] is not model.outputs[0]:
        raise UserError("This network does not halve its maps five times. Choose another variant.")
    return ends
