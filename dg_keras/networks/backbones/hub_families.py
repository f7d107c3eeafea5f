"""Which checkpoints are taken, and what their configs say. Nothing here imports KerasHub."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dg_keras.errors import UserError
from dg_keras.networks.backbones.backbone import CONVOLUTIONAL_PYRAMID, Normalisation
from dg_keras.networks.backbones.siglip import SIGLIP_TOWER

PLAIN_TRANSFORMERS = ("vit", "deit", "dinov2", "dinov2_with_registers", "dinov3_vit", "siglip")
TIMM_FAMILIES = {
    "resnet": "resnet",
    "densenet": "densenet",
    "efficientnet": "efficientnet",
    "mobilenetv3": "mobilenet",
    "csp": "cspnet",
    "darknet": "cspnet",
    "vgg": "vgg",
}
"""By the start of an architecture's name, each with KerasHub's name for it."""
TIMM_ARCHITECTURES = (
    *("resnet18", "resnet26", "resnet34", "resnet50", "resnet101", "resnet152"),
    *("resnetv2_50", "resnetv2_101", "resnetv2_152"),
    *("densenet121", "densenet169", "densenet201"),
    *(f"efficientnet_{size}" for size in ("b0", "b1", "b2", "b3", "b4", "b5", "lite0")),
    *("mobilenetv3_small_050", "mobilenetv3_small_100", "mobilenetv3_large_100"),
    *("cspdarknet53", "cspresnet50", "cspresnext50", "darknet53"),
    *("vgg11", "vgg13", "vgg16", "vgg19"),
)
"""Those that give timm's features. KerasHub loads more, but pads their strided layers otherwise."""
HARMLESS_ARGUMENTS = {
    *("num_classes", "global_pool", "in_chans"),
    *("drop_rate", "drop_path_rate", "drop_block_rate", "drop_connect_rate"),
}
"""Of timm's `model_args`, those that leave the last map of a prediction as it is."""
SWIN_EPSILON = 1e-5
UNUSED = ("id2label", "label2id", "label_names", "label_descriptions", "pretrained_cfg")


def family_of(config: Mapping[str, Any], name: str) -> str:
    kind = config.get("model_type") or config.get("architecture")
    if "model_type" in config:
        found = [kind] if kind in (*PLAIN_TRANSFORMERS, "swin") else []
    else:
        found = [family for start, family in TIMM_FAMILIES.items() if str(kind).startswith(start)]
    if not found:
        raise UserError(
            f"{name} is a model of the kind {kind!r}, which cannot be a backbone here. Choose one "
            f"of transformers' {', '.join(PLAIN_TRANSFORMERS)} and swin, or of timm's "
            f"{', '.join(TIMM_FAMILIES)}; or save any Keras model as FILE.keras."
        )
    return str(found[0])


def architecture_of(config: Mapping[str, Any], name: str) -> dict[str, Any]:
    """All that it takes to make the layers again, with the `family`."""
    family, activation = family_of(config, name), "gelu"
    if family == "siglip":
        sizes = {"image_size": 224, "patch_size": 16}
        config = {**SIGLIP_TOWER, **sizes, **config.get("vision_config", {})}
        activation = "gelu_pytorch_tanh"
    if family != "dinov3_vit" and config.get("hidden_act", activation) != activation:
        raise UserError(
            f"{name} uses {config['hidden_act']}, but KerasHub's {family} has only GELU."
        )
    kept = {key: value for key, value in config.items() if key not in UNUSED}
    return {"qkv_bias": True, **kept, "family": family}


def unfaithful(architecture: Mapping[str, Any], image_size: int) -> str | None:
    """Why a checkpoint's features would differ from its maker's, and what to do; or None.

    These settings have no weights of their own, so such a checkpoint loads with no error.
    """
    family = architecture["family"]
    if family in TIMM_FAMILIES.values():
        if (name := architecture["architecture"]) not in TIMM_ARCHITECTURES:
            same = [
                each
                for each in TIMM_ARCHITECTURES
                if family_of({"architecture": each}, each) == family
            ]
            return f"KerasHub does not reproduce {name}. Choose one of: {', '.join(same)}."
        if ignored := sorted(set(architecture.get("model_args") or ()) - HARMLESS_ARGUMENTS):
            return f"KerasHub ignores its {', '.join(ignored)}. Choose a model without model_args."
    if family == "swin":
        if architecture.get("layer_norm_eps", SWIN_EPSILON) != SWIN_EPSILON:
            return f"KerasHub ignores its layer_norm_eps. Choose a Swin with {SWIN_EPSILON:g}."
        whole = CONVOLUTIONAL_PYRAMID[-1] * architecture["window_size"]
        if image_size % whole:
            nearest = whole * max(round(image_size / whole), 1)
            return (
                f"KerasHub pads its windows otherwise at {image_size} px. Choose a multiple of "
                f"{whole}, as with --set image_size={nearest}."
            )
    return None


def timm_normalisation(config: Mapping[str, Any]) -> Normalisation:
    settings = config.get("pretrained_cfg", config)
    return _on_pixels(settings["mean"], settings["std"], 1 / 255)


def processor_normalisation(processor: Mapping[str, Any]) -> Normalisation:
    factor = processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
    if not processor.get("do_normalize", True):
        return _on_pixels(0, 1, factor)
    return _on_pixels(processor["image_mean"], processor["image_std"], factor)


def _on_pixels(mean: Any, std: Any, factor: float) -> Normalisation:
    return Normalisation(*(tuple((np.broadcast_to(x, 3) / factor).tolist()) for x in (mean, std)))
