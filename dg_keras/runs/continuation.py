"""Going on with the run in a folder: refusing another run's config, and losing no earlier state.

Training calls `is_finished`, then `choose_checkpoint`, then `begin`.
"""

import filecmp
import itertools
import logging
import shutil
import zipfile
from pathlib import Path
from typing import Any

from dg_keras import files
from dg_keras.config import user_code
from dg_keras.config.keys import Config
from dg_keras.errors import UserError
from dg_keras.runs.migrate import settings_in_force
from dg_keras.runs.recorded import Recorded
from dg_keras.runs.run_folder import RunFolder, added_to_saved_model

log = logging.getLogger(__name__)
ConfigAndRecord = tuple[Config, Recorded]

MAY_DIFFER = {
    "preset",
    "out",
    "devices",
    "log_every",
    "log_pictures",
    "checkpoint_seconds",
    "export",
    "cache_gb",
    "leave_out_sources",
}
"""The config keys that change neither the model nor any split's score."""
_COMPARED_APART = {"dataset", "data_dir", "side_csv", "steps", "settings"}


def is_finished(folder: RunFolder, config: Config, recorded: Recorded) -> bool:
    """Tell whether nothing is left to do. It is an error if the folder holds something else."""
    if not folder.config_file.exists():
        if (folder.path / "sweep.json").exists():
            raise UserError(f"{folder.path} holds a sweep. Give the run a folder of its own.")
        if taken := [path.name for path in folder.outputs if path.exists()]:
            raise UserError(
                f"{folder.path} is not a run folder, yet holds {', '.join(taken)}, which a run "
                "would overwrite. Choose another --out."
            )
        return False
    stored, wanted = folder.read_config(), (config, recorded)
    obstacles = _obstacles(folder, stored, wanted)
    if obstacles and not folder.nan_note.exists():
        remedy = "Repeat its settings to resume it, or choose another --out."
        if _edits(stored, wanted):
            remedy = f"Any edit to a file counts, even to a comment, so undo the edit. {remedy}"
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


def choose_checkpoint(folder: RunFolder, config: Config, recorded: Recorded) -> None:
    """Leave in the folder the state that this config goes on from, if any."""
    if not folder.config_file.exists():
        return
    stored, wanted = folder.read_config(), (config, recorded)
    kept = folder.at_length(config.steps)
    if folder.nan_note.exists() and (_obstacles(folder, stored, wanted) or changes(stored, wanted)):
        _set_aside_diverged(folder)
    elif stored[0].steps != config.steps and kept.last_step:
        # In this order, so that no kill leaves one length's checkpoint under another's config.
        _set_aside(folder, stored[0].steps)
        _set_aside_exports(folder, stored[0].steps)
        for path in folder.checkpoint_files:
            path.unlink()
        folder.write_config(config, recorded)
    if kept.last_step > folder.last_step:
        with files.atomic(folder.checkpoints) as path:
            shutil.copytree(kept.checkpoints, path)


def begin(folder: RunFolder, config: Config, recorded: Recorded) -> None:
    """Write the config, after setting aside the results of a finished run of another length."""
    for place in (folder.path, folder.earlier, *folder.outputs):
        files.remove_abandoned(place)
    steps = folder.read_config()[0].steps if folder.config_file.exists() else config.steps
    if steps != config.steps:
        if folder.results_file.exists():
            _set_aside(folder, steps)
        _set_aside_exports(folder, steps)
    folder.nan_note.unlink(missing_ok=True)
    folder.write_config(config, recorded)


def edits_since_start(folder: RunFolder, config: Config, recorded: Recorded) -> list[str]:
    """List the edits to the user's files since the run began, if only its length differs too."""
    if not folder.config_file.exists():
        return []
    stored, wanted = folder.read_config(), (config, recorded)
    edited = list(_edits(stored, wanted).values())
    return edited if edited == changes(stored, wanted) else []


def identity(config: Config, recorded: Recorded) -> dict[str, Any]:
    """Give all that defines a run but its data and its length. A file counts by its checksum."""
    values = config.model_dump(mode="json", exclude=MAY_DIFFER | _COMPARED_APART)
    for key, checksum in recorded.checksums.items():
        if key in config.user_code:
            values[key] = f"{', '.join(_code_names(config, key))} in {checksum[:16]}"
        elif key == "init_from" or Path(values[key]).suffix == ".keras" or "/" in values[key]:
            values[key] = f"a model in {checksum[:16]}"
        else:
            values[f"{key}'s checksum"] = checksum
    return values | settings_in_force(config)


def changes(stored: ConfigAndRecord, wanted: ConfigAndRecord) -> list[str]:
    """Say in words how the wanted run differs from the stored one, but for its length."""
    (config, old), (wanted_config, new) = stored, wanted
    found = []
    if old.combination:
        found.append(f"it is {old.combination.title}, and cannot be trained on here")
    if old.adaptations:
        found.append(f"it is adapted from {old.adaptations[-1].run}, and cannot be trained on here")

    edited = _edits(stored, wanted)
    found += edited.values()
    # An edit also explains any change to the defaults that its code gives.
    explained = set(edited)
    if "algo" in edited:
        explained |= {wanted_config.algo_name, "hidden"}
    if "detector" in edited:
        explained.add(wanted_config.detector_name)
    before, now = identity(*stored), identity(*wanted)
    settings = [
        f"{key} was {before.get(key)}, and is now {now.get(key)}"
        for key in before | now
        if before.get(key) != now.get(key) and key.partition(".")[0] not in explained
    ]
    found += settings
    if not settings and old.data_fingerprint != new.data_fingerprint:  # They may change the split.
        found.append("the data has changed: the dataset's images, labels, names or their order")
        for key in ("source_domains", "classes"):
            was, read = getattr(old, key), getattr(new, key)
            if was != read:
                found.append(f"its {key} were {', '.join(was)}, and are read as {', '.join(read)}")
        if config.split_rule == 1:
            found.append(
                "if you changed nothing, this version repairs a fault in the data "
                "(`dg-keras check` says which), so train anew"
            )
    return found


def _obstacles(folder: RunFolder, stored: ConfigAndRecord, wanted: ConfigAndRecord) -> list[str]:
    """List the `changes`, and a length that the run has already passed."""
    if not (folder.has_begun or folder.model.exists() or any(folder.earlier.glob("steps_*"))):
        return []  # A run that failed before its first checkpoint has nothing to lose.
    found = changes(stored, wanted)
    before, steps = stored[0].steps or 0, wanted[0].steps or 0
    kept = folder.at_length(steps)
    if steps >= before or kept.last_step:
        return found
    finished, reached = folder.results_file.exists(), folder.last_step
    once_finished = kept.results_file.exists()
    if finished or reached > steps or (reached == steps and not once_finished):
        limit = "may only grow" if finished else f"the run has taken {reached}"
        hint = f"; its results at that length are in {kept.path}" if once_finished else ""
        found.append(f"steps was {before}, and {limit}; it is now {steps}{hint}")
    return found


def _edits(stored: ConfigAndRecord, wanted: ConfigAndRecord) -> dict[str, str]:
    """Say, by config key, which of the user's code and model files have changed their content."""
    (before, old), (now, new) = stored, wanted
    edited = {}
    for key, checksum in new.checksums.items():
        if old.checksums.get(key, checksum) == checksum:
            continue
        if key not in now.user_code:
            path = getattr(now, key)
            if path == getattr(before, key) and Path(path).exists():
                edited[key] = path
        elif _code_names(before, key) == _code_names(now, key):
            places = [
                str(user_code.file_in(name) or f"the code of {user_code.name_in(name)}")
                for name in now.user_code[key]
            ]
            edited[key] = " or ".join(dict.fromkeys(places))
    return {key: f"{what} has changed since it was used as {key}" for key, what in edited.items()}


def _code_names(config: Config, key: str) -> list[str]:
    names = config.augment if key == "augment" else [getattr(config, key)]
    return [user_code.name_in(name) for name in names]


def _is_whole(model: Path) -> bool:
    try:
        with zipfile.ZipFile(model) as archive:
            return archive.testzip() is None
    except PermissionError:
        raise
    except Exception:  # A wrong byte in a header can raise nearly anything.
        return False


def _set_aside(folder: RunFolder, steps: int | None) -> None:
    """Copy the run into `earlier/` with its last checkpoint, so that its length can come back."""
    kept = folder.at_length(steps)
    copied = [folder.config_file, *folder.checkpoint_files[-1:]]
    if folder.results_file.exists():
        copied += folder.final_files
    elif kept.last_step >= folder.last_step:
        return
    # What was exported or put there when it last had this length stays.
    renewed = {*kept.outputs, kept.config_file} - {kept.saved_model}
    staying = [path for path in kept.path.glob("*") if path not in renewed]
    with files.atomic(kept.path) as target:
        for source, paths in ((kept, staying), (folder, copied)):
            for path in filter(Path.exists, paths):
                _copy(path, target / path.relative_to(source.path))
        # A length's tables come out the same each time, so one that differs may have been edited.
        for old in sorted([*kept.predictions.rglob("*"), *kept.image_scores.rglob("*")]):
            new = target / old.relative_to(kept.path)
            if old.is_file() and not (new.is_file() and filecmp.cmp(old, new, shallow=False)):
                _copy(old, files.spare_name(new) if new.exists() else new)
    folder.results_file.unlink(missing_ok=True)


def _set_aside_exports(folder: RunFolder, steps: int | None) -> None:
    """Move the exports into `earlier/`, lest they pass for the model that is about to train."""
    kept = folder.at_length(steps).path
    for path in folder.exports:
        if path == folder.saved_model and not added_to_saved_model(path):
            shutil.rmtree(path)  # `export --run` makes it again from the copy.
            continue
        kept.mkdir(parents=True, exist_ok=True)
        names = itertools.chain([path.name], (f"{n}.{path.name}" for n in itertools.count(2)))
        path.rename(files.first_free(kept, names))
        log.info("%s is of the model as it was, so it has moved to %s.", path.name, kept)


def _set_aside_diverged(folder: RunFolder) -> None:
    lengths = list(folder.earlier.glob("steps_*"))
    if not lengths and not folder.checkpoints.exists():
        return
    kept = files.first_free(folder.earlier, (f"diverged_{n}" for n in itertools.count(1)))
    _copy(folder.config_file, kept / folder.config_file.name)
    for path in (*lengths, *folder.outputs):  # The note is last, so a kill is safe.
        if path.exists():
            path.rename(kept / path.name)
    log.info("The run that diverged has moved to %s. This one starts anew.", kept)


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        shutil.copytree(source, target)
    else:
        shutil.copy(source, target)
