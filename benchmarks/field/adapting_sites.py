"""A finished run, with each domain of one of its splits standing for a new site."""

from collections.abc import Iterable
from statistics import fmean
from typing import Any

from dg_keras.adapt.evidence import adapting_of
from dg_keras.adapt.new_run import Sources
from dg_keras.adapt.supply import StoredModel
from dg_keras.metrics.scoring import positions_by_key
from dg_keras.training.earlier_run import EarlierRun

LABELLED = 10
SMALLEST_SITE = 2 * LABELLED
Rows = list[dict[str, Any]]
Tables = Iterable[tuple[str, Rows]]


class Subject:
    def __init__(self, folder: str, split: str) -> None:
        self.run = EarlierRun.at(folder)
        if not (sources := Sources.of(self.run)):
            raise SystemExit(f"The data of {folder} is gone or has changed.")
        self.model, part = StoredModel(self.run, sources.facts), sources.parts[split]
        self.replayed = sources.to_replay(adapting_of(self.model.task).REPLAYED, 0, ())
        self.sites = {
            domain: [part[at] for at in rows]
            for domain, rows in positions_by_key([example.domain for example in part]).items()
            if len(rows) >= SMALLEST_SITE
        }
        self.val = sources.parts["val"]


def averaged(rows: Rows) -> dict[str, float]:
    """Of each column of numbers."""
    keys = [key for key, value in rows[0].items() if not isinstance(value, str)]
    return {key: fmean(row[key] for row in rows) for key in keys}


def with_mean(by_domain: dict[str, dict[str, float]]) -> Rows:
    rows = by_domain | {"mean": averaged(list(by_domain.values()))}
    return [{"domain": domain, **row} for domain, row in rows.items()]
