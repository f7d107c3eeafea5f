"""A head's choice and its figure to expect, where the sources differ in their classes or size."""

import numpy as np

import dg_keras as dg
from dg_keras.training.trials import HeadTrials
from tests.training.test_choice import config_of

CENTRES = {"x": [3, 0, 0], "y": [0, 3, 0], "z": [0, 0, 3]}


def rows_of(**classes_by_domain):
    random, examples = np.random.default_rng(0), []
    for domain, classes in classes_by_domain.items():
        for at, label in enumerate(classes):
            row = random.normal(CENTRES[label], 0.5).astype("f4")
            examples.append(dg.Example(f"{domain}{at}", domain, row, label))
    return examples


def test_a_setting_does_not_win_by_silencing_a_class_of_one_source(tmp_path, monkeypatch):
    train = HeadTrials.train

    def train_and_note(self, plan, *rest):
        self.favour = 1e6 if plan.config.balance_classes else 0
        train(self, plan, *rest)

    monkeypatch.setattr(HeadTrials, "train", train_and_note)
    monkeypatch.setattr(
        HeadTrials, "probabilities", lambda self, rows: np.exp(rows) * [1, 1, self.favour]
    )
    examples = rows_of(a="xy" * 15, b="xy" * 15, c="xyz" * 10, new="xyz" * 5)
    results = dg.train(config_of(examples, tmp_path, choose={"balance_classes": [True, False]}))
    assert results["chosen"]["settings"] == {"balance_classes": True}
    assert results["left_out_sources"]["domains"]["a"] == 0  # The figure keeps the false alarms.
    text = " ".join(results.table().split())
    assert "for want of examples in other sources: z." in text
    assert "of the training images" not in text


def test_a_class_that_a_fold_never_met_is_not_right_by_luck(tmp_path, monkeypatch):
    monkeypatch.setattr(HeadTrials, "probabilities", lambda self, rows: np.exp(rows[:, :2]))
    examples = rows_of(a="x" * 30, b="y" * 30, new="xy" * 5)
    results = dg.train(config_of(examples, tmp_path, choose={"l2": [10.0, 0.001]}))
    assert results["left_out_sources"]["mean"] == 0
    assert results["chosen"]["settings"] == {"l2": 10.0}


def test_the_table_says_that_a_fold_had_little_to_train_on(tmp_path):
    examples = rows_of(a="xy" * 49, b="xy", new="xy" * 5)
    results = dg.train(config_of(examples, tmp_path, choose={}, val_fraction=0))
    assert "had only 2% of the training images" in " ".join(results.table().split())
