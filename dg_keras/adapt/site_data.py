"""What a user gives `adapt`, checked against the run."""

import filecmp
import hashlib
import logging
import os
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from dg_keras.adapt.evidence import FEWEST_LABELLED, Site, adapting_of
from dg_keras.assess.classifier import Labels
from dg_keras.assess.detector import Counts
from dg_keras.assess.sheet import CHECKSUM, NAME, read_sheet
from dg_keras.data import checks
from dg_keras.data.box_faults import odd_boxes
from dg_keras.data.dataset import (
    PARTLY_LABELLED,
    DomainDataset,
    Example,
    classes_of,
    domains_of,
    raise_for_errors,
)
from dg_keras.data.domains.groups import connected
from dg_keras.data.io import layout, text_files, walking
from dg_keras.data.io import layout as naming
from dg_keras.data.io.bands import BandChoice
from dg_keras.data.io.image_facts import Facts, facts_of
from dg_keras.data.io.text_files import from_cell
from dg_keras.data.io.tiff import header_of
from dg_keras.data.io.walking import ImageFinder
from dg_keras.data.loading import NAMES, load_dataset
from dg_keras.data.readers import formats, manifest
from dg_keras.data.splits.copies import Copies
from dg_keras.data.splits.splitting import Splits
from dg_keras.errors import UserError, counted
from dg_keras.geo.mosaic import PATCH_NAME, Mosaic, UnusableMosaic
from dg_keras.predict.given_images import GivenImages
from dg_keras.predict.reading import Reader, ReadingOptions
from dg_keras.runs.recorded import Recorded, flaws_for_run
from dg_keras.runs.run_data import WARNINGS_SHOWN, fingerprint
from dg_keras.runs.seen_images import SeenImage, digest_of
from dg_keras.tasks import task_named
from dg_keras.training.earlier_run import EarlierRun, kept_classes

# SEAM A site's labels: a data set, which needs no domains here, or a sheet filled in by hand.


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
    finder = ImageFinder([sheet.parent, sheet.parent / "images"])
    names = {naming.image_name(from_cell(cell)) for cell in cells}
    found = {name: finder.find(name) for name in sorted(names) if name}
    return [
        Example(name, sheet.parent.name, file) for name, file in found.items() if file.is_file()
    ]


def _without_domains(path: Path, images: Path | None) -> DomainDataset | None:
    """The layouts that `load_dataset` refuses, since training needs domains."""
    if not path.exists() or formats.recognises(path, needs_domain=False):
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


log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SiteImages:
    site: Site
    facts: Facts
    places: list[str]
    """Where the images and labels came from."""
    domains: list[str]
    notes: list[str]
    unproven: dict[Path, set[str]]
    """As in `SiteLabels`."""

    @property
    def fingerprint(self) -> str:
        parts = {"labelled": [*self.site.labelled], "unlabelled": [*self.site.unlabelled]}
        content = fingerprint(Splits(parts, [], "last", [], []), self.facts)
        return hashlib.sha256(f"{content}{[*self.site.counts.values()]}".encode()).hexdigest()

    @cached_property
    def stored_names(self) -> dict[str, str]:
        """Each image's name in the new run. Absolute paths lose the folders that all share."""
        names = [example.name for example in (*self.site.labelled, *self.site.unlabelled)]
        paths = [Path(name) for name in names if Path(name).is_absolute()]
        root = os.path.commonpath([path.parent for path in paths]) if paths else ""
        shortened = {path.as_posix(): path.relative_to(root).as_posix() for path in paths}
        return {name: shortened.get(name, name) for name in names}

    @property
    def seen(self) -> list[SeenImage]:
        return [
            SeenImage(self.stored_names[example.name], digest_of(example, self.facts), labelled)
            for labelled, part in ((True, self.site.labelled), (False, self.site.unlabelled))
            for example in part
        ]


def read_site(
    run: EarlierRun, images: Any, dataset: Any, seed: int, choice: BandChoice
) -> SiteImages:
    recorded = run.recorded
    if images is None and dataset is None:
        raise UserError("Give the site's --images, a labelled --dataset, or both.")
    given = {} if images is None else GivenImages.of(images).named
    folder = Path(images).expanduser() if isinstance(images, str | os.PathLike) else None
    name = folder.resolve().name if folder else "site"
    others = [Example(key, name, source) for key, source in given.items()]
    labels = read_labels(dataset, recorded, others, folder, choice)
    most = adapting_of(task_named(recorded.task)).MOST_UNLABELLED
    if dataset is None and not most:
        raise UserError(
            f"For {recorded.task}, no way of adapting without labels has proved safe. Give "
            f"--dataset too: boxes or counts for {FEWEST_LABELLED} images or more, such as the "
            "to_check.csv that `dg-keras assess` writes, with its counts filled in."
        )
    notes = []
    if len(others) > most:
        if most:
            notes.append(f"It learnt from a random {most:,} of the {len(others):,} images.")
        elif len(others) > len(labels.examples):
            notes.append(f"Images without labels are not used for {recorded.task}.")
        chosen = np.random.default_rng(seed).choice(len(others), most, replace=False)
        others = [others[at] for at in sorted(chosen)]
    for example in (*labels.examples, *others):
        _require_inputs(recorded, example)
    _require_no_mosaics(run, labels.counts, choice)
    others, shown = choice.on_examples(others), choice.on_examples(labels.examples)
    pairs = zip(labels.examples, shown, strict=True)
    labels.counts = {new: labels.counts[old] for old, new in pairs if old in labels.counts}
    labels.examples = shown
    labels.warnings += choice.unused(example.source for example in (*shown, *others))

    facts = facts_of([*labels.examples, *others])
    own = {example: facts[example] for example in labels.examples if example in facts}
    flaws = flaws_for_run(run.config, recorded, facts)
    problems = [*checks.unreadable_images(own), *flaws, *odd_boxes(own)]
    raise_for_errors("The site's data", problems)
    task_named(recorded.task).require_visible(run.config, recorded, labels.examples, facts)
    _warn([*labels.warnings, *problems])
    labelled = _each_once(labels, facts)
    if dataset is not None and len(labelled) < FEWEST_LABELLED:
        raise UserError(
            f"There are labels for {counted(len(labelled), 'different image')}. It takes at least "
            f"{FEWEST_LABELLED} to tell whether a new model is better."
        )
    taken = {digest_of(example, facts) for example in labelled}
    unlabelled = {digest_of(e, facts): e for e in _readable(others, facts)}
    if not labelled and not unlabelled:
        raise UserError("There is no image to adapt to.")
    spelt = _in_the_runs_spelling(labelled, recorded.classes)
    facts |= {new: facts[old] for old, new in spelt.items() if old in facts}
    site = Site(
        list(spelt.values()),
        [example for digest, example in unlabelled.items() if digest not in taken],
        {new: labels.counts[old] for old, new in spelt.items() if old in labels.counts},
        related=_related(list(spelt.values()), facts),
    )
    places = [*([str(folder.absolute())] if folder else []), *labels.places]
    domains = domains_of([*labelled, *site.unlabelled])
    return SiteImages(site, facts, places, domains, notes, labels.unproven)


def _require_inputs(recorded: Recorded, example: Example) -> None:
    found = "features" if isinstance(example.source, np.ndarray) else "images"
    if found != recorded.inputs:
        raise UserError(f"This run's model takes {recorded.inputs}, not {found}.")


def _require_no_mosaics(
    run: EarlierRun, counted_ones: Iterable[Example], choice: BandChoice
) -> None:
    """A threshold that was fitted to a shrunken map would not suit its windows."""
    tiffs = {
        e.name: e.source for e in counted_ones if isinstance(e.source, Path) and header_of(e.source)
    }
    if not tiffs:
        return
    reader = Reader(run.config, run.recorded, ReadingOptions(choice.bands, choice.value_range))
    for name, source in reader.read(GivenImages(tiffs, list(tiffs.values()))).named.items():
        if isinstance(source, UnusableMosaic):
            raise UserError(source.fault)
        if isinstance(source, Mosaic):
            raise UserError(
                f"{name} is a mosaic, or at another scale than the training images, and adapt "
                "reads only photos. Run `dg-keras assess` on it, and box the pictures in to_label/."
            )


def _readable(examples: Sequence[Example], facts: Facts) -> list[Example]:
    broken = {e: facts[e].error for e in examples if e in facts and facts[e].error}
    _warn([f"{error} It is left out." for error in broken.values()])
    return [example for example in examples if example not in broken]


def _each_once(labels: SiteLabels, facts: Facts) -> list[Example]:
    """A copy in another fold would flatter the new model. Boxes outrank a count."""
    firsts: dict[str, Example] = {}
    for example in sorted(labels.examples, key=labels.counts.__contains__):
        first = firsts.setdefault(digest_of(example, facts), example)
        said = [(e.label, labels.counts.get(e, len(e.box_labels))) for e in (first, example)]
        if said[0] != said[1] and (first in labels.counts) == (example in labels.counts):
            raise UserError(
                f"{first.name} ({first.origin}) and {example.name} ({example.origin}) are the "
                "same image, but their labels differ. Correct or remove one."
            )
    return list(firsts.values())


def _related(labelled: Sequence[Example], facts: Facts) -> dict[Example, int]:
    """Other shots of a fixed camera are not related: they are what the model will meet here."""
    picture_of = Copies(labelled, facts).picture_of
    is_one_group = len({example.group for example in labelled}) == 1  # That is the site itself.

    def links(example: Example) -> list[Hashable]:
        own: list[Hashable] = [("picture", picture_of.get(example, example))]
        if example.group and not is_one_group:
            own.append(("group", example.group))
        return own

    return {e: number for number, unit in enumerate(connected(labelled, links)) for e in unit}


def _in_the_runs_spelling(
    examples: Sequence[Example], classes: Sequence[str]
) -> dict[Example, Example]:
    found = classes_of(examples)
    spelt = {found[at]: classes[old] for at, old in kept_classes(found, classes).items()}
    if strange := [name for name in found if name not in spelt]:
        holder = next(example for example in examples if strange[0] in example.class_names)
        raise UserError(
            f"The run does not know {', '.join(map(repr, strange))}, as in {holder.name}. Its "
            f"classes are: {', '.join(classes)}. Correct the labels; or, to add a class, train "
            "with --init_from."
        )
    return {
        e: replace(
            e, label=e.label and spelt[e.label], box_labels=tuple(spelt[n] for n in e.box_labels)
        )
        for e in examples
    }


def _warn(warnings: Sequence[object]) -> None:
    for warning in warnings[:WARNINGS_SHOWN]:
        log.warning("Warning: %s", warning)
    if (more := len(warnings) - WARNINGS_SHOWN) > 0:
        log.warning("And %s more such warnings.", more)
