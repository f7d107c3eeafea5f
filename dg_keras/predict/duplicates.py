"""Finding the photos that were saved again, smaller or compressed anew, beside their originals.

A perceptual hash proposes them. A mistake would lose a photo's objects, so their pixels must then
agree everywhere: a fixed camera's frames look alike, but differ in just what is counted.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from dg_keras.data.dataset import Example
from dg_keras.data.io import images, tiff
from dg_keras.data.io.image_facts import facts_of
from dg_keras.data.io.tiff import header_of
from dg_keras.data.splits.copies import Copies
from dg_keras.errors import UserError

BLOCK = 4
"""Pixels are compared as means of squares of this side, in the smaller photo."""
MOST_DIFFERENCE = 16
"""In grey levels. Resizing smoothly, or a JPEG quality of 25, changes no block by as much."""


def resaved_sets(paths: Mapping[str, Path]) -> Iterator[dict[str, int]]:
    """Each set of one photo's versions, as their longer sides by name. The largest is first."""
    sizes = {name: size for name, path in paths.items() if (size := _photo_size(path))}
    # Files of one folder, format and size came from the camera together.
    kinds = {name: (paths[name].parent, paths[name].suffix, max(sizes[name])) for name in sizes}
    if len(set(kinds.values())) < 2:
        return
    order = sorted(sizes, key=lambda name: (-max(sizes[name]), name.count("/"), len(name)))
    examples = [Example(name, "site", paths[name]) for name in order]
    alike = defaultdict(list)
    for example, picture in Copies(examples, facts_of(examples)).picture_of.items():
        alike[picture].append(example.name)
    for names in alike.values():
        while names[1:]:
            first, *others = names
            candidates = {
                name: paths[name]
                for name in others
                if kinds[name] != kinds[first] and _may_be_versions(paths[first], paths[name])
            }
            same = list(_versions_of(paths[first], candidates)) if candidates else []
            if same:
                yield {name: max(sizes[name]) for name in (first, *same)}
            names = [name for name in others if name not in same]


def _may_be_versions(one: Path, other: Path) -> bool:
    """A photo that is saved again beside its original keeps that name, or adds to it."""
    shorter, longer = sorted((one.stem.casefold(), other.stem.casefold()), key=len)
    return one.parent != other.parent or shorter in longer


def _photo_size(path: Path) -> tuple[int, int] | None:
    """None for a map, whose ground tells its copies; and for a file that cannot be read."""
    with suppress(UserError, OSError):
        header = header_of(path)
        if not (header and tiff.is_georeferenced(path, header)):
            return images.upright_size(path)
    return None


def _versions_of(original: Path, candidates: Mapping[str, Path]) -> Iterator[str]:
    with suppress(UserError):  # It is reported when it is predicted.
        whole, taken = images.picture(original).convert("L"), _time_taken(original)
        for name, path in candidates.items():
            if taken and _time_taken(path) not in (None, taken):
                continue
            other = images.picture(path).convert("L")
            size = max(other.width // BLOCK, 1), max(other.height // BLOCK, 1)
            ours, theirs = (
                np.asarray(each.resize(size, Image.Resampling.BILINEAR), np.int16)
                for each in (whole, other)
            )
            is_in_proportion = abs(whole.height * other.width / whole.width - other.height) <= 2
            if is_in_proportion and np.abs(ours - theirs).max() <= MOST_DIFFERENCE:
                yield name


def _time_taken(path: Path) -> object:
    with suppress(OSError, ValueError, SyntaxError), Image.open(path) as image:
        return image.getexif().get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.DateTimeOriginal)
    return None
