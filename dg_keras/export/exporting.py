"""What `Run.export` does. Every mistake that it can see comes before TensorFlow's slow import."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dg_keras import outputs
from dg_keras.errors import UserError, unknown
from dg_keras.export import formats as targets
from dg_keras.export.formats import FORMATS, QUANTISED, Format
from dg_keras.predict.given_images import GivenImages
from dg_keras.runs.recorded import band_choice
from dg_keras.runs.run_data import data_files
from dg_keras.runs.run_folder import RunFolder, added_to_saved_model
from dg_keras.tasks.task import Task

if TYPE_CHECKING:
    from dg_keras.predict.predictor import Predictor

SAVED_MODEL = "saved_model"


@dataclass(frozen=True)
class Exporter:
    folder: RunFolder
    task: Task
    open_predictor: Callable[[], "Predictor"]
    opened: Mapping[str, Any]
    """The run's results when it was opened."""

    def export(
        self, format: str, out: str | Path | None, quantise: str | None, images: Any
    ) -> Path:
        target = Path(out).expanduser() if out else None
        if format == SAVED_MODEL:
            if quantise or images is not None:
                raise UserError("--quantise and --images need --format onnx or litert.")
            return self._saved_model(target)
        if format not in FORMATS:
            raise unknown("export format", format, (SAVED_MODEL, *FORMATS))
        if quantise is not None and quantise not in QUANTISED:
            raise unknown("--quantise", str(quantise), QUANTISED)
        return self._portable(FORMATS[format], target, quantise, images)

    def _saved_model(self, out: Path | None) -> Path:
        target = out or self.folder.saved_model
        targets.require_suitable_name(target, None)
        is_the_runs = target.resolve() == self.folder.saved_model.resolve()
        with self._room_for(target, [] if is_the_runs else [target]):
            # The folder is replaced whole, so other commands' unchanged files would go too.
            if not outputs.is_ours(target) and (added := added_to_saved_model(target)):
                raise UserError(
                    f"Will not overwrite {target}, which holds {added[0].relative_to(target)}, no "
                    "part of a SavedModel. Move that, or give another --out."
                )
            predictor = self.open_predictor()
            from dg_keras.backend.failures import explained_failures
            from dg_keras.export.saved_model import write_saved_model

            with explained_failures():
                write_saved_model(predictor, target, self.folder.read_config()[1])
        return target

    def _portable(
        self, format: Format, out: Path | None, quantise: str | None, images: Any
    ) -> Path:
        format.require_installed()
        given = None if images is None else self._given(images)
        target = out or self.folder.path / targets.default_name(format, quantise)
        targets.require_suitable_name(target, format)
        with self._room_for(target, [target, targets.description_of(target)]):
            predictor = self.open_predictor()
            from dg_keras.backend.failures import explained_failures
            from dg_keras.export.conversion import Export, exporting_of

            with explained_failures():
                job = Export(predictor, exporting_of(self.task), format, quantise)
                job.write(target, self.folder, given)
        return target

    @contextmanager
    def _room_for(self, target: Path, written: list[Path]) -> Iterator[None]:
        folder = self.folder
        for path in filter(folder.holds, written):
            raise UserError(f"{path} is part of the run in {folder.path}. Choose another --out.")
        is_in_the_run = target.resolve().is_relative_to(folder.path.resolve())
        with folder.locked() if is_in_the_run else nullcontext():
            (config, recorded), results = folder.read_config(), folder.read_results()
            if self.opened.get("steps") != results.get("steps"):
                raise UserError(
                    f"The run in {folder.path} has trained on since it was opened, and this would "
                    "export its old model. Open it again with load_run."
                )
            # Unlike the fingerprint, the digest is the same for every seed.
            data = [results.get("data_digest") or recorded.data_fingerprint, *config.unseen]
            data += [adaptation.data_fingerprint for adaptation in recorded.adaptations or ()]
            with outputs.claimed(
                written,
                inputs=data_files(config),
                made_from=[" ".join(data)],
                set_aside=targets.lacks_only_a_receipt(target),
            ):
                yield

    def _given(self, images: Any) -> GivenImages:
        """With the bands and the range of values that the run remembers."""
        choice = band_choice(self.folder.read_config()[1])
        named = {name: choice.applied(one) for name, one in GivenImages.of(images).named.items()}
        if not named:
            raise UserError("No image was given to check the file on.")
        return GivenImages(named, list(named.values()))
