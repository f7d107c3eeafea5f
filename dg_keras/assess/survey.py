"""One pass of a model over a site's images."""

from array import array
from collections import Counter
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from dg_keras.data.prediction import Prediction, Scale
from dg_keras.errors import UserError
from dg_keras.labelling.usefulness import uncertainty_of
from dg_keras.predict.reference import Reference, reasons_in_words

ORDINARY_SHARE = 0.15  # The share of unfamiliar images above which a site is `doubtful`.
ALARMING_SHARE = 0.5  # The share from which it is `unfamiliar`.
MOST_SAMPLED = 2048


class AssessedImage(NamedTuple):
    """A row of images.csv."""

    image_name: str
    answer: int | str
    """Its count, or its label."""
    novelty: float
    """Its distance from the training images; above 1 is unlike them. NaN at a mosaic's edge."""
    unfamiliar: bool
    reasons: list[str]


@dataclass(frozen=True, eq=False)
class Survey:
    """A few numbers for each image that could be read, and more for a sample of them."""

    names: list[str]
    counts: list[dict[str, int]]
    """Each image's objects by class; or its label, once."""
    scales: list[Scale | None]
    """The scale at which a detector read each image."""
    novelty: np.ndarray
    reasons: np.ndarray
    confidence: np.ndarray
    """The score of each image's label, as `predict` gives it. NaN for a detector."""
    broken: list[str]
    """The error of each image that could not be read."""
    sampled: np.ndarray
    """The positions of a uniform sample, which has a row in each of the fields below."""
    features: np.ndarray
    uncertainty: np.ndarray
    probabilities: np.ndarray
    """The probability of each class. For a detector it has no columns."""
    objects: dict[str, Prediction] = field(default_factory=dict)
    """The boxes that count, in the images of that sample and in every patch of a mosaic."""

    @property
    def familiar(self) -> set[str]:
        return set(compress(self.names, self.reasons == 0))

    def answer_to(self, name: str) -> Prediction:
        """Give a sampled image's boxes that count, or its label."""
        at = self.names.index(name)
        return self.objects.get(name) or Prediction(tuple(self.counts[at]), self.confidence[[at]])

    def image(self, at: int) -> AssessedImage:
        counts, reasons = self.counts[at], reasons_in_words(self.reasons[at])
        answer = min(counts) if self.probabilities.size else sum(counts.values())
        return AssessedImage(
            self.names[at], answer, float(self.novelty[at]), bool(reasons), reasons
        )


def survey(
    attempts: Iterable[tuple[str, Prediction | UserError]],
    count: int,
    reference: Reference,
    threshold: float,
    patches: Collection[str] = (),
) -> Survey:
    """Compare the `attempts` of an observing predictor on `count` images with the reference."""
    drawn = set(np.random.default_rng(0).permutation(count)[:MOST_SAMPLED].tolist())
    names, counts, scales, numbers = list[str](), [], [], array("f")
    shared: dict[Hashable, Any] = {}  # Few answers and scales differ, among however many images.
    sample: list[tuple] = []
    broken, objects = [], {}
    for position, (name, attempt) in enumerate(attempts):
        if isinstance(attempt, UserError):
            broken.append(str(attempt))
            continue
        seen, sure = attempt.observation, attempt.above(threshold)
        novelty, reasons = reference.compare(seen, attempt.scale) if seen else (np.nan, 0)
        is_sampled = bool(seen) and (position in drawn or not sample)
        if seen and is_sampled:
            # Copies, since a row would keep its whole batch in memory.
            shares = np.array(() if seen.probabilities is None else seen.probabilities)
            doubt = uncertainty_of(attempt, threshold)
            sample.append((len(names), seen.features.mean(0), doubt, shares))
        if sure.boxes is not None and (is_sampled or name in patches):
            objects[name] = sure
        confidence = attempt.scores[0] if attempt.boxes is None else np.nan
        found = dict(Counter(sure.labels))
        names.append(name)
        counts.append(shared.setdefault(tuple(found.items()), found))
        scales.append(shared.setdefault(attempt.scale, attempt.scale))
        numbers.extend((novelty, reasons, confidence))
    if not names:
        raise UserError("\n  ".join(["None of the images could be read:", *broken]))
    if not sample:
        raise UserError("The images are all black or all white, so there is nothing to assess.")
    columns = np.reshape(numbers, (-1, 3)).T
    sampled, features, uncertainty, probabilities = map(np.array, zip(*sample, strict=True))
    return Survey(
        names=names,
        counts=counts,
        scales=scales,
        novelty=columns[0],
        reasons=columns[1].astype(np.uint8),
        confidence=columns[2],
        broken=broken,
        sampled=sampled,
        features=features,
        uncertainty=uncertainty,
        probabilities=probabilities,
        objects=objects,
    )
