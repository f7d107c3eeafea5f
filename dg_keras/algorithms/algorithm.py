"""`Algorithm`, the base class of methods, which turns per-example losses into an update."""

import math
import numbers
import threading
from typing import Any, ClassVar

import keras
import tensorflow as tf

from dg_keras import randomness
from dg_keras.algorithms import updates
from dg_keras.algorithms.fitting import CheckedBatch, Fitting
from dg_keras.algorithms.logbook import MIXED, Logbook, box_ratios
from dg_keras.backend import replicas
from dg_keras.backend.gradient_checks import gradients_and_obstacles, guard_second_derivative
from dg_keras.backend.keras_internals import take_added_losses
from dg_keras.errors import UserError
from dg_keras.networks.own_model import as_network
from dg_keras.pipeline.sampling import Sampling
from dg_keras.pipeline.users_batches import require_known_domains
from dg_keras.tensors import Batch, Tensor

_this_step = threading.local()  # Each replica is traced in its own thread.


class Algorithm(Fitting):
    """The base class of methods: a Keras model that trains a network across domains.

    A subclass defines `objective`, or overrides `train_step` if the update is the method.
    On several devices a step sees one replica's share of the batch. Reduce with `total`, `mean`
    and `domain_means`, which cover the global batch, and the result is that of one device.

    Args:
        network: any `keras.Model`, which is trained in place with the loss of `compile`; a
            KerasCV detector; or a `Network`, which gives one loss per example itself.
        num_domains: a batch's `domains` are ids below this.
        seed: with the step and an example's place in the batch, decides every random draw.
        l2: adds `l2 * weight` to each gradient, as PyTorch's `weight_decay` does.
        clip_norm: limits the norm of the whole gradient, summed over replicas.
        feature_layer: for a method that works on features, the name of the `keras.Model`'s layer
            that gives them.

    Example:
        >>> import dg_keras as dg, keras, numpy as np
        >>> class WorstDomain(dg.Algorithm):
        ...     def objective(self, batch):
        ...         means, _ = self.domain_means(self.example_losses(batch), batch["domains"])
        ...         return keras.ops.max(means)
        >>> method = WorstDomain(keras.Sequential([keras.layers.Dense(1)]), num_domains=2)
        >>> method.compile(optimizer="sgd", loss="mse")
        >>> history = method.fit(np.eye(4), np.ones((4, 1)), domains=[0, 0, 1, 1], verbose=0)
        >>> sorted(history.history)
        ['loss', 'loss.0', 'loss.1', 'loss.worst']
    """

    seed: int
    l2: float
    clip_norm: float | None
    steps_taken: keras.Variable

    sampling: ClassVar[Sampling] = "uniform"
    """How `train` mixes the domains in a batch, unless the config says."""
    needs: ClassVar[tuple[str, ...]] = ()
    """The optional methods of the network that it calls, such as `features`."""
    shapes_features: ClassVar[bool] = False
    """True if it works by changing the features, so that a fixed encoder would defeat it.

    Such an encoder is then refused, and `train` puts a hidden layer over a frozen backbone.
    """
    compares_domains: ClassVar[bool] = False
    """True if a batch of one domain gives it nothing to do. `fit` then refuses sorted data."""
    scores_its_passes: ClassVar[bool] = True
    """True if each example has just one pass in a step, so that metrics may take its outputs."""
    reads_inputs: ClassVar[bool] = False
    """True if it uses a batch's `inputs` itself, so that cached maps would change the method.

    A user's class is taken to do so, unless it says otherwise itself.
    """
    with_lone_examples: ClassVar[str] = ""
    """A warning for batches with under two examples of each domain, if those harm the method."""
    search_ranges: ClassVar[tuple[tuple[str, str], ...]] = ()
    """The settings to search and their ranges, for a sweep with `--trials` but no `--search`."""
    batch_size: float = math.inf
    """The most examples in a step, by which a method may choose a faster form. `train` sets it."""
    refuses_idle_terms = False
    """True if a term that changes no weight is an error. `train` sets it for users' code."""

    def __init__(
        self,
        network: keras.Model,
        num_domains: int = 1,
        *,
        seed: int = 0,
        l2: float = 0.0,
        clip_norm: float | None = None,
        feature_layer: str | None = None,
        **kwargs: Any,
    ) -> None:
        network = as_network(network, feature_layer)
        super().__init__(**{"dtype": network.variable_dtype, **kwargs})
        if not isinstance(num_domains, numbers.Integral) or num_domains < 1:
            raise UserError(f"num_domains must be a whole number from 1 up, not {num_domains!r}.")
        given = getattr(network, "model", network) if network.is_users_model else network
        # A missing method matters more than a missing name of a layer.
        for method in sorted(self.needs, key=lambda method: hasattr(network, method)):
            if (remedy := network.lacking(method)) is not None:
                raise UserError(
                    f"{type(self).__name__} needs a network's `{method}`, "
                    f"which {type(given).__name__} does not give. {remedy}".strip()
                )
        if self.shapes_features and not network.learns_features():
            remedy = (
                "Train some of the backbone (--set freeze=2), or give a classifier a hidden "
                "layer (--set hidden=256)."
            )
            raise UserError(
                f"{type(self).__name__} works on the features, but no weight here changes them. "
                + ("Make a layer before them trainable." if network.is_users_model else remedy)
            )
        self.network, self.num_domains = network, int(num_domains)
        self.seed, self.l2, self.clip_norm = seed, l2, clip_norm
        self.steps_taken = self.add_state("steps_taken", (), dtype="int64")
        self.logbook = Logbook(self.num_domains)
        self.built = True

    def objective(self, batch: Batch) -> Tensor:
        """Compute the scalar to minimise.

        Args:
            batch: a dict of `inputs`, `labels`, `domains`, and `seeds` for each example's draws.
        """
        raise NotImplementedError(f"{type(self).__name__} must define objective or train_step.")

    def smallest_batch(self) -> int:
        """Return the fewest examples that a batch may hold."""
        return self.num_domains if self.sampling == "balanced" else 1

    def batch_advice(self, batch_size: int) -> str | None:
        """Return a warning if batches of this size work, but badly."""
        if self.with_lone_examples and batch_size < 2 * self.num_domains:
            return f"with a --batch_size under {2 * self.num_domains}, {self.with_lone_examples}."
        return None

    def run_advice(self, steps: int) -> str | None:
        """Return a warning if so many steps on this network would not show the method."""
        return None

    def train_step(self, batch: Batch) -> dict[str, Tensor]:
        """Take a step on `objective`. An override calls `begin_step` first, and `descend` last."""
        batch = self.begin_step(batch)
        with tf.GradientTape() as tape:
            objective = self.objective(batch)
        return self.descend(tape, objective, batch)

    def test_step(self, batch: Batch) -> dict[str, Tensor]:
        """Add a batch to the loss and the metrics, overall and by domain."""
        batch = self.standard_batch(batch, 1)
        network, scores = self.network, self.compiled_scores
        terms = self.with_sample_weights(network.loss_terms(batch, training=False), batch)
        losses, outputs = self.whole_losses(terms), network.take_outputs()
        count = self.total(tf.cast(tf.size(losses), losses.dtype))
        loss = self.mean(losses)
        if penalties := self.losses:
            loss += updates.summed(penalties, loss.dtype)
        self.log("loss", loss, count)
        self.log_terms(terms, count)
        ratios = {"loss": (losses, tf.ones_like(losses))}
        judged: tuple[Any, ...] = ()
        if self.fit_setup.box_scores:
            found = network.found_boxes(batch["inputs"])
            box_parts = box_ratios(network.truth(batch), found, network.score_threshold)
            for name in self.fit_setup.box_scores:
                ratios[name] = box_parts[name]
                self.logbook.add(name, *self.total([tf.reduce_sum(x) for x in ratios[name]]))
        if scores:
            outputs = self(batch["inputs"]) if outputs is None else outputs
            self.update_metrics(batch, outputs)
            if self.fit_setup.by_domain.divides_metrics:
                judged = (batch["labels"], outputs, batch.get("sample_weight"))
        if self.fit_setup.by_domain.is_traced:
            self.fit_setup.by_domain.hand_over(batch["domains"], ratios, judged)
        means = self.logbook.means()
        shown = means.keys() & {*terms, *ratios}
        return {name: means[name] for name in shown} | self.metric_results()

    def begin_step(self, batch: Batch) -> Batch:
        """Give each example its seed, and reseed Keras's own random layers for this step."""
        if not isinstance(batch, CheckedBatch):
            batch = self.standard_batch(batch, self.num_domains)
            batch = {**batch, "domains": require_known_domains(batch["domains"], self.num_domains)}
        domains, step_seed = batch["domains"], self.step_seed()
        # On one device a user's model draws as it would under its own `fit`.
        if replicas.count() > 1 or not self.network.is_users_model:
            updates.reseed_layers(self, step_seed)
        if self.compares_domains and self.is_under_fit and self.num_domains > 1:
            everyone = self.gathered(domains)
            self.logbook.add(MIXED, tf.reduce_min(everyone) < tf.reduce_max(everyone), 1)
        _this_step.is_scored = False
        seeds = randomness.derive(step_seed, replicas.positions(tf.size(domains)))
        return {**batch, "seeds": seeds}

    def step_seed(self) -> Tensor:
        """Return a seed that is the same on every replica, and new at every step."""
        return randomness.derive(self.seed, self.steps_taken.value)

    def example_losses(self, batch: Batch, training: bool = True) -> Tensor:
        """Compute the network's loss for each example, and log its terms and each domain's mean.

        Args:
            batch: the dict that `objective` is given.
            training: run dropout and BatchNorm as in training.
        """
        return self.logged_losses(self.network.loss_terms(batch, training), batch)

    def losses_and_features(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return `example_losses(batch)`, and each example's features in full precision."""
        terms, features = self.network.terms_and_features(batch, training=True)
        return self.logged_losses(terms, batch), tf.cast(features, self.variable_dtype)

    def logged_losses(self, terms: dict[str, Tensor], batch: Batch) -> Tensor:
        """Sum per-example terms, and log them as `example_losses` does."""
        terms = self.with_sample_weights(terms, batch)
        losses = self.whole_losses(terms)
        totals, counts = self.domain_totals(losses, batch["domains"])
        self.logbook.add_domains(totals, counts)
        self.log_terms(terms, tf.reduce_sum(counts))
        outputs = self.network.take_outputs()
        if outputs is not None and self.scores_its_passes:
            self.update_metrics(batch, outputs)
        return losses

    def with_sample_weights(self, terms: dict[str, Tensor], batch: Batch) -> dict[str, Tensor]:
        """Apply the batch's sample weights to the terms, unless the network has done so."""
        if self.network.is_plain_model:
            return terms
        return updates.weighted(terms, batch.get("sample_weight"))

    def whole_losses(self, terms: dict[str, Tensor]) -> Tensor:
        """Sum the terms, and add to each example all that layers gave `add_loss` in that pass."""
        losses = tf.add_n(list(terms.values()))
        if added := take_added_losses(self.network):
            losses += self.mean(tf.fill(tf.shape(losses), updates.summed(added, losses.dtype)))
        return losses

    def log_terms(self, terms: dict[str, Tensor], count: Tensor) -> None:
        """Log the unweighted mean of each term, if the loss has several."""
        for name, term in terms.items():
            weight = self.network.term_weights.get(name, 1)
            if weight and len(terms) > 1:
                self.log(name, self.mean(term) / weight, count)

    def update_metrics(self, batch: Batch, outputs: Any) -> None:
        """Update the metrics that `compile` was given, if any."""
        if self.compiled_scores:
            self.compiled_scores.update_state(batch["labels"], outputs, batch.get("sample_weight"))
        _this_step.is_scored = True

    def gradient(self, tape: tf.GradientTape, loss: Tensor, weights: list[Any]) -> list[Tensor]:
        """Take a gradient inside a step, so that an outer tape can differentiate it.

        If that second derivative would be wrong, `second_order_refusal` is raised.

        Args:
            tape: the inner tape, which recorded `loss`.
            loss: a scalar over the global batch, as `mean` gives.
            weights: the variables or tensors to differentiate by.
        """
        scale = self.optimizer.scale_loss(tf.ones((), loss.dtype))
        values = [w.value if isinstance(w, keras.Variable) else w for w in weights]
        seed = scale / replicas.count()
        shares, obstacles = gradients_and_obstacles(tape, loss, values, seed, xla=self.jit_compile)
        whole = replicas.total(shares)
        if updates.scales_loss(self.optimizer):
            # An overflow makes the outer gradient skip this step, and must not be logged as NaN.
            whole = [tf.where(tf.math.is_finite(part), part / scale, 0.0) for part in whole]
        return [
            guard_second_derivative(part, own, self.second_order_refusal)
            for part, own in zip(whole, obstacles, strict=True)
        ]

    def second_order_refusal(self, obstacle: str) -> UserError:
        """Make the error for a network that has no second derivative. `obstacle` is a sentence."""
        return UserError(
            f"{type(self).__name__} differentiates a gradient, which would be wrong here. "
            f"{obstacle} Replace that operation (nearest UpSampling2D is exact), or treat the "
            "gradient as a constant with tf.stop_gradient."
        )

    def descend(self, tape: tf.GradientTape, objective: Tensor, batch: Batch) -> dict[str, Tensor]:
        """End a step: update the weights, and return the logs.

        Args:
            tape: the tape that recorded `objective`.
            objective: the scalar to minimise, over the global batch.
            batch: the batch that `begin_step` returned.
        """
        updates.check_for_an_idle_term(self, objective, batch)
        objective = updates.with_regularisers(self, tape, objective)
        updates.apply_gradient(self, tape, objective)
        # Keras's `fit` weighs a batch by its size, and `train` weighs all steps alike.
        weight = self.total(tf.size(batch["domains"])) if self.is_under_fit else 1
        self.log("loss", self.total(objective) / replicas.count(), weight)
        return self.end_step(batch)

    def end_step(self, batch: Batch) -> dict[str, Tensor]:
        """Count the step, and return the logs. `descend` does this."""
        self.steps_taken.assign_add(1)
        if self.compiled_scores and not getattr(_this_step, "is_scored", False):
            model = self.network if self.network.is_plain_model else self
            self.update_metrics(batch, model(batch["inputs"]))
        return self.logbook.means() | self.metric_results()

    def whole_loss_divisor(self) -> Tensor | None:
        """Return what this step divides its whole gradient by, `l2` included, if anything."""
        return None

    def total(self, values: Tensor) -> Tensor:
        """Sum a tensor, or each in a list, over the replicas."""
        return replicas.total(values)

    def gathered(self, rows: Tensor) -> Tensor:
        """Join all replicas' `rows`, one for each example, so that examples can be compared."""
        return replicas.gathered(rows)

    def mean(self, values: Tensor) -> Tensor:
        """Average `values`, one for each example, over the global batch."""
        count = tf.cast(tf.size(values), values.dtype)
        sums = self.total(tf.stack([tf.reduce_sum(values), count]))
        return sums[0] / tf.stop_gradient(sums[1])

    def domain_totals(self, values: Tensor, domains: Tensor) -> tuple[Tensor, Tensor]:
        """Return each domain's sum and count. The arguments are those of `domain_means`."""
        # An algorithm that was not told the number of domains pools them.
        pooled = domains if self.num_domains > 1 else tf.zeros_like(domains)
        pairs = tf.stack([values, tf.ones_like(values)], axis=1)
        sums = self.total(tf.math.unsorted_segment_sum(pairs, pooled, self.num_domains))
        return sums[:, 0], tf.stop_gradient(sums[:, 1])

    def domain_means(self, values: Tensor, domains: Tensor) -> tuple[Tensor, Tensor]:
        """Return each domain's mean over the global batch (0 if absent), and which are present.

        Args:
            values: a number for each example.
            domains: the id of each example's domain.
        """
        totals, counts = self.domain_totals(values, domains)
        return totals / tf.maximum(counts, 1), counts > 0

    def log(self, name: str, value: Tensor, count: Tensor = 1) -> None:
        """Add to a running mean, which the logs and TensorBoard show.

        Args:
            name: the curve's name.
            value: a scalar that is the same on every replica.
            count: its weight in the mean.
        """
        count = tf.cast(count, value.dtype)
        self.logbook.add(name, value * count, count)

    def add_state(
        self, name: str, shape: tuple[int, ...], initializer: Any = "zeros", dtype: Any = None
    ) -> keras.Variable:
        """Add an untrained weight that checkpoints keep. The arguments are as in `add_weight`.

        Assign it the same value on every replica.
        """
        return self.add_weight(
            shape, initializer, dtype, trainable=False, aggregation="only_first_replica", name=name
        )
