"""A tiled run, from training to counts."""

import csv
import json
import logging
import shutil
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from tensorflow.core.protobuf import saved_model_pb2

import dg_keras as dg
from dg_keras.cli import main
from dg_keras.predict.model import predictor_for
from dg_keras.runs.run_folder import RunFolder
from dg_keras.tasks import task_named
from dg_keras.training.building import starting_network
from dg_keras.training.plan import make_plan
from dg_keras.training.selection import choose_threshold
from tests.cli.overriding import overridden
from tests.training.samples import assert_same_state, detection_config


def rows_of(path):
    return list(csv.DictReader(path.open()))


@pytest.fixture(scope="module")
def config(boxes, tmp_path_factory):
    """Of a finished run, on 128 px images in tiles of 64."""
    out = tmp_path_factory.mktemp("tiled")
    config = detection_config(boxes, out, tile=True, tile_overlap=16, export=True)
    config = config.replace(steps=80, validate_every=80, log_every=80)
    dg.train(config)
    return config


@pytest.fixture(scope="module")
def field(boxes, config, tmp_path_factory):
    """A folder in which `predict` has run on sound and broken files."""
    root = tmp_path_factory.mktemp("field")
    photos = root / "images"
    photos.mkdir()
    pixels = np.asarray(Image.open(boxes.parent / "cartoon1.png"))
    Image.fromarray(np.tile(pixels, (5, 7, 1))).save(photos / "a_large.jpg")
    Image.fromarray(pixels[:40, :50]).save(photos / "b_small.png")
    Image.fromarray(np.tile(pixels, (4, 4, 1))).save(photos / "d.png")
    Image.fromarray(pixels[::-1]).save(photos / "unlisted.png")
    (photos / "c_cut.jpg").write_bytes((photos / "a_large.jpg").read_bytes()[:3000])
    (photos / "e_text.jpg").write_text("not a picture")
    plots = {"a_large.jpg": "=1", "b_small.png": "=1", "c_cut.jpg": 2, "d.png": 2, "e_text.jpg": 3}
    (root / "plots.csv").write_text(
        "image,site,Plot\n" + "".join(f"{name},north,{plot}\n" for name, plot in plots.items())
    )
    files = {"images": "images", "out": "found.csv", "coco": "found.json", "side_csv": "plots.csv"}
    flags = [f"--{flag}={root / name}" for flag, name in files.items()]
    assert main(["predict", f"--run={config.out}", *flags, "--total_by=site,plot"]) == 2
    return root


def test_the_threshold_is_the_best_on_validation_and_is_stored(config, boxes):
    folder = RunFolder(config.out)
    results, found = (
        folder.read_results(),
        task_named("detection").read_predictions(folder.predictions / "val.csv"),
    )
    val = [e for e in dg.load_dataset(boxes).examples if e.name in found]

    def error(threshold):
        errors = {e: abs((found[e.name].scores > threshold).sum() - len(e.boxes)) for e in val}
        domains = {e.domain for e in val}
        return np.mean([np.mean([errors[e] for e in val if e.domain == d]) for d in domains])

    threshold = dg.load_model(config.out).score_threshold
    assert results["counting"] == {"threshold": threshold, "source": "validation"}
    assert error(threshold) == min(error(percent / 100) for percent in range(1, 100)) < error(0.01)
    reported = [d["metrics"]["count_mae"] for d in results["splits"]["val"]["domains"].values()]
    assert np.mean(reported) == pytest.approx(error(threshold))


def test_evaluate_tiles_as_training_did(config, capsys):
    assert main(["evaluate", f"--run={config.out}", "--json"]) == 0
    again, results = json.loads(capsys.readouterr().out), RunFolder(config.out).read_results()
    assert again == {key: results[key] for key in again}


def test_the_saved_model_counts_what_predict_counts(config, field):
    rows, found = (
        rows_of(field / "found.counts.csv"),
        task_named("detection").read_predictions(field / "found.csv"),
    )
    names = [row["image_name"] for row in rows]
    assert names == list(found) == ["a_large.jpg", "b_small.png", "d.png", "unlisted.png"]
    model = tf.saved_model.load(str(RunFolder(config.out).saved_model))
    encoded = tf.constant([(field / "images" / name).read_bytes() for name in names])
    served = model.signatures["serving_default"](image_bytes=encoded)
    assert served["count"].numpy().tolist() == [int(row["count"]) for row in rows]
    assert 0 < served["count"][0] < served["num_detections"][0] > 300
    for at, name in enumerate(names):
        used = served["num_detections"][at]
        np.testing.assert_allclose(served["scores"][at, :used], found[name].scores, atol=1e-6)
        np.testing.assert_allclose(
            np.sort(served["boxes"][at, :used], axis=0),
            np.sort(found[name].boxes, axis=0),
            atol=1e-2,
        )
        assert not np.any(served["boxes"][at, used:])
    assert (found["b_small.png"].boxes <= [50, 40, 50, 40]).all()


def test_python_counts_and_tiles_as_the_command_does(config, field):
    run, rows = dg.load_run(config.out), rows_of(field / "found.counts.csv")[:2]
    found = task_named("detection").read_predictions(field / "found.csv")
    arrays = [np.asarray(Image.open(field / "images" / "b_small.png"))]
    items = run.predict([field / "images/a_large.jpg", *arrays])
    for item, row in zip(items, rows, strict=True):
        assert item.count == len(item.labels) == int(row["count"])
        np.testing.assert_array_equal(item.boxes, found[row["image_name"]].boxes[: item.count])
    (everything,) = run.predict(arrays, threshold=0)
    assert everything.count == len(found["b_small.png"].labels) > items[1].count


def test_the_saved_model_carries_no_text_through_its_loops(config):
    """A GPU cannot be handed a list or a ragged tensor of strings."""
    saved = saved_model_pb2.SavedModel()
    saved.ParseFromString((RunFolder(config.out).saved_model / "saved_model.pb").read_bytes())
    nodes = [n for f in saved.meta_graphs[0].graph_def.library.function for n in f.node_def]
    holders = [node for node in nodes if node.op.startswith(("TensorList", "Ragged"))]
    kinds = {value.type for node in holders for value in node.attr.values()}
    assert tf.float32.as_datatype_enum in kinds
    assert tf.string.as_datatype_enum not in kinds


def test_totals_add_up_and_show_what_they_lack(field):
    a, b, d, unlisted = (int(row["count"]) for row in rows_of(field / "found.counts.csv"))
    assert a > d > 0
    columns = ("site", "Plot", "images", "broken_images", "count")
    assert [tuple(map(row.get, columns)) for row in rows_of(field / "found.totals.csv")] == [
        ("", "", "1", "0", str(unlisted)),
        ("north", "2", "1", "1", str(d)),
        ("north", "3", "0", "1", ""),
        ("north", "'=1", "2", "0", str(a + b)),
    ]


def test_the_coco_file_reads_back_as_the_counted_boxes(field):
    dataset = dg.load_dataset(field / "found.json")
    found = task_named("detection").read_predictions(field / "found.csv")
    assert not dataset.problems
    for example, row in zip(dataset.examples, rows_of(field / "found.counts.csv"), strict=True):
        assert example.source == field / "images" / row["image_name"]
        by_class = {key[6:]: int(n) for key, n in row.items() if key.startswith("count_")}
        assert Counter(example.box_labels) == Counter(by_class)
        counted = found[example.name].boxes[: int(row["count"])]
        np.testing.assert_allclose(example.boxes, counted, atol=0.011)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--total_by=plot", "needs --side_csv"),
        ("--side_csv=plots.csv", "Choose from: site, Plot"),
        ("--side_csv=plots.csv --total_by=farm", "Unknown column"),
        ("--side_csv=plots.csv --total_by=plot --out=plots.csv", "would overwrite the side CSV"),
        ("--side_csv=plots.csv --total_by=plot --images=images/unlisted.png", "lists none"),
    ],
)
def test_a_mistake_in_totals_is_named_first(config, field, flags, cause, capsys, monkeypatch):
    monkeypatch.chdir(field)
    usual = [f"--run={config.out}", "--images=images", "--out=new.csv"]
    assert main(overridden(["predict", *usual], *flags.split())) == 2
    assert cause in capsys.readouterr().err
    assert not (field / "new.csv").exists()


@pytest.mark.slow
def test_a_tiled_run_resumes_exactly_and_is_the_same_on_two_devices(config, tmp_path):
    short = config.replace(steps=8, validate_every=4, export=False)
    for out, changes in (
        ("one", {}),
        ("two", {"devices": 2}),
        ("resumed", {"steps": 4}),
        ("resumed", {}),
    ):
        dg.train(short.replace(out=tmp_path / out, **changes))
    assert_same_state(tmp_path / "one", tmp_path / "resumed")
    assert_same_state(tmp_path / "one", tmp_path / "two", 1e-4, ("network",))


def test_init_from_brings_the_architecture_and_tiles_but_not_the_threshold(config, boxes):
    plan = make_plan(dg.Config(dataset=boxes, unseen="none", init_from=config.out, nms_iou=0.3))
    network, earlier = starting_network(plan, []), dg.load_model(config.out)
    assert (plan.config.image_size, plan.config.tile) == (64, True)
    assert (network.nms_iou, network.min_score) == (0.3, 0.01)
    assert network.score_threshold == 0.5 != earlier.score_threshold
    for ours, theirs in zip(network.get_weights(), earlier.get_weights(), strict=True):
        np.testing.assert_array_equal(ours, theirs)
    assert make_plan(plan.config).config == plan.config
    assert list(plan.recorded.checksums) == ["init_from"]


@pytest.mark.parametrize(
    ("change", "source"), [({"val_fraction": 0}, "default"), ({"choose_threshold": False}, "given")]
)
def test_the_threshold_may_stay_as_it_is(config, change, source, caplog):
    plan = make_plan(config.replace(**change))
    predictor = predictor_for(plan.config, SimpleNamespace(score_threshold=0.5), [])
    val = plan.splits.parts.get("val", [])
    with caplog.at_level(logging.INFO):
        counting, _ = choose_threshold(predictor, plan.config, [], val, lambda examples: {})
    assert counting == {"counting": {"threshold": 0.5, "source": source}}
    assert ("threshold stays at 0.5" in caplog.text) == (source == "default")


def test_an_epoch_takes_as_many_crops_as_an_image_holds(boxes):
    whole = detection_config(boxes, None, steps=None, epochs=2, batch_size=1)
    steps = make_plan(whole).steps
    assert make_plan(whole.replace(tile=True)).steps == 4 * steps
    halved = make_plan(whole.replace(tile=True, tile_scale=0.5))
    assert halved.steps == steps
    sides = [max(box[2:] - box[:2]) for e in halved.splits.parts["train"] for box in e.boxes]
    assert np.mean(np.array(sides) <= halved.config.tile_overlap) >= 0.94
    assert make_plan(halved.config).config == halved.config


@pytest.mark.parametrize(
    ("changes", "warning"),
    [
        ({"image_size": 32}, "Train with --tile"),
        ({"image_size": 32, "tile": True, "tile_scale": 0.25}, "a higher tile_scale"),
        ({"image_size": 32, "tile": True}, "longer than a tile"),
        ({"image_size": 128, "tile_overlap": 9}, "not used without --tile"),
        ({"image_size": 128}, None),
    ],
)
def test_a_scale_that_will_not_work_is_warned_of(boxes, changes, warning, caplog):
    with caplog.at_level(logging.WARNING):
        make_plan(detection_config(boxes, None, **changes))
    about_scale = [message for message in caplog.messages if "tile" in message]
    assert [warning in message for message in about_scale] == [True] * bool(warning)


def test_an_overlap_of_over_half_a_tile_is_refused(boxes):
    with pytest.raises(dg.UserError, match="from 8 to 32"):
        make_plan(detection_config(boxes, None, tile=True, tile_overlap=33))


def test_evaluate_reads_a_copy_of_its_data_as_the_run_did_and_other_data_as_given(
    config, boxes, tmp_path, capsys
):
    def tested(*flags):
        assert main(["evaluate", f"--run={run}", "--json", *flags]) == 0
        return list(json.loads(capsys.readouterr().out)["splits"]["test"]["domains"])

    run = shutil.copytree(config.out, tmp_path / "run")
    # As if the manifest's domains had come from the names, which start with them.
    text = (run / "config.yaml").read_text()
    (run / "config.yaml").write_text(
        text.replace("domain_pattern: null", "domain_pattern: ([a-z]+)")
    )
    copy = shutil.copytree(boxes.parent, tmp_path / "copy") / boxes.name
    copy.write_text(copy.read_text().replace(",sketch,", ",pencil,"))
    assert tested(f"--dataset={copy}") == ["sketch"]
    copy.write_text("\n".join(copy.read_text().splitlines()[::27]))
    assert tested(f"--dataset={copy}") == ["pencil"]
