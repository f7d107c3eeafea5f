"""The rows of a report, from sweeps or folders of separate runs, and each row's baseline.

Like runs from several folders join in one row. Unlike runs never share one, and are named apart.
"""

import itertools
import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from operator import attrgetter
from pathlib import Path

from dg_keras.config.private_paths import without_folders
from dg_keras.data.splits.drawn_parts import GAP_SCHEMES, fold_name, scheme_of
from dg_keras.errors import UserError
from dg_keras.runs.run_folder import RunFolder
from dg_keras.study import likeness
from dg_keras.study.combining import combined_rows
from dg_keras.study.likeness import PER_FOLD_KEYS, keys_that_vary, settings_of
from dg_keras.study.naming import groups_by, row_name, row_named
from dg_keras.study.plan_file import CHOSEN, PLAN_NAME, PlannedRun, Selection, SweepPlan, read_plan
from dg_keras.study.records import Record, StoredRun, StudyData, read_record

ORACLE_MARK = " [oracle]"
"""The end of the name of a row that chose on its test domain, so that every table shows it."""
_TELLING_FIRST = ("detector", "backbone", "freeze", "average")
"""The keys that a row's name prefers, since a preset changes other keys along with them."""


@dataclass(eq=False)
class MethodRow:
    """The runs of one method and its settings, over all folds, seeds and trials."""

    records: list[Record]
    source: str
    """The name of the folder that it comes from."""
    plan: SweepPlan | None = None
    is_baseline: bool = False
    recipes: Sequence[str] = ()
    """The rows that its trials stand for, if it is the row that chooses among the others."""
    combined: dict[str, list[Record]] = field(default_factory=dict)
    """The ensembles and weight averages of its runs, by their labels."""

    @property
    def name(self) -> str:
        return self.records[0].planned.method

    @property
    def algo(self) -> str:
        """Its method, whatever the row is called."""
        run = self.records[0]
        asked = run.planned.config.get("algo")
        return str(asked or (run.stored.config.algo if run.stored else self.name))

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
        """The name of each of its data sets, with a folder that holds runs on it."""
        if self.plan:
            return {self.plan.dataset: self.source}
        return {r.stored.recorded.dataset: r.planned.folder for r in self.records if r.stored}


def read_rows(folders: Sequence[Path], data: StudyData) -> tuple[dict[str, MethodRow], list[str]]:
    """Read the rows in all the folders. Return them by name, and notes for the reader."""
    folders = [same[0] for same in groups_by(folders, Path.resolve)]
    rows: list[MethodRow] = []
    notes: list[str] = []
    for folder, name in zip(folders, _short_names(folders), strict=True):
        if not folder.is_dir():
            raise UserError(f"{folder} is not a folder. Give a sweep's --out, or a folder of runs.")
        if plan := read_plan(folder):
            found, left_out = _sweep_rows(folder, name, plan, data)
        else:
            found, left_out = _loose_rows(folder, name, data)
        prefix = f"{name}/" if len(folders) > 1 else ""
        notes += [prefix + note for note in left_out]
        for run in (run for row in found for run in row.records):
            run.move(folder=(prefix + run.planned.folder).removesuffix("/."))
        _require_one_data_set(folder, [*rows, *found])
        earlier = list(rows)
        for row in found:
            if twin := next((other for other in earlier if _alike(other, row)), None):
                notes += _join(twin, row)
            else:
                rows.append(row)
    _name_apart(rows)
    return {row.name: row for row in rows}, notes


def _short_names(folders: Sequence[Path]) -> list[str]:
    """Keep as little of each path as tells them apart, since a report is passed on."""
    parts = [folder.resolve().parts[1:] for folder in folders]
    depth = next(n for n in itertools.count(1) if len({p[-n:] for p in parts}) == len(parts))
    return ["/".join(own[-depth:]) for own in parts]


def _require_one_data_set(folder: Path, rows: Sequence[MethodRow]) -> None:
    datasets = {name: place for row in rows for name, place in row.datasets.items()}
    if len(datasets) > 1:
        found = ", ".join(f"{name} ({place})" for name, place in datasets.items())
        raise UserError(f"{folder} mixes data sets: {found}. Give each a report of its own.")


def _sweep_rows(
    folder: Path, source: str, plan: SweepPlan, data: StudyData
) -> tuple[list[MethodRow], list[str]]:
    rows, notes = [], []
    for planned in groups_by(plan.runs, lambda run: run.method):
        name = planned[0].method + (ORACLE_MARK if plan.selection == "oracle" else "")
        records = [read_record(folder, run, data).move(method=name) for run in planned]
        wanted, refusals = combined_rows(folder, records, plan)
        combined = {label: [each.record for each in own] for label, own in wanted.items()}
        is_baseline = planned[0].method == plan.baseline
        rows.append(MethodRow(records, source, plan, is_baseline, combined=combined))
        notes += [f"{name} has no {label}: {reason}" for label, reason in refusals.items()]
    if plan.chooses_row:
        rows.append(_choosing_among(rows, plan))
    return rows, notes


def _choosing_among(rows: Sequence[MethodRow], plan: SweepPlan) -> MethodRow:
    """Make the row whose trials are all those of `rows`, in their order."""
    recipes: list[str] = []
    records = []
    for row in rows:
        for run in row.records:
            records.append(replace(run).move(method=CHOSEN, trial=len(recipes) + run.planned.trial))
        name = without_folders(row.name)
        recipes += [f"{name}, trial {n}" for n in range(row.trials)] if row.trials > 1 else [name]
    return MethodRow(records, rows[0].source, plan, plan.baseline == CHOSEN, recipes)


def _loose_rows(folder: Path, source: str, data: StudyData) -> tuple[list[MethodRow], list[str]]:
    """Make a row for each variant of each method among separate `train` runs."""
    runs, notes = _find_runs(folder, data)
    if not runs:
        raise UserError(" ".join([f"{folder} holds no sweep, and no run to report.", *notes]))
    # One run may be adapted or combined many times, and only folders then tell them apart.
    derived = (run for run in runs if run.is_adapted or run.combination)
    for twins in groups_by(derived, lambda r: repr((r.planned.method, _place(r), settings_of(r)))):
        for run in twins if len(twins) > 1 else ():
            run.move(method=f"{run.planned.method} in {run.planned.folder}")
    runs.sort(key=lambda run: (run.planned.method != "erm", run.planned.method, run.planned.fold))
    methods = groups_by(runs, lambda run: run.planned.method)
    rows = [MethodRow(variant, source) for own in methods for variant in _variants(own)]
    _require_one_data_set(folder, rows)
    for same in (same for row in rows for same in groups_by(row.records, _place)):
        if len(same) > 1:
            one, other = same[0].planned, same[1].planned
            raise UserError(
                f"In {folder}, {one.folder} and {other.folder} are both {one.method} on "
                f"{one.fold} with seed {one.seed}, and the same settings. Move one away."
            )
    return rows, notes


def _find_runs(root: Path, data: StudyData) -> tuple[list[Record], list[str]]:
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
            stored = StoredRun(folder, *folder.read_config())
            if stored.config.unseen == ("none",):
                notes.append(f"{name} is left out: it trained on every domain.")
            else:
                runs.append(read_record(root.absolute(), _as_planned(name, stored), data))
                runs[-1].stored = stored
        else:
            if folder.results_file.name in names:
                notes.append(f"{name} is left out: it has no run's config.yaml.")
            subfolders += below
    return runs, notes


def _as_planned(folder: str, run: StoredRun) -> PlannedRun:
    _, config, recorded = run
    fold = "+".join(config.unseen) or config.split_scheme or "own_splits"
    if config.unseen and config.split_scheme in GAP_SCHEMES:
        fold = fold_name(fold, config.split_scheme)
    method = recorded.combination.title if recorded.combination else config.algo_name
    if recorded.adaptations:
        how = "with" if any(each.labelled for each in recorded.adaptations) else "without"
        method += f" [adapted {how} labels]"
    # A derived run is an algorithm of its own, so that it is never taken for the baseline's ERM.
    asked = {} if method == config.algo_name else {"algo": method}
    if config.oracle:
        method += ORACLE_MARK
    return PlannedRun(folder=folder, method=method, fold=fold, seed=config.seed, config=asked)


def _variants(runs: Sequence[Record]) -> list[list[Record]]:
    """Divide one method's runs by their settings, but for those that merely follow the fold."""
    within_folds = _varying_within_folds(runs)
    keys = [key for key in keys_that_vary(runs) if key in within_folds or key not in PER_FOLD_KEYS]
    return groups_by(runs, lambda run: repr(list(map(settings_of(run).get, keys))))


def _varying_within_folds(runs: Sequence[Record]) -> set[str]:
    folds = groups_by(runs, lambda run: run.planned.fold)
    return {key for fold in folds for key in keys_that_vary(fold)}


def _place(run: Record) -> tuple[str, int, int, str | None]:
    return run.planned.fold, run.planned.seed, run.planned.trial, run.planned.held_out


def _alike(row: MethodRow, other: MethodRow) -> bool:
    """Tell whether rows from two folders are one experiment, such as its shards or more seeds."""
    design_of = attrgetter("name", "trials", "selection", "recipes")
    if design_of(row) != design_of(other):
        return False
    ours, theirs = (
        {_place(run): likeness.planned_settings(run) for run in r.records} for r in (row, other)
    )
    shared = ours.keys() & theirs.keys()
    same_plan = bool(row.plan and shared) and all(ours[at] == theirs[at] for at in shared)
    if row.trials > 1 and not same_plan:  # Nothing else shows that the trials were the same.
        return False
    if not (row.first_trials and other.first_trials):
        return same_plan
    runs = [*row.first_trials, *other.first_trials]
    if likeness.data_conflict(runs):
        return False
    if same_plan:
        repeats = groups_by(runs, _place)
        return not likeness.keys_preventing_average(runs) and not any(map(keys_that_vary, repeats))
    return set(keys_that_vary(runs)) <= PER_FOLD_KEYS and not _varying_within_folds(runs)


def _join(row: MethodRow, other: MethodRow) -> list[str]:
    """Add the runs of `other` to `row`. One that both hold counts once. Return notes."""
    kept, notes = {_place(run): run for run in row.records}, []
    for run in other.records:
        first = kept.setdefault(_place(run), run)
        if not first.results and run.setback != "missing":
            kept[_place(run)] = run
        elif run.results and run.split("test") != first.split("test") and not row.recipes:
            repeat, used = run.planned.folder, first.planned.folder
            notes.append(f"{repeat} is left out: it repeats {used}, with another score.")
    row.records = list(kept.values())
    row.is_baseline |= other.is_baseline
    row.combined = other.combined | row.combined
    return notes


def _name_apart(rows: Sequence[MethodRow]) -> None:
    """Tell rows of one name apart by their settings, or else their folders, or else numbers."""
    names: dict[MethodRow, str] = {}
    for same in groups_by(rows, lambda row: row.name):
        known = {
            r: settings_of(r.first_trials[0]) for r in same if r.first_trials and not r.recipes
        }
        unsteady = {key for row in same for key in keys_that_vary(row.first_trials)}
        keys = _telling_keys(list(known.values()), unsteady)
        for row in same:
            variant = {key: known[row].get(key) for key in keys if row in known}
            names[row] = without_folders(row_name(row.name, variant))
    for same in groups_by(rows, names.get):
        if len({row.source for row in same}) > 1:
            names |= {row: f"{names[row]} in {row.source}" for row in same}
    for same in groups_by(rows, names.get):
        if len(same) > 1:
            names |= {row: f"{names[row]} #{n}" for n, row in enumerate(same, start=1)}
    for row in rows:
        for run in row.records:
            run.move(method=names[row])


def _telling_keys(settings: Sequence[dict[str, object]], barred: set[str]) -> list[str]:
    """Pick a few keys that tell the rows apart as well as all do. Notes give the others."""

    def kinds(keys: Sequence[str]) -> int:
        return len({repr([each.get(key) for key in keys]) for each in settings})

    candidates = [key for key in likeness.keys_that_differ(settings) if key not in barred]
    candidates.sort(key=lambda key: (key not in _TELLING_FIRST, key in PER_FOLD_KEYS))
    keys: list[str] = []
    while kinds(keys) < kinds(candidates):
        keys.append(max(candidates, key=lambda key: kinds([*keys, key])))
    return [key for key in candidates if key in keys]


def choose_baselines(
    rows: Mapping[str, MethodRow], asked: str | None, *, may_lack: bool = False
) -> dict[str, str]:
    """Map each row to its baseline: the row that is named, or else ERM's, or else the first.

    With `may_lack`, it is no error if no row has the name that is asked for.
    """
    unmarked = {name.replace(ORACLE_MARK, ""): name for name in rows}
    named = [name for name, row in rows.items() if row.is_baseline]
    if asked:
        with suppress(UserError) if may_lack else nullcontext():
            named = [unmarked[row_named(without_folders(asked).replace(ORACLE_MARK, ""), unmarked)]]
    erms = [name for name, row in rows.items() if row.algo == "erm"]
    erms.sort(key=lambda name: name != unmarked.get("erm"))
    baseline = (named or erms or list(rows))[0]
    baselines = {name: baseline for name in rows if name != baseline}
    if not named and not any(row.plan for row in rows.values()):
        # Separate runs have no design, so a method's own ERM is known only by its settings.
        for name in baselines.keys() - erms:
            fitting = [erm for erm in erms if _has_settings_of(rows[name], rows[erm])]
            if len(fitting) == 1:
                baselines[name] = fitting[0]
    return baselines


def _has_settings_of(row: MethodRow, erm: MethodRow) -> bool:
    pairs = likeness.pairs_of(row.first_trials, erm.first_trials)
    return all(settings_of(theirs).items() <= settings_of(ours).items() for ours, theirs in pairs)
