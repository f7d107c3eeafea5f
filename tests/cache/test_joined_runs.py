"""What users go on to do with a run on joined backbones."""

import numpy as np
import pytest

import dg_keras as dg
from tests.training.samples import config_for
from tests.training.tiny_transformer import two_stand_ins

pytestmark = pytest.mark.slow
JOINED = "dinov2_small+dinov2_base"


@pytest.fixture(autouse=True)
def two_backbones(monkeypatch, tmp_path):
    two_stand_ins(monkeypatch, tmp_path)


def trained(folders, out, **changes):
    values = {"backbone": JOINED, "freeze": "all", "augment": [], "steps": 4, "devices": 1}
    return dg.train(config_for(folders, out, **values | changes))["run"]


def probabilities(run, pixels):
    return dg.load_run(run).network.predictions(pixels).numpy()


PIXELS = np.random.default_rng(0).uniform(0, 255, (2, 32, 32, 3)).astype("f4")


def test_it_is_combined_with_a_run_on_one_backbone(folders, tmp_path):
    runs = [
        trained(folders, tmp_path / "joined"),
        trained(folders, tmp_path / "single", backbone="dinov2_small"),
    ]
    both = dg.combine(runs, how="ensemble", out=tmp_path / "both")["run"]
    expected = np.mean([probabilities(run, PIXELS) for run in runs], axis=0)
    np.testing.assert_allclose(probabilities(both, PIXELS), expected, atol=1e-4)


def test_it_is_assessed_and_adapted(folders, tmp_path):
    run = dg.load_run(trained(folders, tmp_path / "joined"))
    run.assess(folders / "sketch", out=tmp_path / "assessed")
    adapted = run.adapt(folders / "sketch", out=tmp_path / "adapted")["run"]
    assert dg.load_run(adapted).predict([next(folders.rglob("*.png"))])[0].unfamiliar is not None


def test_fine_tuning_starts_from_its_head(folders, tmp_path):
    first = trained(folders, tmp_path / "joined", scale_features=True)
    tuned = trained(folders, tmp_path / "tuned", init_from=first, freeze=1, lr=1e-9)
    np.testing.assert_allclose(
        probabilities(tuned, PIXELS), probabilities(first, PIXELS), atol=1e-3
    )
