"""A classifier's answers: a label and its probability."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from dg_keras.backend.devices import dtype_policy
from dg_keras.data.prediction import Observation, Prediction
from dg_keras.networks.classifier import Classifier, FeatureScaling
from dg_keras.networks.ensemble import Ensemble
from dg_keras.networks.network import Network
from dg_keras.pipeline.preprocessing import stretched
from dg_keras.predict.predictor import Outputs, Predictor, require_finite, tapped
from dg_keras.tensors import Tensor


class LabelPredictor(Predictor):
    """Predicts with a `Classifier`, or an `Ensemble` of them."""

    fit = staticmethod(stretched)

    def __init__(self, network: Network, classes: Sequence[str], image_size: int) -> None:
        shares_backbone = isinstance(network, Ensemble) and network.backbone is not None
        if isinstance(network.encoder, FeatureScaling) and not shares_backbone:
            self.feature_width = network.encoder.width
        super().__init__(network, classes, image_size)

    def outputs(
        self,
        inputs: Tensor,
        originals: Tensor,
        threshold: Tensor,
        filled: Tensor = 1.0,
        room: float | None = None,
    ) -> Outputs:
        network = self.network
        found, features = tapped(lambda: network.predictions(inputs), network.encoder, "call")
        if features is None:
            features = network.encoder(inputs, training=False)
        label = tf.gather(self.classes, tf.argmax(found, axis=1))
        return {"probabilities": found, "label": label, "features": features}

    def to_prediction(self, found: dict[str, Any], shape: Tensor, pixels: list) -> Prediction:
        probabilities, observation = found["probabilities"], None
        if self.observes:
            observation = Observation(found["features"][None], pixels, probabilities)
        score = probabilities[probabilities.argmax()]  # Several times as quick as `max`.
        require_finite(score)
        return Prediction((found["label"].decode(),), score, observation=observation)


def with_backbone(head: Predictor, backbone: keras.Layer) -> Predictor:
    """Join a head, or an ensemble of heads, to its frozen backbone, so that it takes images."""
    network, side = head.network, head.image_size
    if isinstance(network, Ensemble):
        whole = Ensemble(network.members, backbone)
    else:
        with dtype_policy("float32"):
            encoder = keras.Sequential([keras.Input((side, side, 3)), backbone, network.encoder])
            encoder.trainable = False
            whole = Classifier(
                encoder,
                network.num_classes,
                network.hidden,
                network.dropout,
                network.label_smoothing,
            )
        for ours, theirs in zip(whole.layers[1:], network.layers[1:], strict=True):
            ours.set_weights(theirs.get_weights())
    return LabelPredictor(whole, head.classes, side).computed_by(head.engine)
