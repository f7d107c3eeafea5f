"""Adapting classifiers, on the features that their class layers see. Figures are in points."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean

import numpy as np
from scipy import special

from benchmarks.field import adapting_sites
from benchmarks.field.adapting_rivals import RIVALS
from benchmarks.field.adapting_sites import SMALLEST_SITE, Subject, averaged, with_mean
from dg_keras.adapt.classifier import (
    TO_LABEL,
    ClassLayer,
    FeatureRows,
    Refitter,
    feature_rows,
    refitted,
)
from dg_keras.adapt.site_data import Site
from dg_keras.data.class_names import OTHER
from dg_keras.data.dataset import Example
from dg_keras.labelling.usefulness import worth_labelling
from dg_keras.tasks.softmax import fit_softmax

SKEWED_SITES, LABEL_DRAWS, DRAWS_PER_CLASS = 5, 10, 3
MOST_IMAGES = 1000  # Of a domain, drawn at random.
SKEW = 0.45
"""At a skewed site, each class keeps this share of what the one before it keeps."""
KNOWN_PER_UNKNOWN = 4
WITHHOLDING_PULL = 0.03
OURS = "spreading"


class Target:
    """One domain of one run."""

    def __init__(self, subject: Subject, examples: Sequence[Example]) -> None:
        drawn = np.random.default_rng(0).permutation(len(examples))[:MOST_IMAGES]
        predictor, self.examples = subject.model.predictor, [examples[at] for at in drawn]
        self.names, self.added = predictor.classes, list[str]()
        self.old = ClassLayer(*predictor.network.class_layer.get_weights())
        self.rows, self.replayed, self.val, self.train = (
            feature_rows(predictor, subject.feeder, part, self.names)
            for part in (self.examples, subject.replayed, subject.val, subject.train)
        )
        self.everything = np.arange(len(drawn))

    def withholding(self, unknown: int) -> "Target":
        """The same site for a layer that never saw one class, which is a fifth of the images.

        That layer is fitted here, to the run's own training images of the other classes.
        """
        other, size = copy.copy(self), len(self.names) - 1
        ids = np.insert(np.arange(size), unknown, size)
        other.rows, replayed, train = (
            FeatureRows(rows.features, ids[rows.classes])
            for rows in (self.rows, self.replayed, self.train)
        )
        other.replayed, (features, classes) = (
            FeatureRows(*(column[rows.classes < size] for column in rows))
            for rows in (replayed, train)
        )
        weights = fit_softmax(
            np.column_stack([features, np.ones_like(features[:, 0])]),
            classes,
            np.zeros((len(classes), size), features.dtype),
            WITHHOLDING_PULL,
            weights=1 / (size * np.bincount(classes)[classes]),
            iterations=100,
        )
        other.old = ClassLayer(weights[:-1], weights[-1])
        other.names, other.added = [*np.delete(self.names, unknown), OTHER], [OTHER]
        is_known = other.rows.classes < size
        count = min(is_known.sum() // KNOWN_PER_UNKNOWN, (~is_known).sum())
        known = self.everything[is_known][: KNOWN_PER_UNKNOWN * count]
        other.everything = np.concatenate([known, self.everything[~is_known][:count]])
        return other

    def adapted(self, labelled: Sequence[int], seed: int, with_images: bool = True) -> ClassLayer:
        others = np.setdiff1d(self.everything, labelled) if with_images else []
        parts = ([self.examples[at] for at in part] for part in (labelled, others))
        site = Site(*parts, added_classes=self.added)
        rows = self.at([*labelled, *others])
        rows.classes[len(labelled) :] = -1
        return refitted(self.old, site, rows, self.replayed, self.names, seed)[0]

    def spread(self, positions: Sequence[int]) -> ClassLayer:
        """The refit from images alone, which `adapt` never makes."""
        features = self.at(positions).features
        refitter = Refitter(self.old, features, self.replayed, len(self.names), spreads=True)
        return refitter.fitted(np.full(len(positions), -1))

    def drawn(self, seed: int) -> np.ndarray:
        """A random sample to label. A small site keeps two thirds of its images to be scored."""
        count = min(TO_LABEL, len(self.everything) // 3)
        return np.random.default_rng(seed).choice(self.everything, count, replace=False)

    def at(self, positions: Sequence[int]) -> FeatureRows:
        return FeatureRows(self.rows.features[positions], self.rows.classes[positions])

    def gain(self, layer: ClassLayer, rows: FeatureRows) -> float:
        return accuracy(layer, rows) - accuracy(self.old, rows)

    def sites(self) -> Iterator[tuple[str, np.ndarray]]:
        generator, classes = np.random.default_rng(0), self.rows.classes
        yield "whole", self.everything
        for _ in range(SKEWED_SITES):
            kept = generator.permutation(SKEW ** np.arange(len(self.old.bias)))
            yield "skewed", np.flatnonzero(generator.random(len(classes)) < kept[classes])
        for only in np.unique(classes):
            yield "one-class", np.flatnonzero(classes == only)


def accuracy(layer: ClassLayer, rows: FeatureRows) -> float:
    return 100 * float(np.mean(layer.logits(rows.features).argmax(axis=1) == rows.classes))


def tables(subjects: Sequence[Subject], draws: int, brief: bool) -> adapting_sites.Tables:
    targets = {name: Target(s, part) for s in subjects for name, part in s.sites.items()}
    return {
        "Without labels: the gain on the site's images": without_labels(targets, brief),
        f"With {TO_LABEL} labels: the gain on the rest, over {LABEL_DRAWS} draws": with_mean(
            {name: with_labels(target) for name, target in targets.items()}
        ),
        f"With {TO_LABEL} random labels, where a fifth of the images are of a withheld class": (
            with_mean({name: with_unknown_class(target) for name, target in targets.items()})
        ),
    }.items()


def without_labels(targets: dict[str, Target], brief: bool) -> adapting_sites.Rows:
    table = []
    for method in [OURS] if brief else [OURS, *RIVALS]:
        gains = defaultdict(list)
        for target in targets.values():
            for kind, positions in target.sites():
                if len(positions) >= SMALLEST_SITE:
                    rows = target.at(positions)
                    if method == OURS:
                        layer = target.spread(positions)
                    else:
                        layer = RIVALS[method](target.old, rows.features, target.replayed)
                    gains[kind].append(target.gain(layer, rows))
        row = {"method": method, **dict(zip(targets, gains["whole"], strict=True))}
        row["mean"] = fmean(gains.pop("whole"))
        for kind, own in gains.items():
            row |= {f"{len(own)} {kind} sites": fmean(own), f"worst {kind}": min(own)}
        table.append(row)
    return table


def with_labels(target: Target) -> dict[str, float]:
    features, draws = target.rows.features, []
    uncertainty = 1 - special.softmax(target.old.logits(features), axis=1).max(axis=1)
    for seed in range(LABEL_DRAWS):
        random = target.drawn(seed)
        chosen = worth_labelling(features, uncertainty, len(random), seed)
        # Scored on the same images, or labelling the hard ones would itself look like a gain.
        rest = target.at(np.setdiff1d(target.everything, [*random, *chosen]))
        layer = target.adapted(random, seed)
        draws.append(
            {
                "before": accuracy(target.old, target.rows),
                "kept": float(layer is not target.old),
                "random, no --images": target.gain(target.adapted(random, seed, False), rest),
                "random": target.gain(layer, rest),
                "to_label": target.gain(target.adapted(chosen, seed), rest),
                "random, on the sources' val": target.gain(layer, target.val),
            }
        )
    worst = {f"worst {kind}": min(draw[kind] for draw in draws) for kind in ("random", "to_label")}
    return averaged(draws) | worst


def with_unknown_class(whole: Target) -> dict[str, float]:
    """Withhold each class in turn. The figures are shares of the images that were not labelled."""
    draws, other = [], len(whole.names) - 1
    for target in map(whole.withholding, np.unique(whole.rows.classes)):
        for seed in range(DRAWS_PER_CLASS):
            labelled = target.drawn(seed)
            features, truth = target.at(np.setdiff1d(target.everything, labelled))
            layers = target.old, target.adapted(labelled, seed)
            before, after = (layer.logits(features).argmax(axis=1) for layer in layers)
            is_known = truth < other
            shares = {
                "before": before == truth,
                "after": after == truth,
                "known, before": (before == truth)[is_known],
                "known, after": (after == truth)[is_known],
                "unknown called other": after[~is_known] == other,
                "known called other": after[is_known] == other,
            }
            draws.append({name: 100 * float(np.mean(own)) for name, own in shares.items()})
    return averaged(draws) | {"worst gain": min(draw["after"] - draw["before"] for draw in draws)}
