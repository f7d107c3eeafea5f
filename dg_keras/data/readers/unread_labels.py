"""Labels that lie in a folder which is read as `domain/class/image`, and would be passed over."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from dg_keras.data.dataset import Example, Problem, is_widespread
from dg_keras.data.domains.side_table import IMAGE_COLUMNS
from dg_keras.data.io import layout, text_files, walking
from dg_keras.data.readers import columns
from dg_keras.errors import UserError, counted

Classes = dict[str, set[str | None]]
"""By each end of a path, the folders' classes of the images that have it."""
REMEDY = (
    "To use them, give them in a known format, such as a manifest with image_name, domain and "
    "label. If the folders are the classes, move the labels out of the data"
)
_TEXTS = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson", ".geojson", ".xml", ".yaml", ".yml")
_NAMED_AS_LABELS = re.compile(r"annotation|label|ground_?truth|boxes|bbox|manifest", re.I)
_UNREADABLE = (".parquet", ".xlsx", ".xls", ".ods", ".mat", ".pkl", ".tfrecord")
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


def among(files: Sequence[Path], examples: Sequence[Example]) -> Iterator[Problem]:
    """An error for each file, or kind of file, that labels these images otherwise."""
    others = [file for file in files if file.suffix.lower() in (*_TEXTS, *_UNREADABLE)]
    if not others:
        return
    classes: Classes = defaultdict(set)
    for example in examples:
        for end in _ends(example.name):
            classes[end].add(example.label)
    sidecars = [
        file
        for file in others
        if (own := classes.get(_ends(file.stem)[0])) and _holds_labels(file, other_than=own)
    ]
    images_in = Counter(example.file.parent for example in examples if example.file)
    beside = Counter(file.parent for file in sidecars if file.parent in images_in)
    fill_a_folder = any(is_widespread(count, images_in[folder]) for folder, count in beside.items())
    if fill_a_folder or is_widespread(len(sidecars), len(examples)):
        message = f"{counted(len(sidecars), 'image')} have labels in such a file, which is not read"
        yield Problem("error", str(sidecars[0]), f"{message}. {REMEDY}")
    for file in others:
        if _ends(file.stem)[0] not in classes and (finding := _in_one_file(file, classes)):
            yield Problem("error", str(file), f"{finding}. {REMEDY}", unless=str(file))


def follow_folders(pairs: Iterable[tuple[object, ...]]) -> bool:
    """Whether labels only repeat the folders' classes, under whatever names."""
    distinct = set(pairs)
    return all(len(set(side)) == len(distinct) for side in zip(*distinct, strict=True))


def _ends(name: str) -> list[str]:
    """What an image may be listed as, from its whole path to its name alone."""
    parts = layout.image_id(name).split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _holds_labels(file: Path, other_than: Collection[str | None] = ()) -> bool:
    start = text_files.peek_text(file)
    values = (_VALUE.match(start, key.end()) for key in _LABEL_KEY.finditer(start))
    has_others = any(value and value[1].strip() not in other_than for value in values)
    return has_others or bool(_BOX_LINE.search(start))


def _in_one_file(file: Path, classes: Classes) -> str | None:
    suffix = file.suffix.lower()
    if suffix in _UNREADABLE or not text_files.peek_text(file):
        is_metadata = file.name.casefold() == "metadata.parquet"
        promising = is_metadata or _NAMED_AS_LABELS.search(file.stem)
        return "is named as labels are, but none can be read from it" if promising else None
    if suffix in text_files.TABLE_SUFFIXES:
        try:
            key = text_files.key_column(file, (*IMAGE_COLUMNS, "id"))
            return _in_table(text_files.read_table(file, [key]), classes)
        except UserError:
            pass  # It is no table of images, but may still be a list of them.
    named = _IMAGE_NAME.findall(text_files.peek_text(file)) if _holds_labels(file) else []
    if any(_ends(name)[-1] in classes for name in named):
        return "holds labels of these images, in a format that is not read"
    return None


def _in_table(table: text_files.Table, classes: Classes) -> str | None:
    boxes, named = columns.named_as_boxes(table.others), columns.named_as_classes(table.others)
    known = []
    for row in table.rows if boxes or named else []:
        if own := next(filter(None, map(classes.get, _ends(row[table.columns[0]]))), None):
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
