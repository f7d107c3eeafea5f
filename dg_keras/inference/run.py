"""A finished run predicts, evaluates and exports. Opening one needs no TensorFlow."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dg_keras.backend.keras_backend import require_tensorflow
from dg_keras.data.dataset import file_of
from dg_keras.data.model_output import Prediction
from dg_keras.data.overwriting import require_replaceable
from dg_keras.errors import UserError, counted, unknown
from dg_keras.geo.map_files import MapFiles
from dg_keras.inference.exports.request import Exporter
from dg_keras.inference.familiarity.reference import Reference
from dg_keras.inference.given_images import GivenImages
from dg_keras.inference.given_mosaics import Reader, Reading
from dg_keras.runs.imagery import warn_of_exported_inputs
from dg_keras.runs.results import Results
from dg_keras.runs.run_data import data_files
from dg_keras.runs.run_folder import RunFolder
from dg_keras.tasks import task_named
from dg_keras.tasks.output_files import OutputFiles

if TYPE_CHECKING:
    from dg_keras.inference.frozen_backbone import FrozenBackbone
    from dg_keras.networks.network import Network
    from dg_keras.tasks.serving import Predictor

log = logging.getLogger(__name__)
PRECISIONS = ("float32", "bf16")
Location = str | Path | None


class BrokenImages(UserError):
    """Some images could not be read. The others' are in `predictions`, or in `assessment`."""

    predictions: Sequence[Any] = ()
    assessment: Any = None

    @classmethod
    def naming(cls, faults: Sequence[str]) -> "BrokenImages":
        summary = f"No row was written for {counted(len(faults), 'file')}:"
        return cls("\n  ".join([summary, *faults]))


class StoredRun:
    """What a `Run` does with its stored model alone."""

    def __init__(
        self,
        path: str | Path,
        *,
        trust_code: bool = False,
        before_model: Callable[[], None] = lambda: None,
    ) -> None:
        """`before_model` is called when TensorFlow is first needed."""
        require_tensorflow()
        self._before_model = before_model
        self._folder = RunFolder(path, trust_code=trust_code)
        self.path, self.trust_code = self._folder.path, self._folder.trust_code
        self.config, self._recorded = self._folder.read_config()
        self.results = Results(self._folder.read_results(), run=str(self.path))
        self.classes = list(self._recorded.classes)
        self._task = task_named(self._recorded.task)
        self.unfamiliar: int | None = None
        self.plots: list[dict[str, Any]] = []

    def __repr__(self) -> str:
        what = f"{self.config.algo_name} on {self._recorded.dataset}"
        return f"<Run {self.path}: {what}, {counted(len(self.classes), 'class', 'classes')}>"

    def _repr_html_(self) -> str:
        return self.results.as_html()

    @property
    def network(self) -> "Network":
        """The selected Keras network, a frozen backbone included. It knows no tiles or names."""
        return self._predictor.network

    def predict(
        self,
        images: Any,
        *,
        threshold: float | None = None,
        precision: str = "float32",
        **flags: Any,
    ) -> list[Any]:
        """An item for each image, with its `image_name`.

        A classifier's have a `label` and its `score`. A detector's have the `boxes`, `labels` and
        `scores` of the objects that count, and their `count`.

        Args:
            images: a folder, paths, or uint8 RGB arrays of any sizes.
            threshold: a box counts if it scores above it. By default, the run's own.
            precision: of a frozen DINOv2 or SigLIP. `bf16` halves the wait, and rounds.
            **flags: `out`, `draw`, `coco`, `side_csv`, `total_by`, `bands` and `value_range`; and
                for orthomosaics `geojson`, `plots`, `scale` and `training_pixel_size`. They are
                as the command has them. The plots' rows are then in `plots`.

        Raises:
            BrokenImages: after all the other images have been predicted.
        """
        items: list[Any] = []
        try:
            for item in self.predict_each(
                images, threshold=threshold, precision=precision, **flags
            ):
                items.append(item)
        except BrokenImages as error:
            error.predictions = items
            raise
        finally:
            if self.unfamiliar:
                log.warning(
                    "Warning: the model is unfamiliar with %s of %s. `assess` says which, and why.",
                    *(f"{self.unfamiliar:,}", counted(len(items), "image")),
                )
        return items

    def predict_each(
        self,
        images: Any,
        *,
        threshold: float | None = None,
        precision: str = "float32",
        **flags: Any,
    ) -> Iterator[Any]:
        """As `predict`, but an item at a time, so that memory does not grow with the images."""
        self.unfamiliar, self.plots = None, []
        reading = Reading(**{key: flags.pop(key, None) for key in Reading.__annotations__})
        wanted, given = OutputFiles.of(**flags), GivenImages.of(images)
        self._task.counting(threshold)
        if precision not in PRECISIONS:
            raise unknown("precision", precision, PRECISIONS)
        given = self.reader(reading).read(given, for_maps=bool(wanted.geojson or wanted.plots))
        if wanted.draw and self._recorded.inputs == "features":
            raise UserError("This run's model takes features, so there is no image to draw on.")
        sources = wanted.side_csv, wanted.plots, *given.named.values()
        inputs, targets = list(filter(None, map(file_of, sources))), self.files_for(wanted)
        for target in targets.values():
            self.require_replaceable(target, inputs)
        table = targets.get("plots' counts")
        maps = MapFiles(given.named, self.classes, wanted.geojson, wanted.plots, table)
        reference, broken = self._reference, []
        self.unfamiliar = 0 if reference else None
        threshold, attempts = self.attempts(given, wanted, threshold, precision, maps)
        for name, attempt in attempts:
            if isinstance(attempt, UserError):
                broken.append(str(attempt))
                continue
            if reference and attempt.sight and reference.compare(attempt.sight).reasons:
                self.unfamiliar = (self.unfamiliar or 0) + 1
            yield self._task.answer(name, attempt, threshold)
        self.plots = maps.counts.rows() if maps.counts else []
        if broken:
            raise BrokenImages.naming(broken)

    def reader(self, reading: Reading) -> Reader:
        return Reader(self.config, self._recorded, reading)

    def attempts(
        self,
        given: GivenImages,
        wanted: OutputFiles,
        threshold: float | None,
        precision: str = "float32",
        maps: MapFiles | None = None,
    ) -> tuple[float, Iterator[tuple[str, Prediction | UserError]]]:
        """The threshold that applies; and each image's prediction with its sight, or its fault."""
        predictor = (self._in_bf16 if precision == "bf16" else self._predictor).observing()
        from dg_keras.inference.image_stream import predict_in_turn

        if threshold is not None:
            predictor.threshold = threshold
        maps = maps or MapFiles({}, self.classes)
        return predictor.threshold, predict_in_turn(predictor, self._recorded, given, wanted, maps)

    def reference(self, dataset: Any = None) -> Reference:
        """What it keeps of its training images. If need be it is made now, from `dataset`."""
        if not self._reference:
            self._before_model()
            from dg_keras.inference.familiarity.making import reference_of

            self._reference = reference_of(self._folder, lambda: self._stored, dataset)
        return self._reference

    def files_for(self, wanted: OutputFiles) -> dict[str, Path]:
        """What `predict` would write, by kind."""
        targets = {"predictions": wanted.out} if wanted.out else {}
        targets |= self._task.further_files(wanted)
        taken = {wanted.side_csv.resolve(): "side CSV"} if wanted.side_csv else {}
        for kind, path in targets.items():
            if path.is_dir():
                raise UserError(f"The {kind} cannot be written to {path}, which is a folder.")
            if (other := taken.setdefault(path.resolve(), kind)) != kind:
                raise UserError(
                    f"The {kind} would overwrite the {other}, {path}. Choose another name."
                )
        return targets

    def evaluate(self, dataset: Any = None, split: str | None = None, **keys: Any) -> Results:
        """Scores per domain, in the shape of results.json.

        Args:
            dataset: as `load_dataset` takes it. By default, the run's own.
            split: the one to score. By default, all but train.
            **keys: how to read and divide the data, such as `unseen` and `domain_pattern`; and
                `draw`, a folder for a gallery of truth against prediction.
        """
        from dg_keras.inference.evaluation import changes_to_data, evaluate_run

        changes = changes_to_data(keys if dataset is None else {"dataset": dataset, **keys})
        return evaluate_run(self._folder, lambda: self._stored, changes, split)

    def export(
        self,
        format: str = "saved_model",
        out: Location = None,
        *,
        quantise: str | None = None,
        images: Any = None,
    ) -> Path:
        """Write a model that needs no dg_keras, and give its path.

        Args:
            format: `saved_model`; or `onnx` or `litert`, one file that needs no TensorFlow.
            out: by default, a place in the run's folder.
            quantise: `int8` or `float16`, to store that file's weights in fewer bits.
            images: what to check that file on, as `predict` takes them. By default, the run's data.
        """
        exporter = Exporter(
            self._folder, self._task, lambda: self._predictor, self.require_replaceable
        )
        target = exporter.export(format, out, quantise, images)
        warn_of_exported_inputs(self._recorded)
        return target

    def require_replaceable(self, target: Path, inputs: Sequence[Path]) -> None:
        if self._folder.owns(target):
            raise UserError(f"{target} is part of the run in {self.path}. Choose another name.")
        require_replaceable(target, [*inputs, *data_files(self.config)])

    @cached_property
    def _reference(self) -> Reference | None:
        """Only one that is stored: `predict` never waits for the training data."""
        with suppress(PermissionError):
            return Reference.read(self._folder.reference)
        return None

    @cached_property
    def _stored(self) -> "tuple[Predictor, FrozenBackbone | None]":
        self._before_model()
        from dg_keras.inference.stored_model import open_model

        return open_model(self._folder)

    @cached_property
    def _predictor(self) -> "Predictor":
        predictor, backbone = self._stored
        return predictor.on_top_of(backbone.layer) if backbone else predictor

    @cached_property
    def _in_bf16(self) -> "Predictor":
        predictor = self._predictor
        from dg_keras.backend.keras_internals import all_layers
        from dg_keras.networks.backbones.engine import Engine

        if any(getattr(layer, "suits_engine", False) for layer in all_layers(predictor.network)):
            return predictor.computed_by(Engine.nearest("bf16"))
        log.warning("Warning: bf16 is not used, since this model has no frozen DINOv2 or SigLIP.")
        return predictor
