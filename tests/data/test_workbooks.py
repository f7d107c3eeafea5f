"""Any table may be a workbook."""

import datetime

import pytest

from dg_keras.data.domains.side_table import read_side_table
from dg_keras.data.io import limits
from dg_keras.data.io.text_files import has_columns, read_table
from dg_keras.data.loading import load_dataset
from dg_keras.errors import UserError
from tests.data.samples import contents, put
from tests.data.workbooks import write_workbook

PHOTOS = [("Image", "site", "plot"), ("a.png", "north", 3.0), ("b.png", "south", 4.5)]


def test_cells_read_as_they_show_and_rows_keep_their_numbers(tmp_path):
    rows = [
        (),
        ("Trial of 2024",),
        (None, "image", "site", "date", "plot"),
        (None, 12, "Côte,\nest", datetime.date(2024, 6, 12), 3.0),
        (None, "b.png", None, None, "#N/A"),
    ]
    book = write_workbook(tmp_path / "a.xlsx", merged="C4:C5", photos=rows)
    first, second = read_table(book, ["image", "site", "date", "plot"]).rows
    assert list(first.cells.values()) == ["12", "Côte, est", "2024-06-12", "3"]
    assert list(second.cells.values()) == ["b.png", "Côte, est", "", "#N/A"]
    assert second.origin == f"{book}, row 5"


def test_the_one_sheet_that_shows_and_has_the_columns_is_read(tmp_path):
    sheets = {"notes": [("name", "value"), ("by", "x")], "old": PHOTOS[:2], "new": PHOTOS}
    table = read_side_table(write_workbook(tmp_path / "a.xlsx", hidden=["old"], **sheets))
    assert table.rows_for(["b.png"]) == {"b.png": {"site": "south", "plot": "4.5"}}
    with pytest.raises(UserError, match="the sheets 'old' and 'new' both"):
        read_side_table(write_workbook(tmp_path / "a.xlsx", **sheets))


@pytest.mark.parametrize(
    "rows",
    [
        [("image_name", "domain", "label"), ("a.png", 1, 7)],
        [("image_name", "domain", "BoxesString"), ("a.png", "n", "1 2 9 9;3 4 8 8")],
        [("filename", "class", "xmin", "ymin", "xmax", "ymax"), ("a.png", "x", 1, 2.5, 9, 9)],
    ],
)
def test_labels_equal_those_of_the_csv(tmp_path, rows):
    put(tmp_path / "a.png")
    book = write_workbook(tmp_path / "labels.xlsx", labels=rows)
    put(tmp_path / "~$labels.xlsx", b"\5Excel's lock")
    found = [contents(load_dataset(path)) for path in (book, tmp_path)]
    text = "\n".join(",".join(map(str, row)) for row in rows)
    assert found == 2 * [contents(load_dataset(put(tmp_path / "labels.csv", text)))]
    assert contents(load_dataset(tmp_path)) == found[0]


def test_text_that_is_named_as_a_workbook_is_text(tmp_path):
    assert read_side_table(put(tmp_path / "a.xls", "image\tsite\na.png\tn")).columns == ["site"]


def test_a_damaged_or_oversized_workbook_is_refused(tmp_path, monkeypatch):
    book = write_workbook(tmp_path / "a.xlsx", photos=PHOTOS)
    cut = put(tmp_path / "cut.xlsx", book.read_bytes()[:300])
    assert not has_columns(cut, ["image"])
    with pytest.raises(UserError, match="cannot be read as a workbook"):
        read_side_table(cut)
    monkeypatch.setattr(limits, "MAX_ANNOTATION_BYTES", 100)
    with pytest.raises(UserError, match="over the limit"):
        read_side_table(book)
