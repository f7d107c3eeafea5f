"""Find labels that a reader would pass over: in a table's further columns, or in other files."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from dg_keras.data.dataset import Example, Problem, is_widespread
from dg_keras.data.domains.side_table import IMAGE_COLUMNS
from dg_keras.data.io import layout, text_files, walking
from dg_keras.data.io.text_files import Row, column_key
from dg_keras.errors import UserError, counted

REMEDY = (
    "To use them, give them in a known format, such as a manifest with image_name, domain and "
    "label. If the folders are the classes, move the labels out of the data"
)
CORNERS = ("xmin", "ymin", "xmax", "ymax")
CLASS_COLUMNS = [
    "class", "label", "class_name", "category", "name", "class_id", "labels", "classes",
    "categories", "label_name", "class_label", "category_name", "species", "species_name",
    "object", "object_name", "object_class", "object_type", "cls", "taxon", "scientific_name",
    "common_name", "label_id", "category_id", "species_id",
]  # fmt: skip
"""What the column of a box's class may be called. The first that a table has is the one."""
_OF_WHOLE_IMAGES = ["diagnosis", "disease", "dx", "target", "ground_truth", "LabelsString"]
_BOX_COLUMNS = [
    CORNERS,
    ("x1", "y1", "x2", "y2"),
    ("x0", "y0", "x1", "y1"),
    ("left", "top", "right", "bottom"),
    ("left", "top", "width", "height"),
    ("x", "y", "w", "h"),
    ("x", "y", "width", "height"),
]
_WHOLE_BOX_COLUMNS = ("bbox", "bboxes", "boxes", "box", "boxesstring")
# Where, when and by whom an image was taken or labelled, and how well its objects show.
_NO_CLASS = re.compile(
    r"site|farm|field|plot|location|place|region|country|city|camera|sensor|device|source|hospital"
    r"|date|time|year|season|day|session|flight|video|sequence|frame|patient|slide|scene|weather"
    r"|annotator|labell?er|author|user|reviewer|checked|verified|note|comment|remark|licen[cs]e"
    r"|file|image|photo|path|url|fold|set$|batch|geometry|width|height|depth|area|size"
    r"|score|conf|occlu|truncat|difficult|crowd|pose|visib|ignore|angle|rotation|track|instance"
    r"|index|unnamed|^(box|bbox|object|obj|row|annotation|ann)?(id|no|number)$"
)
_NAMED_AS_CLASS = re.compile(r"(class|label|category|species|taxon)(name|id|idx|index|code)?$")

_TEXTS = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson", ".geojson", ".xml", ".yaml", ".yml")
_UNREADABLE = (".parquet", ".xlsx", ".xls", ".ods", ".mat", ".pkl", ".tfrecord")
_NAMED_AS_LABELS = re.compile(r"annotation|label|ground_?truth|boxes|bbox|manifest", re.I)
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


# Columns


def named_as_classes(columns: Collection[str]) -> list[str]:
    """Pick the columns of a table of images that promise labels. There, `name` is an image's."""
    keys = set(map(column_key, CLASS_COLUMNS + _OF_WHOLE_IMAGES)) - {"name"}
    return [column for column in columns if column_key(column) in keys]


def named_as_boxes(columns: Collection[str]) -> list[str]:
    """Pick the first set of columns that promises boxes."""
    by_key = {column_key(column): column for column in columns}
    for keys in _BOX_COLUMNS:
        if all(key in by_key for key in keys):
            return [by_key[key] for key in keys]
    return [by_key[key] for key in _WHOLE_BOX_COLUMNS if key in by_key][:1]


def among_box_columns(file: Path, images: Collection[Sequence[Row]]) -> Iterator[Problem]:
    """Report each column that may hold classes in a table of boxes, given each image's rows."""
    rows = [row for own in images for row in own]
    for column in rows[0].others if rows else []:
        values = {row.others[column] for row in rows} - {""}
        is_text = any(re.search(r"[^\W\d_]{2}|^[^\W\d_]", value) for value in values)
        varies_by_box = any(len({row.others[column] for row in own}) > 1 for own in images)
        could_be = is_text or (varies_by_box and all(map(str.isdecimal, values)))
        is_named = _NAMED_AS_CLASS.search(column_key(column))
        if (could_be or is_named) and len(values) <= max(2, len(rows) / 2):
            yield from misnamed_classes(file, rows, column, wanted="class")


def misnamed_classes(
    file: Path, rows: Sequence[Row], column: str, wanted: str
) -> Iterator[Problem]:
    """Report a column that is not called `wanted`, if it may hold more than one class."""
    values = {value.strip() for row in rows for value in row.others[column].split(";")} - {""}
    key = column_key(column)
    if len(values) > 1 and (_NAMED_AS_CLASS.search(key) or not _NO_CLASS.search(key)):
        first, second = sorted(values)[:2]
        message = (
            f"the boxes have no classes, but the column {column!r} may hold them ({first!r}, "
            f"{second!r}). If it does, rename it {wanted!r}. If not, remove it, or name it "
            "in --domain_field or --group_field"
        )
        yield Problem("error", str(file), message, unless=column)


# Files


def among_class_folders(files: Sequence[Path], examples: Sequence[Example]) -> Iterator[Problem]:
    """Report each file, or kind of file, that labels images otherwise than their folders do."""
    others = [file for file in files if file.suffix.lower() in _TEXTS + _UNREADABLE]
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
    if suffix in _UNREADABLE or not start:
        is_promising = file.name.casefold() == "metadata.parquet" or _NAMED_AS_LABELS.search(
            file.stem
        )
        return "is named as labels are, but none can be read from it" if is_promising else None
    if suffix in text_files.TABLE_SUFFIXES:
        try:
            key = text_files.key_column(file, (*IMAGE_COLUMNS, "id"))
            return _finding_in_table(text_files.read_table(file, [key]), classes)
        except UserError:
            pass  # It is no table of images, but may still be a list of them.
    named = _IMAGE_NAME.findall(start) if _holds_labels(file) else []
    if any(_endings(name)[-1] in classes for name in named):
        return "holds labels of these images, in a format that is not read"
    return None


def _finding_in_table(table: text_files.Table, classes: _FolderClasses) -> str | None:
    boxes, named = named_as_boxes(table.others), named_as_classes(table.others)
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
