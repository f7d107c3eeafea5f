"""The plan of a run: all that is settled, and checked, before a network is built."""

import logging
import math
import os
import re
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from dg_keras.algorithms import Algorithm
from dg_keras.backend.devices import Devices, computes_in_bfloat16
from dg_keras.cache.feeder import caches_prefix, map_bits
from dg_keras.config import namespaces, presets, private_paths, user_code
from dg_keras.config.keys import Config
from dg_keras.config.presets import Presets
from dg_keras.config.value_types import VIEW_KEYS
from dg_keras.data.checks import find_problems
from dg_keras.data.dataset import DomainDataset, Example, classes_of, domains_of, raise_for_errors
from dg_keras.data.io.image_facts import Facts, facts_in
from dg_keras.data.loading import is_name
from dg_keras.data.splits.copies import copies_in
from dg_keras.data.splits.splitting import Splits, has_no_test_to_spare
from dg_keras.errors import UserError
from dg_keras.files import sha256_of
from dg_keras.networks.backbones.catalogue import backbone_spec
from dg_keras.runs.recorded import Recorded, recorded_imagery
from dg_keras.runs.run_data import (
    LoadedData,
    as_trained_on,
    fingerprint,
    log_notes,
    log_warnings,
    split_as_configured,
)
from dg_keras.runs.run_folder import RunFolder
from dg_keras.runs.seen_images import TrainedOn
from dg_keras.tasks import object_scale, task_named, text_head
from dg_keras.tasks.object_scale import AUTO_IMAGE_SIZES
from dg_keras.tasks.task import Task
from dg_keras.training.earlier_run import EarlierRun
from dg_keras.training.engine_choice import engine_name
from dg_keras.training.folds import leaves_out_sources
from dg_keras.training.request import Request, presets_of

log = logging.getLogger(__name__)
# For `validate_every: auto`: the shortest period, the fewest validations of a longer run, and the
# images that it trains on for each that it validates.
LEAST_PERIOD, LEAST_VALIDATIONS, DRAWS_PER_VALIDATED = 250, 4, 5
MOST_VIEWS = 1000
HIDDEN_WIDTH = 128
"""The width of the layer that a head on fixed features gets, for a method that changes them."""


@dataclass(frozen=True)
class Plan:
    """All that training needs. `make_plan` makes it."""

    config: Config
    """The complete config: nothing in it is left to a preset, the data or the hardware."""
    recorded: Recorded
    task: Task
    algorithm: type[Algorithm]
    own_augmentations: list[Callable[..., Any]]
    dataset: DomainDataset
    splits: Splits
    """The data's splits. `train` is an epoch, so it may name an image several times."""
    facts: Facts
    steps: int
    image_size: int
    takes_features: bool
    """True if what trains is fed vectors: ready-made ones, or a frozen backbone's."""
    earlier: EarlierRun | None  # The run that `init_from` names.
    devices: Devices
    folder: RunFolder
    trained_on: TrainedOn
    """The training images, with those of the run that it starts from."""
    arguments: dict[str, Any]
    """Those of `make_plan` from which another process can make it again."""
    is_open: bool = False
    """True if the keys in the config's `choose` are yet to be chosen, which needs training."""


def make_plan(
    given: Config,
    loaded: LoadedData | None = None,
    announce: Callable[[DomainDataset], None] | None = None,
    kept: Mapping[str, Any] | None = None,
    stored_presets: Presets | None = None,
) -> Plan:
    """Resolve a run's settings, split its data, and refuse whatever would not work.

    Args:
        given: what the user gave.
        loaded: data that earlier runs of this process have read.
        announce: a function that is shown the data before any slow work.
        kept: values in place of the presets', which a sweep's other runs began with.
        stored_presets: the presets as those runs had them.
    """
    arguments = {"given": given, "kept": kept, "stored_presets": stored_presets}
    loaded, request = loaded or LoadedData(), Request.read(given, stored_presets)
    asked = request.without_default_preset
    private_paths.require_found(dict(asked))
    devices = Devices(asked.devices)
    algorithm = namespaces.algorithm_class(asked)
    dataset = loaded.dataset(asked)
    task = task_named(dataset.task)
    if announce:
        announce(dataset)
    earlier = EarlierRun.at(asked.init_from) if asked.init_from else None
    # This split is only for its errors, which then come before any image is read.
    split_as_configured(dataset, asked.replace(val_fraction=0), opens_images=False)
    folder = RunFolder(asked.out or _default_folder(asked, dataset))
    if earlier and earlier.folder.path.resolve() == folder.path.resolve():
        raise UserError(
            f"A run cannot start from its own folder, {folder.path}. Add another --out."
        )

    # The settings. A begun run keeps its presets, and all else that its command leaves open.
    stored, begun = folder.read_config() if folder.has_begun else (None, None)
    going_on = None if folder.nan_note.exists() else begun  # One that diverged may start anew.
    if begun or stored_presets:  # The latter are those of a begun sweep.
        dataset = as_trained_on(dataset)
    if going_on:
        request = Request.read(given, {**request.stored_presets, **presets_of([folder])})
    if earlier:
        request = earlier.beneath(request, dataset, task)
    request = request.for_marks(task, dataset)
    asked = request.without_default_preset
    private_paths.require_found(dict(asked))
    if begun:
        kept = {**(kept or {}), **request.kept_by(folder)}
    config = request.resolved(task, kept)
    automatic = [key for key, value in config if value == "auto"]
    if stored and going_on:
        worked_out = set(automatic) & set(going_on.automatic)  # They stay what they came to.
        config = config.replace(**stored.model_dump(include=worked_out))
    if not task.uses_backbone(config) and not request.without_presets.tapped_blocks:
        config = config.replace(tapped_blocks=())  # A preset's are those of its own backbone.
    asked_norm, norm = _norms(request, config, folder)
    config = config.replace(norm=norm)
    if not dataset.has_images:
        config = config.replace(freeze="all", augment=(), views=None)
    config = text_head.with_descriptions_in_use(config)
    choices = _choices(config, request, task, dataset, stored if going_on else None)
    config = config.replace(**choices)
    _require_suitable(config, dataset, task)
    detectors = task.models.setting_owners(config)
    settings = namespaces.complete_settings(config, algorithm, detectors, request.user_layers)
    uses_backbone = dataset.has_images and task.uses_backbone(config)
    if "backbone" in given.model_fields_set and not task.uses_backbone(config):
        log.warning("Warning: --backbone is not used, since this detector brings its own.")
    gave_norm = any("norm" in layer.model_fields_set for layer in request.user_layers)
    if gave_norm and uses_backbone and backbone_spec(config.backbone).takes_lora:  # A transformer.
        log.warning("Warning: norm is not used, since %s has no BatchNorm.", config.backbone)

    # The data.
    facts, splits = loaded.facts(asked), split_as_configured(dataset, config)
    data_fingerprint = fingerprint(splits, facts)
    resumes = begun is not None and begun.data_fingerprint == data_fingerprint
    _require_sound(dataset, splits, facts, resumes=resumes)
    splits, trained_on = _without_leaks(config, dataset, splits, earlier, resumes=resumes)
    train = splits.parts["train"]

    # The settings that depend on the data or the hardware.
    if sizes := task.sizes(config, splits.sources):
        config = config.replace(**sizes)
        message = "The objects seem to be about %g px wide. If that is far off, add --object_size."
        log.info(message, config.object_size)
    config = config.replace(**_tiles(config, train, facts))
    image_size = _image_size(config, task, train, facts)
    config = config.replace(image_size=image_size, settings=settings)
    if uses_backbone and not (earlier or begun):
        backbone_spec(config.backbone).require_faithful(image_size, config.pretrained)
    epoch = task.epoch(config, train, facts)
    config = config.replace(**_more_views(config, request, len(epoch)))
    steps, takes_features = _steps(config, len(epoch)), task.caches_backbone(config)
    settled: dict[str, Any] = {
        "steps": steps,
        "epochs": None,
        "min_steps": None,
        "split_scheme": dataset.split_scheme,
        "unseen": _unseen_domains(config, dataset),
        "val_domains": sorted(set(map(dataset.domain_named, config.val_domains))),
    }
    settled |= _unused_keys(config, asked) | task.settled(config, train, facts)
    settled |= _absolute_paths(config)
    val = task.epoch(config.replace(tile_crops=None), splits.parts.get("val", []), facts)
    settled |= _by_size(config.replace(**settled), steps, len(epoch), len(val))
    settled["leave_out_sources"] = leaves_out_sources(config, splits, earlier, takes_features)
    if earlier:
        settled["detector_weights"] = None
    if algorithm.shapes_features and takes_features and "hidden" not in config.model_fields_set:
        message = "%s needs features that it can change, so hidden is %s."
        log.info(message, config.algo_name, HIDDEN_WIDTH)
        settled["hidden"] = HIDDEN_WIDTH
    config = config.replace(**settled, precision=_precision(config, folder, devices))

    caches_maps = not takes_features and caches_prefix(config, algorithm, folder)
    caches = dataset.has_images and (takes_features or caches_maps)
    lender = None if uses_backbone else earlier
    recorded = Recorded(
        dataset=dataset.name,
        task=task.name,
        inputs="images" if dataset.has_images else "features",
        classes=classes_of(train),
        source_domains=domains_of(train),
        inherited_domains=sorted(earlier.recorded.trained_on) if earlier else [],
        data_fingerprint=data_fingerprint,
        caches_prefix=caches_maps,
        engine=engine_name(config, folder, caches, splits, facts, loaded, devices, lender),
        asked_norm=asked_norm,
        given=going_on.given if going_on else request.given_names(),
        presets=going_on.presets if going_on else dict(request.presets_in_use(task, kept)),
        automatic=going_on.automatic if going_on else automatic,
        trials=going_on.trials if going_on else [],
        checksums=_checksums(config, earlier, uses_backbone),
        **task.recorded(config, train),
        **recorded_imagery(dataset, train, facts, config.side_csv),
    )
    if not resumes:
        _check_scale(config, recorded, splits, facts)
    augmentations = config.user_code.get("augment", ())
    return Plan(
        config=config,
        recorded=recorded,
        task=task.configured(config),
        algorithm=algorithm,
        own_augmentations=[user_code.load(name, "function", callable) for name in augmentations],
        dataset=dataset,
        splits=replace(splits, parts={**splits.parts, "train": epoch}),
        facts=facts,
        steps=steps,
        image_size=image_size,
        takes_features=takes_features,
        earlier=earlier,
        devices=devices,
        folder=folder,
        trained_on=trained_on,
        arguments=arguments,
        is_open=bool(config.choose) and not going_on,
    )


def _default_folder(config: Config, dataset: DomainDataset) -> Path:
    fold = _unseen_domains(config, dataset)
    if not fold or dataset.split_scheme in ("mixed-to-test", "official_with_subsampled_test"):
        fold.append(dataset.split_scheme or "own_splits")
    if config.oracle:
        fold.append("oracle")
    parts = (dataset.name, config.algo_name, "+".join(fold), str(config.seed))
    return Path("runs", "-".join(re.sub(r"[^\w.+-]", "_", part)[:60] for part in parts))


def _norms(request: Request, config: Config, folder: RunFolder) -> tuple[str, str]:
    """Return the `norm` that is asked for, and the one to train under, which a begun run keeps."""
    asked = config.norm
    is_chosen = "norm" in request.without_presets.model_fields_set
    if not is_chosen and presets.has_kerascv_backbone(config.model_dump()):
        asked = "batch"  # A preset's is for pretrained statistics, and these may be untrained.
    if folder.has_begun:
        stored, recorded = folder.read_config()
        if asked in (recorded.asked_norm, stored.norm):
            return recorded.asked_norm or asked, stored.norm
    return asked, asked


def _choices(
    config: Config, request: Request, task: Task, dataset: DomainDataset, begun: Config | None
) -> dict[str, Any]:
    """Leave in `choose` what is open to choice. A `begun` run keeps what it chose."""
    given = set(request.without_presets.model_fields_set)
    if not task.caches_backbone(config) or config.text_pull != "none":
        if "choose" in given and config.choose:
            log.warning("Warning: choose is not used: it is for a frozen head without text_pull.")
        return {"choose": {}}
    if ("views" in config.choose) != ("augment" in config.choose):
        raise UserError(
            "choose takes views and augment together, since neither acts alone. For example: "
            "choose={views: [null, 2], augment: [[flip, colour]]}."
        )
    given -= _chosen_for_another_test(request, _unseen_domains(config, dataset))
    if not dataset.has_images:
        given.update(VIEW_KEYS)
    elif given & {"views", "augment"}:
        given.update(("views", "augment") if "choose" in given else VIEW_KEYS)
    choose = {key: values for key, values in config.choose.items() if key not in given}
    # A command may name a value that its run chose, as the run's own config.yaml does.
    if begun and all(begun.choose.get(key) == values for key, values in choose.items()):
        return {"choose": begun.choose, **begun.model_dump(include=set(choose))}
    return {"choose": choose}


def _chosen_for_another_test(request: Request, unseen: list[str]) -> set[str]:
    """Find the keys of a run's config.yaml that the domains now unseen may have helped choose."""
    runs = (layer.config for layer in request.layers if layer.origin == "run")
    chosen = {key for run in runs if list(run.unseen) != unseen for key in run.choose}
    return chosen.difference(*(layer.model_fields_set for layer in request.user_layers))


def _require_suitable(config: Config, dataset: DomainDataset, task: Task) -> None:
    if config.oracle and config.average == "swad":
        raise UserError(
            "The oracle keeps each run's last step, but average=swad chooses its steps on "
            "validation. Use average=ema, or run SWAD without the oracle."
        )
    if dataset.has_images and task.caches_backbone(config):
        if not config.pretrained or backbone_spec(config.backbone).checksum is None:
            cause = "" if config.pretrained else " (pretrained is false)"
            raise UserError(
                f"{config.backbone} has no pretrained weights here{cause}, so freezing it would "
                "keep random ones. Add --set freeze=none."
            )
        if config.augment and not config.views:
            raise UserError(
                "A frozen backbone's features are computed once, so they cannot be augmented "
                "without end. Give each image a fixed number of views (--set views=4), set "
                "augment=[], or fine-tune: --config pacs_finetune suits any classes."
            )
    if config.balance_classes and config.detector:
        raise UserError("balance_classes is for classifiers, whose images have one class each.")
    task.require_suitable(config, dataset)


def _require_sound(dataset: DomainDataset, splits: Splits, facts: Facts, *, resumes: bool) -> None:
    """Stop a new run at an error in the data. One that began on this very data may finish."""
    problems = find_problems(dataset, splits, facts)
    if not resumes:
        raise_for_errors(dataset.name, problems)
    log_notes([*dataset.notes, *splits.notes])
    log_warnings(problems)


def _without_leaks(
    config: Config,
    dataset: DomainDataset,
    splits: Splits,
    earlier: EarlierRun | None,
    *,
    resumes: bool,
) -> tuple[Splits, TrainedOn]:
    """Take the images that the model learns from out of the scored splits, and list them."""
    facts = facts_in(dataset)
    records = [TrainedOn.of(splits.parts["train"], facts, copies_in(dataset))]
    if earlier:
        if seen := ", ".join(sorted(earlier.recorded.trained_on & set(splits.unseen))):
            message = "Warning: %s trained on %s, so the test is not unseen."
            log.warning(message, config.init_from, seen)
        records.append(TrainedOn.of_run(earlier.folder, dataset))
    trained_on = TrainedOn.joined(records)
    if config.split_rule == 1:  # It left copies in. The run keeps the split that selects its model.
        tests = {name: part for name, part in splits.parts.items() if name != "val"}
        clean = trained_on.strict().without(tests, facts) | {"val": splits.parts.get("val", [])}
        parts = {name: clean[name] for name in splits.parts if name in clean}
        splits = replace(splits, parts=parts)
    elif earlier:
        known_domains = None if resumes else earlier.recorded.trained_on
        splits = records[-1].left_out_of(splits, facts, known_domains)
    return splits, trained_on


def _tiles(config: Config, train: list[Example], facts: Facts) -> dict[str, Any]:
    """Settle `tile: auto`, and say why if that gives tiles."""
    if config.tile != "auto":
        return {}
    keys = object_scale.automatic_tiles(config, train, facts)
    if keys["tile"]:
        log.info(
            "The images are large and their objects small, so they are read in tiles, at "
            "tile_scale %g. --notile shrinks each image whole instead.",
            keys["tile_scale"],
        )
    return keys


def _check_scale(config: Config, recorded: Recorded, splits: Splits, facts: Facts) -> None:
    """Refuse or warn of images whose objects are lost, if they are read as training reads them."""
    unscaled = []
    for name, part in splits.parts.items():
        if config.search_scale is True and name not in ("train", "val"):
            part = [example for example in part if example.domain in recorded.trained_on]
        object_scale.require_visible(config, part, facts)
        unscaled += part
    for warning in object_scale.scale_warnings(config, unscaled, facts):
        log.warning("Warning: %s", warning)


def _image_size(config: Config, task: Task, train: list[Example], facts: Facts) -> int:
    """Work `auto` out as the training images' usual longer side, or more if the task needs it."""
    if config.image_size != "auto":
        return config.image_size
    sizes = [facts[example].size for example in train if example in facts]
    usual = statistics.median([max(size) for size in sizes if size] or AUTO_IMAGE_SIZES)
    if config.tile:
        usual *= config.tile_scale
    usual = max(usual, task.least_image_size(config, train, facts))
    return 32 * math.ceil(np.clip(usual, *AUTO_IMAGE_SIZES) / 32)


def _more_views(config: Config, request: Request, examples: int) -> dict[str, int]:
    """Raise a preset's `views` to make up `min_views`. A user's own number stands."""
    if not (config.views and config.min_views) or request.without_presets.views:
        return {}
    return {"views": max(config.views, min(math.ceil(config.min_views / examples), MOST_VIEWS))}


def _steps(config: Config, examples: int) -> int:
    if config.steps:
        return config.steps
    if not config.epochs:
        raise UserError("Give the run a length, with --steps or --epochs.")
    return max(config.epochs * math.ceil(examples / config.batch_size), config.min_steps or 1)


def _by_size(config: Config, steps: int, train: int, val: int) -> dict[str, Any]:
    """Settle the keys whose `auto` follows the count of images or tiles."""
    settled: dict[str, Any] = {}
    if config.map_bits == "auto":
        settled["map_bits"] = map_bits(config, train, val)
    if config.validate_every == "auto":
        afforded = steps * config.batch_size // (DRAWS_PER_VALIDATED * max(val, 1))
        validations = max(afforded, LEAST_VALIDATIONS)
        settled["validate_every"] = max(math.ceil(steps / validations), LEAST_PERIOD)
    return settled


def _unseen_domains(config: Config, dataset: DomainDataset) -> list[str]:
    """Give the held-out domains the names that they have in the data."""
    if not config.unseen:
        return ["none"] if has_no_test_to_spare(dataset) else []
    names = [name for name in config.unseen if name.strip().casefold() not in ("", "none")]
    return sorted(set(map(dataset.domain_named, names))) or ["none"]


def _unused_keys(config: Config, asked: Config) -> dict[str, Any]:
    """Reset the keys that would do nothing. `asked` is the config without its default preset."""
    reset: dict[str, Any] = {}
    if config.views and not (config.augment or config.tile):
        if asked.views:
            log.warning("Warning: views is not used without augment or --tile.")
        reset["views"] = None
    has_views = config.freeze == "all" and config.views and config.augment and not config.detector
    if config.view_spread and not (has_views or "views" in config.choose):
        log.warning("Warning: view_spread is not used: it is for the views of a frozen head.")
        reset["view_spread"] = None
    untiled = {"tile_overlap": "auto", "tile_scale": 1.0, "tile_crops": None}
    if not config.tile and config.model_dump(include=set(untiled)) != untiled:
        log.warning("Warning: tile_overlap, tile_scale and tile_crops are not used without --tile.")
        reset |= untiled
    return reset


def _precision(config: Config, folder: RunFolder, devices: Devices) -> str:
    """Settle `auto` once: a run that moves to other hardware keeps its precision."""
    if config.precision != "auto":
        return config.precision
    native = devices.mean_over_workers(computes_in_bfloat16()) == 1
    if folder.config_file.exists():
        return folder.read_config()[0].precision
    return "bf16" if native else "float32"


def _checksums(config: Config, earlier: EarlierRun | None, uses_backbone: bool) -> dict[str, str]:
    """Hash the files and the code that a run rests on, by config key."""
    checksums = {}
    if config.detector_weights:
        checksums["detector_weights"] = sha256_of(Path(config.detector_weights))
    if earlier:
        checksums["init_from"] = sha256_of(earlier.folder.model)
    for key, names in config.user_code.items():
        checksums[key] = user_code.joint_checksum(names)
    if uses_backbone and (backbone := backbone_spec(config.backbone).checksum):
        checksums["backbone"] = backbone
    return checksums


def _absolute_paths(config: Config) -> dict[str, Any]:
    """Make every path absolute, so that a run can be repeated from any working folder."""

    def of_data(source: str) -> str:
        is_no_path = is_name(source) or source.startswith(("tfds:", user_code.IN_PYTHON))
        return source if is_no_path else _absolute(source)

    def of_code(name: str) -> str:
        return _absolute(name) if user_code.file_in(name) else name

    paths = config.model_dump(include={"data_dir", "side_csv", "detector_weights", "init_from"})
    spec = backbone_spec(config.backbone)
    return {
        **{key: _absolute(path) for key, path in paths.items() if path},
        "backbone": _absolute(spec.file) if spec.file else spec.pinned_name or config.backbone,
        "dataset": list(map(of_data, config.sources)),
        "algo": of_code(config.algo),
        "detector": config.detector and of_code(config.detector),
        "augment": list(map(of_code, config.augment)),
    }


def _absolute(path: str | Path) -> str:
    return os.path.normpath(Path(path).expanduser().absolute())
