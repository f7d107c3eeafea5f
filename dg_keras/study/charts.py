"""The geometry of bar and line charts. `templates/charts.html` draws them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import ClassVar

from dg_keras.study.scores import Score

MOST_POINTS = 120
LOG_RATIO = 50
"""Losses that span more than this are drawn on a logarithmic axis."""
_PALETTE = ("#2b6cb0", "#e07b1a", "#2a9d78", "#c2417f", "#7357b8", "#8a6d3b", "#3aa6d0", "#6b7280")

Curve = Sequence[tuple[float, float]]


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: Sequence[float]
    logarithmic: bool = False

    def share(self, value: float) -> float:
        """How far along the axis a value lies, from 0 to 1."""
        scale = math.log if self.logarithmic else float
        share = (scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low))
        return min(max(share, 0), 1)


PERCENT = Axis(0, 1, (0, 0.25, 0.5, 0.75, 1))


def axis_over(values: Iterable[float], *, may_be_logarithmic: bool = False) -> Axis:
    """With about four round ticks."""
    values = list(values) or [0]
    low, high = min(values), max(values)
    if may_be_logarithmic and low > 0 and high > LOG_RATIO * low:
        powers = range(math.floor(math.log10(low)), math.floor(math.log10(high)) + 1)
        sizes = (1, 3) if len(powers) <= 4 else (1,)
        ticks = [size * 10.0**p for p in powers[:: math.ceil(len(powers) / 6)] for size in sizes]
        low, high = low / 1.2, high * 1.2
        return Axis(low, high, [tick for tick in ticks if low <= tick <= high], logarithmic=True)
    if math.isclose(low, high, rel_tol=1e-4, abs_tol=1e-9):
        room = max(abs(low) / 10, 0.01)
        low, high = low - room, high + room
    rough = (high - low) / 5
    unit = 10 ** math.floor(math.log10(rough))
    step = next(size * unit for size in (1, 2, 5, 10, 20) if size * unit >= rough)
    multiples = range(math.floor(low / step), math.ceil(high / step) + 1)
    return Axis(multiples[0] * step, multiples[-1] * step, [step * n for n in multiples])


@dataclass(frozen=True)
class Bar:
    label: str
    score: Score
    series: str = ""
    detail: str = ""
    """Tells one method's bars apart."""


@dataclass(frozen=True)
class BarPanel:
    title: str
    bars: Sequence[Bar]
    axis: Axis = PERCENT


@dataclass(frozen=True)
class LinePanel:
    title: str
    curves: Mapping[str, Curve]
    x: Axis
    y: Axis
    x_label: str

    WIDTH: ClassVar = 320
    HEIGHT: ClassVar = 190
    LEFT: ClassVar = 50
    RIGHT: ClassVar = 298
    TOP: ClassVar = 8
    BOTTOM: ClassVar = 156

    def across(self, x: float) -> float:
        return round(self.LEFT + (self.RIGHT - self.LEFT) * self.x.share(x), 1)

    def down(self, y: float) -> float:
        return round(self.BOTTOM - (self.BOTTOM - self.TOP) * self.y.share(y), 1)

    def points(self, curve: Curve) -> str:
        """A lone point is doubled, which a round line cap shows as a dot."""
        drawn = curve if len(curve) > 1 else [*curve, *curve]
        return " ".join(f"{self.across(x)},{self.down(y)}" for x, y in drawn)


@dataclass(frozen=True)
class Figure:
    title: str
    caption: str
    groups: Mapping[str, Sequence[BarPanel | LinePanel]]
    """Panels under a heading, which may be empty."""
    colours: Mapping[str, str] = field(default_factory=dict)
    """Of each series, for the legend."""


def colours_of(names: Iterable[str]) -> dict[str, str]:
    distinct = list(dict.fromkeys(names))
    if len(distinct) <= len(_PALETTE):
        return dict(zip(distinct, _PALETTE, strict=False))
    # Steps of the golden angle keep neighbours apart, however many there are.
    return {
        name: f"hsl({(210 + 137.5 * at) % 360:.0f}, 65%, {32 + 12 * (at % 3)}%)"
        for at, name in enumerate(distinct)
    }


def line_panels(
    curves: Mapping[str, Mapping[str, Curve]], x_label: str, *, losses: bool
) -> list[LinePanel]:
    """A panel for each title in `curves`, all on the same axes."""
    drawn = {
        title: {name: _thinned(curve) for name, curve in panel.items()}
        for title, panel in curves.items()
    }
    points = [point for panel in drawn.values() for curve in panel.values() for point in curve]
    x = axis_over([0, *(x for x, _ in points)])
    y = axis_over((y for _, y in points), may_be_logarithmic=losses)
    return [LinePanel(title, panel, x, y, x_label) for title, panel in drawn.items()]


def _thinned(curve: Curve) -> Curve:
    """Neighbours are averaged, since picking every nth would show noise as shape."""
    size = math.ceil(len(curve) / MOST_POINTS)
    if size <= 1:
        return curve
    pieces = [curve[start : start + size] for start in range(0, len(curve), size)]
    return [(fmean(x for x, _ in piece), fmean(y for _, y in piece)) for piece in pieces]
