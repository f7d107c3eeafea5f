import numpy as np
import pytest

import dg_keras as dg
from tests.algorithms.toys import Line, compiled, line_batch, stream

# At w = 0 an example's loss is y²/2 and its gradient is −y.
UNEVEN = line_batch([2, 0, 2, 1], [0, 0, 0, 1]), line_batch([4, 2], [2, 0])
EPOCH_MEANS = np.array([(2 + 0 + 2 + 2) / 4, 0.5, 8])


def softmax(values):
    return np.exp(values) / np.exp(values).sum()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, 3 * softmax([5, 5, 8])),  # None is further than 3 below the highest.
        ({"literal": True}, softmax(EPOCH_MEANS)),
        ({"temperature": 4.0}, 3 * softmax(EPOCH_MEANS / 4)),
    ],
)
def test_dp_weights_after_an_epoch_of_fit(settings, expected):
    model = compiled(dg.DomainPenalisation(Line(), 3, **settings), rate=0.0)
    np.testing.assert_array_equal(model.domain_weights, [1, 1, 1])
    # The second epoch shows that the means are of unweighted losses, and of that epoch alone.
    model.fit(stream(*UNEVEN), epochs=2, validation_data=stream(line_batch([9], [1])), verbose=0)
    np.testing.assert_allclose(model.domain_weights, expected, rtol=1e-5)


@pytest.mark.parametrize("literal", [False, True])
def test_dp_bounds_its_weights_except_in_the_papers_form(literal):
    model = compiled(dg.DomainPenalisation(Line(), 3, literal=literal), rate=0.0)
    model.fit(stream(line_batch([1, 9, 10], [0, 1, 2])), verbose=0)
    expected = softmax([0.5, 40.5, 50]) if literal else 3 * softmax([47, 47, 50])
    np.testing.assert_allclose(model.domain_weights, expected, rtol=1e-4)


def test_dp_keeps_the_last_mean_of_an_absent_domain():
    model = compiled(dg.DomainPenalisation(Line(), 3), rate=0.0)
    model.fit(stream(*UNEVEN), verbose=0)
    model.fit(stream(line_batch([1, 2], [0, 2])), verbose=0)
    np.testing.assert_allclose(model.domain_weights, 3 * softmax([0.5, 0.5, 2]), rtol=1e-5)


def test_dp_gives_a_domain_never_met_an_average_weight():
    model = compiled(dg.DomainPenalisation(Line(), 3), rate=0.0)
    model.fit(stream(line_batch([1, 2], [0, 2])), verbose=0)
    low, high = 2 * softmax([0.5, 2])
    np.testing.assert_allclose(model.domain_weights, [low, 1, high], rtol=1e-5)


@pytest.mark.parametrize(("literal", "expected"), [(False, (0.5 * 4 + 2 * 1) / 4), (True, 4.0)])
def test_dp_weights_scale_each_examples_gradient(literal, expected):
    model = compiled(dg.DomainPenalisation(Line(), 3, literal=literal), rate=1.0)
    model.domain_weights.assign([0.5, 2, 7])
    model.train_step(UNEVEN[0])
    assert float(model.network.w) == pytest.approx(expected)


def test_groupdro_follows_the_hand_calculation_over_two_steps():
    model = compiled(dg.GroupDRO(Line(), 3), rate=1.0)
    np.testing.assert_allclose(model.domain_weights, [1 / 3] * 3)
    model.fit(stream(*UNEVEN), verbose=0)

    q = softmax(0.01 * np.array([4 / 3, 0.5, 0]))
    w = q @ [4 / 3, 1, 0]
    q = softmax(np.log(q) + 0.01 * np.array([(w - 2) ** 2 / 2, 0, (w - 4) ** 2 / 2]))
    np.testing.assert_allclose(model.domain_weights, q, rtol=1e-5)
    assert float(model.network.w) == pytest.approx(w + q @ [2 - w, 0, 4 - w], rel=1e-5)
