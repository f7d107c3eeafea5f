"""Faster R-CNN (Ren et al. 2015) on a pyramid, as torchvision's, with losses per image."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from dg_keras import randomness
from dg_keras.errors import UserError
from dg_keras.networks.backbones.backbone import Backbone
from dg_keras.networks.detection import boxes as geometry
from dg_keras.networks.detection import targets
from dg_keras.networks.detection.boxes import Truth, length_of, take
from dg_keras.networks.detection.detector import (
    Detector,
    require_anchor_sizes,
    require_fractions,
    require_positive,
)
from dg_keras.networks.detection.pyramid import Grid, pyramid_on
from dg_keras.networks.detection.regions import (
    ANCHOR_CODER,
    REGION_CODER,
    STRIDES,
    LevelTable,
    ProposalHead,
    Proposals,
    RegionHead,
    propose,
    roi_align,
)
from dg_keras.networks.detection.suppression import (
    DISCARDED,
    Counting,
    current_counting,
    marking_divergence,
    score_at,
    suppress,
    with_slots,
)
from dg_keras.networks.layer_hooks import accepts_empty_batch
from dg_keras.networks.network import register
from dg_keras.tensors import Batch, Tensor

SMALLEST_SIDE = 1e-2
PROPOSALS_PER_OBJECT = 4
"""An object draws several proposals. With fewer than this for each, some objects may have none."""
MOST_PROPOSALS = 10_000


class Scene(NamedTuple):
    """A batch of images and their pyramid, which both stages read."""

    images: Tensor
    levels: list[Tensor]
    table: LevelTable
    anchors: list[targets.Anchors]


@register
class FasterRCNN(Detector):
    """A two-stage detector: propose regions, then classify and refine each one.

    The defaults are torchvision's, except that it keeps only 100 detections. Anchors and regions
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
        pyramid_channels: int = 256,
        anchor_sizes: Sequence[float] = (32, 64, 128, 256, 512),
        aspect_ratios: Sequence[float] = (0.5, 1.0, 2.0),
        sampled_anchors: int = 256,
        anchor_positive_fraction: float = 0.5,
        anchor_positive_iou: float = 0.7,
        anchor_negative_iou: float = 0.3,
        train_candidates: int = 2000,
        train_proposals: int = 2000,
        test_candidates: int = 1000,
        test_proposals: int = 1000,
        proposal_nms_iou: float = 0.7,
        sampled_regions: int = 512,
        region_positive_fraction: float = 0.25,
        region_positive_iou: float = 0.5,
        region_bins: int = 7,
        head_width: int = 1024,
        min_score: float = 0.05,
        nms_iou: float = 0.5,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_classes, max_detections, score_threshold, **kwargs)
        require_anchor_sizes(anchor_sizes)
        if not len(aspect_ratios) or min(aspect_ratios) <= 0:
            raise UserError("aspect_ratios must be one or more ratios above 0.")
        require_positive(pyramid_channels=pyramid_channels, head_width=head_width)
        require_positive(sampled_anchors=sampled_anchors, anchor_positive_iou=anchor_positive_iou)
        require_positive(sampled_regions=sampled_regions, region_positive_iou=region_positive_iou)
        require_positive(train_candidates=train_candidates, train_proposals=train_proposals)
        require_positive(test_candidates=test_candidates, test_proposals=test_proposals)
        require_positive(region_bins=region_bins)
        require_fractions(
            anchor_positive_fraction=anchor_positive_fraction,
            anchor_positive_iou=anchor_positive_iou,
            anchor_negative_iou=anchor_negative_iou,
            region_positive_fraction=region_positive_fraction,
            region_positive_iou=region_positive_iou,
        )
        require_fractions(proposal_nms_iou=proposal_nms_iou, min_score=min_score, nms_iou=nms_iou)
        self.pyramid_channels, self.region_bins = pyramid_channels, region_bins
        self.anchor_sizes, self.aspect_ratios = tuple(anchor_sizes), tuple(aspect_ratios)
        self.sampled_anchors, self.sampled_regions = sampled_anchors, sampled_regions
        self.anchor_positive_fraction = anchor_positive_fraction
        self.anchor_positive_iou = anchor_positive_iou
        self.anchor_negative_iou = anchor_negative_iou
        self.train_candidates, self.train_proposals = train_candidates, train_proposals
        self.test_candidates, self.test_proposals = test_candidates, test_proposals
        self.region_positive_fraction = region_positive_fraction
        self.region_positive_iou, self.head_width = region_positive_iou, head_width
        self.proposal_nms_iou, self.min_score, self.nms_iou = proposal_nms_iou, min_score, nms_iou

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
        if state := current_counting.get():
            candidates, limit = state.fixed(candidates), state.fixed(limit)
        proposals = self._propose(scene, rated, candidates, limit)
        logits, codes = self._classify(scene, proposals.boxes)
        found = self._detections(scene, proposals, logits, codes)
        if state:
            state.note_cut(found["scores"], min(candidates, limit) // PROPOSALS_PER_OBJECT + 1)
            if state.lifts_limits:
                found = self._with_enough_proposals(scene, rated, found, state)
        return marking_divergence(found, scene.images, [*rated, logits, codes])

    def _detections(
        self, scene: Scene, proposals: Proposals, logits: Tensor, codes: Tensor
    ) -> dict[str, Tensor]:
        regions, mask = proposals
        boxes = geometry.clip(REGION_CODER.decode(codes, regions[:, :, None]), scene.images)
        usable = mask[..., None] & geometry.at_least(boxes, SMALLEST_SIDE)
        return suppress(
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
            last = score_at(found["scores"], room * least // PROPOSALS_PER_OBJECT)
            return (last > state.threshold) & (room * least < anchors)

        def doubled(room: Tensor, lacks: Tensor, found: dict[str, Tensor]) -> tuple[Any, ...]:
            new = self._with_more_proposals(scene, rated, 2 * room)
            slots = tf.maximum(tf.shape(new["scores"])[1], tf.shape(found["scores"])[1])
            new, old = with_slots(new, slots), with_slots(found, slots)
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
        return propose(
            rated,
            scene.anchors,
            scene.images,
            candidates=candidates,
            max_iou=self.proposal_nms_iou,
            limit=limit,
        )

    def _classify(
        self, scene: Scene, regions: Tensor, for_loss: bool = False
    ) -> tuple[Tensor, Tensor]:
        logits, codes = self.region_head(
            roi_align(scene.table, regions, self.region_bins, for_loss)
        )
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
        sample = targets.balanced_sample(
            positive,
            present & ~positive,
            draws,
            self.sampled_regions,
            self.region_positive_fraction,
        )
        regions, slots = take(regions, sample.indices), take(slots, sample.indices)
        labels = ops.where(sample.positive, take(truth.classes, slots) + 1, 0)
        is_label = targets.one_hot(labels, self.num_classes + 1, self.variable_dtype)

        logits, codes = self._classify(scene, regions, for_loss=True)
        classification = -ops.sum(ops.log_softmax(logits) * is_label, axis=-1)
        own_codes = ops.sum(codes * is_label[..., 1:, None], axis=2)
        errors = own_codes - REGION_CODER.encode(take(truth.boxes, slots), regions)
        count = targets.count_of(sample.used, self.variable_dtype)
        return {
            "classification": targets.sum_over(classification, sample.used) / count,
            "box": targets.sum_over(targets.smooth_l1(errors), sample.positive) / count,
        }
