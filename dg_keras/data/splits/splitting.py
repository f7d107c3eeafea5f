"""Which examples train, which select the model, and which stay unseen until it is scored."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from dg_keras.data.dataset import DomainDataset, Example, Problem, domains_of
from dg_keras.data.domains import groups
from dg_keras.data.domains.provenance import one_domain_message
from dg_keras.data.splits.copies import Copies
from dg_keras.data.splits.holdout import hold_out
from dg_keras.data.splits.leaks import remove_leaks
from dg_keras.data.splits.schemes import GAP_SCHEMES, Parts, halve_test, set_oracle_apart
from dg_keras.errors import UserError, listed_with_verb

Selection = Literal["source_validation", "held_out_domains", "test_domain", "last", "oracle"]


@dataclass(frozen=True)
class Splits:
    """A data set as a run divides it."""

    parts: Parts
    """The examples of `train`; and of `val`, `test` and further splits, if they have any."""
    unseen: list[str]
    """The test domains that are absent from training."""
    selection: Selection
    in_distribution: list[str]
    """The splits that share a domain with `train`."""
    notes: list[str]
    selected_on: dict[str, list[str]] = field(default_factory=dict)
    """Each scored split's domains that are in `val` and not in `train`, and so are not unseen."""
    problems: list[Problem] = field(default_factory=list)
    """The leaks that are too large to mend."""
    drawn_scheme: str | None = None
    """The scheme, if it was drawn here and is not the data's own."""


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
    if len(dataset.domains) == 1:
        _require_no_second_domain(dataset, unseen, val_domains)
    notes: list[str] = []
    parts = _first_parts(dataset, unseen, notes)
    if val_domains:
        _validate_on_domains(dataset, parts, set(map(dataset.domain_named, val_domains)), notes)
    elif copies and parts["train"]:
        _keep_test_domains_out_of_val(parts, notes)
    problems = remove_leaks(dataset, parts, copies, notes) if copies else []
    if not parts["val"] and not val_domains:
        sources = parts["train"]
        held = _source_validation(dataset, sources, seed, val_fraction, copies, notes)
        parts["train"] = [example for example in sources if example not in held]
        parts["val"] = [example for example in sources if example in held]
        if copies and dataset.splits_per_domain:  # The domains' own lists may divide copies.
            problems += remove_leaks(dataset, parts, copies, notes)
        if parts["train"] and not parts["val"]:
            reason = "Too few images or groups for a" if val_fraction else "No"
            notes.append(f"{reason} validation split, so the last model is kept.")
    if copies and drawn:
        halve_test(parts, drawn, copies, notes)
    if copies and oracle:
        set_oracle_apart(parts, copies, notes)
    splits = _as_splits(parts, notes, problems, drawn, oracle)
    if len(dataset.domains) == 1:
        splits.notes.append(one_domain_message(dataset))
    return splits


def _names(given: Sequence[str]) -> list[str]:
    return [name.strip() for name in ([given] if isinstance(given, str) else given) if name.strip()]


def _require_no_second_domain(dataset: DomainDataset, unseen: list[str], held: list[str]) -> None:
    trains_on_all = [name.casefold() for name in unseen] == ["none"]
    if held or not (trains_on_all or (dataset.has_splits and not unseen)):
        way_out = "leave out --val_domains" if held else "pass --unseen none"
        raise UserError(f"{one_domain_message(dataset)}\nTo train on the one domain, {way_out}.")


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


def _source_validation(
    dataset: DomainDataset,
    sources: list[Example],
    seed: int,
    fraction: float,
    copies: Copies | None,
    notes: list[str],
) -> set[Example]:
    """Choose what to validate on: a domain's own list if it has one, and else a drawn part."""
    own = _own_splits(dataset, sources, notes) if dataset.splits_per_domain else {}
    listed = {example for example, split in own.items() if split == "val"}
    divided = {example.domain for example in listed}
    rest = [example for example in sources if example.domain not in divided]
    return listed | hold_out(rest, seed, fraction, copies)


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
    selected_on = {
        name: sorted(own & only_validated)
        for name, own in domains.items()
        if name != "val" and own & only_validated
    }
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
