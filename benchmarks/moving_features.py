"""MLDG and its variants against ERM, with features that move: LoRA in DINOv2's last block.

    python benchmarks/moving_features.py $DG_KERAS_DATA/white_cells OUT

Each domain is unseen in turn. For each of them, every method tries four settings, leaving out each
source in turn. The best then trains with every seed, and its last step is scored. That search is
made once, not for each seed, so the intervals do not cover it.

A sweep would spend most of its time in building and storing its 540 networks. Here one network
starts again each time. OUT keeps every result, so the command resumes; `--methods` shares it out.
"""

import argparse
import functools
import itertools
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import dg_keras as dg
from dg_keras import files
from dg_keras.data.dataset import images_of
from dg_keras.metrics.intervals import resampled_interval
from dg_keras.networks.backbones.catalogue import backbone_spec
from dg_keras.networks.backbones.engine import Engine
from dg_keras.networks.classifier import FeatureScaling
from dg_keras.pipeline.inference_batches import image_batches
from dg_keras.pipeline.preprocessing import stretched
from dg_keras.pipeline.sampling import Sampler
from dg_keras.study.scores import Score
from dg_keras.training.building import build_optimizer

SIZE, FREEZE, RANK = 112, 12, 8
STEPS, BATCH_SIZE, LR = 150, 48, 0.01
L2 = (0.003, 0.03)
SEARCH_SEED = 1000
# An inner step of 0.003 hardly changes the meta-test loss, and one of 0.1 already raises it.
METHODS = {
    "erm": (dg.ERM, {}, "sampling", ("uniform", "balanced")),
    "mldg": (dg.MLDG, {}, "alpha", (0.02, 0.06)),
    "first_order": (dg.MLDG, {"first_order": True}, "alpha", (0.02, 0.06)),
    "no_inner_step": (dg.MLDG, {"first_order": True, "alpha": 0.0}, "beta", (0.33, 1.0)),
    "mldg_gc": (dg.MLDGGC, {}, "alpha", (0.05, 0.5)),
    "mldg_gn": (dg.MLDGGN, {"alpha": 0.03}, "beta", (0.001, 0.01)),
}
"""Each row's class, its fixed settings, and the one that it searches besides `l2`."""


class ScaledFeatures(keras.Layer):
    """The backbone's features, centred and scaled as those of the default's head are."""

    def __init__(self, backbone: keras.Layer) -> None:
        super().__init__()
        self.backbone, self.scaling = backbone, FeatureScaling(backbone.width)
        self.built = True

    def call(self, prefix: Mapping[str, tf.Tensor]) -> tf.Tensor:
        return self.scaling(self.backbone(prefix))


class Bench:
    """The one network, and every image's tokens as they enter its last block."""

    def __init__(self, data: str, out: Path) -> None:
        dataset, self.out = dg.load_dataset(data), out
        self.names, examples = list(dataset.domains), dataset.examples
        self.domains = np.int32([self.names.index(each.domain) for each in examples])
        self.labels = np.int32([dataset.classes.index(each.label) for each in examples])
        backbone = backbone_spec("dinov2_small").create(SIZE, freeze=FREEZE, lora=RANK)
        backbone.fold_attention = True
        if not (file := out / "tokens.npy").exists():
            engine = Engine.nearest("float32")
            prefix = tf.function(engine.applied(backbone.prefix) if engine else backbone.prefix)
            batches = image_batches(images_of(examples), stretched, SIZE, BATCH_SIZE)
            save(file, np.concatenate([prefix(pixels)[f"stage_{FREEZE}"] for pixels, _ in batches]))
        self.tokens = tf.constant(np.load(file))
        self.pretrained_features = backbone(self.inputs(np.arange(len(examples)))).numpy()
        self.network = dg.Classifier(ScaledFeatures(backbone), len(dataset.classes))
        self.network.class_layer.build(self.pretrained_features.shape)
        self.network.built = True
        self.logits = tf.function(lambda at: self.network(self.inputs(at)), reduce_retracing=True)

    def inputs(self, positions: tf.Tensor) -> dict[str, tf.Tensor]:
        return {f"stage_{FREEZE}": tf.gather(self.tokens, positions)}

    def restart(self, train: np.ndarray, seed: int) -> None:
        """Give the network a seed's first weights, which all methods share."""
        encoder, generator = self.network.encoder, np.random.default_rng(seed)
        encoder.scaling.adapt(self.pretrained_features[train])
        for weight in self.network.trainable_weights:
            weight.assign(np.zeros(weight.shape))
        for down in encoder.backbone.adapters[0].downs:
            down.assign(generator.uniform(-1, 1, down.shape) / down.shape[0] ** 0.5)


class Candidate:
    """A method with its settings. Its step is traced once, and serves every fold and seed."""

    def __init__(self, bench: Bench, method: str, l2: float, value: Any) -> None:
        kind, fixed, key, _ = METHODS[method]
        settings = {**fixed, "l2": l2, key: value}
        self.bench, self.title = bench, f"l2={l2},{key}={value}"
        self.folder = bench.out / method / self.title
        self.sampling = settings.pop("sampling", kind.sampling)
        self.algorithm = kind(bench.network, len(bench.names), **settings)
        self.algorithm.compile(build_optimizer(dg.Config(lr=LR, schedule="cosine"), STEPS))
        self.algorithm.build_optimizer()
        self.step = tf.function(self._step, [tf.TensorSpec([None], tf.int64)], autograph=False)

    def hits(self, domain: int, seed: int, also_without: int | None = None) -> np.ndarray:
        """Train without a domain, and tell which of its images the model gets right."""
        bench, left_out = self.bench, sorted({domain, also_without} - {None})
        file = self.folder / f"{'+'.join(bench.names[at] for at in left_out)}-{seed}.npy"
        is_left_out = np.isin(bench.domains, left_out)
        scored = np.flatnonzero(is_left_out)
        if not file.exists():
            self._train(np.flatnonzero(~is_left_out), seed)
            save(file, np.argmax(bench.logits(scored), axis=1) == bench.labels[scored])
        return np.load(file)[bench.domains[scored] == domain]

    def on_left_out_sources(self, unseen: int) -> float:
        sources = (at for at in range(len(self.bench.names)) if at != unseen)
        return fmean(self.hits(at, SEARCH_SEED, also_without=unseen).mean() for at in sources)

    def _train(self, train: np.ndarray, seed: int) -> None:
        self.bench.restart(train, seed)
        for state in self.algorithm.optimizer.variables:
            state.assign(np.zeros(state.shape))
        # The traced step holds one seed, so the count of steps gives each seed its own draws.
        self.algorithm.steps_taken.assign(seed * STEPS)
        sampler = Sampler(self.bench.domains[train], BATCH_SIZE, self.sampling, seed)
        for step in range(STEPS):
            self.step(train[sampler.batch(step)])

    def _step(self, positions: tf.Tensor) -> dict[str, tf.Tensor]:
        bench = self.bench
        labels, domains = tf.gather(bench.labels, positions), tf.gather(bench.domains, positions)
        batch = {"inputs": bench.inputs(positions), "labels": labels, "domains": domains}
        return self.algorithm.train_step(batch)


def save(file: Path, values: np.ndarray) -> None:
    with files.atomic(file) as path, path.open("wb") as opened:
        np.save(opened, values)


def search(bench: Bench, method: str) -> list[Candidate]:
    """Choose a method's settings for each unseen domain, which has no say in its own."""
    settings = itertools.product(L2, METHODS[method][-1])
    candidates = [Candidate(bench, method, l2, value) for l2, value in settings]
    return [
        max(candidates, key=functools.partial(Candidate.on_left_out_sources, unseen=at))
        for at in range(len(bench.names))
    ]


def mean_score(method: str, hits: list[list[np.ndarray]]) -> Score:
    by_seed = {seed: fmean(map(np.mean, own)) for seed, own in enumerate(hits)}
    return Score(method, None, "test", "mean", by_seed=by_seed)


def difference(ours: list[list[np.ndarray]], erm: list[list[np.ndarray]]) -> Score:
    """Compare a row with ERM as a report does: over seeds and images, allowing for all rows."""
    comparisons, sizes = len(METHODS) - 1, [len(own) for own in erm[0]]
    by_image = [np.mean([np.concatenate(own) for own in hits], axis=0) for hits in (ours, erm)]
    weights, units = 1 / np.repeat(sizes, sizes), np.arange(sum(sizes))
    interval = resampled_interval(by_image[0] - by_image[1], weights, units, comparisons)
    found = mean_score("", ours).minus(mean_score("erm", erm), "difference")
    return replace(found, comparisons=comparisons, over_images=interval)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data")
    parser.add_argument("out", type=Path)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--methods", nargs="+", choices=list(METHODS), default=list(METHODS))
    given = parser.parse_args()
    bench = Bench(given.data, given.out)
    chosen = {method: search(bench, method) for method in given.methods}
    hits: dict[str, list[list[np.ndarray]]] = {method: [] for method in chosen}
    for seed, method in itertools.product(range(given.seeds), chosen):
        hits[method].append([own.hits(at, seed) for at, own in enumerate(chosen[method])])

    for method, winners in chosen.items():
        print(f"{method}: {mean_score(method, hits[method])}")
        if method != "erm" and "erm" in hits:
            gain = difference(hits[method], hits["erm"])
            print(
                f"  {gain} from ERM, {gain.interval_over_images()} over images: {gain.verdict}. "
                f"The detectable gain is {gain.detectable_gain()}."
            )
        for at, winner in enumerate(winners):
            found = mean_score(method, [[own[at]] for own in hits[method]])
            expected = f"{winner.on_left_out_sources(at):.1%} on left-out sources"
            print(f"  {bench.names[at]}: {found}, with {winner.title} ({expected})")


if __name__ == "__main__":
    main()
