"""A manifest: a table with a row per image, its domain, and its label or boxes."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from dg_keras.data.dataset import DomainDataset, Example, Problem, TaskName
from dg_keras.data.domains.provenance import ways_to_give_domains
from dg_keras.data.io import layout, text_files, walking
from dg_keras.data.io import layout as naming
from dg_keras.data.io import text_files as box_text
from dg_keras.data.io.walking import ImageFinder
from dg_keras.data.readers import columns
from dg_keras.errors import UserError

REQUIRED = ("image_name", "domain")
OPTIONAL = ("label", "BoxesString", "LabelsString", "split", "group")


def recognises(path: Path, *, needs_domain: bool = True) -> bool:
    if path.is_dir():
        return bool(_manifests_in(path, needs_domain))
    # Any other table is taken too, so that its owner hears which column it lacks.
    return path.suffix.lower() in text_files.TABLE_SUFFIXES or text_files.has_columns(
        path, REQUIRED
    )


def is_one(file: Path, *, needs_domain: bool = False) -> bool:
    """A table with a label and corners has a row per box, and is no manifest."""
    required = REQUIRED if needs_domain else REQUIRED[:1]
    if text_files.has_columns(file, [*required, "BoxesString"]):
        return True
    has_labels = text_files.has_columns(file, [*required, "label"])
    return has_labels and not text_files.has_columns(file, columns.CORNERS)


def read(
    path: Path,
    *,
    default_class: str = naming.DEFAULT_CLASS,
    other_images: Sequence[Path] = (),
    needs_domain: bool = True,
) -> DomainDataset:
    """Without `needs_domain`, the column may be absent, as the domains come from elsewhere."""
    file = _only_manifest_in(path, needs_domain) if path.is_dir() else path
    table = _table(file, needs_domain)
    data_name = naming.dataset_name(path)
    detection = _holds_boxes(file, table)
    has_splits = any(row.get("split") for row in table.rows)
    base = layout.root_of(file.parent)
    finder = ImageFinder(
        [file.parent, file.parent / "images", *other_images], [base, base / "images"]
    )
    examples, problems = [], list(table.problems)
    for row in table.rows:
        try:
            name = naming.image_name(row.filled("image_name"))
            boxes = box_text.parse_boxes(row["BoxesString"]) if detection else None
            example = Example(
                name=name,
                domain=row.filled("domain") if "domain" in row.cells else data_name,
                source=finder.find(name),
                label=None if detection else row.filled("label"),
                boxes=boxes,
                box_labels=() if boxes is None else _box_labels(row, len(boxes), default_class),
                split=naming.split_name(row.filled("split")) if has_splits else None,
                group=row.get("group") or None,
                origin=row.origin,
                fields=row.others,
            )
            examples.append(example)
        except UserError as error:
            problems.append(Problem("error", row.origin, str(error)))
    problems += _unread_columns(file, table, detection)
    task: TaskName = "detection" if detection else "classification"
    return DomainDataset(data_name, task, examples, problems)


def _unread_columns(file: Path, table: text_files.Table, detection: bool) -> Iterator[Problem]:
    if not detection and (boxes := columns.named_as_boxes(table.others)):
        message = (
            f"its boxes ({', '.join(boxes)}) are not read. To detect objects, give them as "
            "xmin, ymin, xmax and ymax. To classify whole images, remove or rename those columns"
        )
        yield Problem("error", str(file), message)
    if detection and "LabelsString" not in table.columns:
        # A row is an image, so only a name or a list shows that a column is about its boxes.
        lists = [column for column in table.others if _has_one_per_box(table.rows, column)]
        for column in dict.fromkeys([*columns.named_as_classes(table.others), *lists]):
            yield from columns.passed_over(file, table.rows, column, "LabelsString")


def _has_one_per_box(rows: Sequence[text_files.Row], column: str) -> bool:
    several = (row for row in rows if ";" in row["BoxesString"])
    counts = ((row.others[column].count(";"), row["BoxesString"].count(";")) for row in several)
    return {own == boxes for own, boxes in counts} == {True}


def _table(file: Path, needs_domain: bool) -> text_files.Table:
    if not needs_domain:
        return text_files.read_table(file, REQUIRED[:1], ["domain", *OPTIONAL])
    try:
        return text_files.read_table(file, REQUIRED, OPTIONAL)
    except UserError as error:
        if text_files.has_columns(file, REQUIRED[:1]) and not text_files.has_columns(
            file, REQUIRED
        ):
            raise UserError(f"{error}\n{ways_to_give_domains()}") from None
        raise


def _manifests_in(folder: Path, needs_domain: bool) -> list[Path]:
    tables = [path for path in walking.files_in(folder) if path.suffix.lower() in (".csv", ".tsv")]
    return [path for path in tables if is_one(path, needs_domain=needs_domain)]


def _only_manifest_in(folder: Path, needs_domain: bool) -> Path:
    manifests = _manifests_in(folder, needs_domain)
    if len(manifests) > 1:
        names = ", ".join(path.name for path in manifests)
        raise UserError(
            f"{folder} holds several manifests ({names}). Give the path of one, "
            "or repeat --dataset to join them."
        )
    return manifests[0]


def _holds_boxes(file: Path, table: text_files.Table) -> bool:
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


def _box_labels(row: text_files.Row, count: int, default_class: str) -> tuple[str, ...]:
    if "LabelsString" not in row.cells:
        return (default_class,) * count
    labels = box_text.split_list(row["LabelsString"])
    if count == 0 and len(labels) == 1 and box_text.is_no_box(labels[0]):
        return ()
    if len(labels) != count:
        raise UserError(
            f"'BoxesString' has {count} boxes, but 'LabelsString' {len(labels)} classes"
        )
    if not all(labels):
        raise UserError(f"box {labels.index('') + 1} has no class in 'LabelsString'")
    return tuple(labels)
