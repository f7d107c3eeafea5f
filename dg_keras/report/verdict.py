"""What a study found, in the one sentence that opens its report."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from dg_keras.report.caveats import listed
from dg_keras.report.outcome import Outcome
from dg_keras.report.score_tables import gap_scores, has_gap
from dg_keras.report.scores import Score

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
