"""What is known of a backbone before it is made, and how to make it."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import keras
import numpy as np

from dg_keras.errors import UserError, unknown
from dg_keras.files import sha256_of
from dg_keras.networks.backbones import hub_families, siglip, simple_cnns
from dg_keras.networks.backbones.backbone import (
    CONVOLUTIONAL_PYRAMID,
    IMAGENET,
    Freeze,
    Normalisation,
    freeze_leading,
)
from dg_keras.networks.backbones.dinov2 import DINOv2
from dg_keras.networks.backbones.hub_files import (
    CONFIG,
    PREPROCESSOR,
    SCHEME,
    HubCheckpoint,
    HubWeights,
)
from dg_keras.networks.backbones.hub_layers import HubTransformer, Swin, TimmNetwork
from dg_keras.networks.backbones.resnet import ResNet
from dg_keras.networks.backbones.siglip import TextEmbeddings
from dg_keras.networks.backbones.simple_cnns import SmallCNN
from dg_keras.networks.backbones.transformer import TOKEN_STRIDE, usual_taps
from dg_keras.networks.layer_hooks import NormMode, StoredStatistics, learning_norms
from dg_keras.networks.network import load_keras_file


class Weights(Protocol):
    @property
    def sha256(self) -> str: ...

    def arrays(self) -> dict[str, np.ndarray]: ...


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


# SEAM A user's `.keras` file as a backbone.


def _opened(path: Path, image_size: int, freeze: Freeze, norm: NormMode) -> keras.Layer:
    model = load_keras_file(path)
    try:
        output = model(keras.Input((image_size, image_size, 3)))
    except ValueError as error:
        raise UserError(
            f"{path} does not take {image_size}×{image_size} RGB images; set --image_size. {error}"
        ) from None
    if len(getattr(output, "shape", ())) not in (2, 4):
        raise UserError(f"{path} must give one feature vector or one feature map per image.")
    freeze_leading([layer for layer in model.layers if layer.weights], freeze)
    if norm == "frozen":
        for layer in learning_norms(model):
            layer.trainable = False
    if len(output.shape) == 4:
        model = keras.Sequential([model, keras.layers.GlobalAveragePooling2D()])
    if norm == "fixed_statistics" and learning_norms(model):
        return StoredStatistics(model, norm)
    return model


def users_model_spec(path: Path) -> BackboneSpec:
    """Its stages are its layers that have weights."""
    return BackboneSpec(partial(_opened, path), stages=None, normalisation=None, file=path)


# SEAM The spec of a model on the Hub or in a folder.


def checkpoint_spec(name: str) -> BackboneSpec:
    """It reads the configs; the weights wait until they or their checksum are asked for."""
    source = HubCheckpoint.named(name)
    config = source.json(CONFIG)
    try:
        architecture = hub_families.architecture_of(config, name)
        if "model_type" in config:
            normalisation = hub_families.processor_normalisation(source.json(PREPROCESSOR))
        else:
            normalisation = hub_families.timm_normalisation(config)
        spec = _untrained(architecture, normalisation)
    except KeyError as error:
        raise UserError(f"The configs of {name} do not give its {error}.") from None
    if architecture["family"] == "siglip":
        tower = config.get("text_config", {})
        spec = replace(
            spec,
            embed_texts=lambda texts: siglip.embedded(
                texts, tower, source.file(siglip.VOCABULARY), source.arrays()
            ),
        )
    files = tuple(source.files) if source.folder else ()
    unfaithful = partial(hub_families.unfaithful, architecture)
    return replace(
        spec, weights=source, pinned_name=source.name, folder_files=files, unfaithful=unfaithful
    )


def siglip_base(weights: HubWeights, vocabulary_sha256: str) -> BackboneSpec:
    """Its sizes are transformers' defaults, so nothing is downloaded to learn them."""
    architecture = hub_families.architecture_of({"model_type": "siglip"}, weights.repository)
    vocabulary = replace(weights, file_name=siglip.VOCABULARY, sha256=vocabulary_sha256)
    return replace(
        _untrained(architecture, Normalisation((127.5,) * 3, (127.5,) * 3)),
        weights=weights,
        embed_texts=lambda x: siglip.embedded(x, {}, vocabulary.path(), weights.arrays()),
    )


def _untrained(architecture: Mapping[str, Any], normalisation: Normalisation) -> BackboneSpec:
    known, family = (json.dumps(architecture), normalisation), architecture["family"]
    if family in hub_families.PLAIN_TRANSFORMERS:
        return BackboneSpec(
            lambda size, freeze, _, **options: HubTransformer(*known, size, freeze, **options),
            normalisation=normalisation,
            takes_engine=family == "siglip",
            **of_transformer(architecture["num_hidden_layers"]),
        )
    levels: dict[str, Any] = {"stages": 5, "pyramid": CONVOLUTIONAL_PYRAMID}
    levels["normalisation"] = normalisation
    if family == "swin":
        return BackboneSpec(
            lambda size, freeze, _, **options: Swin(*known, size, freeze, **options),
            takes_lora=True,
            **levels,
        )
    return BackboneSpec(
        lambda _, freeze, norm: TimmNetwork(*known, freeze, norm),
        **levels,
    )


# SEAM Backbones by name. A family is one entry of `BACKBONES`.


def _resnet(depth: int, weights: HubWeights) -> BackboneSpec:
    return BackboneSpec(
        lambda _, freeze, norm: ResNet(depth, freeze, norm),
        stages=5,
        pyramid=CONVOLUTIONAL_PYRAMID,
        weights=weights,
    )


def _dinov2(width: int, weights: HubWeights) -> BackboneSpec:
    return BackboneSpec(
        lambda size, freeze, _, **options: DINOv2(width, 12, size, freeze, **options),
        weights=weights,
        takes_engine=True,
        **of_transformer(depth=12),
    )


BACKBONES = {
    "small_cnn": BackboneSpec(
        lambda _, freeze, norm: SmallCNN(frozen_stages=freeze, norm=norm),
        stages=5,
        pyramid=CONVOLUTIONAL_PYRAMID,
    ),
    "alexnet": BackboneSpec(
        lambda image_size, freeze, _: simple_cnns.untrained_alexnet(image_size, freeze),
        stages=7,
        how_to_pretrain=simple_cnns.HOW_TO_PRETRAIN,
    ),
    "resnet18": _resnet(
        18,
        HubWeights(
            "timm/resnet18.a1_in1k",
            "491b427b45c94c7fb0e78b5474cc919aff584bbf",
            "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612",
        ),
    ),
    "resnet50": _resnet(
        50,
        HubWeights(
            "timm/resnet50.a1_in1k",
            "767268603ca0cb0bfe326fa87277f19c419566ef",
            "773525d5821de224f8f30c33377b7a795d7863e08522698200d3217d3f2a41bb",
        ),
    ),
    "dinov2_small": _dinov2(
        384,
        HubWeights(
            "facebook/dinov2-small",
            "ed25f3a31f01632728cabb09d1542f84ab7b0056",
            "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
        ),
    ),
    "dinov2_base": _dinov2(
        768,
        HubWeights(
            "facebook/dinov2-base",
            "f9e44c814b77203eaa57a6bdbbd535f21ede1415",
            "d73036b56966966d07975d696bde331762f37297e2f095de8cea0040c3aa0841",
        ),
    ),
    "siglip_base": siglip_base(
        HubWeights(
            "google/siglip-base-patch16-224",
            "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
            "2c63cb7d1f2e95ba501893cbb8faeb4ea9a3af295498d35097126228659c2af8",
        ),
        vocabulary_sha256="1e5036bed065526c3c212dfbe288752391797c4bb1a284aa18c9a0b23fcaf8ec",
    ),
}


def backbone_spec(name: str) -> BackboneSpec:
    """The spec of a built-in backbone, a user's `.keras` file, a hub model or its folder."""
    if name in BACKBONES:
        return BACKBONES[name]
    if name.endswith(".keras"):
        return users_model_spec(Path(name))
    if name.startswith(SCHEME) or Path(name).expanduser().is_dir():
        return checkpoint_spec(name)
    if "/" in name:
        raise UserError(
            f"The backbone {name} is not a folder. A model on the Hub is hf://OWNER/NAME."
        )
    raise unknown("backbone", name, (*BACKBONES, "hf://OWNER/NAME", "FOLDER", "FILE.keras"))
