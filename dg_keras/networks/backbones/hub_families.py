"""Which hub checkpoints are taken, and what their configs say. Nothing here imports KerasHub.

Only what gives its maker's features is taken. Pixels are scaled by the model's own mean and
deviation, at the run's `image_size` and with no centre crop.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dg_keras.errors import UserError
from dg_keras.networks.backbones.backbone import CONVOLUTIONAL_PYRAMID, Normalisation
from dg_keras.networks.backbones.hub_files import CONFIG, PREPROCESSOR, HubCheckpoint
from dg_keras.networks.backbones.siglip import TOWER_DEFAULTS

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
"""KerasHub's name for a family, by the start of timm's name for an architecture."""
TIMM_ARCHITECTURES = {
    "resnet": [f"resnet{x}" for x in (18, 26, 34, 50, 101, 152, "v2_50", "v2_101", "v2_152")],
    "densenet": ["densenet121", "densenet169", "densenet201"],
    "efficientnet": [f"efficientnet_{x}" for x in ("b0", "b1", "b2", "b3", "b4", "b5", "lite0")],
    "mobilenet": ["mobilenetv3_small_050", "mobilenetv3_small_100", "mobilenetv3_large_100"],
    "cspnet": ["cspdarknet53", "cspresnet50", "cspresnext50", "darknet53"],
    "vgg": ["vgg11", "vgg13", "vgg16", "vgg19"],
}
"""The architectures that give timm's features. KerasHub loads more, but pads them otherwise."""
DROPOUT_ARGUMENTS = {"drop_rate", "drop_path_rate", "drop_block_rate", "drop_connect_rate"}
HARMLESS_ARGUMENTS = {"num_classes", "global_pool", "in_chans"} | DROPOUT_ARGUMENTS
"""The `model_args` of timm that leave the last map of a prediction as it is."""
SWIN_EPSILON = 1e-5
UNUSED_KEYS = ("id2label", "label2id", "label_names", "label_descriptions", "pretrained_cfg")


def architecture_of(config: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Extract all that it takes to make a model's layers again, with its `family`."""
    family, activation = _family_of(config, name), "gelu"
    if family == "siglip":
        sizes = {"image_size": 224, "patch_size": 16}
        config = {**TOWER_DEFAULTS, **sizes, **config.get("vision_config", {})}
        activation = "gelu_pytorch_tanh"
    if family != "dinov3_vit" and config.get("hidden_act", activation) != activation:
        raise UserError(
            f"{name} uses {config['hidden_act']}, but KerasHub's {family} has only GELU."
        )
    kept = {key: value for key, value in config.items() if key not in UNUSED_KEYS}
    return {"qkv_bias": True, **kept, "family": family}


def _family_of(config: Mapping[str, Any], name: str) -> str:
    kind = config.get("model_type") or config.get("architecture")
    if "model_type" not in config:
        for start, family in TIMM_FAMILIES.items():
            if str(kind).startswith(start):
                return family
    elif kind in (*PLAIN_TRANSFORMERS, "swin"):
        return str(kind)
    raise UserError(
        f"{name} is a model of the kind {kind!r}, which cannot be a backbone here. Choose one "
        f"of transformers' {', '.join(PLAIN_TRANSFORMERS)} and swin, or of timm's "
        f"{', '.join(TIMM_FAMILIES)}; or save any Keras model as FILE.keras."
    )


def unfaithful(architecture: Mapping[str, Any], image_size: int) -> str | None:
    """Say why a checkpoint's features would differ from its maker's, and what to do; or None.

    These settings have no weights of their own, so such a checkpoint loads with no error.
    """
    family = architecture["family"]
    if family in TIMM_ARCHITECTURES:
        name, faithful = architecture["architecture"], TIMM_ARCHITECTURES[family]
        if name not in faithful:
            return f"KerasHub does not reproduce {name}. Choose one of: {', '.join(faithful)}."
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


def normalisation_of(checkpoint: HubCheckpoint) -> Normalisation:
    """Read how a model scales pixels, from timm's config or transformers' image processor."""
    if checkpoint.is_of_timm:
        config = checkpoint.json(CONFIG)
        config = config.get("pretrained_cfg", config)
        mean, std, factor = config["mean"], config["std"], 1 / 255
    else:
        config = checkpoint.json(PREPROCESSOR)
        mean, std, factor = 0, 1, 1
        if config.get("do_normalize", True):
            mean, std = config["image_mean"], config["image_std"]
        if config.get("do_rescale", True):
            factor = config.get("rescale_factor", 1 / 255)
    mean, std = (tuple((np.broadcast_to(x, 3) / factor).tolist()) for x in (mean, std))
    return Normalisation(mean, std)
