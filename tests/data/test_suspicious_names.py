import pytest

from dg_keras.data.loading import load_dataset
from tests.data.formats import assert_reported, put
from tests.data.samples import load_manifest


@pytest.mark.parametrize("mark", ["NA", "#N/A", "nan", "NULL"])
def test_marks_of_missing_values_are_errors_as_empty_cells_are(tmp_path, mark):
    rows = f"image_name,domain,label,group\na,north,{mark},\nb,{mark},sodium,\nc,Nancy,none,{mark}"
    dataset = load_manifest(tmp_path, rows)
    assert mark in dataset.domains and mark in dataset.classes
    kinds = [
        f"row {n}: {mark!r} is read as the {k}"
        for n, k in enumerate(["class", "domain", "group"], 2)
    ]
    assert_reported(dataset, "error", *kinds[:2])
    assert_reported(dataset, "warning", kinds[2])


def test_na_among_other_codes_is_one(tmp_path):
    dataset = load_manifest(tmp_path, "image_name,domain,label\na,NA,x\nb,EU,x")
    assert_reported(dataset, "error")


def test_a_missing_split_and_a_side_tables_missing_domain(tmp_path):
    file = put(tmp_path / "m.csv", "image_name,label,split\na,x,train\nb,x,NA")
    dataset = load_dataset(file, side_csv=put(tmp_path / "s.csv", "image,domain\na,#N/A\nb,n"))
    assert_reported(dataset, "error", "'na' is read as the split", "'#N/A' is read as the domain")


def test_names_that_are_probably_slips(tmp_path):
    rows = "image_name,domain,label\na,site 1,C\nb,site_1.,C++\nc,site 11,we\ted"
    dataset = load_manifest(tmp_path, rows)
    assert_reported(dataset, "error", "'site 1' and 'site_1.' look alike")
    assert_reported(dataset, "warning", "a control character")


def test_a_slip_in_the_first_part_of_a_domain(tmp_path):
    dataset = load_manifest(tmp_path, "image_name,domain,label\na,north_1,x\nb,north._1,x")
    assert_reported(dataset, "error", "'north._1' and 'north_1' look alike")


def test_a_split_in_full_width_letters(tmp_path):
    wide = "".join(chr(ord(letter) + 0xFEE0) for letter in "train")
    dataset = load_manifest(tmp_path, f"image_name,domain,label,split\na,north,x,{wide}")
    assert dataset.examples[0].split == "train"
