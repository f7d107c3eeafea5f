"""Whether a config continues the run in a folder, and getting the folder ready. Nothing is lost."""

import filecmp
import itertools
import logging
import shutil
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

from dg_keras import files
from dg_keras.config import user_code
from dg_keras.config.keys import Config
from dg_keras.data.dataset import PASSED_OVER
from dg_keras.errors import UserError
from dg_keras.runs.recorded import Recorded
from dg_keras.runs.run_folder import RunFolder, added_to_saved_model

# SEAM What makes a run this run, so that a config may continue it.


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


log = logging.getLogger(__name__)


def is_finished(folder: RunFolder, config: Config, recorded: Recorded) -> bool:
    """Whether nothing is left to do. It is an error if the folder holds another run."""
    if not folder.config_file.exists():
        if (folder.path / "sweep.json").exists():
            raise UserError(f"{folder.path} holds a sweep. Give the run a folder of its own.")
        if taken := [path.name for path in folder.outputs if path.exists()]:
            raise UserError(
                f"{folder.path} is not a run folder, yet holds {', '.join(taken)}, which a run "
                "would overwrite. Choose another --out."
            )
        return False
    stored = folder.read_config()
    if (obstacles := _obstacles(folder, stored, config, recorded)) and not folder.nan_note.exists():
        remedy = "Repeat its settings to resume it, or choose another --out."
        if edits(stored, (config, recorded)):
            remedy = (
                "Any edit to a file counts, even to a comment. To resume the run, undo the edit "
                "and repeat its settings. To train with the edit, choose another --out."
            )
        listed = "".join(f"  {obstacle}\n" for obstacle in obstacles)
        raise UserError(f"{folder.path} holds a different run:\n{listed}{remedy}")
    if not folder.results_file.exists() or stored[0].steps != config.steps:
        return False
    if _is_whole(folder.model):
        return True
    if folder.model.exists():
        cure = "is written again" if folder.last_step else "cannot be mended with no checkpoint"
        log.warning("Warning: %s is damaged, and %s.", folder.model, cure)
    return not folder.last_step


def outdating_edits(folder: RunFolder, config: Config, recorded: Recorded) -> list[str]:
    """The edits to the user's files since the run began, if nothing else but its length differs."""
    if not folder.config_file.exists():
        return []
    stored = folder.read_config()
    edited = [*edits(stored, (config, recorded)).values()]
    return edited if edited == changes(stored, (config, recorded)) else []


def choose_checkpoint(folder: RunFolder, config: Config, recorded: Recorded) -> None:
    """Leave in the folder the state that this config goes on from, if any."""
    if not folder.config_file.exists():
        return
    stored, kept = folder.read_config(), folder.at_length(config.steps)
    if folder.nan_note.exists() and (
        _obstacles(folder, stored, config, recorded) or changes(stored, (config, recorded))
    ):
        _set_aside_diverged(folder)
    elif stored[0].steps != config.steps and kept.last_step:
        # In this order, so that no kill leaves one length's checkpoint under another's config.
        _set_aside(folder)
        _set_aside_exports(folder)
        for path in folder.checkpoint_files:
            path.unlink()
        folder.write_config(config, recorded)
    if kept.last_step > folder.last_step:
        with files.atomic(folder.checkpoints) as path:
            shutil.copytree(kept.checkpoints, path)


def begin(folder: RunFolder, config: Config, recorded: Recorded) -> None:
    """Record the config, after setting aside the results of a finished run of another length."""
    for place in (folder.path, folder.earlier, *folder.outputs):
        files.remove_abandoned(place)
    if folder.config_file.exists() and folder.read_config()[0].steps != config.steps:
        if folder.results_file.exists():
            _set_aside(folder)
        _set_aside_exports(folder)
    folder.nan_note.unlink(missing_ok=True)
    folder.write_config(config, recorded)


def _obstacles(
    folder: RunFolder, stored: tuple[Config, Recorded], config: Config, recorded: Recorded
) -> list[str]:
    finished, reached = folder.results_file.exists(), folder.last_step
    if not (finished or reached or folder.model.exists() or any(folder.earlier.glob("steps_*"))):
        return []  # A run that failed before its first checkpoint has nothing to lose.
    found, steps, kept = changes(stored, (config, recorded)), config.steps or 0, None
    if steps >= (stored[0].steps or 0) or (kept := folder.at_length(steps)).last_step:
        return found
    once_finished = kept.results_file.exists()
    if finished or reached > steps or (reached == steps and not once_finished):
        limit = "may only grow" if finished else f"the run has taken {reached}"
        hint = f"; its results at that length are in {kept.path}" if once_finished else ""
        found.append(f"steps was {stored[0].steps}, and {limit}; it is now {steps}{hint}")
    return found


def _set_aside(folder: RunFolder) -> None:
    """With its last checkpoint, so that its length can be asked for again."""
    kept = folder.at_length(folder.read_config()[0].steps)
    paths = [folder.config_file, *folder.checkpoint_files[-1:]]
    if folder.results_file.exists():
        paths += [folder.results_file, folder.predictions, folder.image_scores]
        paths += [folder.model, folder.backbone, folder.hub_backbone]
        paths += [folder.detector_code, folder.reference, folder.trained_on]
    elif kept.last_step >= folder.last_step:
        return
    # What was exported or put there when it last had this length stays.
    renewed = (*kept.outputs, kept.config_file)
    staying = [path for path in kept.path.glob("*") if path not in renewed]
    staying += [kept.saved_model]
    with files.atomic(kept.path) as target:
        for source, parts in ((kept, staying), (folder, paths)):
            for path in filter(Path.exists, parts):
                copy = target / path.relative_to(source.path)
                copy.parent.mkdir(parents=True, exist_ok=True)
                (shutil.copytree if path.is_dir() else shutil.copy)(path, copy)
        _carry_over_tables(kept, target)
    folder.results_file.unlink(missing_ok=True)


def _carry_over_tables(kept: RunFolder, target: Path) -> None:
    """A length's tables come out the same each time, so one that differs may have been edited."""
    for old in sorted([*kept.predictions.rglob("*"), *kept.image_scores.rglob("*")]):
        new = target / old.relative_to(kept.path)
        if old.is_file() and not (new.is_file() and filecmp.cmp(old, new, shallow=False)):
            others = (new.with_stem(f"{new.stem}.kept-{number}") for number in itertools.count(1))
            new.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(old, next(p for p in itertools.chain([new], others) if not p.exists()))


def _set_aside_exports(folder: RunFolder) -> None:
    """Left in place, they would pass for the model that is about to be trained."""
    kept = folder.at_length(folder.read_config()[0].steps)
    for path in folder.exports:
        if path == folder.saved_model and not added_to_saved_model(path):
            shutil.rmtree(path)  # `export --run` makes it again from the copy.
            continue
        wanted = kept.path / path.relative_to(folder.path)
        others = (wanted.with_name(f"{number}.{wanted.name}") for number in itertools.count(2))
        place = next(free for free in itertools.chain([wanted], others) if not free.exists())
        place.parent.mkdir(parents=True, exist_ok=True)
        path.rename(place)
        log.info("%s is of the model as it was, so it has moved to %s.", path.name, place.parent)


def _set_aside_diverged(folder: RunFolder) -> None:
    if (lengths := list(folder.earlier.glob("steps_*"))) or folder.checkpoints.exists():
        places = (folder.earlier / f"diverged_{number}" for number in itertools.count(1))
        kept = next(place for place in places if not place.exists())
        kept.mkdir(parents=True)
        shutil.copy(folder.config_file, kept)
        for path in (*lengths, *folder.outputs):  # The note is last, so a kill is safe.
            if path.exists():
                path.rename(kept / path.name)
        log.info("The run that diverged has moved to %s. This one starts anew.", kept)


def _is_whole(model: Path) -> bool:
    try:
        with zipfile.ZipFile(model) as archive:
            return archive.testzip() is None
    except PermissionError:
        raise
    except Exception:  # A wrong byte in a header can raise nearly anything.
        return False
