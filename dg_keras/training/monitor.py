"""Watching a run in progress: validation, history.jsonl and TensorBoard. Only the chief does it."""

import hashlib
import json
import os
import re
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorboard.plugins.custom_scalar import layout_pb2
from tensorboard.plugins.custom_scalar import summary as custom_scalar
from tensorboard.plugins.hparams import api as hparams
from tensorboard.summary.writer.record_writer import RecordWriter

from dg_keras import files
from dg_keras.cache.feeder import Feeder
from dg_keras.config import private_paths
from dg_keras.config.keys import Config
from dg_keras.data.dataset import Example, images_of
from dg_keras.data.io.image_facts import checked_images
from dg_keras.networks.network import Network
from dg_keras.pages import drawing
from dg_keras.pipeline.training_batches import Inputs
from dg_keras.predict.predictor import Predictor
from dg_keras.tensors import Batch
from dg_keras.training.plan import Plan

Event, Summary = tf.compat.v1.Event, tf.compat.v1.Summary
CHARTS = {
    "Meta-train and meta-test loss": "compared/meta_loss",
    "Training loss of each domain": "compared/domain_loss",
    "Weight of each domain": "compared/domain_weight",
    "Validation score of each domain": "compared/domain_score",
}
"""The tags whose curves are meant to be compared, by the title of their chart."""
LEADING_KEYS = ("algo", "seed", "unseen")
"""HParams shows five columns at first, in ASCII order. So these get a capital, as does `Result`."""
PICTURED_DOMAINS = 12
SAMPLES_PER_DOMAIN = 4
PICTURE_ROUNDS = 8
PICTURE_SIDE = 640


class Monitor:
    """Validates a run, and logs it.

    It writes the history and the board anew from a checkpoint's rows, so that none is doubled.
    """

    def __init__(
        self,
        plan: Plan,
        predictor: Predictor,
        inputs: Mapping[str, Inputs],
        history: Sequence[dict[str, Any]],
    ) -> None:
        self.plan, self.predictor, self.inputs, folder = plan, predictor, inputs, plan.folder
        files.write_text(folder.history, "".join(map(_line, history)))
        version = "".join(plan.recorded.checksums.values())
        self.board = Board(folder.tensorboard, plan.config, plan.task.metric, version)
        for row in history:
            self.board.add(row)
        self._pictured_round = -1

    def add(self, row: dict[str, Any]) -> None:
        path = self.plan.folder.history
        with files.writing(path), path.open("a", encoding="utf-8") as history:
            history.write(_line(row))
        self.board.add(row)

    def validate(self, trained: Network, step: int, steps: int) -> dict[str, Any] | None:
        """Score `trained` on the validation split, if there is one."""
        self._load(trained)
        if (picture_round := step * PICTURE_ROUNDS // steps) > self._pictured_round:
            self._pictured_round = picture_round
            self.show_predictions("detections", step)
        if not self.plan.splits.parts.get("val"):
            list(self.predictor.predict(self.inputs["train"][:2]))  # Its outputs must be finite.
            return None
        return self.scores(self.predictor.network)

    def scores(self, network: Network) -> dict[str, Any]:
        """Score a network on the validation split, by the task's own metric."""
        self._load(network)
        plan, examples = self.plan, self.plan.splits.parts["val"]
        predictions = self.predictor.by_name(examples, self.inputs["val"])
        return plan.task.score_split(examples, predictions, plan.dataset.classes, with_ap=False)

    def _load(self, network: Network) -> None:
        if network is not self.predictor.network:
            self.predictor.network.set_weights(network.get_weights())

    def show_samples(self, feeder: Feeder) -> None:
        """Show a few training images of each domain, as the network gets them."""
        train = self.plan.splits.parts["train"]
        load = _sample_loader(feeder, train)
        for domain, positions in _spread(train, SAMPLES_PER_DOMAIN).items():
            self.board.add_picture(f"samples/{domain}", np.hstack(_pictures_in(load(positions))), 0)

    def show_predictions(self, tag: str, step: int) -> None:
        """Show what a detector finds in one image of each domain, beside the true boxes."""
        plan, tiling = self.plan, self.predictor.tiling
        if not plan.config.log_pictures or plan.recorded.task != "detection":
            return
        examples = plan.splits.parts.get("val") or plan.splits.parts["train"]
        chosen = [examples[positions[0]] for positions in _spread(examples, 1).values()]
        shown = list(zip(images_of(chosen), (example.boxes for example in chosen), strict=True))
        if tiling:  # A whole photo would be slow, and its boxes specks.
            shown = [drawing.middle(source, boxes, tiling.span) for source, boxes in shown]
        found = self.predictor.predict([source for source, _ in shown])
        for example, (source, boxes), prediction in zip(chosen, shown, found, strict=True):
            picture = drawing.draw(
                source, prediction, self.predictor.threshold, boxes, PICTURE_SIDE
            )
            self.board.add_picture(f"{tag}/{example.domain}", picture, step)


def _sample_loader(feeder: Feeder, train: Sequence[Example]) -> Callable[[list[int]], Batch]:
    backbone = feeder.backbone
    if backbone and not feeder.config.augment:
        sources = checked_images(train, feeder.facts)
        return lambda at: {"inputs": list(backbone.pixels_of([sources[n] for n in at]))}
    signature = [tf.TensorSpec((None,), tf.int64), tf.TensorSpec((None,), tf.uint32)]
    traced = tf.function(feeder.training_images(train), signature, autograph=False)
    # A concrete function, or TensorFlow takes a sweep's later runs for retracing, and warns.
    load = traced.get_concrete_function()
    return lambda at: load(np.array(at), np.array(at, np.uint32))


def _pictures_in(batch: Batch) -> list[np.ndarray]:
    pictures, labels = np.clip(batch["inputs"], 0, 255).astype(np.uint8), batch.get("labels")
    if not isinstance(labels, dict):
        return list(pictures)
    rows = zip(pictures, labels["boxes"].numpy(), labels["mask"].numpy(), strict=True)
    return [drawing.draw_boxes(picture, true_boxes=slots[used]) for picture, slots, used in rows]


def _spread(examples: Sequence[Example], count: int) -> dict[str, list[int]]:
    """Choose evenly spaced positions within each of the first domains."""
    positions: dict[str, list[int]] = {}
    for position, example in enumerate(examples):
        positions.setdefault(example.domain, []).append(position)
    return {
        domain: own[:: max(1, len(own) // count)][:count]
        for domain, own in sorted(positions.items())[:PICTURED_DOMAINS]
    }


def _line(row: dict[str, Any]) -> str:
    return json.dumps(row) + "\n"


class Board:
    """A run's TensorBoard events.

    Args:
        version: tells the run from one that had its folder before a file was edited.
    """

    def __init__(self, folder: Path, config: Config, metric: str, version: str = "") -> None:
        for events in folder.rglob("events.out.tfevents.*"):
            events.unlink()  # They may run past the checkpoint; the caller writes the rest again.
        self.folder, self.metric = folder, metric
        self._files: dict[str, Path] = {}
        # TensorBoard averages the runs that share an id, as two studies' run names would.
        run = folder.resolve().parent
        place = hashlib.sha256(os.fsencode(run) + version.encode()).hexdigest()[:8]
        settings = hparams.hparams_pb(_hyperparameters(config), trial_id=f"{run.name}-{place}")
        for summary in (settings, self._layout()):
            self._write(Summary.FromString(summary.SerializeToString()), step=0)

    def add(self, row: dict[str, Any]) -> None:
        val = row.get("val", {})
        groups = {
            "train": {**row["train"], "lr": row["lr"]},
            "domain_loss": row["domain_loss"],
            "domain_weight": row.get("domain_weights", {}),
            "val": {key: val[key] for key in ("mean", "worst", "score", "loss") if key in val},
            f"val_{val.get('metric', self.metric)}": val.get("domains", {}),
        }
        self._write_scalars(groups, row["step"])
        # TensorBoard gives one colour to each folder of events, so each curve has its own.
        for name, values in _curves(row).items():
            self._write(_scalars(values), row["step"], _folder_name(name))

    def add_results(self, results: dict[str, Any]) -> None:
        groups = {
            f"selected_{split}_{results['metric']}": {
                name: d["value"] for name, d in found["domains"].items()
            }
            for split, found in results["splits"].items()
        }
        means = {f"{split}_mean": found["mean"] for split, found in results["splits"].items()}
        worst = {f"{split}_worst": found["worst"] for split, found in results["splits"].items()}
        groups |= {"selected": means, "Result": means | worst}
        self._write_scalars(groups, results["selected_step"])

    def add_picture(self, tag: str, picture: np.ndarray, step: int) -> None:
        (height, width, _), png = picture.shape, tf.io.encode_png(picture).numpy()
        image = Summary.Image(height=height, width=width, encoded_image_string=png)
        self._write(Summary(value=[Summary.Value(tag=tag, image=image)]), step)

    def _write_scalars(self, groups: dict[str, dict[str, Any]], step: int) -> None:
        values = {f"{group}/{name}": own[name] for group, own in groups.items() for name in own}
        self._write(_scalars(values), step)

    def _write(self, summary: Any, step: int, subfolder: str = "") -> None:
        """Append to a plain file. TensorFlow's writer would name it after the user's computer."""
        events = [Event(wall_time=time.time(), step=step, summary=summary)]
        if subfolder not in self._files:
            # A new name, so that a TensorBoard which is watching reads a resumed run's events.
            name = f"events.out.tfevents.{time.time():.6f}"
            self._files[subfolder] = self.folder / subfolder / name
            events.insert(0, Event(wall_time=time.time(), file_version="brain.Event:2"))
        with files.writing(path := self._files[subfolder]):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as file:
                for event in events:
                    RecordWriter(file).write(event.SerializeToString())

    def _layout(self) -> Any:
        """Describe the charts under Custom Scalars."""
        charts = [
            layout_pb2.Chart(title=title, multiline=layout_pb2.MultilineChartContent(tag=[tag]))
            for title, tag in CHARTS.items()
        ]
        category = layout_pb2.Category(title="Domains", chart=charts)
        return custom_scalar.pb(layout_pb2.Layout(category=[category]))


def _scalars(values: Mapping[str, float | None]) -> Any:
    """Make one summary of the tags that have a value. A domain with no objects has no F1."""
    known = {tag: value for tag, value in values.items() if value is not None}
    return Summary(value=[Summary.Value(tag=tag, simple_value=known[tag]) for tag in known])


def _folder_name(curve: str) -> str:
    plain = re.sub(r"[^\w-]", "_", curve)[:50]
    digest = hashlib.sha256(ascii(curve).encode()).hexdigest()
    return plain if plain == curve else f"{plain}.{digest[:6]}"


def _curves(row: dict[str, Any]) -> dict[str, dict[str, float]]:
    """Arrange a history's row by the name of each curve, and then by the tag of its chart."""
    meta_losses = {name: row["train"].get(f"{name}_loss") for name in ("meta_train", "meta_test")}
    by_domain = (
        row["domain_loss"],
        row.get("domain_weights", {}),
        row.get("val", {}).get("domains", {}),
    )
    charts = [meta_losses]
    charts += [{f"domain_{name}": value for name, value in each.items()} for each in by_domain]
    curves: dict[str, dict[str, float]] = {}
    for tag, values in zip(CHARTS.values(), charts, strict=True):
        for name, value in values.items():
            if value is not None:
                curves.setdefault(name, {})[tag] = value
    return curves


def _hyperparameters(config: Config) -> dict[str, Any]:
    """Give a config as hyperparameters, with no folder's name, since event files are shared."""
    values = config.model_dump(mode="json", exclude={"preset", "out"})
    values["settings"] = config.settings_in_use()
    values = private_paths.in_config(values, private_paths.bare)
    values |= values.pop("settings")
    values["unseen"] = ", ".join(config.unseen) or config.split_scheme or "own_splits"
    values |= {key.capitalize(): values.pop(key) for key in LEADING_KEYS}
    return {
        key: json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value
        for key, value in values.items()
        if value is not None
    }
