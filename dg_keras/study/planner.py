"""Turning a sweep's design into the list of its runs: rows × folds × seeds × trials."""

import hashlib
import itertools
import re
from collections.abc import Mapping
from typing import Any

from dg_keras.config.keys import Config
from dg_keras.config.presets import Presets
from dg_keras.data.dataset import DomainDataset, domains_of
from dg_keras.data.splits.drawn_parts import fold_name, gap_scheme_named
from dg_keras.errors import UserError
from dg_keras.runs.run_data import LoadedData, split_as_configured
from dg_keras.study.design import Arm, Arms, Design, blaming, read_design
from dg_keras.study.naming import row_named, with_values
from dg_keras.study.plan_file import CHOSEN, PlannedRun, SweepPlan, begun_runs, folder_of
from dg_keras.tasks import task_named
from dg_keras.tasks.task import Task
from dg_keras.training.earlier_run import EarlierRun
from dg_keras.training.request import Request, presets_of


def plan_sweep(given: Config, asked: Mapping[str, Any], loaded: LoadedData) -> SweepPlan:
    """Plan a sweep. `given.unseen` and `given.split_scheme` list the folds to take in turn."""
    base = Request.read(given).without_default_preset
    schemes = [name.strip() for name in (base.split_scheme or "").split(",") if name.strip()]
    dataset = loaded.dataset(base.replace(split_scheme=schemes[0] if schemes else None))
    task = task_named(dataset.task)
    presets = presets_of(begun_runs(folder_of(base, dataset.name)))
    request = Request.read(given, presets)
    design = read_design(given, asked, request.sweep_section(task))
    shared = request.resolved(task)
    folds = _folds(dataset, shared, schemes)
    if design.selection == "oracle":
        folds = {fold: keys | {"oracle": True} for fold, keys in folds.items()}
    arms = Arms(request, design, dataset).all()
    chooses_row = _chooses_row(arms, design)
    names = [arm.name for arm in arms] + ([CHOSEN] if chooses_row else [])
    baseline = design.baseline and row_named(design.baseline, names)
    held_out = {
        fold: _held_out(arms, keys, design, task, loaded, presets) for fold, keys in folds.items()
    }
    if design.selection == "leave_one_domain_out" and all(arm.has_own_folds for arm in arms):
        # Given outright, since a trial may draw a network for which `auto` would say no.
        folds = {fold: keys | {"leave_out_sources": True} for fold, keys in folds.items()}
        held_out = {fold: {arm.name: [] for arm in arms} for fold in folds}
    seeds = range(shared.seed, shared.seed + design.seeds)

    runs = []
    # Seed by seed, so that a sweep which is cut short still fills a whole table.
    for seed, fold, arm, trial in itertools.product(seeds, folds, arms, range(design.trials)):
        drawn = {each.key: each.draw(seed, trial) for each in arm.ranges if trial}
        values = with_values({"export": False, **arm.values, **folds[fold], "seed": seed}, drawn)
        for domain in (None, *held_out[fold][arm.name]):
            # Only the validation score of a run that holds a source out is read.
            inner = {"val_domains": [domain], "leave_out_sources": False} if domain else {}
            config = Config(**values | inner)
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


def _folds(dataset: DomainDataset, config: Config, schemes: list[str]) -> dict[str, Any]:
    """Map each fold's name to its config keys."""
    asked = [name.casefold() for name in config.unseen]
    if "none" in asked:
        raise UserError("A sweep compares test scores, and --unseen none leaves nothing to test.")
    schemes = [gap_scheme_named(scheme) or scheme for scheme in schemes]
    if not asked and dataset.has_splits:
        chosen: list[str | None] = [*schemes] or [dataset.split_scheme]
        return {scheme or "own_splits": {"unseen": [], "split_scheme": scheme} for scheme in chosen}
    if len(schemes) > 1 and not (dataset.draws_scheme and all(map(gap_scheme_named, schemes))):
        raise UserError(
            "--unseen replaces a data set's splits, so it takes one of its schemes at most."
        )
    if not asked or (asked == ["each"] and "each" not in dataset.domains):
        kept = {dataset.domain_named(name) for name in config.val_domains}
        domains = [domain for domain in dataset.domains if domain not in kept]
    else:
        domains = [dataset.domain_named(name) for name in config.unseen]
    if not dataset.draws_scheme:
        return {domain: {"unseen": [domain]} for domain in domains}
    return {
        fold_name(domain, scheme): {"unseen": [domain], "split_scheme": scheme}
        for domain in domains
        for scheme in schemes or [str(dataset.split_scheme)]
    }


def _chooses_row(arms: list[Arm], design: Design) -> bool:
    """Tell whether the report gets the row that takes the best of the others."""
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


def _held_out(
    arms: list[Arm],
    fold: Mapping[str, Any],
    design: Design,
    task: Task,
    loaded: LoadedData,
    presets: Presets,
) -> dict[str, list[str]]:
    """Map each row's name to the source domains that it validates on in turn, in one fold."""
    by_row, by_division = {}, {}  # Most rows divide the data alike, and that is slow.
    for arm in arms:
        config = Request.read(Config(**{**arm.values, **fold}), presets).resolved(task)
        division = config.val_domains, config.val_fraction, config.init_from
        if division not in by_division:
            with blaming(arm.name):
                by_division[division] = _validation_domains(loaded.dataset(config), config, design)
        by_row[arm.name] = by_division[division]
    return by_row


def _validation_domains(dataset: DomainDataset, config: Config, design: Design) -> list[str]:
    """List the domains that leave-one-domain-out validates on. Refuse a fold that cannot run."""
    splits = split_as_configured(dataset, config)
    if "test" not in splits.parts:
        raise UserError(f"{config.dataset} has no test split. Add --unseen each, or name domains.")
    trained_on = EarlierRun.at(config.init_from).recorded.trained_on if config.init_from else set()
    if seen := trained_on & set(splits.unseen):
        raise UserError(
            f"The run in {config.init_from} trained on {min(seen)}, which is therefore not unseen. "
            "Name the domains that it never saw with --unseen."
        )
    if design.selection == "oracle":
        return []
    if config.oracle:
        raise UserError("In a sweep, ask for the oracle with --selection oracle.")
    if design.selection == "source_validation":
        if design.trials > 1 and "val" not in splits.parts:
            raise UserError("Trials are chosen on a validation split, and this data has none.")
        return []
    if splits.drawn_scheme and "test" in splits.in_distribution:
        raise UserError(
            f"{splits.drawn_scheme} trains on the test domains, so with leave_one_domain_out the "
            "two sides of the gap would be chosen differently. Leave out --selection."
        )
    if config.val_domains:
        raise UserError("leave_one_domain_out has validation domains of its own: drop val_domains.")
    sources = domains_of(splits.parts["train"])
    if len(sources) < 2:
        raise UserError("leave_one_domain_out needs at least two source domains.")
    return sources


def _folder_name(arm: Arm, fold: str, seed: int, trial: int, held_out: str | None) -> str:
    varied = "_".join(f"{key}_{label}" for key, label in sorted(arm.varied.items()))
    parts = [_path_safe(arm.stem), _path_safe(fold), str(seed)]
    if varied:
        parts.insert(1, _path_safe(varied, also=".+"))
    if trial:
        parts.append(f"trial_{trial}")
    if held_out:
        parts.append(f"without_{_path_safe(held_out)}")
    return "-".join(parts)


def _path_safe(name: str, also: str = "") -> str:
    """Make a name safe in a path. Different names stay different."""
    plain = re.sub(f"[^A-Za-z0-9_{also}]", "_", name)[:40]
    return plain if plain == name else f"{plain}.{hashlib.sha256(name.encode()).hexdigest()[:6]}"
