"""The unseen domains, or the split schemes, that a sweep takes in turn."""

from pathlib import Path
from typing import Any

from dg_keras.data.dataset import PASSED_OVER, DomainDataset, domains_of
from dg_keras.data.io.naming import SPLIT_ALIASES
from dg_keras.data.schemes import fold_name, gap_scheme_named
from dg_keras.errors import UserError
from dg_keras.runs.run_data import split_as_configured
from dg_keras.runs.run_folder import RunFolder
from dg_keras.settings.config import Config
from dg_keras.sweep.design import Design
from dg_keras.sweep.plan_file import read_plan
from dg_keras.training.earlier_run import EarlierRun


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
