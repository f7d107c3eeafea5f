import os
import shutil

import pytest

from dg_keras import files, outputs
from dg_keras.errors import UserError

SITE = [f"photo {number}" for number in range(300)]


def write(target, text="made", **claim):
    with outputs.claimed([target], **claim):
        files.write_text(target, text)
    return target


def write_folder(target, text="made"):
    with outputs.claimed([target]), files.atomic(target) as staged:
        files.write_text(staged / "variables/data", text)
    return target


def test_its_own_output_is_replaced_also_in_a_moved_folder(tmp_path):
    write(write(tmp_path / "a/found.csv", "first"), "second")
    moved = shutil.move(tmp_path / "a", tmp_path / "b") / "found.csv"
    assert write(moved, "third").read_text() == "third"


@pytest.mark.parametrize("name", ["report.tex", "notes.md", "found.counts.csv", "a.jpg", "bare"])
def test_a_persons_file_stays_whatever_it_holds(tmp_path, name):
    (target := tmp_path / name).write_text("image_name,count\n")
    with pytest.raises(UserError, match="no record of writing"):
        write(target)
    assert (target.read_text(), list(tmp_path.iterdir())) == ("image_name,count\n", [target])


def test_one_changed_cell_keeps_an_output(tmp_path):
    write(tmp_path / "counts.csv", "a.jpg,12").write_text("a.jpg,13")
    with pytest.raises(UserError, match="has been changed"):
        write(tmp_path / "counts.csv")
    assert (tmp_path / "counts.csv").read_text() == "a.jpg,13"


def test_so_does_a_change_made_while_the_command_ran(tmp_path):
    target = write(tmp_path / "counts.csv")
    with pytest.raises(UserError, match="has been changed"), outputs.claimed([target]):
        target.write_text("mine")
        files.write_text(target, "new")
    assert target.read_text() == "mine"


@pytest.mark.parametrize(
    ("items", "is_same"),
    [
        (SITE[::-1], True),
        ([*SITE, *(f"new {number}" for number in range(3000))], True),
        (SITE[10:], True),
        (SITE[:60], False),
        ([f"other {number}" for number in range(300)], False),
    ],
)
def test_a_result_of_other_data_stays(tmp_path, items, is_same):
    target = write(tmp_path / "found.csv", "first", made_from=SITE)
    if is_same:
        write(target, "second", made_from=items)
    else:
        with pytest.raises(UserError, match="made from other data"):
            write(target, "second", made_from=items, set_aside=True)
    assert target.read_text() == ("second" if is_same else "first")


def test_of_two_commands_at_once_the_second_stops(tmp_path):
    with outputs.claimed([tmp_path / "a.csv"]):
        with pytest.raises(UserError, match="Another command is writing"):
            write(tmp_path / "a.csv")
        write(tmp_path / "b.csv")
    assert write(tmp_path / "a.csv").read_text() == "made"


def test_an_input_is_known_through_links(tmp_path):
    given = write(tmp_path / "run/model.keras")
    (tmp_path / "soft").symlink_to(given)
    os.link(given, tmp_path / "hard")
    for target in (given, tmp_path / "soft", tmp_path / "hard", given.parent):
        with pytest.raises(UserError, match="an input"):
            outputs.require_replaceable([target], inputs=[tmp_path / "absent", given])


@pytest.mark.parametrize("name", ["variables/data", "variables/notes.txt"])
def test_a_folder_is_replaced_until_someone_works_in_it(tmp_path, name):
    model = write_folder(tmp_path / "model")
    (model / ".DS_Store").write_text("Finder's")
    assert (write_folder(model, "second") / "variables/data").read_text() == "second"
    (model / name).write_text("mine")
    with pytest.raises(UserError, match="has been changed"):
        write_folder(model)
    assert (model / name).read_text() == "mine"


def test_an_emptied_folder_may_be_filled_again(tmp_path):
    shutil.rmtree(write_folder(tmp_path / "model") / "variables")
    assert (write_folder(tmp_path / "model") / "variables/data").read_text() == "made"


def test_files_may_be_written_one_by_one_in_a_claimed_folder(tmp_path):
    for text in ("first", "second"):
        with outputs.claimed([tmp_path / "pictures"]):
            files.write_text(tmp_path / "pictures/north/1.jpg", text)
    assert outputs.is_ours(tmp_path / "pictures/north/1.jpg")
    (tmp_path / "pictures/north/2.jpg").write_text("mine")
    with pytest.raises(UserError, match=r"2\.jpg, which"):
        outputs.require_replaceable([tmp_path / "pictures"])


def test_in_a_commands_own_folder_each_edit_is_set_aside(tmp_path):
    for edit in ("one", "two"):
        (tmp_path / "report.md").write_text(edit)
        write(tmp_path / "report.md", set_aside=True)
    write(tmp_path / "report.md", "last", set_aside=True)
    held = {path.name: path.read_text() for path in tmp_path.glob("*.md")}
    assert held == {"report.md": "last", "report.kept-1.md": "one", "report.kept-2.md": "two"}


def test_a_command_that_fails_leaves_no_folder(tmp_path):
    with pytest.raises(KeyError), outputs.claimed([tmp_path / "a/b/c.csv", tmp_path / "a/d.csv"]):
        raise KeyError
    assert not list(tmp_path.iterdir())


def test_a_rerun_removes_what_a_killed_command_left_but_not_a_live_ones(tmp_path):
    target = write(tmp_path / "found.csv")
    files.write_text(tmp_path / ".partial-0af3/found.csv", "half")
    files.write_text(tmp_path / ".partial-mine/notes", "mine")
    with files.atomic(tmp_path / "other.csv") as live:
        live.write_text("whole")
        write(target)
    assert [path.name for path in tmp_path.glob(".partial-*")] == [".partial-mine"]
    assert (tmp_path / "other.csv").read_text() == "whole"


def test_a_folder_that_had_made_way_comes_back_after_a_kill(tmp_path):
    files.write_text(tmp_path / ".partial-0af3/model.replaced/weights", "old")
    files.remove_abandoned(tmp_path)
    assert (tmp_path / "model/weights").read_text() == "old"
