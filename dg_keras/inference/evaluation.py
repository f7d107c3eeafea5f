"""Scoring a finished run again, on its own data or on other data."""

import logging
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from dg_keras.backend.precision import exact_float32
from dg_keras.data import checks
from dg_keras.data.dataset import DomainDataset, Problem, classes_of, domains_of, raise_for_errors
from dg_keras.errors import UserError, unknown
from dg_keras.inference.frozen_backbone import FrozenBackbone, inputs_of
from dg_keras.inference.truth_gallery import TruthGallery
from dg_keras.metrics.scoring import labels_are_compared
from dg_keras.runs.imagery import band_choice, flaws_for_run
from dg_keras.runs.recorded import Recorded
from dg_keras.runs.results import Parts, Results, novelty, results
from dg_keras.runs.run_data import (
    DATA_KEYS,
    dataset_of,
    fingerprint,
    log_warnings,
    parts_to_score,
    source_of,
    split_as_configured,
)
from dg_keras.runs.run_folder import RunFolder
from dg_keras.runs.seen_images import TrainedOn
from dg_keras.settings.config import Config
from dg_keras.settings.user_code import IN_PYTHON
from dg_keras.tasks import task_named
from dg_keras.tasks.serving import Predictor

log = logging.getLogger(__name__)
DIVIDING_KEYS = {"unseen", "val_domains", "split_scheme"}
ODD_SHARE = 0.1
RIVAL_KEYS = ({"domain_pattern", "domain_field"}, {"group_pattern", "group_field"})


class Asked(NamedTuple):
    changes: Config
    """It may name other data, or divide it in another way."""
    draw: Path | None = None


def changes_to_data(keys: Mapping[str, Any]) -> Asked:
    if stray := keys.keys() - {*DATA_KEYS, "draw"}:
        raise unknown("argument", min(stray), [*DATA_KEYS, "draw"])
    given = {key: value for key, value in keys.items() if value is not None}
    draw = given.pop("draw", None)
    return Asked(Config(**given), Path(draw).expanduser() if draw else None)


def evaluate_run(
    folder: RunFolder,
    model: Callable[[], tuple[Predictor, FrozenBackbone | None]],
    asked: Asked,
    split: str | None,
) -> Results:
    changes, draw = asked
    stored, recorded = folder.read_config()
    finished, task = folder.read_results(), task_named(recorded.task)
    named = changes.model_fields_set
    rivals = {key: None for pair in RIVAL_KEYS if named & pair for key in pair}
    config = stored.replace(**rivals | changes.given())
    same_name = "dataset" not in named or _places(config) == _places(stored)
    dataset = dataset_of(config) if same_name else _other_data(stored, recorded, changes)
    if task_named(dataset.task) is not task:
        raise UserError(f"The run is for {task.name}, but {dataset.name} is for {dataset.task}.")
    raise_for_errors(dataset.name, dataset.problems)
    facts = checks.facts_in(dataset)
    if not named & DIVIDING_KEYS and not _is_the_runs_data(dataset, stored, recorded):
        if same_name:
            log.warning("Warning: the data has changed since the run, so the scores may differ.")
        else:
            config = config.replace(unseen=(), val_domains=(), oracle=False)
    elif not same_name and named & DIVIDING_KEYS:
        config = config.replace(
            unseen=changes.unseen, val_domains=changes.val_domains, oracle=False
        )
    splits, parts = parts_to_score(dataset, config, split)
    _require_sound(dataset, parts, stored, recorded)
    is_own_split = bool(splits and fingerprint(splits, facts) == recorded.data_fingerprint)
    parts = _without_learnt(parts, dataset, folder, is_own_split=is_own_split)
    for part in parts.values():
        task.require_visible(stored, recorded, part, facts)
    gallery = draw and TruthGallery(draw, config, dataset, parts)

    predictor, backbone = model()
    scores = {}
    for name, part in parts.items():
        with exact_float32():
            predictions = predictor.by_name(part, inputs_of(part, facts, backbone))
        scores[name] = task.score_split(
            part, predictions, dataset.classes, count_threshold=predictor.threshold
        )
        if gallery:
            gallery.add(name, predictions, predictor.threshold)
    if gallery:
        gallery.write()

    tested = parts.get("test") or (splits.parts.get("test", []) if splits else [])
    return results(
        dataset,
        task.metric,
        splits,
        scores,
        **{key: finished[key] for key in ("algo", "seed", "selected_step")},
        selection=_selection(finished, recorded, domains_of(tested)),
        **novelty(recorded.trained_on, domains_of(tested), scores),
        **{key: finished[key] for key in finished.keys() & {"counting"}},
    )


def _without_learnt(
    parts: Parts, dataset: DomainDataset, folder: RunFolder, *, is_own_split: bool
) -> Parts:
    """Images that the model was trained or adapted on would flatter it."""
    config, recorded = folder.read_config()
    has_one_source = not (config.init_from or recorded.adaptations or recorded.combination)
    if is_own_split and has_one_source and config.split_rule > 1:
        return parts  # The split itself keeps them apart.
    facts, record = checks.facts_in(dataset), TrainedOn.of_run(folder, dataset)
    if is_own_split and config.split_rule == 1:
        record = record.strict()  # As when it is trained further.
    as_stored = {}
    # A few repeats are no reason for an earlier run's validation to differ from its results.
    if is_own_split and has_one_source and (val := parts.get("val")):
        as_stored = {"val": val} if len(record.among(val, facts)) <= ODD_SHARE * len(val) else {}
    others = {name: part for name, part in parts.items() if name not in as_stored}
    kept = as_stored | record.without(others, facts, None if is_own_split else recorded.trained_on)
    if not kept:
        raise UserError(
            "The model was trained or adapted on all these images, or on copies of them, so they "
            "cannot score it. Give it images that it has not seen."
        )
    return {name: kept[name] for name in parts if name in kept}


def _require_sound(
    dataset: DomainDataset, parts: Parts, stored: Config, recorded: Recorded
) -> None:
    """What would stop training stops scoring, if it lies in the images to be scored."""
    facts, examples = checks.facts_in(dataset), [e for part in parts.values() for e in part]
    scored = {example: facts[example] for example in examples if example in facts}
    problems = [
        *checks.unreadable_images(scored),
        *flaws_for_run(stored, recorded, scored),
        *checks.contradictions(scored),
    ]
    if labels_are_compared(examples, dataset.classes):
        problems += checks.unlearnt_classes(parts, recorded.classes)
        if strange := sorted(set(classes_of(examples)) - set(recorded.classes)):
            message = f"the model never saw these classes, which count as wrong: {strange}"
            problems.append(Problem("warning", "", message))
    raise_for_errors(dataset.name, problems)
    log_warnings(problems)


def _selection(finished: Mapping[str, Any], recorded: Recorded, tested: Iterable[str]) -> str:
    """A domain whose labels chose the model is not an unseen one, whatever it is called now."""
    validated = finished["splits"].get("val", {}).get("domains", {}).keys() - recorded.trained_on
    is_chosen = finished["selection"] in ("held_out_domains", "source_validation")
    return "test_domain" if is_chosen and validated.intersection(tested) else finished["selection"]


def _places(config: Config) -> list[object]:
    """Data in memory is never known by its name."""
    return [
        object() if source.startswith(IN_PYTHON) else Path(source).absolute()
        for source in config.sources
    ]


def _other_data(stored: Config, recorded: Recorded, changes: Config) -> DomainDataset:
    """Read as the given keys say. The run's own keys apply only to a copy of its data."""
    plain = Config(**{"data_dir": stored.data_dir, **changes.given()})
    as_the_run = stored.replace(**changes.given())
    if source_of(as_the_run) != source_of(plain):
        with suppress(UserError):
            copy = dataset_of(as_the_run)
            if _is_the_runs_data(copy, stored, recorded):
                return copy
    return band_choice(recorded, changes.bands, changes.value_range).on_dataset(dataset_of(plain))


def _is_the_runs_data(dataset: DomainDataset, stored: Config, recorded: Recorded) -> bool:
    try:
        splits = split_as_configured(dataset, stored)
    except UserError:  # It lacks the run's domains.
        return False
    return fingerprint(splits, checks.facts_in(dataset)) == recorded.data_fingerprint
