"""Bar charts of a study's scores."""

from collections.abc import Iterator, Mapping, Sequence

from dg_keras.data.schemes import ORACLE_SPLIT
from dg_keras.report.charts import Bar, BarPanel, Figure, axis_over, colours_of
from dg_keras.report.outcome import Outcome
from dg_keras.report.score_tables import folds_and_mean, gap_scores, has_gap, split_label
from dg_keras.report.scores import Score

INSIDE, OUTSIDE = "in-distribution", "out-of-distribution"
_WHISKERS = "Whiskers are 95% intervals over seeds."


def score_figures(outcome: Outcome) -> list[Figure]:
    figures = [_differences(outcome), _inside_and_outside(outcome), _per_domain(outcome)]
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


def _per_domain(outcome: Outcome) -> Figure:
    def panel(title: str, fold: str | None, domain: str | None = None) -> BarPanel:
        scores = [outcome.score(m, fold, domain=domain) for m in outcome.methods]
        return BarPanel(title, [Bar(score.method, score, _series(score)) for score in scores])

    if outcome.folds_are == "domains":
        groups = {"": [panel(fold or "mean", fold) for fold in folds_and_mean(outcome)]}
    else:
        groups = {
            f"{outcome.scheme_title(fold)}: {split_label(outcome, fold, 'test')}": [
                panel(domain, fold, domain) for domain in domains
            ]
            for fold in outcome.schemes
            if (domains := outcome.test_counts(fold))
        }
    caption = f"Test {outcome.metric}, in %. {_WHISKERS}"
    return _coloured("Each domain", caption, groups)


def _inside_and_outside(outcome: Outcome) -> Figure:
    panels = [panel for fold in outcome.compared_folds for panel in _splits(outcome, fold)]
    if has_gap(outcome):
        pairs = [gap_scores(outcome, method)[:2] for method in outcome.methods]
        panels.append(_side_by_side("generalisation gap", pairs, ["ID", "OOD"]))
    chooser = ORACLE_SPLIT if outcome.is_oracle else "val"
    caption = f"Mean {outcome.metric}, in %. {chooser} chose the models, so it is optimistic."
    caption += f" {_WHISKERS}"
    return _coloured("In and out of distribution", caption, {"": panels})


def _splits(outcome: Outcome, fold: str | None) -> Iterator[BarPanel]:
    """Where a split has an in-distribution twin, as wheat's do, each pair has its own panel."""
    names = outcome.splits(fold)
    groups = [[f"id_{name}", name] for name in names if f"id_{name}" in names]
    paired = {name for group in groups for name in group}
    for splits in filter(None, [*groups, [name for name in names if name not in paired]]):
        rows = [[outcome.score(m, fold, split) for split in splits] for m in outcome.methods]
        yield _side_by_side(_title(outcome, fold), rows, splits)


def _side_by_side(title: str, rows: Sequence[Sequence[Score]], kinds: Sequence[str]) -> BarPanel:
    bars = [
        Bar("" if at else score.method, score, _series(score), kinds[at])
        for row in rows
        for at, score in enumerate(row)
    ]
    return BarPanel(title, bars)


def _coloured(title: str, caption: str, groups: Mapping[str, list[BarPanel]]) -> Figure:
    used = {bar.series for panels in groups.values() for panel in panels for bar in panel.bars}
    colours = colours_of([OUTSIDE, INSIDE])
    return Figure(title, caption, groups, {name: colours[name] for name in colours if name in used})


def _series(score: Score) -> str:
    return INSIDE if score.in_distribution else OUTSIDE
