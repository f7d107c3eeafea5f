"""The data that a run was trained on, if it is still here. Adapting must do without it too."""

import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import Any

import numpy as np

from dg_keras.data import checks
from dg_keras.data.dataset import DomainDataset, Example
from dg_keras.data.splits.splitting import Splits
from dg_keras.metrics.scoring import grouped
from dg_keras.runs.run_data import dataset_of, fingerprint, split_as_configured
from dg_keras.runs.seen_images import digest_of
from dg_keras.settings import trust
from dg_keras.training.earlier_run import EarlierRun

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sources:
    dataset: DomainDataset
    splits: Splits
    facts: checks.Facts

    @property
    def parts(self) -> dict[str, list[Example]]:
        return self.splits.parts

    @classmethod
    def of(cls, run: EarlierRun, note: Callable[[str], Any] = log.info) -> "Sources | None":
        """None, with a `note` of why, if the data is gone or is no longer what the run had."""
        cause = "is gone or has changed"
        try:
            dataset = dataset_of(run.config, download=False)
            splits = split_as_configured(dataset, run.config)
            facts = checks.facts_of(dataset.examples)
            if fingerprint(splits, facts) == run.recorded.data_fingerprint:
                return cls(dataset, splits, facts)
        except trust.UntrustedCode:
            cause = "has a reader that is not run without --trust_code"
        except Exception as error:  # A user's own reader may raise anything.
            log.debug("The run's data cannot be read: %s", error)
        note(
            f"The run's own data {cause}, so none was replayed, and what the new model scores on "
            "it is not known."
        )
        return None

    def among(self, digests: Collection[str]) -> set[Example]:
        """Those of its examples whose image is one of these."""
        everything = chain.from_iterable(self.parts.values())
        return {example for example in everything if digest_of(example, self.facts) in digests}

    def to_replay(self, count: int, seed: int, barred: Collection[Example]) -> list[Example]:
        """Training examples, taken in turn from each domain and class."""
        train = [example for example in self.parts["train"] if example not in barred]
        train = [train[at] for at in np.random.default_rng(seed).permutation(len(train))]
        kinds = sorted(grouped([repr((e.domain, e.label)) for e in train]).values())
        return [train[at] for turn in zip_longest(*kinds) for at in turn if at is not None][:count]
