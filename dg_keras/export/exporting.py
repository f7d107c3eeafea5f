"""The verb `export`: its arguments and its target, checked before TensorFlow's slow import."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from dg_keras import files, outputs
from dg_keras.errors import UserError, unknown
from dg_keras.export.formats import FORMATS, QUANTISED, Format, description_path
from dg_keras.predict.given_images import GivenImages
from dg_keras.predict.model import Model
from dg_keras.runs.recorded import band_choice, warn_of_exported_inputs
from dg_keras.runs.run_data import data_files
from dg_keras.runs.run_folder import added_to_saved_model

SAVED_MODEL = "saved_model"
LARGEST_DESCRIPTION = 1 << 24


def export_model(
    model: Model,
    format: str,
    out: str | Path | None,
    quantise: str | None,
    images: Any,
    max_detections: int | None,
) -> Path:
    """Write a model that needs no dg_keras, and return its path. `Run.export` has the arguments."""
    if format not in (SAVED_MODEL, *FORMATS):
        raise unknown("export format", format, (SAVED_MODEL, *FORMATS))
    if max_detections is not None:
        if format == SAVED_MODEL or not model.task.counts_objects:
            raise UserError("--max_detections is for a detector's ONNX or LiteRT file.")
        if max_detections < 2:
            raise UserError(f"--max_detections must be 2 or more, not {max_detections}.")
    target = Path(out).expanduser() if out else None
    if format == SAVED_MODEL:
        if quantise or images is not None:
            raise UserError("--quantise and --images need --format onnx or litert.")
        target = target or model.folder.saved_model
        _export_saved_model(model, target)
    else:
        if quantise is not None and quantise not in QUANTISED:
            raise unknown("--quantise", str(quantise), QUANTISED)
        target = target or model.path / FORMATS[format].default_name(quantise)
        _export_file(model, FORMATS[format], target, quantise, images, max_detections)
    warn_of_exported_inputs(model.recorded)
    return target


def _export_saved_model(model: Model, target: Path) -> None:
    if target.is_file():
        raise UserError(f"{target} is a file, not a SavedModel. Choose another --out.")
    _require_no_other_formats_name(target, None)
    is_the_runs = target.resolve() == model.folder.saved_model.resolve()
    with _claimed(model, target, [] if is_the_runs else [target]):
        # The folder is replaced whole, so other commands' unchanged files would go too.
        if not outputs.is_ours(target) and (added := added_to_saved_model(target)):
            raise UserError(
                f"Will not overwrite {target}, which holds {added[0].relative_to(target)}, no "
                "part of a SavedModel. Move that, or give another --out."
            )
        predictor = model.whole_predictor
        from dg_keras.backend.failures import explained_failures
        from dg_keras.export.saved_model import write_saved_model

        with explained_failures():
            write_saved_model(predictor, target, model.folder.read_config()[1])


def _export_file(
    model: Model,
    format: Format,
    target: Path,
    quantise: str | None,
    images: Any,
    max_detections: int | None,
) -> None:
    format.require_installed()
    sources = None
    if images is not None:
        choice = band_choice(model.recorded)
        sources = [choice.applied(source) for source in GivenImages.of(images).named.values()]
        if not sources:
            raise UserError("No image was given to check the file on.")
    if target.is_dir():
        example = target / format.default_name(None)
        raise UserError(f"{target} is a folder. Name the file, as in --out {example}.")
    _require_no_other_formats_name(target, format)
    with _claimed(model, target, [target, description_path(target)]):
        predictor = model.whole_predictor
        from dg_keras.backend.failures import explained_failures
        from dg_keras.export.conversion import Conversion

        with explained_failures():
            conversion = Conversion(predictor, format, quantise, max_detections)
            conversion.write(target, model.config, sources)


def _require_no_other_formats_name(target: Path, format: Format | None) -> None:
    for other in FORMATS.values():
        if other != format and target.suffix.lower() == other.suffix:
            raise UserError(
                f"{target.name} is a name for {other.title}. Add --format {other.name}, or choose "
                "another --out."
            )


@contextmanager
def _claimed(model: Model, target: Path, written: list[Path]) -> Iterator[None]:
    """Keep the paths to be `written`, unless that would lose someone's file or a newer model."""
    folder = model.folder
    for path in written:
        if folder.holds(path):
            raise UserError(f"{path} is part of the run in {folder.path}. Choose another --out.")
    is_in_the_run = target.resolve().is_relative_to(folder.path.resolve())
    with folder.locked() if is_in_the_run else nullcontext():
        (config, recorded), results = folder.read_config(), folder.read_results()
        if model.results["steps"] != results["steps"]:
            raise UserError(
                f"The run in {folder.path} has trained on since it was opened, and this would "
                "export its old model. Open it again with load_run."
            )
        # Unlike the fingerprint, the digest is the same for every seed.
        data = [results["data_digest"] or recorded.data_fingerprint, *config.unseen]
        data += [adaptation.data_fingerprint for adaptation in recorded.adaptations]
        with outputs.claimed(
            written,
            inputs=data_files(config),
            made_from=[" ".join(data)],
            set_aside=_is_an_unrecorded_export(target),
        ):
            yield


def _is_an_unrecorded_export(target: Path) -> bool:
    """Tell whether a file that has no receipt, as after a move, is what its JSON describes."""
    described = description_path(target)
    if not (target.is_file() and described.is_file()) or outputs.is_ours(target):
        return False
    if described.stat().st_size < LARGEST_DESCRIPTION:
        with suppress(ValueError, AttributeError):
            return json.loads(described.read_bytes()).get("sha256") == files.sha256_of(target)
    return False
