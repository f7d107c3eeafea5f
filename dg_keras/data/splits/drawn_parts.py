"""The parts that are drawn: for validation, and from the test domains for a gap or an oracle.

Validation takes a seeded, class-stratified part of each source domain.

A low score on an unseen domain may mean that it is new, or only hard. The *gap* tells these apart:
it is the difference between two models on the same test images, of which one also trained on
other images of that domain. Its two schemes follow WILDS's design for wheat.

The *oracle* is DomainBed's selection on a fifth of the test domain. DomainBed draws that anew for
each seed. Here every part is fixed, so that a report can resample the same test images.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from dg_keras.data.dataset import Example, classes_of, domains_of, group_by
from dg_keras.data.domains.groups import Unit, connected, stated_links
from dg_keras.data.splits.copies import Copies
from dg_keras.errors import UserError, counted

ID_SCHEME, OOD_SCHEME = "mixed-to-test", "official_with_subsampled_test"
GAP_SCHEMES = (ID_SCHEME, OOD_SCHEME)
"""The gap's two schemes, which test on the same images. The first trains on their domains too."""
ORACLE_SPLIT = "oracle_val"
_ORACLE_SHARE = 0.2
FEWEST_IMAGES = 16  # A smaller data set needs all for training, and validation would be noise.
_LARGEST_SHARE = 0.4
Parts = dict[str, list[Example]]
Draw = Callable[[str], float]


def hold_out(
    examples: Sequence[Example], seed: int, fraction: float, copies: Copies | None
) -> set[Example]:
    """Choose about `fraction` of each domain. Without `copies`, do so by `split_rule` 1.

    A domain's choice ignores the order of its rows. Other domains bear on it only through a group
    or a picture that they share, or a class that is too rare to get a place otherwise.
    """
    if len(examples) < FEWEST_IMAGES or fraction == 0:
        return set()
    units = list(connected(examples, copies.links if copies else stated_links))
    held = _of_each_domain(units, seed, fraction)
    return _with_every_class(units, held, _draws(seed, "")) if copies else held


def _of_each_domain(units: list[Unit], seed: int, fraction: float) -> set[Example]:
    held: set[Example] = set()
    for domain, own in group_by(units, lambda unit: min(e.domain for e in unit)).items():
        held.update(*_choose(own, fraction, _draws(seed, domain)))
    return held


def _with_every_class(units: list[Unit], held: set[Example], draw: Draw) -> set[Example]:
    """Move the smallest units that put each class in training and, if it can, in validation."""
    units_with: dict[str, list[Unit]] = defaultdict(list)
    for unit in units:
        for name in classes_of(unit):
            units_with[name].append(unit)

    def smallest(choices: list[Unit]) -> Unit:
        return min(choices, key=lambda unit: (len(unit), draw(_name(unit))))

    for name in sorted(units_with):
        if all(unit[0] in held for unit in units_with[name]):
            held.difference_update(smallest(units_with[name]))
    trained = Counter(name for unit in units if unit[0] not in held for name in classes_of(unit))
    largest = _LARGEST_SHARE * sum(map(len, units))
    for name in sorted(units_with):
        if any(unit[0] in held for unit in units_with[name]):
            continue
        small = (unit for unit in units_with[name] if len(unit) <= largest)
        if spare := [unit for unit in small if all(trained[own] > 1 for own in classes_of(unit))]:
            chosen = smallest(spare)
            held.update(chosen)
            trained.subtract(classes_of(chosen))
    return held


def _name(unit: Unit) -> str:
    return min(example.name for example in unit)


def _draws(seed: int, domain: str) -> Draw:
    """Give a function from any text to a number in [0, 1). It hashes, so no version changes it."""

    def draw(text: str) -> float:
        key = f"{seed}\0{domain}\0{text}".encode(errors="surrogatepass")
        return int.from_bytes(hashlib.blake2b(key, digest_size=6).digest()) / 2**48

    return draw


def _choose(units: list[Unit], fraction: float, draw: Draw) -> list[Unit]:
    """Choose about `fraction` of one domain's images, class by class."""
    by_class = group_by(sorted(units, key=lambda unit: draw(_name(unit))), _main_class)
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


def gap_scheme_named(name: str | None) -> str | None:
    """Spell a scheme as `GAP_SCHEMES` does, or give None for any other."""
    wanted = (name or "").strip().casefold().replace("-", "_")
    return next((scheme for scheme in GAP_SCHEMES if scheme.replace("-", "_") == wanted), None)


def fold_name(unseen: str, scheme: str) -> str:
    """Name the fold of a study that draws a scheme for one unseen domain."""
    return f"{unseen}, {scheme}"


def scheme_of(fold: str) -> str:
    """Give the scheme in a name from `fold_name`. Any other fold stands for itself."""
    last = fold.rpartition(", ")[2]
    return last if last in GAP_SCHEMES else fold


def halve_test(parts: Parts, scheme: str, copies: Copies, notes: list[str]) -> None:
    """Test on half of each unseen domain. `mixed-to-test` trains on the other half.

    That half takes the place of as many source images, so both schemes train on equally many.
    """
    trained = set(domains_of(parts["train"]))
    unseen = [example for example in parts["test"] if example.domain not in trained]
    if not unseen:
        raise UserError(
            f"{scheme} needs a test domain that is not trained on, and there is none. "
            "Name one with --unseen."
        )
    spare, test = _divided(unseen, 1 / 2, copies, scheme)
    if dropped := sorted(set(domains_of(parts["test"])) - set(domains_of(test))):
        notes.append(
            f"{scheme} does not test on {', '.join(dropped)}: a gap needs a domain that is not "
            "trained on, and has several groups or images."
        )
    parts["test"], size = test, len(parts["train"])
    fate = "is not used"
    if scheme == ID_SCHEME:
        # A large test domain must not crowd out the sources.
        mixed_in = _thinned(spare, max(size // 2, len(domains_of(spare))))
        parts["train"] = [*_thinned(parts["train"], size - len(mixed_in)), *mixed_in]
        fate = f"gives {counted(len(mixed_in), 'training image')}, in place of as many others"
    notes.append(
        f"{scheme} is drawn by dg_keras, and is not WILDS's own split. Half of each test domain "
        f"is tested, and the other half {fate}."
    )


def set_oracle_apart(parts: Parts, copies: Copies, notes: list[str]) -> None:
    """Move a fifth of each test domain to `ORACLE_SPLIT`. Nothing chooses a checkpoint."""
    if not parts["test"]:
        raise UserError("The oracle chooses on a test domain. Name one with --unseen.")
    apart = set(_divided(parts["test"], _ORACLE_SHARE, copies, "The oracle")[0])
    parts[ORACLE_SPLIT] = [example for example in parts["test"] if example in apart]
    parts["test"] = [example for example in parts["test"] if example not in apart]
    parts["other_val"] += parts["val"]
    parts["val"] = []
    notes.append(
        f"Oracle: a fifth of the test is scored apart, as {ORACLE_SPLIT}, for choosing among "
        "trials. The last model is kept, and the validation split is only scored, as other_val."
    )


def _divided(
    test: Sequence[Example], share: float, copies: Copies, purpose: str
) -> tuple[list[Example], list[Example]]:
    """Give the part that is taken and the rest, of those domains that have images in both."""
    taken = _of_each_domain(list(connected(test, copies.links)), 0, share)
    divided = {e.domain for e in taken} & {e.domain for e in test if e not in taken}
    if not divided:
        raise UserError(
            f"{purpose} divides each test domain, but {', '.join(domains_of(test))} cannot be "
            "divided: there are too few images, or they are one group or copies of one picture. "
            "Test on a larger domain, or give smaller groups with --group_field or --group_pattern."
        )
    test = [example for example in test if example.domain in divided]
    return [e for e in test if e in taken], [e for e in test if e not in taken]


def _thinned(examples: Sequence[Example], count: int) -> list[Example]:
    """Keep `count` examples: the same share of each domain's classes, and one of each domain."""
    draw = _draws(0, "thinning")
    shuffled = sorted(examples, key=lambda example: draw(example.name))
    kinds = group_by(shuffled, lambda e: (e.domain, min(e.class_names, default="")))
    order: dict[Example, float] = {}
    for kind in kinds.values():
        order |= {example: at / len(kind) for at, example in enumerate(kind)}
    order |= {own[0]: -1 for own in group_by(shuffled, lambda e: e.domain).values()}
    kept = set(sorted(order, key=order.__getitem__)[: max(count, 0)])
    return [example for example in examples if example in kept]
