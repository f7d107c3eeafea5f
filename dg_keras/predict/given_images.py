"""What a user gives `predict` or `assess`: folders, lists or pictures."""

import hashlib
import io
import logging
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from dg_keras.backend.units import Workers
from dg_keras.data.dataset import file_of
from dg_keras.data.io import images, tiff
from dg_keras.data.io.images import Source
from dg_keras.data.io.walking import each_image_file
from dg_keras.data.prediction import Scale
from dg_keras.errors import UserError, counted
from dg_keras.pages.drawing import DRAWN_SUFFIX
from dg_keras.predict.disk_dict import DiskDict
from dg_keras.predict.file_facts import Inspected, remembered
from dg_keras.predict.image_lists import is_list, listed_in

log = logging.getLogger(__name__)
_OUR_COMMENT = re.compile(rb"(?:\xff\xfe..|tEXtComment\0)dg_keras (\w+)", re.DOTALL)
_PATCH_PATH = re.compile(r"(\.tiff?|to_label)/x\d+_y\d+\.png$", re.IGNORECASE)
_SAMPLED_BYTES = 2048


@dataclass(frozen=True)
class GivenImages:
    """A user's images by name, and what has been learnt of them before any is predicted.

    What every file has is in a `DiskDict`. Copy none into a list or a dict, or memory grows.
    """

    named: Mapping[str, Any]
    """Each image's `Source`, or its row of ready-made features."""
    fingerprints: Mapping[str, str] = field(default_factory=dict)
    are_listed: bool = False
    """True if each was given by itself, so that the caller expects an answer in its place."""
    warnings: list[str] = field(default_factory=list)
    copies: dict[str, str] = field(default_factory=dict)
    """Each copy's original, from `without_copies`."""
    copy_scales: dict[str, float] = field(default_factory=dict)
    """The size of each copy that was saved anew, over that of its original."""
    scale: float | str = "auto"
    """The --scale, from `read_images`. The next two come with it."""
    known_scales: Mapping[str, Scale] = field(default_factory=dict)
    """The scale of each photo for which it is given or recorded."""
    groups: dict[str, str] = field(default_factory=dict)
    """Each photo's group in a side table, which is likely to share a scale."""
    batches: dict[str, int] = field(default_factory=dict)
    """The batch in which each photo came to a site. Scales are searched within each."""
    sides: Mapping[str, int] = field(default_factory=dict)
    """The longer side of each readable file that is no TIFF."""
    inspected: Mapping[str, Inspected | UserError] = field(default_factory=dict)
    """Each photo's identity or fault, from `read_images`."""
    workers: Workers = field(default_factory=Workers)
    """Where the work on them is done."""

    @classmethod
    def of(cls, given: Any, workers: Workers | None = None) -> "GivenImages":
        """Name a folder's images relative to it, listed paths as given, and others by position."""
        workers = workers or Workers()
        if isinstance(given, np.ndarray) and given.ndim == 2 and given.dtype.kind == "f":
            rows = given.astype(np.float32)
            if not np.isfinite(rows).all():
                raise UserError("The features hold NaN or an infinity.")
            features = {str(at): row for at, row in enumerate(rows)}
            prints = {name: short_hash(row.tobytes()) for name, row in features.items()}
            return cls(features, prints, workers=workers)
        finder = _Finder(workers)
        if isinstance(given, str | os.PathLike):
            finder.add_place(Path(given).expanduser())
            are_listed = False
        else:
            are_listed = finder.add_list([given] if _is_one_picture(given) else list(given))
        return cls(
            finder.named, finder.fingerprints, are_listed, sides=finder.sides, workers=workers
        )

    @property
    def are_features(self) -> bool:
        return isinstance(next(iter(self.named.values()), None), np.ndarray)

    def warn(self, text: str) -> None:
        """Log a warning, and keep it for the assessment's page."""
        self.warnings.append(text)
        log.warning("Warning: %s", text)


def require_suitable(inputs: Sequence[Any] | np.ndarray, feature_width: int | None) -> None:
    """Refuse images for a network that takes features, and the reverse."""
    width = len(inputs[0]) if len(inputs) and isinstance(inputs[0], np.ndarray) else None
    if len(inputs) and width != feature_width:
        wanted, given = (
            f"vectors of {n} features" if n else "images" for n in (feature_width, width)
        )
        raise UserError(f"This run's model takes {wanted}, not {given}.")


def columns_to_total_by(total_by: str | Sequence[str] | None) -> Sequence[str]:
    return total_by.split(",") if total_by and isinstance(total_by, str) else total_by or ()


def fingerprint_of(source: Source) -> str:
    """Identify an image by three samples of its file, at a cost that does not grow with it.

    Its first part is the same for all copies. That of a JPEG leaves out the metadata at the front.
    """
    try:
        path = file_of(source)
        with path.open("rb") if path else io.BytesIO(images.contents(source)) as file:
            size, samples = file.seek(0, os.SEEK_END), []
            for start in (0, size // 2, max(size - _SAMPLED_BYTES, 0)):
                file.seek(start)
                samples.append(file.read(_SAMPLED_BYTES))
    except OSError:
        return "unreadable"
    whole = short_hash(b"%d %b" % (size, b"".join(samples)))
    if samples[0].startswith(images.JPEG_START):
        return f"{short_hash(samples[-1][-size // 2 :])}-{whole}"
    return whole


def short_hash(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=12).hexdigest()


class _Glance(NamedTuple):
    """What a look at the ends of a file shows."""

    fingerprint: str = "unreadable"
    made_as: str | None = None
    """The kind of picture that its comment says dg-keras made."""
    side: int | None = None


def _glance(path: Path) -> list[Any]:
    with path.open("rb") as file:
        start = file.read(_SAMPLED_BYTES)
    comment, side = _OUR_COMMENT.search(start), None
    if not start.startswith(tiff.STARTS):
        with suppress(UserError):  # It is reported when it is predicted.
            side = max(images.upright_size(path))
    return [fingerprint_of(path), comment and comment[1].decode(), side]


class _Finder:
    """Gathers the images that are given, in their order, with what a glance at each shows."""

    def __init__(self, workers: Workers) -> None:
        self.named = DiskDict[Source]()
        self.fingerprints, self.sides = DiskDict[str](), DiskDict[int]()
        self._workers = workers

    def add_place(self, place: Path) -> None:
        if is_list(place):
            self._add_paths(listed_in(place))
        elif place.is_file():
            self._add_paths({place.name: place})
        elif place.is_dir():
            self._add_folder(place, "")
        else:
            raise UserError(f"No such image or folder: {place}")

    def add_list(self, items: list[Any]) -> bool:
        """Add a program's list, and tell whether each item is one image."""
        are_images = True
        for are_paths, run in groupby(enumerate(items), lambda pair: _is_path(pair[1])):
            paths = DiskDict[Path]()
            for at, item in run:
                if not are_paths:
                    self.named[str(at)] = encoded = _encoded(item)
                    self.fingerprints[str(at)] = fingerprint_of(encoded)
                elif is_list(path := Path(item).expanduser()):
                    self._join(paths, path)
                    are_images = False
                else:
                    paths[Path(item).as_posix()] = path
            are_images &= self._add_paths(paths)
        if are_images and len(self.named) < len(items):
            names = Counter(Path(item).as_posix() for item in items if _is_path(item))
            raise UserError(f"The image {names.most_common(1)[0][0]} is given twice.")
        return are_images

    def _join(self, paths: DiskDict[Path], text_file: Path) -> None:
        """Add a text file's paths. Lists in two folders may give one name to two files."""
        for name, path in listed_in(text_file).items():
            if (paths.get(name) or self.named.get(name, path)) != path:
                name = path.as_posix()
            paths[name] = path

    def _add_paths(self, paths: Mapping[str, Path]) -> bool:
        """Add files, and the images in folders. Tell whether all were files."""
        are_files = True
        for are_folders, run in groupby(paths.items(), lambda pair: pair[1].is_dir()):
            if are_folders:
                are_files = False
                for name, path in run:
                    self._add_folder(path, name)
                continue
            for name, path, glance in self._glanced(DiskDict(run)):
                if _made_as(path, glance) not in (None, "patch"):
                    raise UserError(
                        f"{path} is a picture that dg-keras drew. Give only the originals."
                    )
                self._add(name, path, glance)
        return are_files

    def _add_folder(self, folder: Path, called: str) -> None:
        """Add its images, but none that dg-keras made of others, unless it has only patches."""
        above = f"{called.rstrip('/')}/" if called not in ("", ".") else ""
        paths = DiskDict(
            (above + "/".join(path.parts[len(folder.parts) :]), path)
            for path in each_image_file(folder)
        )
        made: list[tuple[str, Path, _Glance]] = []
        for name, path, glance in self._glanced(paths):
            if _made_as(path, glance) is None:
                self._add(name, path, glance)
            else:
                made.append((name, path, glance))
        has_originals, ours = len(made) < len(paths), []
        for name, path, glance in made:
            if not has_originals and _made_as(path, glance) == "patch":
                self._add(name, path, glance)
            else:
                ours.append(path)
        if len(ours) == len(paths):
            but = " but those that dg-keras drew. Give the originals" if ours else ""
            raise UserError(f"{folder} holds no images{but}.")
        if ours:
            count = counted(len(ours), "picture")
            log.info("Leaving out %s that dg-keras made, such as %s.", count, ours[0])

    def _glanced(self, paths: Mapping[str, Path]) -> Iterator[tuple[str, Path, _Glance]]:
        found = remembered(_glance, paths, _Glance, self._workers, "Listing")
        for (name, path), each in zip(paths.items(), found.values(), strict=True):
            yield name, path, _Glance() if isinstance(each, UserError) else each

    def _add(self, name: str, path: Path, glance: _Glance) -> None:
        self.named[name], self.fingerprints[name] = path, glance.fingerprint
        if glance.side:
            self.sides[name] = glance.side


def _is_path(item: Any) -> bool:
    return isinstance(item, str | os.PathLike)


def _made_as(path: Path, glance: _Glance) -> str | None:
    """Tell the kind of a picture that dg-keras wrote, by its name or its comment."""
    if path.name.endswith(DRAWN_SUFFIX):
        return "drawing"
    return "patch" if _PATCH_PATH.search(path.as_posix()) else glance.made_as


def _is_one_picture(given: Any) -> bool:
    # Three axes are never a stack of grey images, which could not be told from bands.
    if hasattr(given, "shape") and np.asarray(given).dtype.kind not in "OU":
        return len(given.shape) <= 3
    return isinstance(given, bytes) or not isinstance(given, Iterable)


def _encoded(image: Any) -> bytes:
    """Encode a picture in memory, so that it takes the same path to the network as a file."""
    if isinstance(image, bytes):
        return image
    if isinstance(image, Image.Image) and image.mode not in ("I", "F"):
        picture = ImageOps.exif_transpose(image)
        return as_png(picture if picture.mode.startswith("I;16") else picture.convert("RGBA"))
    pixels = np.asarray(image)
    if advice := _advice_on(pixels):
        raise UserError(
            "An image is a path, or a uint8 array of (height, width, 3) with RGB values from "
            f"0 to 255; not a {type(image).__name__} of {pixels.dtype}, shaped {pixels.shape}. "
            f"{advice}"
        )
    return as_png(Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels))


def as_png(picture: Image.Image, compress_level: int = 0) -> bytes:
    png = io.BytesIO()
    picture.save(png, "PNG", compress_level=compress_level)
    return png.getvalue()


def _advice_on(pixels: np.ndarray) -> str | None:
    """Say how to make an image of an array that is not one."""
    if pixels.ndim not in (2, 3) or not pixels.size:
        return "Give several as a list, or stacked along a first axis."
    if pixels.ndim == 3 and pixels.shape[2] not in (1, 3, 4):
        return (
            "If its channels come first, use np.moveaxis(array, -3, -1). Of more bands, choose "
            "three. Give a stack of grey images as a list."
        )
    if pixels.dtype != np.uint8:
        return 'Scale its values to that range, and convert them with .astype("uint8").'
    if pixels.shape[2:] == (4,) and np.isin(pixels[..., 3], (0, 255)).mean() < 0.5:
        return "Its fourth channel does not look like transparency. Give array[..., :3]."
    return None
