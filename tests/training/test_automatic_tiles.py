"""Choosing tiles from the training images' sizes and boxes, and saying what would be lost."""

import io
import logging
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import dg_keras as dg
from dg_keras.data.io.image_facts import ImageFacts
from dg_keras.runs.run_folder import RunFolder
from dg_keras.tasks import object_scale
from dg_keras.training.plan import make_plan


def photos(*kinds):
    """Examples and their facts, for each (domain, images, length, objects' side, objects)."""
    facts = {}
    for domain, count, length, side, objects in kinds:
        boxes, labels = np.tile([0.0, 0, side, side], (objects, 1)), ("x",) * objects
        for at in range(count):
            name = f"{domain}_{length}_{at}.png"
            example = dg.Example(name, domain, b"", boxes=boxes, box_labels=labels)
            facts[example] = ImageFacts(size=(length, length))
    return list(facts), facts


def settled(kinds, **keys):
    config = dg.Config(**{"tile": "auto", "image_size": "auto", **keys})
    return config.replace(**object_scale.automatic_tiles(config, *photos(*kinds)))


@pytest.mark.parametrize(
    ("kinds", "scale"),
    [
        ([("a", 9, 4096, 48, 20)], 0.5),
        ([("a", 9, 4096, 20, 20)], 1),
        ([("a", 9, 4096, 7, 20)], 2),
        ([("a", 9, 4096, 200, 20)], None),  # The same scene, in more pixels.
        ([("a", 9, 1024, 30, 20)], None),
        ([("a", 9, 640, 8, 20)], None),  # Small objects, which no shrinking made so.
        ([("a", 90, 512, 48, 20), ("b", 3, 4096, 48, 20)], 0.5),
        ([("a", 90, 512, 48, 20), ("a", 3, 4096, 48, 900)], 0.5),
        ([("a", 90, 512, 48, 20), ("a", 1, 4096, 48, 20)], None),
        ([("a", 9, 512, 24, 20), ("b", 9, 4096, 96, 20)], 1),  # The small photos are not lost.
        ([("a", 90, 4096, 3000, 1), ("b", 9, 4096, 48, 20)], None),  # Most would be cut up.
    ],
)
def test_tiles_are_as_coarse_as_leaves_every_kind_of_photo_visible(kinds, scale):
    config = settled(kinds)
    assert (config.tile_scale if config.tile else None) == scale


def test_a_size_or_a_scale_that_the_user_gives_holds():
    large = [("a", 9, 4096, 48, 20)]
    assert settled(large).image_size == 512
    assert (
        settled(large, image_size=256).given().items() >= {"tile": True, "image_size": 256}.items()
    )
    assert settled(large, tile_scale=1).tile_scale == 1
    assert not settled(large, image_size=2048).tile
    assert not settled([("a", 9, 512, 24, 20)], image_size=128).tile


def test_an_epoch_is_bounded_and_favours_photos_with_objects_but_leaves_none_out():
    kinds = [("full", 100, 4096, 24, 2), ("empty", 400, 4096, 24, 0), ("small", 5, 256, 24, 1)]
    epoch = object_scale.once_a_crop(settled(kinds), *photos(*kinds))
    crops = Counter(example.domain for example in epoch)
    assert crops == {"full": 1000, "empty": 800, "small": 5}


def test_a_few_photos_that_teach_nothing_are_named():
    odd = photos(("a", 90, 512, 48, 20), ("a", 2, 4096, 48, 20))
    (warning,) = object_scale.scale_warnings(dg.Config(image_size=512), *odd)
    assert "from 48 to 6.0 px, in 2 images of a, such as a_4096_0.png" in warning
    object_scale.require_visible(dg.Config(image_size=128), *odd)
    with pytest.raises(dg.UserError, match=r"from 48 to 1\.5 px, in 2 images of b"):
        lost = photos(("a", 90, 512, 48, 20), ("b", 2, 4096, 48, 20))
        object_scale.require_visible(dg.Config(image_size=128), *lost)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """The default preset, on long photos of small objects and a test domain of tiny photos."""
    (kind,), _ = photos(("a", 1, 2048, 48, 3))
    examples = []
    for at, (domain, width) in enumerate([("a", 2048)] * 3 + [("b", 64)]):
        Image.new("RGB", (width, 64), (60 * at, 0, 0)).save(png := io.BytesIO(), "PNG")
        boxes = kind.boxes + 4 * np.arange(3)[:, None]
        own = {"name": f"{at}.png", "domain": domain, "source": png.getvalue(), "boxes": boxes}
        examples.append(replace(kind, **own))
    data, out = dg.DomainDataset("long", "detection", examples), tmp_path_factory.mktemp("long")
    return dg.Config(dataset=data, unseen="b", backbone="small_cnn", val_fraction=0, out=out)


def test_the_default_tiles_large_photos_and_says_so(large, caplog):
    with caplog.at_level(logging.INFO):
        plan = make_plan(large)
    assert (plan.config.tile, plan.config.tile_scale, plan.image_size) == (True, 0.5, 512)
    assert "in tiles, at tile_scale 0.5" in caplog.text and "shrinks objects" not in caplog.text
    assert make_plan(plan.config).config == plan.config
    assert not make_plan(large.replace(unseen="a")).config.tile  # The test photos have no say.
    assert not make_plan(large.replace(tile=False)).config.tile
    assert make_plan(large.replace(tile=True)).config.tile_scale == 1


@pytest.mark.parametrize("preset", [{}, {"preset": "detection"}])
def test_a_run_that_began_without_tiles_goes_on_so(large, preset, tmp_path, monkeypatch):
    config = large.replace(out=tmp_path, **preset)
    with monkeypatch.context() as patch:
        patch.setattr(object_scale, "automatic_tiles", lambda *_: {"tile": False})
        begun = make_plan(config)
    begun.folder.write_config(begun.config, begun.recorded)
    monkeypatch.setattr(RunFolder, "has_begun", True)
    assert make_plan(config).config == begun.config
