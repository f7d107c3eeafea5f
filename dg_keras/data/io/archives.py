"""A data set in a zip file: unpacked once, into the cache folder."""

import hashlib
import shutil
import sys
import zipfile
import zlib
from pathlib import Path, PureWindowsPath

from tqdm import tqdm

from dg_keras import files
from dg_keras.data.io import layout, limits, walking
from dg_keras.errors import UserError

_ENCRYPTED = 0x1  # A flag of a zip's member.


def is_archive(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() == ".zip"


def unpacked(archive: Path) -> Path:
    """Unpack a zip into the cache, and give its folder. A copy of the zip has the same one."""
    from filelock import FileLock

    cache = files.cache_dir().absolute() / "unpacked"
    try:
        with zipfile.ZipFile(archive) as content:  # Its own checksums spare reading a large zip.
            listed = sorted((m.filename, m.file_size, m.CRC) for m in content.infolist())
        folder = cache / hashlib.sha256(ascii(listed).encode()).hexdigest()[:20]
        if not folder.is_dir():
            cache.mkdir(parents=True, exist_ok=True)
            with files.writing(folder), FileLock(cache / ".lock"):
                if not folder.is_dir():  # Another process may have been first.
                    print(f"Unpacking {archive.name} into {folder}", file=sys.stderr)
                    with files.atomic(folder) as target:
                        target.mkdir()
                        unpack_zip(archive, target)
    except zipfile.BadZipFile as error:
        raise UserError(f"{archive} is not a sound zip file ({error}).") from None
    except (OSError, UserError, NotImplementedError, UnicodeError) as error:
        raise UserError(f"Could not unpack {archive}: {error}") from None
    return folder


def without_wrapper(folder: Path) -> Path:
    """Step into the single folder that a zip holds when a folder was zipped, not its contents."""
    inner = walking.folders_in(folder)
    wrapped = len(inner) == 1 and not walking.files_in(folder)
    return inner[0] if wrapped and layout.own_folders([inner[0].name]) else folder


def path_inside(folder: Path, name: str) -> Path:
    """Say where an archive's member goes. A name that would leave `folder` is refused."""
    member = PureWindowsPath(name)  # Knows both kinds of slash, and drives.
    parts = [PureWindowsPath(part) for part in member.parts]
    # Windows starts afresh at a drive in any part, and drops dots and spaces at a part's end.
    if not parts or any(part.anchor or not part.name.strip(". ") for part in parts):
        raise UserError(f"the archive's member {name!r} would lie outside its folder.")
    is_special = ":" in name or any(part.is_reserved() for part in parts)  # A stream or a device.
    if is_special and isinstance(folder, PureWindowsPath):
        raise UserError(f"Windows allows no file named {name!r}. Rename it in the archive.")
    return folder.joinpath(*member.parts)


def unpack_zip(archive: Path, folder: Path) -> None:
    """Write a zip's files, never links, dropping a top folder that is named as `folder` is."""
    try:
        with _opened_zip(archive) as content:
            for name, member in tqdm(_members(content).items(), disable=None, leave=False):
                target = path_inside(folder, name.removeprefix(f"{folder.name}/"))
                target.parent.mkdir(parents=True, exist_ok=True)
                with content.open(member) as source, target.open("wb") as file:
                    shutil.copyfileobj(source, file)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise UserError(f"{archive} is not a sound zip file ({error}).") from None


def _opened_zip(archive: Path) -> zipfile.ZipFile:
    try:  # macOS writes UTF-8 without saying so.
        return zipfile.ZipFile(archive, metadata_encoding="utf-8")
    except UnicodeDecodeError:  # Windows writes the format's own encoding.
        return zipfile.ZipFile(archive)


def _members(content: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    """List a zip's files by name, and refuse a zip that is past the limits."""
    listed = [member for member in content.infolist() if not member.filename.endswith(("/", "\\"))]
    if sum(member.file_size for member in listed) > limits.MAX_UNPACKED_BYTES:
        raise UserError(f"it unpacks to over {limits.MAX_UNPACKED_BYTES:,} bytes.")
    if len(listed) > limits.MAX_FOLDER_ENTRIES:
        raise UserError(f"it holds over {limits.MAX_FOLDER_ENTRIES:,} files.")
    members: dict[str, zipfile.ZipInfo] = {}
    for member in listed:
        if member.flag_bits & _ENCRYPTED:
            raise UserError("it needs a password. Unpack it yourself, and give the folder.")
        name = member.filename
        if members.setdefault(name.replace("\\", "/"), member).CRC != member.CRC:
            raise UserError(f"it holds two different files named {name!r}.")
    return members
