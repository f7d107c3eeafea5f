"""Get a named data set: download it safely, or find the user's copy and check that it is whole."""

import hashlib
import re
import shutil
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING

from tqdm import tqdm

from dg_keras import files
from dg_keras.data.dataset import Problem
from dg_keras.data.io import walking
from dg_keras.errors import UserError

if TYPE_CHECKING:
    from requests import Response

PAUSES = (0.5, 1, 2, 4, 8)
"""Seconds before each further try, counted afresh whenever more of the file has come."""
MOST_TRIES = 200
LONGEST_PAUSE = 120
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_CHUNK_BYTES = 1 << 16
_WAITS = (10, 60)  # Seconds to connect, and between chunks.
_NOT_THE_FILE = "the reply was not the file, but perhaps a sign-in or error page"


@dataclass(frozen=True)
class RemoteFile:
    """A file on a web server. What has arrived of it is kept, whatever the server does next."""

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
        digest = hashlib.new(self.algorithm, usedforsecurity=False)
        with path.open("rb") as file:
            return hashlib.file_digest(file, lambda: digest).hexdigest() == self.checksum

    def fetch(self, folder: Path) -> Path:
        """Download into `folder` what it lacks of the file.

        urllib3's retries do not resume a body, and huggingface_hub's `http_get` empties the file
        when a sign-in page comes in its place.
        """
        import requests  # These are slow to import.
        import urllib3

        path = folder / self.name
        path.touch()
        tries, pauses = 0, iter(PAUSES)
        while (start := path.stat().st_size) < self.size:
            tries += 1
            reason, asked = "the connection was closed", 0.0
            headers = {"Range": f"bytes={start}-", "Accept-Encoding": "identity"}
            try:
                with requests.get(self.url, headers=headers, stream=True, timeout=_WAITS) as reply:
                    if reply.ok:
                        self._append(reply, path, start)
                    elif reply.status_code in _PASSING_STATUSES:
                        reason = f"HTTP {reply.status_code}"
                        with suppress(KeyError, urllib3.exceptions.InvalidHeader):
                            asked = urllib3.Retry().parse_retry_after(reply.headers["Retry-After"])
                    else:
                        raise self._failure(f"HTTP {reply.status_code}")
            except requests.RequestException as error:
                reason = type(error).__name__
            if path.stat().st_size >= self.size:
                break
            if path.stat().st_size > start:
                pauses = iter(PAUSES)
            if asked > LONGEST_PAUSE:
                raise self._failure(f"{reason}; the server asks for a wait of {asked:,.0f} s")
            if (pause := next(pauses, None)) is None or tries == MOST_TRIES:
                raise self._failure(f"{reason}, after {tries} tries")
            print(f"Interrupted ({reason}). Going on in {max(pause, asked):g} s.", file=sys.stderr)
            time.sleep(max(pause, asked))
        return path

    def _append(self, reply: "Response", path: Path, start: int) -> None:
        resumes, headers = reply.status_code == HTTPStatus.PARTIAL_CONTENT, reply.headers
        if resumes:
            fits = headers.get("Content-Range", f"bytes {start}-").startswith(f"bytes {start}-")
        else:
            fits = headers.get("Content-Length", str(self.size)) == str(self.size)
        if not fits or "html" in headers.get("Content-Type", ""):
            raise self._failure(_NOT_THE_FILE)
        bar = tqdm(
            total=self.size, initial=start, unit="B", unit_scale=True, disable=None, leave=False
        )
        with bar, path.open("rb+") as file:
            # A server that cannot resume sends again what is here, which shows that it is the file.
            file.seek(start if resumes else 0)
            for chunk in reply.iter_content(_CHUNK_BYTES):
                if file.tell() == 0 and chunk.lstrip().startswith(b"<"):
                    raise self._failure(_NOT_THE_FILE)
                known = file.read(len(chunk))
                if not chunk.startswith(known):
                    raise UserError(f"{self.url} does not begin as {path} does. Delete that file.")
                bar.update(file.write(chunk[len(known) :]))
                if file.tell() > self.size:
                    return

    def _failure(self, why: str) -> UserError:
        return UserError(f"downloading {self.url} failed ({why}). The same command will resume it.")


@dataclass(frozen=True)
class HubFile(RemoteFile):
    """A file of a data set on Hugging Face, whose library knows the user's mirror and token."""

    def fetch(self, folder: Path) -> Path:
        import huggingface_hub as hub

        repo, _, place = self.url.partition("/datasets/")[2].partition("/resolve/")
        revision, _, name = place.partition("/")
        cached = hub.try_to_load_from_cache(repo, name, repo_type="dataset", revision=revision)
        if isinstance(cached, str) and self.matches(Path(cached)):
            return Path(cached)
        try:
            file = hub.hf_hub_download(
                repo, name, repo_type="dataset", revision=revision, local_dir=folder
            )
        except Exception as error:  # Its own, its HTTP library's, or its Rust extension's.
            if hub.constants.HF_HUB_OFFLINE:
                raise UserError("HF_HUB_OFFLINE is set, so it was not downloaded.") from None
            why = " ".join(str(error.__cause__ or error).split()) or type(error).__name__
            raise UserError(f"downloading from {hub.constants.ENDPOINT} failed ({why}).") from None
        return Path(file)


def is_installed(folder: Path) -> bool:
    return folder.is_dir() and bool(walking.folders_in(folder) or walking.files_in(folder))


def install(
    remote: RemoteFile, folder: Path, unpack: Callable[..., None], download: bool, contents: str
) -> None:
    """Fill a data set's folder by `unpack(archive, folder)`. Two processes may ask at once.

    An archive that the user has put beside the folder is used, and kept. `contents` tells the user
    what to put in the folder if this fails.
    """
    by_hand = (
        f"Put {contents} in {folder}, or {remote.name} from {remote.url} in {folder.parent}, "
        "or name another --data_dir."
    )
    if is_installed(folder):
        return
    if not download:
        raise UserError(f"{folder} is missing, and downloading is turned off. {by_hand}")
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
                print(f"Downloading {remote.url} ({remote.size / 1e6:,.0f} MB)", file=sys.stderr)
                with files.writing(work):
                    archive = remote.fetch(work)
                if not remote.matches(archive):
                    archive.unlink()
                    raise UserError("the download has the wrong checksum, and was deleted.")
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


def plain_name(name: str) -> str:
    """Make `Real World`, `real_world` and `RealWorld` alike."""
    return re.sub(r"[\W_]", "", name.casefold())


def find_copy(data_dir: Path, names: list[str], holds_it: Callable, missing: str) -> Path:
    """Find a folder of one of these names, or `data_dir` itself. Unpacking may have doubled it."""
    wanted = set(map(plain_name, names))

    def within(folder: Path) -> list[Path]:
        return [each for each in walking.folders_in(folder) if plain_name(each.name) in wanted]

    if data_dir.is_dir():
        named = within(data_dir)
        places = [*named, *(inner for folder in named for inner in within(folder)), data_dir]
        if found := next(filter(holds_it, places), None):
            return found
    raise UserError(f"{missing} Give its folder, or the one above, as --data_dir.")


def count_warnings(
    folder: Path, title: str, found: Iterable[str], usual: Mapping[str, int], hint: str = ""
) -> list[Problem]:
    """Warn unless each domain or split has its `usual` count. `found` holds each image's."""
    counts = Counter(found)
    differences = [
        f"{name} has {counts[name]:,}, {abs(counts[name] - count):,} "
        f"{'fewer' if counts[name] < count else 'more'} than {count:,}"
        for name, count in usual.items()
        if counts[name] != count
    ]
    message = (
        f"its images are not the usual ones of {title}, so scores may not be comparable with "
        f"published ones: {'; '.join(differences)}. {hint}"
    )
    return [Problem("warning", str(folder), message.rstrip(". "))] if differences else []
