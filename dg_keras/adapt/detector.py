"""Adapting a detector: its counting threshold and, given boxes or points, its head.

Counts alone cannot change detection accuracy, whose threshold is fixed. A new head's threshold is
fitted to held-out predictions, since those on its own training images would mislead it. Both are
fitted at the scale that `site_scale` has settled.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from dg_keras.adapt.evidence import FEWEST_LABELLED, OLD_MODEL, Change, Evidence, PooledScore
from dg_keras.adapt.site_data import Site
from dg_keras.adapt.site_scale import at_training_scale
from dg_keras.adapt.threshold import THRESHOLD_FOLDS, ThresholdFit, agreement, lowest_threshold
from dg_keras.backend.allocator import keeping_freed_memory
from dg_keras.cache.feeder import Feeder
from dg_keras.cache.maps import MapLoader
from dg_keras.data.dataset import Example
from dg_keras.data.io.image_facts import facts_of
from dg_keras.data.prediction import Prediction
from dg_keras.errors import DIVERGED, Diverged
from dg_keras.metrics.detection import DETECTION_ACCURACY, DETECTION_F1, leading_metric
from dg_keras.networks.detection.fcos import FCOS
from dg_keras.networks.layer_hooks import learning_norms
from dg_keras.networks.network import Network
from dg_keras.pipeline.inference_batches import raising_errors
from dg_keras.predict.model import Model, in_tiles
from dg_keras.predict.scaler import Scaler
from dg_keras.progress import progress_bar
from dg_keras.tensors import Batch

NEW_THRESHOLD = "a refitted threshold"
NEW_HEAD, NEW_BOTH = "a refitted head", "a refitted head and threshold"
NEW_HEADS = (NEW_HEAD, NEW_BOTH)
MOST_UNLABELLED, REPLAYED = 32, 24
HEAD_FOLDS = 3
SITE_BATCH, REPLAYED_BATCH, PASSES = 2, 1, 10
STEP_LIMITS = (40, 300)
RATE_LIMITS = (1e-4, 1e-3)  # The bounds on the learning rate, which is half the run's own.
CLIP_NORM = 10.0
Predictions = dict[Example, Prediction]


class HeldOutScores(NamedTuple):
    """A candidate model's scores on images that it was not fitted to."""

    scores: dict[str, PooledScore]
    summary: dict[str, float]
    classes: dict[str, Any]


def refit(
    model: Model, feeder: Feeder, site: Site, replayed: Sequence[Example], seed: int
) -> Change:
    """Refit the model's threshold, its head or both in place, if cross-validation shows a gain."""
    predictor, change = model.predictor, Change()
    if not site.can_test(site.tested):
        return change
    trial = CrossValidation(model, feeder, site, seed)
    said = trial.predict(site.labelled)
    candidates = trial.score(said, OLD_MODEL, NEW_THRESHOLD)
    if site.can_test(trial.tested_boxed) and head_variables(predictor.network):
        pieces = at_training_scale(model, site, trial.boxed, seed, said)
        tuner = HeadTuner(model, feeder, trial.boxed, replayed, pieces)
        try:
            held_out = trial.held_out_predictions(tuner)
            heads = trial.score(held_out, NEW_HEAD, NEW_BOTH)
            if trial.choose(candidates | heads)[0] in NEW_HEADS:
                tuner.tune(trial.boxed, seed, "Refitting the head")
                said = held_out
            candidates |= heads
        except Diverged as error:
            tuner.restore()
            change.notes.append(f"The head is as it was. {error}")
    else:
        change.notes.append(
            "The head is as it was, and so are the boxes and their scores. Refitting it takes "
            f"boxes or points on {FEWEST_LABELLED} images, and a detector with a head that trains."
        )
    change.kept, change.evidence = trial.choose(candidates)
    change.cross_validation = {name: each.summary for name, each in candidates.items()}
    change.classes = candidates[change.kept].classes
    if change.kept in (NEW_THRESHOLD, NEW_BOTH):
        fit = trial.threshold_fit(said)
        change.notes.append(
            f"The counting threshold was {predictor.threshold:g}, and is now {fit.threshold:g}."
        )
        if (fit.excess.sum(axis=0) < 0).all():
            change.notes.append(
                "Even its faintest boxes are fewer than the true counts, so its totals stay too "
                "low. Mark more images, or train on them with --init_from."
            )
        predictor.threshold = predictor.network.score_threshold = fit.threshold
        change.results["counting"] = {"threshold": fit.threshold, "source": "site"}
    return change


class CrossValidation:
    """Scores candidate models on a site's labelled images, and chooses among them."""

    def __init__(self, model: Model, feeder: Feeder, site: Site, seed: int) -> None:
        self.model, self.feeder, self.site, self.seed = model, feeder, site, seed
        self.task, self.predictor = site.task_of(model), in_tiles(model.predictor, site.tiles)
        self.boxed = [example for example in site.labelled if example not in site.counts]
        self.tested_boxed = [example for example in site.tested if example not in site.counts]
        self.counts = site.true_counts(site.labelled)
        self.lowest = lowest_threshold(self.predictor.network)
        # Where no image has an object, only F1 gives nothing to a head that finds nothing.
        has_objects = any(example.box_labels for example in self.tested_boxed)
        self.metric = leading_metric(self.tested_boxed) if has_objects else DETECTION_F1

    def predict(self, examples: Sequence[Example]) -> Predictions:
        """Predict every box that any candidate threshold would count."""
        predictor = self.predictor.counting_above(min(self.lowest, self.predictor.threshold))
        inputs = self.feeder.inputs(examples)
        if not self.site.scales:
            return dict(zip(examples, predictor.predict(inputs), strict=True))
        named = {str(at): image for at, image in enumerate(inputs)}
        known = {str(at): self.site.scales[example] for at, example in enumerate(examples)}
        attempts = Scaler(predictor, self.model.training_scale).attempts(named, known=known)
        return dict(zip(examples, raising_errors(attempts), strict=True))

    def held_out_predictions(self, tuner: "HeadTuner") -> Predictions:
        """Predict each image with a head that never saw it. Then restore the old head."""
        site = self.site
        said: Predictions = {}
        parts = site.folds_of(self.boxed, HEAD_FOLDS, self.seed)
        folds = [[self.boxed[at] for at in part] for part in parts]
        # An image with a count alone goes with its group, if any.
        homes = {site.related.get(example, example): fold for fold in folds for example in fold}
        for at, example in enumerate(site.counts):
            homes.get(site.related.get(example, example), folds[at % HEAD_FOLDS]).append(example)
        for number, fold in enumerate(folds, start=1):
            title = f"Trying a head, {number} of {HEAD_FOLDS}"
            tuner.tune(set(self.boxed) - set(fold), self.seed, title)
            said |= self.predict(fold)
        tuner.restore()
        return said

    def threshold_fit(self, said: Predictions) -> ThresholdFit:
        predictions = [said[example] for example in self.site.labelled]
        return ThresholdFit(predictions, self.counts, self.predictor.threshold, self.lowest)

    def score(self, said: Predictions, at_old: str, at_new: str) -> dict[str, HeldOutScores]:
        """Score two candidates, by these names: at the old threshold, and at a refitted one."""
        site, predictor, of_boxes, classes = self.site, self.predictor, {}, {}
        if boxed := self.tested_boxed:
            answers = [said[example] for example in boxed]
            judged = self.task.judge(
                boxed,
                answers,
                predictor.classes,
                with_ap=False,
                count_threshold=predictor.threshold,
            )
            assert judged.boxes is not None
            classes = dict(judged.classes or {})
            true, predicted, hits = judged.boxes.T
            if self.metric == DETECTION_ACCURACY:
                of_boxes[DETECTION_ACCURACY] = PooledScore.mean_of(judged.values)
            of_boxes[DETECTION_F1] = PooledScore(2 * hits, true + predicted)
        tested = [example not in site.trained_on for example in site.labelled]

        def with_counts(errors: np.ndarray) -> HeldOutScores:
            of_counts = {
                "counting": agreement(self.counts[tested], errors),
                "mean_count_error": PooledScore.mean_of(-np.abs(errors)),
            }
            summary = {name: score.value for name, score in of_boxes.items()}
            summary.update(count_mae=float(np.abs(errors).mean()), count_bias=float(errors.mean()))
            return HeldOutScores(of_boxes | of_counts, summary, classes)

        fit = self.threshold_fit(said)
        errors = fit.held_out_errors(site.folds_of(site.labelled, THRESHOLD_FOLDS, self.seed))
        return {at_old: with_counts(fit.excess[tested, 0]), at_new: with_counts(errors[tested])}

    def choose(self, candidates: dict[str, HeldOutScores]) -> tuple[str, dict[str, Evidence]]:
        """Name the candidate to keep, and give the evidence for each.

        A threshold must count better. A head must find objects better, and count no worse. Of
        those that do, a new head comes first, and then the best counts.
        """
        old, evidence = candidates[OLD_MODEL].scores, {}
        for name, new in candidates.items():
            if name in NEW_HEADS:
                groups = self.site.groups_of(self.tested_boxed)
                evidence[name] = Evidence.of(self.metric, old, new.scores, groups)
            elif name == NEW_THRESHOLD:
                groups = self.site.groups_of(self.site.tested)
                evidence[name] = Evidence.of("counting", old, new.scores, groups)

        def rank(name: str) -> tuple[bool, float]:
            return name in NEW_HEADS, -candidates[name].summary["count_mae"]

        proven = [name for name in evidence if evidence[name].suffices]
        return max(proven, key=rank, default=OLD_MODEL), evidence


class HeadTuner:
    """A few steps of training for all of a detector but its backbone, on a site and its sources.

    `pieces` holds what to learn from in place of each site image that cannot serve as it is.
    """

    def __init__(
        self,
        model: Model,
        feeder: Feeder,
        site: Sequence[Example],
        replayed: Sequence[Example],
        pieces: Mapping[Example, Sequence[Example]] | None = None,
    ) -> None:
        self.pieces = pieces or {}
        feeder.facts |= facts_of([piece for own in self.pieces.values() for piece in own])
        self.network = model.predictor.network
        # A few photos must not replace BatchNorm's statistics. Without those, FCOS computes the
        # same in training, only faster.
        self.as_in_training = type(self.network) is FCOS and not learning_norms(self.network)
        self.variables = head_variables(self.network)
        self.old = [variable.numpy() for variable in self.variables]
        self.examples = model.task.epoch(model.config, self._cut([*site, *replayed]), feeder.facts)
        load = feeder.tuning_loader(self.examples)
        self.load = load if isinstance(load, MapLoader) else tf.function(load, autograph=False)
        self.replayed = self._positions(replayed)
        self.rate = float(np.clip(model.config.lr / 2, *RATE_LIMITS))
        self.optimizer = keras.optimizers.Adam(self.rate, epsilon=1e-8, global_clipnorm=CLIP_NORM)
        self.optimizer.build(self.variables)
        self.step = tf.function(self._step, autograph=False)

    @keeping_freed_memory()
    def tune(self, examples: Collection[Example], seed: int, title: str) -> None:
        """Train on some of the site's examples, from the old weights, or raise `Diverged`."""
        self.restore()
        generator, own = np.random.default_rng(seed), self._positions(examples)
        steps = int(np.clip(PASSES * len(own) // SITE_BATCH, *STEP_LIMITS))

        def shuffled(positions: list[int], each: int) -> np.ndarray:
            passes = range(steps * each // len(positions) + 1)
            drawn = np.concatenate([generator.permutation(positions) for _ in passes])
            return drawn[: steps * each].reshape(steps, each)

        batches = shuffled(own, SITE_BATCH)
        if self.replayed:
            batches = np.hstack([batches, shuffled(self.replayed, REPLAYED_BATCH)])
        for step, positions in enumerate(progress_bar(title, "step", batches, delay=1)):
            # Up and down again: Adam's first steps are large, and would undo what was learnt.
            share = (step + 0.5) / steps
            self.optimizer.learning_rate = self.rate * min(share / 0.2, (1 - share) / 0.8)
            seeds = tf.constant(generator.integers(2**32, size=len(positions), dtype=np.uint32))
            self.step({**self.load(tf.constant(positions), seeds), "seeds": seeds})
        if not all(np.isfinite(variable.numpy()).all() for variable in self.variables):
            raise Diverged(f"Its refitted weights {DIVERGED}.")

    def restore(self) -> None:
        for variable, old in zip(self.variables, self.old, strict=True):
            variable.assign(old)
        for state in self.optimizer.variables:
            state.assign(tf.zeros(state.shape, state.dtype))

    def _step(self, batch: Batch) -> None:
        values = [variable.value for variable in self.variables]
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(values)
            loss = tf.reduce_mean(self.network.example_losses(batch, self.as_in_training))
        gradients = tape.gradient(loss, values, unconnected_gradients="zero")
        self.optimizer.apply(gradients, self.variables)

    def _cut(self, examples: Collection[Example]) -> list[Example]:
        return [piece for example in examples for piece in self.pieces.get(example, [example])]

    def _positions(self, examples: Collection[Example]) -> list[int]:
        wanted = set(self._cut(examples))
        return [at for at, example in enumerate(self.examples) if example in wanted]


def head_variables(network: Network) -> list[keras.Variable]:
    """List all that trains, less the backbone, if the detector says which part that is."""
    backbone = getattr(getattr(network, "model", network), "backbone", None)
    fixed = set(map(id, getattr(backbone, "weights", ())))
    return [variable for variable in network.trainable_weights if id(variable) not in fixed]
