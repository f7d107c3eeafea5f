"""`--images` as a text file of paths."""

from pathlib import Path

import pytest

from dg_keras.errors import UserError
from dg_keras.predict.given_images import GivenImages
from tests.predict.test_given_images import photo

NAMES = ["plot 2/é b.jpg", "a,1.png", "#3.png"]
CLEAN = "\n".join(NAMES)


@pytest.fixture
def site(tmp_path):
    for seed, name in enumerate([*NAMES, "unlisted.png"]):
        photo(tmp_path / "site" / name, seed)
    return tmp_path / "site"


def listed(path, text, encoding="utf-8"):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text.encode(encoding))
    return GivenImages.of(path).named


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8"),
        (CLEAN.replace("\n", "\r\n") + "\r\n", "utf-8-sig"),
        (CLEAN.replace("\n", "\r\n").replace("/", "\\"), "utf-16"),
        (CLEAN.replace("\n", "\r").replace("é", "e\u0301"), "utf-8"),
        ("\n\n".join(f'  "{name}"\t' for name in NAMES), "utf-8"),
        ("image_name\n# June\n" + "\n".join(f"'./{name}';;" for name in NAMES * 2), "utf-8"),
    ],
)
def test_a_list_is_read_in_its_order_however_it_was_saved(site, text, encoding):
    named = listed(site / "photos.TXT", text, encoding)
    assert list(named.items()) == [(name, site / name) for name in NAMES]


def test_a_list_may_hold_whole_paths_links_folders_and_files_that_are_gone(site, tmp_path):
    lines = [site / "a,1.png", (site / "#3.png").as_uri(), "site/plot 2", "#gone.jpg"]
    named = listed(tmp_path / "list.txt", "\n".join(map(str, lines)))
    assert list(named) == [f"{site}/a,1.png", f"{site}/#3.png", f"site/{NAMES[0]}", "#gone.jpg"]


def test_paths_may_start_from_the_current_folder_but_not_from_both(site, tmp_path, monkeypatch):
    monkeypatch.chdir(site)
    assert list(listed(tmp_path / "lists/a.txt", CLEAN).values()) == list(map(Path, NAMES))
    assert list(listed(site / "a.txt", CLEAN)) == NAMES
    photo(tmp_path / "lists" / NAMES[1], 9)
    with pytest.raises(UserError, match="could mean"):
        listed(tmp_path / "lists/a.txt", NAMES[1])


def test_two_lists_may_give_one_name_to_two_files(tmp_path):
    for seed, day in enumerate("ab"):
        photo(tmp_path / day / "1.png", seed)
        (tmp_path / day / "list.txt").write_text("1.png")
    named = GivenImages.of([tmp_path / "a/list.txt", tmp_path / "b/list.txt"]).named
    assert list(named.values()) == [tmp_path / "a/1.png", tmp_path / "b/1.png"]


@pytest.mark.parametrize(
    ("text", "encoding", "cause"),
    [
        ("\n \n", "utf-8", "lists no images"),
        (CLEAN, "cp1252", "line 1: this is not UTF-8"),
        ("name,label\nunlisted.png,cat", "utf-8", "'unlisted.png,cat'.*nothing else"),
    ],
)
def test_a_file_that_is_no_list_is_refused(site, text, encoding, cause):
    with pytest.raises(UserError, match=cause):
        listed(site / "list.txt", text, encoding)
