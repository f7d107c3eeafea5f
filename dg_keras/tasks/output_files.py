"""The files that a user asks `predict` for."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from dg_keras.errors import UserError, unknown
from dg_keras.predict.given_images import columns_to_total_by

_OTHER_ARGUMENTS = ("threshold", "bands", "value_range", "scale", "training_pixel_size")


@dataclass(frozen=True)
class OutputFiles:
    """Each field is the flag of that name."""

    out: Path | None = None
    draw: Path | None = None
    coco: Path | None = None
    side_csv: Path | None = None
    total_by: Sequence[str] = ()
    geojson: Path | None = None
    plots: Path | None = None

    @classmethod
    def of(cls, total_by: str | Sequence[str] | None = (), **paths: str | Path | None) -> Self:
        if stray := paths.keys() - cls.__annotations__.keys():
            raise unknown("argument", min(stray), [*cls.__annotations__, *_OTHER_ARGUMENTS])
        given = {name: Path(path).expanduser() for name, path in paths.items() if path}
        columns = columns_to_total_by(total_by, given.get("side_csv"))
        if "side_csv" in given and "out" not in given:
            raise UserError("Totals are written beside the predictions, so --side_csv needs --out.")
        return cls(total_by=columns, **given)

    def beside(self, kind: str) -> Path:
        assert self.out
        return self.out.with_name(f"{self.out.stem}.{kind}.csv")
