"""The default detector and `best`, with their pretrained backbones, on real photos."""

import shutil

import pytest

import dg_keras as dg
from dg_keras.export.exporting import FORMATS
from tests.export import manual

pytestmark = pytest.mark.slow


def test_the_default_detector_finds_the_same_wheat_heads(real_data, tmp_path):
    manifest = real_data("wheat_sample/annotations.csv")
    short = {
        "steps": 60,
        "views": 1,
        "image_size": 256,
        "export": False,
        "leave_out_sources": False,
    }
    dg.train({"dataset": manifest, "unseen": "none", "out": tmp_path / "run", **short})
    run = dg.load_run(tmp_path / "run")
    photos = sorted(manifest.parent.glob("images/*"))[:4]
    for format in FORMATS:
        predicted = manual.assert_same_answers(run, run.export(format), photos)
        assert sum(one.count for one in predicted) > 10


def test_best_gives_the_same_probabilities(real_data, tmp_path):
    for domain in ("amazon", "caltech", "webcam"):
        for folder in sorted(real_data(f"office_caltech/{domain}").iterdir())[:2]:
            (copy := tmp_path / "data" / domain / folder.name).mkdir(parents=True)
            for photo in sorted(folder.iterdir())[:4]:
                shutil.copy(photo, copy)
    values = {"dataset": tmp_path / "data", "unseen": "webcam", "out": tmp_path / "run"}
    dg.train({"preset": "best", "export": False, **values})
    run, photos = dg.load_run(tmp_path / "run"), sorted(tmp_path.glob("data/webcam/*/*"))
    for format in FORMATS:
        manual.assert_same_answers(run, run.export(format), photos)
