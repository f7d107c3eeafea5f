"""The data of a study's runs, as far as it can still be read. A report must do without it too."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from dg_keras.config.keys import Config
from dg_keras.data.dataset import DomainDataset, Example
from dg_keras.data.io.image_facts import facts_in
from dg_keras.data.prediction import Prediction
from dg_keras.errors import UserError, counted
from dg_keras.metrics.detection import (
    DEFAULT_THRESHOLD,
    DETECTION_ACCURACY,
    DETECTION_F1,
    with_f1_as_score,
)
from dg_keras.metrics.scoring import ByClass
from dg_keras.pages.attempts import Attempt
from dg_keras.runs.image_scores import ImageScores, stored_names
from dg_keras.runs.run_data import dataset_of, fingerprint, source_of, split_as_configured
from dg_keras.study.records import Record, SplitScores
from dg_keras.tasks import task_named

Opener = Callable[[Config], DomainDataset]
_LOCATION_KEYS = ("dataset", "data_dir")
_DIVIDING_KEYS = {"unseen", "seed", "val_fraction", "val_domains", "split_rule", "oracle"}


class Answers(NamedTuple):
    """A run's test images, what it said of them, and how that scores."""

    dataset: DomainDataset
    examples: Sequence[Example]
    said: dict[str, Prediction]
    scores: ImageScores


class StudyData:
    def __init__(self, opener: Opener | None = None) -> None:
        """`opener` serves data that is already in memory."""
        self._open = opener or (lambda config: dataset_of(config, download=False))
        self._datasets: dict[str, DomainDataset | Exception] = {}
        self._fingerprints: dict[str, str | None] = {}
        self._tests: dict[Hashable, Sequence[Example]] = {}
        self._image_scores: dict[tuple[Record, str], ImageScores | None] = {}
        self._classes: dict[Record, ByClass | None] = {}

    def conflict(self, runs: Sequence[Record]) -> tuple[Record, Record] | None:
        """Two runs that are known to have had different data."""
        first: dict[Hashable, tuple[object, Record]] = {}
        for run, subject, fact in self._evidence(runs):
            known, other = first.setdefault(subject, (fact, run))
            if known != fact:
                return other, run
        return None

    def vouches_for(self, runs: Sequence[Record]) -> bool:
        """Whether the runs are known to have had the same data."""
        locations = _locations(runs)
        return _same_on_record(runs) or any(
            all(self._is_todays(run, location) for run in runs) for location in locations
        )

    def _evidence(self, runs: Sequence[Record]) -> Iterator[tuple[Record, Hashable, object]]:
        """A fingerprint covers the splits, so those of two seeds or folds always differ.

        Such runs are compared by their digests or, lacking those, through the data as it is today,
        which one fits and another not.
        """
        for run in runs:
            if run.results and (test := run.split("test")):
                yield run, (run.planned.fold, run.is_oracle), test.counts
                yield run, (run.planned.fold, *_division(run)), run.results.data_fingerprint
                if run.results.data_digest and run.stored:
                    yield run, ("digest", _reading(run.stored.config)), run.results.data_digest
        for location in [] if _same_on_record(runs) else _locations(runs):
            for run in runs:
                if (fits := self._is_todays(run, location)) is not None:
                    yield run, repr(location), fits

    def _is_todays(self, run: Record, location: dict[str, object]) -> bool | None:
        """None if that cannot be told."""
        if not (run.results and run.stored):
            return None
        config = run.stored.config.replace(**location)
        key = repr((source_of(config), config.model_dump(include=_DIVIDING_KEYS)))
        if key not in self._fingerprints:
            self._fingerprints[key] = None
            with suppress(Exception):  # A user's own reader may raise anything.
                dataset = self._dataset(config)
                splits = split_as_configured(dataset, config)
                self._fingerprints[key] = fingerprint(splits, facts_in(dataset))
        today = self._fingerprints[key]
        return None if today is None else today == run.results.data_fingerprint

    def false_domain(self, run: Record) -> str | None:
        """A folder that the run took for a source domain, and that is read as none today."""
        if run.stored and run.results and not run.results.data_digest:
            with suppress(Exception):
                dataset = self._dataset(run.stored.config)
                return next(filter(dataset.why_no_domain, run.stored.recorded.source_domains), None)
        return None

    def image_scores(self, run: Record, split: str = "test") -> ImageScores | None:
        """As the run kept them, or else from its predictions and the data."""
        if (run, split) not in self._image_scores:
            found = run.image_scores(split)
            if found is None and run.split(split):
                with suppress(Exception):
                    found = self.answers(run, split).scores
            self._image_scores[run, split] = found
        return self._image_scores[run, split]

    def test_boxes(self, run: Record) -> ImageScores | None:
        """`image_scores` with their `boxes`, which a stored run may be slow to give."""
        self._image_scores[run, "test"] = run.with_boxes("test", self.image_scores(run))
        return self._image_scores[run, "test"]

    def todays_groups(self, run: Record) -> dict[tuple[str, str], str]:
        """By domain and name. A stored run may not have known of slides or sequences."""
        if run.stored and run.stored.config.split_rule == 1:
            with suppress(Exception):
                dataset = self._dataset(run.stored.config)
                names = stored_names(dataset)
                return {
                    (e.domain, name): e.group
                    for e in dataset.examples
                    if e.group
                    for name in (e.name, names.get(e.name, e.name))
                }
        return {}

    def classes(self, run: Record) -> ByClass | None:
        """Its test scores by class: from its results, or else from its predictions and the data."""
        if not (test := run.split("test")):
            return None
        if not test.classes and run.stored and len(run.stored.recorded.classes) > 1:
            if run not in self._classes:
                self._classes[run] = None
                with suppress(Exception):
                    self.answers(run)
            return self._classes[run]
        return test.classes

    def confusions(self, run: Record) -> Counter[tuple[str, str]] | None:
        """Count a classifier's test images by true and predicted class, if that can be done."""
        with suppress(Exception):
            dataset, examples, said, scores = self.answers(run)
            return task_named(dataset.task).mistakes.confusions(
                examples, Attempt(said, scores.values)
            )
        return None

    def answers(self, run: Record, split: str = "test") -> Answers:
        """An error if the predictions or the data are gone, or are no longer the run's."""
        config = (run.stored or run.folder.read_config())[0]
        dataset, own = self._dataset(config), run.split(split)
        task = task_named(dataset.task)
        said = task.stored_predictions(run.folder, split, dataset)
        pool = self._test_split(dataset, config) if split == "test" else dataset.examples
        examples = [e for e in pool if e.name in said and own and e.domain in own.domains]
        if run.results and own and examples:
            threshold = run.results.counting.get("threshold", DEFAULT_THRESHOLD)
            judged = task.judgement(
                examples, said, dataset.classes, with_ap=False, count_threshold=threshold
            )
            words = zip(*((e.name, e.domain, e.group or "") for e in examples), strict=True)
            names, domains, groups = map(np.array, words)
            errors = None if judged.count_errors is None else np.array(judged.count_errors, float)
            values = np.array(judged.values)
            scores = ImageScores(names, domains, groups, values, errors, judged.boxes)
            if own.are_those_of(scores):
                if split == "test":
                    self._classes[run] = judged.classes
                return Answers(dataset, examples, said, scores)
        raise UserError("The test images or their labels have changed since the runs.")

    def _test_split(self, dataset: DomainDataset, config: Config) -> Sequence[Example]:
        if (key := (dataset, config.unseen, config.oracle)) not in self._tests:
            # The test split does not depend on the validation split, which is slow to draw.
            splits = split_as_configured(
                dataset, config.replace(val_fraction=0), opens_images=False
            )
            self._tests[key] = splits.parts.get("test", [])
        return self._tests[key]

    def _dataset(self, config: Config) -> DomainDataset:
        if (source := repr(source_of(config))) not in self._datasets:
            try:
                self._datasets[source] = self._open(config)
            except Exception as error:
                self._datasets[source] = error
        if isinstance(found := self._datasets[source], Exception):
            raise found
        return found


def _same_on_record(runs: Sequence[Record]) -> bool:
    results = [run.results for run in runs if run.results]
    digests = {found.data_digest for found in results}
    same_digest = len(digests) == 1 and None not in digests
    return same_digest or len({found.data_fingerprint for found in results}) <= 1


def _locations(runs: Sequence[Record]) -> list[dict[str, object]]:
    configs = [run.stored.config for run in runs if run.stored]
    places = ({key: getattr(config, key) for key in _LOCATION_KEYS} for config in configs)
    return list({repr(place): place for place in places}.values())


def _division(run: Record) -> tuple[object, ...]:
    """With the fold, all that decides how a data set is read and divided."""
    if run.stored is None:
        return run.planned.seed, run.planned.method
    config = run.stored.config
    return (
        run.planned.seed,
        config.val_fraction,
        config.val_domains,
        config.split_rule,
        config.oracle,
        _reading(config),
    )


def _reading(config: Config) -> str:
    reading = {key: v for key, v in source_of(config).items() if key not in _LOCATION_KEYS}
    return repr(reading | {"side_csv": bool(config.side_csv)})


# SEAM Putting all of a study's detectors on one score, whichever version or data chose theirs.


_WHY = (
    "Empty images are common, so detectors are compared by F1: detection accuracy would reward "
    "finding nothing."
)


def put_on_one_metric(records: Sequence[Record], data: StudyData) -> list[str]:
    """If any run needs F1, change the results of all to it, in memory. Returns notes."""
    runs = {id(run.results): run for run in records if run.results}.values()
    others = [run for run in runs if run.metric == DETECTION_ACCURACY]
    if not any(run.metric == DETECTION_F1 or _needs_f1(run, data) for run in runs):
        return []
    lost = [run for run in others if not _change_to_f1(run, data)]
    notes = [_WHY]
    if lost:
        notes.append(
            f"Warning: {counted(len(lost), 'run')}, such as {lost[0].planned.folder}, cannot be "
            "scored by F1, since predictions or data are gone. Those scores are left out."
        )
    if misled := list(filter(_may_have_kept_a_blind_model, others)):
        notes.append(
            f"Warning: {counted(len(misled), 'run')}, such as {misled[0].planned.folder}, kept the "
            "checkpoint with the best detection accuracy, which may find less than a later one. "
            "Train anew to choose by F1."
        )
    return notes


def _needs_f1(run: Record, data: StudyData) -> bool:
    if not run.is_before_f1:
        return False
    return any(run.often_empty(name, data.image_scores(run, name)) for name in ("test", "val"))


def _may_have_kept_a_blind_model(run: Record) -> bool:
    is_early = run.results and run.results.selected_step != run.results.steps
    return bool(is_early and run.is_before_f1 and run.often_empty("val"))


def _change_to_f1(run: Record, data: StudyData) -> bool:
    """Whether all of its splits could be changed. Any other is dropped."""
    assert run.results
    before = run.results.splits
    changed = {
        name: SplitScores.model_validate(with_f1_as_score(split.model_dump()))
        for name, split in before.items()
        if split.has_boxes or run.count_boxes(name, data.image_scores(run, name))
    }
    run.results.splits, run.results.metric = changed, DETECTION_F1
    return len(changed) == len(before)
