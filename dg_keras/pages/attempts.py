"""How a report shows what models got wrong. Each task has a module of these names."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from dg_keras.data.dataset import Example
from dg_keras.data.prediction import Prediction


class Attempt(NamedTuple):
    """One model's answers by image name, and the score of each example in order."""

    said: Mapping[str, Prediction]
    values: np.ndarray


class Mistake(NamedTuple):
    example: Example
    caption: str
    detail: str
    boxes: Sequence[Sequence[float]] = ()


class Mistakes(Protocol):
    NOTE: str
    """What a gallery shows."""
    PICTURE_SIDE: int
    HAS_CONFUSIONS: bool

    def confusions(self, examples: Sequence[Example], attempt: Attempt) -> Counter[tuple[str, str]]:
        """Counts of (true class, predicted class), if it `HAS_CONFUSIONS`."""

    def galleries(
        self, heading: str, examples: Sequence[Example], attempts: Mapping[str, Attempt]
    ) -> dict[str, list[Mistake]]:
        """The worst mistakes of the named attempts at one split, by title."""
