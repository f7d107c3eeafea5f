"""From what a user asks of a sweep to the list of its runs."""

import functools
import hashlib
import itertools
import logging
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from dg_keras.cache.rules import has_begun
from dg_keras.config import presets
from dg_keras.config.keys import Config
from dg_keras.data.dataset import PASSED_OVER, DomainDataset, domains_of
from dg_keras.data.io.layout import SPLIT_ALIASES
from dg_keras.data.splits.schemes import fold_name, gap_scheme_named
from dg_keras.errors import UserError
from dg_keras.runs.run_data import LoadedData, split_as_configured
from dg_keras.runs.run_folder import RunFolder
from dg_keras.study.arms import Arm, Arms, blaming
from dg_keras.study.design import Design, read_design
from dg_keras.study.naming import row_named, with_values
from dg_keras.study.plan_file import CHOSEN, PlannedRun, SweepPlan, read_plan
from dg_keras.tasks import task_named
from dg_keras.training.earlier_default import (
    EARLIER,
    began_on_borrowed_setting,
    borrowed_setting,
    keys_left_unsaid,
    rests_on_later_default,
)
from dg_keras.training.earlier_run import EarlierRun
from dg_keras.training.request import Request, resolve

# SEAM The unseen domains, or the split schemes, that a sweep takes in turn.


def folds_of(dataset: DomainDataset, config: Config, schemes: list[str]) -> dict[str, Any]:
    """Each fold's config keys, by its name."""
    asked = [name.casefold() for name in config.unseen]
    if "none" in asked:
        raise UserError("A sweep compares test scores, and --unseen none leaves nothing to test.")
    schemes = [gap_scheme_named(scheme) or scheme for scheme in schemes]
    if not asked and dataset.has_splits:
        chosen: list[str | None] = [*schemes] or [dataset.split_scheme]
        return {scheme or "own_splits": {"unseen": [], "split_scheme": scheme} for scheme in chosen}
    drawn = (schemes or [str(dataset.split_scheme)]) if dataset.draws_scheme else []
    if len(schemes) > 1 and not (drawn and all(map(gap_scheme_named, schemes))):
        raise UserError(
            "--unseen replaces a data set's splits, so it takes one of its schemes at most."
        )
    if not asked or (asked == ["each"] and "each" not in dataset.domains):
        kept = {dataset.domain_named(name) for name in config.val_domains}
        domains = [domain for domain in dataset.domains if domain not in kept]
    else:
        domains = [dataset.domain_named(name) for name in config.unseen]
    if drawn:
        return {
            fold_name(domain, scheme): {"unseen": [domain], "split_scheme": scheme}
            for domain in domains
            for scheme in drawn
        }
    return {domain: {"unseen": [domain]} for domain in domains}


def require_same_domains(folder: Path, dataset: DomainDataset) -> None:
    """Runs on a fold that has gone meet none of the new plan's, so nothing else would refuse it."""
    try:
        earlier = read_plan(folder)
    except UserError:
        return  # It is written again.
    for run in earlier.runs if earlier and earlier.folds_are == "domains" else ():
        if run.fold not in dataset.domains and RunFolder(folder / run.folder).results_file.exists():
            way_out = PASSED_OVER
            if run.fold.casefold() in SPLIT_ALIASES:
                way_out = "To go on with folders of splits as domains, name them with --unseen."
            raise UserError(
                f"{folder} holds a sweep that tested on {run.fold!r}, but the domains of "
                f"{dataset.name} are read as {', '.join(dataset.domains)}. {way_out}"
            )


def held_out_domains(dataset: DomainDataset, config: Config, design: Design) -> list[str]:
    """Those that leave-one-domain-out validates on in turn. A fold that cannot run stops here."""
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
            f"{splits.drawn_scheme} trains on the test domains, so leave_one_domain_out would "
            "choose otherwise than on the gap's other side. Leave out --selection."
        )
    if config.val_domains:
        raise UserError("leave_one_domain_out has validation domains of its own: drop val_domains.")
    sources = domains_of(splits.parts["train"])
    if len(sources) < 2:
        raise UserError("leave_one_domain_out needs at least two source domains.")
    return sources


log = logging.getLogger(__name__)


def plan_sweep(given: Config, asked: Mapping[str, Any], loaded: LoadedData) -> SweepPlan:
    """`given.unseen` and `given.split_scheme` list the folds, which are taken in turn."""
    named = resolve(given)
    schemes = [name.strip() for name in (named.split_scheme or "").split(",") if name.strip()]
    dataset = loaded.dataset(named.replace(split_scheme=schemes[0] if schemes else None))
    default = presets.default_preset(named.dataset, task_named(dataset.task).default_preset)
    resolved, design = resolve(given, default), read_design(given, asked, default)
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


def _request_of(run: PlannedRun, loaded: LoadedData) -> tuple[Request, presets.Default]:
    request = Request.read(Config(**run.config))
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
            config = resolve(Config(**{**arm.values, **keys}), default)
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
