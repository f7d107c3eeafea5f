"""`dg-keras convert`: a torchvision checkpoint becomes a .keras file to start training from."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from dg_keras import files, outputs
from dg_keras.errors import UserError


def convert(
    source: Path, out: Path, epsilon: float | None, before_model: Callable[[], None]
) -> str:
    """Write the checkpoint's network to `out`, and return a sentence that describes it."""
    if out.suffix != ".keras" or out.is_dir():
        raise UserError("--out must name the file to write, ending in .keras.")
    outputs.require_replaceable([out], inputs=[source])
    before_model()
    from dg_keras.networks.torch_checkpoints import read_torch_arrays

    arrays = read_torch_arrays(source)
    try:
        with outputs.claimed([out], inputs=[source], made_from=[files.sha256_of(source)]):
            model, description = _converted(arrays, source, epsilon)
            with files.atomic(out) as path:
                model.save(path)
    except OSError as error:
        raise UserError(f"Cannot write {out}: {error.strerror or error}") from None
    return description


def _converted(arrays: dict[str, Any], source: Path, epsilon: float | None) -> tuple[Any, str]:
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
