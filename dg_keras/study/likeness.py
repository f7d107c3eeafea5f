"""The checks that runs may be compared: that they had the same settings, data and metric.

A *row* is one method's runs. A run's `data_digest` covers its data. Its `data_fingerprint` covers
its splits too, so differs by seed and fold. Runs with no digest are compared with the data on disk.
"""

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from dg_keras.config import user_code
from dg_keras.config.keys import RUN, Config
from dg_keras.config.methods import METHODS
from dg_keras.errors import counted
from dg_keras.metrics.detection import DETECTION_ACCURACY, DETECTION_F1, with_f1_as_score
from dg_keras.runs.continuation import MAY_DIFFER
from dg_keras.runs.migrate import settings_in_force
from dg_keras.runs.run_data import source_of
from dg_keras.study.naming import bare_key, distinct, flatten, groups_by, value_text
from dg_keras.study.records import DIVIDING_KEYS, Record, SplitScores

_OF_TILES = {"tile", "tile_scale", "tile_overlap", "tile_crops"}
PER_FOLD_KEYS = {"steps", "image_size", "val_domains", "map_bits", "validate_every"}
PER_FOLD_KEYS |= {"object_size", *_OF_TILES}
"""Keys in which one command's folds and seeds may differ: `--epochs` is stored as steps."""
_PLACE_IN_TABLE = {"algo", "seed", "unseen", "split_scheme"}
_LOCATION_KEYS = {"dataset", "data_dir"}
Pair = tuple[Record, Record]  # A method's run, and the baseline's.


def settings_of(run: Record) -> dict[str, Any]:
    """List the settings that bear on a run's result. A file counts by checksum, not by path."""
    if run.stored is None:
        return {}
    _, config, recorded = run.stored
    ignored = MAY_DIFFER | _PLACE_IN_TABLE | _LOCATION_KEYS | {"settings", "choose"}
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
    # Runs that chose among the same candidates had one recipe, whichever won.
    for key, candidates in candidates_of(run).items():
        settings[key] = f"chosen from {'/'.join(map(value_text, candidates))}"
    if "views" in config.choose and "augment" not in recorded.given:
        settings["augment"] = "that of the views"
    if config.min_views and "views" not in recorded.given:
        settings["views"] = "enough for min_views"
    return settings


def frozen_precision(run: Record) -> str | None:
    """Give the precision of a run's cached features or maps. `auto` chooses it by the machine."""
    if not run.stored:
        return None
    _, config, recorded = run.stored
    if recorded.engine:
        return recorded.engine.rpartition("-")[2]
    return "float32" if config.freeze == "all" or recorded.caches_prefix else None


def candidates_of(run: Record) -> Mapping[str, Sequence[Any]]:
    """Give the values that a run was to choose among, by key."""
    return run.stored.config.choose if run.stored else {}


def planned_settings(run: Record) -> dict[str, Any]:
    """List the values that a sweep's plan fixes for a run."""
    ignored = {*_PLACE_IN_TABLE, "leave_out_sources"}
    return {
        key: value
        for key, value in flatten(run.planned.config).items()
        if value != "auto" and key not in ignored and not key.startswith(f"{RUN}.")
    }


def keys_that_differ(settings: Sequence[Mapping[str, Any]]) -> list[str]:
    """List the keys whose value is not the same in all the mappings."""
    keys = distinct(key for each in settings for key in each)
    return [key for key in keys if any(each.get(key) != settings[0].get(key) for each in settings)]


def keys_that_vary(runs: Iterable[Record]) -> list[str]:
    return keys_that_differ([settings_of(run) for run in runs if run.stored])


def unsearched_differences(runs: Sequence[Record]) -> list[str]:
    """List the keys in which one row's runs differ, though no search drew them."""
    planned = [planned_settings(run) for run in runs if run.planned.config]
    searched = set(map(bare_key, keys_that_differ(planned)))
    untuned = keys_that_vary(run for run in runs if not run.planned.trial)
    return [key for key in keys_that_vary(runs) if key in untuned or bare_key(key) not in searched]


def differences_from_plan(runs: Sequence[Record]) -> list[str]:
    """List the keys in which runs differ though their plans agree, as mismatched shards do."""
    planned = [planned_settings(run) for run in runs]
    stored = [settings_of(run) for run in runs if run.stored]
    agreed = set(planned[0] if planned else ()) - set(keys_that_differ(planned))
    in_all = {key for key in agreed if all(key in each for each in stored)}
    return [key for key in keys_that_differ(stored) if key in in_all]


def keys_preventing_average(runs: Sequence[Record]) -> list[str]:
    """List the keys that keep one row's runs from being averaged."""
    untuned = keys_that_vary(run for run in runs if not run.planned.trial)
    varied = set(untuned) - PER_FOLD_KEYS - {"precision"}  # Precision follows the machine.
    return sorted(varied.union(differences_from_plan(runs)))


def pairs_of(row: Iterable[Record], baseline: Sequence[Record]) -> list[Pair]:
    """Pair the runs of one fold and seed or, if there are none, of one fold."""
    by_fold = [(a, b) for a in row for b in baseline if a.planned.fold == b.planned.fold]
    return [(a, b) for a, b in by_fold if a.planned.seed == b.planned.seed] or by_fold


def differences_from_baseline(pairs: Iterable[Pair]) -> dict[str, list[tuple[Any, Any]]]:
    """Map each setting that both runs of a pair have, and do not share, to their two values."""
    found = defaultdict(list)
    for pair in pairs:
        ours, theirs = map(_settings_with_sampler, pair)
        for key in ours:
            if key in theirs and ours[key] != theirs[key]:
                found[key].append((ours[key], theirs[key]))
    return found


def _settings_with_sampler(run: Record) -> dict[str, Any]:
    """Add a method's own sampler, which is no part of the config, yet can decide a comparison."""
    settings = settings_of(run)
    if run.stored:
        method = METHODS.get(run.stored.config.algo)
        sampling = settings.pop("sampling") or run.planned.default_sampling
        if not sampling and method:
            sampling = method.sampling
        if sampling:
            settings["sampling"] = sampling
    return settings


def data_conflict(runs: Sequence[Record]) -> str | None:
    """Name two runs that are known to have had different data, if there are any."""
    first: dict[Hashable, tuple[object, Record]] = {}
    for run, key, value in _data_facts(runs):
        first_value, other = first.setdefault(key, (value, run))
        if value != first_value:
            return f"{other.planned.folder} and {run.planned.folder}"
    return None


def had_same_data(runs: Sequence[Record]) -> bool:
    return _recorded_same_data(runs) or any(map(all, _matches_with_data_on_disk(runs)))


def _data_facts(runs: Sequence[Record]) -> Iterator[tuple[Record, Hashable, object]]:
    """Yield `(run, key, checksum or counts)`. Runs on the same data have one value for each key."""
    for run in runs:
        if run.results and (test := run.split("test")):
            division: Hashable = run.planned.method
            yield run, (run.planned.fold, run.is_oracle), test.counts
            if run.stored:
                reading = _reading_keys(run.stored.config)
                division = reading, tuple(getattr(run.stored.config, key) for key in DIVIDING_KEYS)
                if run.results.data_digest:
                    yield run, reading, run.results.data_digest
            yield run, (run.planned.fold, run.planned.seed, division), run.results.data_fingerprint
    if not _recorded_same_data(runs):
        for location, matches in enumerate(_matches_with_data_on_disk(runs)):
            pairs = zip(runs, matches, strict=True)
            yield from ((run, location, match) for run, match in pairs if match is not None)


def _reading_keys(config: Config) -> str:
    """Gather the keys that say how the data is read, wherever it lies."""
    reading = {key: v for key, v in source_of(config).items() if key not in _LOCATION_KEYS}
    return repr(reading | {"side_csv": bool(config.side_csv)})


def _recorded_same_data(runs: Sequence[Record]) -> bool:
    results = [run.results for run in runs if run.results]
    digests = {found.data_digest for found in results}
    same_digest = len(digests) == 1 and None not in digests
    return same_digest or len({found.data_fingerprint for found in results}) <= 1


def _matches_with_data_on_disk(runs: Sequence[Record]) -> Iterator[list[bool | None]]:
    """For each data path, tell which runs had the data that is there now; None if unknown."""

    def matches(run: Record, dataset: object, data_dir: object) -> bool | None:
        if run.results and run.stored:
            with suppress(Exception):
                config = run.stored.config.replace(dataset=dataset, data_dir=data_dir)
                return run.data.fingerprint(config) == run.results.data_fingerprint
        return None

    configs = (run.stored.config for run in runs if run.stored)
    for same in groups_by(configs, lambda config: repr((config.dataset, config.data_dir))):
        yield [matches(run, same[0].dataset, same[0].data_dir) for run in runs]


def false_domain(run: Record) -> str | None:
    """Name a folder that a run took for a source domain, though it is no domain of the data."""
    if run.stored and run.results and not run.results.data_digest:
        with suppress(Exception):
            dataset = run.data.dataset(run.stored.config)
            for name in run.stored.recorded.source_domains:
                is_folder = (name in example.name.split("/")[:-1] for example in dataset.examples)
                if name not in (*dataset.domains, *dataset.classes) and any(is_folder):
                    return name
    return None


def put_on_one_metric(records: Iterable[Record]) -> list[str]:
    """Change all detectors' results to F1, in memory, if any of them needs it. Return notes."""
    runs = {id(run.results): run for run in records if run.results}.values()
    unchecked = (run for run in runs if run.ignored_empty_images)
    often_empty = (run.often_empty(split) for run in unchecked for split in ("test", "val"))
    if not (any(run.metric == DETECTION_F1 for run in runs) or any(often_empty)):
        return []
    if all(
        run.stored and run.stored.config.object_size and run.metric == DETECTION_F1 for run in runs
    ):
        return []  # Points are always scored so.
    unscorable, badly_selected = [], []
    for run in runs:
        if (found := run.results) and found.metric == DETECTION_ACCURACY:
            known = {n: s.model_dump() for n, s in found.splits.items() if run.count_boxes(n)}
            if len(known) < len(found.splits):
                unscorable.append(run.planned.folder)
            found.splits = {name: SplitScores(**with_f1_as_score(s)) for name, s in known.items()}
            found.metric, found.left_out_sources = DETECTION_F1, None
            stopped_early = found.selected_step != found.steps
            if stopped_early and run.ignored_empty_images and run.often_empty("val"):
                badly_selected.append(run.planned.folder)
    notes = [
        "Empty images are common, so detectors are compared by F1: detection accuracy would reward "
        "finding nothing."
    ]
    if unscorable:
        notes.append(
            f"Warning: {counted(len(unscorable), 'run')}, such as {unscorable[0]}, cannot be "
            "scored by F1, since predictions or data are gone. Those scores are left out."
        )
    if badly_selected:
        notes.append(
            f"Warning: {counted(len(badly_selected), 'run')}, such as {badly_selected[0]}, kept "
            "the checkpoint with the best detection accuracy, which may find less than a later "
            "one. Train anew to choose by F1."
        )
    return notes
