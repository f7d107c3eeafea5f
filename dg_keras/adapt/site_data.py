"""The images and labels that a user gives `adapt`, read and checked against the run.

Labels come as a data set, which needs no domains here, or as a sheet filled in by hand.
"""

import filecmp
import hashlib
import logging
import os
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from dg_keras.adapt.evidence import FEWEST_LABELLED
from dg_keras.assess.hand_check import QUANTITIES
from dg_keras.assess.sheet import CHECKSUM, NAME, read_sheet
from dg_keras.data.box_faults import odd_boxes
from dg_keras.data.checks import unreadable_images
from dg_keras.data.dataset import (
    PARTLY_LABELLED,
    DomainDataset,
    Example,
    classes_of,
    raise_for_errors,
)
from dg_keras.data.domains.groups import connected
from dg_keras.data.io import layout, text_files, walking
from dg_keras.data.io.bands import BandChoice
from dg_keras.data.io.image_facts import Facts, facts_of
from dg_keras.data.io.tiff import header_of
from dg_keras.data.loading import is_name, load_dataset
from dg_keras.data.readers import formats, manifest
from dg_keras.data.splits.copies import Copies
from dg_keras.data.splits.splitting import Splits
from dg_keras.errors import UserError, counted
from dg_keras.geo.mosaic import PATCH_NAME, Mosaic, UnusableMosaic
from dg_keras.metrics.scoring import positions_by_key
from dg_keras.predict.given_images import GivenImages
from dg_keras.predict.model import Model
from dg_keras.predict.reading import ReadingOptions, read_images
from dg_keras.runs.recorded import flaws_for_run
from dg_keras.runs.run_data import WARNINGS_SHOWN, fingerprint
from dg_keras.runs.seen_images import digest_of
from dg_keras.training.earlier_run import kept_classes

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Site:
    """A new site's images. None is there twice, and classes are named as the run names them."""

    labelled: Sequence[Example] = ()
    unlabelled: Sequence[Example] = ()
    counts: Mapping[Example, float] = field(default_factory=dict)
    """The counts of the labelled images that have no boxes."""
    trained_on: Collection[Example] = ()
    """The labelled images that the old model was trained on. They are fitted to, never scored."""
    related: Mapping[Example, int] = field(default_factory=dict)
    """A number that labelled images share if they are of one group or burst, or are copies."""
    facts: Facts = field(default_factory=dict)
    places: list[str] = field(default_factory=list)
    """Where the images and labels came from."""
    unverified: Mapping[Path, set[str]] = field(default_factory=dict)
    """The images of each sheet of counts that has no checksums, unless they lie beside it."""
    notes: Sequence[str] = ()

    @property
    def tested(self) -> list[Example]:
        return [example for example in self.labelled if example not in self.trained_on]

    def groups_of(self, examples: Sequence[Example]) -> np.ndarray:
        """Number the images from 0, so that related ones share a number."""
        numbers: dict[int | Example, int] = {}
        keys = (self.related.get(example, example) for example in examples)
        return np.array([numbers.setdefault(key, len(numbers)) for key in keys], int)

    def can_test(self, examples: Sequence[Example]) -> bool:
        return len(set(self.groups_of(examples))) >= FEWEST_LABELLED

    def folds_of(self, examples: Sequence[Example], count: int, seed: int) -> list[np.ndarray]:
        """Deal positions into folds to hold out in turn. Related images stay together."""
        groups = list(positions_by_key(list(map(str, self.groups_of(examples)))).values())
        shuffled = [groups[at] for at in np.random.default_rng(seed).permutation(len(groups))]
        folds: list[list[int]] = [[] for _ in range(count)]
        for group in sorted(shuffled, key=len, reverse=True):
            min(folds, key=len).extend(group)
        return [np.array(fold) for fold in folds if fold]

    def fingerprint(self) -> str:
        parts = {"labelled": list(self.labelled), "unlabelled": list(self.unlabelled)}
        content = fingerprint(Splits(parts, [], "last", [], []), self.facts)
        return hashlib.sha256(f"{content}{list(self.counts.values())}".encode()).hexdigest()


def read_site(
    model: Model, images: Any, dataset: Any, choice: BandChoice, most_unlabelled: int, seed: int
) -> Site:
    """Read `adapt`'s `images` and `dataset`, and refuse what the run cannot learn from."""
    if images is None and dataset is None:
        raise UserError("Give the site's --images, a labelled --dataset, or both.")
    recorded, notes = model.recorded, []
    given = {} if images is None else GivenImages.of(images).named
    folder = Path(images).expanduser() if isinstance(images, str | os.PathLike) else None
    domain = folder.resolve().name if folder else "site"
    others = [Example(name, domain, source) for name, source in given.items()]
    labels = _LabelReader(model, others, folder, choice)
    if dataset is not None:
        for source in dataset if isinstance(dataset, list | tuple) else [dataset]:
            labels.add(source)
    elif not most_unlabelled:
        raise UserError(
            f"For {recorded.task}, no way of adapting without labels has proved safe. Give "
            f"--dataset too: boxes or counts for {FEWEST_LABELLED} images or more, such as the "
            "to_check.csv that `dg-keras assess` writes, with its counts filled in."
        )
    if len(others) > most_unlabelled:
        if most_unlabelled:
            notes.append(f"It learnt from a random {most_unlabelled:,} of {len(others):,} images.")
        elif len(others) > len(labels.examples):
            notes.append(f"Images without labels are not used for {recorded.task}.")
        chosen = np.random.default_rng(seed).choice(len(others), most_unlabelled, replace=False)
        others = [others[at] for at in sorted(chosen)]
    for example in labels.examples + others:
        kind = "features" if isinstance(example.source, np.ndarray) else "images"
        if kind != recorded.inputs:
            raise UserError(f"This run's model takes {recorded.inputs}, not {kind}.")
    _require_no_mosaics(model, labels.counts, choice)

    others, examples = choice.on_examples(others), choice.on_examples(labels.examples)
    pairs = zip(labels.examples, examples, strict=True)
    counts = {new: labels.counts[old] for old, new in pairs if old in labels.counts}
    facts = facts_of(examples + others)
    own = {example: facts[example] for example in examples if example in facts}
    flaws = flaws_for_run(model.config, recorded, facts)
    problems = [*unreadable_images(own), *flaws, *odd_boxes(own)]
    raise_for_errors("The site's data", problems)
    model.task.require_visible(model.config, recorded, examples, facts)
    unused = choice.unused(example.source for example in examples + others)
    _warn([*labels.warnings, *unused, *problems])

    distinct = _each_once(examples, counts, facts)
    if dataset is not None and len(distinct) < FEWEST_LABELLED:
        raise UserError(
            f"There are labels for {counted(len(distinct), 'different image')}. It takes at least "
            f"{FEWEST_LABELLED} to tell whether a new model is better."
        )
    broken = {e: facts[e].error for e in others if e in facts and facts[e].error}
    _warn([f"{error} It is left out." for error in broken.values()])
    unlabelled = {digest_of(example, facts): example for example in others if example not in broken}
    if not distinct and not unlabelled:
        raise UserError("There is no image to adapt to.")
    renamed = _with_classes_of_run(distinct.values(), recorded.classes)
    facts |= {new: facts[old] for old, new in renamed.items() if old in facts}
    return Site(
        labelled=list(renamed.values()),
        unlabelled=[example for digest, example in unlabelled.items() if digest not in distinct],
        counts={new: counts[old] for old, new in renamed.items() if old in counts},
        related=_related(list(renamed.values()), facts),
        facts=facts,
        places=labels.places,
        unverified=labels.unverified,
        notes=notes,
    )


class _LabelReader:
    """Gathers the labels of each `--dataset`. A sheet may name `images`, which lie in `folder`."""

    def __init__(
        self, model: Model, images: Sequence[Example], folder: Path | None, choice: BandChoice
    ) -> None:
        self._task, self._quantity = model.task.name, QUANTITIES[model.task.name](model.classes)
        self._images, self._folder, self._choice = images, folder, choice
        self.examples: list[Example] = []
        self.counts: dict[Example, float] = {}
        self.unverified: dict[Path, set[str]] = {}
        self.places = [str(folder.absolute())] if folder else []
        self.warnings: list[str] = []

    def add(self, source: Any) -> None:
        is_path = isinstance(source, str | os.PathLike) and not is_name(source)
        path = Path(source).expanduser().absolute() if is_path else None
        if not (path and path.exists()):
            self.places.append(str(getattr(source, "name", source)))
            self._add_dataset(load_dataset(source), None)
            return
        self.places.append(str(path))
        is_manifest = _has(path, "label", "domain") and not _has(path, CHECKSUM)
        if _has(path, self._quantity.column) and not (is_manifest or _has(path, "BoxesString")):
            self._add_sheet(path)
        else:
            found = load_dataset(_without_domains(path, self._folder) or source)
            self._add_dataset(found, path if _has(path, CHECKSUM) else None)

    def _add_dataset(self, found: DomainDataset, sheet_file: Path | None) -> None:
        # Labelling only some of a site's images is the rule here.
        problems = [problem for problem in found.problems if problem.unless != PARTLY_LABELLED]
        raise_for_errors(found.name, problems)
        if found.task != self._task:
            raise UserError(f"The run is for {self._task}, but {found.name} is for {found.task}.")
        changed: set[str] = set()
        if sheet_file:  # A sheet that was given a column of boxes still says which pictures.
            named = {example.name: example.source for example in found.examples}
            table = text_files.read_table(sheet_file, [NAME, CHECKSUM])
            sheet = read_sheet(sheet_file, table, named, lambda row: row[NAME] in named or None)
            self.warnings += sheet.warnings
            changed = sheet.changed
        self.examples += [example for example in found.examples if example.name not in changed]
        self.warnings += map(str, problems)

    def _add_sheet(self, path: Path) -> None:
        cells = [row[NAME] for row in text_files.read_table(path, [NAME]).rows]
        if any(map(PATCH_NAME.search, cells)):
            raise UserError(
                f"{path} names patches of a mosaic, whose counts are of their middles alone. They "
                "serve `dg-keras assess` as --checked. To adapt, box the pictures in to_label/."
            )
        named, beside = {example.name: example for example in self._images}, set()
        finder = walking.ImageFinder([path.parent, path.parent / "images"])
        for name in sorted({layout.image_name(text_files.from_cell(cell)) for cell in cells}):
            if name and (file := finder.find(name)).is_file():
                beside.add(name)
                given = named.setdefault(name, Example(name, path.parent.name, file)).source
                if isinstance(given, Path) and not filecmp.cmp(given, file, shallow=False):
                    raise UserError(f"In {path}, {name} could be {given} or {file}. Move one.")
        if not named:
            raise UserError(
                f"The images that {path} names are not beside it. Give their folder as --images."
            )
        sources = {name: self._choice.applied(image.source) for name, image in named.items()}
        sheet, is_count = self._quantity.read(path, sources), self._quantity.is_total
        if not sheet.answers:
            raise UserError(f"No row of {path} has its {self._quantity.column} filled in.")
        self.warnings += sheet.warnings
        if sheet.answers.keys() - beside and not sheet.has_checksums:
            if is_count:
                self.unverified[path] = set(sheet.answers)
            if not sheet.is_identified:
                self.warnings.append(
                    f"{path} holds no checksums, so only the images' names show that it is this "
                    "site's."
                )
        for name, answer in sheet.answers.items():
            example = replace(named[name], label=None if is_count else answer, origin=str(path))
            self.examples.append(example)
            if is_count:
                self.counts[example] = answer["count"]


def _has(path: Path, *columns: str) -> bool:
    return path.is_file() and text_files.has_columns(path, [NAME, *columns])


def _without_domains(path: Path, images: Path | None) -> DomainDataset | None:
    """Read a manifest or class/image folders without domains, which `load_dataset` refuses."""
    if formats.recognises(path, needs_domain=False):
        return None
    if manifest.recognises(path, needs_domain=False):
        return manifest.read(path, other_images=[images] if images else [], needs_domain=False)
    files = walking.image_files(path) if path.is_dir() else []
    places = {file: layout.folders_of(file, path) for file in files}
    if {len(folders) for folders in places.values()} != {1}:
        return None
    examples = [
        Example(layout.image_name(f"{label}/{file.name}"), path.name, file, label, origin=str(file))
        for file, (label,) in places.items()
    ]
    return DomainDataset(path.name, "classification", examples)


def _require_no_mosaics(model: Model, examples: Iterable[Example], choice: BandChoice) -> None:
    """Refuse a mosaic's count: a threshold fitted to a shrunken map would not suit its windows."""
    tiffs = {
        e.name: e.source for e in examples if isinstance(e.source, Path) and header_of(e.source)
    }
    if not tiffs:
        return
    read = read_images(model, GivenImages(tiffs), ReadingOptions(choice.bands, choice.value_range))
    for name, source in read.named.items():
        if isinstance(source, UnusableMosaic):
            raise UserError(source.fault)
        if isinstance(source, Mosaic):
            raise UserError(
                f"{name} is a mosaic, or at another scale than the training images, and adapt "
                "reads only photos. Run `dg-keras assess` on it, and box the pictures in to_label/."
            )


def _each_once(
    examples: Sequence[Example], counts: Mapping[Example, float], facts: Facts
) -> dict[str, Example]:
    """Keep one example by each digest, since a copy in another fold would flatter the new model."""
    firsts: dict[str, Example] = {}
    for example in sorted(examples, key=lambda each: each in counts):  # Boxes outrank a count.
        first = firsts.setdefault(digest_of(example, facts), example)
        ours, theirs = ((e.label, counts.get(e, len(e.box_labels))) for e in (first, example))
        if ours != theirs and (first in counts) == (example in counts):
            raise UserError(
                f"{first.name} ({first.origin}) and {example.name} ({example.origin}) are the "
                "same image, but their labels differ. Correct or remove one."
            )
    return firsts


def _related(labelled: Sequence[Example], facts: Facts) -> dict[Example, int]:
    """Number the groups, bursts and copies; not a fixed camera's shots, which are the site."""
    picture_of = Copies(labelled, facts).picture_of
    is_one_group = len({example.group for example in labelled}) == 1  # That is the site itself.

    def links(example: Example) -> list[Hashable]:
        own: list[Hashable] = [("picture", picture_of.get(example, example))]
        if example.group and not is_one_group:
            own.append(("group", example.group))
        return own

    return {e: number for number, unit in enumerate(connected(labelled, links)) for e in unit}


def _with_classes_of_run(
    examples: Collection[Example], classes: Sequence[str]
) -> dict[Example, Example]:
    """Map each example to one whose classes are written as the run writes them."""
    found = classes_of(examples)
    names = {found[at]: classes[old] for at, old in kept_classes(found, classes).items()}
    if unknown := [name for name in found if name not in names]:
        first = next(example for example in examples if unknown[0] in example.class_names)
        raise UserError(
            f"The run does not know {', '.join(map(repr, unknown))}, as in {first.name}. Its "
            f"classes are: {', '.join(classes)}. Correct the labels; or, to add a class, train "
            "with --init_from."
        )
    return {
        e: replace(
            e, label=e.label and names[e.label], box_labels=tuple(names[n] for n in e.box_labels)
        )
        for e in examples
    }


def _warn(warnings: Sequence[object]) -> None:
    for warning in warnings[:WARNINGS_SHOWN]:
        log.warning("Warning: %s", warning)
    if len(warnings) > WARNINGS_SHOWN:
        log.warning("And %s more such warnings.", len(warnings) - WARNINGS_SHOWN)
