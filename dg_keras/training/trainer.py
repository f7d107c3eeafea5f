"""`train`: from a config to a finished run folder."""

import functools
import logging
import platform
import shutil
import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from importlib import metadata
from typing import Any

import keras

from dg_keras import files
from dg_keras.backend.devices import dtype_policy, exact_float32
from dg_keras.backend.failures import explained_failures
from dg_keras.backend.keras_internals import preserve_random_state
from dg_keras.backend.units import Workers
from dg_keras.cache.features import FrozenBackbone
from dg_keras.config import trust
from dg_keras.config.keys import Config, ConfigLike
from dg_keras.data.dataset import DomainDataset, Example, domains_of
from dg_keras.data.prediction import Prediction
from dg_keras.errors import Diverged, UserError, counted
from dg_keras.export.saved_model import write_saved_model
from dg_keras.networks.backbones.engine import Engine
from dg_keras.pipeline.training_batches import Loader
from dg_keras.predict.domain_scales import DomainScales
from dg_keras.predict.model import predictor_for
from dg_keras.predict.reference import Reference
from dg_keras.predict.reference_making import affordable_count, reference_sample
from dg_keras.runs import continuation
from dg_keras.runs.results import LEFT_OUT, Results, domain_exposure, results
from dg_keras.runs.run_data import LoadedData, data_digest
from dg_keras.runs.run_folder import added_to_saved_model
from dg_keras.training.building import build_algorithm, frozen_backbone, starting_network
from dg_keras.training.choice import cache_views_to_try, chosen_on_folds
from dg_keras.training.earlier_run import kept_classes
from dg_keras.training.expectation import forget_left_out, store_left_out
from dg_keras.training.fold_runs import PartLoader, add_left_out
from dg_keras.training.loop import Loop
from dg_keras.training.monitor import Monitor
from dg_keras.training.on_workers import feeder_of
from dg_keras.training.plan import Plan, make_plan
from dg_keras.training.selection import choose_threshold

log = logging.getLogger(__name__)
PACKAGES = ("dg-keras", "keras", "tensorflow", "numpy")
NAMES_SHOWN = 12


def train(
    config: ConfigLike, *, callbacks: Any = None, trust_code: bool = False, cluster: Any = None
) -> Results:
    """Train a model on the source domains, select it on validation, and score it on the unseen.

    All that it makes goes into the run folder, the config's `out`. The same call resumes a run
    that was stopped, and only returns the results of one that has finished. A larger `steps` or
    `epochs` extends the run. Any other change is refused, so that no run is overwritten.

    Args:
        config: a `Config`, a mapping of its keys, or a preset's name or YAML file. `algo` may be
            a class, `dataset` a `DomainDataset`, and `augment` may hold functions.
        callbacks: Keras callbacks. Their epoch ends at each validation, whose scores they see.
        trust_code: run the Python files that someone else's run names, where its config.yaml is
            the config or it is `init_from`.
        cluster: a Dask scheduler's address, or a `Client`, whose workers compute what a frozen
            backbone's cache lacks. The training itself stays in this process.

    Returns:
        The run's results.json as a dict, with its folder under `"run"`. Its `table()` is what the
        command prints. On a worker that is not the chief, it holds the folder alone. It has
        `stopped_at` if a callback stopped the run, and `class_texts` if those were tried.

    Example:
        >>> import dg_keras as dg
        >>> config = {"dataset": "shapes", "unseen": "sketch", "steps": 2, "image_size": 32}
        >>> results = dg.train(config | {"export": False})
        >>> results["run"]
        'runs...shapes-erm-sketch-0'
        >>> list(results["splits"]["test"]["domains"])
        ['sketch']
    """
    started, loaded = time.monotonic(), LoadedData()
    callbacks = keras.tree.flatten(callbacks) if callbacks else []
    for callback in callbacks:
        if not isinstance(callback, keras.callbacks.Callback):
            raise UserError(f"A callback is a keras.callbacks.Callback, not {callback!r:.100}.")
    with trust.granted(trust_code), Workers(cluster) as workers:
        plan = make_plan(Config.of(config), loaded, announce_task)
        return train_plan(
            plan,
            loaded,
            callbacks,
            with_reference=True,
            with_fold_runs=True,
            started=started,
            workers=workers,
        )


def train_plan(
    plan: Plan,
    loaded: LoadedData,
    callbacks: Sequence[Any] = (),
    *,
    with_reference: bool = False,
    with_fold_runs: bool = False,
    started: float | None = None,
    workers: Workers | None = None,
) -> Results:
    """Carry out a plan, unless its run has already finished.

    Args:
        with_reference: store what `assess` compares new images with, even if the run is not
            exported. Otherwise `assess` makes that when it needs it.
        with_fold_runs: train more runs to leave sources out, even if only `auto` asks for that.
        started: the `time.monotonic()` from which the process's time is counted.
        workers: fill the cache, in place of this process.
    """
    folder, devices, config, recorded = plan.folder, plan.devices, plan.config, plan.recorded
    started, workers = started or time.monotonic(), workers or Workers()
    trust.remember(config.model_dump(mode="json"), recorded.checksums)
    if continuation.is_finished(folder, config, recorded):
        log.info("The run in %s has already finished.", folder.path)
    else:
        lock = folder.locked() if devices.is_chief else nullcontext()
        with lock, explained_failures(), preserve_random_state(), exact_float32():
            # Another process may have used the folder since the check above.
            if not continuation.is_finished(folder, config, recorded):
                backbone = frozen_backbone(plan, loaded, workers)
                plan, left_out = chosen_on_folds(plan, backbone)
                config, recorded = plan.config, plan.recorded
                devices.mean_over_workers(0)  # The others wait while the chief moves files.
                if devices.is_chief:
                    continuation.choose_checkpoint(folder, config, recorded)
                devices.mean_over_workers(0)
                try:
                    trainer = Trainer(plan, loaded, left_out, backbone, workers)
                    trainer.run(callbacks, with_reference or config.export, started)
                except Diverged as error:
                    files.write_text(folder.nan_note, f"{error}\n")
                    raise
    is_wanted = with_fold_runs or "leave_out_sources" not in recorded.automatic
    if config.leave_out_sources and is_wanted and devices.is_chief:
        whole = plan.splits.parts["train"]
        add_left_out(plan, lambda fold, scored: Trainer(fold, loaded).run_as_fold(scored, whole))
    return Results(folder.read_results() if devices.is_chief else {}, run=str(folder.path))


def fill_cache(plan: Plan, loaded: LoadedData, workers: Workers) -> None:
    """Compute the features or maps that a plan's run will need, and train nothing."""
    with explained_failures(), preserve_random_state(), exact_float32():
        backbone = frozen_backbone(plan, loaded, workers)
        cache_views_to_try(plan, backbone)
        Trainer(plan, loaded, None, backbone, workers).fill_cache()


def announce_task(dataset: DomainDataset) -> None:
    """Say how the data was read, so that folders of dates or plots do not pass for classes."""
    classes = _listed(dataset.classes, "class", "classes")
    domains = _listed(dataset.domains, "domain", "domains")
    log.info("Task: %s of %s. %s.", dataset.task, classes, domains)


def _listed(names: Sequence[str], noun: str, plural: str) -> str:
    shown = [*names[:NAMES_SHOWN], "..."] if len(names) > NAMES_SHOWN else names
    return f"{counted(len(names), noun, plural)}: {', '.join(shown) or 'none'}"


class Trainer:
    """Builds a plan's inputs, network and algorithm, trains them, and writes the run's files.

    Args:
        left_out: by name, what the model of each of `folds_of(plan)` predicts for its `scored`.
        backbone: the plan's `frozen_backbone`, if that is already made.
        workers: fill the cache, in place of this process.
    """

    def __init__(
        self,
        plan: Plan,
        loaded: LoadedData,
        left_out: Mapping[str, Prediction] | None = None,
        backbone: FrozenBackbone | None = None,
        workers: Workers | None = None,
    ) -> None:
        self.left_out, workers = left_out, workers or Workers()
        self.plan, self.folder, self.parts = plan, plan.folder, plan.splits.parts
        config, recorded, devices = plan.config, plan.recorded, plan.devices
        code_file = plan.task.network_code(config)
        # Read now, since its author may edit the file while the run trains.
        self.code = code_file.read_bytes() if code_file else None

        self.backbone = backbone or frozen_backbone(plan, loaded, workers)
        self.feeder = feeder_of(plan, self.backbone, workers)
        self.inputs = {"train": self.feeder.training_inputs(self.parts["train"])}
        self.scored = [name for name in self.parts if name != "train" and devices.is_chief]
        self.inputs |= {name: self.feeder.inputs(self.parts[name]) for name in self.scored}
        self.loader = functools.cache(self._loader)

        # This network validates and is stored. It trains too, unless that needs a mirrored or
        # mixed-precision copy.
        with dtype_policy("float32"):
            network = starting_network(plan, self.inputs["train"])
        self.text_report = getattr(network, "text_verdict", None)
        predictor = predictor_for(config, network, recorded.classes)
        self.predictor = predictor.computed_by(Engine.named(recorded.engine))
        self.feeder.attach(self.predictor)
        self.scales = DomainScales(config, recorded)
        self.reference: Reference | None = None
        if recorded.caches_prefix and not self.feeder.maps:
            log.info("This network takes only images, so its frozen stages are not cached.")
        with devices.scope(config.precision):
            if devices.replicas > 1 or config.precision != "float32":
                network = starting_network(plan, self.inputs["train"])
                network.set_weights(self.predictor.network.get_weights())
            network.map_channels = self.feeder.maps.cache.channels if self.feeder.maps else None
            self.algorithm = build_algorithm(plan, network)

    def _loader(self, split: str) -> Loader:
        make = self.feeder.training_loader if split == "train" else self.feeder.scoring_loader
        return make(self.parts[split], self.inputs[split])

    def fill_cache(self) -> None:
        """Compute the maps that the run will need, if it trains on cached maps."""
        scored = (source for split in self.scored for source in self.inputs[split])
        draws = self.plan.steps * self.plan.config.batch_size
        self.feeder.fill(self.loader("train"), scored, draws, self.inputs.get("val", ()))

    def run(self, callbacks: Sequence[Any], with_reference: bool, started: float) -> None:
        """Train to the end. The chief then stores the selected model and its results."""
        plan = self.plan
        loop = Loop(plan, self.algorithm, self.loader, callbacks)
        progress = loop.progress
        if plan.devices.is_chief:
            self._announce(progress.step)
            continuation.begin(self.folder, plan.config, plan.recorded)
        self.fill_cache()
        if not plan.devices.is_chief:
            loop.run(None)
            return
        monitor = Monitor(plan, self.predictor, self.inputs, progress.history)
        if plan.config.log_pictures and plan.dataset.has_images:
            monitor.show_samples(self.feeder)
        loop.run(monitor)

        step = progress.best_step or progress.step
        counting, found = self._select(loop)
        monitor.show_predictions("selected_detections", step)
        self._store_model()
        if with_reference:
            self._store_reference()
        outcome = self._results(step, found)
        if plan.config.leave_out_sources and self.left_out:
            metric, threshold = outcome["metric"], self.predictor.threshold
            outcome[LEFT_OUT] = store_left_out(plan, self.left_out, metric, threshold)
        if trials := plan.recorded.trials:
            settings = plan.config.model_dump(mode="json", include=set(trials[0]["settings"]))
            outcome["chosen"] = {"settings": settings, "trials": trials}
        outcome["timings"] = {
            "training_seconds": round(progress.seconds, 2),
            "last_process_seconds": round(time.monotonic() - started, 2),
        }
        outcome |= counting
        if self.text_report:
            outcome["class_texts"] = self.text_report.as_results()
        last_validation = progress.history[-1].get("val", {})
        outcome["selected_by"] = last_validation.get("metric", plan.task.metric)
        if progress.step < plan.steps:
            outcome["stopped_at"] = progress.step
        monitor.board.add_results(outcome)
        self.folder.write_results(outcome)

    def run_as_fold(
        self, scored: Sequence[Example], whole: Sequence[Example]
    ) -> tuple[dict[str, Prediction], float]:
        """Train a fold of a run on `whole`, and give its answers for `scored` and its threshold."""
        plan, load = self.plan, None
        if self.feeder.maps:
            load = self.feeder.training_loader(whole, self.feeder.training_inputs(whole))
            val = self.inputs.get("val", ())
            self.feeder.fill(load, val, plan.steps * plan.config.batch_size, val)
            load = PartLoader(load, whole, self.parts["train"])
        # A term between domains has nothing to act on if the fold leaves only one.
        self.algorithm.refuses_idle_terms = False

        def loader_of(split: str) -> Loader:
            return load if load and split == "train" else self.loader(split)

        loop = Loop(plan, self.algorithm, loader_of)
        loop.run(Monitor(plan, self.predictor, self.inputs, loop.progress.history))
        self._select(loop)
        if self.scales.is_searched(scored[0].domain):
            self._store_reference()
        return self._predict(scored), self.predictor.threshold

    def _select(self, loop: Loop) -> tuple[dict[str, Any], dict[str, Prediction]]:
        """Give the predictor the selected weights, and return what `choose_threshold` does."""
        weights = loop.selector.best_weights or self.algorithm.network.get_weights()
        self.predictor.network.set_weights(weights)
        train, val = self.parts["train"], self.parts.get("val", [])
        # Validation is at its own scale here, or the threshold would make up for a wrong one.
        return choose_threshold(self.predictor, self.plan.config, train, val, self._predict)

    def _store_reference(self) -> None:
        plan, train = self.plan, self.parts["train"]
        count = affordable_count(plan.config, len(train), plan.takes_features)
        sample = reference_sample(
            self.predictor, self.backbone, train, plan.facts, count, self.left_out
        )
        sample.reference.write(self.folder.reference)
        self.reference = Reference.read(self.folder.reference)  # Rounded, as `predict` has it.

    def _announce(self, step: int) -> None:
        plan, config, classes = self.plan, self.plan.config, self.plan.recorded.classes
        sizes = ", ".join(f"{name} {len(set(part)):,}" for name, part in self.parts.items())
        log.info("Run folder: %s. Examples: %s.", self.folder.path, sizes)
        log.info("Training on %s, in %s.", ", ".join(plan.devices.description()), config.precision)
        if plan.earlier:
            kept = kept_classes(classes, plan.earlier.recorded.classes)
            new = ", ".join(name for at, name in enumerate(classes) if at not in kept)
            log.info("Starting from %s. New classes: %s.", config.init_from, new or "none")
        if tiling := self.predictor.tiling:
            tiles = f"Tiles of {tiling.span} px overlap by at least {tiling.overlap}"
            log.info("%s. An epoch is %s crops.", tiles, f"{len(self.parts['train']):,}")
        if self.text_report:
            self.text_report.announce()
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

    def _predict(self, examples: Sequence[Example]) -> dict[str, Prediction]:
        if not examples:
            return {}
        inputs = self.feeder.inputs(examples)
        return self.scales.predict(self.predictor, examples, inputs, self.reference)

    def _store_model(self) -> None:
        folder, backbone = self.folder, self.backbone
        folder.reference.unlink(missing_ok=True)  # It was an earlier model's.
        forget_left_out(self.plan)
        self.plan.trained_on.write(folder)
        with files.atomic(folder.model) as path:
            self.predictor.network.save(path)
        if backbone and backbone.spec.file:
            with files.atomic(folder.backbone) as path:
                shutil.copyfile(backbone.spec.file, path)
        if backbone and backbone.spec.folder_files:
            with files.atomic(folder.hub_backbone) as path:
                path.mkdir()
                for file in backbone.spec.folder_files:
                    shutil.copyfile(file, path / file.name)
        if self.code:
            with files.atomic(folder.detector_code) as path:
                path.write_bytes(self.code)
        # One that holds a user's files is of this very model, or it would have been set aside.
        if self.plan.config.export and not added_to_saved_model(folder.saved_model):
            write_saved_model(self.predictor, folder.saved_model, self.plan.recorded, backbone)

    def _results(self, step: int, val: dict[str, Prediction]) -> dict[str, Any]:
        """Score the selected model. This is the one time that it sees the test split."""
        plan, scores = self.plan, {}
        for name in self.scored:
            examples = self.parts[name]
            # A search may end otherwise, once the threshold and the reference are final.
            is_known = name == "val" and not any(map(self.scales.is_searched, domains_of(examples)))
            found = val if is_known else self._predict(examples)
            split = plan.task.store_split(
                self.folder, name, plan.dataset, examples, found, self.predictor.threshold
            )
            scores[name] = self.scales.added_to(split, examples, found)
        versions = {name: metadata.version(name) for name in PACKAGES}
        return results(
            plan.dataset,
            plan.task.metric,
            plan.splits,
            scores,
            algo=plan.config.algo_name,
            seed=plan.config.seed,
            selection=plan.splits.selection,
            selected_step=step,
            steps=plan.steps,
            **domain_exposure(plan.recorded.trained_on, plan.splits.unseen, scores),
            **plan.task.scoring(),
            trained_on=sorted(plan.recorded.trained_on),
            data_fingerprint=plan.recorded.data_fingerprint,
            data_digest=data_digest(plan.dataset, plan.facts),
            devices=plan.devices.description(),
            precision=plan.config.precision,
            versions={"python": platform.python_version(), **versions},
        )
