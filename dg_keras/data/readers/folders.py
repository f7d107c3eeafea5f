"""A folder for each class: `class/image`, perhaps under domains, as DomainBed has it, or splits.

A level of folders, at any depth, gives the splits if every name on it is a split's. Classes that
are named as dates or batches are an error, unless their names begin with `class`. So are files
that label the images otherwise than their folders do.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from dg_keras.data.dataset import DomainDataset, Example, Problem, group_by, is_widespread
from dg_keras.data.domains.side_table import IMAGE_COLUMNS
from dg_keras.data.io import layout, sheets, text_files, walking
from dg_keras.data.readers import columns, parsing
from dg_keras.errors import UserError, counted

Folders = tuple[str, ...]
_YEAR, _MONTH, _DAY = r"(19|20)\d\d", r"(0[1-9]|1[0-2])", r"(0[1-9]|[12]\d|3[01])"
_MONTH_NAME = (
    r"(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?"
    r"|oct(ober)?|nov(ember)?|dec(ember)?)"
)
# These match names in lower case, with spaces for their punctuation.
_DATES = [
    rf"(?<!\d){_YEAR}({_MONTH}{_DAY}| {_MONTH}(?!\d)| \d\d? \d)",
    rf"(?<!\d)\d\d? \d\d? {_YEAR}",
    rf"^({_YEAR}|\d\d{_MONTH}{_DAY}|{_DAY}{_DAY}{_YEAR}|\d\d \d\d \d\d)$",
    rf"^({_MONTH} {_DAY}|{_DAY} {_MONTH}|[\d ]*{_MONTH_NAME}[\d ]*)$",
]
_BATCHES = [
    r"^(shard|batch|part|chunk|fold|folder|set|day|week|visit|session|flight|mission) ?\d[\d ]*$",
    r"^(run|plot|cam|camera|card|video|clip|seq|sequence) ?\d[\d ]*$",
    r"^(site|field|farm|block|location|station|patient|slide) ?\d[\d ]*$",
    r"^\d{3} ?(media|gopro|canon|nikon|apple|andro|msdcf|olymp|pana|fuji|reco?nx|ek113)$",
]
_STAGES = [r"^(day|week|part) ?\d+$"]
"""Batches that are classes, such as ages, if several domains or splits share each of them."""
_UNSORTED = [r"^(test(ing)?|val(idation)?|unlabell?ed|unsorted) ?\d*$"]
_FLAT_NOTE = "No annotations were found, so each folder is read as a class."
REMEDY = (
    "To use them, give a table's file as --dataset or its column as --columns label=NAME, and "
    "convert any other format. If the folders are the classes, move the labels out of the data"
)
_TEXTS = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson", ".geojson", ".xml", ".yaml", ".yml")
_UNREADABLE = (".mat", ".pkl", ".tfrecord")
_PACKED_TABLES = (".parquet", *sheets.WORKBOOK_SUFFIXES)
_LABEL_WORD = re.compile(r"annotation|label|ground_?truth|boxes|bbox|manifest", re.I)
_LABEL_KEY = re.compile(
    r"""["'<](b?box(es)?|bndbox|bounding_?box|objects?|annotations?|regions|shapes|detections"""
    r"""|labels?|class(es|_?name|_?title)?|categor(y|ies)|species)(["']\s*:|[\s>])""",
    re.I,
)
_VALUE = re.compile(r"""\s*["']?([^"'<,}\n]*)""")
_BOX_LINE = re.compile(r"^\S*([ \t,]+-?[\d.]+){4,}", re.M)
_IMAGE_NAME = re.compile(
    rf"""[^\s"'<>,;/\\]{{1,200}}(?:{"|".join(map(re.escape, walking.IMAGE_SUFFIXES))})\b""", re.I
)
_FolderClasses = dict[str, set[str | None]]
"""The classes that the folders give to the images whose paths have each ending."""


class _Place(NamedTuple):
    domain: str | None
    label: str
    split: str | None


def read(
    folder: Path, *, splits_as_domains: bool = False, classes_alone: bool = False
) -> DomainDataset:
    """Read a folder's images.

    Args:
        folder: the data set's.
        splits_as_domains: whether `train/cat/a.jpg` is in a domain.
        classes_alone: whether `cat/a.jpg` may be in a class. Beside annotations, it is in a domain.
    """
    images = {path: layout.folders_of(path, folder) for path in walking.image_files(folder)}
    places = _places(set(images.values()))
    if splits_as_domains:
        places |= {f: _Place(f[0], f[1], None) for f in places if len(f) == 2}
    flat = [folders for folders in images.values() if len(folders) == 1]
    placed = sum(folders in places for folders in images.values())
    is_flat = classes_alone and sum(bool(layout.own_folders(f)) for f in flat) > placed
    split = layout.split_of([folder.name])  # One split may be given alone.
    if is_flat or (split and not places):
        places = {folders: _Place(None, folders[0], split) for folders in flat}
    # With a level too many, an image's class would pass for a domain. The majority shows which.
    kinds = Counter(bool(places[f].domain) for f in images.values() if f in places)
    has_domains = kinds[True] >= kinds[False]
    expected = "class/image" if is_flat else f"{'domain' if has_domains else 'split'}/class/image"
    divided = {place.domain for place in places.values() if place.split == "train"}
    examples, problems, copies = [], [], []
    for path, folders in images.items():
        place = places.get(folders)
        if place is None or bool(place.domain) != has_domains:
            message = f"this image is not at {expected}; move it there, or out of the data"
            problems.append(Problem("error", str(path), message))
        elif place.domain in divided and not place.split:
            copies.append(path)  # VLCS's `full` is its `train` and `crossval` again.
        else:
            name = layout.image_name("/".join([*folders, path.name]))
            domain = place.domain or folder.name
            origin, split = str(path), place.split
            examples.append(Example(name, domain, path, place.label, split=split, origin=origin))
    if not examples:
        found = f"{problems[0].origin} is at another depth" if problems else "it has no images"
        raise UserError(
            f"{folder} holds no annotations in a known format, "
            f"and no images as class/image or domain/class/image: {found}."
        )
    problems += parsing.counted_warnings(copies, "an image beside its domain's splits is left out")
    name, has_splits = layout.dataset_name(folder), any(example.split for example in examples)
    dataset = DomainDataset(name, "classification", examples, whole_groups=has_splits)
    problems += _names_that_are_no_labels(folder, dataset)
    if not splits_as_domains:
        problems += _domains_like_splits(folder, dataset.domains)
    if is_flat and not split:
        return replace(dataset, problems=[*problems, *_among_classes(dataset)], notes=[_FLAT_NOTE])
    return replace(dataset, problems=problems)


def _among_classes(dataset: DomainDataset) -> Iterator[Problem]:
    """Report `images` beside `masks`, or `test` beside `cat`, which only pass for class/image."""
    for label, (first, *_) in group_by(dataset.examples, lambda e: str(e.label)).items():
        if _matching(_UNSORTED, [label]) or not layout.without_containers([label]):
            message = (
                f"the folder {label!r} would be read as a class, since no labels in a known "
                "format were found. Add annotations, or keep only a folder for each class. "
                f"If it is one, name it 'class_{label}'"
            )
            yield Problem("error", first.origin, message)


def _names_that_are_no_labels(folder: Path, dataset: DomainDataset) -> list[Problem]:
    """Report folders such as `north/2024-06-12`, which only have the depth of `domain/class`."""
    classes, domains = dataset.classes, dataset.domains
    places = {(example.domain, example.split, example.label) for example in dataset.examples}
    all_recur = min(Counter(label for *_, label in places).values()) > 1
    stages = _matching(_STAGES, classes) if all_recur else []
    kinds = {
        "are dates": _matching(_DATES, classes),
        "are batches of photos": [n for n in _matching(_BATCHES, classes) if n not in stages],
        "only hold images": [] if layout.without_containers(classes) else classes,
    }
    for kind, names in kinds.items():
        if 2 * len(names) > len(classes):
            message = (
                f"no labels in a known format were found. Folders such as {names[0]!r} {kind}, "
                "and are no classes. Add annotations, or sort the images into domain/class/image. "
                f"If these are the classes, name them as in 'class_{names[0]}'"
            )
            return [Problem("error", str(folder), message)]
    if 2 * len(stages) > len(classes):
        reading = f"{stages[0]!r} is read as a class"
    elif not layout.without_containers(domains) and domains != [folder.name]:
        reading = f"{domains[0]!r} is read as a domain"
    else:
        return []
    message = f"no annotations in a known format were found, so {reading}"
    return [Problem("warning", str(folder), message)]


def _matching(forms: list[str], names: list[str]) -> list[str]:
    words = {name: re.sub(r"[-_. ]+", " ", name.casefold()) for name in names}
    form = re.compile("|".join(forms))
    return [name for name, own in words.items() if form.search(own) and not own.startswith("class")]


def _domains_like_splits(folder: Path, domains: list[str]) -> list[Problem]:
    """Warn of `seg_train` beside `seg_test`, or of `train` and `test` beside `field`."""
    like_splits = {}
    for domain in domains:
        for word in re.split(r"[-_ ]", domain.casefold()):
            split = "val" if word in ("eval", "evaluation") else layout.split_of([word])
            if split:
                like_splits[split] = domain
    if len(set(like_splits.values())) < 2:
        return []
    message = (
        f"{' and '.join(map(repr, sorted(like_splits.values())))} are read as domains. If they are "
        "splits, call them train, val and test, and keep no other folder beside them"
    )
    return [Problem("warning", str(folder), message)]


def _places(paths: Collection[Folders]) -> dict[Folders, _Place]:
    """Work out the domain, class and split of each path of folders, where they can be told."""
    containers = layout.container_folders(folders[:-1] for folders in paths)
    levels = {folders: _without_containers(folders, containers) for folders in paths}
    # One domain among others may be called `test`, and one class `train`: a level is one of
    # splits only if all its folders are.
    splits_at: dict[tuple[int, int], set[str | None]] = defaultdict(set)
    for named in levels.values():
        for at, folder in enumerate(named):
            splits_at[len(named), at].add(layout.split_of([folder]))
    of_splits = {
        (depth, at): None not in found and (len(found) > 1 or at < depth - 1)
        for (depth, at), found in splits_at.items()
    }
    places = {}
    for folders, named in levels.items():
        splits = [at for at in range(len(named)) if of_splits[len(named), at]][:1]
        split = layout.split_of([named[at] for at in splits])
        own = [folder for at, folder in enumerate(named) if at not in splits]
        if len(own) == 2:
            places[folders] = _Place(own[0], own[1], split)
        elif len(own) == 1 and split:
            places[folders] = _Place(None, own[0], split)
    return places


def _without_containers(folders: Folders, containers: Collection[str]) -> Folders:
    """Drop folders such as `images`. Two levels stand as they are, so a class may be so named."""
    if len(folders) <= 2:
        return folders
    above = [folder for folder in folders[:-1] if folder not in containers]
    kept = [
        f for f in (*above, folders[-1]) if layout.without_containers([f]) or layout.split_of([f])
    ]
    # Unpacking often doubles a folder, as in `train/train/cat`.
    return (*(folder for folder, _ in groupby(kept[:-1])), *kept[-1:])


# Labels in files, which would be passed over


def unread_labels(files: Sequence[Path], examples: Sequence[Example]) -> Iterator[Problem]:
    """Report each file, or kind of file, that labels images otherwise than their folders do."""
    others = [
        file for file in files if file.suffix.lower() in _TEXTS + _PACKED_TABLES + _UNREADABLE
    ]
    if not others:
        return
    classes: _FolderClasses = defaultdict(set)
    for example in examples:
        for ending in _endings(example.name):
            classes[ending].add(example.label)
    own_classes = {file: classes.get(_endings(file.stem)[0]) for file in others}
    sidecars = [file for file, own in own_classes.items() if own and _holds_labels(file, own)]
    images_in = Counter(example.file.parent for example in examples if example.file)
    beside = Counter(file.parent for file in sidecars if file.parent in images_in)
    fill_a_folder = any(is_widespread(count, images_in[folder]) for folder, count in beside.items())
    if fill_a_folder or is_widespread(len(sidecars), len(examples)):
        message = f"{counted(len(sidecars), 'image')} have labels in such a file, which is not read"
        yield Problem("error", str(sidecars[0]), f"{message}. {REMEDY}")
    for file, own in own_classes.items():
        if not own and (finding := _finding_in_file(file, classes)):
            yield Problem("error", str(file), f"{finding}. {REMEDY}", unless=str(file))


def follow_folders(pairs: Iterable[tuple[object, ...]]) -> bool:
    """Say whether labels only repeat the folders' classes, given each image's pair of them."""
    distinct = set(pairs)
    return all(len(set(side)) == len(distinct) for side in zip(*distinct, strict=True))


def _endings(name: str) -> list[str]:
    """List what an image may be called, from its whole path to its name alone."""
    parts = layout.image_id(name).split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _holds_labels(file: Path, other_than: Collection[str | None] = ()) -> bool:
    start = text_files.peek_text(file)
    values = (_VALUE.match(start, key.end()) for key in _LABEL_KEY.finditer(start))
    has_others = any(value and value[1].strip() not in other_than for value in values)
    return has_others or bool(_BOX_LINE.search(start))


def _finding_in_file(file: Path, classes: _FolderClasses) -> str | None:
    suffix, start = file.suffix.lower(), text_files.peek_text(file)
    if suffix in text_files.TABLE_SUFFIXES and suffix != ".jsonl":
        try:
            key = text_files.key_column(file, (*IMAGE_COLUMNS, *columns.IMAGES, "id"))
            return _finding_in_table(text_files.read_table(file, [key]), classes)
        except UserError:
            pass  # It is no table of images, but may still be a list of them.
    if suffix in _UNREADABLE + _PACKED_TABLES or not start:
        is_promising = file.name.casefold() == "metadata.parquet" or _LABEL_WORD.search(file.stem)
        return "is named as labels are, but none can be read from it" if is_promising else None
    named = _IMAGE_NAME.findall(start) if _holds_labels(file) else []
    if any(_endings(name)[-1] in classes for name in named):
        return "holds labels of these images, in a format that is not read"
    return None


def _finding_in_table(table: text_files.CsvTable, classes: _FolderClasses) -> str | None:
    boxes, named = columns.named_as_boxes(table.others), columns.named_as_classes(table.others)
    if not boxes and not named:
        return None
    known = []
    for row in table.rows:
        if own := next(filter(None, map(classes.get, _endings(row[table.columns[0]]))), None):
            known.append((own, row.others))
    if not known:
        return None
    if boxes:
        return f"its boxes ({', '.join(boxes)}) are not read"
    for column in named:
        # Names repeat across folders, so a row counts only where it fits one class.
        pairs = [(*own, cells[column]) for own, cells in known if len(own) == 1 and cells[column]]
        if follow_folders(pairs):
            return None
    return f"its column {named[0]!r} gives other classes than the folders do, and is not read"
