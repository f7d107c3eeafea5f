"""Bringing a large file over HTTP. What has arrived is kept, whatever the server does next."""

import sys
import time
from http import HTTPStatus
from pathlib import Path

import requests
from tqdm import tqdm
from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from dg_keras.errors import UserError

PAUSES = (0.5, 1, 2, 4, 8)
"""Seconds before each further try, counted afresh whenever more of the file has come."""
MOST_TRIES = 200
LONGEST_PAUSE = 120
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_CHUNK_BYTES = 1 << 16
_TIMEOUT_SECONDS = (10, 60)  # To connect, and between chunks.


def complete(path: Path, url: str, size: int) -> None:
    """Add to `path` what it lacks of the `size` bytes at `url`."""
    path.touch()
    tries, pauses = 0, iter(PAUSES)
    while (before := path.stat().st_size) < size:
        reason, asked, tries = "the connection was closed", 0.0, tries + 1
        try:
            _append_rest(path, url, size)
        except requests.HTTPError as error:
            reason, asked = f"HTTP {error.response.status_code}", _pause_asked(error.response)
            if error.response.status_code not in _PASSING_STATUSES:
                raise _failure(url, reason) from None
        except requests.RequestException as error:
            reason = type(error).__name__
        if path.stat().st_size >= size:
            return
        if path.stat().st_size > before:
            pauses = iter(PAUSES)
        pause = next(pauses, None)
        if asked > LONGEST_PAUSE:
            raise _failure(url, f"{reason}; the server asks for a wait of {asked:,.0f} s")
        if pause is None or tries == MOST_TRIES:
            raise _failure(url, f"{reason}, after {tries} tries")
        print(f"Interrupted ({reason}). Going on in {max(pause, asked):g} s.", file=sys.stderr)
        time.sleep(max(pause, asked))


def _append_rest(path: Path, url: str, size: int) -> None:
    start = path.stat().st_size
    headers = {"Range": f"bytes={start}-", "Accept-Encoding": "identity"}
    with (
        requests.get(url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS) as reply,
        path.open("rb+") as file,
        tqdm(
            total=size, initial=start, unit="B", unit_scale=True, disable=None, leave=False
        ) as bar,
    ):
        reply.raise_for_status()
        if not _is_the_file(reply, start, size):
            raise _not_the_file(url)
        # A server that cannot resume sends again what is here, which shows that it is the file.
        file.seek(start if reply.status_code == HTTPStatus.PARTIAL_CONTENT else 0)
        for chunk in reply.iter_content(_CHUNK_BYTES):
            is_page = file.tell() == 0 and chunk.lstrip().startswith(b"<")
            known = file.read(len(chunk))
            if is_page or not chunk.startswith(known):
                raise _not_the_file(url, path if known and not is_page else None)
            bar.update(file.write(chunk[len(known) :]))
            if file.tell() > size:
                return


def _is_the_file(reply: requests.Response, start: int, size: int) -> bool:
    if "html" in reply.headers.get("Content-Type", ""):
        return False
    if reply.status_code == HTTPStatus.PARTIAL_CONTENT:
        return reply.headers.get("Content-Range", f"bytes {start}-").startswith(f"bytes {start}-")
    return reply.headers.get("Content-Length", str(size)) == str(size)


def _pause_asked(reply: requests.Response) -> float:
    try:
        return Retry().parse_retry_after(reply.headers.get("Retry-After", "0"))
    except InvalidHeader:
        return 0


def _not_the_file(url: str, differing: Path | None = None) -> UserError:
    if differing:
        return UserError(f"{url} does not begin as {differing} does. Delete that to start afresh.")
    return _failure(url, "the reply was not the file, but perhaps a sign-in or error page")


def _failure(url: str, reason: str) -> UserError:
    return UserError(f"downloading {url} failed ({reason}). The same command will resume it.")
