"""Groups for `--total_by` that come from the names of folders."""

import pytest

from dg_keras.data.domains.side_table import Grouping
from dg_keras.errors import UserError

NAMES = ["june/north/1.jpg", "june/south/1.jpg", "july/North/1.jpg"]


def keys(columns, names=NAMES, side_csv=None):
    return list(Grouping.of(side_csv, columns.split(","), names).keys.values())


def test_each_level_takes_the_name_that_it_is_given():
    expected = [("june", "north"), ("june", "south"), ("july", "North")]
    assert keys("date,field") == keys("date,field", [f"a/b/{n}" for n in NAMES]) == expected


def test_a_level_or_the_whole_folder_is_chosen_by_its_own_name():
    assert keys("folder_2") == [("north",), ("south",), ("north",)]
    assert keys("Folder", [*NAMES[:1], "1.jpg"]) == [("june/north",), ("",)]


@pytest.mark.parametrize("columns", ["field", "date,field,plot"])
def test_names_that_do_not_fit_the_levels_are_refused(columns):
    with pytest.raises(UserError, match=r"needs --side_csv.* has 2\. .*--total_by folder"):
        keys(columns)


def test_folders_join_a_tables_columns_unless_it_has_their_name(tmp_path):
    side = tmp_path / "side.csv"
    side.write_text("\n".join(["image,sown,folder", *(f"{name},early,box" for name in NAMES)]))
    assert keys("folder1,sown,folder", side_csv=side)[2] == ("july", "early", "box")
