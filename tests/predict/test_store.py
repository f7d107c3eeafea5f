"""The store of answers, and the memory of files. No model is opened."""

import errno
import os
import resource
import signal
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from dg_keras import files
from dg_keras.backend.units import Workers
from dg_keras.cache.folder import clear
from dg_keras.data.io import images
from dg_keras.data.prediction import Observation, Prediction
from dg_keras.predict import file_facts, store
from dg_keras.predict.file_facts import cut_into_units, inspected
from dg_keras.predict.given_copies import without_copies
from dg_keras.predict.given_images import GivenImages
from dg_keras.predict.store import AnswerStore, key_of


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DG_KERAS_CACHE", str(tmp_path / "cache"))


def opened(cache_gb=0):
    """The store as a new process finds it."""
    found = AnswerStore(files.cache_dir() / "answers/0a-v1")
    found.begin("a run", cache_gb)
    return found


def unit(*numbers):
    return {key_of(n): {"row": np.full(3, n)} for n in numbers}


def known(answers, count):
    rows = [answers.read(key_of(n)) for n in range(count)]
    assert all((row["row"] == n).all() for n, row in enumerate(rows) if row)
    return [n for n, row in enumerate(rows) if row]


def chunks():
    return sorted(files.cache_dir().rglob("*.chunk"))


def test_a_prediction_comes_back_to_the_bit():
    random = np.random.default_rng(0)
    features = random.normal(size=(2, 5)).astype(np.float32)
    seen = Observation(features, quality=[[0.1, float("nan"), 1 / 3]])
    boxes, floor = random.random((2, 4)), np.float32(0.3)
    found = Prediction(("é\udcff", "b"), random.random(2), boxes, seen, floor)
    nothing = Prediction((), [], np.zeros((0, 4)))
    opened().add({key_of(0): {"usual": found}})
    opened().add({key_of(0): {"other": nothing}})
    back, empty = opened().read(key_of(0)).values()
    assert (back.labels, back.complete_above, empty.boxes.shape) == (found.labels, floor, (0, 4))
    assert (back.scores.tobytes(), back.boxes.tobytes()) == (
        found.scores.tobytes(),
        found.boxes.tobytes(),
    )
    np.testing.assert_array_equal(back.observation.features, features, strict=True)
    np.testing.assert_array_equal(back.observation.quality, seen.quality)


def test_a_chunk_cut_anywhere_keeps_its_whole_units_and_no_part_of_one():
    answers, ends = opened(), []
    for numbers in ((0, 1), (2, 3)):
        answers.add(unit(*numbers))
        ends.append(chunks()[0].stat().st_size)
    (path,) = chunks()
    whole = path.read_bytes()
    for length in range(len(whole), -1, -1):
        path.write_bytes(whole[:length])
        answers.begin("", 0)
        expected = list(range(2 * sum(end <= length for end in ends)))
        assert known(opened(), 4) == known(answers, 4) == expected


def test_no_damaged_byte_gives_a_wrong_answer():
    opened().add(unit(0, 1))
    (path,) = chunks()
    whole = path.read_bytes()
    for at in range(len(whole)):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :])
        assert len(known(opened(), 2)) < 2
    opened().add(unit(0, 1))
    assert known(opened(), 2) == [0, 1]


def test_two_commands_at_once_keep_both_their_answers_in_few_files(monkeypatch):
    monkeypatch.setattr(store, "CHUNK_BYTES", 10_000)
    one, other = opened(), opened()
    for number in range(0, 600, 3):
        one.add(unit(number, number + 1))
        other.add(unit(number + 1, number + 2))
    assert known(opened(), 600) == list(range(600)) and 2 < len(chunks()) < 15


def test_a_full_disk_is_named_and_spoils_nothing():
    answers = opened()
    answers.add(unit(0))
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.getsignal(signal.SIGXFSZ)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (chunks()[0].stat().st_size + 70, limits[1]))
    try:
        with pytest.raises(files.NoRoom, match=r"answers.*Make room there, and repeat"):
            answers.add(unit(1, 2))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    answers.add(unit(3))
    assert known(opened(), 4) == known(answers, 4) == [0, 3]


def test_a_cache_that_cannot_be_written_is_still_read_and_warned_of_once(monkeypatch, caplog):
    opened().add(unit(0))

    def refused(path):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr(Path, "touch", refused)
    answers = opened()
    answers.add(unit(1)), answers.add(unit(2))
    assert known(answers, 3) == [0, 1, 2] and known(opened(), 3) == [0]
    assert caplog.text.count("no answer is kept") == 1


def test_the_bound_drops_old_answers_but_none_that_the_job_uses(monkeypatch):
    for number in range(3):
        opened().add(unit(number))
    for path in chunks():
        os.utime(path, (0, 0))
    monkeypatch.setattr(store, "CHUNK_BYTES", 1)
    answers = opened(cache_gb=1e-9)
    assert answers.read(key_of(1))
    answers.add(unit(3)), answers.add(unit(4))
    assert known(opened(), 5) == [1, 3, 4]


@pytest.mark.parametrize("batch", [1, 4, 20, 64])
@pytest.mark.parametrize("count", [0, 1, 7, 100, 1000, 100_000])
def test_units_hold_everything_once_and_a_kill_loses_little(count, batch):
    cuts = cut_into_units(count, batch)
    assert [at for cut in cuts for at in cut] == list(range(count))
    assert all(len(cut) <= min(max(count / 32, 8), 8 * batch) for cut in cuts)


def photo(path, shade):
    path.parent.mkdir(exist_ok=True)
    coarse = np.random.default_rng(shade).integers(0, 256, (6, 8, 3), "uint8")
    Image.fromarray(coarse).resize((80, 60)).save(path)
    return path


def inspect(*paths):
    return list(inspected({str(path): path for path in paths}, Workers()).values())


def test_files_that_have_not_changed_are_not_opened_again(tmp_path, monkeypatch):
    monkeypatch.setattr(file_facts, "SECONDS_TO_SETTLE", 0)
    paths = [photo(tmp_path / f"site{n % 2}/{n}.bmp", n) for n in range(4)]

    def look():
        given = without_copies(GivenImages.of([tmp_path / "site0", tmp_path / "site1"]))
        return given.fingerprints, inspect(*paths)

    first = look()
    with monkeypatch.context() as patch:
        patch.delattr(Path, "open"), patch.delattr(images, "_opened")
        assert look() == first
    times = paths[0].stat()
    os.utime(photo(paths[0], 9), ns=(times.st_atime_ns, times.st_mtime_ns))
    assert paths[0].stat().st_size == times.st_size
    assert [x.content == y.content for x, y in zip(look()[1], first[1], strict=True)] == [
        False,
        *[True] * 3,
    ]


@pytest.mark.parametrize("kind", ["answers", "all"])
def test_clearing_leaves_no_photos_name(kind, tmp_path, monkeypatch):
    def is_named():
        return any(b"patient_7" in path.read_bytes() for path in files.cache_dir().rglob("*.*"))

    monkeypatch.setattr(file_facts, "SECONDS_TO_SETTLE", 0)
    inspect(photo(tmp_path / "patient_7.bmp", 0))
    assert is_named()
    clear([kind])
    assert not is_named()


def test_a_file_just_written_is_not_trusted_by_its_times(tmp_path, monkeypatch):
    """On a disk whose times are coarse, a second change at once would leave them as they were."""
    monkeypatch.setattr(file_facts, "SECONDS_TO_SETTLE", 10**6)
    path = photo(tmp_path / "a.bmp", 0)
    status, real = path.stat(), os.stat
    monkeypatch.setattr(os, "stat", lambda one, **how: status if one == path else real(one, **how))
    (before,) = inspect(path)
    assert inspect(photo(path, 1))[0].content != before.content
