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

from dg_keras import outputs
from dg_keras.data.dataset import file_of
from dg_keras.data.io import images
from dg_keras.data.prediction import Prediction
from dg_keras.errors import UserError, counted
from dg_keras.files import atomic, write_text
from dg_keras.pages.drawing import DRAWN_MARK, DRAWN_SUFFIX, Overlay, shown
from dg_keras.pages.rendering import templates_beside

log = logging.getLogger(__name__)
PER_PAGE = 100
SMALL_SIDE = 400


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


def require_room(folder: Path, names: Sequence[str], made_from: Sequence[str]) -> None:
    """Refuse a folder in which a page or a picture would replace anything but an earlier one."""
    outputs.require_replaceable(_files(folder, names), made_from=made_from)


@contextmanager
def new_gallery(
    folder: Path, names: Sequence[str], made_from: Sequence[str], title: str, note: str
) -> Iterator["Gallery"]:
    """A gallery for pictures of these names. `made_from` is as `outputs.claimed` takes it."""
    gallery = Gallery(folder, len(names), title, note)
    with outputs.claimed(_files(folder, names), made_from=made_from):
        yield gallery
        gallery.finish()


class Gallery:
    """Takes `image_count` images in the order to show them."""

    def __init__(self, folder: Path, image_count: int, title: str, note: str) -> None:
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
                staged, quality=90, subsampling=0, comment=DRAWN_MARK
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
        while outputs.is_ours(stale := page_path(self._folder, number)):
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
    folder: Path,
    named: Mapping[str, images.Source],
    classes: Sequence[str],
    threshold: float,
    made_from: Sequence[str] = (),
) -> Iterator[Callable[[str, Prediction | UserError], None]]:
    """A function that draws each named image's prediction, or shows why it has none."""

    def draw(name: str, attempt: Prediction | UserError) -> None:
        if isinstance(attempt, UserError):
            gallery.add_without_picture(
                name, "Could not be read", [fault_of(name, named[name], attempt)]
            )
        else:
            overlay = Overlay(shown(attempt, threshold), names_classes=len(classes) > 1)
            gallery.add(name, named[name], overlay)

    note = "Choose one to see it at full size."
    with new_gallery(folder, list(named), made_from, "Predictions", note) as gallery:
        yield draw


def fault_of(name: str, source: images.Source, error: UserError) -> str:
    """A message names a file by its path, which a page that is passed on must not show."""
    return str(error).replace(str(file), name) if (file := file_of(source)) else str(error)


def _page_count(image_count: int) -> int:
    return max(1, math.ceil(image_count / PER_PAGE))


def _files(folder: Path, names: Sequence[str]) -> list[Path]:
    pages = [page_path(folder, number + 1) for number in range(_page_count(len(names)))]
    return [*pages, *(_drawn_path(folder, name) for name in names)]


def _drawn_path(folder: Path, name: str) -> Path:
    """The suffix is added, so that no original is lost and no two names meet."""
    return path_inside(folder, name + DRAWN_SUFFIX)


def path_inside(folder: Path, name: str) -> Path:
    """Where an image of this name goes. No part of the name may lead out of `folder`."""
    parts = [part for part in re.split(r"[/\\]", name) if part not in ("", ".")]
    return folder.joinpath(*(re.sub(r"^[. ]+$|(?<=^.):", "__", part) for part in parts))
