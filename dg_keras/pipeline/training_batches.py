"""The tf.data pipeline of training, and its loaders. It keeps no state, so any step can start."""

import hashlib
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dg_keras import randomness
from dg_keras.backend.failures import call_python
from dg_keras.data.dataset import Example
from dg_keras.data.io import images
from dg_keras.data.io.images import Source
from dg_keras.errors import UserError
from dg_keras.pipeline import augmentation
from dg_keras.pipeline.decoding import decode, decode_window
from dg_keras.pipeline.preprocessing import Tiling, corners, scaled
from dg_keras.pipeline.sampling import Sampler
from dg_keras.tensors import Batch, Tensor

Inputs = np.ndarray | Sequence[Source]
"""What a network is fed for some examples: a row of features each, or their images."""
Loader = Callable[[Tensor, Tensor], Batch]
"""A function from examples' positions and seeds to their `inputs` and `labels`."""

STEPS_PER_DRAW = 64  # A call into Python for each step would rival the step of a small network.
CELLS_PER_SIDE = 16
TRIALS = 32
POINT_SIDE = 0.5
"""The side of the square that carries a point through augmentation: too small for a crop to cut."""
_EXPECTED = (
    "It takes an image, and perhaps arguments called `seed` and `boxes`. With TensorFlow's or "
    "Keras's operations it returns an image of the same shape, and as many boxes if it took them."
)

# AutoGraph has nothing to convert here, and takes seconds to find that out.
_as_written = tf.autograph.experimental.do_not_convert


def training_batches(
    load: Loader,
    domains: Sequence[int],
    sampler: Sampler,
    first_step: int = 0,
    replicas: Sequence[int] = (0,),
    replica_count: int = 1,
) -> tf.data.Dataset:
    """Make endless batches: for each step, the share of each of this process's `replicas`."""
    domain_ids = tf.constant(np.asarray(domains, np.int32))
    widest = -(-sampler.batch_size // replica_count)

    def shares(first: int) -> np.ndarray:
        """Tabulate the examples, places and step of each replica's next shares. −1 pads them."""
        table = np.full((STEPS_PER_DRAW, len(replicas), 3, widest), -1, np.int64)
        for step, turns in enumerate(table, start=int(first)):
            chosen = sampler.batch(step)
            parts = np.array_split(np.arange(len(chosen)), replica_count)
            for rows, replica in zip(turns, replicas, strict=True):
                places = parts[replica]
                rows[:2, : len(places)], rows[2] = (chosen[places], places), step
        return table.reshape(-1, 3, widest)

    @_as_written
    def draw(first: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        table = tf.ensure_shape(tf.numpy_function(shares, [first], tf.int64), (None, 3, widest))
        chosen, places, steps = tf.unstack(table, axis=1)
        sizes = tf.math.count_nonzero(chosen >= 0, axis=1)
        return chosen, randomness.derive(sampler.seed, steps, places), sizes

    @_as_written
    def batch(chosen: Tensor, seeds: Tensor, size: Tensor) -> Batch:
        chosen, seeds = chosen[:size], seeds[:size]
        return {**load(chosen, seeds), "domains": tf.gather(domain_ids, chosen)}

    draws = tf.data.Dataset.counter(first_step, STEPS_PER_DRAW).map(draw).unbatch()
    # The autotuner can miss its signal to stop, and then holds a run's end up for up to a minute.
    # Without it, AUTOTUNE means a fixed number of threads that suits the machine.
    options = tf.data.Options()
    options.autotune.enabled = False
    if threads := getattr(load, "own_threads", None):
        options.threading.private_threadpool_size = threads
    return draws.map(batch, tf.data.AUTOTUNE).prefetch(2 * len(replicas)).with_options(options)


def classification_loader(
    inputs: Inputs,
    examples: Sequence[Example],
    classes: Sequence[str],
    size: int,
    augment: Collection[str] = (),
) -> Loader:
    """Make a loader of augmented images, or rows of features, with their classes' numbers."""
    ids = {name: number for number, name in enumerate(classes)}
    labels = tf.constant(np.array([ids[str(example.label)] for example in examples], np.int32))
    if isinstance(inputs, np.ndarray):
        features = tf.constant(inputs)
        return lambda at, _: {"inputs": tf.gather(features, at), "labels": tf.gather(labels, at)}

    def one(position: Tensor, seed: Tensor) -> Batch:
        image = decode(_encoded_image(inputs, position))
        image = augmentation.augment_image(image, size, seed, augment)
        return {"inputs": image, "labels": labels[position]}

    specs = {"inputs": tf.TensorSpec((size, size, 3)), "labels": tf.TensorSpec((), tf.int32)}
    return _for_each_example(one, specs)


def detection_loader(
    sources: Sequence[Source],
    examples: Sequence[Example],
    classes: Sequence[str],
    size: int,
    augment: Collection[str] = (),
    point_side: float = POINT_SIDE,
) -> Loader:
    """Make a loader of whole images on their canvases, with their boxes, or squares for points."""
    ids = {name: number for number, name in enumerate(classes)}
    copies = augmentation.copies_made(augment)
    slots = max(1, *(copies * len(example.box_labels) for example in examples))

    def one(position: Tensor, seed: Tensor) -> tuple:
        boxes, box_classes = tf.numpy_function(
            lambda at: _numbered_boxes(examples[at], ids, point_side),
            [position],
            [tf.float32, tf.int32],
        )
        image, boxes = decode(_encoded_image(sources, position)), tf.ensure_shape(boxes, (None, 4))
        augmented = augmentation.augment_with_boxes(image, boxes, size, seed, augment)
        return *augmented, tf.tile(box_classes, [copies])

    return _box_loader(one, size, slots)


def crop_loader(
    sources: Sequence[Source],
    examples: Sequence[Example],
    sizes: Sequence[tuple[int, int]],
    classes: Sequence[str],
    tiling: Tiling,
    augment: Collection[str] = (),
    seeks_objects: bool = False,
    point_side: float = POINT_SIDE,
) -> Loader:
    """Make a loader of one random crop of each large image, given its upright (width, height).

    With `seeks_objects`, half of the crops that hold no object move onto one, so that a few crops
    can show rare objects.
    """
    shapes = tf.constant(np.array(sizes, np.int32)[:, ::-1])
    ids = {name: number for number, name in enumerate(classes)}
    labels = {}
    for example, size in dict(zip(examples, sizes, strict=True)).items():
        boxes, box_classes = _numbered_boxes(example, ids, point_side)
        labels[example] = np.clip(boxes, 0, np.tile(size, 2)).astype(np.float32), box_classes
    widest = augmentation.widest_crop(tiling.span, augment)
    slots = max(1, *(most_in_a_window(boxes, widest) for boxes, _ in labels.values()))

    def touching(position: int, window: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        boxes, box_classes = labels[examples[position]]
        inside = ((boxes[:, :2] < window[2:]) & (boxes[:, 2:] > window[:2])).all(axis=1)
        return boxes[inside] - np.tile(window[:2], 2).astype(np.float32), box_classes[inside]

    def sought(
        position: int, offset: np.ndarray, shape: np.ndarray, lots: np.ndarray
    ) -> np.ndarray:
        boxes = labels[examples[position]][0]
        held, _ = touching(position, np.concatenate([offset[::-1], (offset + shape)[::-1]]))
        if len(held) or not len(boxes) or lots[0] < 0.5:
            return offset
        middle = boxes[int(lots[1] * len(boxes))].reshape(2, 2).mean(axis=0)[::-1]
        corner = middle - lots[2:] * shape
        return np.clip(corner, 0, sizes[position][::-1] - shape).astype(np.int32)

    def one(position: Tensor, seed: Tensor) -> tuple:
        offset, shape, span = augmentation.crop_window(shapes[position], tiling.span, seed, augment)
        if seeks_objects:
            lots = randomness.uniform(seed[None], 4, "object")[0]
            offset = tf.numpy_function(sought, [position, offset, shape, lots], tf.int32)
            offset = tf.ensure_shape(offset, (2,))
        window = tf.concat([offset[::-1], (offset + shape)[::-1]], 0)
        boxes, box_classes = tf.numpy_function(touching, [position, window], [tf.float32, tf.int32])
        image = decode_window(_encoded_image(sources, position), offset, shape)
        image, size = scaled(image, span, tiling.size), tiling.size
        boxes = tf.ensure_shape(boxes, (None, 4)) * corners(tf.shape(image)[:2]) / corners(shape)
        return *augmentation.augment_window(image, boxes, [0, 0], size, seed, augment), box_classes

    return _box_loader(one, tiling.size, slots)


def most_in_a_window(boxes: np.ndarray, side: int) -> int:
    """Bound closely how many boxes any one square touches. No coordinate may be negative."""
    if not len(boxes):
        return 0
    # The corners of the squares that touch a box form a rectangle. Count those over a grid.
    cell = side / CELLS_PER_SIDE
    first = (np.maximum(boxes[:, :2] - side, 0) // cell).astype(int)
    past = (boxes[:, 2:] // cell).astype(int) + 1
    changes = np.zeros(past.max(axis=0) + 1, np.int32)
    for xs, ys, sign in ((first, first, 1), (first, past, -1), (past, first, -1), (past, past, 1)):
        np.add.at(changes, (xs[:, 0], ys[:, 1]), sign)
    return int(changes.cumsum(axis=0).cumsum(axis=1).max())


def _numbered_boxes(
    example: Example, ids: Mapping[str, int], point_side: float
) -> tuple[np.ndarray, np.ndarray]:
    """Give an example's float32 boxes and their classes' ids, without those of other classes."""
    known = [at for at, label in enumerate(example.box_labels) if label in ids]
    boxes = example.as_boxes(point_side)[known]
    # Sorting puts the corners of a reversed box in order.
    boxes = np.sort(boxes.reshape(-1, 2, 2), axis=1).reshape(-1, 4).astype(np.float32)
    return boxes, np.array([ids[example.box_labels[at]] for at in known], np.int32)


def _box_loader(one: Callable[[Tensor, Tensor], tuple], size: int, slots: int) -> Loader:
    """Make a loader of a function that gives an image, its boxes, their mask and their classes."""
    labels = {
        "boxes": tf.TensorSpec((slots, 4), tf.float32),
        "classes": tf.TensorSpec((slots,), tf.int32),
        "mask": tf.TensorSpec((slots,), tf.bool),
    }

    def padded(position: Tensor, seed: Tensor) -> Batch:
        image, boxes, mask, classes = one(position, seed)
        spare = [0, slots - tf.shape(boxes)[0]]
        flat = {"classes": tf.pad(classes, [spare]), "mask": tf.pad(mask, [spare])}
        return {"inputs": image, "labels": {"boxes": tf.pad(boxes, [spare, [0, 0]]), **flat}}

    return _for_each_example(padded, {"inputs": tf.TensorSpec((size, size, 3)), "labels": labels})


def _encoded_image(sources: Sequence[Source], position: Tensor) -> Tensor:
    encoded = call_python(lambda at: images.read_bytes(sources[at]), [position], tf.string)
    return tf.ensure_shape(encoded, [])


def _for_each_example(one: Callable[[Tensor, Tensor], Batch], signature: Batch) -> Loader:
    """Make a loader of a function of one example. Unlike `Dataset.batch`, it can give none.

    A replica's share of a short batch may be empty.
    """
    shapes = tf.nest.map_structure(lambda spec: spec.shape, signature)

    @_as_written
    def shaped(pair: tuple[Tensor, Tensor]) -> Batch:
        return tf.nest.map_structure(tf.ensure_shape, one(*pair), shapes)

    return lambda chosen, seeds: tf.map_fn(shaped, (chosen, seeds), fn_output_signature=signature)


# A user's own augmentations, which follow the built-in ones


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
        return _for_each_example(traced_one, specs)(tf.range(tf.size(seeds)), seeds)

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
            # Put the corners in order and inside the image, and drop a box that has no area left.
            boxes = tf.ensure_shape(tf.cast(boxes, tf.float32), labels["boxes"].shape)
            starts, ends = tf.split(tf.clip_by_value(boxes, 0.0, float(image.shape[0])), 2, axis=1)
            near, far = tf.minimum(starts, ends), tf.maximum(starts, ends)
            mask = labels["mask"] & tf.reduce_all(far > near, axis=1)
            labels = {**labels, "boxes": tf.concat([near, far], 1), "mask": mask}
        elif isinstance(changed, tuple | list):  # A function for both tasks, given no boxes.
            changed = changed[0]
        changed = tf.ensure_shape(tf.cast(changed, tf.float32), image.shape)
    except (TypeError, ValueError, AttributeError, NotImplementedError) as error:
        name = getattr(function, "__name__", function)
        raise UserError(f"The augmentation {name} failed: {error}\n{_EXPECTED}") from error
    return {"inputs": changed, "labels": labels}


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
            "be cached (as they are with --set views=N, and for the default detector). Let it take "
            "an argument called `seed`, and pass that to tf.random.stateless_*."
        )
    return first
