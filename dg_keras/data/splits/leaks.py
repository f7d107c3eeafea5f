"""Keeping what is scored out of what is learnt from. Test sets stay whole; training gives way."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from dg_keras.data.dataset import DomainDataset, Example, Problem, classes_of
from dg_keras.data.domains.groups import stated_group
from dg_keras.data.splits.copies import Copies
from dg_keras.errors import counted

FEW = 4
"""So many odd images can fill a tiny domain by accident."""


class _Leak(NamedTuple):
    """Two examples on either side of a split that show one picture, or share a group."""

    learnt: Example
    scored: Example
    group: str | None = None

    def __str__(self) -> str:
        if self.group:
            return f"{self.learnt.name} is in the group {self.group!r} with {self.scored.name}"
        if self.learnt.name == self.scored.name:
            places = f"{self.learnt.origin} and {self.scored.origin}"
            return f"{self.learnt.name} is listed twice ({places})"
        return f"{self.learnt.name} is the same image as {self.scored.name}, or nearly"


def remove_leaks(
    dataset: DomainDataset, parts: dict[str, list[Example]], copies: Copies, notes: list[str]
) -> list[Problem]:
    """Take from `val` what a test split holds too, and from `train` what any other split does.

    Returns:
        An error for each leak that runs through a domain, and so is no accident to mend.
    """
    problems: list[Problem] = []
    for split in ("val", "train"):
        others = [e for name, part in parts.items() if name not in (split, "train") for e in part]
        # Where groups must be whole they were moved, and `checks` reports those that could not be.
        leaks = list(_leaks(parts[split], others, copies, by_group=not dataset.whole_groups))
        if not leaks:
            continue
        leaked = {leak.learnt for leak in leaks}
        kept = [example for example in parts[split] if example not in leaked]
        if error := _too_large(leaks, split, parts[split], kept, others):
            problems.append(error)
            continue
        notes.append(
            f"Left out of {split}: {counted(len(leaked), 'image')} with a copy, or a part of its "
            f"group, among the scored images. For example, {leaks[0]}."
        )
        parts[split] = kept
    return problems


def _leaks(
    learnt: Sequence[Example], scored: Sequence[Example], copies: Copies, *, by_group: bool
) -> Iterator[_Leak]:
    """Yield enough pairs to name each example that has a copy or a group-mate on the other side."""
    for mine, theirs in _shared(learnt, scored, copies.digest_of.get):
        yield from (_Leak(example, theirs[0]) for example in mine)
        yield from (_Leak(mine[0], example) for example in theirs[1:])
    for mine, theirs in _shared(learnt, scored, copies.picture_of.get):
        files = [{copies.digest_of[e]: e for e in side}.values() for side in (mine, theirs)]
        yield from (_Leak(a, b) for a in mine for b in files[1] if not _told_apart(a, b))
        yield from (_Leak(a, b) for a in files[0] for b in theirs if not _told_apart(a, b))
    if by_group:
        for mine, theirs in _shared(learnt, scored, stated_group):
            yield from (_Leak(example, theirs[0], example.group) for example in mine)


def _shared(
    learnt: Sequence[Example], scored: Sequence[Example], key: Callable[[Example], Hashable]
) -> Iterator[tuple[list[Example], list[Example]]]:
    """Yield the examples of both sides that have one key, for each key that both have."""
    sides: dict[Hashable, tuple[list[Example], list[Example]]] = defaultdict(lambda: ([], []))
    for example in scored:
        if (name := key(example)) is not None:
            sides[name][1].append(example)
    for example in learnt:
        if (name := key(example)) in sides:
            sides[name][0].append(example)
    return (pair for pair in sides.values() if pair[0])


def _told_apart(one: Example, other: Example) -> bool:
    """Tell whether two images are in different groups of one domain, which outweighs likeness."""
    has_groups = one.group is not None and other.group is not None
    return one.domain == other.domain and has_groups and one.group != other.group


def _too_large(
    leaks: list[_Leak],
    split: str,
    learnt: Sequence[Example],
    kept: Sequence[Example],
    scored: Sequence[Example],
) -> Problem | None:
    """Give an error if the leaks take up most of a domain, or half of the classes."""
    classes = set(classes_of(learnt))
    lost = classes.difference(classes_of(kept))
    foreign = [leak for leak in leaks if leak.learnt.domain != leak.scored.domain]
    if found := _most_of_a_domain({leak.scored: leak for leak in foreign}, scored):
        leak, share = found
        fault = f"{share} scored images of {leak.scored.domain!r} are also in {split}"
    elif found := _most_of_a_domain({leak.learnt: leak for leak in leaks[::-1]}, learnt):
        leak, share = found
        fault = f"{share} images of {leak.learnt.domain!r} in {split} are also scored"
    elif split == "train" and lost and 2 * len(lost) >= len(classes):
        leak = next(leak for leak in leaks if min(lost) in leak.learnt.class_names)
        fault = f"every training image of the class {min(lost)!r} is also scored"
    else:
        return None
    return Problem("error", "", f"{fault}, as copies or by their group: {leak}. {_remedy(leak)}")


def _most_of_a_domain(
    leaked: dict[Example, _Leak], among: Sequence[Example]
) -> tuple[_Leak, str] | None:
    """Find a domain that is mostly leaked. Give one of its leaks, and its share in words."""
    sizes, counts = (Counter(example.domain for example in side) for side in (among, leaked))
    for example, leak in leaked.items():
        count, size = counts[example.domain], sizes[example.domain]
        if count > max(FEW, size / 2):
            return leak, f"{count:,} of the {size:,}"
    return None


def _remedy(leak: _Leak) -> str:
    ours, theirs = leak.learnt.domain, leak.scored.domain
    if ours != theirs:
        mend = "Remove the copies from one domain"
        if leak.group:
            mend = "If only the groups' names are shared, make the site a part of each"
        return f"{mend}, or hold out both domains, as in --unseen {theirs},{ours}"
    redraw = "To have splits drawn that do not leak, pass --unseen with a domain, or with none"
    if leak.group:
        return f"Put all the rows of a group in one split. {redraw}"
    return (
        f"Remove the copies, or put them in one split. {redraw}. If they are different pictures, "
        "as from a fixed camera, give each a group of its own: --group_pattern '(.+)'"
    )
