"""Compare our FCOS and Faster R-CNN with torchvision's, through `dg-keras convert`.

    python -m benchmarks.detection_parity          # ResNet-50; fails past the tolerance
    python -m benchmarks.detection_parity --pin    # rewrite the tests' reference values

Needs torch and torchvision beside dg_keras. Both sides get the same random weights, BatchNorm
statistics and images, and sample anchors and regions by the same random numbers.
"""

import argparse
import json
import re
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision
from torchvision.models import detection
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

from benchmarks.detection_parity_case import (
    differences,
    peer_result,
    random_batch,
    randomise,
    results_of,
)
from dg_keras import randomness
from dg_keras.networks.detection.catalogue import load_detector
from dg_keras.networks.torch_checkpoints import convert

TOLERANCE = 1e-3
REFERENCE = Path(__file__).parents[1] / "tests/networks/detection/torchvision_reference.json"
SMALL_SETTINGS = {
    "fcos": {"max_detections": 12},
    "faster_rcnn": {"max_detections": 12, "train_proposals": 60, "sampled_regions": 32},
}
FIRST_LABEL = {"fcos": 0, "faster_rcnn": 1}


def full_peer(name: str, size: int) -> torch.nn.Module:
    make = detection.fcos_resnet50_fpn if name == "fcos" else detection.fasterrcnn_resnet50_fpn
    return make(weights=None, weights_backbone=None, min_size=size, max_size=size)


def small_peer(name: str, size: int) -> torch.nn.Module:
    """The same architectures on ResNet-18 with 64 channels, quick enough for a test."""
    layers = (2, 3, 4) if name == "fcos" else (1, 2, 3, 4)
    backbone = BackboneWithFPN(
        torchvision.models.resnet18(),
        return_layers={f"layer{layer}": str(index) for index, layer in enumerate(layers)},
        in_channels_list=[32 << layer for layer in layers],
        out_channels=64,
        extra_blocks=LastLevelP6P7(64, 64) if name == "fcos" else None,
    )
    canvas = {"min_size": size, "max_size": size}
    settings = SMALL_SETTINGS[name]
    kept = settings["max_detections"]
    if name == "fcos":
        return detection.FCOS(backbone, 3, detections_per_img=kept, **canvas)
    return detection.FasterRCNN(
        backbone,
        box_head=TwoMLPHead(64 * 49, 32),
        box_predictor=FastRCNNPredictor(32, 4),
        box_detections_per_img=kept,
        rpn_post_nms_top_n_train=settings["train_proposals"],
        box_batch_size_per_image=settings["sampled_regions"],
        **canvas,
    )


@dataclass
class SharedSampler:
    """Stands in for torchvision's sampler: the same quotas, filled by our random numbers."""

    batch_size_per_image: int
    positive_fraction: float
    seed: np.ndarray
    stream: str

    @classmethod
    def install(cls, stage: torch.nn.Module, seed: np.ndarray, stream: str) -> None:
        own = stage.fg_bg_sampler
        stage.fg_bg_sampler = cls(own.batch_size_per_image, own.positive_fraction, seed, stream)

    def __call__(self, labels_per_image: list[torch.Tensor]) -> tuple[list[torch.Tensor], ...]:
        labels, size = labels_per_image[0].numpy(), self.batch_size_per_image
        draws = randomness.uniform(self.seed, len(labels), self.stream)[0]
        order = np.argsort(-draws, kind="stable")
        positives = order[labels[order] >= 1][: int(size * self.positive_fraction)]
        negatives = order[labels[order] == 0][: size - len(positives)]
        everyone = np.arange(len(labels))
        return tuple([torch.from_numpy(np.isin(everyone, part))] for part in (positives, negatives))


def in_order_of(ours: np.ndarray) -> Callable[..., Any]:
    """A hook that sorts torchvision's own proposals as ours are sorted.

    Rounding swaps a few whose scores are nearly equal, and they would swap random numbers too.
    """

    def reorder(_module: Any, _inputs: Any, outputs: Any) -> Any:
        (boxes,), losses = outputs
        places = np.abs(boxes.numpy()[:, None] - ours).max(axis=-1).argmin(axis=1)
        return [boxes[np.argsort(places, kind="stable")]], losses

    return reorder


@torch.no_grad()
def peer_results(
    name: str, peer: torch.nn.Module, batch: dict[str, Any], our_proposals: Any = None
) -> list[dict[str, Any]]:
    """One image at a time, which makes torchvision's losses per-image ones."""
    results = []
    for index, pixels in enumerate(batch["inputs"]):
        image = torch.from_numpy(pixels).permute(2, 0, 1) / 255
        boxes, classes, mask = (batch["labels"][key][index] for key in ("boxes", "classes", "mask"))
        target = {
            "boxes": torch.from_numpy(boxes[mask]),
            "labels": torch.from_numpy(classes[mask]).long() + FIRST_LABEL[name],
        }
        if name == "faster_rcnn":
            seed = batch["seeds"][index : index + 1]
            SharedSampler.install(peer.rpn, seed, "anchors")
            SharedSampler.install(peer.roi_heads, seed, "regions")
        peer.train().backbone.eval()
        with ExitStack() as hooks:
            if our_proposals is not None:
                reorder = in_order_of(our_proposals.boxes[index].numpy())
                hooks.enter_context(peer.rpn.register_forward_hook(reorder))
            losses = peer([image], [target])
        results.append(peer_result(losses, peer.eval()([image])[0], FIRST_LABEL[name]))
    return results


def converted(peer: torch.nn.Module, older_names: bool, folder: Path) -> Any:
    state = peer.state_dict()
    if older_names:
        added = re.compile(r"(?<=_blocks\.\d)\.0|(?<=^rpn\.head\.conv)\.0\.0")
        state = {added.sub("", key): value for key, value in state.items()}
    torch.save(state, folder / "peer.pth")
    convert(folder / "peer.pth", folder / "ours.keras", epsilon=None)
    return load_detector(folder / "ours.keras", max_detections=100)


def compare(size: int) -> bool:
    agreed = True
    for name in FIRST_LABEL:
        peer = full_peer(name, size)
        randomise(peer, torch.from_numpy)
        batch = random_batch(size, box_counts=(12, 0, 200), num_classes=90)
        for older_names in (False, True):
            if older_names and name == "faster_rcnn":
                for norm in peer.modules():
                    if isinstance(norm, torch.nn.BatchNorm2d):
                        norm.eps = 1e-30  # The published COCO file's 0, which BatchNorm2d refuses.
            with tempfile.TemporaryDirectory() as folder:
                detector = converted(peer, older_names, Path(folder))
            ours = results_of(detector, batch)
            proposals = detector.proposals(batch["inputs"]) if name == "faster_rcnn" else None
            gaps = differences(ours, peer_results(name, peer, batch, proposals))
            found = sum(len(image["scores"]) for image in ours)
            summary = ", ".join(f"{key} {gap:.1e}" for key, gap in gaps.items())
            print(
                f"{name}, {'older' if older_names else 'current'} names, {found} found: {summary}"
            )
            agreed &= all(gap <= TOLERANCE for gap in gaps.values())
    return agreed


def pin() -> None:
    case: dict[str, Any] = {"size": 160, "box_counts": [6, 0, 200], "num_classes": 3}
    header = {"torchvision": torchvision.__version__, "batch": case, "settings": SMALL_SETTINGS}
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in header.items()]
    for name in FIRST_LABEL:
        peer = small_peer(name, case["size"])
        entry = {
            "shapes": randomise(peer, torch.from_numpy),
            "images": peer_results(name, peer, random_batch(**case)),
        }
        lines.append(f'"{name}": {json.dumps(entry)}')
    REFERENCE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pin", action="store_true", help="rewrite the tests' reference values")
    parser.add_argument("--size", type=int, default=320, help="the canvas's side in pixels")
    options = parser.parse_args()
    if options.pin:
        pin()
        return 0
    return 0 if compare(options.size) else 1


if __name__ == "__main__":
    sys.exit(main())
