"""What TensorBoard shows of a run."""

import hashlib
import json
import os
import re
import time
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorboard.plugins.custom_scalar import layout_pb2
from tensorboard.plugins.custom_scalar import summary as custom_scalar
from tensorboard.plugins.hparams import api as hparams
from tensorboard.summary.writer.record_writer import RecordWriter

from dg_keras import files
from dg_keras.settings import private_paths
from dg_keras.settings.config import Config

CHARTS = {
    "Meta-train and meta-test loss": "compared/meta_loss",
    "Training loss of each domain": "compared/domain_loss",
    "Weight of each domain": "compared/domain_weight",
    "Validation score of each domain": "compared/domain_score",
}
"""By title, the tags whose curves are meant to be compared."""
LEADING_KEYS = ("algo", "seed", "unseen")
"""HParams shows five columns at first, in ASCII order. So these get a capital, as does `Result`."""


class Board:
    def __init__(self, folder: Path, config: Config, metric: str, version: str = "") -> None:
        """`version` tells the run from one that had its folder before a file was edited."""
        for events in folder.rglob("events.out.tfevents.*"):
            events.unlink()  # They may run past the checkpoint; the caller writes the rest again.
        self.folder, self.metric = folder, metric
        self._curve_files: dict[str, Path] = {}
        self.writer = tf.summary.create_file_writer(str(folder), max_queue=1000, flush_millis=5000)
        with self.writer.as_default():
            # TensorBoard averages the runs that share an id, as two studies' run names would.
            run = folder.resolve().parent
            place = hashlib.sha256(os.fsencode(run) + version.encode()).hexdigest()[:8]
            hparams.hparams(_flat(config), trial_id=f"{run.name}-{place}")
            tf.summary.experimental.write_raw_pb(self._layout().SerializeToString(), step=0)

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
        self._write_curves(_curves(row), row["step"])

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
        with self.writer.as_default():
            tf.summary.image(tag, picture[None], step)

    def close(self) -> None:
        self.writer.close()

    def _write_scalars(self, groups: dict[str, dict[str, Any]], step: int) -> None:
        """As one event: an operation per scalar would outlast the steps of a small network."""
        summary = tf.compat.v1.Summary()
        for group, values in groups.items():
            for name, value in values.items():
                if value is not None:  # A domain with no objects has no F1.
                    summary.value.add(tag=f"{group}/{name}", simple_value=value)
        with self.writer.as_default():
            tf.summary.experimental.write_raw_pb(summary.SerializeToString(), step=step)

    def _write_curves(self, curves: dict[str, dict[str, float]], step: int) -> None:
        """TensorBoard gives one colour to each folder of events, so each curve has its own.

        The events are appended to plain files: a writer for each domain would hold a file open.
        """
        for name, values in curves.items():
            event = tf.compat.v1.Event(wall_time=time.time(), step=step)
            for tag, value in values.items():
                event.summary.value.add(tag=tag, simple_value=value)
            path = self._curve_file(name)
            with files.writing(path), path.open("ab") as file:
                RecordWriter(file).write(event.SerializeToString())

    def _curve_file(self, name: str) -> Path:
        if name not in self._curve_files:
            plain = re.sub(r"[^\w-]", "_", name)[:50]
            if plain != name:
                plain += "." + hashlib.sha256(ascii(name).encode()).hexdigest()[:6]
            (self.folder / plain).mkdir(parents=True, exist_ok=True)
            # A new name, so that a TensorBoard which is watching reads a resumed run's events.
            stamp = f"{time.time():.6f}"
            self._curve_files[name] = self.folder / plain / f"events.out.tfevents.{stamp}"
        return self._curve_files[name]

    def _layout(self) -> Any:
        """The charts under Custom Scalars."""
        charts = [
            layout_pb2.Chart(title=title, multiline=layout_pb2.MultilineChartContent(tag=[tag]))
            for title, tag in CHARTS.items()
        ]
        category = layout_pb2.Category(title="Domains", chart=charts)
        return custom_scalar.pb(layout_pb2.Layout(category=[category]))


def _curves(row: dict[str, Any]) -> dict[str, dict[str, float]]:
    """A history's row, by the name of each curve and then by the tag of its chart."""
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


def _flat(config: Config) -> dict[str, Any]:
    """With no folder's name, since event files are shared."""
    values = config.model_dump(mode="json", exclude={"preset", "out"})
    values = private_paths.in_config(
        values | {"settings": config.settings_in_use()}, private_paths.bare
    )
    values |= values.pop("settings")
    values["unseen"] = ", ".join(config.unseen) or config.split_scheme or "own_splits"
    values |= {key.capitalize(): values.pop(key) for key in LEADING_KEYS}
    return {
        key: json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value
        for key, value in values.items()
        if value is not None
    }
