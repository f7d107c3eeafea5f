"""Scoring by distance, and the estimate of the size that sets it."""

import io
import itertools
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

from dg_keras.data.dataset import Example
from dg_keras.data.prediction import Prediction
from dg_keras.tasks.detection import Detection
from dg_keras.tasks.object_size import estimated_size


def dotted(points, labels=None, source=Path("absent.png"), name="a"):
    points = np.reshape(points, (-1, 2)).astype(float)
    return Example(name, "d", source, points=points, box_labels=tuple(labels or "x" * len(points)))


def answer(points, labels=None, scores=None, side=6):
    points = np.reshape(points, (-1, 2))
    boxes = np.hstack([points - side / 2, points + side / 2])
    return Prediction(tuple(labels or "x" * len(points)), scores or [0.9] * len(points), boxes)


def hits(example, said, classes="x"):
    return Detection(10).judge([example], [said], classes, True, 0.5).boxes[0, 2]


@pytest.mark.parametrize(
    ("true", "said", "expected"),
    [
        ([(0, 0)], answer([(6, 8)]), 1),
        ([(0, 0)], answer([(0, 0)], side=0), 1),
        ([(0, 0)], answer([(6, 8.1)], side=100), 0),
        ([(0, 0)], answer([(1, 0), (0, 1)]), 1),
        ([(0, 0), (2, 0)], answer([(1, 0)]), 1),
        ([(0, 0), (12, 0)], answer([(3, 0), (-9, 0)]), 2),  # Nearest first would find one.
        ([(0, 0)], answer([(0, 0)], scores=[0.5]), 0),
        ([(0, 0)], answer([(np.nan, 0)]), 0),
        ([(0, 0)], answer([]), 0),
        ([], answer([(0, 0)]), 0),
    ],
)
def test_pairs_are_one_to_one_within_the_distance(true, said, expected):
    assert hits(dotted(true), said) == expected


def test_a_pair_is_of_one_class():
    assert hits(dotted([(0, 0), (50, 0)], "xy"), answer([(0, 0), (50, 0)], "yy"), "xy") == 1


def test_no_other_pairing_has_more_pairs():
    for true, said in np.random.default_rng(0).uniform(0, 30, (30, 2, 5, 2)):
        near = np.linalg.norm(true[:, None] - said, axis=-1) <= 10
        most = max(near[range(5), order].sum() for order in itertools.permutations(range(5)))
        assert hits(dotted(true), answer(said)) == most


@pytest.mark.parametrize("width", [8, 20, 60])
def test_the_size_of_lone_objects_comes_from_the_pictures(width):
    examples = []
    for number, place in enumerate(np.random.default_rng(0).uniform(40, 360, (3, 2))):
        picture, encoded = Image.new("RGB", (400, 400), "green"), io.BytesIO()
        ImageDraw.Draw(picture).ellipse([*(place - width / 2), *(place + width / 2)], "white")
        picture.save(encoded, "PNG")
        examples.append(dotted(place, source=encoded.getvalue(), name=str(number)))
    assert width <= estimated_size(examples) <= 1.6 * width


def test_without_pictures_the_size_comes_from_the_gaps():
    grid = list(itertools.product(range(0, 80, 16), repeat=2))
    assert estimated_size([dotted(grid + grid)]) == 16
