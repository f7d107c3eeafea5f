"""What a run records of its training images' ground."""

import io

import numpy as np
import pytest
from PIL import Image

from dg_keras.data.dataset import DomainDataset, Example
from dg_keras.data.io.image_facts import facts_of
from dg_keras.runs.recorded import recorded_imagery


@pytest.mark.parametrize(("column", "expected"), [("Area (m²)", 4 / 64), ("area", None)])
def test_only_an_area_with_its_unit_gives_a_pixel_size(column, expected):
    """A table of boxes often has each box's own `area`, from which a label would set the scale."""
    Image.new("RGB", (64, 64)).save(png := io.BytesIO(), "PNG")
    box = {"boxes": np.array([[0.0, 0, 4, 4]]), "box_labels": ("head",)}
    train = [Example("0.png", "north", png.getvalue(), **box, fields={column: "16"})]
    dataset = DomainDataset("heads", "detection", train)
    assert recorded_imagery(dataset, train, facts_of(train))["pixel_size"] == expected
