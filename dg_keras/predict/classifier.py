"""A classifier's answers."""

from collections.abc import Iterator

import keras
import numpy as np
import tensorflow as tf

from dg_keras.backend.devices import dtype_policy
from dg_keras.data.prediction import Observation, Prediction
from dg_keras.networks.classifier import Classifier, FeatureScaling
from dg_keras.networks.ensemble import Ensemble
from dg_keras.pipeline.preprocessing import stretched
from dg_keras.predict.predictor import Predictor, tapped
from dg_keras.tensors import Tensor


class LabelPredictor(Predictor):
    fit = staticmethod(stretched)

    @property
    def feature_width(self) -> int | None:
        encoder = self.network.encoder
        return encoder.width if isinstance(encoder, FeatureScaling) else None

    def outputs_and_features(self, inputs: Tensor, originals: Tensor) -> dict[str, Tensor]:
        network = self.network
        found, features = tapped(lambda: network.predictions(inputs), network.encoder, "call")
        features = network.encoder(inputs, training=False) if features is None else features
        label = tf.gather(self.classes, tf.argmax(found, axis=1))
        return {"probabilities": found, "label": label, "features": features}

    def observation(
        self, prediction: Prediction, found: dict[str, np.ndarray], shape: Tensor
    ) -> Observation:
        return Observation(found["features"][None], probabilities=found["probabilities"])

    def unbatched(self, found: dict[str, np.ndarray]) -> Iterator[Prediction]:
        for label, score in zip(found["label"], found["probabilities"].max(1), strict=True):
            yield Prediction((label.decode(),), score)

    def on_top_of(self, backbone: keras.Layer) -> Predictor:
        head = self.network
        with dtype_policy("float32"):
            images = keras.Input((self.image_size, self.image_size, 3))
            encoder = keras.Sequential([images, backbone, head.encoder])
            encoder.trainable = False
            whole = Classifier(
                encoder, head.num_classes, head.hidden, head.dropout, head.label_smoothing
            )
        for ours, theirs in zip(whole.layers[1:], head.layers[1:], strict=True):
            ours.set_weights(theirs.get_weights())
        return LabelPredictor(whole, self.classes, self.image_size).computed_by(self.engine)


class EnsemblePredictor(LabelPredictor):
    @property
    def feature_width(self) -> int | None:
        return super().feature_width if self.network.backbone is None else None

    def on_top_of(self, backbone: keras.Layer) -> Predictor:
        whole = Ensemble(self.network.members, backbone)
        return EnsemblePredictor(whole, self.classes, self.image_size).computed_by(self.engine)
