"""The record of each planned run, read from its folder and its data, and the choice among trials.

A report must do without the data too. A user's own reader may raise anything, so whatever asks
`StudyData` is ready for any error.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pydantic

from dg_keras.config.keys import Config
from dg_keras.data.dataset import DomainDataset, Example
from dg_keras.data.io.image_facts import facts_in
from dg_keras.data.prediction import Prediction
from dg_keras.data.splits.drawn_parts import ORACLE_SPLIT
from dg_keras.errors import DIVERGED, UserError
from dg_keras.metrics import detection
from dg_keras.metrics.detection import DETECTION_ACCURACY, DETECTION_F1
from dg_keras.metrics.scoring import ByClass, box_totals, selection_score
from dg_keras.runs.migrate import box_counts
from dg_keras.runs.recorded import Combination, Recorded
from dg_keras.runs.results import LEFT_OUT, ImageScores, read_image_scores
from dg_keras.runs.run_data import dataset_of, fingerprint, source_of, split_as_configured
from dg_keras.runs.run_folder import RunFolder
from dg_keras.study.plan_file import PlannedRun, Selection, read_failure
from dg_keras.tasks import task_named

DIVIDING_KEYS = ("val_fraction", "val_domains", "split_rule", "oracle")
_SPLIT_THAT_JUDGES = {
    "source_validation": "val",
    "leave_one_domain_out": LEFT_OUT,
    "oracle": ORACLE_SPLIT,
}
_TOLERANCE = 1e-7
_TIE_DIGITS = 12  # Means of equal scores may differ beyond this digit, by rounding.
_FEWEST_EMPTY_IN_VAL = 20  # A small validation split may draw many empty images by chance.


class DomainScore(pydantic.BaseModel, allow_inf_nan=False):
    value: float | None  # A domain with no objects has no F1.
    count: int
    metrics: dict[str, Any] = {}
    boxes: dict[str, int] | None = None
    scale_searched: bool = False

    @property
    def accuracy(self) -> float:
        """The mean of its images' scores, also where F1 leads."""
        return self.metrics.get(DETECTION_ACCURACY, self.value or 0.0)


class SplitScores(pydantic.BaseModel, allow_inf_nan=False):
    mean: float | None
    worst: float | None
    domains: dict[str, DomainScore]
    metrics: dict[str, float] = {}
    classes: dict[str, dict[str, int | float | None]] | None = None

    @property
    def counts(self) -> dict[str, int]:
        return {name: domain.count for name, domain in self.domains.items()}

    @property
    def scale_searched(self) -> bool:
        return any(domain.scale_searched for domain in self.domains.values())

    @property
    def has_boxes(self) -> bool:
        return all(domain.boxes for domain in self.domains.values())

    @property
    def boxes(self) -> np.ndarray:
        """Each domain's numbers of true boxes, confident ones and hits."""
        return detection.boxes_in({"boxes": domain.boxes} for domain in self.domains.values())

    @property
    def finds_nothing(self) -> bool:
        """Tell whether a detector hits none of the objects."""
        if not self.has_boxes:
            return self.metrics.get("ap50") == 0
        true, _, hits = self.boxes.sum(axis=0)
        return bool(true and not hits)

    def follow_from(self, scores: ImageScores) -> bool:
        """Tell whether the images' scores add up to these."""
        if set(scores.domains) != self.domains.keys():
            return False
        for name, domain in self.domains.items():
            values = scores.values[scores.domains == name]
            if len(values) != domain.count or abs(values.mean() - domain.accuracy) > _TOLERANCE:
                return False
        return True


class LeftOutSources(pydantic.BaseModel):
    scores: SplitScores


class OwnSearch(pydantic.BaseModel):
    """The settings that a run chose for itself, and its tries."""

    settings: dict[str, Any]
    trials: list[Any]


class StoredResults(pydantic.BaseModel):
    """The part of results.json that a report reads."""

    algo: str
    dataset: str
    steps: int
    metric: str
    selection: str
    selected_by: str | None = None
    selected_step: int | None = None
    splits: dict[str, SplitScores]
    in_distribution: list[str]
    data_fingerprint: str
    data_digest: str | None = None
    counting: dict[str, Any] = {}
    drawn_scheme: str | None = None
    left_out_sources: LeftOutSources | None = None
    chosen: OwnSearch | None = None

    def split(self, name: str) -> SplitScores | None:
        """Give a split's scores, or those of the sources that were left out in turn."""
        if name == LEFT_OUT and self.left_out_sources:
            return self.left_out_sources.scores
        return self.splits.get(name)

    @property
    def count_threshold(self) -> float:
        return self.counting.get("threshold", detection.DEFAULT_THRESHOLD)


class StoredRun(NamedTuple):
    folder: RunFolder
    config: Config
    recorded: Recorded


class Answers(NamedTuple):
    """The images of a run's split, what the run predicted for them, and how that scores."""

    dataset: DomainDataset
    examples: Sequence[Example]
    predictions: dict[str, Prediction]
    scores: ImageScores
    classes: ByClass | None


class StudyData:
    """Opens and divides each of a study's data sets once. `opener` serves one that is in memory."""

    def __init__(self, opener: Callable[[Config], DomainDataset] | None = None) -> None:
        self._open = opener or (lambda config: dataset_of(config, download=False))
        self._known: dict[str, Any] = {}

    def dataset(self, config: Config) -> DomainDataset:
        return self._once(config, [], lambda: self._open(config))

    def test_split(self, config: Config) -> Sequence[Example]:
        def find() -> Sequence[Example]:
            # The test split does not depend on the validation split, which is slow to draw.
            dataset, quick = self.dataset(config), config.replace(val_fraction=0)
            return split_as_configured(dataset, quick, opens_images=False).parts.get("test", [])

        return self._once(config, ["unseen", "oracle"], find)

    def fingerprint(self, config: Config) -> str:
        def find() -> str:
            dataset = self.dataset(config)
            return fingerprint(split_as_configured(dataset, config), facts_in(dataset))

        return self._once(config, ["unseen", "seed", *DIVIDING_KEYS], find)

    def _once(self, config: Config, keys: list[str], find: Callable[[], Any]) -> Any:
        """Keep what `find` gives or raises, for the config's data and its values of `keys`."""
        key = repr([source_of(config), *(getattr(config, name) for name in keys)])
        if key not in self._known:
            try:
                self._known[key] = find()
            except Exception as error:
                self._known[key] = error
        if isinstance(found := self._known[key], Exception):
            raise found
        return found


@dataclass(eq=False)
class Record:
    """A planned run, with its results or the reason that it failed. With neither, it is missing."""

    planned: PlannedRun
    folder: RunFolder
    results: StoredResults | None = None
    failure: str | None = None
    data: StudyData = field(default_factory=StudyData)
    _image_scores: dict[str, ImageScores | None] = field(default_factory=dict)

    def move(self, **place: Any) -> Self:
        """Give it another place in the table, such as the `method` of another row."""
        self.planned = self.planned.model_copy(update=place)
        return self

    @property
    def setback(self) -> str | None:
        if self.results:
            return None
        return "missing" if self.failure is None else "failed"

    @cached_property
    def stored(self) -> StoredRun | None:
        """Its config, if that can be read. The scores can do without it."""
        with suppress(UserError):
            return StoredRun(self.folder, *self.folder.read_config())
        return None

    @property
    def metric(self) -> str | None:
        return self.results.metric if self.results else None

    @property
    def is_oracle(self) -> bool:
        """Tell whether a part of its test domain is set apart, to choose among trials."""
        return self.stored.config.oracle if self.stored else bool(self.planned.config.get("oracle"))

    @property
    def is_adapted(self) -> bool:
        return bool(self.stored and self.stored.recorded.adaptations)

    @property
    def combination(self) -> Combination | None:
        return self.stored.recorded.combination if self.stored else None

    def split(self, name: str) -> SplitScores | None:
        return self.results.split(name) if self.results else None

    def kept_scores(self, split: str) -> ImageScores | None:
        """Read the score of each image, if the run kept them and they give its results."""
        with suppress(UserError, ValueError):
            scores, own = read_image_scores(self.folder, split), self.split(split)
            if scores and own and own.follow_from(scores):
                return scores
        return None

    def image_scores(self, split: str, *, with_boxes: bool = False) -> ImageScores | None:
        """Get each image's score as the run kept it, or else from its predictions and the data.

        `with_boxes` works out a detector's counts of boxes where they are lacking, which is slow.
        """
        if split not in self._image_scores:
            self._image_scores[split] = None
            with suppress(Exception):
                self._image_scores[split] = self.kept_scores(split) or self.answers(split).scores
        scores = self._image_scores[split]
        if with_boxes and self.results and scores and scores.boxes is None:
            with suppress(UserError, KeyError, OSError):
                file = self.folder.predictions / f"{split}.csv"
                said = task_named("detection").read_predictions(file)
                answers, threshold = [said[n] for n in scores.names], self.results.count_threshold
                if scores.count_errors is not None:
                    boxes = box_counts(scores.values, scores.count_errors, answers, threshold)
                    self._image_scores[split] = scores._replace(boxes=boxes)
        return self._image_scores[split]

    @cached_property
    def classes(self) -> ByClass | None:
        """Its test scores by class, from its results, or else from its predictions and the data."""
        test = self.split("test")
        if test and not test.classes and self.stored and len(self.stored.recorded.classes) > 1:
            with suppress(Exception):
                return self.answers().classes
        return test.classes if test else None

    def answers(self, split: str = "test") -> Answers:
        """Score its predictions again. Raise if they or the data are gone, or have changed."""
        if not (self.results and self.stored and (own := self.split(split))):
            raise UserError(f"The config or the results in {self.folder.path} are damaged.")
        dataset = self.data.dataset(self.stored.config)
        task, threshold = task_named(dataset.task, self.stored.config), self.results.count_threshold
        said = task.stored_predictions(self.folder, split, dataset)
        pool = self.data.test_split(self.stored.config) if split == "test" else dataset.examples
        if examples := [e for e in pool if e.name in said and e.domain in own.domains]:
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
                return Answers(dataset, examples, said, scores, judged.classes)
        raise UserError("The test images or their labels have changed since the runs.")

    @property
    def ignored_empty_images(self) -> bool:
        """Tell whether it is a detector whose model was chosen with no regard to empty images."""
        found = self.results
        if not found or found.selected_by or detection.is_wheat_benchmark(found.dataset):
            return False
        return found.metric in (DETECTION_ACCURACY, DETECTION_F1)

    def count_boxes(self, split: str) -> bool:
        """Give a split's domains their `boxes`. Return False if its files no longer tell them."""
        own = self.split(split)
        if own and not own.has_boxes:
            scores = self.image_scores(split, with_boxes=True)
            if scores and scores.boxes is not None:
                for name, domain in own.domains.items():
                    domain.boxes = box_totals(scores.boxes[scores.domains == name])
        return bool(own and own.has_boxes)

    def often_empty(self, split: str) -> bool:
        """Tell whether a split of a detector's run is known to hold many empty images."""
        fewest = _FEWEST_EMPTY_IN_VAL if split == "val" else detection.FEWEST_EMPTY
        if (own := self.split(split)) is None:
            return False
        if not own.has_boxes and (scores := self.image_scores(split)):
            # An empty image scores 0 or 1. If few do, the predictions need not be read.
            at_most = Counter(scores.domains[np.isin(scores.values, (0, 1))])
            if detection.often_empty([(at_most[d], n) for d, n in own.counts.items()], fewest):
                self.count_boxes(split)
        known = [(d.boxes["empty_images"], d.count) for d in own.domains.values() if d.boxes]
        return bool(known) and detection.often_empty(known, fewest)


def read_record(root: Path, planned: PlannedRun, data: StudyData) -> Record:
    folder = RunFolder(root / planned.folder)
    if folder.results_file.exists():
        try:
            results = StoredResults.model_validate(folder.read_results())
        except (UserError, pydantic.ValidationError):
            damage = "results.json is damaged, or from a newer dg_keras. Delete it and run again."
            return Record(planned, folder, failure=damage, data=data)
        if planned.extended_to in (None, results.steps):
            return Record(planned, folder, results, data=data)
    return Record(planned, folder, failure=read_failure(folder.path), data=data)


@dataclass(frozen=True)
class Choice:
    """The finished run that stands for a row, a fold and a seed, or the reason that none does."""

    record: Record | None = None
    problem: str | None = None
    validation: float | None = None
    """The score that won, if there were trials to choose among."""


def choose(records: Sequence[Record], selection: Selection) -> Choice:
    """Choose the best trial on validation, and the lowest of equals. No test score is read.

    A trial that diverged has lost. While any other is unfinished, nothing is chosen.
    """
    trials = sorted({run.planned.trial for run in records})
    best, validation = trials[0], None
    if len(trials) > 1:
        judged, split = records, _SPLIT_THAT_JUDGES[selection]
        if held_out := [run for run in records if run.planned.held_out is not None]:
            judged, split = held_out, "val"
        diverged = {run.planned.trial for run in judged if DIVERGED in (run.failure or "")}
        trials = [trial for trial in trials if trial not in diverged] or trials
        judged = [run for run in judged if run.planned.trial in trials]
        scores = _validation_scores(judged, split)
        if isinstance(scores, str):
            return Choice(problem=scores)
        if len(scores) < len(trials):
            return Choice(problem="missing")
        best = max(trials, key=lambda trial: round(scores[trial], _TIE_DIGITS))
        validation = scores[best]
    reported = {run.planned.trial: run for run in records if run.planned.held_out is None}
    problem = reported[best].setback if best in reported else "missing"
    if problem:
        return Choice(problem=problem)
    return Choice(reported[best], validation=validation)


def _validation_scores(runs: Sequence[Record], split: str) -> dict[int, float] | str:
    """Score every trial by one metric, or say why that cannot be done."""
    if setbacks := {run.setback for run in runs if run.setback}:
        return "failed" if "failed" in setbacks else "missing"
    if not all(run.split(split) for run in runs):
        return "no source left out" if split == LEFT_OUT else "no validation split"
    by_f1 = any(_selects_by_f1(run, split) for run in runs)
    if by_f1 and not all(run.count_boxes(split) for run in runs):
        return "not scored"
    domains = defaultdict[int, list[dict[str, Any]]](list)
    for run in runs:
        scores = run.split(split)
        assert scores
        for own in scores.domains.values():
            domains[run.planned.trial].append(own.model_dump() | {"value": own.accuracy})
    metric = DETECTION_F1 if by_f1 else "accuracy"
    return {trial: selection_score(own, metric) for trial, own in domains.items()}


def _selects_by_f1(run: Record, split: str) -> bool:
    if run.results and run.results.selected_by == DETECTION_F1:
        return True
    if split == ORACLE_SPLIT and run.metric == DETECTION_F1:
        return True
    return run.ignored_empty_images and run.often_empty("val")
