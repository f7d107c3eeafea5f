"""Which columns of a table or a GIS layer hold the image, the class and the geometry.

They are known by their usual names, or by those that `--columns` gives. Where two could be meant
and they disagree, neither is taken.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Literal, NamedTuple

from dg_keras.data.dataset import RUN_BEGUN, BoxFormat, Problem, is_widespread
from dg_keras.data.domains.side_table import IMAGE_COLUMNS
from dg_keras.data.io.layout import SPLIT_ALIASES
from dg_keras.data.io.text_files import BLANK, Row, column_key
from dg_keras.errors import UserError, unknown

Named = Mapping[str, str]
"""The column that the user names for each role. "" says that there is none."""
Cells = Mapping[str, str]

CORNERS = ("xmin", "ymin", "xmax", "ymax")
PLACE = ("x", "y")
IS_VALID = "isvalid"
ONE_OR_ZERO = re.compile(r"[01]([.,]0*)?([eE][-+]?0+)?")
# Each list of names has the preferred first. Stored runs depend on the order of the first ones.
RANKED_IMAGES = ("filename", "image_name", "image", "image_path", "image_id", "path", "frame")
IMAGES = (
    *RANKED_IMAGES, *(name for name in IMAGE_COLUMNS if name != "name"), "image_file_name",
    "img_name", "img_path", "img_id", "img_file", "fname", "photo_id", "id_code", "image_url",
    "file_names", "file_paths", "image_names", "image_paths",
)  # fmt: skip
VAGUE_IMAGES = ("name", "id")  # They count only where they do name files.
FOLDERS = ("relative_path", "folder", "directory")
_CLASSES = (
    "class", "label", "class_name", "category", "name", "class_id",
    "labels", "classes", "categories", "label_name", "class_label",
    "category_name", "species", "species_name", "object", "object_name", "object_class",
    "object_type", "cls", "taxon", "scientific_name", "common_name", "label_id", "category_id",
    "species_id", "LabelsString",
    "scientific", "common_nam",  # A shapefile cuts names at ten letters.
)  # fmt: skip
_OF_WHOLE_IMAGES = ("diagnosis", "disease", "dx", "target", "ground_truth")
# Where, when and by whom an image was taken or labelled, and how well its objects show.
_NO_CLASS = re.compile(
    r"site|farm|field|plot|location|place|region|country|city|camera|sensor|device|source|hospital"
    r"|date|time|year|season|day|session|flight|video|sequence|frame|patient|slide|scene|weather"
    r"|annotator|labell?er|author|user|reviewer|checked|verified|note|comment|remark|licen[cs]e"
    r"|file|image|photo|path|url|fold|set$|batch|geometry|width|height|depth|area|size"
    r"|score|conf|occlu|truncat|difficult|crowd|pose|visib|ignore|angle|rotation|track|instance"
    r"|index|unnamed|^(box|bbox|object|obj|row|annotation|ann|f)?(id|no|number)$"
    r"|^(domain|split|group|checksum|isvalid)$"
)
_NUMBER = re.compile(r"-?[\d.,]+")
_NAMED_AS_CLASS = re.compile(r"(class|label|category|species|taxon)(name|id|idx|index|code)?$")


class Geometry(NamedTuple):
    """Columns that place an object: one for each number, or one whose cells hold whole shapes."""

    form: BoxFormat | Literal["point", "outline"]
    columns: tuple[str, ...]

    def __str__(self) -> str:
        return ", ".join(self.columns)


def _geometries() -> Iterator[Geometry]:
    yield Geometry("xyxy", CORNERS)
    yield Geometry("outline", tuple(f"{axis}{corner}" for corner in "1234" for axis in "xy"))
    corners = "xmin ymin xmax ymax,x1 y1 x2 y2,x0 y0 x1 y1,left top right bottom,xtl ytl xbr ybr"
    centres = "x_center y_center,center_x center_y,x_centre y_centre,centre_x centre_y,cx cy,xc yc"
    starts: dict[BoxFormat, str] = {"xywh": "xmin ymin,left top,x1 y1,x y", "center_xywh": centres}
    for prefix in ("bbox_", "box_", ""):
        for names in corners.split(","):
            yield Geometry("xyxy", tuple(prefix + name for name in names.split()))
        for form, pairs in starts.items():
            # Beside `w` and `h`, `width` and `height` are the image's.
            sides = [f"{prefix}w {prefix}h", "box_width box_height", "bbox_width bbox_height"]
            for pair, size in product(pairs.split(","), [*sides, f"{prefix}width {prefix}height"]):
                yield Geometry(form, (*(prefix + name for name in pair.split()), *size.split()))
    yield Geometry("xyxy", ("BoxesString",))
    yield from (Geometry("xywh", (name,)) for name in (*BOX_CELLS, *SHAPE_CELLS))
    for pair in f"x y,point_x point_y,centroid_x centroid_y,pixel_x pixel_y,{centres}".split(","):
        yield Geometry("point", tuple(pair.split()))


BOX_CELLS = ("bbox", "bboxes", "boxes", "box")
WKT_CELLS = ("wkt", "wkt_geom", "geometry", "geom", "the_geom")
SHAPE_CELLS = (
    "bounding_box", "bounding_boxes", "objects", "annotations", "region_shape_attributes",
    "polygon", *WKT_CELLS,
)  # fmt: skip
_GEOMETRIES = [(each, set(map(column_key, each.columns))) for each in dict.fromkeys(_geometries())]
CELL_ROLES: dict[BoxFormat, str] = {"xywh": "geometry", "xyxy": "corners", "center_xywh": "center"}
_GEOMETRY_ROLES = [
    Geometry("xyxy", CORNERS),
    Geometry("xywh", (*PLACE, "width", "height")),
    Geometry("center_xywh", ("x_center", "y_center", "width", "height")),
    Geometry("point", PLACE),
    *(Geometry(form, (role,)) for form, role in CELL_ROLES.items()),
]
_PLACING_ROLES = list(dict.fromkeys(role for each in _GEOMETRY_ROLES for role in each.columns))
ROLES = ("image", "folder", "label", "split", "confidence", *_PLACING_ROLES)
USUAL = [
    *IMAGES, *VAGUE_IMAGES, *_CLASSES, *_OF_WHOLE_IMAGES,
    *{column for geometry, _ in _GEOMETRIES for column in geometry.columns},
]  # fmt: skip
"""The names by which a header is told from a title."""


class ColumnsAbsentError(UserError):
    """The data has no table with the columns that the user named."""


def parse_named(given: str | Named | None) -> dict[str, str]:
    """Read `image=Photo,label=Species`, or a mapping of the same."""
    if isinstance(given, Mapping):
        pairs = [(str(role), str(column or "")) for role, column in given.items()]
    elif given and not (isinstance(given, str) and "=" in given.partition(",")[0]):
        raise UserError(f"--columns takes pairs such as image=Photo,label=Species, not {given!r}.")
    else:
        parts = re.split(r",(?=\s*\w+\s*=)", given) if given else []
        pairs = [(role, column) for role, _, column in (part.partition("=") for part in parts)]
    named: dict[str, str] = {}
    for role, column in ((role.strip().lower(), column.strip()) for role, column in pairs):
        role = "label" if role == "class" else role
        if role not in ROLES:
            raise unknown("role in --columns", role, ROLES)
        if named.setdefault(role, column) != column:
            raise UserError(f"--columns gives {role} twice, as {named[role]!r} and {column!r}.")
    geometries_among([], named)
    return {role: named[role] for role in ROLES if role in named}


def present(names: Iterable[str], header: Iterable[str]) -> list[str]:
    """Keep the `names` that a header has, whatever its case and spacing, and each of them once."""
    keys = set(map(column_key, header)) - {""}
    found: dict[str, str] = {}
    for name in names:
        if column_key(name) in keys:
            found.setdefault(column_key(name), name)
    return list(found.values())


def images_among(header: Collection[str], named: Named) -> list[str]:
    if named.get("image"):
        return [named["image"]]
    return present(IMAGES, header) or present(VAGUE_IMAGES, header)


def names_geometry(named: Named) -> bool:
    return not named.keys().isdisjoint(_PLACING_ROLES)


def geometries_among(header: Iterable[str], named: Named) -> list[Geometry]:
    """List a header's ways of placing an object: boxes and whole shapes, and then points."""
    if roles := named.keys() & set(_PLACING_ROLES):
        for form, needed in _GEOMETRY_ROLES:
            if roles == set(needed):
                columns = tuple(named[role] for role in needed)
                return [Geometry(form, columns)] if all(columns) else []
        ways = "; ".join(map(str, _GEOMETRY_ROLES))
        raise UserError(f"--columns must name all of one of these, and no more: {ways}.")
    keys, found = set(map(column_key, header)), list[Geometry]()
    for geometry, own in _GEOMETRIES:
        # After `xmin` to `ymax`, `xmin, ymin, width, height` is no second way.
        taken = {column for other in found for column in other.columns[:2]}
        if own <= keys and taken.isdisjoint(geometry.columns[:2]):
            found.append(geometry)
    return found


def named_as_boxes(columns: Collection[str]) -> list[str]:
    """Pick the first set of columns that promises boxes."""
    by_key = {column_key(column): column for column in columns}
    sets = [each.columns for each in geometries_among(columns, {}) if each.form != "point"]
    first = next((names for names in sets if names[0] not in SHAPE_CELLS), ())
    return [by_key[column_key(name)] for name in first]


def classes_among(header: Iterable[str], of_objects: bool, taken: Iterable[str] = ()) -> list[str]:
    """List the columns that promise classes. In a table of whole images, `name` is an image's."""
    names = _CLASSES if of_objects else [*_CLASSES, *_OF_WHOLE_IMAGES]
    barred = set(map(column_key, [*taken, "" if of_objects else "name"]))
    return [name for name in present(names, header) if column_key(name) not in barred]


def named_as_classes(columns: Collection[str]) -> list[str]:
    """Pick the columns that promise the labels of whole images, the likeliest first."""
    by_key = {column_key(column): column for column in columns}
    return [by_key[column_key(name)] for name in classes_among(columns, of_objects=False)]


def in_doubt(origin: object, doubt: str, remedy: str) -> Problem:
    """Make the error for a table that has two readings. The first is taken meanwhile."""
    message = f"{doubt}. Say which, as with --columns {remedy}"
    return Problem("error", str(origin), message, unless=RUN_BEGUN)


def one_of_classes(
    file: Path, choices: Sequence[str], rows: Sequence[Cells], *, prefers_names: bool = False
) -> tuple[str, list[Problem]]:
    """Choose the column of classes, or "". Names and their numbers are one choice, not two."""
    filled = [name for name in choices if any(row.get(name, "") not in BLANK for row in rows)]
    first, *others = filled or choices[:1] or [""]
    for other in others:
        pairs = {(row.get(first, ""), row.get(other, "")) for row in rows}
        if any(len(set(side)) != len(pairs) for side in zip(*pairs, strict=True)):
            doubt = f"both {first!r} and {other!r} could give the classes, and they differ"
            return first, [in_doubt(file, doubt, f"label={other}")]
    worded = (name for name in filled if not all(row.get(name, "0").isdecimal() for row in rows))
    return next(worded, first) if prefers_names else first, []


def as_split(column: str, cell: str) -> str:
    """Give the split that a cell names. Under fastai's `is_valid`, it says yes or no."""
    flags = {"true": "val", "1": "val", "false": "train", "0": "train"}
    flag = flags.get(cell.casefold().removesuffix(".0"))
    return flag if flag and column_key(column) == IS_VALID else cell


def of_splits(others: Iterable[str], rows: Sequence[Cells]) -> dict[str, bool]:
    """Find the columns that may give splits, under any name, and tell whether each surely does.

    It does if it says `train`, and `val` or `test`. A few cells, such as a total, may stray.
    """
    found = {}
    for name in others:
        counts = Counter(row.get(name, "") for row in rows)
        splits = {cell: SPLIT_ALIASES.get(as_split(name, cell).casefold()) for cell in counts}
        unsplit = sum(count for cell, count in counts.items() if not splits[cell])
        if {"train"} < set(filter(None, splits.values())):
            found[name] = not is_widespread(unsplit - counts[""], len(rows))
        elif is_widespread(min(unsplit, len(rows) - unsplit), len(rows)):
            found[name] = False
    return found


def of_ones(others: Iterable[str], rows: Sequence[Cells]) -> list[str]:
    """Find a column of 0 and 1 for each class: every row has a 1, and most have only one."""
    others = [name for name in others if column_key(name) != IS_VALID]
    found = [name for name in others if all(ONE_OR_ZERO.fullmatch(row[name]) for row in rows)]
    sums = [sum(row[name][0] == "1" for name in found) for row in rows]
    return found if len(found) > 1 and all(sums) and 2 * sums.count(1) > len(sums) else []


def misnamed(file: Path, rows: Sequence[Cells], column: str, remedy: str) -> Iterator[Problem]:
    """Report a column that is not read as classes, if it may hold more than one."""
    values = {value.strip() for row in rows for value in row.get(column, "").split(";")} - {""}
    key = column_key(column)
    if len(values) > 1 and (_NAMED_AS_CLASS.search(key) or not _NO_CLASS.search(key)):
        first, second = sorted(values)[:2]
        message = (
            f"the objects have no classes, but the column {column!r} may hold them ({first!r}, "
            f"{second!r}). If it does, {remedy}, or name it in --domain_field or --group_field"
        )
        yield Problem("error", str(file), message, unless=column)


def unread_places(file: Path, images: Iterable[Sequence[Row]]) -> Iterator[Problem]:
    """Report numbers in which one image's rows differ, since they may place its objects."""
    rows = [row.others for row in max(images, key=len, default=[])]
    values = {name: {row.get(name, "") for row in rows} for own in rows[:1] for name in own}
    varying = [n for n, own in values.items() if len(own) > 1 and all(map(_NUMBER.fullmatch, own))]
    if len(varying) > 1:
        doubt = f"an image's rows differ in {', '.join(varying)}, which may place its objects"
        remedy = "x=A,y=B or xmin=A,ymin=B,xmax=C,ymax=D; or, for whole images, --columns geometry="
        yield in_doubt(file, doubt, remedy)


def unread_classes(file: Path, images: Collection[Sequence[Cells]]) -> Iterator[Problem]:
    """Report each column that may hold the classes of objects, given each image's rows."""
    rows = [row for own in images for row in own]
    for column in dict.fromkeys(column for row in rows for column in row):
        values = {row.get(column, "") for row in rows} - {""}
        is_text = any(re.search(r"[^\W\d_]{2}|^[^\W\d_]", value) for value in values)
        varies_by_object = any(len({row.get(column) for row in own}) > 1 for own in images)
        could_be = is_text or (varies_by_object and all(map(str.isdecimal, values)))
        is_named = _NAMED_AS_CLASS.search(column_key(column))
        if (could_be or is_named) and len(values) <= max(2, len(rows) / 2):
            remedy = f"rename it 'class' or add --columns 'label={column}'"
            remedy += ". If not, add --columns 'label='"
            yield from misnamed(file, rows, column, remedy)
