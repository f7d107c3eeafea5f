"""Two plain convolutional networks: a small one to train from scratch, and AlexNet."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import keras
import numpy as np

from dg_keras.errors import UserError
from dg_keras.networks.backbones.backbone import (
    IMAGENET,
    ConvolutionalBackbone,
    Freeze,
    freeze_leading,
)
from dg_keras.networks.convolution import ConvNorm
from dg_keras.networks.layer_hooks import NormMode
from dg_keras.networks.network import register


@register
class SmallCNN(ConvolutionalBackbone):
    """Five 3×3 convolutions of stride 2, each with BatchNorm and a ReLU. It trains in seconds."""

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


def alexnet(image_size: int = 224) -> keras.Model:
    """Make torchvision's AlexNet with random weights, from pixels 0-255 to 4,096 features."""
    if image_size < 63:
        raise UserError(f"AlexNet needs an image_size of at least 63, not {image_size}.")
    layers, scale = keras.layers, 1 / np.array(IMAGENET.std)
    return keras.Sequential(
        [
            keras.Input((image_size, image_size, 3)),
            layers.Rescaling(scale.tolist(), (-scale * IMAGENET.mean).tolist()),
            layers.ZeroPadding2D(2),
            layers.Conv2D(64, 11, strides=4, activation="relu"),
            layers.MaxPooling2D(3, 2),
            layers.Conv2D(192, 5, padding="same", activation="relu"),
            layers.MaxPooling2D(3, 2),
            layers.Conv2D(384, 3, padding="same", activation="relu"),
            layers.Conv2D(256, 3, padding="same", activation="relu"),
            layers.Conv2D(256, 3, padding="same", activation="relu"),
            layers.MaxPooling2D(3, 2),
            layers.Permute((3, 1, 2)),  # PyTorch flattens channel by channel.
            layers.Flatten(),
            layers.Dropout(0.5),
            layers.Dense(4096, "relu"),
            layers.Dropout(0.5),
            layers.Dense(4096, "relu"),
        ],
        name="alexnet",
    )
