"""The chief's view of a run in progress: validation, history.jsonl and TensorBoard."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from dg_keras import files
from dg_keras.data.dataset import Example
from dg_keras.networks.network import Network
from dg_keras.pipeline.training_batches import Inputs
from dg_keras.tasks import drawing
from dg_keras.tasks.serving import Predictor
from dg_keras.tensors import Batch
from dg_keras.training.board import Board
from dg_keras.training.plan import Plan

PICTURED_DOMAINS = 12
SAMPLES_PER_DOMAIN = 4
PICTURE_ROUNDS = 8


class Monitor:
    """It rewrites the history and the board from a checkpoint's rows, so none is ever doubled."""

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
        """On the validation split, by the task's own metric."""
        self._load(network)
        plan, examples = self.plan, self.plan.splits.parts["val"]
        predictions = self.predictor.by_name(examples, self.inputs["val"])
        return plan.task.score_split(examples, predictions, plan.dataset.classes, with_ap=False)

    def _load(self, network: Network) -> None:
        if network is not self.predictor.network:
            self.predictor.network.set_weights(network.get_weights())

    def show_samples(self, load: Callable[[list[int]], Batch]) -> None:
        """A few training images of each domain, as `load` gives those at some positions."""
        for domain, positions in _spread(
            self.plan.splits.parts["train"], SAMPLES_PER_DOMAIN
        ).items():
            batch = load(positions)
            pictures = np.clip(batch["inputs"], 0, 255).astype(np.uint8)
            if isinstance(labels := batch.get("labels"), dict):
                boxes = zip(labels["boxes"].numpy(), labels["mask"].numpy(), strict=True)
                pictures = np.stack(
                    [
                        drawing.draw_boxes(picture, true_boxes=slots[used])
                        for picture, (slots, used) in zip(pictures, boxes, strict=True)
                    ]
                )
            self.board.add_picture(f"samples/{domain}", np.hstack(list(pictures)), 0)

    def show_predictions(self, tag: str, step: int) -> None:
        if not self.plan.config.log_pictures:
            return
        examples = self.plan.splits.parts.get("val") or self.plan.splits.parts["train"]
        chosen = [examples[positions[0]] for positions in _spread(examples, 1).values()]
        for example, picture in zip(chosen, self.predictor.pictures(chosen), strict=False):
            self.board.add_picture(f"{tag}/{example.domain}", picture, step)


def _spread(examples: Sequence[Example], count: int) -> dict[str, list[int]]:
    """Evenly spaced positions within each of the first domains."""
    positions: dict[str, list[int]] = {}
    for position, example in enumerate(examples):
        positions.setdefault(example.domain, []).append(position)
    return {
        domain: own[:: max(1, len(own) // count)][:count]
        for domain, own in sorted(positions.items())[:PICTURED_DOMAINS]
    }


def _line(row: dict[str, Any]) -> str:
    return json.dumps(row) + "\n"
