from collections import Counter

import pytest

from dg_keras.data.loading import load_dataset
from dg_keras.data.named import wilds
from dg_keras.data.splits.splitting import split_dataset
from dg_keras.errors import UserError
from tests.data.samples import put

HEADER = "image_name,BoxesString,domain\n"
ZENODO_FILES = {
    "competition_train.csv": HEADER + "a,1 2 9 9,Ethz_1\nb,no_box,ULiège-GxABT_1\n",
    "competition_val.csv": HEADER + "c,1 2 9 9,UQ_1\n",
    "competition_test.csv": HEADER + "d,1 2 9 9,ARC_1\n",
}


def load(data_dir, scheme=None):
    return load_dataset("gwhd", data_dir, scheme, download=False)


def placed(dataset):
    return [(example.domain, example.split) for example in dataset.examples]


@pytest.fixture
def zenodo(tmp_path):
    for name, text in ZENODO_FILES.items():
        put(tmp_path / "gwhd_2021" / name, text)
    put(tmp_path / "gwhd_2021/images/a.png")
    return tmp_path


def test_wilds_splits_are_rebuilt_from_zenodos_files(zenodo):
    dataset = load(zenodo)
    assert placed(dataset) == [
        ("ETHZ_1", "train"),
        ("ULiège-GxABT_1", "train"),
        ("UQ_1", "test"),
        ("ARC_1", "val"),
    ]
    assert "not WILDS's 2,943" in dataset.notes[0]
    assert dataset.classes == ["wheat_head"]
    assert dataset.examples[0].source == zenodo / "gwhd_2021/images/a.png"
    assert placed(load_dataset(zenodo / "gwhd_2021")) == placed(dataset)
    assert placed(load(zenodo, "competition"))[2:] == [("UQ_1", "val"), ("ARC_1", "test")]


def test_wilds_files_get_domain_names_and_may_use_zenodos_images(zenodo):
    numbers = {"mixed_train_train": 26, "official_val": 47, "mixed_train_test": 26}
    for stem, number in numbers.items():
        put(zenodo / f"globalwheat_v1.1/{stem}.csv", f"{HEADER}a.png,no_box,{number}")
    dataset = load(zenodo, "mixed-to-test")
    assert placed(dataset) == [("UQ_1", "train"), ("UQ_1", "test")]
    assert split_dataset(dataset).parts["test"] == [dataset.examples[1]]
    assert dataset.examples[0].source.exists()
    assert dataset.problems[0].origin.endswith("official_val.csv, row 2")


@pytest.mark.parametrize(
    ("scheme", "cause"), [("test-to-test", "needs WILDS's files"), ("mixed", "Choose from")]
)
def test_schemes_that_cannot_be_had(zenodo, scheme, cause):
    with pytest.raises(UserError, match=cause):
        load(zenodo, scheme)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheme", "sizes", "in_distribution"),
    [
        ("official", [2943, 1424, 1434, 357, 357], False),
        ("official_with_subsampled_test", [2943, 1424, 720], False),
        ("test-to-test", [714, 1424, 720], True),
        ("mixed-to-test", [2943, 1424, 720], True),
    ],
)
def test_real_schemes(real_data, scheme, sizes, in_distribution):
    folder = real_data("globalwheat_v1.1")
    dataset = load(folder.parent, scheme)
    assert list(Counter(example.split for example in dataset.examples).values()) == sizes
    assert ("test" in split_dataset(dataset).in_distribution) == in_distribution
    listed = (folder / "metadata_domain.csv").read_text(encoding="utf-8").splitlines()[1:]
    assert {line.split(";")[0] for line in listed} == set(wilds.WHEAT_DOMAINS)
