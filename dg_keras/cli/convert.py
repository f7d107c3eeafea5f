"""Convert a torchvision checkpoint into a .keras file to start training from.

    dg-keras convert CHECKPOINT --out FILE.keras

Reads fasterrcnn_resnet50_fpn and fcos_resnet50_fpn, under today's key names or the older ones,
and alexnet.
Needs PyTorch, which the `convert` extra installs.
"""

from pathlib import Path
from typing import Any

from absl import flags as absl_flags

from dg_keras import files, outputs
from dg_keras.cli import common
from dg_keras.errors import UserError


def define(flags: absl_flags.FlagValues) -> None:
    absl_flags.DEFINE_string(
        "checkpoint", None, "The PyTorch file, if not given as an argument.", flag_values=flags
    )
    absl_flags.DEFINE_string("out", None, "The .keras file to write.", flag_values=flags)
    absl_flags.DEFINE_float(
        "epsilon",
        None,
        "BatchNorm's epsilon. By default 0 for the published COCO Faster R-CNN, otherwise 1e-5.",
        flag_values=flags,
    )


def run(flags: absl_flags.FlagValues, arguments: list[str]) -> int:
    checkpoints = [*arguments, *([flags.checkpoint] if flags.checkpoint else [])]
    if len(checkpoints) != 1:
        raise UserError("Name one checkpoint: dg-keras convert CHECKPOINT --out FILE.keras")
    out = Path(flags.out or "").expanduser()
    if out.suffix != ".keras" or out.is_dir():
        raise UserError("--out must name the file to write, ending in .keras.")

    from dg_keras.networks.torch_checkpoints import read_torch_arrays

    source = Path(checkpoints[0]).expanduser()
    outputs.require_replaceable([out], inputs=[source])
    arrays = read_torch_arrays(source)
    try:
        with outputs.claimed([out], inputs=[source], made_from=[files.sha256_of(source)]):
            model, description = _converted(arrays, source, flags.epsilon)
            with files.atomic(out) as path:
                model.save(path)
    except OSError as error:
        raise UserError(f"Cannot write {out}: {error.strerror or error}") from None
    print(f"Wrote {out}: {description}")
    return 0


def _converted(arrays: dict[str, Any], source: Path, epsilon: float | None) -> tuple[Any, str]:
    common.import_tensorflow()
    from dg_keras.networks.torch_checkpoints import (
        ALEXNET_SHA256_START,
        StateDict,
        alexnet_from_torchvision,
        alexnet_prefix,
        detector_from_torchvision,
    )

    if alexnet_prefix(arrays) is not None:
        published = files.sha256_of(source).startswith(ALEXNET_SHA256_START)
        origin = "is" if published else "is NOT"
        return alexnet_from_torchvision(arrays), (
            f"AlexNet, for --backbone. By its checksum, {source.name} {origin} torchvision's "
            "ImageNet file."
        )
    detector = detector_from_torchvision(StateDict(arrays), epsilon)
    return detector, (
        f"{type(detector).__name__} on ResNet-{detector.backbone.depth}, "
        f"{detector.num_classes} classes, BatchNorm epsilon {detector.backbone.epsilon:g}."
    )
