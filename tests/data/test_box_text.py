import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dg_keras.data.io import limits
from dg_keras.data.io.text_files import parse_boxes, parse_number
from dg_keras.errors import UserError

coordinates = st.floats(-1e5, 1e5) | st.integers(0, 5000)
box_lists = st.lists(st.lists(coordinates, min_size=4, max_size=4), min_size=1, max_size=8)


@given(box_lists, st.sampled_from([";", "; ", " ;"]), st.sampled_from(["", ";", " ; "]))
def test_written_boxes_read_back_exactly(boxes, separator, ending):
    text = separator.join(" ".join(map(repr, box)) for box in boxes) + ending
    assert parse_boxes(text).tolist() == boxes


@given(st.text("0123456789 ;.,-+enaif_", max_size=30))
def test_any_other_text_gives_boxes_or_an_error_but_never_no_boxes(text):
    try:
        boxes = parse_boxes(text)
    except UserError:
        return
    assert len(boxes) > 0
    assert np.isfinite(boxes).all()


@pytest.mark.parametrize("text", ["no_box", " NO_BOX ", "no_box;", "No box"])
def test_no_box(text):
    assert parse_boxes(text).shape == (0, 4)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "write no_box"),
        (";", "write no_box"),
        ("1 2 3", "box 1 is '1 2 3'"),
        ("1 2 3 4;;5 6 7 8", "box 2"),
        ("1 2 3 4;no_box", "box 2"),
        ("1 2 3 nan", "'nan' is not a number"),
        ("1 2 3 1_0", "not a number"),
        ("1 2 3 1e999", "too large"),
        ("1 2 3 1e30", "within"),
        ("1 2 3 1,024", "could mean 1024 or 1.024"),
        pytest.param("1 2 3 4;" * (limits.MAX_BOXES_PER_IMAGE + 1), "over the limit", id="many"),
    ],
)
def test_malformed_boxes_name_their_cause(text, cause):
    with pytest.raises(UserError, match=cause):
        parse_boxes(text)


@pytest.mark.parametrize(("text", "value"), [("12,5", 12.5), ("0,125", 0.125), ("−3", -3)])
def test_unmistakable_spellings_of_numbers(text, value):
    assert parse_number(text) == value
