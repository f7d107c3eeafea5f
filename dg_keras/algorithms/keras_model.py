"""An algorithm as an ordinary Keras model: `compile`, `predict`, saving and `export`."""

import inspect
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, Self

import keras
import tensorflow as tf

from dg_keras.algorithms.logbook import BOX_SCORES, DomainScores, Logbook
from dg_keras.algorithms.updates import scales_loss
from dg_keras.backend.keras_fit import BatchAdapter, OwnStepsModel
from dg_keras.backend.keras_internals import last_compile
from dg_keras.errors import UserError
from dg_keras.networks.layer_hooks import prepare_for_replicas
from dg_keras.networks.network import Network
from dg_keras.pipeline import users_batches

SEEN_INPUTS = "seen_inputs"
"""The key of a saved config that holds the inputs' spec, so that a loaded model can be exported."""
_OF_TRAINING = ("optimizer", "run_eagerly", "steps_per_execution")
"""Arguments of a model's own `compile` that an algorithm takes if it is never compiled itself."""


class KerasModel(OwnStepsModel):
    """The part of `Algorithm` that passes Keras's usual calls on to the model that it trains."""

    optimizer: Any
    network: Network
    num_domains: int
    logbook: Logbook

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        # In a namespace, because Keras would track, and save, whatever these hold.
        self.fit_setup = SimpleNamespace(
            losses={},
            box_scores=(),
            by_domain=DomainScores(None),
            decoder=None,
            followed_compile=None,
            inputs=None,
            known_names=(),
        )

    @property
    def output_names(self) -> list[str] | None:
        return getattr(self.network, "output_names", None)

    @property
    def first_optimizer(self) -> Any:
        """The optimiser, under a name that sorts before `network`.

        Keras saves an object under the first name that it meets, and a user's model may have been
        compiled with this optimiser too.
        """
        return self.optimizer if self.network.is_users_model else None

    @property
    def users_model(self) -> Any:
        """The `keras.Model` that the algorithm was given, or None for a `Network`."""
        return self.network.model if self.network.is_users_model else None

    @property
    def prediction_decoder(self) -> Any:
        """The layer that gives a KerasCV detector's boxes."""
        return self.users_model.prediction_decoder

    @prediction_decoder.setter
    def prediction_decoder(self, decoder: Any) -> None:
        if not hasattr(self.users_model, "prediction_decoder"):
            raise UserError("A prediction_decoder needs a KerasCV model, given as it is.")
        self.users_model.prediction_decoder = decoder

    def follow_decoder(self) -> None:
        """Drop the graphs that were traced with an earlier `prediction_decoder`."""
        decoder = getattr(self.users_model, "prediction_decoder", None)
        if decoder is not self.fit_setup.decoder:
            self.fit_setup.decoder = decoder
            self.predict_function = self.test_function = None

    def summary(self, *args: Any, **kwargs: Any) -> None:
        """Print the layers of the user's own model, if the algorithm was given one."""
        shown: Any = self.users_model if self.network.is_users_model else super()
        shown.summary(*args, **kwargs)

    def get_layer(self, name: str | None = None, index: int | None = None) -> keras.Layer:
        """Find a layer of the user's own model, if the algorithm was given one."""
        shown: Any = self.users_model if self.network.is_users_model else super()
        return shown.get_layer(name, index)

    def call(self, inputs: Any, training: bool = False) -> Any:
        inputs = self._inputs_in(inputs)
        if training and self.network.is_plain_model:
            return self.network(inputs, training=True)
        return self.network.predictions(inputs)

    def compile(
        self,
        optimizer: Any = "adam",
        loss: Any = None,
        loss_weights: Any = None,
        metrics: Any = None,
        weighted_metrics: Any = None,
        run_eagerly: bool = False,
        steps_per_execution: int = 1,
        jit_compile: bool | str = False,
        auto_scale_loss: bool = True,
        **detector_losses: Any,
    ) -> None:
        """Set the optimiser, the loss and the metrics. The arguments not listed are Keras's.

        Args:
            loss: for a `keras.Model`. By default, the one that the model was compiled with.
            metrics: Keras's metrics; for a detector, the names `"f1"` and `"accuracy"`.
            jit_compile: XLA is off unless this is True.
            **detector_losses: a KerasCV detector's `box_loss`, `classification_loss` and their
                weights, as its own `compile` takes them.
        """
        losses = {"loss": loss, "loss_weights": loss_weights, **detector_losses}
        losses = {name: value for name, value in losses.items() if value is not None}
        if loss is None:
            own = self.network.compiled_with()
            if metrics is None:
                metrics = own.get("metrics")
            if weighted_metrics is None:
                weighted_metrics = own.get("weighted_metrics")
            others = own.keys() - {*_OF_TRAINING, "metrics", "weighted_metrics", "jit_compile"}
            losses = {name: own[name] for name in others if own[name] is not None} | losses
        self.network.use_losses(losses)
        self.fit_setup.losses, self.fit_setup.box_scores = losses, ()
        if self.network.finds_boxes:
            self.fit_setup.box_scores = _box_scores(metrics, weighted_metrics)
            metrics = weighted_metrics = None
        self.forget_scores()
        with self.distribute_strategy.scope():
            super().compile(
                optimizer,
                metrics=metrics or None,
                weighted_metrics=weighted_metrics or None,
                run_eagerly=run_eagerly,
                steps_per_execution=steps_per_execution,
                jit_compile=jit_compile is True,
            )
            # Keras looks at this model's own policy, which is always full precision.
            in_float16 = self.network.compute_dtype == "float16"
            if in_float16 and auto_scale_loss and not scales_loss(self.optimizer):
                self.optimizer = keras.optimizers.LossScaleOptimizer(self.optimizer)
        self.loss, self.fit_setup.by_domain = losses.get("loss"), DomainScores(self.compiled_scores)
        self.fit_setup.followed_compile = None
        self._require_one_strategy()
        if self.distribute_strategy.num_replicas_in_sync > 1:
            self._require_suited_to_replicas()
            prepare_for_replicas(self)

    def require_compiled(self) -> None:
        """Refuse an algorithm that is not compiled, unless it can follow its model's `compile`."""
        own = self.network.compiled_with()
        last = last_compile(self.network.model) if own else None
        if own and (not self.compiled or self.fit_setup.followed_compile not in (None, last)):
            self.compile(**{name: own[name] for name in _OF_TRAINING if name in own})
            self.fit_setup.followed_compile = last
        if not self.compiled:
            raise UserError("Call compile before fit or evaluate.")

    def make_predict_function(self, force: bool = False) -> None:
        self.follow_decoder()
        super().make_predict_function(force)

    def predict(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        """Give the network's answers for inputs or batches. The arguments are Keras's."""
        if isinstance(x, keras.utils.PyDataset):
            x = BatchAdapter(x)
        return super().predict(x, *args, **kwargs)

    def predict_on_batch(self, x: Any) -> Any:
        if self.distribute_strategy.num_replicas_in_sync == 1:
            return super().predict_on_batch(x)
        # Keras would give every replica the whole batch, and return each answer several times.
        return self.predict(x, batch_size=len(keras.tree.flatten(x)[0]), verbose=0)

    def predict_step(self, data: Any) -> Any:
        inputs = data[0] if isinstance(data, tuple) else data
        if self.fit_setup.inputs is None:
            self.fit_setup.inputs = self.symbolic_inputs(inputs)
        return self(inputs, training=False)

    def export(
        self,
        filepath: Any,
        format: str = "tf_saved_model",
        verbose: bool | None = None,
        input_signature: Any = None,
        **kwargs: Any,
    ) -> None:
        """Export a model that takes inputs alone and answers as `predict` does, as Keras would."""
        signature = input_signature or self.network.export_signature(self.fit_setup.inputs)
        _Serving(self.network).export(filepath, format, verbose, signature, **kwargs)

    def build_optimizer(self) -> None:
        """Make the optimiser's state, unless a layer's weights appear only in the first step."""
        own = [layer for layer in self.layers if layer is not self.network]
        if not self.optimizer.built and all(layer.built for layer in own):
            self.optimizer.build(self.trainable_weights)

    def get_config(self) -> dict[str, Any]:
        """Return every constructor argument that is kept in an attribute of the same name."""
        names: set[str] = set()
        for base in type(self).__mro__[: type(self).__mro__.index(KerasModel)]:
            parameters = inspect.signature(base.__init__).parameters  # type: ignore[misc]
            names |= parameters.keys()
            if all(p.kind is not p.VAR_KEYWORD for p in parameters.values()):
                break
        settings = {name: getattr(self, name) for name in names if hasattr(self, name)}
        saved = {"network": self.network, SEEN_INPUTS: self.fit_setup.inputs}
        saved = {name: part for name, part in saved.items() if part is not None}
        return settings | keras.saving.serialize_keras_object(saved)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        arguments = dict(config)
        inputs = keras.saving.deserialize_keras_object(arguments.pop(SEEN_INPUTS, None))
        arguments["network"] = keras.saving.deserialize_keras_object(config["network"])
        algorithm = cls(**arguments)
        algorithm.fit_setup.inputs = inputs
        return algorithm

    def get_compile_config(self) -> dict[str, Any]:
        if not self.compiled:
            return {}
        scores = {"metrics": list(self.fit_setup.box_scores)} if self.fit_setup.box_scores else {}
        losses = keras.saving.serialize_keras_object(self.fit_setup.losses)
        return {**super().get_compile_config(), **losses, **scores}

    def compile_from_config(self, config: dict[str, Any]) -> None:
        """Restore the optimiser, which Keras leaves out for a model with its own `compile`."""
        self.compile(**keras.saving.deserialize_keras_object(config))
        self.build_optimizer()

    def symbolic_inputs(self, inputs: Any) -> Any:
        return keras.tree.map_structure(
            lambda part: keras.KerasTensor((None, *part.shape[1:]), part.dtype.name),
            self._inputs_in(inputs),
        )

    def _inputs_in(self, given: Any) -> Any:
        """Take the inputs out of a whole batch. A user's model may itself take such a dict."""
        is_batch = isinstance(given, Mapping) and ("inputs" in given or "images" in given)
        if is_batch and (not self.network.is_plain_model or "labels" in given):
            return users_batches.named_parts(given)["inputs"]
        return given

    def _require_one_strategy(self) -> None:
        own = [weight.value for weight in self.logbook.weights[:1]]
        others = [weight.value for weight in (*self.network.weights, self.optimizer.variables[0])]
        mirrored = {isinstance(value, tf.distribute.DistributedValues) for value in own + others}
        if len(mirrored) > 1:
            raise UserError(
                "Make the model, the algorithm and the optimiser all inside strategy.scope()."
            )

    def _require_suited_to_replicas(self) -> None:
        optimizer = getattr(self.optimizer, "inner_optimizer", self.optimizer)
        options = {
            "jit_compile": self.jit_compile,
            "steps_per_execution": self.steps_per_execution > 1,
            "gradient_accumulation_steps": optimizer.gradient_accumulation_steps,
            "ema_overwrite_frequency": optimizer.use_ema and optimizer.ema_overwrite_frequency,
        }
        if used := [name for name, value in options.items() if value]:
            raise UserError(f"{used[0]} does not work on several devices. Leave it out.")


class _Serving(keras.Model):
    """A network's answers, without an algorithm's state."""

    def __init__(self, network: Network) -> None:
        super().__init__(autocast=False, name="serving")
        self.network, self.built = network, True

    def call(self, inputs: Any) -> Any:
        return self.network.predictions(inputs)


def _box_scores(metrics: Any, weighted_metrics: Any) -> tuple[str, ...]:
    names = tuple(keras.tree.flatten(metrics or ()))
    if weighted_metrics or not all(name in BOX_SCORES for name in names):
        raise UserError(
            f"A detector's metrics may be {' and '.join(map(repr, BOX_SCORES))}, by name, and it "
            "has no weighted_metrics. For COCO's scores, use keras_cv.callbacks.PyCOCOCallback."
        )
    return names
