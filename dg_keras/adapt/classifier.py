"""Adapting a classifier: only its class layer changes, however it was trained.

The layer is fitted by cross-entropy, with a pull towards its old weights. It learns the site's
shares of the classes, so it suits only that site. Images without labels may take their neighbours'
classes. That helps at some sites and harms at others, so it too is kept only if labels bear it out.
"""

import math
from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from scipy import sparse, special

from dg_keras.adapt.evidence import OLD_MODEL, Change, Evidence, PooledScore
from dg_keras.adapt.site_data import Site
from dg_keras.cache.feeder import Feeder
from dg_keras.data.dataset import Example
from dg_keras.metrics.scoring import by_class
from dg_keras.pipeline.inference_batches import image_batches
from dg_keras.predict.model import Model
from dg_keras.predict.predictor import Predictor
from dg_keras.progress import progress_bar
from dg_keras.tasks.softmax import fit_softmax

NEW_MODEL = "a refitted class layer"
SPREAD_MODEL = "a class layer refitted to all the images"
FEWEST_UNLABELLED = 50  # With fewer, one wrong neighbour costs more than the others gain.
MOST_UNLABELLED = 5000
REPLAYED, FOLDS, ITERATIONS = 300, 5, 50
LENGTH = 10.0  # The RMS length that features are scaled to, so that one `PULL` suits all.
PULL = 0.01  # The weight of the penalty on leaving the old weights.
LABELLED_WEIGHT = 0.02
"""The weight of each labelled image. The unlabelled weigh 1 in all, and so do the replayed."""
MOST_NEIGHBOURS = 10
IMAGES_PER_NEIGHBOUR = 20  # In a small site, a tenth neighbour would be of another class.
OWN_WEIGHT = 0.3  # The weight of the model's own answer, beside the neighbours'.
SPREADING_ROUNDS = 3  # With more, a class can swallow the one beside it.


class ClassLayer(NamedTuple):
    kernel: np.ndarray
    bias: np.ndarray

    def logits(self, features: np.ndarray) -> np.ndarray:
        return features @ self.kernel + self.bias


class FeatureRows(NamedTuple):
    """The class layer's inputs for some images, and their class ids: -1 where there is no label."""

    features: np.ndarray
    classes: np.ndarray


def refit(
    model: Model, feeder: Feeder, site: Site, replayed: Sequence[Example], seed: int
) -> Change:
    """Refit the model's class layer in place, if cross-validation shows a gain."""
    layer = model.predictor.network.class_layer
    size = len(site.labelled) + len(site.unlabelled)
    everything = [*site.labelled, *site.unlabelled, *replayed]
    features, classes = feature_rows(model.predictor, feeder, everything)
    own = FeatureRows(features[:size], classes[:size])
    sources = FeatureRows(features[size:], classes[size:])
    old = ClassLayer(*layer.get_weights())
    new, change = refitted(old, site, own, sources, model.classes, seed)
    layer.set_weights(new)
    return change


def feature_rows(predictor: Predictor, feeder: Feeder, examples: Sequence[Example]) -> FeatureRows:
    ids = {name: at for at, name in enumerate(predictor.classes)}
    classes = np.array([ids[example.label] if example.label else -1 for example in examples])
    network, inputs = predictor.network, feeder.inputs(examples)
    if isinstance(inputs, np.ndarray):
        return FeatureRows(np.asarray(network.features(inputs)), classes)
    size, step = predictor.image_size, predictor.batch_size
    signature = [tf.TensorSpec((None, size, size, 3))]
    encode = tf.function(lambda pixels: network.features(pixels), signature, autograph=False)
    batches = image_batches(inputs, predictor.fit, size, step)
    shown = progress_bar(
        "Computing features", "batch", batches, total=math.ceil(len(inputs) / step)
    )
    return FeatureRows(np.concatenate([encode(pixels).numpy() for pixels, _ in shown]), classes)


def refitted(
    old: ClassLayer,
    site: Site,
    rows: FeatureRows,
    replayed: FeatureRows,
    names: Sequence[str],
    seed: int,
) -> tuple[ClassLayer, Change]:
    """Choose the layer to keep. `rows` are of the site's labelled images, then of its others."""
    refitters, notes, count = {}, [], len(site.labelled)
    if site.labelled:
        refitters[NEW_MODEL] = Refitter(old, rows.features[:count], replayed, spreads=False)
    if len(site.unlabelled) >= FEWEST_UNLABELLED:
        refitters[SPREAD_MODEL] = Refitter(old, rows.features, replayed, spreads=True)
    elif site.unlabelled:
        notes.append(f"The unlabelled images are unused: that takes at least {FEWEST_UNLABELLED}.")
    if not site.labelled:
        notes.append("Without labels, nothing can show that a refit is better, and some are worse.")
    change = Change(notes=notes)
    if site.can_test(site.tested):
        logits = {OLD_MODEL: old.logits(rows.features[:count])}
        folds = site.folds_of(site.labelled, FOLDS, seed)
        logits |= {name: each.held_out_logits(rows, folds) for name, each in refitters.items()}
        _choose(change, logits, rows.classes, site, names)
    if change.kept != OLD_MODEL:
        return refitters[change.kept].fitted(rows.classes), change
    if SPREAD_MODEL in refitters:
        new, others = refitters[SPREAD_MODEL].fitted(rows.classes), rows.features[count:]
        differs = old.logits(others).argmax(axis=1) != new.logits(others).argmax(axis=1)
        change.disputed = list(compress(site.unlabelled, differs))
    return old, change


def _choose(
    change: Change, logits: dict[str, Any], classes: np.ndarray, site: Site, names: Sequence[str]
) -> None:
    """Fill in `change` from held-out logits: the most accurate model with enough evidence stays."""
    tested = np.flatnonzero([example not in site.trained_on for example in site.labelled])
    truth, groups, scores = classes[tested], site.groups_of(site.tested), {}
    weights = 1 / np.bincount(truth)[truth]
    for model, own in logits.items():
        right = own[tested].argmax(axis=1) == truth
        scores[model] = {
            "accuracy": PooledScore.mean_of(right),
            # It falls if accuracy is bought by giving up a rare class.
            "mean_recall": PooledScore(right * weights, weights),
        }
        change.cross_validation[model] = {name: each.value for name, each in scores[model].items()}
        loss = -special.log_softmax(own, axis=1)[tested, truth].mean()
        change.cross_validation[model]["log_loss"] = float(loss)
        if model != OLD_MODEL:
            change.evidence[model] = Evidence.of(
                "accuracy", scores[OLD_MODEL], scores[model], groups, noisy_scores=["mean_recall"]
            )
    proven = [model for model, evidence in change.evidence.items() if evidence.suffices]
    change.kept = max(proven, key=lambda model: scores[model]["accuracy"].value, default=OLD_MODEL)
    said = logits[change.kept][tested].argmax(axis=1)
    named = np.array(list(names), object)
    change.classes = by_class(*(named[ids].tolist() for ids in (truth, said, said[said == truth])))


class Refitter:
    """Fits the least change of a class layer to one site's features, for any of their labels.

    If it `spreads`, images without labels take their neighbours' classes, and count too.
    """

    def __init__(
        self, old: ClassLayer, features: np.ndarray, replayed: FeatureRows, *, spreads: bool
    ) -> None:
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
        """Fit a layer to the site's `known` class ids. Any beyond its features are ignored."""
        known = known[: self.size]
        classes, weights = known, LABELLED_WEIGHT * (known >= 0)
        if self.graph is not None:
            classes = spread(self.graph, special.softmax(self.old_logits[: self.size], 1), known)
            weights = weights + 1 / self.size
        count = len(self.replayed.classes)
        weights = np.concatenate([weights, np.full(count, 1 / max(count, 1))])
        classes, used = np.concatenate([classes, self.replayed.classes]), weights > 0
        change = fit_softmax(
            self.rows[used],
            classes[used],
            self.old_logits[used],
            PULL,
            weights=weights[used],
            iterations=ITERATIONS,
            tolerance=1e-7,
        )
        kernel = change[:-1] * self.scale
        bias = change[-1] - self.centre @ kernel
        return ClassLayer(self.old.kernel + kernel, self.old.bias + bias)

    def held_out_logits(self, rows: FeatureRows, folds: Sequence[np.ndarray]) -> np.ndarray:
        """Give each labelled image's logits from a layer that was not shown its label."""
        logits = np.zeros((sum(map(len, folds)), len(self.old.bias)))
        for fold in folds:
            shown = rows.classes.copy()
            shown[fold] = -1
            logits[fold] = self.fitted(shown).logits(rows.features[fold])
        return logits


def neighbour_graph(features: np.ndarray) -> sparse.csr_array:
    """Link nearest neighbours both ways, by the cube of the cosine, so a far one says little."""
    size = len(features)
    count = min(MOST_NEIGHBOURS, size // IMAGES_PER_NEIGHBOUR)
    if not count:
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
    """Give each image a class id, by propagating `known` ids and the model's answers along links.

    Nothing here evens out the classes, which is what harms a site that has only some of them.
    """
    labelled = known >= 0
    truths = np.eye(probabilities.shape[1])[known[labelled]]
    beliefs = probabilities.copy()
    for _ in range(SPREADING_ROUNDS):
        beliefs[labelled] = truths
        beliefs = OWN_WEIGHT * probabilities + graph @ beliefs
        beliefs /= beliefs.sum(axis=1, keepdims=True)
    return np.where(labelled, known, beliefs.argmax(axis=1))
