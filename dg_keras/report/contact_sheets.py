"""A picture for each domain: a sample of its images, with their boxes or classes."""

import hashlib
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from dg_keras import files, outputs
from dg_keras.data.checks import Facts
from dg_keras.data.dataset import DomainDataset, Example, classes_of
from dg_keras.data.domains.originals import originals_of
from dg_keras.data.io import images
from dg_keras.errors import UserError, counted
from dg_keras.settings.private_paths import without_folders

MOST_SHEETS = 100
_COLUMNS, _ROWS = 4, 3
_CELL_SIDES = (200, 480)
_LINE, _GAP = 22, 6
_COLOURS = ("#00c8ff", "#ff2878", "#ffd600", "#b478ff", "#ff8c00", "#50ff78", "#ffffff", "#ff9ed2")
# Raise the number when sheets come to look different: it is part of the cache's key.
_MARK = b"dg_keras contact sheet 2"


def write_sheets(dataset: DomainDataset, facts: Facts, folder: Path | None) -> dict[str, Path]:
    """Each domain's sheet, in `folder` or else in the cache, where it is drawn only once."""
    sound = defaultdict(list)
    for example, found in facts.items():
        if found.size:
            sound[example.domain].append(example)
    samples = {domain: _sample(sound[domain]) for domain in sorted(sound)[:MOST_SHEETS]}
    titles = {domain: f"{domain}: {counted(len(sound[domain]), 'image')}" for domain in samples}
    shown = [example for sample in samples.values() for example in sample]
    captions = {
        e: e.label or f"{without_folders(str(original.path))} ({len(e.box_labels)})"
        for e, original in originals_of(shown).items()
    }
    colours = {name: _COLOURS[at % len(_COLOURS)] for at, name in enumerate(dataset.classes)}
    drawn = [(facts[e].digest, e.box_labels, np.asarray(e.boxes).tolist()) for e in shown]
    key = hashlib.sha256(ascii([_MARK, titles, colours, drawn, *captions.values()]).encode())
    cached = files.cache_dir() / "sheets" / f"{_file_stem(dataset.name)}-{key.hexdigest()[:12]}"
    paths = _paths(samples, folder or cached)
    digests = (found.digest for found in facts.values() if found.digest)
    claim = outputs.claimed(list(paths.values()), made_from=digests) if folder else nullcontext()
    with claim:
        for domain, path in paths.items():
            if folder or not path.exists():
                sheet = _sheet(titles[domain], samples[domain], captions, colours, facts)
                with files.atomic(path) as target:
                    sheet.save(target, quality=90, subsampling=0)
    return paths


def require_outside(folder: Path, data: Iterable[Path], dataset: DomainDataset) -> None:
    """Among the data, a sheet would be read as one of its images."""
    held = set(data)
    for example in dataset.examples:
        if file := example.file:
            named_by_path = file.as_posix().endswith(f"/{example.name}")
            depth = example.name.count("/") if named_by_path else 0
            held.add(file.parents[depth])
    for place in held:
        if folder.resolve().is_relative_to(place.resolve()):
            raise UserError(f"--sheets {folder} is inside the data, in {place}. Choose another.")


def _sample(examples: Sequence[Example]) -> list[Example]:
    """Spread evenly over the names, and over groups if there are enough."""
    ordered = sorted(examples, key=lambda example: example.name)
    one_a_group = list({example.group or example: example for example in ordered}.values())
    pool = one_a_group if len(one_a_group) >= _COLUMNS * _ROWS else ordered
    count = min(len(pool), _COLUMNS * _ROWS)
    return [pool[at * len(pool) // count] for at in range(count)]


def _file_stem(name: str) -> str:
    return re.sub(r"[^\w-]", "_", name)[:50]


def _paths(domains: Iterable[str], folder: Path) -> dict[str, Path]:
    paths: dict[str, Path] = {}
    taken = set()
    for domain in domains:
        stem = _file_stem(domain)
        while stem.casefold() in taken:
            stem += "+"
        taken.add(stem.casefold())
        paths[domain] = folder / f"{stem}.jpg"
    return paths


def _sheet(
    title: str,
    sample: Sequence[Example],
    captions: Mapping[Example, str],
    colours: Mapping[str, str],
    facts: Facts,
) -> Image.Image:
    sizes = [facts[example].size or (1, 1) for example in sample]
    side = int(np.clip(np.max(sizes), *_CELL_SIDES))
    cells = [_cell(e, size, side, colours) for e, size in zip(sample, sizes, strict=True)]
    across, down = side + _GAP, max(cell.height for cell in cells) + _LINE + _GAP
    rows = math.ceil(len(cells) / _COLUMNS)
    sheet = Image.new("RGB", (_COLUMNS * across + _GAP, rows * down + _LINE + 2 * _GAP), "#202020")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(14)
    legend = classes_of(example for example in sample if example.boxes is not None)
    left = float(_GAP)
    for text, colour in [(title, "white"), *((name, colours[name]) for name in legend)]:
        pen.text((left, _GAP), _printable(text), colour, font)
        left += font.getlength(_printable(text)) + _LINE
    for at, (example, cell) in enumerate(zip(sample, cells, strict=True)):
        x, y = _GAP + at % _COLUMNS * across, _LINE + 2 * _GAP + at // _COLUMNS * down
        sheet.paste(cell, (x, y))
        caption = _printable(captions[example])
        while font.getlength(caption) > side:
            caption = caption[1:]
        pen.text((x, y + cell.height + 2), caption, "#d0d0d0", font)
    return sheet


def _printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else "?" for letter in text[-200:])


def _cell(
    example: Example, size: tuple[int, int], side: int, colours: Mapping[str, str]
) -> Image.Image:
    assert not isinstance(example.source, np.ndarray)
    cell = images.picture(example.source, side)
    cell = cell.resize([max(1, round(length * side / max(size))) for length in size])
    if example.boxes is not None:
        pen = ImageDraw.Draw(cell)
        corners = np.sort(example.boxes.reshape(-1, 2, 2), axis=1) * cell.size / size
        for box, name in zip(corners, example.box_labels, strict=True):
            pen.rectangle(box.ravel().tolist(), outline=colours[name])
    return cell
