"""What sets Label Studio's COCO and YOLO exports apart from those of other tools."""

import json
import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from dg_keras.data.domains import originals
from dg_keras.data.io import layout, text_files
from dg_keras.data.io.walking import ImageFinder
from dg_keras.errors import UserError

_UPLOAD = re.compile(r"(?:^|/)(?:data|media)/upload/(?:\d+/)?([^/]+)$")
_LOCAL_FILE = re.compile(r"/data/local-files/?\?d=(.+)")
_URL = re.compile(r"^[a-z][a-z0-9-]+://[^/]*/([^?]+)")


def wrote(coco: dict[str, Any]) -> bool:
    info = coco.get("info")
    return isinstance(info, dict) and info.get("contributor") == "Label Studio"


def is_notes_file(file: Path) -> bool:
    """It lists a YOLO export's classes, as COCO would."""
    if file.name.casefold() != "notes.json":
        return False
    start = text_files.peek_text(file)
    return '"categories"' in start and '"images"' not in start


def noted_classes(file: Path) -> dict[int, str]:
    try:
        categories = json.loads(text_files.read_text(file))["categories"]
        return {int(category["id"]): str(category["name"]).strip() for category in categories}
    except (ValueError, LookupError, TypeError, RecursionError, OverflowError):
        raise UserError(f"{file}: 'categories' must give each class's id and name.") from None


class Images:
    """Finds the images of a COCO export, whose `file_name` is often a place on the server."""

    def __init__(self, finder: ImageFinder, folder: Path) -> None:
        self._finder = finder
        self._claims: dict[Path, str] = {}
        self._downloaded: dict[str, list[str]] = {}
        for file in sorted(os.listdir(folder)) if folder.is_dir() else []:  # noqa: PTH208
            if file[8:10] == "__":
                self._downloaded.setdefault(layout.image_name(file[10:]), []).append(file)

    def locate(self, written: str) -> tuple[str, Path]:
        """A name that is the same on any machine, and the image's file or where it should be."""
        name = written
        if match := _UPLOAD.search(written):
            name = f"images/{layout.image_name(unquote(match[1]))}"
        elif match := _LOCAL_FILE.search(written) or _URL.search(written):
            name = layout.image_name(unquote(match[1])).lstrip("/")
        file = name.rpartition("/")[2]
        downloads = self._downloaded.get(file, [])
        # Many exports hold no images, so their owners add their own, which have no prefix.
        own = originals.before_label_studio(file, certain=True)
        for candidate in (name, written, *downloads[: len(downloads) == 1], file, own):
            found = self._finder.find(candidate)
            if os.path.exists(found):  # noqa: PTH110
                if (other := self._claims.setdefault(found, name)) != name:
                    raise UserError(f"{found} could be the image of {other} or of {name}")
                return name, found
        return name, self._finder.find(name)
