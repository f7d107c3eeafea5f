"""What a study found, in the one sentence that opens its report."""

import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from dg_keras.config.private_paths import without_folders
from dg_keras.study import run_settings
from dg_keras.study.mistakes import classes_never_predicted
from dg_keras.study.naming import distinct, flat, listed, states, value_text
from dg_keras.study.outcome import Outcome
from dg_keras.study.records import Record
from dg_keras.study.rows import is_adapted
from dg_keras.study.run_settings import differing
from dg_keras.study.scores import Cell, Score, Table
from dg_keras.study.tables import gap_scores, has_gap

MOST_NAMED = 4
_FINDINGS = {
    "better": ("is better than", "are better than"),
    "worse": ("is worse than", "are worse than"),
    "not distinguishable": ("cannot be told apart from", "cannot be told apart from"),
}


def verdict(outcome: Outcome) -> str:
    """Put the main table's verdicts into words. It claims nothing that the table does not."""
    if not outcome.chosen():
        return "There is no result yet."
    fold, place = _main_test(outcome)
    first = next(iter(outcome.baselines.values()), outcome.methods[0])
    clauses = list(_comparisons(outcome, fold))
    if not clauses:
        score = outcome.score(first, fold)
        found = f"scores {score}%" if score.estimate else f"has no score ({score})"
        clauses = [f"{outcome.label(first)} {found}"]
    if has_gap(outcome) and (gap := gap_scores(outcome, first)[-1]).estimate:
        clauses.append(f"the generalisation gap of {outcome.label(first)} is {gap} points")
    start = "With oracle selection, in" if outcome.is_oracle else "In"
    return f"{start} {outcome.metric} on {place}, {'; '.join(clauses)}."


def _main_test(outcome: Outcome) -> tuple[str | None, str]:
    """Of several schemes, the first that is out of distribution."""
    if outcome.folds_are == "domains":
        count = len(outcome.folds)
        return None, f"{count} unseen domains" if count > 1 else f"the unseen {outcome.folds[0]}"
    fold = min(outcome.schemes, key=lambda scheme: outcome.in_distribution(scheme, "test"))
    kind = "in-distribution test" if outcome.in_distribution(fold, "test") else "test"
    return fold, f"the {kind} of {outcome.scheme_title(fold)}"


def _comparisons(outcome: Outcome, fold: str | None) -> Iterator[str]:
    rows = defaultdict(list)
    for method in outcome.methods:
        if difference := outcome.difference(method, fold):
            rows[difference.problem or difference.reason or difference.verdict].append(difference)
    baselines = set(outcome.baselines.values())
    baseline = outcome.baseline_name if len(baselines) == 1 else "the baseline"
    if any(map(outcome.saw_test_domain, baselines)):
        baseline += " [test-domain selection]"
    for finding, (of_one, of_several) in _FINDINGS.items():
        if found := rows.pop(finding, []):
            yield f"{_named(outcome, found)} {of_several if found[1:] else of_one} {baseline}"
    for reason, found in rows.items():
        yield f"there is no verdict on {_named(outcome, found)} against {baseline} ({reason})"


def _named(outcome: Outcome, differences: Sequence[Score]) -> str:
    """The rows with the largest differences, each with its own."""
    largest = sorted(differences, key=lambda own: -abs(own.estimate.mean) if own.estimate else 0)
    names = [outcome.label(own.method) + f" ({own})" * bool(own.estimate) for own in largest]
    if len(names) > MOST_NAMED:
        names[MOST_NAMED - 1 :] = [f"{len(names) - MOST_NAMED + 1} other rows"]
    return listed(names)


# SEAM Sentences on all that keeps a report's runs from being like for like.


MOST_VALUES = 3


def caveats(outcome: Outcome) -> list[str]:
    return [*_of_data(outcome), *_of_selection(outcome), *_within(outcome), *_between(outcome)]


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


# SEAM What stands behind the scores: how runs were chosen, and which are not there.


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
