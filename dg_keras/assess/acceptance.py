"""The confidence from which a classifier's answers may be accepted, by a hand check.

This is Learn then Test (Angelopoulos et al. 2021). Thresholds are tried from the highest down, each
by the exact binomial test of the checked images that it accepts, until one fails. That order needs
no labels, so the many tests together risk no more than one. A single early error would end it, so
there are several starting points, which share the risk; a run that reaches the next start hands
its share on (the fallback procedure of Wiens 2003).
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from itertools import count, pairwise
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from dg_keras.assess.estimates import FLAWS, PairedAnswers
from dg_keras.errors import UserError, counted

RISK = 0.05
"""The chance of a sample by which a threshold is wrongly certified."""
THRESHOLDS = np.unique(
    [step / 1000 for step in range(1001)]
    + [round(1 - step / 10**digits, digits) for digits in range(4, 8) for step in range(100)]
)[::-1]
"""The candidates: short decimals, which can be typed exactly. Scores crowd near 1, as these do."""
FEWEST_FOR_A_RATE = 10  # A forecast rests on at least so many checked images.
_FORECASTS = 32  # The numbers of further labels that are tried, before a bisection.


class Certificate(NamedTuple):
    at: int
    """The threshold's position in `THRESHOLDS`."""
    risk: float
    """The part of `RISK` with which it was tested."""


class Acceptance(NamedTuple):
    """What a hand check shows of accepting images at a stated error."""

    text: str
    more: int | None = 0
    """The further labels that should find a threshold, or None if no number is likely to."""
    min_confidence: float | None = None
    share: float = 0.0
    error_high: float | None = None

    def as_json(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("min_confidence", "share", "error_high")}


def require_max_error(max_error: object, is_detector: bool, is_checked: bool) -> None:
    """Refuse a --max_error that is no share, or that nothing could show."""
    if is_detector:
        raise UserError(
            "--max_error finds which of a classifier's labels to accept, but this run is a "
            "detector. For the precision of its total, give --margin."
        )
    if not isinstance(max_error, Real) or not 0 < float(max_error) < 1:
        raise UserError(
            f"--max_error is a share above 0 and below 1, such as 0.05 for 5%; not {max_error!r}."
        )
    if not is_checked:
        raise UserError(
            "--max_error needs labels made by hand. Run this without it, fill in the to_check.csv "
            "that it writes, and give that as --checked."
        )


def fewest_labels(max_error: float, risk: float = RISK) -> int:
    """Count the labels that bound the error by `max_error`, if all are right."""
    return math.ceil(math.log(risk) / math.log1p(-max_error))


def starting_points(labels: int, max_error: float) -> list[int]:
    """Give the numbers of labels at which a run of tests starts, as many as `labels` allow.

    The first is the fewest that could pass on its share of the risk, and each is twice the last.
    """
    starts: list[int] = []
    for runs in count(1):
        first = fewest_labels(max_error, RISK / runs)
        if first * 2 ** (runs - 1) > labels:
            break
        starts = [first * 2**run for run in range(runs)]
    return starts


def certify(labels: np.ndarray, errors: np.ndarray, max_error: float) -> Certificate | None:
    """Find the last threshold that passes, given the labels and the errors that each accepts."""
    starts = np.searchsorted(labels, starting_points(labels[-1], max_error)).tolist()
    found, risk = None, 0.0
    for start, end in pairwise([*starts, len(labels)]):
        risk += RISK / len(starts)
        chances = stats.binom.cdf(errors[start:end], labels[start:end], max_error)
        passed = int(np.logical_and.accumulate(chances <= risk).sum())
        if passed:
            found = Certificate(start + passed - 1, risk)
        if start + passed < end:
            risk = 0.0
    return found


def acceptance_of(
    answers: PairedAnswers,
    confidence: Sequence[float] | np.ndarray,
    max_error: float,
    flaw: str | None = None,
) -> Acceptance:
    """Certify the lowest threshold that the checked images can; or say what would.

    Args:
        answers: those of the whole site, in the order in which they are sampled.
        confidence: each image's score, or NaN for an unfamiliar one, which is never accepted.
        max_error: the share of the accepted images that may be wrong.
        flaw: the reason that the checked images are no fair sample, as a key of `FLAWS`.
    """
    aim = f"at most {100 * max_error:g}%"
    if flaw:
        return Acceptance(f"No image can be accepted: a bound on the error is {FLAWS[flaw]}.", None)
    tally = _Tally(answers, confidence)
    if not (found := certify(tally.labels, tally.errors, max_error)):
        more, advice = tally.advice(max_error)
        lack = f"These labels show no confidence at which {aim} of the accepted images are wrong."
        return Acceptance(f"{lack} {advice}", more)

    accepted, labels, errors = (
        int(counts[found.at]) for counts in (tally.images, tally.labels, tally.errors)
    )
    # Of the thresholds that accept these same images, the highest is the safest for later ones.
    threshold = float(THRESHOLDS[np.searchsorted(tally.images, accepted)])
    share = accepted / len(confidence)
    bound = float(stats.beta.isf(found.risk, errors + 1, labels - errors))
    text = (
        f"With --min_confidence {threshold:.7g}, `dg-keras predict` accepts {accepted:,} of these "
        f"images ({share:.0%}), and with {1 - RISK:.0%} confidence {aim} of those are wrong. It "
        f"was wrong on {errors:,} of the {labels:,} that you checked among them."
    )
    return Acceptance(text, 0, threshold, share, min(bound, max_error))


class _Tally:
    """The site's `images`, the `labels` and the `errors` that each of `THRESHOLDS` accepts."""

    def __init__(self, answers: PairedAnswers, confidence: Sequence[float] | np.ndarray) -> None:
        # The first threshold that accepts each image, as `is_accepted` compares. NaN sorts last.
        scores = np.asarray(confidence, np.float32)
        firsts = np.searchsorted(-THRESHOLDS.astype(np.float32), -scores)
        is_checked = answers.is_checked
        tested = [at for at in np.flatnonzero(is_checked).tolist() if at not in answers.trained_on]
        wrong = [at for at in tested if answers.predicted[at] != answers.true[at]]
        self.images = self._accepted(firsts)
        self.labels, self.errors = self._accepted(firsts[tested]), self._accepted(firsts[wrong])
        self._checked, self._unchecked = int(is_checked.sum()), firsts[~is_checked]
        # The few surest images show little alone, so they take the rate of a few more.
        enough = np.searchsorted(self.labels, min(FEWEST_FOR_A_RATE, self.labels[-1]))
        self._judged_at = np.maximum(np.arange(len(THRESHOLDS)), enough)
        self._rates = (self.errors / np.maximum(self.labels, 1))[self._judged_at]

    def advice(self, max_error: float) -> tuple[int | None, str]:
        """Give the further labels that should certify a threshold, if any would, and a sentence."""
        more = self._fewest_more(max_error)
        if not (more and (found := self._forecast(more, max_error))):
            return None, self._why_none_would(max_error)
        if self.errors[-1]:
            # Just enough would often fall short, and each further try may be a lucky one. With
            # twice the labels in all, one more try mostly settles it.
            more = min(2 * more + self._checked, len(self._unchecked))
        accepted = counted(int(self.images[found.at]), "image")
        return more, (
            f"About {counted(more, 'more label')} would show one, and accept some {accepted}, if "
            "the model's mistakes stay as rare as they have been. Label them all before you try "
            "again."
        )

    def _fewest_more(self, max_error: float) -> int | None:
        def suffice(more: int) -> bool:
            return self._forecast(more, max_error) is not None

        # More labels bring more starting points, so a number may fail where a smaller one passes.
        sizes = np.geomspace(1, len(self._unchecked) + 1, _FORECASTS).round().astype(int) - 1
        for fewer, more in pairwise(np.unique(sizes).tolist()):
            if suffice(more):
                return bisect_left(range(more), True, lo=fewer + 1, key=suffice)
        return None

    def _why_none_would(self, max_error: float) -> str:
        best, fewest = self._judged_at[self._rates.argmin()], fewest_labels(max_error)
        remedy = "fit the model to the site with `dg-keras adapt`, or allow a higher --max_error"
        if self.images[-1] < fewest:
            return (
                f"There are too few images: it takes {fewest:,} that are familiar to the model, "
                f"and the site has {self.images[-1]:,}. Give more images, {remedy}."
            )
        if self.errors[best]:
            return (
                "More labels are unlikely to help: at its best, the model is wrong on "
                f"{self.errors[best]:,} of the {self.labels[best]:,} checked images that it is "
                f"surest of. You could {remedy}."
            )
        return (
            "More labels are unlikely to help: too few images score higher than the model's "
            f"surest mistake. Give more images, {remedy}."
        )

    def _forecast(self, more: int, max_error: float) -> Certificate | None:
        """Certify as if the next rows were labelled, and were wrong as often as those so far."""
        added = self._accepted(self._unchecked[:more])
        return certify(self.labels + added, self.errors + np.ceil(self._rates * added), max_error)

    @staticmethod
    def _accepted(firsts: np.ndarray) -> np.ndarray:
        return np.bincount(firsts, minlength=len(THRESHOLDS) + 1)[:-1].cumsum()
