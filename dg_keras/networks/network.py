"""`Network`, which is all that an algorithm knows of a model; and opening a saved one."""

import inspect
import json
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self

import keras

from dg_keras.backend.startup import require_tensorflow
from dg_keras.errors import UserError
from dg_keras.tensors import Batch, Tensor

require_tensorflow()
BLANK_SIDE = 64  # The side of a blank image, where any size would do.
# Saved models name a class `dg_keras>Name`, so files may move but classes keep their names.
register = keras.saving.register_keras_serializable(package="dg_keras")


class SavesArguments:
    """A layer that is saved by its constructor's arguments, each kept in an attribute of its name.

    A user's subclass is saved by the arguments of our class that it extends.
    """

    def get_config(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in _saved_arguments(type(self))}
        return keras.Layer.get_config(self) | keras.saving.serialize_keras_object(own)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        own = {name: config[name] for name in _saved_arguments(cls) if name in config}
        return cls(**config | keras.saving.deserialize_keras_object(own))


def _saved_arguments(kind: type) -> list[str]:
    ours: Any = next(base for base in kind.__mro__ if base.__module__.startswith("dg_keras."))
    return [x for x in inspect.signature(ours.__init__).parameters if x not in ("self", "kwargs")]


class Network(keras.Model):
    """A Keras model that gives one loss for each example, which is what an algorithm trains.

    Subclass it for a loss that `compile` cannot express, and define `example_losses` and
    `predictions`. Some algorithms also need `features(inputs, training)` or `logits(inputs,
    training)`. Those with weights of their own size them by `blank_inputs()`, a batch of one; and
    MIRO needs `learning_stages()`, a list of layers.

    Args:
        **kwargs: Those of `keras.Model`, such as `name`.

    Example:
        >>> import keras, numpy as np, dg_keras as dg
        >>> class Line(dg.Network):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.slope = self.add_weight((), "zeros")
        ...     def predictions(self, inputs):
        ...         return self.slope * inputs
        ...     def example_losses(self, batch, training=False):
        ...         return (self.predictions(batch["inputs"]) - batch["labels"]) ** 2
        >>> x = np.float32([-1, 1, -1, 1])
        >>> model = dg.ERM(Line(), num_domains=2)
        >>> model.compile(keras.optimizers.SGD(0.5))
        >>> _ = model.fit(x, 3 * x, domains=np.array([0, 0, 1, 1]), verbose=0)
        >>> float(model.network.slope)
        3.0
    """

    second_order_obstacle: str | None = None
    """Why the loss has no exact second derivative, if it has none."""
    takes_prefix = False
    """True if only the backbone reads pixels. It is not inherited, since a subclass may too."""
    is_users_model = False
    """True if an algorithm made this network around a model that a user gave."""
    is_plain_model = False
    """True if it wraps a user's model that is no detector. Its loss applies any `sample_weight`."""
    finds_boxes = False
    term_weights: Mapping[str, float] = MappingProxyType({})
    """Each term's factor, from `compile`'s `loss_weights`. The logs show terms without it."""

    def example_losses(self, batch: Batch, training: bool = False) -> Tensor:
        """Compute one float32 loss for each example.

        Args:
            batch: A dict of `inputs`, `labels`, `domains` and `seeds`. On several devices it may
                hold no example.
            training: Whether layers such as dropout and BatchNorm are in training mode.
        """
        raise NotImplementedError(f"{type(self).__name__} must define example_losses.")

    def predictions(self, inputs: Tensor) -> Tensor:
        """Compute the answers that `predict` and an exported model give for a batch's `inputs`."""
        raise NotImplementedError(f"{type(self).__name__} must define predictions.")

    def loss_terms(self, batch: Batch, training: bool = False) -> dict[str, Tensor]:
        """Compute named terms that sum to `example_losses`, from the same arguments.

        Training logs each term.
        """
        return {"loss": self.example_losses(batch, training)}

    def terms_and_features(
        self, batch: Batch, training: bool = False
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Compute `loss_terms` and `features`. Override it to get both from one pass."""
        # The second pass must not count again in BatchNorm's running statistics.
        with keras.StatelessScope(collect_losses=True):
            features = self.features(batch["inputs"], training)
        return self.loss_terms(batch, training), features

    def terms_for_labels(
        self, batch: Batch, labellings: Sequence[Tensor], training: bool = False
    ) -> list[dict[str, Tensor]]:
        """Compute `loss_terms` with each of `labellings` as the labels, as Mixup needs.

        Override it to get them all from one pass.
        """
        first, *others = ({**batch, "labels": labels} for labels in labellings)
        with keras.StatelessScope(collect_losses=True):
            later = [self.loss_terms(other, training) for other in others]
        return [self.loss_terms(first, training), *later]

    def learns_features(self) -> bool:
        """Tell whether training can change what `features` gives."""
        encoder: keras.Layer = getattr(self, "backbone", self)
        return bool(encoder.trainable_weights)

    @property
    def prefix_of(self) -> Callable[[Tensor], dict[str, Tensor]] | None:
        """A function from images to the frozen stages' outputs, which can stand in for them.

        It is None if nothing is frozen, or if the network needs the images themselves.
        """
        return self._prefix_function() if vars(type(self)).get("takes_prefix") else None

    def _prefix_function(self) -> Callable[[Tensor], dict[str, Tensor]] | None:
        return None

    # The rest serves an algorithm's `compile`, `fit` and `export`. A subclass needs none of it.

    def lacking(self, method: str) -> str | None:
        """Return None if the network has an optional method, and otherwise any advice."""
        return None if callable(getattr(self, method, None)) else ""

    def compiled_with(self) -> dict[str, Any]:
        """Return the arguments of `compile` that a model within this network already has."""
        return {}

    def use_losses(self, losses: Mapping[str, Any]) -> None:
        """Take the losses that `compile` was given, by their arguments' names, or refuse them."""
        for name in losses:
            raise UserError(
                f"compile takes no {name} here, and a {type(self).__name__} has losses of its own. "
                "To choose the loss, give the algorithm a plain keras.Model."
            )

    def standard_batch(self, batch: Batch) -> Batch:
        """Bring a batch's labels into the form that the loss takes, unless they are in it."""
        return batch

    def output_spec(self, inputs: Any) -> Any:
        """Return the symbolic outputs for symbolic inputs, if the loss needs them beforehand."""
        return None

    def prepare_loss(self, labels: Any, outputs: Any) -> None:
        """Set the loss up outside any graph, from the specs of the labels and the outputs."""

    def label_checks(self, batch: Batch, outputs: Any) -> list[Any]:
        """Return operations that stop at a label which cannot be right. `outputs` is a spec."""
        return []

    def take_outputs(self) -> Any:
        """Hand over the outputs of the last `loss_terms`, if they are what metrics take."""
        return None

    def served_inputs(self, seen: Any) -> Any:
        """Return the spec of an exported model's inputs, given that of any inputs seen so far."""
        return seen

    def export_signature(self, seen: Any) -> list[Any]:
        """Return `served_inputs` as an `input_signature`, or refuse if they are not known."""
        inputs = self.served_inputs(seen)
        if inputs is None:
            raise UserError("The inputs' shape is not known yet. Call fit or predict first.")
        return [inputs]


def load_keras_file(path: Path) -> keras.Model:
    """Open a `.keras` file without running code from it."""
    if not path.is_file():
        raise UserError(f"No such model file: {path}")
    try:
        if path.suffix == ".keras":
            _require_whole_archive(path)
        return keras.saving.load_model(path, compile=False, safe_mode=True)
    except (zipfile.BadZipFile, json.JSONDecodeError) as error:
        raise UserError(
            f"The model {path} is damaged, cut short or not a .keras file ({error}). "
            "Copy or save it again."
        ) from None
    except (ValueError, TypeError, KeyError, OSError) as error:
        raise UserError(f"Cannot open the model {path}: {str(error)[:500]}") from None


def _require_whole_archive(path: Path) -> None:
    # Keras calls a broken archive "not found", and reads on past a wrong checksum.
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                spoiled, names = archive.testzip(), archive.namelist()
        except Exception as error:  # A wrong byte in a header can raise nearly anything.
            raise zipfile.BadZipFile(error) from None
    if spoiled or "config.json" not in names:
        raise zipfile.BadZipFile(f"its {spoiled or 'config.json'} cannot be read")
