"""Drawn copies of images, and the pages that show them. Needs no TensorFlow.

A page holds small pictures of its own and links to the drawn ones. It is written as soon as it is
full, so neither this process nor a browser ever holds more than one.
"""

import base64
import io
import logging
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from dg_keras.data.io import images, text_files
from dg_keras.data.model_output import Prediction
from dg_keras.errors import UserError, counted
from dg_keras.files import atomic, write_text
from dg_keras.inference.given_images import DRAWN_SUFFIX
from dg_keras.tasks.drawing import Overlay, shown
from dg_keras.templates import templates_beside

log = logging.getLogger(__name__)
PER_PAGE = 100
SMALL_SIDE = 400
_OUR_MARK = '<meta name="generator" content="dg_keras gallery">'


@dataclass(frozen=True)
class _Card:
    name: str
    headline: str
    details: Sequence[str]
    is_fault: bool
    address: str = ""
    """A `data:` address, which holds the small picture itself."""
    link: str = ""


def page_path(folder: Path, number: int = 1) -> Path:
    return folder / ("gallery.html" if number == 1 else f"gallery-{number}.html")


def require_room(folder: Path, image_count: int) -> None:
    """Refuse a folder in which a page would replace anything but an earlier gallery."""
    if blocker := next((p for p in (folder, *folder.parents) if p.is_file()), None):
        raise UserError(f"--draw takes a folder, but {blocker} is a file.")
    for number in range(1, _page_count(image_count) + 1):
        if (page := page_path(folder, number)).exists() and not _is_ours(page):
            raise UserError(f"Will not overwrite {page}, which is no gallery. Draw elsewhere.")


class Gallery:
    """Takes `image_count` images in the order to show them, and then a call of `finish`."""

    def __init__(self, folder: Path, image_count: int, title: str, note: str) -> None:
        require_room(folder, image_count)
        self._folder, self._pages = folder, _page_count(image_count)
        self._words = {"title": title, "note": f"{counted(image_count, 'image')}. {note}"}
        self._cards: list[_Card] = []
        self._written = 0
        self._template = templates_beside(__file__).get_template("gallery.html")

    def add(
        self,
        name: str,
        source: images.Source,
        overlay: Overlay,
        details: Sequence[str] = (),
        *,
        is_wrong: bool = False,
        saved_as: str | None = None,
    ) -> None:
        picture, target = images.picture(source), _drawn_path(self._folder, saved_as or name)
        width = images.upright_size(source)[0]  # A mosaic's picture is reduced.
        # With no subsampling, thin lines keep their colour.
        with atomic(target) as staged:
            overlay.on(picture, picture.width / width, words=picture.width == width).save(
                staged, quality=90, subsampling=0
            )
        small = io.BytesIO()
        picture.thumbnail((SMALL_SIDE, SMALL_SIDE))
        drawn = overlay.on(picture, picture.width / width, words=False)
        drawn.save(small, "JPEG", quality=75, subsampling=0)
        address = f"data:image/jpeg;base64,{base64.b64encode(small.getvalue()).decode()}"
        link = quote(os.fsencode(target.relative_to(self._folder).as_posix()))
        details = [overlay.by_class, *details]
        self._show(_Card(name, overlay.headline, details, is_wrong, address, link))

    def add_without_picture(self, name: str, headline: str, details: Sequence[str]) -> None:
        self._show(_Card(name, headline, details, is_fault=True))

    def finish(self) -> None:
        if self._written < self._pages:
            self._write_page()
        number = self._written + 1
        while _is_ours(stale := page_path(self._folder, number)):
            stale.unlink()
            number += 1
        log.info("Wrote the gallery to %s", page_path(self._folder))

    def _show(self, card: _Card) -> None:
        self._cards.append(card)
        if len(self._cards) == PER_PAGE:
            self._write_page()

    def _write_page(self) -> None:
        self._written = number = self._written + 1
        steps = (0, 1, 2, 10, 100)
        near = {1, self._pages, *(number + way * step for step in steps for way in (-1, 1))}
        links = {n: page_path(self._folder, n).name for n in sorted(near) if 0 < n <= self._pages}
        page = self._template.render(cards=self._cards, number=number, links=links, **self._words)
        # A file's name need not be valid text.
        write_text(page_path(self._folder, number), page.encode(errors="backslashreplace").decode())
        self._cards = []


@contextmanager
def gallery_of_predictions(
    folder: Path, named: Mapping[str, images.Source], classes: Sequence[str], threshold: float
) -> Iterator[Callable[[str, Prediction | UserError], None]]:
    """A function that draws each named image's prediction, or shows why it has none."""
    gallery = Gallery(folder, len(named), "Predictions", "Choose one to see it at full size.")

    def draw(name: str, attempt: Prediction | UserError) -> None:
        if isinstance(attempt, UserError):
            gallery.add_without_picture(name, "Could not be read", [str(attempt)])
        else:
            overlay = Overlay(shown(attempt, threshold), names_classes=len(classes) > 1)
            gallery.add(name, named[name], overlay)

    yield draw
    gallery.finish()


def _page_count(image_count: int) -> int:
    return max(1, math.ceil(image_count / PER_PAGE))


def _is_ours(page: Path) -> bool:
    return _OUR_MARK in text_files.peek_text(page)


def _drawn_path(folder: Path, name: str) -> Path:
    """The suffix is added, so that no original is lost and no two names meet."""
    return path_inside(folder, name + DRAWN_SUFFIX)


def path_inside(folder: Path, name: str) -> Path:
    """Where an image of this name goes. No part of the name may lead out of `folder`."""
    parts = [part for part in re.split(r"[/\\]", name) if part not in ("", ".")]
    return folder.joinpath(*(re.sub(r"^[. ]+$|(?<=^.):", "__", part) for part in parts))
