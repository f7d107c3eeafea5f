"""Carry a detector's weights over to one with other classes, settings or precision."""

from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np

from dg_keras.backend.keras_internals import all_layers
from dg_keras.errors import UserError, unknown
from dg_keras.networks.backbones.transformer import Adapter
from dg_keras.networks.detection.detector import ASSIGNED, Detector, constructor_keywords

BACKBONE_SETTINGS = {"freeze": "frozen_stages", "frozen_stages": "frozen_stages", "norm": "norm"}
"""The settings that go to a backbone, each with its key in the backbone's config."""
NOT_SETTINGS = {"name", "trainable", "dtype", "backbone", "model", "num_classes", ASSIGNED}


def rebuild_detector(
    source: Detector, num_classes: int, settings: dict[str, Any], *, keep_classes: bool
) -> Detector:
    """Copy a detector with other settings, and with new class layers unless `keep_classes`."""
    target = source.untrained_copy(_edited_config(source, settings), num_classes)
    if shapes := source.get_build_config():
        target.build_from_config(shapes)
    layers = [] if keep_classes else target.class_layers()
    fresh = {id(weight) for layer in layers for weight in layer.weights}
    # New adapters change nothing yet, so a detector without any fits one with them.
    added = set() if _adapter_weights(source) else _adapter_weights(target)
    weights = [weight for weight in target.weights if id(weight) not in added]
    pairs = zip(weights, source.weights, strict=False)
    copied = [(new, old) for new, old in pairs if id(new) not in fresh]
    if len(weights) != len(source.weights) or any(a.shape != b.shape for a, b in copied):
        raise UserError(
            f"The trained weights do not fit a detector with these settings: {settings}. "
            "Leave out those that change the size of a layer."
        )
    for new, old in copied:
        new.assign(old.numpy())
    return target


def with_classes(
    source: Detector, num_classes: int, kept: Mapping[int, int], settings: dict[str, Any]
) -> Detector:
    """Copy a detector for new classes, keeping those that `kept` maps to the source's ids.

    `settings` are as `load_detector` takes them.
    """
    if num_classes == source.num_classes and kept == {at: at for at in range(num_classes)}:
        return rebuild_detector(source, num_classes, settings, keep_classes=True)
    target = rebuild_detector(source, num_classes, settings, keep_classes=False)
    for new, old in zip(target.class_layers(), source.class_layers(), strict=True):
        ours, theirs = target.class_outputs(new), source.class_outputs(old)
        if ours is not None and theirs is not None:
            copy_classes(new, old, ours, theirs, kept)
        elif [w.shape for w in new.weights] == [w.shape for w in old.weights]:
            new.set_weights(old.get_weights())
    return target


def copy_classes(
    new: keras.Layer,
    old: keras.Layer,
    new_outputs: np.ndarray,
    old_outputs: np.ndarray,
    kept: Mapping[int, int],
) -> None:
    """Copy the outputs of the `kept` classes, and those of no class, such as the background's.

    Row c of `new_outputs` or `old_outputs` lists class c's. `kept` maps new ids to old ones.
    """
    for ours, theirs in zip(new.weights, old.weights, strict=True):
        values, known = ours.numpy(), theirs.numpy()
        if values.shape[:-1] != known.shape[:-1]:
            return
        shared = np.setdiff1d(np.arange(values.shape[-1]), new_outputs)
        values[..., shared] = known[..., shared]
        for new_id, old_id in kept.items():
            values[..., new_outputs[new_id]] = known[..., old_outputs[old_id]]
        ours.assign(values)


def _adapter_weights(detector: Detector) -> set[int]:
    adapters = (layer for layer in all_layers(detector) if isinstance(layer, Adapter))
    return {id(weight) for adapter in adapters for weight in adapter.weights}


def _edited_config(source: Detector, settings: dict[str, Any]) -> dict[str, Any]:
    config = source.get_config()
    names = {*config, *constructor_keywords(type(source))} - NOT_SETTINGS
    places = {name: (config, name) for name in names}
    places |= {name: (config[ASSIGNED], name) for name in config.get(ASSIGNED, ())}
    for part in list(_dictionaries(config)):
        if isinstance(part.get("dtype"), dict):
            del part["dtype"]  # A layer with no policy of its own takes the global one.
        if "frozen_stages" in part:
            keys = {**BACKBONE_SETTINGS, "lora": "lora"}
            places |= {name: (part, key) for name, key in keys.items() if key in part}
    for name, value in settings.items():
        if name in places:
            owner, key = places[name]
            owner[key] = value
        elif name not in BACKBONE_SETTINGS:
            raise unknown(f"{type(source).__name__} setting", name, places)
    return config


def _dictionaries(tree: Any) -> Iterator[dict[str, Any]]:
    if isinstance(tree, dict):
        yield tree
        tree = list(tree.values())
    if isinstance(tree, list | tuple):
        for branch in tree:
            yield from _dictionaries(branch)
