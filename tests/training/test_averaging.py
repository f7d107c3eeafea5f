import numpy as np
import pytest

import dg_keras as dg
from dg_keras.training.monitor import Monitor
from dg_keras.training.selection import Selector, find_valley
from tests.training.samples import assert_same_state, config_for, detection_config, history
from tests.training.test_resume import assert_resumes_exactly, stop_at


def flat(network):
    return np.concatenate([weight.ravel() for weight in network.get_weights()])


@pytest.fixture(scope="module")
def config(features):
    return config_for(features, None, algo="mldg", steps=14, validate_every=2, lr=0.3)


@pytest.fixture(scope="module")
def trajectory(config, tmp_path_factory):
    """The weights after each step of a run with no averaging."""
    found, validate = [], Monitor.validate

    def noting(self, network, *rest):
        found.append(flat(network))
        return validate(self, network, *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Monitor, "validate", noting)
        dg.train(config.replace(validate_every=1, out=tmp_path_factory.mktemp("plain")))
    return np.array(found)


@pytest.mark.parametrize(
    ("losses", "expected"),
    [
        ([5], (0, 0)),
        ([5, 4, 3], (2, 2)),
        ([5, 2, 3, 1.9, 2, 2.1], (3, 5)),  # 2 is undercut within three.
        ([5, 2, 2, 2, 1], (1, 4)),  # Here too late.
        ([5, 2, 2, 2, 3.1, 2.9, 3.1], (1, 5)),  # The threshold is 1.5 × 2.
        ([5, 2, 2, 2, 2.9, 3.1, 3.1, 1], (1, 4)),
    ],
)
def test_the_valley(losses, expected):
    assert find_valley(losses, patience=3, overfit=2, tolerance=1.5) == expected


def test_the_moving_average_is_validated_and_selected(config, trajectory, tmp_path):
    results = dg.train(config.replace(average="ema", average_decay=0.75, out=tmp_path))
    averages = [trajectory[:count].mean(0) for count in range(1, 5)]
    for weights in trajectory[4:]:
        averages.append(0.75 * averages[-1] + 0.25 * weights)
    selected = flat(dg.load_model(tmp_path))
    np.testing.assert_allclose(selected, averages[results["selected_step"] - 1], atol=1e-5)
    best = max(row["val"]["mean"] for row in history(tmp_path) if "val" in row)
    assert results["splits"]["val"]["mean"] == best


def test_swad_averages_every_step_of_its_window(config, trajectory, tmp_path, monkeypatch):
    losses = iter([3, 1, 1, 2, 1.2, 2, 2])
    monkeypatch.setattr(Selector, "validation_loss", lambda *_: next(losses))
    swad = {"average": "swad", "swad_patience": 2, "swad_overfit_patience": 2}
    assert dg.train(config.replace(out=tmp_path, **swad))["selected_step"] == 10
    np.testing.assert_allclose(flat(dg.load_model(tmp_path)), trajectory[2:10].mean(0), atol=1e-5)


def test_swads_loss_is_the_mean_over_domains_on_validation(config, features, tmp_path):
    dg.train(config.replace(average="swad", steps=1, val_domains="a,c", algo="erm", out=tmp_path))
    network, means = dg.load_model(tmp_path), []
    for domain in "ac":
        own = [e for e in dg.load_dataset(features).examples if e.domain == domain]
        chances = network.predictions(np.array([e.source for e in own])).numpy()
        means.append(-np.log(chances[range(len(own)), np.arange(len(own)) % 3]).mean())
    assert history(tmp_path)[-1]["val"]["loss"] == pytest.approx(np.mean(means), rel=1e-4)


@pytest.mark.parametrize("average", ["ema", "swad"])
def test_it_resumes_exactly_and_agrees_across_replicas(average, config, tmp_path):
    config = config.replace(average=average, algo="dp", validate_every=4, out=tmp_path / "run")
    stop_at(6, config)
    assert_resumes_exactly(config, tmp_path / "straight")
    dg.train(config.replace(devices=2, out=tmp_path / "two"))
    assert_same_state(tmp_path / "run", tmp_path / "two", 1e-4, ("best", "average"))


def test_with_no_validation_split(config, tmp_path):
    config = config.replace(val_fraction=0, steps=3, algo="erm", out=tmp_path)
    with pytest.raises(dg.UserError, match="swad needs a validation split"):
        dg.train(config.replace(average="swad"))
    dg.train(config.replace(average="ema"))
    with np.load(next(tmp_path.glob("checkpoint/*.npz"))) as state:
        last, average = state["network/2"], state["average/3"]
    assert not np.allclose(last, average)
    np.testing.assert_array_equal(dg.load_model(tmp_path).get_weights()[2], average)


@pytest.mark.slow
def test_swad_on_a_detector(boxes, tmp_path):
    dg.train(detection_config(boxes, tmp_path, average="swad"))
    losses = [row["val"]["loss"] for row in history(tmp_path) if "val" in row]
    assert len(losses) == 3 and np.isfinite(losses).all()
