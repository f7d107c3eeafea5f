"""A sheet says which images it is for, wherever it has been."""

import csv
import hashlib
import json
from collections import Counter

import pytest

from dg_keras.assess.classifier import Labels
from dg_keras.assess.detector import Counts
from dg_keras.assess.hand_check import HandCheck
from dg_keras.assess.verdict import verdict_on
from dg_keras.errors import UserError

NAMES = [f"IMG_{at:04}.JPG" for at in range(30)]
NORTH, SOUTH = ({name: f"{site} {name}".encode() for name in NAMES} for site in ("north", "south"))
SAID = {name: Counter(ear=3) for name in NAMES}


def drawn(folder, named=NORTH):
    HandCheck(named, Counts(["ear"]), folder).compare(SAID)
    return list(csv.DictReader((folder / "to_check.csv").read_text().splitlines()))


def saved(path, rows, columns=("image_name", "count", "checksum"), **dialect):
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(file, columns, extrasaction="ignore", **dialect)
        writer.writeheader()
        writer.writerows(
            {"count": 3, "label": "ear"} | {k: v for k, v in r.items() if v} for r in rows
        )
    return path


@pytest.mark.parametrize(("quantity", "column"), [(Counts, "count"), (Labels, "label")])
def test_a_sheet_that_was_sorted_cut_and_sent_fits_only_its_own_site(quantity, column, tmp_path):
    rows = sorted(drawn(tmp_path / "north")[:7], key=lambda row: row["image_name"])
    assert all(row["checksum"].startswith("img-") for row in rows)
    sent = saved(tmp_path / "sent.csv", rows, ("checksum", column, "image_name"), delimiter=";")
    sheet = quantity(["ear"]).read(sent, NORTH)
    assert len(sheet.answers) == 7 and sheet.is_identified and not sheet.warnings
    with pytest.raises(UserError, match=r"7 of the answers.*another site's"):
        quantity(["ear"]).read(sent, SOUTH)


def test_an_older_sheet_is_checked_by_the_record_beside_it(tmp_path):
    rows = [{"image_name": name} for name in NAMES]
    sheet = saved(tmp_path / "to_check.csv", rows, ("image_name", "count"))
    assert not Counts([]).read(sheet, NORTH).is_identified
    record = {name: hashlib.sha256(source).hexdigest() for name, source in NORTH.items()}
    (tmp_path / ".sample.json").write_text(json.dumps(record))
    assert Counts([]).read(sheet, NORTH).is_identified
    with pytest.raises(UserError, match="another site's"):
        Counts([]).read(sheet, SOUTH)


def test_the_count_of_a_photo_that_was_retaken_since_is_left_out(tmp_path):
    rows = drawn(tmp_path)
    retaken, rows[3]["count"] = rows[3]["image_name"], 500
    sheet = Counts([]).read(saved(tmp_path / "c.csv", rows), NORTH | {retaken: b"sharper"})
    assert sum(answer["count"] for answer in sheet.answers.values()) == 19 * 3
    assert retaken in sheet.warnings[0]


def test_a_person_may_vouch_for_pictures_that_were_saved_again(tmp_path):
    rows = [row | {"checksum": "Same"} for row in drawn(tmp_path)]
    assert len(Counts([]).read(saved(tmp_path / "c.csv", rows), SOUTH).answers) == 20


VARIED = {name: Counter(ear=1 + at % 5) for at, name in enumerate(NAMES)}


def older_sheet(folder, count_at):
    rows = [{"image_name": name, "count": count_at(at)} for at, name in enumerate(NAMES)]
    return saved(folder / "old.csv", rows, ("image_name", "count"))


def held_against_the_model(sheet, out, trusted=NAMES):
    return HandCheck(NORTH, Counts(["ear"]), out, checked=sheet).compare(VARIED, trusted=trusted)


def test_an_older_sheet_whose_counts_are_of_other_pictures_is_refused_or_marked(tmp_path):
    sheet = older_sheet(tmp_path, lambda at: 12 + at % 6)
    with pytest.raises(UserError, match=r"another site's: .* by 12 in"):
        held_against_the_model(sheet, tmp_path / "north")
    drawn(tmp_path / "north")
    sheet = sheet.rename(tmp_path / "north/from_anna.csv")
    with pytest.raises(UserError, match="another site's"):
        held_against_the_model(sheet, tmp_path / "north")
    found = held_against_the_model(sheet.replace(sheet.with_name("to_check.csv")), sheet.parent)
    assert found.entries["total"]["basis"] == "other_site"
    assert verdict_on({"images": 30, "unfamiliar": 0, **found.entries}).level == "doubtful"


@pytest.mark.parametrize(
    ("count_at", "trusted", "total"),
    [
        (lambda at: 4 * (1 + at % 5), NAMES, 360),  # The model misses most, but in every photo.
        (lambda at: 1 + at % 6, NAMES, 105),  # Its errors are large, and cancel.
        (lambda at: 12 + at % 6, NAMES[:10], 435),  # It does not know such photos.
    ],
)
def test_an_older_sheet_that_a_poor_model_explains_is_used(tmp_path, count_at, trusted, total):
    found = held_against_the_model(older_sheet(tmp_path, count_at), tmp_path / "out", trusted)
    assert found.entries["total"]["estimate"] == total and not found.flaw
