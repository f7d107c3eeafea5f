"""A vector for each image that a detector looks at: the mean of its backbone's last map."""

import tensorflow as tf

from dg_keras.networks.detection.kerascv.adapter import KerasCVDetector
from dg_keras.networks.detection.kerascv.pyramid_backbone import PyramidBackbone
from dg_keras.networks.detection.suppression import counting
from dg_keras.networks.network import Network
from dg_keras.tasks.tapping import tapped
from dg_keras.tensors import Tensor


def detect_and_pool(
    network: Network, inputs: Tensor, filled: Tensor, threshold: Tensor, room: float | None = None
) -> dict[str, Tensor]:
    """The network's `predictions`; and from the same pass, `features` and `complete_above`.

    `filled` holds the shares of the canvas's height and width that each image covers. `threshold`
    and `room` are those of a `Counting`.
    """
    with counting(threshold, room) as state:
        found, maps = tapped(lambda: network.predictions(inputs), *_backbone_call(network))
    count = tf.shape(found["scores"])[0]
    cut = tf.reduce_max(state.cuts or [_own_cut(found)], axis=0)[:count]
    if maps is not None and maps.shape.rank == 3:  # Tokens, in an order that only it knows.
        maps = tf.reduce_mean(maps, 1)
    if maps is None or maps.shape.rank not in (2, 4):
        # A user's detector that shows no backbone: all that is left to compare is its input.
        maps = tf.cast(tf.nest.flatten(inputs)[-1], tf.float32)
        maps = tf.concat([maps, tf.abs(maps - tf.roll(maps, (1, 1), (1, 2)))], -1)
    features = maps[:count] if maps.shape.rank == 2 else _mean_within(maps[:count], filled)
    return {**found, "features": features, "complete_above": cut}


def _own_cut(found: dict[str, Tensor]) -> Tensor:
    """For a user's detector that limits its boxes by itself. One with a single slot means it."""
    slots = tf.shape(found["scores"])[1]
    is_full = (found["num_detections"] == slots) & (slots > 1)
    return tf.where(is_full, tf.reduce_min(found["scores"], axis=1), 0.0)


def _backbone_call(network: Network) -> tuple[object, str]:
    if isinstance(network, KerasCVDetector):
        backbone = network.model.backbone
        if isinstance(backbone, PyramidBackbone):
            return backbone.maps, "call"
        levels = backbone.pyramid_level_inputs
        return backbone.get_layer(levels[max(levels)]), "call"
    backbone = getattr(network, "backbone", None)
    methods = (name for name in ("feature_maps", "call") if hasattr(backbone, name))
    return next(((backbone, name) for name in methods), (network, "feature_maps"))


def _mean_within(maps: Tensor, filled: Tensor) -> Tensor:
    """Without the padding, or a photo's proportions would pass for its content."""

    def cover(axis: int) -> Tensor:
        cells = tf.cast(tf.shape(maps)[axis + 1], tf.float32)
        shares = tf.clip_by_value(filled[:, axis, None] * cells - tf.range(cells), 0.0, 1.0)
        return shares / tf.reduce_sum(shares, 1, keepdims=True)

    weights = cover(0)[:, :, None, None] * cover(1)[:, None, :, None]
    return tf.reduce_sum(maps * weights, (1, 2))
