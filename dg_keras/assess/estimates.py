"""The figures that a hand check gives, and their tables: estimates.csv and the page's."""

from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dg_keras.data.io.text_files import csv_rows

TAIL = 0.025
"""The chance that the truth lies beyond each limit of an interval."""
FLAWS = {
    "not_random": "not valid, since the sample is not the random one",
    "trained_on": "not valid, since the model trained on the sample",
    "other_site": "not valid, since the sheet seems to be another site's",
}
MOST_GROUPS_IN_WORDS = 6
Group = tuple[str, ...]
"""An image's cells under the columns of `--total_by`. The whole site is the empty group."""


class Interval(NamedTuple):
    """An estimate with its 95% limits."""

    estimate: float
    low: float
    high: float

    @property
    def half_width(self) -> float:
        return (self.high - self.low) / 2

    def per(self, amount: float) -> "Interval":
        return Interval(*(value / amount for value in self))


@dataclass(frozen=True)
class PairedAnswers:
    """The model's answer and a person's for each image, in the order in which they are sampled."""

    predicted: Sequence[Any]
    true: Sequence[Any]
    """None for an image that was not checked."""
    strata: Sequence[np.ndarray]
    trained_on: Set[int] = frozenset()
    """The positions to leave out of an accuracy, since the model trained on their images."""

    @property
    def is_checked(self) -> np.ndarray:
        return np.array([answer is not None for answer in self.true])


@dataclass(frozen=True)
class Statistic:
    """One number for some images: what the model says, and what the checks make of it."""

    predicted: float | None
    checked: int = 0
    interval: Interval | None = None
    basis: str = ""
    """`checked`; `borrowed`, if the errors are known mostly from other images; or a flaw."""

    def as_json(self) -> dict[str, Any]:
        entry: dict[str, Any] = {} if self.predicted is None else {"predicted": self.predicted}
        if self.interval:
            entry.update(self.interval._asdict(), basis=self.basis)
        return entry

    def limits(self, shown: Callable[[float], str], called: str = "") -> str:
        """Put the interval into words, which say so if it is not valid."""
        assert self.interval
        words = f"{shown(self.interval.low)} to {shown(self.interval.high)}"
        if self.basis in FLAWS:
            return f"{words}; {FLAWS[self.basis]}"
        return f"{called} {words}".lstrip()


@dataclass(frozen=True)
class Estimates:
    """The statistics of a whole site, or of one group of its images."""

    images: int
    main: Statistic
    """The total, or the accuracy."""
    classes: Mapping[str, Statistic] = field(default_factory=dict)
    area: float | None = None
    class_scores: Mapping[str, Any] = field(default_factory=dict)
    """Recall and precision, on the images that an accuracy rests on."""

    def marked(self, flaw: str) -> "Estimates":
        """Mark as not valid each interval that one of `FLAWS` affects."""

        def mark(statistic: Statistic) -> Statistic:
            # What was checked in full is exact, but even then an accuracy may be no test.
            is_no_test = flaw == "trained_on" and statistic.predicted is None
            is_affected = statistic.checked < self.images or is_no_test or flaw == "other_site"
            if statistic.interval and is_affected:
                return replace(statistic, basis=flaw)
            return statistic

        classes = {name: mark(statistic) for name, statistic in self.classes.items()}
        return replace(self, main=mark(self.main), classes=classes)


@dataclass(frozen=True)
class EstimatesTable:
    """The estimates of a site and its groups, laid out for a file, a page or a few sentences."""

    by_group: Mapping[Group, Estimates]
    columns: Sequence[str]
    main_name: str
    class_prefix: str
    shown: Callable[[float], str]

    def write_csv(self, path: Path) -> None:
        names = ["predicted", "estimate", "low", "high"]
        if any(estimates.area for estimates in self.by_group.values()):
            names += ["area_m2", *(f"{name}_per_m2" for name in names)]
        header = ["scope", *self.columns, "quantity", "basis", "images", "checked", *names]
        site, whole_site = self.by_group[()], ["site"] + [""] * len(self.columns)
        with csv_rows(path, header) as write:
            for group, name, estimates, statistic in self._statistics():
                values = [statistic.predicted, *(statistic.interval or [None] * 3)]
                if area := estimates.area:
                    values += [area, *(value and value / area for value in values)]
                cells = ["" if value is None else round(value, 4) for value in values]
                cells += [""] * (len(names) - len(cells))
                where = ["group", *group] if group else whole_site
                what = self.main_name if name is None else self.class_prefix + name
                sizes = [estimates.images, statistic.checked]
                write([*where, what, statistic.basis], sizes + cells)
            for name, scores in site.class_scores.items():
                for measure, size in (("recall", "count"), ("precision", "predicted")):
                    if scores[size]:
                        numbers = [site.images, scores[size], "", round(scores[measure], 4), "", ""]
                        write([*whole_site, f"{measure}_{name}", site.main.basis], numbers)

    def rows(self) -> list[list[str]]:
        """Give a header, and a row for the site, each class and each group; or none for one row."""
        # What matters most is on the left, where a phone shows it.
        header = ["", "Estimate", "95% interval", "Per m²", "Model", "Checked", "Images"]
        rows, is_corrected = [], bool(self.by_group[()].main.interval)
        for group, name, estimates, statistic in self._statistics():
            predicted, interval = statistic.predicted, statistic.interval
            if (group and name is not None) or (predicted is None and not interval):
                continue
            where = self._name_of(group)
            if self.main_name == "accuracy":
                where = f"Accuracy, {where}" if where else "Accuracy"
            estimate, limits, best = "", "", None if is_corrected else predicted
            if interval:
                estimate, low, high = map(self.shown, interval)
                limits, best = f"{low} to {high}", interval.estimate
                if statistic.basis in FLAWS:
                    limits = f"not valid: {limits}"
                elif statistic.basis == "borrowed":
                    limits += " (borrowed)"
            per_m2 = density(best / estimates.area) if best is not None and estimates.area else ""
            model = "" if predicted is None else self.shown(predicted)
            sizes = [f"{size:,}" if size else "" for size in (statistic.checked, estimates.images)]
            rows.append([name or where or "All", estimate, limits, per_m2, model, *sizes])
        used = [at for at in range(len(header)) if any(row[at] for row in rows)]
        return [[row[at] for at in used] for row in [header, *rows]] if len(rows) > 1 else []

    def group_sentences(self) -> list[str]:
        """Give each group's main figure, unless there are so many that the table must."""
        sentences = [
            f"{self._name_of(group)}: {self.shown(each.main.interval.estimate)} "
            f"({each.main.limits(self.shown)})."
            for group, each in self.by_group.items()
            if group and each.main.interval
        ]
        return sentences if 1 < len(sentences) <= MOST_GROUPS_IN_WORDS else []

    def _name_of(self, group: Group) -> str:
        pairs = zip(self.columns, group, strict=False)
        return ", ".join(f"{column} {cell or '(none)'}" for column, cell in pairs)

    def _statistics(self) -> Iterator[tuple[Group, str | None, Estimates, Statistic]]:
        for group, estimates in self.by_group.items():
            yield group, None, estimates, estimates.main
            for name, statistic in estimates.classes.items():
                yield group, name, estimates, statistic


def density(per_square_metre: float) -> str:
    return f"{per_square_metre:,.1f}" if per_square_metre >= 10 else f"{per_square_metre:.3g}"
