"""Values that fill only part of a 16-bit file stop a command, unless they are a few dark photos."""

from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import dg_keras as dg
from dg_keras.config.keys import Config
from dg_keras.data.io import images
from dg_keras.data.io.image_facts import facts_of
from dg_keras.errors import UserError
from dg_keras.geo.mosaic import UnusableMosaic
from dg_keras.predict.given_images import GivenImages
from dg_keras.predict.reading import read_images
from dg_keras.predict.scale import TrainingScale
from dg_keras.runs.recorded import Recorded, flaws_for_run
from dg_keras.tasks import task_named
from tests.data.test_flawed_images import PHOTO, saved, zeroed


def grey(number):
    return np.random.default_rng(number).integers(0, 256, (24, 24))


def write(root, bits_by_domain, suffix=".png"):
    """A photo for each number of bits; 0 gives an 8-bit file."""
    for start, (domain, depths) in enumerate(bits_by_domain.items()):
        for at, bits in enumerate(depths):
            values = grey(100 * start + at)
            values = np.uint16(np.round(values / 255 * (2**bits - 1))) if bits else np.uint8(values)
            path = root / domain / "ab"[at % 2] / f"{at}{suffix}"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(values).save(path)
    return root


def errors(root, **flags):
    return " ".join(each.message for each in dg.check(root, sheets="none", **flags).errors)


def run_of(dataset="gone", **facts):
    facts |= {"dataset": "d", "task": "classification", "inputs": "images", "classes": ["a", "b"]}
    recorded = Recorded(source_domains=[], data_fingerprint="", checksums={}, **facts)
    return Config(dataset=str(dataset), unseen=["none"]), recorded


def given(path, run=None, **flags):
    config, recorded = run or run_of()
    task = task_named(recorded.task)
    model = SimpleNamespace(config=config, recorded=recorded, task=task, reference=None)
    model.training_scale = TrainingScale(config, recorded)
    return read_images(model, GivenImages.of(path), flags)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("bits", [8, 10, 12, 14])
def test_a_cameras_range_is_asked_for_and_the_answer_restores_the_pixels(tmp_path, bits, suffix):
    root, value_range = write(tmp_path, {"lab": [bits] * 6}, suffix), f"0,{2**bits - 1}"
    assert f"--value_range {value_range};" in errors(root)
    assert not errors(root, value_range=value_range)
    photo = root / "lab" / "a" / f"0{suffix}"
    for source in (root, photo, photo.read_bytes()):
        with pytest.raises(UserError, match=f"--value_range {value_range};"):
            given(source)
    [source] = given(photo, value_range=value_range).named.values()
    assert (np.asarray(images.picture(source))[..., 0] == grey(0)).all()


@pytest.mark.parametrize(
    "depths",
    [
        {"lab": [16] * 30, "new": [12] * 2},
        {"lab": [0] * 30, "new": [12] * 4},
        {"lab": [0] * 30 + [12] * 4},
        {"lab": [16] * 8 + [12] * 4},
    ],
)
def test_one_camera_among_others_is_found(tmp_path, depths):
    assert "use only 12 bits" in errors(write(tmp_path, depths))


def test_a_dark_photo_among_sound_ones_is_only_warned_of(tmp_path):
    root = write(tmp_path, {"lab": [16] * 5 + [11]})
    assert not errors(root)
    settled = given(root)
    assert not any(isinstance(source, UnusableMosaic) for source in settled.named.values())
    assert "5.png has 16-bit pixels" in settled.warnings[0]


def test_a_twelve_bit_photo_among_others_gets_no_answer(tmp_path):
    named = given(write(tmp_path, {"lab": [0] * 5 + [12]})).named
    assert [name for name in named if isinstance(named[name], UnusableMosaic)] == ["lab/b/5.png"]


def test_the_whole_range_says_that_a_scene_is_dark_only_when_it_is_given(tmp_path):
    root = write(tmp_path, {"night": [12] * 6})
    assert not errors(root, value_range="0,65535")
    with pytest.raises(UserError, match="nearly all black"):
        given(root, run_of(ranges_by_type={"uint16": [0, 65535]}))


def test_one_range_for_two_cameras_is_refused_with_a_way_to_convert(tmp_path):
    root = write(tmp_path, {"lab": [12] * 6, "new": [16] * 6})
    assert "nearly all white" in (text := errors(root, value_range="0,4095")) and "mogrify" in text
    with pytest.raises(UserError, match="nearly all white"):
        given(root / "new", run_of(ranges_by_type={"uint16": [0, 4095]}))


def test_a_stored_run_that_learnt_from_such_photos_still_takes_them(tmp_path):
    root = write(tmp_path, {"lab": [12] * 6})
    facts = facts_of(dg.load_dataset(root).examples)
    assert not any(
        isinstance(source, UnusableMosaic) for source in given(root, run_of(root)).named.values()
    )
    assert [problem.severity for problem in flaws_for_run(*run_of(root), facts)] == ["warning"]
    assert [problem.severity for problem in flaws_for_run(*run_of(), facts)] == ["error"]


@pytest.mark.parametrize("is_garbled", [True, False])
def test_damage_stops_a_folder_and_a_cameras_spare_bytes_do_not(tmp_path, is_garbled):
    for at in range(6):
        sound = saved(PHOTO.rotate(40 * at))
        (path := tmp_path / "lab" / "ab"[at % 2] / f"{at}.jpg").parent.mkdir(0o777, True, True)
        spare = sound[:-2] + b"spare bytes" * 3 + sound[-2:]
        path.write_bytes(zeroed(sound, 1500, 200) if is_garbled else spare)
    assert ("damaged JPEG" in errors(tmp_path)) == is_garbled


def thermal(root, lowest, count):
    """Frames in hundredths of a kelvin, or the like, among eight that fill their range."""
    write(root, {"lab": [16] * 8})
    for at in range(count):
        Image.fromarray(np.uint16(lowest + 3 * grey(at))).save(
            root / "lab" / "ab"[at % 2] / f"{at}.png"
        )
    return root


@pytest.mark.parametrize("lowest", [7000, 29000])
def test_a_narrow_band_of_values_is_asked_for(tmp_path, lowest):
    root, value_range = thermal(tmp_path, lowest, 8), f"{lowest},{lowest + 765}"
    assert "nearly one grey" in errors(root)
    with pytest.raises(UserError, match="nearly one grey"):
        given(root)
    assert not errors(root, value_range=value_range)
    [source] = given(root / "lab/a/0.png", value_range=value_range).named.values()
    assert (np.asarray(images.picture(source))[..., 0] == grey(0)).all()


def test_empty_fields_of_view_among_others_stop_nothing(tmp_path):
    assert not errors(thermal(tmp_path, 29000, 4))
