"""Tables of labels: our manifest and points, and those of TensorFlow, Kaggle's wheat and Roboflow.

A manifest has a row per image, with its domain, and its label or boxes:

    image_name,BoxesString,LabelsString,domain,split
    a.jpg,10 20 50 60;70 20 95 64,head;weed,north,train
    b.jpg,no_box,,south,test

`label` stands in place of the boxes for classification. Images lie beside the file or in `images/`.
Rows of one `group` stay in one split.

TensorFlow's has a row per box, in pixels: `filename`, `xmin` to `ymax`, and perhaps `class`,
`domain`, `split` and `group`. A row without class and corners is an image without boxes. Images are
found as COCO's are. Kaggle's has `image_id`, `bbox` as `[x, y, width, height]` and the domain as
`source`, with images beside it, in `train/` or in `images/`. Roboflow's has a row per image and a
column of 0 and 1 for each class. In all of them, further columns are fields.

A table of points is as TensorFlow's, with `x` and `y` in place of the corners.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from dg_keras.data.dataset import PAGE_MARK, DomainDataset, Example, Problem, TaskName
from dg_keras.data.domains.provenance import ways_to_give_domains
from dg_keras.data.io import layout, text_files, walking
from dg_keras.data.io.text_files import CsvTable, Row, column_key, has_columns
from dg_keras.data.io.walking import ImageFinder
from dg_keras.data.readers import parsing
from dg_keras.data.readers.annotation_files import AnnotatedPath, AnnotationFile, DatasetBuilder
from dg_keras.data.readers.parsing import LabelledBox, LabelledPoint
from dg_keras.errors import UserError

REQUIRED = ("image_name", "domain")
OPTIONAL = ("domain", "label", "BoxesString", "LabelsString", "split", "group")
_IMAGE_COLUMNS = ("filename", "image_name", "image", "image_path", "image_id", "path", "frame")
_OF_THE_IMAGE = ("domain", "split", "group")
_MARK = re.compile(r"[01]([.,]0*)?([eE][-+]?0+)?")
_WHEAT_COLUMNS = ("image_id", "bbox")
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_PLACE = ("x", "y")
_CLASS_COLUMNS = [
    "class", "label", "class_name", "category", "name", "class_id", "labels", "classes",
    "categories", "label_name", "class_label", "category_name", "species", "species_name",
    "object", "object_name", "object_class", "object_type", "cls", "taxon", "scientific_name",
    "common_name", "label_id", "category_id", "species_id",
]  # fmt: skip
"""The names that the column of a box's class may have, the preferred first."""
_OF_WHOLE_IMAGES = ["diagnosis", "disease", "dx", "target", "ground_truth", "LabelsString"]
_BOX_COLUMNS = [
    _CORNERS,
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


def recognises(path: Path, *, needs_domain: bool = True) -> bool:
    if path.is_dir():
        return bool(_manifests_in(path, needs_domain))
    # Any other table is taken too, so that its owner hears which column it lacks.
    return path.suffix.lower() in text_files.TABLE_SUFFIXES or has_columns(path, REQUIRED)


def _is_manifest(file: Path, needs_domain: bool = False) -> bool:
    """Recognise a manifest's header. A table with a label and places has a row per object."""
    required = REQUIRED if needs_domain else ["image_name"]
    if has_columns(file, [*required, "BoxesString"]):
        return True
    has_labels = has_columns(file, [*required, "label"])
    return has_labels and not has_columns(file, _CORNERS) and not owns_points(file)


def read(
    path: Path,
    *,
    default_class: str = layout.DEFAULT_CLASS,
    other_images: Sequence[Path] = (),
    needs_domain: bool = True,
) -> DomainDataset:
    """Read a manifest, or the only one in a folder. Its images may also be in `other_images`."""
    file, *others = _manifests_in(path, needs_domain) if path.is_dir() else [path]
    if others:
        names = ", ".join(each.name for each in [file, *others])
        raise UserError(
            f"{path} holds several manifests ({names}). Give the path of one, "
            "or repeat --dataset to join them."
        )
    required = REQUIRED if needs_domain else ["image_name"]
    data_name = layout.dataset_name(path)
    try:
        table = text_files.read_table(file, required, [c for c in OPTIONAL if c not in required])
    except UserError as error:
        if has_columns(file, ["image_name"]) and not has_columns(file, required):
            raise UserError(f"{error}\n{ways_to_give_domains()}") from None
        raise
    present = [column for column in ("label", "BoxesString") if column in table.columns]
    filled = [column for column in present if any(row[column] for row in table.rows)] or present
    if len(filled) != 1:
        raise UserError(
            f"{file}: the header needs 'label' (for classification) or 'BoxesString' (for "
            "detection), and not both. The classes of boxes go in 'LabelsString'."
        )
    has_boxes = filled == ["BoxesString"]
    has_splits = any(row.get("split") for row in table.rows)
    base = layout.root_of(file.parent)
    folders = [file.parent, file.parent / "images", *other_images]
    finder = ImageFinder(folders, [base, base / "images"])

    def example(row: Row) -> Example:
        name = layout.image_name(row.filled("image_name"))
        boxes = text_files.parse_boxes(row["BoxesString"]) if has_boxes else None
        return Example(
            name=name,
            domain=row.filled("domain") if "domain" in row.cells else data_name,
            source=finder.find(name),
            label=None if has_boxes else row.filled("label"),
            boxes=boxes,
            box_labels=() if boxes is None else _box_labels(row, len(boxes), default_class),
            split=layout.split_name(row.filled("split")) if has_splits else None,
            group=row.get("group") or None,
            origin=row.origin,
            fields=row.others,
        )

    examples, problems = parsing.parse_rows(example, table)
    problems += _unread_columns(file, table, has_boxes)
    task: TaskName = "detection" if has_boxes else "classification"
    return DomainDataset(data_name, task, examples, problems)


def _manifests_in(folder: Path, needs_domain: bool) -> list[Path]:
    tables = [path for path in walking.files_in(folder) if path.suffix.lower() in (".csv", ".tsv")]
    return [path for path in tables if _is_manifest(path, needs_domain)]


def _box_labels(row: Row, count: int, default_class: str) -> tuple[str, ...]:
    if "LabelsString" not in row.cells:
        return (default_class,) * count
    labels = text_files.split_list(row["LabelsString"])
    if count == 0 and len(labels) == 1 and text_files.is_no_box(labels[0]):
        return ()
    if len(labels) != count:
        raise UserError(f"there are {count} boxes, but 'LabelsString' has {len(labels)} classes")
    if not all(labels):
        raise UserError(f"box {labels.index('') + 1} has no class in 'LabelsString'")
    return tuple(labels)


# The tables with a row per object: our points, TensorFlow's boxes, and Kaggle's of 2020


def owns_boxes(file: Path) -> bool:
    is_table = file.suffix.lower() in text_files.TABLE_SUFFIXES
    return is_table and has_columns(file, _CORNERS) and not _is_manifest(file)


def read_boxes(file: AnnotationFile, builder: DatasetBuilder) -> None:
    class_column = _class_column(file, _CORNERS)

    def parse(row: Row) -> LabelledBox:
        if not any(map(row.get, _CORNERS)):
            return row.get(class_column), []
        box = [parsing.number_of(row[column], repr(column)) for column in _CORNERS]
        if class_column and set(box) not in ({0}, {-1}):  # Those stand for no object.
            return row.filled(class_column), box
        return layout.DEFAULT_CLASS, box

    _read_objects(file, _CORNERS, class_column, parse, builder)


def owns_points(file: Path) -> bool:
    """Recognise a table of points. In a table of images, `x` and `y` say where each was taken."""
    if file.suffix.lower() not in text_files.TABLE_SUFFIXES or not has_columns(file, _PLACE):
        return False
    image_column = _first_column(file, _IMAGE_COLUMNS, beside=_PLACE)
    has_boxes = any(has_columns(file, columns) for columns in [*_BOX_COLUMNS, ["BoxesString"]])
    if not image_column or has_boxes:
        return False
    with suppress(UserError):  # Reading it says what is wrong.
        optional = ["label", PAGE_MARK, *_OF_THE_IMAGE]
        table = text_files.read_table(file, [image_column, *_PLACE], optional)
        rows, labels = table.rows, {row.get("label") for row in table.rows}
        is_one_each = len({row[image_column] for row in rows}) == len(rows) > 1
        if is_one_each and PAGE_MARK not in table.columns:
            if "label" in table.columns:
                return len(labels) == 1 or "" in labels
            return not table.others or bool(named_as_classes(table.others))
    return True


def read_points(file: AnnotationFile, builder: DatasetBuilder) -> None:
    class_column = _class_column(file, _PLACE)

    def parse(row: Row) -> LabelledPoint:
        if all(row[column] in text_files.BLANK for column in _PLACE):
            return "", []
        place = [parsing.number_of(row[column], repr(column)) for column in _PLACE]
        return row.filled(class_column) if class_column else layout.DEFAULT_CLASS, place

    _read_objects(file, _PLACE, class_column, parse, builder)


def _class_column(file: AnnotationFile, beside: Sequence[str]) -> str:
    taken = set(map(column_key, file.given.fields_in_use))
    free = [column for column in _CLASS_COLUMNS if column_key(column) not in taken]
    return _first_column(file.path, free, beside)


def _read_objects(
    file: AnnotationFile,
    places: Sequence[str],
    class_column: str,
    parse: Callable[[Row], LabelledBox],
    builder: DatasetBuilder,
) -> None:
    """Add the images of a table whose columns `places` give a box or a point in each row."""
    image_column = _first_column(file.path, _IMAGE_COLUMNS, beside=places) or "filename"
    columns, problems = [image_column, *places], builder.problems
    by_image = _rows_by_image(file.path, columns, class_column, file.finder(), problems)
    for image, rows in by_image.items():
        first, name = rows[0], layout.image_name(rows[0][image_column])
        with parsing.reporting(first.origin, problems):
            objects = _objects(rows, parse, _OF_THE_IMAGE, problems)
            fields = parsing.agreed_fields(pair for row in rows for pair in row.others.items())
            fields |= {column: first[column] for column in _OF_THE_IMAGE if first.get(column)}
            example = file.example(name, image, first.origin, fields)
            example = replace(example, group=first.get("group") or None)
            if places == _PLACE:
                builder.add(example, [], points=objects)
            else:
                builder.add(example, objects, size=(first.get("width"), first.get("height")))


def owns_wheat(file: Path) -> bool:
    return file.suffix.lower() in (".csv", ".tsv") and has_columns(file, _WHEAT_COLUMNS)


def read_wheat(given: AnnotatedPath) -> DomainDataset:
    file, *others = filter(owns_wheat, given.files)
    if others:
        raise UserError(f"Both {file} and {others[0]} hold boxes. Give the path of one.")
    class_column = _first_column(file, _CLASS_COLUMNS, beside=_WHEAT_COLUMNS)

    def parse(row: Row) -> LabelledBox:
        box = parsing.box_from_size(re.split(r"\s*[,;]\s*|\s+", row["bbox"].strip("[]() ")))
        return row.filled(class_column) if class_column else "wheat_head", box

    folders, base = [file.parent / "images", file.parent / "train"], layout.root_of(file.parent)
    finder = ImageFinder([file.parent, *folders], [base / "images", base / "train"])
    builder, columns = DatasetBuilder(), [*_WHEAT_COLUMNS, "source"]
    by_image = _rows_by_image(file, columns, class_column, finder, builder.problems)
    for image, rows in by_image.items():
        first, name = rows[0], layout.image_name(rows[0]["image_id"])
        with parsing.reporting(first.origin, builder.problems):
            objects = _objects(rows, parse, ["source"], builder.problems)
            fields = {"source": first["source"], **first.others}
            example = Example(name, first["source"], image, origin=first.origin, fields=fields)
            size = first.get("width"), first.get("height")
            builder.add(example, objects, box_format="xywh", size=size)
    present = [image for each in folders if each.is_dir() for image in walking.image_files(each)]
    message = "an image without a row has no known source, and is left out"
    left = parsing.counted_warnings([image for image in present if image not in by_image], message)
    name = layout.dataset_name(given.path)
    return DomainDataset(name, "detection", builder.examples, builder.problems + left)


def _first_column(file: Path, choices: Sequence[str], beside: Sequence[str]) -> str:
    """Find the first of `choices` that a table has, or "" if it has none."""
    return next((each for each in choices if has_columns(file, [each, *beside])), "")


def _rows_by_image(
    file: Path, columns: list[str], classes: str, finder: ImageFinder, problems: list[Problem]
) -> dict[Path, list[Row]]:
    """Group rows by the file that `columns[0]` names, so that two forms of a name are one image."""
    optional = ["width", "height"] if "bbox" in columns else ["width", "height", *_OF_THE_IMAGE]
    table = text_files.read_table(file, [*columns, classes] if classes else columns, optional)
    problems += table.problems
    by_image = defaultdict(list)
    for row in table.rows:
        with parsing.reporting(row.origin, problems):
            by_image[finder.find(layout.image_name(row.filled(columns[0])))].append(row)
    if not classes:
        problems += _unread_box_columns(file, by_image.values())
    return by_image


def _objects(
    rows: list[Row], parse: Callable, alike: Sequence[str], problems: list[Problem]
) -> list[LabelledBox]:
    """Parse an image's rows, which must agree in the columns `alike`. Skip any without a class."""

    def checked(row: Row) -> LabelledBox:
        for column in alike:
            if column in row.cells and column != "group":
                row.filled(column)
            if layout.folded(row.get(column)) != layout.folded(rows[0].get(column)):
                raise UserError(f"an earlier row gives this image the {column} {rows[0][column]!r}")
        return parse(row)

    objects = parsing.parse_all(checked, [(row.origin, row) for row in rows], problems)
    return [(label, box) for label, box in objects if label]


# Roboflow's `_classes.csv`


def owns_classes(file: Path) -> bool:
    return file.name.casefold() == "_classes.csv" and has_columns(file, ["filename"])


def read_classes(file: AnnotationFile, builder: DatasetBuilder) -> None:
    table = text_files.read_table(file.path, ["filename"], other_key=str)  # A+ is not A-.
    builder.problems += table.problems
    finder = file.finder()
    classes = [c for c in table.others if any(_MARK.fullmatch(r.others[c]) for r in table.rows)]
    for row in table.rows:
        with parsing.reporting(row.origin, builder.problems):
            for label in classes:
                if not _MARK.fullmatch(row.others[label]):
                    raise UserError(f"{label!r} is {row.others[label]!r}, not 0 or 1")
            labels = [c for c in classes if row.others[c][0] == "1" and c != "Unlabeled"]
            name = layout.image_name(row.filled("filename"))
            fields = {column: cell for column, cell in row.others.items() if column not in classes}
            example = file.example(name, finder.find(name), row.origin, fields)
            builder.add(example, [(label, []) for label in labels])


# Labels in further columns, which would be passed over


def _unread_columns(file: Path, table: CsvTable, has_boxes: bool) -> Iterator[Problem]:
    if not has_boxes and (boxes := named_as_boxes(table.others)):
        message = (
            f"its boxes ({', '.join(boxes)}) are not read. To detect objects, give them as "
            "xmin, ymin, xmax and ymax. To classify whole images, remove or rename those columns"
        )
        yield Problem("error", str(file), message)
    if has_boxes and "LabelsString" not in table.columns:
        # A row is an image, so only a name or a list shows that a column is about its boxes.
        lists, several = [], [row for row in table.rows if ";" in row["BoxesString"]]
        for column in table.others if several else []:
            if all(r.others[column].count(";") == r["BoxesString"].count(";") for r in several):
                lists.append(column)
        for column in dict.fromkeys(named_as_classes(table.others) + lists):
            yield from _misnamed(file, table.rows, column, "LabelsString")


def named_as_classes(columns: Collection[str]) -> list[str]:
    """Pick the columns of a table of images that promise labels. There, `name` is an image's."""
    keys = set(map(column_key, _CLASS_COLUMNS + _OF_WHOLE_IMAGES)) - {"name"}
    return [column for column in columns if column_key(column) in keys]


def preference_as_classes(column: str) -> int:
    """Rank a column that is `named_as_classes`. The lowest is the likeliest to hold them."""
    return list(map(column_key, _CLASS_COLUMNS + _OF_WHOLE_IMAGES)).index(column_key(column))


def named_as_boxes(columns: Collection[str]) -> list[str]:
    """Pick the first set of columns that promises boxes."""
    by_key = {column_key(column): column for column in columns}
    for keys in _BOX_COLUMNS:
        if all(key in by_key for key in keys):
            return [by_key[key] for key in keys]
    return [by_key[key] for key in _WHOLE_BOX_COLUMNS if key in by_key][:1]


def _misnamed(file: Path, rows: Sequence[Row], column: str, wanted: str) -> Iterator[Problem]:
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


def _unread_box_columns(file: Path, images: Collection[Sequence[Row]]) -> Iterator[Problem]:
    """Report each column that may hold classes in a table of boxes, given each image's rows."""
    rows = [row for own in images for row in own]
    for column in rows[0].others if rows else []:
        values = {row.others[column] for row in rows} - {""}
        is_text = any(re.search(r"[^\W\d_]{2}|^[^\W\d_]", value) for value in values)
        varies_by_box = any(len({row.others[column] for row in own}) > 1 for own in images)
        could_be = is_text or (varies_by_box and all(map(str.isdecimal, values)))
        is_named = _NAMED_AS_CLASS.search(column_key(column))
        if (could_be or is_named) and len(values) <= max(2, len(rows) / 2):
            yield from _misnamed(file, rows, column, wanted="class")
