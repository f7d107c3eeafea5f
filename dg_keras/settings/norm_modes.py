"""Which `norm` a run has, where its BatchNorm layers are not those of a built-in backbone."""

import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any


def has_kerascv_backbone(values: Mapping[str, Any], run: Path | None = None) -> bool:
    """Whether a config's detector rests on one of KerasCV's backbones, as its model file tells.

    `run` is the folder of a run with this config, whose model may outlast the file it began from.
    """
    if values.get("detector") not in ("retinanet", "yolov8"):
        return False
    models = [Path(folder, "model.keras") for folder in (run, values.get("init_from")) if folder]
    for file in filter(None, (*models, values.get("detector_weights"))):
        with (
            suppress(OSError, KeyError, zipfile.BadZipFile),
            zipfile.ZipFile(Path(file).expanduser()) as model,
        ):
            return b"dg_keras>PyramidBackbone" not in model.read("config.json")
    return values["detector"] == "yolov8"


def norm_as_trained(values: Mapping[str, Any], run: Path) -> str:
    """The `norm` that describes a run whose config records no `asked_norm`.

    Such a run ignored the setting on KerasCV's backbones, and wholly froze the BatchNorm layers
    of a `.keras` backbone for `fixed_statistics`.
    """
    if has_kerascv_backbone(values, run):
        return "batch"
    tunes_own_file = (
        str(values.get("backbone")).endswith(".keras") and values.get("freeze") != "all"
    )
    return "frozen" if tunes_own_file and values["norm"] == "fixed_statistics" else values["norm"]
