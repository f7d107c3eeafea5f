"""Which images to check.

Each image gets a place in one queue, from a hash of the seed and its name. A sample is the front
of that queue. So it knows nothing of the model's answers, a larger sample extends a smaller one,
and images that come or go leave the others' order alone.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from scipy import stats

from dg_keras.data.io.naming import image_name

PER_STRATUM = 10
MOST_STRATA = 20
CHANCE = 0.001
FEWEST_APART = 2
"""With so many checks, a stratum shows both its error and how that varies."""


def queued(names: Iterable[str], seed: int) -> list[str]:
    def place(name: str) -> bytes:
        return hashlib.sha256(f"{seed}/{image_name(name)}".encode(errors="replace")).digest()

    return sorted(names, key=lambda name: (place(name), name))


def strata_of(
    image_count: int, groups: Mapping[tuple[str, ...], Sequence[int]]
) -> list[np.ndarray]:
    """Positions in the queue that are sampled apart: each large group's, and all the others.

    Ten from each of many groups, or of small ones, would be most of the work of counting them all.
    Those are joined by their leading columns, as plots are by their field.
    """
    everything = np.arange(image_count)
    for depth in range(max(map(len, groups), default=0), 0, -1):
        joined = defaultdict[tuple[str, ...], list[int]](list)
        for group, members in groups.items():
            joined[group[:depth]] += members
        large = [np.sort(members) for members in joined.values() if len(members) > PER_STRATUM]
        if len(large) <= MOST_STRATA and 2 * sum(map(len, large)) > image_count:
            others = np.setdiff1d(everything, np.concatenate(large))
            return [*large, others] if len(others) else large
    return [everything]


def in_sheet_order(strata: Sequence[np.ndarray]) -> np.ndarray:
    """Every position, with the strata taking turns until each has its ten.

    So whoever stops early has as many of one stratum as of another, and the front of each.
    """
    turns = np.zeros(sum(map(len, strata)), int)
    for members in strata:
        turns[members] = np.minimum(np.arange(len(members)), PER_STRATUM)
    return np.argsort(turns, kind="stable")


def drawn(strata: Sequence[np.ndarray], size: int) -> list[int]:
    """`size` images, or ten from each of several strata; in the sheet's order."""
    if len(strata) > 1:
        size = sum(min(len(members), PER_STRATUM) for members in strata)
    return in_sheet_order(strata)[:size].tolist()


def is_front(is_checked: np.ndarray) -> bool:
    """Whether the checked images are the queue's first, and so a sample of the whole site."""
    return bool(is_checked[: is_checked.sum()].all())


def skipped(strata: Sequence[np.ndarray], is_checked: np.ndarray) -> list[int]:
    """The images that were passed over, and without which the checks are no random sample."""
    if is_front(is_checked):
        return []
    shows_each = all(is_checked[rows].sum() >= min(FEWEST_APART, len(rows)) for rows in strata)
    queues = strata if shows_each else [in_sheet_order(strata)]
    return sorted(
        int(at) for rows in queues for at in rows[: is_checked[rows].sum()] if not is_checked[at]
    )


def exceeds_chance(in_sample: Sequence[bool], in_others: Sequence[bool]) -> bool:
    """Whether something is commoner in the sample than in other images, by Fisher's exact test."""
    hits, size = sum(in_sample), len(in_sample)
    everything = size + len(in_others), hits + sum(in_others)
    return bool(stats.hypergeom.sf(hits - 1, *everything, size) < CHANCE)
