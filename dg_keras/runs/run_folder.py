"""A run folder: its files and its lock."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import pydantic
import yaml

from dg_keras import files, outputs
from dg_keras.config import private_paths, trust
from dg_keras.config.keys import Config
from dg_keras.config.presets import FORMAT, read_config_file
from dg_keras.errors import UserError
from dg_keras.runs.recorded import Recorded

_SAVED_MODEL_FILE = re.compile(
    r"(saved_model|fingerprint)\.pb|variables/variables\..*|assets/.*|assets\.extra/classes\.json"
)


class FolderInUse(UserError):
    pass


class RunFolder:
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
        """The run's config, and what was recorded beside it. Untrusted code is marked as such."""
        if not self.config_file.is_file():
            raise UserError(f"{self.path} is not a run folder: it has no config.yaml.")
        settings, recorded = read_config_file(self.config_file)
        # A run's config is complete, but for the keys that came after it.
        config = Config(**{"split_rule": 1, **settings}).replace(preset="none")
        try:
            recorded = _with_paths(Recorded.model_validate(recorded), private_paths.found)
        except pydantic.ValidationError:
            message = f"{self.config_file} was not written by a run. Use another folder."
            raise UserError(message) from None
        values = config.model_dump(mode="json")
        if self.trust_code or trust.is_own(values, recorded.checksums):
            return config, recorded
        return config.replace(**trust.withheld(values)), recorded

    def read_results(self) -> dict[str, Any]:
        try:
            return json.loads(self.results_file.read_bytes())
        except FileNotFoundError:
            earlier = "".join(
                f" Its earlier results are in {p.parent}."
                for p in self.earlier.glob("s*/results.json")
            )
            raise UserError(
                f"The run in {self.path} has not finished. Repeat its train command to resume it."
                f"{earlier}"
            ) from None
        except ValueError as error:
            raise UserError(
                f"{self.results_file} is damaged ({error}). Delete it and repeat the train "
                "command, which writes it again from the last checkpoint."
            ) from None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system frees the lock however the process ends, so none is ever stale."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path / ".lock")
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise FolderInUse(f"Another process is using {self.path}.") from None
        try:
            yield
        finally:
            lock.release()

    def write_config(self, config: Config, recorded: Recorded) -> None:
        values = config.model_dump(mode="json", exclude={"out"})
        values = private_paths.in_config(values | trust.as_named(values), private_paths.marked)
        recorded = _with_paths(recorded, private_paths.marked)
        document = {"format": FORMAT, **values, "recorded": recorded.model_dump(exclude_none=True)}
        text = yaml.safe_dump(document, sort_keys=False, allow_unicode=True)
        files.write_text(self.config_file, text)

    @property
    def outputs(self) -> tuple[Path, ...]:
        """What training may write, but for the config."""
        folders = (self.predictions, self.image_scores, self.tensorboard, self.checkpoints)
        models = (
            self.model,
            self.backbone,
            self.hub_backbone,
            self.detector_code,
            self.reference,
            self.trained_on,
            self.saved_model,
        )
        return (*folders, *models, self.history, self.results_file, self.nan_note)

    @property
    def exports(self) -> list[Path]:
        """The exported models that lie in it, under any name, and their descriptions."""
        models = [*self.path.glob("model*.onnx"), *self.path.glob("model*.tflite")]
        described = [*self.path.glob("*.onnx.json"), *self.path.glob("*.tflite.json")]
        models += [path.with_suffix("") for path in described]
        models += [path.parents[1] for path in self.path.glob("*/assets.extra/classes.json")]
        return sorted(filter(Path.exists, {*models, *described, self.saved_model}))

    @property
    def own_backbone(self) -> Path | None:
        """The run's copy of a user's frozen backbone, since the original may move or change."""
        return next((path for path in (self.backbone, self.hub_backbone) if path.exists()), None)

    def owns(self, path: Path) -> bool:
        """Whether writing there would replace a file of the run."""
        return path.exists() and self.holds(path)

    def holds(self, path: Path) -> bool:
        """Whether it lies in a place that training writes, and may clear."""
        own = (*self.outputs, self.config_file, self.earlier)
        return any(path.resolve().is_relative_to(place.resolve()) for place in own)

    @property
    def checkpoint_files(self) -> list[Path]:
        """Oldest first."""
        return sorted(self.checkpoints.glob(f"step_{'[0-9]' * 9}.npz"))

    @property
    def last_step(self) -> int:
        """That of its newest checkpoint, or 0."""
        return max(
            (int(path.stem.removeprefix("step_")) for path in self.checkpoint_files), default=0
        )

    def at_length(self, steps: int | None) -> "RunFolder":
        """Where its state is kept from when it had that many steps."""
        return RunFolder(self.earlier / f"steps_{steps}", trust_code=self.trust_code)


def added_to_saved_model(folder: Path) -> list[Path]:
    """The files in it that someone has put there, such as a server's warm-up requests."""
    return [
        path
        for path in sorted(folder.rglob("[!.]*"))
        if path.is_file()
        and path.parent.name != outputs.RECEIPTS
        and not _SAVED_MODEL_FILE.fullmatch(path.relative_to(folder).as_posix())
    ]


def _with_paths(recorded: Recorded, change: Callable[[str], str]) -> Recorded:
    """With the paths of the runs and the sites that it was made from changed."""
    values = recorded.model_dump()
    for adaptation in values["adaptations"] or ():
        adaptation["run"] = change(adaptation["run"])
        adaptation["site"] = list(map(change, adaptation["site"]))
    for member in values["combination"]["members"] if values["combination"] else ():
        if not member["run"].startswith(".."):  # A sweep's members move with it.
            member["run"] = change(member["run"])
    return Recorded.model_validate(values)
