import keras
import numpy as np
import pytest

from dg_keras.config.keys import Config
from dg_keras.training.building import build_optimizer


@pytest.mark.parametrize("name", ["adam", "sgd"])
def test_a_fused_optimiser_equals_that_of_keras(name):
    ours = build_optimizer(Config(optimizer=name, lr=0.1, momentum=0.8, weight_decay=0.2), steps=5)
    theirs = keras.optimizers.SGD(0.1, momentum=0.8, weight_decay=0.2)
    if name == "adam":
        theirs = keras.optimizers.Adam(0.1, beta_1=0.8, epsilon=1e-8, weight_decay=0.2)
    weights = keras.Variable(np.ones(4, "float32")), keras.Variable(np.ones(4, "float32"))
    for gradient in np.random.default_rng(0).normal(size=(5, 4)).astype("float32"):
        for optimizer, weight in zip((ours, theirs), weights, strict=True):
            optimizer.apply([keras.ops.convert_to_tensor(gradient)], [weight])
    np.testing.assert_allclose(weights[0].numpy(), weights[1].numpy(), rtol=1e-4)


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({"warmup_steps": 3}, [0.25, 0.5, 0.75, 1, 1, 1]),
        ({"schedule": "step", "decay_every": 2}, [1, 1, 0.1, 0.1, 0.01, 0.01]),
        ({"schedule": "cosine"}, [1, 0.933, 0.75, 0.5, 0.25, 0.067]),
    ],
)
def test_schedules(settings, rates):
    schedule = build_optimizer(Config(lr=1, **settings), steps=6).schedule
    assert [float(schedule(step)) for step in range(6)] == pytest.approx(rates, abs=1e-3)
