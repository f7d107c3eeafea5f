"""Scoring a finished run again, on its own data or on other data."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dg_keras.backend.devices import exact_float32
from dg_keras.cache.features import FrozenBackbone, inputs_of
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
from dg_keras.data.prediction import NO_BOXES, Prediction
from dg_keras.errors import UserError, counted, unknown
from dg_keras.metrics.detection import DEFAULT_THRESHOLD
from dg_keras.metrics.pairing import coverage_warnings, labels_are_compared, pair_predictions
from dg_keras.pages.drawing import Overlay, shown
from dg_keras.pages.gallery import Gallery, fault_of, new_gallery, require_room
from dg_keras.predict.given_images import fingerprint_of
from dg_keras.predict.predictor import Predictor
from dg_keras.progress import progress_bar
from dg_keras.runs.recorded import Recorded, band_choice, flaws_for_run
from dg_keras.runs.results import Parts, Results, domain_exposure, results
from dg_keras.runs.run_data import (
    DATA_KEYS,
    data_files,
    dataset_of,
    fingerprint,
    log_warnings,
    parts_to_score,
    source_of,
    split_as_configured,
)
from dg_keras.runs.run_folder import RunFolder
from dg_keras.runs.seen_images import TrainedOn
from dg_keras.tasks import task_named
from dg_keras.tasks.task import Task

# SEAM Each example's truth beside its prediction, and how far apart the two are.


_LABELS_NOTE = "The surest mistakes come first, and then the least sure of the right answers."
_BOXES_NOTE = (
    "True boxes are blue, and counted ones pink. The images in which they match least come first."
)


class Compared(NamedTuple):
    rank: tuple[float, float]
    """Lowest for the worst."""
    example: Example
    overlay: Overlay
    detail: str
    is_wrong: bool
    note: str
    """How to read a gallery of such."""


def compared(
    task: Task,
    examples: Sequence[Example],
    predictions: Mapping[str, Prediction],
    classes: Sequence[str],
    threshold: float,
) -> Iterator[Compared]:
    answers, known = pair_predictions(examples, predictions, classes)
    answers = [shown(answer, threshold) for answer in answers]
    # The metric has a threshold of its own. A picture is judged by the boxes that it shows.
    certain = [replace(answer, scores=np.ones_like(answer.scores)) for answer in answers]
    values = task.judge(examples, certain, known, False, 0.0).values
    named = labels_are_compared(examples, known)
    for example, answer, value in zip(examples, answers, values, strict=True):
        if example.label is not None:
            score = float(answer.scores[0]) if answer.labels else 0.0
            rank, overlay = (
                (value, score if value else -score),
                Overlay(answer, None, example.label),
            )
            yield Compared(rank, example, overlay, "", not value, _LABELS_NOTE)
        else:
            truth = NO_BOXES if example.boxes is None else example.boxes
            rank = (value, -max(len(truth), len(answer.labels)))
            overlay = Overlay(answer, truth, names_classes=named)
            yield Compared(rank, example, overlay, f"{value:.0%} match", value < 0.5, _BOXES_NOTE)


# SEAM What `evaluate --draw` writes: truth against prediction, worst first. Needs no TensorFlow.


class TruthGallery:
    """Made before the slow work, to refuse early; given each split's predictions; then written."""

    def __init__(self, folder: Path, config: Config, dataset: DomainDataset, parts: Parts) -> None:
        if not dataset.has_images:
            raise UserError(f"{dataset.name} holds features, so there is no image to draw on.")
        for source in data_files(config):
            if source.is_dir() and folder.resolve().is_relative_to(source.resolve()):
                raise UserError(
                    f"{folder} is inside {source}, where drawn pictures could be read as data. "
                    "Draw elsewhere."
                )
        examples = [example for part in parts.values() for example in part]
        self._made_from = list(map(fingerprint_of, images_of(examples)))
        require_room(folder, _file_names(examples), self._made_from)
        self._folder, self._dataset, self._parts = folder, dataset, parts
        self._entries: list[tuple[str, Compared]] = []

    def add(self, split: str, predictions: Mapping[str, Prediction], threshold: float) -> None:
        task, classes = task_named(self._dataset.task), self._dataset.classes
        entries = compared(task, self._parts[split], predictions, classes, threshold)
        self._entries += [(split, entry) for entry in entries]

    def write(self) -> None:
        entries = sorted(self._entries, key=lambda pair: pair[1].rank)
        title = f"{self._dataset.name}: truth against prediction"
        names = _file_names(entry.example for _, entry in entries)
        with new_gallery(
            self._folder, names, self._made_from, title, entries[0][1].note
        ) as gallery:
            _draw(gallery, entries, names)


def _draw(gallery: Gallery, entries: list[tuple[str, Compared]], names: list[str]) -> None:
    faults, bar = [], progress_bar("Drawing", "image", entries, delay=1)
    for (split, (_, example, overlay, detail, is_wrong, _)), file in zip(bar, names, strict=True):
        name, (source,) = example.name, images_of([example])
        details = [detail, f"{example.domain} ({split})"]
        try:
            gallery.add(name, source, overlay, details, is_wrong=is_wrong, saved_as=file)
        except UserError as error:  # Predictions can be scored without the images.
            faults.append(error)
            details.append(fault_of(name, source, error))
            gallery.add_without_picture(name, overlay.headline, details)
    if faults:
        log.warning("Warning: %s not drawn. %s", counted(len(faults), "image"), faults[0])


def _file_names(examples: Iterable[Example]) -> list[str]:
    """A data set may list one name twice, with other boxes."""
    uses, names = Counter[str](), []
    for example in examples:
        uses[key := example.name.casefold()] += 1
        names.append(example.name if uses[key] == 1 else f"{example.name}.{uses[key]}")
    return names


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
    facts = facts_in(dataset)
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
        **domain_exposure(recorded.trained_on, domains_of(tested), scores),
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
    facts, record = facts_in(dataset), TrainedOn.of_run(folder, dataset)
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
    facts, examples = facts_in(dataset), [e for part in parts.values() for e in part]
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
    return fingerprint(splits, facts_in(dataset)) == recorded.data_fingerprint


# SEAM Scoring anyone's predictions against the annotations alone. Needs no TensorFlow.


def score_file(
    config: Config,
    predictions_file: Path,
    split: str | None,
    count_threshold: float | None = None,
    draw: Path | None = None,
) -> Results:
    dataset = dataset_of(config, download=False)
    task = task_named(dataset.task)
    counting = task.counting(count_threshold)
    splits, parts = parts_to_score(dataset, config, split or "test")
    problems = list(checks.contradictions(dict.fromkeys(dataset.examples, ImageFacts())))
    if splits:
        problems += [*splits.problems, *checks.divided_groups(dataset, splits)]
    if dataset.draws_scheme:  # Its test depends on which images are copies.
        problems += checks.unreadable_images(facts_in(dataset))
    raise_for_errors(dataset.name, problems)
    gallery = draw and TruthGallery(draw, config, dataset, parts)
    predictions = task.read_predictions(predictions_file)
    threshold = DEFAULT_THRESHOLD if count_threshold is None else count_threshold
    scores = {}
    for name, examples in parts.items():
        for warning in coverage_warnings(examples, predictions, dataset.classes):
            log.warning("Warning: %s", warning)
        scores[name] = task.score_split(
            examples, predictions, dataset.classes, count_threshold=threshold
        )
        if gallery:
            gallery.add(name, predictions, threshold)
    if gallery:
        gallery.write()
    return results(dataset, task.metric, splits, scores, **counting)
