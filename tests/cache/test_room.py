"""Keeping the whole cache within its bound."""

import os

import pytest

from dg_keras import files
from dg_keras.cache import folder
from dg_keras.cache.folder import Room

MAPS = "maps/0a1b-64px-v1"
OLDEST_FIRST = [
    f"maps/ffff-32px-v1/openvino-float32/{'a' * 32}.npz",
    f"{MAPS}/{'b' * 32}.npz",
    f"features/9c-224px-v1/{'c' * 24}.npz",
    "sheets/photos-0123456789ab/street.jpg",
    f"{MAPS}/{'d' * 32}.npz",
]
FOREIGN = [
    f"{MAPS}/mine.npz",
    f"{MAPS}/.partial-12/{'e' * 32}.npz",
    f"maps/holiday/{'e' * 32}.npz",
    f"unpacked/77aa/{'e' * 32}.npz",
    "pacs/dog.jpg",
    f"thesis/{'e' * 32}.npz",
]


@pytest.fixture
def ours(tmp_path, monkeypatch):
    """Our files, of 1,000 bytes each. All the others are older."""
    monkeypatch.setenv("DG_KERAS_CACHE", str(tmp_path))
    monkeypatch.setattr(folder, "free_bytes", lambda: 10**12)
    for age, name in enumerate([*FOREIGN, *OLDEST_FIRST]):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(bytes(1000))
        os.utime(path, (10**9 - age, 10**9 + age))
    (tmp_path / "maps/ffff-32px-v1/about.txt").write_text("resnet18")
    return [tmp_path / name for name in OLDEST_FIRST]


def left(paths):
    return [at for at, path in enumerate(paths) if path.exists()]


def test_the_longest_unused_go_first_and_no_more_than_is_needed(ours, tmp_path):
    room = Room(5.5e-6, needed=[ours[1]])
    assert room.available == 4500
    assert room.make(2000) == 500 and left(ours) == [1, 3, 4]
    assert "ffff" not in folder.listing() and "features/" not in folder.listing()
    assert (tmp_path / "features").is_dir()


def test_a_use_counts_even_at_the_last_moment(ours):
    files.mark_used(ours[0])
    room = Room(5e-6, needed=[])
    files.mark_used(ours[1])
    ours[2].unlink()  # Another process dropped it.
    assert room.make(2000) == 0 and left(ours) == [0, 1, 4]


def test_nothing_foreign_or_linked_is_dropped(ours, tmp_path):
    links = [tmp_path / "maps/77-8px-v1", tmp_path / MAPS / "inner"]
    for link in links:
        link.symlink_to(tmp_path / "thesis")
    links.append(tmp_path / MAPS / f"{'f' * 32}.npz")
    links[-1].symlink_to(tmp_path / FOREIGN[-1])
    assert Room(1e-9, needed=[]).make(10**6) < 0 and not left(ours)
    assert all(path.exists() for path in [*links, *(tmp_path / name for name in FOREIGN)])


def test_another_users_files_neither_count_nor_go(ours, monkeypatch):
    monkeypatch.setattr(os, "getuid", lambda: ours[0].stat().st_uid + 1)
    assert Room(2e-6, needed=ours[:1]).make(2000) == 0 and len(left(ours)) == 5


def test_a_full_disk_is_a_bound_too(ours, monkeypatch):
    monkeypatch.setattr(folder, "free_bytes", lambda: folder.BYTES_LEFT_FREE + 500)
    room = Room(20, needed=ours[:3])
    assert room.available == 2500 and "disk has 1.0 GB free" in room.obstacle
    assert room.make(1000) == 500 and left(ours) == [0, 1, 2, 4]


def test_answers_outlast_newer_maps_in_half_the_bound_and_always_while_in_use(ours, tmp_path):
    chunks = [tmp_path / f"answers/0a-v1/{digit * 32}.chunk" for digit in "012"]
    chunks[0].parent.mkdir(parents=True)
    for age, path in enumerate(chunks):
        path.write_bytes(bytes(1000))
        os.utime(path, (age, age))
    Room(4.5e-6, needed=[]).make(0)
    assert left(chunks) == [1, 2] and left(ours) == [3, 4]
    os.utime(chunks[1])
    Room(1e-9, needed=[]).make(0)
    assert left(chunks) == [1] and not left(ours)
