"""A study as far as it has got: the chosen run of every row, fold and seed, and their scores."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import fmean

import numpy as np

from dg_keras.config.private_paths import without_folders
from dg_keras.data.splits.schemes import GAP_SCHEMES, OOD_SCHEME, scheme_of
from dg_keras.errors import UserError
from dg_keras.metrics.detection import DETECTION_ACCURACY, DETECTION_F1, mean_f1
from dg_keras.runs.results import metric_in_words
from dg_keras.study import run_settings
from dg_keras.study.naming import distinct
from dg_keras.study.records import Choice, Record, SplitScores, choose
from dg_keras.study.resampling import resampled
from dg_keras.study.rows import Row, choose_baselines, combination_of, is_adapted, read_rows
from dg_keras.study.scores import COUNT_ERROR, MAIN, NO_OBJECTS, WORST, Metric, Quantity, Score
from dg_keras.study.study_data import Opener, StudyData, put_on_one_metric
from dg_keras.tasks import task_named

DIFFERENT_DATA, DIFFERENT_SETTINGS = "different data", "different settings"


class Outcome:
    def __init__(
        self,
        rows: Mapping[str, Row],
        baselines: Mapping[str, str],
        data: StudyData,
        notes: Sequence[str] = (),
    ) -> None:
        self.rows, self.data, self.notes = rows, data, list(notes)
        self.baselines = baselines
        """The row that each other row is compared with."""
        self.own_rows = {name: row for name, row in rows.items() if not row.recipes}
        """All but those that choose among the others."""
        self.records = [record for row in self.own_rows.values() for record in row.records]
        self.methods = list(rows)
        self.folds = distinct(record.planned.fold for record in self.records)
        by_domain = all(row.leaves_domains_out for row in rows.values())
        self.folds_are = "domains" if by_domain else "schemes"
        self.schemes = [] if by_domain else distinct(map(scheme_of, self.folds))
        """Each has its own tables. One drawn for several unseen domains joins their folds."""
        self.is_oracle = any(row.is_oracle for row in rows.values())
        self.oracle: Outcome | None = None
        """The oracle's rows, as a study apart, if there are rows of both kinds."""
        self.seeds = {m: sorted({run.planned.seed for run in rows[m].records}) for m in rows}
        groups = defaultdict(list)
        for record in (record for row in rows.values() for record in row.records):
            groups[record.planned.method, record.planned.fold, record.planned.seed].append(record)
        self.choices = {key: choose(group, rows[key[0]].selection) for key, group in groups.items()}
        finished = [record.results for record in self.records if record.results]
        (planned,) = rows[self.methods[0]].datasets
        self.dataset = finished[0].dataset if finished else planned
        metric = finished[0].metric if finished else "score"
        self.metric, self.by_f1 = metric_in_words(metric), metric == DETECTION_F1
        self.mean_name = {DETECTION_ACCURACY: "ADA", DETECTION_F1: "mean F1"}.get(metric, "mean")
        self.task = task_named(finished[0].task if finished else "classification")
        self._mismatch = cache(self._find_mismatch)
        self.difference = cache(self._difference)
        self.gap_flaw = cache(self._gap_flaw)

    @property
    def baseline_name(self) -> str:
        names = distinct(self.baselines.values())
        return "baseline" if len(names) != 1 else "ERM" if names == ["erm"] else names[0]

    @property
    def compared_folds(self) -> Sequence[str | None]:
        """Those that have a main table: each scheme, or None for all unseen domains together."""
        return [None] if self.folds_are == "domains" else self.schemes

    def folds_in(self, name: str | None) -> list[str]:
        """List the folds that a fold's or a scheme's name stands for. None stands for all."""
        if name is None or name in self.folds:
            return self.folds if name is None else [name]
        return [fold for fold in self.folds if scheme_of(fold) == name]

    def is_drawn(self, fold: str | None) -> bool:
        """Tell whether a split is ours, though it has the name of one of WILDS's."""
        if self.dataset == "camelyon17" and fold == OOD_SCHEME:
            return True
        return any(run.results.drawn_scheme for run in self.chosen(fold) if run.results)

    def scheme_title(self, scheme: str) -> str:
        return f"{scheme} (drawn by dg_keras)" if self.is_drawn(scheme) else scheme

    def chosen(self, fold: str | None = None, method: str | None = None) -> list[Record]:
        """The runs that are reported, by seed."""
        folds = self.folds_in(fold)
        return [
            choice.record
            for key, choice in sorted(self.choices.items(), key=lambda item: item[0][2])
            if choice.record and method in (None, key[0]) and key[1] in folds
        ]

    def unadapted(self, fold: str | None = None, method: str | None = None) -> list[Record]:
        """The chosen runs that have not seen the target. They alone describe the splits."""
        return [run for run in self.chosen(fold, method) if not is_adapted(run)]

    def shown(self, fold: str) -> dict[str, Record]:
        """For plots of single runs: each method's lowest finished seed."""
        return {
            method: runs[0] for method in self.methods if (runs := self.unadapted(fold, method))
        }

    def heading(self, fold: str) -> str:
        return f"{fold} unseen" if self.folds_are == "domains" else fold

    def selections(self, method: str, fold: str | None = None) -> list[str]:
        """How its models were chosen."""
        return distinct(run.results.selection for run in self.chosen(fold, method) if run.results)

    def saw_test_domain(self, method: str) -> bool:
        return "test_domain" in self.selections(method)

    def label(self, method: str) -> str:
        return method + " [test-domain selection]" * self.saw_test_domain(method)

    def splits(self, fold: str | None) -> list[str]:
        runs = self.chosen(fold)
        return distinct(name for run in runs if run.results for name in run.results.splits)

    def test_counts(self, fold: str) -> dict[str, int]:
        """The number of images in each test domain."""
        tests = (run.split("test") for run in self.unadapted(fold) or self.chosen(fold))
        return {name: count for test in tests if test for name, count in test.counts.items()}

    def in_distribution(self, fold: str | None, split: str) -> bool:
        runs = self.unadapted(fold) or self.chosen(fold)
        return any(split in run.results.in_distribution for run in runs if run.results)

    def score(
        self,
        method: str,
        fold: str | None,
        split: str = "test",
        quantity: Quantity = "mean",
        domain: str | None = None,
        metric: Metric = MAIN,
    ) -> Score:
        """With no `fold`, each seed gives its mean over the folds."""
        score = Score(method, fold, split, quantity, domain, metric)
        by_seed, problems, shared, blind = {}, Counter[str](), False, []
        folds = self.folds_in(fold)
        if domain and len(folds) > 1:
            folds = [name for name in folds if domain in self.test_counts(name)] or folds
        for seed in self.seeds[method]:
            found = []
            for name in folds:
                choice = self.choices.get((method, name, seed), Choice(problem="missing"))
                if choice.record is None or choice.record.results is None:
                    problems[str(choice.problem)] += 1
                elif (own := choice.record.split(split)) is None:
                    problems["not scored"] += 1
                else:
                    found.append(own)
                    shared |= split in choice.record.results.in_distribution
            if len(found) == len(folds):
                if isinstance(value := self._mean_of(found, score), str):
                    problems[value] += 1
                else:
                    by_seed[seed] = value
                blind += [own.finds_nothing for own in found]
        row = self.rows[method]
        apart = self._is_combined(method) or (not row.plan and is_adapted(row.records[0]))
        apart |= row.is_oracle or not self.compares_by(metric)
        score = replace(score, finds_nothing=2 * sum(blind) > len(blind))
        score = replace(score, by_seed=by_seed, in_distribution=shared, stands_apart=apart)
        score = replace(score, spans_seeds=self.spans_seeds(method))
        if problems:
            counted = _counted(problems, len(self.seeds[method]))
            return score.withheld("incomplete" if fold is None or folds[1:] else counted)
        mismatch = self._mismatch(method, fold)
        return score.withheld(mismatch) if mismatch else score

    def _mean_of(self, splits: Sequence[SplitScores], score: Score) -> float | str:
        """Over one seed's folds; or why there is none. A fold with no objects has no F1 or AP."""
        values = [_value(split, score) for split in splits]
        is_worst = score.quantity == "worst" or score.metric == WORST
        if self.by_f1 and len(splits) > 1 and score.metric == MAIN and not is_worst:
            values = [float(mean_f1(np.concatenate([split.boxes for split in splits])))]
        elif self.by_f1:
            values = [value for value in values if value is not None] or [math.nan]
        if None in values:
            return "not scored"
        known = [value for value in values if value is not None]
        mean = min(known) if is_worst else fmean(known)
        return NO_OBJECTS if math.isnan(mean) else mean

    def compares_by(self, metric: Metric) -> bool:
        """Where empty images are common, counting nothing may have the least count error."""
        return not (self.by_f1 and metric == COUNT_ERROR)

    def _is_combined(self, method: str) -> bool:
        return any(map(combination_of, self.rows[method].records))

    def spans_seeds(self, method: str) -> bool:
        made = map(combination_of, self.rows[method].records)
        return len(self.seeds[method]) == 1 and any(each and each.spans_seeds for each in made)

    def _find_mismatch(self, method: str, fold: str | None) -> str | None:
        runs = self.chosen(fold, method)
        if self.data.conflict(runs):
            return DIFFERENT_DATA
        return DIFFERENT_SETTINGS if run_settings.unlike(runs) else None

    def _gap_flaw(self, method: str) -> str | None:
        """Say why a row's scores under the two schemes of the gap may not be subtracted."""
        inside, outside = (self.chosen(scheme, method) for scheme in GAP_SCHEMES)
        counts = [self.test_counts(scheme) for scheme in GAP_SCHEMES]
        names = [self._tested_names(runs) for runs in (inside, outside)]
        if counts[0] != counts[1] or (all(names) and names[0] != names[1]):
            return "other test images"
        if [self.in_distribution(scheme, "test") for scheme in GAP_SCHEMES] != [True, False]:
            return "not ID against OOD"
        drawn = [
            run.results for run in inside + outside if run.results and run.results.drawn_scheme
        ]
        if len({results.data_digest for results in drawn}) > 1:
            return DIFFERENT_DATA
        return DIFFERENT_SETTINGS if run_settings.unlike(inside + outside) else None

    def _tested_names(self, runs: Sequence[Record]) -> set[str]:
        """Empty unless they are known for every fold."""
        scores = [run.image_scores("test") for run in {r.planned.fold: r for r in runs}.values()]
        return {name for own in scores if own for name in own.names} if all(scores) else set()

    def pairs(self, method: str, fold: str | None = None) -> list[tuple[Record, Record]]:
        """Each of its chosen runs, with the baseline's of that fold and seed, or of every seed."""
        base = self.chosen(fold, self.baselines[method])
        if self.spans_seeds(method):
            own = self.chosen(fold, method)
            return [(a, b) for a in own for b in base if a.planned.fold == b.planned.fold]
        places = {(run.planned.fold, run.planned.seed): run for run in base}
        ours = {(run.planned.fold, run.planned.seed): run for run in self.chosen(fold, method)}
        return [(run, places[place]) for place, run in ours.items() if place in places]

    def _difference(self, method: str, fold: str | None, metric: Metric = MAIN) -> Score | None:
        """From the baseline's test score. Unfinished rows count among the comparisons too."""
        if method not in self.baselines:
            return None
        difference = self._paired(method, fold, "difference", metric=metric)
        difference = replace(difference, comparisons=len(self.baselines))
        if difference.problem:
            return difference
        return resampled(difference, self.pairs(method, fold), self.data)

    def domain_difference(self, method: str, fold: str, domain: str | None = None) -> Score:
        """Give the difference from the baseline on one fold, or on one domain of its test."""
        return self._paired(method, fold, "domain_difference", domain)

    def _paired(
        self,
        method: str,
        fold: str | None,
        quantity: Quantity,
        domain: str | None = None,
        metric: Metric = MAIN,
    ) -> Score:
        """Subtract the baseline's score, unless the two are not like for like."""
        baseline = self.baselines[method]
        ours, theirs = (
            self.score(name, fold, domain=domain, metric=metric) for name in (method, baseline)
        )
        difference = replace(ours.minus(theirs, quantity), baseline=baseline)
        pairs = self.pairs(method, fold)
        if difference.problem:
            mismatch = {ours.problem, theirs.problem} & {DIFFERENT_DATA, DIFFERENT_SETTINGS}
            return difference.withheld(min(map(str, mismatch), default=difference.problem))
        if self.data.conflict([run for pair in pairs for run in pair]):
            return difference.withheld(DIFFERENT_DATA)
        if any(self.data.false_domain(run) for pair in pairs for run in pair):
            return difference.withheld("may have trained on the test")
        if any(map(run_settings.against_plan, pairs)):
            return difference.withheld(DIFFERENT_SETTINGS)
        return difference


def read_outcome(
    *folders: Path, baseline: str | None = None, opener: Opener | None = None
) -> Outcome:
    """Each folder holds a sweep, or else run folders beneath it."""
    data = StudyData(opener)
    rows, notes = read_rows(folders, data)
    parts = (runs for row in rows.values() for runs in (row.records, *row.combined.values()))
    notes += put_on_one_metric([run for runs in parts for run in runs], data)
    oracles = [name for name, row in rows.items() if row.is_oracle]
    outcomes: list[Outcome] = []
    for names in filter(None, [[name for name in rows if name not in oracles], oracles]):
        own, asked = {name: rows[name] for name in names}, baseline and without_folders(baseline)
        baselines = choose_baselines(own, asked, may_lack=bool(outcomes))
        outcomes.append(Outcome(own, baselines, data, () if outcomes else notes))
        if len(folders) == 1 and not any(row.plan for row in own.values()):
            _require_same_data(outcomes[-1], folders[0])
    outcomes[0].oracle = outcomes[1] if outcomes[1:] else None
    return outcomes[0]


def _require_same_data(outcome: Outcome, folder: Path) -> None:
    for fold in outcome.folds:
        if conflict := outcome.data.conflict(outcome.unadapted(fold)):
            one, other = (run.planned.folder for run in conflict)
            raise UserError(
                f"In {folder}, {one} and {other} ran on different data. "
                "Move them into separate folders."
            )


def _value(split: SplitScores, score: Score) -> float | None:
    if score.metric == WORST:
        return split.worst
    if score.metric.key:
        return split.metrics.get(score.metric.key)
    if score.domain is not None:
        return split.domains[score.domain].value if score.domain in split.domains else None
    return split.worst if score.quantity == "worst" else split.mean


def _counted(problems: Counter[str], seeds: int) -> str:
    return ", ".join(
        problem if count == seeds else f"{count} of {seeds} {problem}"
        for problem, count in sorted(problems.items())
    )
