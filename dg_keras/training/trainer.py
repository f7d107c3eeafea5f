"""A run, from its config to its finished folder."""

import json
import logging
import platform
import shutil
import time
from collections.abc import Sequence
from contextlib import nullcontext
from importlib import metadata
from typing import Any

import keras
import numpy as np

from dg_keras import files
from dg_keras.algorithms import Algorithm
from dg_keras.backend.devices import dtype_policy, exact_float32
from dg_keras.backend.failures import explained_failures
from dg_keras.backend.keras_internals import preserve_random_state
from dg_keras.cache.features import FrozenBackbone
from dg_keras.cache.feeder import Feeder
from dg_keras.cache.rules import has_begun
from dg_keras.config import trust
from dg_keras.config.keys import Config, ConfigLike
from dg_keras.data.dataset import DomainDataset
from dg_keras.data.io.image_facts import checked_images
from dg_keras.data.prediction import Prediction
from dg_keras.errors import Diverged, UserError, counted
from dg_keras.export.saved_model import export_with_backbone, write_saved_model
from dg_keras.networks.backbones.engine import Engine
from dg_keras.networks.network import Network
from dg_keras.pipeline.training_batches import Inputs
from dg_keras.predict.model import load_network
from dg_keras.predict.reference_making import affordable_count, make_reference
from dg_keras.runs import continuation
from dg_keras.runs.results import Results, domain_exposure, results
from dg_keras.runs.run_data import LoadedData, data_digest
from dg_keras.runs.run_folder import added_to_saved_model
from dg_keras.tasks.text_head import ClassTexts
from dg_keras.training.callbacks import checked_callbacks
from dg_keras.training.earlier_run import kept_classes
from dg_keras.training.loop import Loop
from dg_keras.training.monitor import Monitor
from dg_keras.training.optimizers import build_optimizer
from dg_keras.training.plan import Plan, make_plan

# SEAM From a plan to the network that the run starts from, and its compiled algorithm.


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
    source = load_network(earlier.folder, plan.task.network_code(plan.config))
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


log = logging.getLogger(__name__)
PACKAGES = ("dg-keras", "keras", "tensorflow", "numpy")
NAMES_SHOWN = 12


def train(config: ConfigLike, *, callbacks: Any = None, trust_code: bool = False) -> Results:
    """Do what `dg-keras train` does: start, resume or extend a run.

    Args:
        config: a `Config`, a mapping of its keys, or a preset's name or YAML file. `algo` may be
            a class, `dataset` a `DomainDataset`, and `augment` may hold functions.
        callbacks: Keras callbacks. Their epoch ends at each validation, whose scores they see.
        trust_code: run the Python files that someone else's run names, where its config.yaml is
            the config or it is `init_from`.

    Returns:
        The run's results.json with its folder under `"run"`; on a worker that is not the chief,
        the folder alone.
    """
    with trust.granted(trust_code):
        return train_with(Config.of(config), LoadedData(), checked_callbacks(callbacks), alone=True)


def train_with(
    config: Config, loaded: LoadedData, callbacks: Sequence[Any] = (), *, alone: bool = False
) -> Results:
    """A run that is neither trained `alone` nor exported leaves its reference to `assess`."""
    started, plan = time.monotonic(), make_plan(config, loaded, announce_task)
    folder, devices = plan.folder, plan.devices
    wanted = (folder, plan.config, plan.recorded)
    trust.remember(plan.config.model_dump(mode="json"), plan.recorded.checksums)
    if continuation.is_finished(*wanted):
        log.info("The run in %s has already finished.", folder.path)
    else:
        lock = folder.locked() if devices.is_chief else nullcontext()
        with lock, explained_failures(), preserve_random_state(), exact_float32():
            # Another process may have used the folder since the check above.
            if not continuation.is_finished(*wanted):
                devices.mean_over_workers(0)  # The others wait while the chief moves files.
                if devices.is_chief:
                    continuation.choose_checkpoint(*wanted)
                devices.mean_over_workers(0)
                try:
                    Trainer(plan, loaded, started).complete(callbacks, alone or plan.config.export)
                except Diverged as error:
                    files.write_text(folder.nan_note, f"{error}\n")
                    raise
    return Results(folder.read_results() if devices.is_chief else {}, run=str(folder.path))


def announce_task(dataset: DomainDataset) -> None:
    """Say how the data was read, so that folders of dates or plots do not pass for classes."""
    log.info(
        "Task: %s of %s. %s.",
        dataset.task,
        _listed(dataset.classes, "class", "classes"),
        _listed(dataset.domains, "domain", "domains"),
    )


def _listed(names: Sequence[str], noun: str, plural: str) -> str:
    shown = [*names[:NAMES_SHOWN], "..."] if len(names) > NAMES_SHOWN else names
    return f"{counted(len(names), noun, plural)}: {', '.join(shown) or 'none'}"


class Trainer:
    def __init__(self, plan: Plan, loaded: LoadedData, started: float) -> None:
        self.plan, self.folder, self.started = plan, plan.folder, started
        config, devices = plan.config, plan.devices
        # Read now, since its author may edit the file while the run trains.
        self.code = (file := plan.task.network_code(config)) and file.read_bytes()
        self.backbone = None
        if plan.takes_features and plan.dataset.has_images:
            rows, engine = loaded.feature_rows, Engine.named(plan.recorded.engine)
            self.backbone = FrozenBackbone(config.backbone, plan.image_size, rows, engine)
        self.feeds = Feeder(plan, self.backbone)
        self.inputs = self.feeds.inputs
        # This network validates and is stored. It trains too, unless that needs a mirrored or
        # mixed-precision copy.
        with dtype_policy("float32"):
            network = starting_network(plan, self.inputs["train"])
        self.predictor = plan.task.models.predictor(config, network, plan.recorded.classes)
        self.feeds.cache_prefix_of(self.predictor)
        with devices.scope(config.precision):
            if devices.replicas > 1 or config.precision != "float32":
                network = starting_network(plan, self.inputs["train"])
                network.set_weights(self.predictor.network.get_weights())
            network.map_channels = self.feeds.cache.channels if self.feeds.cache else None
            self.algorithm = build_algorithm(plan, network)

    def complete(self, callbacks: Sequence[Any], with_reference: bool = True) -> None:
        plan, folder = self.plan, self.folder
        loop = Loop(plan, self.algorithm, self.feeds.loader, callbacks)
        if not plan.devices.is_chief:
            self.feeds.fill()
            loop.run(None)
            return
        self._announce(loop.progress.step)
        continuation.begin(folder, plan.config, plan.recorded)
        self.feeds.fill()
        monitor = Monitor(plan, self.predictor, self.inputs, loop.progress.history)
        if plan.config.log_pictures and plan.dataset.has_images:
            monitor.show_samples(self.feeds.samples())
        loop.run(monitor)
        weights = loop.selector.best_weights or self.algorithm.network.get_weights()
        self.predictor.network.set_weights(weights)
        step = loop.progress.best_step or loop.progress.step
        calibration, val = self._calibrated()
        monitor.show_predictions("selected_detections", step)
        self._store_model()
        if with_reference:
            self._store_reference()
        outcome = self._results(step, val, loop.progress.seconds) | calibration
        outcome["selected_by"] = loop.selector.chosen_by(loop.progress.history)
        if loop.progress.step < plan.steps:
            outcome["stopped_at"] = loop.progress.step
        monitor.board.add_results(outcome)
        files.write_text(folder.results_file, json.dumps(outcome, indent=1) + "\n")

    def _announce(self, step: int) -> None:
        plan, config, classes = self.plan, self.plan.config, self.plan.recorded.classes
        sizes = ", ".join(f"{name} {len(set(part)):,}" for name, part in plan.splits.parts.items())
        log.info("Run folder: %s. Examples: %s.", self.folder.path, sizes)
        log.info("Training on %s, in %s.", ", ".join(plan.devices.description()), config.precision)
        if plan.earlier:
            kept = kept_classes(classes, plan.earlier.recorded.classes)
            new = ", ".join(name for at, name in enumerate(classes) if at not in kept)
            log.info("Starting from %s. New classes: %s.", config.init_from, new or "none")
        self.predictor.announce(plan.splits.parts["train"], plan.facts)
        if config.algo != "erm" and len(plan.recorded.source_domains) == 1:
            log.warning("Warning: with one source domain, %s has none to compare.", config.algo)
        if step:
            log.info("Resuming from step %s of %s.", step, plan.steps)
        elif self.folder.results_file.exists():
            log.warning("Warning: the finished run has no checkpoint, so it starts again.")
        stretched = 0 < step < plan.steps and self.folder.read_config()[0].steps != plan.steps
        if stretched and config.schedule == "cosine":
            log.warning(
                "Warning: the cosine schedule stretches, so the learning rate rises again, and "
                "the result will differ from that of a new run of this length."
            )

    def _predict(self, split: str) -> dict[str, Prediction]:
        examples = self.plan.splits.parts.get(split)
        return self.predictor.by_name(examples, self.inputs[split]) if examples else {}

    def _calibrated(self) -> tuple[dict[str, Any], dict[str, Prediction]]:
        """The results' keys for what validation settles, and that split's predictions."""
        plan, predictor, val = self.plan, self.predictor, self.plan.splits.parts.get("val", [])
        sample = predictor.calibration_sample(plan.config, plan.splits.parts["train"], val)

        def predict() -> dict[str, Prediction]:
            found = self._predict("val")
            if sample:
                found |= predictor.by_name(sample, checked_images(sample, plan.facts))
            return found

        calibration, found = predictor.calibrated(plan.config, [*val, *sample], predict)
        return calibration, {example.name: found[example.name] for example in val}

    def _store_model(self) -> None:
        predictor, backbone = self.predictor, self.backbone
        self.folder.reference.unlink(missing_ok=True)  # It was an earlier model's.
        self.plan.trained_on.write(self.folder)
        with files.atomic(self.folder.model) as path:
            predictor.network.save(path)
        if backbone and backbone.spec.file:
            with files.atomic(self.folder.backbone) as path:
                shutil.copyfile(backbone.spec.file, path)
        if backbone and backbone.spec.folder_files:
            with files.atomic(self.folder.hub_backbone) as path:
                path.mkdir()
                for file in backbone.spec.folder_files:
                    shutil.copyfile(file, path / file.name)
        if self.code:
            with files.atomic(self.folder.detector_code) as path:
                path.write_bytes(self.code)
        # One that holds a user's files is of this very model, or it would have been set aside.
        if not self.plan.config.export or added_to_saved_model(self.folder.saved_model):
            return
        if backbone:
            export_with_backbone(predictor, backbone, self.folder.saved_model, self.plan.recorded)
        else:
            write_saved_model(predictor, self.folder.saved_model, self.plan.recorded)

    def _store_reference(self) -> None:
        plan, train = self.plan, self.plan.splits.parts["train"]
        count = affordable_count(plan.config, len(train), plan.takes_features)
        reference = make_reference(self.predictor, self.backbone, train, plan.facts, count)
        reference.write(self.folder.reference)

    def _results(self, step: int, val: dict[str, Prediction], seconds: float) -> dict[str, Any]:
        """The test split is scored here, once, by the selected model."""
        plan, task, scores = self.plan, self.plan.task, {}
        for name, examples in plan.splits.parts.items():
            if name != "train":
                found = val if name == "val" else self._predict(name)
                scores[name] = task.store_split(
                    self.folder, name, plan.dataset, examples, found, self.predictor.threshold
                )
        versions = {name: metadata.version(name) for name in PACKAGES}
        return results(
            plan.dataset,
            task.metric,
            plan.splits,
            scores,
            algo=plan.config.algo_name,
            seed=plan.config.seed,
            selection=plan.splits.selection,
            selected_step=step,
            steps=plan.steps,
            **domain_exposure(plan.recorded.trained_on, plan.splits.unseen, scores),
            data_fingerprint=plan.recorded.data_fingerprint,
            data_digest=data_digest(plan.dataset, plan.facts),
            devices=plan.devices.description(),
            precision=plan.config.precision,
            versions={"python": platform.python_version(), **versions},
            timings={
                "training_seconds": round(seconds, 2),
                "last_process_seconds": round(time.monotonic() - self.started, 2),
            },
        )
