"""Our side of the work that is not a `train` command. Each function yields after a unit."""

import itertools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.speed import sizes
from benchmarks.speed.turns import tick
from dg_keras.backend.allocator import keeping_freed_memory


def features(name: str, precision: str, folder: Path) -> Iterator[Any]:
    from dg_keras.cache.features import FrozenBackbone
    from dg_keras.networks.backbones.engine import Engine

    rows = FrozenBackbone(name, 224, engine=Engine.nearest(precision)).rows(sizes.pacs_files())
    while True:
        yield list(itertools.islice(rows, sizes.FEATURE_IMAGES[name]))


def default_detector(folder: Path, pretrained: bool) -> Any:
    """As its preset makes it, with the weights of the peer's head."""
    from dg_keras.config.keys import Config
    from dg_keras.tasks import detector_models
    from dg_keras.training.request import resolve

    size = sizes.PREDICTION_SIZE
    config = resolve(Config(preset="detection_frozen", image_size=size, pretrained=pretrained))
    assert config.tapped_blocks == sizes.DEFAULT_TAPS, "The peer must follow the preset."
    detector, state = detector_models.new_network(config, 1, []), np.load(folder / "weights.npz")
    pyramid = detector.pyramid
    layers = {"projection": pyramid.projection, "splitter": pyramid.splitters[0]}
    layers |= {f"reducers.{at}": layer for at, layer in enumerate(pyramid.reducers)}
    for name in ("class_tower", "box_tower"):
        tower = getattr(detector, name)
        layers |= {f"{name}.{3 * at}": own for at, own in enumerate([*tower.convs, tower.last])}
        layers |= {f"{name}.{3 * at + 1}": norm for at, norm in enumerate(tower.norms)}
    for name, layer in layers.items():
        kernel = state[f"{name}.weight"]
        kernel = kernel.transpose(2, 3, 1, 0) if kernel.ndim == 4 else kernel.T
        layer.set_weights([kernel, state[f"{name}.bias"]])
    return detector


def frozen(_: str, precision: str, folder: Path) -> Iterator[Any]:
    from dg_keras.networks.backbones.engine import Engine

    return predictions(default_detector(folder, pretrained=True), Engine.nearest(precision))


def peers_detector(name: str, folder: Path, **settings: Any) -> Any:
    from dg_keras.networks.torch_checkpoints import StateDict, detector_from_torchvision

    state = StateDict(dict(np.load(folder / "weights.npz")))
    return detector_from_torchvision(state, max_detections=100, **settings)


def detection(name: str, _: str, folder: Path) -> Iterator[Any]:
    return predictions(peers_detector(name, folder), None)


def predictions(detector: Any, engine: Any) -> Iterator[Any]:
    from dg_keras.predict.detector import BoxPredictor

    predictor = BoxPredictor(detector, ["wheat_head"], sizes.PREDICTION_SIZE).computed_by(engine)
    found = predictor.image_by_image().attempts(sizes.wheat_files() * 1000)
    while True:
        yield list(itertools.islice(found, sizes.PREDICTION_BATCH))


def ada(split: str, _: str, folder: Path) -> Iterator[float]:
    import dg_keras as dg
    from dg_keras.data.prediction import Prediction
    from dg_keras.tasks import task_named

    wheat, made_up = dg.load_dataset("gwhd"), np.load(folder / "case.npz")
    examples = [example for example in wheat.examples if example.split == split]
    predictions = {}
    for name, rows in zip(
        made_up["names"], np.split(made_up["rows"], made_up["ends"]), strict=False
    ):
        predictions[str(name)] = Prediction(wheat.classes * len(rows), rows[:, 4], rows[:, :4])
    while True:
        yield task_named("detection").score_split(
            examples, predictions, wheat.classes, with_ap=False
        )["mean"]


if __name__ == "__main__":
    kind, argument, precision, exchange = sys.argv[1:]
    work = {"features": features, "frozen": frozen, "detection": detection, "ada": ada}[kind]
    with keeping_freed_memory():  # As `Workers.map` does for the commands.
        for number, unit in enumerate(work(argument, precision, Path(exchange))):
            if not number and kind != "detection":  # For `agreement`.
                np.save(Path(exchange, "ours.npy"), unit[0].scores if kind == "frozen" else unit)
            tick(Path(exchange, "ours.ticks"))
