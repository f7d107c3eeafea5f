"""The one rule for keeping a changed model: a gain that noise would rarely give, and no loss."""

import importlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, cast

import numpy as np
from scipy import stats

from dg_keras.config.keys import Config
from dg_keras.data.dataset import Example
from dg_keras.metrics.scoring import positions_by_key
from dg_keras.runs.recorded import Recorded
from dg_keras.tasks.task import Task

if TYPE_CHECKING:
    from dg_keras.pipeline.training_batches import Inputs, Loader
    from dg_keras.predict.predictor import Predictor


MOST_CHANCE = 1 / 32
"""That of five gains in a row. Up to two changes are tried, so the usual 5% would be lax."""
_ROUNDING = 1e-9
_MOST_TERMS = 200
"""More groups are pooled into this many, which keeps the test valid and quick."""


class Score(NamedTuple):
    """The ratio of two sums over the same images. Higher is better."""

    points: np.ndarray
    out_of: np.ndarray

    @classmethod
    def mean_of(cls, values: Sequence[float] | np.ndarray) -> "Score":
        return cls(np.asarray(values, float), np.ones(len(values)))

    @property
    def value(self) -> float:
        return float(self.points.sum() / (self.out_of.sum() or 1))

    def gains_over(self, old: "Score") -> np.ndarray:
        """Each image's part in the change. Their sum is positive just if this score is higher."""
        gains = (self.points - old.points) - old.value * (self.out_of - old.out_of)
        return np.where(np.abs(gains) > _ROUNDING, gains, 0)


@dataclass(frozen=True)
class Evidence:
    """How a new model did against the old one, on images that neither was fitted to."""

    score: str
    images: int
    better: int
    worse: int
    chance: float
    """How often a model that is no better would gain as much; 1 if there is no gain."""
    losses: list[str]
    """The other scores that fell."""

    @classmethod
    def of(
        cls,
        score: str,
        old: Mapping[str, Score],
        new: Mapping[str, Score],
        groups: np.ndarray,
        rough: Collection[str] = (),
    ) -> "Evidence":
        """Test the gain in `score`, which the change is for, and see that no other score falls.

        Args:
            groups: a number from 0 for each image, shared by those that are not independent.
            rough: scores that one image can swing, whose fall counts only if it is beyond noise.
        """

        def fell(name: str) -> bool:
            losses = -new[name].gains_over(old[name])
            if name in rough:
                return chance_of(np.bincount(groups, losses)) <= MOST_CHANCE
            return losses.sum() > _ROUNDING

        gains = new[score].gains_over(old[score])
        return cls(
            score=score,
            images=len(gains),
            better=int(np.count_nonzero(gains > 0)),
            worse=int(np.count_nonzero(gains < 0)),
            chance=chance_of(np.bincount(groups, gains)),
            losses=[name for name in old if name != score and fell(name)],
        )

    @property
    def suffices(self) -> bool:
        return self.chance <= MOST_CHANCE and not self.losses

    def in_words(self, model: str) -> str:
        facts = (
            f"In {self.score.replace('_', ' ')}, {model} did better on {self.better:,} of "
            f"{self.images:,} images, and worse on {self.worse:,}."
        )
        if self.chance == 1:
            return f"{facts} In all, that is no gain."
        often = f"{self.chance:.1%}" if self.chance >= 0.001 else "under 0.1%"
        facts += f" Noise alone gives such a gain {often} of the time"
        if self.chance > MOST_CHANCE:
            return f"{facts}, and the limit is {MOST_CHANCE:.1%}. More labels may settle it."
        if self.losses:
            return f"{facts}, but it was worse in {' and '.join(self.losses).replace('_', ' ')}."
        return f"{facts}."


def chance_of(gains: np.ndarray) -> float:
    """How often their sum would be as large, if each independent gain were as likely a loss."""
    gains = gains[np.abs(gains) > _ROUNDING]
    if gains.sum() <= _ROUNDING:
        return 1.0
    if len(gains) == 1:
        return 0.5
    terms = np.bincount(np.arange(len(gains)) % _MOST_TERMS, gains)
    test = stats.permutation_test(
        [terms], np.sum, permutation_type="samples", alternative="greater", rng=0
    )
    return float(test.pvalue)


# SEAM What adapting a finished model asks of a task. Each task has a module of these names.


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
        groups = list(positions_by_key(list(map(str, self.groups_of(examples)))).values())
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
    return cast(Adapting, importlib.import_module(f"{__package__}.{KINDS[task.name]}"))


KINDS = {"classification": "classifier", "detection": "detector"}
