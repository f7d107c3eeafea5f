"""Which runs may be combined, and which ones `sweep --combine` takes. Needs no TensorFlow."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, get_args

from dg_keras.config.keys import Config
from dg_keras.errors import DIVERGED, UserError, unknown
from dg_keras.files import sha256_of
from dg_keras.runs.continuation import identity
from dg_keras.runs.recorded import Combination, How, Recorded, RecordedMember
from dg_keras.runs.run_folder import RunFolder
from dg_keras.study.naming import groups_by, value_text
from dg_keras.study.plan_file import PlannedRun, Selection, SweepPlan
from dg_keras.study.records import Record, choose, read_record
from dg_keras.study.run_settings import differing
from dg_keras.tasks import task_named

_OF_THE_TEST = ["unseen", "split_scheme", "val_domains", "split_rule", "oracle"]
_OF_THE_INPUTS = ["image_size", "tile", "tile_scale"]
_ARCHITECTURE = ["detector", "backbone", "backbone's checksum", "pretrained", "tapped_blocks"]
_ARCHITECTURE += ["freeze", "lora", "norm", "hidden", "scale_features"]


class Member(NamedTuple):
    """A finished run that goes into an ensemble or a weight average."""

    folder: RunFolder
    config: Config
    recorded: Recorded

    @classmethod
    def at(cls, path: str | Path) -> "Member":
        folder = RunFolder(path)
        member = cls(folder, *folder.read_config())
        folder.read_results()  # It refuses an unfinished run.
        return member


def ways_in(given: str | Iterable[str]) -> list[How]:
    """Read the ways to combine from words such as `ensemble,average`."""
    words = given.split(",") if isinstance(given, str) else given
    asked = {word.strip().casefold() for word in words} - {""}
    if strange := asked - set(get_args(How)):
        raise unknown("way to combine", min(strange), get_args(How))
    return [how for how in get_args(How) if how in asked]


def combination_of(how: How, members: Sequence[Member], start: Path | None = None) -> Combination:
    """Make the record that a combined run keeps. With `start`, its paths are relative to that."""
    noted = []
    for folder, config, _ in members:
        path = folder.path.resolve()
        run = os.path.relpath(path, start.resolve()) if start else str(path)
        checksum = sha256_of(folder.results_file)
        noted.append(
            RecordedMember(
                run=run, algo=config.algo_name, seed=config.seed, results_checksum=checksum
            )
        )
    return Combination(how=how, members=noted)


def require_ensembles(task: str) -> None:
    if task != "classification":
        raise UserError(
            f"There are no ensembles for {task}. Average the weights instead, of runs that "
            "share a seed or an --init_from."
        )


def require_combinable(how: How, members: Sequence[Member]) -> None:
    for folder, _, recorded in members:
        if recorded.adaptations:
            raise UserError(f"{folder.path} is adapted. Combine first, and adapt an average.")
    _require_same(members, _test_and_inputs, "Runs that are combined must agree in that.")
    if how != "average":
        return
    _require_same(members, _architecture, "Weights are averaged within one architecture.")
    # The mean of linear heads gives the mean of their logits, wherever they began.
    _, config, recorded = members[0]
    if config.hidden or not task_named(recorded.task).caches_backbone(config):
        reason = (
            "So they began from different weights, and their average would be no working "
            "model. Average runs that share a seed or an --init_from."
        )
        _require_same(members, _start, reason)


def _test_and_inputs(member: Member) -> dict[str, Any]:
    recorded = member.recorded.model_dump(include={"task", "inputs", "classes"})
    return recorded | {key: getattr(member.config, key) for key in _OF_THE_TEST + _OF_THE_INPUTS}


def _architecture(member: Member) -> dict[str, Any]:
    values, method = identity(member.config, member.recorded), f"{member.config.algo_name}."
    of_network = [key for key in values if "." in key and not key.startswith(method)]
    keys = [*_ARCHITECTURE, *(key for key in of_network if not key.endswith(".score_threshold"))]
    return {key: values.get(key) for key in keys}


def _start(member: Member) -> dict[str, Any]:
    values, keys = identity(member.config, member.recorded), ["init_from"]
    if not values["init_from"]:
        keys += ["seed", "detector_weights's checksum"]
    return {key: values.get(key) for key in keys}


def _require_same(
    members: Sequence[Member], facts_of: Callable[[Member], dict[str, Any]], reason: str
) -> None:
    first, ours = members[0], facts_of(members[0])
    for other in members[1:]:
        theirs = facts_of(other)
        for key in differing([ours, theirs]):
            one, two = (value_text(side.get(key))[:200] for side in (ours, theirs))
            raise UserError(
                f"{first.folder.path.name} and {other.folder.path.name} differ in {key}: "
                f"{one} against {two}. {reason}"
            )


class PlannedCombination(NamedTuple):
    """One ensemble or average that a sweep's plan asks for."""

    planned: PlannedRun
    how: How
    members: list[Member]
    """Its runs, or none while any of them is unfinished."""

    def combination(self, root: Path) -> Combination:
        return combination_of(self.how, self.members, root / self.planned.folder)

    def record(self, root: Path) -> Record:
        """Read its results. They count as missing if its members have changed since."""
        found = read_record(root, self.planned)
        if self.members and (not found.results or found.combination == self.combination(root)):
            return found
        return Record(self.planned, found.folder)


def combined_rows(
    records: Sequence[Record], plan: SweepPlan
) -> tuple[dict[str, list[PlannedCombination]], dict[str, str]]:
    """Plan the combinations of one row's runs, by a label such as `ensemble of 3 seeds`.

    Returns:
        Those that are sound, and the reason for each label whose runs may not be combined.
    """
    rows, refusals = {}, {}
    counts = {
        "trials": len({run.planned.trial for run in records}),
        "seeds": len({run.planned.seed for run in records}),
    }
    for how, kind in itertools.product(plan.combine, counts):
        if counts[kind] > 1:
            label = f"{how} of {counts[kind]} {kind}"
            wanted = list(_combinations(how, kind, records, plan.selection))
            try:
                for each in filter(lambda each: each.members, wanted):
                    require_combinable(how, each.members)
                rows[label] = wanted
            except UserError as error:
                refusals[label] = str(error)
    return rows, refusals


def _combinations(
    how: How, kind: str, records: Sequence[Record], selection: Selection
) -> Iterator[PlannedCombination]:
    """Combine all of a seed's trials, or each seed's best on validation. No test score counts."""
    seeds = groups_by(records, lambda run: (run.planned.fold, run.planned.seed))
    groups: list[tuple[Record, Sequence[Record | None]]] = []
    if kind == "trials":
        for own in seeds:
            trials = [run for run in own if not run.planned.held_out]
            groups.append((own[0], [run for run in trials if DIVERGED not in (run.failure or "")]))
    else:
        for fold in groups_by(seeds, lambda own: own[0].planned.fold):
            groups.append((fold[0][0], [choose(own, selection).record for own in fold]))
    for first, runs in groups:
        members = [Member(r.folder, *r.stored) for r in runs if r and r.results and r.stored]
        place = {
            "folder": f"combined/{how}-of-{kind}-{first.planned.folder}",
            "trial": runs[0].planned.trial
            if runs and runs[0]
            else 0,  # It takes that run's config.
            "config": {},
            "extended_to": None,
        }
        is_ready = len(members) == len(runs)
        yield PlannedCombination(
            first.planned.model_copy(update=place), how, members if is_ready else []
        )
