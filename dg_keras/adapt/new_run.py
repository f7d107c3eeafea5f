"""Adapting a run's model, and storing it as a run. The folder appears whole, or not at all."""

import json
import logging
import shutil
from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass, replace
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from dg_keras import files, outputs
from dg_keras.adapt.evidence import FEWEST_LABELLED, OLD_MODEL, Change, adapting_of
from dg_keras.adapt.site_data import SiteImages
from dg_keras.adapt.supply import StoredModel
from dg_keras.assess.sheet import write_sheet
from dg_keras.backend.devices import exact_float32
from dg_keras.backend.failures import explained_failures
from dg_keras.backend.keras_internals import preserve_random_state
from dg_keras.config import private_paths, trust
from dg_keras.data.dataset import DomainDataset, Example, domains_of
from dg_keras.data.io.bands import choices_in_use
from dg_keras.data.io.image_facts import Facts, facts_of
from dg_keras.data.splits.splitting import Splits
from dg_keras.errors import UserError, counted
from dg_keras.export.saved_model import write_saved_model
from dg_keras.metrics.detection import DETECTION_ACCURACY
from dg_keras.metrics.scoring import positions_by_key
from dg_keras.predict import reference_making
from dg_keras.predict.reference import Reference
from dg_keras.runs import seen_images
from dg_keras.runs.recorded import Adaptation, Recorded
from dg_keras.runs.results import ADAPTED, domain_exposure, led_by, metric_for
from dg_keras.runs.run_data import dataset_of, fingerprint, split_as_configured
from dg_keras.runs.run_folder import RunFolder
from dg_keras.runs.seen_images import digest_of
from dg_keras.training.earlier_run import EarlierRun

log = logging.getLogger(__name__)

# SEAM The data that a run was trained on, if it is still here. Adapting must do without it too.


@dataclass(frozen=True)
class Sources:
    dataset: DomainDataset
    splits: Splits
    facts: Facts

    @property
    def parts(self) -> dict[str, list[Example]]:
        return self.splits.parts

    @classmethod
    def of(cls, run: EarlierRun, note: Callable[[str], Any] = log.info) -> "Sources | None":
        """None, with a `note` of why, if the data is gone or is no longer what the run had."""
        cause = "is gone or has changed"
        try:
            dataset = dataset_of(run.config, download=False)
            splits = split_as_configured(dataset, run.config)
            facts = facts_of(dataset.examples)
            if fingerprint(splits, facts) == run.recorded.data_fingerprint:
                return cls(dataset, splits, facts)
        except trust.UntrustedCode:
            cause = "has a reader that is not run without --trust_code"
        except Exception as error:  # A user's own reader may raise anything.
            log.debug("The run's data cannot be read: %s", error)
        note(
            f"The run's own data {cause}, so none was replayed, and what the new model scores on "
            "it is not known."
        )
        return None

    def among(self, digests: Collection[str]) -> set[Example]:
        """Those of its examples whose image is one of these."""
        everything = chain.from_iterable(self.parts.values())
        return {example for example in everything if digest_of(example, self.facts) in digests}

    def to_replay(self, count: int, seed: int, barred: Collection[Example]) -> list[Example]:
        """Training examples, taken in turn from each domain and class."""
        train = [example for example in self.parts["train"] if example not in barred]
        train = [train[at] for at in np.random.default_rng(seed).permutation(len(train))]
        kinds = sorted(positions_by_key([repr((e.domain, e.label)) for e in train]).values())
        return [train[at] for turn in zip_longest(*kinds) for at in turn if at is not None][:count]


QUICK_PIXELS = 10**8
"""Scoring more than this many waits to be asked for: they are some 400 images of 512 px."""
DISPUTED, MOST_DISPUTED = "to_label.csv", 30
UNTESTABLE = (
    f"No change can be tested: that takes labels on {FEWEST_LABELLED} images that the run was not "
    "trained on, each of another group, and no two of them copies or shots of one burst."
)
INHERITED = (
    *("format", "algo", "dataset", "seed", "selected_step", "steps", "counting"),
    *("data_fingerprint", "data_digest"),
)
"""The keys of results.json that adapting leaves true."""


def complete(
    run: EarlierRun, given: SiteImages, record: Adaptation, target: RunFolder, score: bool | None
) -> None:
    with outputs.claimed([target.path]):
        _require_empty(target)
        # The folder is staged first, so that a place which cannot be written costs no work.
        with files.atomic(target.path) as staged:
            with explained_failures(), preserve_random_state(), exact_float32():
                job = Job(run, given, record)
                job.store(RunFolder(staged), job.adapt(), score)
            _require_empty(target)


def _require_empty(target: RunFolder) -> None:
    """A run is never replaced, not even one that is just as another `adapt` wrote it."""
    if target.path.exists() and any(target.path.iterdir()):
        raise UserError(f"{target.path} has been filled meanwhile. Choose another --out.")


class Job:
    def __init__(self, run: EarlierRun, given: SiteImages, record: Adaptation) -> None:
        self.run, self.given, self.record = run, given, record
        self.seen = [*seen_images.read(run.folder), *given.seen]
        self.notes = list(given.notes)
        self.sources = Sources.of(run, self.notes.append)
        self.model = StoredModel(run, given.facts | (self.sources.facts if self.sources else {}))
        self.trained_on = seen_images.TrainedOn.of_run(run.folder)
        learnt = self.trained_on.among(given.site.labelled, given.facts)
        self.site = replace(given.site, learnt=learnt)

    def adapt(self) -> Change:
        site, adapting, replayed = self.site, adapting_of(self.model.task), []
        if self.sources:
            own = self.sources.among({row.digest for row in self.given.seen})
            replayed = self.sources.to_replay(adapting.REPLAYED, self.record.seed, own)
        if site.learnt:
            self.notes.append(
                f"The run was trained on {len(site.learnt):,} of the labelled images, such as "
                f"{min(e.name for e in site.learnt)}, so they are left out of the scores."
            )
        sizes = counted(len(site.labelled), "labelled image"), f"{len(site.unlabelled):,}"
        log.info("Adapting %s to %s and %s without labels.", self.run.folder.path, *sizes)
        return adapting.adapt(self.model.predictor, site, replayed, self.model, self.record.seed)

    def store(self, folder: RunFolder, change: Change, score: bool | None) -> None:
        old, recorded, predictor = self.run.folder, self._recorded(), self.model.predictor
        folder.write_config(self.run.config, recorded)
        for part in (old.backbone, old.hub_backbone):
            _copy(part, folder)
        if "detector" in self.run.config.user_code:
            _copy(old.detector_code, folder)
        if change.kept == OLD_MODEL:
            _copy(old.model, folder)
        else:
            predictor.network.save(folder.model)
        seen_images.write(folder, self.seen)
        self.trained_on.plus(self.site.labelled, self.given.facts).write(folder)
        self._store_reference(folder, change)
        self._store_disputed(folder, change)
        if self.run.config.export:
            backbone = self.model.backbone
            whole = predictor.on_top_of(backbone.layer) if backbone else predictor
            write_saved_model(whole, folder.saved_model, recorded)
        before, scores = old.read_results(), self._scores(folder, score)
        tested = scores["test"]["domains"] if "test" in scores else ()
        metric = before["metric"]
        if (
            self.sources and metric == DETECTION_ACCURACY
        ):  # An older run may lead with the wrong one.
            metric = metric_for(self.sources.dataset, self.sources.splits)
        results = {
            **{key: before[key] for key in INHERITED if key in before},
            "selection": ADAPTED,
            **led_by(metric, scores),
            **domain_exposure(recorded.trained_on, tested, scores),
            **change.of_results,
            "adaptation": self._account(recorded, change, before),
        }
        files.write_text(folder.results_file, json.dumps(results, indent=1) + "\n")

    def _account(
        self, recorded: Recorded, change: Change, before: dict[str, Any]
    ) -> dict[str, Any]:
        """What was kept and why. It names no folder, since results travel."""
        record = recorded.adaptations[-1]  # type: ignore[index]
        reasons = [found.in_words(model) for model, found in change.evidence.items()]
        notes = [*reasons, *change.notes, *self.notes]
        if self.site.labelled and not self.site.can_test(self.site.tested):
            notes.insert(0, UNTESTABLE)
        earlier = before.get("adaptation", {}).get("validation_before")
        return {
            **record.model_dump(),
            "run": private_paths.bare(record.run),
            "site": [private_paths.bare(place) for place in record.site],
            "kept": change.kept,
            "cross_validation": change.cross_validation,
            "evidence": {model: asdict(found) for model, found in change.evidence.items()},
            "classes": change.classes,
            "validation_before": before["splits"].get("val", earlier),
            "notes": [private_paths.without_folders(note) for note in notes],
        }

    def _store_disputed(self, folder: RunFolder, change: Change) -> None:
        """Labels tell two models apart only on images where they differ."""
        if not (disputed := change.disputed):
            return
        note = (
            f"A refit would give another class to {counted(len(disputed), 'image')} without labels."
        )
        if len(disputed) >= FEWEST_LABELLED:
            order = np.random.default_rng(self.record.seed).permutation(len(disputed))
            chosen = [disputed[at] for at in order[:MOST_DISPUTED]]
            named = {self.given.stored_names[example.name]: example.source for example in chosen}
            column = adapting_of(self.model.task).SHEET_COLUMN
            write_sheet(folder.path / DISPUTED, [column], dict.fromkeys(named, ()), named)
            note += (
                f" To test it, fill in the {len(named)} rows of this run's {DISPUTED}. Then repeat "
                "the command with that file as a --dataset, and another --out."
            )
        change.notes.append(note)

    def _recorded(self) -> Recorded:
        """The site goes by the names that the run's own data gives it, too."""
        same = self.sources.among({row.digest for row in self.seen}) if self.sources else ()
        domains = sorted({*self.record.domains, *domains_of(same)})
        own, recorded = self.record.model_copy(update={"domains": domains}), self.run.recorded
        bands, ranges = choices_in_use(example.source for example in self.given.facts)
        changes = {
            "adaptations": [*(recorded.adaptations or ()), own],
            "bands_by_count": (recorded.bands_by_count or {}) | bands or None,
            "ranges_by_type": (recorded.ranges_by_type or {}) | ranges or None,
        }
        return recorded.model_copy(update=changes)

    def _store_reference(self, folder: RunFolder, change: Change) -> None:
        """One that the old run lacks is made here, since nothing may be written there."""
        site, model = self.given.site, (self.model.predictor, self.model.backbone)
        if stored := Reference.read(self.run.folder.reference):
            stored.write(folder.reference)  # An older file also holds pictures, which stay behind.
        elif self.sources:
            train, on_vectors = self.sources.parts["train"], bool(model[0].feature_width)
            count = reference_making.affordable_count(self.run.config, len(train), on_vectors)
            reference_making.make_reference(*model, train, self.sources.facts, count).write(
                folder.reference
            )
        else:
            self.notes.append("Like the old run, it needs its training data once to be assessed.")
            return
        if change.kept != OLD_MODEL and site.labelled:  # Nobody has looked at the others.
            named = {example.name: example.source for example in site.labelled}
            reference_making.extend_reference(
                folder, folder, named, "+".join(self.record.domains), model
            )

    def _scores(self, folder: RunFolder, wanted: bool | None) -> dict[str, Any]:
        """On the run's own splits, less the images that it or the old run learnt from."""
        if not (sources := self.sources) or wanted is False:
            return {}
        parts = {name: part for name, part in sources.parts.items() if name != "train"}
        if wanted is None and not self._is_quick([e for part in parts.values() for e in part]):
            self.notes.append(
                "Its own val and test splits are large, so they were not scored. "
                "`dg-keras evaluate` scores them."
            )
            return {}
        predictor, task, scores = self.model.predictor, self.model.task, {}
        trained_on = self.trained_on.plus(self.site.labelled, self.given.facts)
        for name, part in parts.items():
            learnt = trained_on.among(part, sources.facts)
            examples = [example for example in part if example not in learnt]
            if left_out := len(part) - len(examples):
                self.notes.append(
                    f"Its {name} scores leave out {counted(left_out, 'image')} that it learnt from."
                )
            if examples:
                found = predictor.by_name(examples, self.model.inputs(examples))
                scores[name] = task.store_split(
                    folder, name, sources.dataset, examples, found, predictor.threshold
                )
        return scores

    def _is_quick(self, examples: list[Example]) -> bool:
        model = self.model
        views = len(model.task.epoch(model.config, examples, model.facts))
        return (
            bool(model.predictor.feature_width)
            or views * model.predictor.image_size**2 <= QUICK_PIXELS
        )


def _copy(part: Path, folder: RunFolder) -> None:
    if part.exists():
        (shutil.copytree if part.is_dir() else shutil.copyfile)(part, folder.path / part.name)
