"""Apply a user's own augmentations to each image, after the built-in ones."""

import hashlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from dg_keras import randomness
from dg_keras.errors import UserError
from dg_keras.pipeline.training_batches import Loader, for_each_example
from dg_keras.tensors import Batch, Tensor

TRIALS = 32
_EXPECTED = (
    "It takes an image, and perhaps arguments called `seed` and `boxes`. With TensorFlow's or "
    "Keras's operations it returns an image of the same shape, and as many boxes if it took them."
)


def with_own_augmentation(load: Loader, functions: Sequence[Callable[..., Any]]) -> Loader:
    """Wrap a loader so that each of `functions` changes its images in turn."""
    if not functions:
        return load
    # Each is traced by itself, so that AutoGraph converts its conditions and loops.
    traced = [(function, tf.function(function)) for function in functions]

    def augmented(positions: Tensor, seeds: Tensor) -> Batch:
        batch = load(positions, seeds)

        def one(at: Tensor, seed: Tensor) -> Batch:
            example = tf.nest.map_structure(lambda values: values[at], batch)
            for number, (function, graph) in enumerate(traced):
                pair = tf.bitwise.right_shift(randomness.derive(seed, number, tf.range(2)), 1)
                example = _applied(function, graph, example, tf.cast(pair, tf.int32))
            return example

        specs = tf.nest.map_structure(lambda rows: tf.TensorSpec(rows.shape[1:], rows.dtype), batch)
        # Traced first: an error inside `map_fn` would break the process's later mirrored runs.
        scalars = tf.TensorSpec((), tf.int32), tf.TensorSpec((), seeds.dtype)
        traced_one = tf.function(one, autograph=False).get_concrete_function(*scalars)
        return for_each_example(traced_one, specs)(tf.range(tf.size(seeds)), seeds)

    return augmented


def _applied(function: Callable[..., Any], graph: Any, example: Batch, seed: Tensor) -> Batch:
    image, labels, offered = example["inputs"], example["labels"], {"seed": seed}
    if isinstance(labels, dict):
        offered["boxes"] = labels["boxes"]
    taken = {k: v for k, v in offered.items() if k in inspect.signature(function).parameters}
    try:
        changed = graph(image, **taken)
        if "boxes" in taken:
            changed, boxes = changed
            labels = _with_boxes(labels, tf.cast(boxes, tf.float32), image.shape[0])
        elif isinstance(changed, tuple | list):  # A function for both tasks, given no boxes.
            changed = changed[0]
        changed = tf.ensure_shape(tf.cast(changed, tf.float32), image.shape)
    except (TypeError, ValueError, AttributeError, NotImplementedError) as error:
        name = getattr(function, "__name__", function)
        raise UserError(f"The augmentation {name} failed: {error}\n{_EXPECTED}") from error
    return {"inputs": changed, "labels": labels}


def _with_boxes(labels: Batch, boxes: Tensor, side: int) -> Batch:
    """Put the boxes' corners in order and inside the image, and drop any that has no area left."""
    boxes = tf.clip_by_value(tf.ensure_shape(boxes, labels["boxes"].shape), 0.0, float(side))
    near, far = tf.minimum(boxes[:, :2], boxes[:, 2:]), tf.maximum(boxes[:, :2], boxes[:, 2:])
    mask = labels["mask"] & tf.reduce_all(far > near, axis=1)
    return {**labels, "boxes": tf.concat([near, far], 1), "mask": mask}


def takes_boxes(function: Callable[..., Any]) -> bool:
    return "boxes" in inspect.signature(function).parameters


def digest_of_outputs(functions: Sequence[Callable[..., Any]], size: int, has_boxes: bool) -> str:
    """Hash what the functions make of some test images, to name their views in the cache.

    Their source would not do alone: it shows no change to a global, or to a helper elsewhere.
    """

    def load(_: Tensor, seeds: Tensor) -> Batch:
        noise = tf.reshape(randomness.uniform(seeds, size * size * 3, "trial"), (1, size, size, 3))
        boxes = {
            "boxes": size * tf.constant([[[0.1, 0.2, 0.4, 0.7], [0.5, 0.3, 0.9, 0.6]]]),
            "classes": tf.zeros((1, 2), tf.int32),
            "mask": tf.ones((1, 2), tf.bool),
        }
        return {"inputs": 255 * noise, "labels": boxes if has_boxes else tf.zeros(1, tf.int32)}

    augmented = with_own_augmentation(load, functions)
    traced = tf.function(lambda seeds: augmented(seeds, seeds), autograph=False)
    trial = traced.get_concrete_function(tf.TensorSpec((1,), tf.uint32))

    def digest() -> str:
        found = hashlib.sha256()
        for seed in range(TRIALS):
            for values in tf.nest.flatten(trial(tf.constant([seed], tf.uint32))):
                found.update(values.numpy().tobytes())
        return found.hexdigest()

    if (first := digest()) != digest():
        raise UserError(
            "Your augmentation gave two results for the same image and seed, so its views cannot "
            "be cached (as they are with --views, and for the default detector). Let it take an "
            "argument called `seed`, and pass that to tf.random.stateless_*."
        )
    return first
