"""SigLIP (Zhai et al. 2023): loading its two towers into KerasHub's layers, and embedding texts.

KerasHub has no converter for it. The first three functions here have the form of one.
"""

import string
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np

from dg_keras.backend.devices import dtype_policy
from dg_keras.errors import UserError
from dg_keras.networks.backbones.hub_checkpoints import TOWER_DEFAULTS, CheckpointArrays
from dg_keras.progress import progress_bar

TEXT_DEFAULTS = {**TOWER_DEFAULTS, "vocab_size": 32_000, "max_position_embeddings": 64}
VOCABULARY = "spiece.model"
BATCH_SIZE = 8


def backbone_cls(**settings: Any) -> keras.Model:
    import keras_hub

    return keras_hub.models.SigLIPVisionEncoder(**settings)


def convert_backbone_config(config: Mapping[str, Any]) -> dict[str, Any]:
    side = config["image_size"]
    return {**_sizes(config), "patch_size": config["patch_size"], "image_shape": (side, side, 3)}


def convert_weights(
    tower: keras.Model, arrays: CheckpointArrays, config: Mapping[str, Any]
) -> None:
    patches, name = tower.embedding.patch_embedding, "vision_model.embeddings.patch_embedding"
    arrays.port_weight(patches.kernel, f"{name}.weight", lambda x, _: x.transpose(2, 3, 1, 0))
    arrays.port_weight(patches.bias, f"{name}.bias")
    _port_tower(tower, arrays, "vision_model", "post_layernorm")

    head, name = tower.head, "vision_model.head"
    arrays.port_weight(head.probe, f"{name}.probe")
    for index, layer in enumerate(_projections(head.attention)[:3]):
        for part, weight in zip(("weight", "bias"), layer.weights, strict=True):
            third = np.split(arrays.get_tensor(f"{name}.attention.in_proj_{part}"), 3)[index]
            weight.assign(third.T.reshape(weight.shape))
    layers = {"attention.out_proj": head.attention.output_dense, "layernorm": head.layer_norm}
    _port(arrays, name, {**layers, "mlp.fc1": head.mlp.fc1, "mlp.fc2": head.mlp.fc2})


def block_layers(block: keras.Layer) -> dict[str, keras.Layer]:
    """Name a block's layers as transformers does, in the order of a `PlainBlock`'s."""
    names = (f"self_attn.{part}_proj" for part in ("q", "k", "v", "out"))
    return {
        "layer_norm1": block.layer_norm1,
        **dict(zip(names, _projections(block.self_attn), strict=True)),
        "layer_norm2": block.layer_norm2,
        "mlp.fc1": block.mlp.fc1,
        "mlp.fc2": block.mlp.fc2,
    }


class TextEmbeddings(NamedTuple):
    """A row of length 1 for each text.

    For an image's features scaled to length 1, the logits are `scale * vectors @ features + bias`.
    """

    vectors: np.ndarray
    scale: float
    bias: float


def embed_texts(
    texts: Sequence[str],
    config: Mapping[str, Any],
    vocabulary: Path,
    state: Mapping[str, np.ndarray],
) -> TextEmbeddings:
    """Load the text tower, and embed texts in the space of the image tower's features."""
    if isinstance(texts, str) or not len(texts):
        raise UserError("Give a list of one or more texts.")
    config, arrays = {**TEXT_DEFAULTS, **config}, CheckpointArrays(state)
    ids = _token_ids(texts, vocabulary, config["max_position_embeddings"])
    with dtype_policy("float32"):
        tower = _text_tower(config, arrays)
    # Rounding depends on a batch's size; a cached vector must depend on its text alone.
    full = np.pad(ids, [(0, -len(ids) % BATCH_SIZE), (0, 0)]).reshape(-1, BATCH_SIZE, ids.shape[1])
    batches = progress_bar("Embedding texts", "batch", full)
    vectors = np.concatenate([tower({"token_ids": batch}) for batch in batches])[: len(ids)]
    return TextEmbeddings(
        vectors / np.linalg.norm(vectors, axis=1, keepdims=True),
        scale=float(np.exp(arrays.get_tensor("logit_scale").item())),
        bias=float(arrays.get_tensor("logit_bias").item()),
    )


def _token_ids(texts: Sequence[str], vocabulary: Path, length: int) -> np.ndarray:
    """Tokenise as in pretraining: lower case, no punctuation, cut or padded to `length`."""
    import sentencepiece

    tokenizer = sentencepiece.SentencePieceProcessor(model_file=str(vocabulary))
    ids = np.full((len(texts), length), tokenizer.eos_id(), "int32")
    for row, text in zip(ids, texts, strict=True):
        words = text.lower().translate(str.maketrans("", "", string.punctuation)).split()
        pieces = tokenizer.encode(" ".join(words))[: length - 1]
        row[: len(pieces)] = pieces
    return ids


def _text_tower(config: Mapping[str, Any], arrays: CheckpointArrays) -> keras.Model:
    import keras_hub

    tower = keras_hub.models.SigLIPTextEncoder(
        vocabulary_size=config["vocab_size"],
        embedding_dim=config["hidden_size"],
        max_sequence_length=config["max_position_embeddings"],
        projection_dim=config.get("projection_size"),
        dtype="float32",
        **_sizes(config),
    )
    words = tower.embedding.token_embedding.embeddings
    arrays.port_weight(words, "text_model.embeddings.token_embedding.weight")
    _port_tower(tower, arrays, "text_model", "final_layer_norm")
    _port(arrays, "text_model", {"head": tower.head})
    return tower


def _sizes(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "hidden_dim": config["hidden_size"],
        "num_layers": config["num_hidden_layers"],
        "num_heads": config["num_attention_heads"],
        "intermediate_dim": config["intermediate_size"],
        "layer_norm_epsilon": config["layer_norm_eps"],
    }


def _port_tower(tower: keras.Model, arrays: CheckpointArrays, name: str, last_norm: str) -> None:
    positions = tower.embedding.position_embedding.embeddings
    arrays.port_weight(positions, f"{name}.embeddings.position_embedding.weight")
    for index, block in enumerate(tower.encoder_layers):
        _port(arrays, f"{name}.encoder.layers.{index}", block_layers(block))
    _port(arrays, name, {last_norm: tower.post_layer_norm})


def _projections(attention: keras.Layer) -> list[keras.Layer]:
    return [getattr(attention, f"{part}_dense") for part in ("query", "key", "value", "output")]


def _port(arrays: CheckpointArrays, prefix: str, layers: Mapping[str, keras.Layer]) -> None:
    """Load norms and linear layers, which PyTorch keeps transposed and with heads joined."""
    for name, layer in layers.items():
        for part, weight in zip(("weight", "bias"), layer.weights, strict=True):
            arrays.port_weight(weight, f"{prefix}.{name}.{part}", lambda x, to: x.T.reshape(to))
