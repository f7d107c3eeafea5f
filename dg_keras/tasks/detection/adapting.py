"""Adapting a detector: its counting threshold and, given boxes, its head."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dg_keras.data.dataset import Example
from dg_keras.data.model_output import Prediction
from dg_keras.errors import DIVERGED, UserError
from dg_keras.metrics.counting import THRESHOLDS
from dg_keras.metrics.detection_f1 import DETECTION_ACCURACY, DETECTION_F1, leading_metric
from dg_keras.tasks.adapting import FEWEST_LABELLED, OLD_MODEL, Change, Site, Supply
from dg_keras.tasks.detection.head_tuning import HeadTuner, head_variables
from dg_keras.tasks.detection.shrunk_photos import shrunk_photos
from dg_keras.tasks.detection.site_threshold import ThresholdFit
from dg_keras.tasks.detection.task import Detection
from dg_keras.tasks.evidence import Evidence, Score
from dg_keras.tasks.serving import Predictor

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
