"""What is known of each photo lies in a file, and behaves as a dictionary does."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from dg_keras.predict.disk_dict import ROWS_AT_ONCE, DiskDict


def test_it_has_a_dictionarys_order_and_values():
    random, ours, theirs = np.random.default_rng(0), DiskDict(), {}
    for step, number in enumerate(random.integers(0, 3 * ROWS_AT_ONCE, 2000).tolist()):
        name = f"{number}/\udce9é\0.jpg"  # As from a file's name that is not UTF-8.
        value = [Path(name), step, None, (name, step)][step % 4]
        if step % 3:
            ours[name] = theirs[name] = value
        else:
            assert ours.setdefault(name, value) == theirs.setdefault(name, value)
    items = list(theirs.items())
    assert list(ours.items()) == items and len(ours) == len(theirs)
    assert list(ours) == list(theirs) and list(ours.values()) == list(theirs.values())
    assert list(ours.items_at(range(7, 2 * ROWS_AT_ONCE))) == items[7 : 2 * ROWS_AT_ONCE]
    assert "other" not in ours and ours.get("other") is None and not DiskDict()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(dict, ours).result() == theirs


def test_paths_leave_memory_and_other_objects_keep_their_identity():
    picture = bytes(100)
    named = DiskDict([("picture", picture)])
    for at in range(100):
        named[str(at)] = Path(f"{at}.jpg")
    assert named["picture"] is picture
    path = Path("a.jpg")
    named["a"] = path
    assert named["a"] == path and named["a"] is not path


def test_a_full_disk_is_named_and_no_shorter_list_is_given_after_it():
    named = DiskDict()
    named._database.execute("PRAGMA max_page_count = 8")
    with pytest.raises(OSError, match=r"disk is full.*TMPDIR"):
        for at in range(10_000):
            named[str(at)] = at
    with pytest.raises(OSError, match="disk is full"):
        list(named)
