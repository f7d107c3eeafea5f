"""Runs that had other data or settings are never averaged or paired in silence."""

import shutil

import pytest
import yaml
from PIL import Image

import dg_keras as dg
from dg_keras.cli import main
from dg_keras.data.prediction import Prediction
from dg_keras.study.plan_file import PlannedRun, SweepPlan, write_plan
from tests.study.fabricated import figure, split_of, write_predicted_run, write_run


def add_images(data, domains, numbers):
    for name in (f"{d}/{label}/{at}.png" for d in domains for label in "xy" for at in numbers):
        (data / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8)).save(data / name)


def swap_test_labels(data):
    (data / "a/x/0.png").rename(data / "a/y/moved.png")
    (data / "a/y/0.png").rename(data / "a/x/moved.png")


@pytest.fixture
def data(tmp_path):
    add_images(tmp_path / "data", "abc", range(6))
    return tmp_path / "data"


def train(folder, data, algo="erm", seed=0, unseen="a"):
    def predict(example):
        return Prediction((example.label,), [1])

    config = {"algo": algo, "seed": seed, "unseen": unseen, "dataset": data}
    write_predicted_run(
        folder / f"{algo}-{unseen}-{seed}", dg.load_dataset(data), predict, **config
    )


def plan(folder, algos, seeds, folds="a", **config):
    runs = [
        PlannedRun(folder=f"{a}-{f}-{s}", method=a, fold=f, seed=s, config={"algo": a, **config})
        for s in seeds
        for f in folds
        for a in algos
    ]
    write_plan(folder, SweepPlan(dataset="data", folds_are="domains", runs=runs))


def fabricate(folder, algo="erm", seed=0, fold="a", value=0.5, **config):
    place = {"algo": algo, "seed": seed, "unseen": fold, "dataset": "data"}
    write_run(
        folder / f"{algo}-{fold}-{seed}", {"test": split_of({fold: value})}, **place, **config
    )


def notes(*folders, **options):
    return " ".join(dg.report(*folders, **options).notes)


def test_a_method_is_not_paired_with_an_erm_from_before_source_images_were_added(tmp_path, data):
    train(runs := tmp_path / "runs", data)
    add_images(data, "bc", range(6, 20))
    train(runs, data, "dp")
    with pytest.raises(dg.UserError, match="erm-a-0 and dp-a-0 ran on different data"):
        dg.report(runs)
    plan(runs, ["erm", "dp"], [0])
    shutil.rmtree(data)
    assert "erm-a-0 and dp-a-0 ran on different data" in notes(runs)
    assert figure(runs, "dp", quantity="difference")["problem"] == "different data"
    assert figure(runs, "dp", "a")["mean"] == "1.000000"


@pytest.mark.parametrize("change", [swap_test_labels, lambda data: add_images(data, "b", [9])])
def test_seeds_from_before_and_after_a_change_are_not_averaged(tmp_path, data, change):
    train(runs := tmp_path / "runs", data)
    change(data)
    train(runs, data, seed=1)
    with pytest.raises(dg.UserError, match="erm-a-0 and erm-a-1 ran on different data"):
        dg.report(runs)
    plan(runs, ["erm"], [0, 1])
    assert "ran on different data" in notes(runs)
    assert figure(runs, "erm", "a")["problem"] == "different data"


def test_folds_from_before_and_after_a_change_have_no_mean(tmp_path, data):
    train(runs := tmp_path / "runs", data)
    swap_test_labels(data)
    train(runs, data, unseen="b")
    assert "ran on different data" in notes(runs)
    assert [figure(runs, "erm", fold)["problem"] for fold in ("a", "")] == ["", "different data"]


def test_the_same_data_needs_no_note_wherever_it_lay_and_lost_data_has_one(tmp_path, data):
    train(runs := tmp_path / "runs", data)
    copy = shutil.copytree(data, tmp_path / "machine/data")
    train(runs, copy, seed=1)
    shutil.rmtree(data)
    assert len(dg.report(runs).notes) == 1
    assert figure(runs, "erm", "a")["seeds"] == "2"
    swap_test_labels(copy)
    assert "it was not checked" in notes(runs)


@pytest.mark.parametrize(("folds", "seeds"), [("a", [0, 1]), ("ab", [0])])
def test_shards_with_other_steps_and_image_size_are_not_averaged(tmp_path, folds, seeds):
    plan(tmp_path, ["erm"], seeds, folds, steps=20, image_size=32)
    fabricate(tmp_path, steps=20, image_size=32)
    fabricate(tmp_path, seed=seeds[-1], fold=folds[-1], steps=40, image_size=64)
    assert "differ in image_size (32, 64) and steps (20, 40), so are not" in notes(tmp_path)
    assert figure(tmp_path, "erm", "a" * len(seeds[1:]))["problem"] == "different settings"


def test_steps_that_follow_from_epochs_are_averaged_with_a_note(tmp_path):
    plan(tmp_path, ["erm"], [0, 1], epochs=2)
    fabricate(tmp_path, steps=20)
    fabricate(tmp_path, seed=1, steps=22)
    assert "The runs of erm differ in steps (20, 22)." in notes(tmp_path)
    assert figure(tmp_path, "erm", "a")["mean"] == "0.500000"


def test_rows_that_were_planned_alike_and_ran_otherwise_are_not_paired(tmp_path):
    plan(tmp_path, ["erm", "dp"], [0], steps=20)
    fabricate(tmp_path, steps=20)
    fabricate(tmp_path, "dp", steps=40)
    assert "dp also differs from erm in steps (40 against 20)." in notes(tmp_path)
    assert figure(tmp_path, "dp", quantity="difference")["problem"] == "different settings"


@pytest.mark.parametrize("stored", ["test_domain", "held_out_domains"])
def test_a_row_chosen_on_the_test_domain_is_labelled(tmp_path, stored):
    splits = {"val": split_of({"a": 0.9}), "test": split_of({"a": 0.5})}
    write_run(tmp_path / "run", splits, results={"selection": stored, "in_distribution": []})
    assert "erm [test-domain selection]" in str(dg.report(tmp_path))
    assert "held-out" not in (tmp_path / "report.md").read_text()
    assert "chosen on labels from a test domain" in (tmp_path / "report.tex").read_text()
    assert figure(tmp_path, "erm", "own_splits")["selection"] == "test_domain"


def test_shards_and_further_seeds_in_several_folders_join(tmp_path):
    one, two, more = (tmp_path / name for name in ("one", "two", "more"))
    for folder, seed in ((one, 0), (two, 1)):
        plan(folder, ["erm", "dp"], [0, 1])
        fabricate(folder, "erm", seed, value=0.1 * seed)
        fabricate(folder, "dp", seed, value=0.3)
    fabricate(more, "erm", 0, value=0.9)
    fabricate(more, "erm", 2, value=0.2)
    assert main(["report", *map(str, (one, two, more, one))]) == 0
    assert not list(tmp_path.rglob("report.*"))
    assert "more/erm-a-0 is left out" in notes([one, two, more], out=tmp_path)
    assert figure(tmp_path, "erm", "a")["by_seed"] == "0=0.000000 1=0.100000 2=0.200000"
    assert figure(tmp_path, "dp", quantity="difference")["by_seed"] == "0=0.300000 1=0.200000"


@pytest.mark.parametrize(
    ("second", "rows", "problem"),
    [
        ({"backbone": "resnet50"}, ["erm (resnet18)", "erm (resnet50)"], ""),
        ({"steps": 30}, ["erm (steps=200)", "erm (steps=30)"], ""),
        ({"results": {"data_fingerprint": "1"}}, ["erm in one", "erm in two"], "different data"),
    ],
)
def test_unlike_rows_of_several_folders_are_named_apart(tmp_path, second, rows, problem):
    for name, config in (("one", {}), ("two", second)):
        plan(tmp_path / name, ["erm"], [0])
        fabricate(tmp_path / name, **config)
    dg.report(tmp_path / "one", tmp_path / "two", out=tmp_path)
    found = figure(tmp_path, rows[1], quantity="difference")
    assert (found["baseline"], found["problem"]) == (rows[0], problem)


def test_folders_of_two_data_sets_are_refused(tmp_path):
    plan(tmp_path / "one", ["erm"], [0])
    write_run(tmp_path / "two", {"test": split_of({"a": 0.5})})
    with pytest.raises(dg.UserError, match=r"mixes data sets: data \(one\), toy \(two\)"):
        dg.report(tmp_path / "one", tmp_path / "two")


def test_a_stored_run_that_validated_on_sources_and_on_its_test_domain(tmp_path):
    splits = {"val": split_of({"p": 0.9, "t": 0.8}), "test": split_of({"t": 0.7})}
    write_run(tmp_path / "run", splits)
    assert "erm [test-domain selection]" in str(dg.report(tmp_path))


@pytest.mark.parametrize(("sources", "warned"), [(["b", "full"], True), (["b", "gone"], False)])
def test_a_stored_run_that_took_a_holder_for_a_domain(tmp_path, sources, warned):
    add_images(tmp_path / "data", ["a/full", "b/full"], range(2))
    config = {"dataset": tmp_path / "data", "unseen": "a", "results": {"dataset": "data"}}
    write_run(tmp_path / "run", {"test": split_of({"a": 0.7})}, sources=sources, **config)
    notes = " ".join(dg.report(tmp_path / "run").notes)
    assert ("may have trained on images of their test domain" in notes) == warned


def test_frozen_backbones_of_different_precisions_are_named_for_their_fold(tmp_path):
    engines = {"erm-a": "bf16", "dp-a": "bf16", "erm-b": "int8", "dp-b": "int8"}
    for name, engine in engines.items():
        fabricate(tmp_path, name[:-2], fold=name[-1])
        with (tmp_path / f"{name}-0/config.yaml").open() as file:
            stored = yaml.safe_load(file)
        stored["recorded"] |= {"engine": f"openvino-{engine}", "caches_prefix": True}
        (tmp_path / f"{name}-0/config.yaml").write_text(yaml.dump(stored))
    assert "precisions" not in notes(tmp_path)
    config = tmp_path / "dp-b-0/config.yaml"
    config.write_text(config.read_text().replace("openvino-int8", "null"))
    found = notes(tmp_path)
    assert "On b, the runs computed their frozen backbone in different precisions" in found
    assert "int8 for erm" in found and "float32 for dp" in found
