"""Recognising a table of labels by its header, and by its cells where a header is not enough."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from dg_keras.data.dataset import PAGE_MARK
from dg_keras.data.io import layout, sheets, text_files
from dg_keras.data.io.text_files import BLANK, has_columns, read_table
from dg_keras.data.readers import cells, columns
from dg_keras.data.readers.annotation_files import images_among
from dg_keras.data.readers.columns import CORNERS, PLACE, Geometry, Named, present
from dg_keras.errors import UserError


def is_table(file: Path) -> bool:
    return file.suffix.lower() in text_files.TABLE_SUFFIXES


def _is_text(file: Path) -> bool:
    """In a folder, a workbook yields to whatever else gives labels: it is often a working copy."""
    return file.suffix.lower() in (".csv", ".tsv", ".txt")


def header_of(file: Path, named: Named) -> list[str]:
    return text_files.header_of(file, [*columns.USUAL, *named.values()]) if is_table(file) else []


def owns(file: Path) -> bool:
    """Recognise any table with images, and with classes or geometry."""
    header = header_of(file, {})
    if not columns.images_among(header, {}):
        return False
    return bool(columns.named_as_classes(header) or geometries_of(file, {}))


def owns_boxes(file: Path) -> bool:
    of_manifest = ["image_name", "BoxesString"]
    return _is_text(file) and has_columns(file, CORNERS) and not has_columns(file, of_manifest)


def owns_points(file: Path) -> bool:
    if not _is_text(file) or not has_columns(file, PLACE) or has_columns(file, ["BoxesString"]):
        return False
    has_images = present(columns.RANKED_IMAGES, header_of(file, {}))
    return bool(has_images) and geometries_of(file, {})[:1] == [Geometry("point", PLACE)]


def owns_classes(file: Path) -> bool:
    return file.name.casefold() == "_classes.csv" and has_columns(file, ["filename"])


def owns_metadata(file: Path) -> bool:
    """Recognise Hugging Face's. One with captions or sites alone describes a folder of classes."""
    names = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
    if file.name.casefold() not in names or owns_boxes(file) or owns_points(file):
        return False
    return any(has_columns(file, ["file_name", key]) for key in ("objects", "label", "labels"))


def owns_wheat(file: Path) -> bool:
    is_csv = file.suffix.lower() in (".csv", ".tsv")
    return is_csv and has_columns(file, ["image_id", "bbox", "source"])


def absent_from(file: Path, named: Named) -> list[str]:
    """List the columns that the user named and a table lacks. Some may lie in a cell's JSON."""
    header = header_of(file, named)
    has_json = present(["objects", "annotations", "region_attributes"], header)
    in_json = ("label", "confidence") if has_json else ()
    wanted = [name for role, name in named.items() if name and role not in in_json]
    return [name for name in wanted if not present([name], header)]


def among(files: Sequence[Path], named: Named) -> list[Path]:
    """Find a folder's tables of labels: those that name some of its images."""
    # Kaggle's sample of answers labels the test images, all alike.
    tables = [file for file in files if is_table(file) and "submission" not in file.stem.lower()]
    known = {layout.image_id(image.name) for image in images_among(files if tables else [])}

    def labels_them(file: Path) -> bool:
        header = header_of(file, named)
        choices = columns.images_among(header, named)
        if not choices or absent_from(file, named):
            return False
        with suppress(UserError):
            rows = read_table(file, choices[:1], choices[1:]).rows
            names = (layout.image_id(cell) for row in rows for cell in row.cells.values())
            if not any(name.rpartition("/")[2] in known for name in names):
                return False
            others = read_table(file, choices[:1], other_key=str, whole=False)
            if named.get("label") or columns.of_ones(
                others.others, [r.others for r in others.rows]
            ):
                return True
        return bool(columns.named_as_classes(header) or geometries_of(file, named))

    return without_copies(filter(labels_them, tables))


def without_copies(tables: Iterable[Path]) -> list[Path]:
    """Pass over a workbook that lies beside the CSV file which was saved from it."""
    suffixes = {file: file.suffix.lower() for file in tables}
    saved = {file.with_suffix("") for file in suffixes if suffixes[file] in (".csv", ".tsv")}
    workbooks = {file for file in suffixes if suffixes[file] in sheets.WORKBOOK_SUFFIXES}
    return [f for f in suffixes if f not in workbooks or f.with_suffix("") not in saved]


def geometries_of(file: Path, named: Named) -> list[Geometry]:
    """List the ways in which a table's columns place objects. Beside boxes, points are none."""
    header = header_of(file, named)
    found = columns.geometries_among(header, named)
    if columns.names_geometry(named):
        return found
    found = [each for each in found if len(each.columns) > 1 or _holds_shapes(file, *each.columns)]
    found = [each for each in found if each.form != "point"] or found
    return [] if found and _places_photos(file, header, found[0]) else found


def _holds_shapes(file: Path, column: str) -> bool:
    with suppress(UserError):  # Reading it says what is wrong.
        for whole in (False, True):
            filled = {row[column] for row in read_table(file, [column], whole=whole).rows}
            if filled := filled.difference(BLANK, ["[]", "{}"]):
                break
        return any(map(cells.may_hold_shapes, filled))
    return True


def _places_photos(file: Path, header: Sequence[str], geometry: Geometry) -> bool:
    """Tell whether a point or a footprint says where each image was taken, and marks no object."""
    image, first = columns.images_among(header, {})[:1], geometry.columns[0]
    may_be_so = geometry.form == "point" or first in columns.WKT_CELLS
    if not may_be_so or not image or present([PAGE_MARK], header):
        return False
    with suppress(UserError):
        # An image's second row settles it, and nearly always comes among the first.
        for whole in (False, True):
            optional = ["label", "domain", "split", "group"]
            table = read_table(file, [*image, *geometry.columns], optional, whole=whole)
            if len({row[image[0]] for row in table.rows}) < len(table.rows):
                return False
        if len(table.rows) < 2:
            return False
        labels = {row.get("label") for row in table.rows}
        are_classes = len(labels) > 1 and "" not in labels
        if geometry.form != "point" and not any(cells.is_point(row[first]) for row in table.rows):
            return are_classes and has_columns(file, ["image_name", "domain"])  # A manifest.
        if "label" in table.columns:
            return are_classes
        return bool(table.others) and not columns.named_as_classes(table.others)
    return False
