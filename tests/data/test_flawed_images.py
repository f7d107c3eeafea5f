"""Images that decode but deserve a word."""

import io
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import Image

from dg_keras.data.checks import find_problems
from dg_keras.data.io import image_facts, images
from dg_keras.data.io.image_facts import facts_of
from dg_keras.data.loading import load_dataset
from dg_keras.data.splits.splitting import split_dataset
from tests.data.samples import HEIC, image_folders, put

NOISE = np.random.default_rng(0).integers(256, size=(24, 24, 3), dtype=np.uint8)
PHOTO = Image.fromarray(NOISE).resize((128, 128))


def saved(image, kind="JPEG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def zeroed(jpeg, at, count):
    return jpeg[:at] + bytes(count) + jpeg[at + count :]


def grey_16(top, kind):
    return saved(Image.fromarray(np.array([[0, top]], np.uint16)), kind)


def colour_16(top):
    """Pillow writes no such PNG."""
    row = b"\0" + np.array([0, 0, 0, top, top, top], ">u2").tobytes()
    chunks = [b"IHDR\0\0\0\2\0\0\0\1\x10\2\0\0\0", b"IDAT" + zlib.compress(row), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) for chunk in chunks
    )


def problems_in(root):
    dataset = load_dataset(root)
    splits = split_dataset(dataset, unseen=["none"])
    return find_problems(dataset, splits, facts_of(dataset.examples))


def warnings_about(sources):
    facts = image_facts.flaws_of(sources)
    return image_facts.flaw_warnings(list(zip(map(images.name_of, sources), facts, strict=True)))


FLAWED = {
    "unended": (saved(PHOTO)[:-2], "end marker"),
    "zeroed": (zeroed(saved(PHOTO), 2000, 200), "damaged"),
    "zeroed progressive": (zeroed(saved(PHOTO, progressive=True), 2000, 200), "damaged"),
    "12 bits": (grey_16(4095, "PNG"), "nearly black"),
    "14 bits": (grey_16(16383, "TIFF"), "nearly black"),
    "12 bits of colour": (colour_16(4095), "nearly black"),
}


@pytest.mark.parametrize("flaw", FLAWED)
def test_a_flaw_is_a_warning_that_names_the_file(tmp_path, flaw):
    encoded, words = FLAWED[flaw]
    path = put(image_folders(tmp_path) / "art/cat/odd.img", encoded)
    [first], [remembered] = problems_in(tmp_path), problems_in(tmp_path)
    assert first == remembered
    assert first.severity == "warning"
    assert first.message.startswith(f"{path} has")
    assert words in first.message
    assert warnings_about([path, b"broken"]) == [first.message]


def test_zeros_are_found_wherever_they_fall():
    sound = saved(PHOTO)
    damaged = [zeroed(sound, at, 32) for at in range(700, len(sound) - 100, 53)]
    assert {images.flaw_and_bits(jpeg, jpeg)[0] for jpeg in damaged} == {"corrupt"}


def test_sound_images_get_no_warning():
    page = Image.new("RGB", (512, 512), "white")
    page.paste(PHOTO.resize((16, 16)))
    sound = [saved(page, optimize=True), saved(page, progressive=True), saved(page) + bytes(99)]
    assert bytes(100) in sound[0]  # Flat blocks, in one bit each.
    sound += [grey_16(40000, "PNG"), colour_16(40000), saved(Image.new("L", (2, 2), 9), "PNG")]
    assert warnings_about(sound) == []


def test_a_cameras_many_dim_images_are_one_warning():
    [warning] = warnings_about([grey_16(top, "PNG") for top in range(4000, 4020)])
    assert warning.startswith("20 images")


def test_a_phones_photos_are_read_without_the_files_beside_them(tmp_path):
    names = ["IMG_1.HEIC", "IMG_2.heif", "IMG_3.HIF"]
    for name in names:
        put(tmp_path / "farm/rust" / name, HEIC)
    put(tmp_path / "farm/rust/IMG_1.MOV", b"\0\0\0\x14ftypqt  \0\0\0\0qt  " + bytes(100))
    put(tmp_path / "farm/rust/IMG_1.AAE", '<?xml version="1.0"?><plist version="1.0"/>')
    dataset = load_dataset(tmp_path)
    found = [(e.file.name, own.size, own.flaw) for e, own in facts_of(dataset.examples).items()]
    assert (found, list(dataset.problems)) == ([(name, (64, 128), None) for name in names], [])


def test_a_damaged_heic_file_is_a_broken_image():
    pixels = HEIC.index(b"mdat")
    longer = (len(HEIC) - pixels + 100).to_bytes(4)
    cut, garbled = HEIC[: pixels - 4] + longer + HEIC[pixels:], zeroed(HEIC, pixels + 4, 40)
    facts = image_facts.decode_all([cut, garbled, HEIC[:200]])
    assert all(found.error.startswith("Broken image") for found in facts.values())
    assert "cut short" in facts[cut].error


def test_only_images_whose_pixels_changed_lose_their_cached_features():
    xmp = {700: b'<x tiff:Orientation="6"/>'}
    kept = [saved(PHOTO, kind) for kind in ("JPEG", "PNG", "TIFF")]
    changed = [saved(PHOTO, "GIF"), saved(PHOTO, "TIFF", tiffinfo=xmp)]
    facts = image_facts.decode_all(kept + changed)
    assert [image for image in facts if facts[image].pixels_key == images.digest(image)] == kept


def test_importing_leaves_pillows_warning_alone():
    code = "import warnings, dg_keras.data.loading; assert 'Bomb' not in str(warnings.filters)"
    subprocess.run([sys.executable, "-c", code], check=True)
