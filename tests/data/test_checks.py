import pytest
from PIL import Image

from dg_keras.data.checks import find_problems
from dg_keras.data.dataset import raise_for_errors
from dg_keras.data.io import images
from dg_keras.data.io.image_facts import facts_of
from dg_keras.data.loading import load_dataset
from dg_keras.data.splits.splitting import split_dataset
from dg_keras.errors import UserError
from tests.data.samples import image_folders, load_manifest, picture, put


def check(dataset):
    unseen = [] if dataset.has_splits else dataset.domains[-1:]
    return find_problems(dataset, split_dataset(dataset, unseen=unseen), facts_of(dataset.examples))


@pytest.fixture
def root(tmp_path):
    return image_folders(tmp_path)


def test_sound_data_has_no_problems(root):
    assert check(load_dataset(root)) == []


def test_damage_past_the_header_is_found(root):
    cut = put(root / "art/cat/cut.png", picture(1)[:2000])
    (problem,) = check(load_dataset(root))
    assert problem.severity == "error"
    assert str(cut) in str(problem)


def test_training_is_refused_with_the_first_errors_and_a_count(root):
    for index in range(25):
        put(root / f"art/cat/empty{index:02}.jpg", b"")
    with pytest.raises(UserError, match=r"(?s)25 errors.*empty19.*and 5 more") as refusal:
        raise_for_errors("photos", check(load_dataset(root)))
    assert "empty20" not in str(refusal.value)


def test_a_repeated_check_decodes_only_what_changed(root, monkeypatch):
    check(load_dataset(root))
    changed, decoded = put(root / "art/cat/0.png", picture(1, size=(9, 9))), []
    verify = images.verify
    monkeypatch.setattr(images, "verify", lambda *given: decoded.append(given[0]) or verify(*given))
    check(load_dataset(root))
    assert decoded == [changed]


def test_a_cache_that_cannot_be_written_does_no_harm(root, monkeypatch):
    monkeypatch.setenv("DG_KERAS_CACHE", str(put(root / "a file", "text")))
    assert check(load_dataset(root)) == []


def test_a_copy_across_the_split_is_found_by_content(root):
    put(root / "sketch/cat/copy.png", (root / "art/cat/0.png").read_bytes())
    (problem,) = check(load_dataset(root))
    assert problem.severity == "warning"
    assert "sketch/cat/copy.png is the same image as art/cat/0.png" in problem.message
    assert "both sides" in problem.message


def test_missing_classes_and_small_domains_are_warnings(root):
    put(root / "paint/cat/0.png")
    assert [problem.message for problem in check(load_dataset(root))] == [
        "the class dog is missing from the domain 'paint'",
        "the domain 'paint' is too small to split: 1 image",
    ]


def test_problems_of_rows(tmp_path):
    rows = [
        "image_name,BoxesString,domain,split,group",
        "a.png,0 0 40 30;9 9 5 12,north,train,",
        "b.png,0 0 41 30;1 1 1 5,north,train,",
        "c.png,1 1 5 5;1 1 5 5,south,val,",
        "gone.png,no_box,north,train,",
        "sideways.jpg,0 0 30 40,north,train,",
    ]
    exif = Image.Exif()
    exif[0x0112] = 6
    put(tmp_path / "sideways.jpg", picture(0, size=(40, 30), format="JPEG", exif=exif))
    for name in "abc":
        put(tmp_path / f"{name}.png")
    problems = check(load_manifest(tmp_path, "\n".join(rows)))
    expected = [
        ("error", 5, "Missing image"),
        ("warning", 2, "box 2 (9 9 5 12) is reversed"),
        ("warning", 3, "box 2 (1 1 1 5) is without area"),
        ("warning", 3, "box 1 (0 0 41 30) is partly or wholly outside the 40 x 30 image"),
        ("warning", 4, "box 2 (1 1 5 5) is repeated"),
    ]
    for problem, (severity, row, words) in zip(problems, expected, strict=True):
        assert (problem.severity, problem.origin) == (
            severity,
            f"{tmp_path}/manifest.csv, row {row}",
        )
        assert words in problem.message


@pytest.mark.parametrize(
    ("row", "cause"),
    [("1 1 5 5,test", "no example is in the train"), ("no_box,train", "no training image has")],
)
def test_nothing_to_learn_from(tmp_path, row, cause):
    put(tmp_path / "a.png")
    dataset = load_manifest(tmp_path, f"image_name,domain,BoxesString,split\na.png,north,{row}")
    with pytest.raises(UserError, match=cause):
        raise_for_errors("boxes", check(dataset))
