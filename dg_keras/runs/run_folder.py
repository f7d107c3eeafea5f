"""A run folder: where its files lie, how they are read and written, and its lock.

docs/training.md lists the files of every run. Some runs have these too:

    backbone.keras, hub_backbone/   a copy of a user's own frozen backbone
    detector_code.py                a copy of a user's own detector's file
    adapted_to.csv                  the images of the sites that it was adapted to
    diverged.txt                    why it stopped, if a value became NaN
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import pydantic
import yaml

from dg_keras import files, folder_marks, outputs
from dg_keras.config import private_paths, trust
from dg_keras.config.keys import Config
from dg_keras.data.io.yaml_files import read_mapping
from dg_keras.errors import UserError
from dg_keras.runs import migrate
from dg_keras.runs.recorded import Recorded

_SAVED_MODEL_FILE = re.compile(
    r"(saved_model|fingerprint)\.pb|variables/variables\..*|assets/.*|assets\.extra/classes\.json"
)


class FolderInUse(UserError):
    """Another process holds the lock of a run folder."""


class RunFolder:
    """The files of one run. Whichever release wrote them, they are read in today's format."""

    def __init__(self, path: str | Path, *, trust_code: bool = False) -> None:
        self.path = Path(path).expanduser()
        self.trust_code = trust_code is True or trust.is_granted()
        self.config_file = self.path / "config.yaml"
        self.history = self.path / "history.jsonl"
        self.predictions = self.path / "predictions"
        self.image_scores = self.path / "scores"
        self.tensorboard = self.path / "tensorboard"
        self.checkpoints = self.path / "checkpoint"
        self.model = self.path / "model.keras"
        self.backbone = self.path / "backbone.keras"
        self.hub_backbone = self.path / "hub_backbone"
        self.detector_code = self.path / "detector_code.py"
        self.reference = self.path / "reference.npz"
        self.trained_on = self.path / "trained_on.npz"
        self.adapted_to = self.path / "adapted_to.csv"
        self.nan_note = self.path / "diverged.txt"
        self.earlier = self.path / "earlier"
        self.saved_model = self.path / "saved_model"
        self.results_file = self.path / "results.json"

    def read_config(self) -> tuple[Config, Recorded]:
        """Read the run's config, and what was recorded beside it. Untrusted code is marked."""
        if not self.config_file.is_file():
            raise UserError(f"{self.path} is not a run folder: it has no config.yaml.")
        settings, stored = read_config_file(self.config_file, migrate.config)
        config = Config(**settings).replace(preset="none")
        try:
            recorded = _with_paths(Recorded.model_validate(stored), folder_marks.found)
        except pydantic.ValidationError:
            message = f"{self.config_file} was not written by a run. Use another folder."
            raise UserError(message) from None
        values = config.model_dump(mode="json")
        if self.trust_code or trust.is_own(values, recorded.checksums):
            return config, recorded
        return config.replace(**trust.with_mark(values, trust.UNTRUSTED)), recorded

    def write_config(self, config: Config, recorded: Recorded) -> None:
        """Write config.yaml, with a mark in place of each folder's name."""
        values = config.model_dump(mode="json", exclude={"out"})
        values = private_paths.in_config(values | trust.with_mark(values, ""), folder_marks.marked)
        record = _with_paths(recorded, folder_marks.marked).model_dump()
        document = {"format": migrate.FORMAT, **values, "recorded": record}
        text = yaml.safe_dump(document, sort_keys=False, allow_unicode=True)
        files.write_text(self.config_file, text)

    def read_results(self) -> dict[str, Any]:
        """Read results.json. It is an error if the run has not finished."""
        try:
            return migrate.results(json.loads(self.results_file.read_bytes()), self.results_file)
        except FileNotFoundError:
            message = f"The run in {self.path} has not finished. Repeat its train command."
            for earlier in self.earlier.glob("steps_*/results.json"):
                message += f" Its earlier results are in {earlier.parent}."
            raise UserError(message) from None
        except UserError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(
                f"{self.results_file} is damaged ({error}). Delete it and repeat the train "
                "command, which writes it again from the last checkpoint."
            ) from None

    def write_results(self, results: Mapping[str, Any]) -> None:
        """Write results.json. It marks the run as finished, so write it last."""
        document = {**results, "format": migrate.FORMAT}
        for key in ("selected_by", "data_digest"):
            document.setdefault(key, None)
        files.write_text(self.results_file, json.dumps(document, indent=1) + "\n")

    def read_history(self) -> list[dict[str, Any]]:
        """Read the rows of history.jsonl. There are none if it is gone or damaged."""
        try:
            rows = [json.loads(line) for line in self.history.read_bytes().splitlines()]
        except (FileNotFoundError, ValueError):
            return []
        with suppress(UserError):  # The curves can do without the config.
            return migrate.history(rows, *self.read_config())
        return rows

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other processes out. The system frees the lock however this process ends."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held = filelock.FileLock(self.path / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise FolderInUse(f"Another process is using {self.path}.") from None
        with held:
            yield

    @property
    def has_begun(self) -> bool:
        """True if the folder holds work, which goes on under the rules that it began with."""
        return self.config_file.exists() and (self.last_step > 0 or self.results_file.exists())

    @property
    def checkpoint_files(self) -> list[Path]:
        """The checkpoints, oldest first."""
        return sorted(self.checkpoints.glob(f"step_{'[0-9]' * 9}.npz"))

    @property
    def last_step(self) -> int:
        """The step of the newest checkpoint, or 0."""
        return max((int(path.stem.split("_")[1]) for path in self.checkpoint_files), default=0)

    @property
    def own_backbone(self) -> Path | None:
        """The run's copy of a user's frozen backbone, since the original may move or change."""
        return next((path for path in (self.backbone, self.hub_backbone) if path.exists()), None)

    @property
    def final_files(self) -> list[Path]:
        """The files that describe a finished run's model, but for its exports."""
        model = [self.model, self.backbone, self.hub_backbone, self.detector_code]
        tables = [self.predictions, self.image_scores]
        return [*tables, *model, self.reference, self.trained_on, self.results_file]

    @property
    def outputs(self) -> list[Path]:
        """All that training may write, but for the config."""
        progress = [self.tensorboard, self.checkpoints, self.history]
        return [*progress, self.saved_model, *self.final_files, self.nan_note]

    @property
    def exports(self) -> list[Path]:
        """The exported models that lie in the folder, under any name, and their descriptions."""
        models = [*self.path.glob("model*.onnx"), *self.path.glob("model*.tflite")]
        described = [*self.path.glob("*.onnx.json"), *self.path.glob("*.tflite.json")]
        models += [path.with_suffix("") for path in described]
        models += [path.parents[1] for path in self.path.glob("*/assets.extra/classes.json")]
        return sorted(filter(Path.exists, {*models, *described, self.saved_model}))

    def holds(self, path: Path) -> bool:
        """Tell whether `path` lies in a place that training writes, and may clear."""
        own = (*self.outputs, self.config_file, self.earlier)
        return any(path.resolve().is_relative_to(place.resolve()) for place in own)

    def owns(self, path: Path) -> bool:
        """Tell whether writing to `path` would replace a file of the run."""
        return path.exists() and self.holds(path)

    def at_length(self, steps: int | None) -> "RunFolder":
        """Give the folder that keeps the run as it was when it had that many steps."""
        return RunFolder(self.earlier / f"steps_{steps}", trust_code=self.trust_code)


def read_config_file(path: Path, upgrade: Callable = migrate.preset) -> tuple[dict[str, Any], Any]:
    """Read a config file's settings and, if it is a run's, what was recorded."""
    values = private_paths.in_config(read_mapping(path), folder_marks.found)
    if folder_marks.is_marked(str(values.get("data_dir"))):
        values["data_dir"] = None  # This machine keeps its named data sets elsewhere.
    values = upgrade(values, path)
    values.pop("format", None)
    recorded = values.pop("recorded", None)
    return values, recorded


def added_to_saved_model(folder: Path) -> list[Path]:
    """List the files that a user has put into a SavedModel, such as warm-up requests."""
    return [
        path
        for path in sorted(folder.rglob("[!.]*"))
        if path.is_file()
        and path.parent.name != outputs.RECEIPTS
        and not _SAVED_MODEL_FILE.fullmatch(path.relative_to(folder).as_posix())
    ]


def _with_paths(recorded: Recorded, change: Callable[[str], str]) -> Recorded:
    """Apply `change` to the paths of the runs and the sites that a run was made from."""
    values = recorded.model_dump()
    for adaptation in values["adaptations"]:
        adaptation["run"] = change(adaptation["run"])
        adaptation["site"] = list(map(change, adaptation["site"]))
    if values["combination"]:
        for member in values["combination"]["members"]:
            if not member["run"].startswith(".."):  # A sweep's members move with it.
                member["run"] = change(member["run"])
    return Recorded.model_validate(values)
