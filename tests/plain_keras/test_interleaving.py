from collections import Counter

import numpy as np
import pytest
import tensorflow as tf

import dg_keras as dg


def domain(number, size):
    values = 100 * number + np.arange(size)
    return tf.data.Dataset.from_tensor_slices((values, -values))


def read(batches):
    return [[part.tolist() for part in batch] for batch in batches.as_numpy_iterator()]


def test_an_epoch_has_each_example_once_and_every_batch_has_every_domain():
    batches = dg.interleave_domains([domain(0, 40), domain(1, 20), domain(2, 10)], 7)
    found = read(batches)
    assert len(batches) == len(found) == 10
    for x, y, domains in found:
        assert (y, domains) == ([-value for value in x], [value // 100 for value in x])
        assert Counter(domains) == {0: 4, 1: 2, 2: 1}
    assert len({value for x, _, _ in found for value in x}) == 70


def test_balanced_repeats_the_smaller_domains():
    found = read(dg.interleave_domains([domain(0, 6), domain(1, 2)], 4, balanced=True))
    assert [sorted(x) for x, _, _ in found] == [[n, n + 1, 100, 101] for n in (0, 2, 4)]


def test_domains_of_unknown_size_take_turns_to_their_ends():
    unknown = [domain(n, size).filter(lambda *_: True) for n, size in enumerate((5, 3))]
    found = read(dg.interleave_domains(unknown, 2))
    assert [sorted(domains) for _, _, domains in found] == [[0, 1]] * 3 + [[0, 0]]


def test_boxes_are_padded_to_the_most_in_their_batch():
    def site(boxes, classes):
        labels = {"boxes": boxes, "classes": classes}
        return tf.data.Dataset.from_tensor_slices((np.zeros((2, 2, 2, 3), "f"), labels))

    ragged = site(tf.ragged.constant([[], [[1, 2, 3, 4]] * 2]), tf.ragged.constant([[], [0, 1]]))
    dense = site(np.ones((2, 1, 4)), np.ones((2, 1)))
    first, second = (
        labels["classes"][domains.argsort()].tolist()
        for _, labels, domains in dg.interleave_domains([ragged, dense], 2).as_numpy_iterator()
    )
    assert (first, second) == ([[-1], [1]], [[0, 1], [1, -1]])


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (lambda: domain(1, 0), "domain 1 is empty"),
        (lambda: domain(1, 4).batch(2), "not batches"),
        (
            lambda: domain(1, 4).map(lambda x, y: (tf.cast(x, "float32"), y)),
            "domain 1 are.*float32",
        ),
        (lambda: domain(1, 4).map(lambda x, _: x), r"not \(x, y\) pairs"),
    ],
)
def test_a_wrong_data_set_is_named(second, message):
    with pytest.raises(dg.UserError, match=message):
        dg.interleave_domains([domain(0, 4), second()], 2)
