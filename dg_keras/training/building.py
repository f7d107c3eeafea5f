"""Making the parts of a run from its plan: the network, the algorithm and what feeds them."""

import logging
from collections.abc import Sequence

import keras
import numpy as np

from dg_keras.algorithms import Algorithm
from dg_keras.backend.optimizers import FusedAdam, FusedSGD, Schedule
from dg_keras.backend.units import Workers
from dg_keras.cache.features import FrozenBackbone
from dg_keras.config.keys import Config
from dg_keras.data.dataset import Example
from dg_keras.errors import UserError
from dg_keras.networks.backbones.engine import Engine
from dg_keras.networks.network import Network
from dg_keras.pipeline.sampling import Sampler
from dg_keras.pipeline.training_batches import Inputs
from dg_keras.predict.model import load_network
from dg_keras.runs.run_data import LoadedData
from dg_keras.tasks.text_head import ClassTexts
from dg_keras.training.earlier_run import kept_classes
from dg_keras.training.plan import Plan

log = logging.getLogger(__name__)


def frozen_backbone(plan: Plan, loaded: LoadedData, workers: Workers) -> FrozenBackbone | None:
    """Give the backbone whose features a head trains on, if the run has one."""
    if not (plan.takes_features and plan.dataset.has_images):
        return None
    engine = Engine.named(plan.recorded.engine)
    return FrozenBackbone(
        plan.config.backbone, plan.image_size, loaded.feature_rows, engine, workers
    )


def domain_numbers(plan: Plan, examples: Sequence[Example]) -> list[int]:
    numbers = {name: number for number, name in enumerate(plan.recorded.source_domains)}
    return [numbers[example.domain] for example in examples]


def build_sampler(plan: Plan, algorithm: Algorithm, examples: Sequence[Example]) -> Sampler:
    config, domains = plan.config, domain_numbers(plan, examples)
    classes = [str(example.label) for example in examples] if config.balance_classes else None
    sampling = config.sampling or algorithm.sampling
    return Sampler(domains, config.batch_size, sampling, config.seed, classes)


def starting_network(plan: Plan, inputs: Inputs) -> Network:
    """Build the network that a run starts from, given the training split's `inputs`."""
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
    """Build a new network, or that of `init_from`, with no regard to its classes' texts."""
    earlier, classes = plan.earlier, plan.recorded.classes
    if earlier is None:
        keras.utils.set_random_seed(plan.config.seed)
        return plan.task.models.new_network(plan.config, len(classes), inputs)
    source = load_network(earlier.folder, plan.task.network_code(plan.config))
    keras.utils.set_random_seed(plan.config.seed)  # Only now, since loading draws from it.
    kept = kept_classes(classes, earlier.recorded.classes)
    return plan.task.models.continued_network(
        plan.config, len(classes), inputs, source, earlier.config, kept
    )


def new_algorithm(plan: Plan, network: Network) -> Algorithm:
    """Make a run's algorithm, which has no optimiser yet."""
    config, domains = plan.config, len(plan.recorded.source_domains)
    algorithm = plan.algorithm(network, domains, **config.settings[config.algo_name])
    # Set afterwards, so that a user's constructor need not pass them on.
    algorithm.seed, algorithm.l2, algorithm.clip_norm = config.seed, config.l2, config.clip_norm
    algorithm.batch_size = config.batch_size
    # Its scores would stand in reports under the name of a method that never acted.
    algorithm.refuses_idle_terms = "algo" in config.user_code and not plan.folder.has_begun
    if config.batch_size < algorithm.smallest_batch():
        raise UserError(
            f"{config.algo} needs a --batch_size of at least {algorithm.smallest_batch()} "
            f"for {domains} source domains, not {config.batch_size}."
        )
    return algorithm


def build_algorithm(plan: Plan, network: Network) -> Algorithm:
    config, algorithm = plan.config, new_algorithm(plan, network)
    for advice in (algorithm.batch_advice(config.batch_size), algorithm.run_advice(plan.steps)):
        if advice:
            log.warning("Warning: %s", advice)
    algorithm.compile(build_optimizer(config, plan.steps))
    algorithm.build_optimizer()
    return algorithm


def build_optimizer(config: Config, steps: int) -> keras.Optimizer:
    schedule = Schedule(steps, **config.model_dump(include=set(Schedule.KEYS)))
    shared = {"learning_rate": schedule, "weight_decay": config.weight_decay or None}
    if config.optimizer == "sgd":
        return FusedSGD(momentum=config.momentum, **shared)
    return FusedAdam(beta_1=config.momentum, epsilon=1e-8, **shared)
