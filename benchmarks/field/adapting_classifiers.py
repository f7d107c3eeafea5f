"""Adapting classifiers, on the features that their class layers see. Figures are in points."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean

import numpy as np
from scipy import special

from benchmarks.field import adapting_sites
from benchmarks.field.adapting_rivals import RIVALS
from benchmarks.field.adapting_sites import SMALLEST_SITE, Subject, averaged, with_mean
from dg_keras.adapt.adapting import MOST_DISPUTED
from dg_keras.adapt.classifier import ClassLayer, FeatureRows, Refitter, feature_rows, refitted
from dg_keras.adapt.site_data import Site
from dg_keras.assess.survey import worth_labelling
from dg_keras.data.dataset import Example

SKEWED_SITES, LABEL_DRAWS = 5, 20
LABELLED = 50
"""As many as the sheet of an assessment asks for."""
SKEW = 0.45
"""At a skewed site, each class keeps this share of what the one before it keeps."""
OURS = "spreading"


class Target:
    """One domain of one run."""

    def __init__(self, subject: Subject, examples: Sequence[Example]) -> None:
        predictor, self.examples = subject.model.predictor, examples
        self.names = predictor.classes
        self.old = ClassLayer(*predictor.network.class_layer.get_weights())
        self.rows, self.replayed, self.val = (
            feature_rows(predictor, subject.feeder, part)
            for part in (examples, subject.replayed, subject.val)
        )
        self.everything = np.arange(len(examples))

    def adapted(self, labelled: Sequence[int], others: Sequence[int], seed: int = 0) -> ClassLayer:
        site = Site(*([self.examples[at] for at in part] for part in (labelled, others)))
        features, classes = self.at([*labelled, *others])
        classes[len(labelled) :] = -1
        return refitted(
            self.old, site, FeatureRows(features, classes), self.replayed, self.names, seed
        )[0]

    def spread(self, positions: Sequence[int]) -> ClassLayer:
        """The refit from images alone, which `adapt` keeps only once labels bear it out."""
        refitter = Refitter(self.old, self.at(positions).features, self.replayed, spreads=True)
        return refitter.fitted(np.full(len(positions), -1))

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
        f"With {MOST_DISPUTED} disputed labels in half a domain: the gain on the rest": with_mean(
            {name: with_disputed_labels(target) for name, target in targets.items()}
        ),
        f"With {LABELLED} labels: the gain on the rest, over {LABEL_DRAWS} draws": with_mean(
            {name: with_labels(target) for name, target in targets.items()}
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


def with_disputed_labels(target: Target) -> dict[str, float]:
    """The disputed images are no fair sample, so the gain is taken on a half that is set aside."""
    draws = []
    for seed in range(LABEL_DRAWS):
        site, later = np.array_split(np.random.default_rng(seed).permutation(target.everything), 2)
        spread, features = target.spread(site), target.at(site).features
        old, new = (layer.logits(features).argmax(axis=1) for layer in (target.old, spread))
        labelled = site[old != new][:MOST_DISPUTED]
        layer = target.adapted(labelled, np.setdiff1d(site, labelled), seed)
        draws.append(
            {
                "untested": target.gain(spread, target.at(later)),
                "kept": float(layer is not target.old),
                "gain": target.gain(layer, target.at(later)),
            }
        )
    return averaged(draws) | {"worst gain": min(draw["gain"] for draw in draws)}


def with_labels(target: Target) -> dict[str, float]:
    features, draws = target.rows.features, []
    count = min(LABELLED, len(features) // 3)
    uncertainty = 1 - special.softmax(target.old.logits(features), axis=1).max(axis=1)
    for seed in range(LABEL_DRAWS):
        random = np.random.default_rng(seed).choice(len(features), count, replace=False)
        chosen = worth_labelling(features, uncertainty, count, seed)
        # Scored on the same images, or labelling the hard ones would itself look like a gain.
        rest = target.at(np.setdiff1d(target.everything, [*random, *chosen]))
        layer = target.adapted(random, [], seed)
        draws.append(
            {
                "kept": float(layer is not target.old),
                "random": target.gain(layer, rest),
                "to_label": target.gain(target.adapted(chosen, [], seed), rest),
                "random, on the sources' val": target.gain(layer, target.val),
            }
        )
    return averaged(draws)
