"""Scoring a combination of runs, and storing it as a run. It appears whole, or not at all."""

import importlib
import json
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import Any, Protocol, cast

import numpy as np

from dg_keras import files
from dg_keras.backend.devices import exact_float32
from dg_keras.backend.failures import explained_failures
from dg_keras.backend.keras_internals import preserve_random_state
from dg_keras.cache.features import inputs_of
from dg_keras.cache.maps import ImageMaps
from dg_keras.config import private_paths
from dg_keras.data.dataset import DomainDataset, Example
from dg_keras.data.io.image_facts import Facts
from dg_keras.data.prediction import Prediction
from dg_keras.data.splits.splitting import Splits
from dg_keras.errors import UserError
from dg_keras.networks.backbones.engine import Engine
from dg_keras.networks.ensemble import Ensemble, average_into
from dg_keras.networks.network import Network
from dg_keras.pipeline.stores import MapCache
from dg_keras.predict.model import load_network, load_predictor
from dg_keras.runs.recorded import Combination
from dg_keras.runs.results import domain_exposure, results
from dg_keras.runs.run_data import LoadedData, data_digest, fingerprint, split_as_configured
from dg_keras.runs.run_folder import RunFolder
from dg_keras.runs.seen_images import TrainedOn
from dg_keras.study.members import Member
from dg_keras.tasks import task_named
from dg_keras.tasks.task import Task

# SEAM What an ensemble asks of a task. A task that has ensembles has a module of these names.


class Ensembling(Protocol):
    def ensemble_of(self, members: Sequence["Network"]) -> "Network":
        """They all take the same inputs."""

    def if_agreed(self, stored: Sequence[Prediction]) -> Prediction | None:
        """The ensemble's answer for an image, if its members' stored ones decide it."""

    def joined(self, observed: Sequence[Prediction], classes: Sequence[str]) -> Prediction:
        """The ensemble's answer for an image, from its members' with their observations."""


def ensembling_of(task: Task) -> Ensembling:
    if not find_spec(name := f"{__package__}.{task.name}.ensembling"):
        raise UserError(
            f"There are no ensembles for {task.name}. Average the weights instead, of runs that "
            "share a seed or an --init_from."
        )
    return cast(Ensembling, importlib.import_module(name))


# SEAM The model that runs combine into, and its answers, from all that is stored or cached.


Answers = dict[str, Prediction]


class OpenModel:
    """A member's model, which reads the features or maps that its run cached."""

    def __init__(self, member: Member, facts: Facts, loaded: LoadedData) -> None:
        self.predictor, self.backbone = predictor, backbone = load_predictor(member.folder)
        self.facts = facts
        if backbone:
            backbone.loaded = loaded.feature_rows
        if member.recorded.caches_prefix and (prefix := predictor.network.prefix_of):
            size = predictor.image_size
            cache = MapCache(prefix, size, Engine.named(member.recorded.engine))
            maps = ImageMaps(cache, list(facts), facts, predictor.fit, size, predictor.tiling)
            predictor.read_from(maps)

    def answers(self, examples: Sequence[Example], *, with_sights: bool = False) -> Answers:
        predictor = self.predictor.observing() if with_sights else self.predictor
        return predictor.by_name(examples, inputs_of(examples, self.facts, self.backbone))


class Averaged:
    def __init__(self, members: Sequence[Member], facts: Facts, loaded: LoadedData) -> None:
        self.members, self.model = members, OpenModel(members[0], facts, loaded)
        average_into(self.network(), (load_network(other.folder) for other in members[1:]))

    def network(self) -> Network:
        return self.model.predictor.network

    def answers(self, dataset: DomainDataset, split: str, examples: Sequence[Example]) -> Answers:
        return self.model.answers(examples)


class Ensembled:
    def __init__(self, members: Sequence[Member], facts: Facts, loaded: LoadedData) -> None:
        self.members, self._data = members, (facts, loaded)
        self.task = task_named(members[0].recorded.task)
        self.rules = ensembling_of(self.task)

    @cached_property
    def _models(self) -> list[OpenModel]:
        return [OpenModel(member, *self._data) for member in self.members]

    def network(self) -> Network:
        """Heads on one frozen backbone are kept without it. Any others each hold their own."""
        models = self._models
        backbones = {model.backbone and model.backbone.spec.checksum for model in models}
        predictors = [
            model.predictor.on_top_of(model.backbone.layer)
            if model.backbone and len(backbones) > 1
            else model.predictor
            for model in models
        ]
        return self.rules.ensemble_of([predictor.network for predictor in predictors])

    def answers(self, dataset: DomainDataset, split: str, examples: Sequence[Example]) -> Answers:
        """A network runs only on the images that the members' stored predictions leave open."""
        stored, found = [self._stored(member, split, dataset) for member in self.members], {}
        for name in (example.name for example in examples):
            said = [own[name] for own in stored if name in own]
            if len(said) == len(stored) and (answer := self.rules.if_agreed(said)):
                found[name] = answer
        if disputed := [example for example in examples if example.name not in found]:
            each = [model.answers(disputed, with_sights=True) for model in self._models]
            classes = self.members[0].recorded.classes
            found |= {n: self.rules.joined([own[n] for own in each], classes) for n in each[0]}
        return {example.name: found[example.name] for example in examples}

    def _stored(self, member: Member, split: str, dataset: DomainDataset) -> Answers:
        with suppress(UserError):
            return self.task.stored_predictions(member.folder, split, dataset)
        return {}


class CombinedRun:
    def __init__(
        self,
        record: Combination,
        members: Sequence[Member],
        loaded: LoadedData,
        location: Mapping[str, Any] | None = None,
    ) -> None:
        """`location` holds the config keys that say where the data is now."""
        self.record, self.members, self.first = record, members, members[0]
        self.loaded, self.task = loaded, task_named(self.first.recorded.task)
        self.config = self.first.config.replace(export=False)
        today = self.config.replace(**location or {})
        self.dataset, self.facts = loaded.dataset(today), loaded.facts(today)
        own = [self._splits_of(member) for member in members]
        self.splits, self.notes = own[0], []
        trained = {example for splits in own for example in splits.parts["train"]}
        validation = "other_val" if self.config.oracle else "val"
        if not trained.isdisjoint(self.splits.parts.get(validation, ())):
            # In the config, so that `evaluate` and `adapt` find no such split either.
            self.config = self.config.replace(val_fraction=0)
            self.splits = split_as_configured(self.dataset, self.config)
            self.notes.append("It has no validation split: its members trained on each other's.")
        self.fingerprint = fingerprint(self.splits, self.facts)
        # A member that started from another run may have trained on images that are scored here.
        theirs = [TrainedOn.of_run(member.folder, self.dataset) for member in members]
        self.trained_on = TrainedOn.joined(theirs)
        self.splits = self.trained_on.left_out_of(self.splits, self.facts)

    def _splits_of(self, member: Member) -> Splits:
        """Of the first member's data, which must be this one's too."""
        splits = split_as_configured(self.dataset, member.config)
        if fingerprint(splits, self.facts) != member.recorded.data_fingerprint:
            raise UserError(
                f"{member.folder.path} did not run on {', '.join(self.config.sources)} as that is "
                "now. Runs that are combined must share their data, and it must be unchanged."
            )
        return splits

    def complete(self, target: Path, *, with_model: bool) -> None:
        kind = Averaged if self.record.how == "average" else Ensembled
        with files.atomic(target) as staged, explained_failures():
            folder = RunFolder(staged)
            with preserve_random_state(), exact_float32():
                model = kind(self.members, self.facts, self.loaded)
                # First, since the threshold decides how many boxes a crowded image is given.
                counting = self._counting(model) if isinstance(model, Averaged) else {}
                answers = {
                    name: model.answers(self.dataset, name, examples)
                    for name, examples in self.splits.parts.items()
                    if name != "train"
                }
                self._store_results(folder, answers, counting)
                self.trained_on.write(folder)
                if with_model:
                    model.network().save(folder.model)
                    self._copy_parts(folder)

    def _counting(self, model: Averaged) -> dict[str, Any]:
        """The threshold is chosen as the members' were, or else is the mean of theirs."""
        predictor, parts = model.model.predictor, self.splits.parts
        if not self.task.counts_objects:
            return {}
        if val := parts.get("val"):
            sample = predictor.calibration_sample(self.config, parts["train"], val)
            judged = [*val, *sample]
            return predictor.calibrated(self.config, judged, lambda: model.model.answers(judged))[0]
        theirs = [m.folder.read_results().get("counting", {}) for m in self.members]
        mean = fmean(own.get("threshold", predictor.threshold) for own in theirs)
        predictor.network.score_threshold = threshold = round(mean, 4)
        return {"counting": {"threshold": threshold, "source": "members"}}

    def _store_results(
        self, folder: RunFolder, answers: Mapping[str, Answers], counting: dict[str, Any]
    ) -> None:
        first, task, scores = self.first.recorded, self.task, {}
        met = {domain for member in self.members for domain in member.recorded.trained_on}
        recorded = first.model_copy(
            update={
                "data_fingerprint": self.fingerprint,
                "inherited_domains": sorted(met - set(first.source_domains)) or None,
                "combination": self.record,
            }
        )
        folder.write_config(self.config, recorded)
        threshold = counting.get("counting", {}).get("threshold", 0.0)
        for name, found in answers.items():
            examples = self.splits.parts[name]
            scores[name] = task.store_split(folder, name, self.dataset, examples, found, threshold)
        members = [
            {**member.model_dump(), "run": private_paths.bare(member.run)}
            for member in self.record.members
        ]
        outcome = results(
            self.dataset,
            task.metric,
            self.splits,
            scores,
            algo=self.record.title,
            seed=self.config.seed,
            selection=self.first.folder.read_results()["selection"],
            steps=self.config.steps,
            **domain_exposure(recorded.trained_on, self.splits.unseen, scores),
            **counting,
            data_fingerprint=recorded.data_fingerprint,
            data_digest=data_digest(self.dataset, self.facts),
            combination={**self.record.model_dump(), "members": members, "notes": self.notes},
        )
        files.write_text(folder.results_file, json.dumps(outcome, indent=1) + "\n")

    def _copy_parts(self, folder: RunFolder) -> None:
        own = self.first.folder
        code = [own.detector_code] if "detector" in self.config.user_code else []
        for part in filter(Path.exists, (own.backbone, own.hub_backbone, *code)):
            (shutil.copytree if part.is_dir() else shutil.copyfile)(part, folder.path / part.name)


# SEAM An ensemble of classifiers: making it, and its answers.


def ensemble_of(members: Sequence[Network]) -> Network:
    first, *others = members
    same = first.prefix_of and all(_same_prefix(first, other) for other in others)
    return Ensemble(members, shares_prefix=bool(same))


def _same_prefix(one: Network, other: Network) -> bool:
    if not other.prefix_of or type(one.encoder) is not type(other.encoder):
        return False
    ours, theirs = (
        [w for stage in own.stages[: own.frozen_stages] for w in stage.get_weights()]
        for own in (one.encoder, other.encoder)
    )
    return len(ours) == len(theirs) and all(map(np.array_equal, ours, theirs))


def if_agreed(stored: Sequence[Prediction]) -> Prediction | None:
    """A class that is first for every member is first in their mean."""
    if len({answer.labels for answer in stored}) > 1:
        return None
    return Prediction(stored[0].labels, np.array([a.scores for a in stored], np.float32).mean(0))


def joined(observed: Sequence[Prediction], classes: Sequence[str]) -> Prediction:
    each = np.array([answer.observation.probabilities for answer in observed if answer.observation])
    mean = each.mean(axis=0)
    return Prediction((classes[mean.argmax()],), mean.max(keepdims=True))
