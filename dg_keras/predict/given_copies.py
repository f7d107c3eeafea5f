"""The copies among a user's images, which a total must count once.

A copy is exact, or a photo that was saved again, smaller or compressed anew. A perceptual hash
proposes the second kind. A mistake would lose a photo's objects, so their pixels must then agree
everywhere: a fixed camera's frames look alike, but differ in just what is counted.
"""

import os
from array import array
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby, islice
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from dg_keras import files
from dg_keras.backend.units import Workers
from dg_keras.data.dataset import name_key
from dg_keras.data.domains.side_table import Grouping, SideTable, read_side_table
from dg_keras.data.io import images, perceptual_hashes, tiff
from dg_keras.data.splits.copies import alike_at_one_site
from dg_keras.errors import UserError, counted
from dg_keras.predict.disk_dict import DiskDict
from dg_keras.predict.file_facts import remembered
from dg_keras.predict.given_images import GivenImages, columns_to_total_by, short_hash

BLOCK = 4  # The side of the squares, in the smaller photo, whose mean grey levels are compared.
MOST_DIFFERENCE = 16
"""The most grey levels by which versions' blocks differ. A JPEG quality of 25 stays within it."""


def without_copies(
    given: GivenImages,
    side_csv: str | Path | None = None,
    total_by: str | Sequence[str] | None = None,
) -> GivenImages:
    """Leave out the files that are copies of others, and warn of them.

    Of a photo that `total_by` puts in several groups, each group keeps one. Pictures in memory
    are never copies: frames of a video may well be equal.
    """
    table = read_side_table(Path(side_csv).expanduser()) if side_csv else None
    columns = columns_to_total_by(total_by)
    sets = _exact_copies(given)
    sides: dict[str, int] = {}
    repeats = {name for names in sets.values() for name in names[1:]}
    # A listed photo that was saved again gets its own answer.
    for versions in () if given.are_listed else _resaved(given, repeats):
        own = {name: side for one, side in versions.items() for name in sets.get(one, [one])}
        # Likeness is no proof against a table that says they are of different places or days.
        if len(_first_of_each_group(list(own), table, columns)) <= 1:
            for version in versions:
                sets.pop(version, None)
            sets[next(iter(own))] = list(own)
            sides |= own
    if not sets:
        return given

    copies: dict[str, str] = {}
    left_out: set[str] = set()
    for names in sets.values():
        kept = _first_of_each_group(names, table, columns) or names[:1]
        if given.are_listed:  # An answer cannot wait for a later image's.
            kept = [names[0], *kept]
        copies |= {name: kept[0] for name in names if name != kept[0]}
        left_out |= set(names) - set(kept)
    copy, original = next(iter(copies.items()))
    in_groups = ", though in each group that lists it" if copies.keys() - left_out else ""
    given.warn(
        f"there are copies among the images: {counted(len(copies), 'file')}, such as {copy}, "
        f"which repeats {original}. Each image is counted once{in_groups}."
    )
    named = DiskDict(pair for pair in given.named.items() if pair[0] not in left_out)
    scales = {name: sides[name] / sides[copies[name]] for name in copies.keys() & sides.keys()}
    return replace(given, named=named, copies=copies, copy_scales=scales)


def _first_of_each_group(
    names: list[str], table: SideTable | None, columns: Sequence[str]
) -> list[str]:
    firsts: dict[tuple[str, ...], str] = {}
    for name in names:
        if table.rows_for([name]) if table else columns:
            cells = Grouping(table, columns, [name]).keys[name]
            firsts.setdefault(tuple(map(name_key, cells)), name)
    return list(firsts.values())


def _files(given: GivenImages) -> Iterator[tuple[str, Path]]:
    return (pair for pair in given.named.items() if isinstance(pair[1], Path))


def _exact_copies(given: GivenImages) -> dict[str, list[str]]:
    """Find the sets of equal pictures, each under its first name.

    Only files whose fingerprints begin alike are read whole.
    """
    firsts = DiskDict[str]()
    alike: dict[str, list[str]] = {}
    for name, _ in _files(given):
        if (first := firsts.setdefault(given.fingerprints[name].partition("-")[0], name)) != name:
            alike.setdefault(first, [first]).append(name)
    sets: dict[str, list[str]] = {}
    for names in alike.values():
        if not given.are_listed:
            names.sort(key=lambda name: (name.count("/"), len(name)))
        metadata_differs = len({given.fingerprints[name] for name in names}) > 1
        same = defaultdict(list)
        for name in names:
            with suppress(UserError, OSError):  # It is reported when it is predicted.
                same[_content(given.named[name], by_pixels=metadata_differs)].append(name)
        sets |= {equal[0]: equal for equal in same.values() if len(equal) > 1}
    return sets


def _content(path: Path, *, by_pixels: bool) -> object:
    if by_pixels:
        picture = images.picture(path)
        return picture.size, short_hash(picture.tobytes())
    # Equal TIFFs are of different ground if the files beside them say so.
    beside = tiff.sidecars(path) if path.suffix.lower() in (".tif", ".tiff") else []
    return tuple(map(files.sha256_of, [path, *beside]))


def _resaved(given: GivenImages, repeats: Container[str]) -> Iterator[dict[str, int]]:
    """Yield each set of one photo's versions, as their longer sides by name, largest first."""
    paths, sides = DiskDict[Path](), DiskDict[int]()
    for name, path in _files(given):
        if name not in repeats and (side := given.sides.get(name) or _longer_side(path)):
            paths[name], sides[name] = path, side

    def kind_of(name: str) -> tuple[str, str, int]:
        """Files of one folder, format and size came from the camera together."""
        path = paths[name]
        return os.path.dirname(path), path.suffix, sides[name]  # noqa: PTH120

    if len(list(islice(groupby(paths, kind_of), 2))) < 2:
        return
    for names in _alike(paths, sides, given.workers):
        while len(names) > 1:
            first, *others = names
            candidates = {
                name: paths[name]
                for name in others
                if kind_of(name) != kind_of(first) and _may_be_versions(paths[first], paths[name])
            }
            same = list(_versions_of(paths[first], candidates)) if candidates else []
            if same:
                yield {name: sides[name] for name in (first, *same)}
            names = [name for name in others if name not in same]


def _alike(paths: DiskDict[Path], sides: DiskDict[int], workers: Workers) -> Iterator[list[str]]:
    """Yield the sets of photos that look alike. In each, and among them, the largest come first."""
    likenesses = remembered(_likeness, paths, str, workers, "Looking for copies")
    ranks, hashes = array("q"), bytearray()
    for at, (name, found) in enumerate(likenesses.items()):
        if found and isinstance(found, str):
            ranks.extend((at, len(name), name.count("/"), -sides[name]))
            hashes += bytes.fromhex(found)
    columns = np.reshape(ranks, (-1, 4)).T
    order = np.lexsort(columns)
    for same in alike_at_one_site(perceptual_hashes.as_array([bytes(hashes)])[order]):
        positions = columns[0, order[same]].tolist()
        yield [name for at in positions for name, _ in sides.items_at(range(at, at + 1))]


def _likeness(path: Path) -> list[str]:
    """Give a photo's perceptual hash. A JPEG that is wanted so small decodes far quicker."""
    side = perceptual_hashes.SIDE
    small = images.picture(path, 4 * side).resize((side, side), Image.Resampling.BILINEAR)
    return [(perceptual_hashes.perceptual_hash(small) or b"").hex()]


def _may_be_versions(one: Path, other: Path) -> bool:
    # A photo that is saved again beside its original keeps that name, or adds to it.
    shorter, longer = sorted((one.stem.casefold(), other.stem.casefold()), key=len)
    return one.parent != other.parent or shorter in longer


def _longer_side(path: Path) -> int | None:
    """Measure a readable photo. A map is left out, since its ground tells its copies."""
    with suppress(UserError, OSError):
        header = tiff.header_of(path)
        if not (header and tiff.is_georeferenced(path, header)):
            return max(images.upright_size(path))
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
