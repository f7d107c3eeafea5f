"""Manifests: our own table, with a row per image, its domain, and its label or boxes.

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
from dg_keras.data.io.text_files import CsvTable, Row, column_key, has_columns
from dg_keras.data.io.walking import ImageFinder
from dg_keras.data.readers import columns, parsing, table_kinds
from dg_keras.errors import UserError

REQUIRED = ("image_name", "domain")
OPTIONAL = ("domain", "label", "BoxesString", "LabelsString", "split", "group")
_PLAIN = {"", "imagename", "label", "split", "group"}


def recognises(path: Path, *, needs_domain: bool = True) -> bool:
    if path.is_dir():
        return bool(_manifests_in(path, needs_domain))
    if _is_manifest(path, needs_domain=False):  # Without `domain`, a further column may be it.
        is_plain = set(map(column_key, table_kinds.header_of(path, {}))) <= _PLAIN
        return not (needs_domain and is_plain)
    # One that lacks a column is taken too, so that its owner hears which.
    return has_columns(path, REQUIRED) and not table_kinds.owns(path)


def _is_manifest(file: Path, needs_domain: bool) -> bool:
    """Recognise a manifest's header. A table with a label and places has a row per object."""
    required = REQUIRED if needs_domain else ["image_name"]
    if has_columns(file, [*required, "BoxesString"]):
        return True
    return has_columns(file, [*required, "label"]) and not table_kinds.geometries_of(file, {})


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
    if has_boxes and "LabelsString" not in table.columns:
        problems += _unread_classes(file, table)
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


def _unread_classes(file: Path, table: CsvTable) -> Iterator[Problem]:
    # A row is an image, so only a name or a list shows that a column is about its boxes.
    lists, several = [], [row for row in table.rows if ";" in row["BoxesString"]]
    for column in table.others if several else []:
        if all(r.others[column].count(";") == r["BoxesString"].count(";") for r in several):
            lists.append(column)
    rows, remedy = [row.others for row in table.rows], "rename it 'LabelsString'. If not, remove it"
    for column in dict.fromkeys(columns.named_as_classes(table.others) + lists):
        yield from columns.misnamed(file, rows, column, remedy)
