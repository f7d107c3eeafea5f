"""The twin of configs/detection_frozen.yaml's pyramid, head and losses, for one class.

Every shape is fixed, so that `torch.compile` takes all of it.
"""

import math

import torch
from torch import nn
from torch.nn import functional
from torchvision.ops import sigmoid_focal_loss

from benchmarks.speed import sizes

SIDE, WIDTH, CHANNELS = sizes.PREDICTION_SIZE, len(sizes.DEFAULT_TAPS) * 384, 64
STRIDES = (8, 16, 32, 64, 128)
REACHES = (0, 64, 128, 256, 512, math.inf)
COUNTS = [(SIDE // stride) ** 2 for stride in STRIDES]


def tower(outputs: int) -> nn.Sequential:
    layers = []
    for _ in range(2):
        layers += [nn.Conv2d(CHANNELS, CHANNELS, 3, 1, 1), nn.GroupNorm(16, CHANNELS), nn.ReLU()]
    return nn.Sequential(*layers, nn.Conv2d(CHANNELS, outputs, 3, 1, 1))


class Head(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.projection, self.splitter = nn.Linear(WIDTH, CHANNELS), nn.Linear(WIDTH, 4 * CHANNELS)
        self.reducers = nn.ModuleList(nn.Conv2d(CHANNELS, CHANNELS, 3, 2, 1) for _ in range(3))
        self.class_tower, self.box_tower = tower(1), tower(5)
        nn.init.constant_(self.class_tower[-1].bias, -3)  # A fifth of the points are candidates.
        sides = [torch.arange(0.0, SIDE, stride) for stride in STRIDES]
        self.points = torch.cat([torch.cartesian_prod(own, own).flip(1) for own in sides])
        self.strides = torch.tensor(STRIDES).repeat_interleave(torch.tensor(COUNTS))[:, None]

    def forward(self, tokens: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """From `[B, rows, columns, WIDTH]` to each point's class logit, box and centre-ness."""
        cells = self.splitter(tokens).unflatten(3, (2, 2 * CHANNELS)).transpose(2, 3)
        cells = cells.reshape(-1, SIDE // 8, SIDE // 8, CHANNELS)
        levels = [level.permute(0, 3, 1, 2) for level in (cells, self.projection(tokens))]
        for index, reduce in enumerate(self.reducers):
            levels.append(reduce(levels[-1].relu() if index else levels[-1]))
        logits, regression = (
            torch.cat([own(level).permute(0, 2, 3, 1).flatten(1, 2) for level in levels], 1).float()
            for own in (self.class_tower, self.box_tower)
        )
        distances = functional.softplus(regression[..., :4] + 2) * self.strides
        boxes = torch.cat([self.points - distances[..., :2], self.points + distances[..., 2:]], -1)
        return logits[..., 0], boxes, regression[..., 4]

    def losses(self, tokens: torch.Tensor, truth: torch.Tensor) -> dict[str, torch.Tensor]:
        """Each image's. `truth` is `[B, slots, 4]`, with boxes of no area in unused slots."""
        logits, boxes, centreness = self(tokens)
        claims, slots = assigned(truth)
        positive = (claims > 0).float()
        matched = truth.gather(1, slots[..., None].expand(-1, -1, 4))
        matched = torch.where(claims[..., None] > 0, matched, torch.tensor([0.0, 0, 1, 1]))
        before, after = self.points - matched[..., :2], matched[..., 2:] - self.points
        wanted = (before.minimum(after).relu() / before.maximum(after)).prod(-1).sqrt()
        centre = functional.binary_cross_entropy_with_logits(centreness, wanted, reduction="none")
        terms = {
            "classification": sigmoid_focal_loss(logits, positive),
            "box": 2 * (1 - generalised_iou(boxes, matched)) * positive,
            "centreness": centre * positive,
        }
        return {name: term.sum(1) / positive.sum(1).clamp(min=1) for name, term in terms.items()}


def generalised_iou(boxes: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
    """torchvision's indexes by a mask, at which `torch.compile` would stop."""
    low, high = boxes.minimum(others), boxes.maximum(others)
    shared = (low[..., 2:] - high[..., :2]).relu()
    sides = [
        shared,
        high[..., 2:] - low[..., :2],
        *(b[..., 2:] - b[..., :2] for b in (boxes, others)),
    ]
    overlap, hull, one, other = (own[..., 0] * own[..., 1] for own in sides)
    union = one + other - overlap
    return overlap / union - (hull - union) / hull


def assigned(truth: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For each point, the strength of the best box's claim to it, and that box's slot."""
    preference = 1e8 - (truth[..., 2:] - truth[..., :2]).prod(-1)[:, None, None]
    start, end, levels = truth[:, None, :, :2], truth[:, None, :, 2:], []
    for stride, low, high in zip(STRIDES, REACHES, REACHES[1:], strict=False):
        at = torch.arange(0.0, SIDE, stride)[:, None, None]
        near = (at > start) & (at < end) & ((at - (start + end) / 2).abs() < 1.5 * stride)
        along = torch.where(near, torch.maximum(at - start, end - at), math.inf)
        reach = along[:, None, :, :, 0].maximum(along[:, :, None, :, 1])
        levels.append((((reach > low) & (reach < high)) * preference).flatten(1, 2).max(-1))
    claims, slots = zip(*levels, strict=True)
    return torch.cat(claims, 1), torch.cat(slots, 1)
