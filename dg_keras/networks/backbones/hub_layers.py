"""Hub models as backbones: plain transformers, Swin and timm's networks, on KerasHub's layers.

KerasHub's converters are handed arrays and never a name, so they download nothing. Each class
takes `architecture`, the JSON of what `architecture_of` gives, and the model's `normalisation`.
"""

import contextlib
import io
import json
import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from dg_keras.backend.devices import dtype_policy
from dg_keras.backend.keras_internals import all_layers, kerashub_converter
from dg_keras.errors import UserError
from dg_keras.networks.backbones import siglip
from dg_keras.networks.backbones.backbone import (
    CONVOLUTIONAL_PYRAMID,
    ConvolutionalBackbone,
    Freeze,
    Normalisation,
    Prefix,
    freeze_leading,
)
from dg_keras.networks.backbones.frozen_stages import PlainBlock
from dg_keras.networks.backbones.hub_checkpoints import CheckpointArrays
from dg_keras.networks.backbones.transformer import (
    Embeddings,
    Patches,
    Transformer,
    lora_scope,
    make_adapters,
)
from dg_keras.networks.layer_hooks import NormMode, accepts_empty_batch, call_nonempty
from dg_keras.networks.network import register
from dg_keras.tensors import Tensor

NOT_OF_BACKBONE = re.compile(
    r"^(\w*classifier|head|fc|pooler|pre_logits|conv_head|decoder|text_model|logit_\w+)\b"
    r"|(num_batches_tracked|relative_position_index|position_ids|mask_token)$"
)
PROBE_SIDE = 64


class KerasHubModel:
    """KerasHub's whole `model`. Keras does not look inside this, so only parts taken are saved."""

    def __init__(
        self, architecture: Mapping[str, Any], policy: keras.DTypePolicy, **overrides: Any
    ) -> None:
        family, self.architecture = architecture["family"], architecture
        self.converter: Any = siglip if family == "siglip" else kerashub_converter(family)
        try:
            settings = self.converter.convert_backbone_config(architecture) | overrides
            with dtype_policy(policy.name):
                self.model = self.converter.backbone_cls(**settings)
        except (KeyError, ValueError, TypeError) as error:
            raise UserError(
                f"KerasHub cannot make this {architecture.get('architecture', family)} "
                f"({type(error).__name__}: {error}). Choose another variant, or save any Keras "
                "model as FILE.keras."
            ) from None

    def load(self, state: Mapping[str, np.ndarray]) -> None:
        """Load a checkpoint's arrays, and refuse it if the model has no place for some."""
        arrays = CheckpointArrays(state)
        with contextlib.redirect_stdout(io.StringIO()):  # Some converters print every name.
            self.converter.convert_weights(self.model, arrays, self.architecture)
        if left := sorted(key for key in arrays.unread if not NOT_OF_BACKBONE.search(key)):
            raise UserError(
                f"KerasHub's {self.architecture['family']} has no place for the checkpoint's "
                f"{left[0]}, so it would give other features. Choose another variant."
            )


class TransformerParts(NamedTuple):
    """The parts of KerasHub's model. Register tokens are `leading`, but have no `positions`."""

    patches: keras.Layer
    leading: list[keras.Variable]
    positions: keras.Variable | None
    blocks: list[keras.Layer]
    norm: keras.Layer


def _parts_of(model: keras.Model, family: str) -> TransformerParts:
    if family == "siglip":
        first, blocks = model.embedding, model.encoder_layers
        positions = first.position_embedding.embeddings
        return TransformerParts(first.patch_embedding, [], positions, blocks, model.post_layer_norm)
    if family in ("vit", "deit"):
        first, encoder = model.layers[1:3]
        leading = _present(first, "class_token", "distillation_token")
        positions = getattr(first.position_embedding, "embeddings", first.position_embedding)
        blocks = encoder.encoder_layers
        return TransformerParts(
            first.patch_embedding, leading, positions, blocks, encoder.layer_norm
        )
    first, blocks = model.embeddings, model.encoder.layers
    leading = _present(first, "cls_token", "register_tokens")
    positions = getattr(first, "position_embeddings", None)
    return TransformerParts(
        first.patch_embeddings.projection, leading, positions, blocks, model.layernorm
    )


def _present(layer: keras.Layer, *names: str) -> list[keras.Variable]:
    return [getattr(layer, name) for name in names if hasattr(layer, name)]


@register
class HubTransformer(Transformer):
    """ViT, DeiT, DINOv2, DINOv3 or SigLIP. Its features are the class token, or SigLIP's pooling.

    KerasHub's embeddings suit one image size, so their weights are copied into ours. Dropout is
    always off.
    """

    def __init__(
        self,
        architecture: str,
        normalisation: Sequence[Any],
        image_size: int = 224,
        frozen_stages: Freeze = 0,
        tapped_blocks: Sequence[int] = (),
        lora: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(image_size, tapped_blocks, lora, **kwargs)
        self.architecture, self.normalisation = architecture, Normalisation(*normalisation)
        config = json.loads(architecture)
        self.family, self._source = config["family"], KerasHubModel(config, self.dtype_policy)
        model, patch = self._source.model, config["patch_size"]
        parts = _parts_of(model, self.family)
        for layer in all_layers(model):
            if isinstance(layer, keras.layers.LayerNormalization):  # Most converters ignore it.
                layer.epsilon = config.get("layer_norm_eps", layer.epsilon)

        grid = self.stored_grid(patch, config["image_size"] // patch)
        embeddings = Embeddings(
            config["hidden_size"],
            patch,
            grid=0 if parts.positions is None else grid,
            leading=sum(tokens.shape[1] for tokens in parts.leading),
            antialias=self.family == "dinov2_with_registers",
            dtype=self.dtype_policy,
        )
        self.stages, self.norm = [embeddings, *parts.blocks], parts.norm
        self.has_plain_blocks = self.family == "siglip"
        self.rotations = getattr(model, "rope_embedding", None)
        self.pooling = model.head if self.family == "siglip" and not tapped_blocks else None
        self.freeze_stages(frozen_stages)
        if lora or self.frozen_stages == len(self.stages):
            for layer in filter(None, (self.norm, self.pooling)):
                layer.trainable = False

    def load_torch(self, state: Mapping[str, np.ndarray]) -> None:
        self._source.load(state)
        theirs, ours = _parts_of(self._source.model, self.family), self.stages[0]
        ours.patches.set_weights(theirs.patches.get_weights())
        if theirs.leading:
            ours.class_token.assign(ops.concatenate(theirs.leading, axis=1))
        if theirs.positions is not None:
            positions = theirs.positions.numpy().reshape(-1, ours.width)
            registers = self._source.architecture.get("num_register_tokens", 0)
            ours.load_positions(np.insert(positions, 1, np.zeros((registers, ours.width)), axis=0))

    def _pooled(self, tokens: Tensor) -> Tensor:
        return tokens[:, 0] if self.pooling is None else self.pooling(tokens, training=False)

    def _plain_block(self, block: keras.Layer) -> PlainBlock:
        return PlainBlock.of(siglip.block_layers(block).values(), block.num_heads, "tanh")

    def _run_block(self, block: keras.Layer, tokens: Tensor, patches: Patches) -> Tensor:
        options, first = {}, self.stages[0]
        if self.rotations is not None:
            blank = ops.zeros((1, *(first.patch * count for count in patches), 1))
            options = {"position_embeddings": self.rotations(blank)}
            options["num_prefix_tokens"] = first.leading
        outputs = block(tokens, training=False, **options)
        return outputs[0] if isinstance(outputs, tuple) else outputs


class Level(keras.Layer):
    """A stage of Swin, from map to map: `merge` joins 2×2 tokens or embeds pixels, then blocks."""

    def __init__(
        self, merge: Any, blocks: Sequence[keras.Layer], shape: tuple[int, int, int], **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.merge, self.blocks, self.shape = merge, list(blocks), shape
        self.built = True

    @accepts_empty_batch
    def call(self, maps: Tensor, training: bool = False) -> Tensor:
        if not self.blocks:
            return ops.reshape(self.merge(maps), (-1, *self.shape))
        _, rows, columns, depth = maps.shape
        tokens = ops.reshape(maps, (-1, rows * columns, depth))
        if self.merge is not None:
            tokens = self.merge(tokens, H=rows, W=columns)
        for block in self.blocks:
            tokens = ops.reshape(tokens, (-1, self.shape[0] * self.shape[1], self.shape[2]))
            tokens = block(tokens, training=False)
        return ops.reshape(tokens, (-1, *self.shape))


@register
class Swin(ConvolutionalBackbone):
    """Swin (Liu et al. 2021), for images `image_size` square. Its features are the mean token."""

    def __init__(
        self,
        architecture: str,
        normalisation: Sequence[Any],
        image_size: int = 224,
        frozen_stages: Freeze = 0,
        lora: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.architecture, self.normalisation = architecture, Normalisation(*normalisation)
        self.image_size, self.lora = image_size, lora
        config, policy = json.loads(architecture), self.dtype_policy
        if config["patch_size"] != 4 or len(config["depths"]) != len(CONVOLUTIONAL_PYRAMID):
            raise UserError("A Swin backbone must have patches of 4 px and four levels.")
        coarsest = CONVOLUTIONAL_PYRAMID[-1]
        least = coarsest * config["window_size"]
        if image_size % coarsest or image_size < least:
            raise UserError(
                f"This Swin needs an image_size that is a multiple of {coarsest} and at least "
                f"{least}, not {image_size}."
            )
        self._source = KerasHubModel(config, policy, image_shape=(image_size, image_size, 3))
        model = self._source.model
        self.map_channels = [level.dim for level in model.stages]
        sides = [image_size // stride for stride in CONVOLUTIONAL_PYRAMID]
        shapes = list(zip(sides, sides, self.map_channels, strict=True))
        merges = [None, *(level.downsample for level in model.stages[:-1])]
        self.stages = [Level(model.patch_embedding, [], shapes[0], dtype=policy)] + [
            Level(merge, level.blocks, shape, dtype=policy)
            for merge, level, shape in zip(merges, model.stages, shapes, strict=True)
        ]
        self.last_norm = model.norm
        self.frozen_stages = freeze_leading(self.stages, frozen_stages)
        if lora or self.frozen_stages == len(self.stages):
            self.last_norm.trainable = False
        if lora:
            self.adapters = make_adapters(self, self.stages)

    def feature_maps(self, images: Tensor | Prefix, training: bool = False) -> list[Tensor]:
        """Compute the maps with each token normalised, since Swin's grow from level to level."""
        if not isinstance(images, Mapping) and set(images.shape[1:3]) != {self.image_size}:
            raise UserError(f"This Swin was made for images of {self.image_size} px square.")
        *earlier, last = super().feature_maps(images, training)
        tokens = self.last_norm(ops.reshape(last, (-1, last.shape[1] ** 2, last.shape[3])))
        return [*map(_standardised, earlier), ops.reshape(tokens, (-1, *last.shape[1:]))]

    def load_torch(self, state: Mapping[str, np.ndarray]) -> None:
        self._source.load(state)

    def _run_stage(self, index: int, maps: Tensor, training: bool) -> Tensor:
        with lora_scope(self, index):
            return super()._run_stage(index, maps, training)


def _standardised(maps: Tensor) -> Tensor:
    centred = maps - ops.mean(maps, axis=-1, keepdims=True)
    return centred * ops.rsqrt(ops.mean(ops.square(centred), axis=-1, keepdims=True) + 1e-5)


@register
class TimmNetwork(ConvolutionalBackbone):
    """One of timm's convolutional networks, cut into five stages where its maps shrink.

    Unless `norm` is `batch`, it trains as it predicts, with no dropout.
    """

    stem_stride = 2

    def __init__(
        self,
        architecture: str,
        normalisation: Sequence[Any],
        frozen_stages: Freeze = 0,
        norm: NormMode = "batch",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.architecture, self.normalisation = architecture, Normalisation(*normalisation)
        self.norm = norm
        self._source = KerasHubModel(json.loads(architecture), self.dtype_policy)
        model = self._source.model
        ends = [model.inputs[0], *_stage_ends(model)]
        stages = [keras.Model(start, end) for start, end in pairwise(ends)]
        if self._source.architecture["family"] == "densenet":
            stages[:2] = map(_padded_evenly, stages[:2])
        self.stages = stages
        for layer in all_layers(model):
            if norm == "frozen" and isinstance(layer, keras.layers.BatchNormalization):
                layer.trainable = False
        self.frozen_stages = freeze_leading(self.stages, frozen_stages)

    def load_torch(self, state: Mapping[str, np.ndarray]) -> None:
        self._source.load(state)

    def _run_stage(self, index: int, maps: Tensor, training: bool) -> Tensor:
        stage = self.stages[index]
        if training and self.norm == "batch" and stage.trainable:
            return stage(maps, training=True)  # A blank image must stay out of the statistics.
        return call_nonempty(stage, maps, training=False)


def _padded_evenly(stage: keras.Model) -> keras.Model:
    """Mend a strided stage of KerasHub's DenseNet, which pads one side and so shifts every map."""
    first = stage.layers[1]
    first.padding = "valid"
    size, _ = getattr(first, "kernel_size", None) or first.pool_size
    maps = keras.Input(stage.input_shape[1:], dtype=first.compute_dtype)
    padding = keras.layers.ZeroPadding2D(size // 2, dtype=first.dtype_policy)
    return keras.Model(maps, stage(padding(maps)))


def _stage_ends(model: keras.Model) -> list[keras.KerasTensor]:
    """Find, for each stride, the last map that everything after it depends on alone."""
    operations, flatten = model.operations[1:], keras.tree.flatten
    last_use = {id(x): at for at, step in enumerate(operations) for x in flatten(step.input)}
    cuts, needed_until = [], 0
    for at, step in enumerate(operations):
        outputs = flatten(step.output)
        if needed_until <= at and len(outputs) == 1 and len(outputs[0].shape) == 4:
            cuts += outputs
        needed_until = max(needed_until, *(last_use.get(id(x), at) for x in outputs))
    probes = keras.Model(model.inputs[0], cuts)(ops.zeros((1, PROBE_SIDE, PROBE_SIDE, 3)))
    by_stride = {PROBE_SIDE / maps.shape[1]: cut for cut, maps in zip(cuts, probes, strict=True)}
    ends = [by_stride.get(stride) for stride in (TimmNetwork.stem_stride, *CONVOLUTIONAL_PYRAMID)]
    if any(end is None for end in ends) or ends[-1] is not model.outputs[0]:
        raise UserError("This network does not halve its maps five times. Choose another variant.")
    return ends
