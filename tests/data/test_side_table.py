import pytest

from dg_keras.data.domains.side_table import read_side_table
from dg_keras.data.prediction import Prediction
from dg_keras.errors import UserError
from dg_keras.predict.output_files import Totals
from tests.data.samples import put

HASH = "c4" * 16
ROWS = [
    "north/1.jpg",
    "south/1.jpg",
    "south/2.jpg",
    "IMG 7 (b).JPG",
    "Zürich.png",
    "x.png",
    "x.jpg",
]


@pytest.fixture
def table(tmp_path):
    rows = [f"{name},{name}\n" for name in ROWS]
    return read_side_table(put(tmp_path / "side.csv", "".join(["Photo,Row\n", *rows])))


@pytest.mark.parametrize(
    ("image", "row"),
    [
        ("north/1.jpg", "north/1.jpg"),
        ("train/images/South/1.JPG", "south/1.jpg"),
        ("copies/2.png", "south/2.jpg"),
        ("north/2.jpg", None),
        ("3.jpg", None),
        (f"valid/IMG-7-b-_JPG.rf.{HASH}.jpg", "IMG 7 (b).JPG"),
        ("images/0fa1b2c3-IMG_7_b.JPG", "IMG 7 (b).JPG"),
        ("IMG_7_b.JPG", None),
        (f"Z-rich_png.rf.{HASH}.jpg", "Zürich.png"),
        (f"Zu-rich_png.rf.{HASH}.jpg", "Zürich.png"),
        (f"x_png.rf.{HASH}.jpg", "x.png"),
        ("20240612-x.png", None),
    ],
)
def test_finding_a_row(table, image, row):
    found = table.find(image)
    assert (found and found.others) == (row and {"Row": row})


@pytest.mark.parametrize("image", ["1.jpg", "east/1.jpg", "x"])
def test_an_ambiguous_name_is_refused(table, image):
    with pytest.raises(UserError, match=r"fits two rows.*side.csv, row \d.*and row \d"):
        table.rows_for([image])


def test_as_a_spreadsheet_saves_it(tmp_path):
    text = 'Field log\r\n\r\n;Site ;File Name;notes\r\n0;north;D:\\a.jpg;"wet,\r\nwindy"\r\n;;;\r\n'
    table = read_side_table(put(tmp_path / "side.csv", text.encode("utf-16")))
    assert (table.columns, table.column_named("SITE")) == (["Site", "notes"], "Site")
    assert table.rows_for(["a.jpg"])["a.jpg"] == {"Site": "north", "notes": "wet, windy"}
    with pytest.raises(UserError, match="Choose from: Site, notes"):
        table.column_named("farm")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("site,plot\nnorth,1", "needs a column named 'image_name'"),
        ("image,site\n,north", "row 2: 'image' is empty"),
        ("image,site\na.jpg,north,1", "row 2: 3 cells"),
        ("image,site,Site\na.jpg,north,south", r"site \(column 2\)"),
    ],
)
def test_mistakes(tmp_path, text, cause):
    with pytest.raises(UserError, match=cause):
        read_side_table(put(tmp_path / "side.csv", text)).column_named("site")


def test_totals_take_no_photo_from_another_folder_and_merge_spellings(tmp_path):
    text = "image,site,plot\nnorth/1.jpg,north,1\nnorth/2.jpg,North,1.0\n"
    names = ["north/1.jpg", "north/2.jpg", "east/1.jpg"]
    totals = Totals(read_side_table(put(tmp_path / "side.csv", text)), ["site", "plot"], names)
    with totals.writing(tmp_path / "totals.csv", ["head"]) as add:
        for name, count in zip(names, (1, 10, 100), strict=True):
            add(name, Prediction(("head",) * count, [1.0] * count))
    rows = (tmp_path / "totals.csv").read_text().splitlines()[1:]
    assert rows == [",,1,0,100.0,100", "north,1,2,0,5.5,11"]


def test_one_row_for_the_photos_of_two_cards_is_refused(tmp_path):
    table = read_side_table(put(tmp_path / "side.csv", "image,plot\nIMG_1.JPG,1\n"))
    with pytest.raises(UserError, match="fits both"):
        table.rows_for(["100CANON/IMG_1.JPG", "101CANON/IMG_1.JPG"])
