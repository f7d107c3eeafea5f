import h5py
import numpy as np
import pytest

from dg_keras.data.loading import load_dataset
from dg_keras.data.splits.splitting import split_dataset
from dg_keras.errors import UserError


def save(path, values, labels=None, width=3):
    with h5py.File(path, "w") as file:
        file["images"] = np.repeat(np.array(values, float)[:, None], width, axis=1)
        file["labels"] = np.arange(len(values)) % 2 if labels is None else labels


def values_of(examples):
    return [example.source[0] for example in examples]


@pytest.fixture
def folder(tmp_path):
    for start, domain in [(0, "photo"), (10, "sketch")]:
        values = start + np.arange(6)
        save(tmp_path / f"{domain}_train_features.hdf5", values[:4])
        save(tmp_path / f"{domain}_val_features.hdf5", values[4:])
        save(tmp_path / f"{domain}_features.hdf5", values + 0.5)
    return tmp_path


def test_sources_use_their_own_files_and_the_unseen_domain_its_whole_file(folder):
    dataset = load_dataset(folder)
    assert (len(dataset), dataset.classes, dataset.has_images) == (12, ["dog", "elephant"], False)
    assert dataset.examples[0].source.dtype == np.float32
    parts = split_dataset(dataset, unseen=["sketch"]).parts
    assert {name: values_of(part) for name, part in parts.items()} == {
        "train": [0, 1, 2, 3],
        "val": [4, 5],
        "test": [10.5, 11.5, 12.5, 13.5, 14.5, 15.5],
    }
    with pytest.raises(UserError, match="--unseen none"):
        split_dataset(dataset)


def test_a_row_of_nan_is_an_error(folder):
    save(folder / "photo_val_features.hdf5", [1, np.nan])
    (problem,) = load_dataset(folder).problems
    assert problem.origin.endswith("photo_val_features.hdf5, row 1")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.write_text("text"), "cannot be read as HDF5"),
        (lambda path: h5py.File(path, "w").close(), "must hold 'images'"),
        (lambda path: save(path, [1, 2], labels=[0]), r"\(2, 3\) and \(1,\)"),
        (lambda path: save(path, [1, 2], labels=[0.5, 1]), "whole numbers"),
        (lambda path: save(path, [1, 2], labels=[1, 7]), "from 0 to 6"),
        (lambda path: save(path, [1, 2], width=4), "differ in length"),
    ],
)
def test_wrong_files_name_their_cause(folder, damage, cause):
    damage(folder / "photo_val_features.hdf5")
    with pytest.raises(UserError, match=cause):
        load_dataset(folder)


def test_the_authors_validation_files_alone(real_data):
    parts = split_dataset(load_dataset(real_data("mldg_features")), unseen=["sketch"]).parts
    assert {name: len(part) for name, part in parts.items()} == {
        "train": 554,
        "val": 62,
        "test": 398,
    }
    assert parts["test"][0].source.shape == (512,)
