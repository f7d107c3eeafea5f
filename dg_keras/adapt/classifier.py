"""Adapting a classifier: only its class layer changes, however it was trained."""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from scipy import optimize, sparse, special

from dg_keras.adapt.evidence import OLD_MODEL, Change, Evidence, Score, Site, Supply
from dg_keras.data.dataset import Example
from dg_keras.errors import counted
from dg_keras.metrics.scoring import by_class
from dg_keras.pipeline.inference_batches import image_batches
from dg_keras.pipeline.training_batches import Inputs
from dg_keras.predict.predictor import Predictor
from dg_keras.progress import progress_bar

# SEAM Labels for a site's images, from what a classifier says of each one's nearest neighbours.


MOST_NEIGHBOURS = 10
IMAGES_PER_NEIGHBOUR = 20
"""In a small site, a tenth neighbour would be of another class."""
OWN_WEIGHT = 0.3
ROUNDS = 3
"""With more, a class can swallow the one beside it."""


def neighbour_graph(features: np.ndarray) -> sparse.csr_array:
    """Symmetric. A link's weight is the cube of the cosine, so that a far neighbour says little."""
    size = len(features)
    if not (count := min(MOST_NEIGHBOURS, size // IMAGES_PER_NEIGHBOUR)):
        return sparse.csr_array((size, size))
    unit = features / np.maximum(np.linalg.norm(features, axis=1, keepdims=True), 1e-12)
    cosines = unit @ unit.T
    np.fill_diagonal(cosines, -1)
    nearest = np.argpartition(cosines, -count, axis=1)[:, -count:]
    weights = np.maximum(np.take_along_axis(cosines, nearest, axis=1), 0) ** 3
    starts = count * np.arange(size + 1)
    links = sparse.csr_array((weights.ravel(), nearest.ravel(), starts), (size, size))
    return (links + links.T) / 2


def spread(graph: sparse.csr_array, probabilities: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Each image's class id. `known` has that of a labelled image, and -1 for the others.

    Nothing here evens out the classes, which is what harms a site that has only some of them.
    """
    labelled = known >= 0
    truths = np.eye(probabilities.shape[1])[known[labelled]]
    beliefs = probabilities.copy()
    for _ in range(ROUNDS):
        beliefs[labelled] = truths
        beliefs = OWN_WEIGHT * probabilities + graph @ beliefs
        beliefs /= beliefs.sum(axis=1, keepdims=True)
    return np.where(labelled, known, beliefs.argmax(axis=1))


# SEAM A class layer refitted to a site, on arrays of the features that it sees.


FEWEST_UNLABELLED = 50
"""With fewer, one wrong neighbour costs more than the others gain."""
LENGTH = 10.0
"""Features are brought to this RMS length, so that one `PULL` suits every network."""
PULL = 0.01
"""Of the weights towards the old ones."""
LABELLED_WEIGHT = 0.02
"""Of each labelled image. The unlabelled weigh 1 in all."""
REPLAYED_WEIGHT = 1.0
ITERATIONS = 50


class ClassLayer(NamedTuple):
    kernel: np.ndarray
    bias: np.ndarray

    def logits(self, features: np.ndarray) -> np.ndarray:
        return features @ self.kernel + self.bias


class Rows(NamedTuple):
    features: np.ndarray
    classes: np.ndarray
    """Ids; -1 where there is no label."""


class Refitter:
    """For one site's features, whichever of their labels are shown to it."""

    def __init__(
        self, old: ClassLayer, features: np.ndarray, replayed: Rows, *, spreads: bool
    ) -> None:
        """If it `spreads`, images without labels take their neighbours' classes, and count too."""
        self.old, self.replayed, self.size = old, replayed, len(features)
        rows = np.concatenate([features, replayed.features]).astype(np.float32)
        self.old_logits = old.logits(rows)
        # Never the site's own mean, which is a class's if the site holds only one.
        self.centre = replayed.features.sum(axis=0) / max(len(replayed.features), 1)
        rows -= self.centre
        self.scale = LENGTH / (float(np.sqrt(np.square(rows).sum(axis=1).mean())) or LENGTH)
        self.rows = np.column_stack([rows * self.scale, np.ones(len(rows), np.float32)])
        self.graph = neighbour_graph(self.rows[: self.size, :-1]) if spreads else None

    def fitted(self, known: np.ndarray) -> ClassLayer:
        """`known` has each of the site's class ids, or -1. Any beyond its features are ignored."""
        known = known[: self.size]
        classes, weights = known, LABELLED_WEIGHT * (known >= 0)
        if self.graph is not None:
            classes = spread(self.graph, special.softmax(self.old_logits[: self.size], 1), known)
            weights = weights + 1 / self.size
        count = len(self.replayed.classes)
        weights = np.concatenate([weights, np.full(count, REPLAYED_WEIGHT / max(count, 1))])
        classes, used = np.concatenate([classes, self.replayed.classes]), weights > 0
        change = _least_change(self.rows[used], self.old_logits[used], classes[used], weights[used])
        kernel = change[:-1] * self.scale
        return ClassLayer(
            self.old.kernel + kernel, self.old.bias + change[-1] - self.centre @ kernel
        )


def _least_change(
    rows: np.ndarray, logits: np.ndarray, classes: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """The D that minimises the weighted cross-entropy of `logits + rows @ D`, + PULL·‖D‖²/2."""
    shape, picked = (rows.shape[1], logits.shape[1]), (np.arange(len(rows)), classes)
    weights = weights.astype(np.float32)

    def loss_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        logs = special.log_softmax(logits + rows @ flat.reshape(shape).astype(np.float32), axis=1)
        errors = np.exp(logs)
        errors[picked] -= 1
        gradient = (rows.T @ (weights[:, None] * errors)).ravel() + PULL * flat
        return PULL * flat @ flat / 2 - float(weights @ logs[picked]), gradient

    start, options = np.zeros(np.prod(shape)), {"maxiter": ITERATIONS}
    found = optimize.minimize(loss_and_gradient, start, (), "L-BFGS-B", True, options=options)
    return found.x.reshape(shape).astype(np.float32)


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
