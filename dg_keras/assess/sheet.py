"""to_check.csv: written blank, filled in by hand, and read back after a spreadsheet."""

import csv
import filecmp
import io
import itertools
import json
import re
import tempfile
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

from dg_keras import files, outputs
from dg_keras.data.dataset import Problem, file_of
from dg_keras.data.io import text_files
from dg_keras.data.io.text_files import csv_rows, from_cell
from dg_keras.errors import UserError, counted
from dg_keras.geo.mosaic import Patch
from dg_keras.metrics.pairing import match_names
from dg_keras.runs.seen_images import digest_of_source

# SEAM Which picture a row of a sheet is for. Cameras give every site the same file names.
# SEAM
# SEAM Each row carries its image's checksum, so it holds however the sheet is sorted, cut or sent. A
# SEAM record beside the sheet serves rows that have none, as in older sheets. But a sheet may have been
# SEAM saved beside another's record, so its counts are then held against the model's too.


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


NAME = "image_name"
MOST_CHANGED = 0.2
"""The share of a sheet's answers that may be of photos retaken since. More, and it is refused."""
_PROBLEMS_SHOWN = 10


@dataclass
class Sheet:
    answers: dict[str, Any] = field(default_factory=dict)
    """By the name that the image has here."""
    blank: set[str] = field(default_factory=set)
    """The images that it lists with no answer."""
    warnings: list[str] = field(default_factory=list)
    changed: set[str] = field(default_factory=set)
    """The images whose answers were left out, being those of other pictures of their names."""
    is_identified: bool = False
    """Whether anything but their names showed which images it is for."""
    has_checksums: bool = False
    """Whether its own rows did. A record beside it may be another sheet's."""


def read_sheet(
    path: Path,
    table: text_files.Table,
    named: Mapping[str, Any],
    answer_in: Callable[[text_files.Row], Any],
) -> Sheet:
    """The answers in a sheet, which is refused if it is for other images than those `named`.

    `named` has each image's source, and `table` the column `CHECKSUM` if the file does.
    `answer_in` gives None for a blank row, and raises `UserError` for a bad one.
    """
    if outputs.is_ours(path):
        raise UserError(
            f"{path} is just as dg-keras wrote it, so its answers are the model's own. Give "
            "to_check.csv, filled in by hand."
        )
    sheet, problems, strangers, stated = Sheet(), list(table.problems), [], []
    own_names = _own_names({row[NAME] for row in table.rows}, named)
    for row in table.rows:
        name = own_names.get(row[NAME])
        try:
            if (answer := answer_in(row)) is None:
                sheet.blank |= {name} if name else set()
            elif name is None:
                strangers.append(row)
            elif sheet.answers.setdefault(name, answer) != answer:
                raise UserError(f"an earlier row gives {name} another answer")
            else:
                stated.append((name, row.get(CHECKSUM)))
        except UserError as error:
            if name is None:  # Such as a sum, or a note, beneath the table.
                strangers.append(row)
            else:
                problems.append(Problem("error", row.origin, str(error)))
    if problems:
        lines = [f"{path} has {counted(len(problems), 'bad row')}:", *problems[:_PROBLEMS_SHOWN]]
        raise UserError("\n  ".join(map(str, lines)))
    if strangers:
        example = f"such as {strangers[0][NAME]!r} ({strangers[0].origin})"
        if len(strangers) > len(sheet.answers) + len(sheet.blank):
            raise UserError(
                f"Most rows of {path} name none of these images, {example}. The images have names "
                f"such as {next(iter(named))!r}. Is it the file of another site?"
            )
        rows = counted(len(strangers), "filled row")
        sheet.warnings.append(f"Left out {rows} that no image here is named by, {example}.")
    sheet.has_checksums = any(is_stated(cell) for _, cell in stated)
    _leave_out_changed(sheet, path, compare(path, stated, named))
    return sheet


def _leave_out_changed(sheet: Sheet, path: Path, is_same: Mapping[str, bool]) -> None:
    is_recorded = bool(is_same and OWN_SHEETS.fullmatch(path.name))
    sheet.is_identified = sheet.has_checksums or is_recorded
    sheet.changed = {name for name, same in is_same.items() if not same}
    if not sheet.changed:
        return
    fact = (
        f"{len(sheet.changed):,} of the answers in {path} were given for other pictures than "
        f"those that have their names here, such as {min(sheet.changed)}"
    )
    remedy = (
        f"If the pictures are the same and were only saved again, write `{VOUCHED}` in "
        f"those rows under the heading `{CHECKSUM}`."
    )
    if len(sheet.changed) > MOST_CHANGED * len(is_same):
        raise UserError(
            f"{fact}, so the sheet seems to be another site's. Give the sheet that was drawn from "
            f"these images, or the images that it was drawn from. {remedy}"
        )
    sheet.warnings.append(f"{fact}, and are left out. {remedy}")
    for name in sheet.changed:
        del sheet.answers[name]


def _own_names(cells: set[str], names: Collection[str]) -> dict[str, str]:
    """The image that each cell names, whatever a spreadsheet did to it."""
    known, found = set(names), {}
    for cell in cells:
        if name := next((n for n in (from_cell(cell), cell) if n in known), None):
            found[cell] = name
    spare = {from_cell(cell): cell for cell in cells - found.keys() if cell}
    for spell in (_as_written, _as_excel_reads_it) if spare else ():
        spelt = {spell(name): name for name in names}
        for spelling, cell in match_names(spelt, spare).items():
            found.setdefault(spare[cell], spelt[spelling])
    return found


def _as_written(name: str) -> str:
    return name.encode(errors="backslashreplace").decode()


def _as_excel_reads_it(name: str) -> str:
    """It takes UTF-8 with no byte-order mark for Windows's own encoding, and saves what it saw."""
    return "".join(
        bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in _as_written(name).encode()
    )


def write_sheet(
    path: Path, columns: Sequence[str], rows: Mapping[str, Sequence[str]], named: Mapping[str, Any]
) -> None:
    """A row for each image: its answer's cells, or none; and the checksum of its source."""
    with csv_rows(path, [NAME, *columns, CHECKSUM]) as write:
        for name, cells in rows.items():
            write([name, *(cells or [""] * len(columns)), checksum_of(named[name])], ())


def holds_work(path: Path) -> bool:
    """Whether a file is more than a blank sheet as it was written."""
    if not path.exists():
        return False
    try:
        header, *rows = [*csv.reader(io.StringIO(text_files.read_text(path)))] or [[NAME]]
    except (UserError, csv.Error):
        return True
    is_ours = re.fullmatch(rf"{NAME}(,label|,count(,count_.*)?)?(,{CHECKSUM})?", ",".join(header))
    typed = (cell for row in rows for cell in row[1:] if not FORM.fullmatch(cell))
    return not is_ours or any(typed)


def next_sheet(
    folder: Path,
    columns: Sequence[str],
    rows: Mapping[str, Sequence[str]],
    named: Mapping[str, Any],
) -> Path:
    """Write a longer sheet under the first name that is free, unless it is there already."""
    with tempfile.TemporaryDirectory() as scratch:
        write_sheet(draft := Path(scratch, "sheet.csv"), columns, rows, named)
        for number in itertools.count(2):
            if not (path := folder / f"to_check_{number}.csv").exists():
                write_sheet(path, columns, rows, named)
            if filecmp.cmp(path, draft, shallow=False):
                break
    return path
