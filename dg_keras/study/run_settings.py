"""The settings that runs really had, and where they part from each other."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from dg_keras.config import user_code
from dg_keras.config.keys import ALGORITHM_NAMES, RUN
from dg_keras.runs.continuation import MAY_DIFFER, settings_in_force
from dg_keras.study.naming import bare, flat, value_text
from dg_keras.study.records import Record

FOLLOW_THE_FOLD = {"steps", "image_size", "tile_overlap", "val_domains"}
"""One command can give each fold and seed its own: `--epochs` is stored as steps."""
_FOLLOW_THE_MACHINE = {"precision"}
_PLACE_IN_TABLE = {"algo", "seed", "unseen", "split_scheme"}
_JUDGED_APART = {"dataset", "data_dir", "settings"}
DEFAULT_SAMPLING = {
    **dict.fromkeys(ALGORITHM_NAMES, "balanced"),
    **dict.fromkeys(("erm", "dp"), "uniform"),
    "groupdro": "inverse_size",
}
"""Here as well as in `algorithms`, which need TensorFlow."""


def settings_of(run: Record) -> dict[str, Any]:
    """All that bears on a result. A file counts by its checksum, wherever it lies."""
    if run.stored is None:
        return {}
    config, recorded = run.stored
    ignored = MAY_DIFFER | _PLACE_IN_TABLE | _JUDGED_APART
    settings = config.model_dump(mode="json", exclude=ignored) | settings_in_force(config)
    settings["side_csv"] = config.side_csv and Path(config.side_csv).name
    settings["descriptions"] = _in_short(config.descriptions)
    for key, checksum in recorded.checksums.items():
        name = value_text(getattr(config, key, None) or key)
        if key in config.user_code:
            names = config.augment if key == "augment" else config.user_code[key]
            name = "+".join(map(user_code.name_in, names))
        is_catalogued = key == "backbone" and not Path(name).suffix and "/" not in name
        name = name.partition("@")[0] if name.startswith("hf://") else name
        settings[key] = name if is_catalogued else f"{Path(name).stem}@{checksum[:8]}"
    return settings


def _in_short(descriptions: Mapping[str, Sequence[str]]) -> str:
    digest = hashlib.sha256(ascii(sorted(descriptions.items())).encode()).hexdigest()
    return f"{len(descriptions)}@{digest[:8]}" if descriptions else "none"


def asked_of(run: Record) -> dict[str, Any]:
    """The values that a sweep's plan fixes for it."""
    asked = ((k, v) for k, v in flat(run.planned.config).items() if not k.startswith(f"{RUN}."))
    return {key: value for key, value in asked if value != "auto" and key not in _PLACE_IN_TABLE}


def differing(settings: Sequence[Mapping[str, Any]]) -> list[str]:
    """The keys whose value is not the same in all."""
    keys = dict.fromkeys(key for each in settings for key in each)
    return [key for key in keys if any(each.get(key) != settings[0].get(key) for each in settings)]


def varying(runs: Iterable[Record]) -> list[str]:
    return differing([settings_of(run) for run in runs if run.stored])


def unplanned(runs: Sequence[Record]) -> list[str]:
    """The keys in which one row's runs differ, though no search drew them."""
    searched = set(map(bare, differing([asked_of(run) for run in runs if run.planned.config])))
    among_first_trials = varying(run for run in runs if not run.planned.trial)
    return [key for key in varying(runs) if key in among_first_trials or bare(key) not in searched]


def against_plan(runs: Sequence[Record]) -> list[str]:
    """The keys in which runs differ although their plans ask the same, as after unlike shards."""
    asked, stored = [asked_of(run) for run in runs], [settings_of(r) for r in runs if r.stored]
    same = set(asked[0] if asked else ()) - set(differing(asked))
    return [key for key in differing(stored) if key in same and all(key in s for s in stored)]


def unlike(runs: Sequence[Record]) -> list[str]:
    """The keys that keep one row's runs from being averaged."""
    first_trials = varying(run for run in runs if not run.planned.trial)
    fixed = set(first_trials) - FOLLOW_THE_FOLD - _FOLLOW_THE_MACHINE
    return sorted(fixed.union(against_plan(runs)))


def pairs_of(row: Iterable[Record], baseline: Sequence[Record]) -> list[tuple[Record, Record]]:
    """Runs of one fold and seed or, if there are none, of one fold."""
    by_fold = [(a, b) for a in row for b in baseline if a.planned.fold == b.planned.fold]
    return [(a, b) for a, b in by_fold if a.planned.seed == b.planned.seed] or by_fold


def contrasts(pairs: Iterable[tuple[Record, Record]]) -> dict[str, tuple[list[Any], list[Any]]]:
    """For each setting that both sides have and do not share, the values of each side."""
    found: dict[str, tuple[list[Any], list[Any]]] = {}
    for pair in pairs:
        ours, theirs = (_with_sampling(run) for run in pair)
        for key in ours:
            if key in theirs and ours[key] != theirs[key]:
                for values, side in zip(
                    found.setdefault(key, ([], [])), (ours, theirs), strict=True
                ):
                    values.append(side[key])
    return found


def _with_sampling(run: Record) -> dict[str, Any]:
    """A method's own sampler is no part of the config, yet it can decide a comparison."""
    settings = settings_of(run)
    if run.stored:
        own = run.planned.default_sampling or DEFAULT_SAMPLING.get(run.stored.config.algo)
        if sampling := settings.pop("sampling") or own:
            settings["sampling"] = sampling
    return settings
