"""The model that runs combine into, and its answers, from all that is stored or cached."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

from dg_keras.data.checks import Facts
from dg_keras.data.dataset import DomainDataset, Example
from dg_keras.data.model_output import Prediction
from dg_keras.errors import UserError
from dg_keras.inference.frozen_backbone import inputs_of
from dg_keras.inference.stored_model import open_model, stored_network
from dg_keras.networks.backbones.engine import Engine
from dg_keras.networks.network import Network
from dg_keras.networks.weight_average import average_into
from dg_keras.pipeline.image_maps import ImageMaps
from dg_keras.pipeline.map_cache import MapCache
from dg_keras.runs.loaded_data import LoadedData
from dg_keras.sweep.combining.members import Member
from dg_keras.tasks import task_named
from dg_keras.tasks.ensembling import ensembling_of

Answers = dict[str, Prediction]


class OpenModel:
    """A member's model, which reads the features or maps that its run cached."""

    def __init__(self, member: Member, facts: Facts, loaded: LoadedData) -> None:
        self.predictor, self.backbone = predictor, backbone = open_model(member.folder)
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
        average_into(self.network(), (stored_network(other.folder) for other in members[1:]))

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
