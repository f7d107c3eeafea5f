"""No member of an archive is written outside its folder, on any system."""

import zipfile
from pathlib import PurePosixPath, PureWindowsPath

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dg_keras.data.io.archives import path_inside
from dg_keras.data.loading import load_dataset
from dg_keras.errors import UserError

WINDOWS = PureWindowsPath("D:/cache/unpacked")


@pytest.mark.parametrize("name", ["a/C:/x.jpg", "a\\C:x.jpg", "a/.. /x.jpg"])
def test_a_zip_that_would_escape_on_windows_is_refused(tmp_path, name):
    with zipfile.ZipFile(tmp_path / "photos.zip", "w") as archive:
        archive.writestr(name, "x")
    with pytest.raises(UserError, match="outside its folder"):
        load_dataset(tmp_path / "photos.zip")


@pytest.mark.parametrize("name", ["a/NUL", "a/con.jpg", "a/12:30.jpg"])
def test_devices_and_streams_are_refused_on_windows_alone(name):
    assert path_inside(PurePosixPath("/cache"), name) == PurePosixPath("/cache", name)
    with pytest.raises(UserError, match="Windows allows no file"):
        path_inside(WINDOWS, name)


@given(st.lists(st.sampled_from(["a", "C:", "D:", "/", "\\", ".", "..", " ", "?"]), max_size=6))
def test_an_accepted_member_lies_inside(pieces):
    try:
        path = path_inside(WINDOWS, "".join(pieces))
    except UserError:
        return
    assert WINDOWS in path.parents and ".." not in path.parts
