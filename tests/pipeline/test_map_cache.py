"""Views, and their maps on disk, under a prefix that NumPy can repeat."""

import errno
import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from dg_keras.cache.maps import ImageMaps, MapLoader
from dg_keras.data.dataset import Example
from dg_keras.data.io.image_facts import checked_images, facts_of
from dg_keras.data.io.images import DataChanged
from dg_keras.errors import UserError
from dg_keras.networks.backbones.simple_cnns import SmallCNN
from dg_keras.pipeline.preprocessing import letterboxed
from dg_keras.pipeline.stores import MapCache
from dg_keras.pipeline.training_batches import detection_loader, digest_of_outputs
from dg_keras.pipeline.views import Views

SIZE, CLASSES = 8, ["ant", "bee"]
IMAGE = np.random.default_rng(0).uniform(0, 255, (SIZE, SIZE, 3)).astype(np.float32)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DG_KERAS_CACHE", str(tmp_path / "cache"))


def cache_of(weight=0.5, shift=0.0, size=SIZE):
    variable = tf.Variable(weight)
    cache = MapCache(lambda images: {"map": images * variable + shift}, size)
    cache.variable = variable
    cache.begin_writing("test")
    return cache


def never():
    raise AssertionError("It was computed again.")


@pytest.fixture
def examples(tmp_path):
    random, made = np.random.default_rng(1), []
    for at, labels in enumerate([("bee", "ant"), ("bee",), ()]):
        Image.fromarray(random.integers(0, 255, (6, 8, 3), np.uint8)).save(tmp_path / f"{at}.png")
        boxes = np.array([[0.0, 1, 3, 4], [2, 2, 7, 5]])[: len(labels)]
        path = tmp_path / f"{at}.png"
        made.append(
            Example(name=path.name, domain="d", source=path, boxes=boxes, box_labels=labels)
        )
    return made


def test_a_folder_belongs_to_weights_operations_and_a_size():
    others = [cache_of(weight=0.25), cache_of(shift=1.0), cache_of(size=16)]
    assert cache_of().folder == cache_of().folder
    assert len({cache.folder for cache in [cache_of(), *others]}) == 4


def test_a_folder_is_the_same_for_every_copy_of_a_backbone():
    def folder(seed):
        keras.utils.set_random_seed(seed)
        return MapCache(SmallCNN(frozen_stages=2).prefix, SIZE).folder

    assert folder(0) == folder(0) != folder(1)


@pytest.mark.parametrize("damage", ["cut", "flipped", "foreign"])
def test_damage_is_computed_again(damage):
    cache = cache_of()
    cache.maps("a", lambda: IMAGE)
    content = bytearray((path := cache.folder / "a.npz").read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content[:100] if damage == "cut" else content)
    if damage == "foreign":
        np.savez(path, map=np.zeros(3))
    for pixels in (lambda: IMAGE, never):
        np.testing.assert_array_equal(cache.maps("a", pixels)["map"], (IMAGE / 2).astype("float16"))


def test_writers_may_meet():
    def fill(cache):
        return [cache.maps(str(n), lambda n=n: IMAGE + n)["map"] for n in range(20)]

    with ThreadPoolExecutor() as pool:
        first, second = pool.map(fill, [cache := cache_of(), cache_of()])
    np.testing.assert_array_equal(first, second)
    np.testing.assert_array_equal([cache.maps(str(n), never)["map"] for n in range(20)], first)
    assert len(list(cache.folder.iterdir())) == 21


def test_a_full_disk_stops_only_the_writing(monkeypatch, caplog):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    cache = cache_of()
    monkeypatch.setattr(Path, "write_bytes", full)
    with caplog.at_level(logging.WARNING, "dg_keras"):
        assert all(cache.maps(name, lambda: IMAGE)["map"].any() for name in "ab")
    assert caplog.text.count("No space left") == 1
    assert [path.name for path in cache.folder.iterdir()] == ["about.txt"]


@pytest.mark.parametrize("bits", [8, 4])
def test_tapped_blocks_take_fewer_bits_and_other_maps_keep_theirs(bits):
    values = np.random.default_rng(0).normal(size=(SIZE, SIZE, 96)).astype(np.float32)
    values[..., 5] *= 300  # An outlying channel must not coarsen the others.
    values[..., 6] += 300
    values[..., 7] = 2

    def prefix(images):
        maps = images[..., :1] * values
        return {"block_1": maps, "stage_2": maps, "block_3": maps[..., :41]}

    cache, whole = MapCache(prefix, SIZE, bits=bits), MapCache(prefix, SIZE)
    cache.begin_writing("test")
    computed, read = (cache.maps("a", pixels) for pixels in (lambda: np.ones_like(IMAGE), never))
    np.testing.assert_equal(computed, read)
    buffer = np.empty_like(values)
    np.testing.assert_equal(cache.maps("a", never, {"block_1": buffer}), read)
    np.testing.assert_array_equal(buffer, read["block_1"])
    np.testing.assert_array_equal(read["stage_2"], values.astype(np.float16))
    np.testing.assert_array_equal(read["block_3"], values[..., :41].astype(np.float16))
    half_steps = np.ptp(values, axis=(0, 1)) / 2 ** (bits + 1)
    assert (np.abs(read["block_1"] - values) <= 1.01 * half_steps).all()
    assert all(cache.specs[key].is_compatible_with(tf.constant([x])) for key, x in read.items())
    assert cache.file_of("a").stat().st_size == cache.bytes_each and cache.folder != whole.folder
    saved = values.size * (2 - bits / 8) - 96 * 8
    assert whole.bytes_each - cache.bytes_each == pytest.approx(saved, abs=300)


def test_only_reserved_maps_and_those_with_spare_room_are_written():
    cache = cache_of()
    cache.begin_writing("test", {"d"}, spare_bytes=2 * cache.bytes_each)
    for name in "abcd":
        cache.maps(name, lambda: IMAGE)
    assert [name for name in "abcd" if cache.file_of(name)] == ["a", "b", "d"]


def test_values_beyond_float16_are_refused():
    with pytest.raises(UserError, match="cache_prefix=false"):
        cache_of(weight=1e4).maps("a", lambda: IMAGE)


def test_views_follow_content_and_are_drawn_evenly(examples):
    facts = facts_of(examples)
    few, more = Views(examples, facts, 2, ()), Views(examples[::-1], facts, 5, ())
    assert [few.name(n, "") for n in (0, 1)] == [more.name(n, "") for n in (10, 11)]
    seeds = [v.placed(tf.range(len(v), dtype=tf.int64))[1].numpy().tolist() for v in (few, more)]
    assert seeds[0][:2] == seeds[1][10:12] and len(set(seeds[1])) == 15
    twice = Views(examples[:1] * 2, facts, 2, ())
    assert len({twice.name(n, "") for n in range(4)}) == 4
    drawn = more.drawn(tf.ones(2000, tf.int64), tf.cast(tf.range(2000), tf.uint32))
    assert np.bincount(drawn)[5:] == pytest.approx([400] * 5, abs=60)


def loader_of(examples, cache, classes=CLASSES, kinds=("flip", "vertical_flip"), count=4):
    facts = facts_of(examples)
    load = detection_loader(checked_images(examples, facts), examples, classes, SIZE, kinds)
    return MapLoader(load, Views(examples, facts, count, kinds), kinds, classes, cache)


def test_four_views_are_the_four_flips_with_their_boxes_in_any_fold(examples):
    loader, pixels = loader_of(examples, cache_of()), np.array(Image.open(examples[1].source))
    found = [loader.example(number) for number in range(4, 8)]
    assert {(v["inputs"]["map"][:6].tobytes(), *v["labels"]["boxes"][0]) for v in found} == {
        ((pixels[::down, ::across] / 2).astype("float16").tobytes(), x, y, x + 3, y + 3)
        for across, x in ((1, 0), (-1, 5))
        for down, y in ((1, 1), (-1, 2))
    }
    assert found[0]["labels"]["mask"].tolist() == [True, False]

    other_fold = loader_of(examples[1:], cache_of(), classes=["bee"])
    examples[1].source.unlink()  # Nothing below may need it.
    batch = other_fold(tf.constant([0, 1], tf.int64), tf.constant([7, 8], tf.uint32))
    assert batch["labels"]["mask"].numpy().tolist() == [[True], [False]]
    assert (found[0]["labels"]["classes"][0], batch["labels"]["classes"][0, 0]) == (1, 0)
    assert any((batch["inputs"]["map"][0] == v["inputs"]["map"]).numpy().all() for v in found)
    nothing = other_fold(tf.zeros(0, tf.int64), tf.zeros(0, tf.uint32))
    assert nothing["inputs"]["map"].shape == (0, SIZE, SIZE, 3)


@pytest.mark.parametrize("count", [1, 3])
def test_only_the_first_of_several_views_escapes_the_changes_of_site(examples, count):
    loader = loader_of(examples, cache_of(), kinds=("flip", "zoom", "camera"), count=count)
    names = []
    for number in range(len(loader.views)):
        pixels = np.array(Image.open(examples[number // count].source))
        seen = 2 * loader.example(number)["inputs"]["map"][:6]
        is_plain = count > 1 and number % count == 0
        assert np.array_equal(seen, pixels) == is_plain
        assert not np.array_equal(seen, pixels[:, ::-1])
        assert (loader.views.plain_name(number, "") is not None) == is_plain
        names.append(loader.name(number))
    pairs = Views(examples, facts_of(examples), 2, ("zoom",))
    assert (pairs.name(0, loader.recipe) in names) == (count > 1)


@pytest.mark.slow
def test_corrected_boxes_keep_their_maps(examples):
    cache, old = cache_of(), examples[1]
    loader_of([old], cache, kinds=(), count=1).example(0)
    cache.variable.assign(0.0)
    new = Example(name="n", domain="d", source=old.source, boxes=old.boxes + 1, box_labels=("ant",))
    found = loader_of([new], cache, kinds=(), count=1).example(0)
    assert found["inputs"]["map"].any() and found["labels"]["boxes"].tolist() == [[1, 2, 4, 5]]


def test_a_file_that_has_changed_is_not_cached_under_its_old_content(examples):
    maps = ImageMaps(cache_of(), examples, facts_of(examples), letterboxed, SIZE, None)
    examples[0].source.write_bytes(examples[1].source.read_bytes())
    with pytest.raises((DataChanged, UserError), match=r"0\.png"):
        list(maps.of(examples[0].source))
    assert not list(maps.cache.folder.glob("*.npz"))


def test_own_functions_are_known_by_what_they_do():
    def dimming(amount):
        return [lambda image, seed: image * amount * tf.random.stateless_uniform((), seed)]

    first, again, other = (
        digest_of_outputs(dimming(amount), SIZE, True) for amount in (0.5, 0.5, 0.6)
    )
    assert first == again != other
    with pytest.raises(UserError, match="same image and seed"):
        digest_of_outputs([lambda image: image * tf.random.uniform(())], SIZE, False)
