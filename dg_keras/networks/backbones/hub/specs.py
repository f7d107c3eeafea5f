"""The spec of a model on the Hub or in a folder."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from dg_keras.errors import UserError
from dg_keras.networks.backbones.backbone import CONVOLUTIONAL_PYRAMID, Normalisation
from dg_keras.networks.backbones.hub import families, siglip_text
from dg_keras.networks.backbones.hub.checkpoint import CONFIG, PREPROCESSOR, Checkpoint
from dg_keras.networks.backbones.hub.plain_transformer import HubTransformer
from dg_keras.networks.backbones.hub.swin import Swin
from dg_keras.networks.backbones.hub.timm_network import TimmNetwork
from dg_keras.networks.backbones.hub_weights import HubWeights
from dg_keras.networks.backbones.spec import BackboneSpec, of_transformer


def checkpoint_spec(name: str) -> BackboneSpec:
    """It reads the configs; the weights wait until they or their checksum are asked for."""
    source = Checkpoint.named(name)
    config = source.json(CONFIG)
    try:
        architecture = families.architecture_of(config, name)
        if "model_type" in config:
            normalisation = families.processor_normalisation(source.json(PREPROCESSOR))
        else:
            normalisation = families.timm_normalisation(config)
        spec = _untrained(architecture, normalisation)
    except KeyError as error:
        raise UserError(f"The configs of {name} do not give its {error}.") from None
    if architecture["family"] == "siglip":
        tower = config.get("text_config", {})
        spec = replace(
            spec,
            embed_texts=lambda texts: siglip_text.embedded(
                texts, tower, source.file(siglip_text.VOCABULARY), source.arrays()
            ),
        )
    files = tuple(source.files) if source.folder else ()
    unfaithful = partial(families.unfaithful, architecture)
    return replace(
        spec, weights=source, pinned_name=source.name, folder_files=files, unfaithful=unfaithful
    )


def siglip_base(weights: HubWeights, vocabulary_sha256: str) -> BackboneSpec:
    """Its sizes are transformers' defaults, so nothing is downloaded to learn them."""
    architecture = families.architecture_of({"model_type": "siglip"}, weights.repository)
    vocabulary = replace(weights, file_name=siglip_text.VOCABULARY, sha256=vocabulary_sha256)
    return replace(
        _untrained(architecture, Normalisation((127.5,) * 3, (127.5,) * 3)),
        weights=weights,
        embed_texts=lambda x: siglip_text.embedded(x, {}, vocabulary.path(), weights.arrays()),
    )


def _untrained(architecture: Mapping[str, Any], normalisation: Normalisation) -> BackboneSpec:
    known, family = (json.dumps(architecture), normalisation), architecture["family"]
    if family in families.PLAIN_TRANSFORMERS:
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
