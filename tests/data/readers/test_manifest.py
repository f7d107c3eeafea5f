import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dg_keras.data.io import limits
from dg_keras.data.loading import load_dataset
from dg_keras.errors import UserError
from tests.data.samples import contents, load_manifest, put

ROWS = [
    ["image_name", "BoxesString", "LabelsString", "split", "domain"],
    ["plots/a.png", "1 2 10 12;3 4 20 22", "head;weed", "train", "Liège"],
    ["plots/b.png", "no_box", "", "val", "north"],
    ["c.png", "5 6 7 8", "head", "test", "south"],
]


def written(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return text.getvalue()


CLEAN = written(ROWS)
FORMS = {
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16 with tabs": written(ROWS, delimiter="\t").encode("utf-16"),
    "semicolons": written(ROWS, delimiter=";"),
    "crlf": written(ROWS, lineterminator="\r\n"),
    "cr": written(ROWS, lineterminator="\r"),
    "letter case": written([[c.upper() for c in ROWS[0]], *ROWS[1:]]).replace("train", "Train"),
    "spaced header": CLEAN.replace("image_name", "Image Name"),
    "padding": CLEAN.replace(",", " ,  "),
    "padded quotes": written(ROWS, quoting=csv.QUOTE_ALL).replace(",", " , "),
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,,,,\n"),
    "title": 'Heads; by domain, 5" plots\n\n' + CLEAN,
    "index": written([[index or "", *row] for index, row in enumerate(ROWS)]),
    "notes column": written([[*row, "a,\nnote"] for row in ROWS]).replace('"a,\nnote"', "note", 1),
    "semicolon after boxes": CLEAN.replace("22,", "22;,").replace("weed", "weed;"),
    "semicolon after rows": CLEAN.replace("\n", ";\n"),
    "decimals": CLEAN.replace("5 6 7 8", "5.0 6.00 7.0 8e0"),
    "decimal commas": written(ROWS, delimiter=";").replace("5 6 7 8", "5,0 6,0 7,0 8,0"),
    "windows paths": CLEAN.replace("plots/", ".\\plots\\"),
    "joined files": written([*ROWS[:2], ROWS[0], *ROWS[2:]]),
    "joined files with marks": written(ROWS[:2]) + "\ufeff" + written([ROWS[0], *ROWS[2:]]),
    "fenced": f"```csv\n{CLEAN}```",
    "split synonym": CLEAN.replace("val", "validation"),
    "decomposed accent": CLEAN.replace("è", "e\u0300"),
}


@pytest.fixture
def folder(tmp_path):
    for row in ROWS[1:]:
        put(tmp_path / "images" / row[0])
    return tmp_path


def test_a_clean_manifest(folder):
    dataset = load_manifest(folder, CLEAN)
    assert (dataset.name, dataset.task) == (folder.name, "detection")
    image, boxes = folder / "images/plots/a.png", [[1, 2, 10, 12], [3, 4, 20, 22]]
    first, second, _ = contents(dataset)
    assert first == ("plots/a.png", image, "Liège", ("head", "weed"), "train", None, boxes)
    assert second[-1] == []
    assert contents(load_dataset(folder)) == contents(dataset)


@pytest.mark.parametrize("form", FORMS)
def test_everyday_forms_read_as_the_clean_file(folder, form):
    assert contents(load_manifest(folder, FORMS[form])) == contents(load_manifest(folder, CLEAN))


words = st.text("abé ,;|\t\"'#", max_size=6).map(lambda middle: f"x{middle}y")


@settings(max_examples=50)
@given(
    rows=st.lists(st.tuples(words, words, words), min_size=1, max_size=5),
    order=st.permutations(range(3)),
    delimiter=st.sampled_from(",;\t"),
    ending=st.sampled_from(["\n", "\r\n"]),
)
def test_whatever_a_csv_writer_saves_reads_back(tmp_path_factory, rows, order, delimiter, ending):
    table = [[row[at] for at in order] for row in [("image_name", "domain", "label"), *rows]]
    text = written(table, delimiter=delimiter, lineterminator=ending)
    dataset = load_manifest(tmp_path_factory.mktemp("manifest"), text)
    assert [(e.name, e.domain, e.label) for e in dataset.examples] == rows


def test_every_bad_row_is_reported_with_its_number_and_left_out(folder):
    bad = [
        "a.png,1 2 3,head,train,north",
        "a.png,,,train,north",
        "a.png,1 2 3 4,head;weed,train,north",
        "a.png,1 2 3 4,head,,north",
        "a.png,1 2 3 4,head,../out,north",
        "a.png,1 2 3 4,head,train",
        "a.png,1,2,3,4,head,train,north",
        "a.png,1 2 3 4,head\0,train,north",
    ]
    dataset = load_manifest(folder, CLEAN + "\n".join(bad))
    assert len(dataset) == 3
    assert {(p.severity, p.origin) for p in dataset.problems} == {
        ("error", f"{folder / 'manifest.csv'}, row {row}") for row in range(5, 13)
    }


def test_unquoted_boxes_between_semicolons_are_not_cut_short(folder):
    dataset = load_manifest(folder, "image_name;domain;BoxesString\nc.png;north;1 2 3 4;5 6 7 8")
    assert not dataset.examples
    assert "put double quotes" in dataset.problems[0].message


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        ("image_name,domain,label\n", "no examples"),
        ("image_name,site,label\na,b,c", "lacks 'domain'.*site"),
        ("image_name,domain\na,b", "needs 'label'"),
        ("image_name,domain,label,Label\na,b,c,d", "two columns are named 'label'"),
        ("image_name,domain,label,BoxesString\na,b,c,no_box", "and not both"),
        ('image_name,domain,label,note\na,b,c,"x\nd,e,f,y', "row 2: a double quote is never"),
        (CLEAN.encode("cp1252"), "line 2: this is not UTF-8"),
    ],
)
def test_unreadable_files_name_their_cause(folder, content, cause):
    with pytest.raises(UserError, match=cause):
        load_manifest(folder, content)


def test_an_oversized_file_is_refused(folder, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ANNOTATION_BYTES", 10)
    with pytest.raises(UserError, match="over the limit"):
        load_manifest(folder, CLEAN)


@pytest.mark.parametrize("name", ["images/c.png", "c", "C.PNG", "D:\\field\\images\\c.png"])
def test_ways_to_name_an_image(folder, name):
    dataset = load_manifest(folder, f"image_name,domain,label\n{name},north,head")
    assert dataset.examples[0].source == folder / "images/c.png"


def test_names_that_only_look_alike_do_not_share_an_image(folder):
    put(folder / "images/c.jpg")
    rows = "image_name,domain,label\nc,n,x\nD:\\one\\c.png,n,x\nD:\\two\\c.png,n,x"
    dataset = load_manifest(folder, rows)
    assert "could be c.jpg or c.png" in dataset.problems[0].message
    assert [example.source.exists() for example in dataset.examples] == [True, False]


def test_spellings_that_differ_in_case_are_merged_with_a_warning(folder):
    rows = "image_name,domain,label\n1,North,a\n2,north,A\n3,north,Dog\n4,north,dog"
    dataset = load_manifest(folder, rows)
    assert (dataset.domains, dataset.classes) == (["north"], ["A", "Dog", "a"])
    assert [problem.severity for problem in dataset.problems] == ["warning"] * 2


def test_a_number_and_its_spreadsheet_spellings_are_one_class(folder):
    dataset = load_manifest(folder, "image_name,domain,label\na,n,3\nb,n,3.0\nc,n,３\nd,n,3.1")
    assert dataset.classes == ["3", "3.1"]


def test_a_folder_with_two_manifests_is_ambiguous(folder):
    put(folder / "old.csv", CLEAN)
    assert load_dataset(put(folder / "new.csv", CLEAN)).name == "new"
    with pytest.raises(UserError, match=r"new\.csv, old\.csv"):
        load_dataset(folder)
