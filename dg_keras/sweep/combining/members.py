"""Which runs may be combined, as far as their folders tell. Needs no TensorFlow."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, get_args

from dg_keras.errors import UserError, unknown
from dg_keras.files import sha256_of
from dg_keras.runs.identity import identity
from dg_keras.runs.recorded import Combination, How, Recorded, RecordedMember
from dg_keras.runs.run_folder import RunFolder
from dg_keras.settings.config import Config
from dg_keras.sweep.row_names import value_text
from dg_keras.tasks import task_named

_OF_THE_TEST = ("unseen", "split_scheme", "val_domains", "split_rule", "oracle")
_OF_THE_INPUTS = ("image_size", "tile", "tile_scale")
_OF_THE_WEIGHTS = (
    *("detector", "backbone", "backbone's checksum", "pretrained", "tapped_blocks"),
    *("freeze", "lora", "norm", "hidden", "scale_features"),
)


@dataclass(frozen=True)
class Member:
    folder: RunFolder
    config: Config
    recorded: Recorded

    @classmethod
    def at(cls, path: str | Path) -> Self:
        folder = RunFolder(path)
        member = cls(folder, *folder.read_config())
        folder.read_results()
        return member

    @property
    def is_head(self) -> bool:
        """Whether its network takes features, ready-made or of a frozen backbone."""
        return task_named(self.recorded.task).caches_backbone(self.config)


def ways_in(given: str | Iterable[str]) -> list[How]:
    words = given.split(",") if isinstance(given, str) else given
    asked = {word.strip().casefold() for word in words} - {""}
    if strange := asked - set(get_args(How)):
        raise unknown("way to combine", min(strange), get_args(How))
    return [how for how in get_args(How) if how in asked]


def record_of(how: How, members: Sequence[Member], relative_to: Path | None = None) -> Combination:
    def place(folder: RunFolder) -> str:
        path = folder.path.resolve()
        return os.path.relpath(path, relative_to.resolve()) if relative_to else str(path)

    return Combination(
        how=how,
        members=[
            RecordedMember(
                run=place(member.folder),
                algo=member.config.algo_name,
                seed=member.config.seed,
                results_checksum=sha256_of(member.folder.results_file),
            )
            for member in members
        ],
    )


def require_combinable(how: How, members: Sequence[Member]) -> None:
    for member in members:
        if member.recorded.adaptations:
            raise UserError(
                f"{member.folder.path} is adapted. Combine first, and adapt an average."
            )
    _require_same(
        members,
        lambda member: {
            **member.recorded.model_dump(include={"task", "inputs", "classes"}),
            **{key: getattr(member.config, key) for key in (*_OF_THE_TEST, *_OF_THE_INPUTS)},
        },
        "Runs that are combined must agree in that.",
    )
    if how == "average":
        _require_same(members, _architecture, "Weights are averaged within one architecture.")
        # The mean of linear heads gives the mean of their logits, wherever they began.
        if not (members[0].is_head and not members[0].config.hidden):
            _require_same(
                members,
                _start,
                "So they began from different weights, and their average would be no working "
                "model. Average runs that share a seed or an --init_from.",
            )


def _architecture(member: Member) -> dict[str, Any]:
    values = identity(member.config, member.recorded)
    # A setting that is not the method's is the network's.
    own = [
        key for key in values if "." in key and not key.startswith(f"{member.config.algo_name}.")
    ]
    keys = [*_OF_THE_WEIGHTS, *(key for key in own if not key.endswith(".score_threshold"))]
    return {key: values.get(key) for key in keys}


def _start(member: Member) -> dict[str, Any]:
    values = identity(member.config, member.recorded)
    keys = ["init_from"] + ["seed", "detector_weights's checksum"] * (not values["init_from"])
    return {key: values.get(key) for key in keys}


def _require_same(
    members: Sequence[Member], facts_of: Callable[[Member], dict[str, Any]], reason: str
) -> None:
    first, ours = members[0], facts_of(members[0])
    for other in members[1:]:
        theirs = facts_of(other)
        for key in ours | theirs:
            if ours.get(key) != theirs.get(key):
                one, two = (value_text(side.get(key))[:200] for side in (ours, theirs))
                raise UserError(
                    f"{first.folder.path.name} and {other.folder.path.name} differ in {key}: "
                    f"{one} against {two}. {reason}"
                )
