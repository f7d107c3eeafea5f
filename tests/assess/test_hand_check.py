"""The sheet's round trip: drawn, filled in, saved by a spreadsheet and read back."""

import csv
import os
from collections import Counter

import numpy as np
import pytest

from dg_keras.assess.classifier import Labels
from dg_keras.assess.detector import Counts
from dg_keras.assess.hand_check import HandCheck
from dg_keras.assess.sample import queued
from dg_keras.errors import UserError

RANDOM = np.random.default_rng(0)
NAMES = [f"{field}/{at}.jpg" for field in ("north", "south") for at in range(60)]
TRUE = dict(zip(NAMES, RANDOM.poisson(40, 120).tolist(), strict=True))
SAID = {n: Counter(ear=int(RANDOM.binomial(TRUE[n], 0.6 if "north" in n else 0.9))) for n in NAMES}


def assess(out, said=SAID, classes=("ear",), quantity=Counts, **flags):
    named = {name: os.fsencode(name) for name in said}
    return HandCheck(named, quantity(classes), out, **flags).compare(said)


def rows_of(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def names_in(path):
    return [row["image_name"] for row in rows_of(path)]


def write(path, header, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([header.split(","), *rows])
    return path


def fill(path, first=None, truth=TRUE, column="count"):
    names = names_in(path)
    rows = [(name, truth[name] if name in names[:first] else "") for name in names]
    return write(path, f"image_name,{column}", rows)


@pytest.fixture
def side(tmp_path):
    rows = [(name, name[:5], at // 4, "0,25") for at, name in enumerate(NAMES)]
    return write(tmp_path / "side.csv", "image,Field,plot,Area (m²)", rows)


def test_the_sample_is_blank_seeded_and_blind_to_the_model(tmp_path):
    found = assess(tmp_path / "a")
    assert found.entries == {"total": {"predicted": sum(c.total() for c in SAID.values())}}
    rows = rows_of(tmp_path / "a/to_check.csv")
    assert [(*row, row["count"]) for row in rows] == [("image_name", "count", "checksum", "")] * 20
    assess(tmp_path / "b", {key: Counter() for key in reversed(NAMES)})
    assert rows_of(tmp_path / "b/to_check.csv") == rows


def test_each_image_is_as_likely_to_be_drawn():
    drawn = Counter(name for seed in range(600) for name in queued(NAMES, seed)[:20])
    assert len(drawn) == 120
    assert np.std(list(drawn.values())) == pytest.approx((600 * 5 / 36) ** 0.5, rel=0.2)


def test_blank_rows_are_unchecked_and_a_longer_sample_reaches_the_margin(tmp_path):
    assess(tmp_path)
    sheet = fill(tmp_path / "to_check.csv", 10)
    before, found = sheet.read_bytes(), assess(tmp_path, checked=sheet, margin=0.04)
    errors = [TRUE[name] - SAID[name].total() for name in names_in(sheet)[:10]]
    total = found.entries["total"]
    assert total["estimate"] == pytest.approx(total["predicted"] + 120 * np.mean(errors), rel=0.05)
    assert not found.warnings

    longer = rows_of(found.files["longer sample"])
    assert [dict(list(row.items())[:2]) for row in longer[:20]] == rows_of(sheet)
    assert len(longer) == 10 + found.entries["checked"]["more_for_margin"]
    assert assess(tmp_path, checked=sheet, margin=0.04).files == found.files
    filled = fill(found.files["longer sample"])
    after = assess(tmp_path, checked=filled, margin=0.04)
    total = after.entries["total"]
    assert (total["high"] - total["low"]) / 2 / total["estimate"] == pytest.approx(0.04, abs=0.015)
    assert not after.warnings

    assert "is kept" in assess(tmp_path).requests[-1]
    assess(tmp_path, checked=sheet, margin=0.04)
    assert sheet.read_bytes() == before
    assert all(row["count"] for row in rows_of(filled))


def test_requests_stand_apart_from_the_result(tmp_path):
    found, sheet = assess(tmp_path), tmp_path / "to_check.csv"
    assert found.sample == names_in(sheet)
    assert str(sheet) in found.requests[0] and ".csv" not in str(found.sentences)
    found = assess(tmp_path, checked=fill(sheet, 10), margin=0.04)
    assert found.sample == names_in(sheet)[:10]
    assert "to_check_2.csv" in found.requests[0] and ".csv" not in str(found.sentences)


@pytest.mark.parametrize(
    "text", [b"image_name,count\na.jpg,0\n", b"image_name;count\na.jpg;3\n", b"\xe9,\n", b"notes\n"]
)
def test_nothing_that_a_person_wrote_is_overwritten(tmp_path, text):
    (tmp_path / "to_check.csv").write_bytes(text)
    assess(tmp_path)
    assert (tmp_path / "to_check.csv").read_bytes() == text


def test_each_field_gets_ten_counts_and_totals_per_square_metre(tmp_path, side):
    flags = {"side_csv": side, "total_by": "field"}
    assess(tmp_path, **flags)
    sheet = fill(tmp_path / "to_check.csv")
    assert Counter(name[:5] for name in names_in(sheet)) == {"north": 10, "south": 10}
    found = assess(tmp_path, checked=sheet, **flags)
    groups = {group["group"]["Field"]: group["total"] for group in found.entries["groups"]}
    for field, total in groups.items():
        assert total["low"] < sum(TRUE[name] for name in NAMES if field in name) < total["high"]
        assert total["per_m2"]["estimate"] == total["estimate"] / 15
        assert total["per_m2"]["low"] < total["low"] / 15
    both = sum(total["estimate"] for total in groups.values())
    assert found.entries["total"]["estimate"] == both
    assert [row[0] for row in found.table] == ["", "All", "Field north", "Field south"]
    written = rows_of(found.files["estimates"])[1]
    assert (written["Field"], int(written["high"])) == ("north", groups["north"]["high"])
    assert not found.warnings


def test_small_plots_borrow_their_correction(tmp_path, side):
    assess(tmp_path)
    found = assess(
        tmp_path, checked=fill(tmp_path / "to_check.csv"), side_csv=side, total_by="plot"
    )
    assert [group["group"]["plot"] for group in found.entries["groups"]] == [*map(str, range(30))]
    assert {group["total"]["basis"] for group in found.entries["groups"]} == {"borrowed"}
    assert not found.warnings


def test_plots_borrow_from_their_own_field(tmp_path, side):
    assess(tmp_path, side_csv=side, total_by="field")
    flags = {"checked": fill(tmp_path / "to_check.csv"), "side_csv": side}
    fields, plots = (assess(tmp_path, total_by=by, **flags) for by in ("field", "field,plot"))
    for key in ("estimate", "low", "high"):
        assert plots.entries["total"][key] == fields.entries["total"][key] and not plots.warnings
    north = fields.entries["groups"][0]["total"]["estimate"]
    assert any(words.startswith(f"Field north: {north:,} (") for words in fields.sentences)
    in_plots = sum(group["total"]["estimate"] for group in plots.entries["groups"][:15])
    assert in_plots == pytest.approx(north, abs=8)  # Each is rounded.


def test_areas_that_cannot_be_used_are_named(tmp_path):
    def with_areas(column, cells, **flags):
        rows = [(name, "x", cell) for name, cell in zip(NAMES, cells, strict=True)]
        return assess(
            tmp_path, side_csv=write(tmp_path / "s.csv", f"image,f,{column}", rows), **flags
        )

    assert with_areas("area", ["2"] * 120).entries["total"]["area_m2"] == 240
    for column, cells, words in [
        ("area_ha", ["2"] * 120, "not used"),
        ("area", ["", *"2" * 119], "no area"),
    ]:
        found = with_areas(column, cells, total_by="f")
        assert words in found.warnings[0] and "per_m2" not in found.entries["total"]
    with pytest.raises(UserError, match=r"area of north/0\.jpg"):
        with_areas("area", ["0", *"2" * 119])
    with pytest.raises(UserError, match="--total_by"):
        with_areas("area", ["north"] * 120)


def test_a_sample_that_may_not_be_random_is_warned_of_and_too_few_refused(tmp_path):
    assess(tmp_path)
    drawn = names_in(tmp_path / "to_check.csv")

    def warnings(listed, filled):
        rows = [(name, TRUE.get(name, 1) if name in filled else "") for name in listed]
        sheet = write(tmp_path / "to_check_9.csv", "image_name,count", rows)
        return assess(tmp_path, checked=sheet).warnings

    assert warnings(sorted(drawn), drawn) == warnings(NAMES, NAMES) == []
    assert warnings(drawn, drawn[1:])[0].startswith(f"{drawn[0]} was drawn")
    assert "was passed over" in warnings(NAMES[:10], NAMES)[0]
    assert "'Total'" in warnings([*drawn, "Total"], [*drawn, "Total"])[0]
    with pytest.raises(UserError, match="4 images, too few"):
        warnings(drawn, drawn[:4])
    with pytest.raises(UserError, match="another site"):
        warnings([*"abcdef"], "abcdef")


ODD = ["=1+1.jpg", "'-a.jpg", " b.jpg", "épi;2.jpg", "Ď.jpg", os.fsdecode(b"caf\xe9.jpg")]
SAVED = {
    "as written": lambda text: text.encode(),
    "semicolons": lambda text: (
        text.replace("épi;2.jpg", '"épi;2.jpg"').replace(",", ";").replace(";12;", ";12,0;")
    ).encode("utf-8-sig"),
    "unicode text": lambda text: text.replace(",", "\t").replace("\t12", "\t12.0").encode("utf-16"),
    "no guards": lambda text: text.replace("\n'", "\n").encode(),
    "misread by Excel": lambda text: text.encode().decode("cp1252").encode("utf-8-sig"),
    "more columns": lambda text: "\r\n".join(
        ",".join(["note", *line.split(",")[::-1]]) for line in text.splitlines()
    ).encode(),
}


@pytest.mark.parametrize("saved", SAVED)
def test_odd_names_come_back_from_a_spreadsheet(tmp_path, saved):
    said = {key: Counter(ear=1) for key in ODD}
    assess(tmp_path, said)
    text = (sheet := tmp_path / "to_check.csv").read_text(encoding="utf-8")
    assert "\n=" not in text
    sheet.write_bytes(SAVED[saved](text.replace(",,", ",12,")))
    found = assess(tmp_path, said, checked=sheet)
    assert [found.entries["total"][key] for key in ("estimate", "low", "high")] == [72] * 3
    assert not found.warnings


@pytest.mark.parametrize("cell", ["-", "-1", "2.5", "1.200", "1,200", "about 9", "1e99"])
def test_a_doubtful_count_is_refused_by_its_row(tmp_path, cell):
    rows = [(name, cell if at == 2 else 3) for at, name in enumerate(NAMES)]
    with pytest.raises(UserError, match="row 4: count"):
        assess(tmp_path, checked=write(tmp_path / "c.csv", "image_name,count", rows))


def test_classes_are_counted_apart_or_together(tmp_path):
    said, header = {key: Counter(a=1, A=1) for key in "abcde"}, "image_name,count,count_a,count_A"

    def total(*cells):
        rows = [(name, *row.split(",")) for name, row in zip("abcdea", cells, strict=False)]
        sheet = write(tmp_path / "c.csv", header, rows)
        found = assess(tmp_path, said, "aA", checked=sheet).entries["total"]
        return [each.get("estimate") for each in (found, *found["classes"].values())]

    assert total(",2,1", "3,2,1", "2,2,", "0,,", ",0,4") == [12, 6, 6]
    assert list(rows_of(tmp_path / "to_check.csv")[0]) == [*header.split(","), "checksum"]
    assert total("0,,", *["3,,"] * 4) == [12, None, None]
    assert total(*["3,1,"] * 5) == [15, 5, None]
    for row, words in [(",2,", "write 0"), ("9,2,1", "add up to 3"), (",1,1", "another answer")]:
        with pytest.raises(UserError, match=words):
            total(*[",2,1"] * 5, row)


def test_labels_give_an_accuracy_and_class_shares(tmp_path, side):
    said, classes = dict.fromkeys(NAMES, "leaf_rust"), ["leaf_rust", "007"]
    assert "accuracy" not in assess(tmp_path, said, classes, Labels).entries
    drawn = names_in(sheet := tmp_path / "to_check.csv")
    labels = ["Leaf rust"] * 30 + ["7"] * 8 + ["mildew"] * 2 + ["NA"] * 10
    fill(sheet, truth=dict(zip(drawn, labels, strict=True)), column="label")
    found = assess(tmp_path, said, classes, Labels, checked=sheet, side_csv=side, total_by="field")
    accuracy, shares = found.entries["accuracy"], found.entries["class_shares"]
    assert accuracy["low"] < accuracy["estimate"] == 0.75 < accuracy["high"]
    assert accuracy["basis"] == "checked"
    assert [share["estimate"] for share in shares.values()] == [0.75, 0.2, 0.05]
    assert sum(group["checked"] for group in found.entries["groups"]) == 40
    (warning,) = found.warnings
    assert "no class 'mildew'" in warning
    scores = accuracy["classes"]
    assert (scores["leaf_rust"]["recall"], scores["leaf_rust"]["precision"]) == (1, 0.75)
    assert (scores["007"]["count"], scores["007"]["recall"]) == (8, 0)
    written = {row["quantity"]: row["estimate"] for row in rows_of(found.files["estimates"])}
    assert (written["recall_007"], written["precision_leaf_rust"]) == ("0.0", "0.75")


@pytest.mark.parametrize(
    ("slips", "words"),
    [
        (["leaf_rut"], "Did you mean 'leaf_rust'"),
        (["?"], "no class '[?]'"),
        (["rouille"] * 26, "no class 'rouille'"),
    ],
)
def test_a_slip_of_the_pen_is_not_counted_against_the_model(slips, words, tmp_path):
    said = dict.fromkeys(NAMES, "leaf_rust")

    def accuracy(odd):
        labels = zip(queued(NAMES, 0), odd + ["leaf_rust"] * (50 - len(odd)), strict=False)
        sheet = write(tmp_path / "c.csv", "image_name,label", labels)
        return assess(tmp_path, said, ["leaf_rust"], Labels, checked=sheet).entries["accuracy"]

    with pytest.raises(UserError, match=words):
        accuracy(slips)
    assert accuracy(["Other"] * len(slips))["estimate"] == pytest.approx(1 - len(slips) / 50)
