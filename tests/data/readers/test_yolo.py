import pytest

from dg_keras.data.loading import load_dataset
from dg_keras.errors import UserError
from tests.data import formats
from tests.data.formats import PICTURES, assert_reported, content, expected, put, write_yolo

SOUTH = "labels/south/a.txt"


def test_labels_beside_images_with_each_domains_own_class_list(tmp_path):
    formats.put_images(tmp_path, PICTURES)
    classes = {"north": ["épi", "weed"], "south": ["weed", "épi"]}
    for p in PICTURES:
        put(tmp_path / p.domain / f"{p.stem}.txt", formats.yolo_text(p, classes[p.domain]))
        put(tmp_path / p.domain / "classes.txt", "\n".join(classes[p.domain]))
    dataset = load_dataset(tmp_path)
    assert (content(dataset), list(dataset.problems)) == (expected(), [])


def test_without_names_classes_are_their_numbers(tmp_path):
    write_yolo(tmp_path).unlink()
    assert load_dataset(tmp_path).classes == ["0", "1"]


def test_split_folders_are_not_domains(tmp_path):
    for folder in ("north/train", "north/valid"):
        formats.put_image(tmp_path / folder / "images/a.png")
        put(tmp_path / folder / "labels/a.txt", "0 0.5 0.5 1 1")
    placed = [(e.domain, e.split) for e in load_dataset(tmp_path).examples]
    assert placed == [("north", "train"), ("north", "val")]


@pytest.mark.parametrize(
    "splits",
    [
        "train: images/north\nval: [images/south]",
        "path: /home/someone/else\ntrain: ../images/north\nval: C:\\data\\images\\south",
        "train: images\nval: held_out.txt",
    ],
)
def test_the_yaml_file_gives_the_splits(tmp_path, splits):
    put(write_yolo(tmp_path), f"names:\n\t0:\tépi\n\t1:\tweed\n{splits}")
    put(tmp_path / "held_out.txt", "./images/south/a.png")
    dataset = load_dataset(tmp_path / "data.yaml")
    assert content(dataset) == expected()
    assert [example.split for example in dataset.examples] == ["train", "train", "val"]


def test_a_yaml_file_may_lie_apart_from_its_data(tmp_path):
    write_yolo(tmp_path / "data").unlink()
    settings = put(tmp_path / "configs/wheat.yaml", "path: ../data\nnames: [épi, weed]")
    assert content(load_dataset(settings)) == expected()


@pytest.mark.parametrize(
    "line",
    [
        "1\t0.5\t0.52\t0.666667\t0.8",
        "  1.0   5e-1 .52 0.666667 0.8 ",
        "1,0.5,0.52,0.666667,0.8",
        "1 0,5 0,52 0,666667 0,8",
        "1 ; 0.5 ; 0.52 ; 0.666667 ; 0.8 ;",
    ],
)
def test_other_spellings_of_a_line(tmp_path, line):
    write_yolo(tmp_path)
    put(tmp_path / SOUTH, line)
    assert content(load_dataset(tmp_path)) == expected()


def test_images_and_label_files_that_lack_each_other(tmp_path):
    write_yolo(tmp_path)
    (tmp_path / "labels/north/b.txt").unlink()
    (tmp_path / "images/south/a.png").unlink()
    formats.put_image(tmp_path / "preview.png")
    dataset = load_dataset(tmp_path)
    assert content(dataset) == expected(PICTURES[:2])
    assert_reported(dataset, "error", "a.txt: its image is missing")
    assert_reported(dataset, "warning", "b.png: an image without", "preview.png: an image without")


def test_two_images_cannot_share_a_label_file(tmp_path):
    write_yolo(tmp_path)
    formats.put_image(tmp_path / "images/south/a.jpg")
    assert_reported(load_dataset(tmp_path), "error", "a.jpg: it is unclear", "a.png: it is unclear")


def test_every_malformed_line_is_named(tmp_path):
    bad = {
        "1 0.5 0.5 0.2": "4 values",
        "1 0.1 0.1 0.9 0.1 0.5 0.9 0.4": "8 values",
        "1 0.1 0.1 0.9 0.1 0.9 0.5 0.4 2": "no outline has a 2",
        "weed 0.5 0.5 0.2 0.2": "'weed' is not a number",
        "0.5 0.5 0.2 0.2 1": "the class is 0.5",
        "2 0.5 0.5 0.2 0.2": "class 2 is not among the 2",
        "1 15 26 20 40": "these look like pixels",
    }
    write_yolo(tmp_path)
    put(tmp_path / SOUTH, "\n".join(bad))
    dataset = load_dataset(tmp_path)
    assert content(dataset) == expected(PICTURES[:2])
    rows = [f"a.txt, row {row}: {text}" for row, text in enumerate(bad.values(), start=1)]
    assert_reported(dataset, "error", *rows)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("names: !!python/object/apply:os.getcwd []", "not plain YAML"),
        ("names: [cat, null]", "put it in quotes"),
        ("algo: erm", "'names' must list"),
        pytest.param("names: " + "[" * 600, "nested", id="deep"),
    ],
)
def test_unreadable_settings_say_why(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        load_dataset(put(write_yolo(tmp_path), text))


def test_images_without_any_label_file_are_refused(tmp_path):
    formats.put_images(tmp_path / "images", PICTURES)
    with pytest.raises(UserError, match="no image has a label file"):
        load_dataset(put(tmp_path / "data.yaml", "names: [weed]"))


def read_lines(root, lines, settings=""):
    """Read one label file, of an image of 100 x 200 px."""
    formats.put_image(root / "images/a.png", (100, 200))
    put(root / "labels/a.txt", "\n".join(lines))
    return load_dataset(put(root / "data.yaml", f"names: [leaf]\n{settings}"))


BOX, CORNERS = "0 0.7 0.6 0.2 0.4", [60, 80, 80, 160]
TURNED = "0 0.6 0.5 0.75 0.4 0.8 0.7 0.65 0.8"
OUTLINE = "0 0.6 0.4 0.7 0.5 0.8 0.4 0.8 0.8 0.65 0.7"
POSE_2D, POSE_3D = f"{BOX} 0.65 0.5 0.75 0.7", f"{BOX} 0.65 0.5 2 0 0 0"


@pytest.mark.parametrize("confidence", ["", " 0.9"])
@pytest.mark.parametrize(
    ("lines", "settings"),
    [
        ([TURNED], ""),
        ([OUTLINE, BOX, TURNED], ""),
        ([POSE_2D, BOX], "kpt_shape: [2, 2]"),
        ([POSE_3D], "kpt_shape: [2, 3]"),
        ([POSE_2D], ""),
        ([POSE_3D, POSE_3D, f"{BOX} 0 0 0 0.75 0.7 1"], ""),
        ([f"{BOX} 0.65 0.5 0.98 0.75 0.7 0.12"], ""),
    ],
)
def test_every_shape_gives_its_upright_box(tmp_path, lines, settings, confidence):
    dataset = read_lines(tmp_path, [line + confidence for line in lines], settings)
    assert_reported(dataset, "error")
    assert {tuple(box) for box in dataset.examples[0].boxes.tolist()} == {tuple(CORNERS)}
    assert ("model-labelled" in str(dataset.notes)) == bool(confidence)


def test_a_small_outline_in_the_middle_is_not_taken_for_keypoints(tmp_path):
    dataset = read_lines(tmp_path, ["0 0.45 0.45 0.55 0.45 0.55 0.55 0.45 0.55"])
    assert dataset.examples[0].boxes.tolist() == [[45, 90, 55, 110]]


def test_a_turned_box_is_cut_off_at_the_edge(tmp_path):
    dataset = read_lines(tmp_path, ["0 -0.1 0.5 0.2 0.25 0.5 0.5 0.2 1.1"])
    assert dataset.examples[0].boxes.tolist() == [[0, 50, 50, 200]] and not dataset.problems


def test_a_models_faint_boxes_are_dropped(tmp_path):
    dataset = read_lines(tmp_path, [f"{BOX} 0.25", "0 0.2 0.2 0.1 0.1 0.24"])
    assert dataset.examples[0].boxes.tolist() == [CORNERS]
    assert "a confidence of 0.25 or more" in dataset.notes[0]


@pytest.mark.parametrize(
    ("lines", "settings", "cause"),
    [
        ([f"{BOX} 45"], "", "45, is no confidence"),
        ([f"{BOX} 0"], "", "0, is no confidence"),
        ([OUTLINE] * 5 + [OUTLINE.rpartition(" ")[0]], "", "row 6: 10 values"),
        ([POSE_3D, POSE_2D], "kpt_shape: [2, 3]", "row 2: 9 values, not the 11"),
    ],
)
def test_a_value_too_many_or_too_few_is_not_guessed_at(tmp_path, lines, settings, cause):
    assert_reported(read_lines(tmp_path, lines, settings), "error", cause)


def test_labels_in_a_folder_of_any_name_beside_the_images(tmp_path):
    write_yolo(tmp_path)
    assert content(load_dataset((tmp_path / "labels").rename(tmp_path / "yolo"))) == expected()
