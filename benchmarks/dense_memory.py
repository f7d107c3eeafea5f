"""Peak memory of one training step on images with many boxes.

    python benchmarks/dense_memory.py DETECTOR [IMAGES [BOXES]]   # by default 6 and 2,000

The images are 512 px, and the network is on `small_cnn` with a narrow pyramid, so that most of the
memory is that of matching. Each detector needs a process of its own.
"""

import resource
import sys

import numpy as np

SIDE = 512
SETTINGS = {
    "fcos": {"pyramid_channels": 64},
    "faster_rcnn": {"pyramid_channels": 64, "head_width": 256, "sampled_regions": 128},
    "retinanet": {"head_convs": 1},
}


def peak_gigabytes(name: str, images: int = 6, boxes: int = 2000) -> float:
    # Before TensorFlow, whose kernels importing dg_keras chooses.
    from dg_keras.networks.backbones.simple_cnns import SmallCNN  # isort: skip
    import tensorflow as tf

    from dg_keras.networks.detection.catalogue import detector_factory

    backbone = {} if name == "yolov8" else {"backbone": SmallCNN(), **SETTINGS[name]}
    network = detector_factory(name)(num_classes=1, **backbone)
    random = np.random.default_rng(0)
    corners = random.uniform(0, SIDE - 24, (images, boxes, 2)).astype("float32")
    batch = {
        "inputs": random.uniform(0, 255, (images, SIDE, SIDE, 3)).astype("float32"),
        "labels": {
            "boxes": np.concatenate([corners, corners + 24], axis=-1),
            "classes": np.zeros((images, boxes), "int32"),
            "mask": np.ones((images, boxes), bool),
        },
        "seeds": np.arange(images, dtype="uint32"),
    }

    @tf.function(autograph=False)
    def step(batch: dict) -> list:
        with tf.GradientTape() as tape:
            losses = network.example_losses(batch, training=True)
        return tape.gradient(losses, network.trainable_variables)

    step(batch)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


if __name__ == "__main__":
    name, *sizes = sys.argv[1:]
    print(f"{name}: {peak_gigabytes(name, *map(int, sizes)):.1f} GB")
