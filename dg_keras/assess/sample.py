"""Which images to check.

Each image gets a place in one queue, from a hash of the seed and its name. A sample is the front
of that queue. So it knows nothing of the model's answers, a larger sample extends a smaller one,
and images that come or go leave the others' order alone.
"""

import hashlib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from scipy import stats

from dg_keras.assess.estimates import BLANK
from dg_keras.data.domains.side_table import Grouping, read_side_table
from dg_keras.data.io.layout import image_name
from dg_keras.data.io.text_files import column_key, parse_number
from dg_keras.errors import UserError, counted
from dg_keras.geo.mosaic import Patch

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


# SEAM What a side CSV says of a site's images: their groups, and the ground that each covers.


Group = tuple[str, ...]
_AREA = re.compile(r"((image|photo)?area(in)?(m2|sqm|squaremet(re|er)s)?|m2)")


class Site:
    def __init__(
        self,
        names: Collection[str],
        side_csv: Path | None,
        total_by: Sequence[str],
        has_area: bool,
        patches: Mapping[str, Patch],
    ) -> None:
        """Areas are read only if what is estimated `has_area`, as counts do.

        `patches` take their mosaic's row, but know their own area.
        """
        self.columns: list[str] = []
        self.warnings: list[str] = []
        self._groups: dict[str, Group] = {}
        self._areas = {name: area for name, patch in patches.items() if (area := patch.area)}
        if side_csv is None:
            return
        table = read_side_table(side_csv)
        files = {name: patches[name].mosaic_name if name in patches else name for name in names}
        grouping = Grouping(table, total_by, dict.fromkeys(files.values()))
        self.columns = grouping.columns
        self._groups = {name: grouping.keys[file] for name, file in files.items()}
        if total_by and (unlisted := grouping.unlisted):
            self.warnings.append(
                f"{side_csv} has no row for {counted(len(unlisted), 'image')}, such as "
                f"{unlisted[0]}. They make a group of their own."
            )
        if has_area:
            spare = [column for column in table.columns if column not in self.columns]
            self._read_areas(side_csv, spare, grouping.rows, names)
        if not total_by and not self._areas:
            raise UserError(" ".join([str(table.nothing_to_total_by()), *self.warnings]))

    def groups(self, names: Iterable[str]) -> dict[Group, list[int]]:
        """The positions of each group's images."""
        members = defaultdict(list)
        for at, name in enumerate(names if self.columns else ()):
            members[self._groups[name]].append(at)
        return dict(sorted(members.items(), key=lambda pair: _in_natural_order(pair[0])))

    def area(self, names: Sequence[str]) -> float | None:
        """In square metres, if every image has one."""
        if not all(name in self._areas for name in names):
            return None
        return sum(self._areas[name] for name in names)

    def _read_areas(
        self,
        path: Path,
        columns: list[str],
        rows: dict[str, dict[str, str]],
        names: Collection[str],
    ) -> None:
        keys = {column: column_key(unicodedata.normalize("NFKC", column)) for column in columns}
        # An `area` may as well be "north" or "south".
        numeric = [
            c for c in columns if any(row[c][:1] in set("0123456789.") for row in rows.values())
        ]
        found = [column for column in numeric if _AREA.fullmatch(keys[column])]
        if len(found) > 1:
            raise UserError(f"{path}: both {found[0]!r} and {found[1]!r} give an area. Rename one.")
        if not found:
            self.warnings += [
                f"The column {column!r} of {path.name} is not used. For totals per square metre, "
                "give the ground that each image covers in a column named area_m2."
                for column in numeric
                if "area" in keys[column]
            ][:1]
            return
        for name, row in rows.items():
            if (cell := row[found[0]]) not in BLANK:
                try:
                    self._areas[name] = _square_metres(cell)
                except UserError as error:
                    raise UserError(f"{path}: the {found[0]} of {name}: {error}.") from None
        if lacking := [name for name in names if name not in self._areas]:
            self.warnings.append(
                f"{path.name} gives no area for {counted(len(lacking), 'image')}, such as "
                f"{lacking[0]}. A total that includes one is not given per square metre."
            )


def _square_metres(cell: str) -> float:
    area = parse_number(re.sub(r"\s*m[2²]$", "", cell))
    if area <= 0:
        raise UserError(f"{cell!r} is not above zero")
    return area


def _in_natural_order(group: Group) -> list[str]:
    """Plot 9 comes before plot 10."""
    return [re.sub(r"\d+", lambda digits: digits[0].zfill(20), cell.casefold()) for cell in group]
