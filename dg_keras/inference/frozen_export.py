"""A frozen classifier's SavedModel, of which all but the head's weights is kept in the cache.

Building the backbone and tracing it take several times as long as training a head.
"""

import hashlib
from contextlib import suppress
from functools import cache
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from dg_keras import files
from dg_keras.backend.saved_models import OBJECT_GRAPH, write_fingerprint
from dg_keras.inference.export import export, png_choice
from dg_keras.inference.frozen_backbone import FrozenBackbone
from dg_keras.runs.recorded import Recorded
from dg_keras.tasks.serving import Predictor

COPIED = ("saved_model.pb", "assets.extra/classes.json")
VARIABLES, BACKBONE = "variables/variables", "backbone"


def export_with_backbone(
    head: Predictor, backbone: FrozenBackbone, target: Path, recorded: Recorded | None = None
) -> None:
    # No key covers a user's layers, which may be code, or a choice of bands and values.
    if backbone.spec.file or any(png_choice(recorded)):
        export(head.on_top_of(backbone.layer), target, recorded)
        return
    kept = backbone.cache_entry() / "exports" / f"{_key(head)}.npz"
    own = [variable.numpy() for variable in head.network.variables]
    parts = _read(kept)
    if parts and (frozen := _read(kept.with_stem(parts[BACKBONE].tobytes().decode()))):
        _assemble(parts, [*frozen.values(), *own], target)
        return
    whole = head.on_top_of(backbone.layer)
    export(whole, target)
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
