"""One sample of hand counts, shared among groups that the model may miscount in different ways.

This is small-area estimation, by a linear mixed model. The error in a piece of an image is

    the site's line in the count + a line for each of its groups + its own noise.

A group's line has a slope, since a model may miss a share of a field's objects, and a height, since
it may miss them all. The lines of each level (fields, dates, plots) vary by an unknown amount,
which twenty counts cannot settle. So the fit is averaged over likely amounts, by how well each
explains the counts. A group with no count then gets a wide interval, until others of its level show
that such groups err alike.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
from scipy import sparse, special, stats

from dg_keras.assess.estimates import Pieces

USUAL_SPREAD, SPREAD_DOUBT = 0.1, 1.0
"""The prior of a level's spread, as a share of the count: its median, and its log's deviation."""
SITE_HEIGHT, SITE_SLOPE, GROUP_HEIGHT = 1.0, 0.5, 0.5
"""Prior deviations: in usual counts; for each object; and in usual counts, against a slope's."""
NOISE_POWER = 1.5  # The noise's variance grows faster than the count, and slower than its square.
HIDDEN_FAULTS = 0.15  # The share of a count in missed and false objects that cancel each other.
SPREADS_TRIED = 64
MOST_FITTED = 400  # The time goes with its cube. Further counts still stand for their own images.


class SharedErrors:
    """The likely error in each piece, and how uncertain the sum over any pieces is.

    Args:
        predicted: the model's count in each piece.
        true: each image's hand count, or NaN. Some must be known.
        pieces: the parts of the images, with their groups at each level.
        strata: the number of each piece's stratum, counted from 0.

    Attributes:
        expected: each piece's likely count.
        noise: the variance of each piece's count about its groups' lines.
        degrees: the degrees of freedom of every variance.
    """

    def __init__(
        self, predicted: np.ndarray, true: np.ndarray, pieces: Pieces, strata: np.ndarray
    ) -> None:
        image, levels = pieces.image, _distinct([*pieces.levels, strata])
        fitted = np.flatnonzero(~np.isnan(true))[:MOST_FITTED]
        by_image = np.bincount(image, predicted, len(true))
        self._errors, self.degrees = (true - by_image)[fitted], float(max(len(fitted) - 1, 1))
        usual = max(np.maximum(true, by_image)[fitted].mean(), 1.0)
        heights = usual * pieces.extent
        in_sample = _effects(image, np.ones(len(image)), width=len(true)).T.tocsr()[fitted]
        # Each term of the model is a table of pieces by independent standard normal effects.
        lines = [
            _effects(0 * image, SITE_HEIGHT * heights, SITE_SLOPE * (predicted - heights)),
            *(_effects(level, GROUP_HEIGHT * heights, predicted) for level in levels),
        ]

        # The noise depends on the true counts, and the prior on the noise, so a first fit guesses.
        self.expected, noise_scale = predicted, (self._errors.var() + 1) / usual
        for _ in range(2):
            counts = np.maximum(predicted, self.expected)
            sizes = (counts + heights) / 2
            crowding = (np.bincount(image, counts)[image] + usual) / (2 * usual)
            # In a stratum where the model misses or invents many, their number varies more too.
            bias = np.bincount(strata, self.expected - predicted) / np.bincount(strata, sizes)
            faults = 1 + np.abs(bias)[strata] / HIDDEN_FAULTS
            faults /= faults[np.isin(image, fitted)].mean()
            noise = sizes * crowding ** (NOISE_POWER - 1) * faults
            terms = _effects(np.arange(len(image)), np.sqrt(noise)), *lines
            self._terms = [(term, in_sample @ term) for term in terms]
            self.expected = np.maximum(predicted + self._fit(noise_scale), 0)
            noise_scale = self._weights @ self._variances[:, 0]
        self.noise = noise * noise_scale

    def variances(self, groups: Sequence[np.ndarray]) -> np.ndarray:
        """Give the variance of the true count in each group of pieces, about the expected one."""
        ends, pieces = np.cumsum([0, *map(len, groups)]), np.concatenate(groups)
        shape = len(groups), len(self.expected)
        members = sparse.csr_array((np.ones(len(pieces)), pieces, ends), shape)
        summed = [(members @ term, seen) for term, seen in self._terms]
        priors = np.array([term.multiply(term).sum(axis=1) for term, _ in summed])
        shared = np.stack([(seen @ term.T).toarray() for term, seen in summed], axis=-1)
        means, variances = [], []
        inverses = np.linalg.inv(np.tensordot(self._variances, self._covariances, 1))
        for sizes, solved, inverse in zip(self._variances, self._solved, inverses, strict=True):
            with_sample = shared @ sizes
            means.append(solved @ with_sample)
            variances.append(sizes @ priors - (with_sample * (inverse @ with_sample)).sum(axis=0))
        disagreement = (np.array(means) - self._weights @ np.array(means)) ** 2
        return np.maximum(self._weights @ (np.array(variances) + disagreement), 0)

    def _fit(self, noise: float) -> np.ndarray:
        """Weigh each choice of the levels' spreads, and give each piece's likely error.

        Only the ratios of the variances are chosen. Their common scale is fitted to the errors.
        """
        self._covariances = np.array([(seen @ seen.T).toarray() for _, seen in self._terms])
        spreads = _likely_spreads(len(self._terms) - 2)
        variances = np.column_stack([np.tile([noise, 1], (len(spreads), 1)), spreads**2])
        covariances = np.tensordot(variances, self._covariances, 1)
        solved = np.linalg.solve(covariances, self._errors[None, :, None])[..., 0]
        # Equal errors do not show that all are equal, so one of a Poisson count's is imagined.
        squares = solved @ self._errors + 1 / noise
        misfits = np.linalg.slogdet(covariances)[1] + (len(self._errors) + 1) * np.log(squares)
        scales = (squares / self.degrees)[:, None]
        self._weights = special.softmax(-misfits / 2)
        self._variances, self._solved = variances * scales, solved / scales
        effects = (self._weights[:, None] * self._variances).T @ self._solved
        pairs = zip(self._terms, effects, strict=True)
        return np.sum([term @ (seen.T @ each) for (term, seen), each in pairs], axis=0)


def _effects(groups: np.ndarray, *sizes: np.ndarray, width: int = 0) -> sparse.csr_array:
    """Make a table with a column for each group and each of `sizes`, filled in for its pieces."""
    width = width or int(groups.max()) + 1
    columns = groups[:, None] + width * np.arange(len(sizes))
    ends = len(sizes) * np.arange(len(groups) + 1)
    entries = np.column_stack(sizes).ravel(), columns.ravel(), ends
    return sparse.csr_array(entries, (len(groups), width * len(sizes)))


def _distinct(levels: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Keep one of the levels that divide the pieces alike, and none that leaves them together."""
    kept = {}
    for level in levels:
        _, firsts, numbers = np.unique(level, return_index=True, return_inverse=True)
        if len(firsts) > 1:
            kept[firsts[numbers].tobytes()] = numbers
    return list(kept.values())


@cache
def _likely_spreads(levels: int) -> np.ndarray:
    """Cover the prior evenly, with a row of spreads for each point. They are always the same."""
    if not levels:
        return np.zeros((1, 0))
    points = stats.qmc.Sobol(levels, scramble=False).random(SPREADS_TRIED) + 0.5 / SPREADS_TRIED
    return USUAL_SPREAD * np.exp(SPREAD_DOUBT * stats.norm.ppf(points))
