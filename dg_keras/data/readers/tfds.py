"""`tfds:NAME[/CONFIG][@FEATURE]`: a data set that TensorFlow Datasets has prepared on this disk.

It needs an `image` feature, and `label` or `objects` with `bbox`. Nothing is downloaded. Its images
are unpacked into the cache once, since training reads them in any order.
"""

import hashlib
import importlib
import json
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from dg_keras import files
from dg_keras.data.dataset import DomainDataset, Example, Problem, TaskName
from dg_keras.data.io import archives, images, layout, text_files, walking
from dg_keras.data.readers import parsing
from dg_keras.data.readers.parsing import Record
from dg_keras.errors import UserError, unknown

PREFIX = "tfds:"
_SPEC = re.compile(r"(?P<name>\w+)(/(?P<config>\w[\w.-]*))?(@(?P<feature>[\w/-]+))?")
_INFO = "dataset_info.json"
_INDEX = "index-1.json"


def load(spec: str, data_dir: Path) -> DomainDataset:
    """Read a prepared data set. The domain is the feature after `@`, `domain`, or the config."""
    parsed = _SPEC.fullmatch(spec)
    if not parsed:
        raise UserError(f"tfds:{spec} is not of the form tfds:NAME[/CONFIG][@FEATURE].")
    name, feature, examples = parsed["name"], parsed["feature"], []
    problems: list[Problem] = []
    task: TaskName = "classification"
    for config, prepared in _prepared(name, parsed["config"], data_dir).items():
        folder = _unpacked(prepared)
        unlabelled = []
        for record in json.loads((folder / _INDEX).read_text(encoding="utf-8")):
            image, values = folder / record["name"], record["values"]
            if not (domain := values.get(feature) if feature else values.get("domain", config)):
                raise UserError(
                    f"tfds:{spec} gives no domain for some images. Name the feature that holds "
                    f"it, as tfds:NAME@FEATURE. Choose from: {', '.join(sorted(values))}."
                )
            origin = f"{prepared}, {record['name']}"
            with parsing.reporting(origin, problems):
                path = f"{config}/{record['name']}".lstrip("/")
                split = layout.split_name(record["split"])
                example = Example(path, domain, image, split=split, origin=origin)
                if "boxes" in record:
                    task = "detection"
                    boxes, labels = text_files.box_array(record["boxes"]), record["box_labels"]
                    examples.append(replace(example, boxes=boxes, box_labels=tuple(labels)))
                elif values.get("label") is None:
                    unlabelled.append(image)
                else:
                    examples.append(replace(example, label=values["label"]))
        problems += parsing.counted_warnings(unlabelled, "an image without a label is left out")
    return DomainDataset(name, task, examples, problems)


def _prepared(name: str, config: str | None, data_dir: Path) -> dict[str, Path]:
    """Find the newest version of each config. A data set without configs has the config ""."""
    default = Path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets").expanduser()
    for folder in (data_dir / name, default / name):
        found = {}
        infos = [*folder.glob(f"[0-9]*/{_INFO}"), *folder.glob(f"*/[0-9]*/{_INFO}")]
        versions = [info.parent for info in infos if re.fullmatch(r"[\d.]+", info.parent.name)]
        for version in sorted(versions, key=lambda v: [int(n) for n in re.findall(r"\d+", v.name)]):
            found["" if version.parent == folder else version.parent.name] = version
        if found and config and config not in found:
            raise unknown(f"prepared config of {name}", config, found)
        if found:
            return {config: found[config]} if config else dict(sorted(found.items()))
    raise UserError(
        f"tfds:{name} is not prepared in {data_dir} or {default}. Nothing is downloaded for you: "
        f"run `tfds build {name}` first, or pass its folder's parent as --data_dir."
    )


def _unpacked(prepared: Path) -> Path:
    state = [(str(f), f.stat().st_size, f.stat().st_mtime_ns) for f in walking.files_in(prepared)]
    folder = files.cache_dir() / "tfds" / hashlib.sha256(repr(state).encode()).hexdigest()[:16]
    if not (folder / _INDEX).is_file():
        with files.atomic(folder) as staged:
            staged.mkdir()
            records = list(_unpack(prepared, staged))
            (staged / _INDEX).write_text(json.dumps(records), encoding="utf-8")
    return folder


def import_offline() -> Any:
    """Import tfds with its look-ups of Google Cloud storage and the metadata server turned off."""
    os.environ["NO_GCE_CHECK"] = "true"
    import tensorflow_datasets
    from tensorflow_datasets.core.utils import gcs_utils

    gcs_utils._is_gcs_disabled = True
    return tensorflow_datasets


def _unpack(prepared: Path, folder: Path) -> Iterator[Record]:
    """Write each image under `folder` as it is stored, and yield what is known of it."""
    tfds = import_offline()
    from unittest import mock

    import tensorflow as tf
    from tensorflow_datasets.core.features import feature

    try:
        # tfds imports whatever module the files name for a feature, at any depth.
        with mock.patch.object(feature, "importlib", SimpleNamespace(import_module=_trusted)):
            builder = tfds.builder_from_directory(prepared)  # Unlike `load`, it asks no registry.
        features = dict(builder.info.features.items())
        if not isinstance(features.get("image"), tfds.features.Image):
            raise UserError("it has no image feature called 'image'.")
        objects = features.get("objects", {})
        if "bbox" not in objects and "label" not in features:
            raise UserError("it has neither 'label' nor 'objects' with 'bbox'.")
        for split in sorted(builder.info.splits):
            archives.path_inside(folder, split).mkdir()
            stored = builder.as_dataset(split, decoders={"image": tfds.decode.SkipDecoding()})
            for index, example in enumerate(tfds.as_numpy(stored)):
                name = f"{split}/{index}"
                (folder / name).write_bytes(example.pop("image"))
                record = {"name": name, "split": split, "values": dict(_scalars(example, features))}
                if "bbox" in objects:
                    record |= _boxes(example["objects"], objects, folder / name)
                yield record
    except (tf.errors.OpError, ValueError, NotImplementedError, FileNotFoundError) as error:
        raise UserError(f"{prepared} cannot be read by tfds: {error}") from None


def _trusted(name: str) -> ModuleType:
    if name not in sys.modules and not name.startswith("tensorflow_datasets."):
        raise UserError(
            f"it asks for the Python module {name}, which is not TensorFlow Datasets' own. "
            "If you trust it, import it in Python before you load the data."
        )
    return importlib.import_module(name)


def _boxes(objects: Record, features: Any, image: Path) -> Record:
    """Convert tfds's boxes, which are fractions in the order y1 x1 y2 x2, to pixels."""
    sides = np.tile(images.upright_size(image), 2).astype(float)
    corners = objects["bbox"][:, [1, 0, 3, 2]] * sides
    names = [layout.DEFAULT_CLASS] * len(corners)
    if "label" in objects:
        names = [_as_name(n, features["label"]) or layout.DEFAULT_CLASS for n in objects["label"]]
    return {"boxes": corners.round(2).tolist(), "box_labels": names}


def _scalars(example: Record, features: Any, prefix: str = "") -> Iterator[tuple[str, str | None]]:
    for key, value in example.items():
        if isinstance(value, dict):
            yield from _scalars(value, features[key], f"{prefix}{key}/")
        elif isinstance(value, bytes | np.generic):
            yield prefix + key, _as_name(value, features[key])


def _as_name(value: Any, feature: Any) -> str | None:
    """Turn a value into text, or into None for the -1 that marks a withheld label."""
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if hasattr(feature, "int2str"):
        return feature.int2str(int(value)) if value >= 0 else None
    return str(value)
