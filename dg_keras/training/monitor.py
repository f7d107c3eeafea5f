"""Watching a run in progress: validation, history.jsonl and TensorBoard. Only the chief does it."""

import hashlib
import json
import os
import re
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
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
from dg_keras.data.dataset import Example, group_by, images_of
from dg_keras.networks.network import Network
from dg_keras.pages import drawing
from dg_keras.pipeline.stores import traced
from dg_keras.pipeline.training_batches import Inputs
from dg_keras.predict.predictor import Predictor
from dg_keras.runs.results import LEFT_OUT
from dg_keras.training.plan import Plan

Event, Summary = tf.compat.v1.Event, tf.compat.v1.Summary
CHARTS = {
    "Meta-train and meta-test loss": "compared/meta_loss",
    "Training loss of each domain": "compared/domain_loss",
    "Weight of each domain": "compared/domain_weight",
    "Validation score of each domain": "compared/domain_score",
}
"""The charts of the Custom Scalars tab, with the tag of each."""
# HParams shows five columns at first, in ASCII order. So these get a capital, as does `Result`.
LEADING_KEYS = ("algo", "seed", "unseen")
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
        self.plan, self.predictor, self.inputs = plan, predictor, inputs
        files.write_text(plan.folder.history, "".join(json.dumps(row) + "\n" for row in history))
        self.board = board_of(plan)
        for row in history:
            self.board.add(row)
        self._pictured_round = -1

    def add(self, row: dict[str, Any]) -> None:
        path = self.plan.folder.history
        with files.writing(path), path.open("a", encoding="utf-8") as history:
            history.write(json.dumps(row) + "\n")
        self.board.add(row)

    def validate(self, trained: Network, step: int) -> dict[str, Any] | None:
        """Score `trained` on the validation split, if there is one."""
        self._load(trained)
        if (picture_round := step * PICTURE_ROUNDS // self.plan.steps) > self._pictured_round:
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
        specs = tf.TensorSpec((None,), tf.int64), tf.TensorSpec((None,), tf.uint32)
        load = traced(feeder.training_images(train), *specs)
        for domain, positions in _spread(train, SAMPLES_PER_DOMAIN).items():
            batch = load(np.array(positions), np.array(positions, np.uint32))
            pictures = list(np.clip(batch["inputs"], 0, 255).astype(np.uint8))
            if isinstance(labels := batch["labels"], dict):
                for at, picture in enumerate(pictures):
                    boxes = labels["boxes"][at][labels["mask"][at]].numpy()
                    pictures[at] = drawing.draw_boxes(picture, true_boxes=boxes)
            self.board.add_picture(f"samples/{domain}", np.hstack(pictures), 0)

    def show_predictions(self, tag: str, step: int) -> None:
        """Show what a detector finds in one image of each domain, beside the true boxes."""
        plan, tiling = self.plan, self.predictor.tiling
        if not plan.config.log_pictures or plan.recorded.task != "detection":
            return
        examples = plan.splits.parts.get("val") or plan.splits.parts["train"]
        chosen = [examples[at] for (at,) in _spread(examples, 1).values()]
        truth: list[np.ndarray | None] = [example.as_boxes(0) for example in chosen]
        shown = list(zip(images_of(chosen), truth, strict=True))
        if tiling:  # A whole photo would be slow, and its boxes specks.
            shown = [drawing.middle(source, boxes, tiling.span) for source, boxes in shown]
        found, threshold = self.predictor.predict([s for s, _ in shown]), self.predictor.threshold
        for example, (source, boxes), prediction in zip(chosen, shown, found, strict=True):
            picture = drawing.draw(source, prediction, threshold, boxes, PICTURE_SIDE)
            self.board.add_picture(f"{tag}/{example.domain}", picture, step)


def _spread(examples: Sequence[Example], count: int) -> dict[str, list[int]]:
    """Choose evenly spaced positions within each of the first domains."""
    positions = group_by(range(len(examples)), lambda at: examples[at].domain)
    return {
        domain: own[:: max(1, len(own) // count)][:count]
        for domain, own in sorted(positions.items())[:PICTURED_DOMAINS]
    }


def board_of(plan: Plan, *, appends: bool = False) -> "Board":
    version = "".join(plan.recorded.checksums.values())
    return Board(plan.folder.tensorboard, plan.config, plan.task.metric, version, appends=appends)


class Board:
    """A run's TensorBoard events: train/, val/, domain_loss/, domain_weight/, compared/ and more.

    TensorBoard keeps a file open for each domain of each run: raise `ulimit -n` for a large sweep.

    Args:
        version: tells the run from one that had its folder before a file was edited.
        appends: add to a finished run's events, in place of starting anew.
    """

    def __init__(
        self, folder: Path, config: Config, metric: str, version: str = "", *, appends: bool = False
    ) -> None:
        self.folder, self.metric = folder, metric
        self._files: dict[str, Path] = {}
        if appends:
            return
        for events in folder.rglob("events.out.tfevents.*"):
            events.unlink()  # They may run past the checkpoint; the caller writes the rest again.
        # TensorBoard averages the runs that share an id, as two studies' run names would.
        run = folder.resolve().parent
        place = hashlib.sha256(os.fsencode(run) + version.encode()).hexdigest()[:8]
        settings = hparams.hparams_pb(_hyperparameters(config), trial_id=f"{run.name}-{place}")
        charts = [
            layout_pb2.Chart(title=title, multiline=layout_pb2.MultilineChartContent(tag=[tag]))
            for title, tag in CHARTS.items()
        ]
        layout = layout_pb2.Layout(category=[layout_pb2.Category(title="Domains", chart=charts)])
        for summary in (settings, custom_scalar.pb(layout)):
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
        # To share a chart, curves need one tag. To differ in colour, each needs its own folder.
        compared: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        for name in ("meta_train", "meta_test"):
            compared[name]["meta_loss"] = row["train"].get(f"{name}_loss")
        groups["domain_score"] = val.get("domains", {})
        for chart in ("domain_loss", "domain_weight", "domain_score"):
            for domain, value in groups[chart].items():
                compared[f"domain_{domain}"][chart] = value
        for name, values in compared.items():
            self._write_scalars({"compared": values}, row["step"], _folder_name(name))

    def add_results(self, results: dict[str, Any]) -> None:
        self._add_splits(results["splits"], results)
        if LEFT_OUT in results:
            self.add_left_out(results)

    def add_left_out(self, results: dict[str, Any]) -> None:
        self._add_splits({LEFT_OUT: results[LEFT_OUT]["scores"]}, results)

    def _add_splits(self, splits: dict[str, Any], results: dict[str, Any]) -> None:
        groups: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        for split, found in splits.items():
            for name, domain in found["domains"].items():
                groups[f"selected_{split}_{results['metric']}"][name] = domain["value"]
            groups["selected"][f"{split}_mean"] = found["mean"]
            groups["Result"] |= {f"{split}_{key}": found[key] for key in ("mean", "worst")}
        self._write_scalars(groups, results["selected_step"])

    def add_picture(self, tag: str, picture: np.ndarray, step: int) -> None:
        (height, width, _), png = picture.shape, tf.io.encode_png(picture).numpy()
        image = Summary.Image(height=height, width=width, encoded_image_string=png)
        self._write(Summary(value=[Summary.Value(tag=tag, image=image)]), step)

    def _write_scalars(self, groups: Mapping[str, Any], step: int, subfolder: str = "") -> None:
        values = [
            Summary.Value(tag=f"{group}/{name}", simple_value=value)
            for group, own in groups.items()
            for name, value in own.items()
            if value is not None  # A domain with no objects has no F1.
        ]
        if values:
            self._write(Summary(value=values), step, subfolder)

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


def _folder_name(curve: str) -> str:
    plain = re.sub(r"[^\w-]", "_", curve)[:50]
    digest = hashlib.sha256(ascii(curve).encode()).hexdigest()
    return plain if plain == curve else f"{plain}.{digest[:6]}"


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
