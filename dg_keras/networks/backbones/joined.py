"""Several backbones side by side, whose features are joined into one vector."""

from collections.abc import Sequence

import keras
import numpy as np

SEPARATOR = "+"
SHRINKAGE = 0.5
"""The first backbone's features get a length of 1, and each next one's this share of the last."""


def joined_layer(layers: Sequence[keras.Layer], image_size: int) -> keras.Model:
    images, parts = keras.Input((image_size, image_size, 3)), []
    for place, layer in enumerate(layers):
        directions = keras.layers.UnitNormalization()(layer(images))
        parts.append(keras.layers.Rescaling(SHRINKAGE**place)(directions))
    return keras.Model(images, keras.layers.Concatenate()(parts))


def joined_rows(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Give what `joined_layer` does, from each backbone's own rows of features."""
    directions = (rows / np.linalg.norm(rows, axis=1, keepdims=True) for rows in parts)
    return np.hstack([SHRINKAGE**place * rows for place, rows in enumerate(directions)])
