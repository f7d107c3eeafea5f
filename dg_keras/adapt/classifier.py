"""Adapting a classifier: only its class layer changes, however it was trained.

The layer is fitted by cross-entropy, with a pull towards its old weights. It learns the site's
shares of the classes, so it suits only that site. Images without labels may take their neighbours'
classes, but only beside labels: alone, they harm the hard sites. A class that the run lacks, such
as `other`, gets a further column of the layer.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from scipy import sparse, special

from dg_keras.adapt.evidence import OLD_MODEL, Change, Evidence, PooledScore
from dg_keras.adapt.site_data import Site
from dg_keras.cache.feeder import Feeder
from dg_keras.data.dataset import Example
from dg_keras.errors import counted
from dg_keras.labelling.usefulness import worth_labelling
from dg_keras.metrics.scoring import by_class
from dg_keras.networks.classifier import Classifier
from dg_keras.pipeline.inference_batches import image_batches
from dg_keras.predict.model import Model, predictor_for
from dg_keras.predict.predictor import Predictor
from dg_keras.progress import progress_bar
from dg_keras.tasks.softmax import fit_softmax

WIDER_MODEL = "the old model with further classes"
NEW_MODEL = "a refitted class layer"
SPREAD_MODEL = "a class layer refitted to all the images"
FEWEST_UNLABELLED = 50  # With fewer, one wrong neighbour costs more than the others gain.
MOST_UNLABELLED = 5000
TO_LABEL = 50  # Twenty labels teach nearly as much, but are often too few to show it.
REPLAYED, FOLDS, ITERATIONS = 300, 5, 50
LENGTH = 10.0  # The RMS length that features are scaled to, so that one `PULL` suits all.
PULL = 0.01  # The weight of the penalty on leaving the old weights.
RIGID_PULL = 1e6  # For the classes that are to stay as they are.
LABELLED_WEIGHT, REPLAYED_WEIGHT = 0.05, 0.5
"""The weight of each labelled image, and of the replayed in all. The unlabelled weigh 1 in all."""
MOST_ADDED_ODDS = 0.25
"""How common an added class may be taken to be, beside all the trained ones together.

People collect examples of it. No training image shows it, so it would claim the whole site.
"""
SHARPNESSES = 2 ** np.arange(-5, 3.1, 0.5)
MOST_NEIGHBOURS = 10
IMAGES_PER_NEIGHBOUR = 20  # In a small site, a tenth neighbour would be of another class.
OWN_WEIGHT = 0.3  # The weight of the model's own answer, beside the neighbours'.
SPREADING_ROUNDS = 3  # With more, a class can swallow the one beside it.


class ClassLayer(NamedTuple):
    kernel: np.ndarray
    bias: np.ndarray

    def logits(self, features: np.ndarray) -> np.ndarray:
        return features @ self.kernel + self.bias

    def widened(self, size: int) -> "ClassLayer":
        """Add classes up to `size`. Each is the mean of the others, so it begins with no image."""
        extra = (0, size - len(self.bias))
        return ClassLayer(
            np.pad(self.kernel, ((0, 0), extra), "mean"), np.pad(self.bias, extra, "mean")
        )


class FeatureRows(NamedTuple):
    """The class layer's inputs for some images, and their class ids: -1 where there is no label."""

    features: np.ndarray
    classes: np.ndarray


def refit(
    model: Model, feeder: Feeder, site: Site, replayed: Sequence[Example], seed: int
) -> Change:
    """Refit the model's class layer in place, if cross-validation shows a gain."""
    names = list(dict.fromkeys([*model.classes, *site.added_classes]))
    size = len(site.labelled) + len(site.unlabelled)
    everything = [*site.labelled, *site.unlabelled, *replayed]
    features, classes = feature_rows(model.predictor, feeder, everything, names)
    own = FeatureRows(features[:size], classes[:size])
    sources = FeatureRows(features[size:], classes[size:])
    old = ClassLayer(*model.predictor.network.class_layer.get_weights())
    new, change = refitted(old, site, own, sources, names, seed)
    if len(new.bias) > len(old.bias):
        change.added_classes = names[len(old.bias) :]
        _widen(model, names)
        feeder.attach(model.predictor)
    model.predictor.network.class_layer.set_weights(new)

    others = own.features[len(site.labelled) :]
    uncertainty = 1 - special.softmax(new.logits(others), axis=1).max(axis=1)
    chosen = worth_labelling(others, uncertainty, TO_LABEL, seed)
    change.to_label = [site.unlabelled[at] for at in chosen]
    return change


def _widen(model: Model, classes: list[str]) -> None:
    """Give the model these classes, and an unfitted class layer for them."""
    old, network = model.predictor, model.predictor.network
    wider = Classifier(
        network.encoder,
        len(classes),
        network.hidden,
        network.dropout,
        network.label_smoothing,
        dtype=network.dtype_policy,
    )
    if not wider.built:
        wider.build((None, *old.input_shape))
    for ours, theirs in zip(wider.hidden_layers, network.hidden_layers, strict=True):
        ours.set_weights(theirs.get_weights())
    model.classes = classes
    model.predictor = predictor_for(model.config, wider, classes).computed_by(old.engine)


def feature_rows(
    predictor: Predictor, feeder: Feeder, examples: Sequence[Example], names: Sequence[str]
) -> FeatureRows:
    ids = {name: at for at, name in enumerate(names)}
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
    """Choose the layer to keep.

    `rows` are of the site's labelled images, then of its others. `names` are the old layer's
    classes, then any that it lacks.
    """
    count, change = len(site.labelled), Change()
    if not site.labelled:
        change.notes.append("Without labels, a refit often makes the model worse, so none is made.")
    if not site.can_test(site.tested):
        return old, change
    start, labelled = old.widened(len(names)), rows.features[:count]
    trained, refitters = len(names) - len(site.added_classes), {}
    if len(names) > len(old.bias):
        refitters[WIDER_MODEL] = Refitter(start, labelled, replayed, trained, fixed=len(old.bias))
    refitters[NEW_MODEL] = Refitter(start, labelled, replayed, trained)
    if len(site.unlabelled) >= FEWEST_UNLABELLED:
        refitters[SPREAD_MODEL] = Refitter(start, rows.features, replayed, trained, spreads=True)
    elif site.unlabelled:
        change.notes.append(
            f"The unlabelled images are unused: that takes at least {FEWEST_UNLABELLED}."
        )
    logits = {OLD_MODEL: old.logits(labelled)}
    folds = site.folds_of(site.labelled, FOLDS, seed)
    logits |= {name: each.held_out_logits(rows, folds) for name, each in refitters.items()}
    _choose(change, logits, rows.classes, site, names)
    return old if change.kept == OLD_MODEL else refitters[change.kept].fitted(rows.classes), change


def _choose(
    change: Change, logits: dict[str, Any], classes: np.ndarray, site: Site, names: Sequence[str]
) -> None:
    """Fill in `change` from held-out logits: the best model with enough evidence stays.

    Further classes need only do no harm, since the user asked for them. A refit must then beat the
    model that has them, or their gain would hide its losses on the old classes.
    """
    tested = np.flatnonzero([example not in site.trained_on for example in site.labelled])
    truth, groups = classes[tested], site.groups_of(site.tested)
    logits = {model: own[tested] for model, own in logits.items()}
    old_count = logits[OLD_MODEL].shape[1]
    scores = {model: _scores(own, truth, len(names)) for model, own in logits.items()}
    for model, own in logits.items():
        summary = {name: scores[model][name].value for name in ("accuracy", "mean_recall")}
        if (is_old := truth < old_count).any():
            if not is_old.all():
                summary["old_classes"] = float(np.mean((own.argmax(axis=1) == truth)[is_old]))
            logs = special.log_softmax(own, axis=1)
            summary["log_loss"] = float(-logs[is_old, truth[is_old]].mean())
        change.cross_validation[model] = summary

    unrefitted = filter(scores.__contains__, (WIDER_MODEL, OLD_MODEL))  # The first wins a tie.
    baseline = max(unrefitted, key=lambda own: scores[own]["accuracy"].value)
    for model in filter(scores.__contains__, (NEW_MODEL, SPREAD_MODEL)):
        change.evidence[model] = Evidence.of(
            "brier_score", scores[baseline], scores[model], groups, noisy_scores=["mean_recall"]
        )
    proven = [model for model, evidence in change.evidence.items() if evidence.suffices]
    change.kept = max(proven, key=lambda own: scores[own]["brier_score"].value, default=baseline)
    said = logits[change.kept].argmax(axis=1)
    named = np.array(list(names), object)
    change.classes = by_class(*(named[ids].tolist() for ids in (truth, said, said[said == truth])))
    change.notes += [_note_on(name, change) for name in names[old_count:]]


def _scores(logits: np.ndarray, truth: np.ndarray, class_count: int) -> dict[str, PooledScore]:
    """Score a model's logits, which may lack the last classes.

    The Brier score shows a gain on fewer images than accuracy does. It is taken at the model's best
    temperature, so that merely being more or less sure gains nothing.
    """
    right, weights = logits.argmax(axis=1) == truth, 1 / np.bincount(truth)[truth]

    def squared_errors(sharpness: float) -> np.ndarray:
        errors = np.zeros((len(truth), class_count))
        errors[:, : logits.shape[1]] = special.softmax(sharpness * logits, axis=1)
        errors[np.arange(len(truth)), truth] -= 1
        return np.square(errors).sum(axis=1)

    brier = min(map(squared_errors, SHARPNESSES), key=np.sum)
    return {
        # Rounded, or many answers that were all but certain already could make a gain.
        "brier_score": PooledScore.mean_of(-brier.round(2)),
        "accuracy": PooledScore.mean_of(right),
        # It falls if accuracy is bought by giving up a rare class.
        "mean_recall": PooledScore(right * weights, weights),
    }


def _note_on(name: str, change: Change) -> str:
    """Say how a class that the old model lacks has fared."""
    if change.kept == OLD_MODEL:
        return (
            f"The new run cannot answer {name!r}: in cross-validation, further classes spoilt more "
            "answers than they mended. More labels may settle it."
        )
    own = change.classes.get(name, {"count": 0, "hits": 0, "predicted": 0})
    mistaken = counted(own["predicted"] - own["hits"], "image")
    return (
        f"The new run can also answer {name!r}. In cross-validation it did so for {own['hits']:,} "
        f"of the {own['count']:,} labelled so, and wrongly for {mistaken}."
    )


class Refitter:
    """Fits the least change of a class layer to one site's features, for any of their labels.

    Args:
        trained: how many of the classes, from the first, the run was trained on.
        fixed: how many of them keep their weights.
        spreads: whether images without labels take their neighbours' classes, and count too.
    """

    def __init__(
        self,
        old: ClassLayer,
        features: np.ndarray,
        replayed: FeatureRows,
        trained: int,
        *,
        fixed: int = 0,
        spreads: bool = False,
    ) -> None:
        self.old, self.features, self.replayed, self.trained = old, features, replayed, trained
        self.pulls = np.where(np.arange(len(old.bias)) < fixed, RIGID_PULL, PULL)
        rows = np.concatenate([features, replayed.features]).astype(np.float32)
        self.old_logits = old.logits(rows)
        # Never the site's own mean, which is a class's if the site holds only one.
        self.centre = replayed.features.sum(axis=0) / max(len(replayed.features), 1)
        rows -= self.centre
        self.scale = LENGTH / (float(np.sqrt(np.square(rows).sum(axis=1).mean())) or LENGTH)
        self.rows = np.column_stack([rows * self.scale, np.ones(len(rows), np.float32)])
        # Seen from the sources, all the images of a far site lie in one direction.
        self.graph = neighbour_graph(features - features.mean(axis=0)) if spreads else None

    def fitted(self, known: np.ndarray) -> ClassLayer:
        """Fit a layer to the site's `known` class ids. Any beyond its features are ignored."""
        known = known[: len(self.features)]
        counts = np.bincount(known[known >= 0], minlength=len(self.old.bias))
        most = MOST_ADDED_ODDS * max(counts[: self.trained].sum(), 1)
        discounts = most / np.maximum(counts, most)
        discounts[: self.trained] = 1
        weights = LABELLED_WEIGHT * (known >= 0) * discounts[known]
        layer = self._fit(known, weights, discounts)
        if self.graph is None:
            return layer
        classes = spread(self.graph, special.softmax(layer.logits(self.features), axis=1), known)
        return self._fit(classes, weights + 1 / len(known), discounts)

    def _fit(self, classes: np.ndarray, weights: np.ndarray, discounts: np.ndarray) -> ClassLayer:
        count = len(self.replayed.classes)
        weights = np.concatenate([weights, np.full(count, REPLAYED_WEIGHT / max(count, 1))])
        classes, used = np.concatenate([classes, self.replayed.classes]), weights > 0
        change = fit_softmax(
            self.rows[used],
            classes[used],
            self.old_logits[used],
            self.pulls,
            weights=weights[used],
            iterations=ITERATIONS,
            tolerance=1e-7,
        )
        kernel = change[:-1] * self.scale
        # A few labels can be fitted whatever they weigh, so the discount also lowers the odds.
        bias = change[-1] - self.centre @ kernel + np.log(discounts, dtype=change.dtype)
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
