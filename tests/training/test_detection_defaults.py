"""Which recipe a detector gets, and that a run keeps the one that it began on."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import yaml
from PIL import Image, ImageDraw

import dg_keras as dg
from dg_keras.metrics.detection import pairwise_iou
from dg_keras.networks.backbones.dinov2 import DINOv2
from dg_keras.networks.backbones.simple_cnns import SmallCNN
from dg_keras.networks.detection.fcos import FCOS
from dg_keras.runs import continuation, migrate
from dg_keras.study.likeness import keys_preventing_average, settings_of
from dg_keras.study.plan_file import PlannedRun
from dg_keras.study.records import Record
from dg_keras.tasks import task_named
from dg_keras.training.plan import make_plan
from dg_keras.training.request import changed_defaults, presets_of, resolve
from tests.training.samples import TINY_FCOS, detection_config

SHAPES = {"disc": "ellipse", "block": "rectangle", "ring": "ellipse"}


def planned(dataset, **keys):
    return make_plan(dg.Config(dataset=dataset, unseen="neon", **keys))


def write_scenes(root, side, sides, per_domain, objects=6):
    """Three classes, whose sides are drawn evenly from the logarithms of a range."""
    random, rows = np.random.default_rng(0), ["image_name,domain,BoxesString,LabelsString"]
    for domain, shade in {"dusk": 50, "noon": 190, "neon": 120}.items():
        for number in range(per_domain):
            picture = Image.fromarray(np.uint8(random.normal(shade, 8, (side, side, 3))))
            pen, boxes, labels = ImageDraw.Draw(picture), [], []
            for width in np.exp(random.uniform(*np.log(sides), objects)).round().astype(int):
                x, y = random.integers(0, side - width + 1, 2)
                box = np.array([x, y, x + width, y + width])
                if any((box[:2] < old[2:]).all() and (old[:2] < box[2:]).all() for old in boxes):
                    continue
                label, ink = random.choice(list(SHAPES)), (255, int(random.integers(90)), 0)
                style = {"outline": ink, "width": width // 5} if label == "ring" else {"fill": ink}
                getattr(pen, SHAPES[label])([x, y, x + width - 1, y + width - 1], **style)
                boxes.append(box)
                labels.append(label)
            picture.save(root / f"{domain}{number}.png")
            corners = ";".join(" ".join(map(str, box)) for box in boxes)
            rows.append(f"{domain}{number}.png,{domain},{corners},{';'.join(labels)}")
    (root / "boxes.csv").write_text("\n".join(rows))
    return root / "boxes.csv"


@pytest.mark.parametrize(
    "keys",
    [{}, {"detector": "faster_rcnn"}, {"backbone": "dinov2_base"}, {"freeze": "all"}, {"lora": 4}],
)
def test_the_default_is_a_frozen_transformer_whose_maps_are_cached(keys, boxes):
    plan = planned(boxes, **keys)
    assert plan.config.backbone.startswith("dinov2") and plan.recorded.caches_prefix
    assert plan.config.freeze == (11 if "lora" in keys else "all")


@pytest.mark.parametrize(
    "keys",
    [
        {"backbone": "resnet18"},
        {"backbone": "small_cnn"},
        {"pretrained": False},
        {"detector": "retinanet"},
        {"detector": "yolov8"},
    ],
)
def test_a_convolutional_network_is_fine_tuned(keys, boxes):
    assert planned(boxes, **keys).config == planned(boxes, preset="detection", **keys).config


def test_a_file_of_weights_gets_the_recipe_of_its_backbone(boxes, tmp_path):
    on_tokens = DINOv2(64, 1, 32, tapped_blocks=[1])
    for backbone, freeze in ((on_tokens, "all"), (SmallCNN((4, 4, 4, 4, 4)), 2)):
        FCOS(backbone, 3, **TINY_FCOS).save(file := tmp_path / f"{freeze}.keras")
        config = planned(boxes, detector_weights=file).config
        assert (config.freeze, config.tapped_blocks) == (freeze, ())


@pytest.mark.parametrize("stages", [5, 6])
def test_freeze_does_not_choose_the_backbone(stages, boxes):
    config = planned(boxes, freeze=stages).config
    assert (config.backbone, config.freeze) == ("dinov2_small", stages)
    assert config.lr == resolve(dg.Config(preset="detection_frozen", freeze=stages)).lr
    assert config.lr < planned(boxes).config.lr / 10


def test_the_released_recipe_keeps_its_name(boxes):
    plan = planned(boxes, preset="detection")
    config = plan.config
    assert (config.backbone, config.freeze, config.lr, config.views) == ("resnet18", 2, 2e-4, None)
    assert (plan.steps, plan.image_size) == (300, 128)
    assert config.settings["fcos"]["distance_activation"] == "relu"


def begin_as_released(dataset, **keys):
    """Its config.yaml, which lacks the settings that came later, and a result."""
    given = dg.Config(dataset=dataset, unseen="neon", preset="detection", **keys)
    plan = make_plan(given, stored_presets=migrate.presets(SimpleNamespace(presets=None)))
    continuation.begin(plan.folder, plan.config, plan.recorded)
    stored = yaml.safe_load(plan.folder.config_file.read_text())
    for key in ("distance_activation", "giou_weight"):
        del stored.get("settings", stored)["fcos"][key]
    for key in ("given", "presets", "automatic"):
        del stored["recorded"][key]
    plan.folder.config_file.write_text(yaml.safe_dump(stored | {"format": 1}))
    plan.folder.results_file.write_text(json.dumps({}))
    return plan


def test_a_run_begun_on_the_earlier_default_goes_on_by_the_same_command(
    boxes, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    begun = begin_as_released(boxes)
    again, longer = planned(boxes), planned(boxes, steps=400)
    assert again.config == begun.config
    assert continuation.is_finished(again.folder, again.config, again.recorded)
    assert not continuation.is_finished(longer.folder, longer.config, longer.recorded)
    assert planned(boxes, seed=1).config.backbone == "dinov2_small"
    other = planned(boxes, giou_weight=3)
    with pytest.raises(dg.UserError, match=r"giou_weight was 1\.0, and is now 3"):
        continuation.is_finished(other.folder, other.config, other.recorded)


def begin(plan, **changes):
    """Store the run as a version with other defaults would have."""
    continuation.begin(plan.folder, plan.config.replace(**changes), plan.recorded)
    plan.folder.results_file.write_text("{}")


def goes_on(plan):
    return continuation.is_finished(plan.folder, plan.config, plan.recorded)


def test_a_begun_runs_config_is_its_preset(boxes, tmp_path):
    plan = planned(boxes, out=tmp_path, algo="mldg_gn")
    begin(plan, lr=0.5, mldg_gn={"beta": 1.0}, fcos={"head_convs": 3})
    again = planned(boxes, out=tmp_path, algo="mldg_gn")
    assert goes_on(again) and again.config.lr == 0.5
    lr = resolve(dg.Config(preset="detection_frozen")).lr
    with pytest.raises(dg.UserError, match=rf"lr was 0\.5, and is now {lr}"):
        goes_on(planned(boxes, out=tmp_path, algo="mldg_gn", preset="detection_frozen"))


@pytest.mark.parametrize(
    "keys", [{"lr": 0.5}, {"nms_iou": 0.1}, {"algo": "dp"}, {"preset": "detection"}], ids=str
)
def test_a_command_that_drops_what_was_given_is_another_run(keys, boxes, tmp_path):
    begin(planned(boxes, out=tmp_path, **keys))
    assert goes_on(planned(boxes, out=tmp_path, **keys))
    with pytest.raises(dg.UserError, match="holds a different run"):
        goes_on(planned(boxes, out=tmp_path))


def test_another_recipe_in_a_used_folder_is_refused_as_such(folders, tmp_path):
    begin(planned(folders, out=tmp_path))
    with pytest.raises(dg.UserError, match="holds a different run"):
        goes_on(planned(folders, out=tmp_path, backbone="small_cnn"))


def test_a_run_on_an_earlier_default_hands_it_to_those_that_name_no_recipe(boxes, tmp_path):
    begun = begin_as_released(boxes, out=tmp_path)
    given, task = dg.Config(dataset=boxes, unseen="neon"), task_named("detection")
    kept = changed_defaults(given, task, begun.folder)
    assert kept == {"backbone": "resnet18"}
    later = make_plan(given, kept=kept, stored_presets=presets_of([begun.folder]))
    assert later.config == begun.config.replace(out=None)
    named = make_plan(given.replace(preset="detection_frozen"), kept=kept)
    assert named.config.backbone == "dinov2_small"
    for own in ({"backbone": "resnet18"}, {"init_from": tmp_path}):
        assert changed_defaults(given.replace(**own), task, begun.folder) == {}


def test_a_released_run_is_averaged_with_a_later_seed(boxes, tmp_path):
    old = begin_as_released(boxes, out=tmp_path / "0")
    given = dg.Config(dataset=boxes, unseen="neon", preset="detection", seed=1, out=tmp_path / "1")
    new = make_plan(given, stored_presets=presets_of([old.folder]))
    continuation.begin(new.folder, new.config, new.recorded)
    place = {"folder": "", "method": "erm", "fold": "neon", "config": {}}
    runs = [Record(PlannedRun(**place, seed=own.config.seed), own.folder) for own in (old, new)]
    assert settings_of(runs[0])["fcos.distance_activation"] == "relu"
    assert keys_preventing_average(runs) == []


def test_only_a_users_own_unused_views_are_warned_of(boxes, caplog):
    assert planned(boxes, augment=()).config.views is None
    assert "views is not used" not in caplog.text
    planned(boxes, augment=(), views=3)
    assert "views is not used" in caplog.text


@pytest.mark.parametrize(("box", "size"), [(16, 256), (2, 512), (40, 128)])
def test_small_objects_enlarge_the_image_until_they_are_two_tokens_wide(box, size, tmp_path):
    scenes = write_scenes(tmp_path, 128, (box, box), per_domain=3)
    assert planned(scenes).image_size == size
    assert planned(scenes, backbone="resnet18").image_size == 128


def test_with_one_validation_domain_the_threshold_suits_the_training_domains_too(boxes, tmp_path):
    keys = {"val_domains": "neon", "choose_threshold": "sources", "steps": 1, "lr": 0}
    counting = dg.train(detection_config(boxes, tmp_path, **keys))["counting"]
    run, errors = dg.load_run(tmp_path), []
    sources = [e for e in dg.load_dataset(boxes).examples if e.domain != "sketch"]
    answers = run.predict([e.source for e in sources], threshold=0)
    for example, found in zip(sources, answers, strict=True):
        counts = (found.scores[:, None] > np.float32(np.arange(1, 100) / 100)).sum(axis=0)
        errors.append(abs(counts - len(example.box_labels)))
    errors = np.mean(errors, axis=0)  # The domains are of one size.
    assert counting["source"] == "sources"
    assert errors[round(100 * counting["threshold"]) - 1] == errors.min() < errors.max()


@pytest.mark.slow
def test_the_default_finds_three_classes_from_8_px_to_the_whole_image(tmp_path):
    scenes = write_scenes(tmp_path, 128, (8, 128), per_domain=60)
    only_the_model = {"export": False, "leave_out_sources": False}
    dg.train({"dataset": scenes, "unseen": "neon", "out": tmp_path / "run", **only_the_model})
    examples = [e for e in dg.load_dataset(scenes).examples if e.domain == "neon"]
    found, hits = dg.load_run(tmp_path / "run").predict([e.source for e in examples]), {}
    for example, own in zip(examples, found, strict=True):
        overlaps = pairwise_iou(example.boxes, own.boxes)
        same = np.array(example.box_labels)[:, None] == np.array(own.labels, str)
        for box, hit in zip(example.boxes, (same & (overlaps > 0.5)).any(axis=1), strict=True):
            hits.setdefault(min(int(np.log2(box[2] - box[0])), 6), []).append(hit)
    recalls = {2**power: np.mean(own) for power, own in sorted(hits.items())}
    assert list(recalls) == [8, 16, 32, 64] and min(recalls.values()) > 0.7


@pytest.mark.parametrize(
    "keys, message",
    [
        ({"detector": "yolov8", "lora": 4}, "neither lora nor tapped_blocks"),
        ({"detector": "yolov8", "tapped_blocks": [3]}, "neither lora nor tapped_blocks"),
        ({"descriptions": {"disc": "a round thing"}}, "for a classifier's classes"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(keys, message, boxes):
    with pytest.raises(dg.UserError, match=message):
        make_plan(dg.Config(dataset=boxes, unseen="neon", **keys))
