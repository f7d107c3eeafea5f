"""Which picture a row of a sheet is for. Cameras give every site the same file names.

Each row carries its image's checksum, so it holds however the sheet is sorted, cut or sent. A
record beside the sheet serves rows that have none, as in older sheets. But a sheet may have been
saved beside another's record, so its counts are then held against the model's too.
"""

import json
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

from dg_keras import files
from dg_keras.data.dataset import file_of
from dg_keras.errors import UserError
from dg_keras.geo.mosaic import Patch
from dg_keras.runs.seen_images import digest_of_source

CHECKSUM = "checksum"
VOUCHED = "same"
"""What a person writes in place of a checksum, for a picture that was only saved again."""
RECORD_NAME = ".sample.json"
_PREFIX, _DIGITS = "img-", 12  # The letters keep a spreadsheet from seeing a number or a date.
FORM = re.compile(rf"{_PREFIX}[0-9a-f]{{{_DIGITS}}}", re.IGNORECASE)
OWN_SHEETS = re.compile(r"to_(check(_\d+)?|label)\.csv")
"""The names of the sheets that a record is written for."""
FAR_OFF_SHARE, FAR_OFF_ROOTS = 0.25, 1.5
"""Two counts are far apart beyond this share of their sum, and so many times its square root."""
CHANCE = 0.1


def file_digest(source: Any) -> str:
    """The digest of an image's file, whichever bands are shown; or of a patch, or of features."""
    return digest_of_source(source if isinstance(source, Patch) else file_of(source) or source)


def checksum_of(source: Any) -> str:
    return _PREFIX + file_digest(source)[:_DIGITS]


def compare(
    sheet: Path, stated: Iterable[tuple[str, str]], named: Mapping[str, Any]
) -> dict[str, bool]:
    """Whether each row's image is the one that it was written for, where anything tells.

    `stated` has the name of each row's image, and its cell under `CHECKSUM`.
    """
    recorded, is_same = _recorded(sheet.parent), dict[str, bool]()
    for name, cell in stated:
        # An image that cannot be read is named, and left out, when it is predicted.
        with suppress(UserError):
            if cell.casefold() == VOUCHED:
                is_same.setdefault(name, True)
            elif found := FORM.search(cell):
                matches = found[0].lower() == checksum_of(named[name])
                is_same[name] = is_same.get(name, True) and matches
            elif name in recorded:
                is_same.setdefault(name, _has_digest(named[name], recorded[name]))
    return is_same


def is_stated(cell: str) -> bool:
    """Whether a cell under `CHECKSUM` says which picture its row is for."""
    return cell.casefold() == VOUCHED or bool(FORM.search(cell))


def misfit(
    sheet: Path, by_hand: Mapping[str, float], by_model: Mapping[str, int], trusted: Collection[str]
) -> str | None:
    """Why counts that have no checksums seem to be of other pictures; None if they do not.

    Where a model is known to work, even its poor counts rise and fall with the true ones.

    Args:
        trusted: the images that are familiar to the model, if it passed its validation.
    """
    pairs = np.array([(n, by_model[name]) for name, n in by_hand.items() if name in trusted])
    if 2 * len(pairs) <= len(by_hand) or len(pairs) < 3 or not np.ptp(pairs, axis=0).all():
        return None
    usual, apart = np.median(pairs.sum(axis=1)), np.median(np.ptp(pairs, axis=1))
    if apart <= max(FAR_OFF_SHARE * usual, FAR_OFF_ROOTS * np.sqrt(usual)):
        return None
    if stats.kendalltau(*pairs.T, alternative="greater").pvalue <= CHANCE:
        return None
    return (
        f"{sheet} holds no checksums, and seems to be another site's: its counts differ from the "
        f"model's by {apart:,.0f} in a usual image, and do not rise and fall with them. If it "
        f"is this site's, add a column `{CHECKSUM}` with `{VOUCHED}` in each row."
    )


def as_recorded(folder: Path, named: Mapping[str, Any]) -> dict[str, bool]:
    """Whether each image that was sampled into `folder` is here, unchanged and under its name."""
    return {
        name: name in named and _has_digest(named[name], digest)
        for name, digest in _recorded(folder).items()
    }


def record(folder: Path, names: Iterable[str], named: Mapping[str, Any], *, keep: bool) -> None:
    """Note the images that the sheets in `folder` list. With `keep`, earlier notes stand."""
    digests = {name: file_digest(named[name]) for name in names}
    digests |= _recorded(folder) if keep else {}
    files.write_text(folder / RECORD_NAME, json.dumps(digests))


def _has_digest(source: Any, digest: str) -> bool:
    """Older records are of the picture as its bands were shown."""
    with suppress(UserError):
        return digest == file_digest(source) or digest == digest_of_source(source)
    return False


def _recorded(folder: Path) -> dict[str, str]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder / RECORD_NAME).read_bytes()))
    return {}
