"""The one rule for keeping a changed model: a gain that noise would rarely give, and no loss.

The chance comes from a one-sided permutation test, which swaps the old and the new answers image
by image. Choosing by it flatters the winner a little, so only a fresh sample measures a new run.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from dg_keras.data.dataset import Example

OLD_MODEL = "the old model"
FEWEST_LABELLED = 5  # The fewest images that can show a gain: four wins are too often chance.
MOST_CHANCE = 1 / 32
"""The significance level: five gains in a row. Two changes may be tried, so 5% would be lax."""
_ROUNDING = 1e-9
_MOST_TERMS = 200  # Pooling more groups into this many keeps the test valid and quick.
_MOST_PATTERNS = 2**13  # Of signs. Where there are more, this many are drawn.


class PooledScore(NamedTuple):
    """A score that is the ratio of two sums over the same images. Higher is better."""

    points: np.ndarray
    out_of: np.ndarray

    @classmethod
    def mean_of(cls, values: Sequence[float] | np.ndarray) -> "PooledScore":
        return cls(np.asarray(values, float), np.ones(len(values)))

    @property
    def value(self) -> float:
        return float(self.points.sum() / (self.out_of.sum() or 1))

    def gains_over(self, old: "PooledScore") -> np.ndarray:
        """Give each image's part in the change. They add up to more than 0 if this is higher."""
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
    """The p-value: how often a model that is no better would gain as much; 1 without a gain."""
    losses: list[str]
    """The other scores that fell."""

    @classmethod
    def of(
        cls,
        score: str,
        old: Mapping[str, PooledScore],
        new: Mapping[str, PooledScore],
        groups: np.ndarray,
        noisy_scores: Collection[str] = (),
    ) -> "Evidence":
        """Test the gain in `score`, which the change is for, and see that no other score falls.

        Args:
            groups: a number from 0 for each image, shared by those that are not independent.
            noisy_scores: those that one image can swing. Their fall counts only beyond noise.
        """

        def fell(name: str) -> bool:
            losses = -new[name].gains_over(old[name])
            if name in noisy_scores:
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
        score = self.score.replace("_", " ").replace("brier", "Brier")
        facts = (
            f"In {score}, {model} did better on {self.better:,} of "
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


@dataclass
class Change:
    """The model that was kept and the evidence for it, as the new run's results store them."""

    kept: str = OLD_MODEL
    cross_validation: dict[str, dict[str, float]] = field(default_factory=dict)
    """Each model's scores on labelled images that it was not fitted to. The old one is first."""
    evidence: dict[str, Evidence] = field(default_factory=dict)
    classes: dict[str, Any] = field(default_factory=dict)
    """The kept model's recall and precision on those images."""
    added_classes: list[str] = field(default_factory=list)
    """The classes that the kept model has, and the old one lacks."""
    to_label: list[Example] = field(default_factory=list)
    """The images whose labels would teach the kept model most, the best first."""
    notes: list[str] = field(default_factory=list)
    results: dict[str, Any] = field(default_factory=dict)
    """New values for keys of results.json."""


def chance_of(gains: np.ndarray) -> float:
    """Find how often the sum would be as large, if each independent gain were as likely a loss."""
    gains = gains[np.abs(gains) > _ROUNDING]
    if gains.sum() <= _ROUNDING:
        return 1.0
    terms = np.bincount(np.arange(len(gains)) % _MOST_TERMS, gains)
    if 2 ** len(terms) <= _MOST_PATTERNS:
        flipped = np.arange(2 ** len(terms))[:, None] >> np.arange(len(terms)) & 1
    else:
        flipped = np.random.default_rng(0).integers(2, size=(_MOST_PATTERNS, len(terms)))
        flipped[0] = 0  # The pattern that was seen counts too.
    # The sum is no smaller if the terms whose signs are flipped add up to no gain.
    return float(np.mean(flipped @ terms <= _ROUNDING))
