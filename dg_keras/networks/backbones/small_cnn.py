"""A network small enough to train from scratch on a laptop in seconds."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from dg_keras.networks.backbones.backbone import ConvolutionalBackbone, Freeze, freeze_leading
from dg_keras.networks.backbones.conv_norm import ConvNorm
from dg_keras.networks.network import register
from dg_keras.networks.stored_statistics import NormMode


@register
class SmallCNN(ConvolutionalBackbone):
    """Five 3×3 convolutions of stride 2, each with BatchNorm and a ReLU."""

    stem_stride = 2

    def __init__(
        self,
        widths: Sequence[int] = (16, 32, 64, 64, 128),
        frozen_stages: Freeze = 0,
        norm: NormMode = "batch",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.widths, self.norm = tuple(widths), norm
        self.stages = [
            ConvNorm(before, after, 3, 2, norm=norm, dtype=self.dtype_policy)
            for before, after in pairwise((3, *widths))
        ]
        self.frozen_stages = freeze_leading(self.stages, frozen_stages)
        self.built = True

    def get_config(self) -> dict[str, Any]:
        own = ("widths", "frozen_stages", "norm")
        return {**super().get_config(), **{name: getattr(self, name) for name in own}}
