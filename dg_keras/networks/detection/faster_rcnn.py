"""Faster R-CNN (Ren et al. 2015) on a pyramid, as torchvision's, with losses per image."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from dg_keras import randomness
from dg_keras.networks.backbones.backbone import Backbone
from dg_keras.networks.detection import boxes as geometry
from dg_keras.networks.detection import suppression, targets
from dg_keras.networks.detection.boxes import BoxCoder, Truth, flatten_maps, length_of, take
from dg_keras.networks.detection.detector import (
    Count,
    Detector,
    Fraction,
    LevelSizes,
    PositiveFraction,
    Ratios,
    checked_settings,
)
from dg_keras.networks.detection.pyramid import Grid, conv, dense, pyramid_on
from dg_keras.networks.detection.suppression import DISCARDED, Counting
from dg_keras.networks.layer_hooks import accepts_empty_batch
from dg_keras.networks.network import register
from dg_keras.tensors import Batch, Tensor

ANCHOR_CODER = BoxCoder()
REGION_CODER = BoxCoder(shift_weight=10.0, scale_weight=5.0)
SMALLEST_PROPOSAL, SMALLEST_SIDE = 1e-3, 1e-2
STRIDES = (4, 8, 16, 32)
LEVEL_SIDES = (112, 224, 448)
"""The sides (roots of areas) from which a region is pooled from each coarser level."""
SAMPLES = 2  # RoIAlign's sampling points per bin, along each axis.
PROPOSALS_PER_OBJECT = 4  # With fewer proposals for each object, some objects may get none.
MOST_PROPOSALS = 10_000


class Proposals(NamedTuple):
    """Regions `[B, R, 4]`, best first, and the slots in use. They carry no gradient."""

    boxes: Tensor
    mask: Tensor


class Scene(NamedTuple):
    """A batch of images and their pyramid, which both stages read."""

    images: Tensor
    levels: list[Tensor]
    table: "LevelTable"
    anchors: list[targets.Anchors]


@register
class FasterRCNN(Detector):
    """A two-stage detector: propose regions, then classify and refine each one.

    The defaults are torchvision's, except `max_detections`, which there is 100. Anchors and regions
    are sampled by each image's seed, so a loss is the same in any batch and on any device.

    Args:
        backbone: Any of ours that has `feature_maps`.
        pyramid_channels: The channels of the five levels (strides 4 to 64).
        anchor_sizes: One size for each level, in pixels.
        aspect_ratios: The anchors' heights over their widths.
        sampled_anchors: The anchors in an image's loss.
        anchor_positive_fraction: The largest share of positives among those anchors.
        anchor_positive_iou: An anchor is positive from this IoU, or if it is the best for a box.
        anchor_negative_iou: Any other anchor is negative below this IoU, and ignored above.
        train_candidates: The proposals per level that enter suppression, in training.
        train_proposals: The proposals per image that leave it, in training.
        test_candidates: The proposals per level that enter suppression, in prediction.
        test_proposals: The proposals per image that leave it, in prediction. To count a crowded
            image, they double until there are four for each object found, or 10,000.
        proposal_nms_iou: The overlap at which proposals are suppressed.
        sampled_regions: The regions in an image's loss.
        region_positive_fraction: The largest share of positives among those regions.
        region_positive_iou: A region below this IoU is background.
        region_bins: The side of RoIAlign's output.
        head_width: The width of the second stage's two dense layers.
        min_score: Boxes at or below it are not returned, unless the threshold is lower.
        nms_iou: Suppression drops a box that overlaps a better one of its class by more.
    """

    takes_prefix = True

    def __init__(
        self,
        backbone: Backbone,
        num_classes: int,
        max_detections: int = 300,
        *,
        score_threshold: float = 0.5,
        pyramid_channels: Count = 256,
        anchor_sizes: LevelSizes = (32, 64, 128, 256, 512),
        aspect_ratios: Ratios = (0.5, 1.0, 2.0),
        sampled_anchors: Count = 256,
        anchor_positive_fraction: Fraction = 0.5,
        anchor_positive_iou: PositiveFraction = 0.7,
        anchor_negative_iou: Fraction = 0.3,
        train_candidates: Count = 2000,
        train_proposals: Count = 2000,
        test_candidates: Count = 1000,
        test_proposals: Count = 1000,
        proposal_nms_iou: Fraction = 0.7,
        sampled_regions: Count = 512,
        region_positive_fraction: Fraction = 0.25,
        region_positive_iou: PositiveFraction = 0.5,
        region_bins: Count = 7,
        head_width: Count = 1024,
        min_score: Fraction = 0.05,
        nms_iou: Fraction = 0.5,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_classes, max_detections, score_threshold, **kwargs)
        self.__dict__.update(checked_settings(FasterRCNN.__init__, locals()))
        policy = self.dtype_policy
        self.backbone = backbone
        self.pyramid = pyramid_on(backbone, pyramid_channels, STRIDES, policy)
        self.proposal_head = ProposalHead(pyramid_channels, len(aspect_ratios), dtype=policy)
        pooled_width = pyramid_channels * region_bins**2
        self.region_head = RegionHead(pooled_width, head_width, num_classes, dtype=policy)
        self.supports_jit = False  # XLA has no batched suppression.
        self.built = True

    def loss_terms(self, batch: Batch, training: bool = False) -> dict[str, Tensor]:
        """Compute both stages' losses. Any `batch["proposals"]` holds the regions fixed."""
        maps = self.feature_maps(batch["inputs"], training)
        return self._head_losses({**batch, "maps": maps}, training)

    @accepts_empty_batch
    def _head_losses(self, batch: Batch, training: bool) -> dict[str, Tensor]:
        scene = self._scene(batch["inputs"], batch["maps"], training)
        truth, seeds = self.truth(batch), randomness.seeds_of(batch)
        if "proposals" in batch:
            proposals = Proposals(*batch["proposals"])
        else:
            proposals = self._training_proposals(scene, training)
        return {
            **self._anchor_losses(scene, truth, seeds),
            **self._region_losses(scene, proposals, truth, seeds),
        }

    def proposals(self, inputs: Tensor, training: bool = False) -> Proposals:
        """Propose the regions that `loss_terms` would sample from."""
        scene = self._scene(inputs, self.feature_maps(inputs, training), training)
        return self._training_proposals(scene, training)

    @accepts_empty_batch
    def predictions(self, inputs: Tensor) -> dict[str, Tensor]:
        scene = self._scene(inputs, self.feature_maps(inputs))
        rated = self._rate_anchors(scene)
        candidates, limit = self.test_candidates, self.test_proposals
        if state := suppression.current_counting.get():
            candidates, limit = state.fixed(candidates), state.fixed(limit)
        proposals = self._propose(scene, rated, candidates, limit)
        logits, codes = self._classify(scene, proposals.boxes)
        found = self._detections(scene, proposals, logits, codes)
        if state:
            state.note_cut(found["scores"], min(candidates, limit) // PROPOSALS_PER_OBJECT + 1)
            if state.lifts_limits:
                found = self._with_enough_proposals(scene, rated, found, state)
        return suppression.marking_divergence(found, scene.images, [*rated, logits, codes])

    def _detections(
        self, scene: Scene, proposals: Proposals, logits: Tensor, codes: Tensor
    ) -> dict[str, Tensor]:
        regions, mask = proposals
        boxes = geometry.clip(REGION_CODER.decode(codes, regions[:, :, None]), scene.images)
        usable = mask[..., None] & geometry.at_least(boxes, SMALLEST_SIDE)
        return suppression.suppress(
            boxes,
            ops.where(usable, ops.softmax(logits)[..., 1:], DISCARDED),
            min_score=self.min_score,
            max_iou=self.nms_iou,
            limit=self.max_detections,
        )

    def _with_enough_proposals(
        self, scene: Scene, rated: list[Tensor], found: dict[str, Tensor], state: Counting
    ) -> dict[str, Tensor]:
        """Double the proposals for crowded images until they are enough for the objects found."""
        least = min(self.test_candidates, self.test_proposals)
        anchors = sum(level.shape[1] for level in rated)

        def lacking(found: dict[str, Tensor], room: Tensor) -> Tensor:
            last = suppression.score_at(found["scores"], room * least // PROPOSALS_PER_OBJECT)
            return (last > state.threshold) & (room * least < anchors)

        def doubled(room: Tensor, lacks: Tensor, found: dict[str, Tensor]) -> tuple[Any, ...]:
            new = self._with_more_proposals(scene, rated, 2 * room)
            slots = tf.maximum(tf.shape(new["scores"])[1], tf.shape(found["scores"])[1])
            new, old = (suppression.with_slots(each, slots) for each in (new, found))
            flags = {"boxes": lacks[:, None, None], "num_detections": lacks}
            found = {k: tf.where(flags.get(k, lacks[:, None]), new[k], old[k]) for k in old}
            return 2 * room, lacks & lacking(new, 2 * room), found

        shapes = {key: tf.TensorShape([None, None, 4][: len(found[key].shape)]) for key in found}
        _, lacks, found = tf.while_loop(
            lambda room, lacks, _: tf.reduce_any(lacks) & (room * least < MOST_PROPOSALS),
            doubled,
            (1, lacking(found, tf.constant(1)), found),
            (tf.TensorShape(()), tf.TensorShape([None]), shapes),
        )
        state.cuts.append(tf.cast(lacks, tf.float32))
        return found

    def _with_more_proposals(
        self, scene: Scene, rated: list[Tensor], room: Tensor
    ) -> dict[str, Tensor]:
        """Detect with `room` times the proposals, pooling the usual number at a time."""
        usual = self.test_proposals
        proposals = self._propose(scene, rated, room * self.test_candidates, room * usual)
        parts = tf.transpose(tf.reshape(proposals.boxes, (-1, room, usual, 4)), (1, 0, 2, 3))
        logits, codes = tf.map_fn(
            tf.autograph.experimental.do_not_convert(lambda part: self._classify(scene, part)),
            parts,
            fn_output_signature=(self.variable_dtype, self.variable_dtype),
            parallel_iterations=1,
        )
        logits = tf.reshape(ops.swapaxes(logits, 0, 1), (-1, room * usual, self.num_classes + 1))
        codes = tf.reshape(ops.swapaxes(codes, 0, 1), (-1, room * usual, self.num_classes, 4))
        return self._detections(scene, proposals, logits, codes)

    def class_layers(self) -> list[keras.Layer]:
        return [self.region_head.classes, self.region_head.codes]

    def class_outputs(self, layer: keras.Layer) -> np.ndarray:
        outputs = np.arange(layer.units)
        past_background = outputs[1:] if layer is self.region_head.classes else outputs
        return past_background.reshape(self.num_classes, -1)

    def _scene(self, inputs: Tensor, maps: list[Tensor], training: bool = False) -> Scene:
        images, levels = self.canvas(inputs), self.pyramid(maps, training=training)
        levels = [*levels, levels[-1][:, ::2, ::2]]
        anchors = [
            targets.Anchors.on(Grid.of(level, images), size, self.aspect_ratios)
            for level, size in zip(levels, self.anchor_sizes, strict=True)
        ]
        return Scene(images, levels, LevelTable(levels), anchors)

    def _rate_anchors(self, scene: Scene, training: bool = False) -> list[Tensor]:
        outputs = [self.proposal_head(level, training=training) for level in scene.levels]
        return [self.precise(ops.stop_gradient(level)) for level in outputs]

    def _training_proposals(self, scene: Scene, training: bool) -> Proposals:
        rated = self._rate_anchors(scene, training)
        return self._propose(scene, rated, self.train_candidates, self.train_proposals)

    def _propose(
        self, scene: Scene, rated: list[Tensor], candidates: int | Tensor, limit: int | Tensor
    ) -> Proposals:
        """Take each level's best `candidates`, suppress within levels, and keep `limit` in all."""
        minimum = tf.minimum if tf.is_tensor(candidates) else min
        width = minimum(candidates, max(level.shape[1] for level in rated))
        level_boxes, level_scores = [], []
        for level, anchors in zip(rated, scene.anchors, strict=True):
            taken = minimum(width, level.shape[1])
            logits, best = ops.top_k(level[..., 0], taken)
            references = ops.take(self.precise(anchors.boxes()), best, axis=0)
            boxes = ANCHOR_CODER.decode(take(level, best)[..., 1:], references)
            boxes = geometry.clip(boxes, scene.images)
            has_area = geometry.at_least(boxes, SMALLEST_PROPOSAL)
            scores = ops.where(has_area, ops.sigmoid(logits), DISCARDED)
            padding = ((0, 0), (0, width - taken))
            level_boxes.append(ops.pad(boxes, (*padding, (0, 0))))
            level_scores.append(ops.pad(scores, padding, constant_values=DISCARDED))
        boxes, scores = ops.stack(level_boxes, axis=2), ops.stack(level_scores, axis=2)
        kept = suppression.best_boxes(boxes, scores, DISCARDED, self.proposal_nms_iou, limit)
        mask = ops.arange(limit, dtype="int32") < kept["num_detections"][:, None]
        return Proposals(geometry.unit_where_absent(self.precise(kept["boxes"]), mask), mask)

    def _classify(
        self, scene: Scene, regions: Tensor, for_loss: bool = False
    ) -> tuple[Tensor, Tensor]:
        pooled = roi_align(scene.table, regions, self.region_bins, for_loss)
        logits, codes = self.region_head(pooled)
        return self.precise(logits), self.precise(codes)

    def _anchor_losses(self, scene: Scene, truth: Truth, seeds: Tensor) -> dict[str, Tensor]:
        iou, is_best = targets.match_anchors(scene.anchors, truth)
        positive = is_best | (iou >= self.anchor_positive_iou)
        negative = ~positive & (iou < self.anchor_negative_iou)
        draws = randomness.uniform(seeds, iou.shape[1], "anchors")
        sample = targets.balanced_sample(
            positive, negative, draws, self.sampled_anchors, self.anchor_positive_fraction
        )
        all_anchors = self.precise(np.concatenate([level.boxes() for level in scene.anchors]))
        anchors = ops.take(all_anchors, sample.indices, axis=0)
        slots, _ = targets.best_truth(anchors, truth)

        outputs = self.precise(self.proposal_head.at(scene.table, sample.indices))
        objectness = targets.sigmoid_cross_entropy(outputs[..., 0], self.precise(sample.positive))
        errors = outputs[..., 1:] - ANCHOR_CODER.encode(take(truth.boxes, slots), anchors)
        count = targets.count_of(sample.used, self.variable_dtype)
        return {
            "objectness": targets.sum_over(objectness, sample.used) / count,
            "proposal_box": targets.sum_over(targets.smooth_l1(errors), sample.positive) / count,
        }

    def _region_losses(
        self, scene: Scene, proposals: Proposals, truth: Truth, seeds: Tensor
    ) -> dict[str, Tensor]:
        # The true boxes join the proposals, so there are positives from the first step.
        regions = ops.concatenate([self.precise(proposals.boxes), truth.boxes], axis=1)
        present = ops.concatenate([proposals.mask, truth.mask], axis=1)
        if truth.slots is None:  # The sample's size must be fixed, so there must be enough slots.
            spare = [(0, 0), (0, max(self.sampled_regions - proposals.mask.shape[1], 0))]
            regions, present = tf.pad(regions, [*spare, (0, 0)]), tf.pad(present, spare)
        regions = geometry.unit_where_absent(regions, present)
        slots, iou = targets.best_truth(regions, truth)
        positive = present & (iou >= self.region_positive_iou)
        # Draws go by rank among the regions present, so unused slots do not shift them.
        ranks = ops.maximum(ops.cumsum(ops.cast(present, "int32"), axis=1) - 1, 0)
        draws = take(randomness.uniform(seeds, length_of(present, 1), "regions"), ranks)
        negative = present & ~positive
        sample = targets.balanced_sample(
            positive, negative, draws, self.sampled_regions, self.region_positive_fraction
        )
        regions, slots = take(regions, sample.indices), take(slots, sample.indices)
        labels = ops.where(sample.positive, take(truth.classes, slots) + 1, 0)
        is_label = tf.one_hot(labels, self.num_classes + 1, dtype=self.variable_dtype)

        logits, codes = self._classify(scene, regions, for_loss=True)
        classification = -ops.sum(ops.log_softmax(logits) * is_label, axis=-1)
        own_codes = ops.sum(codes * is_label[..., 1:, None], axis=2)
        errors = own_codes - REGION_CODER.encode(take(truth.boxes, slots), regions)
        count = targets.count_of(sample.used, self.variable_dtype)
        return {
            "classification": targets.sum_over(classification, sample.used) / count,
            "box": targets.sum_over(targets.smooth_l1(errors), sample.positive) / count,
        }


class LevelTable:
    """All of a pyramid as `cells` `[B, positions, C]`, so that each look-up can choose a level."""

    def __init__(self, levels: Sequence[Tensor]) -> None:
        self.cells = ops.concatenate([flatten_maps(maps, maps.shape[-1]) for maps in levels], 1)
        self._shapes = np.array([maps.shape[1:3] for maps in levels], np.int32)
        sizes = self._shapes.prod(axis=1)
        self._starts = (sizes.cumsum() - sizes).astype(np.int32)

    def layout(self, level: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Look up the first position, the rows and the columns of each level named."""
        rows, columns = self._shapes.T
        return tf.gather(self._starts, level), tf.gather(rows, level), tf.gather(columns, level)

    def patches(self, positions: Tensor) -> Tensor:
        """Gather what a zero-padded 3×3 convolution sees at `[B, N]` positions: `[B, N, 9·C]`."""
        positions = positions[..., None]
        level = ops.sum(ops.cast(positions >= self._starts[1:], "int32"), -1, keepdims=True)
        start, rows, columns = self.layout(level)
        down, across = np.indices((3, 3), np.int32).reshape(2, 9) - 1
        row, column = (positions - start) // columns + down, (positions - start) % columns + across
        inside = (row >= 0) & (row < rows) & (column >= 0) & (column < columns)
        cells = take(self.cells, ops.where(inside, start + row * columns + column, 0))
        cells = cells * ops.cast(inside[..., None], cells.dtype)
        return ops.reshape(cells, (-1, positions.shape[1], 9 * cells.shape[-1]))


class ProposalHead(keras.Layer):
    """The first stage, which gives each anchor an objectness logit and then a box code."""

    def __init__(self, channels: int, shapes: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.shapes = shapes
        self.hidden = conv(channels, channels, 3, activation="relu", dtype=self.dtype_policy)
        self.last = conv(channels, 5 * shapes, 1, dtype=self.dtype_policy)
        self.built = True

    def call(self, maps: Tensor, training: bool = False) -> Tensor:
        """Score every anchor of a level, as `[B, anchors, 5]`."""
        return flatten_maps(self.last(self.hidden(maps, training=training)), 5)

    def at(self, table: LevelTable, anchors: Tensor) -> Tensor:
        """Score `[B, N]` chosen anchors. Training on whole levels takes 1.2 times as long."""
        hidden = ops.relu(self._apply(self.hidden, table.patches(anchors // self.shapes)))
        count = anchors.shape[1]
        outputs = ops.reshape(self._apply(self.last, hidden), (-1, count * self.shapes, 5))
        firsts = ops.arange(count, dtype="int32") * self.shapes
        return take(outputs, firsts + anchors % self.shapes)

    def _apply(self, layer: keras.layers.Conv2D, patches: Tensor) -> Tensor:
        kernel = ops.reshape(ops.cast(layer.kernel, self.compute_dtype), (-1, layer.filters))
        rows = ops.reshape(patches, (-1, patches.shape[-1]))
        outputs = ops.matmul(rows, kernel) + ops.cast(layer.bias, self.compute_dtype)
        return ops.reshape(outputs, (-1, patches.shape[1], layer.filters))


class RegionHead(keras.Layer):
    """The second stage, which classifies and refines pooled regions."""

    def __init__(self, pooled_width: int, width: int, num_classes: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        policy = self.dtype_policy
        self.pooled_width, self.num_classes = pooled_width, num_classes
        self.first = dense(pooled_width, width, activation="relu", dtype=policy)
        self.second = dense(width, width, activation="relu", dtype=policy)
        self.classes = dense(width, num_classes + 1, dtype=policy)
        self.codes = dense(width, 4 * num_classes, dtype=policy)
        self.built = True

    def call(self, pooled: Tensor) -> tuple[Tensor, Tensor]:
        """Give logits `[B, R, 1 + classes]`, background first, and codes `[B, R, classes, 4]`."""
        regions = pooled.shape[1]
        hidden = self.second(self.first(ops.reshape(pooled, (-1, self.pooled_width))))
        return (
            ops.reshape(self.classes(hidden), (-1, regions, self.num_classes + 1)),
            ops.reshape(self.codes(hidden), (-1, regions, self.num_classes, 4)),
        )


def roi_align(table: LevelTable, regions: Tensor, bins: int, for_loss: bool = True) -> Tensor:
    """Pool `[B, R, 4]` regions into `[B, R, bins, bins, C]`, as torchvision's unaligned RoIAlign.

    Each bin is a weighted sum of 16 cells of the region's own level. That is linear in the maps,
    so its second derivative is exact.
    """
    _, positions, channels = table.cells.shape
    regions = ops.stop_gradient(regions)
    limits = ops.cast(np.square(LEVEL_SIDES) * (1 - 1e-6), regions.dtype)
    level = ops.sum(ops.cast(geometry.area(regions)[..., None] >= limits, "int32"), axis=-1)
    start, rows, columns = table.layout(level)
    scaled = regions / ops.cast(tf.gather(STRIDES, level), regions.dtype)[..., None]
    row, row_weights = _taps(scaled[..., 1], scaled[..., 3], rows, bins)
    column, column_weights = _taps(scaled[..., 0], scaled[..., 2], columns, bins)

    first = ops.reshape(start + geometry.first_rows(start, positions), (-1, 1, 1))
    row_starts = first + row * ops.reshape(columns, (-1, 1, 1))
    # The axes are region, bin row, bin column, row tap, column tap.
    sources = row_starts[:, :, None, :, None] + column[:, None, :, None, :]
    weights = row_weights[:, :, None, :, None] * column_weights[:, None, :, None, :]
    cells = ops.reshape(ops.cast(table.cells, regions.dtype), (-1, channels))
    by_bin = (-1, (2 * SAMPLES) ** 2)
    sources, weights = ops.reshape(sources, by_bin), ops.reshape(weights, by_bin)
    pooled = weighted_sums(cells, sources, weights, for_loss)
    return ops.reshape(pooled, (-1, regions.shape[1], bins, bins, channels))


def _taps(start: Tensor, end: Tensor, length: Tensor, bins: int) -> tuple[Tensor, Tensor]:
    """Find the cells that each bin reads along one axis, and their weights: `[B·R, bins, taps]`."""
    start, end, length = (ops.reshape(values, (-1, 1, 1)) for values in (start, end, length))
    fractions = (np.arange(bins * SAMPLES).reshape(bins, SAMPLES) + 0.5) / (bins * SAMPLES)
    at = start + ops.maximum(end - start, 1.0) * ops.cast(fractions, start.dtype)
    last = ops.cast(length - 1, at.dtype)
    share = ops.cast((at >= -1) & (at <= last + 1), at.dtype) / SAMPLES
    # A point outside, or made NaN by a diverged run, reads the first cell with no weight.
    at = ops.minimum(ops.relu(ops.where(share > 0, at, 0.0)), last)
    below = ops.floor(at)
    cells = ops.concatenate([below, ops.minimum(below + 1, last)], axis=-1)
    weights = ops.concatenate([(1 - (at - below)) * share, (at - below) * share], axis=-1)
    return ops.cast(cells, "int32"), weights


def weighted_sums(table: Tensor, rows: Tensor, weights: Tensor, for_loss: bool = True) -> Tensor:
    """Sum `weights · table[rows]` over the terms of those two `[N, terms]` constants.

    A gather's own gradient would keep every term's rows in memory. So `for_loss`, collecting and
    spreading are each defined as the other's gradient. A SavedModel could not hold those.
    """
    terms = list(zip(tf.unstack(rows, axis=1), tf.unstack(weights[..., None], axis=1), strict=True))
    length = tf.shape(table)[0]

    def summed(term: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        total = term(*terms[0])
        for at, weight in terms[1:]:
            with tf.control_dependencies([total]):
                total += term(at, weight)
        return total

    def gathered(cells: Tensor) -> Tensor:
        return summed(lambda at, weight: tf.gather(cells, at) * weight)

    @tf.custom_gradient
    def collect(cells: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        return gathered(cells), spread

    @tf.custom_gradient
    def spread(sums: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        cells = summed(lambda at, weight: tf.math.unsorted_segment_sum(sums * weight, at, length))
        return cells, collect

    return collect(table) if for_loss else gathered(table)
