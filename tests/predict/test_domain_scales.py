"""The scale at which each domain is scored, by `train`, `evaluate` and `combine`."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import yaml

import dg_keras as dg
from dg_keras.cli import main
from dg_keras.data.prediction import Scale
from dg_keras.predict.scaler import Scaler
from dg_keras.runs import continuation, migrate
from dg_keras.training import selection
from dg_keras.training.plan import make_plan
from dg_keras.training.request import presets_of, resolve
from tests.training.samples import config_for, detection_config


@pytest.fixture
def finds_two(monkeypatch):
    """Every search ends at scale 2."""

    def by_name(self, examples, inputs):
        found = (replace(each, scale=Scale(2.0, "search")) for each in self.at(inputs, 2.0))
        return dict(zip((example.name for example in examples), found, strict=True))

    monkeypatch.setattr(Scaler, "by_name", by_name)


@pytest.fixture(scope="module")
def run(run_folder):
    return dg.load_run(run_folder)


def scales_in(results):
    """The scales of each split, with whether they were searched."""
    return {
        name: {(own["scale"], own["scale_searched"]) for own in split["domains"].values()}
        for name, split in results["splits"].items()
    }


def test_evaluate_searches_only_where_it_is_asked_or_the_data_is_new(run, boxes, finds_two):
    usual, searched = {(1, False)}, {(2, True)}
    assert scales_in(run.results) == scales_in(run.evaluate()) == {"test": usual}
    assert "search" not in run.results.table()
    asked = run.evaluate(scale="auto")
    assert scales_in(asked) == {"test": searched}
    assert scales_in(run.evaluate(split="train", scale="auto")) == {"train": usual}
    assert "* 2" in asked.table() and "a search that sees these images" in asked.table()
    assert scales_in(run.evaluate(scale=0.5)) == {"test": {(0.5, False)}}
    # Its domains have the names of the sources.
    sources = [
        e for e in dg.load_dataset(boxes).examples if e.name in ("neon6.png", "cartoon6.png")
    ]
    other = dg.DomainDataset("other", "detection", sources)
    assert scales_in(run.evaluate(other)) == {"test": searched}
    assert scales_in(run.evaluate(other, scale="off")) == {"test": usual}


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"scale": "big"}, "a number above 0"),
        ({"shifts": True, "draw": "pictures"}, "does not go with --shifts"),
        ({"shifts": True}, "there are none. .* with --split test"),
        ({"shift": True}, "Did you mean 'shifts'"),
    ],
)
def test_a_mistake_is_named(run, keys, cause):
    with pytest.raises(dg.UserError, match=cause):
        run.evaluate(**keys)


@pytest.mark.parametrize("preset", ["gwhd", "gwhd_faster_rcnn", "gwhd_wilds", "dp_study"])
def test_a_papers_preset_never_searches(preset):
    assert resolve(dg.Config(preset=preset)).search_scale is False


@pytest.mark.parametrize("keys", [{"preset": "detection"}, {"backbone": "resnet18"}], ids=str)
def test_a_run_stored_without_the_key_goes_on_without_searching(keys, boxes, tmp_path):
    given = dg.Config(dataset=boxes, unseen="neon", out=tmp_path, **keys)
    assert make_plan(given).config.search_scale is True
    begun = make_plan(given, stored_presets=migrate.presets(SimpleNamespace(presets=None)))
    continuation.begin(begun.folder, begun.config, begun.recorded)
    stored = yaml.safe_load(begun.folder.config_file.read_text())
    del stored["search_scale"], stored["recorded"]["presets"], stored["recorded"]["automatic"]
    begun.folder.config_file.write_text(yaml.safe_dump(stored))
    begun.folder.results_file.write_text("{}")
    again = make_plan(given)
    assert continuation.is_finished(again.folder, again.config, again.recorded)
    later = make_plan(given.replace(out=None, seed=1), stored_presets=presets_of([begun.folder]))
    assert later.config.search_scale == "other_data"
    asked = make_plan(given.replace(search_scale=True))
    with pytest.raises(dg.UserError, match="search_scale was other_data, and is now True"):
        continuation.is_finished(asked.folder, asked.config, asked.recorded)


@pytest.mark.slow
def test_train_and_all_that_scores_its_run_again_agree(boxes, tmp_path, finds_two, monkeypatch):
    judged = []

    def best_threshold(examples, predictions, lowest):
        judged.extend(predictions[e.name].scale.factor for e in examples if e.domain == "neon")
        return 0.02

    monkeypatch.setattr(selection.detection, "best_threshold", best_threshold)
    config = detection_config(boxes, tmp_path / "a", val_domains="neon", search_scale=True, steps=4)
    results = dg.train(config)
    assert scales_in(results) == {"val": {(2, True)}, "test": {(2, True)}}
    assert set(judged) == {2}
    run = dg.load_run(tmp_path / "a")
    assert run.evaluate()["splits"] == results["splits"]
    bias = results["splits"]["test"]["metrics"]["count_bias"]
    assert run.evaluate(scale="off")["splits"]["test"]["metrics"]["count_bias"] != bias
    assert "scale was searched" in str(dg.report(tmp_path / "a", pictures=False))

    dg.train(config.replace(out=tmp_path / "b", lr=0.01))
    mean = dg.combine([tmp_path / "a", tmp_path / "b"], how="average", out=tmp_path / "mean")
    assert scales_in(mean) == scales_in(results)


@pytest.mark.slow
def test_the_command_prints_a_row_for_each_shift(run, capsys):
    assert main(["evaluate", f"--run={run.path}", "--shifts", "--split=test", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["shifted_split"] == "test" and found["shifts"]["higher"]["scale_searched"]
    whole = run.evaluate(split="test", shifts=True, scale="off")
    assert [whole["shifts"][name]["scale"] for name in ("higher", "wider")] == [1, 0.5]
    rows = [line.split()[0] for line in whole.table().split("\n\n")[1].splitlines()[2:]]
    assert rows == list(found["shifts"]) and len(rows) == 8


@pytest.mark.slow
def test_a_classifier_takes_the_shifts_that_keep_its_class(folders, backbone, tmp_path):
    config = config_for(folders, tmp_path / "a", backbone=backbone, freeze="all")
    run = dg.load_run(dg.train(config)["run"])
    found = run.evaluate(shifts=True)
    assert list(found["shifts"]) == ["unchanged", "darker", "blurred", "murky", "recoloured"]
    assert found["shifts"]["unchanged"]["mean"] == run.results["splits"]["val"]["mean"]
    assert "recoloured" in found.table() and "scale" not in found.table()
    with pytest.raises(dg.UserError, match="--scale is for detectors"):
        run.evaluate(scale=2)
