"""`evaluate --shifts`: scoring a run on changed copies of labelled photos.

The changes are made here with Pillow, and share nothing with training's augmentation, so that a
recipe cannot fit their very pixels. Every shift is made of the same few photos.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from PIL import Image, ImageFilter

from dg_keras.config.keys import Config
from dg_keras.data.dataset import DomainDataset, Example, group_by, images_of
from dg_keras.data.io import images
from dg_keras.data.io.image_facts import Facts, facts_in
from dg_keras.data.prediction import Prediction
from dg_keras.errors import UserError
from dg_keras.metrics.detection import count_above, pairwise_iou
from dg_keras.predict.domain_scales import DomainScales
from dg_keras.predict.given_images import as_png
from dg_keras.predict.model import Model
from dg_keras.progress import progress_bar
from dg_keras.runs.results import led_by
from dg_keras.tasks.object_scale import sizes_of, span_of
from dg_keras.tensors import IMAGENET_MEAN

Frame = tuple[int, int, int, int]

JOINED = 4
"""The photos that make one that is higher or wider, in two rows of two."""
INPUT_PIXELS = 24 * 512**2  # The photos that are taken, as the network's input.
DECODED_PIXELS = 100_000_000
MOST_PHOTOS = 128
LEAST_SHOWN = 0.5
"""The share of a cut object that must be left. Less is a sliver, which counts neither way."""
ON_SLIVER = 0.25  # The IoU from which a box is taken to have found a sliver.
BRIGHTNESS = 0.4
BLUR = 2 / 512  # The Gaussian's deviation, as a share of the photo's longer side.
HUE_TURN = 21  # 30°, of the 256 steps in Pillow's circle.
CAST = (1.15, 0.95, 0.75)  # The gains of red, green and blue.


@dataclass(frozen=True)
class Photo:
    """A decoded picture with its boxes. `origin` gives it its domain, or its class."""

    origin: Example
    picture: Image.Image
    boxes: np.ndarray
    labels: np.ndarray
    shown: np.ndarray
    """The share of each object that the cuts have left."""
    span: int
    """The pixels of the photo that span the network's input."""
    zoom: float = 1.0
    """The factor by which it has been enlarged."""

    @classmethod
    def of(cls, example: Example, tile: int | None = None, point_side: float = 0) -> "Photo":
        picture = images.picture(images_of([example])[0])
        boxes = np.clip(example.as_boxes(point_side), 0, np.tile(picture.size, 2))
        labels, shown = np.array(example.box_labels, str), np.ones(len(boxes))
        return cls(example, picture, boxes, labels, shown, tile or max(picture.size))

    def cropped(self, frame: Frame) -> "Photo":
        picture = self.picture.crop(frame)
        boxes = np.clip(self.boxes - np.tile(frame[:2], 2), 0, np.tile(picture.size, 2))
        kept = _areas(boxes) > 0
        shown = self.shown[kept] * _areas(boxes[kept]) / _areas(self.boxes[kept])
        labels = self.labels[kept]
        return replace(self, picture=picture, boxes=boxes[kept], labels=labels, shown=shown)

    def resized(self, factor: float) -> "Photo":
        width, height = (max(round(side * factor), 1) for side in self.picture.size)
        picture = self.picture.resize((width, height), Image.Resampling.LANCZOS)
        stretch = np.divide(picture.size, self.picture.size)
        boxes = self.boxes * np.tile(stretch, 2)
        return replace(self, picture=picture, boxes=boxes, zoom=self.zoom * factor)

    def as_example(self, name: str) -> Example:
        """Make an example whose boxes are all but the slivers."""
        kept = self.shown >= LEAST_SHOWN
        boxes = None if self.origin.label is not None else self.boxes[kept]
        labels = tuple(self.labels[kept].tolist())
        return Example(
            name, self.origin.domain, as_png(self.picture), self.origin.label, boxes, labels
        )


def _areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)


def higher(photos: Sequence[Photo]) -> Iterator[Photo]:
    """Show the photos from twice the height: four times the ground, in as many pixels."""
    return (photo.resized(0.5) for photo in wider(photos))


def wider(photos: Sequence[Photo]) -> Iterator[Photo]:
    """Join each domain's photos in fours. Its first ones fill up the last four."""
    for own in group_by(photos, lambda photo: photo.origin.domain).values():
        own.sort(key=lambda photo: photo.picture.width / photo.picture.height)
        for start in range(0, len(own), JOINED):
            yield _joined([own[at % len(own)] for at in range(start, start + JOINED)])


def _joined(four: Sequence[Photo]) -> Photo:
    """Join photos at one scale. Gaps have the colour of a network's padding."""
    span = min(*(photo.span for photo in four), math.isqrt(images.MAX_PIXELS // JOINED))
    four = [photo.resized(span / photo.span) for photo in four]
    width, height = np.max([photo.picture.size for photo in four], axis=0).tolist()
    corners = [(0, 0), (width, 0), (0, height), (width, height)]
    picture = Image.new("RGB", (2 * width, 2 * height), tuple(map(round, IMAGENET_MEAN)))
    boxes = []
    for photo, corner in zip(four, corners, strict=True):
        picture.paste(photo.picture, corner)
        boxes.append(photo.boxes + np.tile(corner, 2))
    labels = np.concatenate([photo.labels for photo in four])
    shown = np.concatenate([photo.shown for photo in four])
    return Photo(four[0].origin, picture, np.concatenate(boxes), labels, shown, span, four[0].zoom)


def lower(photos: Sequence[Photo]) -> Iterator[Photo]:
    """Enlarge a quarter of each photo. The corners take turns, but for those with no object."""
    for number, photo in enumerate(photos):
        width, height = (max(side // 2, 1) for side in photo.picture.size)
        corners = [(0, 0), (width, 0), (0, height), (width, height)]
        in_turn = corners[number % 4 :] + corners[: number % 4]
        quarters = [photo.cropped((x, y, x + width, y + height)) for x, y in in_turn]
        yield max(quarters, key=lambda own: bool((own.shown >= LEAST_SHOWN).any())).resized(2)


def _darker(picture: Image.Image) -> Image.Image:
    return picture.point(lambda level: round(level * BRIGHTNESS))


def _blurred(picture: Image.Image) -> Image.Image:
    return picture.filter(ImageFilter.GaussianBlur(BLUR * max(picture.size)))


def _recoloured(picture: Image.Image) -> Image.Image:
    """Turn the hues, as another stain would, and tint the whole, as another light would."""
    hue, *others = picture.convert("HSV").split()
    turned = Image.merge("HSV", [hue.point(lambda step: (step + HUE_TURN) % 256), *others])
    gains = [min(round(level * gain), 255) for gain in CAST for level in range(256)]
    return turned.convert("RGB").point(gains)


def _repainted(
    changes: Sequence[Callable[[Image.Image], Image.Image]], photos: Sequence[Photo]
) -> Iterator[Photo]:
    for photo in photos:
        picture = photo.picture
        for change in changes:
            picture = change(picture)
        yield replace(photo, picture=picture)


OF_THE_FRAME = {"higher": higher, "lower": lower, "wider": wider}
"""The shifts that only a detector takes: they would change a whole image's class."""
SHIFTS: dict[str, Callable[[Sequence[Photo]], Iterator[Photo]]] = {
    "unchanged": iter,
    **OF_THE_FRAME,
    "darker": partial(_repainted, [_darker]),
    "blurred": partial(_repainted, [_blurred]),
    "murky": partial(_repainted, [_darker, _blurred]),
    "recoloured": partial(_repainted, [_recoloured]),
}


def score_shifts(
    model: Model,
    dataset: DomainDataset,
    examples: Sequence[Example],
    scale: float | str | None = None,
    *,
    names: Iterable[str] = SHIFTS,
    most: int | None = None,
    config: Config | None = None,
) -> dict[str, Any]:
    """Score a run on each shift of a few of `examples`.

    Args:
        scale: as `predict` takes it.
        most: the photos to take. By default, as many as keep all shifts within a few minutes.
        config: the run's, with any other distance by which points match.
    """
    if not dataset.has_images:
        raise UserError(f"--shifts changes images, and {dataset.name} holds features.")
    scales = DomainScales(model.config, model.recorded, scale or "auto", is_other_data=True)
    config = config or model.config
    photos = sample_photos(config, examples, facts_in(dataset), most)
    names = [name for name in names if model.task.counts_objects or name not in OF_THE_FRAME]
    return {
        name: _score(model, config, list(SHIFTS[name](photos)), dataset.classes, scales)
        for name in progress_bar("Scoring", "shift", names, delay=1)
    }


def sample_photos(
    config: Config, examples: Sequence[Example], facts: Facts, most: int | None = None
) -> list[Photo]:
    """Take a few photos, spread over each domain. The domains give four each, in turn.

    For a tiled run, each piece of a tile's size stands for a photo.
    """
    examples = list(dict.fromkeys(examples))
    tile = span_of(config) if config.tile else None
    pieces = [
        (example, frame)
        for example, size in zip(examples, sizes_of(examples, facts), strict=True)
        for frame in _frames(size, tile or max(size))
    ]
    if most is None:
        area = np.mean(_areas(np.array([frame for _, frame in pieces])))
        most = min(INPUT_PIXELS // int(config.image_size) ** 2, int(DECODED_PIXELS / area))
    fours = max(min(most, MOST_PHOTOS) // JOINED, 1)
    by_domain = group_by(pieces, lambda piece: piece[0].domain)
    largest_first = sorted(by_domain, key=lambda domain: -len(by_domain[domain]))
    turns = [d for turn in range(fours) for d in largest_first if JOINED * turn < len(by_domain[d])]
    photos = []
    for domain, count in Counter(turns[:fours]).items():
        own = by_domain[domain]
        places = np.linspace(0, len(own) - 1, min(JOINED * count, len(own))).round().astype(int)
        for example, chosen in group_by((own[at] for at in places), lambda p: p[0]).items():
            whole = Photo.of(example, tile, config.object_size or config.match_distance or 0)
            photos += [whole.cropped(frame) for _, frame in chosen]
    return photos


def _frames(size: tuple[int, int], span: int) -> list[Frame]:
    """Cut a photo into as many whole squares as fit. A shorter side stays as it is."""
    width, height = (min(side, span) for side in size)
    lefts, tops = range(0, size[0] - width + 1, width), range(0, size[1] - height + 1, height)
    return [(left, top, left + width, top + height) for top in tops for left in lefts]


def _score(
    model: Model,
    config: Config,
    photos: Sequence[Photo],
    classes: Sequence[str],
    scales: DomainScales,
) -> dict[str, Any]:
    """Score the photos of one shift as a split is scored. A detector's gain totals and a scale."""
    from dg_keras.backend.devices import exact_float32  # It needs TensorFlow.

    examples = [photo.as_example(str(number)) for number, photo in enumerate(photos)]
    # As one folder that is given to `predict`, which is told no domains.
    folder = [replace(example, domain="") for example in examples]
    predictor, threshold = model.whole_predictor, model.predictor.threshold
    with exact_float32():
        found = scales.predict(predictor, folder, images_of(folder), model.reference)
    judged, totals = found, {}
    if model.task.counts_objects:
        pairs = zip(examples, photos, strict=True)
        judged = {e.name: _without_slivers(found[e.name], photo) for e, photo in pairs}
        true = sum(len(example.box_labels) for example in examples)
        counted, with_slivers = (
            sum(count_above(answer.scores, threshold) for answer in answers.values())
            for answers in (judged, found)
        )
        totals = {
            "total": {"true": true, "counted": counted, "on_slivers": with_slivers - counted},
            "total_error": counted / true - 1 if true else None,
            **scales.described(list(found.values()), ""),
        }
    if distance := config.match_distance or config.object_size:
        zoom = float(np.median([photo.zoom for photo in photos]))
        config = config.replace(match_distance=distance * zoom)
    scores = model.task.configured(config).score_split(
        examples, judged, classes, with_ap=False, count_threshold=threshold
    )
    return led_by(model.results["metric"], {"": scores})["splits"][""] | totals


def _without_slivers(found: Prediction, photo: Photo) -> Prediction:
    """Leave out the boxes that fit a sliver best. It is no mistake to find one, or to miss it."""
    is_sliver = photo.shown < LEAST_SHOWN
    if found.boxes is None or not is_sliver.any():
        return found
    overlaps = pairwise_iou(found.boxes, photo.boxes)
    kept = ~is_sliver[overlaps.argmax(axis=1)] | (overlaps.max(axis=1) < ON_SLIVER)
    labels = tuple(found.labels[at] for at in np.flatnonzero(kept))
    return Prediction(labels, found.scores[kept], found.boxes[kept])
