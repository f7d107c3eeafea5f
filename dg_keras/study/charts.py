"""A report's charts: bars of the scores, and lines of how training went.

Their geometry is worked out here, and `pages/templates/charts.html` draws them.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

from dg_keras.data.splits.drawn_parts import ORACLE_SPLIT
from dg_keras.pages.rendering import rendered, visible
from dg_keras.study.outcome import Outcome
from dg_keras.study.scores import Score
from dg_keras.study.tables import folds_and_mean

WEIGHTS_TITLE = "Domain weights over epochs"
_WHISKERS = "Whiskers are 95% intervals over seeds."
_META_LOSSES = {"meta_train_loss": "meta-train", "meta_test_loss": "meta-test"}
INSIDE, OUTSIDE = "in-distribution", "out-of-distribution"
MOST_POINTS = 120
LOG_RATIO = 50  # Losses that span more than this ratio get a logarithmic axis.
_PALETTE = ("#2b6cb0", "#e07b1a", "#2a9d78", "#c2417f", "#7357b8", "#8a6d3b", "#3aa6d0", "#6b7280")
_MARGIN, _LINE, _LETTER, _SWATCH = 12, 20, 7, 30
"""Sizes in an SVG file, in pixels. Text cannot be measured here, so a letter is taken as wide."""

Curve = Sequence[tuple[float, float]]


class Axis(NamedTuple):
    low: float
    high: float
    ticks: Sequence[float]
    logarithmic: bool = False

    def share(self, value: float) -> float:
        """Say how far along the axis a value lies, from 0 to 1."""
        scale = math.log if self.logarithmic else float
        share = (scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low))
        return min(max(share, 0), 1)


PERCENT = Axis(0, 1, (0, 0.25, 0.5, 0.75, 1))


def axis_over(values: Iterable[float], *, may_be_logarithmic: bool = False) -> Axis:
    """Make an axis that holds the values, with about four round ticks."""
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


class Bar(NamedTuple):
    label: str
    score: Score
    detail: str = ""
    """The text that tells one method's bars apart."""

    @property
    def series(self) -> str:
        return INSIDE if self.score.in_distribution else OUTSIDE


class BarPanel(NamedTuple):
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

    WIDTH, HEIGHT = 320, 190
    LEFT, RIGHT, TOP, BOTTOM = 50, 298, 8, 156

    def across(self, x: float) -> float:
        return round(self.LEFT + (self.RIGHT - self.LEFT) * self.x.share(x), 1)

    def down(self, y: float) -> float:
        return round(self.BOTTOM - (self.BOTTOM - self.TOP) * self.y.share(y), 1)

    def points(self, curve: Curve) -> str:
        """List a polyline's points. A lone one is doubled, which a round cap shows as a dot."""
        drawn = curve if len(curve) > 1 else [*curve, *curve]
        return " ".join(f"{self.across(x)},{self.down(y)}" for x, y in drawn)


class Figure(NamedTuple):
    title: str
    caption: str
    groups: Mapping[str, Sequence[BarPanel | LinePanel]]
    """Its panels, by their heading, which may be empty."""
    colours: Mapping[str, str] = {}


def colours_of(names: Sequence[str]) -> dict[str, str]:
    if len(names) <= len(_PALETTE):
        return dict(zip(names, _PALETTE, strict=False))
    # Steps of the golden angle keep neighbours apart, however many there are.
    return {
        name: f"hsl({(210 + 137.5 * at) % 360:.0f}, 65%, {32 + 12 * (at % 3)}%)"
        for at, name in enumerate(names)
    }


def line_panels(
    curves: Mapping[str, Mapping[str, Curve]], x_label: str, *, losses: bool = True
) -> list[LinePanel]:
    """Make a panel for each title that has curves, all on the same axes."""
    drawn = {
        visible(title): {visible(name): _thinned(curve) for name, curve in panel.items()}
        for title, panel in curves.items()
        if panel
    }
    points = [point for panel in drawn.values() for curve in panel.values() for point in curve]
    x = axis_over([0, *(x for x, _ in points)])
    y = axis_over((y for _, y in points), may_be_logarithmic=losses)
    return [LinePanel(title, panel, x, y, x_label) for title, panel in drawn.items()]


def _thinned(curve: Curve) -> Curve:
    """Average neighbouring points, since picking every nth would show noise as shape."""
    size = math.ceil(len(curve) / MOST_POINTS)
    if size <= 1:
        return curve
    pieces = [curve[start : start + size] for start in range(0, len(curve), size)]
    return [(fmean(x for x, _ in piece), fmean(y for _, y in piece)) for piece in pieces]


def as_svg(figure: Figure) -> str:
    """Lay out a figure of line charts as a file of its own, for a paper."""
    panels = [(visible(heading), panel) for heading, own in figure.groups.items() for panel in own]
    columns = 2 if len(panels) == 4 else min(len(panels), 3)
    width = 2 * _MARGIN + columns * LinePanel.WIDTH
    legend, x, y = [], _MARGIN, _MARGIN + _LINE
    for name in figure.colours:
        length = _SWATCH + _LETTER * len(name)
        if x > _MARGIN and x + length > width:
            x, y = _MARGIN, y + _LINE
        legend.append((x, y, name))
        x += length
    top, pitch = y + _LINE + _MARGIN, LinePanel.HEIGHT + 2 * _LINE
    places = [
        (_MARGIN + at % columns * LinePanel.WIDTH, top + at // columns * pitch, heading, panel)
        for at, (heading, panel) in enumerate(panels)
    ]
    height = top + math.ceil(len(panels) / columns) * pitch
    layout = {"width": width, "height": height, "margin": _MARGIN, "legend": legend}
    return rendered(
        "figure.svg", title=figure.title, colours=figure.colours, places=places, **layout
    )


def score_figures(outcome: Outcome) -> list[Figure]:
    figures = [_differences(outcome), _inside_and_outside(outcome), _each_domain(outcome)]
    return [figure for figure in figures if any(figure.groups.values())]


def _title(outcome: Outcome, fold: str | None) -> str:
    if fold:
        return outcome.scheme_title(fold)
    return outcome.folds[0] if len(outcome.folds) == 1 else "mean over unseen domains"


def _differences(outcome: Outcome) -> Figure:
    panels = []
    for fold in outcome.compared_folds:
        scores = [score for m in outcome.methods if (score := outcome.difference(m, fold))]
        estimates = [score.estimate for score in scores if score.estimate]
        if any(each.interval for each in estimates):
            reach = max(abs(each.mean) + (each.margin or 0) for each in estimates)
            bars = [Bar(score.method, score) for score in scores]
            panels.append(BarPanel(_title(outcome, fold), bars, axis_over([-reach, reach])))
    caption = f"In points of the test mean. {_WHISKERS} Colour marks a verdict of better or worse."
    return Figure(f"Difference from {outcome.baseline_name}", caption, {"": panels})


def _each_domain(outcome: Outcome) -> Figure:
    def panel(fold: str | None, domain: str | None = None) -> BarPanel:
        bars = [Bar(m, outcome.score(m, fold, domain=domain)) for m in outcome.methods]
        return BarPanel(domain or fold or "mean", bars)

    groups = {} if outcome.schemes else {"": list(map(panel, folds_and_mean(outcome)))}
    for scheme in outcome.schemes:
        if panels := [panel(scheme, domain) for domain in outcome.test_counts(scheme)]:
            groups[f"{outcome.scheme_title(scheme)}: {outcome.split_label(scheme)}"] = panels
    return _bar_figure("Each domain", f"Test {outcome.metric}, in %.", groups)


def _inside_and_outside(outcome: Outcome) -> Figure:
    """Set the splits side by side. One with an in-distribution twin shares a panel with that."""
    panels = []
    for fold in outcome.compared_folds:
        names = outcome.splits(fold)
        twins = [[f"id_{name}", name] for name in names if f"id_{name}" in names]
        others = [name for name in names if not any(name in pair for pair in twins)]
        for splits in filter(None, [*twins, others]):
            rows = [[outcome.score(m, fold, split) for split in splits] for m in outcome.methods]
            panels.append(_side_by_side(_title(outcome, fold), rows, splits))
    if outcome.has_gap:
        rows = [outcome.gap_scores(method)[:2] for method in outcome.methods]
        panels.append(_side_by_side("generalisation gap", rows, ["ID", "OOD"]))
    chooser = ORACLE_SPLIT if outcome.is_oracle else "val"
    caption = f"Mean {outcome.metric}, in %. {chooser} chose the models, so it is optimistic."
    return _bar_figure("In and out of distribution", caption, {"": panels})


def _side_by_side(title: str, rows: Sequence[Sequence[Score]], kinds: Sequence[str]) -> BarPanel:
    bars = [Bar("" if at else s.method, s, kinds[at]) for row in rows for at, s in enumerate(row)]
    return BarPanel(title, bars)


def _bar_figure(title: str, caption: str, groups: Mapping[str, list[BarPanel]]) -> Figure:
    used = {bar.series for panels in groups.values() for panel in panels for bar in panel.bars}
    colours = {name: c for name, c in colours_of([OUTSIDE, INSIDE]).items() if name in used}
    return Figure(title, f"{caption} {_WHISKERS}", groups, colours)


def training_figures(outcome: Outcome) -> list[Figure]:
    """Plot the losses and the domains' weights of each method's lowest finished seed."""
    runs = [run for fold in outcome.folds for run in outcome.first_seeds(fold).values()]
    history = {run: run.folder.read_history() for run in runs}
    meta, losses, weights = {}, {}, {}
    for method in outcome.methods:
        titled = {
            f"{outcome.heading(run.planned.fold)}, seed {run.planned.seed}": history[run]
            for run in runs
            if run.planned.method == method
        }
        meta[method] = line_panels({t: _meta_losses(rows) for t, rows in titled.items()}, "step")
        curves = {title: _curves(rows, "domain_weights") for title, rows in titled.items()}
        weights[method] = line_panels(curves, "epoch", losses=False)
    algo = {run: run.results and run.results.algo for run in runs}
    compared = [r for r in runs if algo[r] == "erm" or _curves(history[r], "domain_weights")]
    compared = sorted(compared or runs, key=lambda run: (algo[run] != "erm", algo[run] != "dp"))
    for fold in outcome.folds:
        of_fold = [run for run in compared if run.planned.fold == fold]
        titled = {f"{run.planned.method}, seed {run.planned.seed}": history[run] for run in of_fold}
        curves = {title: _curves(rows, "domain_loss") for title, rows in titled.items()}
        losses[outcome.heading(fold)] = line_panels(curves, "epoch")
    figures = [
        _line_figure(
            "Meta-train against meta-test loss",
            "The mean loss of the domains that take the inner step, and of those held out of it.",
            meta,
        ),
        _line_figure(
            "Training loss of each source domain",
            "Unweighted, for ERM beside the methods that weight domains.",
            losses,
        ),
        _line_figure(WEIGHTS_TITLE, "The weight of each source domain.", weights),
    ]
    return [figure for figure in figures if figure.groups]


def _curves(history: list[dict[str, Any]], section: str, x: str = "epoch") -> dict[str, Curve]:
    found = defaultdict(list)
    for row in history:
        for name, value in row.get(section, {}).items():
            if math.isfinite(value):
                found[name].append((row[x], value))
    return dict(found)


def _meta_losses(history: list[dict[str, Any]]) -> dict[str, Curve]:
    logged = _curves(history, "train", "step")
    return {name: logged[key] for key, name in _META_LOSSES.items() if key in logged}


def _line_figure(title: str, caption: str, groups: Mapping[str, list[LinePanel]]) -> Figure:
    names = {name for panels in groups.values() for panel in panels for name in panel.curves}
    filled = {heading: panels for heading, panels in groups.items() if panels}
    return Figure(title, caption, filled, colours_of(sorted(names)))
