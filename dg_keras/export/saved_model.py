"""The SavedModel: encoded images in, answers out, with no need of dg_keras.

It takes `image_bytes`, a batch of JPEG, PNG, WebP, GIF or 24-bit BMP files of any sizes; or rows of
`features`. A classifier gives `label` and `probabilities`, in the order of
assets.extra/classes.json. A detector gives `boxes` in the upright image's pixels, best first, their
`scores`, `labels` and `classes`, the `num_detections` in use, and the `count` above its threshold.

Building and tracing a frozen backbone take several times as long as training a head on it. So all
of such a model but the head's weights is kept in the cache, and put together again for later heads.
"""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from dg_keras import files
from dg_keras.backend.exporting import OBJECT_GRAPH, write_fingerprint
from dg_keras.cache.features import FrozenBackbone
from dg_keras.pipeline.decoding import decode, in_eight_bits
from dg_keras.pipeline.preprocessing import preprocess
from dg_keras.predict.classifier import with_backbone
from dg_keras.predict.detector import PER_BOX, TiledPredictor
from dg_keras.predict.predictor import Outputs, Predictor
from dg_keras.runs.recorded import Recorded
from dg_keras.tensors import Tensor

COPIED = ("saved_model.pb", "assets.extra/classes.json")
VARIABLES, BACKBONE = "variables/variables", "backbone"


def write_saved_model(
    predictor: Predictor, target: Path, recorded: Recorded, backbone: FrozenBackbone | None = None
) -> None:
    """Write a predictor's SavedModel, joined to its frozen `backbone` if it is a head alone.

    The bands and the range of values that the run `recorded` apply to 16-bit PNGs.
    """
    by_count = recorded.bands_by_count.items()
    bands = {count: chosen for count, chosen in by_count if max(chosen) <= count <= 3}
    value_range = recorded.ranges_by_type.get("uint16", [])
    eight_bits = None
    if bands or value_range:
        eight_bits = partial(in_eight_bits, bands_by_count=bands, value_range=value_range)
    # No key of the cache covers that, or a user's layers, which may be code.
    if backbone and not (eight_bits or backbone.spec.file):
        _save_through_cache(predictor, backbone, target)
    else:
        whole = with_backbone(predictor, backbone.layer) if backbone else predictor
        _trace_and_save(whole, target, eight_bits)


def exported(found: Outputs) -> Outputs:
    """Leave out the outputs that only dg_keras reads."""
    return {key: rows for key, rows in found.items() if key not in ("features", "complete_above")}


def _trace_and_save(predictor: Predictor, target: Path, eight_bits: Callable | None = None) -> None:
    def serve_features(features: Tensor) -> Outputs:
        return exported(predictor.outputs(features, None, predictor.threshold))

    def serve_images(image_bytes: Tensor) -> Outputs:
        if eight_bits:
            with tf.device("CPU"):  # A GPU holds no strings.
                image_bytes = _for_each_image(eight_bits, image_bytes, tf.string)
        if isinstance(predictor, TiledPredictor):
            return exported(_by_tiles(predictor, image_bytes))
        return exported(_whole(predictor, image_bytes))

    module = tf.Module()
    module.weights = [variable.value for variable in predictor.network.variables]
    if predictor.feature_width:
        spec = tf.TensorSpec((None, predictor.feature_width), name="features")
        module.serve = tf.function(serve_features, [spec], autograph=False)
    else:
        spec = tf.TensorSpec((None,), tf.string, name="image_bytes")
        module.serve = tf.function(serve_images, [spec], autograph=False)
    with files.atomic(target) as path:
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        tf.saved_model.save(module, str(path), module.serve.get_concrete_function(), options)
        (path / "assets.extra").mkdir()
        (path / "assets.extra" / "classes.json").write_text(json.dumps(predictor.classes))


def _whole(predictor: Predictor, image_bytes: Tensor) -> Outputs:
    side = predictor.image_size
    specs = tf.TensorSpec((side, side, 3)), tf.TensorSpec((2,), tf.int32)
    fitted = partial(preprocess, fit=predictor.fit, size=side)
    pixels, originals = _for_each_image(fitted, image_bytes, specs)
    pixels = tf.ensure_shape(pixels, (None, side, side, 3))
    return predictor.outputs(pixels, originals, predictor.complete_above)


def _by_tiles(predictor: TiledPredictor, image_bytes: Tensor) -> Outputs:
    """Detect on one image at a time, then pad all to the most detections among them."""

    def of_one(encoded: Tensor) -> tuple[Outputs, Tensor]:
        found = predictor.image_outputs(decode(encoded), predictor.complete_above)
        return {key: found[key] for key in PER_BOX}, tf.reduce_max(found["complete_above"])

    specs = {
        "boxes": tf.RaggedTensorSpec((None, 4), tf.float32, ragged_rank=0),
        "scores": tf.RaggedTensorSpec((None,), tf.float32, ragged_rank=0),
        "classes": tf.RaggedTensorSpec((None,), tf.int32, ragged_rank=0),
    }
    ragged, cut = _for_each_image(of_one, image_bytes, (specs, tf.float32), parallel_iterations=1)
    found = {key: rows.to_tensor() for key, rows in ragged.items()}
    found["num_detections"] = tf.cast(ragged["scores"].row_lengths(), tf.int32)
    return predictor.with_labels_and_count(found | {"complete_above": cut})


def _for_each_image(one: Callable, image_bytes: Tensor, specs: Any, **options: Any) -> Any:
    """Map over positions, since a loop's list of strings cannot be copied to a GPU."""
    at = tf.autograph.experimental.do_not_convert(lambda position: one(image_bytes[position]))
    return tf.map_fn(at, tf.range(tf.size(image_bytes)), fn_output_signature=specs, **options)


def _save_through_cache(head: Predictor, backbone: FrozenBackbone, target: Path) -> None:
    kept = backbone.cache_entry() / "exports" / f"{_key(head)}.npz"
    own = [variable.numpy() for variable in head.network.variables]
    parts = _read(kept)
    if parts and (frozen := _read(kept.with_stem(parts[BACKBONE].tobytes().decode()))):
        _assemble(parts, [*frozen.values(), *own], target)
        return
    whole = with_backbone(head, backbone.layer)
    _trace_and_save(whole, target)
    values = [variable.numpy() for variable in whole.network.variables]
    if all(map(np.array_equal, values[-len(own) :], own)):
        # The run needs no cache. TensorFlow finds nothing at a path with a `[`, as in a pattern.
        with suppress(OSError, tf.errors.NotFoundError):
            _keep(target, values[: -len(own)], kept)


def _keep(saved_model: Path, frozen: list[np.ndarray], kept: Path) -> None:
    """Cache a SavedModel's graph, and its backbone's weights in a file that all heads share."""
    parts = {name: (saved_model / name).read_bytes() for name in COPIED}
    parts[OBJECT_GRAPH] = tf.train.load_variable(str(saved_model / VARIABLES), OBJECT_GRAPH)
    digest = hashlib.sha256()
    for values in frozen:
        digest.update(values.tobytes())
    shared = kept.with_stem(digest.hexdigest()[:24])
    if not _read(shared):
        with files.atomic(shared) as path:
            np.savez(path, *frozen)
    parts[BACKBONE] = shared.stem.encode()
    arrays = {name: np.frombuffer(part, np.uint8) for name, part in parts.items()}
    with files.atomic(kept) as path:
        np.savez(path, allow_pickle=False, **arrays)


def _read(path: Path) -> dict[str, np.ndarray] | None:
    files.mark_used(path)
    with suppress(PermissionError):  # Another user's, in a shared folder.
        return files.read_arrays(path)
    return None


def _assemble(parts: dict[str, np.ndarray], weights: list[np.ndarray], target: Path) -> None:
    """Write what `_trace_and_save` would, from a cached graph and these weights."""
    names = [f"weights/{at}/.ATTRIBUTES/VARIABLE_VALUE" for at in range(len(weights))]
    with files.atomic(target) as path:
        for folder in ("assets", "assets.extra", "variables"):
            (path / folder).mkdir(parents=True)
        for name in COPIED:
            (path / name).write_bytes(parts[name].tobytes())
        tf.raw_ops.SaveV2(
            prefix=str(path / VARIABLES),
            tensor_names=[*names, OBJECT_GRAPH],
            shape_and_slices=[""] * (len(names) + 1),
            tensors=[*weights, parts[OBJECT_GRAPH].tobytes()],
        )
        write_fingerprint(path)


def _key(head: Predictor) -> str:
    """Digest all that decides the graph, but for the backbone and the image size."""
    shapes = [(tuple(variable.shape), variable.dtype) for variable in head.network.variables]
    return hashlib.sha256(ascii((shapes, head.classes, _code_digest())).encode()).hexdigest()[:24]


@cache
def _code_digest() -> str:
    sources = b"".join(map(Path.read_bytes, sorted(Path(files.__file__).parent.rglob("*.py"))))
    return f"{hashlib.sha256(sources).hexdigest()} {tf.__version__} {keras.__version__}"
