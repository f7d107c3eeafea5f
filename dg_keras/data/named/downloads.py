"""Fetching a named data set: resumable, checksummed, atomic, and safe for two processes."""

import hashlib
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from dg_keras import files
from dg_keras.data.io import walking
from dg_keras.errors import UserError


@dataclass(frozen=True)
class RemoteFile:
    url: str
    size: int
    algorithm: str
    checksum: str

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    def matches(self, path: Path) -> bool:
        if path.stat().st_size != self.size:
            return False
        with path.open("rb") as file:
            digest = hashlib.file_digest(
                file, lambda: hashlib.new(self.algorithm, usedforsecurity=False)
            )
        return digest.hexdigest() == self.checksum

    def fetch(self, folder: Path) -> Path:
        from dg_keras.data.named.transfer import complete  # Importing `requests` is slow.

        complete(folder / self.name, self.url, self.size)
        return folder / self.name


@dataclass(frozen=True)
class HubFile(RemoteFile):
    """Of a data set on Hugging Face, whose library knows the user's mirror, token and cache."""

    def fetch(self, folder: Path) -> Path:
        import huggingface_hub

        repository, _, place = self.url.partition("/datasets/")[2].partition("/resolve/")
        revision, _, name = place.partition("/")
        cached = huggingface_hub.try_to_load_from_cache(
            repository, name, repo_type="dataset", revision=revision
        )
        if isinstance(cached, str) and self.matches(Path(cached)):
            return Path(cached)
        try:
            return Path(
                huggingface_hub.hf_hub_download(
                    repository, name, repo_type="dataset", revision=revision, local_dir=folder
                )
            )
        except Exception as error:  # Its own, its HTTP library's, or its Rust extension's.
            if huggingface_hub.constants.HF_HUB_OFFLINE:
                raise UserError("HF_HUB_OFFLINE is set, so it was not downloaded.") from None
            reason = " ".join(str(error.__cause__ or error).split()) or type(error).__name__
            raise UserError(
                f"downloading from {huggingface_hub.constants.ENDPOINT} failed ({reason})."
            ) from None


def is_installed(folder: Path) -> bool:
    return folder.is_dir() and bool(walking.folders_in(folder) or walking.files_in(folder))


def install(
    remote: RemoteFile, folder: Path, unpack: Callable[[Path, Path], None], by_hand: str
) -> None:
    """Make `folder` by `unpack(archive, into)`. On failure, `by_hand` says what to put where.

    An archive that the user has put beside `folder` is used, and kept, in place of a download.
    """
    from filelock import FileLock

    work = folder.with_name(f".{folder.name}.download")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with files.writing(folder), FileLock(folder.with_name(f".{folder.name}.lock")):
            if is_installed(folder):  # By another process, while this one waited.
                return
            work.mkdir(exist_ok=True)
            archive = folder.with_name(remote.name)
            if not archive.is_file():
                archive = _download(remote, work)
            elif not remote.matches(archive):
                raise UserError(f"{archive} has the wrong checksum; delete it.")
            print(f"Unpacking into {folder}", file=sys.stderr)
            with files.atomic(work / folder.name) as unpacked:
                unpacked.mkdir()
                unpack(archive, unpacked)
            (work / folder.name).replace(folder)
            shutil.rmtree(work)
    except (OSError, UserError) as error:
        raise UserError(f"Could not get {folder.name}: {error} {by_hand}") from None


def _download(remote: RemoteFile, work: Path) -> Path:
    print(f"Downloading {remote.url} ({remote.size / 1e6:,.0f} MB)", file=sys.stderr)
    with files.writing(work):
        path = remote.fetch(work)
    if not remote.matches(path):
        path.unlink()
        raise UserError(f"the file from {remote.url} has the wrong checksum, and was deleted.")
    return path
