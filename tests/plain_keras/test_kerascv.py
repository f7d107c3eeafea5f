import keras
import keras_cv
import numpy as np
import pytest
import tensorflow as tf

import dg_keras as dg
from tests.algorithms.toys import flat

IMAGES = np.random.default_rng(0).uniform(0, 255, (3, 64, 96, 3)).astype("float32")
BOXES = [[[8.0, 8, 44, 44]], [], [[2.0, 2, 34, 34], [48.0, 20, 90, 60]]]
CLASSES = [[0.0], [], [1.0, 0.0]]
DOMAINS = [0, 1, 1]
slow = pytest.mark.slow


def backbone():
    keras.utils.set_random_seed(0)
    return keras_cv.models.YOLOV8Backbone([4] * 4, [1] * 4, include_rescaling=True)


def retinanet(box_format="xyxy", **more):
    def head(outputs):
        return keras_cv.models.retinanet.PredictionHead(9 * outputs, "zeros", num_conv_layers=1)

    return keras_cv.models.RetinaNet(
        backbone(), 2, box_format, classification_head=head(2), box_head=head(4), **more
    )


def yolov8(box_format="xyxy", **more):
    return keras_cv.models.YOLOV8Detector(backbone(), 2, box_format, fpn_depth=1, **more)


def labels_in(box_format, ragged=True):
    labels = {
        "boxes": tf.ragged.constant(BOXES, ragged_rank=1, inner_shape=(4,)),
        "classes": tf.ragged.constant(CLASSES),
    }
    dense = keras_cv.bounding_box.to_dense(labels)
    dense = keras_cv.bounding_box.convert_format(dense, "xyxy", box_format, images=IMAGES)
    dense["boxes"] = tf.where(dense["classes"][..., None] < 0, -1.0, dense["boxes"])
    used = dense["classes"] >= 0
    return {k: tf.ragged.boolean_mask(v, used) for k, v in dense.items()} if ragged else dense


def batches(labels, size=3):
    return tf.data.Dataset.from_tensor_slices((IMAGES, labels, DOMAINS)).batch(size)


CHOSEN = {
    retinanet: lambda: {
        "box_loss": "huber",
        "classification_loss": keras_cv.losses.FocalLoss(0.6, 1, True, reduction="sum"),
    },
    yolov8: lambda: {
        "box_loss": "ciou",
        "box_loss_weight": 2.0,
        "classification_loss": keras.losses.BinaryFocalCrossentropy(reduction="sum"),
    },
}


@pytest.mark.parametrize(
    ("make", "box_format", "ragged"),
    [(retinanet, "rel_xyxy", True), pytest.param(yolov8, "xywh", False, marks=slow)],
)
def test_each_images_loss_is_that_of_the_compiled_model(make, box_format, ragged):
    own = make(box_format)
    own.compile(optimizer="sgd", **CHOSEN[make]())
    dense, expected = labels_in(box_format, ragged=False), {}
    for at in (0, 2):
        image, labels = IMAGES[at : at + 1], {k: v[at : at + 1] for k, v in dense.items()}
        expected[f"loss.{at}"] = float(own.compute_loss(image, labels, own(image), None))
    model = dg.DomainPenalisation(own, 3)
    data = batches(labels_in(box_format, ragged), 1).enumerate()
    logs = model.evaluate(data.map(lambda at, b: (*b[:2], [at])), return_dict=True, verbose=0)
    assert {name: logs[name] for name in expected} == pytest.approx(expected, rel=1e-3)
    assert logs["box"] > 0 < logs["loss.1"] < np.inf


@pytest.mark.parametrize("make", [retinanet, pytest.param(yolov8, marks=slow)])
def test_it_predicts_and_exports_by_its_own_decoder_also_once_loaded(make, tmp_path):
    decoder = keras_cv.layers.NonMaxSuppression("xywh", make is retinanet, 0.3, 0.01, 4)
    own = make("xywh", prediction_decoder=decoder)
    model = dg.DomainPenalisation(own, 2)
    model.compile(keras.optimizers.SGD(1e-5), metrics=["f1"], **CHOSEN[make]())
    data = batches(labels_in("xywh"))
    logs = model.fit(data, validation_data=data, verbose=0).history
    assert {"val_f1.0", "val_f1.worst", "weight.1"} <= logs.keys()
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.network.family.losses.keys() == model.network.family.losses.keys()
    loaded.export(tmp_path / "served", verbose=False)
    served = tf.saved_model.load(str(tmp_path / "served"))
    expected = own.decode_predictions(own(IMAGES), tf.constant(IMAGES))
    assert expected["num_detections"].numpy().tolist() == [4] * 3
    for found in (model.predict(IMAGES, verbose=0), served.serve(IMAGES)):
        for name, values in expected.items():
            np.testing.assert_allclose(found[name], values, rtol=1e-3, atol=1e-3, err_msg=name)


@slow
def test_a_decoder_that_is_set_later_is_used():
    model = dg.ERM(own := retinanet())
    for holder, most in ((own, 2), (own, 3), (model, 4)):
        holder.prediction_decoder = keras_cv.layers.NonMaxSuppression("xyxy", True, 0.3, 0.01, most)
        assert model.predict(IMAGES, verbose=0)["num_detections"].tolist() == [most] * 3


@slow
@pytest.mark.parametrize("make", [retinanet, yolov8])
@pytest.mark.parametrize("method", [dg.DomainPenalisation, dg.MLDG])
def test_two_replicas_are_one_though_one_gets_no_image(make, method, two_replicas):
    def trained():
        model = method(own := make(), 2, **({"alpha": 1e-6} if method is dg.MLDG else {}))
        model.compile(keras.optimizers.SGD(1e-5))
        model.fit(batches(labels_in("xyxy"), 2), verbose=0)
        return flat(own.weights)

    expected = trained()
    with two_replicas.scope():
        np.testing.assert_allclose(trained(), expected, rtol=1e-4, atol=1e-4)


def test_labels_that_cannot_be_right_are_refused():
    class Idle(dg.Algorithm):
        def train_step(self, batch):
            return {"loss": tf.zeros(())}  # Tracing a real step would take most of the time.

    model = Idle(retinanet(), 2)
    model.compile()
    pixels = labels_in("xyxy", ragged=False)
    faults = {
        "No box reaches past pixel": labels_in("rel_xyxy"),
        "A label is 2, but the model has 2 classes": {**pixels, "classes": pixels["classes"] * 2},
        "A box reaches pixel": {**pixels, "boxes": pixels["boxes"] * 64},
        "A box has a side of": {**pixels, "boxes": pixels["boxes"][..., ::-1]},
    }
    for message, labels in faults.items():
        with pytest.raises(dg.UserError, match=message):
            model.fit(batches(labels), verbose=0)
    for name, value in {"loss": "mse", "metrics": ["mae"], "box_loss_weight": 2.0}.items():
        with pytest.raises(dg.UserError, match=name):
            model.compile(**{name: value})
