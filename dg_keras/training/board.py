"""What TensorBoard shows of a run."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorboard.plugins.custom_scalar import layout_pb2
from tensorboard.plugins.custom_scalar import summary as custom_scalar
from tensorboard.plugins.hparams import api as hparams

from dg_keras.settings import private_paths
from dg_keras.settings.config import Config


class Board:
    def __init__(self, folder: Path, config: Config, metric: str) -> None:
        for events in folder.glob("events.out.tfevents.*"):
            events.unlink()  # They may run past the checkpoint; the caller writes the rest again.
        self.metric = metric
        self.writer = tf.summary.create_file_writer(str(folder), max_queue=1000, flush_millis=5000)
        with self.writer.as_default():
            # TensorBoard averages the runs that share an id, as two studies' run names would.
            run = folder.resolve().parent
            place = hashlib.sha256(os.fsencode(run)).hexdigest()[:8]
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

    def add_results(self, results: dict[str, Any]) -> None:
        groups = {
            f"selected_{split}_{results['metric']}": {
                name: d["value"] for name, d in found["domains"].items()
            }
            for split, found in results["splits"].items()
        }
        means = {f"{split}_mean": found["mean"] for split, found in results["splits"].items()}
        self._write_scalars({**groups, "selected": means}, results["selected_step"])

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

    def _layout(self) -> Any:
        """Curves that are meant to be compared share a chart, under Custom Scalars."""
        patterns = {
            "Meta-train and meta-test loss": "^train/meta_.*",
            "Training loss of each domain": "^domain_loss/.*",
            "Weight of each domain": "^domain_weight/.*",
            "Validation score of each domain": "^val_[^/]+/.*",
        }
        charts = [
            layout_pb2.Chart(title=title, multiline=layout_pb2.MultilineChartContent(tag=[pattern]))
            for title, pattern in patterns.items()
        ]
        category = layout_pb2.Category(title="Domains", chart=charts)
        return custom_scalar.pb(layout_pb2.Layout(category=[category]))


def _flat(config: Config) -> dict[str, Any]:
    """With no folder's name, since event files are shared."""
    values = config.model_dump(mode="json", exclude={"preset", "out"})
    values = private_paths.in_config(
        values | {"settings": config.settings_in_use()}, private_paths.bare
    )
    values |= values.pop("settings")
    return {
        key: json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value
        for key, value in values.items()
        if value is not None
    }
