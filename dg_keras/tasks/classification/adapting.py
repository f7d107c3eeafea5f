"""Adapting a classifier: only its class layer changes, however it was trained."""

from collections.abc import Sequence
from itertools import compress

import numpy as np
import tensorflow as tf
from scipy import special

from dg_keras.data.dataset import Example
from dg_keras.errors import counted
from dg_keras.metrics.classes import by_class
from dg_keras.pipeline.inference_batches import image_batches
from dg_keras.pipeline.training_batches import Inputs
from dg_keras.progress import progress_bar
from dg_keras.tasks.adapting import OLD_MODEL, Change, Site, Supply
from dg_keras.tasks.classification.refitting import FEWEST_UNLABELLED, ClassLayer, Refitter, Rows
from dg_keras.tasks.evidence import Evidence, Score
from dg_keras.tasks.serving import Predictor

SHEET_COLUMN = "label"
MOST_UNLABELLED = 5000
REPLAYED = 300
FOLDS = 5
NEW_MODEL = "a refitted class layer"
SPREAD_MODEL = "a class layer refitted to all the images"
UNLABELLED = "Without labels, nothing can show whether a refit is better here, and some are worse."


def adapt(
    predictor: Predictor, site: Site, replayed: Sequence[Example], supply: Supply, seed: int
) -> Change:
    everything = [*site.labelled, *site.unlabelled]
    layer = predictor.network.class_layer
    features, classes = rows_of(predictor, [*everything, *replayed], supply)
    size = len(everything)
    old, sources = ClassLayer(*layer.get_weights()), Rows(features[size:], classes[size:])
    rows = Rows(features[:size], classes[:size])
    new, change = refitted(old, site, rows, sources, predictor.classes, seed)
    layer.set_weights(new)
    return change


def refitted(
    old: ClassLayer, site: Site, rows: Rows, replayed: Rows, names: Sequence[str], seed: int
) -> tuple[ClassLayer, Change]:
    """The layer to keep. `rows` are of the site's labelled images, then of its others."""
    refitters, change, count = {}, Change(), len(site.labelled)
    if site.labelled:
        refitters[NEW_MODEL] = Refitter(old, rows.features[:count], replayed, spreads=False)
    else:
        change.notes.append(UNLABELLED)
    if len(site.unlabelled) >= FEWEST_UNLABELLED:
        refitters[SPREAD_MODEL] = Refitter(old, rows.features, replayed, spreads=True)
    elif site.unlabelled:
        change.notes.insert(0, _too_few(site))
    if site.can_test(site.tested):
        logits = {OLD_MODEL: old.logits(rows.features[:count])}
        folds = site.folds_of(site.labelled, FOLDS, seed)
        logits |= {model: _held_out(each, rows, folds) for model, each in refitters.items()}
        _judge(logits, rows.classes[:count], site, names, change)
    if change.kept != OLD_MODEL:
        return refitters[change.kept].fitted(rows.classes), change
    if SPREAD_MODEL in refitters:
        layers = old, refitters[SPREAD_MODEL].fitted(rows.classes)
        before, after = (layer.logits(rows.features[count:]).argmax(axis=1) for layer in layers)
        change.disputed = list(compress(site.unlabelled, before != after))
    return old, change


def _held_out(refitter: Refitter, rows: Rows, folds: Sequence[np.ndarray]) -> np.ndarray:
    """Each labelled image's logits, from a layer that was not shown its label."""
    logits = np.zeros((sum(map(len, folds)), len(refitter.old.bias)))
    for held in folds:
        shown = rows.classes.copy()
        shown[held] = -1
        logits[held] = refitter.fitted(shown).logits(rows.features[held])
    return logits


def _judge(
    logits: dict[str, np.ndarray],
    truth: np.ndarray,
    site: Site,
    names: Sequence[str],
    change: Change,
) -> None:
    """Fill in `change`: the most accurate model with enough evidence is kept."""
    tested = np.flatnonzero([example not in site.learnt for example in site.labelled])
    truth, groups = truth[tested], site.groups_of(site.tested)
    answers = {model: own[tested].argmax(axis=1) for model, own in logits.items()}
    scores = {model: _scores(own, truth) for model, own in answers.items()}
    for model, own in scores.items():
        change.cross_validation[model] = {name: score.value for name, score in own.items()}
        change.cross_validation[model]["log_loss"] = _loss(logits[model][tested], truth)
        if model != OLD_MODEL:
            change.evidence[model] = Evidence.of(
                "accuracy", scores[OLD_MODEL], own, groups, rough=["mean_recall"]
            )
    proven = [model for model, found in change.evidence.items() if found.suffices]
    change.kept = max(proven, key=lambda model: scores[model]["accuracy"].value, default=OLD_MODEL)
    said = answers[change.kept]
    parts = truth, said, truth[said == truth]
    change.classes = by_class(*([names[at] for at in part] for part in parts))


def rows_of(predictor: Predictor, examples: Sequence[Example], supply: Supply) -> Rows:
    """What the class layer sees of each, and its class."""
    ids = {name: at for at, name in enumerate(predictor.classes)}
    classes = [-1 if example.label is None else ids[example.label] for example in examples]
    return Rows(_features(predictor, supply.inputs(examples)), np.array(classes))


def _features(predictor: Predictor, inputs: Inputs) -> np.ndarray:
    if isinstance(inputs, np.ndarray):
        return np.asarray(predictor.network.features(inputs))
    size, step = predictor.image_size, predictor.batch_size
    signature = [tf.TensorSpec((None, size, size, 3))]
    encode = tf.function(
        lambda pixels: predictor.network.features(pixels), signature, autograph=False
    )
    batches = image_batches(inputs, predictor.fit, size, step)
    shown = progress_bar("Computing features", "batch", batches, total=-(-len(inputs) // step))
    return np.concatenate([encode(pixels).numpy() for pixels, _ in shown])


def _scores(answers: np.ndarray, truth: np.ndarray) -> dict[str, Score]:
    """Mean recall falls if accuracy is bought by giving up a rare class."""
    right, weights = answers == truth, 1 / np.bincount(truth)[truth]
    return {"accuracy": Score.mean_of(right), "mean_recall": Score(right * weights, weights)}


def _loss(logits: np.ndarray, truth: np.ndarray) -> float:
    return float(-special.log_softmax(logits, axis=1)[np.arange(len(truth)), truth].mean())


def _too_few(site: Site) -> str:
    return (
        f"Nothing was learnt from the {counted(len(site.unlabelled), 'image')} without labels: "
        f"that takes at least {FEWEST_UNLABELLED}."
    )
