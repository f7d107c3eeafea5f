"""ResNet-18 and ResNet-50 (He et al. 2016), laid out as in torchvision and timm."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
from keras import ops

from dg_keras.errors import unknown
from dg_keras.networks.backbones.backbone import ConvolutionalBackbone, Freeze, freeze_leading
from dg_keras.networks.convolution import ConvNorm, pad_evenly
from dg_keras.networks.layer_hooks import NormMode, call_nonempty
from dg_keras.networks.network import register
from dg_keras.tensors import Tensor

BLOCKS_PER_STAGE = {18: (2, 2, 2, 2), 50: (3, 4, 6, 3)}


class Stem(ConvNorm):
    """The first convolution, and max-pooling."""

    def call(self, maps: Tensor, training: bool = False) -> Tensor:
        maps = super().call(maps, training)
        return call_nonempty(self._pooled, maps) if training else self._pooled(maps)

    def _pooled(self, maps: Tensor) -> Tensor:
        # After a ReLU, padding with zeros never changes a maximum.
        return ops.max_pool(pad_evenly(maps, 1), 3, strides=2)


class Block(keras.Layer):
    """A residual block. Saved files name its weights by this class's name."""

    def __init__(
        self, in_channels: int, width: int, stride: int, bottleneck: bool, **conv: Any
    ) -> None:
        super().__init__(dtype=conv["dtype"])
        self.out_channels = 4 * width if bottleneck else width
        shapes = (
            [(in_channels, width, 1, 1), (width, width, 3, stride), (width, 4 * width, 1, 1)]
            if bottleneck
            else [(in_channels, width, 3, stride), (width, width, 3, 1)]
        )
        self.convs = [ConvNorm(*shape, **conv) for shape in shapes[:-1]]
        self.convs.append(ConvNorm(*shapes[-1], relu=False, **conv))
        self.shortcut = None
        if stride != 1 or in_channels != self.out_channels:
            self.shortcut = ConvNorm(in_channels, self.out_channels, 1, stride, relu=False, **conv)
        self.built = True

    def call(self, maps: Tensor, training: bool = False) -> Tensor:
        skipped = maps if self.shortcut is None else self.shortcut(maps, training=training)
        for conv in self.convs:
            maps = conv(maps, training=training)
        return ops.relu(maps + skipped)

    def load_torch(self, state: Mapping[str, np.ndarray], name: str) -> None:
        for number, conv in enumerate(self.convs, start=1):
            conv.load_torch(state, f"{name}.conv{number}", f"{name}.bn{number}")
        if self.shortcut is not None:
            self.shortcut.load_torch(state, f"{name}.downsample.0", f"{name}.downsample.1")


class Stage(keras.Layer):
    def __init__(self, blocks: list[Block], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.blocks = blocks
        self.built = True

    def call(self, maps: Tensor, training: bool = False) -> Tensor:
        for block in self.blocks:
            maps = block(maps, training=training)
        return maps


@register
class ResNet(ConvolutionalBackbone):
    """A ResNet with random weights. `backbone_spec("resnet18").create` gives a pretrained one.

    Args:
        depth: 18 or 50.
        frozen_stages: How many stages stay as they are, counting the stem as the first.
        norm: How BatchNorm trains: `batch`, `fixed_statistics` or `frozen`.
        epsilon: BatchNorm's ε.
    """

    def __init__(
        self,
        depth: int = 18,
        frozen_stages: Freeze = 0,
        norm: NormMode = "batch",
        epsilon: float = 1e-5,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if depth not in BLOCKS_PER_STAGE:
            raise unknown("ResNet depth", str(depth), map(str, BLOCKS_PER_STAGE))
        self.depth, self.norm, self.epsilon = depth, norm, epsilon
        conv: dict[str, Any] = {"norm": norm, "epsilon": epsilon, "dtype": self.dtype_policy}
        self.stages = [Stem(3, 64, 7, 2, **conv)]
        channels = 64
        for index, count in enumerate(BLOCKS_PER_STAGE[depth]):
            blocks = []
            for position in range(count):
                stride = 2 if index > 0 and position == 0 else 1
                blocks.append(Block(channels, 64 << index, stride, depth == 50, **conv))
                channels = blocks[-1].out_channels
            self.stages.append(Stage(blocks, dtype=self.dtype_policy))
        self.frozen_stages = freeze_leading(self.stages, frozen_stages)

    def load_torch(self, state: Mapping[str, np.ndarray], prefix: str = "") -> None:
        """Take the weights of a torchvision or timm state dict."""
        self.stages[0].load_torch(state, f"{prefix}conv1", f"{prefix}bn1")
        for number, stage in enumerate(self.stages[1:], start=1):
            for position, block in enumerate(stage.blocks):
                block.load_torch(state, f"{prefix}layer{number}.{position}")
