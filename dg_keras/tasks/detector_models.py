"""Building a detector from a plan's config, and feeding it, as `classifier_models` does."""

import inspect
import statistics
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from dg_keras.config import user_code
from dg_keras.config.keys import Config
from dg_keras.config.namespaces import takes_backbone
from dg_keras.data.dataset import Example
from dg_keras.data.io import images
from dg_keras.data.io.image_facts import Facts
from dg_keras.errors import UserError
from dg_keras.metrics.detection import DEFAULT_THRESHOLD
from dg_keras.networks.backbones.catalogue import backbone_spec
from dg_keras.networks.detection.catalogue import POINT_DETECTOR, detector_factory, load_detector
from dg_keras.networks.detection.detector import Detector
from dg_keras.networks.detection.kerascv.adapter import KerasCVDetector
from dg_keras.networks.detection.transfer import rebuild_detector, with_classes
from dg_keras.networks.network import Network
from dg_keras.pipeline.preprocessing import Tiling
from dg_keras.pipeline.training_batches import (
    POINT_SIDE,
    Inputs,
    Loader,
    crop_loader,
    detection_loader,
)
from dg_keras.tasks import object_scale

NETWORK = Detector


def setting_owners(config: Config) -> dict[str, Callable[..., Any]]:
    name = str(config.detector)
    if user_code.is_users(name):
        kind = "subclass of dg_keras.Detector"
        return {config.detector_name: user_code.load(name, kind, user_code.subclass_of(Detector))}
    return {name: detector_factory(name)}


def new_network(config: Config, num_classes: int, inputs: Inputs) -> Network:
    ((name, factory),) = setting_owners(config).items()
    settings = config.settings[name] | _supplied(config, inputs)
    if path := config.detector_weights:
        settings |= {"freeze": config.freeze, "norm": config.norm}
        if config.lora:
            settings["lora"] = config.lora
        detector = load_detector(Path(path), num_classes, **settings)
        if not isinstance(detector, factory if inspect.isclass(factory) else KerasCVDetector):
            raise UserError(f"{path} holds a {type(detector).__name__}, but --detector is {name}.")
        return detector
    if takes_backbone(factory):
        spec = backbone_spec(config.backbone)
        if not spec.pyramid:
            raise UserError(
                f"{name} takes a backbone with feature maps, such as resnet18 or dinov2_small, "
                f"not {config.backbone}."
            )
        keys = {"freeze", "norm", "pretrained", "lora", "tapped_blocks"}
        options = config.model_dump(include=keys)
        settings["backbone"] = spec.create(
            int(config.image_size), for_detector=True, checked=False, **options
        )
    detector, size = factory(num_classes=num_classes, **settings), int(config.image_size)
    if not detector.built:
        detector.build((None, size, size, 3))
    if config.detector == "yolov8" and config.norm != "batch":  # It has no backbone of ours.
        return rebuild_detector(detector, num_classes, {"norm": config.norm}, keep_classes=True)
    return detector


def continued_network(
    config: Config,
    num_classes: int,
    inputs: Inputs,
    source: Network,
    earlier: Config,
    kept: Mapping[int, int],
) -> Network:
    now, before = config.settings[config.detector_name], earlier.settings[earlier.detector_name]
    settings = {key: value for key, value in now.items() if value != before.get(key)}
    # The earlier threshold suited the earlier weights.
    settings["score_threshold"] = now.get("score_threshold", DEFAULT_THRESHOLD)
    settings |= {"freeze": config.freeze, "norm": config.norm, **_supplied(config, inputs)}
    if config.lora != earlier.lora:
        settings["lora"] = config.lora
    return with_classes(source, num_classes, kept, settings)


def _supplied(config: Config, inputs: Inputs) -> dict[str, float]:
    """Give a detector for points the objects' size as it will see them."""
    if config.detector != POINT_DETECTOR or not config.object_size:
        return {}
    length = statistics.median(max(images.upright_size(image)) for image in set(inputs))
    return {"side_on_canvas": config.object_size * object_scale.scale_of(config, length)}


def point_side(config: Config) -> float:
    """Give the side of the square that stands for a point in a batch."""
    learns_squares = config.detector != POINT_DETECTOR
    return config.object_size if learns_squares and config.object_size else POINT_SIDE


def loader(
    config: Config,
    examples: Sequence[Example],
    inputs: Inputs,
    classes: Sequence[str],
    facts: Facts,
    augment: Collection[str],
) -> Loader:
    sources, side = list(inputs), point_side(config)
    if tiling := tiling_of(config):
        sizes = object_scale.sizes_of(examples, facts)
        seeks_objects = bool(config.tile_crops)
        return crop_loader(sources, examples, sizes, classes, tiling, augment, seeks_objects, side)
    return detection_loader(sources, examples, classes, int(config.image_size), augment, side)


def tiling_of(config: Config) -> Tiling | None:
    if not config.tile:
        return None
    return Tiling(int(config.image_size), object_scale.span_of(config), int(config.tile_overlap))
