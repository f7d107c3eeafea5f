"""What an algorithm may ask of a network."""

import json
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

import keras

from dg_keras.backend.startup import require_tensorflow
from dg_keras.errors import UserError
from dg_keras.tensors import Batch, Tensor

require_tensorflow()
BLANK_SIDE = 64
"""Of `blank_inputs`, where any size would do."""
register = keras.saving.register_keras_serializable(package="dg_keras")
"""Saved models name a class `dg_keras>Name`, so files may move but classes keep their names."""


class Network(keras.Model):
    """A model that knows its task: it gives one loss per example, and predictions.

    A subclass may also define `features(inputs, training)` and `logits(inputs, training)`,
    for algorithms that need them. Those with weights of their own also need `blank_inputs()`, a
    batch of one, to size them by; and MIRO, `learning_stages()`, a list of layers.
    """

    second_order_obstacle: str | None = None
    """Why the loss has no exact second derivative, if it has none."""
    takes_prefix = False
    """Whether only the backbone reads pixels. Not inherited, since a subclass may read them."""
    is_users_model = False
    """Whether an algorithm made it around a model that a user gave."""
    is_plain_model = False
    """Whether that is no detector. Its compiled loss then applies a batch's `sample_weight`."""
    finds_boxes = False
    term_weights: Mapping[str, float] = MappingProxyType({})
    """What `compile`'s `loss_weights` multiply terms by. The logs show them without it."""

    @property
    def prefix_of(self) -> Callable[[Tensor], dict[str, Tensor]] | None:
        """From images to the frozen stages' outputs, which the network takes in their place.

        None if nothing is frozen, or if the network needs the images themselves.
        """
        return self._prefix_function() if vars(type(self)).get("takes_prefix") else None

    def _prefix_function(self) -> Callable[[Tensor], dict[str, Tensor]] | None:
        return None

    def example_losses(self, batch: Batch, training: bool = False) -> Tensor:
        """One float32 loss per example. On several devices a batch may be empty."""
        raise NotImplementedError(f"{type(self).__name__} must define example_losses.")

    def predictions(self, inputs: Tensor) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} must define predictions.")

    def loss_terms(self, batch: Batch, training: bool = False) -> dict[str, Tensor]:
        """Named per-example terms that sum to `example_losses`. Training logs each one."""
        return {"loss": self.example_losses(batch, training)}

    def terms_and_features(
        self, batch: Batch, training: bool = False
    ) -> tuple[dict[str, Tensor], Tensor]:
        """`loss_terms` and `features`. Override it to give both from one pass."""
        # The second pass must not count again in BatchNorm's running statistics.
        with keras.StatelessScope(collect_losses=True):
            features = self.features(batch["inputs"], training)
        return self.loss_terms(batch, training), features

    def terms_for_labels(
        self, batch: Batch, labellings: Sequence[Tensor], training: bool = False
    ) -> list[dict[str, Tensor]]:
        """`loss_terms` of the same inputs under each labelling. Override it to make one pass."""
        first, *others = ({**batch, "labels": labels} for labels in labellings)
        with keras.StatelessScope(collect_losses=True):
            later = [self.loss_terms(other, training) for other in others]
        return [self.loss_terms(first, training), *later]

    def learns_features(self) -> bool:
        """Whether training can change what `features` gives."""
        encoder: keras.Layer = getattr(self, "backbone", self)
        return bool(encoder.trainable_weights)

    # The rest serves an algorithm's `compile`, `fit` and `export`. A subclass needs none of it.

    def lacking(self, method: str) -> str | None:
        """None if it gives an optional method. Otherwise any remedy, as a sentence."""
        return None if callable(getattr(self, method, None)) else ""

    def compiled_with(self) -> dict[str, Any]:
        """The arguments of `compile` that a model within it already has."""
        return {}

    def use_losses(self, losses: Mapping[str, Any]) -> None:
        """Take those that `compile` was given, by their arguments' names, or refuse them."""
        for name in losses:
            raise UserError(
                f"compile takes no {name} here, and a {type(self).__name__} has losses of its own. "
                "To choose the loss, give the algorithm a plain keras.Model."
            )

    def standard_batch(self, batch: Batch) -> Batch:
        """With the labels in the form that the loss takes. A second call changes nothing."""
        return batch

    def output_spec(self, inputs: Any) -> Any:
        """The symbolic outputs for symbolic inputs, if the loss needs them beforehand."""
        return None

    def prepare_loss(self, labels: Any, outputs: Any) -> None:
        """Runs outside any graph, with the specs of both."""

    def label_checks(self, batch: Batch, outputs: Any) -> list[Any]:
        """Operations that stop at a label which cannot be right. `outputs` is their spec."""
        return []

    def take_outputs(self) -> Any:
        """Those of the last `loss_terms`, once, if they are what metrics take."""
        return None

    def served_inputs(self, seen: Any) -> Any:
        """The spec of an exported model's inputs, from that of any which it has seen."""
        return seen


def unfrozen_stages(backbone: keras.Layer | None) -> list[keras.Layer]:
    """Those whose outputs training changes. A backbone that declares none is one stage."""
    if backbone is None or not backbone.trainable_weights:
        return []
    if hasattr(backbone, "frozen_stages"):
        # Under LoRA a stage has no trainable weight of its own, and the first has no adapter.
        first = max(backbone.frozen_stages, 1 if getattr(backbone, "lora", 0) else 0)
        return list(backbone.stages[first:]) or [backbone]
    return [backbone]


def load_keras_file(path: Path, custom_objects: Mapping[str, Any] | None = None) -> keras.Model:
    """Open a `.keras` file without running code from it.

    `custom_objects` gives, by name, a user's classes that are not registered with Keras.
    """
    if not path.is_file():
        raise UserError(f"No such model file: {path}")
    try:
        if path.suffix == ".keras":
            _require_whole_archive(path)
        return keras.saving.load_model(
            path, dict(custom_objects or {}), compile=False, safe_mode=True
        )
    except (zipfile.BadZipFile, json.JSONDecodeError) as error:
        raise UserError(
            f"The model {path} is damaged, cut short or not a .keras file ({error}). "
            "Copy or save it again."
        ) from None
    except (ValueError, TypeError, KeyError, OSError) as error:
        raise UserError(f"Cannot open the model {path}: {str(error)[:500]}") from None


def _require_whole_archive(path: Path) -> None:
    """Keras calls a broken archive "not found", and reads on past a wrong checksum."""
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                spoiled, names = archive.testzip(), archive.namelist()
        except Exception as error:  # A wrong byte in a header can raise nearly anything.
            raise zipfile.BadZipFile(error) from None
    if spoiled or "config.json" not in names:
        raise zipfile.BadZipFile(f"its {spoiled or 'config.json'} cannot be read")
