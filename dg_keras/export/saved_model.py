"""The SavedModel: encoded images in, answers out, with no need of dg_keras."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from dg_keras import files
from dg_keras.backend.exporting import OBJECT_GRAPH, write_fingerprint
from dg_keras.cache.features import FrozenBackbone
from dg_keras.files import atomic
from dg_keras.pipeline.decoding import in_eight_bits
from dg_keras.predict.predictor import Predictor, for_each_image
from dg_keras.runs.recorded import Recorded
from dg_keras.tensors import Tensor

Serve = Callable[[Tensor], dict[str, Tensor]]


def write_saved_model(predictor: Predictor, target: Path, recorded: Recorded | None = None) -> None:
    """Write it, to show 16-bit PNGs by the bands and the range that the run has `recorded`."""
    serve, spec = predictor.signature()
    if spec.dtype == tf.string and any(choice := png_choice(recorded)):
        serve = _showing(serve, *choice)
    module = tf.Module()
    module.weights = [variable.value for variable in predictor.network.variables]
    module.serve = tf.function(serve, [spec], autograph=False)
    with atomic(target) as path:
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        tf.saved_model.save(module, str(path), module.serve.get_concrete_function(), options)
        (path / "assets.extra").mkdir()
        (path / "assets.extra" / "classes.json").write_text(json.dumps(predictor.classes))


def png_choice(recorded: Recorded | None) -> tuple[dict[int, list[int]], list[float]]:
    """The bands, by how many a file has, and the range of values that apply to a 16-bit PNG."""
    if recorded is None:
        return {}, []
    by_count = (recorded.bands_by_count or {}).items()
    bands = {count: chosen for count, chosen in by_count if max(chosen) <= count <= 3}
    return bands, (recorded.ranges_by_type or {}).get("uint16", [])


def _showing(serve: Serve, bands: dict[int, list[int]], value_range: list[float]) -> Serve:
    def serve_shown(image_bytes: Tensor) -> dict[str, Tensor]:
        with tf.device("CPU"):  # A GPU holds no strings.
            shown = for_each_image(
                lambda encoded: in_eight_bits(encoded, bands, value_range),
                image_bytes,
                fn_output_signature=tf.string,
            )
        return serve(shown)

    return serve_shown


# SEAM A frozen classifier's SavedModel, of which all but the head's weights is kept in the cache.
# SEAM
# SEAM Building the backbone and tracing it take several times as long as training a head.


COPIED = ("saved_model.pb", "assets.extra/classes.json")
VARIABLES, BACKBONE = "variables/variables", "backbone"


def export_with_backbone(
    head: Predictor, backbone: FrozenBackbone, target: Path, recorded: Recorded | None = None
) -> None:
    # No key covers a user's layers, which may be code, or a choice of bands and values.
    if backbone.spec.file or any(png_choice(recorded)):
        write_saved_model(head.on_top_of(backbone.layer), target, recorded)
        return
    kept = backbone.cache_entry() / "exports" / f"{_key(head)}.npz"
    own = [variable.numpy() for variable in head.network.variables]
    parts = _read(kept)
    if parts and (frozen := _read(kept.with_stem(parts[BACKBONE].tobytes().decode()))):
        _assemble(parts, [*frozen.values(), *own], target)
        return
    whole = head.on_top_of(backbone.layer)
    write_saved_model(whole, target)
    values = [variable.numpy() for variable in whole.network.variables]
    if all(map(np.array_equal, values[-len(own) :], own)):
        # The run needs no cache. TensorFlow finds nothing at a path with a `[`, as in a pattern.
        with suppress(OSError, tf.errors.NotFoundError):
            _keep(target, values[: -len(own)], kept)


def _keep(exported: Path, frozen: list[np.ndarray], kept: Path) -> None:
    """The backbone's weights lie in a file of their own, which all heads share."""
    parts = {name: (exported / name).read_bytes() for name in COPIED}
    parts[OBJECT_GRAPH] = tf.train.load_variable(str(exported / VARIABLES), OBJECT_GRAPH)
    digest = hashlib.sha256()
    for values in frozen:
        digest.update(values.tobytes())
    shared = kept.with_stem(digest.hexdigest()[:24])
    if not _read(shared):
        with files.atomic(shared) as path:
            np.savez(path, *frozen)
    parts[BACKBONE] = shared.stem.encode()
    with files.atomic(kept) as path:
        np.savez(
            path,
            allow_pickle=False,
            **{name: np.frombuffer(part, np.uint8) for name, part in parts.items()},
        )


def _read(path: Path) -> dict[str, np.ndarray] | None:
    with suppress(PermissionError):  # Another user's, in a shared folder.
        return files.read_arrays(path)
    return None


def _assemble(parts: dict[str, np.ndarray], weights: list[np.ndarray], target: Path) -> None:
    """What `export` would write."""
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
    """All that decides the graph, but for the backbone and the image size."""
    shapes = [(tuple(variable.shape), variable.dtype) for variable in head.network.variables]
    makers = (_source_digest(), tf.__version__, keras.__version__)
    return hashlib.sha256(ascii((makers, shapes, head.classes)).encode()).hexdigest()[:24]


@cache
def _source_digest() -> str:
    digest = hashlib.sha256()
    for path in sorted(Path(files.__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
