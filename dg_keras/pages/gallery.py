"""The one gallery: cards of drawn images, and pages of them. Needs no TensorFlow.

`predict --draw` and `evaluate --draw` write whole pages. A report shows a few of the same cards.
"""

import json
import logging
import math
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, NamedTuple
from urllib.parse import quote

from PIL import Image

from dg_keras import outputs
from dg_keras.data.dataset import Example, file_of
from dg_keras.data.io import images
from dg_keras.data.io.images import Source
from dg_keras.data.prediction import Prediction
from dg_keras.errors import UserError, counted
from dg_keras.files import atomic, write_text
from dg_keras.pages.drawing import DRAWN_MARK, DRAWN_SUFFIX, Overlay, shown
from dg_keras.pages.rendering import data_url, rendered

log = logging.getLogger(__name__)
PER_PAGE = 100
SMALL_SIDE = 400
AS_ADDED, BY_COUNT = "gallery", "gallery-by-count"  # The stems of the two series of pages.


class Card(NamedTuple):
    """One image in a gallery, as `templates/cards.html` shows it."""

    name: str
    headline: str
    details: Sequence[str]
    is_fault: bool = False
    address: str = ""
    """A `data:` address that holds its small picture, if it has one."""
    link: str = ""
    objects: int | None = None
    """How many a detector counted in it."""


def card_of(name: str, source: Source, overlay: Overlay, details: Sequence[str], side: int) -> Card:
    """Draw a small copy of an image, whose longer side is at most `side`."""
    picture = images.picture(source, side)
    return _card(name, picture, images.upright_size(source)[0], overlay, details)


def _card(
    name: str, small: Image.Image, width: int, overlay: Overlay, details: Sequence[str]
) -> Card:
    drawn = overlay.on(small, small.width / width, words=False)
    address = data_url(drawn, quality=75, subsampling=0)  # So that thin lines keep their colour.
    lines = [overlay.by_class, *details]
    return Card(name, overlay.headline, lines, address=address, objects=overlay.count)


class Comparison(NamedTuple):
    example: Example
    overlay: Overlay
    rank: tuple[float, float]
    """Its place in a gallery of mistakes, which is lowest for the worst."""
    detail: str
    is_wrong: bool


def compare(example: Example, answer: Prediction, value: float, names_classes: bool) -> Comparison:
    """Set an answer beside the truth. `value` is its score, from 0 to 1."""
    if example.label is not None:
        score = float(answer.scores[0]) if answer.labels else 0.0
        overlay = Overlay(answer, true_label=example.label)
        return Comparison(example, overlay, (value, score if value else -score), "", not value)
    truth = example.as_boxes(0)
    overlay = Overlay(answer, truth, names_classes=names_classes)
    rank = value, -max(len(truth), len(answer.labels))
    return Comparison(example, overlay, rank, f"{value:.0%} match", is_wrong=value < 0.5)


class Gallery:
    """Writes a drawn copy of each image, and pages of cards that link to them.

    A page is written as soon as it is full, so neither this process nor a browser holds two. A
    detector's cards get further pages in the order of their counts, and wait for those in `spool`.
    """

    def __init__(
        self, folder: Path, image_count: int, title: str, note: str, order: str, spool: IO[bytes]
    ) -> None:
        self._folder, self._pages, self._written = folder, _page_count(image_count), 0
        self._title, self._note = title, f"{counted(image_count, 'image')}. {note}"
        self._cards: list[Card] = []
        self._order, self._spool, self._has_counts = order, spool, False
        self._spooled: list[tuple[int, int]] = []  # Each card's rank by count, and its offset.

    def draw(
        self,
        name: str,
        source: Source,
        overlay: Overlay,
        details: Sequence[str] = (),
        file: str = "",
    ) -> Card:
        """Save the drawn copy of an image under `file`, or else its name, and make its card."""
        picture, target = images.picture(source), _drawn_path(self._folder, file or name)
        width = images.upright_size(source)[0]  # A mosaic's picture is reduced.
        # A count would cover an object, so it stands on the card alone.
        writes = {"words": picture.width == width, "headline": overlay.count is None}
        drawn = overlay.on(picture, picture.width / width, **writes)
        with atomic(target) as staged:
            drawn.save(staged, quality=90, subsampling=0, comment=DRAWN_MARK)
        picture.thumbnail((SMALL_SIDE, SMALL_SIDE))
        link = quote(os.fsencode(target.relative_to(self._folder).as_posix()))
        return _card(name, picture, width, overlay, details)._replace(link=link)

    def add(self, card: Card) -> None:
        self._has_counts |= card.objects is not None
        if self._has_counts or not card.address:  # Otherwise it is a classifier's.
            self._spooled.append((1 if card.objects is None else -card.objects, self._spool.tell()))
            self._spool.write(json.dumps(card).encode() + b"\n")
        self._cards.append(card)
        if len(self._cards) == PER_PAGE:
            self._write_waiting()

    def finish(self) -> None:
        """Write the last page and those by count, and remove the rest of an earlier gallery."""
        if self._written < self._pages:
            self._write_waiting()
        offsets = [offset for _, offset in sorted(self._spooled)]
        by_count = self._written if self._has_counts else 0
        for at in range(by_count):
            cards = map(self._unspooled, offsets[at * PER_PAGE : (at + 1) * PER_PAGE])
            self._write_page(list(cards), at + 1, BY_COUNT)
        for series, written in {AS_ADDED: self._written, BY_COUNT: by_count}.items():
            number = written + 1
            while outputs.is_ours(stale := page_path(self._folder, number, series)):
                stale.unlink()
                number += 1
        log.info("Wrote the gallery to %s", page_path(self._folder))

    def _unspooled(self, offset: int) -> Card:
        self._spool.seek(offset)
        return Card(*json.loads(self._spool.readline()))

    def _write_waiting(self) -> None:
        self._written += 1
        self._write_page(self._cards, self._written, AS_ADDED)
        self._cards = []

    def _write_page(self, cards: list[Card], number: int, series: str) -> None:
        steps = (0, 1, 2, 10, 100)
        near = {1, self._pages, *(number + way * step for step in steps for way in (-1, 1))}
        numbers = [n for n in sorted(near) if 0 < n <= self._pages]
        links = {n: page_path(self._folder, n, series).name for n in numbers}
        orders = {self._order: AS_ADDED, "By count": BY_COUNT}
        page = rendered(
            "gallery.html",
            title=self._title,
            note=self._note,
            cards=cards,
            number=number,
            links=links,
            orders=orders if self._has_counts else {},
            series=series,
        )
        write_text(page_path(self._folder, number, series), page)


@contextmanager
def new_gallery(
    folder: Path,
    names: Sequence[str],
    made_from: Collection[str],
    title: str,
    note: str,
    order: str,
) -> Iterator[Gallery]:
    """Open a gallery for pictures of these names. `order` names the order in which they come.

    `made_from` is as `outputs.claimed` takes it.
    """
    with outputs.claimed(_files(folder, names), made_from=made_from), TemporaryFile() as spool:
        gallery = Gallery(folder, len(names), title, note, order, spool)
        yield gallery
        gallery.finish()


@contextmanager
def gallery_of_predictions(
    folder: Path,
    named: Mapping[str, Source],
    classes: Sequence[str],
    threshold: float,
    made_from: Collection[str] = (),
) -> Iterator[Callable[..., None]]:
    """Yield a function that draws a named image's prediction, or shows why it has none."""

    def draw(name: str, attempt: Prediction | UserError, details: Sequence[str] = ()) -> None:
        if isinstance(attempt, UserError):
            fault = fault_of(name, named[name], attempt)
            gallery.add(Card(name, "Could not be read", [fault], is_fault=True))
        else:
            overlay = Overlay(shown(attempt, threshold), names_classes=len(classes) > 1)
            gallery.add(gallery.draw(name, named[name], overlay, details))

    note = "Choose one to see it at full size."
    with new_gallery(folder, list(named), made_from, "Predictions", note, "As given") as gallery:
        yield draw


def require_room(folder: Path, names: Sequence[str], made_from: Collection[str]) -> None:
    """Refuse a folder in which a page or a picture would replace anything but an earlier one."""
    outputs.require_replaceable(_files(folder, names), made_from=made_from)


def fault_of(name: str, source: Source, error: UserError) -> str:
    """Put the image's name in place of its path in an error, since pages get shared."""
    return str(error).replace(str(file), name) if (file := file_of(source)) else str(error)


def page_path(folder: Path, number: int = 1, series: str = AS_ADDED) -> Path:
    return folder / (f"{series}.html" if number == 1 else f"{series}-{number}.html")


def path_inside(folder: Path, name: str) -> Path:
    """Place an image's name in `folder`, so that no part of the name leads out of it."""
    parts = [part for part in re.split(r"[/\\]", name) if part not in ("", ".")]
    return folder.joinpath(*(re.sub(r"^[. ]+$|(?<=^.):", "__", part) for part in parts))


def _drawn_path(folder: Path, name: str) -> Path:
    # The suffix is added, so that no original is lost and no two names meet.
    return path_inside(folder, name + DRAWN_SUFFIX)


def _page_count(image_count: int) -> int:
    return max(1, math.ceil(image_count / PER_PAGE))


def _files(folder: Path, names: Sequence[str]) -> list[Path]:
    numbers = range(1, _page_count(len(names)) + 1)
    pages = [page_path(folder, n, series) for n in numbers for series in (AS_ADDED, BY_COUNT)]
    return [*pages, *(_drawn_path(folder, name) for name in names)]
