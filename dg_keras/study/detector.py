"""What detectors got wrong."""

from collections.abc import Iterator, Mapping, Sequence

from dg_keras.data.dataset import Example
from dg_keras.metrics.detection import SCORE_THRESHOLD
from dg_keras.pages.attempts import Attempt, Mistake

NOTE = "The test images with the lowest accuracy. True boxes are blue, and predicted ones pink."
PICTURES, PICTURE_SIDE, HAS_CONFUSIONS = 4, 384, False


def galleries(
    heading: str, examples: Sequence[Example], attempts: Mapping[str, Attempt]
) -> dict[str, list[Mistake]]:
    return {f"{heading}: {name}": list(_worst(examples, each)) for name, each in attempts.items()}


def _worst(examples: Sequence[Example], attempt: Attempt) -> Iterator[Mistake]:
    """Those with the lowest accuracy; of equals, those with most objects."""
    missed = [pair for pair in zip(examples, attempt.values, strict=True) if pair[1] < 1]
    missed.sort(key=lambda pair: (pair[1], -len(pair[0].box_labels)))
    for example, score in missed[:PICTURES]:
        boxes = attempt.said[example.name].above(SCORE_THRESHOLD).boxes
        assert boxes is not None
        detail = f"{len(example.box_labels)} true, {len(boxes)} predicted"
        yield Mistake(example, f"{example.domain}: {100 * score:.0f}%", detail, boxes.tolist())
