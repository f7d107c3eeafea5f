"""What both sides of the benchmark must agree on. It imports nothing of either."""

import os
from pathlib import Path

SOURCES, UNSEEN = ("art_painting", "cartoon", "photo"), "sketch"
AUTHORS_STEPS = 500
"""In a unit, which ends with a validation as in the authors' code."""
MLDG_BATCH, MLDG_ALPHA, MLDG_LR = 12, 1e-4, 2e-5
DETECTION_BATCH, DETECTION_SIZE, DETECTION_STEPS = 4, 256, 2
PREDICTION_BATCH, PREDICTION_SIZE = 4, 512
FEATURE_IMAGES = {"resnet18": 64, "dinov2_small": 32, "siglip_base": 16}
DEFAULT_STEPS = 10
"""Of the default detector, in a unit."""
DEFAULT_TAPS = (2, 5, 8, 11)
"""The blocks that it reads."""
COMPARED_SCORES = 20
EVERY = 100_000
"""More anchors or regions than an image has, so that a loss does not depend on sampling."""
CHECKED_PROPOSALS = 100


KEPT = Path(".venv-peers/kept").absolute()
"""What is slow to make, and serves later runs: compiled code, exports, the released commit."""
CACHE = KEPT / "cache"
"""In place of the user's, since it holds made-up features."""


def data(name: str) -> Path:
    return Path(os.environ["DG_KERAS_DATA"], name)


def pacs_files() -> list[Path]:
    """In an order that mixes the domains."""
    files = sorted(data("pacs").glob("*/*/*.*"))
    return [path for start in range(100) for path in files[start::100]]


def wheat_files() -> list[Path]:
    return sorted(data("wheat_sample/images").iterdir())
