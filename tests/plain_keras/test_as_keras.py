"""Keras's own `fit` is the oracle for one domain, and one device is that for two."""

import numpy as np
import pytest

import dg_keras as dg
from tests.algorithms.toys import flat
from tests.plain_keras.scripts import DOMAINS, FURTHER_SCRIPTS, ON_ONE_DEVICE, SCRIPTS

ALL = SCRIPTS | FURTHER_SCRIPTS | ON_ONE_DEVICE


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def assert_alike(history, expected):
    assert history.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(history[name], values, rtol=1e-4, atol=1e-5, err_msg=name)


@pytest.mark.parametrize(
    "name", [name if name in (*SCRIPTS, "dropout") else slow(name) for name in ALL]
)
def test_erm_on_one_domain_is_fit(name):
    script = ALL[name]
    expected = script.trained(plain := script.model())
    history = script.trained(dg.ERM(own := script.model()), DOMAINS * 0)
    np.testing.assert_allclose(flat(own.weights), flat(plain.weights), atol=1e-5)
    if len(own.outputs if hasattr(own, "output_names") else ()) > 1:
        # Keras weighs a short last batch as a whole one, in these logs alone.
        for key in ("kind_loss", "size_loss", "val_kind_loss", "val_size_loss"):
            assert len(history.pop(key)) == len(expected.pop(key))
    assert_alike(history, expected)


QUICK_ON_REPLICAS = [
    (dg.MLDG, "what layers add"),
    (dg.MLDG, "sample weights"),
    (dg.DomainPenalisation, "segmentation with an ignored class"),
    (dg.DomainPenalisation, "a subclassed model, clipped"),
]


@pytest.mark.parametrize(
    ("method", "name"),
    [
        (method, name) if (method, name) in QUICK_ON_REPLICAS else slow(method, name)
        for method in (dg.MLDG, dg.DomainPenalisation)
        for name in SCRIPTS | FURTHER_SCRIPTS
    ],
)
def test_two_replicas_are_one(method, name, two_replicas):
    script = ALL[name]
    expected = script.trained(method(alone := script.model(), 3), DOMAINS)
    with two_replicas.scope():
        history = script.trained(method(shared := script.model(), 3), DOMAINS)
    np.testing.assert_allclose(flat(shared.weights), flat(alone.weights), atol=1e-4)
    assert_alike(history, expected)
