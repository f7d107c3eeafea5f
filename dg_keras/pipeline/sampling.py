"""Choose the examples of each step's batch, from the seed and the step alone."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Literal

import numpy as np

Sampling = Literal["uniform", "balanced", "inverse_size"]
"""The ways to fill a batch.

- `uniform`: each epoch is every example once, in a new order; its last batch may be short.
- `balanced`: equal shares of the batch for each domain, each going through its own examples.
- `inverse_size`: independent draws, an example's chance being 1 / its domain's size.
"""

_ORDER, _STEP = 0, 1


class Sampler:
    """Draws batches from pools of examples: one for each domain, or one in all if `uniform`.

    Args:
        classes: each example's class, if those of a pool are to be drawn equally often.
    """

    def __init__(
        self,
        domains: Sequence[int],
        batch_size: int,
        sampling: Sampling,
        seed: int,
        classes: Sequence[str] | None = None,
    ) -> None:
        ids = np.asarray(domains)
        self.batch_size, self.sampling, self.seed = batch_size, sampling, seed
        self.steps_per_epoch = math.ceil(len(ids) / batch_size)
        pools = np.zeros_like(ids) if sampling == "uniform" else ids
        self._grouped = np.argsort(pools, kind="stable")
        self._sizes = np.unique(pools, return_counts=True)[1]
        self._starts = self._sizes.cumsum() - self._sizes
        self._orders: dict[int, tuple[int, np.ndarray]] = {}
        self._classes = None if classes is None else np.unique(classes, return_inverse=True)[1]

    def batch(self, step: int) -> np.ndarray:
        """Give the positions of the examples of `step`, which counts from 0."""
        if self.sampling == "uniform":
            epoch, within = divmod(step, self.steps_per_epoch)
            return self._order(0, epoch)[within * self.batch_size :][: self.batch_size]
        count = len(self._sizes)
        share, spare = 0, self.batch_size
        if self.sampling == "balanced":
            share, spare = divmod(self.batch_size, count)
        parts = [self._stretch(pool, step * share, share) for pool in range(count) if share]
        if spare:
            random = np.random.default_rng([self.seed, _STEP, step])
            if self.sampling == "balanced":  # Places left over go to different domains, by lot.
                pools = random.choice(count, spare, replace=False)
            else:
                pools = random.integers(count, size=spare)
            parts.append(self._grouped[self._places_in(pools, random)])
        return np.concatenate(parts)

    def _places_in(self, pools: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """Draw a place in `_grouped` from each of these pools."""
        starts, sizes = self._starts[pools], self._sizes[pools]
        if self._classes is None:
            return starts + random.integers(sizes)
        places = np.searchsorted(self._chances_so_far, pools + random.random(len(pools)))
        return places.clip(starts, starts + sizes - 1)

    @cached_property
    def _chances_so_far(self) -> np.ndarray:
        """Add up the chances along `_grouped`. A pool has 1 in all, which its classes share."""
        assert self._classes is not None
        pools = np.split(self._classes[self._grouped], self._starts[1:])
        shares = (1 / np.bincount(classes)[classes] for classes in pools)
        return np.concatenate([own / own.sum() for own in shares]).cumsum()

    def _stretch(self, pool: int, start: int, length: int) -> np.ndarray:
        """Take a stretch of the endless sequence of a pool's shuffles."""
        size = self._sizes[pool]
        first, last = start // size, (start + length - 1) // size
        parts = [
            self._order(pool, lap)[max(start - lap * size, 0) : start + length - lap * size]
            for lap in range(first, last + 1)
        ]
        return np.concatenate(parts)

    def _order(self, pool: int, lap: int) -> np.ndarray:
        if pool not in self._orders or self._orders[pool][0] != lap:
            members = self._grouped[self._starts[pool] :][: self._sizes[pool]]
            random = np.random.default_rng([self.seed, _ORDER, pool, lap])
            if self._classes is not None:
                members = self._grouped[self._places_in(np.full(len(members), pool), random)]
            self._orders[pool] = lap, random.permutation(members)
        return self._orders[pool][1]
