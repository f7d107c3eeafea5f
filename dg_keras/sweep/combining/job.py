"""Scoring a combination of runs, and storing it as a run. It appears whole, or not at all."""

import json
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from dg_keras import files
from dg_keras.backend.failures import explained_failures
from dg_keras.backend.precision import exact_float32
from dg_keras.backend.seeding import callers_generators_kept
from dg_keras.data.splits.splitting import Splits
from dg_keras.errors import UserError
from dg_keras.runs.loaded_data import LoadedData
from dg_keras.runs.recorded import Combination
from dg_keras.runs.results import novelty, results
from dg_keras.runs.run_data import data_digest, fingerprint, split_as_configured
from dg_keras.runs.run_folder import RunFolder
from dg_keras.runs.seen_images import TrainedOn
from dg_keras.settings import private_paths
from dg_keras.sweep.combining.members import Member
from dg_keras.sweep.combining.models import Answers, Averaged, Ensembled
from dg_keras.tasks import task_named


class Job:
    def __init__(
        self,
        record: Combination,
        members: Sequence[Member],
        loaded: LoadedData,
        location: Mapping[str, Any] | None = None,
    ) -> None:
        """`location` holds the config keys that say where the data is now."""
        self.record, self.members, self.first = record, members, members[0]
        self.loaded, self.task = loaded, task_named(self.first.recorded.task)
        self.config = self.first.config.replace(export=False)
        today = self.config.replace(**location or {})
        self.dataset, self.facts = loaded.dataset(today), loaded.facts(today)
        own = [self._splits_of(member) for member in members]
        self.splits, self.notes = own[0], []
        trained = {example for splits in own for example in splits.parts["train"]}
        validation = "other_val" if self.config.oracle else "val"
        if not trained.isdisjoint(self.splits.parts.get(validation, ())):
            # In the config, so that `evaluate` and `adapt` find no such split either.
            self.config = self.config.replace(val_fraction=0)
            self.splits = split_as_configured(self.dataset, self.config)
            self.notes.append("It has no validation split: its members trained on each other's.")
        self.fingerprint = fingerprint(self.splits, self.facts)
        # A member that started from another run may have trained on images that are scored here.
        theirs = [TrainedOn.of_run(member.folder, self.dataset) for member in members]
        self.trained_on = TrainedOn.joined(theirs)
        self.splits = self.trained_on.left_out_of(self.splits, self.facts)

    def _splits_of(self, member: Member) -> Splits:
        """Of the first member's data, which must be this one's too."""
        splits = split_as_configured(self.dataset, member.config)
        if fingerprint(splits, self.facts) != member.recorded.data_fingerprint:
            raise UserError(
                f"{member.folder.path} did not run on {', '.join(self.config.sources)} as that is "
                "now. Runs that are combined must share their data, and it must be unchanged."
            )
        return splits

    def complete(self, target: Path, *, with_model: bool) -> None:
        kind = Averaged if self.record.how == "average" else Ensembled
        with files.atomic(target) as staged, explained_failures():
            folder = RunFolder(staged)
            with callers_generators_kept(), exact_float32():
                model = kind(self.members, self.facts, self.loaded)
                # First, since the threshold decides how many boxes a crowded image is given.
                counting = self._counting(model) if isinstance(model, Averaged) else {}
                answers = {
                    name: model.answers(self.dataset, name, examples)
                    for name, examples in self.splits.parts.items()
                    if name != "train"
                }
                self._store_results(folder, answers, counting)
                self.trained_on.write(folder)
                if with_model:
                    model.network().save(folder.model)
                    self._copy_parts(folder)

    def _counting(self, model: Averaged) -> dict[str, Any]:
        """The threshold is chosen as the members' were, or else is the mean of theirs."""
        predictor, parts = model.model.predictor, self.splits.parts
        if not self.task.counts_objects:
            return {}
        if val := parts.get("val"):
            sample = predictor.calibration_sample(self.config, parts["train"], val)
            judged = [*val, *sample]
            return predictor.calibrated(self.config, judged, lambda: model.model.answers(judged))[0]
        theirs = [m.folder.read_results().get("counting", {}) for m in self.members]
        mean = fmean(own.get("threshold", predictor.threshold) for own in theirs)
        predictor.network.score_threshold = threshold = round(mean, 4)
        return {"counting": {"threshold": threshold, "source": "members"}}

    def _store_results(
        self, folder: RunFolder, answers: Mapping[str, Answers], counting: dict[str, Any]
    ) -> None:
        first, task, scores = self.first.recorded, self.task, {}
        met = {domain for member in self.members for domain in member.recorded.trained_on}
        recorded = first.model_copy(
            update={
                "data_fingerprint": self.fingerprint,
                "inherited_domains": sorted(met - set(first.source_domains)) or None,
                "combination": self.record,
            }
        )
        folder.write_config(self.config, recorded)
        threshold = counting.get("counting", {}).get("threshold", 0.0)
        for name, found in answers.items():
            examples = self.splits.parts[name]
            scores[name] = task.store_split(folder, name, self.dataset, examples, found, threshold)
        members = [
            {**member.model_dump(), "run": private_paths.bare(member.run)}
            for member in self.record.members
        ]
        outcome = results(
            self.dataset,
            task.metric,
            self.splits,
            scores,
            algo=self.record.title,
            seed=self.config.seed,
            selection=self.first.folder.read_results()["selection"],
            steps=self.config.steps,
            **novelty(recorded.trained_on, self.splits.unseen, scores),
            **counting,
            data_fingerprint=recorded.data_fingerprint,
            data_digest=data_digest(self.dataset, self.facts),
            combination={**self.record.model_dump(), "members": members, "notes": self.notes},
        )
        files.write_text(folder.results_file, json.dumps(outcome, indent=1) + "\n")

    def _copy_parts(self, folder: RunFolder) -> None:
        own = self.first.folder
        code = [own.detector_code] if "detector" in self.config.user_code else []
        for part in filter(Path.exists, (own.backbone, own.hub_backbone, *code)):
            (shutil.copytree if part.is_dir() else shutil.copyfile)(part, folder.path / part.name)
