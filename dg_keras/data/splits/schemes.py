"""Split schemes that any data set has, which take a part of its test domains.

A low score on an unseen domain may mean that it is new, or only hard. The *gap* tells these apart:
it is the difference between two models on the same test images, of which one also trained on
other images of that domain. Its two schemes follow WILDS's design for wheat.

The *oracle* is DomainBed's selection on a fifth of the test domain. DomainBed draws that anew for
each seed. Here every part is fixed, so that a report can resample the same test images.
"""

from collections import defaultdict
from collections.abc import Sequence

from dg_keras.data.dataset import Example, domains_of
from dg_keras.data.splits.copies import Copies
from dg_keras.data.splits.holdout import draws, part_of_each_domain
from dg_keras.errors import UserError, counted

ID_SCHEME, OOD_SCHEME = "mixed-to-test", "official_with_subsampled_test"
GAP_SCHEMES = (ID_SCHEME, OOD_SCHEME)
"""Both test on the same images. The first trains on other images of the test domains too."""
ORACLE_SPLIT = "oracle_val"
_ORACLE_SHARE = 0.2
Parts = dict[str, list[Example]]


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
    taken = part_of_each_domain(test, share, copies)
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
    draw, kinds = draws(0, "thinning"), defaultdict(list)
    for example in sorted(examples, key=lambda example: draw(example.name)):
        kinds[example.domain, min(example.class_names, default="")].append(example)
    order: dict[Example, float] = {}
    domains = set()
    for (domain, _), kind in kinds.items():
        order |= {example: at / len(kind) for at, example in enumerate(kind)}
        if domain not in domains:
            domains.add(domain)
            order[kind[0]] = -1
    kept = set(sorted(order, key=order.__getitem__)[: max(count, 0)])
    return [example for example in examples if example in kept]
