"""Lists of `path label` lines, as PACS and DomainNet publish their splits.

Where labels and parent folders pair up, the folders name the classes; otherwise the numbers do. The
domain is the folder above the class, else the list's name, else the image's folder. The split is in
the list's name, else in the folders. Images lie beside the list or one folder up, directly or in
`images/` or `kfold/`.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from dg_keras.data.dataset import DomainDataset, Example, Problem, group_by
from dg_keras.data.io import layout, text_files, walking
from dg_keras.data.readers import manifest, parsing
from dg_keras.data.readers.annotation_files import AnnotatedPath
from dg_keras.errors import UserError

_LINE = re.compile(r"(?P<path>.*[^\s,;])[\s,;]+(?P<label>\d{1,9})(\.0*)?")
_VLCS_SPLIT = re.compile(r"(?<![^/])(train|crossval)/")


@dataclass(frozen=True, slots=True)
class _Entry:
    file: Path
    origin: str
    name: str
    label: int
    folders: list[str]  # Without `images`, `train` and their like.


def owns(file: Path) -> bool:
    # VOC's ImageSets has `name 1` lines too.
    if file.suffix.lower() != ".txt" or "imagesets" in map(str.casefold, file.parts[-3:]):
        return False
    lines = filter(None, map(_LINE.fullmatch, parsing.first_lines(file)))
    paths = (Path(layout.image_name(line["path"].strip('"'))) for line in lines)
    names_images = any(path.suffix.lower() in walking.IMAGE_SUFFIXES for path in paths)
    return names_images and not text_files.has_columns(file, manifest.REQUIRED)


def read(given: AnnotatedPath) -> DomainDataset:
    path = given.path
    root = path if path.is_dir() else path.parent
    problems: list[Problem] = []
    list_files = list(filter(owns, given.files))
    entries = [entry for file in list_files for entry in _entries(file, problems)]
    entries = _with_split_words_as_classes(entries)
    by_folder = _folders_are_classes(entries, problems)
    if not by_folder:
        _require_one_numbering(entries)
    named = layout.named_by_files(list_files, root)
    listed = {domain for domain, _ in named.values()}
    finders = {file: _finder(file, domain) for file, (domain, _) in named.items()}
    examples = []
    for entry in entries:
        domain, split = named[entry.file]
        if len(entry.folders) > 1:
            domain = entry.folders[-2]
        elif entry.folders and not by_folder and len(listed) == 1:
            domain = entry.folders[-1]
        label = entry.folders[-1] if by_folder else str(entry.label)
        origin = entry.origin
        with parsing.reporting(origin, problems):
            domain, source = domain or root.name, finders[entry.file].find(entry.name)
            examples.append(Example(entry.name, domain, source, label, split=split, origin=origin))
    examples = layout.skip_containers(examples, listed)
    problems += _ambiguous_domain(examples, listed)
    examples = layout.with_distinct_names(examples, root)
    dataset = DomainDataset(layout.dataset_name(path), "classification", examples, problems)
    if any(example.split for example in examples):
        return _with_whole_domains_apart(dataset)
    return replace(dataset, examples=[replace(e, split=_split_in_path(e)) for e in examples])


def _entries(file: Path, problems: list[Problem]) -> list[_Entry]:
    entries = []
    for index, (origin, line) in enumerate(parsing.read_lines(file)):
        if len(line) < 5000 and (match := _LINE.fullmatch(line)):
            name, label = layout.image_name(match["path"].strip('"')), int(match["label"])
            folders = layout.own_folders(name.split("/")[:-1])
            entries.append(_Entry(file, origin, name, label, folders))
        elif index > 0 or re.search(r"[./\\]\w", line):  # a first line with no path is a heading
            message = "not an image's path followed by its label, a whole number"
            problems.append(Problem("error", origin, message))
    return entries


def _with_split_words_as_classes(entries: list[_Entry]) -> list[_Entry]:
    """Keep a folder such as DomainNet's `train`, whose neighbours show it to be a class."""
    paths = [entry.name.split("/")[:-1] for entry in entries]
    with_classes = {tuple(path[:-1]) for path in paths if layout.own_folders(path[-1:])}
    kept = [
        replace(entry, folders=[*entry.folders, path[-1]])
        if layout.split_of(path[-1:]) and tuple(path[:-1]) in with_classes
        else entry
        for entry, path in zip(entries, paths, strict=True)
    ]
    return kept if kept != entries and _folders_are_classes(kept, []) else entries


def _folders_are_classes(entries: Sequence[_Entry], problems: list[Problem]) -> bool:
    """Say whether labels and parent folders pair up in each file, wherever its numbers start."""
    labels: dict[tuple[Path, str], int] = {}
    folders: dict[tuple[Path, int], str] = {}
    for entry in entries:
        if not entry.folders:
            return False
        folder = entry.folders[-1].casefold()
        label = labels.setdefault((entry.file, folder), entry.label)
        if label != entry.label or folders.setdefault((entry.file, label), folder) != folder:
            if len(entry.folders) > 1:
                message = "labels do not follow the folders here, so classes are named by number"
                problems.append(Problem("warning", entry.origin, message))
            return False
    return True


def _require_one_numbering(entries: Sequence[_Entry]) -> None:
    by_file = group_by(sorted(entries, key=lambda entry: entry.label), lambda entry: entry.file)
    spans = {(own[0].label, own[-1].label): file for file, own in by_file.items()}
    for (low, high), file in spans.items():
        if low == 0 < high and (other := spans.get((1, high + 1))):
            raise UserError(
                f"Labels run from 0 to {high} in {file}, but from 1 to {high + 1} in {other}. "
                "Number them alike, or keep each class in a folder of its own."
            )


def _finder(file: Path, domain: str) -> walking.ImageFinder:
    """Look for a list's images beside it, and beside its folder."""
    bases = [file.parent, file.parent.parent]
    parents = [base / name for base in bases for name in ("", "images", "kfold")]
    folders = [*(parent / domain for parent in parents if domain), *parents]
    # The finder says that a missing image should be in the last folder.
    likeliest = [base / "kfold" for base in bases] + [file.parent / "images", file.parent]
    folders.append(next(folder for folder in likeliest if folder.is_dir()))
    return walking.ImageFinder([folder for folder in folders if folder.is_dir()])


def _ambiguous_domain(examples: Sequence[Example], listed: set[str]) -> list[Problem]:
    """Warn of `east/2023/cat` in `east.txt` and `west/2023/cat` in `west.txt`: which is meant?"""
    above: dict[str, set[str]] = defaultdict(set)
    for example in examples:
        if example.domain not in listed:
            above[example.domain] |= listed.intersection(example.name.split("/"))
    for domain, names in above.items():
        if len(names) > 1:
            message = (
                f"the folder {domain!r} is read as a domain, though the lists are named after "
                f"{min(names)!r} and {max(names)!r} above it; for those, pass --domain_pattern"
            )
            return [Problem("warning", "", message)]
    return []


def _split_in_path(example: Example) -> str | None:
    folders = example.name.split("/")[:-1]
    return layout.split_of(folders[:-1] if folders[-1:] == [example.label] else folders)


def _with_whole_domains_apart(dataset: DomainDataset) -> DomainDataset:
    """Keep `test` lists that repeat a whole domain, as PACS's do, for when that is unseen."""
    sources = [example for example in dataset.examples if example.split != "test"]
    tests = [example for example in dataset.examples if example.split == "test"]
    trained = {example.domain for example in sources if example.split == "train"}
    if not trained or any(e.split == "val" and e.domain not in trained for e in sources):
        return dataset
    source_names = {example.name for example in sources}
    # VLCS has a copy of each image of `train` and `crossval` in `full`.
    source_names |= {_VLCS_SPLIT.sub("full/", name, count=1) for name in source_names}
    repeated = sum(example.name in source_names for example in tests)
    if tests and 2 * repeated <= len(tests):
        return dataset
    when_unseen: dict[str, list[Example]] = defaultdict(list)
    for example in tests:
        kept = when_unseen[example.domain] if example.domain in trained else sources
        kept.append(replace(example, split=None))
    return replace(dataset, examples=sources, splits_per_domain=True, when_unseen=dict(when_unseen))
