"""The figures that a hand check gives, as sentences, JSON, estimates.csv and a table."""

from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dg_keras.data.io.text_files import csv_rows
from dg_keras.errors import counted

TAIL = 0.025  # The chance that the truth lies beyond each limit of an interval.
FLAWS = {
    "not_random": "not valid, since the sample is not the random one",
    "trained_on": "not valid, since the model trained on the sample",
    "other_site": "not valid, since the sheet seems to be another site's",
}
MOST_GROUPS_IN_WORDS = 6
Group = tuple[str, ...]
"""An image's cells under the columns of `--total_by`. The whole site is the empty group."""


class Interval(NamedTuple):
    """An estimate with its limits: 95% from a hand check, and 90% without labels."""

    estimate: float
    low: float
    high: float

    @property
    def half_width(self) -> float:
        return (self.high - self.low) / 2

    def per(self, amount: float) -> "Interval":
        return Interval(*(value / amount for value in self))


@dataclass(frozen=True)
class Pieces:
    """The parts of a site's images that its groups are made of. Only a plot's edge cuts one."""

    image: np.ndarray
    """The position of each piece's image."""
    extent: np.ndarray
    """Each one's ground, as a share of a whole image's."""
    predicted: Sequence[Mapping[str, int]]
    """The model's objects in each, by class."""
    levels: Sequence[np.ndarray] = ()
    """For each way in which the model's errors may differ, such as by date, each piece's group."""

    @classmethod
    def whole(cls, predicted: Sequence[Any], levels: Sequence[np.ndarray] = ()) -> "Pieces":
        return cls(np.arange(len(predicted)), np.ones(len(predicted)), predicted, levels)


@dataclass
class PairedAnswers:
    """The model's answer and a person's for each image, in the order in which they are sampled."""

    predicted: Sequence[Any]
    true: Sequence[Any]
    """The person's answers, with None for an image that was not checked."""
    strata: Sequence[np.ndarray]
    trained_on: Set[int] = frozenset()
    """The positions to leave out of an accuracy, since the model trained on their images."""
    pieces: Pieces | None = None
    """By default, the images themselves."""
    photo_areas: np.ndarray | None = None
    """The ground in each image, if they are photos that only sample their plots."""

    @property
    def is_checked(self) -> np.ndarray:
        return np.array([answer is not None for answer in self.true])


@dataclass
class Statistic:
    """One number for some images: what the model says, and what the checks make of it."""

    predicted: float | None
    """The model's own figure, or None for an accuracy."""
    checked: int = 0
    interval: Interval | None = None
    basis: str = ""
    """The interval's source: `checked`; `borrowed`, mostly from other images; or one of `FLAWS`."""
    of_plot: Interval | None = None
    """A total's interval had its photos lain anywhere in their plot, which gives the density's."""

    @property
    def is_exact(self) -> bool:
        return bool(self.interval and self.interval.low == self.interval.high)

    def per(self, area: float) -> "Statistic":
        """Make a density of a total."""
        interval, predicted = self.of_plot or self.interval, (self.predicted or 0) / area
        return Statistic(predicted, self.checked, interval and interval.per(area), self.basis)

    def as_json(self, area: float | None) -> dict[str, Any]:
        entry = self._numbers() | ({"basis": self.basis} if self.interval else {})
        return entry | ({"per_m2": self.per(area)._numbers()} if area else {})

    def _numbers(self) -> dict[str, Any]:
        numbers = {} if self.predicted is None else {"predicted": self.predicted}
        return numbers | (self.interval._asdict() if self.interval else {})


@dataclass
class Estimates:
    """The statistics of a whole site, or of one group of its images."""

    images: int
    main: Statistic
    """The total, or the accuracy."""
    classes: Mapping[str, Statistic]
    class_scores: Mapping[str, Any] = field(default_factory=dict)
    """Recall and precision, on the images that an accuracy rests on."""
    area: float | None = None
    none_of_these: Statistic | None = None
    """The share of a classifier's site that shows none of its classes, by a hand check."""

    def mark(self, flaw: str) -> None:
        """Mark as not valid each interval that one of `FLAWS` affects."""
        for statistic in filter(None, (self.main, self.none_of_these, *self.classes.values())):
            # What was checked in full is exact, but even then an accuracy may be no test.
            is_no_test = flaw == "trained_on" and statistic.predicted is None
            is_affected = statistic.checked < self.images or is_no_test or flaw == "other_site"
            if statistic.interval and is_affected:
                statistic.basis = flaw

    def as_json(self) -> dict[str, Any]:
        main = self.main.as_json(self.area)
        classes = {name: each.as_json(self.area) for name, each in self.classes.items()}
        if self.main.predicted is None:
            accuracy = {"accuracy": main | {"classes": self.class_scores}} if main else {}
            if self.none_of_these:
                accuracy["none_of_these"] = self.none_of_these.as_json(None)
            return accuracy | {"class_shares": classes}
        if self.main.interval:
            main["model_error"] = main["predicted"] - main["estimate"]
        extras = {"area_m2": self.area, "classes": classes}
        return {"total": main | {key: value for key, value in extras.items() if value}}

    def in_words(self, shown: Callable[[float], str], statistic: Statistic | None = None) -> str:
        """Give a figure, by default the main one, with any interval and any flaw of that."""
        main = statistic or self.main
        if not main.interval:
            return shown(main.predicted or 0)
        estimate, low, high = map(shown, main.interval)
        if main.basis in FLAWS:
            return f"{estimate} ({low} to {high}; {FLAWS[main.basis]})"
        return estimate if main.is_exact else f"{estimate} (95% interval {low} to {high})"


class EstimatesTable:
    """The estimates of a site and of its groups, whose cells lie under `columns`."""

    def __init__(self, by_group: Mapping[Group, Estimates], columns: Sequence[str]) -> None:
        self.by_group, self.columns, self.site = by_group, columns, by_group[()]
        self.groups = {group: estimates for group, estimates in by_group.items() if group}
        self.is_total = self.site.main.predicted is not None

    def as_json(self) -> dict[str, Any]:
        groups = [
            {
                "group": dict(zip(self.columns, group, strict=True)),
                "images": estimates.images,
                "checked": estimates.main.checked,
                **estimates.as_json(),
            }
            for group, estimates in self.groups.items()
        ]
        return self.site.as_json() | ({"groups": groups} if groups else {})

    def sentences(self) -> list[str]:
        """Give the site's figures; and each group's, unless they are so many that a table must."""
        site, main, words = self.site, self.site.main, []
        if main.interval:  # Without one, the verdict's headline gives the model's count.
            if self.is_total:
                images = counted(site.images, "image")
                words.append(f"The model counts {main.predicted:,} in {images}.")
            what = "counts, the corrected total" if self.is_total else "labels, the accuracy"
            words.append(f"By {main.checked:,} hand {what} is {site.in_words(self._shown)}.")
            if self.is_total:
                words.append(_error_in_words(main))
        if (other := site.none_of_these) and other.interval and other.interval.estimate:
            share = site.in_words(self._shown, other)
            words.append(f"The share of the images that show none of the classes is {share}.")
        if area := site.area:
            density = site.in_words(_amount, main.per(area))
            what = "The corrected total" if main.interval else "The model's count"
            words.append(
                f"{what} is {density} per m², over the {_amount(area)} m² that the images cover."
            )
            if main.of_plot:
                words.append(
                    "A total is of the photographed ground. An interval per m² is for the whole "
                    "plot, which the photos only sample, so counting them all does not close it."
                )
        of_groups = [
            f"{self._name_of(group)}: {estimates.in_words(self._shown)}."
            for group, estimates in self.groups.items()
            if estimates.main.interval
        ]
        if 1 < len(of_groups) <= MOST_GROUPS_IN_WORDS:
            words += of_groups
        if borrowed := sum(each.main.basis == "borrowed" for each in self.groups.values()):
            words.append(
                f"In {counted(borrowed, 'group')} with few hand counts, the correction is mostly "
                "borrowed from other images, and the interval allows for that."
            )
        return words

    def write_csv(self, path: Path) -> None:
        names = ["predicted", "estimate", "low", "high"]
        if any(estimates.area for estimates in self.by_group.values()):
            names += ["area_m2", *(f"{name}_per_m2" for name in names)]
        header = ["scope", *self.columns, "quantity", "basis", "images", "checked", *names]
        site, whole_site = self.site, ["site"] + [""] * len(self.columns)
        main_name, prefix = ("count", "count_") if self.is_total else ("accuracy", "share_")
        with csv_rows(path, header) as write:
            for group, name, estimates, statistic in self._statistics():
                values = [statistic.predicted, *(statistic.interval or [None] * 3)]
                if area := estimates.area:
                    density = statistic.per(area)
                    values += [area, density.predicted, *(density.interval or [None] * 3)]
                cells = ["" if value is None else round(value, 4) for value in values]
                cells += [""] * (len(names) - len(cells))
                where = ["group", *group] if group else whole_site
                what = main_name if name is None else prefix + name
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
        header = ["", "Estimate", "95% interval", "Per m²", "Model", "Error", "Checked", "Images"]
        rows = []
        for group, name, estimates, statistic in self._statistics():
            predicted, interval = statistic.predicted, statistic.interval
            if (group and name is not None) or (predicted is None and not interval):
                continue
            where = self._name_of(group)
            if not self.is_total:
                where = f"Accuracy, {where}" if where else "Accuracy"
            estimate = limits = error = per_m2 = ""
            if interval:
                estimate, low, high = map(self._shown, interval)
                limits = f"{low} to {high}"
                if statistic.basis in FLAWS:
                    limits = f"not valid: {limits}"
                elif statistic.is_exact:
                    limits = "all counted" if self.is_total else "all labelled"
                elif statistic.basis == "borrowed":
                    limits += "*"
                if self.is_total:
                    error = f"{(predicted or 0) - interval.estimate:+,.0f}".replace("+0", "0")
            if estimates.area and (interval or not self.site.main.interval):
                density = statistic.per(estimates.area)
                per_m2 = _amount(density.predicted or 0)
                if density.interval:
                    form = "{}" if density.is_exact else "{} ({} to {})"
                    per_m2 = form.format(*map(_amount, density.interval))
            model = "" if predicted is None else self._shown(predicted)
            sizes = [f"{size:,}" if size else "" for size in (statistic.checked, estimates.images)]
            rows.append([name or where or "All", estimate, limits, per_m2, model, error, *sizes])
        used = [at for at in range(len(header)) if any(row[at] for row in rows)]
        return [[row[at] for at in used] for row in [header, *rows]] if len(rows) > 1 else []

    def _shown(self, value: float) -> str:
        return f"{value:,.0f}" if self.is_total else f"{value:.1%}".replace(".0%", "%")

    def _name_of(self, group: Group) -> str:
        pairs = zip(self.columns, group, strict=False)
        return ", ".join(
            cell if column.casefold() in cell.casefold() else f"{column} {cell or '(none)'}"
            for column, cell in pairs
        )

    def _statistics(self) -> Iterator[tuple[Group, str | None, Estimates, Statistic]]:
        for group, estimates in self.by_group.items():
            for name, statistic in [(None, estimates.main), *estimates.classes.items()]:
                yield group, name, estimates, statistic


def _error_in_words(total: Statistic) -> str:
    """Say how far the model's total is from the corrected one, as a share of that."""
    assert total.interval and total.predicted is not None
    estimate, low, high = total.interval
    if not (error := total.predicted - estimate):
        return "That is just what the model counted."
    size = f"{abs(error):,.0f} too {'many' if error > 0 else 'few'}"
    if estimate:
        size += f", {abs(error) / estimate:.0%}" if 100 * abs(error) >= estimate else ", under 1%"
    if low <= total.predicted <= high:
        return f"So the model counted {size}, though its total lies within the interval."
    return f"So the model counted {size}."


def _amount(value: float) -> str:
    return f"{value:,.1f}" if value >= 10 else f"{value:.3g}"
