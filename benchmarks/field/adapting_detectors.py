"""Adapting detectors with ten labelled photos of a domain, scored on its others."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from benchmarks.field.adapting_sites import LABELLED, Subject, Tables, averaged, with_mean
from dg_keras.adapt import detector
from dg_keras.adapt.detector import HeadTuner, head_variables
from dg_keras.adapt.site_data import Site
from dg_keras.data.dataset import Example
from dg_keras.data.prediction import Prediction
from dg_keras.errors import counted
from dg_keras.labelling.usefulness import uncertainty_of, worth_labelling

COUNT_DRAWS = 200
MOST_VAL = 60
"""Of the sources' validation images, which are scored again after every draw."""
Said = dict[Example, Prediction]


class Target:
    """One domain of one run."""

    def __init__(self, subject: Subject, examples: Sequence[Example]) -> None:
        self.model, self.replayed, self.examples = subject.model, subject.replayed, examples
        self.predictor, self.threshold = subject.model.predictor, subject.model.predictor.threshold
        self.feeder = subject.feeder
        self.val = subject.val[:: -(-len(subject.val) // MOST_VAL)]
        everything = list(dict.fromkeys([*examples, *self.val]))
        seen = self.predictor.observing().predict(self.feeder.inputs(everything))
        self.before = dict(zip(everything, seen, strict=True))
        self.features = np.array(
            [self.before[e].observation.features.mean(axis=0) for e in examples]
        )

    def predict(self, examples: Sequence[Example]) -> Said:
        return dict(
            zip(examples, self.predictor.predict(self.feeder.inputs(examples)), strict=True)
        )

    def drawn(self, seed: int) -> list[Example]:
        order = np.random.default_rng(seed).permutation(len(self.examples))
        return [self.examples[at] for at in order[:LABELLED]]

    def to_label(self, seed: int) -> list[Example]:
        uncertainty = np.array(
            [uncertainty_of(self.before[e], self.threshold) for e in self.examples]
        )
        return [
            self.examples[at] for at in worth_labelling(self.features, uncertainty, LABELLED, seed)
        ]

    def rest(self, *labelled: Example) -> list[Example]:
        return [example for example in self.examples if example not in labelled]

    def scores(self, examples: Sequence[Example], said: Said, threshold: float) -> np.ndarray:
        """ADA in %, and count MAE."""
        answers = [said[example] for example in examples]
        judged = self.model.task.judge(examples, answers, self.predictor.classes, False, threshold)
        return np.array([100 * np.mean(judged.values), np.abs(judged.count_errors).mean()])

    def compared(self, examples: Sequence[Example], whose: str = "") -> dict[str, float]:
        """The old model against the one that the predictor holds now."""
        before = self.scores(examples, self.before, self.threshold)
        after = self.scores(examples, self.predict(examples), self.predictor.threshold)
        return {
            f"{whose}{score} {when}": float(found[at])
            for at, score in enumerate(("ADA", "MAE"))
            for when, found in (("before", before), ("after", after))
        }

    @contextmanager
    def restored(self) -> Iterator[None]:
        variables = head_variables(self.predictor.network)
        weights = [variable.numpy() for variable in variables]
        yield
        for variable, old in zip(variables, weights, strict=True):
            variable.assign(old)
        self.predictor.threshold = self.predictor.network.score_threshold = self.threshold


def tables(subjects: Sequence[Subject], draws: int, brief: bool) -> Tables:
    targets = {name: Target(s, part) for s in subjects for name, part in s.sites.items()}
    ways = {
        f"Counts alone, over {COUNT_DRAWS} draws; ADA does not change": with_counts,
        f"Boxes, over {counted(draws, 'draw')}": lambda target: with_boxes(target, draws),
        "Boxes on the photos of to_label, against a random choice; one draw": with_chosen_boxes,
        "Self-training without labels, which `adapt` does not do": self_training,
    }
    for title, way in list(ways.items())[: 2 if brief else None]:
        yield title, with_mean({name: way(target) for name, target in targets.items()})


def with_counts(target: Target) -> dict[str, float]:
    def error(labelled: Sequence[Example], rest: Sequence[Example], seed: int) -> float:
        """The network is not run again: it stays as it is."""
        remembering = SimpleNamespace(
            predict=lambda examples: map(target.before.get, examples),
            network=SimpleNamespace(min_score=getattr(target.predictor.network, "min_score", 0)),
            threshold=target.threshold,
            image_size=target.predictor.image_size,
        )
        remembering.counting_above = lambda _: remembering
        model = SimpleNamespace(**vars(target.model), predictor=remembering)
        site = Site(labelled, counts={example: len(example.box_labels) for example in labelled})
        detector.refit(model, SimpleNamespace(inputs=list), site, [], seed)
        return count_error(rest, remembering.threshold)

    def count_error(rest: Sequence[Example], threshold: float) -> float:
        excess = [len(target.before[e].above(threshold).labels) - len(e.box_labels) for e in rest]
        return float(np.abs(excess).mean())

    draws = []
    for seed in range(COUNT_DRAWS):
        random, chosen = target.drawn(seed), target.to_label(seed)
        rest, shared = target.rest(*random), target.rest(*random, *chosen) or target.examples
        draws.append(
            {
                "MAE before": count_error(rest, target.threshold),
                "MAE after": error(random, rest, seed),
                "beside to_label: random": error(random, shared, seed),
                "to_label": error(chosen, shared, seed),
            }
        )
    return averaged(draws)


def with_boxes(target: Target, draws: int) -> dict[str, float]:
    rows = []
    for seed in range(draws):
        labelled = target.drawn(seed)
        with target.restored():
            change = detector.refit(
                target.model, target.feeder, Site(labelled), target.replayed, seed
            )
            row = target.compared(target.rest(*labelled)) | target.compared(target.val, "val ")
        rows.append(row | {"heads kept": float(change.kept in detector.NEW_HEADS)})
    return averaged(rows)


def with_chosen_boxes(target: Target) -> dict[str, float]:
    """The head alone, with no cross-validation, so that only the photos differ."""
    choices = {"random": target.drawn(0), "to_label": target.to_label(0)}
    rest, row = target.rest(*choices["random"], *choices["to_label"]) or target.examples, {}
    for name, labelled in choices.items():
        with target.restored():
            tuner = HeadTuner(target.model, target.feeder, labelled, target.replayed)
            tuner.tune(labelled, 0, "Refitting the head")
            row[f"ADA, {name}"] = target.compared(rest)["ADA after"]
    return row


def self_training(target: Target) -> dict[str, float]:
    """The boxes that count become the labels of up to twenty photos."""
    guessed = []
    for example in dict.fromkeys([*target.drawn(0), *target.to_label(0)]):
        sure = target.before[example].above(target.threshold)
        guessed.append(replace(example, boxes=sure.boxes.astype(float), box_labels=sure.labels))
        target.feeder.facts[guessed[-1]] = target.feeder.facts[example]
    with target.restored():
        tuner = HeadTuner(target.model, target.feeder, guessed, target.replayed)
        tuner.tune(guessed, 0, "Self-training")
        return target.compared(target.examples)
