import pytest

from dg_keras.data.loading import load_dataset
from dg_keras.data.splits.splitting import split_dataset
from dg_keras.errors import UserError
from tests.data.formats import assert_reported, put, put_image

CLEAN = "photo/dog/my pet.png 0\nphoto/horse/2.png 1\nsketch/dog/3.png 0\n"


def rows(dataset):
    return [(e.name, e.domain, e.label) for e in dataset.examples]


@pytest.mark.parametrize("first_label", [0, 1])
@pytest.mark.parametrize("given", [".", "splits"])
def test_pacs_lists_select_on_crossval_and_test_on_the_whole_domain(tmp_path, first_label, given):
    for domain in ("art_painting", "photo"):
        lines = {"train": [], "crossval": [], "test": []}
        for label, name in enumerate(["dog", "horse"], start=first_label):
            for part in ("train", "crossval"):
                path = f"{domain}/{name}/{part}.jpg"
                put_image(tmp_path / "kfold" / path)
                lines[part].append(f"{path} {label}")
                lines["test"].append(f"{path} {label}")
        for part, listed in lines.items():
            put(tmp_path / "splits" / f"{domain}_{part}_kfold.txt", "\n".join(listed))

    dataset = load_dataset(tmp_path / given)
    parts = split_dataset(dataset, unseen=["photo"]).parts

    assert (len(dataset), dataset.classes, list(dataset.problems)) == (8, ["dog", "horse"], [])
    assert all(example.source.is_file() for example in dataset.examples)
    assert [e.name for e in parts["val"]] == [
        "art_painting/dog/crossval.jpg",
        "art_painting/horse/crossval.jpg",
    ]
    assert (len(parts["train"]), [e.domain for e in parts["test"]]) == (2, ["photo"] * 4)


def test_test_lists_of_other_images_are_a_split(tmp_path):
    put(tmp_path / "clipart_train.txt", "clipart/axe/1.jpg 0")
    put(tmp_path / "clipart_test.txt", "clipart/axe/2.jpg 0")
    parts = split_dataset(load_dataset(tmp_path)).parts
    assert [e.name for e in parts["test"]] == ["clipart/axe/2.jpg"]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", " \r\n\r\n"),
        CLEAN.replace("png ", "png\t").replace("/", "\\"),
        CLEAN.replace("png ", "png, "),
        "path label\n" + CLEAN,
    ],
)
def test_everyday_forms_read_alike(tmp_path, text):
    dataset = load_dataset(put(tmp_path / "all.txt", text))
    assert list(dataset.problems) == []
    assert rows(dataset) == [
        ("photo/dog/my pet.png", "photo", "dog"),
        ("photo/horse/2.png", "photo", "horse"),
        ("sketch/dog/3.png", "sketch", "dog"),
    ]


def test_with_class_folders_alone_each_file_is_a_domain(tmp_path):
    put(tmp_path / "photo.txt", "dog/1.png 0\nhorse/2.png 1")
    put(tmp_path / "sketch.txt", "dog/3.png 1\nhorse/4.png 2")
    assert [row[1:] for row in rows(load_dataset(tmp_path))] == [
        (domain, label) for domain in ("photo", "sketch") for label in ("dog", "horse")
    ]


def test_without_class_folders_labels_name_the_classes(tmp_path):
    dataset = load_dataset(put(tmp_path / "all.txt", "day/1.png 1\nday/2.png 2\nnight/3.png 1"))
    assert [row[1:] for row in rows(dataset)] == [("day", "1"), ("day", "2"), ("night", "1")]


def test_a_label_that_contradicts_its_folder_wins_with_a_warning(tmp_path):
    dataset = load_dataset(put(tmp_path / "all.txt", CLEAN + "sketch/dog/4.png 1"))
    assert [example.label for example in dataset.examples] == ["0", "1", "0", "1"]
    assert_reported(dataset, "warning", "row 4: labels do not follow the folders")


def test_files_numbered_from_zero_and_from_one_cannot_be_mixed_blindly(tmp_path):
    put(tmp_path / "day.txt", "1.png 0\n2.png 1")
    put(tmp_path / "night.txt", "3.png 1\n4.png 2")
    with pytest.raises(UserError, match=r"from 0 to 1 in .*day.txt, but from 1 to 2"):
        load_dataset(tmp_path)


def test_every_malformed_line_is_named(tmp_path):
    text = "photo/dog/0.png\n" + CLEAN + "photo/dog/5.png dog\nphoto/dog/6.png -1"
    dataset = load_dataset(put(tmp_path / "all.txt", text))
    assert len(dataset) == 3
    assert_reported(dataset, "error", "all.txt, row 1:", "row 5:", "row 6:")
