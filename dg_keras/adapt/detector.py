"""Adapting a detector: its counting threshold and, given boxes, its head."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from dg_keras.adapt.evidence import (
    FEWEST_LABELLED,
    OLD_MODEL,
    Change,
    Evidence,
    Score,
    Site,
    Supply,
)
from dg_keras.cache.maps import MapLoader
from dg_keras.data.dataset import Example
from dg_keras.data.prediction import Prediction
from dg_keras.errors import DIVERGED, UserError
from dg_keras.metrics.detection import (
    DETECTION_ACCURACY,
    DETECTION_F1,
    THRESHOLDS,
    count_above,
    leading_metric,
)
from dg_keras.networks.network import Network
from dg_keras.predict.predictor import Predictor
from dg_keras.predict.scale import shrunk_photos
from dg_keras.progress import progress_bar
from dg_keras.tasks.detection import Detection
from dg_keras.tensors import Batch

# SEAM A few steps of training for all of a detector but its backbone, on a site and its sources.


SITE_BATCH, REPLAYED_BATCH = 2, 1
PASSES = 10
STEPS = (40, 300)
"""The fewest and the most."""
RATES = (1e-4, 1e-3)
"""Half the run's own learning rate is brought within these."""
CLIP_NORM = 10.0


class HeadTuner:
    """Every `tune` starts again from the weights that the network came with."""

    def __init__(
        self, network: Network, site: Sequence[Example], replayed: Sequence[Example], supply: Supply
    ) -> None:
        self.network, self.variables = network, head_variables(network)
        self.old = [variable.numpy() for variable in self.variables]
        self.examples, load = supply.epoch([*site, *replayed])
        self.load = load if isinstance(load, MapLoader) else tf.function(load, autograph=False)
        self.replayed = self._positions(set(replayed))
        self.rate = float(np.clip(supply.config.lr / 2, *RATES))
        self.optimizer = keras.optimizers.Adam(self.rate, epsilon=1e-8, global_clipnorm=CLIP_NORM)
        self.optimizer.build(self.variables)
        self.step = tf.function(self._step, autograph=False)

    def tune(self, examples: Collection[Example], seed: int, title: str) -> bool:
        """False, with the old weights, if the new ones are not finite."""
        self.restore()
        generator, own = np.random.default_rng(seed), self._positions(set(examples))
        steps = int(np.clip(PASSES * len(own) // SITE_BATCH, *STEPS))
        draws = [(own, SITE_BATCH), *[(self.replayed, REPLAYED_BATCH)] * bool(self.replayed)]
        batches = np.hstack([_in_turn(*draw, steps, generator) for draw in draws])
        for step, positions in enumerate(progress_bar(title, "step", batches, delay=1)):
            # Up and down again: Adam's first steps are large, and would undo what was learnt.
            share = (step + 0.5) / steps
            self.optimizer.learning_rate = self.rate * min(share / 0.2, (1 - share) / 0.8)
            seeds = tf.constant(generator.integers(2**32, size=len(positions), dtype=np.uint32))
            self.step({**self.load(tf.constant(positions), seeds), "seeds": seeds})
        if not (sound := all(np.isfinite(variable.numpy()).all() for variable in self.variables)):
            self.restore()
        return sound

    def restore(self) -> None:
        for variable, old in zip(self.variables, self.old, strict=True):
            variable.assign(old)
        for state in self.optimizer.variables:
            state.assign(tf.zeros(state.shape, state.dtype))

    def _step(self, batch: Batch) -> None:
        values = [variable.value for variable in self.variables]
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(values)
            # Not as in training, since a few photos must not replace BatchNorm's statistics.
            loss = tf.reduce_mean(self.network.example_losses(batch, training=False))
        gradients = tape.gradient(loss, values, unconnected_gradients="zero")
        self.optimizer.apply(gradients, self.variables)

    def _positions(self, examples: set[Example]) -> list[int]:
        return [at for at, example in enumerate(self.examples) if example in examples]


def head_variables(network: Network) -> list[keras.Variable]:
    """All that trains, less the backbone, if the detector says which part that is."""
    backbone = getattr(getattr(network, "model", network), "backbone", None)
    fixed = set(map(id, getattr(backbone, "weights", ())))
    return [variable for variable in network.trainable_weights if id(variable) not in fixed]


def _in_turn(
    positions: list[int], each: int, steps: int, generator: np.random.Generator
) -> np.ndarray:
    """A row for each step, from shuffled passes."""
    passes = [generator.permutation(positions) for _ in range(steps * each // len(positions) + 1)]
    return np.concatenate(passes)[: steps * each].reshape(steps, each)


# SEAM The counting threshold that suits a site, from a few of its images' true counts.


class ThresholdFit:
    """`lowest` is the score below which the detector returns nothing."""

    def __init__(
        self, predictions: Sequence[Prediction], counts: Sequence[float], old: float, lowest: float
    ) -> None:
        self.candidates = np.array([old, *(at for at in THRESHOLDS if at >= lowest)])
        found = [[count_above(each.scores, at) for at in self.candidates] for each in predictions]
        self.excess = np.array(found) - np.array(counts)[:, None]
        """By image and candidate. The first is the old threshold."""

    @property
    def threshold(self) -> float:
        return float(self.candidates[self._best(self.excess)])

    def held_out_errors(self, folds: Sequence[np.ndarray]) -> np.ndarray:
        """Each image's count error, at the threshold that the other folds give."""
        errors = np.zeros(len(self.excess))
        for held in folds:
            errors[held] = self.excess[held, self._best(np.delete(self.excess, held, axis=0))]
        return errors

    def _best(self, excess: np.ndarray) -> int:
        """That which gets the total right, which few images show more steadily than the least
        MAE; of equals, the nearest to the old one."""
        distances = np.abs(self.candidates - self.candidates[0])
        return int(np.lexsort([distances, np.abs(excess.sum(axis=0))])[0])


SHEET_COLUMN = "count"
MOST_UNLABELLED = 0
REPLAYED = 24
HEAD_FOLDS, THRESHOLD_FOLDS = 3, 10
NEW_THRESHOLD = "a refitted threshold"
NEW_HEADS = NEW_HEAD, NEW_BOTH = "a refitted head", "a refitted head and threshold"
COUNTS, MAE = "counting", "mean_count_error"


class Tried(NamedTuple):
    """A model's record on images that it was not fitted to."""

    of_boxes: dict[str, Score]
    classes: dict[str, Any]
    counts: np.ndarray
    errors: np.ndarray
    """For each image, by how much it overcounts."""

    @property
    def of_counts(self) -> dict[str, Score]:
        """Counting nothing has a low error on mostly empty images, but agrees with no count."""
        found = self.counts + self.errors
        agreement = Score(2 * np.minimum(found, self.counts), found + self.counts)
        return {COUNTS: agreement, MAE: Score.mean_of(-np.abs(self.errors))}

    @property
    def shown(self) -> dict[str, float]:
        return {
            **{name: score.value for name, score in self.of_boxes.items()},
            "count_mae": float(np.abs(self.errors).mean()),
            "count_bias": float(self.errors.mean()),
        }


def adapt(
    predictor: Predictor, site: Site, replayed: Sequence[Example], supply: Supply, seed: int
) -> Change:
    counted = {example.name: example.source for example in site.counts}
    if faults := shrunk_photos(predictor, supply.config, supply.recorded, counted):
        raise UserError(
            f"{next(iter(faults.values()))} adapt takes no --scale, so first cut or resize the "
            "photos to the size of the training images."
        )
    change = Change()
    if not site.can_test(site.tested):
        return change
    trial = _Trial(predictor, site, supply, seed)
    said = trial.predict(site.labelled)
    tried = trial.tried(said, OLD_MODEL, NEW_THRESHOLD)
    if not site.can_test(trial.tested_boxed) or not head_variables(predictor.network):
        change.notes.append(
            "The head is as it was, and so are the boxes and their scores. Refitting it takes "
            f"boxes on {FEWEST_LABELLED} images, and a detector with a head that trains."
        )
    else:
        tuner = HeadTuner(predictor.network, trial.boxed, replayed, supply)
        held_out = trial.held_out_predictions(tuner)
        tuner.restore()
        with_heads = tried | (trial.tried(held_out, *NEW_HEADS) if held_out else {})
        wanted = choose(with_heads, evidence_for(with_heads, site)) in NEW_HEADS
        if not held_out or (wanted and not tuner.tune(trial.boxed, seed, "Refitting the head")):
            change.notes.append(f"The head is as it was: its refitted weights {DIVERGED}.")
        else:
            tried, said = with_heads, held_out if wanted else said
    change.cross_validation = {model: record.shown for model, record in tried.items()}
    change.evidence = evidence_for(tried, site)
    change.kept = choose(tried, change.evidence)
    change.classes = tried[change.kept].classes
    if change.kept in (NEW_THRESHOLD, NEW_BOTH):
        _set_threshold(predictor, trial.threshold_fit(said), change)
    return change


def evidence_for(tried: dict[str, Tried], site: Site) -> dict[str, Evidence]:
    """A threshold must count better. A head must find objects better, and count no worse."""
    old, boxed = tried[OLD_MODEL], [e for e in site.tested if e not in site.counts]

    def evidence(model: str, score: str, examples: Sequence[Example]) -> Evidence:
        before, after = (each.of_boxes | each.of_counts for each in (old, tried[model]))
        return Evidence.of(score, before, after, site.groups_of(examples))

    found = {NEW_THRESHOLD: evidence(NEW_THRESHOLD, COUNTS, site.tested)}
    for model in NEW_HEADS:
        if model in tried:
            found[model] = evidence(model, _leading(boxed), boxed)
    return found


def choose(tried: dict[str, Tried], evidence: dict[str, Evidence]) -> str:
    """Of the models with enough evidence, a new head comes first, and then the best counts."""
    proven = [model for model in evidence if evidence[model].suffices] or [OLD_MODEL]
    return max(proven, key=lambda model: (model in NEW_HEADS, tried[model].of_counts[MAE].value))


def _leading(boxed: Sequence[Example]) -> str:
    """Where no image has an object, only F1 gives nothing to a head that finds nothing."""
    return leading_metric(boxed) if any(example.box_labels for example in boxed) else DETECTION_F1


def _set_threshold(predictor: Predictor, fit: ThresholdFit, change: Change) -> None:
    change.notes.append(
        f"The counting threshold was {predictor.threshold:g}, and is now {fit.threshold:g}."
    )
    if (fit.excess.sum(axis=0) < 0).all():
        change.notes.append(
            "Even its faintest boxes are fewer than the true counts, so its totals stay too low. "
            "Draw boxes on more images, or train on them with --init_from."
        )
    predictor.threshold = predictor.network.score_threshold = fit.threshold
    change.of_results["counting"] = {"threshold": fit.threshold, "source": "site"}


class _Trial:
    """Scoring models on a site's labelled images."""

    def __init__(self, predictor: Predictor, site: Site, supply: Supply, seed: int) -> None:
        self.predictor, self.supply, self.seed = predictor, supply, seed
        self.site, self.examples = site, site.labelled
        self.is_tested = np.array([example not in site.learnt for example in site.labelled])
        self.boxed = [example for example in site.labelled if example not in site.counts]
        self.tested_boxed = [example for example in self.boxed if example not in site.learnt]
        self.lowest = max(getattr(predictor.network, "min_score", 0.0), min(THRESHOLDS))
        self.counts = [site.counts.get(e, len(e.box_labels)) for e in site.labelled]
        self.folds = site.folds_of(site.labelled, THRESHOLD_FOLDS, seed)

    def predict(self, examples: Sequence[Example]) -> dict[Example, Prediction]:
        """With every box that any candidate threshold would count."""
        lowest = min(self.lowest, self.predictor.threshold)
        found = self.predictor.counting_above(lowest).predict(self.supply.inputs(examples))
        return dict(zip(examples, found, strict=True))

    def threshold_fit(self, said: dict[Example, Prediction]) -> ThresholdFit:
        predictions = [said[example] for example in self.examples]
        return ThresholdFit(predictions, self.counts, self.predictor.threshold, self.lowest)

    def held_out_predictions(self, tuner: HeadTuner) -> dict[Example, Prediction]:
        """Each by a head that never saw its image, which would flatter the scores and mislead
        the threshold. Empty if a head diverged."""
        said: dict[Example, Prediction] = {}
        for number, fold in enumerate(self._head_folds(), start=1):
            title = f"Trying a head, {number} of {HEAD_FOLDS}"
            if not tuner.tune(set(self.boxed) - set(fold), self.seed, title):
                return {}
            said |= self.predict(fold)
        return said

    def tried(
        self, said: dict[Example, Prediction], at_the_old: str, at_its_own: str
    ) -> dict[str, Tried]:
        """Two models, by these names: with the old threshold, and with one fitted to `said`."""
        fit, of_boxes = self.threshold_fit(said), {}
        classes: dict[str, Any] = {}
        if boxed := self.tested_boxed:
            answers, predictor = [said[example] for example in boxed], self.predictor
            judged = Detection().judge(
                boxed, answers, predictor.classes, False, predictor.threshold
            )
            assert judged.boxes is not None
            classes = dict(judged.classes or {})
            true, predicted, hits = judged.boxes.T
            of_boxes = {DETECTION_F1: Score(2 * hits, true + predicted)}
            if _leading(boxed) == DETECTION_ACCURACY:
                of_boxes = {DETECTION_ACCURACY: Score.mean_of(judged.values), **of_boxes}
        errors = {at_the_old: fit.excess[:, 0], at_its_own: fit.held_out_errors(self.folds)}
        counts = np.array(self.counts)[self.is_tested]
        return {
            model: Tried(of_boxes, classes, counts, own[self.is_tested])
            for model, own in errors.items()
        }

    def _head_folds(self) -> list[list[Example]]:
        """Boxed images are dealt evenly. One with a count alone goes with its group, if any."""
        site = self.site
        parts = site.folds_of(self.boxed, HEAD_FOLDS, self.seed)
        folds = [[self.boxed[at] for at in part] for part in parts]
        homes = {site.related.get(example, example): fold for fold in folds for example in fold}
        for at, example in enumerate(site.counts):
            homes.get(site.related.get(example, example), folds[at % HEAD_FOLDS]).append(example)
        return folds
