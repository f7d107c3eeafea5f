"""The types and constants that the data pipeline, networks and algorithms share."""

from typing import Any, TypeAlias

Tensor: TypeAlias = Any
Batch: TypeAlias = dict[str, Any]
"""A dict of `inputs`, `labels` and `domains`. An algorithm adds `seeds`, one per example."""

IMAGENET_MEAN = (123.675, 116.28, 103.53)
"""The colour that backbones normalise to zero, with which a detector's canvas is padded."""
