"""The shared parts, each against a plain calculation."""

import itertools
import math

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from dg_keras.networks.detection import boxes as geometry
from dg_keras.networks.detection.boxes import Truth
from dg_keras.networks.detection.faster_rcnn import LevelTable, ProposalHead, roi_align
from dg_keras.networks.detection.pyramid import Grid, GroupNorm, TokenPyramid
from dg_keras.networks.detection.suppression import best_candidates, marking_divergence, suppress
from dg_keras.networks.detection.targets import Anchors, balanced_sample, match_anchors

corner, side = st.floats(-500, 2000), st.floats(8, 480)
boxes = st.builds(lambda x, y, w, h: np.array([x, y, x + w, y + h]), corner, corner, side, side)
coders = st.sampled_from([geometry.BoxCoder(), geometry.BoxCoder(10.0, 5.0)])
seeds = st.integers(0, 2**32 - 1)


def plain_iou(a, b):
    shared = max(0, min(a[2], b[2]) - max(a[0], b[0])) * max(0, min(a[3], b[3]) - max(a[1], b[1]))
    return shared / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared)


@given(coders, boxes, boxes)
def test_decoding_undoes_encoding(coder, box, reference):
    box, reference = tf.constant(box), tf.constant(reference)
    np.testing.assert_allclose(
        coder.decode(coder.encode(box, reference), reference), box, atol=1e-8
    )


@given(coders, boxes, boxes, corner, st.floats(0.1, 10))
def test_codes_ignore_a_common_shift_and_scale(coder, box, reference, shift, scale):
    pair = tf.constant([box, reference])
    np.testing.assert_allclose(
        coder.encode(*(pair + shift) * scale), coder.encode(*pair), atol=1e-8
    )


def test_a_known_code_and_a_huge_one():
    coder, reference = geometry.BoxCoder(10.0, 5.0), tf.constant([0.0, 0, 10, 20])
    code = coder.encode(tf.constant([5.0, 0, 25, 10]), reference)
    np.testing.assert_allclose(code, [10, -2.5, 5 * math.log(2), -5 * math.log(2)], rtol=1e-6)
    assert np.isfinite(coder.decode(tf.constant([0, 0, 1e6, 1e6]), reference)).all()


@given(boxes, boxes)
def test_iou_and_its_generalisation(a, b):
    iou = geometry.pairwise_iou(tf.constant([[a]]), tf.constant([[b]])).numpy().item()
    assert iou == pytest.approx(plain_iou(a, b), abs=1e-9)
    assert -1 < geometry.generalised_iou(tf.constant(a), tf.constant(b)) <= iou + 1e-8


@settings(max_examples=15)
@given(seeds)
def test_anchor_matching_equals_comparing_every_pair(seed):
    random = np.random.default_rng(seed)
    images = np.zeros((1, 32, 48, 3))
    levels = [
        Anchors.on(Grid.of(images[:, ::stride, ::stride], images), 2 * stride, (0.5, 1, 2))
        for stride in (8, 16)
    ]
    corners = random.integers(0, 30, (5, 2))
    true = np.concatenate([corners, corners + random.integers(2, 40, (5, 2))], axis=1)
    mask = np.array([True, False, True, True, False])
    truth = Truth(tf.constant([true], tf.float32), None, tf.constant([mask]))
    iou, is_best = match_anchors(levels, truth)

    anchors = np.concatenate([level.boxes() for level in levels])
    table = np.array([[plain_iou(anchor, box) for box in true[mask]] for anchor in anchors])
    np.testing.assert_allclose(iou[0], table.max(axis=1), atol=1e-5)
    np.testing.assert_array_equal(is_best[0], (table == table.max(axis=0)).any(axis=1))


@settings(max_examples=30)
@given(st.lists(st.sampled_from([1, 0, -1]), min_size=1, max_size=30), seeds)
def test_a_sample_takes_the_highest_draws_within_its_quotas(labels, seed):
    labels = np.array(labels)
    draws = np.random.default_rng(seed).random(len(labels), "float32")
    sample = balanced_sample(
        tf.constant([labels == 1]), tf.constant([labels == 0]), tf.constant([draws]), 8, 0.25
    )
    order = np.argsort(-draws)
    positives = order[labels[order] == 1][:2]
    negatives = order[labels[order] == 0][: 8 - len(positives)]
    assert list(sample.indices[sample.positive]) == list(positives)
    assert list(sample.indices[sample.used]) == [*positives, *negatives]


def plain_bilinear(maps, y, x):
    rows, columns = maps.shape[:2]
    if not (-1 <= y <= rows and -1 <= x <= columns):
        return np.zeros(maps.shape[2])
    down = np.maximum(0, 1 - abs(np.arange(rows) - np.clip(y, 0, rows - 1)))
    across = np.maximum(0, 1 - abs(np.arange(columns) - np.clip(x, 0, columns - 1)))
    return np.einsum("r,c,rcd->d", down, across, maps)


def plain_roi_align(levels, region, bins):
    root_area = math.sqrt((region[2] - region[0]) * (region[3] - region[1]))
    level = min(max(math.floor(4 + math.log2(root_area / 224)), 2), 5)
    x1, y1, x2, y2 = np.array(region) / 2**level
    pooled = np.zeros((bins, bins, levels[0].shape[-1]))
    for row, column, dy, dx in itertools.product(range(bins), range(bins), *[(0.25, 0.75)] * 2):
        y, x = y1 + (row + dy) * max(y2 - y1, 1) / bins, x1 + (column + dx) * max(x2 - x1, 1) / bins
        pooled[row, column] += plain_bilinear(levels[level - 2], y, x) / 4
    return pooled


def test_roi_align_on_every_level_and_over_the_edges():
    random = np.random.default_rng(0)
    levels = [random.normal(size=(2, 512 // s, 640 // s, 3)) for s in (4, 8, 16, 32)]
    regions = np.array(
        [
            [[10.3, 20.1, 50, 90], [0, 0, 224, 224], [300, 100, 420, 260], [5, 5, 6, 5.5]],
            [[0, 0, 640, 512], [600, 480, 700, 560], [-40, -30, 60, 40], [90, 7, 400, 300]],
        ]
    )
    pooled = roi_align(LevelTable([tf.constant(maps) for maps in levels]), tf.constant(regions), 3)
    for image, slot in np.ndindex(2, 4):
        expected = plain_roi_align([maps[image] for maps in levels], regions[image, slot], 3)
        np.testing.assert_allclose(pooled[image, slot], expected, atol=1e-10)


def test_the_proposal_head_gives_the_same_at_chosen_anchors_as_on_whole_levels():
    random = np.random.default_rng(0)
    levels = [tf.constant(random.normal(size=(2, n, n + 1, 4)), tf.float32) for n in (5, 3, 1)]
    head = ProposalHead(4, 3)
    head.set_weights([random.normal(size=weight.shape) for weight in head.weights])
    whole = np.concatenate([head(level) for level in levels], axis=1)
    chosen = np.stack([random.permutation(whole.shape[1]) for _ in range(2)]).astype("int32")
    expected = np.take_along_axis(whole, chosen[..., None], axis=1)
    np.testing.assert_allclose(
        head.at(LevelTable(levels), tf.constant(chosen)), expected, atol=1e-4
    )


@pytest.mark.parametrize("training", [False, True])
def test_group_norm_and_its_gradient_equal_those_of_keras(training, monkeypatch):
    monkeypatch.setattr("dg_keras.networks.detection.pyramid.repays_fusing", lambda _: True)
    random = np.random.default_rng(0)
    maps = tf.constant(random.normal(1, 2, (2, 3, 5, 12)), "float32")
    ours, theirs = GroupNorm(12, 3), keras.layers.GroupNormalization(3, epsilon=1e-5)
    theirs.build(maps.shape)
    ours.set_weights(random.normal(size=(2, 12)))
    theirs.set_weights(ours.get_weights())
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(maps)
        found, wanted = tf.sin(ours(maps, training=training)), tf.sin(tf.nn.relu(theirs(maps)))
    np.testing.assert_allclose(found, wanted, atol=1e-5)
    slopes = (
        tape.gradient(found, [maps, *ours.weights]),
        tape.gradient(wanted, [maps, *theirs.weights]),
    )
    for own, other in zip(*slopes, strict=True):
        np.testing.assert_allclose(own, other, atol=1e-4)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_only_the_image_whose_outputs_diverged_is_marked(value):
    places = tf.constant([[[[1.0, 2, 10, 10]]]] * 2)
    found = suppress(places, tf.fill((2, 1, 1), 0.5), min_score=0.2, max_iou=0.5, limit=2)
    raw = [tf.zeros((2, 3)), tf.constant([[[0.0, 0]], [[0, value]]])]
    marked = marking_divergence(found, tf.zeros((2, 32, 64, 3)), raw)
    for key, values in found.items():
        assert marked[key].dtype == values.dtype
        np.testing.assert_array_equal(marked[key][0], values[0])
    assert np.isnan(marked["scores"][1]).all()
    np.testing.assert_array_equal(marked["boxes"][1], [[0, 0, 64, 32], [0, 0, 0, 0]])


def test_suppression_is_by_class_and_pads_with_zeros():
    places = tf.constant([[[0.0, 0, 10, 10], [1, 0, 11, 10], [0, 1, 10, 11], [50, 50, 60, 60]]])
    scores = tf.constant([[[0.8, 0.0], [0.7, 0.0], [0.0, 0.9], [0.1, 0.0]]])
    found = suppress(
        *best_candidates(places, scores, [3, 1], 3), min_score=0.2, max_iou=0.5, limit=3
    )
    assert found["num_detections"] == [2]
    np.testing.assert_allclose(found["scores"], [[0.9, 0.8, 0]])
    np.testing.assert_array_equal(found["classes"], [[1, 0, 0]])
    np.testing.assert_array_equal(found["boxes"], [[[0, 1, 10, 11], [0, 0, 10, 10], [0, 0, 0, 0]]])


@pytest.mark.parametrize(("policy", "rounding"), [("float32", 1e-5), ("mixed_bfloat16", 0.05)])
def test_a_token_pyramid_trains_as_it_predicts(policy, rounding):
    keras.utils.set_random_seed(0)
    layer, random = TokenPyramid(10, 4, (8, 16, 32), dtype=policy), np.random.default_rng(0)
    layer.set_weights([random.normal(0, 0.3, weight.shape) for weight in layer.weights])
    taps = [tf.constant(random.normal(size=(2, 2, 4, width)), tf.float32) for width in (4, 6)]
    for ours, plain in zip(layer(taps, training=True), layer(taps), strict=True):
        assert ours.dtype == plain.dtype
        np.testing.assert_allclose(np.float32(ours), np.float32(plain), atol=rounding)
