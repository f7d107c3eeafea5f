"""A manifest: a table with a row per image, its domain, and its label or boxes.

    image_name,BoxesString,LabelsString,domain,split
    a.jpg,10 20 50 60;70 20 95 64,head;weed,north,train
    b.jpg,no_box,,south,test

`label` stands in place of the boxes for classification. Images lie beside the file or in `images/`.
Rows of one `group` stay in one split, and further columns are fields.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

from dg_keras.data.dataset import DomainDataset, Example, Problem, TaskName
from dg_keras.data.domains.provenance import ways_to_give_domains
from dg_keras.data.io import layout, text_files, walking
from dg_keras.data.io.text_files import Row, Table, has_columns
from dg_keras.data.readers import parsing, unread_labels
from dg_keras.errors import UserError

REQUIRED = ("image_name", "domain")
OPTIONAL = ("label", "BoxesString", "LabelsString", "split", "group")


def recognises(path: Path, *, needs_domain: bool = True) -> bool:
    if path.is_dir():
        return bool(_manifests_in(path, needs_domain))
    # Any other table is taken too, so that its owner hears which column it lacks.
    return path.suffix.lower() in text_files.TABLE_SUFFIXES or has_columns(path, REQUIRED)


def is_manifest(file: Path, *, needs_domain: bool = False) -> bool:
    """Recognise a manifest's header. A table with a label and corners has a row per box."""
    required = REQUIRED if needs_domain else ["image_name"]
    if has_columns(file, [*required, "BoxesString"]):
        return True
    return has_columns(file, [*required, "label"]) and not has_columns(file, unread_labels.CORNERS)


def read(
    path: Path,
    *,
    default_class: str = layout.DEFAULT_CLASS,
    other_images: Sequence[Path] = (),
    needs_domain: bool = True,
) -> DomainDataset:
    """Read a manifest, or the only one in a folder.

    Args:
        path: the file or its folder.
        default_class: the class of boxes, if the table names none.
        other_images: further folders in which its images may lie.
        needs_domain: whether it must have the column `domain`.
    """
    file, *others = _manifests_in(path, needs_domain) if path.is_dir() else [path]
    if others:
        names = ", ".join(each.name for each in [file, *others])
        raise UserError(
            f"{path} holds several manifests ({names}). Give the path of one, "
            "or repeat --dataset to join them."
        )
    table, data_name = _table(file, needs_domain), layout.dataset_name(path)
    has_boxes = _holds_boxes(file, table)
    has_splits = any(row.get("split") for row in table.rows)
    base = layout.root_of(file.parent)
    folders = [file.parent, file.parent / "images", *other_images]
    finder = walking.ImageFinder(folders, [base, base / "images"])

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
    return [path for path in tables if is_manifest(path, needs_domain=needs_domain)]


def _table(file: Path, needs_domain: bool) -> Table:
    if not needs_domain:
        return text_files.read_table(file, ["image_name"], ["domain", *OPTIONAL])
    try:
        return text_files.read_table(file, REQUIRED, OPTIONAL)
    except UserError as error:
        if has_columns(file, ["image_name"]) and not has_columns(file, REQUIRED):
            raise UserError(f"{error}\n{ways_to_give_domains()}") from None
        raise


def _holds_boxes(file: Path, table: Table) -> bool:
    present = [column for column in ("label", "BoxesString") if column in table.columns]
    if not present:
        raise UserError(
            f"{file}: the header needs 'label' (for classification) "
            "or 'BoxesString' (for detection)."
        )
    filled = [column for column in present if any(row[column] for row in table.rows)] or present
    if len(filled) > 1:
        raise UserError(
            f"{file}: with both 'label' and 'BoxesString', the task is unclear. "
            "Remove or rename one; the classes of boxes go in 'LabelsString'."
        )
    return filled == ["BoxesString"]


def _box_labels(row: Row, count: int, default_class: str) -> tuple[str, ...]:
    if "LabelsString" not in row.cells:
        return (default_class,) * count
    labels = text_files.split_list(row["LabelsString"])
    if count == 0 and len(labels) == 1 and text_files.is_no_box(labels[0]):
        return ()
    if len(labels) != count:
        raise UserError(
            f"'BoxesString' has {count} boxes, but 'LabelsString' {len(labels)} classes"
        )
    if not all(labels):
        raise UserError(f"box {labels.index('') + 1} has no class in 'LabelsString'")
    return tuple(labels)


def _unread_columns(file: Path, table: Table, has_boxes: bool) -> Iterator[Problem]:
    if not has_boxes and (boxes := unread_labels.named_as_boxes(table.others)):
        message = (
            f"its boxes ({', '.join(boxes)}) are not read. To detect objects, give them as "
            "xmin, ymin, xmax and ymax. To classify whole images, remove or rename those columns"
        )
        yield Problem("error", str(file), message)
    if has_boxes and "LabelsString" not in table.columns:
        # A row is an image, so only a name or a list shows that a column is about its boxes.
        lists = [column for column in table.others if _has_one_per_box(table.rows, column)]
        for column in dict.fromkeys(unread_labels.named_as_classes(table.others) + lists):
            yield from unread_labels.misnamed_classes(file, table.rows, column, "LabelsString")


def _has_one_per_box(rows: Sequence[Row], column: str) -> bool:
    several = (row for row in rows if ";" in row["BoxesString"])
    fits = {row.others[column].count(";") == row["BoxesString"].count(";") for row in several}
    return fits == {True}
