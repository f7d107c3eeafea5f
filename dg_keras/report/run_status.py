"""What stands behind the scores: how runs were chosen, and which are not there."""

import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from dg_keras.report.caveats import caveats, listed
from dg_keras.report.class_tables import classes_never_predicted
from dg_keras.report.outcome import Outcome
from dg_keras.report.run_settings import differing
from dg_keras.report.table_contents import Cell, Table
from dg_keras.settings.private_paths import without_folders
from dg_keras.sweep.config_keys import flat
from dg_keras.sweep.records import Record

LONGEST_REASON = 300
_MODEL_CHOICES = {
    "source_validation": "on source validation",
    "held_out_domains": "on held-out validation domains",
    "test_domain": "on a test domain, which is therefore not unseen",
    "last": "as the last step's, with no validation split",
    "oracle": "as the last step's",
}
_TRIAL_CHOICES = {
    "source_validation": "by their validation scores",
    "leave_one_domain_out": "by leaving out each source domain in turn",
    "oracle": "by an oracle: their scores on a fifth of the test domain",
}


def summary(outcome: Outcome) -> list[str]:
    """Sentences for the head of a report."""
    counts = Counter(record.setback for record in outcome.records)
    setbacks = "".join(f", {counts[kind]} {kind}" for kind in ("failed", "missing") if counts[kind])
    line = f"{counts[None]} of {len(outcome.records)} runs finished{setbacks}."
    ways = {run.results.selection for run in outcome.chosen() if run.results}
    if chosen := [words for way, words in _MODEL_CHOICES.items() if way in ways]:
        line += f" Models were chosen {', or '.join(chosen)}."
    searches = defaultdict(list)
    for name, row in outcome.own_rows.items():
        searches[row.trials, row.selection].append(name)
    for (trials, selection), names in searches.items():
        whose = f" of {listed(names)}" * (len(searches) > 1)
        if trials > 1:
            line += f" The best of {trials} trials{whose} was chosen {_TRIAL_CHOICES[selection]}."
    notes = [line, *outcome.notes, *caveats(outcome), *classes_never_predicted(outcome)]
    return list(map(without_folders, notes))


def unfinished_runs(records: Iterable[Record]) -> Iterator[Table]:
    """Runs with one setback share a row, since a search may have thousands."""
    groups = defaultdict(list)
    for record in records:
        if record.setback:
            failure = without_folders(record.failure or "")
            reason = textwrap.shorten(failure, LONGEST_REASON, placeholder=" ...")
            groups[record.planned.method, record.setback, reason].append(record.planned.folder)
    rows = [
        [method, setback, str(len(folders)), folders[0], reason]
        for (method, setback, reason), folders in groups.items()
    ]
    if rows:
        heads = ["method", "state", "runs", "first folder", "reason"]
        note = "A figure that needs one of these runs is marked, and never averaged without it."
        yield Table("Unfinished runs", heads, rows, [note], (0, 1, 3, 4), is_detail=True)


def chosen_trials(outcome: Outcome) -> Iterator[Table]:
    tried = defaultdict(list)
    for run in (record.planned for record in outcome.records):
        if run.held_out is None:
            tried[run.method, run.fold, run.seed].append(flat(run.config))
    rows: list[list[Cell]] = []
    for (method, fold, seed), choice in outcome.choices.items():
        if choice.record and choice.validation is not None and method in outcome.own_rows:
            run = choice.record.planned
            values = flat(run.config)
            keys = [key for key in differing(tried[method, fold, seed]) if key in values]
            settings = ", ".join(f"{key}={_short(values[key])}" for key in keys)
            score = f"{100 * choice.validation:.1f}"
            rows.append([method, fold, str(seed), str(run.trial), score, settings])
    if rows:
        heads = ["method", "fold", "seed", "trial", "validation, %", "settings"]
        yield Table("Chosen trials", heads, rows, text_columns=(0, 1, 5), is_detail=True)


def _short(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else without_folders(str(value))
