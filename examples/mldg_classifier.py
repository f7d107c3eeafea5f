"""MLDG on a keras.applications model: from tf.data, through TensorBoard, to a SavedModel.

python examples/mldg_classifier.py --out runs/mldg_example [--replicas 2]
"""

import argparse
from pathlib import Path

import keras
import tensorflow as tf

import dg_keras as dg

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--epochs", type=int, default=15)
parser.add_argument("--steps", type=int, help="in each epoch; by default, one pass")
parser.add_argument("--replicas", type=int, default=1, help="logical CPUs, to try MirroredStrategy")
parser.add_argument("--weights", help="imagenet, to download pretrained weights")
flags = parser.parse_args()

strategy = tf.distribute.get_strategy()
if flags.replicas > 1:  # With GPUs, tf.distribute.MirroredStrategy() is all that it takes.
    parts = [tf.config.LogicalDeviceConfiguration()] * flags.replicas
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], parts)
    strategy = tf.distribute.MirroredStrategy(tf.config.list_logical_devices("CPU"))
keras.utils.set_random_seed(0)
shapes = dg.load_dataset("shapes")  # Generated pictures in four styles.


def pairs(style: str) -> tf.data.Dataset:
    """One domain's (image, class) pairs. Your own pipeline goes here."""
    own = [example for example in shapes.examples if example.domain == style]
    rows = [e.source for e in own], [shapes.classes.index(e.label) for e in own]

    def decoded(file: tf.Tensor, label: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return tf.image.resize(tf.io.decode_png(file, 3), (64, 64)) / 127.5 - 1, label

    return tf.data.Dataset.from_tensor_slices(rows).shuffle(len(own), seed=0).map(decoded)


sources = [pairs(style) for style in ("cartoon", "neon", "painting")]

with strategy.scope():
    base = keras.applications.MobileNet((64, 64, 3), 0.5, include_top=False, weights=flags.weights)
    # Its first blocks are enough for such small pictures, and learn from scratch on a CPU.
    features = keras.layers.GlobalAveragePooling2D()(base.get_layer("conv_pw_3_relu").output)
    model = keras.Model(base.input, keras.layers.Dense(len(shapes.classes), "softmax")(features))
    model = dg.MLDG(model, num_domains=len(sources))
    model.compile(
        keras.optimizers.SGD(0.03, momentum=0.9),
        "sparse_categorical_crossentropy",
        metrics=["accuracy"],
    )

model.fit(
    dg.interleave_domains(sources, batch_size=24),
    epochs=flags.epochs,
    steps_per_epoch=flags.steps,
    callbacks=[keras.callbacks.TensorBoard(flags.out / "tensorboard")],
)
print("On sketches:", model.evaluate(pairs("sketch").batch(24), return_dict=True, verbose=0))
model.export(flags.out / "saved_model", verbose=False)
