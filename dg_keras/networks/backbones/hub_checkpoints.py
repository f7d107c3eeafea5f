"""Pretrained checkpoints: their files, on the Hugging Face Hub or in a folder, and their configs.

Only families that give their maker's features are taken. Pixels are scaled by the model's own mean
and deviation, at the run's `image_size` and with no centre crop. Nothing here imports KerasHub.
"""

import hashlib
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import safetensors.numpy

from dg_keras.errors import UserError
from dg_keras.files import sha256_of
from dg_keras.networks.backbones.backbone import CONVOLUTIONAL_PYRAMID, Normalisation

SCHEME = "hf://"
WEIGHTS, CONFIG, PREPROCESSOR = "model.safetensors", "config.json", "preprocessor_config.json"
_REMEDIES = {
    WEIGHTS: "Only weights in one safetensors file are read. Load the model with transformers "
    "or timm, save it to a folder in that form, and name the folder.",
    PREPROCESSOR: "It says how to scale pixels. Save the model and its image processor to one "
    "folder with save_pretrained, and name the folder.",
    CONFIG: "A backbone is a model that transformers or timm has saved.",
}
_HEADS_PREFIX = re.compile(r"^(vit|deit|swin|dinov2|dinov2_with_registers|model)\.")
"""The prefix under which a model with a head keeps its backbone's weights."""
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
TOWER_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "layer_norm_eps": 1e-6,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "hidden_act": "gelu_pytorch_tanh",
}
"""transformers' defaults, which it leaves out of the configs of SigLIP's towers."""


@dataclass(frozen=True)
class HubWeights:
    """One file of a built-in backbone, whose commit and checksum are known beforehand."""

    repository: str
    revision: str
    sha256: str
    file_name: str = WEIGHTS

    def path(self) -> Path:
        """Download the file once, and check it every time."""
        path = _download(self.repository, self.file_name, self.revision)
        if sha256_of(path) != self.sha256:
            raise _discard(path, self.repository, self.revision)
        return path

    def arrays(self) -> dict[str, np.ndarray]:
        return safetensors.numpy.load_file(self.path())


@dataclass(frozen=True)
class HubCheckpoint:
    """A model as transformers or timm saves it: a `folder`, or a `repository` at a commit."""

    folder: Path | None = None
    repository: str = ""
    revision: str = ""

    @classmethod
    def named(cls, name: str) -> "HubCheckpoint":
        """Find the checkpoint that a folder's path or `hf://OWNER/NAME[@REVISION]` stands for."""
        if not name.startswith(SCHEME):
            return cls(folder=Path(name).expanduser().absolute())
        parts = re.fullmatch(rf"{SCHEME}([\w.-]+/[\w.-]+)(?:@(\S+))?", name)
        if not parts:
            raise UserError(f"A hub model is hf://OWNER/NAME or hf://OWNER/NAME@REVISION: {name}")
        return cls(repository=parts[1], revision=_commit(parts[1], parts[2] or "main"))

    @property
    def name(self) -> str:
        """A name that means the same files from any working folder, and on any later day."""
        return str(self.folder or f"{SCHEME}{self.repository}@{self.revision}")

    @property
    def is_of_timm(self) -> bool:
        return "model_type" not in self.json(CONFIG)

    @property
    def files(self) -> list[Path]:
        """All the files that decide the features of an image."""
        names = [CONFIG, WEIGHTS] if self.is_of_timm else [CONFIG, WEIGHTS, PREPROCESSOR]
        return [self.file(name) for name in names]

    @property
    def sha256(self) -> str:
        return hashlib.sha256("".join(map(self._checked_digest, self.files)).encode()).hexdigest()

    def file(self, name: str) -> Path:
        if not self.folder:
            return _download(self.repository, name, self.revision)
        if not (self.folder / name).is_file():
            raise _absent(self.name, name)
        return self.folder / name

    def json(self, name: str) -> dict[str, Any]:
        content = self.file(name).read_bytes()
        try:
            return dict(json.loads(content))
        except (ValueError, TypeError) as error:
            raise UserError(f"The {name} of {self.name} is not a JSON object: {error}") from None

    def arrays(self) -> dict[str, np.ndarray]:
        path = self.file(WEIGHTS)
        self._checked_digest(path)
        try:
            return safetensors.numpy.load_file(path)
        except (safetensors.SafetensorError, TypeError) as error:
            raise UserError(f"Cannot read {path}: {error}. Copy or save it again.") from None

    def normalisation(self) -> Normalisation:
        """Read how the model scales pixels, from timm's config or transformers' image processor."""
        if self.is_of_timm:
            config = self.json(CONFIG)
            config = config.get("pretrained_cfg", config)
            mean, std, factor = config["mean"], config["std"], 1 / 255
        else:
            config = self.json(PREPROCESSOR)
            mean, std, factor = 0, 1, 1
            if config.get("do_normalize", True):
                mean, std = config["image_mean"], config["image_std"]
            if config.get("do_rescale", True):
                factor = config.get("rescale_factor", 1 / 255)
        mean, std = (tuple((np.broadcast_to(x, 3) / factor).tolist()) for x in (mean, std))
        return Normalisation(mean, std)

    def _checked_digest(self, path: Path) -> str:
        """Compute a file's SHA-256. A large Hub file must match its name in the cache."""
        facts, published = path.stat(), path.resolve().name
        digest = _digest(path, facts.st_size, facts.st_mtime_ns)
        if not self.folder and len(published) == len(digest) and published != digest:
            raise _discard(path, self.repository, self.revision)
        return digest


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


class CheckpointArrays:
    """A checkpoint in the form that KerasHub's converters read, with a note of what they leave."""

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.arrays = {_HEADS_PREFIX.sub("", key): values for key, values in arrays.items()}
        self.unread = set(self.arrays)

    def get_tensor(self, key: str) -> np.ndarray:
        key = _HEADS_PREFIX.sub("", key)
        if key not in self.arrays:
            raise UserError(f"The checkpoint has no {key}, which its config calls for.")
        self.unread.discard(key)
        return self.arrays[key]

    def port_weight(
        self, keras_variable: Any, hf_weight_key: str, hook_fn: Callable[..., Any] | None = None
    ) -> None:
        values = self.get_tensor(hf_weight_key)
        try:
            converted = hook_fn(values, list(keras_variable.shape)) if hook_fn else values
            keras_variable.assign(converted)
        except ValueError:
            raise UserError(
                f"The checkpoint's {hf_weight_key} has the shape {values.shape}, which does not "
                "fit its config."
            ) from None


@cache
def _commit(repository: str, revision: str) -> str:
    """Resolve a revision once in a process, so that all parts of a study mean the same files."""
    return _download(repository, CONFIG, revision).parent.name


@cache
def _digest(path: Path, size: int, modified: int) -> str:
    return sha256_of(path)


def _download(repository: str, file_name: str, revision: str) -> Path:
    from huggingface_hub import constants, errors  # Slow, and opening a model needs neither.

    hub = constants.ENDPOINT
    try:
        return Path(huggingface_hub.hf_hub_download(repository, file_name, revision=revision))
    except errors.GatedRepoError:
        raise UserError(
            f"{repository} is gated. Accept its terms at {hub}/{repository}, then run "
            "`hf auth login` or set HF_TOKEN."
        ) from None
    except errors.RepositoryNotFoundError:
        raise UserError(
            f"{hub} has no model {repository}. Check its name; if it is private, run "
            "`hf auth login` or set HF_TOKEN."
        ) from None
    except errors.RevisionNotFoundError:
        raise UserError(
            f"{repository} has no revision {revision}. Name a branch, a tag or a commit."
        ) from None
    except errors.RemoteEntryNotFoundError:
        raise _absent(SCHEME + repository, file_name) from None
    except Exception as error:  # Its HTTP and Xet clients' errors share no other base.
        cause = error.__cause__ or error  # "Not in the cache" may stand for any of them.
        reason = str(cause) or type(cause).__name__
        raise _failure(repository, file_name, revision, reason) from None


def _discard(path: Path, repository: str, revision: str) -> UserError:
    """Remove a downloaded file whose checksum is wrong, and return the error to raise."""
    # The snapshot's file is a link: unless its target goes too, it is only linked again.
    for damaged in (path.resolve(), path):
        damaged.unlink(missing_ok=True)
    reason = "the file has the wrong checksum, so it was discarded."
    return _failure(repository, path.name, revision, reason)


def _failure(repository: str, file_name: str, revision: str, reason: str) -> UserError:
    # A config comes first, and the model's other files would then be missing too.
    wanted = repository if file_name.endswith(".json") else f"{repository} {file_name}"
    return UserError(
        f"Could not download the weights {repository} from "
        f"{huggingface_hub.constants.ENDPOINT}: {reason}\n"
        f"Try again. Without a network, run `hf download {wanted} "
        f"--revision {revision}` on another machine and copy its Hugging Face cache "
        f"to {huggingface_hub.constants.HF_HUB_CACHE}."
    )


def _absent(model: str, name: str) -> UserError:
    return UserError(f"{model} has no {name}. {_REMEDIES.get(name, '')}".strip())
