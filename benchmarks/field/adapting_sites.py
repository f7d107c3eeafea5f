"""A finished run, with each domain of one of its splits standing for a new site."""

from collections.abc import Iterable
from statistics import fmean
from typing import Any

from dg_keras.adapt.adapting import BY_TASK, SourceData
from dg_keras.cache.feeder import Feeder
from dg_keras.metrics.scoring import positions_by_key
from dg_keras.predict.model import Model

LABELLED = 10
SMALLEST_SITE = 2 * LABELLED
Rows = list[dict[str, Any]]
Tables = Iterable[tuple[str, Rows]]


class Subject:
    def __init__(self, folder: str, split: str) -> None:
        self.model = model = Model(folder)
        if not (sources := SourceData.of(model, notes=[])):
            raise SystemExit(f"The data of {folder} is gone or has changed.")
        self.feeder = Feeder(model.config, model.recorded, sources.facts, model.backbone)
        self.feeder.attach(model.predictor)
        self.replayed = sources.to_replay(BY_TASK[model.task.name].REPLAYED, seed=0)
        part = sources.splits.parts[split]
        self.sites = {
            domain: [part[at] for at in rows]
            for domain, rows in positions_by_key([example.domain for example in part]).items()
            if len(rows) >= SMALLEST_SITE
        }
        self.train, self.val = sources.splits.parts["train"], sources.splits.parts["val"]


def averaged(rows: Rows) -> dict[str, float]:
    """Of each column of numbers."""
    keys = [key for key, value in rows[0].items() if not isinstance(value, str)]
    return {key: fmean(row[key] for row in rows) for key in keys}


def with_mean(by_domain: dict[str, dict[str, float]]) -> Rows:
    rows = by_domain | {"mean": averaged(list(by_domain.values()))}
    return [{"domain": domain, **row} for domain, row in rows.items()]
