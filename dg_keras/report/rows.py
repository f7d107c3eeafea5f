"""The rows of a report, from one folder or several. Like runs join, and others are named apart."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path

from dg_keras.data.schemes import scheme_of
from dg_keras.errors import UserError
from dg_keras.report.grouping import grouped
from dg_keras.report.loose_runs import ORACLE_MARK, loose_rows
from dg_keras.report.run_settings import (
    FOLLOW_THE_FOLD,
    asked_of,
    differing,
    settings_of,
    unlike,
    varying,
)
from dg_keras.report.study_data import StudyData
from dg_keras.settings.private_paths import without_folders
from dg_keras.sweep.combining.rows import combined_rows
from dg_keras.sweep.plan_file import CHOSEN, Selection, SweepPlan, read_plan
from dg_keras.sweep.records import Record, read_record
from dg_keras.sweep.row_names import row_name

_TELLING_FIRST = ("detector", "backbone", "freeze", "average")
"""A preset changes other keys with these, so a name gives the cause."""


@dataclass(eq=False)
class Row:
    records: list[Record]
    source: str
    """The folder that it comes from."""
    plan: SweepPlan | None = None
    is_baseline: bool = False
    """Whether its sweep was told so."""
    recipes: Sequence[str] = ()
    """If it chooses among other rows, whose runs it shares: what each of its trials stands for."""
    combined: dict[str, list[Record]] = field(default_factory=dict)
    """The ensembles and weight averages of its runs, by what they are."""

    @property
    def algo(self) -> str:
        """Its method, whatever the row is called."""
        run = self.records[0]
        asked = run.planned.config.get("algo")
        return str(asked or (run.stored.config.algo if run.stored else run.planned.method))

    @property
    def selection(self) -> Selection:
        return self.plan.selection if self.plan else "source_validation"

    @property
    def is_oracle(self) -> bool:
        return self.selection == "oracle" or self.records[0].is_oracle

    @property
    def trials(self) -> int:
        return len({run.planned.trial for run in self.records})

    @property
    def first_trials(self) -> list[Record]:
        """Its runs with the settings as given. In a sweep, an unfinished one may be outdated."""
        firsts = (r for r in self.records if not r.planned.trial and not r.planned.held_out)
        return [run for run in firsts if (run.results or not self.plan) and run.stored]

    @property
    def leaves_domains_out(self) -> bool:
        if self.plan:
            return self.plan.folds_are == "domains"
        if any(scheme_of(run.planned.fold) != run.planned.fold for run in self.records):
            return False
        return all(run.stored and run.stored.config.unseen for run in self.records)

    @property
    def datasets(self) -> dict[str, str]:
        """The name of each, with a folder that holds runs on it."""
        if self.plan:
            return {self.plan.dataset: self.source}
        return {r.stored.recorded.dataset: r.planned.folder for r in self.records if r.stored}


def read_rows(folders: Sequence[Path], data: StudyData) -> tuple[dict[str, Row], list[str]]:
    """The rows by name, and notes for the reader."""
    folders = [same[0] for same in grouped(folders, Path.resolve)]
    names = _short_names(folders)
    rows: list[Row] = []
    notes: list[str] = []
    for folder, name in zip(folders, names, strict=True):
        found, left_out = _rows_in(folder, name)
        prefix = f"{name}/" * (len(folders) > 1)
        notes += [prefix + note for note in left_out]
        for run in (run for row in found for run in row.records):
            place = (prefix + run.planned.folder).removesuffix("/.")
            run.planned = run.planned.model_copy(update={"folder": place})
        _require_one_data_set(folder, [*rows, *found])
        earlier = list(rows)
        for row in found:
            if twin := next((other for other in earlier if _alike(other, row, data)), None):
                repeats = _join(twin, row)
                notes += [] if row.recipes else repeats
            else:
                rows.append(row)
    named = _named(rows)
    for name, row in named.items():
        for run in row.records:
            run.planned = run.planned.model_copy(update={"method": name})
    return named, notes


def _short_names(folders: Sequence[Path]) -> list[str]:
    """As little of each path as tells them apart, since a report travels."""
    parts = [folder.resolve().parts[1:] for folder in folders]
    depth = next(
        depth for depth in count(1) if len({own[-depth:] for own in parts}) == len(set(parts))
    )
    return ["/".join(own[-depth:]) for own in parts]


def _rows_in(folder: Path, name: str) -> tuple[list[Row], list[str]]:
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Give a sweep's --out, or a folder of runs.")
    if plan := read_plan(folder):
        records = [read_record(folder, planned) for planned in plan.runs]
        rows = [
            Row(runs, name, plan, is_baseline=runs[0].planned.method == plan.baseline)
            for runs in grouped(records, lambda run: run.planned.method)
        ]
        for run in records if plan.selection == "oracle" else ():
            marked = run.planned.method + ORACLE_MARK
            run.planned = run.planned.model_copy(update={"method": marked})
        notes = [note for row in rows for note in _add_combined(row, plan, folder)]
        return rows + ([_choosing_among(rows, plan)] if plan.chooses_row else []), notes
    groups, notes = loose_rows(folder)
    rows = [Row(runs, name) for runs in groups]
    _require_one_data_set(folder, rows)
    for run, *twins in (same for runs in groups for same in grouped(runs, _place)):
        if twins:
            own = run.planned
            raise UserError(
                f"In {folder}, {own.folder} and {twins[0].planned.folder} are both {own.method} on "
                f"{own.fold} with seed {own.seed}, and the same settings. Move one away."
            )
    return rows, notes


def _add_combined(row: Row, plan: SweepPlan, folder: Path) -> list[str]:
    """The result says which are left out, and why."""
    wanted, refusals = combined_rows(row.records, plan)
    row.combined = {label: [each.record(folder) for each in own] for label, own in wanted.items()}
    name = row.records[0].planned.method
    return [f"{name} has no {label}: {reason}" for label, reason in refusals.items()]


def _choosing_among(rows: Sequence[Row], plan: SweepPlan) -> Row:
    """A row whose trials are all those of `rows`, in their order."""
    recipes: list[str] = []
    records = []
    for row in rows:
        for run in row.records:
            place = {"method": CHOSEN, "trial": len(recipes) + run.planned.trial}
            records.append(replace(run, planned=run.planned.model_copy(update=place)))
        name, trials = without_folders(row.records[0].planned.method), range(row.trials)
        recipes += [f"{name}, trial {trial}" for trial in trials] if len(trials) > 1 else [name]
    return Row(records, rows[0].source, plan, plan.baseline == CHOSEN, recipes)


def _require_one_data_set(folder: Path, rows: Sequence[Row]) -> None:
    datasets: dict[str, str] = {}
    for name, place in (item for row in rows for item in row.datasets.items()):
        datasets.setdefault(name, place)
    if len(datasets) > 1:
        found = ", ".join(f"{name} ({place})" for name, place in datasets.items())
        raise UserError(f"{folder} mixes data sets: {found}. Give each a report of its own.")


def _place(run: Record) -> tuple[str, int, int, str | None]:
    return run.planned.fold, run.planned.seed, run.planned.trial, run.planned.held_out


def _alike(row: Row, other: Row, data: StudyData) -> bool:
    """Whether rows from two folders are one experiment, such as its shards or further seeds."""
    one, two = ((r.records[0].planned.method, r.trials, r.selection) for r in (row, other))
    if one != two or row.recipes != other.recipes:
        return False
    plans = [{_place(r): asked_of(r) for r in each.records} for each in (row, other)]
    shared = plans[0].keys() & plans[1].keys()
    same_plan = bool(row.plan and shared) and all(plans[0][at] == plans[1][at] for at in shared)
    if row.trials > 1 and not same_plan:  # Nothing else shows that the trials were the same.
        return False
    if not (row.first_trials and other.first_trials):
        return same_plan
    runs = [*row.first_trials, *other.first_trials]
    if data.conflict(runs):
        return False
    if same_plan:
        return not unlike(runs) and not any(map(varying, grouped(runs, _place)))
    by_fold = grouped(runs, lambda run: run.planned.fold)
    return set(varying(runs)) <= FOLLOW_THE_FOLD and not any(map(varying, by_fold))


def _join(row: Row, other: Row) -> list[str]:
    """A run that both hold counts once."""
    kept, notes = {_place(run): run for run in row.records}, []
    for run in other.records:
        first = kept.setdefault(_place(run), run)
        if not first.results and run.setback != "missing":
            kept[_place(run)] = run
        elif run.results and run.split("test") != first.split("test"):
            repeat, used = run.planned.folder, first.planned.folder
            notes.append(f"{repeat} is left out: it repeats {used}, with another score.")
    row.records = list(kept.values())
    row.is_baseline |= other.is_baseline
    row.combined = other.combined | row.combined
    return notes


def _named(rows: Sequence[Row]) -> dict[str, Row]:
    names: dict[Row, str] = {}
    for variants in grouped(rows, lambda row: row.records[0].planned.method):
        method = variants[0].records[0].planned.method
        known = {
            row: settings_of(row.first_trials[0])
            for row in variants
            if row.first_trials and not row.recipes
        }
        unsteady = {key for row in variants for key in varying(row.first_trials)}
        keys = _telling_keys(list(known.values()), unsteady)
        for row in variants:
            variant = {key: known[row].get(key) for key in keys if row in known}
            names[row] = without_folders(row_name(method, variant))
    for same in grouped(rows, names.__getitem__):
        for row in same if len(same) > 1 else ():
            names[row] += f" in {row.source}" * (len({each.source for each in same}) > 1)
    for same in grouped(rows, names.__getitem__):
        for number, row in enumerate(same if len(same) > 1 else (), start=1):
            names[row] += f" #{number}"
    return {names[row]: row for row in rows}


def _telling_keys(settings: Sequence[dict[str, object]], barred: set[str]) -> list[str]:
    """Few keys that tell the rows apart as well as all do. Notes give the others."""

    def kinds(keys: Sequence[str]) -> int:
        return len({repr([each.get(key) for key in keys]) for each in settings})

    candidates = [key for key in differing(settings) if key not in barred]
    candidates.sort(key=lambda key: (key not in _TELLING_FIRST, key in FOLLOW_THE_FOLD))
    keys: list[str] = []
    while kinds(keys) < kinds(candidates):
        keys.append(max(candidates, key=lambda key: kinds([*keys, key])))
    return [key for key in candidates if key in keys]
