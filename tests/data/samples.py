"""Small data sets on disk, for the tests of reading, splitting and checking."""

import base64
import io
import zlib

import numpy as np
from PIL import Image

from dg_keras.data.loading import load_dataset

# As a phone saves it: in tiles, and on its side, which both its EXIF and its container state.
# Upright it is 64 x 128 px, red above blue, in 10 bits. pi-heif has no encoder to make it with.
HEIC = base64.b64decode(
    "AAAAHGZ0eXBoZWl4AAAAAG1pZjFoZWl4bWlhZgAAAjVtZXRhAAAAAAAAACFoZGxyAAAAAAAAAABwaWN0AAAAAAAAAAAA"
    "AAAAAAAAABBpZGF0AAAAAQCAAEAAAABgaWxvYwEAAABEQAAEAAEAAQAAAAAAAAABAAAAAAAAAAgAAgAAAAAAAAJZAAEA"
    "AAAAAAAAHgADAAAAAAAAAncAAQAAAAAAAAAeAAQAAAAAAAAClQABAAAAAAAAACQAAABiaWluZgAAAAAABAAAABVpbmZl"
    "AgAAAAABAABncmlkAAAAABVpbmZlAgAAAQACAABodmMxAAAAABVpbmZlAgAAAQADAABodmMxAAAAABVpbmZlAgAAAQAE"
    "AABFeGlmAAAAAA5waXRtAAAAAAABAAAA/mlwcnAAAADRaXBjbwAAABRpc3BlAAAAAAAAAIAAAABAAAAAdWh2Y0MBBAgA"
    "AACduAAAAAAe8AD8/fr6AAAPA2AAAQAXQAEMAf//BAgAAAMAnbgAAAMAAB66AkBhAAEAKUIBAQQIAAADAJ24AAADAAAe"
    "oCCBBNlupJKa5uAhoMCAAAAMgAAAAwCEYgABAAdEAcFysCJAAAAAE2NvbHJuY2x4AAEADQAGgAAAABRpc3BlAAAAAAAA"
    "AEAAAABAAAAAEHBpeGkAAAAAAwoKCgAAAAlpcm90AwAAACVpcG1hAAAAAAAAAAMAAQQBhQOGAAIEggMEBQADBIIDBAUA"
    "AAAqaXJlZgAAAAAAAAAQZGltZwABAAIAAgADAAAADmNkc2MABAABAAEAAABobWRhdAAAABooAa8J4CE5e8///dtn//+B"
    "C3If2QBp0HNy/wAAABooAa8J4CE5e8///uVX+9/0Z0//8lOB0HNy/wAAAAZFeGlmAABNTQAqAAAACAABARIAAwAAAAEA"
    "BgAAAAAAAA=="
)


def picture(seed, size=(40, 30), format="PNG", **options):
    """An encoded image that differs from that of any other seed."""
    rng = np.random.default_rng(zlib.crc32(str(seed).encode()))
    encoded = io.BytesIO()
    pixels = rng.integers(0, 256, (size[1], size[0], 3), dtype=np.uint8)
    Image.fromarray(pixels).save(encoded, format, **options)
    return encoded.getvalue()


def put(path, content=None):
    """Write text, bytes, or by default a picture of the path's own."""
    content = picture(path) if content is None else content
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def image_folders(root, domains=("art", "photo", "sketch"), classes=("cat", "dog"), count=5):
    for domain in domains:
        for label in classes:
            for index in range(count):
                put(root / domain / label / f"{index}.png")
    return root


def load_manifest(folder, content):
    return load_dataset(put(folder / "manifest.csv", content))


def contents(dataset):
    """All that a reader read, comparable with ==."""
    assert not dataset.problems
    return [
        (e.name, e.source, e.domain, e.class_names, e.split, e.group, np.asarray(e.boxes).tolist())
        for e in dataset.examples
    ]
