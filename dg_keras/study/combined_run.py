"""Scoring an ensemble or a weight average, and storing it as a run. This needs TensorFlow."""

import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from dg_keras import files
from dg_keras.backend.devices import exact_float32
from dg_keras.backend.failures import explained_failures
from dg_keras.backend.keras_internals import preserve_random_state
from dg_keras.cache.feeder import Feeder
from dg_keras.config import private_paths
from dg_keras.data.dataset import Example
from dg_keras.data.io.image_facts import Facts
from dg_keras.data.prediction import Prediction
from dg_keras.data.splits.splitting import Splits
from dg_keras.errors import UserError
from dg_keras.networks.backbones.engine import Engine
from dg_keras.networks.ensemble import Ensemble, average_into
from dg_keras.networks.network import Network
from dg_keras.predict.classifier import with_backbone
from dg_keras.predict.domain_scales import DomainScales
from dg_keras.predict.model import Model, load_network
from dg_keras.runs.recorded import Combination
from dg_keras.runs.results import domain_exposure, results
from dg_keras.runs.run_data import LoadedData, data_digest, fingerprint, split_as_configured
from dg_keras.runs.run_folder import RunFolder
from dg_keras.runs.seen_images import TrainedOn
from dg_keras.study.records import StoredRun
from dg_keras.tasks import task_named
from dg_keras.training.selection import choose_threshold

Predictions = dict[str, Prediction]
FLOAT32 = Engine().name


class MemberModel:
    """A member's model, which reads the features or maps that its run cached."""

    def __init__(self, member: StoredRun, facts: Facts, loaded: LoadedData) -> None:
        model = Model(member.folder.path, trust_code=member.folder.trust_code)
        model.recorded = member.recorded
        self.predictor, self.backbone = model.predictor, model.backbone
        if self.backbone:
            self.backbone.loaded = loaded.feature_rows
        self.feeder = Feeder(member.config, member.recorded, facts, self.backbone)
        self.feeder.attach(self.predictor)
        self.scales = DomainScales(member.config, member.recorded)

    def predict(self, examples: Sequence[Example], *, observing: bool = False) -> Predictions:
        predictor = self.predictor.observing() if observing else self.predictor
        return self.scales.predict(predictor, examples, self.feeder.inputs(examples))


class CombinedRun:
    """Makes one run of its members, scored on the images that none of them trained on.

    `location` holds the config keys that say where the data is now.
    """

    def __init__(
        self,
        record: Combination,
        members: Sequence[StoredRun],
        loaded: LoadedData,
        location: Mapping[str, Any],
    ) -> None:
        engines = {member.recorded.engine or FLOAT32 for member in members}
        self.mixes_precisions = len(engines) > 1
        if self.mixes_precisions:  # A run predicts in one, so it is scored in that one too.
            members = list(map(_in_float32, members))
        self.record, self.members, self.loaded = record, members, loaded
        self.task = task_named(members[0].recorded.task, members[0].config)
        self.is_ensemble = record.how == "ensemble"
        self.config = members[0].config.replace(export=False)
        today = self.config.replace(**location)
        self.dataset, self.facts = loaded.dataset(today), loaded.facts(today)
        own = [self._splits_of(member) for member in members]
        splits, self.notes = own[0], []
        trained = {example for each in own for example in each.parts["train"]}
        if trained.intersection(splits.parts.get("other_val" if self.config.oracle else "val", ())):
            # In the config, so that `evaluate` and `adapt` find no such split either.
            self.config = self.config.replace(val_fraction=0)
            splits = split_as_configured(self.dataset, self.config)
            self.notes.append("It has no validation split: its members trained on each other's.")
        self.fingerprint = fingerprint(splits, self.facts)
        # A member that started from another run may have trained on images that are scored here.
        theirs = [TrainedOn.of_run(member.folder, self.dataset) for member in members]
        self.trained_on = TrainedOn.joined(theirs)
        self.splits = self.trained_on.left_out_of(splits, self.facts)

    def _splits_of(self, member: StoredRun) -> Splits:
        """Split the first member's data as `member` did, and make sure that it had this data."""
        splits = split_as_configured(self.dataset, member.config)
        if fingerprint(splits, self.facts) != member.recorded.data_fingerprint:
            raise UserError(
                f"{member.folder.path} did not run on {', '.join(self.config.sources)} as that is "
                "now. Runs that are combined must share their data, and it must be unchanged."
            )
        return splits

    def write(self, target: Path, *, with_model: bool) -> None:
        """Score every split but `train`, and write the run. It appears whole, or not at all."""
        with (
            files.atomic(target) as staged,
            explained_failures(),
            preserve_random_state(),
            exact_float32(),
        ):
            folder, scores = RunFolder(staged), {}
            # First, since the threshold decides how many boxes a crowded image is given.
            counting = self._choose_threshold() if self.config.detector else {}
            threshold = counting["counting"]["threshold"] if counting else 0.0
            for name, examples in self.splits.parts.items():
                if name != "train":
                    found = self._predict(name, examples)
                    scores[name] = self.task.store_split(
                        folder, name, self.dataset, examples, found, threshold
                    )
                    if self.config.detector:
                        scores[name] = self._average.scales.added_to(scores[name], examples, found)
            self._write_results(folder, scores, counting)
            self.trained_on.write(folder)
            if with_model:
                self._write_model(folder)

    @cached_property
    def _average(self) -> MemberModel:
        first, *others = self.members
        model = MemberModel(first, self.facts, self.loaded)
        average_into(model.predictor.network, (load_network(other.folder) for other in others))
        return model

    @cached_property
    def _models(self) -> list[MemberModel]:
        return [MemberModel(member, self.facts, self.loaded) for member in self.members]

    def _choose_threshold(self) -> dict[str, Any]:
        """Choose a detector's threshold as its members did, or else take the mean of theirs."""
        model, parts = self._average, self.splits.parts
        predictor = model.predictor
        if val := parts.get("val"):
            return choose_threshold(predictor, self.config, parts["train"], val, model.predict)[0]
        theirs = [member.folder.read_results().get("counting", {}) for member in self.members]
        threshold = round(fmean(own.get("threshold", predictor.threshold) for own in theirs), 4)
        predictor.network.score_threshold = threshold
        return {"counting": {"threshold": threshold, "source": "members"}}

    def _predict(self, split: str, examples: Sequence[Example]) -> Predictions:
        """Predict a split. An ensemble's networks run only where its members disagreed."""
        if not self.is_ensemble:
            return self._average.predict(examples)
        stored, found = [], {}
        with suppress(UserError):
            folders = (member.folder for member in self.members)
            stored = [self.task.stored_predictions(own, split, self.dataset) for own in folders]
        for name in (example.name for example in examples):
            said = [own[name] for own in stored if name in own]
            # A class that is first for every member is first in their mean.
            agree = len(said) == len(stored) and len({answer.labels for answer in said}) == 1
            if agree and not self.mixes_precisions:
                found[name] = Prediction(said[0].labels, np.mean([a.scores for a in said], axis=0))
        if disputed := [example for example in examples if example.name not in found]:
            each = [model.predict(disputed, observing=True) for model in self._models]
            for name in each[0]:
                seen = filter(None, (own[name].observation for own in each))
                mean = np.array([observation.probabilities for observation in seen]).mean(axis=0)
                label = self.members[0].recorded.classes[mean.argmax()]
                found[name] = Prediction((label,), mean.max(keepdims=True))
        return {example.name: found[example.name] for example in examples}

    def _write_results(
        self, folder: RunFolder, scores: Mapping[str, Any], counting: Mapping[str, Any]
    ) -> None:
        first = self.members[0]
        met = {domain for member in self.members for domain in member.recorded.trained_on}
        changes = {
            "data_fingerprint": self.fingerprint,
            "inherited_domains": sorted(met - set(first.recorded.source_domains)),
            "combination": self.record,
        }
        folder.write_config(self.config, first.recorded.model_copy(update=changes))
        combination = self.record.model_dump()
        for member in combination["members"]:
            member["run"] = private_paths.bare(member["run"])
        found = results(
            self.dataset,
            self.task.metric,
            self.splits,
            scores,
            algo=self.record.title,
            seed=self.config.seed,
            selection=first.folder.read_results()["selection"],
            steps=self.config.steps,
            **domain_exposure(met, self.splits.unseen, scores),
            **counting,
            **self.task.scoring(),
            data_fingerprint=self.fingerprint,
            data_digest=data_digest(self.dataset, self.facts),
            combination={**combination, "notes": self.notes},
        )
        folder.write_results(found)

    def _write_model(self, folder: RunFolder) -> None:
        network = _ensemble(self._models) if self.is_ensemble else self._average.predictor.network
        network.save(folder.model)
        own = self.members[0].folder
        code = [own.detector_code] if "detector" in self.config.user_code else []
        for part in filter(Path.exists, (own.backbone, own.hub_backbone, *code)):
            copy = shutil.copytree if part.is_dir() else shutil.copyfile
            copy(part, folder.path / part.name)


def _in_float32(member: StoredRun) -> StoredRun:
    engine = member.recorded.engine and FLOAT32
    recorded = member.recorded.model_copy(update={"engine": engine})
    return StoredRun(member.folder, member.config.replace(frozen_precision="float32"), recorded)


def _ensemble(models: Sequence[MemberModel]) -> Network:
    """Join the networks. Heads on one frozen backbone go without it; others hold their own."""
    backbones = {model.backbone and model.backbone.spec.checksum for model in models}
    networks = [model.predictor.network for model in models]
    for at, model in enumerate(models):
        if model.backbone and len(backbones) > 1:
            networks[at] = with_backbone(model.predictor, model.backbone.layer).network
    first, *others = networks
    shares_prefix = bool(first.prefix_of) and all(_same_prefix(first, other) for other in others)
    return Ensemble(networks, shares_prefix=shares_prefix)


def _same_prefix(one: Network, other: Network) -> bool:
    """Tell whether two networks have the same frozen stages, which then need to run only once."""
    if not other.prefix_of or type(one.encoder) is not type(other.encoder):
        return False
    ours, theirs = (
        [w for stage in own.stages[: own.frozen_stages] for w in stage.get_weights()]
        for own in (one.encoder, other.encoder)
    )
    return len(ours) == len(theirs) and all(map(np.array_equal, ours, theirs))
