"""What is known of a backbone before it is made, and how to make it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import keras
import numpy as np

from dg_keras.errors import UserError
from dg_keras.files import sha256_of
from dg_keras.networks.backbones.backbone import IMAGENET, Freeze, Normalisation
from dg_keras.networks.backbones.transformer import TOKEN_STRIDE, usual_taps
from dg_keras.networks.stored_statistics import NormMode


class Weights(Protocol):
    @property
    def sha256(self) -> str: ...

    def arrays(self) -> dict[str, np.ndarray]: ...


class TextEmbeddings(NamedTuple):
    """For an image's features scaled to length 1, a text's logit is scale·(vector·them) + bias."""

    vectors: np.ndarray
    """A row of length 1 for each text."""
    scale: float
    bias: float


@dataclass(frozen=True)
class BackboneSpec:
    """Making or reading a spec builds no layer. Only a hub model's downloads anything."""

    make: Callable[..., keras.Layer]
    """From an image size, the stages to freeze and a mode for BatchNorm, to the layer.

    It takes `tapped_blocks` and `lora` by name, if the spec declares them.
    """
    stages: int | None
    """How many can be frozen; None if only the model's own file tells."""
    pyramid: tuple[int, ...] | None = None
    """The strides of the layer's `feature_maps`; None if no detector can take it."""
    tapped_blocks: tuple[int, ...] = ()
    """For a plain transformer, the blocks whose tokens are those maps, unless others are chosen."""
    takes_lora: bool = False
    takes_engine: bool = False
    """Whether an `Engine` can compute the layer's frozen stages."""
    normalisation: Normalisation | None = IMAGENET
    """What the layer itself does to pixels first; None if only the model's own file tells."""
    weights: Weights | None = None
    """Pretrained weights, which the layer's `load_torch` takes."""
    how_to_pretrain: str | None = None
    """For a family whose pretrained weights cannot be downloaded, what its user must do."""
    file: Path | None = None
    """A user's own `.keras` file."""
    pinned_name: str | None = None
    """For a hub model, its name with the commit; for a folder, its absolute path."""
    folder_files: tuple[Path, ...] = ()
    """For a folder, those of its files that make the backbone."""
    embed_texts: Callable[[Sequence[str]], TextEmbeddings] | None = None
    """For a family with a text tower, which each call loads."""
    unfaithful: Callable[[int], str | None] | None = None
    """From an image size, to why the weights would not give their maker's features there."""

    @property
    def checksum(self) -> str | None:
        """The SHA-256 of the weights' file, or of a hub model's files; None if there is none."""
        if self.file:
            return sha256_of(self.file)
        return self.weights.sha256 if self.weights else None

    def require_faithful(self, image_size: int, pretrained: bool = True) -> None:
        """Refuse pretrained weights that would load, but give other features than they should."""
        if pretrained and self.unfaithful and (reason := self.unfaithful(image_size)):
            raise UserError(f"{self.pinned_name} would give wrong features: {reason}")

    def create(
        self,
        image_size: int,
        *,
        freeze: Freeze = "none",
        norm: NormMode = "batch",
        pretrained: bool = True,
        for_detector: bool = False,
        tapped_blocks: Sequence[int] = (),
        lora: int = 0,
        checked: bool = True,
    ) -> keras.Layer:
        """A layer from RGB images with values 0-255 to a vector of features each.

        With `for_detector`, it has the `feature_maps` that `pyramid` declares. A run's is not
        `checked` by `require_faithful` here, since a stored run keeps the features that it had.
        """
        if checked:
            self.require_faithful(image_size, pretrained)
        options: dict[str, Any] = {}
        if for_detector and self.tapped_blocks:
            options["tapped_blocks"] = tapped_blocks or self.tapped_blocks
        elif tapped_blocks:
            raise UserError(
                "tapped_blocks is for a detector on a plain transformer, such as dinov2_small."
            )
        if lora:
            if not self.takes_lora:
                raise UserError("lora is for a transformer backbone, such as dinov2_small.")
            options["lora"] = lora
        if pretrained and self.how_to_pretrain:
            raise UserError(self.how_to_pretrain)
        backbone = self.make(image_size, freeze, norm, **options)
        if freeze == "all" and backbone.trainable_weights:
            backbone.trainable = False  # A transformer's last norm is in no stage.
        if pretrained and self.weights:
            backbone.load_torch(self.weights.arrays())
        return backbone


def of_transformer(depth: int) -> dict[str, Any]:
    """What the spec of any plain transformer with this many blocks declares."""
    taps = usual_taps(depth)
    pyramid = (TOKEN_STRIDE,) * len(taps)
    return {"stages": 1 + depth, "pyramid": pyramid, "tapped_blocks": taps, "takes_lora": True}
