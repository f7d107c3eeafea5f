"""The rule by which a detector's own answers choose a scale. It needs no network.

Answers have a merit: how sure the detector is of its boxes, less a penalty if they are not of the
training size. Neither would do alone, since sureness has a flat peak, and sizes are drawn towards
those of training. Images are searched if their merit falls short: a group's of the training
images', and an image's of its group's. They move to the peak if its lead is more than chance.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

STEP = math.sqrt(2)  # The ratio between neighbouring scales.
MOST_STEPS = 6  # How far a search goes beyond the usual reading, and beyond scale 1.
LARGE = 2  # The steps to scale 1 from which a photo may well show more ground than in training.
PROBED = 4  # The windows that a search reads at each step.
FAINTEST = 0.7  # The share of the threshold from which a box tells of the scale.
BEST_SIZE = 1.2  # Of the training size, since small objects are missed sooner than large ones.
LARGE_WEIGHT, SMALL_WEIGHT = 0.15, 0.4
"""The merit that boxes lose for being twice, and half, that size. Small objects get boxes that are
too large, and are the sooner missed."""
PADDING_WEIGHT = 0.05
"""The merit that padding costs a detector that has learnt zooms. Shrinking makes it surer, yet it
finds less than it does of objects that are somewhat large."""
SCORE_SPREAD = 0.1  # About the standard deviation of boxes' scores.
SHORTFALL = 0.06  # How far a merit may fall short, beyond chance, and call for no search.
IMAGE_SPREAD = 0.03  # How much further that of one image may, since a site's photos differ.
CLEAR_LEAD = 0.01  # The least gain in merit, beyond chance, for which a scale is left.
GROUP_ERRORS, IMAGE_ERRORS = 0.5, 1.5  # The standard errors that are put down to chance.
USUAL_LEAD = 0.18  # The sureness over the threshold that is expected, if a run recorded none.
SEEN, LOST = 0.55, 0.1
"""Shares of the way from the threshold to the expected sureness. Below the first, answers do not
show which way the peak lies. Many boxes that stay below the second are of no objects."""
MANY_BOXES = 5  # In each window.


class FoundBoxes(NamedTuple):
    """The scores of the boxes in some windows, and their shorter sides in the network's pixels."""

    scores: np.ndarray
    sides: np.ndarray
    filled: float = 1.0  # The share of a window's side that is not padding.

    @classmethod
    def joined(cls, parts: Sequence["FoundBoxes"]) -> "FoundBoxes":
        scores, sides = [part.scores for part in parts], [part.sides for part in parts]
        filled = min((part.filled for part in parts), default=1.0)
        return cls(np.concatenate([[], *scores]), np.concatenate([[], *sides]), filled)


@dataclass(eq=False)
class SearchedImage:
    """An image, and what has been found in it at each step from its usual reading."""

    probe: Callable[[int, int], FoundBoxes]
    """A function that detects at a step, in so many windows."""
    step_of_one: int
    """The step at which objects would be as many pixels wide as in training."""
    steps: range
    seen: dict[int, FoundBoxes] = field(default_factory=dict)

    def at(self, step: int, windows: int) -> FoundBoxes:
        if step not in self.seen:
            self.seen[step] = self.probe(step, windows)
        return self.seen[step]


class ChosenStep(NamedTuple):
    """A group's or an image's step; and for a group, what its images are held to."""

    step: int
    fits: bool = True
    merit: float = 0.0
    empty_is_odd: bool = False


def sureness_of(scores: np.ndarray, threshold: float) -> float:
    """Average the scores near and above a threshold, with most weight on the highest.

    Boxes just under it count, since a wrong scale makes many; but so does a hard site at any scale.
    No result is below the threshold.
    """
    scores = scores[scores > FAINTEST * threshold].astype(float)
    return max(float((scores**3).sum() / (scores**2).sum()) if len(scores) else 0, threshold)


@dataclass(frozen=True)
class ScaleSearch:
    """The search for one detector.

    Attributes:
        threshold: the run's own, so that a user's other one changes no scale.
        box_side: its training boxes' usual shorter side in the network's pixels, if they have one.
        expected: its `sureness_of` its training images, if that is known.
        takes_any_size: whether its objects came in all sizes, as people in pictures do.
        expects_objects: whether nearly all its training images held some.
        is_settled: whether a site's labels chose its usual reading, which then outranks a near one.
        learnt_zooms: whether it trained with the augmentation `zoom`.
    """

    threshold: float
    box_side: float | None = None
    expected: float | None = None
    takes_any_size: bool = False
    expects_objects: bool = True
    is_settled: bool = False
    learnt_zooms: bool = False

    def of_group(self, sample: Sequence[SearchedImage], groups: int = 1) -> ChosenStep:
        """Choose the step of one of so many groups, from a sample of its images."""
        if not sample:
            return ChosenStep(0)
        showing = sorted(sample, key=lambda image: not self._count(image.at(0, PROBED)))
        usual, one = _found_at(sample, 0), sample[0].step_of_one
        if self.takes_any_size:
            # Windows would cut the larger objects up, so they are only for photos that hide all.
            is_hidden = one >= LARGE and not self._reaches(usual, SEEN)
            moves = is_hidden and self._leads(showing[:PROBED], one, 0, IMAGE_ERRORS)
            return ChosenStep(one if moves else 0)
        # Many groups share the cost of a first look.
        step, first = 0, showing[: PROBED if groups <= 2 else PROBED // 2]
        if abs(one) >= LARGE or self._is_doubtful(usual, len(sample)):
            step = self._best(first, 0, GROUP_ERRORS)
        if step or not self._fits(first):  # Before a group moves, or is refused, more must agree.
            first = showing[: 2 * PROBED]
            step = self._best(first, 0, GROUP_ERRORS)
        # Shrinking may have hidden objects that are too rare for the probes.
        is_hidden = not self._count(usual) or (one > LARGE and not self._reaches(usual, LOST))
        if not (step or self._fits(first)):
            return ChosenStep(0, fits=False)
        if not step and one >= LARGE and is_hidden:
            step = one
        return self._with_check(step, sample) if len(sample) > 1 else ChosenStep(step)

    def of_image(self, image: SearchedImage, group: ChosenStep) -> ChosenStep:
        """Choose the step of an image that has been seen at its group's."""
        found = image.seen[group.step]
        is_odd = self._falls_short(found, group.merit - IMAGE_SPREAD, IMAGE_ERRORS)
        if self.takes_any_size or not (is_odd if self._count(found) else group.empty_is_odd):
            return group
        return group._replace(step=self._best([image], group.step, IMAGE_ERRORS))

    def _is_doubtful(self, usual: FoundBoxes, images: int) -> bool:
        """Tell whether to search a group. A few images get the benefit of the doubt."""
        if images >= PROBED and not (self.expected and self._count(usual)):
            return True
        if not self._count(usual):
            return self.expects_objects
        return self._falls_short(usual, self._expected, 0 if images >= PROBED else GROUP_ERRORS)

    def _with_check(self, step: int, sample: Sequence[SearchedImage]) -> ChosenStep:
        """Learn a group's usual merit, and whether its empty images are from another height."""
        empty = [image for image in sample if not self._count(image.at(step, 1))]
        merits = [max(map(self._merit, x.seen.values())) for x in sample if x not in empty]
        merit = float(np.median(merits)) if merits else self._expected
        moves = (self._best([image], step, IMAGE_ERRORS) != step for image in empty[:2])
        return ChosenStep(step, True, merit, not empty or (bool(merits) and any(moves)))

    def _best(self, sample: Sequence[SearchedImage], start: int, errors: float) -> int:
        """Find the peak, and take it if it leads `start` by so many standard errors."""
        steps, one = sample[0].steps, sample[0].step_of_one

        def merit(step: int) -> float:
            return self._merit(_found_at(sample, step))

        best = max([start, one], key=merit)
        # The same scene in more pixels is hardly likelier than a wider frame.
        if len(sample) > 1 and merit(best) > merit(start) + CLEAR_LEAD:
            start = best
        strides = [step for step in steps[2:-2] if (step - start) % 2 == 0]
        for step in sorted(strides, key=lambda step: (abs(step - start), -step)):
            if self._reaches(_found_at(sample, best), SEEN):
                break
            best = max([best, step], key=merit)
        for way in (1, -1) if self._count(_found_at(sample, best)) else ():
            foot = best
            while best + way in steps and merit(best + way) > merit(best):
                best += way
            if best != foot:
                break
        if self.is_settled and abs(best) < LARGE:
            return start
        return best if self._leads(sample, best, start, errors) else start

    def _fits(self, sample: Sequence[SearchedImage]) -> bool:
        """Tell whether a step that was tried gives sure boxes, or there are few to doubt."""
        tried = [_found_at(sample, step) for step in sample[-1].seen]
        # A detector that has barely learnt is no surer of its training images.
        has_learnt = (self.expected or 0) > self.threshold + USUAL_LEAD / 2
        can_tell = has_learnt or sample[0].step_of_one > LARGE
        has_many = self._count(_found_at(sample, 0)) >= MANY_BOXES * max(len(sample), 2)
        return not (can_tell and has_many) or any(self._reaches(found, LOST) for found in tried)

    def _leads(self, sample: Sequence[SearchedImage], step: int, other: int, errors: float) -> bool:
        ours, theirs = _found_at(sample, step), _found_at(sample, other)
        error = math.hypot(self._error(ours), self._error(theirs))
        return self._merit(ours) - self._merit(theirs) > CLEAR_LEAD + errors * error

    def _falls_short(self, found: FoundBoxes, merit: float, errors: float) -> bool:
        return merit - self._merit(found) > SHORTFALL + errors * self._error(found)

    def _merit(self, found: FoundBoxes) -> float:
        merit = sureness_of(found.scores, self.threshold)
        if self.learnt_zooms:
            merit -= PADDING_WEIGHT * (1 - found.filled)
        sides = found.sides[found.scores > self.threshold]
        if self.box_side and len(sides):
            doublings = np.log2(np.maximum(sides, 1) / (BEST_SIZE * self.box_side)).mean()
            merit -= (LARGE_WEIGHT if doublings > 0 else SMALL_WEIGHT) * float(doublings) ** 2
        return max(merit, self.threshold)

    def _error(self, found: FoundBoxes) -> float:
        """Give the standard error of a merit."""
        count = self._count(found, FAINTEST)
        return SCORE_SPREAD / math.sqrt(count) if count else 0.0

    def _reaches(self, found: FoundBoxes, share: float) -> bool:
        """Tell whether answers get a share of the way from the threshold to what is expected."""
        lead = sureness_of(found.scores, self.threshold) - self.threshold
        return lead >= share * (self._expected - self.threshold)

    @property
    def _expected(self) -> float:
        return self.expected or self.threshold + USUAL_LEAD

    def _count(self, found: FoundBoxes, share: float = 1) -> int:
        return int((found.scores > share * self.threshold).sum())


def _found_at(sample: Sequence[SearchedImage], step: int) -> FoundBoxes:
    return FoundBoxes.joined([image.at(step, max(PROBED // len(sample), 1)) for image in sample])
