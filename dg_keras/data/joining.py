"""Joining several data sets into one. Classes, domains and groups are matched by name."""

import os
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, combinations
from pathlib import Path

import numpy as np

from dg_keras.data.dataset import DomainDataset, Example, Problem, name_key
from dg_keras.data.io import layout
from dg_keras.errors import UserError


def join(
    datasets: Sequence[DomainDataset], given: Sequence[str]
) -> tuple[DomainDataset, dict[Example, str]]:
    """Join data sets, whose absolute paths or names are `given`.

    Each example gains the field `dataset`. Also returns what was put before each example's name
    to keep it distinct.
    """
    if len(datasets) == 1:
        return datasets[0], {}
    _require_joinable(datasets, given)
    paths = [Path(name) for name in given]
    names = [{e.name for e in chain(d.examples, *d.when_unseen.values())} for d in datasets]
    titles, clash = _titles(datasets, paths), len(set().union(*names)) < sum(map(len, names))
    parts = [
        _titled(dataset, title, prefix=f"{title}/" if clash else "")
        for dataset, title in zip(_with_named_splits(datasets, paths), titles, strict=True)
    ]
    notes = [note for part in parts for note in part.notes]
    if clash:
        notes.append("The data sets share image names, so each starts with its data set's name.")
    has_splits = any(part.has_splits for part in parts)
    for part in parts:
        if has_splits and not any(example.split for example in part.examples):
            notes.append(f"{part.name} brings no splits, so without --unseen all of it trains.")
    whole = DomainDataset(
        name="+".join(title.replace("/", "_") for title in titles),
        task=parts[0].task,
        examples=[example for part in parts for example in part.examples],
        problems=[*(p for part in parts for p in part.problems), *_unmatched_classes(parts)],
        notes=notes,
        split_scheme=next((part.split_scheme for part in parts if part.split_scheme), None),
        splits_per_domain=not has_splits and any(part.splits_per_domain for part in parts),
        when_unseen=_when_unseen(parts),
        whole_groups=any(part.whole_groups for part in parts),
        draws_scheme=any(part.draws_scheme for part in parts),
    )
    return whole, {e: f"{part.name}/" for part in parts for e in part.examples if clash}


def _require_joinable(datasets: Sequence[DomainDataset], given: Sequence[str]) -> None:
    described = [
        (name, _kind(dataset), set(map(_image, dataset.examples)))
        for name, dataset in zip(given, datasets, strict=True)
        if dataset.examples  # If its rows are all malformed, its problems say so.
    ]
    for (one, kind, images), (other, other_kind, other_images) in combinations(described, 2):
        if kind != other_kind:
            raise UserError(f"{one} ({kind}) and {other} ({other_kind}) cannot be joined.")
        if images == other_images:
            raise UserError(f"{one} and {other} hold the same images. Give it once.")


def _kind(dataset: DomainDataset) -> str:
    source = dataset.examples[0].source
    inputs = f"{source.size} features" if isinstance(source, np.ndarray) else "images"
    return f"{dataset.task}, on {inputs}"


def _image(example: Example) -> Hashable:
    source = example.source
    if isinstance(source, np.ndarray):
        return source.tobytes()
    return os.path.realpath(source) if isinstance(source, Path) else source


def _with_named_splits(
    datasets: Sequence[DomainDataset], paths: Sequence[Path]
) -> Sequence[DomainDataset]:
    """Take `train.csv` and `test.csv`, or the folders `train` and `valid`, for those splits."""
    splits = [layout.named_by_file(path, path.parent.parent)[1] for path in paths]
    if not all(splits) or not all(map(Path.is_absolute, paths)) or len(set(splits)) == 1:
        return datasets
    shared = Path(os.path.commonpath(paths)).name
    named = []
    for dataset, split in zip(datasets, splits, strict=True):
        misnamed = [domain for domain in dataset.domains if layout.split_of([domain]) == split]
        examples = [
            replace(e, split=e.split or split, domain=shared if e.domain in misnamed else e.domain)
            for e in dataset.examples
        ]
        named.append(replace(dataset, examples=examples))
    return named


def _titles(datasets: Sequence[DomainDataset], paths: Sequence[Path]) -> list[str]:
    """Give the data sets' names or, where two agree, as much of their paths' ends as differs."""
    choices = [[dataset.name for dataset in datasets]]
    parts = [path.as_posix().strip("/").split("/") for path in paths]
    for length in range(1, max(map(len, parts)) + 1):
        choices.append(["/".join(path[-length:]) for path in parts])
    numbered = [f"{name}_{number}" for number, name in enumerate(choices[0], start=1)]
    return next((titles for titles in choices if len(set(titles)) == len(paths)), numbered)


def _titled(dataset: DomainDataset, title: str, prefix: str) -> DomainDataset:
    def marked(examples: Sequence[Example]) -> list[Example]:
        return [
            replace(e, name=prefix + e.name, fields={"dataset": title, **e.fields})
            for e in examples
        ]

    when_unseen = {domain: marked(tests) for domain, tests in dataset.when_unseen.items()}
    return replace(dataset, name=title, examples=marked(dataset.examples), when_unseen=when_unseen)


def _when_unseen(datasets: Sequence[DomainDataset]) -> dict[str, list[Example]]:
    """Add to the test set that one data set keeps for a domain the others' images of it."""
    domains = {name_key(domain): domain for d in datasets for domain in d.when_unseen}
    tests: dict[str, list[Example]] = defaultdict(list)
    for dataset in datasets:
        rest = (e for e in dataset.examples if e.domain not in dataset.when_unseen)
        for example in chain(*dataset.when_unseen.values(), rest):
            if domain := domains.get(name_key(example.domain)):
                tests[domain].append(example)
    return dict(tests)


def _unmatched_classes(datasets: Sequence[DomainDataset]) -> Iterator[Problem]:
    """Report a data set that shares no class with the others."""
    labelled = [dataset for dataset in datasets if dataset.classes]
    for one in labelled:
        others = [name for other in labelled if other is not one for name in other.classes]
        if others and set(map(name_key, one.classes)).isdisjoint(map(name_key, others)):
            message = (
                f"classes are matched by name, and {one.name} (with {one.classes[0]!r}) shares "
                f"none with the other data (with {others[0]!r}). Give the same class the same "
                "name; if they do all differ, list the images in one annotation file"
            )
            # A classifier may gain classes from each. A detector would learn to miss the others'.
            has_boxes = any(example.box_labels for example in one.examples)
            unnamed = any(all(map(str.isdecimal, names)) for names in (one.classes, others))
            yield Problem("error" if unnamed or has_boxes else "warning", "", message)
            return
