"""A photo with what the network has found in it so far, and reading it as training did.

A rule, such as the search for a scale, asks the network only for the readings that a photo lacks.
Without a network it can thus go through stored readings, and tell whether they are all it needs.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from dg_keras.data.prediction import Prediction
from dg_keras.errors import UserError
from dg_keras.predict.reference import measured

if TYPE_CHECKING:
    from dg_keras.predict.predictor import Predictor

Attempt = Prediction | UserError


@dataclass(eq=False)
class KnownPhoto:
    """An image or a mosaic, or a row of features."""

    source: Any
    size: tuple[int, int] | None = None
    readings: dict[str, Any] = field(default_factory=dict)
    """What the network has found, by a name that says all about how it was asked."""


class Unread(Exception):
    """A reader with no network was asked for readings that so many photos or windows lack."""

    def __init__(self, count: int) -> None:
        self.count = count


class Reader:
    """Reads photos whole, or in the run's tiles. Until it is `using` a predictor, it pickles."""

    own_predictor: "Predictor | None" = None

    def using(self, predictor: "Predictor") -> Self:
        other = copy.copy(self)
        other.own_predictor = predictor
        return other

    def as_usual(
        self, photos: Sequence[KnownPhoto], factors: Sequence[float] = ()
    ) -> list[Attempt]:
        """Predict on photos together. `factors` are the scales that this comes to for each."""
        wanted = list(zip(photos, factors or [1.0] * len(photos), strict=True))
        if unread := [pair for pair in wanted if usual_name(pair[1]) not in pair[0].readings]:
            inputs: Any = [photo.source for photo, _ in unread]
            inputs = np.array(inputs) if isinstance(inputs[0], np.ndarray) else inputs
            attempts = self.needed_for(len(unread)).attempts(inputs)
            for (photo, factor), found in zip(unread, attempts, strict=True):
                if isinstance(found, Prediction) and found.observation:
                    found = replace(found, observation=measured(found.observation, factor))
                photo.readings[usual_name(factor)] = found
        return [photo.readings[usual_name(factor)] for photo, factor in wanted]

    def needed_for(self, count: int) -> "Predictor":
        """Give the network, to read so many photos. Without one, the unit must go to a worker."""
        if self.own_predictor is None:
            raise Unread(count)
        return self.own_predictor


def usual_name(factor: float) -> str:
    """Name a usual reading. Its sharpness is measured at this scale."""
    return f"usual {float(factor)}"
