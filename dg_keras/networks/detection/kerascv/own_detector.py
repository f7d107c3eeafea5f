"""A user's KerasCV detector, given straight to an algorithm. It answers as the model does."""

from typing import Any

import tensorflow as tf

from dg_keras.networks.detection.kerascv.adapter import KerasCVDetector
from dg_keras.networks.empty_batches import accepts_empty_batch
from dg_keras.networks.network import register
from dg_keras.tensors import Tensor


@register
class OwnDetector(KerasCVDetector):
    """Its predictions are those of the model's `prediction_decoder`, in the model's box format."""

    is_users_model = True

    def __init__(self, model: Any, **kwargs: Any) -> None:
        # A gradient is inspected when it is traced, so it need not be now.
        super().__init__(model, **{"second_order_obstacle": None, "score_threshold": 0, **kwargs})

    @accepts_empty_batch
    def predictions(self, inputs: Tensor) -> dict[str, Tensor]:
        images = self.precise(inputs)
        return self.model.decode_predictions(self.raw_outputs(images, training=False), images)

    def found_boxes(self, inputs: Tensor) -> dict[str, Tensor]:
        found = self.predictions(inputs)
        boxes = self.in_pixels(found["boxes"], inputs)
        classes = tf.cast(found["classes"], tf.int32)
        return {"boxes": boxes, "scores": found["confidence"], "classes": classes}
