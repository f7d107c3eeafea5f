import io
from collections import Counter

import numpy as np
from PIL import Image

from dg_keras.data.checks import find_problems
from dg_keras.data.io.image_facts import facts_of
from dg_keras.data.loading import load_dataset
from dg_keras.data.named import generated
from dg_keras.data.splits.splitting import split_dataset


def pixels(example):
    return np.asarray(Image.open(io.BytesIO(example.source)))


def test_shapes_is_balanced_and_the_same_every_time():
    dataset = load_dataset("shapes")
    assert Counter(Counter((e.domain, e.label) for e in dataset.examples).values()) == {60: 20}
    assert "sketch" in dataset.domains
    assert pixels(dataset.examples[0]).shape == (48, 48, 3)
    again = generated.shapes.__wrapped__()
    assert [e.source for e in again.examples] == [e.source for e in dataset.examples]


def test_boxes_enclose_all_that_is_drawn_and_little_else():
    dataset = load_dataset("shapes_boxes")
    assert {len(example.boxes) for example in dataset.examples} == set(range(7))
    assert not find_problems(
        dataset, split_dataset(dataset, unseen=["sketch"]), facts_of(dataset.examples)
    )
    for example in (e for e in dataset.examples if e.domain == "neon"):
        ink = pixels(example).max(axis=2) > 120
        for x1, y1, x2, y2 in example.boxes.astype(int):
            window = np.s_[max(y1 - 2, 0) : y2 + 2, max(x1 - 2, 0) : x2 + 2]
            assert ink[window].any(axis=0).sum() >= x2 - x1 - 1
            assert ink[window].any(axis=1).sum() >= y2 - y1 - 1
            ink[window] = False
        assert not ink.any()
