"""The photo behind each image: its name before a tool changed it, and its tiles and copies."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from dg_keras.data.dataset import Example
from dg_keras.data.io import layout

# `IMG_7.JPG` leaves Roboflow as `IMG_7_JPG.rf.HASH.jpg`.
_ROBOFLOW = re.compile(
    r"(?P<stem>.+?)(_(?P<suffix>jpe?g|png|bmp|webp|tiff?|avif|heic))?"
    r"[._-]rf[._-][0-9a-z]{20,32}(?P<saved_as>\.\w+)?",
    re.I,
)
# Label Studio puts eight hexadecimal digits before an upload. A date or a count is the user's own.
_LABEL_STUDIO = re.compile(r"(?!(19|20|00)\d{6})[0-9a-f]{8}(-|__)(?=.)")
_ANY_PREFIX = re.compile(r"[0-9a-f]{8}(-|__)(?=.)")
# Tiles are named as `NAME_tile_3`, `NAME_tile_r1_c2`, `NAME_x0_y512` or `NAME__1__0___824`.
# `row1_col2`, `patch3` and `crop4` are left alone: a field trial may so name its plots.
_TILE = re.compile(
    r"""(?P<photo>.+?)(
        [-_.]+tile([-_]?[rcxy]?\d+)+
      | [-_]x\d+[-_]?y\d+
      | __[\d.]+__\d+___\d+  # DOTA's tools
    )""",
    re.X,
)
_WINDOW = re.compile(r"(.+)_(\d{1,6})_(\d{1,6})_(\d{1,6})_(\d{1,6})")  # SAHI's corners
_SMALLEST_WINDOW = 64  # The parts of a date or a time differ by less.


@dataclass(frozen=True, slots=True)
class Original:
    """The names by which an image was known before it was exported and joined."""

    path: str  # Before any renaming, and without an export's folders such as `train/images`.
    photo: str | None
    """The path, without an extension, that a photo shares with its tiles and copies, if any."""
    exported: str  # The name in its own data set.


def originals_of(
    examples: Sequence[Example], prefixes: Mapping[Example, str] | None = None
) -> dict[Example, Original]:
    """Find each image's original. `prefixes` are what joining data sets put before the names."""
    exported = [e.name.removeprefix((prefixes or {}).get(e, "")) for e in examples]
    paths = []
    for name in _before_any_tool(examples, exported):
        *folders, file = name.split("/")
        paths.append("/".join([*layout.own_folders(folders), file]))
    stems = [layout.image_id(path) for path in paths]
    photos = _photos_of_tiles(stems)
    copied = [stem for e, stem in zip(examples, stems, strict=True) if is_from_roboflow(e.name)]
    for stem in [*copied, *photos.values()]:
        photos.setdefault(stem, stem)
    originals = map(Original, paths, map(photos.get, stems), exported)
    return dict(zip(examples, originals, strict=True))


def is_from_roboflow(name: str) -> bool:
    return bool(_ROBOFLOW.fullmatch(name.rpartition("/")[2]))


def before_roboflow(name: str) -> str:
    """Undo Roboflow's renaming of a path; twice, for an export that was uploaded again."""
    folder, slash, file = name.rpartition("/")
    while match := _ROBOFLOW.fullmatch(file):
        suffix = f".{match['suffix']}" if match["suffix"] else match["saved_as"] or ""
        file = match["stem"] + suffix
    return folder + slash + file


def before_label_studio(name: str, *, certain: bool = False) -> str:
    """Remove an upload's prefix from a path; if `certain`, even one that could be a date."""
    folder, slash, file = name.rpartition("/")
    match = (_ANY_PREFIX if certain else _LABEL_STUDIO).match(file)
    return folder + slash + file[match.end() :] if match else name


def original_name(name: str) -> str:
    return before_label_studio(before_roboflow(name))


def _before_any_tool(examples: Sequence[Example], exported: Sequence[str]) -> list[str]:
    """Undo the renaming of many paths, which together show whether digits are a tool's prefix."""
    names = []
    for example, name in zip(examples, exported, strict=True):
        folder, slash, file = name.rpartition("/")
        names.append(before_roboflow(folder + slash + (example.original_name or file)))
    prefixes = [_ANY_PREFIX.match(name.rpartition("/")[2]) for name in names]
    if not any(prefix and not prefix[0][:8].isdecimal() for prefix in prefixes):
        return names
    certain = all(prefixes)
    return [before_label_studio(name, certain=certain) for name in names]


def _photos_of_tiles(stems: Sequence[str]) -> dict[str, str]:
    photos = {}
    windows = defaultdict(set)
    for stem in stems:
        if match := _TILE.fullmatch(stem):
            photos[stem] = match["photo"]
        elif match := _WINDOW.fullmatch(stem):
            left, top, right, bottom = map(int, match.groups()[1:])
            if min(right - left, bottom - top) >= _SMALLEST_WINDOW:
                windows[match[1], right - left, bottom - top].add(stem)
    # Four numbers are corners only if another name has a window of the same size.
    for (photo, *_), tiles in windows.items():
        if len(tiles) > 1:
            photos |= dict.fromkeys(tiles, photo)
    return photos
