"""The choice of images to check by hand: one sample, which all groups of a site share.

Each image gets a place in one queue, from a hash of the seed and its name. A sample is the front
of that queue, or of each stratum's part of it. So it knows nothing of the model's answers, a larger
sample extends a smaller one, and images that come or go leave the others' order alone.
"""

import hashlib
import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dg_keras.assess.estimates import Group
from dg_keras.data.domains.side_table import (
    Grouping,
    Rows,
    areas_in,
    columns_of_numbers,
    read_side_table,
)
from dg_keras.data.io.layout import image_name
from dg_keras.errors import UserError, counted
from dg_keras.geo.mosaic import Patch

PER_STRATUM = 10
MOST_STRATA = 20
FEWEST_PER_STRATUM = 2  # Enough checks to show both a stratum's error and how that varies.
FEWEST_PER_BATCH = 3
GROUPS_IN_A_SAMPLE, PER_DOUBLING = 4, 5
"""The groups that the smallest sample serves, and the checks that each doubling of them adds."""
MOST_ASKED = 0.25  # The share of a site beyond which its groups add no checks.


def queued(names: Iterable[str], seed: int, drawn_as: Mapping[str, str] | None = None) -> list[str]:
    """Put the images into the order in which they are sampled. Some were once `drawn_as` others."""

    def place(name: str) -> bytes:
        first_name = image_name((drawn_as or {}).get(name, name))
        return hashlib.sha256(f"{seed}/{first_name}".encode(errors="replace")).digest()

    return sorted(names, key=lambda name: (place(name), name))


class SamplePlan:
    """The order in which a site's images are checked, and how many are asked for at first.

    Each batch of images is sampled by itself, so a later one leaves the earlier samples alone.

    Args:
        groups: the group of each image in the queue.
        batches: the positions of the images that came together, the earliest first.
        size: the sample of a site without groups.
    """

    def __init__(self, groups: Sequence[Group], batches: Sequence[np.ndarray], size: int) -> None:
        self.batches = batches
        self._strata = [strata_of(len(rows), members_of(groups, rows)) for rows in batches]
        pairs = list(zip(batches, self._strata, strict=True))
        self.strata = [rows[stratum] for rows, strata in pairs for stratum in strata]
        self.drawn: list[int] = []
        progress, images, seen = np.zeros(len(groups)), 0, set[Group]()
        for rows, strata in pairs:
            images += len(rows)
            seen.update(groups[at] for at in rows)
            share = math.ceil(sample_size(size, len(seen), images) * len(rows) / images)
            order = rows[in_sheet_order(strata)]
            self.drawn += order[: max(share, FEWEST_PER_BATCH)].tolist()
            progress[order] = np.arange(len(rows)) / len(rows)
        progress[self.drawn] = np.arange(-len(self.drawn), 0)
        self.order = np.argsort(progress, kind="stable")

    def skipped(self, is_checked: np.ndarray) -> list[int]:
        """Find the images that were passed over, without which the checks are no random sample."""
        pairs = zip(self.batches, self._strata, strict=True)
        return [int(rows[at]) for rows, strata in pairs for at in skipped(strata, is_checked[rows])]


def sample_size(size: int, groups: int, images: int) -> int:
    """Add a few checks for each doubling of the groups, but never ask for most of a site."""
    doublings = max(math.log2(groups / GROUPS_IN_A_SAMPLE), 0)
    return max(size, min(size + round(PER_DOUBLING * doublings), int(MOST_ASKED * images)))


def members_of(groups: Sequence[Group], rows: Iterable[int]) -> dict[Group, list[int]]:
    """Give the places among `rows` of each group's members, with plot 9 before plot 10."""
    members = defaultdict(list)
    for place, at in enumerate(rows):
        members[groups[at]].append(place)
    return {group: members[group] for group in sorted(members, key=_natural_order) if group}


def levels_of(groups: Sequence[Group]) -> list[np.ndarray]:
    """Number the groups by each column, and by each run of columns from the first."""
    width = max(map(len, groups))
    parts = [slice(start, end + 1) for end in range(width) for start in {0, end}]
    return [numbered([group[part] for group in groups]) for part in parts]


def numbered(keys: Iterable[Hashable]) -> np.ndarray:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], int)


def strata_of(image_count: int, groups: Mapping[Group, Sequence[int]]) -> list[np.ndarray]:
    """Divide the queue's positions into strata: each large group's, and all the others.

    A sample cannot reach each of many groups, or of small ones. Those are joined by their leading
    columns, as plots are by their field.
    """
    everything = np.arange(image_count)
    for depth in range(max(map(len, groups), default=0), 0, -1):
        joined = defaultdict[Group, list[int]](list)
        for group, members in groups.items():
            joined[group[:depth]] += members
        large = [np.sort(members) for members in joined.values() if len(members) > PER_STRATUM]
        if len(large) <= MOST_STRATA and 2 * sum(map(len, large)) > image_count:
            others = np.setdiff1d(everything, np.concatenate(large))
            return [*large, others] if len(others) else large
    return [everything]


def in_sheet_order(strata: Sequence[np.ndarray]) -> np.ndarray:
    """Order all positions so that the strata take turns until each has its ten.

    So whoever stops early has as many of one stratum as of another, and the front of each.
    """
    turns = np.zeros(sum(map(len, strata)), int)
    for members in strata:
        turns[members] = np.minimum(np.arange(len(members)), PER_STRATUM)
    return np.argsort(turns, kind="stable")


def are_first_in_queue(is_checked: np.ndarray) -> bool:
    """Tell whether the checked images are the queue's first, and so a sample of the whole site."""
    return bool(is_checked[: is_checked.sum()].all())


def skipped(strata: Sequence[np.ndarray], is_checked: np.ndarray) -> list[int]:
    """Find the images of one batch that were passed over."""
    if are_first_in_queue(is_checked):
        return []
    if any(is_checked[rows].sum() < min(FEWEST_PER_STRATUM, len(rows)) for rows in strata):
        strata = [in_sheet_order(strata)]
    fronts = (rows[: is_checked[rows].sum()] for rows in strata)
    return sorted(int(at) for front in fronts for at in front if not is_checked[at])


class SiteGroups:
    """The group of each of a site's images, and the ground that it covers.

    Areas are read only `with_areas`. A mosaic's patches take its row, but know their own area.
    """

    def __init__(
        self,
        named: Mapping[str, Any],
        side_csv: Path | None,
        total_by: Sequence[str],
        with_areas: bool,
    ) -> None:
        self.columns: list[str] = []
        self.warnings: list[str] = []
        self._groups: dict[str, Group] = {}
        patches = {name: source for name, source in named.items() if isinstance(source, Patch)}
        self._areas = {name: patch.area for name, patch in patches.items() if patch.area}
        self._has_patches = bool(patches)
        if not (side_csv or total_by):
            return
        table = read_side_table(side_csv) if side_csv else None
        files = {name: patches[name].mosaic_name if name in patches else name for name in named}
        grouping = Grouping(table, total_by, dict.fromkeys(files.values()))
        self.columns = grouping.columns
        self._groups = {name: grouping.keys[file] for name, file in files.items()}
        if total_by and grouping.unlisted:
            self.warnings.append(
                f"{side_csv} has no row for {counted(len(grouping.unlisted), 'image')}, such as "
                f"{grouping.unlisted[0]}. They make a group of their own."
            )
        if side_csv and with_areas:
            self._read_areas(side_csv, grouping.rows)
        if table and not total_by and not self._areas:
            raise UserError(" ".join([str(table.nothing_to_total_by()), *self.warnings]))

    def of(self, names: Iterable[str]) -> list[Group]:
        return [self._groups[name] if self._groups else () for name in names]

    def photo_areas(self, names: Iterable[str]) -> np.ndarray | None:
        """Give the photos' square metres, if any has them. A mosaic leaves no ground out."""
        if self._has_patches or not self._areas:
            return None
        usual = np.mean(list(self._areas.values()))
        return np.array([self._areas.get(name, usual) for name in names])

    def area(self, names: Iterable[str]) -> float | None:
        """Add up the images' square metres, if every one has an area."""
        areas = [self._areas.get(name, 0) for name in names]
        return sum(areas) if all(areas) else None

    def _read_areas(self, path: Path, rows: Rows) -> None:
        if not (areas := areas_in(rows, path, ignored=self.columns, needs_unit=False)):
            columns = columns_of_numbers(rows, ignored=self.columns)
            if unused := [column for column in columns if "area" in column.casefold()]:
                self.warnings.append(
                    f"The column {unused[0]!r} of {path.name} is not used. For totals per square "
                    "metre, give the ground that each image covers in a column named area_m2."
                )
            return
        self._areas |= areas
        if lacking := [name for name in self._groups if name not in self._areas]:
            self.warnings.append(
                f"{path.name} gives no area for {counted(len(lacking), 'image')}, such as "
                f"{lacking[0]}. A total that includes one is not given per square metre."
            )


def _natural_order(group: Group) -> list[str]:
    """Give the key by which plot 9 comes before plot 10."""
    return [re.sub(r"\d+", lambda digits: digits[0].zfill(20), cell.casefold()) for cell in group]
