"""An image that changes after it was checked is noticed, and poisons no cache."""

import hashlib

import pytest
from PIL import Image

from dg_keras.data.dataset import Example
from dg_keras.data.io import images
from dg_keras.data.io.image_facts import checked_images, facts_of

READERS = [images.read_bytes, images.upright_size, images.verify, images.digest]


@pytest.fixture(params=["png", "bmp"])
def example(tmp_path, request):
    path = tmp_path / f"leaf.{request.param}"
    Image.new("RGB", (4, 3), "green").save(path)
    return Example(path.name, "farm", path, "leaf")


@pytest.mark.parametrize("read", READERS)
def test_a_checked_file_is_read_only_while_it_is_the_same(example, read):
    [checked] = checked_images([example], facts_of([example]))
    assert read(checked) == read(example.source)
    Image.new("RGB", (4, 3), "red").save(example.source)
    with pytest.raises(images.DataChanged, match=r"changed during the run: .*leaf.* replaced"):
        read(checked)
    example.source.unlink()
    with pytest.raises(images.DataChanged, match=r"leaf.* removed"):
        read(checked)


def test_the_facts_are_all_of_the_same_bytes(example, monkeypatch):
    before, verify = hashlib.sha256(example.source.read_bytes()).hexdigest(), images.verify

    def replace_meanwhile(*arguments):
        Image.new("RGB", (9, 9)).save(example.source)
        return verify(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(images, "verify", replace_meanwhile)
        found = facts_of([example])[example]
    assert (found.size, found.digest) == ((4, 3), before)
    assert facts_of([example])[example].size == (9, 9)
