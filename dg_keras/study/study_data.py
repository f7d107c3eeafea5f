"""The data of a study's runs, as far as it can still be read. A report must do without it too.

A user's own reader may raise anything, so whatever opens the data here is ready for any error.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from dg_keras.config.keys import Config
from dg_keras.data.dataset import DomainDataset, Example
from dg_keras.data.io.image_facts import facts_in
from dg_keras.data.prediction import Prediction
from dg_keras.errors import UserError, counted
from dg_keras.metrics.detection import DETECTION_ACCURACY, DETECTION_F1, with_f1_as_score
from dg_keras.metrics.scoring import ByClass
from dg_keras.runs.image_scores import ImageScores, stored_names
from dg_keras.runs.run_data import dataset_of, fingerprint, source_of, split_as_configured
from dg_keras.study.records import Record, SplitScores
from dg_keras.tasks import task_named

Opener = Callable[[Config], DomainDataset]
_LOCATION_KEYS = ("dataset", "data_dir")
_DIVIDING_KEYS = ("val_fraction", "val_domains", "split_rule", "oracle")


class Answers(NamedTuple):
    """The images of a run's split, what the run predicted for them, and how that scores."""

    dataset: DomainDataset
    examples: Sequence[Example]
    predictions: dict[str, Prediction]
    scores: ImageScores

    def confusions(self) -> Counter[tuple[str, str]]:
        """Count a classifier's images by true and predicted class."""
        return Counter((str(e.label), self.predictions[e.name].labels[0]) for e in self.examples)


class StudyData:
    """Opens each data set once, and tells from it what the runs' own files do not."""

    def __init__(self, opener: Opener | None = None) -> None:
        self._open = opener or (lambda config: dataset_of(config, download=False))
        self._datasets: dict[str, DomainDataset | Exception] = {}
        self._fingerprints: dict[str, str | None] = {}
        self._tests: dict[Hashable, Sequence[Example]] = {}
        self._image_scores: dict[tuple[Record, str], ImageScores | None] = {}
        self._classes: dict[Record, ByClass | None] = {}

    def conflict(self, runs: Sequence[Record]) -> str | None:
        """Name two runs that are known to have had different data, if there are any."""
        first: dict[Hashable, tuple[object, Record]] = {}
        for run, subject, fact in self._evidence(runs):
            known, other = first.setdefault(subject, (fact, run))
            if known != fact:
                return f"{other.planned.folder} and {run.planned.folder}"
        return None

    def vouches_for(self, runs: Sequence[Record]) -> bool:
        """Tell whether the runs are known to have had the same data."""
        return _same_on_record(runs) or any(
            all(self._is_todays(run, location) for run in runs) for location in _locations(runs)
        )

    def _evidence(self, runs: Sequence[Record]) -> Iterator[tuple[Record, Hashable, object]]:
        """Yield a run, a subject and a fact. Runs on the same data agree on every subject.

        A fingerprint covers the splits, so those of two seeds or folds always differ. Such runs are
        compared by their digests, or else with the data as it is today, which only one may fit.
        """
        for run in runs:
            if run.results and (test := run.split("test")):
                yield run, (run.planned.fold, run.is_oracle), test.counts
                yield run, _division(run), run.results.data_fingerprint
                if run.results.data_digest and run.stored:
                    yield run, ("digest", _reading(run.stored.config)), run.results.data_digest
        for location in [] if _same_on_record(runs) else _locations(runs):
            for run in runs:
                if (fits := self._is_todays(run, location)) is not None:
                    yield run, repr(location), fits

    def _is_todays(self, run: Record, location: dict[str, object]) -> bool | None:
        """Tell whether a run had the data that lies at `location`, or return None if unknown."""
        if not (run.results and run.stored):
            return None
        config = run.stored.config.replace(**location)
        dividing = config.model_dump(include={"unseen", "seed", *_DIVIDING_KEYS})
        key = repr((source_of(config), dividing))
        if key not in self._fingerprints:
            self._fingerprints[key] = None
            with suppress(Exception):
                dataset = self._dataset(config)
                splits = split_as_configured(dataset, config)
                self._fingerprints[key] = fingerprint(splits, facts_in(dataset))
        today = self._fingerprints[key]
        return None if today is None else today == run.results.data_fingerprint

    def false_domain(self, run: Record) -> str | None:
        """Find a folder that the run took for a source domain, though the data has it as none."""
        if run.stored and run.results and not run.results.data_digest:
            with suppress(Exception):
                dataset = self._dataset(run.stored.config)
                for name in run.stored.recorded.source_domains:
                    if name not in (*dataset.domains, *dataset.classes) and any(
                        name in example.name.split("/")[:-1] for example in dataset.examples
                    ):
                        return name
        return None

    def image_scores(self, run: Record, split: str = "test") -> ImageScores | None:
        """Get each image's score as the run kept it, or else from its predictions and the data."""
        if (run, split) not in self._image_scores:
            found = run.image_scores(split)
            if found is None and run.split(split):
                with suppress(Exception):
                    found = self.answers(run, split).scores
            self._image_scores[run, split] = found
        return self._image_scores[run, split]

    def test_boxes(self, run: Record) -> ImageScores | None:
        """Get the test's `image_scores` with their counts of boxes, which may be slow to find."""
        self._image_scores[run, "test"] = run.with_boxes("test", self.image_scores(run))
        return self._image_scores[run, "test"]

    def todays_groups(self, run: Record) -> dict[tuple[str, str], str]:
        """Map each domain and image name to its group, for a run that was split without groups."""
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
        """Get the test scores by class from the results, or else from predictions and data."""
        if not (test := run.split("test")):
            return None
        if test.classes or not run.stored or len(run.stored.recorded.classes) < 2:
            return test.classes
        if run not in self._classes:
            with suppress(Exception):
                self.answers(run)
        return self._classes.setdefault(run, None)

    def answers(self, run: Record, split: str = "test") -> Answers:
        """Score a run's predictions again. Raise if they or the data are gone, or have changed."""
        config = (run.stored or run.folder.read_config())[0]
        dataset, own = self._dataset(config), run.split(split)
        task = task_named(dataset.task)
        said = task.stored_predictions(run.folder, split, dataset)
        pool = self._test_split(dataset, config) if split == "test" else dataset.examples
        examples = [e for e in pool if e.name in said and own and e.domain in own.domains]
        if run.results and own and examples:
            threshold = run.results.count_threshold
            judged = task.judgement(
                examples, said, dataset.classes, with_ap=False, count_threshold=threshold
            )
            errors = judged.count_errors
            scores = ImageScores(
                names=np.array([example.name for example in examples]),
                domains=np.array([example.domain for example in examples]),
                groups=np.array([example.group or "" for example in examples]),
                values=np.array(judged.values),
                count_errors=None if errors is None else np.array(errors, float),
                boxes=judged.boxes,
            )
            if own.follow_from(scores):
                if split == "test":
                    self._classes[run] = judged.classes
                return Answers(dataset, examples, said, scores)
        raise UserError("The test images or their labels have changed since the runs.")

    def _test_split(self, dataset: DomainDataset, config: Config) -> Sequence[Example]:
        if (key := (dataset, config.unseen, config.oracle)) not in self._tests:
            # The test split does not depend on the validation split, which is slow to draw.
            config = config.replace(val_fraction=0)
            splits = split_as_configured(dataset, config, opens_images=False)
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


def _division(run: Record) -> Hashable:
    """Gather all that decides how a run's data was read and divided."""
    if run.stored is None:
        return run.planned.fold, run.planned.seed, run.planned.method
    dividing = tuple(getattr(run.stored.config, key) for key in _DIVIDING_KEYS)
    return run.planned.fold, run.planned.seed, dividing, _reading(run.stored.config)


def _reading(config: Config) -> str:
    reading = {key: v for key, v in source_of(config).items() if key not in _LOCATION_KEYS}
    return repr(reading | {"side_csv": bool(config.side_csv)})


def put_on_one_metric(records: Iterable[Record], data: StudyData) -> list[str]:
    """Change all detectors' results to F1, in memory, if any of them needs it. Return notes."""
    runs = {id(run.results): run for run in records if run.results}.values()
    if not any(run.metric == DETECTION_F1 or _needs_f1(run, data) for run in runs):
        return []
    notes = [
        "Empty images are common, so detectors are compared by F1: detection accuracy would reward "
        "finding nothing."
    ]
    others = [run for run in runs if run.metric == DETECTION_ACCURACY]
    if lost := [run for run in others if not _change_to_f1(run, data)]:
        notes.append(
            f"Warning: {counted(len(lost), 'run')}, such as {lost[0].planned.folder}, cannot be "
            "scored by F1, since predictions or data are gone. Those scores are left out."
        )
    early = (r for r in others if r.results and r.results.selected_step != r.results.steps)
    if misled := [run for run in early if run.ignored_empty_images and run.often_empty("val")]:
        notes.append(
            f"Warning: {counted(len(misled), 'run')}, such as {misled[0].planned.folder}, kept the "
            "checkpoint with the best detection accuracy, which may find less than a later one. "
            "Train anew to choose by F1."
        )
    return notes


def _needs_f1(run: Record, data: StudyData) -> bool:
    return run.ignored_empty_images and any(
        run.often_empty(split, data.image_scores(run, split)) for split in ("test", "val")
    )


def _change_to_f1(run: Record, data: StudyData) -> bool:
    """Change a run's splits to F1, and drop those that cannot be. Return False if any is."""
    assert run.results
    before = run.results.splits
    changed = {
        name: SplitScores.model_validate(with_f1_as_score(split.model_dump()))
        for name, split in before.items()
        if split.has_boxes or run.count_boxes(name, data.image_scores(run, name))
    }
    run.results.splits, run.results.metric = changed, DETECTION_F1
    return len(changed) == len(before)
