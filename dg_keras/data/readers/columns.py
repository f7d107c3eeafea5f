"""Which columns of a table hold labels, so that none is passed over for its name."""

import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from dg_keras.data.dataset import Problem
from dg_keras.data.io import text_files
from dg_keras.data.io.text_files import Row, column_key

CORNERS = ("xmin", "ymin", "xmax", "ymax")
CLASS_COLUMNS = (
    *("class", "label", "class_name", "category", "name", "class_id"),
    *("labels", "classes", "categories", "label_name", "class_label", "category_name"),
    *("species", "species_name", "object", "object_name", "object_class", "object_type", "cls"),
    *("taxon", "scientific_name", "common_name", "label_id", "category_id", "species_id"),
)
"""What the column of a box's class may be called. The first that a table has is the one."""
_OF_WHOLE_IMAGES = ("diagnosis", "disease", "dx", "target", "ground_truth", "LabelsString")
_OTHER_BOXES = [
    ("x1", "y1", "x2", "y2"),
    ("x0", "y0", "x1", "y1"),
    ("left", "top", "right", "bottom"),
    ("left", "top", "width", "height"),
    ("x", "y", "w", "h"),
    ("x", "y", "width", "height"),
    *[("bbox",), ("bboxes",), ("boxes",), ("box",)],
]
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


def class_column(file: Path, beside: Sequence[str], taken: Collection[str] = ()) -> str | None:
    """The column of classes. Those that are `taken` for domains or groups are none."""
    free = (c for c in CLASS_COLUMNS if column_key(c) not in map(column_key, taken))
    return next((c for c in free if text_files.has_columns(file, [c, *beside])), None)


def named_as_classes(columns: Collection[str]) -> list[str]:
    """Those of a table of images whose names promise labels. There, `name` is an image's."""
    keys = set(map(column_key, [*CLASS_COLUMNS, *_OF_WHOLE_IMAGES])) - {"name"}
    return [column for column in columns if column_key(column) in keys]


def named_as_boxes(columns: Collection[str]) -> list[str]:
    own = {column_key(column): column for column in columns}
    sets = (CORNERS, *_OTHER_BOXES, ("boxesstring",))
    return next(([own[key] for key in keys] for keys in sets if own.keys() >= set(keys)), [])


def unread_classes(file: Path, images: Collection[Sequence[Row]]) -> Iterator[Problem]:
    """An error for each further column that may hold classes. `images` has each one's rows."""
    rows = [row for own in images for row in own]
    for column in rows[0].others if rows else []:
        values = {row.others[column] for row in rows} - {""}
        is_text = any(re.search(r"[^\W\d_]{2}|^[^\W\d_]", value) for value in values)
        by_box = any(len({row.others[column] for row in own}) > 1 for own in images)
        could_be = is_text or (by_box and all(map(str.isdecimal, values)))
        is_named = _NAMED_AS_CLASS.search(column_key(column))
        if (could_be or is_named) and len(values) <= max(2, len(rows) / 2):
            yield from passed_over(file, rows, column, "class")


def passed_over(file: Path, rows: Sequence[Row], column: str, wanted: str) -> Iterator[Problem]:
    """The error for a column of classes that is not called `wanted`, if it has more than one."""
    values = {value.strip() for row in rows for value in row.others[column].split(";")} - {""}
    key = column_key(column)
    if len(values) > 1 and (_NAMED_AS_CLASS.search(key) or not _NO_CLASS.search(key)):
        first, second, *_ = sorted(values)
        message = (
            f"the boxes have no classes, but the column {column!r} may hold them ({first!r}, "
            f"{second!r}). If it does, rename it {wanted!r}. If not, remove it, or name it "
            "in --domain_field or --group_field"
        )
        yield Problem("error", str(file), message, unless=column)
