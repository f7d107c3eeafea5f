"""From a handful of dotted photos to a counter, and the other verbs on points."""

import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageDraw

import dg_keras as dg
from dg_keras.cli import main
from dg_keras.training.plan import make_plan

SMALL = {"backbone": "small_cnn", "precision": "float32", "export": False}


def dotted_photos(folder, count, seed, side=128, width=12, most=9):
    """Draw light discs on dark ground, and write the table of their centres."""
    folder.mkdir()
    draw, rows = np.random.default_rng(seed), ["image_name,x,y"]
    cells = side // (2 * width)
    for number in range(count):
        photo = Image.fromarray(draw.integers(20, 90, (side, side, 3), np.uint8))
        for cell in draw.choice(cells**2, draw.integers(3, most), replace=False):
            x, y = (2 * np.array(divmod(cell, cells)) + draw.uniform(0.7, 1.3, 2)) * width
            ImageDraw.Draw(photo).circle((x, y), width / 2, (230, 220, 120))
            rows.append(f"{number}.png,{x:.1f},{y:.1f}")
        photo.save(folder / f"{number}.png")
    (folder / "points.csv").write_text("\n".join(rows))
    return folder / "points.csv"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("points")


@pytest.fixture(scope="module")
def counter(root):
    table = dotted_photos(root / "dotted", 5, seed=0)
    keys = {"dataset": table, "steps": 80, "lr": 0.005, "out": root / "run", **SMALL}
    assert dg.train(keys) == dg.train(keys)  # The second call finds it finished.
    return dg.load_run(root / "run")


@pytest.fixture(scope="module")
def others(root):
    return dotted_photos(root / "others", 6, seed=1)


def test_five_dotted_photos_make_a_counter(counter, others, root):
    size = counter.config.object_size
    assert counter.config.detector == "heatmap" and 12 <= size <= 18
    with pytest.raises(dg.UserError, match="no split but train"):
        counter.evaluate()
    results = counter.evaluate(others, match_distance=3, draw=root / "drawn")
    scores = results["splits"]["test"]
    assert results["metric"] == "detection_f1" and scores["mean"] > 0.9
    assert scores["metrics"]["count_mae"] < 0.5
    assert "within 3 px" in results.table() and "ap50" not in results.table()
    (found,) = counter.predict(others.with_name("0.png"))
    assert np.median(found.boxes[:, 2:] - found.boxes[:, :2]) == pytest.approx(size)


def test_photos_like_its_own_are_familiar(counter, others):
    assessment = counter.assess(others.parent)
    assert assessment["verdict"] != "unfamiliar", assessment


def test_it_is_scored_on_boxes_by_their_centres(counter, others):
    dataset = dg.load_dataset(others)
    examples = [replace(e, boxes=e.as_boxes(4), points=None) for e in dataset.examples]
    assert counter.evaluate(replace(dataset, examples=examples))["splits"]["test"]["mean"] > 0.9


def test_anyones_predictions_are_scored_against_points(others, tmp_path, capsys):
    rows = ["image_name,score,x1,y1,x2,y2"]
    for example in dg.load_dataset(others).examples:
        rows += [f"{example.name},0.9,{x + 3},{y},{x + 5},{y}" for x, y in example.points]
    (tmp_path / "said.csv").write_text("\n".join(rows))
    words = ["evaluate", "--json", f"--dataset={others}", f"--predictions={tmp_path / 'said.csv'}"]
    for flags, score in [([], 1), (["--match_distance=3.9"], 0)]:
        assert main(words + flags) == 0
        assert json.loads(capsys.readouterr().out)["splits"]["test"]["mean"] == score


def test_dots_adapt_it_to_photos_of_another_scale(counter, root):
    site = dotted_photos(root / "wide", 5, seed=2, side=384, most=40)
    counter.adapt(dataset=site, out=root / "adapted")
    adapted = dg.load_run(root / "adapted")
    assert adapted.results["adaptation"]["scale"] == 1  # Whole, they would be at a third.
    more = dotted_photos(root / "also_wide", 2, seed=3, side=384, most=40)
    assert adapted.evaluate(more)["splits"]["test"]["mean"] > 0.85


def test_one_object_more_does_not_move_the_scale(counter, root):
    counter.adapt(dataset=dotted_photos(root / "alike", 5, seed=2), out=root / "kept")
    assert dg.load_run(root / "kept").results["adaptation"]["scale"] == 1


def test_a_handful_gets_more_views_unless_a_number_is_given(others, tmp_path):
    def plan(**keys):
        return make_plan(dg.Config(dataset=others, out=tmp_path, **SMALL, **keys))

    assert plan(preset="detection_frozen").config.views == 5
    assert plan(preset="detection_frozen", views=2).config.views == 2
    assert plan(detector="fcos", object_size=20).recorded.box_side == 20


def test_large_photos_of_small_objects_are_read_in_tiles(tmp_path):
    table = dotted_photos(tmp_path / "large", 1, seed=4, side=1600, most=30)
    assert make_plan(dg.Config(dataset=table, out=tmp_path / "run", **SMALL)).config.tile


@pytest.mark.slow
def test_it_counts_across_tiles_and_under_mldg(counter, root):
    tables = [dotted_photos(root / name, 2, seed=ord(name), side=256, most=30) for name in "abc"]
    keys = {"unseen": "c", "tile": True, "image_size": 128, "steps": 30, "algo": "mldg"}
    results = dg.train(
        {"dataset": tables, "init_from": counter.path, "out": root / "tiled", **keys, **SMALL}
    )
    assert results["splits"]["test"]["mean"] > 0.9


@pytest.mark.slow
def test_shifts_and_exports_take_a_run_on_points(counter, others, root):
    shifts = counter.evaluate(others, shifts=True)["shifts"]
    assert shifts["unchanged"]["mean"] > 0.9
    for format in ("saved_model", "onnx", "litert"):  # Each is checked against the run.
        counter.export(format)


@pytest.mark.slow
def test_dots_score_and_adapt_a_detector_of_boxes(others, root):
    dataset = dg.load_dataset(dotted_photos(root / "boxed", 5, seed=5, width=20))
    examples = [replace(e, boxes=e.as_boxes(20), points=None) for e in dataset.examples]
    keys = {"unseen": "none", "steps": 40, "pyramid_channels": 32, "out": root / "boxes", **SMALL}
    dg.train({"dataset": replace(dataset, examples=examples), **keys})
    run = dg.load_run(root / "boxes")
    assert run.evaluate(others)["match_distance"] < 20
    run.adapt(dataset=others, out=root / "boxes_adapted")
    tried = dg.load_run(root / "boxes_adapted").results["adaptation"]["cross_validation"]
    assert tried["a refitted head"]["detection_f1"] > 0.5
