"""Choosing a head's settings by how it fares on each source domain that it leaves out.

The search changes one key at a time, or the keys of views together, and keeps a change only if it
scores higher. It has the same candidates under every method, and never reads the test split.
"""

import itertools
import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from dg_keras.backend.devices import dtype_policy
from dg_keras.backend.units import Workers
from dg_keras.cache.features import FrozenBackbone
from dg_keras.cache.feeder import Feeder
from dg_keras.config.keys import Config
from dg_keras.config.value_types import CHOSEN_KEYS, VIEW_KEYS
from dg_keras.data.dataset import classes_of, group_by
from dg_keras.data.prediction import Prediction
from dg_keras.progress import progress_bar
from dg_keras.training.expectation import folds_of
from dg_keras.training.folds import Fold, shared_classes
from dg_keras.training.on_workers import feeder_of
from dg_keras.training.plan import Plan
from dg_keras.training.trials import HeadTrials

log = logging.getLogger(__name__)
MOST_VIEWS = 4000
"""The passes of the backbone that a search may spend on views. More images get fewer each."""
FULL_DOMAIN = 20  # A domain of fewer images counts for less, since its score is mostly chance.
NO_VIEWS: dict[str, Any] = {"views": None, "augment": [], "view_spread": None}

Settings = dict[str, Any]


class TriedSettings(NamedTuple):
    settings: Settings
    score: float
    predictions: dict[str, Prediction]
    """By name, what the head that left an image's domain out says of it."""


def chosen_on_folds(
    plan: Plan, backbone: FrozenBackbone | None
) -> tuple[Plan, Mapping[str, Prediction] | None]:
    """Settle the keys in a plan's `choose`, and give its heads' predictions for left-out images.

    With no source to leave out, the preset's plain values stand, and there are no predictions.
    """
    config = plan.config
    if not (folds := _folds_to_train(plan)):
        return plan, None
    with dtype_policy("float32"):
        search = Search(plan, folds, backbone)
        if not plan.is_open:
            return plan, search.trial({}).predictions
        best = search.best()
    tried = [{"settings": trial.settings, "score": trial.score} for trial in search.trials]
    recorded = plan.recorded.model_copy(update={"trials": tried})
    config = config.replace(**best.settings)
    return replace(plan, config=config, recorded=recorded, is_open=False), best.predictions


def cache_views_to_try(plan: Plan, backbone: FrozenBackbone | None) -> None:
    """Compute the features of every view that a plan's search will try."""
    if plan.is_open and (folds := _folds_to_train(plan)):
        Search(plan, folds, backbone).cache_views()


def _folds_to_train(plan: Plan) -> list[Fold]:
    is_plain_head = plan.takes_features and plan.config.text_pull == "none"
    is_wanted = plan.is_open or plan.config.leave_out_sources
    return folds_of(plan) if is_plain_head and is_wanted else []


class Search:
    """Tries settings on a plan's folds."""

    def __init__(self, plan: Plan, folds: list[Fold], backbone: FrozenBackbone | None) -> None:
        self.plan, self.folds, self.backbone = plan, folds, backbone
        self.train = plan.splits.parts["train"]
        self.trials: list[TriedSettings] = []
        self._views: dict[str, np.ndarray] = {}
        sources = [*self.train, *plan.splits.parts.get("val", [])]
        features = np.asarray(self._feeder(plan.config).inputs(sources))
        row_of = {example: row for row, example in enumerate(sources)}
        self._trained = [[row_of[example] for example in fold.train] for fold in folds]
        self._scored = [features[[row_of[example] for example in fold.scored]] for fold in folds]
        # Any other class could only be a false alarm, so whatever silenced it would win.
        self._is_judged = np.isin(plan.recorded.classes, shared_classes(folds))

    @cached_property
    def heads(self) -> HeadTrials:
        return HeadTrials(self.plan, self._scored[0].shape[1])

    def cache_views(self) -> None:
        config = self.plan.config
        first = {key: values[0] for key, values in config.choose.items()}
        for change in _changes(config.choose):
            self._views_under(config.replace(**self._affordable(first | change)))

    def best(self) -> TriedSettings:
        """Start from each key's first candidate, and try the others in turn."""
        choose = self.plan.config.choose
        log.info("Choosing settings by leaving out each source in turn.")
        best = self.trial(self._affordable({key: values[0] for key, values in choose.items()}))
        changes = list(_changes(choose))
        for change in progress_bar("Choosing settings", "trial", changes):
            settings = self._affordable(best.settings | change)
            if all(settings != trial.settings for trial in self.trials):
                best = max(best, self.trial(settings), key=lambda trial: trial.score)
        return best

    def trial(self, settings: Settings) -> TriedSettings:
        """Train a head for each fold with these settings, and score what it left out."""
        plan = replace(self.plan, config=self.plan.config.replace(**settings))
        views, classes = self._views_under(plan.config), plan.recorded.classes
        found, judged = {}, {}
        for fold, trained, scored in zip(self.folds, self._trained, self._scored, strict=True):
            self.heads.train(plan, fold.train, views[trained])
            # A head that diverged has no answer. If all do, the run itself will say why.
            probabilities = np.nan_to_num(self.heads.probabilities(scored))
            # A class that the head never met would be right only by luck.
            probabilities[:, ~np.isin(classes, classes_of(fold.train))] = 0
            for example, own in zip(fold.scored, probabilities, strict=True):
                found[example.name] = Prediction((classes[own.argmax()],), own.max(keepdims=True))
                judged[example.name] = classes[(own * self._is_judged).argmax()]
        score = plan.devices.mean_over_workers(self._score(judged))  # So that all choose alike.
        self.trials.append(TriedSettings(settings, score, found))
        return self.trials[-1]

    def _score(self, labels: Mapping[str, str]) -> float:
        """Average the left-out domains' accuracies, given each image's label by its name."""
        scored = (example for fold in self.folds for example in fold.scored)
        domains = group_by(scored, lambda example: example.domain).values()
        right = [[labels[e.name] == e.label for e in own] for own in domains]
        weights = [min(len(own), FULL_DOMAIN) for own in right]
        return float(np.average([np.mean(own) for own in right], weights=weights))

    def _affordable(self, settings: Settings) -> Settings:
        """Cut the views down to `MOST_VIEWS` in all, and turn off what is idle without them."""
        if count := settings.get("views"):
            settings = settings | {"views": min(count, MOST_VIEWS // len(self.train)) or None}
        config = self.plan.config.replace(**settings)
        if config.views and config.augment:
            return settings
        return settings | {key: off for key, off in NO_VIEWS.items() if key in settings}

    def _views_under(self, config: Config) -> np.ndarray:
        """Give the rows of features that each training example has."""
        name = config.model_dump_json(include=set(VIEW_KEYS))
        if name not in self._views:
            rows = np.asarray(self._feeder(config).training_inputs(self.train))
            self._views[name] = rows.reshape(len(self.train), -1, rows.shape[1])
        return self._views[name]

    def _feeder(self, config: Config) -> Feeder:
        workers = self.backbone.workers if self.backbone else Workers()
        return feeder_of(replace(self.plan, config=config), self.backbone, workers)


def _changes(choose: Mapping[str, list[Any]]) -> Iterator[Settings]:
    """List what to try, in order: each combination for views, and then each other key's values."""
    others = ([key] for key in CHOSEN_KEYS if key not in VIEW_KEYS)
    for group in (VIEW_KEYS, *others):
        keys = [key for key in group if key in choose]
        for values in itertools.product(*(choose[key] for key in keys)):
            yield dict(zip(keys, values, strict=True))
