"""`dg-keras convert`: make our FCOS, Faster R-CNN or AlexNet from torchvision's checkpoint."""

import argparse
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np

from dg_keras import files, outputs
from dg_keras.errors import UserError
from dg_keras.networks.backbones.resnet import ResNet
from dg_keras.networks.backbones.simple_cnns import alexnet
from dg_keras.networks.detection.detector import Detector
from dg_keras.networks.detection.faster_rcnn import FasterRCNN
from dg_keras.networks.detection.fcos import FCOS, Tower

SUPPORTED = "torchvision's fasterrcnn_resnet50_fpn or fcos_resnet50_fpn"
WRAPPERS = ("model", "state_dict", "model_state_dict", "algorithm")
"""The keys under which training scripts keep a state dict."""
FIRST_KEY = "backbone.body.conv1.weight"
RCNN_CLASSES = "roi_heads.box_predictor.cls_score"
COCO_LABELS = 91
ALEXNET_SHA256_START = "7be5be79"  # From the name of torchvision's alexnet-owt-7be5be79.pth.


def convert(source: Path, out: Path, epsilon: float | None) -> str:
    """Write a checkpoint's network to a `.keras` file, and return a sentence that describes it."""
    if out.suffix != ".keras" or out.is_dir():
        raise UserError("--out must name the file to write, ending in .keras.")
    outputs.require_replaceable([out], inputs=[source])
    arrays, digest = read_torch_arrays(source), files.sha256_of(source)
    if _alexnet_prefix(arrays) is not None:
        model = alexnet_from_torchvision(arrays)
        verb = "is" if digest.startswith(ALEXNET_SHA256_START) else "is NOT"
        description = (
            f"AlexNet, for --backbone. By its checksum, {source.name} {verb} torchvision's "
            "ImageNet file."
        )
    else:
        model = detector_from_torchvision(StateDict(arrays), epsilon)
        description = (
            f"{type(model).__name__} on ResNet-{model.backbone.depth}, "
            f"{model.num_classes} classes, BatchNorm epsilon {model.backbone.epsilon:g}."
        )
    try:
        with outputs.claimed([out], inputs=[source], made_from=[digest]), files.atomic(out) as path:
            model.save(path)
    except OSError as error:
        raise UserError(f"Cannot write {out}: {error.strerror or error}") from None
    return description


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


def alexnet_from_torchvision(arrays: Mapping[str, np.ndarray]) -> keras.Model:
    """Make AlexNet, less its class layer, from torchvision's arrays."""
    model, prefix = alexnet(), _alexnet_prefix(arrays)
    names = [f"features.{at}" for at in (0, 3, 6, 8, 10)] + ["classifier.1", "classifier.4"]
    keys = [f"{prefix}{name}.{part}" for name in names for part in ("weight", "bias")]
    for key, weight in zip(keys, model.weights, strict=True):
        values = _transposed(arrays.get(key, np.empty(0)))
        if values.shape != weight.shape:
            raise UserError(f"The checkpoint's {key} is absent, or not that of an AlexNet.")
        weight.assign(values)
    return model


def _alexnet_prefix(arrays: Mapping[str, np.ndarray]) -> str | None:
    """Find what a wrapper put before AlexNet's names. It is None if this is no AlexNet."""
    first = "features.0.weight"
    found = (key for key in arrays if key.endswith(first) and arrays[key].shape == (64, 3, 11, 11))
    return next((key.removesuffix(first) for key in found), None)


class StateDict(dict[str, np.ndarray]):
    """A detector's arrays under torchvision's current names, with a note of those not yet read."""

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
        super().__init__({_current_name(key): array for key, array in own.items()})
        self.has_older_names = self.keys() != own.keys()
        self.unread = set(self)

    def __getitem__(self, key: str) -> np.ndarray:
        if key not in self:
            raise UserError(f"The checkpoint has no {key}, so it is not {SUPPORTED}.")
        self.unread.discard(key)
        return super().__getitem__(key)

    def weight_and_bias(self, *layers: str) -> list[np.ndarray]:
        """Read the weight and bias of one or more layers, with their outputs side by side."""
        parts = ("weight", "bias")
        return [np.concatenate([self[f"{layer}.{part}"] for layer in layers]) for part in parts]

    def load_into(self, layer: keras.Layer, *names: str) -> None:
        """Give a Keras layer the `weight_and_bias` of the PyTorch layers with these names."""
        _assign(layer, *self.weight_and_bias(*names))


def _current_name(key: str) -> str:
    key = re.sub(r"^(backbone\.fpn\.(?:inner|layer)_blocks\.\d+)\.(weight|bias)$", r"\1.0.\2", key)
    return re.sub(r"^(rpn\.head\.conv)\.(weight|bias)$", r"\1.0.0.\2", key)


def detector_from_torchvision(
    state: StateDict, epsilon: float | None = None, **settings: Any
) -> Detector:
    """Make the detector, with its BatchNorm, stem and first stage frozen, as torchvision does.

    FCOS keeps torchvision's labels as its classes. Faster R-CNN's class c is label c + 1.
    """
    is_fcos = "head.regression_head.bbox_ctrness.weight" in state
    if not is_fcos and f"{RCNN_CLASSES}.weight" not in state:
        raise UserError(f"The checkpoint has neither head, so it is not {SUPPORTED}.")
    epsilon = usual_epsilon(state) if epsilon is None else epsilon
    if not 0 <= epsilon < math.inf:
        raise UserError(f"BatchNorm's epsilon must be 0 or more, not {epsilon}.")
    for key in state:
        if key.endswith("running_var") and not np.all(state[key] + epsilon > 0):
            raise UserError(f"With epsilon {epsilon}, {key} has a variance that is not above 0.")
    depth = 50 if "backbone.body.layer1.0.conv3.weight" in state else 18
    backbone = ResNet(depth, frozen_stages=2, norm="frozen", epsilon=epsilon)
    try:
        backbone.load_torch(state, "backbone.body.")
        make = _fcos if is_fcos else _faster_rcnn
        detector = make(state, backbone, settings)
        _load_pyramid(state, detector.pyramid)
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
    """Guess BatchNorm's ε, which no file holds. The published COCO Faster R-CNN used 0."""
    key = f"{RCNN_CLASSES}.bias"
    is_coco = state.has_older_names and key in state and len(state[key]) == COCO_LABELS
    return 0.0 if is_coco else 1e-5


def _fcos(state: StateDict, backbone: ResNet, settings: dict[str, Any]) -> Detector:
    classes, regression = "head.classification_head", "head.regression_head"
    num_classes, channels = state[f"{classes}.cls_logits.weight"].shape[:2]
    convs = sum(key.startswith(f"{classes}.conv.") for key in state) // 4
    detector = FCOS(backbone, num_classes, pyramid_channels=channels, head_convs=convs, **settings)
    _load_tower(state, detector.class_tower, classes, ["cls_logits"])
    _load_tower(state, detector.box_tower, regression, ["bbox_reg", "bbox_ctrness"])
    return detector


def _faster_rcnn(state: StateDict, backbone: ResNet, settings: dict[str, Any]) -> Detector:
    labels, width = state[f"{RCNN_CLASSES}.weight"].shape
    channels = len(state["rpn.head.conv.0.0.bias"])
    detector = FasterRCNN(
        backbone, labels - 1, pyramid_channels=channels, head_width=width, **settings
    )
    proposals = detector.proposal_head
    state.load_into(proposals.hidden, "rpn.head.conv.0.0")
    # Ours has one output layer, with each anchor's logit just before its four codes.
    shapes = proposals.shapes
    order = np.column_stack([np.arange(shapes), np.arange(shapes, 5 * shapes).reshape(-1, 4)])
    weight, bias = state.weight_and_bias("rpn.head.cls_logits", "rpn.head.bbox_pred")
    if len(bias) != order.size:
        raise ValueError(f"it has {len(bias) // 5} anchors at each position, not {shapes}.")
    _assign(proposals.last, weight[order.ravel()], bias[order.ravel()])

    head, bins = detector.region_head, detector.region_bins
    weight, bias = state.weight_and_bias("roi_heads.box_head.fc6")
    channels_last = weight.reshape(width, channels, bins, bins).transpose(0, 2, 3, 1)
    _assign(head.first, channels_last.reshape(width, -1), bias)
    state.load_into(head.second, "roi_heads.box_head.fc7")
    state.load_into(head.classes, RCNN_CLASSES)
    weight, bias = state.weight_and_bias("roi_heads.box_predictor.bbox_pred")
    _assign(head.codes, weight[4:], bias[4:])  # The background's box is never used.
    return detector


def _load_pyramid(state: StateDict, pyramid: keras.Layer) -> None:
    for index, layer in enumerate(pyramid.laterals):
        state.load_into(layer, f"backbone.fpn.inner_blocks.{index}.0")
    for index, layer in enumerate(pyramid.smoothers):
        state.load_into(layer, f"backbone.fpn.layer_blocks.{index}.0")
    for level, layer in enumerate(pyramid.extras, start=6):
        state.load_into(layer, f"backbone.fpn.extra_blocks.p{level}")


def _load_tower(state: StateDict, tower: Tower, name: str, last_layers: list[str]) -> None:
    for index, (conv, norm) in enumerate(zip(tower.convs, tower.norms, strict=True)):
        state.load_into(conv, f"{name}.conv.{3 * index}")
        state.load_into(norm, f"{name}.conv.{3 * index + 1}")
    state.load_into(tower.last, *(f"{name}.{last}" for last in last_layers))


def _assign(layer: keras.Layer, weight: np.ndarray, bias: np.ndarray) -> None:
    layer.set_weights([_transposed(weight), bias])


def _transposed(weight: np.ndarray) -> np.ndarray:
    return weight.transpose(2, 3, 1, 0) if weight.ndim == 4 else weight.T
