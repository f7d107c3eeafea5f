"""The verb `export`: its arguments and its target, checked before TensorFlow's slow import."""

import importlib.util
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple

from dg_keras import files, outputs
from dg_keras.errors import UserError, unknown
from dg_keras.predict.given_images import GivenImages
from dg_keras.predict.model import Model
from dg_keras.runs.recorded import band_choice, warn_of_exported_inputs
from dg_keras.runs.run_data import data_files
from dg_keras.runs.run_folder import added_to_saved_model

log = logging.getLogger(__name__)
QUANTISED = ("int8", "float16")
LARGEST_DESCRIPTION = 1 << 24


class ExportFormat(NamedTuple):
    """A kind of portable file. The extra of the format's name installs its `packages`."""

    title: str
    suffix: str
    packages: tuple[str, ...]


FORMATS = {
    "onnx": ExportFormat("ONNX", ".onnx", ("onnx", "onnxruntime", "tf2onnx")),
    "litert": ExportFormat("LiteRT", ".tflite", ("ai_edge_litert",)),
}


def export_model(
    model: Model, format: str, out: Any, quantise: str | None, images: Any, most_boxes: int | None
) -> Path:
    """Write a model that needs no dg_keras, and return its path. `Run.export` has the arguments."""
    is_one_file = format in FORMATS
    if not is_one_file and format != "saved_model":
        raise unknown("export format", format, ("saved_model", *FORMATS))
    if not is_one_file and (quantise or images is not None or most_boxes is not None):
        raise UserError("--quantise, --images and --max_detections need --format onnx or litert.")
    if quantise not in (None, *QUANTISED):
        raise unknown("--quantise", str(quantise), QUANTISED)
    if most_boxes is not None and (most_boxes < 2 or not model.task.counts_objects):
        raise UserError("--max_detections is for a detector, and must be 2 or more.")

    target = model.folder.saved_model
    if out:
        target = Path(out).expanduser()
    elif is_one_file:
        stem = f"model.{quantise}" if quantise else "model"
        target = model.path / f"{stem}{FORMATS[format].suffix}"
    for name, other in FORMATS.items():
        if name != format and target.suffix.lower() == other.suffix:
            raise UserError(
                f"{target.name} is a name for {other.title}. Add --format {name}, or choose "
                "another --out."
            )
    if is_one_file:
        _export_file(model, format, target, quantise, images, most_boxes)
    else:
        _export_saved_model(model, target)
    warn_of_exported_inputs(model.recorded)
    precision = (model.recorded.engine or "float32").removeprefix("openvino-")
    if precision != "float32":
        log.info(
            "An export computes its backbone in float32, and the run in %s, so a few answers will "
            "differ. To compare them, give predict --precision float32.",
            precision,
        )
    return target


def _export_saved_model(model: Model, target: Path) -> None:
    if target.is_file():
        raise UserError(f"{target} is a file, not a SavedModel. Choose another --out.")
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
    model: Model, name: str, target: Path, quantise: str | None, images: Any, most_boxes: int | None
) -> None:
    title, suffix, packages = FORMATS[name]
    if absent := [package for package in packages if not importlib.util.find_spec(package)]:
        raise UserError(
            f"Exporting to {title} needs {' and '.join(absent)}. Install dg_keras with its extra "
            f"{name}, or run: pip install {' '.join(packages)}"
        )
    sources = None
    if images is not None:
        choice = band_choice(model.recorded)
        sources = [choice.applied(source) for source in GivenImages.of(images).named.values()]
        if not sources:
            raise UserError("No image was given to check the file on.")
    if target.is_dir():
        raise UserError(f"{target} is a folder. Name the file, as in --out {target}/model{suffix}.")
    with _claimed(model, target, [target, _description_path(target)]):
        predictor = model.whole_predictor
        from dg_keras.backend.failures import explained_failures
        from dg_keras.export.conversion import Conversion

        log.info("Converting to %s.", title)
        with explained_failures():
            conversion = Conversion(predictor, name, quantise, most_boxes)
            contents, about = conversion.checked(model.config, sources)
        # Both are complete on disk before either takes its place.
        with files.atomic(_description_path(target)) as text, files.atomic(target) as path:
            path.write_bytes(contents)
            about["sha256"] = files.sha256_of(path)
            text.write_text(json.dumps(about, indent=2) + "\n", encoding="utf-8")
    size = files.in_words(len(contents))
    log.info("The file, of %s, agrees with the run. %s", size, about["checked"])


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


def _description_path(target: Path) -> Path:
    return target.parent / f"{target.name}.json"


def _is_an_unrecorded_export(target: Path) -> bool:
    """Tell whether a file that has no receipt, as after a move, is what its JSON describes."""
    with suppress(OSError, ValueError, AttributeError), _description_path(target).open("rb") as f:
        stated = json.loads(f.read(LARGEST_DESCRIPTION)).get("sha256")
        return stated == files.sha256_of(target) and not outputs.is_ours(target)
    return False
