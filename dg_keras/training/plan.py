"""Everything about a run that is settled before a network is built."""

import hashlib
import logging
import math
import os
import re
import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from dg_keras.algorithms import Algorithm
from dg_keras.backend.devices import Devices, computes_in_bfloat16
from dg_keras.cache.rules import caches_prefix, engine_name, has_begun, settled_views
from dg_keras.config import namespaces, presets, private_paths, user_code
from dg_keras.config.keys import Config
from dg_keras.config.presets import has_kerascv_backbone
from dg_keras.data.checks import find_problems
from dg_keras.data.dataset import DomainDataset, Example, classes_of, domains_of, raise_for_errors
from dg_keras.data.io.image_facts import Facts, facts_in
from dg_keras.data.loading import is_name
from dg_keras.data.splits.copies import copies_in
from dg_keras.data.splits.splitting import Splits
from dg_keras.errors import UserError
from dg_keras.files import sha256_of
from dg_keras.networks.backbones.catalogue import backbone_spec
from dg_keras.runs.recorded import Recorded, recorded_imagery
from dg_keras.runs.run_data import LoadedData, fingerprint, log_warnings, split_as_configured
from dg_keras.runs.run_folder import RunFolder
from dg_keras.runs.seen_images import TrainedOn
from dg_keras.tasks import task_named
from dg_keras.tasks.task import Task
from dg_keras.training.earlier_default import (
    began_on_borrowed_setting,
    borrowed_setting,
    keys_left_unsaid,
)
from dg_keras.training.earlier_run import EarlierRun
from dg_keras.training.request import Request


@dataclass(frozen=True)
class Plan:
    config: Config
    """Complete: nothing in it is left to a preset, the data or the hardware."""
    recorded: Recorded
    task: Task
    algorithm: type[Algorithm]
    own_augmentations: list[Callable[..., Any]]
    dataset: DomainDataset
    splits: Splits
    """`train` is an epoch, so it may name an image several times."""
    facts: Facts
    steps: int
    image_size: int
    takes_features: bool
    """Whether what trains is fed vectors: ready-made ones, or a frozen backbone's."""
    earlier: EarlierRun | None
    devices: Devices
    folder: RunFolder
    trained_on: TrainedOn
    """The training images, with those of the run that it starts from."""


# SEAM From what a user gives to the plan of a run.


log = logging.getLogger(__name__)
AUTO_IMAGE_SIZES = (128, 512)
HIDDEN = 128


def make_plan(
    given: Config,
    loaded: LoadedData | None = None,
    announce: Callable[[DomainDataset], None] | None = None,
) -> Plan:
    """Settle all that a run needs. `announce` is shown the data before any slow work."""
    loaded, request = loaded or LoadedData(), Request.read(given)
    private_paths.require_found(dict(request.own))
    devices = Devices(request.own.devices)
    algorithm = namespaces.algorithm_class(request.own)
    dataset = loaded.dataset(request.own)
    task = task_named(dataset.task)
    if announce:
        announce(dataset)
    earlier = EarlierRun.at(request.own.init_from) if request.own.init_from else None
    if earlier:
        request = earlier.beneath(request, dataset, task)
        private_paths.require_found(dict(request.own))
    default = presets.default_preset(request.own.dataset, task.default_preset)
    config = request.over(default)
    # For its errors, before any image is read.
    split_as_configured(dataset, config.replace(val_fraction=0), opens_images=False)
    folder = RunFolder(config.out or _default_folder(config, dataset))
    if has_begun(folder):
        request = request.filled_in({"split_rule": folder.read_config()[0].split_rule})
        config = request.over(default)
    if unsaid := keys_left_unsaid(request, default, folder):
        request = request.filled_in(unsaid)
        config = request.over(default)
        log.info("The run began on the preset %s, and keeps it.", request.default_named(default))
    if began_on_borrowed_setting(request, default, folder):
        request = replace(
            request, given=request.given.replace(**borrowed_setting(request, default))
        )
        config = request.over(default)
    asked_norm, norm = _norms(request, config, folder)
    config = config.replace(norm=norm)
    if not dataset.has_images:
        config = config.replace(freeze="all", augment=(), views=None)
    _require_suitable(config, dataset, task)
    if "backbone" in given.model_fields_set and not task.uses_backbone(config):
        log.warning("Warning: --backbone is not used, since this detector brings its own.")
    owners = task.models.setting_owners(config)
    settings = namespaces.complete_settings(config, algorithm, owners, request)

    facts, splits = loaded.facts(request.own), split_as_configured(dataset, config)
    data_fingerprint = fingerprint(splits, facts)
    goes_on = has_begun(folder) and folder.read_config()[1].data_fingerprint == data_fingerprint
    _require_sound(dataset, splits, facts, goes_on=goes_on)
    if earlier and (seen := ", ".join(sorted(earlier.recorded.trained_on & set(splits.unseen)))):
        log.warning("Warning: %s trained on %s, so the test is not unseen.", config.init_from, seen)
    splits, trained_on = _without_learnt(config, dataset, splits, earlier, goes_on=goes_on)
    train = splits.parts["train"]
    is_auto = config.image_size == "auto"
    size = _image_size(config, task, train, facts)
    config = config.replace(image_size=size, settings=settings)
    if dataset.has_images and task.uses_backbone(config) and not (earlier or has_begun(folder)):
        backbone_spec(config.backbone).require_faithful(size, config.pretrained)
    epoch = task.epoch(config, train, facts)
    steps = _steps(config, len(epoch))
    if earlier and earlier.folder.path.resolve() == folder.path.resolve():
        raise UserError(
            f"A run cannot start from its own folder, {folder.path}. Add another --out."
        )

    takes_features = task.caches_backbone(config)
    settled = {
        **{"steps": steps, "epochs": None, "min_steps": None, "split_scheme": dataset.split_scheme},
        "unseen": config.unseen and _held_out(dataset, config),
        "val_domains": sorted({dataset.domain_named(name) for name in config.val_domains}),
        "precision": _precision(config, folder, devices),
        "views": settled_views(config, request.own),
        **_unused_tile_settings(config),
        **task.settled(config, train, facts),
        **_absolute_paths(config),
    }
    if earlier:
        settled["detector_weights"] = None
    if algorithm.shapes_features and takes_features and "hidden" not in config.model_fields_set:
        log.info("%s needs features that it can change, so hidden is %s.", config.algo_name, HIDDEN)
        settled["hidden"] = HIDDEN
    config = config.replace(**settled)
    caches_maps = not takes_features and caches_prefix(config, algorithm, folder)
    recorded = Recorded(
        dataset=dataset.name,
        task=task.name,
        inputs="images" if dataset.has_images else "features",
        classes=classes_of(train),
        source_domains=domains_of(train),
        inherited_domains=sorted(earlier.recorded.trained_on) if earlier else None,
        data_fingerprint=data_fingerprint,
        caches_prefix=caches_maps,
        engine=engine_name(
            config, folder, dataset.has_images and bool(takes_features or caches_maps)
        ),
        asked_norm=asked_norm,
        checksums=_checksums(config, earlier, dataset.has_images and task.uses_backbone(config)),
        **task.recorded(train),
        **recorded_imagery(dataset, train, facts),
    )
    for part in () if goes_on else splits.parts.values():
        task.require_visible(config, recorded, part, facts, is_auto=is_auto)
    splits = replace(splits, parts={**splits.parts, "train": epoch})
    own = [
        user_code.load(name, "function", callable) for name in config.user_code.get("augment", ())
    ]
    data = (dataset, splits, facts, steps, size, takes_features)
    return Plan(config, recorded, task, algorithm, own, *data, earlier, devices, folder, trained_on)


def _norms(request: Request, config: Config, folder: RunFolder) -> tuple[str, str]:
    """The `norm` that is asked for, and the one to train under. A run keeps what it began with."""
    asked = config.norm
    if not request.sets("norm") and has_kerascv_backbone(config.model_dump()):
        asked = "batch"  # A preset's is for pretrained statistics, and these may be untrained.
    if has_begun(folder):
        stored, recorded = folder.read_config()
        if asked in (recorded.asked_norm, stored.norm):
            return recorded.asked_norm or asked, stored.norm
    return asked, asked


def _require_sound(dataset: DomainDataset, splits: Splits, facts: Facts, *, goes_on: bool) -> None:
    """An error in the data stops a new run. One that began on this very data may finish."""
    problems = find_problems(dataset, splits, facts)
    if not goes_on:
        raise_for_errors(dataset.name, problems)
    for note in (*dataset.notes, *splits.notes):
        log.info("%s", note)
    log_warnings(problems)


def _without_learnt(
    config: Config,
    dataset: DomainDataset,
    splits: Splits,
    earlier: EarlierRun | None,
    *,
    goes_on: bool,
) -> tuple[Splits, TrainedOn]:
    """The splits less the scored images that the model learns from, and the record of those."""
    facts = facts_in(dataset)
    own = TrainedOn.of(splits.parts["train"], facts, copies_in(dataset))
    inherited = [TrainedOn.of_run(earlier.folder, dataset)] if earlier else []
    record = TrainedOn.joined([own, *inherited])
    if config.split_rule == 1:  # It left copies in. The run keeps the split that selects its model.
        tests = {name: part for name, part in splits.parts.items() if name != "val"}
        fresh = record.strict().without(tests, facts) | {"val": splits.parts.get("val", [])}
        splits = replace(
            splits, parts={name: fresh[name] for name in splits.parts if name in fresh}
        )
    elif earlier:
        met = None if goes_on else earlier.recorded.trained_on
        splits = inherited[0].left_out_of(splits, facts, met)
    return splits, record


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
    task.require_suitable(config, dataset)


def _steps(config: Config, examples: int) -> int:
    if config.steps:
        return config.steps
    if not config.epochs:
        raise UserError("Give the run a length, with --steps or --epochs.")
    return max(config.epochs * math.ceil(examples / config.batch_size), config.min_steps or 1)


def _image_size(config: Config, task: Task, train: list[Example], facts: Facts) -> int:
    """`auto` is the training images' usual longer side or more, within what a CPU can train on."""
    if config.image_size != "auto":
        return config.image_size
    sides = [max(size) for e in train if e in facts and (size := facts[e].size)]
    usual = statistics.median(sides or AUTO_IMAGE_SIZES) * (config.tile_scale if config.tile else 1)
    usual = max(usual, task.least_image_size(config, train, facts))
    return 32 * math.ceil(np.clip(usual, *AUTO_IMAGE_SIZES) / 32)


def _unused_tile_settings(config: Config) -> dict[str, Any]:
    if config.tile or (config.tile_overlap, config.tile_scale) == ("auto", 1):
        return {}
    log.warning("Warning: tile_overlap and tile_scale are not used without --tile.")
    return {"tile_overlap": "auto", "tile_scale": 1.0}


def _precision(config: Config, folder: RunFolder, devices: Devices) -> str:
    """`auto` is settled once: a run that moves to other hardware keeps its precision."""
    if config.precision != "auto":
        return config.precision
    native = devices.mean_over_workers(computes_in_bfloat16()) == 1
    if folder.config_file.exists():
        return folder.read_config()[0].precision
    return "bf16" if native else "float32"


def _held_out(dataset: DomainDataset, config: Config) -> list[str]:
    """The domains in `unseen`, as the data spells them. Under `mixed-to-test` they train too."""
    names = [name for name in config.unseen if name.strip().casefold() not in ("", "none")]
    return sorted(set(map(dataset.domain_named, names))) or ["none"]


def _default_folder(config: Config, dataset: DomainDataset) -> Path:
    fold = _held_out(dataset, config) if config.unseen else []
    if not fold or dataset.split_scheme in ("mixed-to-test", "official_with_subsampled_test"):
        fold.append(dataset.split_scheme or "own_splits")
    if config.oracle:
        fold.append("oracle")
    unseen = "+".join(fold)
    names = [re.sub(r"[^\w.+-]", "_", p)[:60] for p in (dataset.name, config.algo_name, unseen)]
    return Path("runs", "-".join([*names, str(config.seed)]))


def _checksums(config: Config, earlier: EarlierRun | None, uses_backbone: bool) -> dict[str, str]:
    files = {
        "detector_weights": config.detector_weights,
        "init_from": earlier and str(earlier.folder.model),
    }
    checksums = {key: sha256_of(Path(file)) for key, file in files.items() if file}
    for key, names in config.user_code.items():
        first, *more = map(user_code.checksum, names)
        checksums[key] = (
            hashlib.sha256("".join([first, *more]).encode()).hexdigest() if more else first
        )
    if uses_backbone and (backbone := backbone_spec(config.backbone).checksum):
        checksums["backbone"] = backbone
    return checksums


def _absolute_paths(config: Config) -> dict[str, Any]:
    """So that a run can be evaluated and repeated from any working folder."""

    def of_data(source: str) -> str:
        is_no_path = is_name(source) or source.startswith(("tfds:", user_code.IN_PYTHON))
        return source if is_no_path else _absolute(source)

    def of_code(name: str) -> str:
        return _absolute(name) if user_code.file_in(name) else name

    paths = config.model_dump(include={"data_dir", "side_csv", "detector_weights", "init_from"})
    spec = backbone_spec(config.backbone)
    paths["backbone"] = spec.file
    return {
        **({"backbone": spec.pinned_name} if spec.pinned_name else {}),
        **{key: _absolute(path) for key, path in paths.items() if path},
        "dataset": list(map(of_data, config.sources)),
        "algo": of_code(config.algo),
        "detector": config.detector and of_code(config.detector),
        "augment": list(map(of_code, config.augment)),
    }


def _absolute(path: str) -> str:
    return os.path.normpath(Path(path).expanduser().absolute())
