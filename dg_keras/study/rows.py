"""The rows of a report, from one folder or several. Like runs join, and others are named apart."""

import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path

from dg_keras.config.private_paths import without_folders
from dg_keras.data.splits.schemes import GAP_SCHEMES, fold_name, scheme_of
from dg_keras.errors import UserError
from dg_keras.runs.recorded import Combination
from dg_keras.runs.run_folder import RunFolder
from dg_keras.study.members import combined_rows
from dg_keras.study.naming import groups_by, row_name, row_named
from dg_keras.study.plan_file import CHOSEN, PLAN_NAME, PlannedRun, Selection, SweepPlan, read_plan
from dg_keras.study.records import Record, Stored, read_record
from dg_keras.study.run_settings import (
    FOLLOW_THE_FOLD,
    asked_of,
    differing,
    pairs_of,
    settings_of,
    unlike,
    varying,
)
from dg_keras.study.study_data import StudyData

# SEAM The rows that a folder of separate `train` runs amounts to. Unlike runs never share one.


ORACLE_MARK = " [oracle]"
"""In the name of each row that chose on its test domain, so that every table and plot shows it."""


def loose_rows(root: Path) -> tuple[list[list[Record]], list[str]]:
    """The runs of each row, and notes on what is left out."""
    runs, notes = _find_runs(root)
    if not runs:
        raise UserError(" ".join([f"{root} holds no sweep, and no run to report.", *notes]))
    _name_sites_apart(runs)
    runs.sort(key=lambda run: (run.planned.method != "erm", run.planned.method, run.planned.fold))
    return [
        row for same in groups_by(runs, lambda r: r.planned.method) for row in _rows(same)
    ], notes


def _find_runs(root: Path) -> tuple[list[Record], list[str]]:
    runs, notes, visited = [], [], set()
    for place, subfolders, names in os.walk(root, followlinks=True):
        folder = RunFolder(Path(place).absolute())
        name = Path(place).relative_to(root).as_posix()
        below = sorted(sub for sub in subfolders if not sub.startswith("."))
        subfolders.clear()
        if (real := folder.path.resolve()) in visited:
            continue
        visited.add(real)
        if PLAN_NAME in names:
            notes.append(f"{name} is left out: it is a sweep, which has a report of its own.")
        elif folder.config_file.name in names and b"\nrecorded:" in folder.config_file.read_bytes():
            stored = Stored(*folder.read_config())
            if stored.config.unseen == ("none",):
                notes.append(f"{name} is left out: it trained on every domain.")
            else:
                runs.append(_record(root, name, stored))
        else:
            if folder.results_file.name in names:
                notes.append(f"{name} is left out: it has no run's config.yaml.")
            subfolders += below
    return runs, notes


def _record(root: Path, name: str, stored: Stored) -> Record:
    config = stored.config
    fold = "+".join(config.unseen) or config.split_scheme or "own_splits"
    if config.unseen and config.split_scheme in GAP_SCHEMES:
        fold = fold_name(fold, config.split_scheme)
    place = {"folder": name, "method": config.algo_name, "fold": fold, "seed": config.seed}
    asked = {}
    # As an algorithm of its own, so that it is never taken for the ERM to compare with.
    if combination := stored.recorded.combination:
        place["method"] = asked["algo"] = combination.title
    if adaptations := stored.recorded.adaptations:
        how = "with" if any(each.labelled for each in adaptations) else "without"
        place["method"] = asked["algo"] = f"{place['method']} [adapted {how} labels]"
    if config.oracle:
        place["method"] = f"{place['method']}{ORACLE_MARK}"
    record = read_record(root.absolute(), PlannedRun.model_validate({**place, "config": asked}))
    record.stored = stored
    return record


def _name_sites_apart(runs: Sequence[Record]) -> None:
    """One run may be adapted or combined many times, and only folders then tell them apart."""
    adapted = (run for run in runs if is_adapted(run) or combination_of(run))
    for twins in groups_by(
        adapted, lambda r: repr((r.planned.method, r.planned.fold, r.planned.seed, settings_of(r)))
    ):
        for run in twins if twins[1:] else ():
            name = f"{run.planned.method} in {run.planned.folder}"
            run.planned = run.planned.model_copy(update={"method": name})


def is_adapted(run: Record) -> bool:
    return bool(run.stored and run.stored.recorded.adaptations)


def combination_of(run: Record) -> Combination | None:
    return run.stored.recorded.combination if run.stored else None


def _rows(runs: Sequence[Record]) -> list[list[Record]]:
    """A row for each variant of one method."""
    within_folds = {
        key for fold in groups_by(runs, lambda r: r.planned.fold) for key in varying(fold)
    }
    keys = [key for key in varying(runs) if key in within_folds or key not in FOLLOW_THE_FOLD]
    return groups_by(runs, lambda run: repr([settings_of(run).get(key) for key in keys]))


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
    folders = [same[0] for same in groups_by(folders, Path.resolve)]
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
            for runs in groups_by(records, lambda run: run.planned.method)
        ]
        for run in records if plan.selection == "oracle" else ():
            marked = run.planned.method + ORACLE_MARK
            run.planned = run.planned.model_copy(update={"method": marked})
        notes = [note for row in rows for note in _add_combined(row, plan, folder)]
        return rows + ([_choosing_among(rows, plan)] if plan.chooses_row else []), notes
    groups, notes = loose_rows(folder)
    rows = [Row(runs, name) for runs in groups]
    _require_one_data_set(folder, rows)
    for run, *twins in (same for runs in groups for same in groups_by(runs, _place)):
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
        return not unlike(runs) and not any(map(varying, groups_by(runs, _place)))
    by_fold = groups_by(runs, lambda run: run.planned.fold)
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
    for variants in groups_by(rows, lambda row: row.records[0].planned.method):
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
    for same in groups_by(rows, names.__getitem__):
        for row in same if len(same) > 1 else ():
            names[row] += f" in {row.source}" * (len({each.source for each in same}) > 1)
    for same in groups_by(rows, names.__getitem__):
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


# SEAM Which row each other row is compared with.


def choose_baselines(
    rows: Mapping[str, Row], asked: str | None, *, may_lack: bool = False
) -> dict[str, str]:
    """The row that is named, or else the first of ERM, or else the first.

    With `may_lack`, it is no error if no row has the name that is asked for.
    """
    bare = {name.replace(ORACLE_MARK, ""): name for name in rows}
    named = [name for name, row in rows.items() if row.is_baseline]
    if asked:
        with suppress(UserError) if may_lack else nullcontext():
            named = [bare[row_named(asked.replace(ORACLE_MARK, ""), bare)]]
    plain = [name for name, row in rows.items() if row.algo == "erm"]
    baseline = ([*named, *(name for name in plain if name == bare.get("erm")), *plain, *rows])[0]
    baselines = {name: baseline for name in rows if name != baseline}
    if not named and not any(row.plan for row in rows.values()):
        # Separate runs have no design, so a method's own ERM is known only by its settings.
        for name in baselines.keys() - plain:
            fitting = [erm for erm in plain if _has_settings_of(rows[name], rows[erm])]
            if len(fitting) == 1:
                baselines[name] = fitting[0]
    return baselines


def _has_settings_of(row: Row, erm: Row) -> bool:
    pairs = pairs_of(row.first_trials, erm.first_trials)
    return all(settings_of(theirs).items() <= settings_of(ours).items() for ours, theirs in pairs)
