"""The images and labels that a user gives `adapt`, read and checked against the run.

Labels come as a data set, which needs no domains here, or as a sheet filled in by hand.
"""

import filecmp
import hashlib
import logging
import os
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from dg_keras.adapt.evidence import FEWEST_LABELLED
from dg_keras.assess.detector import other_site_warning
from dg_keras.assess.hand_check import QUANTITIES
from dg_keras.assess.sheet import (
    CHECKSUM,
    NAME,
    UNIDENTIFIED,
    FilledSheet,
    images_of_rows,
    read_sheet,
)
from dg_keras.assess.survey import survey
from dg_keras.assess.verdict import weakness_of
from dg_keras.data.box_faults import odd_boxes
from dg_keras.data.checks import unreadable_images
from dg_keras.data.class_names import ClassNames, is_catch_all
from dg_keras.data.dataset import (
    PARTLY_LABELLED,
    DomainDataset,
    Example,
    Problem,
    are_points,
    classes_of,
    raise_for_errors,
)
from dg_keras.data.domains.groups import connected
from dg_keras.data.io import layout, text_files, walking
from dg_keras.data.io.bands import BandChoice
from dg_keras.data.io.image_facts import Facts, facts_of
from dg_keras.data.io.tiff import header_of
from dg_keras.data.loading import is_name, load_dataset
from dg_keras.data.prediction import Scale
from dg_keras.data.readers import formats, manifest
from dg_keras.data.splits.copies import Copies
from dg_keras.data.splits.splitting import Splits
from dg_keras.errors import UserError, counted
from dg_keras.geo.mosaic import PATCH_NAME, Mosaic, UnusableMosaic
from dg_keras.metrics.pairing import class_name_matcher
from dg_keras.metrics.scoring import positions_by_key
from dg_keras.predict.given_images import GivenImages
from dg_keras.predict.model import Model
from dg_keras.predict.predicting import predict_images
from dg_keras.predict.reading import read_images
from dg_keras.runs.recorded import flaws_for_run
from dg_keras.runs.run_data import fingerprint, log_notes, log_warnings
from dg_keras.runs.seen_images import digest_of
from dg_keras.tasks.object_size import estimated_size
from dg_keras.tasks.task import Task
from dg_keras.training.earlier_run import kept_classes

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Site:
    """A new site's images. None is there twice, and classes are named as the run names them."""

    labelled: Sequence[Example] = ()
    unlabelled: Sequence[Example] = ()
    counts: Mapping[Example, float] = field(default_factory=dict)
    """The counts of the labelled images that have no marks."""
    trained_on: Collection[Example] = ()
    """The labelled images that the old model was trained on. They are fitted to, never scored."""
    added_classes: Sequence[str] = ()
    """The classes that no training image shows: those of earlier adaptations, then this site's."""
    related: Mapping[Example, int] = field(default_factory=dict)
    """A number that labelled images share if they are of one group or burst, or are copies."""
    facts: Facts = field(default_factory=dict)
    notes: Sequence[str] = ()
    scale: float | None = None
    """The scale that a detector found its photos to share, if they do."""
    tiles: tuple[int, int] | None = None
    """The span and overlap of the tiles that read them so, unless the run's own way does."""
    scales: Mapping[Example, Scale] = field(default_factory=dict)
    """Each labelled image's scale. It is empty if all are read as training images are."""
    object_size: float | None = None
    """The width of its objects in its own pixels, if they are labelled by points."""

    def task_of(self, model: Model) -> Task:
        """Give a run's task as it scores this site's labels."""
        return model.task.configured(model.config.replace(match_distance=self.object_size))

    @property
    def tested(self) -> list[Example]:
        return [example for example in self.labelled if example not in self.trained_on]

    def true_counts(self, examples: Sequence[Example]) -> np.ndarray:
        return np.array([self.counts.get(example, len(example.box_labels)) for example in examples])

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
    model: Model,
    images: Any,
    sources: Any,
    new_classes: Sequence[str],
    choice: BandChoice,
    most_unlabelled: int,
    seed: int,
    columns: str | Mapping[str, str] | None = None,
) -> Site:
    """Read `images` and the `sources` of labels, and refuse what the run cannot learn from."""
    recorded, notes = model.recorded, []
    classes = _learnable_classes(model, new_classes)
    given = {} if images is None else GivenImages.of(images).named
    folder = Path(images).expanduser() if isinstance(images, str | os.PathLike) else None
    domain = folder.resolve().name if folder else "site"
    others = [Example(name, domain, source) for name, source in given.items()]
    if sources and model.task.counts_objects:  # Its labelled images show the scale.
        most_unlabelled = 0
    annotated: list[Example] = []
    counts: dict[Example, float] = {}
    for source in sources:
        path = path_of(source)
        if path and not columns and _is_sheet(path, QUANTITIES[model.task.name].column):
            answers = _read_answers(model, path, classes, others, choice)
            if model.task.counts_objects:
                counts |= answers
            else:
                annotated += [replace(example, label=label) for example, label in answers.items()]
        else:
            annotated += choice.on_examples(_read_dataset(model, source, folder, given, columns))
    if model.task.counts_objects:
        if model.config.object_size or are_points(annotated):
            annotated = [replace(e, boxes=None, points=e.centres) for e in annotated]
        examples = [*_with_box_classes(annotated, classes), *counts]
    else:
        examples = _with_labels(annotated, classes, model.classes)
    if len(others) > most_unlabelled:
        if most_unlabelled:
            notes.append(f"It learnt from a random {most_unlabelled:,} of {len(others):,} images.")
        elif len(others) > len(examples):
            notes.append("Only the labelled images were used.")
        chosen = np.random.default_rng(seed).choice(len(others), most_unlabelled, replace=False)
        others = [others[at] for at in sorted(chosen)]
    if model.task.counts_objects:
        _require_no_mosaics(model, {example.name: example.source for example in others}, choice)
    others = choice.on_examples(others)
    for example in examples + others:
        kind = "features" if isinstance(example.source, np.ndarray) else "images"
        if kind != recorded.inputs:
            raise UserError(f"This run's model takes {recorded.inputs}, not {kind}.")

    facts = facts_of(examples + others)
    own = {example: facts[example] for example in examples if example in facts}
    flaws = flaws_for_run(model.config, recorded, facts)
    problems = [*unreadable_images(own), *flaws, *odd_boxes(own)]
    raise_for_errors("The site's data", problems)
    broken = {e: facts[e].error for e in others if e in facts and facts[e].error}
    warnings = choice.unused(example.source for example in examples + others)
    warnings += [f"{error} It is left out." for error in broken.values()]
    log_warnings(problems + [Problem("warning", "", text) for text in warnings])

    distinct = _each_once(examples, counts, facts)
    if sources and len(distinct) < FEWEST_LABELLED:
        few = counted(len(distinct), "different image")
        raise UserError(f"Only {few} had labels. Testing a change takes {FEWEST_LABELLED}.")
    unlabelled = {digest_of(example, facts): example for example in others if example not in broken}
    if not distinct and not unlabelled:
        raise UserError("There is no image to adapt to. Give the site's --images or --dataset.")
    labelled = list(distinct.values())
    return Site(
        labelled=labelled,
        unlabelled=[example for digest, example in unlabelled.items() if digest not in distinct],
        counts={example: counts[example] for example in labelled if example in counts},
        added_classes=_added_classes(model, classes, labelled),
        related=_related(labelled, facts),
        facts=facts,
        notes=notes,
        object_size=estimated_size(labelled) if are_points(labelled) else None,
    )


def path_of(source: Any) -> Path | None:
    """Give the file or folder that a source of labels names, if there is one."""
    if not isinstance(source, str | os.PathLike) or is_name(source):
        return None
    path = Path(source).expanduser().absolute()
    return path if path.exists() else None


def _is_sheet(path: Path, column: str) -> bool:
    is_manifest = _has(path, "label", "domain") and not _has(path, CHECKSUM)
    return _has(path, column) and not is_manifest and not _has(path, "BoxesString")


def _has(path: Path, *columns: str) -> bool:
    return path.is_file() and text_files.has_columns(path, [NAME, *columns])


def _read_answers(
    model: Model, path: Path, classes: Sequence[str], given: Sequence[Example], choice: BandChoice
) -> dict[Example, Any]:
    """Read a sheet's label or count for each image, which is one of those `given` or beside it."""
    cells = [row[NAME] for row in text_files.read_table(path, [NAME]).rows]
    if any(map(PATCH_NAME.search, cells)):
        raise UserError(
            f"{path} names patches of a mosaic, whose counts are of their middles alone. They "
            "serve `dg-keras assess` as --checked. To adapt, box the pictures in to_label/."
        )
    named, beside = {example.name: example for example in given}, set()
    finder = walking.ImageFinder([path.parent, path.parent / "images"])
    for name in sorted({layout.image_name(text_files.from_cell(cell)) for cell in cells}):
        if name and (file := finder.find(name)).is_file():
            beside.add(name)
            other = named.setdefault(name, Example(name, path.parent.name, file)).source
            if isinstance(other, Path) and not filecmp.cmp(other, file, shallow=False):
                raise UserError(f"In {path}, {name} could be {other} or {file}. Move one.")
    if not named:
        raise UserError(f"The images of {path} are not beside it. Give their folder as --images.")
    quantity = QUANTITIES[model.task.name](classes)
    sources = {name: choice.applied(example.source) for name, example in named.items()}
    sheet = quantity.read(path, sources)
    if not sheet.answers:
        raise UserError(f"No row of {path} has its {quantity.column} filled in.")
    answers = sheet.answers
    lacks_proof = not sheet.has_checksums and not beside.issuperset(answers)
    if lacks_proof and not sheet.is_identified:
        sheet.warnings.append(UNIDENTIFIED.format(path))
    for warning in sheet.warnings:
        log.warning("Warning: %s", warning)
    if quantity.is_total:
        answers = {name: answer["count"] for name, answer in answers.items()}
        _require_no_mosaics(model, {name: named[name].source for name in answers}, choice)
        if lacks_proof and model.reference and not weakness_of(model.results, quantity):
            own = GivenImages({name: sources[name] for name in answers})
            threshold, attempts = predict_images(model, own)
            found = survey(attempts, len(answers), model.reference, threshold)
            by_model = dict(zip(found.names, found.counts, strict=True))
            if fault := other_site_warning(path, answers, by_model, found.familiar):
                raise UserError(fault)
    return {
        replace(named[name], source=sources[name], origin=str(path)): answer
        for name, answer in answers.items()
    }


def _read_dataset(
    model: Model, source: Any, images: Path | None, given: Mapping[str, Any], columns: Any
) -> list[Example]:
    path = path_of(source)
    plain = _without_domains(path, images) if path and not columns else None
    found = load_dataset(plain or source, columns=columns)
    # Labelling only some of a site's images is the rule here.
    problems = [problem for problem in found.problems if problem.unless != PARTLY_LABELLED]
    raise_for_errors(found.name, problems)
    if found.task != model.task.name:
        raise UserError(f"The run is for {model.task.name}, but {found.name} is for {found.task}.")
    log_notes(found.notes)
    sheet, examples = FilledSheet(), found.examples
    if path and _has(path, CHECKSUM):  # A sheet that was given boxes still says which pictures.
        table = text_files.read_table(path, [NAME, CHECKSUM])
        # Photos that have moved since they were marked are looked for among those given.
        lost = {e.name for e in examples if e.file and not e.file.exists()}
        rows = [row for row in table.rows if layout.image_name(row[NAME]) in lost]
        now = {layout.image_name(x): given[name] for x, name in images_of_rows(rows, given).items()}
        examples = [replace(e, source=now.get(e.name, e.source)) for e in examples]
        named = {example.name: example.source for example in examples}
        sheet = read_sheet(path, table, named, lambda row: row[NAME] in named or None)
    log_warnings([Problem("warning", "", text) for text in sheet.warnings] + problems)
    return [example for example in examples if example.name not in sheet.changed]


def _without_domains(path: Path, images: Path | None) -> DomainDataset | None:
    """Read a manifest without domains, or class/image folders whatever their names."""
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


def _require_no_mosaics(model: Model, named: Mapping[str, Any], choice: BandChoice) -> None:
    """Refuse a mosaic's count: a threshold fitted to a shrunken map would not suit its windows."""
    tiffs = {name: one for name, one in named.items() if isinstance(one, Path) and header_of(one)}
    if not tiffs:
        return
    flags = {"bands": choice.bands, "value_range": choice.value_range}
    read = read_images(model, GivenImages(tiffs), flags)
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
    for example in examples:  # Those with boxes come first, and so outrank a count.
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


def _learnable_classes(model: Model, new_classes: Sequence[str]) -> list[str]:
    """List the run's classes; and for a classifier, `other` and those that the user adds."""
    if model.task.counts_objects:
        if new_classes:
            raise UserError("--new_classes is for classifiers. Train with --init_from instead.")
        return model.classes
    names = ClassNames(model.classes)
    new = [names.meant_by(name.strip()) for name in new_classes if name.strip()]
    return list(dict.fromkeys([*model.classes, *new, names.other]))


def _with_labels(
    examples: Sequence[Example], classes: Sequence[str], of_run: Sequence[str]
) -> list[Example]:
    """Name each label as `classes` do. One that is not among them may be a slip, so it stops."""
    names, in_any_case = ClassNames(classes), class_name_matcher(classes)
    renamed = [replace(e, label=names.meant_by(in_any_case(str(e.label)))) for e in examples]
    if unknown := [example for example in renamed if example.label not in classes]:
        near = names.misspelt_as(str(unknown[0].label))
        hint = f"Did you mean {near!r}?" if near else f"Its classes are: {', '.join(of_run)}."
        raise UserError(
            f"The run does not know {', '.join(map(repr, classes_of(unknown)))}, as in "
            f"{unknown[0].name}. {hint} For an image of none of its classes, the label is "
            f"`{names.other}`. To add a class of its own, give its name as --new_classes."
        )
    return renamed


def _added_classes(model: Model, classes: Sequence[str], labelled: Sequence[Example]) -> list[str]:
    """List the classes that no training image shows, and see that they can be learnt."""
    earlier = [name for each in model.recorded.adaptations for name in each.added_classes]
    found, new = classes_of(labelled), classes[len(model.classes) :]
    if lacking := [name for name in new if name not in found and not is_catch_all(name)]:
        raise UserError(f"--new_classes names {lacking[0]!r}, but no image has that label.")
    added = earlier + [name for name in new if name in found]
    others = sum(example.label not in added for example in labelled)
    if others < min(FEWEST_LABELLED, len(labelled)):
        name = next(name for name in added if name in found)
        raise UserError(
            f"Only {counted(others, 'labelled image')} showed a class that the run was trained on, "
            f"so it would learn that everything at this site is {name!r}. Label at least "
            f"{FEWEST_LABELLED} of those too, and some of each class if you can."
        )
    return added


def _with_box_classes(examples: Sequence[Example], classes: Sequence[str]) -> list[Example]:
    found = classes_of(examples)
    names = {found[at]: classes[old] for at, old in kept_classes(found, classes).items()}
    if unknown := [name for name in found if name not in names]:
        first = next(example for example in examples if unknown[0] in example.class_names)
        raise UserError(
            f"The run does not know {', '.join(map(repr, unknown))}, as in {first.name}. Its "
            f"classes are: {', '.join(classes)}. Correct the labels; or, to add a class, train "
            "with --init_from."
        )
    return [replace(e, box_labels=tuple(names[name] for name in e.box_labels)) for e in examples]
