"""Sentences on all that keeps a report's runs from being like for like."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from dg_keras.report import run_settings
from dg_keras.report.grouping import distinct
from dg_keras.report.loose_runs import is_adapted
from dg_keras.report.outcome import Outcome
from dg_keras.sweep.records import Record
from dg_keras.sweep.row_names import states, value_text

MOST_VALUES = 3


def caveats(outcome: Outcome) -> list[str]:
    return [*_of_data(outcome), *_of_selection(outcome), *_within(outcome), *_between(outcome)]


def listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _of_data(outcome: Outcome) -> Iterator[str]:
    if drawn := list(filter(outcome.is_drawn, outcome.schemes)):
        yield (
            f"The splits of {listed(drawn)} are drawn by dg_keras and are not WILDS's own, so "
            "their scores do not compare with published ones."
        )
    if conflict := outcome.data.conflict(outcome.unadapted()):
        one, other = (run.planned.folder for run in conflict)
        yield (
            f"Warning: {one} and {other} ran on different data. "
            "Runs that did are neither averaged nor paired."
        )
    elif not outcome.data.vouches_for(outcome.chosen()):
        yield (
            "The data is not here as the runs had it, so it was not checked that all seeds and "
            "folds had the same."
        )


def _of_selection(outcome: Outcome) -> Iterator[str]:
    for run in outcome.chosen():
        if folder := outcome.data.false_domain(run):
            yield (
                f"Warning: runs took the folder {folder!r} for a domain, which it is not, so they "
                "may have trained on images of their test domain, and are not compared. "
                "Train them anew."
            )
            break
    if names := list(filter(outcome.saw_test_domain, outcome.methods)):
        yield (
            f"Warning: the models of {listed(names)} were chosen on labels from a test domain, "
            "so their scores are not those of an unseen one."
        )
    if outcome.is_oracle:
        yield (
            "Warning: rows marked [oracle] may choose their settings on labels from a fifth of "
            "the test domain, and are scored on the rest. Theirs are no scores of an unseen "
            "domain, and they are compared only with each other."
        )
    if names := distinct(run.planned.method for run in outcome.chosen() if is_adapted(run)):
        yield (
            f"Warning: the models of {listed(names)} were adapted to a target's images. They have "
            "seen the target, so their scores are not those of domain generalisation."
        )


def _within(outcome: Outcome) -> Iterator[str]:
    warnings, notes = defaultdict[str, list[str]](list), defaultdict[str, list[str]](list)
    for name, row in outcome.own_rows.items():
        runs = list(dict.fromkeys([*row.first_trials, *outcome.chosen(method=name)]))
        unlike = run_settings.unlike(runs)
        others = [key for key in run_settings.unplanned(runs) if key not in unlike]
        for keys, rows in ((unlike, warnings), (others, notes)):
            if keys:
                rows[listed([f"{key} ({_spread(runs, key)})" for key in keys])].append(name)
    for keys_text, names in warnings.items():
        yield f"Warning: the runs of {listed(names)} differ in {keys_text}, so are not averaged."
    for keys_text, names in notes.items():
        yield f"The runs of {listed(names)} differ in {keys_text}."


def _between(outcome: Outcome) -> Iterator[str]:
    rows = defaultdict(list)
    for name, baseline in outcome.baselines.items():
        ours, theirs = outcome.rows[name], outcome.rows[baseline]
        if ours.recipes or theirs.recipes:
            continue
        found = run_settings.contrasts(
            run_settings.pairs_of(ours.first_trials, theirs.first_trials)
        )
        if ours.trials != theirs.trials:
            found["trials"] = [ours.trials], [theirs.trials]
        parts = [
            f"{key} ({_values(a)} against {_values(b)})"
            for key, (a, b) in found.items()
            if not (states(name, key, a) and states(baseline, key, b))
        ]
        if parts:
            rows[baseline, listed(parts), ours.algo != theirs.algo].append(name)
    for (baseline, keys_text, other_method), names in rows.items():
        verb = "also " * other_method + ("differs" if len(names) == 1 else "differ")
        yield f"{listed(names)} {verb} from {baseline} in {keys_text}."


def _spread(runs: Sequence[Record], key: str) -> str:
    return _values([run_settings.settings_of(run).get(key) for run in runs if run.stored])


def _values(values: Sequence[Any]) -> str:
    if all(isinstance(value, int | float) for value in values):
        values = sorted(set(values))
        if len(values) > MOST_VALUES:
            return f"{value_text(values[0])} to {value_text(values[-1])}"
    texts = distinct(map(value_text, values))
    return ", ".join(texts[:MOST_VALUES]) + ", ..." * (len(texts) > MOST_VALUES)
