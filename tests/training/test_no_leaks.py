"""No command scores, as a test, an image that the run trained on."""

import shutil

import pytest
import yaml
from PIL import Image

import dg_keras as dg
from dg_keras.runs.run_data import LoadedData
from dg_keras.runs.run_folder import RunFolder
from dg_keras.study.planner import plan_sweep
from dg_keras.study.runner import Runner
from dg_keras.training.plan import make_plan
from tests.data.test_copies import photo
from tests.training.samples import config_for


def write_site(folder, seeds, side=96, suffix="png"):
    for seed in seeds:
        (folder / "ab"[seed % 2]).mkdir(parents=True, exist_ok=True)
        photo(seed).resize((side, side)).save(folder / "ab"[seed % 2] / f"{seed}.{suffix}")


def counts(results):
    return {
        name: sum(domain["count"] for domain in split["domains"].values())
        for name, split in results["splits"].items()
    }


def trained(root, backbone, **keys):
    """East holds ten images of its own, and four of north's. Nothing is held out to validate."""
    write_site(root / "data/north", range(20))
    write_site(root / "data/south", range(20, 40))
    write_site(root / "data/east", [*range(4), *range(40, 50)], suffix="jpg")
    keys = {"unseen": "east", "backbone": backbone, "freeze": "all", "steps": 1, **keys}
    config = config_for(root / "data", root / "run", augment=[], val_fraction=0, **keys)
    dg.train(config)
    return config


@pytest.fixture(scope="module")
def config(tmp_path_factory, backbone):
    return trained(tmp_path_factory.mktemp("today"), backbone)


@pytest.fixture(scope="module")
def earlier(tmp_path_factory, backbone):
    """A run as it was stored before runs had a rule of splitting, or a record of their images."""
    config = trained(tmp_path_factory.mktemp("earlier"), backbone, split_rule=1)
    folder = RunFolder(config.out)
    folder.trained_on.unlink()
    stored = yaml.safe_load(folder.config_file.read_text())
    del stored["split_rule"]
    folder.config_file.write_text(yaml.safe_dump(stored | {"format": 1}))
    return dg.Config(**{key: value for key, value in config.given().items() if key != "split_rule"})


def test_the_test_split_stays_whole_and_evaluates_alike(config):
    run = dg.load_run(config.out)
    assert counts(run.results) == {"test": 14}
    assert run.evaluate()["splits"] == run.results["splits"]
    assert len(make_plan(config).splits.parts["train"]) == 36


def test_other_data_is_scored_without_the_copies_even_if_the_runs_own_is_gone(config, tmp_path):
    folder = RunFolder(shutil.copytree(config.out, tmp_path / "run"))
    stored, recorded = folder.read_config()
    folder.write_config(stored.replace(dataset=tmp_path / "gone"), recorded)
    assert b"north" not in folder.trained_on.read_bytes()
    write_site(tmp_path / "new/west", [*range(20, 26), *range(60, 70)], side=150, suffix="jpg")
    assert counts(dg.load_run(folder.path).evaluate(tmp_path / "new")) == {"test": 10}
    write_site(tmp_path / "new/west", range(26, 40), side=150, suffix="jpg")
    with pytest.raises(dg.UserError, match="20 of the 30 images of 'west'"):
        dg.load_run(folder.path).evaluate(tmp_path / "new")


def test_a_source_domain_cannot_be_asked_for_as_unseen(config):
    run = dg.load_run(config.out)
    with pytest.raises(dg.UserError, match="trained or adapted on all these test images"):
        run.evaluate(unseen="south")
    assert counts(run.evaluate(split="train")) == {"train": 36}


def test_a_run_inherits_what_its_starting_point_trained_on(config, tmp_path):
    write_site(tmp_path / "data/west", range(60, 80))
    write_site(tmp_path / "data/far", [*range(20, 23), *range(80, 90)], side=64)
    keys = {"dataset": tmp_path / "data", "init_from": config.out, "out": tmp_path / "run"}
    plan = make_plan(config.replace(**keys, unseen="far"))
    assert len(plan.splits.parts["test"]) == 10
    assert len(plan.trained_on.keys) == 36 + 20
    with pytest.raises(dg.UserError, match="all these test images"):
        make_plan(config.replace(init_from=config.out, out=tmp_path / "run", unseen="south"))


def test_a_stored_run_keeps_its_split_and_is_not_tested_on_its_copies(earlier, tmp_path):
    assert counts(dg.load_run(earlier.out).evaluate()) == {"test": 10}
    longer = earlier.replace(out=shutil.copytree(earlier.out, tmp_path / "run"), steps=2)
    assert len(make_plan(longer).splits.parts["train"]) == 40
    assert counts(dg.train(longer)) == {"test": 10}


def test_a_stored_sweep_splits_its_further_runs_as_it_did_the_first(earlier, tmp_path):
    def rules():
        plan = plan_sweep(earlier, {"seeds": 2, "algos": ["erm"]}, loaded := LoadedData())
        runner = Runner(plan, tmp_path, loaded)
        return [runner.plan_of(run).config.split_rule for run in plan.runs]

    assert rules() == [2, 2]
    shutil.copytree(earlier.out, tmp_path / "erm-east-0")
    assert rules() == [1, 1]


def test_evaluate_stops_on_faults_that_would_stop_training(config, tmp_path):
    write_site(tmp_path / "west", range(60, 70))
    for file in tmp_path.rglob("*.png"):
        Image.open(file).convert("L").convert("I;16").point(lambda value: 16 * value).save(file)
    with pytest.raises(dg.UserError, match="--value_range 0,4095"):
        dg.load_run(config.out).evaluate(tmp_path)
