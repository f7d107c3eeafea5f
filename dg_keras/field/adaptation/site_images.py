"""What a user gives `adapt`, checked against the run."""

import hashlib
import logging
import os
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from dg_keras.data import checks
from dg_keras.data.box_checks import odd_boxes
from dg_keras.data.dataset import Example, classes_of, domains_of, raise_for_errors
from dg_keras.data.domains.groups import connected
from dg_keras.data.io.bands import BandChoice
from dg_keras.data.io.tiff_header import header_of
from dg_keras.data.splits.copies import Copies
from dg_keras.data.splits.splitting import Splits
from dg_keras.errors import UserError, counted
from dg_keras.field.adaptation.site_labels import SiteLabels, read_labels
from dg_keras.geo.mosaic import Mosaic, Refused
from dg_keras.inference.given_images import GivenImages
from dg_keras.inference.given_mosaics import Reader, Reading
from dg_keras.runs.imagery import flaws_for_run
from dg_keras.runs.recorded import Recorded
from dg_keras.runs.run_data import WARNINGS_SHOWN, fingerprint
from dg_keras.runs.seen_images import SeenImage, digest_of
from dg_keras.tasks import task_named
from dg_keras.tasks.adapting import FEWEST_LABELLED, Site, adapting_of
from dg_keras.training.earlier_run import EarlierRun, kept_classes

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SiteImages:
    site: Site
    facts: checks.Facts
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

    facts = checks.facts_of([*labels.examples, *others])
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
    reader = Reader(run.config, run.recorded, Reading(choice.bands, choice.value_range))
    for name, source in reader.read(GivenImages(tiffs, list(tiffs.values()))).named.items():
        if isinstance(source, Refused):
            raise UserError(source.fault)
        if isinstance(source, Mosaic):
            raise UserError(
                f"{name} is a mosaic, or at another scale than the training images, and adapt "
                "reads only photos. Run `dg-keras assess` on it, and box the pictures in to_label/."
            )


def _readable(examples: Sequence[Example], facts: checks.Facts) -> list[Example]:
    broken = {e: facts[e].error for e in examples if e in facts and facts[e].error}
    _warn([f"{error} It is left out." for error in broken.values()])
    return [example for example in examples if example not in broken]


def _each_once(labels: SiteLabels, facts: checks.Facts) -> list[Example]:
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


def _related(labelled: Sequence[Example], facts: checks.Facts) -> dict[Example, int]:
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
