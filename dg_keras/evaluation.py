"""`evaluate`: scoring a finished run again, or anyone's predictions, and drawing the mistakes.

Only a run's model needs TensorFlow.
"""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dg_keras.config.keys import Config
from dg_keras.config.user_code import IN_PYTHON
from dg_keras.data import checks
from dg_keras.data.dataset import (
    DomainDataset,
    Example,
    Problem,
    classes_of,
    domains_of,
    images_of,
    raise_for_errors,
)
from dg_keras.data.io.image_facts import ImageFacts, facts_in
from dg_keras.data.prediction import Prediction
from dg_keras.data.splits.splitting import Splits
from dg_keras.errors import UserError, counted, unknown
from dg_keras.metrics.detection import DEFAULT_THRESHOLD
from dg_keras.metrics.pairing import (
    class_name_matcher,
    coverage_warnings,
    labels_are_compared,
    pair_predictions,
)
from dg_keras.pages.drawing import shown
from dg_keras.pages.gallery import Card, Comparison, compare, fault_of, new_gallery, require_room
from dg_keras.predict.domain_scales import DomainScales
from dg_keras.predict.given_images import fingerprint_of
from dg_keras.predict.model import Model
from dg_keras.predict.scale import as_scale
from dg_keras.progress import progress_bar
from dg_keras.runs import run_data
from dg_keras.runs.recorded import Recorded, band_choice, flaws_for_run
from dg_keras.runs.results import Parts, Results, domain_exposure, results
from dg_keras.runs.run_data import DATA_KEYS, dataset_of, fingerprint, split_as_configured
from dg_keras.runs.seen_images import TrainedOn
from dg_keras.shifts import score_shifts
from dg_keras.tasks import task_named
from dg_keras.tasks.object_scale import require_visible
from dg_keras.tasks.task import Task

log = logging.getLogger(__name__)
DIVIDING_KEYS = {"unseen", "val_domains", "split_scheme"}
RIVAL_KEYS = ({"domain_pattern", "domain_field"}, {"group_pattern", "group_field"})
"""Pairs of keys that exclude each other: giving one drops the run's value for the other."""
FEW_REPEATS = 0.1
"""The share of a run's own validation images that may repeat training images, and still count."""


def evaluate(
    model: Model,
    dataset: Any = None,
    split: str | None = None,
    *,
    draw: str | Path | None = None,
    scale: float | str | None = None,
    shifts: bool = False,
    **keys: Any,
) -> Results:
    """Score a run on its own data or on other data. `Run.evaluate` describes the arguments."""
    if stray := keys.keys() - {*DATA_KEYS, "match_distance"}:
        raise unknown(
            "argument", min(stray), [*DATA_KEYS, "match_distance", "draw", "scale", "shifts"]
        )
    finished, recorded = model.results, model.recorded
    if scale is not None and not model.task.counts_objects:
        raise UserError("--scale is for detectors. This run is a classifier.")
    if shifts and draw:
        raise UserError("--draw shows the images as they are, so it does not go with --shifts.")
    scale = None if scale is None else as_scale(scale)
    keys["dataset"] = dataset
    given = {key: value for key, value in keys.items() if value is not None}
    config, data, is_other_data = _data_to_score(model.config, recorded, Config(**given))
    splits, parts = run_data.parts_to_score(data, config, split)
    if shifts and not split:
        parts = _part_to_shift(parts, is_other_data=is_other_data)
    facts = facts_in(data)
    _require_sound(data, parts, model.config, recorded)
    is_own_split = bool(splits and fingerprint(splits, facts) == recorded.data_fingerprint)
    parts = _without_learnt(parts, data, model, is_own_split=is_own_split)
    config = _with_distance(config, data, splits)
    task = task_named(data.task, config)
    scales = DomainScales(model.config, recorded, scale, is_other_data=is_other_data)
    for part in parts.values():
        require_visible(model.config, (e for e in part if scales.is_usual(e.domain)), facts)

    def predict(examples: Sequence[Example]) -> tuple[dict[str, Prediction], float]:
        from dg_keras.backend.devices import exact_float32
        from dg_keras.cache.features import inputs_of  # These need TensorFlow.

        predictor = model.predictor
        with exact_float32():
            inputs = inputs_of(examples, facts, model.backbone)
            at_site = predictor if model.backbone else model.whole_predictor
            found = scales.predict(predictor, examples, inputs, model.reference, at_site)
        return found, predictor.threshold

    scores, shifted = {}, {}
    if shifts:
        ((name, examples),) = parts.items()
        by_shift = score_shifts(model, data, examples, scale, config=config)
        shifted = {"shifted_split": name, "shifts": by_shift}
    else:
        gallery = Path(draw).expanduser() if draw else None
        scores = _scores(config, data, parts, predict, gallery, scales)
    tested = domains_of(parts.get("test") or (splits.parts.get("test", []) if splits else []))
    return results(
        data,
        task.metric,
        splits,
        scores,
        **{key: finished[key] for key in ("algo", "seed", "selected_step")},
        selection=_selection(finished, recorded, tested),
        **domain_exposure(recorded.trained_on, tested, scores),
        **({"counting": finished["counting"]} if "counting" in finished else {}),
        **task.scoring(),
        **shifted,
    )


def _with_distance(config: Config, dataset: DomainDataset, splits: Splits | None) -> Config:
    """Estimate the size of objects that points mark, as training would, if no distance is known."""
    task = task_named(dataset.task)
    if config.match_distance and not task.counts_objects:
        raise UserError(f"--match_distance is for objects, and {dataset.name} holds classes.")
    if config.match_distance:
        return config
    sources = splits.sources if splits else []
    return config.replace(**task.sizes(config, sources or dataset.examples))


def _part_to_shift(parts: Parts, *, is_other_data: bool) -> Parts:
    """Take the validation split. A run's own test is never spent on a choice of recipe unasked."""
    name = "test" if is_other_data and "val" not in parts else "val"
    if name not in parts:
        raise UserError(
            "--shifts changes validation images, and there are none. Name other labelled images "
            f"with --dataset, or with --split {next(iter(parts))}."
        )
    return {name: parts[name]}


def score_file(
    config: Config,
    predictions_file: Path,
    split: str | None,
    count_threshold: float | None = None,
    draw: Path | None = None,
) -> Results:
    """Score a file of predictions against the annotations alone. The images may be absent."""
    dataset = dataset_of(config, download=False)
    task = task_named(dataset.task)
    counting = task.counting(count_threshold)
    splits, parts = run_data.parts_to_score(dataset, config, split or "test")
    problems = list(checks.contradictions(dict.fromkeys(dataset.examples, ImageFacts())))
    if splits:
        problems += [*splits.problems, *checks.divided_groups(dataset, splits)]
    if dataset.draws_scheme:  # Its test depends on which images are copies.
        problems += checks.unreadable_images(facts_in(dataset))
    raise_for_errors(dataset.name, problems)
    run_data.log_notes(dataset.notes)
    predictions = task.read_predictions(predictions_file)
    config = _with_distance(config, dataset, splits)

    def look_up(examples: Sequence[Example]) -> tuple[dict[str, Prediction], float]:
        for warning in coverage_warnings(examples, predictions, dataset.classes):
            log.warning("Warning: %s", warning)
        return predictions, DEFAULT_THRESHOLD if count_threshold is None else count_threshold

    scores = _scores(config, dataset, parts, look_up, draw)
    return results(
        dataset, task.metric, splits, scores, **counting, **task.configured(config).scoring()
    )


def _scores(
    config: Config,
    dataset: DomainDataset,
    parts: Parts,
    predict: Callable[[Sequence[Example]], tuple[dict[str, Prediction], float]],
    draw: Path | None,
    scales: DomainScales | None = None,
) -> dict[str, Any]:
    """Score each split. `predict` gives its predictions, and the threshold for counting boxes."""
    task, classes = task_named(dataset.task, config), dataset.classes
    made_from = _require_room_to_draw(draw, config, dataset, parts) if draw else []
    scores, compared = {}, []
    for name, examples in parts.items():
        found, threshold = predict(examples)
        scores[name] = task.score_split(examples, found, classes, count_threshold=threshold)
        if scales:
            scores[name] = scales.added_to(scores[name], examples, found)
        if draw:
            own = _compared(task, dataset, examples, found, threshold)
            compared += [(each, name) for each in own]
    if draw:
        _draw_worst_first(draw, dataset, compared, made_from)
    return scores


def _data_to_score(
    stored: Config, recorded: Recorded, changes: Config
) -> tuple[Config, DomainDataset, bool]:
    """Load the run's data, or that which `changes` name.

    Returns:
        The config that divides it, the data, and whether that is other data than the run's.
    """
    named = changes.model_fields_set
    rivals = {key: None for pair in RIVAL_KEYS if named & pair for key in pair}
    config = stored.replace(**rivals | changes.given())
    same_name = "dataset" not in named or _places(config) == _places(stored)
    dataset = dataset_of(config) if same_name else _other_data(stored, recorded, changes)
    if dataset.task != recorded.task:
        raise UserError(
            f"The run is for {recorded.task}, but {dataset.name} is for {dataset.task}."
        )
    settled = run_data.as_trained_on(dataset)
    if settled is not dataset and (same_name or _is_the_runs_data(dataset, stored, recorded)):
        dataset = settled
    raise_for_errors(dataset.name, dataset.problems)
    if not named & DIVIDING_KEYS and _is_the_runs_data(dataset, stored, recorded):
        return config, dataset, False
    if not same_name:  # The run's own division means nothing for other data.
        config = config.replace(
            unseen=changes.unseen, val_domains=changes.val_domains, oracle=False
        )
    elif not named & DIVIDING_KEYS:
        log.warning("Warning: the data has changed since the run, so the scores may differ.")
    return config, dataset, not same_name


def _places(config: Config) -> list[object]:
    """List where a config's data lies. Data in memory is never known by its name."""
    return [object() if s.startswith(IN_PYTHON) else Path(s).absolute() for s in config.sources]


def _other_data(stored: Config, recorded: Recorded, changes: Config) -> DomainDataset:
    """Read data as the given keys say. The run's own keys apply only to a copy of its data."""
    plain = Config(**{"data_dir": stored.data_dir, **changes.given()})
    as_the_run = stored.replace(**changes.given())
    if run_data.source_of(as_the_run) != run_data.source_of(plain):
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
    return fingerprint(splits, facts_in(dataset)) == recorded.data_fingerprint


def _require_sound(
    dataset: DomainDataset, parts: Parts, stored: Config, recorded: Recorded
) -> None:
    """Refuse what would stop training, if it lies in the images that are to be scored."""
    facts, examples = facts_in(dataset), [e for part in parts.values() for e in part]
    scored = {example: facts[example] for example in examples if example in facts}
    problems = [
        *checks.unreadable_images(scored),
        *checks.other_pictures(scored),
        *flaws_for_run(stored, recorded, scored),
        *checks.contradictions(scored),
    ]
    if labels_are_compared(examples, dataset.classes):
        problems += checks.unlearnt_classes(parts, recorded.classes)
        as_class = class_name_matcher(recorded.classes)
        if strange := [n for n in classes_of(examples) if as_class(n) not in recorded.classes]:
            message = f"the model never saw these classes, which count as wrong: {strange}"
            problems.append(Problem("warning", "", message))
    raise_for_errors(dataset.name, problems)
    run_data.log_notes(dataset.notes)
    run_data.log_warnings(problems)


def _without_learnt(
    parts: Parts, dataset: DomainDataset, model: Model, *, is_own_split: bool
) -> Parts:
    """Leave out the images that the model was trained or adapted on, which would flatter it."""
    config, recorded = model.config, model.recorded
    has_one_source = not (config.init_from or recorded.adaptations or recorded.combination)
    if is_own_split and has_one_source and config.split_rule > 1:
        return parts  # The split itself keeps them apart.
    facts, record = facts_in(dataset), TrainedOn.of_run(model.folder, dataset)
    if is_own_split and config.split_rule == 1:
        record = record.strict()  # As when it is trained further.
    as_stored = {}
    # A few repeats are no reason for a run's validation score to differ from its results.
    val = parts.get("val") if is_own_split and has_one_source else None
    if val and len(record.among(val, facts)) <= FEW_REPEATS * len(val):
        as_stored = {"val": val}
    others = {name: part for name, part in parts.items() if name not in as_stored}
    kept = as_stored | record.without(others, facts, None if is_own_split else recorded.trained_on)
    if not kept:
        raise UserError(
            "The model was trained or adapted on all these images, or on copies of them, so they "
            "cannot score it. Give it images that it has not seen."
        )
    return {name: kept[name] for name in parts if name in kept}


def _selection(finished: Mapping[str, Any], recorded: Recorded, tested: Iterable[str]) -> str:
    """Say how the model was chosen. A domain whose labels chose it is not an unseen one."""
    validated = finished["splits"].get("val", {}).get("domains", {}).keys() - recorded.trained_on
    is_chosen = finished["selection"] in ("held_out_domains", "source_validation")
    return "test_domain" if is_chosen and validated.intersection(tested) else finished["selection"]


def _require_room_to_draw(
    folder: Path, config: Config, dataset: DomainDataset, parts: Parts
) -> list[str]:
    """Refuse a bad `--draw` before the slow work. Return the fingerprints of the images."""
    if not dataset.has_images:
        raise UserError(f"{dataset.name} holds features, so there is no image to draw on.")
    for source in run_data.data_files(config):
        if source.is_dir() and folder.resolve().is_relative_to(source.resolve()):
            raise UserError(
                f"{folder} is inside {source}, where drawn pictures could be read as data. "
                "Draw elsewhere."
            )
    examples = [example for part in parts.values() for example in part]
    made_from = list(map(fingerprint_of, images_of(examples)))
    require_room(folder, _file_names(examples), made_from)
    return made_from


def _compared(
    task: Task,
    dataset: DomainDataset,
    examples: Sequence[Example],
    predictions: Mapping[str, Prediction],
    threshold: float,
) -> list[Comparison]:
    """Judge each image by the boxes that its picture shows, not by the metric's own threshold."""
    answers, known = pair_predictions(examples, predictions, dataset.classes)
    answers = [shown(answer, threshold) for answer in answers]
    certain = [replace(answer, scores=np.ones_like(answer.scores)) for answer in answers]
    values = task.judge(examples, certain, known, with_ap=False, count_threshold=0.0).values
    names_classes = labels_are_compared(examples, known)
    return [compare(*each, names_classes) for each in zip(examples, answers, values, strict=True)]


def _draw_worst_first(
    folder: Path,
    dataset: DomainDataset,
    compared: list[tuple[Comparison, str]],
    made_from: list[str],
) -> None:
    """Write the gallery of truth against prediction. Each comparison comes with its split."""
    compared = sorted(compared, key=lambda pair: pair[0].rank)
    names, faults = _file_names(each.example for each, _ in compared), []
    title = f"{dataset.name}: truth against prediction"
    note = "The surest mistakes come first, and then the least sure of the right answers."
    if dataset.task == "detection":
        note = "True marks are blue, and counted ones pink."
    with new_gallery(folder, names, made_from, title, note, "Worst first") as gallery:
        bar = progress_bar("Drawing", "image", compared, delay=1)
        for (each, split), file in zip(bar, names, strict=True):
            name, (source,) = each.example.name, images_of([each.example])
            details = [each.detail, f"{each.example.domain} ({split})"]
            try:
                card = gallery.draw(name, source, each.overlay, details, file)
                gallery.add(card._replace(is_fault=each.is_wrong))
            except UserError as error:  # Predictions can be scored without the images.
                faults.append(error)
                details.append(fault_of(name, source, error))
                headline, count = each.overlay.headline, each.overlay.count
                gallery.add(Card(name, headline, details, is_fault=True, objects=count))
    if faults:
        log.warning("Warning: %s not drawn. %s", counted(len(faults), "image"), faults[0])


def _file_names(examples: Iterable[Example]) -> list[str]:
    """Give each example a file name of its own: a data set may list a name twice."""
    uses, names = Counter[str](), []
    for example in examples:
        key = example.name.casefold()
        uses[key] += 1
        names.append(example.name if uses[key] == 1 else f"{example.name}.{uses[key]}")
    return names
