"""Which runs may be combined, as far as their folders tell. Needs no TensorFlow."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, get_args

from dg_keras.config.keys import Config
from dg_keras.errors import DIVERGED, UserError, unknown
from dg_keras.files import sha256_of
from dg_keras.runs.continuation import identity
from dg_keras.runs.recorded import Combination, How, Recorded, RecordedMember
from dg_keras.runs.run_folder import RunFolder
from dg_keras.study.naming import value_text
from dg_keras.study.plan_file import PlannedRun, SweepPlan
from dg_keras.study.records import Record, choose, read_record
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


# SEAM The rows that `sweep --combine` adds, and which runs each takes. Needs no TensorFlow.


FOLDER = "combined"


@dataclass(frozen=True)
class Wanted:
    planned: PlannedRun
    how: How
    members: list[Member]
    """Empty while any is unfinished."""

    def combination(self, root: Path) -> Combination:
        return record_of(self.how, self.members, root / self.planned.folder)

    def record(self, root: Path) -> Record:
        """It counts as missing if it was made of other runs, or of these as they once were."""
        found = read_record(root, self.planned)
        made = found.stored and found.stored.recorded.combination
        is_current = self.members and (not found.results or made == self.combination(root))
        return found if is_current else Record(self.planned, found.folder)


def combined_rows(
    records: Sequence[Record], plan: SweepPlan
) -> tuple[dict[str, list[Wanted]], dict[str, str]]:
    """For one row's runs, by a label such as `ensemble of 3 seeds`: its own, or why it has none."""
    rows, refusals = {}, {}
    for how in plan.combine:
        for kind, count, groups in _groups(records, plan):
            label = f"{how} of {count} {kind}"
            rows[label] = [_wanted(how, kind, place, runs) for place, runs in groups]
            try:
                for wanted in rows[label]:
                    if wanted.members:
                        require_combinable(how, wanted.members)
            except UserError as error:
                del rows[label]
                refusals[label] = str(error)
    return rows, refusals


Group = tuple[PlannedRun, list[Record | None]]
"""The run whose fold and seed it takes; and its members, with None for one that is awaited."""


def _groups(records: Sequence[Record], plan: SweepPlan) -> Iterator[tuple[str, int, list[Group]]]:
    """No test score takes part: all of a seed's trials, and each seed's best on validation."""
    places: dict[tuple[str, int], list[Record]] = defaultdict(list)
    for record in records:
        places[record.planned.fold, record.planned.seed].append(record)
    of_trials: list[Group] = []
    of_seeds: dict[str, Group] = {}
    for (fold, _), own in places.items():
        trials = [record for record in own if not record.planned.held_out]
        kept = [record for record in trials if DIVERGED not in (record.failure or "")]
        of_trials.append((trials[0].planned, [run if run.results else None for run in kept]))
        chosen = choose(own, plan.selection).record
        of_seeds.setdefault(fold, (trials[0].planned, []))[1].append(chosen)
    if (count := len({record.planned.trial for record in records})) > 1:
        yield "trials", count, of_trials
    if (count := len({record.planned.seed for record in records})) > 1:
        yield "seeds", count, list(of_seeds.values())


def _wanted(how: How, kind: str, place: PlannedRun, runs: Sequence[Record | None]) -> Wanted:
    ready = [(run, run.stored) for run in runs if run and run.stored]
    ready = ready if len(ready) == len(runs) else []
    own = {
        "folder": f"{FOLDER}/{how}-of-{kind}-{place.folder}",
        "trial": ready[0][0].planned.trial if ready else 0,  # Its config.yaml is that run's.
        "config": {},
        "extended_to": None,
    }
    members = [Member(run.folder, *stored) for run, stored in ready]
    return Wanted(place.model_copy(update=own), how, members)
