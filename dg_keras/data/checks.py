"""The checks of a data set and its splits, which find everything that is wrong at once.

`train` runs them before its first step, so a broken test image cannot fail a run at its end.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from dg_keras.data.box_faults import odd_boxes
from dg_keras.data.dataset import (
    CHECKSUM_FORM,
    PAGE_MARK,
    DomainDataset,
    Example,
    Problem,
    as_checksum,
    classes_of,
    group_by,
    name_key,
)
from dg_keras.data.domains.groups import image_key, stated_group
from dg_keras.data.io.image_facts import Facts, flaw_problems
from dg_keras.data.io.images import digest
from dg_keras.data.io.rasters import NEEDS_A_CHOICE
from dg_keras.data.io.tiff import NEEDS_THE_EXTRA
from dg_keras.data.splits.splitting import FEW, Splits
from dg_keras.errors import counted, listed_with_verb

_FAULTS_OF_A_CAMERA = (NEEDS_A_CHOICE, NEEDS_THE_EXTRA)
_SMALLEST_DIVISIBLE_DOMAIN = 5  # A tenth of fewer rounds to no image.
# What R, pandas, databases and spreadsheets write. `NA` may also be North America.
_NO_VALUE = re.compile(r"<?NA>?|#?N/A|n/a|nan|NaN|NAN|NaT|null|NULL|#(REF!|VALUE!|NAME\?|DIV/0!)")
_CODE = re.compile(r"(?!NAN|NULL)[A-Z]{2,4}")


def find_problems(dataset: DomainDataset, splits: Splits, facts: Facts) -> list[Problem]:
    """List every problem: errors first, and last the warnings that cannot make a score wrong."""
    problems = [
        *dict.fromkeys(splits.problems),
        *_selection_on_test_domains(splits),
        *divided_groups(dataset, splits),
        *dataset.problems,
        *unreadable_images(facts),
        *other_pictures(facts),
        *flaw_problems(facts),
        *contradictions(facts),
        *_nothing_to_learn(dataset, splits),
        *unlearnt_classes(splits.parts, classes_of(splits.parts["train"])),
        *odd_boxes(facts),
        *_repeated_images(facts, splits),
        *_missing_classes(dataset),
        *_small_domains(splits),
    ]
    return sorted(problems, key=lambda problem: problem.severity != "error")


def _selection_on_test_domains(splits: Splits) -> Iterator[Problem]:
    for split, domains in splits.selected_on.items():
        names = listed_with_verb([repr(name) for name in domains])
        message = (
            f"{names} in both val and {split}, and not in train. The test domain's own labels "
            f"then choose the model, so the {split} score is not that of an unseen domain. Give "
            "--val_domains other domains"
        )
        yield Problem("warning", "", message)


def divided_groups(dataset: DomainDataset, splits: Splits) -> Iterator[Problem]:
    """Report each group that has images in several splits."""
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


def unreadable_images(facts: Facts) -> Iterator[Problem]:
    """Report each image that is missing or broken; only once, if a whole camera has the fault."""
    if len(facts) > 1 and all(found.missing for found in facts.values()):
        first = next(iter(facts))
        message = f"all {len(facts):,} images are missing; this first one should be {first.file}"
        yield Problem("error", first.origin, message)
        return
    errors = {example: found.error for example, found in facts.items() if found.error}

    def cause(example: Example) -> object:
        return next((fault for fault in _FAULTS_OF_A_CAMERA if fault in errors[example]), example)

    for first, *alike in group_by(errors, cause).values():
        more = f" So too for {counted(len(alike), 'other image')}." if alike else ""
        # In a folder data set the origin is the image itself, which the message names.
        origin = "" if first.origin in errors[first] else first.origin
        yield Problem("error", origin, errors[first] + more)


def other_pictures(facts: Facts) -> Iterator[Problem]:
    """Report images that are not those which were marked, by the checksums that a page saved."""

    def has_changed(example: Example) -> bool:
        stated = example.fields.get(PAGE_MARK, "").lower()
        if facts[example].error or not example.file or not CHECKSUM_FORM.fullmatch(stated):
            return False
        own = facts[example].digest if example.source == example.file else digest(example.file)
        return as_checksum(str(own)) != stated

    if changed := list(filter(has_changed, facts)):
        message = (
            f"{changed[0].file} is not the picture that was marked under that name "
            f"({counted(len(changed), 'such image')} in all). Restore the photos, or mark them "
            f"again. If they were only saved again, write `same` in those rows, under `{PAGE_MARK}`"
        )
        yield Problem("error", changed[0].origin, message)


def contradictions(facts: Facts) -> Iterator[Problem]:
    """Report a domain most of whose images are listed several times, with labels that differ."""
    for domain, own in group_by(facts, lambda example: example.domain).items():
        images = group_by(own, lambda example: facts[example].digest or image_key(example))
        cases = [rows for rows in images.values() if rows[1:] and len(set(map(_labels, rows))) > 1]
        if len(cases) > max(FEW, len(images) / 2):
            first = cases[0][0]
            other = next(row for row in cases[0] if _labels(row) != _labels(first))
            message = (
                f"{len(cases):,} of the {len(images):,} images of {domain!r} are listed more "
                f"than once with different labels, as are {first.name} and {other.name}, so no "
                "model can be right. List each image once, with its one class or all its boxes"
            )
            yield Problem("error", other.origin, message)


def _labels(example: Example) -> tuple[object, ...]:
    return example.class_names, None if example.marks is None else example.marks.tobytes()


def _nothing_to_learn(dataset: DomainDataset, splits: Splits) -> Iterator[Problem]:
    train = splits.parts["train"]
    classes = classes_of(train)
    if not dataset.examples and any(problem.severity == "error" for problem in dataset.problems):
        return  # Every row is malformed, which is reported already.
    if not train:
        yield Problem("error", "", "no example is in the train split")
    elif not classes:
        mark = "point" if dataset.has_points else "box"
        yield Problem("error", "", f"no training image has a {mark}")
    elif len(classes) == 1 and train[0].label is not None:
        message = (
            f"every training image is of one class, {classes[0]!r}, so a classifier could give no "
            "other answer. Add images of another class to the domains that train"
        )
        yield Problem("error" if len(train) > FEW else "warning", "", message)


def unlearnt_classes(
    parts: Mapping[str, Sequence[Example]], learnt: Sequence[str]
) -> Iterator[Problem]:
    """Report a split that can only score 0, since none of its classes is among the `learnt`."""
    known = set(map(name_key, learnt))
    for name, part in parts.items():
        classes = classes_of(part)
        if known and len(part) > FEW and classes and known.isdisjoint(map(name_key, classes)):
            message = (
                f"no class of the {name} split is trained on: {listed_with_verb(classes)} "
                f"in it, but {listed_with_verb(learnt)} learnt. Give the same classes the same "
                "names in every domain"
            )
            yield Problem("error", "", message)


def _repeated_images(facts: Facts, splits: Splits) -> Iterator[Problem]:
    split_of = {example: name for name, part in splits.parts.items() for example in part}
    used = (example for example in facts if example in split_of)  # A note tells of the others.
    for first, *others in group_by(used, lambda e: facts[e].digest or image_key(e)).values():
        for example in others:
            message = f"{example.name} is the same image as {first.name} ({first.origin})"
            if split_of[example] != split_of[first]:
                message += f", on both sides of a split: {split_of[example]} and {split_of[first]}"
            elif example.domain != first.domain:
                message += f", in two domains: {example.domain} and {first.domain}"
            elif _labels(example) != _labels(first):
                message += ", but is labelled otherwise"
            yield Problem("warning", example.origin, message)


def _missing_classes(dataset: DomainDataset) -> Iterator[Problem]:
    present = {(e.domain, name) for e in dataset.examples for name in e.class_names}
    for domain in dataset.domains:
        if absent := [name for name in dataset.classes if (domain, name) not in present]:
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


def suspicious_names(dataset: DomainDataset) -> list[Problem]:
    """Find names that any format can hold, but that their owner is unlikely to mean."""
    return [*_missing_values(dataset), *_misspelt_names(dataset)]


def _missing_values(dataset: DomainDataset) -> Iterator[Problem]:
    """Treat a mark such as `NA` as an empty cell, which is an error for all but a group."""
    users: dict[tuple[str, str], list[Example]] = defaultdict(list)
    for example in dataset.examples:
        for name in dict.fromkeys(example.class_names):
            users["class", name].append(example)
        for kind in ("domain", "split", "group"):
            users[kind, getattr(example, kind) or ""].append(example)
    for (kind, value), examples in users.items():
        # Splits and groups are held in lower case.
        if not _NO_VALUE.fullmatch(value.upper() if kind in ("split", "group") else value):
            continue
        names = {"class": dataset.classes, "domain": dataset.domains}.get(kind, [])
        among_codes = len(names) > 1 and all(map(_CODE.fullmatch, names))
        message = (
            f"{value!r} is read as the {kind} of {counted(len(examples), 'image')}. If it stands "
            "for a missing value, fill it in or leave those images out; if not, spell it out"
        )
        is_harmless = kind == "group" or among_codes
        yield Problem("warning" if is_harmless else "error", examples[0].origin, message)


def _misspelt_names(dataset: DomainDataset) -> Iterator[Problem]:
    """Find slips that make a domain of their own, which `--unseen` would leave in training."""
    for kind, names in [("domain", dataset.domains), ("class", dataset.classes)]:
        firsts: dict[str, str] = {}
        for name in names:
            key = re.sub(r"[.,;]*[\s_-]+", "_", name_key(name)).rstrip(".,;")
            key = re.sub(r"(?<=[^\W\d_])_(?=\d)", "", key)
            if (first := firsts.setdefault(key, name)) != name:
                message = (
                    f"{first!r} and {name!r} look alike, but each is read as a {kind}. "
                    "Spell them alike if they are one, and more differently if they are two"
                )
                yield Problem("error", "", message)
            if re.search(r"[\x00-\x1f\x7f]", name):
                yield Problem("warning", "", f"the {kind} {name!r} holds a control character")
