"""Ready-made features, in the HDF5 files that come with the MLDG authors' code.

Each holds `images` (N × D) and `labels` (N). A source domain trains on `DOMAIN_train_features.hdf5`
and validates on `DOMAIN_val_features.hdf5`, if it has both. An unseen one is tested on
`DOMAIN_features.hdf5`.
"""

import re
from collections import defaultdict
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np

from dg_keras.data.dataset import DomainDataset, Example, Problem
from dg_keras.data.io import layout, limits, walking
from dg_keras.errors import UserError

PACS_DOMAINS = ("art_painting", "cartoon", "photo", "sketch")
PACS_CLASSES = ("dog", "elephant", "giraffe", "guitar", "horse", "house", "person")
"""PACS's classes, in the order in which its files number them."""
_FILE_NAME = re.compile(r"(?P<domain>.+?)(_(?P<part>train|val|test))?_features\.(hdf5|h5)", re.I)


def recognises(path: Path) -> bool:
    files = walking.files_in(path) if path.is_dir() else [path]
    return any(_FILE_NAME.fullmatch(file.name) for file in files)


def read(path: Path) -> DomainDataset:
    if not path.is_dir():
        raise UserError(f"{path} holds one domain. Give the folder that holds them all.")
    files: dict[str, dict[str, Path]] = defaultdict(dict)
    for file in walking.files_in(path):
        if match := _FILE_NAME.fullmatch(file.name):
            # PACS tests on a whole domain, so "test" is another name for that file.
            part = (match["part"] or "test").lower().replace("test", "whole")
            if (other := files[match["domain"]].setdefault(part, file)) != file:
                raise UserError(f"{other} and {file.name} claim the same examples. Remove one.")
    class_names = dict(enumerate(PACS_CLASSES)) if files.keys() <= set(PACS_DOMAINS) else {}
    examples: list[Example] = []
    problems: list[Problem] = []
    when_unseen = {}
    for domain, by_part in files.items():
        parts = {p: _read_file(f, domain, p, class_names, problems) for p, f in by_part.items()}
        whole = parts.pop("whole", None)
        if "train" in parts and "val" in parts:
            examples += [replace(e, split=part) for part in ("train", "val") for e in parts[part]]
            if whole is not None:
                when_unseen[domain] = whole
        else:
            examples += next(iter(parts.values())) if whole is None else whole
    vectors = (example.source for example in chain(examples, *when_unseen.values()))
    widths = {vector.size for vector in vectors if isinstance(vector, np.ndarray)}
    if len(widths) > 1:
        raise UserError(f"{path}: the files' features differ in length: {sorted(widths)}.")
    dataset = DomainDataset(layout.dataset_name(path), "classification", examples, problems)
    return replace(dataset, splits_per_domain=True, when_unseen=when_unseen)


def _read_file(
    file: Path, domain: str, part: str, class_names: dict[int, str], problems: list[Problem]
) -> list[Example]:
    features, labels = _arrays(file)
    if class_names and not set(labels.tolist()) <= set(class_names):
        raise UserError(f"{file}: PACS's labels must run from 0 to {len(class_names) - 1}.")
    examples = []
    for index, (vector, label) in enumerate(zip(features, labels.tolist(), strict=True)):
        origin = f"{file}, row {index}"
        if np.isfinite(vector).all():
            name, label = f"{domain}/{part}/{index}", class_names.get(label, str(label))
            examples.append(Example(name, domain, vector, label=label, origin=origin))
        else:
            problems.append(Problem("error", origin, "the features hold NaN or infinity"))
    return examples


def _arrays(file: Path) -> tuple[np.ndarray, np.ndarray]:
    import h5py

    wanted = "'images' (N x D numbers) and 'labels' (N whole numbers)"
    try:
        with h5py.File(file, "r") as content:
            images, labels = arrays = content.get("images"), content.get("labels")
            if not all(isinstance(a, h5py.Dataset) and a.dtype.kind in "fiu" for a in arrays):
                raise UserError(f"{file} must hold {wanted}.")
            if images.ndim != 2 or labels.size != len(images):
                raise UserError(f"{file} holds {images.shape} and {labels.shape}, not {wanted}.")
            if images.nbytes > limits.MAX_FEATURE_BYTES:
                raise UserError(f"{file} is over the limit of {limits.MAX_FEATURE_BYTES:,} bytes.")
            features, numbers = images[...].astype(np.float32), labels[...].reshape(-1)
    except OSError as error:
        raise UserError(f"{file} cannot be read as HDF5: {error}") from None
    if not (np.isfinite(numbers) & (numbers == np.round(numbers))).all():
        raise UserError(f"{file} must hold {wanted}.")
    return features, numbers.astype(np.int64)
