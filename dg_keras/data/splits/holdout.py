"""The seeded, class-stratified part of each source domain that is held out for validation."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from dg_keras.data.dataset import Example
from dg_keras.data.domains import groups
from dg_keras.data.domains.groups import Unit
from dg_keras.data.splits.copies import Copies

Draw = Callable[[str], float]

_FEWEST_IMAGES = 16
"""With fewer images, a validation score is noise and all are needed for training."""
_LARGEST_SHARE = 0.4


def hold_out(
    examples: Sequence[Example], seed: int, fraction: float, copies: Copies | None
) -> set[Example]:
    """Choose about `fraction` of each domain. Without `copies`, do so by `split_rule` 1.

    A domain's choice ignores the order of its rows. Other domains bear on it only through a group
    or a picture that they share, or a class that is too rare to get a place otherwise.
    """
    if len(examples) < _FEWEST_IMAGES or fraction == 0:
        return set()
    all_units = list(groups.connected(examples, copies.links if copies else groups.stated_links))
    held = _of_each_domain(all_units, seed, fraction)
    return _with_every_class(all_units, held, draws(seed, "")) if copies else held


def part_of_each_domain(
    examples: Sequence[Example], fraction: float, copies: Copies
) -> set[Example]:
    """Choose about `fraction` of each domain, however small, and always the same part."""
    return _of_each_domain(list(groups.connected(examples, copies.links)), 0, fraction)


def _of_each_domain(all_units: list[Unit], seed: int, fraction: float) -> set[Example]:
    by_domain: dict[str, list[Unit]] = defaultdict(list)
    for unit in all_units:
        by_domain[min(example.domain for example in unit)].append(unit)
    return {
        example
        for domain, units in by_domain.items()
        for unit in _choose(units, fraction, draws(seed, domain))
        for example in unit
    }


def _with_every_class(units: list[Unit], held: set[Example], draw: Draw) -> set[Example]:
    """Move the smallest units that put each class in training and, if it can, in validation."""
    units_with: dict[str, list[Unit]] = defaultdict(list)
    for unit in units:
        for name in _classes(unit):
            units_with[name].append(unit)

    def smallest(choices: list[Unit]) -> Unit:
        return min(choices, key=lambda unit: (len(unit), draw(_name(unit))))

    for name in sorted(units_with):
        if all(unit[0] in held for unit in units_with[name]):
            held.difference_update(smallest(units_with[name]))
    trained = Counter(name for unit in units if unit[0] not in held for name in _classes(unit))
    largest = _LARGEST_SHARE * sum(map(len, units))
    for name in sorted(units_with):
        if any(unit[0] in held for unit in units_with[name]):
            continue
        small = (unit for unit in units_with[name] if len(unit) <= largest)
        if spare := [unit for unit in small if all(trained[each] > 1 for each in _classes(unit))]:
            held.update(chosen := smallest(spare))
            trained.subtract(_classes(chosen))
    return held


def _classes(unit: Unit) -> set[str]:
    return {name for example in unit for name in example.class_names}


def _name(unit: Unit) -> str:
    return min(example.name for example in unit)


def draws(seed: int, domain: str) -> Draw:
    """Give a function from any text to a number in [0, 1). It hashes, so no version changes it."""

    def draw(text: str) -> float:
        key = f"{seed}\0{domain}\0{text}".encode(errors="surrogatepass")
        return int.from_bytes(hashlib.blake2b(key, digest_size=6).digest()) / 2**48

    return draw


def _choose(units: list[Unit], fraction: float, draw: Draw) -> list[Unit]:
    """Choose about `fraction` of one domain's images, class by class."""
    by_class: dict[str, list[Unit]] = defaultdict(list)
    for unit in sorted(units, key=lambda unit: draw(_name(unit))):
        by_class[_main_class(unit)].append(unit)
    chosen, spare = [], []
    owed = 0.0  # Rounding carries over between classes, so small ones still add up.
    for name in sorted(by_class, key=draw):
        owed += fraction * sum(map(len, by_class[name]))
        for unit in by_class[name][1:]:  # The first always trains, so that no class is lost.
            if owed >= len(unit) / 2:
                chosen.append(unit)
                owed -= len(unit)
            else:
                spare.append(unit)
    if chosen or not spare:
        return chosen
    # Even the smallest unit is far more than is owed. Large groups give one up if training keeps
    # most of the domain; a tiny domain does so by lot, so that many of them give `fraction`.
    smallest, size = min(spare, key=len), sum(map(len, units))
    if owed >= 1:
        return [smallest] if len(smallest) <= _LARGEST_SHARE * size else []
    return [smallest] if draw("lot") < owed / len(smallest) else []


def _main_class(unit: Unit) -> str:
    if len(unit) == 1 and unit[0].label is not None:
        return unit[0].label
    counts = Counter(name for example in unit for name in example.class_names)
    return max(sorted(counts), key=counts.__getitem__, default="")
