"""Finding files: those under a folder, in one order on every machine, and a named image."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from PIL import Image

from dg_keras.data.io import images, limits
from dg_keras.errors import UserError

# A file so named is meant as an image, so one that does not open is reported, not passed over.
IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".heic", ".heif", ".hif", ".jfif", ".jpeg", ".jpg", ".png"}
    | {".pgm", ".ppm", ".tif", ".tiff", ".webp"}
)
_STRAY_FILES = frozenset({".ds_store", "thumbs.db", "desktop.ini"})
_STRAY_FOLDERS = frozenset({"__macosx", "@eadir", "$recycle.bin", "system volume information"})
_ELSEWHERE = re.compile(r"/|[A-Za-z]:/|\.\./|<[0-9a-f.]+>/")


def all_files(folder: Path) -> list[Path]:
    """List every file under `folder`, sorted, without the litter of operating systems.

    Links are followed, except back into a folder above. Hidden folders are left out.
    """
    return list(_each_file(folder))


def image_files(folder: Path) -> list[Path]:
    """List the files under `folder` that are images, or are named as such."""
    return list(each_image_file(folder))


def each_image_file(folder: Path) -> Iterator[Path]:
    """Yield the `image_files` as they are found."""
    return filter(is_image, _each_file(folder))


def files_in(folder: Path) -> list[Path]:
    """List the files directly in `folder`, by the rules of `all_files`."""
    return [folder / entry.name for entry in _entries(folder) if _is_file(entry)]


def folders_in(folder: Path) -> list[Path]:
    """List the folders directly in `folder`, by the rules of `all_files`."""
    return [folder / entry.name for entry in _entries(folder) if _is_folder(entry)]


def is_image(path: Path) -> bool:
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return True
    try:
        with Image.open(path, formats=images.FORMATS):
            return True
    except Image.DecompressionBombError:
        return True
    except (OSError, ValueError, SyntaxError):
        return False


def _each_file(folder: Path) -> Iterator[Path]:
    for count, (path, is_file) in enumerate(_walk(folder, ancestors=()), start=1):
        if count > limits.MAX_FOLDER_ENTRIES:
            raise UserError(f"{folder}: over the limit of {limits.MAX_FOLDER_ENTRIES:,} files.")
        if is_file:
            yield path


def _walk(folder: Path, ancestors: tuple[str, ...]) -> Iterator[tuple[Path, bool]]:
    real = os.path.realpath(folder)
    if any(Path(ancestor).is_relative_to(real) for ancestor in ancestors):
        return
    if len(ancestors) > limits.MAX_FOLDER_DEPTH:
        raise UserError(f"{folder}: nested past the limit of {limits.MAX_FOLDER_DEPTH} folders.")
    for entry in _entries(folder):
        yield folder / entry.name, _is_file(entry)
        if _is_folder(entry):
            yield from _walk(folder / entry.name, (*ancestors, real))


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return sorted(entries, key=lambda entry: entry.name)
    except OSError as error:
        raise UserError(f"{folder}: {error.strerror}.") from None


def _is_dangling(entry: os.DirEntry[str]) -> bool:
    return entry.is_symlink() and not os.path.exists(entry)  # noqa: PTH110


def _is_file(entry: os.DirEntry[str]) -> bool:
    name = entry.name.casefold()
    stray = name in _STRAY_FILES or name.startswith(("._", "~$"))
    # A dangling link counts, so that it is reported as a missing image.
    return not stray and (_is_dangling(entry) or entry.is_file())


def _is_folder(entry: os.DirEntry[str]) -> bool:
    name = entry.name.casefold()
    stray = name in _STRAY_FOLDERS or name.startswith(".")
    return not stray and not _is_dangling(entry) and entry.is_dir()


class ImageFinder:
    """Finds the files that an annotation names under `roots`, listing each folder only once.

    The `further` folders are searched last, and never named as a missing image's place.
    """

    def __init__(self, roots: Sequence[Path], further: Sequence[Path] = ()) -> None:
        self._roots = list(dict.fromkeys([*roots, *further]))
        self._fallback = next((root for root in reversed(roots) if root.is_dir()), roots[0])
        self._listings: dict[str, dict[str, list[str]]] = {}
        self._moved: dict[Path, str] = {}

    def find(self, name: str) -> Path:
        """Give an image's file, or where it should be; the checks report its absence.

        The name may lack its extension or differ in case, and may lead to where the image
        once lay. One that fits several files is a `UserError`.
        """
        if "\0" in name:
            raise UserError(f"the image name {name!r} holds a null character")
        if found := self._under_roots(name):
            return found
        parts = [part for part in name.split("/") if part]
        for start in range(1, len(parts)):
            # A relative path may have been written from above the data set's folder.
            if _ELSEWHERE.match(name) or any(root.name == parts[start - 1] for root in self._roots):
                found = self._under_roots("/".join(parts[start:]))
                # Two different paths that end alike are not the same image.
                if found and self._moved.setdefault(found, name) == name:
                    return found
        inside = name.startswith(f"{self._fallback.name}/")
        return (self._roots[0] if inside else self._fallback) / name

    def _under_roots(self, name: str) -> Path | None:
        parent, slash, file = name.rpartition("/")
        for root in self._roots:
            folder = os.path.normpath(os.path.join(root, parent + slash))  # noqa: PTH118
            if folder not in self._listings:
                self._listings[folder] = _files_by_name(folder)
            matches = self._listings[folder].get(_folded(file), [])
            if file in matches:
                return Path(folder, file)
            if len(matches) > 1:
                raise UserError(f"{name!r} could be {' or '.join(matches)}; give the full name")
            if matches:
                return Path(folder, matches[0])
        return None


def _files_by_name(folder: str) -> dict[str, list[str]]:
    """List a folder's files under their folded names, and images under their stems too."""
    listing = defaultdict(list)
    with suppress(OSError):
        for file in sorted(entry.name for entry in os.scandir(folder) if not entry.is_dir()):
            listing[_folded(file)].append(file)
            stem, dot, suffix = file.rpartition(".")
            if dot + suffix.lower() in IMAGE_SUFFIXES:
                listing[_folded(stem)].append(file)
    return listing


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
