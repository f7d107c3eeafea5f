"""Write a page on which a person marks images. It opens from disk, and needs no TensorFlow.

Its script, `page.js`, saves a CSV of the images that were marked done, in a format that `train`
reads:

    image_name,x,y,label,domain,checksum                    a row for each point
    image_name,xmin,ymin,xmax,ymax,label,domain,checksum    a row for each box
    image_name,label,domain,checksum                        a row for each image

An image with nothing in it has one row, with no coordinates and no label. Boxes may be drawn on a
page for points too. If there is also a point, they are saved as their centres, and a further column
`drawn_box` lets the page open them again. Images from folders such as `train` and `test` also get
a `split`.

A browser chooses where a file is saved, so `image_name` is the image's absolute path. It ends with
the image's name, and `checksum` tells apart two names that both fit. On a page that `travels`, a
folder's mark stands for all that comes before the name.
"""

import base64
import hashlib
import io
import logging
import os
import shutil
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote

import numpy as np
from markupsafe import Markup
from PIL import Image

from dg_keras import files, folder_marks, outputs
from dg_keras.data.dataset import file_of
from dg_keras.data.io import images, layout
from dg_keras.data.io.images import Source
from dg_keras.data.prediction import Prediction
from dg_keras.errors import UserError, counted
from dg_keras.geo.mosaic import Patch, centres_of
from dg_keras.pages.drawing import DRAWN_MARK, DRAWN_SUFFIX
from dg_keras.pages.gallery import path_inside
from dg_keras.pages.rendering import encodable, rendered
from dg_keras.progress import progress_bar
from dg_keras.runs.seen_images import checksum_of

log = logging.getLogger(__name__)
Marks = Literal["points", "boxes", "labels"]
PICTURES = "page_pictures"
MOST_EMBEDDED = 20_000_000
"""The bytes of pictures up to which a page holds them, so that it can be sent to a phone alone."""
INSTRUCTIONS: dict[Marks, str] = {
    "points": "Put a dot on every object, and then press Done.",
    "boxes": "Drag a box around every object, and then press Done.",
    "labels": "Choose each photo's class.",
}


def write_page(
    path: Path,
    named: Mapping[str, Source],
    classes: Sequence[str],
    marks: Marks,
    *,
    start: Mapping[str, Prediction] | None = None,
    frames: Mapping[str, Sequence[float]] | None = None,
    title: str = "Mark photos",
    instruction: str = "",
    csv_name: str = "labels.csv",
    made_from: Sequence[str] = (),
    travels: bool = False,
) -> list[str]:
    """Write a page for marking, and return the names of the images on it.

    The page is claimed here. It may be written again at any time, since the browser keeps work by
    the page's path and each image's checksum. Pictures that have no file of their own, or that a
    browser cannot show, go into `PICTURES` beside it. An unreadable image is left out, with a
    warning; if none is left, nothing is written.

    Args:
        path: the page's file.
        named: the images by name, in the order to offer them. Give a mosaic as its patches.
        classes: the classes to choose from.
        marks: `points` or `boxes` on objects, or `labels` for whole images.
        start: the answers to start from, by name, with only the boxes that count. As points, boxes
            give their centres. Without it the page holds nothing of a model's, and is blind.
        frames: by name, the `x1 y1 x2 y2` of a part to outline, such as a patch's cell.
        title: the page's heading.
        instruction: a sentence or two above the picture. By default, how to mark.
        csv_name: the name under which the browser saves the CSV.
        made_from: as `outputs.claimed` takes it, so that another site's page is not replaced.
        travels: whether its folder may be sent on. It then names no folder above the images' own.
    """
    path = Path(os.path.abspath(path))  # noqa: PTH100
    with outputs.claimed([path], made_from=made_from):
        photos = _photos(path.parent, named, travels)
        for name, photo in photos.items():
            answer = start.get(name) if start else None
            photo["start"] = _starting_marks(answer, marks, photo["size"]) if answer else []
            photo["frame"] = list(map(float, frames[name])) if frames and name in frames else None
        splits = [layout.split_of(name.split("/")[:-1]) for name in photos]
        if all(splits) and len(set(splits)) > 1:
            for photo, split in zip(photos.values(), splits, strict=True):
                photo["split"] = split
        identity = ascii((str(path), marks == "labels")).encode()
        job = {
            "id": hashlib.sha256(identity).hexdigest()[:12],
            "kind": marks,
            "classes": list(classes),
            "csvName": csv_name,
            "photos": list(photos.values()),
        }
        if photos:
            words = {"title": title, "instruction": instruction or INSTRUCTIONS[marks]}
            own = {"script": _own_file("page.js"), "style": _own_file("page.css")}
            files.write_text(path, rendered("label.html", job=job, **words, **own))
    return list(photos)


def _photos(folder: Path, named: Mapping[str, Source], travels: bool) -> dict[str, dict[str, Any]]:
    """Describe each readable image to the script."""
    photos, shown, faults, seen = {}, {}, [], Counter[str]()
    for name in progress_bar("Preparing", "image", list(named), delay=2):
        try:
            photo, shown[name] = _photo(folder, name, named[name], travels)
        except UserError as error:
            faults.append(str(error))
            continue
        seen[photo["checksum"]] += 1  # Equal pictures are still marked apart.
        photos[name] = photo | {"key": f"{photo['checksum']}/{seen[photo['checksum']]}"}
    if faults:
        log.warning("Warning: the page leaves out %s. %s", counted(len(faults), "image"), faults[0])
    embeds = sum(file.stat().st_size for file in shown.values()) <= MOST_EMBEDDED
    for name, file in shown.items():
        photo = photos[name]
        if embeds:
            photo["addresses"] = [_data_url(file)]
        elif travels:
            photo["addresses"] = [_private_address(file, folder, photo["checksum"], name)]
        else:  # One way holds if the picture moves with the page, and one if it stays.
            photo["addresses"] = [*filter(None, [_address(file, folder)]), file.as_uri()]
    return photos


def _photo(folder: Path, name: str, source: Source, travels: bool) -> tuple[dict[str, Any], Path]:
    """Describe an image, and give the file that shows it."""
    own_file = None if isinstance(source, Patch) else file_of(source)
    encoded = images.contents(source)
    is_its_file = isinstance(source, Path) or not own_file
    checksum = checksum_of(encoded if is_its_file else source)
    size = images.upright_size(source, encoded)
    if encoded.startswith(images.JPEG_START):
        images.read_bytes(source)  # It refuses one that is cut short, which a browser would show.
    # Named after its content, a picture is never replaced, so saved marks stay true of it.
    kept = path_inside(folder / PICTURES / checksum_of(encoded), name)
    file = Path(os.path.abspath(own_file)) if own_file else kept  # noqa: PTH100
    if not file.exists():
        with files.atomic(file) as staged:
            staged.write_bytes(encoded)
    shown = file if is_its_file and _browsers_agree(encoded) else Path(f"{kept}{DRAWN_SUFFIX}")
    if not shown.exists():
        picture = images.picture(source, encoded=encoded)
        with files.atomic(shown) as staged:
            picture.save(staged, quality=95, subsampling=0, comment=DRAWN_MARK)
    folders, path = file.parts[1:-1] if own_file else name.split("/")[:-1], file.as_posix()
    if travels:
        first, *others = file.parts[1:][-1 - name.count("/") :]
        mark = folder_marks.marked(str(file.parents[len(others)] / first))
        folders, path = folders[-1 - len(others) :], "/".join([mark, *others])
    words = {"name": name, "path": path, "domain": layout.domain_of(folders, "site")}
    described = {key: encodable(text) for key, text in words.items()}
    return described | {"checksum": checksum, "size": size}, shown


def _browsers_agree(encoded: bytes) -> bool:
    """Tell whether every browser shows an image, and turns it as training does."""
    with Image.open(io.BytesIO(encoded)) as image:
        is_jpeg = image.format in ("JPEG", "MPO")
        is_plain = image.format in ("PNG", "WEBP") and not getattr(image, "is_animated", False)
        is_upright = images.orientation_of(image) == 1
    return (is_jpeg or (is_plain and is_upright)) and not images.pixels_revision(encoded)


def _data_url(file: Path) -> str:
    encoded = file.read_bytes()
    with Image.open(io.BytesIO(encoded)) as image:
        kind = "jpeg" if image.format == "MPO" else str(image.format).lower()
    return f"data:image/{kind};base64,{base64.b64encode(encoded).decode()}"


def _address(file: Path, folder: Path) -> str:
    """Give the way from the page's folder to a picture, or "" if there is none."""
    with suppress(ValueError):  # On Windows, no path leads from one drive to another.
        return quote(os.fsencode(Path(os.path.relpath(file, folder)).as_posix()))
    return ""


def _private_address(file: Path, folder: Path, checksum: str, name: str) -> str:
    """Give the way to a picture; or to a copy, if that way names a folder above the images' own."""
    way = _address(file, folder)
    is_near = way and way.replace("../", "").count("/") <= name.count("/") + 1
    if is_near or file.is_relative_to(folder):
        return way
    copy = folder / PICTURES / f"{checksum}{DRAWN_SUFFIX}"  # So named, it is never a site's photo.
    if not copy.exists():
        with files.atomic(copy) as staged:
            shutil.copyfile(file, staged)
    return _address(copy, folder)


def _starting_marks(answer: Prediction, marks: Marks, size: tuple[int, int]) -> list[list[Any]]:
    """Give each mark as its class, followed by no coordinates, or two, or four."""
    if answer.boxes is None:
        return [[label] for label in answer.labels[:1]]
    places = centres_of(answer.boxes) if marks == "points" else answer.boxes.astype(float)
    places = places.clip(0, np.resize(size, places.shape[1]))
    return [[label, *at] for label, at in zip(answer.labels, places.round(1).tolist(), strict=True)]


def _own_file(name: str) -> Markup:
    return Markup(Path(__file__).with_name(name).read_text(encoding="utf-8"))
