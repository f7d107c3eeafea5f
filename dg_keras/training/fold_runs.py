"""Training a short run for each fold, once the run itself has finished.

So they cannot change its model, and a fold that is killed or fails costs it nothing. Each keeps
checkpoints, among the run's own, until all are scored.
"""

import logging
import math
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import tensorflow as tf

from dg_keras.backend.devices import exact_float32
from dg_keras.backend.failures import explained_failures
from dg_keras.backend.keras_internals import preserve_random_state
from dg_keras.data.dataset import Example, domains_of
from dg_keras.data.prediction import Prediction
from dg_keras.errors import UserError, counted
from dg_keras.metrics.scoring import shortlist
from dg_keras.pipeline.training_batches import Loader
from dg_keras.runs.recorded import recorded_imagery
from dg_keras.runs.results import LEFT_OUT
from dg_keras.runs.run_folder import RunFolder
from dg_keras.tensors import Batch, Tensor
from dg_keras.training.expectation import folds_of, store_left_out
from dg_keras.training.folds import Fold
from dg_keras.training.monitor import board_of
from dg_keras.training.plan import Plan

log = logging.getLogger(__name__)
TrainAndPredict = Callable[[Plan, Sequence[Example]], tuple[dict[str, Prediction], float]]
"""Trains a fold's plan. It gives the predictions for some examples, and the counting threshold."""


def add_left_out(plan: Plan, train_and_predict: TrainAndPredict) -> None:
    """Add `left_out_sources` to a finished run's results, if they lack it."""
    folder = plan.folder
    if LEFT_OUT in folder.read_results():
        return
    if plan.devices.workers > 1:
        log.info("Sources are not left out on several workers. Repeat the command on one machine.")
        return
    with folder.locked(), preserve_random_state(), exact_float32():
        results = folder.read_results()
        try:
            with explained_failures():
                results[LEFT_OUT] = _train_folds(plan, results, train_and_predict)
        except UserError as error:
            log.warning("Warning: the run is whole, but its sources cannot be left out. %s", error)
            return
        board_of(plan, appends=True).add_left_out(results)
        folder.write_results(results)
        shutil.rmtree(folder.checkpoints / LEFT_OUT)


def _train_folds(
    plan: Plan, results: dict[str, Any], train_and_predict: TrainAndPredict
) -> dict[str, Any]:
    if not (folds := folds_of(plan)):
        raise UserError("None has images of its own that a model of the others could be scored on.")
    own_steps = results.get("stopped_at", plan.steps)
    steps = own_steps if plan.takes_features else math.ceil(own_steps / len(folds))
    log.info(
        "The model is trained, and ready in %s. To learn what to expect somewhere new, %s of %s "
        "will each leave some sources out. To skip that, add --noleave_out_sources.",
        plan.folder.path,
        counted(len(folds), "more run"),
        counted(steps, "step"),
    )
    found: dict[str, Prediction] = {}
    thresholds: dict[str, float] = {}
    for number, fold in enumerate(folds, start=1):
        log.info("Leaving out %s (%s of %s).", shortlist(fold.domains), number, len(folds))
        place = plan.folder.checkpoints / LEFT_OUT / f"steps_{steps}_fold_{number}_of_{len(folds)}"
        place.mkdir(parents=True, exist_ok=True)
        with silence():
            said, threshold = train_and_predict(_plan_of(fold, plan, steps, place), fold.scored)
        found |= said
        thresholds |= dict.fromkeys(fold.domains, threshold)
    stored = store_left_out(plan, found, results["metric"], thresholds) | {"steps": steps}
    return stored | {"thresholds": thresholds} if plan.config.detector else stored


def _plan_of(fold: Fold, plan: Plan, steps: int, place: Path) -> Plan:
    """Make the plan of a run that never met the fold's domains. It keeps the run's classes."""
    config = plan.config.replace(
        steps=steps,
        decay_every=math.ceil(plan.config.decay_every * steps / plan.steps),
        log_pictures=False,
    )
    of_data = {
        "source_domains": domains_of(fold.train),
        **plan.task.recorded(config, fold.train),
        **recorded_imagery(plan.dataset, fold.train, plan.facts, config.side_csv),
    }
    parts = {"train": fold.train, "val": fold.val} if fold.val else {"train": fold.train}
    return replace(
        plan,
        config=config,
        recorded=plan.recorded.model_copy(update=of_data),
        splits=replace(plan.splits, parts=parts),
        steps=steps,
        folder=RunFolder(place),
    )


@contextmanager
def silence() -> Iterator[None]:
    """Hold back notes and warnings that would repeat those of the run, or pass for them."""
    logger = logging.getLogger("dg_keras")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


class PartLoader:
    """Loads a fold's batches through `load`, the loader of the run's `whole` training split.

    A loader of its own would miss some cached maps, whose names depend on the fullest image.
    """

    def __init__(self, load: Loader, whole: Sequence[Example], part: Sequence[Example]) -> None:
        kept = set(part)
        self._load, self.own_threads = load, getattr(load, "own_threads", None)
        self._positions = [at for at, example in enumerate(whole) if example in kept]

    def __call__(self, positions: Tensor, seeds: Tensor) -> Batch:
        return self._load(tf.gather(tf.constant(self._positions, tf.int64), positions), seeds)
