"""From what a user asks of a sweep to the list of its runs."""

import functools
import hashlib
import itertools
import logging
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from dg_keras.errors import UserError
from dg_keras.runs.loaded_data import LoadedData
from dg_keras.runs.run_folder import RunFolder
from dg_keras.settings import presets
from dg_keras.settings.config import Config
from dg_keras.sweep.arms import Arm, Arms, blaming
from dg_keras.sweep.config_keys import with_values
from dg_keras.sweep.design import Design, read_design
from dg_keras.sweep.folds import folds_of, held_out_domains
from dg_keras.sweep.plan_file import CHOSEN, PlannedRun, SweepPlan
from dg_keras.sweep.row_names import row_named
from dg_keras.tasks import task_named
from dg_keras.training.caching import has_begun
from dg_keras.training.earlier_default import (
    EARLIER,
    began_on_borrowed_setting,
    borrowed_setting,
    keys_left_unsaid,
    rests_on_later_default,
)

log = logging.getLogger(__name__)


def plan_sweep(given: Config, asked: Mapping[str, Any], loaded: LoadedData) -> SweepPlan:
    """`given.unseen` and `given.split_scheme` list the folds, which are taken in turn."""
    named = presets.resolve(given)
    schemes = [name.strip() for name in (named.split_scheme or "").split(",") if name.strip()]
    dataset = loaded.dataset(named.replace(split_scheme=schemes[0] if schemes else None))
    default = presets.default_preset(named.dataset, task_named(dataset.task).default_preset)
    resolved, design = presets.resolve(given, default), read_design(given, asked, default)
    folds = folds_of(dataset, resolved, schemes)
    if design.selection == "oracle":
        folds = {fold: keys | {"oracle": True} for fold, keys in folds.items()}
    arms = Arms(given, design, dataset, default).all()
    chooses_row = _chooses_row(arms, design)
    names = [arm.name for arm in arms] + [CHOSEN] * chooses_row
    baseline = design.baseline and row_named(design.baseline, names)
    held_out = dict(_held_out(arms, folds, design, default, loaded))
    seeds = range(resolved.seed, resolved.seed + design.seeds)

    runs = []
    # Seed by seed, so that a sweep which is cut short still fills a whole table.
    for seed, fold, arm, trial in itertools.product(seeds, folds, arms, range(design.trials)):
        drawn = {each.key: each.draw(seed, trial) for each in arm.ranges if trial}
        values = with_values({"export": False, **arm.values, **folds[fold], "seed": seed}, drawn)
        for domain in (None, *held_out[arm.name, fold]):
            config = Config(**values | ({"val_domains": [domain]} if domain else {}))
            runs.append(
                PlannedRun(
                    folder=_folder_name(arm, fold, seed, trial, domain),
                    method=arm.name,
                    fold=fold,
                    seed=seed,
                    trial=trial,
                    held_out=domain,
                    config=config.given(),
                    default_sampling=arm.default_sampling,
                )
            )
    by_domain = any(keys["unseen"] for keys in folds.values()) and not dataset.draws_scheme
    return SweepPlan(
        dataset=dataset.name,
        folds_are="domains" if by_domain else "schemes",
        selection=design.selection,
        chooses_row=chooses_row,
        baseline=baseline,
        runs=runs,
    )


def _chooses_row(arms: list[Arm], design: Design) -> bool:
    if design.selection == "oracle" and design.trials == 1:
        raise UserError("--selection oracle chooses among trials: add --trials, such as 8.")
    if design.selection != "leave_one_domain_out":
        return False
    is_free = all(arm.name != CHOSEN for arm in arms)
    if design.trials == 1 and len(arms) == 1:
        raise UserError(
            "--selection needs something to choose among: add --trials, such as 8, or further "
            "rows with --arm, --vary or --algos."
        )
    if design.trials == 1 and not is_free:
        raise UserError(f"{CHOSEN} is the name of the row that --selection adds. Rename the arm.")
    return is_free and len(arms) > 1


def keeping_its_default(plan: SweepPlan, folder: Path, loaded: LoadedData) -> SweepPlan:
    """If some run began under an earlier default, so must the rest: a table may not mix them.

    A row that names its own preset, backbone or earlier run stays as it is.
    """

    request_of = functools.partial(_request_of, loaded=loaded)
    plan = _keeping_split_rule(_keeping_borrowed_setting(plan, folder, loaded), folder)
    places = ((run, RunFolder(folder / run.folder)) for run in plan.runs)
    if not any(
        keys_left_unsaid(*request_of(run), place)
        for run, place in places
        if place.config_file.exists()
    ):
        return plan
    log.info("The sweep began on %s, and keeps it as its default.", EARLIER["backbone"])
    runs = [
        run.model_copy(update={"config": run.config | EARLIER})
        if rests_on_later_default(*request_of(run))
        else run
        for run in plan.runs
    ]
    return plan.model_copy(update={"runs": runs})


def _keeping_split_rule(plan: SweepPlan, folder: Path) -> SweepPlan:
    """Further rows, folds and seeds are split as those were that the folder holds."""
    places = (RunFolder(file.parent) for file in folder.glob("*/config.yaml"))
    rules = [place.read_config()[0].split_rule for place in places if has_begun(place)]
    if not rules or min(rules) == Config().split_rule:
        return plan
    kept = {"split_rule": min(rules)}
    runs = [run.model_copy(update={"config": kept | run.config}) for run in plan.runs]
    return plan.model_copy(update={"runs": runs})


def _keeping_borrowed_setting(plan: SweepPlan, folder: Path, loaded: LoadedData) -> SweepPlan:
    """If one of a row's runs began on MLDG's value, so do its further seeds and folds."""
    rows = {
        run.method
        for run in plan.runs
        if (place := RunFolder(folder / run.folder)).config_file.exists()
        and began_on_borrowed_setting(*_request_of(run, loaded), place)
    }
    if not rows:
        return plan

    def kept(run: PlannedRun) -> PlannedRun:
        config = with_values(run.config, borrowed_setting(*_request_of(run, loaded)))
        return run.model_copy(update={"config": config})

    return plan.model_copy(update={"runs": [kept(r) if r.method in rows else r for r in plan.runs]})


def _request_of(run: PlannedRun, loaded: LoadedData) -> tuple[presets.Request, presets.Default]:
    request = presets.Request.read(Config(**run.config))
    task = task_named(loaded.dataset(request.own).task)
    return request, presets.default_preset(request.own.dataset, task.default_preset)


def _held_out(
    arms: list[Arm],
    folds: Mapping[str, Any],
    design: Design,
    default: presets.Default,
    loaded: LoadedData,
) -> Iterator[tuple[tuple[str, str], list[str]]]:
    """By row and fold. Most rows divide the data alike, and that is slow."""
    for fold, keys in folds.items():
        found = {}
        for arm in arms:
            config = presets.resolve(Config(**{**arm.values, **keys}), default)
            if (way := (config.val_domains, config.val_fraction, config.init_from)) not in found:
                with blaming(arm.name):
                    found[way] = held_out_domains(loaded.dataset(config), config, design)
            yield (arm.name, fold), found[way]


def _folder_name(arm: Arm, fold: str, seed: int, trial: int, held_out: str | None) -> str:
    varied = "_".join(f"{key}_{label}" for key, label in sorted(arm.varied.items()))
    parts = [_plain(arm.stem), *[_plain(varied, also=".+")] * bool(varied), _plain(fold), str(seed)]
    if trial:
        parts.append(f"trial_{trial}")
    if held_out:
        parts.append(f"without_{_plain(held_out)}")
    return "-".join(parts)


def _plain(name: str, also: str = "") -> str:
    """Safe in a path, and different for different names."""
    plain = re.sub(f"[^A-Za-z0-9_{also}]", "_", name)[:40]
    return plain if plain == name else f"{plain}.{hashlib.sha256(name.encode()).hexdigest()[:6]}"
