"""The steps of `adapt`: read the site, refit a copy of the model, and store it as a new run."""

import logging
import os
import shutil
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from itertools import accumulate, chain, takewhile, zip_longest
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from dg_keras import files, outputs
from dg_keras.adapt import classifier, detector
from dg_keras.adapt.evidence import FEWEST_LABELLED, OLD_MODEL, Change
from dg_keras.adapt.site_data import Site, path_of, read_site
from dg_keras.adapt.site_scale import with_scale
from dg_keras.assess.assessing import short_names
from dg_keras.assess.sheet import write_sheet
from dg_keras.assess.unlabelled import Validation, validation_of
from dg_keras.backend.devices import exact_float32
from dg_keras.backend.failures import explained_failures
from dg_keras.backend.keras_internals import preserve_random_state
from dg_keras.cache.feeder import Feeder
from dg_keras.config import private_paths, trust
from dg_keras.data.class_names import other_class
from dg_keras.data.dataset import DomainDataset, Example, domains_of
from dg_keras.data.io.bands import choices_in_use
from dg_keras.data.io.image_facts import Facts, facts_of
from dg_keras.data.prediction import Prediction
from dg_keras.data.splits.splitting import Splits
from dg_keras.errors import UserError, counted
from dg_keras.export.saved_model import write_saved_model
from dg_keras.metrics.detection import DETECTION_ACCURACY
from dg_keras.metrics.scoring import positions_by_key
from dg_keras.predict.domain_scales import DomainScales
from dg_keras.predict.model import Model, in_tiles
from dg_keras.predict.predictor import Predictor
from dg_keras.predict.reference import Reference
from dg_keras.predict.reference_making import TrainingData, extend_reference, sample_of
from dg_keras.runs import seen_images
from dg_keras.runs.recorded import Adaptation, Recorded, band_choice
from dg_keras.runs.results import ADAPTED, Results, domain_exposure, led_by, metric_for
from dg_keras.runs.run_data import dataset_of, fingerprint, split_as_configured
from dg_keras.runs.run_folder import RunFolder
from dg_keras.runs.seen_images import SeenImage, TrainedOn, digest_of

log = logging.getLogger(__name__)
BY_TASK = {"classification": classifier, "detection": detector}
"""Each task's module. It has `refit`; `REPLAYED`, the number of training images to mix with the
site's; and `MOST_UNLABELLED`, the number of images without labels that it can learn from."""
MOST_CACHED_PIXELS, MOST_NEW_PIXELS = 2**25, 2**22
"""The most of a split that is scored unasked: 128 images of 512 px, if all but 16 are cached."""
INHERITED = (
    "algo dataset seed selected_step steps counting match_distance data_fingerprint data_digest"
)
"""The keys of results.json that adapting leaves true. What was expected of new sites is not."""


def adapt(
    original: Model,
    images: Any = None,
    *,
    dataset: Any = None,
    out: str | Path,
    columns: str | Mapping[str, str] | None = None,
    new_classes: str | Sequence[str] | None = None,
    seed: int = 0,
    score: bool | None = None,
    bands: Any = None,
    value_range: Any = None,
) -> Results:
    """Do what `Run.adapt` describes. The new folder appears whole, or not at all."""
    if not 0 <= seed < 2**32:
        raise UserError(f"The seed must be from 0 to {2**32 - 1}, not {seed}.")
    target = RunFolder(Path(out).expanduser().resolve())
    if target.path.is_relative_to(original.path.resolve()):
        raise UserError(f"Adapting never changes a run. Choose an --out outside {original.path}.")
    with trust.granted(original.trust_code):
        model = Model(original.path, trust_code=original.trust_code)  # A copy, to be changed.
        if model.recorded.combination and model.recorded.combination.how == "ensemble":
            raise UserError(
                f"{model.path} is an ensemble, which cannot learn further. Adapt one of its "
                "members, or the average of their weights."
            )
        task = BY_TASK[model.task.name]
        choice = band_choice(model.recorded, bands, value_range)
        sources = dataset if isinstance(dataset, list | tuple) else [dataset]
        sources = [source for source in sources if source is not None]
        new = [new_classes] if isinstance(new_classes, str) else list(map(str, new_classes or ()))
        site = read_site(model, images, sources, new, choice, task.MOST_UNLABELLED, seed, columns)
        places: list[Any] = [images] if isinstance(images, str | os.PathLike) else []
        places += sources
        record = Adaptation(
            run=str(model.path.resolve()),
            model_checksum=files.sha256_of(model.folder.model),
            site=[str(path_of(place) or getattr(place, "name", place)) for place in places],
            domains=domains_of([*site.labelled, *site.unlabelled]),
            labelled=len(site.labelled),
            unlabelled=len(site.unlabelled),
            data_fingerprint=site.fingerprint(),
            seed=seed,
        )
        if _is_finished(target, record):
            log.info("The adaptation in %s has already finished.", out)
        else:
            _require_empty(target)
            # The folder is staged first, so that a place which cannot be written costs no work.
            with outputs.claimed([target.path]), files.atomic(target.path) as staged:
                with explained_failures(), preserve_random_state(), exact_float32():
                    run = NewRun(model, site, record)
                    change = task.refit(model, run.feeder, run.site, run.replayed, seed)
                    run.write(RunFolder(staged), change, score)
                _require_empty(target)  # Another adapt may have ended just before the claim.
    return Results(target.read_results(), run=str(Path(out).expanduser()))


def _is_finished(target: RunFolder, wanted: Adaptation) -> bool:
    if not (target.results_file.exists() and target.model.exists()):
        return False
    keys = {"model_checksum", "data_fingerprint", "seed"}
    stored = target.read_config()[1].adaptations
    return bool(stored) and stored[-1].model_dump(include=keys) == wanted.model_dump(include=keys)


def _require_empty(target: RunFolder) -> None:
    """Refuse to replace a run, even one that is just as another `adapt` wrote it."""
    if target.path.is_file() or (target.path.exists() and any(target.path.iterdir())):
        fault = "holds another run" if target.config_file.exists() else "is not an empty folder"
        raise UserError(f"{target.path} {fault}, and is never overwritten. Choose another --out.")


@dataclass(frozen=True)
class SourceData:
    """The data that a run was trained on. Adapting must do without it too."""

    dataset: DomainDataset
    splits: Splits
    facts: Facts

    @classmethod
    def of(cls, model: Model, notes: list[str]) -> "SourceData | None":
        """Read the run's data; or, if it is gone or has changed, add a note that says so."""
        cause = "is gone or has changed"
        try:
            dataset = dataset_of(model.config, download=False)
            splits, facts = split_as_configured(dataset, model.config), facts_of(dataset.examples)
            if fingerprint(splits, facts) == model.recorded.data_fingerprint:
                return cls(dataset, splits, facts)
        except trust.UntrustedCode:
            cause = "has a reader that is not run without --trust_code"
        except Exception as error:  # A user's own reader may raise anything.
            log.debug("The run's data cannot be read: %s", error)
        notes.append(
            f"The run's own data {cause}, so none was replayed, and what the new model scores on "
            "it is not known."
        )
        return None

    def among(self, seen: Collection[SeenImage]) -> set[Example]:
        digests = {image.digest for image in seen}
        everything = chain.from_iterable(self.splits.parts.values())
        return {example for example in everything if digest_of(example, self.facts) in digests}

    def to_replay(self, count: int, seed: int, barred: Collection[Example] = ()) -> list[Example]:
        train = [example for example in self.splits.parts["train"] if example not in barred]
        return _in_turns(train, seed)[:count]


def _in_turns(examples: Sequence[Example], seed: int) -> list[Example]:
    """Shuffle examples, and take them in turn from each domain and class."""
    mixed = [examples[at] for at in np.random.default_rng(seed).permutation(len(examples))]
    kinds = sorted(positions_by_key([repr((e.domain, e.label)) for e in mixed]).values())
    return [mixed[at] for turn in zip_longest(*kinds) for at in turn if at is not None]


class NewRun:
    """A copy of a run's `model`, fed as that run fed it, to be refitted and then written."""

    def __init__(self, model: Model, site: Site, record: Adaptation) -> None:
        images = f"{counted(record.labelled, 'labelled image')} and {record.unlabelled:,}"
        log.info("Adapting %s to %s without labels.", model.path, images)
        self.model, self.record, self.notes = model, record, list(site.notes)
        self.scale_notes: list[str] = []
        self.sampled = Validation()  # What a sample of val shows of a changed classifier.
        self.sources = SourceData.of(model, self.notes)
        self.facts = site.facts | (self.sources.facts if self.sources else {})
        self.feeder = Feeder(model.config, model.recorded, self.facts, model.backbone)
        self.feeder.attach(model.predictor)
        trained_on = TrainedOn.of_run(model.folder)
        self.trained_on = trained_on.plus(site.labelled, site.facts)
        self.site = replace(site, trained_on=trained_on.among(site.labelled, site.facts))
        if model.task.counts_objects:
            self.site, self.scale_notes = with_scale(model, self.feeder, self.site, record.seed)
        if known := self.site.trained_on:
            self.notes.append(
                f"The run was trained on {len(known):,} of the labelled images, such as "
                f"{min(example.name for example in known)}, so they are left out of the scores."
            )
        self._names = short_names([e.name for e in chain(site.labelled, site.unlabelled)])
        self._seen = [
            SeenImage(self._names[example.name], digest_of(example, site.facts), is_labelled)
            for is_labelled, examples in ((True, site.labelled), (False, site.unlabelled))
            for example in examples
        ]
        # These keep the sources from being forgotten. An earlier adaptation's site is not replayed.
        self.replayed: list[Example] = []
        if self.sources:
            count, barred = BY_TASK[model.task.name].REPLAYED, self.sources.among(self._seen)
            self.replayed = self.sources.to_replay(count, record.seed, barred)

    def write(self, folder: RunFolder, change: Change, score: bool | None) -> None:
        model, old = self.model, self.model.folder
        seen = seen_images.read_adapted_to(old) + self._seen
        recorded = self._recorded(seen, change)
        folder.write_config(model.config, recorded)
        kept = [old.backbone, old.hub_backbone]
        if "detector" in model.config.user_code:
            kept.append(old.detector_code)
        if change.kept == OLD_MODEL:
            kept.append(old.model)
        else:
            model.predictor.network.save(folder.model)
        for part in filter(Path.exists, kept):
            copy = shutil.copytree if part.is_dir() else shutil.copyfile
            copy(part, folder.path / part.name)
        seen_images.write_adapted_to(folder, seen)
        self.trained_on.write(folder)
        at_site = in_tiles(model.predictor, self.site.tiles)
        self._write_reference(folder, change, at_site)
        self._write_to_label(folder, change)
        if model.config.export:
            write_saved_model(at_site, folder.saved_model, recorded, model.backbone)

        before, scores = model.results, self._scores(folder, recorded, at_site, change, score)
        metric = before["metric"]
        if self.sources and metric == DETECTION_ACCURACY:  # F1 may suit its data better.
            metric = metric_for(self.sources.dataset, self.sources.splits)
        tested = scores["test"]["domains"] if "test" in scores else ()
        results = {
            **{key: before[key] for key in INHERITED.split() if key in before},
            "selection": ADAPTED,
            **led_by(metric, scores),
            **domain_exposure(recorded.trained_on, tested, scores),
            **change.results,
            "adaptation": self._account(recorded.adaptations[-1], change),
        }
        folder.write_results(results)

    def _recorded(self, seen: list[SeenImage], change: Change) -> Recorded:
        # The site goes by the names that the run's own data gives it, too.
        same = self.sources.among(seen) if self.sources else ()
        domains = sorted({*self.record.domains, *domains_of(same)})
        found = {"domains": domains, "scale": self.site.scale, "tiles": self.site.tiles}
        found["added_classes"] = change.added_classes
        own, old = self.record.model_copy(update=found), self.model.recorded
        bands, ranges = choices_in_use(example.source for example in self.site.facts)
        changes = {
            "classes": [*old.classes, *change.added_classes],
            "adaptations": [*old.adaptations, own],
            "bands_by_count": old.bands_by_count | bands,
            "ranges_by_type": old.ranges_by_type | ranges,
        }
        return old.model_copy(update=changes)

    def _account(self, record: Adaptation, change: Change) -> dict[str, Any]:
        """Say what was kept and why. No folder is named, since results get shared."""
        before, notes = self.model.results, list(self.scale_notes)
        if self.site.labelled and not self.site.can_test(self.site.tested):
            notes.append(
                f"No change can be tested: that takes labels on {FEWEST_LABELLED} images that the "
                "run was not trained on, each of another group, and no two of them copies or shots "
                "of one burst."
            )
        notes += [evidence.in_words(name) for name, evidence in change.evidence.items()]
        earlier = before.get("adaptation", {}).get("validation_before")
        is_as_before = change.kept == OLD_MODEL and not self.model.task.counts_objects
        calibration = validation_of(self.model) if is_as_before else self.sampled
        return {
            **record.model_dump(),
            "run": private_paths.bare(record.run),
            "site": [private_paths.bare(place) for place in record.site],
            "kept": change.kept,
            "cross_validation": change.cross_validation,
            "evidence": {name: asdict(evidence) for name, evidence in change.evidence.items()},
            "classes": change.classes,
            "validation_before": before["splits"].get("val", earlier),
            **({"calibration": calibration._asdict()} if calibration.images else {}),
            "notes": list(map(private_paths.without_folders, notes + change.notes + self.notes)),
        }

    def _write_to_label(self, folder: RunFolder, change: Change) -> None:
        if len(change.to_label) < FEWEST_LABELLED:
            return
        named = {self._names[example.name]: example.source for example in change.to_label}
        write_sheet(folder.path / "to_label.csv", ["label"], dict.fromkeys(named, ()), named)
        further = "a further" if self.site.labelled else "its"
        change.notes.append(
            f"For a better model, label the {len(named)} images in this run's to_label.csv. Write "
            f"`{other_class(self.model.classes)}` for one of none of the classes. Then repeat the "
            f"command with that file as {further} --dataset, and another --out."
        )

    def _write_reference(self, folder: RunFolder, change: Change, at_site: Predictor) -> None:
        """Copy or make what `assess` compares images with, and add the site's labelled images."""
        model = self.model
        if not model.reference and self.sources:  # Nothing may be written into the old run.
            data = TrainingData(self.sources.splits.parts["train"], self.facts, is_unchanged=True)
            model.reference = sample_of(model, data).reference
        if not model.reference:
            self.notes.append("Like the old run, it needs its training data once to be assessed.")
        elif change.kept == OLD_MODEL:
            model.reference.write(folder.reference)
        else:  # Only the labelled images, since nobody has looked at the others.
            named = {example.name: example.source for example in self.site.labelled}
            extend_reference(model, folder, named, "+".join(self.record.domains), at_site)

    def _scores(
        self,
        folder: RunFolder,
        recorded: Recorded,
        at_site: Predictor,
        change: Change,
        wanted: bool | None,
    ) -> dict[str, Any]:
        """Score the run's own splits, less the images that it or the old run learnt from.

        Unless that is `wanted`, only those that are quick to score.
        """
        if not self.sources or wanted is False:
            return {}
        model, sources, scores = self.model, self.sources, {}
        scales, reference = DomainScales(model.config, recorded), Reference.read(folder.reference)

        def predicted(examples: Sequence[Example]) -> dict[str, Prediction]:
            inputs = self.feeder.inputs(examples)
            return scales.predict(model.predictor, examples, inputs, reference, at_site)

        parts = {name: part for name, part in sources.splits.parts.items() if name != "train"}
        for name, part in parts.items():
            learnt = self.trained_on.among(part, sources.facts)
            examples = [example for example in part if example not in learnt]
            if not (wanted or self._is_quick(examples, scales, at_site)):
                self.notes.append(
                    f"Its {name} split of {counted(len(examples), 'image')} is slow to score. "
                    "`dg-keras evaluate` does that."
                )
                if name == "val" and change.kept != OLD_MODEL:
                    self._score_sample(examples, predicted)
                continue
            if learnt:
                left_out = counted(len(part) - len(examples), "image")
                self.notes.append(f"Its {name} scores leave out {left_out} that it learnt from.")
            if examples:
                found, threshold = predicted(examples), model.predictor.threshold
                split = model.task.store_split(
                    folder, name, sources.dataset, examples, found, threshold
                )
                scores[name] = scales.added_to(split, examples, found)
        return scores

    def _is_quick(self, split: Sequence[Example], scales: DomainScales, at_site: Predictor) -> bool:
        """Tell whether a split is small, or else mostly cached at the scale that it is read at."""
        predictor = self.model.predictor
        new = set(self.feeder.uncached(split))
        if scales.is_detector:
            rescaled = at_site.tiling != predictor.tiling
            others = (example for example in split if example.domain not in scales.sources)
            new |= {e for e in others if rescaled or not scales.is_usual(e.domain)}
        is_light = predictor.feature_width or self._pixels(split) <= MOST_CACHED_PIXELS
        return bool(is_light) and self._pixels(list(new)) <= MOST_NEW_PIXELS

    def _pixels(self, examples: Sequence[Example]) -> int:
        """Count the pixels that the network is given, to score these images."""
        every_tile = self.model.config.replace(tile_crops=None)
        views = self.model.task.epoch(every_tile, list(examples), self.facts)
        return len(views) * self.model.predictor.image_size**2

    def _score_sample(self, val: Sequence[Example], predicted: Callable[..., Any]) -> None:
        """Try the new model on a sample of val, beside the old one's stored answers."""
        assert self.sources
        task, dataset, old = self.model.task, self.sources.dataset, {}
        with suppress(UserError, OSError):  # Runs get shared without their predictions.
            old = task.stored_predictions(self.model.folder, "val", dataset)
        mixed = _in_turns([e for e in val if e.name in old or not old], self.record.seed)
        sizes = accumulate(self._pixels([example]) for example in mixed)
        count = sum(1 for _ in takewhile(lambda pixels: pixels <= MOST_NEW_PIXELS, sizes))
        if not (sample := mixed[:count]) or (task.counts_objects and not old):
            return
        new = predicted(sample)
        if not task.counts_objects:
            excess = _overconfidence(sample, new)
            if old:  # The sample's luck is much the same for both models, and known for the old.
                excess += _overconfidence(mixed, old) - _overconfidence(sample, old)
            self.sampled = Validation(len(sample), excess)
        if old:
            before, after = (
                task.score_split(sample, own, dataset.classes, with_ap=False)["mean"]
                for own in ({example.name: old[example.name] for example in sample}, new)
            )
            self.notes.append(
                f"On a sample of {len(sample):,} of them, the old model scored {before:.1%} and "
                f"the new one {after:.1%}."
            )


def _overconfidence(examples: Sequence[Example], said: Mapping[str, Prediction]) -> float:
    """Give a classifier's mean confidence less its accuracy."""
    pairs = ((example.label, said[example.name]) for example in examples)
    return fmean(float(own.scores[0]) - (own.labels[0] == label) for label, own in pairs)
