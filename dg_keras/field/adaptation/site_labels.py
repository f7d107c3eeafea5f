"""A site's labels: a data set, which needs no domains here, or a sheet filled in by hand."""

import filecmp
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dg_keras.data.dataset import PARTLY_LABELLED, DomainDataset, Example, raise_for_errors
from dg_keras.data.io import layout, naming, text_files, walking
from dg_keras.data.io.bands import BandChoice
from dg_keras.data.io.csv_output import from_cell
from dg_keras.data.loading import NAMES, load_dataset
from dg_keras.data.readers import annotated, manifest
from dg_keras.errors import UserError
from dg_keras.field.checked.checksums import CHECKSUM
from dg_keras.field.checked.counts import Counts
from dg_keras.field.checked.labels import Labels
from dg_keras.field.checked.sheet import NAME, read_sheet
from dg_keras.geo.mosaic import PATCH_NAME
from dg_keras.runs.recorded import Recorded
from dg_keras.tasks import task_named
from dg_keras.tasks.adapting import adapting_of


@dataclass
class SiteLabels:
    examples: list[Example] = field(default_factory=list)
    counts: dict[Example, float] = field(default_factory=dict)
    """Of those that have a count alone."""
    unproven: dict[Path, set[str]] = field(default_factory=dict)
    """For each sheet with no checksums, the images that it counts, unless they lie beside it."""
    places: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def read_labels(
    dataset: Any,
    recorded: Recorded,
    images: Sequence[Example],
    folder: Path | None,
    choice: BandChoice,
) -> SiteLabels:
    """A sheet may name `images`. `folder` is where they lie."""
    labels, column = SiteLabels(), adapting_of(task_named(recorded.task)).SHEET_COLUMN
    several = isinstance(dataset, list | tuple)
    for source in dataset if several else [] if dataset is None else [dataset]:
        is_path = isinstance(source, str | os.PathLike) and source not in NAMES
        path = Path(source).expanduser().absolute() if is_path else None
        labels.places.append(
            str(path if path and path.exists() else getattr(source, "name", source))
        )
        if path and _is_sheet(path, column):
            _add_sheet(labels, path, column, recorded.classes, images, choice)
            continue
        found = load_dataset((path and _without_domains(path, folder)) or source)
        # Labelling only some of a site's images is the rule here.
        found = replace(found, problems=[p for p in found.problems if p.unless != PARTLY_LABELLED])
        raise_for_errors(found.name, found.problems)
        if task_named(found.task) is not task_named(recorded.task):
            raise UserError(
                f"The run is for {recorded.task}, but {found.name} is for {found.task}."
            )
        _add_dataset(labels, found, path)
    return labels


def _is_sheet(path: Path, column: str) -> bool:
    """One with boxes is a manifest, and so is one with labels and domains but no checksums."""
    is_manifest = _has(path, "label", "domain") and not _has(path, CHECKSUM)
    return _has(path, column) and not _has(path, "BoxesString") and not is_manifest


def _has(path: Path, *columns: str) -> bool:
    return path.is_file() and text_files.has_columns(path, [NAME, *columns])


def _add_dataset(labels: SiteLabels, found: DomainDataset, path: Path | None) -> None:
    """A sheet that was given a column of boxes still says which pictures it is for."""
    changed: set[str] = set()
    if path and _has(path, CHECKSUM):
        named = {example.name: example.source for example in found.examples}
        table = text_files.read_table(path, [NAME, CHECKSUM])
        sheet = read_sheet(path, table, named, lambda row: row[NAME] in named or None)
        labels.warnings += sheet.warnings
        changed = sheet.changed
    labels.examples += [example for example in found.examples if example.name not in changed]
    labels.warnings += map(str, found.problems)


def _add_sheet(
    labels: SiteLabels,
    path: Path,
    column: str,
    classes: Sequence[str],
    images: Sequence[Example],
    choice: BandChoice,
) -> None:
    named = {example.name: example for example in images}
    names = [row[NAME] for row in text_files.read_table(path, [NAME]).rows]
    if any(map(PATCH_NAME.search, names)):
        raise UserError(
            f"{path} names patches of a mosaic, whose counts are of their middles alone. They "
            "serve `dg-keras assess` as --checked. To adapt, box the pictures in to_label/."
        )
    besides = _images_beside(path, names)
    for beside in besides:
        given = named.setdefault(beside.name, beside).source
        if isinstance(given, Path) and not filecmp.cmp(given, str(beside.source), shallow=False):
            raise UserError(
                f"In {path}, {beside.name} could be {given} or {beside.source!s}. Move one."
            )
    if not named:
        raise UserError(
            f"The images that {path} names are not beside it. Give their folder as --images."
        )
    reader = {"count": Counts, "label": Labels}[column](classes)
    sheet = reader.read(path, {name: choice.applied(image.source) for name, image in named.items()})
    if not sheet.answers:
        raise UserError(f"No row of {path} has its {column} filled in.")
    labels.warnings += sheet.warnings
    elsewhere = sheet.answers.keys() - {image.name for image in besides}
    if elsewhere and column == "count" and not sheet.has_checksums:
        labels.unproven[path] = set(sheet.answers)
    if elsewhere and not sheet.is_identified:
        labels.warnings.append(
            f"{path} holds no checksums, so only the images' names show that it is this site's."
        )
    for name, answer in sheet.answers.items():
        image, label = named[name], answer if isinstance(answer, str) else None
        labels.examples.append(Example(name, image.domain, image.source, label, origin=str(path)))
        if label is None:
            labels.counts[labels.examples[-1]] = answer["count"]


def _images_beside(sheet: Path, cells: Sequence[str]) -> list[Example]:
    finder = naming.ImageFinder([sheet.parent, sheet.parent / "images"])
    names = {naming.image_name(from_cell(cell)) for cell in cells}
    found = {name: finder.find(name) for name in sorted(names) if name}
    return [
        Example(name, sheet.parent.name, file) for name, file in found.items() if file.is_file()
    ]


def _without_domains(path: Path, images: Path | None) -> DomainDataset | None:
    """The layouts that `load_dataset` refuses, since training needs domains."""
    if not path.exists() or annotated.recognises(path, needs_domain=False):
        return None
    if manifest.recognises(path, needs_domain=False):
        return manifest.read(path, other_images=[images] if images else [], needs_domain=False)
    files = walking.image_files(path) if path.is_dir() else []
    places = {file: layout.folders_of(file, path) for file in files}
    if {len(folders) for folders in places.values()} != {1}:
        return None
    examples = [
        Example(naming.image_name(f"{label}/{file.name}"), path.name, file, label, origin=str(file))
        for file, (label,) in places.items()
    ]
    return DomainDataset(path.name, "classification", examples)
