"""A finished run's folder, opened for the verbs. TensorFlow is imported only for its network."""

import hashlib
import logging
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from dg_keras import files
from dg_keras.backend.startup import require_tensorflow
from dg_keras.backend.units import Once
from dg_keras.config import user_code
from dg_keras.config.keys import Config
from dg_keras.data.io.image_facts import stamp_of
from dg_keras.errors import UserError
from dg_keras.predict.reference import Reference
from dg_keras.predict.scale import TrainingScale
from dg_keras.runs.results import Results
from dg_keras.runs.run_folder import RunFolder
from dg_keras.tasks import task_named

if TYPE_CHECKING:
    from dg_keras.cache.features import FrozenBackbone
    from dg_keras.networks.network import Network
    from dg_keras.predict.predictor import Predictor

log = logging.getLogger(__name__)


class Model:
    """A finished run's settings, results and lazily loaded network. `Run` has the arguments."""

    def __init__(
        self,
        path: str | Path,
        *,
        trust_code: bool = False,
        before_model: Callable[[], None] = lambda: None,
    ) -> None:
        require_tensorflow()
        self.folder = RunFolder(path, trust_code=trust_code)
        self.path, self.trust_code = self.folder.path, self.folder.trust_code
        self._stamps_when_opened = list(map(stamp_of, self._files))
        self.config, self.recorded = self.folder.read_config()
        self.results = Results(self.folder.read_results(), run=str(self.path))
        self.classes = list(self.recorded.classes)
        self.task = task_named(self.recorded.task, self.config)
        self._by_precision: dict[str, Predictor] = {}
        self.before_model = before_model
        self.first_state = self._traced_state = ""
        """The network's `state` when a program was first given it."""

    @property
    def _files(self) -> list[Path]:
        return [self.folder.config_file, self.folder.model, self.folder.detector_code]

    def stored_checksum(self) -> str:
        """Digest the files that decide the run's answers. config.yaml has its backbone's digest."""
        digests = [files.sha256_of(path) for path in self._files if path.is_file()]
        return hashlib.sha256("".join(digests).encode()).hexdigest()[:24]

    @cached_property
    def checksum(self) -> str:
        """The loaded network's `stored_checksum`; or one of its own, if the run has changed."""
        checksum = self.stored_checksum()
        is_as_opened = list(map(stamp_of, self._files)) == self._stamps_when_opened
        return checksum if is_as_opened else uuid.uuid4().hex[:24]

    @cached_property
    def for_units(self) -> Once["Model"]:
        """This model for units of work: itself here, and on a worker one that is opened once."""
        opened = partial(Model, self.path.absolute(), trust_code=self.trust_code)
        name = ascii((str(self.path.absolute()), self._stamps_when_opened, self.trust_code))
        return Once(opened, here=lambda: self, name=name)

    @cached_property
    def predictor(self) -> "Predictor":
        """The network as it is stored and was trained: a head alone, if the backbone was frozen."""
        self.before_model()
        predictor = predictor_for(self.config, load_network(self.folder), self.classes)
        from dg_keras.networks.backbones.engine import Engine

        return predictor.computed_by(Engine.named(self.recorded.engine or "openvino-float32"))

    @cached_property
    def backbone(self) -> "FrozenBackbone | None":
        """The frozen backbone that gives `predictor` its features, if there is one."""
        if self.recorded.inputs == "features" or not self.predictor.feature_width:
            return None
        from dg_keras.cache.features import FrozenBackbone

        name = str(self.folder.own_backbone or self.config.backbone)
        engine = self.predictor.engine if self.recorded.engine else None
        backbone = FrozenBackbone(name, self.predictor.image_size, engine=engine)
        if backbone.spec.checksum != self.recorded.checksums["backbone"]:
            raise UserError(f"The weights of {name} are not those that this run trained on.")
        return backbone

    @cached_property
    def whole_predictor(self) -> "Predictor":
        """The network as it takes a user's images.

        Any frozen backbone is joined to it, and an adapted detector reads at its site's scale.
        """
        if not self.backbone:
            adaptations = self.recorded.adaptations
            return in_tiles(self.predictor, adaptations[-1].tiles if adaptations else None)
        from dg_keras.predict.classifier import with_backbone

        return with_backbone(self.predictor, self.backbone.layer)

    def network_for_program(self) -> "Network":
        """Give the whole network to a program, which may then change it."""
        network = self.whole_predictor.network
        if not self.first_state:
            self.first_state = self._traced_state = _state_of(network)
        return network

    def state(self) -> str:
        """Digest the network as it is now, if a program has it. Predictions then follow that."""
        if self.first_state:
            whole = self.whole_predictor
            if (state := _state_of(whole.network)) != self._traced_state:
                # A compiled graph keeps its settings, and an engine its frozen weights.
                self.whole_predictor, self._by_precision = whole.computed_by(whole.engine), {}
                self._traced_state = state
        return self._traced_state

    def predictor_in(self, precision: str) -> "Predictor":
        """Give the whole network, with its frozen transformer in a precision or the run's own."""
        if precision == "auto":
            return self.whole_predictor
        if precision not in self._by_precision:
            self._by_precision[precision] = _computed_in(self.whole_predictor, precision)
        return self._by_precision[precision]

    @cached_property
    def training_scale(self) -> TrainingScale:
        """The size and ground of a detector's training images."""
        return TrainingScale(self.config, self.recorded)

    @cached_property
    def reference(self) -> Reference | None:
        """The stored summary of the training images, if any. `reference_of` makes a missing one."""
        with suppress(PermissionError):
            return Reference.read(self.folder.reference)
        return None


def _state_of(network: "Network") -> str:
    """Digest a network's weights, and its layers' numbers, such as a detector's limits."""
    from dg_keras.backend.keras_internals import all_layers

    numbers = [
        (name, value)
        for layer in all_layers(network)
        for name, value in vars(layer).items()
        if type(value) in (int, float) and not name.startswith("_")
    ]
    digest = hashlib.sha256(ascii(numbers).encode())
    for weight in network.weights:
        digest.update(weight.numpy().tobytes())
    return digest.hexdigest()


def _computed_in(whole: "Predictor", precision: str) -> "Predictor":
    from dg_keras.backend.keras_internals import all_layers
    from dg_keras.networks.backbones.engine import Engine

    if any(getattr(layer, "suits_engine", False) for layer in all_layers(whole.network)):
        return whole.computed_by(Engine.nearest(precision))
    if precision != "float32":
        message = "Warning: %s is not used, since this model has no frozen DINOv2 or SigLIP."
        log.warning(message, precision)
    return whole


def load_network(folder: RunFolder, code: Path | None = None) -> "Network":
    """Load a run's model.keras. `code` defines a user's detector, in place of the run's copy."""
    from dg_keras.backend.devices import prepare_gpus
    from dg_keras.networks.network import load_keras_file

    prepare_gpus()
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


def predictor_for(config: Config, network: "Network", classes: Sequence[str]) -> "Predictor":
    """Wrap a network in the predictor that suits a run's task and tiles."""
    from dg_keras.predict.classifier import LabelPredictor
    from dg_keras.predict.detector import BoxPredictor, TiledPredictor
    from dg_keras.tasks.detector_models import tiling_of

    if not config.detector:
        return LabelPredictor(network, classes, int(config.image_size))
    if tiling := tiling_of(config):
        return TiledPredictor(network, classes, tiling)
    return BoxPredictor(network, classes, int(config.image_size))


def in_tiles(predictor: "Predictor", tiles: tuple[int, int] | None) -> "Predictor":
    """Make a detector read photos by tiles of this span and overlap, if any are given."""
    if not tiles:
        return predictor
    from dg_keras.pipeline.preprocessing import Tiling
    from dg_keras.predict.detector import TiledPredictor

    tiling = Tiling(predictor.image_size, *tiles)
    tiled = TiledPredictor(predictor.network, predictor.classes, tiling)
    return tiled.computed_by(predictor.engine)
