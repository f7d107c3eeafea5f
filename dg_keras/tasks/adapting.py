"""What adapting a finished model asks of a task. Each task has a module of these names."""

import importlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, cast

import numpy as np

from dg_keras.data.dataset import Example
from dg_keras.metrics.scoring import grouped
from dg_keras.runs.recorded import Recorded
from dg_keras.settings.config import Config
from dg_keras.tasks.evidence import Evidence
from dg_keras.tasks.task import Task

if TYPE_CHECKING:
    from dg_keras.pipeline.training_batches import Inputs, Loader
    from dg_keras.tasks.serving import Predictor

FEWEST_LABELLED = 5
"""A gain on every one of four images would still be chance too often."""
OLD_MODEL = "the old model"


@dataclass(frozen=True)
class Site:
    """A new site's images. None is there twice, and classes are spelt as the run spells them."""

    labelled: Sequence[Example] = ()
    unlabelled: Sequence[Example] = ()
    counts: Mapping[Example, float] = field(default_factory=dict)
    """Of the labelled images that have a count alone."""
    learnt: Collection[Example] = ()
    """The labelled images that the old model was trained on. They are fitted to, never scored."""
    related: Mapping[Example, int] = field(default_factory=dict)
    """A number that labelled images share if they are of one group or burst, or are copies."""

    @property
    def tested(self) -> list[Example]:
        return [example for example in self.labelled if example not in self.learnt]

    def groups_of(self, examples: Sequence[Example]) -> np.ndarray:
        """A number from 0 for each image, which is its own unless others are related to it."""
        numbers: dict[int | Example, int] = {}
        keys = (self.related.get(example, example) for example in examples)
        return np.array([numbers.setdefault(key, len(numbers)) for key in keys], int)

    def can_test(self, examples: Sequence[Example]) -> bool:
        return len(set(self.groups_of(examples))) >= FEWEST_LABELLED

    def folds_of(self, examples: Sequence[Example], count: int, seed: int) -> list[np.ndarray]:
        """Positions to hold out in turn. Related images stay together."""
        groups = list(grouped(list(map(str, self.groups_of(examples)))).values())
        shuffled = [groups[at] for at in np.random.default_rng(seed).permutation(len(groups))]
        folds: list[list[int]] = [[] for _ in range(count)]
        for group in sorted(shuffled, key=len, reverse=True):
            min(folds, key=len).extend(group)
        return [np.array(fold) for fold in folds if fold]


@dataclass
class Change:
    """What became of the model. It is stored in the new run's results."""

    kept: str = OLD_MODEL
    cross_validation: dict[str, dict[str, float]] = field(default_factory=dict)
    """By model, its scores on labelled images that it was not fitted to. The old one is first."""
    evidence: dict[str, Evidence] = field(default_factory=dict)
    """For each new model."""
    classes: dict[str, Any] = field(default_factory=dict)
    """The kept model's recall and precision on those images."""
    disputed: list[Example] = field(default_factory=list)
    """Images without labels, on which a model that was not kept differs from the old one."""
    notes: list[str] = field(default_factory=list)
    of_results: dict[str, Any] = field(default_factory=dict)
    """The keys of results.json that it outdates."""


class Supply(Protocol):
    """Feeds a network as its run fed it."""

    config: Config
    recorded: Recorded

    def inputs(self, examples: Sequence[Example]) -> "Inputs":
        """As the predictor takes them."""

    def epoch(self, examples: Sequence[Example]) -> "tuple[list[Example], Loader]":
        """The example at each position of a pass over them, and training batches by position."""


class Adapting(Protocol):
    SHEET_COLUMN: str
    """What people fill in for an image, in a table such as to_check.csv."""
    MOST_UNLABELLED: int
    """How many images without labels it learns from; 0 if it needs labels."""
    REPLAYED: int
    """How many training images it wants beside the site's."""

    def adapt(
        self,
        predictor: "Predictor",
        site: Site,
        replayed: Sequence[Example],
        supply: Supply,
        seed: int,
    ) -> Change:
        """Change `predictor` and its network in place, or leave them as they were."""


def adapting_of(task: Task) -> Adapting:
    return cast(Adapting, importlib.import_module(f"{__package__}.{task.name}.adapting"))
