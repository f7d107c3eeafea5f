import io
import os
import socket

import numpy as np
import pytest
from PIL import Image

from dg_keras.data.loading import load_dataset
from dg_keras.data.readers.tfds import import_offline
from dg_keras.errors import UserError
from tests.data.formats import assert_reported


def refuse(*arguments, **_):
    raise AssertionError(f"tried to reach the network: {arguments}")


@pytest.fixture
def tfds(monkeypatch, tmp_path):
    """tfds, with sockets and its own door to Google Cloud replaced by a failure."""
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "default"))
    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    module = import_offline()
    monkeypatch.setattr("tensorflow_datasets.core.utils.gcs_utils.exists", refuse)
    return module


def png(grey):
    encoded = io.BytesIO()
    Image.new("RGB", (40, 20), (grey,) * 3).save(encoded, "PNG")
    return encoded.getvalue()


def prepare(tfds, root, features, splits, config=None, version="1.0.0"):
    folder = root.joinpath("pets", config or "", version)
    folder.mkdir(parents=True)
    identity = tfds.core.DatasetIdentity(
        "pets", tfds.core.Version(version), str(folder), "", config
    )
    features = tfds.features.FeaturesDict({"image": tfds.features.Image(), **features})
    writer = tfds.core.SequentialWriter(
        tfds.core.DatasetInfo(builder=identity, features=features), 9
    )
    writer.initialize_splits(list(splits))
    writer.add_examples(splits)
    writer.close_all()


def label(tfds):
    return {"label": tfds.features.ClassLabel(names=["cat", "dog"])}


def pet(label, grey=0, **values):
    return {"image": io.BytesIO(png(grey)), "label": label, **values}


def test_each_config_is_a_domain(tfds, tmp_path):
    prepare(tfds, tmp_path, label(tfds), {"train": [pet(0)] * 3}, "real", "1.9.0")
    prepare(tfds, tmp_path, label(tfds), {"train": [pet(0, 10), pet(1, 20)]}, "real", "1.10.0")
    prepare(tfds, tmp_path, label(tfds), {"validation": [pet(1, 30)], "test": [pet(-1)]}, "sketch")

    dataset = load_dataset("tfds:pets", tmp_path)

    assert [(e.name, e.domain, e.label, e.split) for e in dataset.examples] == [
        ("real/train/0", "real", "cat", "train"),
        ("real/train/1", "real", "dog", "train"),
        ("sketch/validation/0", "sketch", "dog", "val"),
    ]
    assert [e.source.read_bytes() for e in dataset.examples] == [png(10), png(20), png(30)]
    assert_reported(dataset, "warning", "without a label")
    assert load_dataset("tfds:pets/sketch", tmp_path).domains == ["sketch"]
    with pytest.raises(UserError, match="Did you mean 'sketch'"):
        load_dataset("tfds:pets/sketh", tmp_path)


def test_a_feature_is_the_domain(tfds, tmp_path):
    features = label(tfds) | {"camera": np.int64, "domain": tfds.features.Text()}
    examples = [pet(0, camera=7, domain="day"), pet(1, camera=8, domain="night")]
    prepare(tfds, tmp_path / "default", features, {"train": examples})
    assert load_dataset("tfds:pets", tmp_path).domains == ["day", "night"]
    assert load_dataset("tfds:pets@camera", tmp_path).domains == ["7", "8"]
    with pytest.raises(UserError, match="Choose from: camera, domain, label"):
        load_dataset("tfds:pets@site", tmp_path)


def test_the_files_cannot_name_a_module_to_run(tfds, tmp_path, monkeypatch):
    prepare(tfds, tmp_path, label(tfds), {"train": [pet(0)]}, "real")
    (tmp_path / "planted.py").write_text("open(__file__ + '.ran', 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    own = "tensorflow_datasets.core.features.class_label_feature"
    for file in tmp_path.rglob("*.json"):
        file.write_text(file.read_text().replace(own, "planted"))
    with pytest.raises(UserError, match="asks for the Python module planted"):
        load_dataset("tfds:pets", tmp_path)
    assert not (tmp_path / "planted.py.ran").exists()


def test_boxes_come_back_in_pixels(tfds, tmp_path):
    objects = tfds.features.Sequence({"bbox": tfds.features.BBoxFeature(), **label(tfds)})
    box = tfds.features.BBox(ymin=0.1, xmin=0.2, ymax=0.5, xmax=1.0)
    examples = [
        {"image": io.BytesIO(png(0)), "objects": found}
        for found in ([{"bbox": box, "label": 1}], [])
    ]
    prepare(tfds, tmp_path, {"objects": objects}, {"train": examples}, "farm")
    dataset = load_dataset("tfds:pets", tmp_path)
    assert dataset.task == "detection"
    assert [(e.boxes.tolist(), e.box_labels) for e in dataset.examples] == [
        ([[8, 2, 40, 10]], ("dog",)),
        ([], ()),
    ]


def test_reading_switches_off_the_cloud_look_ups(tfds, tmp_path, monkeypatch):
    prepare(tfds, tmp_path, label(tfds), {"train": [pet(0)]}, "real")
    monkeypatch.delenv("NO_GCE_CHECK")
    monkeypatch.setattr("tensorflow_datasets.core.utils.gcs_utils._is_gcs_disabled", False)
    with pytest.raises(AssertionError, match="network"):  # the mock does catch a look-up
        tfds.is_dataset_on_gcs("pets")

    assert len(load_dataset("tfds:pets", tmp_path)) == 1
    assert os.environ["NO_GCE_CHECK"] == "true"
    assert not tfds.is_dataset_on_gcs("pets")


def test_what_cannot_be_read_says_why(tfds, tmp_path):
    with pytest.raises(UserError, match="not prepared in"):
        load_dataset("tfds:pets", tmp_path)
    with pytest.raises(UserError, match="not of the form"):
        load_dataset("tfds:../pets", tmp_path)
    prepare(tfds, tmp_path, label(tfds), {"train": [pet(0)]})
    with pytest.raises(UserError, match="NAME@FEATURE"):
        load_dataset("tfds:pets", tmp_path)
    next(tmp_path.rglob("*.tfrecord*")).write_bytes(b"damaged in transit")
    with pytest.raises(UserError, match="cannot be read by tfds"):
        load_dataset("tfds:pets", tmp_path)
