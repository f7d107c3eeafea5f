"""What a study's runs chose for themselves on left-out sources, and whether all had equal tries."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from dg_keras.study import likeness
from dg_keras.study.naming import distinct, listed, value_text
from dg_keras.study.outcome import Outcome
from dg_keras.study.records import OwnSearch, Record
from dg_keras.study.tables import METHODS_PER_DOMAIN_TABLE, Table, method_parts

_TALLY_NOTE = "Each run chose in its own fold, on source domains left out. No test score counts."


def search_notes(outcome: Outcome) -> Iterator[str]:
    """Say what was searched. Warn of the rows whose search was not that of their baseline."""
    runs = {name: _trained(row.first_trials) for name, row in outcome.own_rows.items()}
    rows = defaultdict(list)
    for name, own in runs.items():
        if searches := list(filter(None, map(_search_of, own))):
            keys = distinct(key for search in searches for key in search.settings)
            counts = [len(search.trials) for search in searches]
            tries = " to ".join(distinct(map(str, (min(counts), max(counts)))))
            rows[f"{listed(keys)} in {tries} tries"].append(name)
    if not rows:
        return
    unequal = defaultdict(list)
    for name, baseline in outcome.baselines.items():
        pairs = likeness.pairs_of(runs.get(name, []), runs.get(baseline, []))
        if any(_budget(ours) != _budget(theirs) for ours, theirs in pairs):
            unequal[baseline].append(name)
    for text, names in rows.items():
        whose = "" if len(names) == len(runs) else f" of {listed(names)}"
        note = f"Each run{whose} chose its {text}, on source domains left out."
        if len(names) == len(runs) > 1 and not unequal:
            note += " Every row had the same search."
        yield note
    for baseline, names in unequal.items():
        yield (
            f"Warning: {listed(names)} did not have the same search as {baseline}, so a difference "
            "may be owed to that. A setting that a row is given is not searched there."
        )


def choice_tables(outcome: Outcome) -> Iterator[Table]:
    """Count how often each row's reported runs chose each candidate."""
    tallies = defaultdict[str, Counter[tuple[str, str]]](Counter)
    candidates: dict[str, list[str]] = {}
    for name in outcome.own_rows:
        for run in _trained(outcome.chosen(method=name)):
            search = _search_of(run)
            for key, value in search.settings.items() if search else ():
                tallies[name][key, value_text(value)] += 1
                offered = map(value_text, (*likeness.candidates_of(run).get(key, ()), value))
                candidates[key] = distinct([*candidates.get(key, ()), *offered])

    def cell(name: str, key: str, value: str) -> str:
        runs = sum(count for (own, _), count in tallies[name].items() if own == key)
        return f"{tallies[name][key, value]} of {runs}" if runs else ""

    for methods, part in method_parts(list(tallies), METHODS_PER_DOMAIN_TABLE):
        rows = [
            [key, value, *(cell(name, key, value) for name in methods)]
            for key, values in candidates.items()
            for value in values
        ]
        heads = ["setting", "value", *map(outcome.label, methods)]
        title = f"How many runs chose each setting{part}"
        yield Table(title, heads, rows, [_TALLY_NOTE], text_columns=(0, 1))


def _trained(runs: list[Record]) -> list[Record]:
    """Keep the finished runs of `train`. An adapted or combined one only inherits its settings."""
    return [run for run in runs if run.results and not (run.is_adapted or run.combination)]


def _search_of(run: Record) -> OwnSearch | None:
    search = run.results and run.results.chosen
    return search if search and search.settings else None


def _budget(run: Record) -> object:
    search = _search_of(run)
    return search and (likeness.candidates_of(run), len(search.trials))
