"""A folder of format 1 reads as format 2, and reading leaves it as it was."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml

from dg_keras.config.keys import Config
from dg_keras.data.prediction import Prediction
from dg_keras.errors import UserError
from dg_keras.runs import migrate
from dg_keras.runs.continuation import changes
from dg_keras.runs.run_folder import RunFolder, read_config_file
from dg_keras.runs.seen_images import TrainedOn

FIXTURE = Path(__file__).parents[1] / "fixtures/format_1"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A run of the first release. Its config names its data relative to the working folder."""
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "copy"))
    return RunFolder("run")


def edit(path, **values):
    """JSON is YAML too."""
    path.write_text(json.dumps(yaml.safe_load(path.read_text()) | values))


def test_reading_gives_every_key_and_writes_nothing(folder):
    def files():
        return {path: path.read_bytes() for path in folder.path.rglob("*") if path.is_file()}

    before = files()
    (config, recorded), results = folder.read_config(), folder.read_results()
    assert config.model_fields_set == Config.model_fields.keys() - {"out"}
    assert (config.split_rule, recorded.asked_norm, recorded.caches_prefix) == (
        1,
        config.norm,
        False,
    )
    assert "lr" in recorded.given and "split_rule" not in recorded.given
    assert (results["format"], results["selected_by"], results["data_digest"]) == (2, None, None)
    assert folder.read_history()[-1]["step"] == results["steps"]
    assert migrate.training_side(config, recorded) == 48
    assert len(TrainedOn.of_run(folder).keys) > 0
    assert files() == before


def test_an_upgraded_config_is_written_and_read_back_unchanged(folder):
    config, recorded = folder.read_config()
    config = config.replace(dataset=Path(config.dataset).resolve(), backbone="resnet18")
    folder.write_config(config, recorded)
    assert yaml.safe_load(folder.config_file.read_text())["format"] == 2
    assert changes(folder.read_config(), (config, recorded)) == []
    assert folder.read_config()[1] == recorded


@pytest.mark.parametrize(
    ("keys", "owner", "filled"),
    [
        ({"detector": "fcos"}, "fcos", {"distance_activation": "relu", "giou_weight": 1.0}),
        ({"detector": "fcos", "detector_weights": "a.keras"}, "fcos", {}),
        ({"algo": "irm"}, "irm", {"halves": True, "rescale": False}),
        (
            {"algo": "irm", "settings": {"irm": {"halves": False}}},
            "irm",
            {"halves": False, "rescale": False},
        ),
    ],
)
def test_settings_that_came_later_get_the_values_that_the_run_had(folder, keys, owner, filled):
    edit(folder.config_file, **keys)
    assert folder.read_config()[0].section(owner) == filled


def test_a_users_method_is_compared_as_if_it_derived_from_irm():
    def settings(**own):
        return migrate.settings_in_force(Config(algo="mine.py:Mine", settings={"Mine": own}))

    assert settings() == settings(halves=True) != settings(halves=False)


def test_as_a_preset_it_has_the_norm_that_it_trained_under_and_no_old_rule_of_splitting(folder):
    edit(folder.config_file, freeze="none", norm="fixed_statistics")
    values, recorded = read_config_file(folder.config_file)
    assert (values["norm"], recorded["asked_norm"]) == ("frozen", "fixed_statistics")
    assert "split_rule" not in values


def test_results_say_that_validation_shared_a_domain_with_the_test(folder):
    stored = folder.read_results()
    assert stored["selection"] == "source_validation"
    edit(folder.results_file, splits=dict.fromkeys(["val", "test"], stored["splits"]["test"]))
    assert folder.read_results()["selection"] == "test_domain"


def test_an_adapted_run_stays_marked_as_adapted_and_gains_the_later_keys(folder):
    splits = dict.fromkeys(["val", "test"], folder.read_results()["splits"]["test"])
    edit(folder.results_file, splits=splits, selection="adapted", adaptation={"kept": "a refit"})
    results = folder.read_results()
    assert results["selection"] == "adapted"
    assert results["adaptation"].keys() == {"kept", "evidence", "classes", "validation_before"}


def test_a_sum_of_meta_train_losses_becomes_their_mean(folder):
    rows = [{"meta_train_loss": 6.0}, {"meta_train_loss": 3.0, "meta_train_sum": 6.0}]
    folder.history.write_text("\n".join(json.dumps({"train": row}) for row in rows))
    edit(folder.config_file, algo="mldg", settings={"mldg": {"sum_meta_train": True}})
    assert [row["train"]["meta_train_loss"] for row in folder.read_history()] == [3.0, 3.0]


def test_boxes_follow_from_scores_and_predictions():
    """The image has 4 objects. Of 3 confident boxes 2 hit, and all 4 boxes are counted."""
    found = Prediction(("a",) * 4, np.array([0.9, 0.8, 0.7, 0.4]), np.zeros((4, 4)))
    counts = migrate.box_counts(np.array([2 / 5]), np.array([0]), [found], count_threshold=0.3)
    assert counts.tolist() == [[4, 3, 2]]
    assert migrate.box_counts(np.array([0.3]), np.array([0]), [found], count_threshold=0.3) is None


def test_a_newer_format_asks_for_an_upgrade(folder):
    edit(folder.config_file, format=3, new_key=1)
    edit(folder.results_file, format=3, splits=None)
    readers = [
        folder.read_config,
        folder.read_results,
        lambda: read_config_file(folder.config_file),
        lambda: migrate.checkpoint({"format": 3}, folder.checkpoints),
    ]
    for read in readers:
        with pytest.raises(UserError, match=r"has format 3, .* Upgrade dg_keras"):
            read()


@pytest.mark.parametrize("text", ["{", "[]", "{}"])
def test_damaged_results_are_named(folder, text):
    folder.results_file.write_text(text)
    with pytest.raises(UserError, match=r"results\.json is damaged"):
        folder.read_results()
