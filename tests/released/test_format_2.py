"""What a run folder of format 2 holds. To take away or rename any of it needs a format 3."""

import json

import numpy as np
import pytest
import yaml

import dg_keras as dg
from tests.released.run_files import history, results, rows
from tests.training.samples import config_for, write_features

FILES = """checkpoint config.yaml history.jsonl model.keras predictions reference.npz results.json
scores tensorboard trained_on.npz"""
RECORDED = """dataset task inputs classes source_domains inherited_domains data_fingerprint box_side
image_side pixel_size bands_by_count ranges_by_type caches_prefix engine asked_norm given presets
automatic checksums adaptations combination box_spread trials"""
RESULTS = """format algo dataset unseen seed metric selection selected_step selected_by splits
in_distribution steps trained_on data_fingerprint data_digest devices precision versions timings"""
PROGRESS = "format arrays step best_step best_score seconds rate_factor cut_short_of history"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("format_2")
    dg.train(config_for(write_features(root / "data"), root / "run", steps=1))
    return root / "run"


def test_its_files(run):
    assert {path.name for path in run.glob("[!.]*")} == set(FILES.split())
    assert list(rows(run / "scores/test.csv")[0]) == ["image_name", "domain", "group", "value"]
    assert history(run)[0].keys() == {"step", "epoch", "lr", "train", "domain_loss", "val"}


def test_its_config_has_every_key(run):
    config = yaml.safe_load((run / "config.yaml").read_text())
    assert config.pop("format") == 2
    assert config.pop("recorded").keys() == set(RECORDED.split())
    assert config.keys() == dg.Config.model_fields.keys() - {"out"}


def test_its_results(run):
    assert results(run)["format"] == 2
    assert results(run).keys() == set(RESULTS.split())
    assert results(run)["splits"]["test"].keys() >= {"mean", "worst", "metrics", "domains"}


def test_its_checkpoint(run):
    with np.load(run / "checkpoint/step_000000001.npz") as arrays:
        groups = {key.partition("/")[0] for key in arrays}
        progress = json.loads(arrays["progress"].tobytes())
    assert groups == {"progress", "network", "algorithm", "optimizer", "best"}
    assert progress["format"] == 2
    assert progress.keys() == set(PROGRESS.split())
