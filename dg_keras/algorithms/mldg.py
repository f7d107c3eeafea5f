"""Meta-learning for domain generalisation (Li et al. 2018), in three forms."""

import math
from typing import Any, ClassVar

import keras
import tensorflow as tf

from dg_keras.algorithms.algorithm import Algorithm
from dg_keras.algorithms.thin_steps import stepping_thinly
from dg_keras.algorithms.updates import domains_in_random_order, first_rows, rows_of
from dg_keras.errors import UserError
from dg_keras.networks.network import register
from dg_keras.tensors import Batch, Tensor

TINY = 1e-12  # Keeps the cosine and its derivative finite where a gradient vanishes.


@register
class MLDG(Algorithm):
    """Minimises F(θ) + β·G(θ − α∇F(θ)): a step on some domains should help the others.
    It is by Li, Yang, Song and Hospedales (2018).

    F is the mean of the meta-train domains' mean losses, and G that of the meta-test domains.
    Each step draws these among the domains in its batch; a batch with one takes a plain step.
    The update is exact through BatchNorm, which normalises the two parts apart, and dropout.
    A network with no second derivative, as with bilinear resizing, needs `first_order`.

    Args:
        alpha: the inner step's size. It must suit the scale of the features: if G is the same
            before and after the step, this is ERM, and if G is much higher after, α is too large.
        beta: the weight of the meta-test loss.
        meta_test_domains: how many are drawn each step. One always stays for meta-train.
        first_order: treat ∇F as a constant, rather than differentiate through it.
        sum_meta_train: F sums over its domains, as in the authors' code.
        log_inner_step: also log G(θ), at the cost of a forward pass, to see what α does.

    Example:
        >>> import dg_keras as dg, keras, numpy as np
        >>> net = dg.Classifier(keras.Sequential([keras.Input((4,)), keras.layers.Dense(8)]), 2)
        >>> method = dg.MLDG(net, num_domains=2, alpha=0.1)
        >>> method.compile(optimizer="adam")
        >>> history = method.fit(np.eye(4), [0, 1, 0, 1], domains=[0, 0, 1, 1], verbose=0)
    """

    sampling = "balanced"
    has_first_order: ClassVar[bool] = True
    compares_domains = True
    search_ranges = (("alpha", "around(10)"), ("beta", "around(10)"))

    def __init__(
        self,
        network: keras.Model,
        num_domains: int,
        alpha: float = 5e-4,
        beta: float = 1.0,
        meta_test_domains: int = 1,
        first_order: bool = False,
        sum_meta_train: bool = False,
        log_inner_step: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(network, num_domains, **kwargs)
        if first_order and not self.has_first_order:
            raise self.second_order_refusal("Set first_order=false.")
        if self.network.second_order_obstacle and not first_order:
            raise self.second_order_refusal(self.network.second_order_obstacle)
        if not 1 <= meta_test_domains < max(num_domains, 2):
            raise UserError(
                f"meta_test_domains must be at least 1 and leave one of the {num_domains} "
                f"source domains to meta-train on; it is {meta_test_domains}."
            )
        self.alpha, self.beta, self.meta_test_domains = alpha, beta, meta_test_domains
        self.first_order, self.sum_meta_train = first_order, sum_meta_train
        self.log_inner_step = log_inner_step

    def second_order_refusal(self, obstacle: str) -> UserError:
        if not self.has_first_order:
            name = type(self).__name__
            return UserError(f"{name} has no first-order form; only mldg has. {obstacle}")
        return UserError(
            f"Second-order MLDG would be wrong here. {obstacle} "
            "Use first-order MLDG: --set first_order=true, or first_order=True in Python."
        )

    def smallest_batch(self) -> int:
        return min(self.num_domains, self.meta_test_domains + 1)

    def train_step(self, batch: Batch) -> dict[str, Tensor]:
        batch = self.begin_step(batch)
        meta_train, meta_test, has_meta_test = self.meta_split(batch)
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                total, count = self.over_domains(self.example_losses(meta_train), meta_train)
                f = total if self.sum_meta_train else total / count
            grad_f = self.gradient(inner, f, self.network.trainable_weights)
            if self.first_order:
                grad_f = [tf.stop_gradient(gradient) for gradient in grad_f]
            g, meta_term = self.meta_term(grad_f, meta_test)
            objective = f + self.beta * tf.cast(has_meta_test, g.dtype) * meta_term

        self.log("meta_train_loss", total / count)  # A mean over domains, as G is.
        self.log("meta_test_loss", g, count=has_meta_test)
        if self.log_inner_step:
            unadapted = self.loss_at(self.theta(), meta_test, logged=False)
            self.log("meta_test_loss_before_step", unadapted, count=has_meta_test)
        logs = self.descend(outer, objective, batch)
        if self.sum_meta_train:
            self.log("meta_train_sum", f)
        return logs

    def meta_term(self, grad_f: list[Tensor], meta_test: Batch) -> tuple[Tensor, Tensor]:
        """Return the meta-test loss, and what β weighs. Here both are G(θ − α∇F)."""
        adapted = self.adapted(grad_f)
        rows = self.batch_size * self.meta_test_domains / self.num_domains
        # A detector's dense layers have a row for each region, and a subclass may step otherwise.
        if self.network.finds_boxes or type(self) is not MLDG:
            rows = math.inf
        with stepping_thinly(self.network, grad_f, -self.alpha, rows):
            g = self.loss_at(adapted, meta_test)
        return g, g

    def theta(self) -> list[Tensor]:
        return [tf.convert_to_tensor(weight.value) for weight in self.network.trainable_weights]

    def adapted(self, grad_f: list[Tensor]) -> list[Tensor]:
        # Subtracting would cost the gradient another pass over every weight.
        return [w + -self.alpha * grad for w, grad in zip(self.theta(), grad_f, strict=True)]

    def meta_split(self, batch: Batch) -> tuple[Batch, Batch, Tensor]:
        """Draw the meta-test domains among those present. Every replica draws the same."""
        domains = batch["domains"]
        ranks, present = domains_in_random_order(self, domains, "meta-test")
        drawn = tf.minimum(self.meta_test_domains, present - 1)
        held_out = tf.gather(ranks < drawn, domains)
        # With one domain G does not count, but BatchNorm over no examples would give NaN.
        meta_test = rows_of({**batch, "held_out": held_out}, held_out | (drawn < 1))
        return rows_of(batch, ~held_out), meta_test, drawn > 0

    def loss_at(self, weights: list[Tensor], batch: Batch, logged: bool = True) -> Tensor:
        """Compute G with other weights. BatchNorm's running statistics learn nothing from it."""
        mapping = list(zip(self.network.trainable_weights, weights, strict=True))
        with keras.StatelessScope(mapping, collect_losses=True):
            terms = self.network.loss_terms(batch, training=True)
            losses = self.whole_losses(self.with_sample_weights(terms, batch))
        outputs = self.network.take_outputs()
        if logged and self.is_under_fit and "held_out" in batch:  # `fit` logs every example.
            count = tf.math.count_nonzero(batch["held_out"], dtype=tf.int32)
            self.logbook.add_domains(*self.domain_totals(losses[:count], batch["domains"][:count]))
            if outputs is not None and self.compiled_scores:
                self.update_metrics(first_rows(batch, count), first_rows(outputs, count))
        total, count = self.over_domains(losses, batch)
        return total / count

    def loss_and_gradient_at(
        self, weights: list[Tensor], batch: Batch
    ) -> tuple[Tensor, list[Tensor]]:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(weights)
            loss = self.loss_at(weights, batch)
        return loss, self.gradient(tape, loss, weights)

    def over_domains(self, losses: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the sum of the domains' mean losses, and the number of domains."""
        means, present = self.domain_means(losses, batch["domains"])
        return tf.reduce_sum(means), tf.reduce_sum(tf.cast(present, means.dtype))


@register
class MLDGGC(MLDG):
    """Minimises F + β·G − β·α·cos(∇F, ∇G), all at θ: MLDG's variant that aligns the gradients.
    It is from MLDG's paper (Li et al. 2018).

    Args:
        alpha: the weight of the cosine. It is no step size, and `train` gives it 0.05.
        beta: the weight of both G and the cosine.
        **kwargs: the other arguments of `MLDG`, but for `first_order`.

    Example:
        >>> import dg_keras as dg, keras
        >>> method = dg.MLDGGC(keras.Sequential([keras.layers.Dense(2)]), num_domains=2, alpha=0.05)
    """

    has_first_order = False

    def meta_term(self, grad_f: list[Tensor], meta_test: Batch) -> tuple[Tensor, Tensor]:
        g, grad_g = self.loss_and_gradient_at(self.theta(), meta_test)
        lengths = [tf.sqrt(_dot(gradient, gradient) + TINY) for gradient in (grad_f, grad_g)]
        cosine = _dot(grad_f, grad_g) / (lengths[0] * lengths[1])
        self.log("gradient_cosine", cosine)
        return g, g - self.alpha * cosine


@register
class MLDGGN(MLDG):
    """Minimises F + β·‖∇G(θ − α∇F)‖²: a variant whose inner step should leave nothing to learn.
    It is from MLDG's paper (Li et al. 2018).

    Args:
        alpha: the inner step's size.
        beta: the weight of the squared norm, which grows with the number of weights. `train` gives
            it 0.0001, unless the preset trains only a small network.
        **kwargs: the other arguments of `MLDG`, but for `first_order`.

    Example:
        >>> import dg_keras as dg, keras
        >>> net = dg.Classifier(keras.Sequential([keras.Input((4,)), keras.layers.Dense(8)]), 2)
        >>> method = dg.MLDGGN(net, num_domains=2, alpha=0.1, beta=0.01)
    """

    has_first_order = False
    # A squared norm grows with the number of weights, so β varies far more than in MLDG.
    search_ranges = (("alpha", "around(10)"), ("beta", "around(300)"))

    def run_advice(self, steps: int) -> str | None:
        backbone: keras.Layer = getattr(self.network, "encoder", self.network)
        if self.beta < 1 or not backbone.trainable_weights:
            return None
        return (
            f"with a beta of {self.beta:g}, MLDG-GN's squared norm may outweigh the loss, so that "
            "a network this large learns nothing. Try --set beta=0.0001."
        )

    def meta_term(self, grad_f: list[Tensor], meta_test: Batch) -> tuple[Tensor, Tensor]:
        g, grad_g = self.loss_and_gradient_at(self.adapted(grad_f), meta_test)
        squared_norm = tf.add_n([tf.reduce_sum(tf.square(gradient)) for gradient in grad_g])
        self.log("squared_gradient_norm", squared_norm)
        return g, squared_norm


def _dot(first: list[Tensor], second: list[Tensor]) -> Tensor:
    return tf.add_n([tf.reduce_sum(a * b) for a, b in zip(first, second, strict=True)])
