"""The sentences that open a report: what it found, and what keeps its runs from being alike."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from dg_keras.config.private_paths import without_folders
from dg_keras.metrics.scoring import never_predicted, shortlist
from dg_keras.study.naming import distinct, listed, name_states, value_text
from dg_keras.study.outcome import Outcome
from dg_keras.study.run_settings import contrasts, pairs_of, settings_of, unlike, unplanned
from dg_keras.study.scores import Score

MOST_NAMED, MOST_VALUES = 4, 3
_FINDINGS = {
    "better": ("is better than", "are better than"),
    "worse": ("is worse than", "are worse than"),
    "not distinguishable": ("cannot be told apart from", "cannot be told apart from"),
}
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


def verdict(outcome: Outcome) -> str:
    """Put the main table's verdicts into one sentence, which claims nothing more than it does."""
    if not outcome.chosen():
        return "There is no result yet."
    fold, place = _main_test(outcome)
    first = next(iter(outcome.baselines.values()), outcome.methods[0])
    clauses = list(_comparisons(outcome, fold))
    if not clauses:
        score = outcome.score(first, fold)
        found = f"scores {score}%" if score.estimate else f"has no score ({score})"
        clauses = [f"{outcome.label(first)} {found}"]
    if outcome.has_gap and (gap := outcome.gap_scores(first)[-1]).estimate:
        clauses.append(f"the generalisation gap of {outcome.label(first)} is {gap} points")
    start = "With oracle selection, in" if outcome.is_oracle else "In"
    return without_folders(f"{start} {outcome.metric} on {place}, {'; '.join(clauses)}.")


def _main_test(outcome: Outcome) -> tuple[str | None, str]:
    """Pick and describe the test of the verdict: of schemes, the first out of distribution."""
    if not outcome.schemes:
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
            verb = of_several if len(found) > 1 else of_one
            yield f"{_largest(outcome, found)} {verb} {baseline}"
    for reason, found in rows.items():
        yield f"there is no verdict on {_largest(outcome, found)} against {baseline} ({reason})"


def _largest(outcome: Outcome, differences: Sequence[Score]) -> str:
    """Name the rows with the largest differences, each with its figure."""
    largest = sorted(differences, key=lambda own: -abs(own.estimate.mean) if own.estimate else 0)
    names = [outcome.label(own.method) + (f" ({own})" if own.estimate else "") for own in largest]
    if len(names) > MOST_NAMED:
        names[MOST_NAMED - 1 :] = [f"{len(names) - MOST_NAMED + 1} other rows"]
    return listed(names)


def notes_on(outcome: Outcome) -> list[str]:
    """Say how many runs finished and how they were chosen, and then give every caveat."""
    counts = Counter(record.setback for record in outcome.records)
    setbacks = "".join(f", {counts[kind]} {kind}" for kind in ("failed", "missing") if counts[kind])
    line = f"{counts[None]} of {len(outcome.records)} runs finished{setbacks}."
    ways = {way for method in outcome.methods for way in outcome.selections(method)}
    if chosen := [words for way, words in _MODEL_CHOICES.items() if way in ways]:
        line += f" Models were chosen {', or '.join(chosen)}."
    searches = defaultdict(list)
    for name, row in outcome.own_rows.items():
        searches[row.trials, row.selection].append(name)
    for (trials, selection), names in searches.items():
        whose = f" of {listed(names)}" if len(searches) > 1 else ""
        if trials > 1:
            line += f" The best of {trials} trials{whose} was chosen {_TRIAL_CHOICES[selection]}."
    notes = [line, *outcome.notes]
    for caveats in (_of_data, _of_selection, _within_rows, _between_rows, _never_predicted):
        notes += caveats(outcome)
    return list(map(without_folders, notes))


def _of_data(outcome: Outcome) -> Iterator[str]:
    if drawn := list(filter(outcome.is_drawn, outcome.schemes)):
        yield (
            f"The splits of {listed(drawn)} are drawn by dg_keras and are not WILDS's own, so "
            "their scores do not compare with published ones."
        )
    if conflict := outcome.data.conflict(outcome.unadapted()):
        yield (
            f"Warning: {conflict} ran on different data. "
            "Runs that did are neither averaged nor paired."
        )
    elif not outcome.data.vouches_for(outcome.chosen()):
        yield (
            "The data is not here as the runs had it, so it was not checked that all seeds and "
            "folds had the same."
        )


def _of_selection(outcome: Outcome) -> Iterator[str]:
    if folder := next(filter(None, map(outcome.data.false_domain, outcome.chosen())), None):
        yield (
            f"Warning: runs took the folder {folder!r} for a domain, which it is not, so they "
            "may have trained on images of their test domain, and are not compared. "
            "Train them anew."
        )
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
    if names := distinct(run.planned.method for run in outcome.chosen() if run.is_adapted):
        yield (
            f"Warning: the models of {listed(names)} were adapted to a target's images. They have "
            "seen the target, so their scores are not those of domain generalisation."
        )


def _within_rows(outcome: Outcome) -> Iterator[str]:
    """Name the settings in which the runs of one row differ."""
    warnings, notes = defaultdict[str, list[str]](list), defaultdict[str, list[str]](list)
    for name, row in outcome.own_rows.items():
        runs = distinct([*row.first_trials, *outcome.chosen(method=name)])
        settings, grave = [settings_of(run) for run in runs if run.stored], unlike(runs)
        harmless = [key for key in unplanned(runs) if key not in grave]
        for keys, rows in ((grave, warnings), (harmless, notes)):
            if keys:
                parts = [f"{key} ({_values([own.get(key) for own in settings])})" for key in keys]
                rows[listed(parts)].append(name)
    for text, names in warnings.items():
        yield f"Warning: the runs of {listed(names)} differ in {text}, so are not averaged."
    for text, names in notes.items():
        yield f"The runs of {listed(names)} differ in {text}."


def _between_rows(outcome: Outcome) -> Iterator[str]:
    """Name the settings in which a row differs from its baseline, unless their names do."""
    rows = defaultdict(list)
    for name, baseline in outcome.baselines.items():
        ours, theirs = outcome.rows[name], outcome.rows[baseline]
        if ours.recipes or theirs.recipes:
            continue
        found = contrasts(pairs_of(ours.first_trials, theirs.first_trials))
        if ours.trials != theirs.trials:
            found["trials"] = [(ours.trials, theirs.trials)]
        parts = []
        for key, pairs in found.items():
            own, base = zip(*pairs, strict=True)
            if not (name_states(name, key, own) and name_states(baseline, key, base)):
                parts.append(f"{key} ({_values(own)} against {_values(base)})")
        if parts:
            rows[baseline, listed(parts), "also " if ours.algo != theirs.algo else ""].append(name)
    for (baseline, text, also), names in rows.items():
        verb = "differs" if len(names) == 1 else "differ"
        yield f"{listed(names)} {also}{verb} from {baseline} in {text}."


def _values(values: Sequence[Any]) -> str:
    if all(isinstance(value, int | float) for value in values):
        values = sorted(set(values))
        if len(values) > MOST_VALUES:
            return f"{value_text(values[0])} to {value_text(values[-1])}"
    texts = distinct(map(value_text, values))
    if len(texts) > MOST_VALUES:
        texts[MOST_VALUES:] = ["..."]
    return ", ".join(texts)


def _never_predicted(outcome: Outcome) -> Iterator[str]:
    """Name the classes that some run never predicts, which a mean over runs would hide."""
    methods = defaultdict(list)
    for method in outcome.own_rows:
        of_runs = filter(None, map(outcome.data.classes, outcome.chosen(method=method)))
        if missed := sorted({name for classes in of_runs for name in never_predicted(classes)}):
            methods[shortlist(missed, 8)].append(method)
    for classes, names in methods.items():
        yield f"Never predicted on the test, by some run of {listed(names)}: {classes}."
