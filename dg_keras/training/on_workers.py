"""A plan on a cluster's workers, which make it again, since it holds the whole data set.

What the hardware would decide stays as the caller settled it, so that no study mixes precisions.
"""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from dg_keras.backend.devices import dtype_policy
from dg_keras.backend.units import Once, Workers
from dg_keras.backend.worker import UnfitWorker
from dg_keras.cache.features import FrozenBackbone, engine_for_worker
from dg_keras.cache.feeder import Feeder, Helpers, Twin
from dg_keras.config import trust, user_code
from dg_keras.config.keys import Config
from dg_keras.data.dataset import images_of
from dg_keras.data.io.images import some_files
from dg_keras.predict.model import predictor_for
from dg_keras.runs.recorded import Recorded
from dg_keras.runs.run_data import LoadedData, data_files
from dg_keras.training.building import starting_network
from dg_keras.training.fold_runs import silence
from dg_keras.training.plan import Plan, make_plan


@dataclass(frozen=True)
class SentPlan:
    """All that a worker needs in order to make a plan again."""

    arguments: dict[str, Any]
    config: Config
    recorded: Recorded
    loaded: Once[LoadedData]
    trust_code: bool

    @classmethod
    def of(cls, plan: Plan, workers: Workers) -> Self:
        loaded = Once(LoadedData, name=f"data of {workers.name}")
        return cls(plan.arguments, plan.config, plan.recorded, loaded, trust.is_granted())

    def remade(self, **keys: Any) -> Plan:
        """Make the plan, with these config keys. If a lost worker began the run, it goes on."""
        recorded, given = self.recorded, self.arguments["given"]
        engine_for_worker(recorded.engine)
        with trust.granted(self.trust_code), silence():
            plan = make_plan(
                loaded=self.loaded(), **self.arguments | {"given": given.replace(**keys)}
            )
        # Pickling can reorder a Python class's members, which changes its checksum.
        objects = {
            key: recorded.checksums[key]
            for key, names in self.config.user_code.items()
            if not all(map(user_code.file_in, names))
        }
        ours = plan.recorded.checksums | objects | {"dataset": plan.recorded.data_fingerprint}
        for key, checksum in (recorded.checksums | {"dataset": recorded.data_fingerprint}).items():
            if ours.get(key) != checksum:
                raise UnfitWorker(
                    f"reads another {key} than this machine does. Either its files have just "
                    "changed, or they are not on a shared file system."
                )
        pinned = {"engine": recorded.engine, "checksums": recorded.checksums}
        return replace(
            plan,
            config=plan.config.replace(precision=self.config.precision),
            recorded=plan.recorded.model_copy(update=pinned),
        )

    def twin(self) -> Twin:
        """Make the run's feeder, to fill its cache. It trains nothing, so one device will do."""
        plan = replace(self.remade(devices=1), config=self.config, recorded=self.recorded)
        config, recorded, parts = plan.config, plan.recorded, plan.splits.parts
        feeder = Feeder(config, recorded, plan.facts, None, plan.own_augmentations)
        if recorded.caches_prefix:
            with dtype_policy("float32"), trust.granted(self.trust_code), silence():
                network = starting_network(plan, feeder.inputs(parts["train"]))
            feeder.attach(predictor_for(config, network, recorded.classes))
        return Twin(feeder, parts)


def feeder_of(plan: Plan, backbone: FrozenBackbone | None, workers: Workers) -> Feeder:
    """Make a plan's feeder, which has `workers` compute what its cache lacks."""
    helpers = Helpers(workers, SentPlan.of(plan, workers).twin, partial(files_of, plan))
    return Feeder(plan.config, plan.recorded, plan.facts, backbone, plan.own_augmentations, helpers)


def files_of(plan: Plan) -> list[str | Path]:
    """List the files and folders that a plan rests on, with a few of its images."""
    config = plan.config
    code = [user_code.file_in(name) for names in config.user_code.values() for name in names]
    others = [plan.arguments["given"].preset, config.backbone, config.detector_weights]
    others += [config.init_from, plan.folder.path, *code, *data_files(config)]
    images = images_of(plan.dataset.examples) if plan.dataset.has_images else []
    return [*filter(None, others), *some_files(images)]
