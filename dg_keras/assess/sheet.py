"""The sheet to_check.csv: written blank, filled in by hand, and read back after a spreadsheet.

Cameras give every site the same file names, so each row carries its image's checksum, which holds
however the sheet is sorted, cut or sent. A record beside the sheet serves rows that have none.
`named` has each image's source by its name.
"""

import csv
import filecmp
import io
import itertools
import json
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dg_keras import files, outputs
from dg_keras.data.dataset import CHECKSUM_FORM
from dg_keras.data.io import text_files
from dg_keras.data.io.layout import image_name
from dg_keras.data.io.text_files import csv_rows, from_cell
from dg_keras.errors import UserError, counted
from dg_keras.metrics.pairing import match_names
from dg_keras.pages.rendering import encodable
from dg_keras.runs.seen_images import checksum_of, digest_of_source, file_digest

NAME, CHECKSUM = "image_name", "checksum"
SAME = "same"
"""The word that a person writes in place of a checksum, for a picture that was only saved again."""
MOST_CHANGED = 0.2
"""The share of a sheet's answers that may be of photos retaken since. More, and it is refused."""
UNIDENTIFIED = "{} holds no checksums, so only the images' names show that it is this site's."
RECORD_NAME = ".sample.json"
_RECORDED_SHEETS = re.compile(r"to_(check(_\d+)?|label)\.csv")
_PROBLEMS_SHOWN = 10
SheetRows = Mapping[str, Sequence[str]]
"""The cells of each image's answer, by its name. A blank row has none."""


@dataclass
class FilledSheet:
    """A filled-in sheet, under the names that its images have here."""

    answers: dict[str, Any] = field(default_factory=dict)
    blank: set[str] = field(default_factory=set)
    warnings: list[str] = field(default_factory=list)
    changed: set[str] = field(default_factory=set)
    """The images whose answers were left out, since they were given for other pictures."""
    is_identified: bool = False
    """True if checksums or a record showed which images it is for."""
    has_checksums: bool = False
    """True if its own rows hold checksums. A record beside it may be another sheet's."""
    are_marks: bool = False
    """True if its counts are those of dots or boxes."""

    def update(self, later: "FilledSheet") -> None:
        """Take in a further sheet, whose answers outrank these."""
        self.answers |= later.answers
        self.blank |= later.blank
        self.warnings += later.warnings
        self.changed = (self.changed | later.changed) - self.answers.keys()


def read_sheet(
    path: Path,
    table: text_files.CsvTable,
    named: Mapping[str, Any],
    answer_in: Callable[[text_files.Row], Any],
) -> FilledSheet:
    """Read the answers in a sheet's `table`, and refuse it if it is for other images.

    `answer_in` gives None for a blank row, and raises `UserError` for a bad one.
    """
    if outputs.is_ours(path):
        raise UserError(f"{path} holds the model's own answers. Fill in and give to_check.csv.")
    sheet, unmatched, checksums = FilledSheet(), [], []
    problems = list(map(str, table.problems))
    own_names = images_of_rows(table.rows, named)
    for row in table.rows:
        name = own_names.get(row[NAME])
        try:
            answer = answer_in(row)
            if name is None and answer is not None:
                unmatched.append(row)
            elif name is not None and answer is None:
                sheet.blank.add(name)
            elif name is not None:
                if sheet.answers.setdefault(name, answer) != answer:
                    raise UserError(f"an earlier row gives {name} another answer")
                checksums.append((name, row.get(CHECKSUM)))
        except UserError as error:
            if name is None:  # Such as a sum, or a note, beneath the table.
                unmatched.append(row)
            else:
                problems.append(f"{row.origin}: {error}")
    if problems:
        lines = [f"{path} has {counted(len(problems), 'bad row')}:", *problems[:_PROBLEMS_SHOWN]]
        raise UserError("\n  ".join(lines))
    if unmatched:
        example = f"such as {unmatched[0][NAME]!r} ({unmatched[0].origin})"
        if len(unmatched) > len(sheet.answers) + len(sheet.blank):
            raise UserError(
                f"Most rows of {path} name none of these images, {example}. The images have names "
                f"such as {next(iter(named))!r}. Is it the file of another site?"
            )
        rows = counted(len(unmatched), "filled row")
        sheet.warnings.append(f"Left out {rows} naming none of these images, {example}.")
    _verify_pictures(sheet, path, checksums, named)
    return sheet


def _verify_pictures(
    sheet: FilledSheet, path: Path, checksums: Iterable[tuple[str, str]], named: Mapping[str, Any]
) -> None:
    """Leave out the answers that were given for other pictures, or refuse a sheet of many such."""
    record, is_same = _read_record(path.parent), dict[str, bool]()
    for name, cell in checksums:
        if cell.casefold() == SAME:
            sheet.has_checksums = True
            is_same.setdefault(name, True)
        elif found := CHECKSUM_FORM.search(cell):
            sheet.has_checksums = True
            with suppress(UserError):  # An unreadable image is named when it is predicted.
                matches = found[0].lower() == checksum_of(named[name])
                is_same[name] = is_same.get(name, True) and matches
        elif name in record:
            is_same.setdefault(name, _has_digest(named[name], record[name]))
    is_recorded = bool(is_same and _RECORDED_SHEETS.fullmatch(path.name))
    sheet.is_identified = sheet.has_checksums or is_recorded
    sheet.changed = {name for name, same in is_same.items() if not same}
    if not sheet.changed:
        return
    fact = (
        f"{len(sheet.changed):,} of the answers in {path} were given for other pictures than "
        f"those that have their names here, such as {min(sheet.changed)}"
    )
    remedy = f"If they were only saved again, write `{SAME}` in those rows, under `{CHECKSUM}`."
    if len(sheet.changed) > MOST_CHANGED * len(is_same):
        raise UserError(
            f"{fact}, so the sheet seems to be another site's. Give the sheet that was drawn from "
            f"these images. {remedy}"
        )
    sheet.warnings.append(f"{fact}, and are left out. {remedy}")
    for name in sheet.changed:
        del sheet.answers[name]


def images_of_rows(rows: Sequence[text_files.Row], named: Mapping[str, Any]) -> dict[str, str]:
    """Find the image that each row's name stands for. A checksum decides among several folders."""
    found, namesakes = _images_named_by({row[NAME] for row in rows}, named), defaultdict(list)
    for name in named:
        namesakes[name.rpartition("/")[2]].append(name)
    for cell, checksum in {row[NAME]: row.get(CHECKSUM).lower() for row in rows}.items():
        others = namesakes.get(image_name(from_cell(cell)).rpartition("/")[2], [])
        if CHECKSUM_FORM.fullmatch(checksum) and others != [found.get(cell)]:
            for name in sorted(others, key=lambda name: name != found.get(cell)):
                with suppress(UserError):  # An unreadable image is named when it is predicted.
                    if checksum_of(named[name]) == checksum:
                        found[cell] = name
                        break
    return found


def _images_named_by(cells: set[str], names: Collection[str]) -> dict[str, str]:
    """Find the image that each cell names, whatever a spreadsheet did to it."""
    found = {cell: name for cell in cells for name in (cell, from_cell(cell)) if name in names}
    if spare := {from_cell(cell): cell for cell in cells - found.keys() if cell}:
        for convert in (encodable, _as_excel_reads_it):
            converted = {convert(name): name for name in names}
            for text, cell in match_names(converted, spare).items():
                found.setdefault(spare[cell], converted[text])
    return found


def _as_excel_reads_it(name: str) -> str:
    """Garble a name as Excel does, which takes UTF-8 with no byte-order mark for Windows-1252."""
    return "".join(
        bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in encodable(name).encode()
    )


def write_sheet(
    path: Path, columns: Sequence[str], rows: SheetRows, named: Mapping[str, Any]
) -> None:
    with csv_rows(path, [NAME, *columns, CHECKSUM]) as write:
        for name, cells in rows.items():
            write([name, *(cells or [""] * len(columns)), checksum_of(named[name])], ())


def write_longer_sheet(
    folder: Path, columns: Sequence[str], rows: SheetRows, named: Mapping[str, Any]
) -> Path:
    """Write to_check_N.csv under the first number that is free, unless it is there already."""
    with tempfile.TemporaryDirectory() as scratch:
        draft = Path(scratch, "sheet.csv")
        write_sheet(draft, columns, rows, named)
        for number in itertools.count(2):
            path = folder / f"to_check_{number}.csv"
            if not path.exists():
                write_sheet(path, columns, rows, named)
            if filecmp.cmp(path, draft, shallow=False):
                break
    return path


def holds_work(path: Path) -> bool:
    """Tell whether a file is more than a blank sheet as it was written."""
    if not path.exists():
        return False
    try:
        header, *rows = list(csv.reader(io.StringIO(text_files.read_text(path)))) or [[NAME]]
    except (UserError, csv.Error):
        return True
    is_ours = re.fullmatch(rf"{NAME}(,label|,count(,count_.*)?)?(,{CHECKSUM})?", ",".join(header))
    typed = (cell for row in rows for cell in row[1:] if not CHECKSUM_FORM.fullmatch(cell))
    return not is_ours or any(typed)


def write_record(folder: Path, names: Iterable[str], named: Mapping[str, Any], keep: bool) -> None:
    """Note the images that the sheets in `folder` list. With `keep`, earlier notes stand."""
    digests = {name: file_digest(named[name]) for name in names}
    if keep:
        digests |= _read_record(folder)
    files.write_text(folder / RECORD_NAME, json.dumps(digests))


def compare_record(folder: Path, named: Mapping[str, Any]) -> dict[str, bool]:
    """Tell for each image that was sampled into `folder` whether it is here, and unchanged."""
    here = {name: found_again(name, digest, named) for name, digest in _read_record(folder).items()}
    return {now or name: bool(now) for name, now in here.items()}


def found_again(name: str, digest: str, named: Mapping[str, Any]) -> str | None:
    """Find an unchanged image. Its name gains a folder when --images moves up to take in more."""
    if name in named and _has_digest(named[name], digest):
        return name
    longer = (other for other in named if other.endswith(f"/{name}"))
    return next((other for other in longer if _has_digest(named[other], digest)), None)


def _read_record(folder: Path) -> dict[str, str]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder / RECORD_NAME).read_bytes()))
    return {}


def _has_digest(source: Any, digest: str) -> bool:
    with suppress(UserError):  # Some records are of the picture as its bands were shown.
        return digest == file_digest(source) or digest == digest_of_source(source)
    return False
