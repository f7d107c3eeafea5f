"""Domain penalisation on a KerasCV RetinaNet: from tf.data, through TensorBoard, to a SavedModel.

python examples/penalised_retinanet.py --out runs/retinanet_example [--replicas 2]
"""

import argparse
from pathlib import Path

import keras
import keras_cv
import tensorflow as tf

import dg_keras as dg

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--epochs", type=int, default=20)
parser.add_argument("--steps", type=int, help="in each epoch; by default, one pass")
parser.add_argument("--replicas", type=int, default=1, help="logical CPUs, to try MirroredStrategy")
flags = parser.parse_args()

strategy = tf.distribute.get_strategy()
if flags.replicas > 1:  # With GPUs, tf.distribute.MirroredStrategy() is all that it takes.
    parts = [tf.config.LogicalDeviceConfiguration()] * flags.replicas
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], parts)
    strategy = tf.distribute.MirroredStrategy(tf.config.list_logical_devices("CPU"))
keras.utils.set_random_seed(0)
shapes = dg.load_dataset("shapes_boxes")  # Generated scenes in four styles.


def site(style: str) -> tf.data.Dataset:
    """One domain's (image, KerasCV's boxes) pairs. Your own pipeline goes here."""
    own = [example for example in shapes.examples if example.domain == style]
    boxes = tf.ragged.constant([e.boxes.tolist() for e in own], ragged_rank=1, inner_shape=(4,))
    classes = tf.ragged.constant([[*map(shapes.classes.index, e.box_labels)] for e in own])
    images = [tf.io.decode_png(example.source, 3) for example in own]
    return tf.data.Dataset.from_tensor_slices((images, {"boxes": boxes, "classes": classes}))


sites = [site(style) for style in ("cartoon", "neon", "painting")]
training = [each.skip(8).shuffle(1000, seed=0) for each in sites]
validation = [each.take(8) for each in sites]

with strategy.scope():
    backbone = keras_cv.models.YOLOV8Backbone([16, 32, 64, 128], [1] * 4, include_rescaling=True)
    model = keras_cv.models.RetinaNet(backbone, len(shapes.classes), bounding_box_format="xyxy")
    model = dg.DomainPenalisation(model, num_domains=len(sites))
    model.compile(
        keras.optimizers.SGD(0.01, momentum=0.9, global_clipnorm=10),
        classification_loss="focal",
        box_loss="smoothl1",
        metrics=["f1"],
    )

model.fit(
    dg.interleave_domains(training, batch_size=6),
    validation_data=dg.interleave_domains(validation, batch_size=6),
    epochs=flags.epochs,
    steps_per_epoch=flags.steps,
    callbacks=[
        keras.callbacks.TensorBoard(flags.out / "tensorboard"),
        keras.callbacks.EarlyStopping("val_loss.worst", patience=3, restore_best_weights=True),
    ],
)
model.export(flags.out / "saved_model", verbose=False)
