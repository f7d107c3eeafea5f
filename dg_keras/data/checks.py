"""Everything that is wrong with a data set, found at once."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np

from dg_keras.data.box_checks import odd_boxes
from dg_keras.data.dataset import DomainDataset, Example, Problem, Rendered, classes_of
from dg_keras.data.domains.groups import image_key, stated_group
from dg_keras.data.domains.spellings import spelling_key
from dg_keras.data.io import image_facts
from dg_keras.data.io.gdal_files import NEEDS_THE_EXTRA
from dg_keras.data.io.image_facts import ImageFacts
from dg_keras.data.io.images import HEIC_ADVICE, CheckedFile, Source
from dg_keras.data.io.rasters import NEEDS_A_CHOICE
from dg_keras.data.splits.copies import Copies
from dg_keras.data.splits.leaks import FEW
from dg_keras.data.splits.splitting import Splits
from dg_keras.errors import counted, listed_with_verb

Facts = dict[Example, ImageFacts]

_OF_A_WHOLE_CAMERA = (HEIC_ADVICE, NEEDS_A_CHOICE, NEEDS_THE_EXTRA)
_SMALLEST_DIVISIBLE_DOMAIN = 5  # A tenth of fewer rounds to no image.
_FACTS: WeakKeyDictionary[DomainDataset, Facts] = WeakKeyDictionary()
_COPIES: WeakKeyDictionary[DomainDataset, Copies] = WeakKeyDictionary()


def facts_of(examples: Sequence[Example]) -> Facts:
    """Each example's image size and digest, or its fault. Ready-made features have none."""
    sources = {e: e.source for e in examples if not isinstance(e.source, np.ndarray)}
    by_source = image_facts.decode_all(list(dict.fromkeys(sources.values())))
    return {example: by_source[source] for example, source in sources.items()}


def facts_in(dataset: DomainDataset) -> Facts:
    """The facts of all its examples, found once for each reading of the data."""
    if dataset not in _FACTS:
        _FACTS[dataset] = facts_of(_every_example(dataset))
    return _FACTS[dataset]


def copies_in(dataset: DomainDataset) -> Copies:
    """The copies among its examples, found once for all seeds and folds."""
    if dataset not in _COPIES:
        _COPIES[dataset] = Copies(_every_example(dataset), facts_in(dataset))
    return _COPIES[dataset]


def _every_example(dataset: DomainDataset) -> list[Example]:
    return list(chain(dataset.examples, *dataset.when_unseen.values()))


def checked_images(
    examples: Sequence[Example], facts: Mapping[Example, ImageFacts]
) -> list[Source]:
    """The examples' images. Reading a file that no longer fits its facts raises `DataChanged`."""
    return [
        CheckedFile(example.source, digest)
        if isinstance(example.source, Path | Rendered) and (digest := facts[example].digest)
        else example.source
        for example in examples
        if not isinstance(example.source, np.ndarray)
    ]


def find_problems(dataset: DomainDataset, splits: Splits, facts: Facts) -> list[Problem]:
    """Every problem: errors first, and last the warnings that cannot make a score wrong."""
    problems = [
        *dict.fromkeys(splits.problems),
        *_selection_on_test_domains(splits),
        *divided_groups(dataset, splits),
        *dataset.problems,
        *unreadable_images(facts),
        *flawed_images(facts),
        *contradictions(facts),
        *_nothing_to_learn(dataset, splits),
        *unlearnt_classes(splits.parts, classes_of(splits.parts["train"])),
        *odd_boxes(facts),
        *_repeated_images(facts, splits),
        *_missing_classes(dataset),
        *_small_domains(splits),
    ]
    return sorted(problems, key=lambda problem: problem.severity != "error")


def unreadable_images(facts: Facts) -> Iterator[Problem]:
    if len(facts) > 1 and all(found.missing for found in facts.values()):
        first = next(iter(facts))
        message = (
            f"all {len(facts):,} images are missing; this first one should be {first.source!s}"
        )
        yield Problem("error", first.origin, message)
        return
    for fault in _OF_A_WHOLE_CAMERA:
        if alike := [found.error for found in facts.values() if fault in (found.error or "")]:
            more = f" So too for {counted(len(alike) - 1, 'other image')}." if alike[1:] else ""
            yield Problem("error", "", f"{alike[0]}{more}")
    for example, found in facts.items():
        if found.error and not any(fault in found.error for fault in _OF_A_WHOLE_CAMERA):
            # In a folder data set the origin is the image itself, which the message names.
            origin = "" if example.origin in found.error else example.origin
            yield Problem("error", origin, found.error)


def flawed_images(facts: Facts) -> list[Problem]:
    return image_facts.flaw_problems(facts)


def _selection_on_test_domains(splits: Splits) -> Iterator[Problem]:
    for split, domains in splits.selected_on.items():
        names = listed_with_verb([repr(name) for name in domains])
        message = (
            f"{names} in both val and {split}, and not in "
            f"train. The test domain's own labels then choose the model, so the {split} score is "
            "not that of an unseen domain. Give --val_domains other domains"
        )
        yield Problem("warning", "", message)


def _nothing_to_learn(dataset: DomainDataset, splits: Splits) -> Iterator[Problem]:
    classes = classes_of(splits.parts["train"])
    if not splits.parts["train"]:
        all_malformed = not dataset.examples and any(
            problem.severity == "error" for problem in dataset.problems
        )
        if not all_malformed:  # That is reported already.
            yield Problem("error", "", "no example is in the train split")
    elif not classes:
        yield Problem("error", "", "no training image has a box")
    elif len(classes) == 1 and splits.parts["train"][0].label is not None:
        message = (
            f"every training image is of one class, {classes[0]!r}, so a classifier could give no "
            "other answer. Add images of another class to the domains that train"
        )
        yield Problem("error" if len(splits.parts["train"]) > FEW else "warning", "", message)


def unlearnt_classes(
    parts: Mapping[str, Sequence[Example]], learnt: Sequence[str]
) -> Iterator[Problem]:
    """A split that can only score 0, since none of its classes is among the `learnt` ones."""
    known = set(map(spelling_key, learnt))
    for name, part in parts.items():
        classes = classes_of(part)
        if known and len(part) > FEW and classes and known.isdisjoint(map(spelling_key, classes)):
            message = (
                f"no class of the {name} split is trained on: {listed_with_verb(classes)} "
                f"in it, but {listed_with_verb(learnt)} learnt. Give the same classes the same "
                "names in every domain"
            )
            yield Problem("error", "", message)


def _missing_classes(dataset: DomainDataset) -> Iterator[Problem]:
    present: dict[str, set[str]] = defaultdict(set)
    for example in dataset.examples:
        present[example.domain].update(example.class_names)
    for domain in dataset.domains:
        if absent := [name for name in dataset.classes if name not in present[domain]]:
            noun = "class" if len(absent) == 1 else "classes"
            message = f"the {noun} {listed_with_verb(absent)} missing from the domain {domain!r}"
            yield Problem("warning", "", message)


def _small_domains(splits: Splits) -> Iterator[Problem]:
    if "val" in splits.parts and "val" not in splits.in_distribution:
        return
    sizes = Counter(e.domain for name in ("train", "val") for e in splits.parts.get(name, []))
    for domain, size in sorted(sizes.items()):
        if size < _SMALLEST_DIVISIBLE_DOMAIN:
            message = f"the domain {domain!r} is too small to split: {counted(size, 'image')}"
            yield Problem("warning", "", message)


def _repeated_images(facts: Facts, splits: Splits) -> Iterator[Problem]:
    split_of = {example: name for name, part in splits.parts.items() for example in part}
    firsts: dict[str, Example] = {}
    for example, found in facts.items():
        if example not in split_of:  # It was left out, which a note says.
            continue
        first = firsts.setdefault(found.digest or image_key(example), example)
        if first is example:
            continue
        message = f"{example.name} is the same image as {first.name} ({first.origin})"
        if split_of[example] != split_of[first]:
            message += f", on both sides of a split: {split_of[example]} and {split_of[first]}"
        elif example.domain != first.domain:
            message += f", in two domains: {example.domain} and {first.domain}"
        elif _labelling(example) != _labelling(first):
            message += ", but is labelled otherwise"
        yield Problem("warning", example.origin, message)


def contradictions(facts: Facts) -> Iterator[Problem]:
    """A domain most of whose images are listed several times, with labels that differ."""
    rows: dict[tuple[str, str], list[Example]] = defaultdict(list)
    for example, found in facts.items():
        rows[example.domain, found.digest or image_key(example)].append(example)
    images = Counter(domain for domain, _ in rows)
    disputed: dict[str, list[list[Example]]] = defaultdict(list)
    for (domain, _), same in rows.items():
        if len(same) > 1 and len(set(map(_labelling, same))) > 1:
            disputed[domain].append(same)
    for domain, cases in disputed.items():
        if len(cases) > max(FEW, images[domain] / 2):
            first = cases[0][0]
            other = next(e for e in cases[0] if _labelling(e) != _labelling(first))
            message = (
                f"{len(cases):,} of the {images[domain]:,} images of {domain!r} are listed more "
                f"than once with different labels, as are {first.name} and {other.name}, so no "
                "model can be right. List each image once, with its one class or all its boxes"
            )
            yield Problem("error", other.origin, message)


def _labelling(example: Example) -> tuple[object, ...]:
    return example.class_names, None if example.boxes is None else example.boxes.tobytes()


def divided_groups(dataset: DomainDataset, splits: Splits) -> Iterator[Problem]:
    sides: dict[str, dict[str, Example]] = defaultdict(dict)
    for split, part in splits.parts.items():
        for example in part:
            if (group := stated_group(example)) is not None:
                sides[group].setdefault(split, example)
    for group, examples in sides.items():
        if len(examples) < 2:
            continue
        origin = list(examples.values())[-1].origin
        message = f"the group {group!r} is on both sides of a split: "
        if dataset.whole_groups:
            message += " and ".join(f"{split} ({e.domain})" for split, e in examples.items())
            message += (
                "; hold out all its domains together or, if only its name is shared, "
                "make the site a part of it, as in --group_field site,plot"
            )
            yield Problem("error", origin, message)
        else:
            yield Problem("warning", origin, message + " and ".join(examples))
