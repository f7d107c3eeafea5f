"""A penalty that reaches no trainable weight is warned of, and nothing else is."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import dg_keras as dg
from dg_keras.algorithms import updates
from dg_keras.backend.devices import Devices
from dg_keras.config.namespaces import ALGORITHMS
from tests.algorithms.toys import compiled, flat, stream

INPUTS = np.random.default_rng(0).normal(size=(6, 5)).astype("float32")
BATCH = {"inputs": INPUTS, "labels": np.arange(6) % 3, "domains": np.arange(6) % 2}
ADVICE = "--set hidden=256"


def frozen_classifier(**head):
    keras.utils.set_random_seed(0)
    encoder = keras.Sequential([keras.Input((5,)), keras.layers.Dense(4)])
    encoder.trainable = False
    return dg.Classifier(encoder, 3, **head)


class Own(dg.Algorithm):
    needs = ("features",)

    def __init__(self, network, formula, penalty=1.0):
        super().__init__(network, 2)
        self.formula, self.penalty = formula, penalty
        if formula in (adversary, learns_to_weigh):
            self.critic = self.add_weight((4,), "ones")

    def objective(self, batch):
        return self.formula(self, batch, *self.losses_and_features(batch))


def norms(features):
    return tf.reduce_sum(features**2, axis=1)


def penalty(self, batch, losses, features):
    return self.mean(losses) + self.penalty * self.mean(norms(features))


def penalty_on_each_example(self, batch, losses, features):
    return self.mean(losses + self.penalty * norms(features))


def penalty_from_a_second_pass(self, batch, losses, _):
    features = self.gathered(self.network.features(batch["inputs"]))
    return tf.add_n([self.mean(losses), self.penalty * tf.math.reduce_std(features)]) / 2


def penalty_over_present_domains(self, batch, losses, features):
    means, present = self.domain_means(losses, batch["domains"])
    sizes, _ = self.domain_means(norms(features), batch["domains"])
    return tf.reduce_max(means) - self.penalty * tf.reduce_sum(tf.where(present, sizes, 0))


def adversary(self, batch, losses, features):
    return self.mean(losses) + self.penalty * self.mean(norms(features * self.critic))


def weighs_losses(self, batch, losses, features):
    return self.mean(losses * (1 + self.penalty * norms(features)))


def picks_the_worst(self, batch, losses, features):
    return tf.reduce_max(losses + self.penalty * norms(features))


def learns_to_weigh(self, batch, losses, features):
    weights = tf.sigmoid(tf.reduce_sum(features * self.critic, axis=1))
    return self.mean(weights * losses) - self.penalty * self.mean(tf.math.log(weights))


def mixes_features(self, batch, losses, features):
    logits = self.network.classify(features + features[::-1])
    return self.mean(losses) + self.penalty * self.mean(norms(logits))


def soft_maximum(self, batch, losses, features):
    return tf.reduce_logsumexp((1 + self.penalty) * losses)


IDLE = [
    penalty,
    penalty_on_each_example,
    penalty_from_a_second_pass,
    penalty_over_present_domains,
    adversary,
]
USEFUL = [weighs_losses, picks_the_worst, learns_to_weigh, mixes_features, soft_maximum]


def traced(model):
    step = tf.function(compiled(model, 0.01).train_step, autograph=False)
    return step.get_concrete_function(tf.nest.map_structure(tf.constant, BATCH))


@pytest.mark.parametrize("formula", IDLE + USEFUL)
def test_it_warns_exactly_when_the_penalty_changes_no_weight(formula, caplog):
    def trained(strength):
        model = compiled(Own(frozen_classifier(), formula, strength), 0.01)
        for _ in range(2):
            model.train_step(tf.nest.map_structure(tf.constant, BATCH))
        return flat(model.network.weights)

    traced(Own(frozen_classifier(), formula))
    assert (ADVICE in caplog.text) == np.array_equal(trained(0), trained(30)) == (formula in IDLE)


@pytest.mark.parametrize("formula", IDLE)
def test_a_hidden_layer_ends_the_warning(formula, caplog):
    traced(Own(frozen_classifier(hidden=[4]), formula))
    assert not caplog.text


@pytest.mark.parametrize("name", ALGORITHMS)
def test_no_built_in_method_is_warned_of(name, caplog):
    algorithm = ALGORITHMS[name]
    traced(algorithm(frozen_classifier(hidden=[4] * algorithm.shapes_features), 2))
    assert not caplog.text


@pytest.mark.parametrize(("formula", "count"), [(penalty_on_each_example, 1), (weighs_losses, 0)])
def test_fit_on_two_replicas_warns_once_or_never(formula, count, caplog):
    with Devices(2).scope("float32"):
        model = compiled(Own(frozen_classifier(), formula))
    model.fit(stream(BATCH), verbose=0)
    assert [record.name.split(".")[0] for record in caplog.records] == ["dg_keras"] * count
    assert caplog.text.count(ADVICE) == count


def test_the_search_adds_nothing_to_a_step(monkeypatch):
    def kinds():
        graph = traced(Own(frozen_classifier(), penalty)).graph
        return [op.type for op in graph.get_operations() if op.type != "Placeholder"]

    searched = kinds()
    monkeypatch.setattr(updates, "idle_terms", lambda *_: [])
    assert searched == kinds()
