"""A finished run predicts, evaluates and exports. Opening one needs no TensorFlow."""

import atexit
import logging
import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dg_keras.backend.devices import prepare_for_inference
from dg_keras.backend.startup import require_tensorflow
from dg_keras.cache.features import FrozenBackbone
from dg_keras.config import user_code
from dg_keras.data.dataset import Example
from dg_keras.errors import UserError, counted, unknown
from dg_keras.export.exporting import Exporter
from dg_keras.geo import overlaps
from dg_keras.geo.map_files import MapFiles
from dg_keras.networks.backbones.engine import Engine
from dg_keras.networks.network import Network, load_keras_file
from dg_keras.predict.given_images import GivenImages
from dg_keras.predict.output_files import PredictionFiles
from dg_keras.predict.predicting import BrokenImages
from dg_keras.predict.predictor import Predictor
from dg_keras.predict.reading import Reader, ReadingOptions
from dg_keras.predict.reference import Reference
from dg_keras.runs.recorded import warn_of_exported_inputs
from dg_keras.runs.results import Results
from dg_keras.runs.run_data import data_files
from dg_keras.runs.run_folder import RunFolder
from dg_keras.tasks import task_named
from dg_keras.tasks.output_files import OutputFiles

if TYPE_CHECKING:
    from dg_keras.predict.predicting import Attempts


log = logging.getLogger(__name__)
PRECISIONS = ("float32", "bf16")
Location = str | Path | None
_UNFINISHED: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()


class Model:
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
        self.copies: dict[str, str] = {}
        self.same_ground: tuple[str, str] | None = None
        self.files: dict[str, Path] = {}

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
        """As `predict`, but an item at a time, so that memory does not grow with the images.

        Files are whole by the time of the last item. If you stop before that, the rows so far are
        kept, with the counts in FILE.partial.counts.csv, and nothing is totalled.
        """
        self.unfamiliar, self.plots, self.files = None, [], {}
        reading = ReadingOptions(
            **{key: flags.pop(key, None) for key in ReadingOptions.__annotations__}
        )
        wanted, given = OutputFiles.of(**flags), GivenImages.of(images)
        self._task.counting(threshold)
        if precision not in PRECISIONS:
            raise unknown("precision", precision, PRECISIONS)
        if wanted.draw and self._recorded.inputs == "features":
            raise UserError("This run's model takes features, so there is no image to draw on.")
        names = list(given.named)
        if self._task.counts_objects:
            given = given.once(wanted.side_csv, wanted.total_by)
        given = self.reader(reading).read(given, for_maps=bool(wanted.geojson or wanted.plots))
        if self._task.counts_objects:
            if wanted.geojson or wanted.side_csv:
                overlaps.require_apart(given.named, wanted.side_csv, wanted.total_by)
            self.same_ground = overlaps.same_ground(given.named)
        if self.same_ground:
            first, second = self.same_ground
            given.warn(f"{first} and {second} show the same ground, so do not add up their counts.")
        for target in filter(None, (wanted.out, wanted.coco, wanted.geojson)):
            self.require_outside(target)
        files = PredictionFiles(wanted, given, self._task, self.classes, data_files(self.config))
        self.files, self.copies = files.targets, given.copies
        threshold, attempts = self.attempts(given, threshold, precision, files.maps)
        answers = self._answers(attempts, given, names, files, threshold)
        _UNFINISHED.add(items := _one_behind(answers))
        return items

    def _answers(
        self,
        attempts: "Attempts",
        given: GivenImages,
        names: list[str],
        files: PredictionFiles,
        threshold: float,
    ) -> Generator[Any, None, None]:
        """`names` include the copies. One that was listed by itself gets its original's answer."""
        reference, broken, copied = self._reference, [], dict.fromkeys(given.copies.values())
        self.unfamiliar = 0 if reference else None
        with files.writing(threshold) as write:
            for name in names:
                if name in given.named:
                    _, attempt = next(attempts)
                    write(name, attempt)
                    if isinstance(attempt, UserError):
                        broken.append(str(attempt))
                        continue
                    if (
                        reference
                        and attempt.observation
                        and reference.compare(attempt.observation).reasons
                    ):
                        self.unfamiliar = (self.unfamiliar or 0) + 1
                    item = self._task.answer(name, attempt, threshold)
                    if given.are_listed and name in copied:
                        copied[name] = item
                elif not (item := copied[given.copies[name]]):
                    continue
                if name in given.copies:
                    item = replace(item, image_name=name, copy_of=given.copies[name])
                yield item
            next(attempts, None)  # This ends its progress bar.
        self.plots = files.maps.counts.rows() if files.maps.counts else []
        if broken:
            raise BrokenImages.naming(broken)

    def reader(self, reading: ReadingOptions) -> Reader:
        return Reader(self.config, self._recorded, reading, self._reference)

    def attempts(
        self,
        given: GivenImages,
        threshold: float | None = None,
        precision: str = "float32",
        maps: MapFiles | None = None,
    ) -> "tuple[float, Attempts]":
        """The threshold that applies; and each image's prediction with its observation, or its fault."""
        predictor = (self._in_bf16 if precision == "bf16" else self._predictor).observing()
        from dg_keras.predict.predicting import predict_in_turn

        if threshold is not None:
            predictor.threshold = threshold
        maps = maps or MapFiles({}, self.classes)
        return predictor.threshold, predict_in_turn(
            predictor, self.config, self._recorded, given, maps
        )

    def reference(self, dataset: Any = None) -> Reference:
        """What it keeps of its training images. If need be it is made now, from `dataset`."""
        if not self._reference:
            self._before_model()
            from dg_keras.predict.reference_making import reference_of

            self._reference = reference_of(self._folder, lambda: self._stored, dataset)
        return self._reference

    def neighbour_finder(
        self, dataset: Any = None
    ) -> Callable[[GivenImages, int], dict[str, list[Example]]]:
        """A function that gives each image's nearest training images.

        The run keeps no pictures, so they come from its training data, which must be here.
        """
        if self._recorded.inputs == "features":
            raise UserError("This run's model takes features, so --neighbours has nothing to show.")
        self._before_model()
        from dg_keras.predict import reference_making

        try:
            data = reference_making.training_data(self._folder, dataset)
        except UserError as error:
            raise UserError(f"--neighbours shows training images. {error}") from None

        def nearest_to(given: GivenImages, count: int) -> dict[str, list[Example]]:
            sample = reference_making.sample_of(data, self.config, self._stored)
            _, attempts = self.attempts(given, threshold=None)
            return {
                name: [
                    replace(sample.examples[row], source=sample.sources[row])
                    for row in sample.reference.nearest(found.observation, count)
                ]
                for name, found in attempts
                if not isinstance(found, UserError) and found.observation
            }

        return nearest_to

    def evaluate(self, dataset: Any = None, split: str | None = None, **keys: Any) -> Results:
        """Scores per domain, in the shape of results.json.

        Args:
            dataset: as `load_dataset` takes it. By default, the run's own.
            split: the one to score. By default, all but train.
            **keys: how to read and divide the data, such as `unseen` and `domain_pattern`; and
                `draw`, a folder for a gallery of truth against prediction.
        """
        from dg_keras.evaluation import changes_to_data, evaluate_run

        changes = changes_to_data(keys if dataset is None else {"dataset": dataset, **keys})
        return evaluate_run(self._folder, lambda: self._stored, changes, split)

    def export(
        self,
        format: str = "saved_model",
        out: Location = None,
        *,
        quantise: str | None = None,
        images: Any = None,
        max_detections: int | None = None,
    ) -> Path:
        """Write a model that needs no dg_keras, and give its path.

        Args:
            format: `saved_model`; or `onnx` or `litert`, one file that needs no TensorFlow.
            out: by default, a place in the run's folder.
            quantise: `int8` or `float16`, to store that file's weights in fewer bits.
            images: what to check that file on, as `predict` takes them. By default, the run's data.
            max_detections: the most objects that a detector's file can count in one input.
        """
        if max_detections is not None:
            if format == "saved_model" or not self._task.counts_objects:
                raise UserError("--max_detections is for a detector's ONNX or LiteRT file.")
            if max_detections < 2:
                raise UserError(f"--max_detections must be 2 or more, not {max_detections}.")

        def predictor() -> "Predictor":
            return self._predictor.with_room_for(max_detections)

        exporter = Exporter(self._folder, self._task, predictor, opened=self.results)
        target = exporter.export(format, out, quantise, images)
        warn_of_exported_inputs(self._recorded)
        return target

    def require_outside(self, target: Path) -> None:
        """Refuse an output that would replace a part of this run."""
        if self._folder.owns(target):
            raise UserError(f"{target} is part of the run in {self.path}. Choose another name.")

    @cached_property
    def _reference(self) -> Reference | None:
        """Only one that is stored: `predict` never waits for the training data."""
        with suppress(PermissionError):
            return Reference.read(self._folder.reference)
        return None

    @cached_property
    def _stored(self) -> "tuple[Predictor, FrozenBackbone | None]":
        self._before_model()

        return load_predictor(self._folder)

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


def _one_behind(items: Generator[Any, None, None]) -> Generator[Any, None, None]:
    """Hold each item until the next has come, so that `items` has ended when its last is taken."""
    held: list[Any] = []
    with closing(items):
        try:
            for item in items:
                yield from held
                held = [item]
        except BrokenImages:
            yield from held
            raise
    yield from held


@atexit.register
def _close_unfinished() -> None:
    """A script may end while it holds an iterator, and later Python could write no file."""
    for items in list(_UNFINISHED):
        items.close()


# SEAM A finished run's model, from its folder.


def load_network(folder: RunFolder, code: Path | None = None) -> Network:
    """`code` defines a user's network, in place of the run's own copy of that file."""
    prepare_for_inference()
    recorded = folder.read_config()[1]
    if not folder.model.exists() and recorded.combination:
        raise UserError(
            "A sweep keeps only the scores of its combinations. For this one's model: "
            f"dg-keras combine {folder.path} --out DIR"
        )
    if name := task_named(recorded.task).stored_code(folder):
        own = f"{code}:{user_code.name_in(name)}" if code else name
        user_code.load(own, "detector", callable)  # It registers itself with Keras.
    try:
        return load_keras_file(folder.model)
    except UserError as error:
        mend = " Or repeat the run's train command, which writes it again from the checkpoint."
        raise UserError(f"{error}{mend if folder.last_step else ''}") from None


def load_predictor(folder: RunFolder) -> tuple[Predictor, FrozenBackbone | None]:
    """The selected network as it is stored, and its frozen backbone if it has one."""
    config, recorded = folder.read_config()
    models = task_named(recorded.task).models
    predictor = models.predictor(config, load_network(folder), recorded.classes)
    predictor = predictor.computed_by(Engine.nearest("float32"))
    if recorded.inputs == "features" or not predictor.feature_width:
        return predictor, None
    name = str(folder.own_backbone or config.backbone)
    backbone = FrozenBackbone(name, predictor.image_size, engine=Engine.named(recorded.engine))
    if backbone.spec.checksum != recorded.checksums["backbone"]:
        raise UserError(f"The weights of {name} are not those that this run trained on.")
    return predictor, backbone
