"""Kaggle's 2020 wheat CSV: a row per box, with `image_id`, `bbox` and the domain as `source`."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from dg_keras.data.dataset import DomainDataset, Example
from dg_keras.data.io import layout, text_files, walking
from dg_keras.data.io import layout as naming
from dg_keras.data.io import text_files as box_text
from dg_keras.data.io.walking import ImageFinder
from dg_keras.data.readers import columns, parsing
from dg_keras.errors import UserError

CLASS = "wheat_head"


def owns(file: Path) -> bool:
    is_table = file.suffix.lower() in (".csv", ".tsv")
    return is_table and text_files.has_columns(file, ["image_id", "bbox"])


def read(path: Path, files: Sequence[Path]) -> DomainDataset:
    file, *others = [file for file in files if owns(file)]
    if others:
        raise UserError(f"Both {file} and {others[0]} hold boxes. Give the path of one.")
    class_column = columns.class_column(file, ["image_id", "bbox"])
    wanted = ["image_id", "bbox", "source", *filter(None, [class_column])]
    table = text_files.read_table(file, wanted, ["width", "height"])
    problems = list(table.problems)
    image_folders = [file.parent / "images", file.parent / "train"]
    base = layout.root_of(file.parent)
    finder = ImageFinder([file.parent, *image_folders], [base / "images", base / "train"])
    rows_of = defaultdict(list)  # by file, so that two spellings of an id do not divide its boxes
    for row in table.rows:
        with parsing.reporting(row.origin, problems):
            rows_of[finder.find(naming.image_name(row.filled("image_id")))].append(row)
    if not class_column:
        problems += columns.unread_classes(file, rows_of.values())
    examples = []
    for image, rows in rows_of.items():
        first, boxes = rows[0], []
        for row in rows:
            with parsing.reporting(row.origin, problems):
                boxes.append(_box(row, first))
        with parsing.reporting(first.origin, problems):
            if len(boxes) == len(rows):
                example = Example(
                    naming.image_name(first["image_id"]),
                    first["source"],
                    image,
                    boxes=box_text.box_array(boxes),
                    box_labels=tuple(
                        r.filled(class_column) if class_column else CLASS for r in rows
                    ),
                    origin=first.origin,
                    fields={"source": first["source"], **first.others},
                    box_format="xywh",
                    stated_size=parsing.stated_size(first.get("width"), first.get("height")),
                )
                examples.append(example)
    present = [
        i for folder in image_folders if folder.is_dir() for i in walking.image_files(folder)
    ]
    problems += parsing.counted_warnings(
        [image for image in present if image not in rows_of],
        "an image without a row has no known source, and is left out",
    )
    return DomainDataset(naming.dataset_name(path), "detection", examples, problems)


def _box(row: text_files.Row, first: text_files.Row) -> list[float]:
    if row.filled("source").casefold() != first["source"].casefold():
        raise UserError(f"an earlier row gives this image the source {first['source']!r}")
    return parsing.corners_from_size(re.split(r"\s*[,;]\s*|\s+", row["bbox"].strip("[]() ")))
