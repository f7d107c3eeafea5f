"""Fit an image to a network's input, whole or in tiles, for training, `predict` and export."""

from collections.abc import Callable
from dataclasses import dataclass

import tensorflow as tf

from dg_keras.pipeline.decoding import decode
from dg_keras.tensors import IMAGENET_MEAN, Tensor

VERSION = 1
"""The version in the cache's keys. Raise it with any change to the pixels given here."""
Fit = Callable[[Tensor, int], Tensor]
"""A function that brings a decoded image into a square of a given side."""


def preprocess(encoded: Tensor, fit: Fit, size: int) -> tuple[Tensor, Tensor]:
    """Give float32 `[size, size, 3]` with values 0-255, and the upright image's (height, width)."""
    image = decode(encoded)
    return fit(image, size), tf.shape(image)[:2]


def stretched(image: Tensor, size: int) -> Tensor:
    return resize(image, (size, size))


def letterboxed(image: Tensor, size: int) -> Tensor:
    """Fit an image undistorted, at the top left of a canvas."""
    return on_canvas(resize(image, fitted_shape(tf.shape(image)[:2], size)), size)


def resize(image: Tensor, shape: Tensor) -> Tensor:
    return tf.image.resize(image, shape, antialias=True)


def fitted_shape(original: Tensor, longest: Tensor) -> Tensor:
    """Scale a (height, width) so that its longer side is `longest`."""
    return scaled_shape(original, tf.reduce_max(original, -1, keepdims=True), longest)


def on_canvas(image: Tensor, size: int) -> Tensor:
    return tf.image.pad_to_bounding_box(image - IMAGENET_MEAN, 0, 0, size, size) + IMAGENET_MEAN


def corners(shape: Tensor) -> Tensor:
    """Turn a (height, width) into float32 `w h w h`, to scale or clip boxes with."""
    return tf.cast(tf.gather(shape, [1, 0, 1, 0], axis=-1), tf.float32)


def to_original_pixels(boxes: Tensor, originals: Tensor, size: int) -> Tensor:
    """Move a batch's boxes from their canvases into the images that those were made from."""
    original = originals[:, None]
    scaled = boxes * corners(original) / corners(fitted_shape(original, size))
    return tf.clip_by_value(scaled, 0.0, corners(original))


@dataclass(frozen=True)
class Tiling:
    """The grid of overlapping tiles that covers a large image."""

    size: int
    """A tile's side as the network sees it."""
    span: int
    """A tile's side in the image's own pixels."""
    overlap: int
    """The fewest of the image's pixels that neighbours share."""

    def windows(self, shape: Tensor) -> Tensor:
        """Give each tile's `x1 y1 x2 y2` in an image of `shape`, as int32 `[rows, columns, 4]`.

        Tiles are spread evenly and never run past the image, so only a small image is padded.
        """
        left, top = tf.meshgrid(self._starts(shape[1]), self._starts(shape[0]))
        height, width = tf.unstack(tf.minimum(shape[:2], self.span), 2)
        return tf.stack([left, top, left + width, top + height], -1)

    def canvas(self, image: Tensor, frame: Tensor) -> Tensor:
        """Cut out what the network sees of one of an image's `windows`."""
        pixels = image[frame[1] : frame[3], frame[0] : frame[2]]
        return on_canvas(scaled(pixels, self.span, self.size), self.size)

    def _starts(self, length: Tensor) -> Tensor:
        travel = tf.maximum(length - self.span, 0)
        moves = -(-travel // (self.span - self.overlap))
        starts = tf.cast(tf.range(moves + 1), tf.int64) * tf.cast(travel, tf.int64)
        return tf.cast(starts // tf.cast(tf.maximum(moves, 1), tf.int64), tf.int32)


def scaled_shape(shape: Tensor, span: Tensor, size: int) -> Tensor:
    """Scale a window's (height, width) so that `span` pixels become `size`."""
    scaled = tf.cast(shape, tf.float32) * tf.cast(size, tf.float32) / tf.cast(span, tf.float32)
    return tf.maximum(tf.cast(tf.round(scaled), tf.int32), 1)


def scaled(pixels: Tensor, span: Tensor, size: int) -> Tensor:
    """Scale a window's pixels so that `span` of them become `size`, as float32."""
    return tf.cond(
        tf.equal(span, size),
        lambda: tf.cast(pixels, tf.float32),
        lambda: resize(pixels, scaled_shape(tf.shape(pixels)[:2], span, size)),
    )
