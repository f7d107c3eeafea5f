"""A run's view of its data: split, checked and fingerprinted. Needs no TensorFlow."""

import hashlib
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from dg_keras.config import user_code
from dg_keras.config.keys import Config
from dg_keras.data.dataset import (
    RUN_BEGUN,
    DomainDataset,
    Example,
    Problem,
    group_by,
    raise_for_errors,
)
from dg_keras.data.io import layout
from dg_keras.data.io.bands import BandChoice
from dg_keras.data.io.image_facts import Facts, ImageFacts, facts_in
from dg_keras.data.loading import load_dataset
from dg_keras.data.splits.copies import copies_in
from dg_keras.data.splits.splitting import Splits, split_dataset
from dg_keras.errors import UserError, counted, unknown

log = logging.getLogger(__name__)
WARNINGS_SHOWN = 10
MOST_SAMPLED = 100
_PARTICULARS = re.compile(r"""'[^']*'|\([^)]*\)|(?<!\S)\S*[\d/.]\S*""")
"""The names, files and numbers in a message."""
PROVENANCE_KEYS = ("side_csv", "domain_pattern", "domain_field", "group_pattern", "group_field")
SOURCE_KEYS = {"dataset", "data_dir", "split_scheme", "columns", "bands", "value_range"}
SOURCE_KEYS |= {*PROVENANCE_KEYS}
"""The config keys that decide how the data is read."""
DATA_KEYS = {*SOURCE_KEYS, "unseen", "val_domains"}


@dataclass
class LoadedData:
    """The data that the runs of one process share, so that a sweep reads it once.

    It holds one data set at a time, so it does not grow with the number of runs.
    """

    feature_rows: dict[str, dict[str, np.ndarray]] = field(default_factory=dict)
    """Frozen backbones' features, by cache entry and then by image digest."""
    _latest: tuple[object, DomainDataset] | None = None

    def dataset(self, config: Config) -> DomainDataset:
        if self._latest is None or self._latest[0] != source_of(config):
            self._latest = (source_of(config), dataset_of(config))
        return self._latest[1]

    def facts(self, config: Config) -> Facts:
        return facts_in(self.dataset(config))


def source_of(config: Config) -> dict[str, Any]:
    """Give the arguments of `read_data` that a config holds."""
    source = config.model_dump(include=SOURCE_KEYS)
    if layout.split_of([*config.unseen, *config.val_domains]):  # As in `--unseen test`.
        source["splits_as_domains"] = True
    return source


def data_files(config: Config) -> list[Path]:
    """List the data's files and folders as a config names them. They may have gone since."""
    return [Path(name) for name in (*config.sources, config.side_csv) if name]


def dataset_of(config: Config, *, download: bool = True) -> DomainDataset:
    arguments = source_of(config)
    arguments["dataset"] = [user_code.value_of(source) for source in config.sources]
    return read_data(**arguments, download=download)


def as_trained_on(dataset: DomainDataset) -> DomainDataset:
    """Drop the doubts about a begun run's own data. Its fingerprint holds it to one reading."""
    problems = [problem for problem in dataset.problems if problem.unless != RUN_BEGUN]
    return replace(dataset, problems=problems) if len(problems) < len(dataset.problems) else dataset


def read_data(
    *, bands: tuple[int, ...], value_range: tuple[float, ...], **arguments: Any
) -> DomainDataset:
    """Call `load_dataset`, and have its images read with these bands and values."""
    return BandChoice(bands, value_range).on_dataset(load_dataset(**arguments))


def split_as_configured(
    dataset: DomainDataset, config: Config, *, opens_images: bool = True
) -> Splits:
    """Divide the data as a run does. Only `train` and `val` depend on `opens_images`."""
    if not dataset.examples:
        raise_for_errors(dataset.name, dataset.problems)
        raise UserError(f"{dataset.name} holds no examples. `dg-keras check` says why.")
    divides_test = dataset.draws_scheme or config.oracle  # Its copies then decide the test too.
    needs_copies = divides_test or (opens_images and config.split_rule > 1)
    try:
        return split_dataset(
            dataset,
            unseen=config.unseen,
            val_domains=config.val_domains,
            seed=config.seed,
            val_fraction=config.val_fraction,
            copies=copies_in(dataset) if needs_copies else None,
            rule=config.split_rule,
            oracle=config.oracle,
        )
    except UserError:  # The errors may be why a domain is unknown.
        raise_for_errors(dataset.name, dataset.problems)
        raise


def parts_to_score(
    dataset: DomainDataset, config: Config, split: str | None
) -> tuple[Splits | None, dict[str, Sequence[Example]]]:
    """Choose the named split, or all but `train`. Data that nothing divides is one test split."""
    raise_for_errors(dataset.name, dataset.problems)
    wanted = split and split.casefold()
    splits = None
    parts: dict[str, Sequence[Example]] = {"test": dataset.examples}
    if config.unseen or dataset.has_splits or dataset.draws_scheme:
        splits = split_as_configured(dataset, config, opens_images=wanted in (None, "train", "val"))
        parts = {name: part for name, part in splits.parts.items() if part}
    if wanted is not None:
        if wanted not in parts:
            raise unknown("split", str(split), parts)
        return splits, {wanted: parts[wanted]}
    if parts.keys() == {"train"}:
        raise UserError("There is no split but train to score. For that one, add --split train.")
    return splits, {name: part for name, part in parts.items() if name != "train"}


def training_sample(config: Config) -> Sequence[Example]:
    """Give some of a run's training examples, or none if its data is gone."""
    try:
        dataset = dataset_of(config, download=False)
        train = split_as_configured(dataset, config, opens_images=False).parts["train"]
    except Exception:  # A user's own reader may raise anything.
        return []
    return train[:: len(train) // MOST_SAMPLED + 1]


def log_notes(notes: Sequence[str]) -> None:
    for note in notes:
        log.info("%s", note)


def log_warnings(problems: Sequence[Problem]) -> None:
    """Show one problem of each kind, so that many of one kind cannot hide another."""
    by_kind = group_by(problems, lambda each: tuple(_PARTICULARS.sub("", each.message).split()))
    kinds = list(by_kind.values())
    for first, *alike in kinds[:WARNINGS_SHOWN]:
        log.warning("Warning: %s%s", first, f" (and {len(alike):,} like it)" if alike else "")
    if more := sum(map(len, kinds[WARNINGS_SHOWN:])):
        log.warning("And %s: `dg-keras check` lists them all.", counted(more, "more warning"))


def fingerprint(splits: Splits, facts: Mapping[Example, ImageFacts]) -> str:
    """Digest every example's content, labels and split, in order, wherever its file lies."""
    return _digest(splits.parts, facts)


def data_digest(dataset: DomainDataset, facts: Mapping[Example, ImageFacts]) -> str:
    """Digest the data as it was read. Unlike `fingerprint`, it is alike for every seed and fold."""
    parts = {f"unseen {domain}": [*examples] for domain, examples in dataset.when_unseen.items()}
    for example in dataset.examples:
        parts.setdefault(f"own {example.split}", []).append(example)
    return _digest(parts, facts)


def _digest(parts: Mapping[str, list[Example]], facts: Mapping[Example, ImageFacts]) -> str:
    summary = hashlib.sha256()
    for split, examples in parts.items():
        for example in examples:
            digest = facts[example].digest if example in facts else None
            row = (split, example.name, example.domain, *example.class_names, digest or "")
            summary.update("\0".join(row).encode("utf-8", "backslashreplace") + b"\n")
            for numbers in (example.marks, example.source):
                if isinstance(numbers, np.ndarray):
                    summary.update(numbers.astype("<f8").tobytes())
    return summary.hexdigest()
