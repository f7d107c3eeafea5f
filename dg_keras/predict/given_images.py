"""What a user gives `predict` or `assess`: folders, paths, or pictures in memory."""

import hashlib
import io
import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image, ImageOps

from dg_keras import files
from dg_keras.data.dataset import file_of, name_key
from dg_keras.data.domains.side_table import Grouping, SideTable, read_side_table
from dg_keras.data.io import images, tiff
from dg_keras.data.io import images as jpeg_damage
from dg_keras.data.io.images import Source
from dg_keras.data.io.walking import image_files
from dg_keras.data.prediction import Prediction
from dg_keras.errors import UserError, counted
from dg_keras.geo.mosaic import WindowSize
from dg_keras.pages.drawing import DRAWN_SUFFIX
from dg_keras.predict.duplicates import resaved_sets


def columns_to_total_by(total_by: str | Sequence[str] | None, side_csv: object) -> Sequence[str]:
    if total_by and not side_csv:
        raise UserError("--total_by needs --side_csv.")
    return total_by.split(",") if isinstance(total_by, str) and total_by else total_by or ()


log = logging.getLogger(__name__)
_OUR_COMMENT = re.compile(rb"(?:\xff\xfe..|tEXtComment\0)dg_keras (\w+)", re.DOTALL)
_PATCH_PATH = re.compile(r"(\.tiff?|to_label)/x\d+_y\d+\.png$", re.IGNORECASE)
_CHANNELS = (1, 3, 4)
_SAMPLED_BYTES = 2048


@dataclass(frozen=True)
class GivenImages:
    named: dict[str, Any]
    """Each image's `Source`, or its row of ready-made features."""
    inputs: Any
    """The same, as a predictor takes them."""
    warnings: list[str] = field(default_factory=list)
    """Of how they are read. Predicting adds its own."""
    fingerprints: dict[str, str] = field(default_factory=dict)
    """By name, what tells an image from other data, wherever it lies."""
    are_listed: bool = False
    """Whether each was given by itself, so that the caller expects an answer in its place."""
    copies: dict[str, str] = field(default_factory=dict)
    """After `once`: by the name of each copy, that of the image which stands for it."""
    sides: dict[str, int] = field(default_factory=dict)
    """After `once`: by name, the longer side of each version of a photo that was saved again."""
    scale: float | None = None
    """What the user has said that the images must be resized by."""
    window_size: WindowSize | None = None
    """With `scale`, how much the model takes in at one look."""

    def warn(self, text: str) -> None:
        self.warnings.append(text)
        log.warning("Warning: %s", text)

    @classmethod
    def of(cls, given: Any) -> "GivenImages":
        """A folder's images are named relative to it, listed paths as given, others by position."""
        if isinstance(given, np.ndarray) and given.ndim == 2 and given.dtype.kind == "f":
            if not np.isfinite(rows := given.astype(np.float32)).all():
                raise UserError("The features hold NaN or an infinity.")
            features = {str(at): row for at, row in enumerate(rows)}
            prints = {name: _short_hash(row.tobytes()) for name, row in features.items()}
            return cls(features, rows, fingerprints=prints)
        if isinstance(given, str | os.PathLike):
            named, are_listed = _files_at(Path(given).expanduser()), False
        else:
            named, are_listed = _from_list([given] if _is_one_picture(given) else list(given))
        prints = {name: fingerprint_of(source) for name, source in named.items()}
        return cls(named, list(named.values()), fingerprints=prints, are_listed=are_listed)

    def once(
        self, side_csv: str | Path | None = None, total_by: str | Sequence[str] | None = None
    ) -> "GivenImages":
        """Leave out the files that are copies of others, which would be counted twice.

        Of a photo that `side_csv` puts in several groups, each group keeps one. Pictures in memory
        are never copies: frames of a video may well be equal.
        """
        table = read_side_table(Path(side_csv).expanduser()) if side_csv else None
        columns = columns_to_total_by(total_by, side_csv)
        sets, sides = self._sets_of_copies(), dict[str, int]()
        for versions in self._resaved(sets):
            own = {name: side for v, side in versions.items() for name in sets.get(v, [v])}
            # Likeness is no proof against a table that says they are of different places or days.
            if not (table and _one_of_each_group(list(own), table, columns)[1:]):
                for version in versions:
                    sets.pop(version, None)
                sets[next(iter(own))] = list(own)
                sides |= own
        if not sets:
            return self
        copies, left_out = dict[str, str](), set[str]()
        for names in sets.values():
            kept = (table and _one_of_each_group(names, table, columns)) or names[:1]
            if self.are_listed:  # An answer cannot wait for a later image's.
                kept = [names[0], *kept]
            copies |= {name: kept[0] for name in names if name != kept[0]}
            left_out |= set(names) - set(kept)
        named = {name: source for name, source in self.named.items() if name not in left_out}
        once = replace(self, named=named, inputs=list(named.values()), copies=copies, sides=sides)
        copy, original = next(iter(copies.items()))
        in_groups = ", though in each group that lists it" if copies.keys() - left_out else ""
        once.warn(
            f"there are copies among the images: {counted(len(copies), 'file')}, such as {copy}, "
            f"which repeats {original}. Each image is counted once{in_groups}."
        )
        return once

    def on_copy(self, copy: str, prediction: Prediction) -> Prediction:
        """The prediction for its original, in the pixels of a copy that may have been resized."""
        if copy not in self.sides or prediction.boxes is None:
            return prediction
        factor = self.sides[copy] / self.sides[self.copies[copy]]
        return replace(prediction, boxes=prediction.boxes * factor)

    def _sets_of_copies(self) -> dict[str, list[str]]:
        """The sets of equal pictures, each by its first name.

        Only files whose fingerprints begin alike are read whole.
        """
        alike, sets = defaultdict(list), dict[str, list[str]]()
        for name, source in self.named.items():
            if isinstance(source, Path):
                alike[self.fingerprints[name].partition("-")[0]].append(name)
        for names in (names for names in alike.values() if names[1:]):
            if not self.are_listed:
                names.sort(key=lambda name: (name.count("/"), len(name)))
            by_pixels = len({self.fingerprints[name] for name in names}) > 1
            same = defaultdict(list)
            for name in names:
                with suppress(UserError, OSError):  # It is reported when it is predicted.
                    same[_content(self.named[name], by_pixels)].append(name)
            sets |= {names[0]: names for names in same.values() if names[1:]}
        return sets

    def _resaved(self, sets: dict[str, list[str]]) -> Iterator[dict[str, int]]:
        """Among the files that are no exact copies. One that was listed has its own answer."""
        known = {name for names in sets.values() for name in names[1:]}
        paths = {n: s for n, s in self.named.items() if isinstance(s, Path) and n not in known}
        return resaved_sets({} if self.are_listed else paths)


def _one_of_each_group(names: list[str], table: SideTable, columns: Sequence[str]) -> list[str]:
    """Those that the table does not list are in no group."""
    firsts: dict[tuple[str, ...], str] = {}
    for name in names:
        if table.rows_for([name]):
            cells = Grouping(table, columns, [name]).keys[name]
            firsts.setdefault(tuple(map(name_key, cells)), name)
    return list(firsts.values())


def fingerprint_of(source: Source) -> str:
    """Identify an image by three samples of its file, at a cost that does not grow with it.

    Its first part is the same for all copies. That of a JPEG leaves out the metadata at the front.
    """
    try:
        with _opened(source) as file:
            size, samples = file.seek(0, os.SEEK_END), []
            for start in (0, size // 2, max(size - _SAMPLED_BYTES, 0)):
                file.seek(start)
                samples.append(file.read(_SAMPLED_BYTES))
    except OSError:
        return "unreadable"
    whole = _short_hash(b"%d %b" % (size, b"".join(samples)))
    if samples[0].startswith(jpeg_damage.JPEG_START):
        return f"{_short_hash(samples[-1][-size // 2 :])}-{whole}"
    return whole


def _content(path: Path, by_pixels: bool) -> object:
    if by_pixels:
        picture = images.picture(path)
        return picture.size, _short_hash(picture.tobytes())
    # Equal TIFFs are of different ground if the files beside them say so.
    beside = tiff.sidecars(path) if path.suffix.lower() in (".tif", ".tiff") else []
    return tuple(map(files.sha256_of, [path, *beside]))


def _opened(source: Source) -> BinaryIO:
    file = file_of(source)
    return file.open("rb") if file else io.BytesIO(images.contents(source))


def _short_hash(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=12).hexdigest()


def _from_list(items: list[Any]) -> tuple[dict[str, Source], bool]:
    """The images by name, and whether each item is one image."""
    named: dict[str, Source] = {}
    has_folders = False
    for at, item in enumerate(items):
        if not isinstance(item, str | os.PathLike):
            named[str(at)] = _encoded(item)
        elif (path := Path(item).expanduser()).is_dir():
            named |= {Path(item, name).as_posix(): file for name, file in _files_at(path).items()}
            has_folders = True
        else:
            named[Path(item).as_posix()] = _not_drawn(path)
    if not has_folders and len(named) < len(items):
        paths = Counter(Path(p).as_posix() for p in items if isinstance(p, str | os.PathLike))
        raise UserError(f"The image {paths.most_common(1)[0][0]} is given twice.")
    return named, not has_folders


def _files_at(source: Path) -> dict[str, Source]:
    """Find images, but none that dg-keras made of others, unless patches are all there is."""
    if source.is_file():
        return {source.name: _not_drawn(source)}
    if not source.is_dir():
        raise UserError(f"No such image or folder: {source}")
    by_kind = defaultdict(list)
    for path in image_files(source):
        by_kind[_made_as(path)].append(path)
    paths = by_kind.pop(None, None) or by_kind.pop("patch", None)
    if not paths:
        but = " but those that dg-keras drew. Give the originals" if by_kind else ""
        raise UserError(f"{source} holds no images{but}.")
    if ours := [path for paths in by_kind.values() for path in paths]:
        log.info(
            "Leaving out %s that dg-keras made, such as %s.", counted(len(ours), "picture"), ours[0]
        )
    return {path.relative_to(source).as_posix(): path for path in paths}


def _made_as(path: Path) -> str | None:
    """The kind of picture, if dg-keras wrote it. Early ones are known only by their names."""
    if path.name.endswith(DRAWN_SUFFIX):
        return "drawing"
    if _PATCH_PATH.search(path.as_posix()):
        return "patch"
    with suppress(OSError), path.open("rb") as file:
        if comment := _OUR_COMMENT.search(file.read(_SAMPLED_BYTES)):
            return comment[1].decode()
    return None


def _not_drawn(path: Path) -> Path:
    if _made_as(path) not in (None, "patch"):
        raise UserError(f"{path} is a picture that dg-keras drew. Give only the originals.")
    return path


def _is_one_picture(given: Any) -> bool:
    """Three axes are never a stack of grey images, which could not be told from bands."""
    if hasattr(given, "shape") and np.asarray(given).dtype.kind not in "OU":
        return len(given.shape) <= 3
    return isinstance(given, bytes) or not isinstance(given, Iterable)


def _encoded(image: Any) -> bytes:
    """As a file, so that it takes the same path to the network as any other image."""
    if isinstance(image, bytes):
        return image
    if isinstance(image, Image.Image) and image.mode not in ("I", "F"):
        picture = ImageOps.exif_transpose(image)
        picture = picture if picture.mode.startswith("I;16") else picture.convert("RGBA")
    else:
        pixels = np.asarray(image)
        if advice := _advice_on(pixels):
            raise UserError(
                "An image is a path, or a uint8 array of (height, width, 3) with RGB values from "
                f"0 to 255; not a {type(image).__name__} of {pixels.dtype}, shaped {pixels.shape}. "
                f"{advice}"
            )
        picture = Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
    png = io.BytesIO()
    picture.save(png, "PNG", compress_level=0)
    return png.getvalue()


def _advice_on(pixels: np.ndarray) -> str | None:
    """None if they are an image."""
    if pixels.ndim not in (2, 3) or not pixels.size:
        return "Give several as a list, or stacked along a first axis."
    if pixels.ndim == 3 and pixels.shape[2] not in _CHANNELS:
        return (
            "If its channels come first, use np.moveaxis(array, -3, -1). Of more bands, choose "
            "three. Give a stack of grey images as a list."
        )
    if pixels.dtype != np.uint8:
        return 'Scale its values to that range, and convert them with .astype("uint8").'
    if pixels.shape[2:] == (4,) and np.isin(pixels[..., 3], (0, 255)).mean() < 0.5:
        return "Its fourth channel does not look like transparency. Give array[..., :3]."
    return None
