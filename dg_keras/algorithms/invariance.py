"""IRM, V-REx and Fishr, which penalise a predictor that does not suit all domains alike."""

from typing import Any, ClassVar

import keras
import tensorflow as tf

from dg_keras.algorithms.algorithm import Algorithm
from dg_keras.errors import UserError
from dg_keras.networks.network import register
from dg_keras.tensors import Batch, Tensor


class Annealed(Algorithm):
    """A method whose penalty weighs `penalty` from `anneal_steps` on, and little before.

    Args:
        rescale: divide the whole loss, with `l2`, by that weight while it is above 1. A huge
            weight then makes no jump in the size of the gradient.
    """

    sampling = "balanced"
    early_penalty: ClassVar[float] = 1.0
    """The most that the penalty weighs before `anneal_steps`."""

    def __init__(
        self,
        network: keras.Model,
        num_domains: int,
        penalty: float,
        anneal_steps: int,
        rescale: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(network, num_domains, **kwargs)
        self.penalty, self.anneal_steps, self.rescale = penalty, anneal_steps, rescale

    def run_advice(self, steps: int) -> str | None:
        if self.anneal_steps < steps or self.penalty <= self.early_penalty:
            return None
        return (
            f"the run ends after {steps:,} steps, before anneal_steps, so the weight of "
            f"{type(self).__name__}'s penalty stays at {self.early_penalty:g}. Lower anneal_steps."
        )

    def annealed_penalty(self) -> Tensor:
        late = tf.cast(self.steps_taken.value >= self.anneal_steps, self.variable_dtype)
        return late * self.penalty + (1 - late) * min(self.penalty, self.early_penalty)

    def whole_loss_divisor(self) -> Tensor | None:
        return tf.maximum(self.annealed_penalty(), 1) if self.rescale else None


@register
class IRM(Annealed):
    """Minimises the mean loss + λ × the mean over domains of (∂ loss / ∂ scale of the logits)².
    It is IRMv1, by Arjovsky et al. (2019).

    Args:
        penalty: λ from `anneal_steps` on. Before, λ is 1, or `penalty` if that is less.
        anneal_steps: the steps before λ rises.
        rescale: divide the whole loss by λ while that is above 1.
        halves: the square is the product of the slopes on two halves of the domain's examples,
            which is unbiased, and may be negative. A batch of all the data needs none.

    Example:
        >>> import dg_keras as dg, keras
        >>> net = dg.Classifier(keras.Sequential([keras.Input((4,)), keras.layers.Dense(8)]), 2)
        >>> method = dg.IRM(net, num_domains=2, anneal_steps=100)
    """

    needs = ("logits", "losses_of_logits")
    search_ranges = (("penalty", "around(100)"), ("anneal_steps", "around(3)"))

    def __init__(
        self,
        network: keras.Model,
        num_domains: int,
        penalty: float = 100.0,
        anneal_steps: int = 500,
        halves: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(network, num_domains, penalty, anneal_steps, **kwargs)
        self.halves = halves

    def smallest_batch(self) -> int:
        return 2 * self.num_domains

    def objective(self, batch: Batch) -> Tensor:
        logits = self.network.logits(batch["inputs"], True, batch["seeds"])
        scales = tf.ones_like(logits[:, :1])
        with tf.GradientTape() as tape:
            tape.watch(scales)
            losses = self.network.losses_of_logits(scales * logits, batch["labels"])
            weighted = self.with_sample_weights({"loss": losses}, batch)["loss"]
        slopes = self.gathered(tape.gradient(weighted, scales))
        squared = self.squared_slope(slopes, self.gathered(batch["domains"]))
        self.log("squared_slope", squared)
        mean = self.mean(self.logged_losses({"loss": losses}, batch))
        return mean + self.annealed_penalty() * squared

    def squared_slope(self, slopes: Tensor, domains: Tensor) -> Tensor:
        """Estimate the squared slope. A domain's examples go to its two halves in turn."""
        members = tf.one_hot(domains, self.num_domains, dtype=slopes.dtype)
        odd = members * (tf.cumsum(members) % 2)
        first, second = (
            tf.math.divide_no_nan(tf.reduce_sum(half * slopes, 0), tf.reduce_sum(half, 0))
            for half in ((odd, members - odd) if self.halves else (members, members))
        )
        enough = tf.reduce_sum(members, 0) >= (2 if self.halves else 1)
        estimates = tf.reduce_sum(tf.cast(enough, slopes.dtype))
        return tf.math.divide_no_nan(tf.reduce_sum(first * second), estimates)


@register
class VREx(Annealed):
    """Minimises the mean of the domains' mean losses + λ × their variance.
    It is by Krueger et al. (2021).

    Args:
        penalty: λ from `anneal_steps` on. Before, λ is 1, or `penalty` if that is less.
        anneal_steps: the steps before λ rises.
        rescale: divide the whole loss by λ while that is above 1.

    Example:
        >>> import dg_keras as dg, keras
        >>> net = dg.Classifier(keras.Sequential([keras.Input((4,)), keras.layers.Dense(8)]), 2)
        >>> method = dg.VREx(net, num_domains=2, anneal_steps=100)
    """

    with_lone_examples = "vrex compares the losses of single examples, not those of domains"
    compares_domains = True
    search_ranges = (("penalty", "around(100)"), ("anneal_steps", "around(3)"))

    def __init__(
        self,
        network: keras.Model,
        num_domains: int,
        penalty: float = 10.0,
        anneal_steps: int = 500,
        **kwargs: Any,
    ) -> None:
        super().__init__(network, num_domains, penalty, anneal_steps, **kwargs)

    def smallest_batch(self) -> int:
        return min(self.num_domains, 2)

    def objective(self, batch: Batch) -> Tensor:
        risks, present = self.domain_means(self.example_losses(batch), batch["domains"])
        shares = tf.cast(present, risks.dtype)
        shares /= tf.reduce_sum(shares)
        mean = tf.reduce_sum(shares * risks)
        variance = tf.reduce_sum(shares * tf.square(risks - mean))
        self.log("loss_variance", variance)
        return mean + self.annealed_penalty() * variance


@register
class Fishr(Annealed):
    """Minimises the mean loss + λ × the mean squared distance of each domain's gradient variance
    v from their mean. It is by Rame et al. (2022), on the class layer as DomainBed runs it.

    For each weight of the class layer, v is the variance of the domain's examples' gradients, plus
    `decay` × the last step's v. A domain with under two examples in the batch takes no part.

    Args:
        penalty: λ from `anneal_steps` on. Before, λ is 0.
        anneal_steps: the steps before λ rises.
        rescale: divide the whole loss by λ while that is above 1.
        decay: the share of the last step's v that is kept.

    Example:
        >>> import dg_keras as dg, keras
        >>> net = dg.Classifier(keras.Sequential([keras.Input((4,)), keras.layers.Dense(8)]), 2)
        >>> method = dg.Fishr(net, num_domains=2, anneal_steps=100)
    """

    needs = ("features", "classify")
    early_penalty = 0.0
    compares_domains = True
    search_ranges = (
        ("penalty", "around(30)"),
        ("anneal_steps", "around(3)"),
        ("decay", "uniform(0.9, 0.99)"),
    )

    def __init__(
        self,
        network: keras.Model,
        num_domains: int,
        penalty: float = 1000.0,
        anneal_steps: int = 300,
        decay: float = 0.95,
        **kwargs: Any,
    ) -> None:
        super().__init__(network, num_domains, penalty, anneal_steps, **kwargs)
        if not 0 <= decay < 1:
            raise UserError(f"Fishr's decay must be at least 0 and below 1, not {decay}.")
        self.decay = decay
        width = network.features(network.blank_inputs()).shape[1]
        self.sums = self.add_state("sums", (num_domains, network.num_classes * (width + 1)))
        self.lengths = self.add_state("lengths", (num_domains, 1))

    def smallest_batch(self) -> int:
        return 2 * self.num_domains

    def objective(self, batch: Batch) -> Tensor:
        network = self.network
        features = network.dropped(network.features(batch["inputs"], training=True), batch["seeds"])
        logits = network.classify(features)
        with tf.GradientTape() as tape:
            tape.watch(logits)
            losses = network.losses_of_logits(logits, batch["labels"])
            weighted = self.with_sample_weights({"loss": losses}, batch)["loss"]
        slopes, features = tape.gradient(weighted, logits), tf.cast(features, logits.dtype)
        distance = self.distance(*self.variances(features, slopes, batch["domains"]))
        self.log("variance_distance", distance)
        mean = self.mean(self.logged_losses({"loss": losses}, batch))
        return mean + self.annealed_penalty() * distance

    def variances(self, features: Tensor, slopes: Tensor, domains: Tensor) -> tuple[Tensor, Tensor]:
        """Return a row of variances for each domain, and a 1 for each domain that has them.

        An example's gradient is the outer product of its logits' slopes and its features, with a
        1 for the bias. So sums of gradients, and of their squares, are products of matrices.
        """
        features = tf.pad(features, [[0, 0], [0, 1]], constant_values=1)
        members = tf.one_hot(domains, self.num_domains, dtype=slopes.dtype)
        by_domain = members[:, :, None] * slopes[:, None]
        by_domain = tf.reshape(by_domain, (-1, self.num_domains * slopes.shape[1]))
        first = tf.matmul(by_domain, features, transpose_a=True)
        second = tf.matmul(tf.square(by_domain), tf.square(features), transpose_a=True)
        *sums, counts = self.total([first, second, tf.reduce_sum(members, axis=0)[:, None]])
        counts = tf.stop_gradient(counts)
        mean, mean_square = (tf.reshape(s, self.sums.shape) / tf.maximum(counts, 1) for s in sums)
        return mean_square - tf.square(mean), tf.cast(counts > 1, slopes.dtype)

    def distance(self, variances: Tensor, present: Tensor) -> Tensor:
        kept = 1 - present * (1 - self.decay)
        sums = kept * self.sums.value + present * variances
        lengths = kept * self.lengths.value + present
        self.sums.assign(sums)
        self.lengths.assign(lengths)
        shares = tf.math.divide_no_nan(present, tf.reduce_sum(present))
        # A domain that has missed steps has a shorter sum, which must not count as a difference.
        sums *= tf.math.divide_no_nan(tf.reduce_sum(shares * lengths), lengths)
        gaps = sums - tf.reduce_sum(shares * sums, axis=0)
        return tf.reduce_sum(shares * tf.reduce_mean(tf.square(gaps), axis=1, keepdims=True))
