"""Scoring anyone's predictions against the annotations alone. Needs no TensorFlow."""

import logging
from pathlib import Path

from dg_keras.data import checks
from dg_keras.data.dataset import raise_for_errors
from dg_keras.data.io.image_facts import ImageFacts
from dg_keras.inference.truth_gallery import TruthGallery
from dg_keras.metrics.counting import DEFAULT_THRESHOLD
from dg_keras.metrics.scoring import coverage_warnings
from dg_keras.runs.results import Results, results
from dg_keras.runs.run_data import dataset_of, parts_to_score
from dg_keras.settings.config import Config
from dg_keras.tasks import task_named

log = logging.getLogger(__name__)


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
        problems += checks.unreadable_images(checks.facts_in(dataset))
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
