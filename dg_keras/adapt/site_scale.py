"""Settling the scale of a site's photos for a detector, and cutting them to learn from at it.

The search of `predict` makes a first choice without labels. Boxes propose another by their size
against that of training, and scores decide. So do points, by their objects' estimated size.
Counts may move it only on evidence: a wrong scale can cancel another error on a handful of photos,
and the threshold is the safer cure for that.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np
from PIL import Image
from scipy.spatial import KDTree

from dg_keras.adapt.evidence import FEWEST_LABELLED, MOST_CHANCE, Evidence, PooledScore
from dg_keras.adapt.site_data import Site
from dg_keras.adapt.threshold import THRESHOLD_FOLDS, ThresholdFit, agreement, lowest_threshold
from dg_keras.cache.feeder import Feeder
from dg_keras.data.dataset import Example, images_of
from dg_keras.data.io import images
from dg_keras.data.prediction import Prediction, Scale
from dg_keras.errors import UserError
from dg_keras.metrics.detection import DEFAULT_THRESHOLD, f1_of
from dg_keras.pipeline.augmentation import LEAST_VISIBLE
from dg_keras.pipeline.inference_batches import raising_errors
from dg_keras.predict.given_images import as_png
from dg_keras.predict.model import Model
from dg_keras.predict.scale_search import STEP
from dg_keras.predict.scaler import Scaler
from dg_keras.tasks.detector_models import point_side
from dg_keras.tasks.object_scale import sizes_of, span_of, usual_box_side
from dg_keras.tensors import IMAGENET_MEAN

Choice = float | Literal["usual", "mixed"]
"""A factor for every photo; the way in which the run reads them; or each photo's own factor."""

EQUAL_RATIO = 1.1  # The largest ratio between scales that pass for equal.
SITE_RATIO = 1.3  # The largest between those of one site.
AGREEING_SHARE = 0.75  # The share of photos that must agree.
LOWEST_ZOOM, HIGHEST_SCALE = 0.25, 4
HIGHEST_BLIND = 2  # The scale up to which counts are tried, while nothing is found.
CLEAR_GAIN = 0.02  # In AP50, or in the F1 of points.
NOISE_ERRORS = 1.5  # The standard errors of that F1 which are put down to chance.
GOOD_AGREEMENT = 0.98  # Counts within about 4%, which leave another scale nothing to gain.
PHOTOS_TRIED = (FEWEST_LABELLED + 1, 20)
TILES_AFFORDED = 200  # For each scale that is tried, if the photos were at the training scale.
MOST_PIECES = 300


def with_scale(model: Model, feeder: Feeder, site: Site, seed: int) -> tuple[Site, list[str]]:
    """Give the site with its scale settled, and the sentences that say what was chosen and why."""
    trial = ScaleTrial(model, feeder, site, seed)
    choice, reason = trial.searched, "by a search without labels"
    if trial.has_boxes and site.object_size:
        choice, reason = trial.by_points(site.object_size), "from their points"
    elif trial.has_boxes:
        choice, reason = trial.by_boxes(), "from their boxes"
    elif site.can_test(site.labelled):
        choice, reason = trial.by_counts(), "by a search, checked against the counts"
    elif not trial.fits:
        raise UserError(
            "No scale suits these photos. Give --dataset too, with boxes or points for "
            f"{FEWEST_LABELLED} of them or more: their size will settle it."
        )
    hints = (
        [] if site.labelled else ["Counts, points or boxes, given as --dataset, would refit more."]
    )
    if choice == "mixed":
        note = "The photos do not share one scale, so predict and assess will search for each."
        return replace(site, scales=trial.own_scales(site.labelled)), [note, *hints]

    earlier = model.recorded.adaptations
    if choice == "usual":
        scale, tiles = trial.usual, earlier[-1].tiles if earlier else None
    else:
        scale = float(f"{choice:.3g}")
        tiling = model.training_scale.tiling(scale)
        tiles = tiling.span, tiling.overlap
    how = f"in tiles of {tiles[0]:,} px" if tiles else "as it read its training images"
    note = (
        f"The scale of the site's photos is {scale:.3g}, {reason}. The new run and its exports "
        f"read them {how}."
    )
    scales = dict.fromkeys(site.labelled if tiles else (), Scale(scale, "adapted"))
    return replace(site, scale=round(scale, 4), tiles=tiles, scales=scales), [note, *hints]


class ScaleTrial:
    """Tries scales on a few of a site's photos, with the model as it was."""

    def __init__(self, model: Model, feeder: Feeder, site: Site, seed: int) -> None:
        self.model, self.feeder, self.site, self.seed = model, feeder, site, seed
        self.boxed = [example for example in site.labelled if example.box_labels]
        self.has_boxes = len(self.boxed) >= FEWEST_LABELLED
        self.photos = self._sample(self.boxed if self.has_boxes else site.labelled)
        self.inputs = list(feeder.inputs(self.photos))
        reader = model.whole_predictor
        self.threshold, self.lowest = reader.threshold, lowest_threshold(reader.network)
        self.reader = reader.counting_above(min(self.lowest, self.threshold))
        self.scaler = Scaler(self.reader, model.training_scale, model.reference)
        self.usual = float(np.median([self.scaler.usual(image) for image in self.inputs]))

        self._answers: dict[Choice, list[Prediction]] = {"mixed": self._search(self.photos)}
        scales = [prediction.scale or Scale(self.usual) for prediction in self._answers["mixed"]]
        self.fits = np.mean([scale.fits for scale in scales]) > 0.5
        self.searched: Choice = "usual"
        if np.mean([scale.how != "search" for scale in scales]) < AGREEING_SHARE:
            self.searched = _shared_factor([scale.factor for scale in scales]) or "mixed"

    def by_boxes(self) -> Choice:
        """Take the scale at which the boxes are as in training, unless another scores better."""
        candidates: list[Choice] = ["usual", self.searched]
        side = self.model.recorded.box_side
        implied = side and _shared_factor([side / max(usual_box_side([e]), 1) for e in self.boxed])
        if implied and _ratio(implied, self.usual) > EQUAL_RATIO:
            # A small difference is not worth tiles, unless the scores say so.
            place = 0 if _ratio(implied, self.usual) > STEP else 1
            candidates.insert(place, min(implied, HIGHEST_SCALE))
        first, *others = dict.fromkeys(candidates)
        if not others:
            return first
        best = max(others, key=self._precision)
        return best if self._precision(best) > self._precision(first) + CLEAR_GAIN else first

    def by_points(self, size: float) -> Choice:
        """Take the scale that the objects' size implies, unless another clearly finds more."""
        implied = min((self.model.recorded.box_side or size) / size, HIGHEST_SCALE)
        best: Choice = implied if _ratio(implied, self.usual) > STEP else "usual"
        rivals: list[Choice] = ["usual", self.searched]
        objects = self.site.true_counts(self.photos).sum()
        while True:
            if best != "mixed":
                factor = self.usual if best == "usual" else best
                rivals += [
                    near
                    for near in (factor / STEP, factor * STEP)
                    if LOWEST_ZOOM * self.usual <= near <= HIGHEST_SCALE
                    and _ratio(near, self.usual) > EQUAL_RATIO
                ]
            rival = max(rivals, key=self._f1)
            old, new = self._f1(best), self._f1(rival)
            # Among a few dozen objects, a single one is worth more than a clear gain.
            noise = np.sqrt((old * (1 - old) + new * (1 - new)) / objects)
            if new <= old + CLEAR_GAIN + NOISE_ERRORS * noise:
                return best
            best = rival

    def by_counts(self) -> Choice:
        """Keep the search's choice, unless another scale is shown to count better."""
        groups, old = self.site.groups_of(self.photos), self._count_scores(self.searched)
        if old["refitted"].value >= GOOD_AGREEMENT:
            return self.searched

        def is_better(choice: Choice) -> bool:
            new = self._count_scores(choice)
            gains = partial(Evidence.of, old=old, new=new, groups=groups)
            if gains("refitted").chance <= MOST_CHANCE:  # No threshold would do as well.
                return True
            # The counts and the model's sureness may each lead, if the other does not object.
            as_it_is = gains("counting", noisy_scores=["refitted", "sureness"])
            surer = gains("sureness")
            return as_it_is.suffices or (
                surer.chance <= MOST_CHANCE and "refitted" not in surer.losses
            )

        def rank(choice: Choice) -> float:
            scores = self._count_scores(choice)
            return scores["refitted"].value + scores["sureness"].value

        return max(filter(is_better, self._rivals()), key=rank, default=self.searched)

    def own_scales(self, examples: Sequence[Example]) -> dict[Example, Scale]:
        """Search for the scale of each of these photos."""
        said = self._answers["mixed"] if list(examples) == self.photos else self._search(examples)
        return {e: found.scale for e, found in zip(examples, said, strict=True) if found.scale}

    def _rivals(self) -> Iterator[Choice]:
        """Step away from the search's choice both ways, for as long as the counts get better."""
        start = self.searched
        if start != "usual":
            yield "usual"
        if start == "mixed" or not self.site.true_counts(self.photos).any():
            return
        for step in (1 / STEP, STEP):
            last = self._agreements(start)
            for steps in itertools.count(1):
                factor = (self.usual if start == "usual" else start) * step**steps
                if not LOWEST_ZOOM * self.usual <= factor <= HIGHEST_SCALE:
                    break
                choice: Choice = factor if _ratio(factor, self.usual) > EQUAL_RATIO else "usual"
                now = self._agreements(choice)
                if (now <= last).all() and (last[0] > 0 or factor > HIGHEST_BLIND):
                    break
                yield choice
                last = now

    def _agreements(self, choice: Choice) -> np.ndarray:
        scores = self._count_scores(choice)
        return np.array([scores["counting"].value, scores["refitted"].value])

    def _count_scores(self, choice: Choice) -> dict[str, PooledScore]:
        """Score the counts at the run's threshold and at a refitted one, and the boxes' scores."""
        said, counts = self._predictions(choice), self.site.true_counts(self.photos)
        fit = ThresholdFit(said, counts, self.threshold, self.lowest)
        errors = fit.held_out_errors(self.site.folds_of(self.photos, THRESHOLD_FOLDS, self.seed))
        sure = [prediction.above(self.threshold).scores for prediction in said]
        sums, numbers = np.array([(scores.sum(), len(scores)) for scores in sure], float).T
        return {
            "counting": agreement(counts, fit.excess[:, 0]),
            "refitted": agreement(counts, errors),
            "sureness": PooledScore(sums, numbers),
        }

    def _precision(self, choice: Choice) -> float:
        """Score the boxes by AP50, which holds where the model is unsure of everything."""
        said, classes = self._predictions(choice), self.model.classes
        judged = self.model.task.judge(self.photos, said, classes, True, self.threshold)
        return judged.metrics_of(range(len(said)))["ap50"]

    def _f1(self, choice: Choice) -> float:
        """Score the answers that count against the true points."""
        counted = (prediction.above(self.threshold) for prediction in self._predictions(choice))
        certain = [replace(answer, scores=np.ones_like(answer.scores)) for answer in counted]
        task = self.site.task_of(self.model)
        counts = task.judge(self.photos, certain, self.model.classes, False, 0).boxes
        assert counts is not None
        return f1_of(counts.sum(axis=0))

    def _predictions(self, choice: Choice) -> list[Prediction]:
        if choice not in self._answers:
            if isinstance(choice, str):
                attempts = self.reader.attempts(self.inputs)
            else:
                attempts = self.scaler.at(self.inputs, choice)
            self._answers[choice] = list(raising_errors(attempts))
        return self._answers[choice]

    def _search(self, examples: Sequence[Example]) -> list[Prediction]:
        named = {str(at): image for at, image in enumerate(self.feeder.inputs(examples))}
        return list(raising_errors(self.scaler.attempts(named)))

    def _sample(self, labelled: Sequence[Example]) -> list[Example]:
        """Take as many photos as can be afforded, unrelated ones first."""
        photos = labelled or self.site.unlabelled
        area = np.median(np.prod(sizes_of(photos, self.site.facts), axis=1))
        tiles = area / self.model.training_scale.window_size.span**2
        count = int(np.clip(TILES_AFFORDED / tiles, *PHOTOS_TRIED))
        groups = self.site.folds_of(photos, len(photos), self.seed)
        turns = (at for turn in itertools.zip_longest(*groups) for at in turn if at is not None)
        return [photos[at] for at in sorted(itertools.islice(turns, count))]


def _shared_factor(factors: Sequence[float]) -> float | None:
    """Give the factors' median, if most of them are close to it."""
    median = float(np.median(factors))
    is_shared = (
        np.mean([_ratio(factor, median) <= SITE_RATIO for factor in factors]) >= AGREEING_SHARE
    )
    return median if is_shared else None


def _ratio(one: float, other: float) -> float:
    return max(one / other, other / one)


def at_training_scale(
    model: Model,
    site: Site,
    boxed: Sequence[Example],
    seed: int,
    said: Mapping[Example, Prediction] | None = None,
) -> dict[Example, list[Example]]:
    """Cut each photo that has another scale into pieces that pass for training images.

    They then mix with the replayed images, and get the run's own augmentation and cache. For a
    detector of boxes, points become boxes, whose sizes come from what it has `said`.
    """
    random, most = np.random.default_rng(seed), max(MOST_PIECES // len(boxed), 1)
    pieces = {}
    for example in boxed:
        own = example
        if said and site.object_size and not model.config.object_size:
            own = _boxed_as_said(example, said[example], site.object_size)
        if (scale := site.scales.get(example)) and scale.how != "usual":
            pieces[example] = _pieces(model, own, scale.factor, most, random)
        elif own is not example:
            pieces[example] = [own]
    return pieces


def _boxed_as_said(example: Example, said: Prediction, side: float) -> Example:
    """Centre on each point a box like the nearest that was found, or a square if none was."""
    points, boxes = example.centres, said.above(DEFAULT_THRESHOLD).boxes
    halves = np.full(points.shape, side / 2)
    if boxes is not None and len(boxes):
        nearest = KDTree((boxes[:, :2] + boxes[:, 2:]) / 2).query(points)[1]
        halves = (boxes[nearest, 2:] - boxes[nearest, :2]) / 2
    return replace(example, boxes=np.hstack([points - halves, points + halves]), points=None)


def _pieces(
    model: Model, example: Example, factor: float, most: int, random: np.random.Generator
) -> list[Example]:
    """Cut up to `most` tiles out of a photo, those with objects first."""
    config, picture = model.config, images.picture(images_of([example])[0])
    tiling = model.training_scale.tiling(factor)
    side = span_of(config) if config.tile else tiling.size
    frames = tiling.windows(np.array(picture.size[::-1], np.int32)).numpy().reshape(-1, 4)
    given = example.as_boxes(point_side(config) / factor)
    whole = np.sort(np.reshape(given, (-1, 2, 2)), axis=1)  # Each box's least corner comes first.

    def within(frame: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        cut = np.clip(whole, frame[:2], frame[2:])
        seen, full = (np.prod(boxes[:, 1] - boxes[:, 0], axis=1) for boxes in (cut, whole))
        visible = np.flatnonzero(seen > LEAST_VISIBLE * full)
        return cut[visible] - frame[:2], visible

    pieces = []
    for frame in sorted(random.permutation(frames), key=lambda f: not len(within(f)[1]))[:most]:
        boxes, visible = within(frame)
        own = frame[2:] - frame[:2]
        size = np.maximum(np.round(own * side / tiling.span), 1).astype(int)
        # Padded, since a run without tiles would enlarge a smaller piece again.
        canvas = Image.new("RGB", (side, side), tuple(map(round, IMAGENET_MEAN)))
        canvas.paste(picture.resize(tuple(size), Image.Resampling.BILINEAR, tuple(frame)))
        pieces.append(
            Example(
                name=f"{example.name} at {frame[0]}, {frame[1]}",
                domain=example.domain,
                source=as_png(canvas, compress_level=1),
                boxes=(boxes * size / own).reshape(-1, 4).astype(np.float32),
                box_labels=tuple(example.box_labels[at] for at in visible),
            )
        )
    return pieces
