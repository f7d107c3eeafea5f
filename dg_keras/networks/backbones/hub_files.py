"""The files of pretrained models: on the Hugging Face Hub, pinned and checked, or in a folder."""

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
"""A model with a head keeps its backbone's weights under this."""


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

    def _checked_digest(self, path: Path) -> str:
        """Compute a file's SHA-256. For a large file on the Hub, that is its name in the cache."""
        facts, published = path.stat(), path.resolve().name
        digest = _digest(path, facts.st_size, facts.st_mtime_ns)
        if not self.folder and len(published) == len(digest) and published != digest:
            raise _discard(path, self.repository, self.revision)
        return digest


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
