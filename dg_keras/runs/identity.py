"""What makes a run this run, so that a config may continue it."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from dg_keras.data.dataset import PASSED_OVER
from dg_keras.runs.recorded import Recorded
from dg_keras.settings import user_code
from dg_keras.settings.config import Config

MAY_DIFFER = {
    *("preset", "out", "devices", "log_every", "log_pictures"),
    *("checkpoint_seconds", "export", "cache_gb"),
}
_JUDGED_APART = {"dataset", "data_dir", "side_csv", "steps", "settings"}
_SPLITTING = (
    "seed",
    "unseen",
    "val_domains",
    "val_fraction",
    "split_scheme",
    "split_rule",
    "oracle",
)
_WHEN_ABSENT = {"fcos": {"fcos.distance_activation": "relu", "fcos.giou_weight": 1.0}}
"""By detector, the settings that a stored run may lack, with the values that it ran under."""
_IRM_WHEN_ABSENT = {"halves": True, "rescale": False}
"""Likewise, for IRM and for a user's class, which may derive from it."""


def identity(config: Config, recorded: Recorded) -> dict[str, Any]:
    """All but its data and its length. A file counts by its checksum, wherever it lies."""
    values = config.model_dump(mode="json", exclude=MAY_DIFFER | _JUDGED_APART)
    for key, checksum in recorded.checksums.items():
        if key in config.user_code:
            values[key] = f"{', '.join(_names(config, key))} in {checksum[:16]}"
        elif key == "init_from" or Path(values[key]).suffix == ".keras" or "/" in values[key]:
            values[key] = f"a model in {checksum[:16]}"
        else:
            values[f"{key}'s checksum"] = checksum
    return values | settings_in_force(config)


def settings_in_force(config: Config) -> dict[str, Any]:
    """Those in use, with any that a stored run lacks. A file of weights holds its own."""
    from_file = config.detector_weights or config.init_from
    absent = {} if from_file else _WHEN_ABSENT.get(config.detector_name, {})
    if config.algo == "irm" or "algo" in config.user_code:
        absent = absent | {f"{config.algo_name}.{k}": v for k, v in _IRM_WHEN_ABSENT.items()}
    return absent | config.settings_in_use()


def edits(stored: tuple[Config, Recorded], wanted: tuple[Config, Recorded]) -> dict[str, str]:
    """By config key, in words: the user's code and model files that have changed their content."""
    (before, old), (now, new), found = stored, wanted, {}
    for key, checksum in new.checksums.items():
        if old.checksums.get(key, checksum) == checksum:
            continue
        if key in now.user_code:
            if _names(before, key) == _names(now, key):
                files = dict.fromkeys(map(_file_or_object, now.user_code[key]))
                found[key] = f"{' or '.join(files)} has changed since it was used as {key}"
        elif (path := getattr(now, key)) == getattr(before, key) and Path(path).exists():
            found[key] = f"{path} has changed since it was used as {key}"
    return found


def _names(config: Config, key: str) -> list[str]:
    names = config.augment if key == "augment" else [getattr(config, key)]
    return [user_code.name_in(name) for name in names]


def _file_or_object(name: str) -> str:
    return str(user_code.file_in(name) or f"the code of {user_code.name_in(name)}")


def _resting_on(edited: Collection[str], config: Config) -> set[str]:
    """Those keys, with the keys and the namespaces of settings whose defaults their code gives."""
    derived = {"algo": {config.algo_name, "hidden"}, "detector": {config.detector_name}}
    return set(edited).union(*(derived.get(key, ()) for key in edited))


def changes(stored: tuple[Config, Recorded], wanted: tuple[Config, Recorded]) -> list[str]:
    """In words, and but for the length."""
    before, now = identity(*stored), identity(*wanted)
    edited = edits(stored, wanted)
    explained = _resting_on(edited, wanted[0])
    found = [*edited.values()]
    found += [
        f"{key} was {before.get(key)}, and is now {now.get(key)}"
        for key in {**before, **now}
        if before.get(key) != now.get(key) and key.partition(".")[0] not in explained
    ]
    if adaptations := stored[1].adaptations:
        found.insert(0, f"it is adapted from {adaptations[-1].run}, and cannot be trained on here")
    if combination := stored[1].combination:
        found.insert(0, f"it is {combination.title}, and cannot be trained on here")
    same_split = all(before[key] == now[key] for key in _SPLITTING)
    if same_split and stored[1].data_fingerprint != wanted[1].data_fingerprint:
        found.append("the data has changed: the dataset's images, labels, names or their order")
        for key in ("source_domains", "classes"):
            if (old := getattr(stored[1], key)) != (new := getattr(wanted[1], key)):
                found.append(f"its {key} were {', '.join(old)}, and are read as {', '.join(new)}")
        if stored[0].split_rule == 1:  # An earlier version, which read some data otherwise.
            if set(stored[1].source_domains) - set(wanted[1].source_domains):
                found.append(PASSED_OVER)
            found.append(
                "if you changed nothing, this version repairs a fault in the data "
                "(`dg-keras check` says which), so train anew"
            )
    return found
