"""The two stores on disk for what a frozen backbone computes: feature vectors, and maps."""

import hashlib
import io
import itertools
import logging
import math
import os
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from dg_keras import files
from dg_keras.errors import UserError
from dg_keras.pipeline import packing, preprocessing
from dg_keras.progress import progress_bar
from dg_keras.tensors import Tensor

log = logging.getLogger(__name__)
Arrays = dict[str, np.ndarray]

SHARD_ROWS = 512  # An interrupted extraction loses at most this many images' work.
_LEVELS = "_levels"  # Ends the name of a packed map's levels.


@dataclass
class FeatureCache:
    """A frozen backbone's features, found again by each image's content.

    Its shards are written whole and never changed, so runs may share the folder.
    """

    folder: Path
    loaded: Arrays = field(default_factory=dict)
    """The rows that this process has already read. It is added to."""
    also: Sequence[Path] = ()  # Further folders to read from.
    used: set[Path] = field(default_factory=set)  # The shards that were read or written.
    has_grown: bool = False

    def features(
        self, digests: Sequence[str], extract: Callable[[list[int]], Iterable[np.ndarray]]
    ) -> np.ndarray:
        """Give a row per digest. `extract` gets the positions not cached, and yields their rows."""
        rows, absent = self.loaded, self.absent(digests)
        if missing := {digest: at for at, digest in enumerate(digests) if digest in absent}:
            extracted = extract(list(missing.values()))
            progress = progress_bar("Computing features", "image", extracted, total=len(missing))
            coming = zip(missing, progress, strict=True)
            while shard := dict(itertools.islice(coming, SHARD_ROWS)):
                rows |= shard
                name = hashlib.sha256("".join(shard).encode()).hexdigest()[:24]
                with files.atomic(target := self.folder / f"{name}.npz") as path:
                    np.savez(path, digests=np.array([*shard], "S"), features=[*shard.values()])
                self.used.add(target)
                self.has_grown = True
        return np.stack([rows[digest] for digest in digests])

    def absent(self, digests: Sequence[str]) -> set[str]:
        """Load the rows of these digests, and give those that have none."""
        for folder in (self.folder, *self.also):
            if wanted := set(digests) - self.loaded.keys():
                self.loaded |= self._read_shards(folder, wanted) | self.loaded
        return set(digests) - self.loaded.keys()

    def _read_shards(self, folder: Path, wanted: set[str]) -> Arrays:
        rows: Arrays = {}
        for path in sorted(folder.glob("*.npz")):
            shard = files.read_arrays(path) or {}
            if shard.keys() == {"digests", "features"}:  # Otherwise they are computed again.
                digests = shard["digests"].astype(str).tolist()
                if not wanted.isdisjoint(digests):
                    rows.update(zip(digests, shard["features"], strict=True))
                    files.mark_used(path)
                    self.used.add(path)
        return rows


class MapCache:
    """The maps of a network's frozen stages, in a file for each view of an image.

    Files are written whole and never changed, so runs may share them. A map is the same, to the
    bit, whether it is read or computed: it is always computed for its image alone, and rounded.
    Nothing is written before `begin_writing`. An `Engine` may compute them, and its maps are kept
    apart from TensorFlow's.

    Args:
        bits: the bits for each value of a transformer's tapped blocks, which a norm has evened
            out. Other maps may have a few values far larger than the rest, and stay in float16.
    """

    def __init__(
        self, prefix: Callable[[Tensor], Any], size: int, engine: Any = None, bits: int = 16
    ) -> None:
        def rounded(image: Tensor) -> dict[str, Tensor]:
            stored = {}
            for key, maps in prefix(image[None]).items():
                if bits < 16 and key.startswith("block_") and maps.shape[-1] % 2 == 0:
                    stored[key], stored[key + _LEVELS] = packing.packed(maps[0], bits)
                else:
                    stored[key] = tf.cast(maps[0], tf.float16)
            return stored

        image = tf.TensorSpec((size, size, 3))
        self._prefix = traced(rounded, image)
        outputs = self._prefix.structured_outputs.items()
        blank = {key: np.zeros(part.shape, part.dtype.as_numpy_dtype) for key, part in outputs}
        self._shapes, self.bytes_each = _shapes_of(blank), len(_encoded(blank))
        self.bits = bits if any(key.endswith(_LEVELS) for key in blank) else 16
        given = self._unpacked(blank, {})
        self.specs = {key: tf.TensorSpec((None, *x.shape), x.dtype) for key, x in given.items()}
        self.channels = sum(maps.shape[-1] for maps in given.values())
        name = f"{_digest(self._prefix)}-{size}px-v{preprocessing.VERSION}"
        self.folder, self.writes = files.cache_dir() / "maps" / name, False
        self._places = engine.folders_in(self.folder) if engine else [self.folder]
        if self.bits < 16:  # Another engine's value may round to the next level, which is far off.
            self._places = self._places[:1]
        if engine:
            self._prefix = traced(engine.applied(rounded), image)
        self._computing = threading.Lock()  # One image's activations at a time.
        self._reserved: Collection[str] = ()
        self._spare_bytes = 0.0

    def maps(
        self, name: str, pixels: Callable[[], Tensor], buffers: Arrays | None = None
    ) -> Arrays:
        """Read a view's maps, or compute them from `pixels()` if the file is absent or damaged.

        Packed maps are unpacked into their `buffers`, if given, which spares a batch a copy.
        """
        found = self.read(name)
        if found and _shapes_of(found) == self._shapes:
            return self._unpacked(found, buffers or {})
        image = pixels()
        with self._computing:
            found = {key: maps.numpy() for key, maps in self._prefix(image).items()}
        if not all(np.isfinite(maps).all() for maps in found.values()):
            raise UserError(
                "The frozen stages give values that float16 cannot hold, so they cannot be "
                "cached. Add --set cache_prefix=false."
            )
        self.write(name, found)
        return self._unpacked(found, buffers or {})

    def file_of(self, name: str) -> Path | None:
        return next(filter(os.path.exists, self._paths(name)), None)

    def read(self, name: str) -> Arrays | None:
        for path in self._paths(name):
            with suppress(PermissionError):  # Another user's, in a shared folder.
                if found := files.read_arrays(path):
                    files.mark_used(path)
                    return found
        return None

    def write(self, name: str, arrays: Arrays) -> None:
        if not self.writes or not (name in self._reserved or self._spare_bytes > 0):
            return
        content = _encoded(arrays)
        if name not in self._reserved:
            self._spare_bytes -= len(content)
            if self._spare_bytes < 0:
                return
        with self._stopping_on_failure(), files.atomic(self._paths(name)[0]) as path:
            path.write_bytes(content)

    def begin_writing(
        self, note: str, reserved: Collection[str] = (), spare_bytes: float = math.inf
    ) -> None:
        """Keep what is computed from here on: the `reserved` names, and `spare_bytes` of others.

        `note` tells people what the maps are.
        """
        self.writes, self._reserved, self._spare_bytes = True, reserved, spare_bytes
        with self._stopping_on_failure():
            files.write_text(self.folder / files.NOTE_NAME, note)

    def _unpacked(self, stored: Arrays, buffers: Arrays) -> Arrays:
        maps = {key: values for key, values in stored.items() if not key.endswith(_LEVELS)}
        for key, codes in maps.items():
            if key + _LEVELS in stored:
                levels = stored[key + _LEVELS]
                maps[key] = packing.unpacked(codes, levels, self.bits, buffers.get(key))
        return maps

    @contextmanager
    def _stopping_on_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.writes = False
            message = "Warning: %s cannot be written (%s), so maps are computed when needed."
            log.warning(message, self.folder, error.strerror)

    def _paths(self, name: str) -> list[Path]:
        return [place / f"{name}.npz" for place in self._places]


def _shapes_of(arrays: Arrays) -> dict[str, tuple[int, ...]]:
    return {key: values.shape for key, values in arrays.items()}


def _encoded(arrays: Arrays) -> bytes:
    file = io.BytesIO()
    np.savez(file, allow_pickle=False, **arrays)
    return file.getvalue()


def traced(function: Callable[..., Any], *specs: Any) -> Any:
    """Compile a function for these inputs. TensorFlow would take a later run's for retracing."""
    return tf.function(function, autograph=False).get_concrete_function(*specs)


def _digest(function: tf.types.experimental.ConcreteFunction) -> str:
    """Digest the weights that a graph reads and its operations, whatever its layers are called."""
    digest = hashlib.sha256(ascii(sorted(function.structured_outputs)).encode())
    variables = {id(variable.handle): variable for variable in function.variables}
    for captured in function.captured_inputs:  # In the order of use, unlike `variables`.
        digest.update(variables.get(id(captured), captured).numpy().tobytes())
    for node in function.graph.as_graph_def().node:
        digest.update(node.op.encode())
        for key, value in sorted(node.attr.items()):
            if not key.startswith("_") and not value.HasField("func"):
                digest.update(value.SerializeToString(deterministic=True))
    return digest.hexdigest()[:24]
