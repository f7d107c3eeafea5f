"""Turn a Keras user's own data into the batches that an algorithm takes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dg_keras.backend.failures import require_none
from dg_keras.errors import UserError
from dg_keras.tensors import Batch, Tensor

_PARTS = ("inputs", "labels", "domains", "sample_weight")
_OTHER_NAMES = {"images": "inputs", "bounding_boxes": "labels", "sample_weights": "sample_weight"}
_FORMS = (
    "Give batches of (x, y, domain) or (x, y, domain, sample_weight). dg.interleave_domains makes "
    "them from a data set for each domain; with arrays, write fit(x, y, domains=ids)."
)
_NO_NUMBERS = ("O", "S", "U")  # NumPy's kinds for objects and text.
NO_BOX = -1.0  # It fills the unused slots of KerasCV's labels.


def interleave_domains(
    datasets: Sequence[tf.data.Dataset], batch_size: int, *, balanced: bool = False, seed: int = 0
) -> tf.data.Dataset:
    """Mix several domains' examples into the batches of `(x, y, domain)` that `fit` takes.

    An epoch holds every example once, with each domain spread evenly through it. Each domain keeps
    its own order, so shuffle the data sets first. Domains of unknown size take equal turns until
    they run out. KerasCV's boxes are padded to the most in their batch.

    Args:
        datasets: a `tf.data.Dataset` for each domain, of single examples: `(x, y)` or
            `(x, y, sample_weight)`. A domain's id is its place in this list.
        batch_size: the number of examples in a batch, over all devices.
        balanced: repeat the smaller domains until the largest ends, so that all have equal shares.
        seed: decides the order in which the domains take turns.

    Returns:
        A `tf.data.Dataset` of batches. Any sample weights come after the domains.

    Example:
        >>> import dg_keras as dg
        >>> import tensorflow as tf
        >>> photos = tf.data.Dataset.from_tensor_slices((tf.zeros((6, 8)), [0, 1, 0, 1, 0, 1]))
        >>> sketches = tf.data.Dataset.from_tensor_slices((tf.ones((2, 8)), [0, 1]))
        >>> for x, y, domain in dg.interleave_domains([photos, sketches], batch_size=4):
        ...     print(x.shape, sorted(domain.numpy().tolist()))
        (4, 8) [0, 0, 0, 1]
        (4, 8) [0, 0, 0, 1]
    """
    is_list = isinstance(datasets, Sequence) and len(datasets) > 0
    if not is_list or not all(isinstance(each, tf.data.Dataset) for each in datasets):
        raise UserError("interleave_domains takes a list, with a tf.data.Dataset for each domain.")
    if batch_size < 1:
        raise UserError(f"batch_size must be at least 1, not {batch_size}.")
    sizes = [int(dataset.cardinality()) for dataset in datasets]
    if 0 in sizes:
        raise UserError(f"The data set of domain {sizes.index(0)} is empty.")
    tagged = [_with_domain(dataset, domain) for domain, dataset in enumerate(datasets)]
    _require_alike(tagged)

    is_endless = tf.data.INFINITE_CARDINALITY in sizes
    if balanced and min(sizes) < 0 and not is_endless:
        raise UserError(
            "balanced needs to know each domain's size. State it with "
            "dataset.apply(tf.data.experimental.assert_cardinality(size))."
        )
    if balanced or is_endless:
        tagged, sizes = [dataset.repeat() for dataset in tagged], [max(sizes)] * len(sizes)
    if is_endless or min(sizes) < 0:
        turns = _turns([100] * len(sizes), seed).repeat()
        mixed = tf.data.Dataset.choose_from_datasets(tagged, turns, stop_on_empty_dataset=False)
    else:
        mixed = tf.data.Dataset.choose_from_datasets(tagged, _turns(sizes, seed))
        mixed = mixed.apply(tf.data.experimental.assert_cardinality(sum(sizes)))
    batches = mixed.batch(batch_size)
    if has_boxes(batches.element_spec[1]):
        batches = batches.map(lambda x, y, *rest: (x, _unpacked(y), *rest))
    return batches.prefetch(tf.data.AUTOTUNE)


def _turns(sizes: list[int], seed: int) -> tf.data.Dataset:
    """Order the domains' turns: the n-th of each falls at random in its n-th part of an epoch."""
    random = np.random.default_rng(seed)
    times = np.concatenate([(np.arange(size) + random.random(size)) / size for size in sizes])
    return tf.data.Dataset.from_tensor_slices(np.repeat(range(len(sizes)), sizes)[times.argsort()])


def _with_domain(dataset: tf.data.Dataset, domain: int) -> tf.data.Dataset:
    def tag(*example: Any) -> tuple[Any, ...]:
        if len(example) == 1 and isinstance(example[0], Mapping):
            parts = named_parts(example[0])
            example = tuple(parts[name] for name in _PARTS if name in parts and name != "domains")
        if len(example) not in (2, 3):
            raise UserError(f"The examples of domain {domain} are not (x, y) pairs.")
        x, y, *weight = example
        if all(part.shape.rank and part.shape[0] is None for part in tf.nest.flatten((x, y))):
            raise UserError(
                f"The examples of domain {domain} have no fixed size. Give single examples, not "
                "batches, and resize images to one size."
            )
        return (x, _packed(y) if has_boxes(y) else y, tf.constant(domain), *weight)

    return dataset.map(tf.autograph.experimental.do_not_convert(tag))


def _packed(labels: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Pack boxes and classes into ragged rows, which can be batched whatever their number."""
    classes = tf.reshape(tf.cast(padded(labels["classes"]), tf.float32), (-1, 1))
    if "mask" in labels:
        raise UserError("interleave_domains takes KerasCV's labels: boxes and classes, no mask.")
    boxes = tf.reshape(tf.cast(padded(labels["boxes"]), tf.float32), (-1, 4))
    rows = tf.concat([boxes, classes], axis=1)
    rows = tf.compat.v1.placeholder_with_default(rows, (None, 5))
    return {"boxes": tf.RaggedTensor.from_tensor(rows), "classes": ()}


def _unpacked(labels: Mapping[str, Tensor]) -> dict[str, Tensor]:
    rows = labels["boxes"].to_tensor(NO_BOX, shape=(None, None, 5))
    return {"boxes": rows[..., :4], "classes": rows[..., 4]}


def _require_alike(datasets: list[tf.data.Dataset]) -> None:
    def described(dataset: tf.data.Dataset) -> Any:
        pair = dataset.element_spec[:2]
        return tf.nest.map_structure(lambda part: f"{part.dtype.name} {part.shape}", pair)

    first = tf.data.DatasetSpec.from_value(datasets[0])
    for domain, dataset in enumerate(datasets):
        if not first.is_compatible_with(dataset):
            raise UserError(
                f"The examples of domain {domain} are {described(dataset)}, but those of domain 0 "
                f"are {described(datasets[0])}. Give them all the same parts, types and shapes."
            )


# What `fit` and `evaluate` are given


def named_parts(data: Any) -> Batch:
    """Turn a tuple or a dict into `inputs`, `labels`, and any `domains` and `sample_weight`."""
    if isinstance(data, tuple | list) and 2 <= len(data) <= len(_PARTS):
        data = dict(zip(_PARTS, data, strict=False))
    if isinstance(data, Mapping):
        new = {old: name for old, name in _OTHER_NAMES.items() if name not in data}
        batch = {new.get(key, str(key)): part for key, part in data.items() if part is not None}
        if batch.keys() & _PARTS:
            return batch
    raise UserError(f"A batch does not hold inputs and labels. {_FORMS}")


def as_arrays(parts: Batch) -> Batch:
    """Convert whole data to forms that Keras can slice, as lists, text and categories are not."""
    parts = {name: _as_array(part) for name, part in parts.items()}
    sizes = {
        (name, array.shape[0])
        for name, part in parts.items()
        for array in tf.nest.flatten(part)
        if len(getattr(array, "shape", ()))
    }
    if len({size for _, size in sizes}) > 1:
        listed = ", ".join(f"{size} {name}" for name, size in sorted(sizes))
        raise UserError(f"The arrays differ in length: {listed}. Give each a row per example.")
    return parts


def _as_array(part: Any) -> Any:
    is_plain_list = isinstance(part, list) and all(map(np.isscalar, tf.nest.flatten(part[:1])))
    if not is_plain_list and getattr(getattr(part, "dtype", None), "kind", "") not in _NO_NUMBERS:
        return part
    array = np.asarray(part)
    return tf.constant(array.tolist()) if array.dtype.kind in _NO_NUMBERS else array


def domain_ids(batch: Batch, num_domains: int) -> Tensor:
    """Give one int32 id for each example. A method that was told of no domains needs none."""
    if "domains" not in batch:
        if num_domains > 1:
            raise UserError(f"A batch does not say which domain each example is from. {_FORMS}")
        return tf.zeros(tf.shape(tf.nest.flatten(batch["inputs"])[0])[0], tf.int32)
    domains = tf.convert_to_tensor(batch["domains"])
    if domains.dtype == tf.string:
        raise UserError(
            "The domains are text. Number them from 0, as keras.layers.StringLookup("
            "vocabulary=names, num_oov_indices=0) does, or let dg.interleave_domains do it."
        )
    if domains.shape.rank == 0 or domains.shape[1:].num_elements() not in (1, None):
        raise UserError(
            f"A batch's domains have the shape {domains.shape}. Give one id for each example, "
            "not one-hot rows, and put the examples in batches."
        )
    checks = []
    if domains.dtype.is_floating:
        message = "A domain's id is {}, and not a whole number. Sample weights come after it."
        checks.append(require_none(domains != tf.round(domains), domains, message))
    with tf.control_dependencies(checks):
        ids = tf.cast(tf.identity(domains) if checks else domains, tf.int32)
    return ids if ids.shape.rank == 1 else tf.reshape(ids, (-1,))


def require_known_domains(domains: Tensor, num_domains: int) -> Tensor:
    """Pass the ids on, after a check that each is a source domain's."""
    if num_domains <= 1:
        return domains
    message = f"A batch has the domain {{}}, but domain ids must lie in 0..{num_domains - 1}."
    check = require_none((domains < 0) | (domains >= num_domains), domains, message)
    with tf.control_dependencies([check]):
        return tf.identity(domains)


def require_no_weights_as_domains(data: Any) -> tf.Operation | None:
    """Make a check against Keras's `(x, y, sample_weight)`, for a method without domains."""
    third = data[2] if isinstance(data, tuple) and len(data) == 3 else None
    if not isinstance(third, tf.Tensor) or not third.dtype.is_floating:
        return None
    message = "A batch's third part holds {}, but that is the place of the domains."
    return require_none(third != 0, third, f"{message} Sample weights come after it.")


def with_class_weights(batch: Batch, class_weight: Mapping[int, float]) -> Batch:
    """Add each example's class's weight to a batch. As in Keras, an unlisted class weighs 1."""
    if "sample_weight" in batch:
        raise UserError("Give class_weight or sample weights, but not both.")
    labels = batch["labels"]
    if tf.nest.is_nested(labels):
        raise UserError(
            "class_weight needs a model with one output of classes. Use sample weights."
        )
    if labels.shape.rank > 1:
        labels = labels[..., 0] if labels.shape[-1] == 1 else tf.argmax(labels, axis=-1)
    classes = tf.round(tf.cast(labels, tf.float32))[..., None]
    listed, weights = np.array(list(class_weight.items()), np.float32).T
    is_listed = classes == listed
    chosen = tf.reduce_sum(tf.where(is_listed, weights, 0.0), axis=-1)
    return {**batch, "sample_weight": tf.where(tf.reduce_any(is_listed, -1), chosen, 1.0)}


def has_boxes(labels: Any) -> bool:
    return isinstance(labels, Mapping) and {"boxes", "classes"} <= labels.keys()


def padded(part: Tensor) -> Tensor:
    return part.to_tensor(int(NO_BOX)) if isinstance(part, tf.RaggedTensor) else part
