"""The settings that runs really had, and the keys in which they differ."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from dg_keras.config import user_code
from dg_keras.config.keys import RUN
from dg_keras.config.methods import METHODS
from dg_keras.runs.continuation import MAY_DIFFER
from dg_keras.runs.migrate import settings_in_force
from dg_keras.study.naming import bare_key, distinct, flatten, value_text
from dg_keras.study.records import Record

FOLLOW_THE_FOLD = {"steps", "image_size", "tile_overlap", "val_domains"}
"""Keys in which one command's folds and seeds may differ: `--epochs` is stored as steps."""
_PLACE_IN_TABLE = {"algo", "seed", "unseen", "split_scheme"}


def settings_of(run: Record) -> dict[str, Any]:
    """List all that bears on a run's result. A file counts by its checksum, wherever it lies."""
    if run.stored is None:
        return {}
    config, recorded = run.stored
    ignored = MAY_DIFFER | _PLACE_IN_TABLE | {"dataset", "data_dir", "settings"}
    settings = config.model_dump(mode="json", exclude=ignored) | settings_in_force(config)
    settings["side_csv"] = config.side_csv and Path(config.side_csv).name
    settings["descriptions"] = "none"
    if config.descriptions:
        digest = hashlib.sha256(ascii(sorted(config.descriptions.items())).encode()).hexdigest()
        settings["descriptions"] = f"{len(config.descriptions)}@{digest[:8]}"
    for key, checksum in recorded.checksums.items():
        name = value_text(getattr(config, key, None) or key)
        if key in config.user_code:
            names = config.augment if key == "augment" else config.user_code[key]
            name = "+".join(map(user_code.name_in, names))
        is_catalogued = key == "backbone" and not Path(name).suffix and "/" not in name
        name = name.partition("@")[0] if name.startswith("hf://") else name
        settings[key] = name if is_catalogued else f"{Path(name).stem}@{checksum[:8]}"
    return settings


def planned_settings(run: Record) -> dict[str, Any]:
    """List the values that a sweep's plan fixes for a run."""
    return {
        key: value
        for key, value in flatten(run.planned.config).items()
        if value != "auto" and key not in _PLACE_IN_TABLE and not key.startswith(f"{RUN}.")
    }


def differing(settings: Sequence[Mapping[str, Any]]) -> list[str]:
    """List the keys whose value is not the same in all the mappings."""
    keys = distinct(key for each in settings for key in each)
    return [key for key in keys if any(each.get(key) != settings[0].get(key) for each in settings)]


def varying(runs: Iterable[Record]) -> list[str]:
    """List the keys in which runs differ."""
    return differing([settings_of(run) for run in runs if run.stored])


def unplanned(runs: Sequence[Record]) -> list[str]:
    """List the keys in which one row's runs differ, though no search drew them."""
    planned = [planned_settings(run) for run in runs if run.planned.config]
    searched = set(map(bare_key, differing(planned)))
    in_first_trials = varying(run for run in runs if not run.planned.trial)
    return [key for key in varying(runs) if key in in_first_trials or bare_key(key) not in searched]


def against_plan(runs: Sequence[Record]) -> list[str]:
    """List the keys in which runs differ though their plans agree, as after unlike shards."""
    planned = [planned_settings(run) for run in runs]
    stored = [settings_of(run) for run in runs if run.stored]
    same = set(planned[0] if planned else ()) - set(differing(planned))
    return [key for key in differing(stored) if key in same and all(key in s for s in stored)]


def unlike(runs: Sequence[Record]) -> list[str]:
    """List the keys that keep one row's runs from being averaged."""
    in_first_trials = varying(run for run in runs if not run.planned.trial)
    fixed = set(in_first_trials) - FOLLOW_THE_FOLD - {"precision"}  # That follows the machine.
    return sorted(fixed.union(against_plan(runs)))


def pairs_of(row: Iterable[Record], baseline: Sequence[Record]) -> list[tuple[Record, Record]]:
    """Pair the runs of one fold and seed or, if there are none, of one fold."""
    by_fold = [(a, b) for a in row for b in baseline if a.planned.fold == b.planned.fold]
    return [(a, b) for a, b in by_fold if a.planned.seed == b.planned.seed] or by_fold


def contrasts(pairs: Iterable[tuple[Record, Record]]) -> dict[str, list[tuple[Any, Any]]]:
    """Map each setting that both runs of a pair have, and do not share, to their two values."""
    found = defaultdict(list)
    for pair in pairs:
        ours, theirs = map(_with_sampling, pair)
        for key in ours:
            if key in theirs and ours[key] != theirs[key]:
                found[key].append((ours[key], theirs[key]))
    return found


def _with_sampling(run: Record) -> dict[str, Any]:
    """Add a method's own sampler, which is no part of the config, yet can decide a comparison."""
    settings = settings_of(run)
    if run.stored:
        method = METHODS.get(run.stored.config.algo)
        own = run.planned.default_sampling or (method and method.sampling)
        if sampling := settings.pop("sampling") or own:
            settings["sampling"] = sampling
    return settings
