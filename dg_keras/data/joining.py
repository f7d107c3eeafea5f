"""Several data sets as one. Classes, domains and groups are matched by name."""

import os
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, combinations
from pathlib import Path

import numpy as np

from dg_keras.data.dataset import DomainDataset, Example, Problem, name_key
from dg_keras.data.io import layout
from dg_keras.errors import UserError

FIELD = "dataset"
"""The field that says which data set an image came from."""


@dataclass(frozen=True)
class GivenDataset:
    dataset: DomainDataset
    given: str
    """What the user called it: its absolute path, or a name."""


def join(parts: Sequence[GivenDataset]) -> tuple[DomainDataset, dict[Example, str]]:
    """The whole, and what was put before each example's name to keep it distinct."""
    if len(parts) == 1:
        return parts[0].dataset, {}
    _require_joinable(parts)
    parts = _with_named_splits(parts)
    titles = _titles(parts)
    clash = _names_clash(parts)
    datasets = []
    prefixes: dict[Example, str] = {}
    for part, title in zip(parts, titles, strict=True):
        prefix = f"{title}/" if clash else ""
        datasets.append(_marked(part.dataset, title, prefix))
        prefixes |= dict.fromkeys(datasets[-1].examples, prefix)
    notes = [note for dataset in datasets for note in dataset.notes]
    if clash:
        notes.append("The data sets share names of images, so each name starts with its own's.")
    has_splits = any(dataset.has_splits for dataset in datasets)
    if has_splits:
        notes += [
            f"{dataset.name} brings no splits, so without --unseen all of it is for training."
            for dataset in datasets
            if not any(example.split for example in dataset.examples)
        ]
    whole = DomainDataset(
        "+".join(title.replace("/", "_") for title in titles),
        datasets[0].task,
        [example for dataset in datasets for example in dataset.examples],
        [*(p for dataset in datasets for p in dataset.problems), *_unmatched_classes(datasets)],
        notes,
        split_scheme=next(filter(None, (dataset.split_scheme for dataset in datasets)), None),
        splits_per_domain=not has_splits and any(d.splits_per_domain for d in datasets),
        when_unseen=_when_unseen(datasets),
        whole_groups=any(dataset.whole_groups for dataset in datasets),
        draws_scheme=any(dataset.draws_scheme for dataset in datasets),
    )
    return whole, prefixes


def _require_joinable(parts: Sequence[GivenDataset]) -> None:
    described = [(part, _kind(part.dataset), _images(part.dataset)) for part in parts]
    for (one, kind, images), (other, other_kind, other_images) in combinations(described, 2):
        if not (images and other_images):
            continue  # Its rows are all malformed, which its problems say.
        if kind != other_kind:
            raise UserError(
                f"{one.given} ({kind}) and {other.given} ({other_kind}) cannot be joined."
            )
        if images == other_images:
            raise UserError(f"{one.given} and {other.given} hold the same images. Give it once.")


def _kind(dataset: DomainDataset) -> str:
    vectors = [e.source for e in dataset.examples[:1] if isinstance(e.source, np.ndarray)]
    return f"{dataset.task}, on {f'{vectors[0].size} features' if vectors else 'images'}"


def _images(dataset: DomainDataset) -> set[Hashable]:
    return set(map(_image, dataset.examples))


def _image(example: Example) -> Hashable:
    source = example.source
    if isinstance(source, np.ndarray):
        return source.tobytes()
    return os.path.realpath(source) if isinstance(source, Path) else source


def _with_named_splits(parts: Sequence[GivenDataset]) -> Sequence[GivenDataset]:
    """`train.csv` and `test.csv`, or the folders `train` and `valid`, are those splits."""
    paths = [Path(part.given) for part in parts]
    splits = [layout.named_by_file(path, path.parent.parent)[1] for path in paths]
    if not all(splits) or not all(map(Path.is_absolute, paths)) or len(set(splits)) == 1:
        return parts
    shared = Path(os.path.commonpath(paths)).name
    named = []
    for part, split in zip(parts, splits, strict=True):
        own = [domain for domain in part.dataset.domains if layout.split_of([domain]) == split]
        examples = [
            replace(e, split=e.split or split, domain=shared if e.domain in own else e.domain)
            for e in part.dataset.examples
        ]
        named.append(GivenDataset(replace(part.dataset, examples=examples), part.given))
    return named


def _titles(parts: Sequence[GivenDataset]) -> list[str]:
    """The data sets' names or, where two agree, as much of their paths' ends as differs."""
    choices = [[part.dataset.name for part in parts]]
    paths = [Path(part.given).as_posix().strip("/").split("/") for part in parts]
    for length in range(1, max(map(len, paths)) + 1):
        choices.append(["/".join(path[-length:]) for path in paths])
    numbered = [f"{name}_{number}" for number, name in enumerate(choices[0], start=1)]
    return next((titles for titles in choices if len(set(titles)) == len(parts)), numbered)


def _names_clash(parts: Sequence[GivenDataset]) -> bool:
    names = [
        {example.name for example in chain(p.dataset.examples, *p.dataset.when_unseen.values())}
        for p in parts
    ]
    return len(set().union(*names)) < sum(map(len, names))


def _marked(dataset: DomainDataset, title: str, prefix: str) -> DomainDataset:
    def mark(examples: Sequence[Example]) -> list[Example]:
        return [
            replace(e, name=prefix + e.name, fields={FIELD: title, **e.fields}) for e in examples
        ]

    when_unseen = {domain: mark(tests) for domain, tests in dataset.when_unseen.items()}
    return replace(dataset, name=title, examples=mark(dataset.examples), when_unseen=when_unseen)


def _when_unseen(datasets: Sequence[DomainDataset]) -> dict[str, list[Example]]:
    """A test set that one keeps for a domain does not displace the others' images of it."""
    spelt = {name_key(domain): domain for d in datasets for domain in d.when_unseen}
    tests: dict[str, list[Example]] = defaultdict(list)
    for dataset in datasets:
        rest = (e for e in dataset.examples if e.domain not in dataset.when_unseen)
        for example in chain(*dataset.when_unseen.values(), rest):
            if domain := spelt.get(name_key(example.domain)):
                tests[domain].append(example)
    return dict(tests)


def _unmatched_classes(datasets: Sequence[DomainDataset]) -> Iterator[Problem]:
    """A classifier may gain classes from each. A detector would learn to miss the others'."""
    labelled = [dataset for dataset in datasets if dataset.classes]
    for one in labelled:
        others = [name for other in labelled if other is not one for name in other.classes]
        if others and set(map(name_key, one.classes)).isdisjoint(map(name_key, others)):
            message = (
                f"classes are matched by name, and {one.name} (with {one.classes[0]!r}) shares "
                f"none with the other data (with {others[0]!r}). Give the same class the same "
                "name; if they do all differ, list the images in one annotation file"
            )
            has_boxes = any(example.box_labels for example in one.examples)
            unnamed = any(all(map(str.isdecimal, names)) for names in (one.classes, others))
            yield Problem("error" if unnamed or has_boxes else "warning", "", message)
            return
