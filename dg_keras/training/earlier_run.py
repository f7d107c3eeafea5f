"""The run that `init_from` names, and what a new run takes from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dg_keras.config.keys import Config
from dg_keras.data.dataset import DomainDataset
from dg_keras.errors import UserError
from dg_keras.metrics.pairing import class_name_matcher
from dg_keras.networks.backbones.catalogue import backbone_spec
from dg_keras.runs.recorded import Recorded
from dg_keras.runs.run_folder import RunFolder
from dg_keras.tasks.task import Task
from dg_keras.training.request import Request

ARCHITECTURE = ("detector", "backbone", "tapped_blocks", "hidden", "scale_features")
"""The keys that the weights depend on."""
CARRIED_OVER = ("image_size", "freeze", "lora", "norm")
"""The keys that a new run takes over, unless it has its own."""
OF_TILES = ("tile", "tile_scale", "tile_crops")
"""Those that it takes over from a tiled run. After an untiled one, its own data decides."""


@dataclass(frozen=True)
class EarlierRun:
    """A finished run whose model can learn further."""

    folder: RunFolder
    config: Config
    recorded: Recorded

    @classmethod
    def at(cls, path: str) -> "EarlierRun":
        folder = RunFolder(path)
        config, recorded = folder.read_config()
        folder.read_results()  # It refuses a run that has not finished.
        if recorded.combination and recorded.combination.how == "ensemble":
            raise UserError(
                f"{folder.path} is an ensemble, which cannot learn further. Use one of its "
                "members, or the average of their weights."
            )
        return cls(folder, config, recorded)

    def beneath(self, request: Request, dataset: DomainDataset, task: Task) -> Request:
        """Fill in, from this run, what `request` leaves open."""
        stored, inputs = self.config, "images" if dataset.has_images else "features"
        if (self.recorded.task, self.recorded.inputs) != (task.name, inputs):
            raise UserError(
                f"The run in {self.folder.path} is for {self.recorded.task} on "
                f"{self.recorded.inputs}, but {dataset.name} is for {task.name} on {inputs}."
            )
        self._require_same_architecture(request.given)
        architecture = stored.model_dump(include=set(ARCHITECTURE))
        if self.folder.own_backbone and not Path(stored.backbone).exists():
            architecture["backbone"] = self.folder.own_backbone
        request = request.filled_in(architecture | task.inherited(stored, self.folder))
        asked = request.without_default_preset
        carried = set(CARRIED_OVER)
        if stored.tile and (asked.tile or "tile" not in asked.model_fields_set):
            carried.update(OF_TILES)
        request = request.filled_in(stored.model_dump(include=carried - asked.model_fields_set))
        asked = request.without_default_preset
        if task.caches_backbone(asked) and not task.caches_backbone(stored):
            raise UserError(
                f"The run in {self.folder.path} trained its backbone, which freeze=all would "
                "replace with the pretrained one. Freeze a number of stages: --set freeze=4."
            )
        return request

    def _require_same_architecture(self, given: Config) -> None:
        if given.detector_weights:
            raise UserError("Give init_from or detector_weights, not both.")
        for key in ARCHITECTURE:
            ours, theirs = getattr(given, key), getattr(self.config, key)
            if key == "detector":
                ours, theirs = given.detector_name or None, self.config.detector_name or None
            if key not in given.model_fields_set or ours == theirs:
                continue
            if key != "backbone" or not self._may_have_moved_to(ours):
                raise UserError(
                    f"The run in {self.folder.path} has {key} {theirs}, not {ours}. Leave out "
                    f"{key}: --init_from brings it."
                )

    def _may_have_moved_to(self, backbone: str) -> bool:
        """Tell whether another name may stand for this run's backbone."""
        spec = backbone_spec(backbone)
        if spec.pinned_name:
            return spec.checksum == self.recorded.checksums.get("backbone")
        return backbone.endswith(".keras") and self.config.backbone.endswith(".keras")


def kept_classes(classes: Sequence[str], earlier: Sequence[str]) -> dict[int, int]:
    """Map the id of each class that stays to its earlier id. A lone class stays under any name."""
    if len(classes) == len(earlier) == 1:
        return {0: 0}
    names = map(class_name_matcher(earlier), classes)
    return {at: earlier.index(name) for at, name in enumerate(names) if name in earlier}
