"""Feeding a stored network as its run fed it, so that the run's cached maps and features serve."""

from collections.abc import Sequence

from dg_keras.cache.feeder import Feeder
from dg_keras.data.dataset import Example
from dg_keras.data.io.image_facts import Facts
from dg_keras.pipeline.training_batches import Inputs, Loader
from dg_keras.predict.model import load_predictor
from dg_keras.tasks import task_named
from dg_keras.training.earlier_run import EarlierRun


class StoredModel:
    """A copy of a run's model, which may be changed, and the `Supply` for it."""

    def __init__(self, run: EarlierRun, facts: Facts) -> None:
        """`facts` are those of every image that it will be fed."""
        self.config, self.facts, self.task = run.config, facts, task_named(run.recorded.task)
        self.recorded = run.recorded
        self.predictor, self.backbone = predictor, _ = load_predictor(run.folder)
        self.feeder = Feeder(run.config, run.recorded, facts, self.backbone)
        self.feeder.attach(predictor)

    def inputs(self, examples: Sequence[Example]) -> Inputs:
        return self.feeder.inputs(examples)

    def epoch(self, examples: Sequence[Example]) -> tuple[list[Example], Loader]:
        epoch = self.task.epoch(self.config, list(examples), self.facts)
        return epoch, self.feeder.tuning_loader(epoch)
