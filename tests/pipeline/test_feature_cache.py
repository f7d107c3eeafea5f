import numpy as np
import pytest

from dg_keras.pipeline import stores
from dg_keras.pipeline.stores import FeatureCache


def lookup(folder, digests, fail_after=None):
    """Each row's one value, and the digests that had to be computed."""
    computed = []

    def extract(positions):
        for position in positions:
            if len(computed) == fail_after:
                raise KeyboardInterrupt
            computed.append(digests[position])
            yield np.array([ord(digests[position])], np.float32)

    rows = FeatureCache(folder).features(digests, extract)
    assert rows[:, 0].tolist() == [ord(digest) for digest in digests]
    return "".join(computed)


def test_only_new_content_is_computed(tmp_path):
    assert lookup(tmp_path, "abca") == "abc"
    assert lookup(tmp_path, "cdb") == "d"
    assert lookup(tmp_path, "dcba") == ""


def test_an_interrupted_extraction_keeps_its_whole_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(stores, "SHARD_ROWS", 2)
    with pytest.raises(KeyboardInterrupt):
        lookup(tmp_path, "abcdefg", fail_after=5)
    assert lookup(tmp_path, "abcdefg") == "efg"


def test_a_damaged_shard_is_computed_again(tmp_path):
    lookup(tmp_path, "ab")
    (shard,) = tmp_path.glob("*.npz")
    shard.write_bytes(shard.read_bytes()[:-50])
    assert lookup(tmp_path, "ab") == "ab"
    assert lookup(tmp_path, "ab") == ""
