"""The uncertainty that comes of photos showing only some of their plot.

Photos are taken to lie at random in a plot that is much larger than they are. Three of them say
little of how patchy it is, so each plot's variance is drawn towards that of all the plots, as in a
moderated t-test. No plot is taken to be more even than objects that fall at random.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

BORROWED_DEGREES = 4  # What the other plots weigh in a plot's variance, in photos of its own.
PATCHINESS_POWER = 1.5  # The variance between photos grows as this power of their mean count.


class Variance(NamedTuple):
    value: float
    degrees: float


def sampling_variances(
    counts: np.ndarray, unknown: np.ndarray, areas: np.ndarray, plots: Sequence[np.ndarray]
) -> list[Variance]:
    """Give the variance of a total, had its photos lain elsewhere: of all plots, and then of each.

    Args:
        counts: each photo's count, by hand or as corrected.
        unknown: the variance of each true count about that, which corrected counts do not show.
        areas: each photo's ground.
        plots: the positions of each plot's photos.
    """

    def spread(rows: np.ndarray) -> tuple[float, float, int]:
        """Give the mean count, and the sum of squares about the plot's density with its degrees."""
        mean, sizes = counts[rows].mean(), areas[rows] / areas[rows].mean()
        squares = ((counts[rows] - mean * sizes) ** 2).sum() + unknown[rows].mean() * (
            len(rows) - 1
        )
        # Empty photos do not show that a plot is empty.
        return max(mean, 1 / len(rows)), squares, len(rows) - 1

    means, squares, degrees = np.array(list(map(spread, plots))).T
    pooled = means, squares, degrees
    if not degrees.any():  # With one photo a plot, all that differs may be chance.
        pooled = tuple(np.array([spread(np.concatenate(plots))]).T)
    all_degrees = max(pooled[2].sum(), 1)
    usual = (
        (pooled[1] / pooled[0] ** PATCHINESS_POWER).sum() / all_degrees * means**PATCHINESS_POWER
    )
    borrowed = min(BORROWED_DEGREES, all_degrees)
    of_photo = np.maximum((squares + borrowed * usual) / (degrees + borrowed), means)
    of_total, own_degrees = (degrees + 1) * of_photo, np.minimum(degrees + borrowed, all_degrees)
    # Satterthwaite's degrees, for a sum that a few crowded plots may lead.
    sum_degrees = min(of_total.sum() ** 2 / (of_total**2 / own_degrees).sum(), all_degrees)
    return [Variance(of_total.sum(), sum_degrees), *map(Variance, of_total, own_degrees)]
