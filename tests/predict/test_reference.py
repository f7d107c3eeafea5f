"""Novelty, the plain checks and the reference, on arrays."""

import math
from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial.distance import cdist

from dg_keras.data.prediction import Observation, Scale
from dg_keras.predict.reference import (
    MOST_ROWS,
    Reason,
    Reference,
    calibrated_cut,
    measures_of,
    reasons_in_words,
)

WIDTH = 64


def site(random, count, crop=0):
    """Features of one crop at a new site, which shifts them by more than its images differ."""
    return 4 * np.eye(WIDTH)[crop] + random.normal(0, 0.15, WIDTH) + noise(random, count)


def noise(random, count):
    return random.normal(0, 0.08, (count, WIDTH))


def texture(random):
    coarse = ndimage.gaussian_filter(random.normal(size=(96, 96)), 3)
    grey = np.clip(120 + 400 * coarse + random.normal(0, 6, coarse.shape), 0, 255)
    return np.repeat(grey[..., None], 3, 2).astype(np.float32)


def reference_of(*sites, names="abcdefgh"):
    random, features = np.random.default_rng(1), np.concatenate(sites)
    domains = np.repeat(list(names[: len(sites)]), list(map(len, sites)))
    observations = [
        Observation(features, [texture(random)], object_side=side) for side in range(20, 30)
    ]
    measures = np.stack(list(map(measures_of, observations)))
    numbers = np.arange(len(features)).astype(str)
    labels = np.full(len(features), "")
    return Reference.of(features.astype(np.float32), measures, domains, numbers, labels)


def flagged(reference, rows):
    return np.mean([reference.compare(Observation(row[None])).novelty > 1 for row in rows])


def test_a_cut_across_domains_passes_new_sites_where_one_from_within_does_not():
    random = np.random.default_rng(0)
    reference = reference_of(*(site(random, 30) for _ in range(5)))
    new = np.concatenate([site(random, 10) for _ in range(30)])
    assert flagged(reference, new) < 0.15
    assert flagged(reference, site(random, 50, crop=1)) == 1

    gaps = np.sqrt(2 * cdist(reference.features, reference.features, "cosine"))
    within = np.quantile(np.sort(gaps)[:, 1:6].mean(axis=1), 0.95)
    assert flagged(replace(reference, cut=within), new) > 0.9
    gaps[reference.domains[:, None] == reference.domains] = 9
    assert reference.cut == pytest.approx(np.quantile(np.sort(gaps)[:, :5].mean(1), 0.95), 1e-4)


def test_with_one_domain_copies_of_an_image_do_not_shrink_the_cut():
    rows = site(np.random.default_rng(0), 20)
    copies, groups = np.repeat(rows, 6, axis=0), np.repeat(np.arange(20), 6)
    nearest_other = np.sort(np.sqrt(2 * cdist(rows, rows, "cosine")))[:, 1]
    cut = calibrated_cut(copies, np.zeros(120), groups)
    assert cut == pytest.approx(1.5 * np.quantile(np.repeat(nearest_other, 6), 0.95), 1e-4)
    assert calibrated_cut(rows[:1], np.zeros(1), np.zeros(1)) == math.inf


def test_a_tiled_image_is_as_novel_as_most_of_its_tiles():
    random = np.random.default_rng(0)
    known, other = site(random, 30), site(random, 5, crop=1)
    reference = reference_of(known, site(random, 30))
    assert reference.compare(Observation(np.concatenate([known[:7], other[:2]]))).novelty < 1
    assert reference.compare(Observation(np.concatenate([known[:2], other]))).novelty > 1
    assert reference.nearest(Observation(known[7:8]), 2)[0] == 7


@pytest.mark.parametrize(
    ("change", "side", "reasons"),
    [
        (lambda p: p, 25, 0),
        (lambda p: 0.8 * p, 17, 0),
        (lambda p: ndimage.gaussian_filter(p, (2, 2, 0)).round(), 25, Reason.BLURRED),
        (lambda p: ndimage.uniform_filter1d(p, 9, axis=1), 25, Reason.BLURRED),
        (lambda p: (0.25 * p).round(), 25, Reason.DARK),
        (lambda p: np.minimum(p + 130, 255), 25, Reason.GLARING),
        (lambda p: p, 9, Reason.SMALL_OBJECTS),
        (lambda p: p, 70, Reason.LARGE_OBJECTS),
        (lambda p: p, math.nan, Reason.NO_OBJECTS),
        (lambda p: 0 * p, 25, Reason.BLURRED | Reason.DARK),
        (lambda p: p[:1, :1] + 255 - p[0, 0] - 60, 25, 0),
    ],
)
def test_each_fault_gets_its_own_reason(change, side, reasons):
    random = np.random.default_rng(0)
    reference = reference_of(site(random, 30), site(random, 30))
    observation = Observation(reference.features[:1], [change(texture(random))], object_side=side)
    assert reference.compare(observation).reasons == reasons
    assert len(reasons_in_words(reasons)) == int(reasons).bit_count()


@pytest.mark.parametrize("factor", [2, 2.83, 4])
@pytest.mark.parametrize("blur", [0, 2])
def test_an_enlarged_image_is_blurred_only_if_it_was_before(factor, blur):
    random = np.random.default_rng(0)
    reference = reference_of(site(random, 30), site(random, 30))
    photo = ndimage.gaussian_filter(texture(random), (blur, blur, 0)).round()
    seen = ndimage.zoom(photo, (factor, factor, 1), order=1, mode="nearest", grid_mode=True)
    observation = Observation(reference.features[:1], [seen], object_side=25)
    assert reference.compare(observation).reasons == Reason.BLURRED
    reasons = reference.compare(observation, Scale(factor, "search")).reasons
    assert reasons == (Reason.BLURRED if blur else 0)


@pytest.mark.parametrize("how", ["usual", "search", "pixel size", "given"])
@pytest.mark.parametrize("side", [9, 70])
def test_the_size_of_objects_tells_only_against_a_scale_that_was_given(how, side):
    random = np.random.default_rng(0)
    reference = reference_of(site(random, 30), site(random, 30))
    observation = Observation(reference.features[:1], [texture(random)], object_side=side)
    assert bool(reference.compare(observation, Scale(0.5, how)).reasons) == (how == "given")


def test_an_image_that_no_scale_fits_is_unfamiliar():
    random = np.random.default_rng(0)
    reference = reference_of(site(random, 30), site(random, 30))
    observation = Observation(reference.features[:1], [texture(random)], object_side=25)
    assert reference.compare(observation, Scale(1, fits=False)).reasons == Reason.NO_SCALE


def test_it_is_stored_whole_and_a_damaged_file_is_not_read(tmp_path):
    random, path = np.random.default_rng(0), tmp_path / "reference.npz"
    reference = reference_of(1e6 * site(random, 9), 1e6 * site(random, 9))
    reference.write(path)
    again = Reference.read(path)
    np.testing.assert_allclose(again.features, reference.features, atol=3e3)
    assert (again.cut, again.source_count, again.expects_objects) == (reference.cut, 2, True)
    path.write_bytes(path.read_bytes()[:-40])
    assert Reference.read(path) is None


def test_a_joined_site_is_known_and_neither_blunts_the_cut_nor_passes_the_bounds():
    random = np.random.default_rng(0)
    sources, new = reference_of(site(random, 1024), site(random, 1024)), site(random, 60, crop=1)
    both = sources.joined(reference_of(new[:20], names="z"))
    assert (flagged(sources, new[20:]), flagged(both, new[20:])) == (1, 0)
    assert flagged(both, site(random, 20, crop=2)) == 1
    assert len(both.features) == MOST_ROWS
    assert (both.domains == "z").sum() == 20 and both.cut == sources.cut


def test_an_older_reference_opens_and_leaves_its_thumbnails_and_names_behind(tmp_path):
    random, old, new = np.random.default_rng(0), tmp_path / "old.npz", tmp_path / "new.npz"
    reference = reference_of(site(random, 9), site(random, 9))
    reference.write(old)
    with np.load(old) as stored:
        arrays = dict(stored)
    private = {"names": ["patient.jpg"] * 18, "pictures": [255, 216], "picture_ends": [2] * 18}
    np.savez(old, **arrays | private | {"version": 1})
    Reference.read(old).write(new)
    with np.load(new) as stored:
        assert not private.keys() & stored.keys()
        np.testing.assert_array_equal(stored["features"], arrays["features"])
    assert Reference.read(new).cut == reference.cut
