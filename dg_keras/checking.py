"""`dg.check`: a data set's summary, its faults, and contact sheets. Needs no TensorFlow."""

import hashlib
import itertools
import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from tabulate import tabulate

from dg_keras import files, outputs
from dg_keras.config.keys import Config
from dg_keras.config.private_paths import without_folders
from dg_keras.data.checks import find_problems
from dg_keras.data.dataset import DomainDataset, Example, Problem, classes_of, images_of
from dg_keras.data.domains.originals import originals_of
from dg_keras.data.io import images
from dg_keras.data.io.image_facts import Facts, facts_in
from dg_keras.data.loading import DataSource
from dg_keras.data.splits.splitting import Splits, has_no_test_to_spare, split_dataset
from dg_keras.errors import UserError, counted
from dg_keras.metrics.detection import DETECTION_F1
from dg_keras.metrics.scoring import shortlist
from dg_keras.pages.rendering import encodable, visible
from dg_keras.runs.results import MOST_CLASSES, metric_for
from dg_keras.runs.run_data import read_data, source_of, split_as_configured

MOST_SHEETS = 100
_LARGEST_CLASSES = 5  # A table of many classes shows this many of the largest, then the smallest.
_COLUMNS, _ROWS, _CELL_SIDES, _LINE, _GAP = 4, 3, (200, 480), 22, 6
_COLOURS = ("#00c8ff", "#ff2878", "#ffd600", "#b478ff", "#ff8c00", "#50ff78", "#ffffff", "#ff9ed2")
_DOT = 2.5  # A point's radius on a sheet.
_SHEET_VERSION = b"dg_keras contact sheet 2"  # Raise it when sheets change, to renew cached ones.


def check(
    dataset: DataSource | Sequence[DataSource],
    *,
    data_dir: str | Path | None = None,
    split_scheme: str | None = None,
    columns: str | Mapping[str, str] | None = None,
    side_csv: str | Path | None = None,
    domain_pattern: str | None = None,
    domain_field: str | None = None,
    group_pattern: str | None = None,
    group_field: str | None = None,
    bands: str | Sequence[int] = (),
    value_range: str | Sequence[float] = (),
    unseen: str | Sequence[str] = (),
    val_domains: str | Sequence[str] = (),
    sheets: str | Path | None = None,
) -> "DataCheck":
    """Count a data set's examples, decode every image, and list every problem.

    It also draws a contact sheet for each domain: a sample of its images, with their labels. Only
    data that cannot be read at all raises an error.

    Args:
        dataset: the data. It and the keywords up to `group_field` are as `load_dataset` takes them.
        bands: the bands of a TIFF that serve as red, green and blue.
        value_range: the values for black and white, in images of more than 8 bits.
        unseen: the domains to test on.
        val_domains: whole domains to validate on.
        sheets: a folder for the contact sheets, or `"none"`. By default, in the cache folder.

    Example:
        >>> import dg_keras as dg
        >>> found = dg.check("shapes", unseen="sketch", sheets="none")
        >>> list(found["domains_by_split"]["test"]), found.errors
        (['sketch'], [])
    """
    config = Config(
        data_dir=data_dir,
        split_scheme=split_scheme,
        columns=columns,
        side_csv=side_csv,
        domain_pattern=domain_pattern,
        domain_field=domain_field,
        group_pattern=group_pattern,
        group_field=group_field,
        bands=bands,
        value_range=value_range,
        unseen=unseen,
        val_domains=val_domains,
    )
    source: dict[str, Any] = source_of(config) | {"dataset": dataset}
    data = read_data(**source)
    if not (config.unseen or data.has_splits or has_no_test_to_spare(data)):
        config = config.replace(unseen="none")
    if data.examples:
        splits = split_as_configured(data, config)
    else:  # Every row is at fault, and all are to be listed.
        splits = split_dataset(data, unseen=["none"])
    found = _summary(data, splits)
    if sheets == "none":
        return found
    folder = Path(sheets).expanduser() if sheets else None
    if folder:
        _require_outside(folder, dataset, data)
    try:
        found["sheets"] = _write_sheets(data, folder)
    except OSError as error:
        if folder:
            raise
        note = f"The cache cannot take the contact sheets ({error}). Pass --sheets DIR."
        found["notes"].append(note)
    if len(data.domains) > len(found["sheets"]) == MOST_SHEETS:
        found["notes"].append(f"Only the first {MOST_SHEETS} domains have a contact sheet.")
    return found


class DataCheck(dict[str, Any]):
    """The result of `check`, as `--json` prints it. It shows itself as the command's text."""

    @property
    def errors(self) -> list[Problem]:
        """The problems that would stop training."""
        return [Problem(**found) for found in self["problems"] if found["severity"] == "error"]

    def __repr__(self) -> str:
        tables = "\n\n".join(self._tables("simple"))
        return encodable("\n".join([*self._heading(), f"\n{tables}\n", *self._remarks()]))

    def _repr_html_(self) -> str:
        title, classes = map(escape, self._heading())
        remarks = "".join(f"<div>{escape(remark)}</div>" for remark in self._remarks())
        return encodable(
            f"<p><b>{title}</b><br>{classes}</p>{''.join(self._tables('html'))}"
            f'<div style="max-height: 30em; overflow: auto; white-space: pre-wrap">{remarks}</div>'
        )

    def _heading(self) -> list[str]:
        counts = [counted(self["examples"], "example"), counted(len(self["domains"]), "domain")]
        if self["boxes"]:
            mark = "point" if self["marks"] == "points" else "box"
            counts.insert(1, counted(self["boxes"], mark, self["marks"]))
        if self["empty_images"]:
            counts.append(counted(self["empty_images"], "empty image"))
        return [
            f"{self['dataset']}: {self['task']}, {', '.join(counts)}",
            f"Classes: {shortlist(self['classes'], MOST_CLASSES)}",
        ]

    def _tables(self, form: str) -> list[str]:
        columns = dict(self["domains_by_split"])
        if self["groups_by_domain"]:
            columns["groups"] = self["groups_by_domain"]
        tables = [_grid("domain", self["domains"], columns, form)]
        names, counts = self["classes"], self["class_counts"]
        if len(names) > MOST_CLASSES:
            by_size = sorted(names, key=lambda name: -counts[name])
            gap = f"({len(names) - MOST_CLASSES:,} more in --json)"
            names = [*by_size[:_LARGEST_CLASSES], gap, *by_size[_LARGEST_CLASSES - MOST_CLASSES :]]
        if len(names) > 1:
            columns = {self["marks"] if self["boxes"] else "images": counts}
            for split, own in self["classes_by_split"].items():
                columns[split] = dict.fromkeys(counts, 0) | own
            tables.append(_grid("class", names, columns, form))
        return tables

    def _remarks(self) -> Iterator[str]:
        if groups := Counter(self["groups"]):
            largest = ", ".join(f"{name} ({size:,})" for name, size in groups.most_common(3))
            yield (
                f"Groups: {len(groups):,}, with {counted(groups.total(), 'image')} in all. "
                f"The largest: {largest}"
            )
        if sheets := self["sheets"]:
            yield f"Contact sheets: {Path(next(iter(sheets.values()))).parent}"
        yield from self["notes"]
        yield from (f"{found['severity']}: {Problem(**found)}" for found in self["problems"])
        errors = len(self.errors)
        yield f"{counted(errors, 'error')}, {counted(len(self['problems']) - errors, 'warning')}"


def _grid(title: str, names: Sequence[str], columns: dict[str, dict[str, int]], form: str) -> str:
    return tabulate(
        [[name, *(sizes.get(name, "") for sizes in columns.values())] for name in names],
        headers=[title, *columns],
        tablefmt=form,
        disable_numparse=True,
        colglobalalign="right",
        colalign=["left"] if names else None,
    )


def _summary(dataset: DomainDataset, splits: Splits) -> DataCheck:
    examples, parts = dataset.examples, splits.parts
    problems = find_problems(dataset, splits, facts_in(dataset))
    groups = {(e.domain, e.group) for part in parts.values() for e in part if e.group}
    notes = [*dataset.notes, *splits.notes]
    if dataset.has_points:
        notes.append("Points are scored by F1, paired one to one within an object's width.")
    elif metric_for(dataset, splits) == DETECTION_F1:
        notes.append("Empty images are common, so detectors are scored by F1.")
    return DataCheck(
        dataset=dataset.name,
        task=dataset.task,
        examples=len(dataset),
        boxes=sum(len(example.box_labels) for example in examples),
        marks="points" if dataset.has_points else "boxes",
        classes=list(dataset.classes),
        empty_images=sum(e.marks is not None and not e.box_labels for e in examples),
        class_counts=_class_counts(examples),
        classes_by_split={name: _class_counts(part) for name, part in parts.items()},
        classes_by_domain={name: _class_counts(own) for name, own in _by_domain(examples).items()},
        domains=_tally(example.domain for example in examples),
        groups=_tally(example.group for example in examples if example.group is not None),
        splits={name: len(part) for name, part in parts.items()},
        domains_by_split={name: _tally(e.domain for e in part) for name, part in parts.items()},
        groups_by_domain=_tally(domain for domain, _ in groups),
        in_distribution=splits.in_distribution,
        selection=splits.selection,
        notes=notes,
        problems=[
            {"severity": p.severity, "origin": p.origin, "message": p.message} for p in problems
        ],
        sheets={},
    )


def _by_domain(examples: Iterable[Example]) -> dict[str, list[Example]]:
    found = defaultdict(list)
    for example in examples:
        found[example.domain].append(example)
    return dict(sorted(found.items()))


def _class_counts(examples: Sequence[Example]) -> dict[str, int]:
    """Count each class's images or, for detection, its boxes."""
    return _tally(name for example in examples for name in example.class_names)


def _tally(names: Iterable[str]) -> dict[str, int]:
    return dict(sorted(Counter(names).items()))


def _require_outside(folder: Path, given: object, dataset: DomainDataset) -> None:
    """Refuse a folder among the data, where a sheet would be read as one of its images."""
    sources = given if isinstance(given, list | tuple) else [given]
    places = {Path(each).expanduser() for each in sources if isinstance(each, str | os.PathLike)}
    for example in dataset.examples:
        if file := example.file:
            named_by_path = file.as_posix().endswith(f"/{example.name}")
            places.add(file.parents[example.name.count("/") if named_by_path else 0])
    for place in places:
        if folder.resolve().is_relative_to(place.resolve()):
            raise UserError(f"--sheets {folder} is inside the data, in {place}. Choose another.")


def _write_sheets(dataset: DomainDataset, folder: Path | None) -> dict[str, str]:
    """Write each domain's sheet into `folder`, or else into the cache, where it is drawn once."""
    facts = facts_in(dataset)
    readable = _by_domain(example for example, found in facts.items() if found.size)
    samples = {domain: _sample(readable[domain]) for domain in list(readable)[:MOST_SHEETS]}
    titles = {domain: f"{domain}: {counted(len(readable[domain]), 'image')}" for domain in samples}
    shown = [example for sample in samples.values() for example in sample]
    captions = {
        e: e.label or f"{without_folders(str(original.path))} ({len(e.box_labels)})"
        for e, original in originals_of(shown).items()
    }
    colours = dict(zip(dataset.classes, itertools.cycle(_COLOURS)))
    drawn = [(facts[e].digest, e.box_labels, np.asarray(e.marks).tolist()) for e in shown]
    key = ascii([_SHEET_VERSION, titles, colours, drawn, *captions.values()])
    name = f"{_file_stem(dataset.name)}-{hashlib.sha256(key.encode()).hexdigest()[:12]}"
    paths = _sheet_paths(samples, folder or files.cache_dir() / "sheets" / name)
    digests = (found.digest for found in facts.values() if found.digest)
    with outputs.claimed(list(paths.values()), made_from=digests) if folder else nullcontext():
        for domain, path in paths.items():
            if folder or not path.exists():
                sheet = _sheet(titles[domain], samples[domain], captions, colours, facts)
                with files.atomic(path) as target:
                    sheet.save(target, quality=90, subsampling=0)
    return {domain: str(path) for domain, path in paths.items()}


def _sample(examples: Sequence[Example]) -> list[Example]:
    """Pick a sheet's images evenly over the names, and over groups if there are enough."""
    ordered = sorted(examples, key=lambda example: example.name)
    one_a_group = list({example.group or example: example for example in ordered}.values())
    pool = one_a_group if len(one_a_group) >= _COLUMNS * _ROWS else ordered
    count = min(len(pool), _COLUMNS * _ROWS)
    return [pool[at * len(pool) // count] for at in range(count)]


def _sheet_paths(domains: Iterable[str], folder: Path) -> dict[str, Path]:
    paths, taken = {}, set()
    for domain in domains:
        stem = _file_stem(domain)
        while stem.casefold() in taken:
            stem += "+"
        taken.add(stem.casefold())
        paths[domain] = folder / f"{stem}.jpg"
    return paths


def _file_stem(name: str) -> str:
    return re.sub(r"[^\w-]", "_", name)[:50]


def _sheet(
    title: str,
    sample: Sequence[Example],
    captions: Mapping[Example, str],
    colours: Mapping[str, str],
    facts: Facts,
) -> Image.Image:
    sizes = [facts[example].size or (1, 1) for example in sample]
    side = int(np.clip(np.max(sizes), *_CELL_SIDES))
    cells = [_cell(e, size, side, colours) for e, size in zip(sample, sizes, strict=True)]
    across, down = side + _GAP, max(cell.height for cell in cells) + _LINE + _GAP
    rows = math.ceil(len(cells) / _COLUMNS)
    sheet = Image.new("RGB", (_COLUMNS * across + _GAP, rows * down + _LINE + 2 * _GAP), "#202020")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(14)
    legend = classes_of(example for example in sample if example.marks is not None)
    left = float(_GAP)
    for text, colour in [(title, "white"), *((name, colours[name]) for name in legend)]:
        pen.text((left, _GAP), visible(text), colour, font)
        left += font.getlength(visible(text)) + _LINE
    for at, (example, cell) in enumerate(zip(sample, cells, strict=True)):
        x, y = _GAP + at % _COLUMNS * across, _LINE + 2 * _GAP + at // _COLUMNS * down
        sheet.paste(cell, (x, y))
        caption = visible(captions[example])[-200:]
        while font.getlength(caption) > side:
            caption = caption[1:]
        pen.text((x, y + cell.height + 2), caption, "#d0d0d0", font)
    return sheet


def _cell(
    example: Example, size: tuple[int, int], side: int, colours: Mapping[str, str]
) -> Image.Image:
    cell = images.picture(images_of([example])[0], side)
    cell = cell.resize([max(1, round(length * side / max(size))) for length in size])
    pen = ImageDraw.Draw(cell)
    if example.points is not None:
        for point, name in zip(example.points * cell.size / size, example.box_labels, strict=True):
            pen.ellipse([*(point - _DOT), *(point + _DOT)], colours[name], outline="black")
    if example.boxes is not None:
        corners = np.sort(example.boxes.reshape(-1, 2, 2), axis=1) * cell.size / size
        for box, name in zip(corners, example.box_labels, strict=True):
            pen.rectangle(box.ravel().tolist(), outline=colours[name])
    return cell
