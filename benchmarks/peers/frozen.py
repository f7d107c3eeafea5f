"""The default detector's twin: from photos to counts, and training on cached maps."""

import csv
import itertools
import random
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision.ops import nms

from benchmarks.peers import common
from benchmarks.peers.frozen_head import COUNTS, SIDE, WIDTH, Head
from benchmarks.speed import sizes

TAPS, GRID = sizes.DEFAULT_TAPS, SIDE // 16
CANDIDATES, MIN_SCORE, MAX_IOU, MOST = 1000, 0.2, 0.4, 300


class Detector(torch.nn.Module):
    def __init__(self) -> None:
        from transformers import Dinov2Model

        super().__init__()
        self.head, self.dinov2 = Head(), Dinov2Model.from_pretrained("facebook/dinov2-small")
        common.fix_positions(self.dinov2, 14 * GRID)

    def forward(self, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        tokens, taps = self.dinov2.embeddings(common.normalised(pixels)), []
        for number, block in enumerate(self.dinov2.encoder.layer[: max(TAPS)], start=1):
            tokens = block(tokens)
            taps += [self.dinov2.layernorm(tokens[:, 1:])] if number in TAPS else []
        logits, boxes, centreness = self.head(torch.cat(taps, -1).reshape(-1, GRID, GRID, WIDTH))
        return (logits.sigmoid() * centreness.sigmoid()).sqrt()[0], boxes[0].clamp(0, SIDE)


def kept_scores(scores: torch.Tensor, boxes: torch.Tensor) -> torch.Tensor:
    levels = zip(scores.split(COUNTS), torch.arange(len(scores)).split(COUNTS), strict=True)
    best = torch.cat([at[own.topk(min(CANDIDATES, len(own))).indices] for own, at in levels])
    best = best[scores[best] > MIN_SCORE]
    return scores[best[nms(boxes[best], scores[best], MAX_IOU)[:MOST]]]


def predict(precision: str, folder: Path) -> Iterator[list[int]]:
    model = Detector().eval().to(memory_format=torch.channels_last)
    common.save_weights(model.head, folder)
    files = itertools.cycle(sizes.wheat_files())

    def photo() -> torch.Tensor:
        image = common.opened(next(files)).resize((SIDE, SIDE), Image.Resampling.BILINEAR)
        image = image.resize((14 * GRID, 14 * GRID), Image.Resampling.BICUBIC)
        return torch.from_numpy(np.asarray(image, np.float32))[None]

    ways = common.predictors(model, photo(), "default_detector", precision)
    step = common.fastest({rival: common.fed(make, photo) for rival, make in ways.items()}, folder)
    files = itertools.cycle(sizes.wheat_files())
    np.savez(folder / "case.npz", scores=kept_scores(*step())[: sizes.COMPARED_SCORES].numpy())
    while True:
        yield [int((kept_scores(*step()) > 0.5).sum()) for _ in range(sizes.PREDICTION_BATCH)]


def wheat_boxes() -> torch.Tensor:
    """Of each photo, at half its size and padded to one length."""
    with sizes.data("wheat_sample/annotations.csv").open(encoding="utf-8") as manifest:
        texts = [row["BoxesString"].replace("no_box", "") for row in csv.DictReader(manifest)]
    rows = [np.array(text.replace(";", " ").split(), np.float32).reshape(-1, 4) for text in texts]
    return torch.nn.utils.rnn.pad_sequence([torch.from_numpy(own) / 2 for own in rows], True)


def train(precision: str, folder: Path) -> Iterator[Any]:
    """The time of a step does not depend on the maps' values."""
    head, truth = Head().to(memory_format=torch.channels_last), wheat_boxes()
    maps = torch.randn(2 * len(truth), GRID, GRID, WIDTH).half()
    for number, view in enumerate(maps):
        np.save(folder / f"{number}.npy", view.numpy())
    common.save_weights(head, folder)
    terms = {name: term.detach() for name, term in head.losses(maps[:2].float(), truth[:2]).items()}
    np.savez(folder / "case.npz", maps=maps[:2], boxes=truth[:2], **terms)
    optimizer = torch.optim.AdamW(head.parameters(), 0.002, weight_decay=0.05, fused=True)
    kind = torch.bfloat16 if precision == "bf16" else torch.float32

    def loss(tokens: torch.Tensor, boxes: torch.Tensor) -> torch.Tensor:
        return sum(head.losses(tokens.to(kind), boxes).values()).mean()

    def step(loss: Callable[..., torch.Tensor]) -> None:
        chosen = random.sample(range(len(maps)), sizes.DETECTION_BATCH)
        tokens = np.stack([np.load(folder / f"{number}.npy", "r") for number in chosen])
        with common.autocast(precision == "bf16"):
            value = loss(torch.from_numpy(tokens), truth[[number // 2 for number in chosen]])
        optimizer.zero_grad()
        value.backward()
        torch.nn.utils.clip_grad_norm_(head.parameters(), 10, foreach=True)
        optimizer.step()

    losses = {common.EAGER: loss, common.COMPILED: torch.compile(loss, fullgraph=True)}
    rivals = {name: partial(partial, step, function) for name, function in losses.items()}
    chosen = common.fastest(rivals, folder)
    while True:
        yield [chosen() for _ in range(sizes.DEFAULT_STEPS)]


if __name__ == "__main__":
    common.serve(lambda verb, *rest: {"predict": predict, "train": train}[verb](*rest))
