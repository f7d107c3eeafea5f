"""Reading a PyTorch checkpoint file into arrays."""

import argparse
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np

from dg_keras.errors import UserError
from dg_keras.networks.backbones.resnet import ResNet
from dg_keras.networks.backbones.simple_cnns import alexnet
from dg_keras.networks.detection.detector import Detector
from dg_keras.networks.detection.faster_rcnn import FasterRCNN
from dg_keras.networks.detection.fcos import FCOS, Tower
from dg_keras.networks.detection.pyramid import FeaturePyramid

WRAPPERS = ("model", "state_dict", "model_state_dict", "algorithm")


def read_torch_arrays(path: Path) -> dict[str, np.ndarray]:
    """Read a state dict, bare or inside a training checkpoint, without running code from it."""
    if not path.is_file():
        raise UserError(f"No such checkpoint file: {path}")
    try:
        import torch
    except ImportError:
        raise UserError("Reading a checkpoint needs PyTorch: pip install torch") from None
    try:
        # torchvision's training script stores its arguments beside the weights.
        with torch.serialization.safe_globals([argparse.Namespace]):
            saved: Any = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged pickle can raise almost anything.
        raise UserError(
            f"Cannot read {path} as PyTorch weights ({type(error).__name__}). It must be a whole "
            "file that holds only tensors, as torch.save(model.state_dict(), path) writes."
        ) from None
    if not isinstance(saved, Mapping):
        raise UserError(f"{path} holds a {type(saved).__name__}, not a state dict.")
    tensors = next((saved[key] for key in WRAPPERS if isinstance(saved.get(key), Mapping)), saved)
    return {
        str(key): value.detach().float().numpy()
        for key, value in tensors.items()
        if isinstance(value, torch.Tensor)
    }


# SEAM A PyTorch detector's arrays, under torchvision's current names.


FIRST_KEY = "backbone.body.conv1.weight"
OLDER_NAMES = (
    (re.compile(r"^(backbone\.fpn\.(?:inner|layer)_blocks\.\d+)\.(weight|bias)$"), r"\1.0.\2"),
    (re.compile(r"^(rpn\.head\.conv)\.(weight|bias)$"), r"\1.0.0.\2"),
)
SUPPORTED = "torchvision's fasterrcnn_resnet50_fpn or fcos_resnet50_fpn"


class StateDict(Mapping[str, np.ndarray]):
    """A detector's arrays. It notes which were read, so that none is silently left behind."""

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        # DataParallel and training wrappers put their own names in front.
        prefixes = [key.removesuffix(FIRST_KEY) for key in arrays if key.endswith(FIRST_KEY)]
        if not prefixes:
            raise UserError(f"The checkpoint has no {FIRST_KEY}, so it is not {SUPPORTED}.")
        own = {
            key.removeprefix(prefixes[0]): array
            for key, array in arrays.items()
            if key.startswith(prefixes[0]) and not key.endswith("num_batches_tracked")
        }
        self._arrays = {_current_name(key): array for key, array in own.items()}
        self.has_older_names = self._arrays.keys() != own.keys()
        self.unread = set(self._arrays)

    def __getitem__(self, key: str) -> np.ndarray:
        if key not in self._arrays:
            raise UserError(f"The checkpoint has no {key}, so it is not {SUPPORTED}.")
        self.unread.discard(key)
        return self._arrays[key]

    def __contains__(self, key: object) -> bool:
        return key in self._arrays

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)


def _current_name(key: str) -> str:
    for older, current in OLDER_NAMES:
        key = older.sub(current, key)
    return key


# SEAM Making our FCOS or Faster R-CNN from the weights of torchvision's.


FCOS_CLASSES = "head.classification_head.cls_logits"
RCNN_CLASSES = "roi_heads.box_predictor.cls_score"
COCO_LABELS = 91


def detector_from_torchvision(
    state: StateDict, epsilon: float | None = None, **settings: Any
) -> Detector:
    """The detector, with its BatchNorm, stem and first stage frozen, as torchvision trains it.

    FCOS keeps torchvision's labels as its classes. Faster R-CNN's class c is label c + 1.
    """
    is_fcos = "head.regression_head.bbox_ctrness.weight" in state
    if not is_fcos and f"{RCNN_CLASSES}.weight" not in state:
        raise UserError(f"The checkpoint has neither head, so it is not {SUPPORTED}.")
    epsilon = usual_epsilon(state) if epsilon is None else epsilon
    _check_variances(state, epsilon)
    depth = 50 if "backbone.body.layer1.0.conv3.weight" in state else 18
    backbone = ResNet(depth, frozen_stages=2, norm="frozen", epsilon=epsilon)
    try:
        backbone.load_torch(state, "backbone.body.")
        detector = (_fcos if is_fcos else _faster_rcnn)(state, backbone, settings)
    except UserError:
        raise
    except ValueError as error:
        raise UserError(f"The checkpoint's sizes are not those of {SUPPORTED}: {error}") from None
    if state.unread:
        raise UserError(
            f"The checkpoint has {len(state.unread)} arrays that are no part of {SUPPORTED}, "
            f"such as {min(state.unread)}."
        )
    return detector


def usual_epsilon(state: StateDict) -> float:
    """BatchNorm's ε is not in the file. The published COCO Faster R-CNN was trained with 0."""
    key = f"{RCNN_CLASSES}.bias"
    is_coco = state.has_older_names and key in state and len(state[key]) == COCO_LABELS
    return 0.0 if is_coco else 1e-5


def _check_variances(state: StateDict, epsilon: float) -> None:
    if not 0 <= epsilon < math.inf:
        raise UserError(f"BatchNorm's epsilon must be 0 or more, not {epsilon}.")
    for key in state:
        if key.endswith("running_var") and not np.all(state[key] + epsilon > 0):
            raise UserError(f"With epsilon {epsilon}, {key} has a variance that is not above 0.")


def _fcos(state: StateDict, backbone: ResNet, settings: dict[str, Any]) -> FCOS:
    classes, regression = "head.classification_head", "head.regression_head"
    num_classes, channels = state[f"{FCOS_CLASSES}.weight"].shape[:2]
    convs = sum(key.startswith(f"{classes}.conv.") for key in state) // 4
    detector = FCOS(backbone, num_classes, pyramid_channels=channels, head_convs=convs, **settings)
    _load_pyramid(state, detector.pyramid)
    _load_tower(state, detector.class_tower, classes, ["cls_logits"])
    _load_tower(state, detector.box_tower, regression, ["bbox_reg", "bbox_ctrness"])
    return detector


def _faster_rcnn(state: StateDict, backbone: ResNet, settings: dict[str, Any]) -> FasterRCNN:
    labels, width = state[f"{RCNN_CLASSES}.weight"].shape
    channels = len(state["rpn.head.conv.0.0.bias"])
    detector = FasterRCNN(
        backbone, labels - 1, pyramid_channels=channels, head_width=width, **settings
    )
    _load_pyramid(state, detector.pyramid)

    proposals = detector.proposal_head
    _assign(proposals.hidden, *_arrays(state, "rpn.head.conv.0.0"))
    # Ours has one output layer, with each anchor's logit just before its four codes.
    shapes = proposals.shapes
    order = np.column_stack([np.arange(shapes), np.arange(shapes, 5 * shapes).reshape(-1, 4)])
    weight, bias = _arrays(state, "rpn.head.cls_logits", "rpn.head.bbox_pred")
    if len(bias) != order.size:
        raise ValueError(f"it has {len(bias) // 5} anchors at each position, not {shapes}.")
    _assign(proposals.last, weight[order.ravel()], bias[order.ravel()])

    head, bins = detector.region_head, detector.region_bins
    weight, bias = _arrays(state, "roi_heads.box_head.fc6")
    channels_last = weight.reshape(width, channels, bins, bins).transpose(0, 2, 3, 1)
    _assign(head.first, channels_last.reshape(width, -1), bias)
    _assign(head.second, *_arrays(state, "roi_heads.box_head.fc7"))
    _assign(head.classes, *_arrays(state, RCNN_CLASSES))
    weight, bias = _arrays(state, "roi_heads.box_predictor.bbox_pred")
    _assign(head.codes, weight[4:], bias[4:])  # The background's box is never used.
    return detector


def _load_pyramid(state: StateDict, pyramid: FeaturePyramid) -> None:
    for index, layer in enumerate(pyramid.laterals):
        _assign(layer, *_arrays(state, f"backbone.fpn.inner_blocks.{index}.0"))
    for index, layer in enumerate(pyramid.smoothers):
        _assign(layer, *_arrays(state, f"backbone.fpn.layer_blocks.{index}.0"))
    for level, layer in enumerate(pyramid.extras, start=6):
        _assign(layer, *_arrays(state, f"backbone.fpn.extra_blocks.p{level}"))


def _load_tower(state: StateDict, tower: Tower, name: str, outputs: list[str]) -> None:
    for index, (conv, norm) in enumerate(zip(tower.convs, tower.norms, strict=True)):
        _assign(conv, *_arrays(state, f"{name}.conv.{3 * index}"))
        norm.set_weights(_arrays(state, f"{name}.conv.{3 * index + 1}"))
    _assign(tower.last, *_arrays(state, *(f"{name}.{output}" for output in outputs)))


def _arrays(state: StateDict, *layers: str) -> list[np.ndarray]:
    """The weight and the bias of `layers`, with their outputs side by side."""
    return [
        np.concatenate([state[f"{layer}.{part}"] for layer in layers])
        for part in ("weight", "bias")
    ]


def _assign(layer: keras.Layer, weight: np.ndarray, bias: np.ndarray) -> None:
    layer.set_weights([weight.transpose(2, 3, 1, 0) if weight.ndim == 4 else weight.T, bias])


ALEXNET_LAYERS = (
    *(f"features.{number}" for number in (0, 3, 6, 8, 10)),
    *(f"classifier.{number}" for number in (1, 4)),
)


ALEXNET_SHA256_START = "7be5be79"
"""As in the name of torchvision's ImageNet file, alexnet-owt-7be5be79.pth."""


def alexnet_prefix(arrays: Mapping[str, np.ndarray]) -> str | None:
    """What a wrapper such as DataParallel put before AlexNet's names; None if it is no AlexNet."""
    first = f"{ALEXNET_LAYERS[0]}.weight"
    found = (key for key in arrays if key.endswith(first) and arrays[key].shape == (64, 3, 11, 11))
    return next((key.removesuffix(first) for key in found), None)


def alexnet_from_torchvision(arrays: Mapping[str, np.ndarray]) -> keras.Model:
    model, prefix = alexnet(), alexnet_prefix(arrays)
    for name, layer in zip(ALEXNET_LAYERS, (x for x in model.layers if x.weights), strict=True):
        for part, weight in zip(("weight", "bias"), layer.weights, strict=True):
            key = f"{prefix}{name}.{part}"
            values = arrays.get(key, np.empty(0))
            values = values.transpose(2, 3, 1, 0) if values.ndim == 4 else values.T
            if values.shape != weight.shape:
                raise UserError(f"The checkpoint's {key} is absent, or not that of an AlexNet.")
            weight.assign(values)
    return model
