"""A detector that finds nothing must not win where many images are empty."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dg_keras.cli import main
from dg_keras.data.dataset import DomainDataset, Example
from dg_keras.data.prediction import Prediction
from dg_keras.data.splits.splitting import split_dataset
from dg_keras.metrics.detection import best_threshold, mean_f1
from dg_keras.metrics.scoring import selection_score, selection_weights
from dg_keras.runs.results import metric_for, selection_metric

BOX = [4, 4, 20, 20]
HIT, FALSE_ALARM, MISS, CLEAN = (1, 1), (0, 1), (1, 0), (0, 0)


def evaluate(folder, capsys, domains, name="boxes"):
    """`domains` holds each image's numbers of true and predicted boxes, 0 or 1."""
    truth, said = ["image_name,BoxesString,domain,split"], ["image_name,score,x1,y1,x2,y2"]
    for domain, images in domains.items():
        for at, (true, predicted) in enumerate(images):
            truth.append(f"{domain}{at}.png,{'4 4 20 20' if true else 'no_box'},{domain},test")
            said.append(f"{domain}{at}.png,{'0.9,4,4,20,20' if predicted else ',,,,'}")
    (folder / f"{name}.csv").write_text("\n".join(truth))
    (folder / "said.csv").write_text("\n".join(said))
    command = ["evaluate", f"--dataset={folder}/{name}.csv", f"--predictions={folder}/said.csv"]
    assert main(command) == 0
    text = capsys.readouterr().out
    assert main([*command, "--json"]) == 0
    return json.loads(capsys.readouterr().out), text


def test_finding_nothing_scores_nothing_and_false_alarms_cost(tmp_path, capsys):
    blind, _ = evaluate(tmp_path, capsys, {"a": [MISS] * 10 + [CLEAN] * 90})
    useful, text = evaluate(tmp_path, capsys, {"a": [HIT] * 10 + [FALSE_ALARM] * 12 + [CLEAN] * 78})
    assert blind["metric"] == useful["metric"] == "detection_f1"
    assert (blind["splits"]["test"]["mean"], blind["splits"]["test"]["metrics"]["ada"]) == (0, 0.9)
    precision, recall = 10 / 22, 1
    expected = 2 * precision * recall / (precision + recall)
    assert useful["splits"]["test"]["mean"] == pytest.approx(expected)
    assert "detection F1" in text and text.index("62.5") < text.index("88.0")


def test_a_domain_with_no_objects_earns_nothing_but_its_false_alarms_cost(tmp_path, capsys):
    full = {"a": [HIT] * 6 + [MISS] * 2, "b": [HIT] * 4}
    clean, _ = evaluate(tmp_path, capsys, full | {"c": [CLEAN] * 9})
    noisy, text = evaluate(tmp_path, capsys, full | {"c": [CLEAN] * 6 + [FALSE_ALARM] * 3})
    assert clean["splits"]["test"]["mean"] == pytest.approx((12 / 14 + 1) / 2)
    test = noisy["splits"]["test"]
    assert [domain["value"] for domain in test["domains"].values()] == [12 / 14, 1, None]
    assert (test["mean"], test["worst"]) == pytest.approx(((12 / 16 + 8 / 9) / 2, 12 / 16))
    assert "no objects" in text and "3 false alarms" in text


@pytest.mark.parametrize(
    ("name", "images"),
    [
        ("official_test", [MISS] + [CLEAN] * 9),  # The wheat benchmark's.
        ("boxes", [MISS] * 80 + [CLEAN] * 20),
        ("boxes", [CLEAN] * 8 + [FALSE_ALARM] * 2),
    ],
)
def test_other_data_keeps_detection_accuracy(tmp_path, capsys, name, images):
    results, _ = evaluate(tmp_path, capsys, {"a": images}, name)
    assert results["metric"] == "detection_accuracy"
    assert results["splits"]["test"]["mean"] == images.count(CLEAN) / len(images)


@given(st.lists(st.tuples(*[st.integers(0, 5)] * 3), min_size=1, max_size=4), st.data())
def test_a_false_alarm_never_helps(domains, data):
    boxes = np.array([(hits + misses, hits + alarms, hits) for hits, misses, alarms in domains])
    worse = boxes.copy()
    worse[data.draw(st.integers(0, len(boxes) - 1)), 1] += 1
    assert not mean_f1(worse) > mean_f1(boxes)


def image(name, domain, objects, split=None):
    boxes = np.reshape([BOX] * objects, (-1, 4)).astype(float)
    return Example(name, domain, name.encode(), None, boxes, ("fox",) * objects, split)


def data_with(empty, split_of=lambda domain: None):
    """Forty images in each domain, of which so many are empty."""
    examples = [
        image(f"{domain}{at}", domain, int(at >= count), split_of(domain))
        for domain, count in empty.items()
        for at in range(40)
    ]
    return DomainDataset("traps", "detection", examples)


@pytest.mark.parametrize("empty", [12, 36, 40])
def test_every_fold_leads_with_one_score_and_no_test_label_steers_selection(empty):
    data = data_with({"a": 0, "b": 0, "c": 0, "d": empty})
    for seed, unseen in enumerate("abcd"):
        splits = split_dataset(data, unseen=[unseen], seed=seed)
        assert metric_for(data, splits) == "detection_f1"
        expected = "detection_accuracy" if unseen == "d" else "detection_f1"
        assert selection_metric(data, splits) == expected


def test_one_of_the_datas_own_splits_is_enough():
    own = {"a": "train", "b": "train", "c": "val", "d": "test"}
    for domain, selected_by in (("c", "detection_f1"), ("d", "detection_accuracy")):
        data = data_with(dict.fromkeys(own, 0) | {domain: 12}, own.get)
        splits = split_dataset(data)
        assert metric_for(data, splits) == "detection_f1"
        assert selection_metric(data, splits) == selected_by


def test_the_counting_threshold_does_not_go_blind():
    """Counting nothing is off by 10 objects, and the best threshold by 12."""
    examples = [image(f"{at}", "a", int(at < 10)) for at in range(100)]
    scores = [[0.6]] * 22 + [[0.2]] * 30 + [[]] * 48
    said = {
        example.name: Prediction(("fox",) * len(own), np.array(own), np.array([BOX] * len(own)))
        for example, own in zip(examples, scores, strict=True)
    }
    assert 0.2 <= best_threshold(examples, said) < 0.6


def test_a_detector_that_hits_nothing_is_not_selected_for_a_few_empty_images():
    def score(value, hits):
        boxes = {"true": 80, "predicted": 5 * hits, "hits": hits}
        return selection_score([{"value": value, "count": 100, "boxes": boxes}], "accuracy")

    assert (score(0.2, hits=0), score(0.15, hits=30)) == (0, 0.15)


def test_only_tiny_domains_lose_their_vote():
    assert selection_weights([5, 40, 400]).tolist() == [1, 1, 1]
    assert selection_weights([100, 300, 1, 4]).tolist() == [1, 1, 1 / 200, 4 / 200]
    assert selection_weights([1, 4]).tolist() == [0.25, 1]
