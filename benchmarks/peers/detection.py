"""torchvision's FCOS and Faster R-CNN on ResNet-18, with their own sizes, channels last."""

import csv
import itertools
import json
import random
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
import torchvision
from PIL import Image, ImageOps
from torchvision.models import detection
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

from benchmarks import detection_parity_case as parity
from benchmarks.peers import common
from benchmarks.speed import sizes

Target = dict[str, torch.Tensor]


def detector(name: str, size: int, **settings: Any) -> torch.nn.Module:
    """BatchNorm2d in eval mode stands in for FrozenBatchNorm2d, which is slower."""
    layers = (2, 3, 4) if name == "fcos" else (1, 2, 3, 4)
    backbone = BackboneWithFPN(
        torchvision.models.resnet18(),
        {f"layer{layer}": str(index) for index, layer in enumerate(layers)},
        [32 << layer for layer in layers],
        256,
        LastLevelP6P7(256, 256) if name == "fcos" else None,
    )
    for key, weight in backbone.body.named_parameters():
        weight.requires_grad_(weight.ndim == 4 and key.startswith(("layer2", "layer3", "layer4")))
    kind, labels = (detection.FCOS, 1) if name == "fcos" else (detection.FasterRCNN, 2)
    model = kind(backbone, labels, min_size=size, max_size=size, **settings)
    return model.to(memory_format=torch.channels_last)


def target(name: str, boxes: np.ndarray) -> Target:
    labels = torch.full((len(boxes),), int(name != "fcos"))
    return {"boxes": torch.tensor(boxes, dtype=torch.float32), "labels": labels}


def as_tensor(image: Any) -> torch.Tensor:
    return torch.tensor(np.asarray(image)).permute(2, 0, 1) / 255


@torch.no_grad()
def leave_case(name: str, folder: Path) -> dict[str, torch.Tensor]:
    """Losses and detections of one image. The result is the random weights that gave them."""
    unsampled = {
        "rpn_batch_size_per_image": sizes.EVERY,
        "box_batch_size_per_image": sizes.EVERY,
        "rpn_post_nms_top_n_train": sizes.CHECKED_PROPOSALS,
    }
    model = detector(name, sizes.DETECTION_SIZE, **({} if name == "fcos" else unsampled))
    parity.randomise(model, torch.from_numpy)
    if name != "fcos":
        # Most regions must be background. Otherwise we count hundreds, and the peer stops at 100.
        model.roi_heads.box_predictor.cls_score.bias[0] += 5
    batch = parity.random_batch(sizes.DETECTION_SIZE, [12], 1)
    images = [as_tensor(batch["inputs"][0])]
    model.train().backbone.eval()
    losses = model(images, [target(name, batch["labels"]["boxes"][0, :12])])
    case = parity.peer_result(losses, model.eval()(images)[0], first_label=int(name != "fcos"))
    (folder / "case.json").write_text(json.dumps([case]))
    common.save_weights(model, folder)
    return model.state_dict()


def training_example(name: str, row: dict[str, str]) -> tuple[torch.Tensor, Target]:
    size, image = sizes.DETECTION_SIZE, common.opened(sizes.data("peopleart") / row["image_name"])
    text = row["BoxesString"].replace("no_box", "").replace(";", " ")
    boxes = np.array(text.split(), float).reshape(-1, 4) * size / max(image.size)
    image = ImageOps.contain(image, (size, size), Image.Resampling.BILINEAR)
    if random.random() < 0.5:
        image, boxes[:, [2, 0]] = ImageOps.mirror(image), image.width - boxes[:, [0, 2]]
    canvas = image.crop((0, 0, size, size))
    return as_tensor(canvas), target(name, boxes[(boxes[:, 2:] > boxes[:, :2]).all(axis=1)])


def train(name: str, precision: str, folder: Path) -> Iterator[None]:
    leave_case(name, folder)
    model = detector(name, sizes.DETECTION_SIZE)
    imagenet = timm.create_model(common.RESNET18, pretrained=True, num_classes=0)
    model.backbone.body.load_state_dict(imagenet.state_dict())
    model.train().backbone.eval()
    optimizer = torch.optim.Adam(
        [w for w in model.parameters() if w.requires_grad], 1e-4, fused=True
    )
    with sizes.data("peopleart/manifest.csv").open(encoding="utf-8") as manifest:
        rows = [row for row in csv.DictReader(manifest) if row["split"] == "train"]

    def step(backbone: torch.nn.Module) -> None:
        model.backbone, chosen = backbone, random.sample(rows, sizes.DETECTION_BATCH)
        images, targets = zip(*(training_example(name, row) for row in chosen), strict=True)
        with common.autocast(precision == "bf16"):
            loss = sum(model(list(images), list(targets)).values())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    # The rest of torchvision's detectors branches on each image's boxes.
    backbones = {common.EAGER: model.backbone, common.COMPILED: torch.compile(model.backbone)}
    rivals = {rival: partial(partial, step, backbone) for rival, backbone in backbones.items()}
    chosen = common.fastest(rivals, folder)
    while True:
        yield [chosen() for _ in range(sizes.DETECTION_STEPS)]


class OnTensors(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(part for found in self.model(list(images)) for part in found.values())


def predict(name: str, precision: str, folder: Path) -> Iterator[Any]:
    model = detector(name, sizes.PREDICTION_SIZE).eval()
    model.load_state_dict(leave_case(name, folder))
    files = itertools.cycle(sizes.wheat_files())

    def photo() -> torch.Tensor:
        return as_tensor(common.opened(next(files)))[None]

    ways = common.predictors(OnTensors(model).eval(), photo(), name, precision)
    step = common.fastest({rival: common.fed(make, photo) for rival, make in ways.items()}, folder)
    while True:
        yield [step() for _ in range(sizes.PREDICTION_BATCH)]


def units(work: str, precision: str, folder: Path) -> Iterator[Any]:
    verb, _, name = work.partition("_")
    return {"train": train, "predict": predict}[verb](name, precision, folder)


if __name__ == "__main__":
    common.serve(units)
