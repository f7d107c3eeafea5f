"""From a plan to the network that the run starts from, and its compiled algorithm."""

import logging

import keras
import numpy as np

from dg_keras.algorithms import Algorithm
from dg_keras.errors import UserError
from dg_keras.inference.stored_model import stored_network
from dg_keras.networks.network import Network
from dg_keras.pipeline.training_batches import Inputs
from dg_keras.tasks.classification.text_head import ClassTexts
from dg_keras.training.caching import has_begun
from dg_keras.training.earlier_run import kept_classes
from dg_keras.training.optimizers import build_optimizer
from dg_keras.training.plan import Plan

log = logging.getLogger(__name__)


def starting_network(plan: Plan, inputs: Inputs) -> Network:
    """Under the global dtype policy. `inputs` are the training split's."""
    if plan.config.text_pull == "none":
        return network_without_texts(plan, inputs)
    if not isinstance(inputs, np.ndarray):
        raise UserError("text_pull is for a classifier on a frozen backbone. Leave it out.")
    classes, earlier = plan.recorded.classes, plan.earlier
    texts = ClassTexts(plan.config, classes)  # Before seeding, so that its cache changes no draw.
    network = network_without_texts(plan, inputs)
    kept = kept_classes(classes, earlier.recorded.classes) if earlier else {}
    texts.anchor(network, plan.splits.parts["train"], inputs, kept)
    return network


def network_without_texts(plan: Plan, inputs: Inputs) -> Network:
    earlier, classes = plan.earlier, plan.recorded.classes
    if earlier is None:
        keras.utils.set_random_seed(plan.config.seed)
        return plan.task.models.new_network(plan.config, len(classes), inputs)
    source = stored_network(earlier.folder, plan.task.network_code(plan.config))
    keras.utils.set_random_seed(plan.config.seed)  # Only now, since loading draws from it.
    kept = kept_classes(classes, earlier.recorded.classes)
    return plan.task.models.continued_network(
        plan.config, len(classes), inputs, source, earlier.config, kept
    )


def build_algorithm(plan: Plan, network: Network) -> Algorithm:
    config, domains = plan.config, len(plan.recorded.source_domains)
    algorithm = plan.algorithm(network, domains, **config.settings[config.algo_name])
    # Set afterwards, so that a user's constructor need not pass them on.
    algorithm.seed, algorithm.l2, algorithm.clip_norm = config.seed, config.l2, config.clip_norm
    # Its scores would stand in reports under the name of a method that never acted.
    algorithm.refuses_idle_terms = "algo" in config.user_code and not has_begun(plan.folder)
    if config.batch_size < algorithm.smallest_batch():
        raise UserError(
            f"{config.algo} needs a --batch_size of at least {algorithm.smallest_batch()} "
            f"for {domains} source domains, not {config.batch_size}."
        )
    for advice in (algorithm.batch_advice(config.batch_size), algorithm.run_advice(plan.steps)):
        if advice:
            log.warning("Warning: %s", advice)
    algorithm.compile(build_optimizer(config, plan.steps))
    algorithm.build_optimizer()
    return algorithm
