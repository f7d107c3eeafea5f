"""The keys whose `auto` follows the size of a run: `map_bits` and `validate_every`."""

import pytest

import dg_keras as dg
from dg_keras.cache import feeder
from dg_keras.runs import continuation
from dg_keras.training.plan import make_plan

AUTO = {"map_bits": "auto", "validate_every": "auto"}


def planned(boxes, **keys):
    return make_plan(dg.Config(dataset=boxes, unseen="neon", **AUTO | keys))


@pytest.mark.parametrize(
    ("keys", "train", "bits"),
    [
        ({}, 2943, 4),  # WILDS's wheat.
        ({}, 2000, 8),
        ({"views": 4}, 2000, 4),
        ({"backbone": "dinov2_base"}, 2000, 4),
        ({"tapped_blocks": [9, 12]}, 2943, 8),
        ({"image_size": 384}, 2943, 8),
        ({"backbone": "resnet18"}, 2943, 16),
        ({"detector": None}, 2943, 16),
    ],
)
def test_only_maps_that_would_be_large_take_four_bits(keys, train, bits):
    config = dg.Config(detector="fcos", backbone="dinov2_small", image_size=512, views=2)
    assert feeder.map_bits(config.replace(**keys), train, val=1424) == bits


def test_bits_are_given_as_in_a_flag():
    assert dg.Config(map_bits="4").map_bits == 4
    with pytest.raises(dg.UserError, match="give 16, 8 or 4"):
        dg.Config(map_bits=6)


def test_a_long_run_validates_less_often_as_its_validation_grows(boxes, monkeypatch):
    def period(**keys):
        return planned(boxes, batch_size=4, **keys).config.validate_every

    assert period(steps=7360) == 250
    val = len(planned(boxes).splits.parts["val"])
    monkeypatch.setattr("dg_keras.training.plan.DRAWS_PER_VALIDATED", 5 * 1424 // val)
    assert [period(steps=steps) for steps in (1000, 2000, 7360, 17_800)] == [250, 500, 1840, 1780]
    assert period(steps=7360, validate_every=100) == 100


def test_a_begun_run_keeps_what_it_began_with(boxes, tmp_path):
    plan = planned(boxes, out=tmp_path, steps=9000)
    assert plan.config.map_bits == 8
    begun = plan.config.replace(map_bits=16, validate_every=77)
    continuation.begin(plan.folder, begun, plan.recorded)
    plan.folder.results_file.write_text("{}")
    again = planned(boxes, out=tmp_path, steps=20_000).config
    assert (again.map_bits, again.validate_every) == (16, 77)
