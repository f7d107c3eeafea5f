"""Which examples train, which select the model, and which stay unseen until it is scored.

What is scored is kept out of what is learnt from. Test sets stay whole; training gives way.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from dg_keras.data.dataset import (
    PAGE_MARK,
    DomainDataset,
    Example,
    Problem,
    classes_of,
    domains_of,
    group_by,
)
from dg_keras.data.domains import groups
from dg_keras.data.domains.provenance import one_domain_message
from dg_keras.data.splits.copies import Copies
from dg_keras.data.splits.drawn_parts import (
    FEWEST_IMAGES,
    GAP_SCHEMES,
    Parts,
    halve_test,
    hold_out,
    set_oracle_apart,
)
from dg_keras.errors import UserError, counted, listed_with_verb

Selection = Literal["source_validation", "held_out_domains", "test_domain", "last", "oracle"]
FEW = 4  # The most odd images that can fill a tiny domain by accident.


@dataclass(frozen=True)
class Splits:
    """A data set as a run divides it."""

    parts: Parts
    """The examples of `train`; and of `val`, `test` and further splits, if they have any."""
    unseen: list[str]  # The test domains that are absent from training.
    selection: Selection
    in_distribution: list[str]  # The splits that share a domain with `train`.
    notes: list[str]
    selected_on: dict[str, list[str]] = field(default_factory=dict)
    """Each scored split's domains that are in `val` and not in `train`, and so are not unseen."""
    problems: list[Problem] = field(default_factory=list)  # The leaks that are too large to mend.
    drawn_scheme: str | None = None  # The scheme, if it was drawn here and is not the data's own.

    @property
    def sources(self) -> list[Example]:
        """The examples that may shape a model: those of `train` and `val`."""
        return [*self.parts["train"], *self.parts.get("val", [])]


def split_dataset(
    dataset: DomainDataset,
    *,
    unseen: Sequence[str] = (),
    val_domains: Sequence[str] = (),
    seed: int = 0,
    val_fraction: float = 0.1,
    copies: Copies | None = None,
    rule: int = 2,
    oracle: bool = False,
) -> Splits:
    """Divide a data set. Every split keeps the data set's order.

    Args:
        dataset: the data.
        unseen: domains to test on, replacing the data's own splits; `["none"]` trains on all.
        val_domains: whole domains to validate on, in place of a part of each source domain.
        seed: chooses that part.
        val_fraction: its size.
        copies: the data set's. By default, only rows that name one file are known as such.
        rule: 1 divides as the runs that were stored with it did, heeding only stated groups.
        oracle: whether to set a part of the test apart, for choosing among trials.
    """
    unseen, val_domains = _names(unseen), _names(val_domains)
    drawn = dataset.split_scheme if dataset.draws_scheme else None
    heeds_copies = rule > 1 or drawn or oracle
    copies = (copies or Copies(dataset.examples, {})) if heeds_copies else None
    if copies and unseen and dataset.split_scheme in GAP_SCHEMES and not drawn:
        raise UserError(
            f"{dataset.split_scheme} is WILDS's own split of {dataset.name}, which --unseen would "
            "replace. Leave out one of the two."
        )
    if not 0 <= val_fraction < 1:
        raise UserError(f"val_fraction must be at least 0 and under 1, not {val_fraction}.")
    advice = one_domain_message(dataset) if len(dataset.domains) == 1 else ""
    notes: list[str] = []
    if not unseen and has_no_test_to_spare(dataset):
        unseen, advice = ["none"], advice if val_domains or _are_class_folders(dataset) else ""
        how = "" if advice else " To test on a domain, name it with --unseen."
        notes.append(f"No image is kept for a test.{how}")
    trains_on_all = [name.casefold() for name in unseen] == ["none"]
    if advice and (val_domains or not (trains_on_all or (dataset.has_splits and not unseen))):
        way_out = "leave out --val_domains" if val_domains else "pass --unseen none"
        raise UserError(f"{advice}\nTo train on the one domain, {way_out}.")
    parts = _first_parts(dataset, unseen, notes)
    if val_domains:
        _validate_on_domains(dataset, parts, set(map(dataset.domain_named, val_domains)), notes)
    elif copies and parts["train"]:
        _keep_test_domains_out_of_val(parts, notes)
    problems = _remove_leaks(dataset, parts, copies, notes) if copies else []
    if not parts["val"] and not val_domains:
        sources = parts["train"]
        # A domain's own list of validation images comes before a drawn part.
        own = _own_splits(dataset, sources, notes) if dataset.splits_per_domain else {}
        held = {example for example, split in own.items() if split == "val"}
        divided = {example.domain for example in held}
        rest = [example for example in sources if example.domain not in divided]
        held |= hold_out(rest, seed, val_fraction, copies)
        parts["train"] = [example for example in sources if example not in held]
        parts["val"] = [example for example in sources if example in held]
        if copies and dataset.splits_per_domain:  # The domains' own lists may divide copies.
            problems += _remove_leaks(dataset, parts, copies, notes)
        if parts["train"] and not parts["val"]:
            reason = "Too few images or groups for a" if val_fraction else "No"
            notes.append(f"{reason} validation split, so the last model is kept.")
    if copies and drawn:
        halve_test(parts, drawn, copies, notes)
    if copies and oracle:
        set_oracle_apart(parts, copies, notes)
    splits = _as_splits(parts, notes, problems, drawn, oracle)
    if advice:
        splits.notes.append(advice)
    return splits


def _names(given: Sequence[str]) -> list[str]:
    return [name.strip() for name in ([given] if isinstance(given, str) else given) if name.strip()]


def has_no_test_to_spare(dataset: DomainDataset) -> bool:
    """Tell whether the data is one site's dots, marked page or class folders, or a handful."""
    is_marked = dataset.has_points or all(PAGE_MARK in e.fields for e in dataset.examples)
    is_small = len(dataset.domains) == 1 or len(dataset) < FEWEST_IMAGES
    is_one_site = (is_marked and is_small) or _are_class_folders(dataset)
    return is_one_site and not (dataset.has_splits or dataset.draws_scheme)


def _are_class_folders(dataset: DomainDataset) -> bool:
    """Tell whether the data is `class/image`, all of one domain."""
    in_folders = (e.name.rpartition("/")[0] == e.label for e in dataset.examples)
    return len(dataset.domains) == 1 and all(in_folders)


def _first_parts(dataset: DomainDataset, unseen: list[str], notes: list[str]) -> Parts:
    """Leave the unseen domains out for testing or, if none is named, follow the data's splits."""
    parts: Parts = defaultdict(list, train=[], val=[], test=[])
    if unseen:
        tested = _unseen_domains(dataset, unseen)
        for example in dataset.examples:
            if example.domain not in tested:
                parts["train"].append(example)
            elif example.domain not in dataset.when_unseen:
                parts["test"].append(example)
        for domain in sorted(tested):
            parts["test"] += dataset.when_unseen.get(domain, [])
        if dataset.has_splits:
            notes.append("--unseen replaces the splits that the data brings.")
    elif dataset.has_splits:
        for example, split in _own_splits(dataset, dataset.examples, notes).items():
            parts[split].append(example)
    else:
        raise UserError(
            f"{dataset.name} brings no splits. Choose a test domain with --unseen, from: "
            f"{', '.join(dataset.domains)}. To train on them all, pass --unseen none."
        )
    return parts


def _unseen_domains(dataset: DomainDataset, names: list[str]) -> set[str]:
    if "none" in map(str.casefold, names):
        if len(names) > 1:
            raise UserError("--unseen takes either none or the names of domains, not both.")
        return set()
    unseen = {dataset.domain_named(name) for name in names}
    if len(unseen) == len(dataset.domains):
        raise UserError(f"--unseen names every domain of {dataset.name}, so none is left to train.")
    return unseen


def _own_splits(
    dataset: DomainDataset, examples: Sequence[Example], notes: list[str]
) -> dict[Example, str]:
    """Give each example's own split, or the one that it moves to with its group."""
    moves = groups.moves_that_unite(examples) if dataset.whole_groups else {}
    splits = {example: moves.get(example, groups.own_split(example)) for example in examples}
    if moves:
        before, after = Counter(map(groups.own_split, examples)), Counter(splits.values())
        sizes = ", ".join(f"{name} from {before[name]:,} to {after[name]:,}" for name in before)
        notes.append(
            f"The data's own splits divide {len({e.group for e in moves}):,} of its groups, which "
            f"would leak. Moving {len(moves):,} of its images unites them, and takes {sizes}."
        )
    return splits


def _validate_on_domains(
    dataset: DomainDataset, parts: Parts, held: set[str], notes: list[str]
) -> None:
    available = {*parts["train"], *parts["val"]}
    if absent := held - {example.domain for example in available}:
        raise UserError(
            f"--val_domains names {', '.join(sorted(absent))}, which is kept for testing. "
            f"Choose from: {', '.join(domains_of(available))}."
        )
    parts["train"] = [example for example in parts["train"] if example.domain not in held]
    if not parts["train"]:
        raise UserError("--val_domains takes every source domain, so none is left to train.")
    if others := [example for example in parts["val"] if example.domain not in held]:
        parts["other_val"] += others
        notes.append("The rest of the data's own validation split is scored as other_val.")
    parts["val"] = [e for e in dataset.examples if e.domain in held and e in available]


def _keep_test_domains_out_of_val(parts: Parts, notes: list[str]) -> None:
    """Move the test domains' rows from `val`, where their labels would choose the model."""
    tested = {e.domain for name, part in parts.items() if name != "val" for e in part}
    tested -= {example.domain for example in parts["train"]}
    if moved := [example for example in parts["val"] if example.domain in tested]:
        parts["other_val"] += moved
        parts["val"] = [example for example in parts["val"] if example.domain not in tested]
        notes.append(
            f"{listed_with_verb([repr(name) for name in domains_of(moved)])} in both val and a "
            "test split, and not in train. So that no unseen domain chooses the model, those rows "
            "of val are only scored, as other_val. To select on them, use --val_domains."
        )


def _as_splits(
    parts: Parts, notes: list[str], problems: list[Problem], drawn: str | None, oracle: bool
) -> Splits:
    domains = {name: set(domains_of(examples)) for name, examples in parts.items()}
    shared = [name for name in parts if name != "train" and domains[name] & domains["train"]]
    if "test" in shared:
        notes.append("The test split shares domains with training: its score is in-distribution.")
    only_validated = domains["val"] - domains["train"]
    selecting = {name: own & only_validated for name, own in domains.items() if name != "val"}
    selected_on = {name: sorted(own) for name, own in selecting.items() if own}
    selection: Selection = "source_validation" if "val" in shared else "held_out_domains"
    if not parts["val"]:
        selection = "oracle" if oracle else "last"
    elif selected_on:
        selection = "test_domain"
    return Splits(
        parts={name: examples for name, examples in parts.items() if examples or name == "train"},
        unseen=sorted(domains["test"] - domains["train"]),
        selection=selection,
        in_distribution=shared,
        notes=notes,
        selected_on=selected_on,
        problems=problems,
        drawn_scheme=drawn,
    )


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


def _remove_leaks(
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
        if error := _too_large(leaks, split, parts[split], others):
            problems.append(error)
            continue
        leaked = {leak.learnt for leak in leaks}
        parts[split] = [example for example in parts[split] if example not in leaked]
        notes.append(
            f"Left out of {split}: {counted(len(leaked), 'image')} with a copy, or a part of its "
            f"group, among the scored images. For example, {leaks[0]}."
        )
    return problems


def _leaks(
    learnt: Sequence[Example], scored: Sequence[Example], copies: Copies, *, by_group: bool
) -> Iterator[_Leak]:
    """Yield enough pairs to name each example that has a copy or a group-mate on the other side."""

    def shared(key: Callable[[Example], object]) -> list[tuple[list[Example], list[Example]]]:
        ours, others = group_by(learnt, key), group_by(scored, key)
        return [(ours[name], others[name]) for name in others if name is not None and name in ours]

    for mine, theirs in shared(copies.digest_of.get):
        yield from (_Leak(example, theirs[0]) for example in mine)
        yield from (_Leak(mine[0], example) for example in theirs[1:])
    for mine, theirs in shared(copies.picture_of.get):
        files = [{copies.digest_of[e]: e for e in side}.values() for side in (mine, theirs)]
        yield from (_Leak(a, b) for a in mine for b in files[1] if not _told_apart(a, b))
        yield from (_Leak(a, b) for a in files[0] for b in theirs if not _told_apart(a, b))
    if by_group:
        for mine, theirs in shared(groups.stated_group):
            yield from (_Leak(example, theirs[0], example.group) for example in mine)
    for mine, theirs in shared(groups.sequence_of):
        yield from (_Leak(example, theirs[0], groups.sequence_of(example)) for example in mine)


def _told_apart(one: Example, other: Example) -> bool:
    """Tell whether two images are in different groups of one domain, which outweighs likeness."""
    has_groups = one.group is not None and other.group is not None
    return one.domain == other.domain and has_groups and one.group != other.group


def _too_large(
    leaks: list[_Leak], split: str, learnt: list[Example], scored: list[Example]
) -> Problem | None:
    """Give an error if the leaks take up most of a domain, or half of the classes."""
    classes = set(classes_of(learnt))
    lost = classes.difference(classes_of({*learnt} - {leak.learnt for leak in leaks}))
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
