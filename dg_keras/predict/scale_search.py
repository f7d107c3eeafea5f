"""The rule by which a detector's own answers choose a scale. It needs no network."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Evidence(NamedTuple):
    """The boxes that a detector found in some images or windows."""

    scores: np.ndarray
    sides: np.ndarray  # In the network's pixels.

    @classmethod
    def joined(cls, parts: Sequence["Evidence"]) -> "Evidence":
        scores, sides = [part.scores for part in parts], [part.sides for part in parts]
        return cls(np.concatenate([[], *scores]), np.concatenate([[], *sides]))


class Choice(NamedTuple):
    step: int
    fits: bool = True


Probe = Callable[[int], Evidence]


@dataclass(frozen=True)
class Rule:
    threshold: float
    box_side: float | None
    sides: tuple[float, float] | None

    def is_doubtful(self, found: Evidence) -> bool:
        return self.sureness(found) < self.threshold + 0.12

    def sureness(self, found: Evidence) -> float:
        scores = found.scores[found.scores > self.threshold]
        return self.threshold + float((scores - self.threshold).sum()) / (len(scores) + 5)

    def best(self, probe: Probe, start: int, steps: range, others: Sequence[int]) -> Choice:
        def value(step: int) -> float:
            return self.sureness(probe(step)) if step in steps else -math.inf

        best = max([start, *others], key=value)
        while (better := max([best, best - 1, best + 1], key=value)) != best:
            best = better
        return Choice(best if value(best) > value(start) + 0.03 else start)
