"""An estimate with its 95% interval."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from dg_keras.assess.sheet import Sheet

TAIL = 0.025
"""The chance that the truth lies beyond each limit."""


class Interval(NamedTuple):
    estimate: float
    low: float
    high: float

    @property
    def half_width(self) -> float:
        return (self.high - self.low) / 2

    def per(self, amount: float) -> "Interval":
        return Interval(*(value / amount for value in self))


# SEAM What `HandCheck` asks of the thing that people check: counts, or labels.


BLANK = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan")
"""What people, spreadsheets, R and pandas write for no value."""
Flaw = Literal["not_random", "trained_on", "other_site"]
FLAWS: dict[str, str] = {
    "not_random": "not valid, since the sample is not the random one",
    "trained_on": "not valid, since the model trained on the sample",
    "other_site": "not valid, since the sheet seems to be another site's",
}


def density(per_square_metre: float) -> str:
    return f"{per_square_metre:,.1f}" if per_square_metre >= 10 else f"{per_square_metre:.3g}"


@dataclass(frozen=True)
class Figure:
    """One number for some images: what the model says, and what the checks make of it."""

    predicted: float | None
    checked: int = 0
    interval: Interval | None = None
    basis: Literal["", "checked", "borrowed"] | Flaw = ""
    """`borrowed` where the model's errors are known mostly from other images."""

    def entry(self) -> dict[str, Any]:
        entry: dict[str, Any] = {} if self.predicted is None else {"predicted": self.predicted}
        return entry | ({**self.interval._asdict(), "basis": self.basis} if self.interval else {})

    def limits(self, shown: Callable[[float], str], called: str = "") -> str:
        """Its interval for a sentence, which says so if it is not valid."""
        assert self.interval
        words = f"{shown(self.interval.low)} to {shown(self.interval.high)}"
        if self.basis in FLAWS:
            return f"{words}; {FLAWS[self.basis]}"
        return f"{called} {words}".lstrip()


@dataclass(frozen=True)
class Estimates:
    """Of the whole site or of one group."""

    images: int
    main: Figure
    """The total, or the accuracy."""
    classes: Mapping[str, Figure] = field(default_factory=dict)
    area: float | None = None
    by_class: Mapping[str, Any] = field(default_factory=dict)
    """Recall and precision, on the images that an accuracy rests on."""

    def marked(self, flaw: Flaw) -> "Estimates":
        """With every interval marked as not valid."""

        def mark(figure: Figure) -> Figure:
            # What was counted in full is exact, but even then an accuracy may be no test.
            is_no_test = flaw == "trained_on" and figure.predicted is None
            is_affected = figure.checked < self.images or is_no_test or flaw == "other_site"
            return replace(figure, basis=flaw) if figure.interval and is_affected else figure

        classes = {name: mark(figure) for name, figure in self.classes.items()}
        return replace(self, main=mark(self.main), classes=classes)


@dataclass(frozen=True)
class Evidence:
    """Each image's answers, in the queue's order. A person's is None where there is none."""

    predicted: Sequence[Any]
    true: Sequence[Any]
    strata: Sequence[np.ndarray]
    learnt: Set[int] = frozenset()
    """The checked images to leave out of an accuracy, since the model trained on them."""

    @property
    def is_checked(self) -> np.ndarray:
        return np.array([answer is not None for answer in self.true])


class Quantity(ABC):
    fewest: ClassVar[int]
    """With fewer checks, an interval would say nothing."""
    sample_size: ClassVar[int]
    is_summed: ClassVar[bool]
    """Whether it is a total, which has an area and is sampled group by group."""
    verb: ClassVar[str]
    names: ClassVar[tuple[str, str]]
    """What the main figure and a class's are called in a table."""
    columns: list[str]

    def __init__(self, classes: Sequence[str]) -> None:
        self.classes = list(classes)

    @abstractmethod
    def read(self, path: Path, named: Mapping[str, Any]) -> Sheet:
        """Read a filled-in sheet, and refuse it unless it is for these images' sources."""

    @abstractmethod
    def cells(self, answer: Any) -> list[str]:
        """A person's answer under `columns`."""

    @abstractmethod
    def estimates(self, evidence: Evidence, groups: Sequence[Sequence[int]]) -> list[Estimates]:
        """Of the whole site, and then of each group."""

    @abstractmethod
    def margin_after(self, evidence: Evidence, more: np.ndarray) -> float:
        """The expected half-width, as a share, once the images at `more` are checked too."""

    @abstractmethod
    def entries(self, estimates: Estimates) -> dict[str, Any]:
        """For the JSON."""

    @abstractmethod
    def in_words(self, estimates: Estimates) -> list[str]:
        """The whole site's result."""

    @abstractmethod
    def shown(self, value: float) -> str:
        """One of its figures, for people."""

    @abstractmethod
    def margin_in_words(self, margin: float) -> str:
        """Such as ±5%."""
