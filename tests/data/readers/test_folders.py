import subprocess
import sys

import pytest

from dg_keras.data.io import limits
from dg_keras.data.io.walking import image_files
from dg_keras.data.loading import load_dataset
from dg_keras.data.splits.splitting import split_dataset
from dg_keras.errors import UserError
from tests.data.formats import assert_reported
from tests.data.samples import image_folders, picture, put


def test_examples_are_sorted_and_named_by_relative_path(tmp_path, monkeypatch):
    image_folders(tmp_path / "pets", domains=["photo", "art"], classes=["dog", "cat"], count=1)
    monkeypatch.chdir(tmp_path)
    dataset = load_dataset("pets")
    assert dataset.name == "pets"
    assert [(e.name, e.source, e.domain, e.label) for e in dataset.examples] == [
        (f"{domain}/{label}/0.png", tmp_path / "pets" / domain / label / "0.png", domain, label)
        for domain in ["art", "photo"]
        for label in ["cat", "dog"]
    ]


def test_images_go_by_content_and_strays_are_ignored(tmp_path):
    cats = tmp_path / "art/cat"
    for stray in [".DS_Store", "Thumbs.db", "._a.jpg", "../../__MACOSX/art/a.jpg", ".old/a.png"]:
        put(cats / stray)
    put(cats / "notes.txt", "BMW photos are elsewhere")
    put(cats / "bare", picture(1, format="JPEG"))
    put(cats / "odd.dat", picture(2, format="WEBP"))
    put(cats / "broken.JPG", "<html>")
    (cats / "gone.png").symlink_to(tmp_path / "nowhere")
    dataset = load_dataset(tmp_path)
    assert [e.source.name for e in dataset.examples] == [
        "bare",
        "broken.JPG",
        "gone.png",
        "odd.dat",
    ]
    assert not dataset.problems


def test_an_image_at_the_wrong_depth_is_an_error(tmp_path):
    image_folders(tmp_path, count=1)
    misplaced = [put(tmp_path / "art/cat/more/a.png"), put(tmp_path / "art/loose.png")]
    problems = load_dataset(tmp_path).problems
    assert [(p.severity, p.origin) for p in problems] == [("error", str(p)) for p in misplaced]
    with pytest.raises(UserError, match="domain/class/image"):
        load_dataset(tmp_path / "photo/cat")


def class_folders(root, classes, count=10):
    return image_folders(root, domains=["."], classes=classes, count=count)


def test_class_folders_alone_are_one_domain_that_trains_unasked(tmp_path):
    root = class_folders(tmp_path / "vehicles", ["bus", "train"])
    put(root / "LICENSE.txt", "CC BY")
    dataset = load_dataset(root)
    assert (dataset.domains, dataset.classes) == (["vehicles"], ["bus", "train"])
    assert (dataset.examples[0].name, list(dataset.problems)) == ("bus/0.png", [])
    splits = split_dataset(dataset)
    assert {name: len(part) for name, part in splits.parts.items()} == {"train": 18, "val": 2}
    assert "--domain_pattern" in splits.notes[-1]
    with pytest.raises(UserError, match="Choose a test domain"):
        split_dataset(load_dataset(root, domain_pattern=r"(\d)\.png"))


def test_among_class_folders_it_is_the_deeper_image_that_is_misplaced(tmp_path):
    deeper = put(class_folders(tmp_path, ["cat", "dog"]) / "cat/more/a.png")
    [problem] = load_dataset(tmp_path).problems
    assert problem.origin == str(deeper) and "not at class/image" in problem.message


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["images", "masks"], "'images' would be read as a class"),
        (["train", "test1"], "'test1' would be read as a class"),
        (["cat", "dog", "unsorted"], "'unsorted' would be read as a class"),
        (["camera_1", "camera_2"], "are batches of photos"),
        (["2024-06-12", "2024-06-19"], "are dates"),
    ],
)
def test_folders_that_only_have_the_depth_of_classes_are_refused(tmp_path, names, cause):
    assert_reported(load_dataset(class_folders(tmp_path, names, count=2)), "error", cause)


def test_beside_annotations_one_level_of_folders_is_still_the_domains(tmp_path):
    class_folders(tmp_path, ["north", "south"])
    put(tmp_path / "points.csv", "image_name,x,y\nnorth/0.png,5,5\nsouth/0.png,9,9")
    dataset = load_dataset(tmp_path)
    assert (dataset.has_points, dataset.domains) == (True, ["north", "south"])


def test_links_are_followed_but_not_in_circles(tmp_path):
    put(tmp_path / "store/a.png")
    root = tmp_path / "root"
    root.mkdir()
    for name, target in {"one": "../store", "two": "../store", "up": "..", "self": "self"}.items():
        (root / name).symlink_to(target)
    (tmp_path / "store/back").symlink_to(root)
    assert image_files(root) == [root / "one/a.png", root / "two/a.png"]


def test_deep_nesting_is_refused(tmp_path):
    put(tmp_path.joinpath(*["d"] * (limits.MAX_FOLDER_DEPTH + 1), "a.png"))
    with pytest.raises(UserError, match="nested past the limit"):
        image_files(tmp_path)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["pasc"], "Did you mean 'pacs'"),
        (["no/such.csv"], "no such file"),
        (["shapes", None, "official"], "no split schemes"),
    ],
)
def test_wrong_names(arguments, cause):
    with pytest.raises(UserError, match=cause):
        load_dataset(*arguments)


def test_reading_and_checking_import_no_tensorflow():
    script = (
        "import sys, dg_keras.data.loading, dg_keras.data.checks, dg_keras.checking;"
        "assert not {'tensorflow', 'keras'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_real_pacs(real_data):
    dataset = load_dataset("pacs", real_data("pacs").parent, download=False)
    assert (len(dataset), len(dataset.classes), len(dataset.domains)) == (9991, 7, 4)
    assert not dataset.problems
