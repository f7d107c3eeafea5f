"""The rule by which a detector's own answers choose a scale. It needs no network.

A detector is surest of its boxes near the scale that it learnt. Two or three steps away it still
returns many, as large as those of training, but with scores around its threshold. So a search
strides outwards until some scale stands above that level, climbs to the peak, and takes it only if
its lead is more than chance. The boxes' size follows the training size, and only breaks ties.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

MOST_STEPS, MOST_STRIDDEN = 6, 4
"""How far beyond the usual reading, and beyond scale 1, a search climbs; and how far it strides."""
LARGE = 2  # The steps to scale 1 from which a photo may well show more ground than in training.
PROBED = 4  # The windows that a search reads at each step.
FAINTEST = 0.7  # The share of the threshold from which a box tells of the scale.
POWER = 2  # A score's weight is this power of it.
FALSE_LEVEL = 1.02  # The sureness of false boxes, over the threshold.
CLEAR_LEAD = 0.01  # The least gain in sureness for which a scale is left.
SCORE_SPREAD = 0.1  # About the standard deviation of boxes' scores.
LIKELY, UNLIKELY = 1.0, 2.5
"""The standard errors that a lead needs besides, by how likely a change of scale is."""
SIZE_WEIGHT = 0.07  # The sureness that boxes lose for being twice, or half, their training size.
SIZE_SPREAD = 0.5  # About the standard deviation of the base-2 logarithms of boxes' sides.
ODD_SIZE = 0.5  # The base-2 logarithm of a ratio of sizes that calls for a search.
ORDINARY_LEAD = 0.14  # The sureness over that level that is expected, if a run recorded none.
ORDINARY_FALL = 0.04  # How much less sure than expected a group may be, and need no search.
CLEAR, NEAR_PEAK, ODD, LOST = 0.8, 0.4, 0.3, 0.15
"""Shares of the way from that level to the expected sureness. Answers below the first call for
a search, and below the second for strides. An image below the third is checked, though its group
seems to be of one scale. Many boxes that stay below the last are of no objects."""
MANY_BOXES = 5  # In each window.


class FoundBoxes(NamedTuple):
    """The scores of the boxes in some windows, and their shorter sides in the network's pixels."""

    scores: np.ndarray
    sides: np.ndarray

    @classmethod
    def joined(cls, parts: Sequence["FoundBoxes"]) -> "FoundBoxes":
        scores, sides = [part.scores for part in parts], [part.sides for part in parts]
        return cls(np.concatenate([[], *scores]), np.concatenate([[], *sides]))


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
    """A group's or an image's step; and for a group, how its images are to be checked."""

    step: int
    fits: bool = True
    odd_below: float = 0.0  # The sureness under which an image is searched by itself.
    side: float | None = None  # Or the side from which its boxes must differ, for that.
    empty_is_odd: bool = False
    errors: float = UNLIKELY  # The standard errors by which its own step must then lead.


def sureness_of(scores: np.ndarray, threshold: float) -> float:
    """Average the scores near and above a threshold, with most weight on the highest.

    Boxes just under it count, since a wrong scale makes many; but so does a hard site at any scale.
    No result is below the level of false boxes.
    """
    scores = scores[scores > FAINTEST * threshold].astype(float)
    mean = np.average(scores, weights=scores**POWER) if len(scores) else 0
    return max(float(mean), FALSE_LEVEL * threshold)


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
    """

    threshold: float
    box_side: float | None = None
    expected: float | None = None
    takes_any_size: bool = False
    expects_objects: bool = True
    is_settled: bool = False

    def of_group(self, sample: Sequence[SearchedImage]) -> ChosenStep:
        """Choose a group's step, from a sample of its images."""
        if not sample:
            return ChosenStep(0)
        showing = sorted(sample, key=lambda image: not self._count(image.at(0, PROBED)))
        usual, one = _found_at(sample, 0), sample[0].step_of_one
        if self.takes_any_size:
            # Windows would cut the larger objects up, so they are only for photos that hide all.
            is_hidden = one >= LARGE and not self._reaches(usual, NEAR_PEAK)
            return ChosenStep(
                one if is_hidden and self._leads(showing[:PROBED], one, 0, UNLIKELY) else 0
            )
        chosen = ChosenStep(0)
        if self._is_doubtful(usual, len(sample), has_other_size=abs(one) >= LARGE):
            first = showing[:PROBED]
            chosen = self._best(first, 0, LIKELY)
            values = {step: self._value(_found_at(first, step)) for step in first[0].seen}
            if max(values.values()) > values[0]:  # Before a group moves, twice as many must agree.
                chosen = self._best(showing[: 2 * PROBED], 0, LIKELY)
        # Shrinking may have hidden objects that are too rare for the probes.
        is_hidden = not self._count(usual) or (one > LARGE and not self._reaches(usual, LOST))
        if chosen == ChosenStep(0) and one >= LARGE and is_hidden:
            chosen = ChosenStep(one)
        return self._with_check(chosen, sample) if chosen.fits and len(sample) > 1 else chosen

    def of_image(self, image: SearchedImage, group: ChosenStep) -> ChosenStep:
        """Choose the step of an image that has been seen at its group's."""
        found = image.seen[group.step]
        is_odd = self._sureness(found) < group.odd_below
        is_odd |= self._misfit(found, group.side) >= ODD_SIZE
        if not (is_odd if self._count(found) else group.empty_is_odd):
            return group
        own = self._best([image], group.step, group.errors)
        return group if own.step == group.step else own

    def _is_doubtful(self, usual: FoundBoxes, images: int, *, has_other_size: bool) -> bool:
        """Tell whether to search. For a few images it takes more, as it would slow them much."""
        is_as_expected = self.expected and self._sureness(usual) > self.expected - ORDINARY_FALL
        if images >= PROBED and (has_other_size or not is_as_expected):
            return True
        if not self._count(usual):
            return images >= PROBED or has_other_size or self.expects_objects
        return not self._reaches(usual, CLEAR) or self._misfit(usual, self.box_side) >= ODD_SIZE

    def _with_check(self, group: ChosenStep, sample: Sequence[SearchedImage]) -> ChosenStep:
        """Learn what is odd in a group, and from its oddest images whether it mixes scales."""
        found = {image: image.at(group.step, 1) for image in sample}
        own = {image: self._sureness(found[image]) for image in sample if self._count(found[image])}
        if not own:
            return group._replace(odd_below=self._base + CLEAR * self._lead)
        bests = [max(map(self._sureness, image.seen.values())) for image in own]
        lead = float(np.quantile(bests, 0.75)) - self._base
        side = self.box_side and self._side(FoundBoxes.joined(list(found.values())))
        wary = ChosenStep(group.step, True, self._base + CLEAR * lead, side, True)
        suspects = [image for image in own if self._misfit(found[image], side) >= ODD_SIZE]
        suspects += [x for x in sorted(own, key=own.__getitem__) if own[x] < self._base + lead / 2]
        suspects += [image for image in sample if image not in own][:2]
        if any(self.of_image(image, wary).step != group.step for image in suspects[:PROBED]):
            return wary._replace(errors=LIKELY)
        odd_below = min(self._base + ODD * lead, *own.values())
        return wary._replace(odd_below=odd_below, empty_is_odd=len(own) == len(sample))

    def _best(self, sample: Sequence[SearchedImage], start: int, errors: float) -> ChosenStep:
        """Find the peak, and take it if it leads `start` by so many standard errors."""
        steps, one = sample[0].steps, sample[0].step_of_one

        def value(step: int) -> float:
            return self._value(_found_at(sample, step))

        best = max([start, one], key=value)
        lowest, highest = min(one, 0) - MOST_STRIDDEN, max(one, 0) + MOST_STRIDDEN
        strides = [step for step in steps if lowest <= step <= highest and (step - start) % 2 == 0]
        for step in sorted(strides, key=lambda step: (abs(step - start), -step)):
            if self._reaches(_found_at(sample, best), NEAR_PEAK):
                break
            best = max([best, step], key=value)
        while value(best) > self._base:
            around = [step for step in (best, best - 1, best + 1) if step in steps]
            if (better := max(around, key=value)) == best:
                break
            best = better

        at_best = _found_at(sample, best)
        if self.is_settled and (
            abs(best) < LARGE or not self._leads(sample, best, start, UNLIKELY)
        ):
            return ChosenStep(start)
        if self._leads(sample, best, start, errors):
            # At the end of the steps, the peak may lie beyond.
            return ChosenStep(best, steps[0] < best < steps[-1] or self._reaches(at_best, CLEAR))
        # A detector that has barely learnt is no surer of its training images.
        can_tell = one > LARGE or bool(self.expected and self._lead > ORDINARY_LEAD / 2)
        has_many = self._count(_found_at(sample, start)) >= MANY_BOXES * max(len(sample), 2)
        return ChosenStep(start, not (can_tell and has_many) or self._reaches(at_best, LOST))

    def _leads(self, sample: Sequence[SearchedImage], step: int, other: int, errors: float) -> bool:
        ours, theirs = _found_at(sample, step), _found_at(sample, other)
        variance = 1 / max(self._count(ours, FAINTEST), 1)
        if self._sureness(theirs) > self._base:
            variance += 1 / self._count(theirs, FAINTEST)
        lead = self._value(ours) - self._value(theirs)
        return lead > CLEAR_LEAD + errors * SCORE_SPREAD * math.sqrt(variance)

    def _value(self, found: FoundBoxes) -> float:
        penalty = SIZE_WEIGHT * self._misfit(found, self.box_side)
        return max(self._sureness(found) - penalty, self._base)

    def _reaches(self, found: FoundBoxes, share: float) -> bool:
        """Tell whether answers get a share of the way from false boxes to what is expected."""
        return self._sureness(found) - self._base >= share * self._lead

    @property
    def _base(self) -> float:
        return FALSE_LEVEL * self.threshold

    @property
    def _lead(self) -> float:
        return max(self.expected - self._base, CLEAR_LEAD) if self.expected else ORDINARY_LEAD

    def _misfit(self, found: FoundBoxes, side: float | None) -> float:
        """Count the doublings between a side and that of the boxes, less what chance explains."""
        if not (side and (own := self._side(found))):
            return 0.0
        return max(abs(math.log2(own / side)) - SIZE_SPREAD / math.sqrt(self._count(found)), 0)

    def _side(self, found: FoundBoxes) -> float | None:
        sides = found.sides[found.scores > self.threshold]
        return float(np.median(sides)) if len(sides) else None

    def _sureness(self, found: FoundBoxes) -> float:
        return sureness_of(found.scores, self.threshold)

    def _count(self, found: FoundBoxes, share: float = 1) -> int:
        return int((found.scores > share * self.threshold).sum())


def _found_at(sample: Sequence[SearchedImage], step: int) -> FoundBoxes:
    return FoundBoxes.joined([image.at(step, max(PROBED // len(sample), 1)) for image in sample])
