"""Backbones by name: the built-in ones of `BACKBONES`, hub models, and users' `.keras` files."""

import hashlib
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np

from dg_keras.errors import UserError, unknown
from dg_keras.files import sha256_of
from dg_keras.networks.backbones import hub_checkpoints, siglip
from dg_keras.networks.backbones.backbone import (
    CONVOLUTIONAL_PYRAMID,
    IMAGENET,
    Freeze,
    Normalisation,
    freeze_leading,
)
from dg_keras.networks.backbones.dinov2 import DINOv2
from dg_keras.networks.backbones.hub_checkpoints import CONFIG, SCHEME, HubCheckpoint, HubWeights
from dg_keras.networks.backbones.hub_layers import HubTransformer, Swin, TimmNetwork
from dg_keras.networks.backbones.joined import SEPARATOR, joined_layer
from dg_keras.networks.backbones.resnet import ResNet
from dg_keras.networks.backbones.simple_cnns import SmallCNN, alexnet
from dg_keras.networks.backbones.transformer import TOKEN_STRIDE
from dg_keras.networks.layer_hooks import NormMode, StoredStatistics, learning_norms
from dg_keras.networks.network import load_keras_file

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BackboneSpec:
    """What is known of a backbone before it is made, and how to make it.

    Attributes:
        make: A function from an image size, the stages to freeze and a mode for BatchNorm, to the
            layer. It takes `tapped_blocks` and `lora` by name, if the spec declares them, and
            `pretrained` if it has `parts`.
        stages: How many stages can be frozen; None if only the model's own file tells.
        pyramid: The strides of the layer's `feature_maps`; None if no detector can take it.
        tapped_blocks: For a plain transformer, the blocks whose tokens are those maps by default.
        width: For a plain transformer, the channels of each of those maps.
        takes_lora: Whether `lora` applies.
        takes_engine: Whether an `Engine` can compute the layer's frozen stages.
        normalisation: How the layer itself scales pixels; None if only its own file tells.
        weights: The pretrained arrays, which the layer's `load_torch` takes.
        how_to_pretrain: What a user must do, if the pretrained weights cannot be downloaded.
        file: A user's own `.keras` file.
        pinned_name: A hub model's name with its commit, or a folder's absolute path.
        folder_files: For a folder, those of its files that make the backbone.
        embed_texts: For a family with a text tower, a function that loads it and embeds texts.
        unfaithful: A function from an image size to why the weights would not give their maker's
            features there, or to None.
        parts: For backbones that are joined, their names.
    """

    make: Callable[..., keras.Layer]
    stages: int | None
    pyramid: tuple[int, ...] | None = None
    tapped_blocks: tuple[int, ...] = ()
    width: int = 0
    takes_lora: bool = False
    takes_engine: bool = False
    normalisation: Normalisation | None = IMAGENET
    weights: HubWeights | HubCheckpoint | None = None
    how_to_pretrain: str | None = None
    file: Path | None = None
    pinned_name: str | None = None
    folder_files: tuple[Path, ...] = ()
    embed_texts: Callable[[Sequence[str]], siglip.TextEmbeddings] | None = None
    unfaithful: Callable[[int], str | None] | None = None
    parts: tuple[str, ...] = ()

    @property
    def checksum(self) -> str | None:
        """The SHA-256 of the weights' file, or of a hub model's files; None if there is none."""
        if self.file:
            return sha256_of(self.file)
        if self.parts:
            checksums = [BACKBONES[name].checksum for name in self.parts]
            return hashlib.sha256(ascii(checksums).encode()).hexdigest()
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
        """Make the layer, which turns RGB images with values 0-255 into a vector of features each.

        With `for_detector`, it has the `feature_maps` that `pyramid` declares. `checked=False`
        skips `require_faithful`, so that a stored run keeps the features that it had.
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
        if self.parts:
            options["pretrained"] = pretrained
        backbone = self.make(image_size, freeze, norm, **options)
        if freeze == "all" and backbone.trainable_weights:
            backbone.trainable = False  # A transformer's last norm is in no stage.
        if pretrained and self.weights:
            backbone.load_torch(self.weights.arrays())
        return backbone


def backbone_spec(name: str) -> BackboneSpec:
    """Find the spec of a built-in backbone, a user's `.keras` file, a hub model or its folder.

    It builds no layer, and downloads nothing but a hub model's configs.
    """
    if name in BACKBONES:
        return BACKBONES[name]
    if name.endswith(".keras"):
        make = partial(_users_model, Path(name))
        return BackboneSpec(make, stages=None, normalisation=None, file=Path(name))
    if name.startswith(SCHEME) or Path(name).expanduser().is_dir():
        return _checkpoint_spec(name)
    if SEPARATOR in name and "/" not in name:
        return _joined_spec(name.split(SEPARATOR))
    if "/" in name:
        raise UserError(
            f"The backbone {name} is not a folder. A model on the Hub is hf://OWNER/NAME."
        )
    raise unknown("backbone", name, (*BACKBONES, "hf://OWNER/NAME", "FOLDER", "FILE.keras"))


def _joined_spec(names: Sequence[str]) -> BackboneSpec:
    """Describe built-in transformers side by side. The first reads the texts, if it can."""
    joinable = [name for name, spec in BACKBONES.items() if spec.takes_engine]
    for name in names:
        if name not in joinable:
            raise unknown("backbone to join", name, joinable)
    first, *others = specs = [BACKBONES[name] for name in names]

    def make(image_size: int, freeze: Freeze, norm: NormMode, **options: Any) -> keras.Layer:
        layers = [spec.create(image_size, freeze=freeze, norm=norm, **options) for spec in specs]
        return joined_layer(layers, image_size)

    def embed_texts(texts: Sequence[str]) -> siglip.TextEmbeddings:
        assert first.embed_texts
        found, unread = first.embed_texts(texts), sum(spec.width for spec in others)
        return found._replace(vectors=np.pad(found.vectors, ((0, 0), (0, unread))))

    return BackboneSpec(
        make,
        stages=first.stages,
        takes_lora=True,
        takes_engine=True,
        normalisation=None,
        embed_texts=embed_texts if first.embed_texts else None,
        parts=tuple(names),
    )


def _users_model(path: Path, image_size: int, freeze: Freeze, norm: NormMode) -> keras.Layer:
    """Open a user's file as a backbone, whose stages are its layers that have weights."""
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


def _untrained_alexnet(image_size: int, freeze: Freeze, norm: NormMode) -> keras.Model:
    log.warning("Warning: this AlexNet is untrained, so results are not comparable to the paper's.")
    model = alexnet(image_size)
    freeze_leading([layer for layer in model.layers if layer.weights], freeze)
    return model


def _convolutional(layer: Callable[..., keras.Layer], **facts: Any) -> BackboneSpec:
    def make(image_size: int, freeze: Freeze, norm: NormMode) -> keras.Layer:
        return layer(frozen_stages=freeze, norm=norm)

    return BackboneSpec(make, stages=5, pyramid=CONVOLUTIONAL_PYRAMID, **facts)


def _with_attention(layer: Callable[..., keras.Layer], **facts: Any) -> BackboneSpec:
    def make(image_size: int, freeze: Freeze, norm: NormMode, **options: Any) -> keras.Layer:
        return layer(image_size=image_size, frozen_stages=freeze, **options)

    return BackboneSpec(make, takes_lora=True, **facts)


def _transformer(layer: Callable[..., keras.Layer], depth: int, **facts: Any) -> BackboneSpec:
    """Describe a plain transformer, tapped at a half, three quarters and the whole of its depth."""
    taps = tuple(sorted({max(depth * quarters // 4, 1) for quarters in (2, 3, 4)}))
    pyramid = (TOKEN_STRIDE,) * len(taps)
    return _with_attention(layer, stages=1 + depth, pyramid=pyramid, tapped_blocks=taps, **facts)


def _hub_spec(
    architecture: Mapping[str, Any], normalisation: Normalisation, **facts: Any
) -> BackboneSpec:
    family, arguments = architecture["family"], (json.dumps(architecture), normalisation)
    facts["normalisation"] = normalisation
    if family in hub_checkpoints.PLAIN_TRANSFORMERS:
        layer, depth = partial(HubTransformer, *arguments), architecture["num_hidden_layers"]
        facts["width"] = architecture["hidden_size"]
        return _transformer(layer, depth, takes_engine=family == "siglip", **facts)
    if family == "swin":
        layer = partial(Swin, *arguments)
        return _with_attention(layer, stages=5, pyramid=CONVOLUTIONAL_PYRAMID, **facts)
    return _convolutional(partial(TimmNetwork, *arguments), **facts)


def _checkpoint_spec(name: str) -> BackboneSpec:
    """Read a hub model's configs. Its weights wait until they or their checksum are asked for."""
    source = HubCheckpoint.named(name)
    config = source.json(CONFIG)

    def embed_texts(texts: Sequence[str]) -> siglip.TextEmbeddings:
        tower = config.get("text_config", {})
        return siglip.embed_texts(texts, tower, source.file(siglip.VOCABULARY), source.arrays())

    try:
        architecture = hub_checkpoints.architecture_of(config, name)
        return _hub_spec(
            architecture,
            source.normalisation(),
            weights=source,
            pinned_name=source.name,
            folder_files=tuple(source.files) if source.folder else (),
            embed_texts=embed_texts if architecture["family"] == "siglip" else None,
            unfaithful=partial(hub_checkpoints.unfaithful, architecture),
        )
    except KeyError as error:
        raise UserError(f"The configs of {name} do not give its {error}.") from None


def _siglip_base(weights: HubWeights, vocabulary_sha256: str) -> BackboneSpec:
    # Its sizes are transformers' defaults, so nothing is downloaded to learn them.
    vocabulary = replace(weights, file_name=siglip.VOCABULARY, sha256=vocabulary_sha256)
    return _hub_spec(
        hub_checkpoints.architecture_of({"model_type": "siglip"}, weights.repository),
        Normalisation((127.5,) * 3, (127.5,) * 3),
        weights=weights,
        embed_texts=lambda x: siglip.embed_texts(x, {}, vocabulary.path(), weights.arrays()),
    )


BACKBONES = {
    "small_cnn": _convolutional(SmallCNN),
    "alexnet": BackboneSpec(
        _untrained_alexnet,
        stages=7,
        how_to_pretrain="AlexNet's ImageNet weights come from torchvision's file: run `dg-keras "
        "convert alexnet-owt-7be5be79.pth --out alexnet.keras`, then train with --backbone "
        "alexnet.keras. For random weights, which are not the paper's, --set pretrained=false.",
    ),
    "resnet18": _convolutional(
        partial(ResNet, 18),
        weights=HubWeights(
            "timm/resnet18.a1_in1k",
            "491b427b45c94c7fb0e78b5474cc919aff584bbf",
            "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612",
        ),
    ),
    "resnet50": _convolutional(
        partial(ResNet, 50),
        weights=HubWeights(
            "timm/resnet50.a1_in1k",
            "767268603ca0cb0bfe326fa87277f19c419566ef",
            "773525d5821de224f8f30c33377b7a795d7863e08522698200d3217d3f2a41bb",
        ),
    ),
    "dinov2_small": _transformer(
        partial(DINOv2, 384),
        width=384,
        depth=12,
        takes_engine=True,
        weights=HubWeights(
            "facebook/dinov2-small",
            "ed25f3a31f01632728cabb09d1542f84ab7b0056",
            "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
        ),
    ),
    "dinov2_base": _transformer(
        partial(DINOv2, 768),
        width=768,
        depth=12,
        takes_engine=True,
        weights=HubWeights(
            "facebook/dinov2-base",
            "f9e44c814b77203eaa57a6bdbbd535f21ede1415",
            "d73036b56966966d07975d696bde331762f37297e2f095de8cea0040c3aa0841",
        ),
    ),
    "siglip_base": _siglip_base(
        HubWeights(
            "google/siglip-base-patch16-224",
            "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
            "2c63cb7d1f2e95ba501893cbb8faeb4ea9a3af295498d35097126228659c2af8",
        ),
        vocabulary_sha256="1e5036bed065526c3c212dfbe288752391797c4bb1a284aa18c9a0b23fcaf8ec",
    ),
}
