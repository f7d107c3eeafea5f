"""The presets as users run them."""

import keras
import numpy as np
import pytest

import dg_keras as dg
from dg_keras.config import presets
from dg_keras.networks.backbones.simple_cnns import SmallCNN
from dg_keras.networks.detection.fcos import FCOS
from dg_keras.training.plan import make_plan
from dg_keras.training.request import resolve
from tests.training.samples import TINY_FCOS


@pytest.mark.parametrize("name", presets.preset_names())
@pytest.mark.parametrize("algo", ["mldg", "dp"])
def test_every_preset_makes_a_complete_plan(name, algo, folders, boxes):
    detects = resolve(dg.Config(preset=name)).detector
    given = dg.Config(preset=name, algo=algo, dataset=boxes if detects else folders, unseen="neon")
    config = make_plan(given).config
    assert config.steps and isinstance(config.image_size, int)
    settled = config.replace(choose={})  # Only training can settle those keys.
    assert make_plan(settled).config == settled


def test_a_run_starts_from_a_detector_file_whatever_sizes_the_preset_has(boxes, tmp_path):
    saved = FCOS(SmallCNN((4, 4, 4, 4, 4)), num_classes=9, **TINY_FCOS)
    saved.save(tmp_path / "start.keras")
    config = dg.Config(
        dataset=boxes,
        unseen="neon",
        detector_weights=tmp_path / "start.keras",
        out=tmp_path / "run",
        steps=1,
        lr=0,
        image_size=32,
        precision="float32",
        export=False,
    )
    with pytest.raises(dg.UserError, match="holds a FCOS, but --detector is faster_rcnn"):
        dg.train(config.replace(detector="faster_rcnn"))
    dg.train(config)
    trained = keras.saving.load_model(tmp_path / "run/model.keras")
    assert trained.num_classes == 3
    for ours, theirs in zip(trained.pyramid.weights, saved.pyramid.weights, strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.slow
def test_shapes_is_learnt_and_the_unseen_style_is_harder(tmp_path):
    splits = dg.train({"dataset": "shapes", "unseen": "sketch", "out": tmp_path})["splits"]
    assert 0.5 < splits["test"]["mean"] < splits["val"]["mean"] - 0.03


@pytest.mark.slow
@pytest.mark.parametrize("detector", ["retinanet", "yolov8"])
def test_a_kerascv_detector_trains_exports_and_reloads(detector, boxes, tmp_path):
    flags = {
        "preset": "shapes_boxes",
        "dataset": boxes,
        "unseen": "neon",
        "steps": 3,
        "image_size": 64,
    }
    dg.train({**flags, "algo": "dp", "detector": detector, "out": tmp_path})
    assert (tmp_path / "saved_model/saved_model.pb").exists()
    assert dg.load_model(tmp_path)(np.zeros((1, 64, 64, 3), "float32"))["boxes"].shape == (
        1,
        300,
        4,
    )


@pytest.mark.slow
def test_a_pretrained_backbone_generalises_on_a_slice_of_pacs(real_data, tmp_path):
    for folder in real_data("pacs").glob("*/*"):
        target = tmp_path / "data" / folder.parent.name / folder.name
        target.mkdir(parents=True)
        for image in sorted(folder.iterdir())[:8]:
            (target / image.name).symlink_to(image)
    try:
        results = dg.train(
            {
                "dataset": tmp_path / "data",
                "unseen": "photo",
                "algo": "mldg",
                "out": tmp_path / "run",
            }
        )
    except dg.UserError as error:
        if "Could not download" not in str(error):
            raise
        pytest.skip("the pretrained weights cannot be downloaded")
    assert results["splits"]["test"]["mean"] > 0.8
