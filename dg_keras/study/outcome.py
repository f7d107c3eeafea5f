"""A study as far as it has got: the chosen run of every row, fold and seed, and their scores."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import fmean

import numpy as np

from dg_keras.data.splits.drawn_parts import GAP_SCHEMES, ID_SCHEME, OOD_SCHEME, scheme_of
from dg_keras.errors import UserError
from dg_keras.metrics.detection import DETECTION_ACCURACY, DETECTION_F1, mean_f1
from dg_keras.runs.results import metric_in_words
from dg_keras.study import likeness
from dg_keras.study.naming import distinct, groups_by
from dg_keras.study.records import Choice, Record, SplitScores, StoredResults, StudyData, choose
from dg_keras.study.rows import MethodRow, choose_baselines, read_rows
from dg_keras.study.scores import (
    COUNT_ERROR,
    MAIN,
    NO_OBJECTS,
    WORST,
    Metric,
    Quantity,
    Score,
    resampled,
)

DIFFERENT_DATA, DIFFERENT_SETTINGS = "different data", "different settings"
MISSING = Choice(problem="missing")


class Outcome:
    """Gives each figure of a report, or withholds it where runs are missing or unlike.

    Where a method takes a `fold`, a scheme's name stands for its folds, and None for all folds.
    """

    def __init__(self, rows: Mapping[str, MethodRow], baselines: Mapping[str, str]) -> None:
        self.rows, self.methods = rows, list(rows)
        self.baselines = baselines
        """The row that each other row is compared with."""
        self.notes: list[str] = []
        self.oracle: Outcome | None = None
        """The oracle's rows, as a study apart, if there are rows of both kinds."""
        self.is_oracle = any(row.is_oracle for row in rows.values())
        self.own_rows = {name: row for name, row in rows.items() if not row.recipes}
        """The rows that have runs of their own, and do not choose among the others."""
        self.records = [record for row in self.own_rows.values() for record in row.records]
        self.seeds = {m: sorted({run.planned.seed for run in rows[m].records}) for m in rows}
        self.folds = distinct(record.planned.fold for record in self.records)
        by_domain = all(row.leaves_domains_out for row in rows.values())
        self.schemes = [] if by_domain else distinct(map(scheme_of, self.folds))
        """The split schemes, each with its own tables. Empty if each fold leaves a domain out."""
        self.has_gap = set(GAP_SCHEMES) <= set(self.schemes)
        self.compared_folds: Sequence[str | None] = self.schemes or [None]
        """The folds that have a main table: each scheme, or None for all unseen domains."""
        self.choices = {
            (name, runs[0].planned.fold, runs[0].planned.seed): choose(runs, row.selection)
            for name, row in rows.items()
            for runs in groups_by(row.records, lambda run: (run.planned.fold, run.planned.seed))
        }
        finished = [record.results for record in self.records if record.results]
        (planned,) = rows[self.methods[0]].datasets
        self.dataset = finished[0].dataset if finished else planned
        metric = finished[0].metric if finished else "score"
        self.metric, self.by_f1 = metric_in_words(metric), metric == DETECTION_F1
        self.of_points = any(run.stored and run.stored.config.object_size for run in self.records)
        self.of_detectors = metric in (DETECTION_ACCURACY, DETECTION_F1)
        self.mean_name = {DETECTION_ACCURACY: "ADA", DETECTION_F1: "mean F1"}.get(metric, "mean")
        self.difference = cache(self._difference)
        self._mismatch, self._gap_flaw = cache(self._find_mismatch), cache(self._find_gap_flaw)

    @property
    def baseline_name(self) -> str:
        names = distinct(self.baselines.values())
        if len(names) != 1:
            return "baseline"
        return "ERM" if names == ["erm"] else names[0]

    def folds_in(self, fold: str | None) -> list[str]:
        if fold in self.folds:
            return [fold]
        return [name for name in self.folds if fold in (None, scheme_of(name))]

    def is_drawn(self, fold: str | None) -> bool:
        """Tell whether dg_keras drew a split, though it has the name of one of WILDS's."""
        if self.dataset == "camelyon17" and fold == OOD_SCHEME:
            return True
        return any(results.drawn_scheme for results in _results(self.chosen(fold)))

    def scheme_title(self, scheme: str) -> str:
        return f"{scheme} (drawn by dg_keras)" if self.is_drawn(scheme) else scheme

    def heading(self, fold: str) -> str:
        return fold if self.schemes else f"{fold} unseen"

    def chosen(self, fold: str | None = None, method: str | None = None) -> list[Record]:
        """List the runs that are reported, by seed."""
        folds = self.folds_in(fold)
        runs = [
            choice.record
            for (row, own_fold, _), choice in self.choices.items()
            if choice.record and method in (None, row) and own_fold in folds
        ]
        return sorted(runs, key=lambda run: run.planned.seed)

    def unadapted(self, fold: str | None = None, method: str | None = None) -> list[Record]:
        """List the chosen runs that have not seen the target. They alone describe the splits."""
        return [run for run in self.chosen(fold, method) if not run.is_adapted]

    def first_seeds(self, fold: str) -> dict[str, Record]:
        """Find each row's lowest finished seed, which plots of single runs show."""
        return {name: runs[0] for name in self.methods if (runs := self.unadapted(fold, name))}

    def selections(self, method: str, fold: str | None = None) -> list[str]:
        return distinct(results.selection for results in _results(self.chosen(fold, method)))

    def saw_test_domain(self, method: str) -> bool:
        return "test_domain" in self.selections(method)

    def searched_scale(self, method: str, fold: str | None = None) -> bool:
        """Tell whether a row's runs saw the images of a domain that they scored, for its scale."""
        runs = _results(self.chosen(fold, method))
        return any(split.scale_searched for results in runs for split in results.splits.values())

    def label(self, method: str) -> str:
        return f"{method} [test-domain selection]" if self.saw_test_domain(method) else method

    def splits(self, fold: str | None) -> list[str]:
        return distinct(name for results in _results(self.chosen(fold)) for name in results.splits)

    def test_counts(self, fold: str) -> dict[str, int]:
        tests = (run.split("test") for run in self.unadapted(fold) or self.chosen(fold))
        return {name: count for test in tests if test for name, count in test.counts.items()}

    def in_distribution(self, fold: str | None, split: str) -> bool:
        runs = self.unadapted(fold) or self.chosen(fold)
        return any(split in results.in_distribution for results in _results(runs))

    def split_label(self, fold: str | None, split: str = "test") -> str:
        return f"{split} (in-distribution)" if self.in_distribution(fold, split) else split

    def compares_by(self, metric: Metric) -> bool:
        """Tell whether a metric ranks rows. Among empty images, counting nothing may err least."""
        return self.of_points or not (self.by_f1 and metric == COUNT_ERROR)

    def spans_seeds(self, method: str) -> bool:
        """Tell whether a row is one model that several seeds went into."""
        made = (run.combination for run in self.rows[method].records)
        return len(self.seeds[method]) == 1 and any(each and each.spans_seeds for each in made)

    def score(
        self,
        method: str,
        fold: str | None,
        split: str = "test",
        quantity: Quantity = "mean",
        domain: str | None = None,
        metric: Metric = MAIN,
    ) -> Score:
        """Find a row's score for each seed. Over several folds, it is their mean."""
        score = Score(method, fold, split, quantity, domain, metric)
        by_seed, problems, blind = {}, Counter[str](), []
        in_distribution = False
        folds, seeds, row = self.folds_in(fold), self.seeds[method], self.rows[method]
        if domain and len(folds) > 1:
            folds = [name for name in folds if domain in self.test_counts(name)] or folds
        for seed in seeds:
            found = []
            for choice in (self.choices.get((method, name, seed), MISSING) for name in folds):
                results = choice.record.results if choice.record else None
                if results and (scores := results.split(split)):
                    found.append(scores)
                    in_distribution |= split in results.in_distribution
                else:
                    problems[choice.problem or "not scored"] += 1
            if len(found) == len(folds):
                if isinstance(value := self._mean_of(found, score), str):
                    problems[value] += 1
                else:
                    by_seed[seed] = value
                blind += [own.finds_nothing for own in found]
        is_adapted = not row.plan and row.records[0].is_adapted
        is_derived = is_adapted or any(run.combination for run in row.records)
        score = replace(
            score,
            by_seed=by_seed,
            in_distribution=in_distribution,
            finds_nothing=2 * sum(blind) > len(blind),
            stands_apart=is_derived or row.is_oracle or not self.compares_by(metric),
            spans_seeds=self.spans_seeds(method),
        )
        if problems and (fold is None or len(folds) > 1):
            return score.withheld("incomplete")
        reasons = [
            problem if count == len(seeds) else f"{count} of {len(seeds)} {problem}"
            for problem, count in sorted(problems.items())
        ]
        return score.withheld(", ".join(reasons) or self._mismatch(method, fold))

    def _mean_of(self, splits: Sequence[SplitScores], score: Score) -> float | str:
        """Average one seed's folds, or say why not. A fold with no objects has no F1 or AP."""
        values = [_value(split, score) for split in splits]
        known = [value for value in values if value is not None]
        is_worst = score.quantity == "worst" or score.metric == WORST
        if self.by_f1 and len(splits) > 1 and score.metric == MAIN and not is_worst:
            known = [float(mean_f1(np.concatenate([split.boxes for split in splits])))]
        elif None in values and not self.by_f1:
            return "not scored"
        if not known or math.isnan(known[0]):
            return NO_OBJECTS
        return min(known) if is_worst else fmean(known)

    def _find_mismatch(self, method: str, fold: str | None) -> str | None:
        runs = self.chosen(fold, method)
        if likeness.data_conflict(runs):
            return DIFFERENT_DATA
        return DIFFERENT_SETTINGS if likeness.keys_preventing_average(runs) else None

    def gap_scores(self, method: str, domain: str | None = None) -> list[Score]:
        """Find a row's score in distribution, its score out of it, and the gap between them."""
        inside, outside = (
            self.score(method, scheme, "test", "mean" if domain is None else "domain", domain)
            for scheme in (ID_SCHEME, OOD_SCHEME)
        )
        gap = inside.minus(outside, "gap")
        return [inside, outside, gap.withheld(gap.problem or self._gap_flaw(method))]

    def _find_gap_flaw(self, method: str) -> str | None:
        """Say why a row's scores under the two schemes of the gap may not be subtracted."""
        inside, outside = (self.chosen(scheme, method) for scheme in GAP_SCHEMES)
        counts = [self.test_counts(scheme) for scheme in GAP_SCHEMES]
        names = [_tested_names(inside), _tested_names(outside)]
        if counts[0] != counts[1] or (all(names) and names[0] != names[1]):
            return "other test images"
        if [self.in_distribution(scheme, "test") for scheme in GAP_SCHEMES] != [True, False]:
            return "not ID against OOD"
        if len({own.data_digest for own in _results(inside + outside) if own.drawn_scheme}) > 1:
            return DIFFERENT_DATA
        return DIFFERENT_SETTINGS if likeness.keys_preventing_average(inside + outside) else None

    def _difference(self, method: str, fold: str | None, metric: Metric = MAIN) -> Score | None:
        """Compare a row with its baseline. Unfinished rows count among the comparisons too."""
        if method not in self.baselines:
            return None
        difference = self.minus_baseline(method, fold, "difference", metric=metric)
        difference = replace(difference, comparisons=len(self.baselines))
        if difference.problem:
            return difference
        return resampled(difference, self._pairs(method, fold))

    def minus_baseline(
        self,
        method: str,
        fold: str | None,
        quantity: Quantity,
        domain: str | None = None,
        metric: Metric = MAIN,
    ) -> Score:
        """Subtract the baseline's test score, unless the two are not like for like."""
        baseline = self.baselines[method]
        ours = self.score(method, fold, domain=domain, metric=metric)
        theirs = self.score(baseline, fold, domain=domain, metric=metric)
        difference = replace(ours.minus(theirs, quantity), baseline=baseline)
        if difference.problem:
            mismatch = {ours.problem, theirs.problem} & {DIFFERENT_DATA, DIFFERENT_SETTINGS}
            return difference.withheld(min(map(str, mismatch), default=None))
        pairs = self._pairs(method, fold)
        runs = [run for pair in pairs for run in pair]
        if likeness.data_conflict(runs):
            return difference.withheld(DIFFERENT_DATA)
        if any(map(likeness.false_domain, runs)):
            return difference.withheld("may have trained on the test")
        if any(map(likeness.differences_from_plan, pairs)):
            return difference.withheld(DIFFERENT_SETTINGS)
        return difference

    def _pairs(self, method: str, fold: str | None) -> list[tuple[Record, Record]]:
        """Pair a row's runs with the baseline's of their fold and seed, or of every seed."""
        any_seed, theirs = self.spans_seeds(method), self.chosen(fold, self.baselines[method])
        return [
            (a, b)
            for a, b in itertools.product(self.chosen(fold, method), theirs)
            if a.planned.fold == b.planned.fold and (any_seed or a.planned.seed == b.planned.seed)
        ]


def read_outcome(
    *folders: Path, baseline: str | None = None, data: StudyData | None = None
) -> Outcome:
    """Read a study. Each folder holds a sweep, or else run folders beneath it."""
    rows, notes = read_rows(folders, data or StudyData())
    parts = (runs for row in rows.values() for runs in (row.records, *row.combined.values()))
    notes += likeness.put_on_one_metric(itertools.chain(*parts))
    oracles = {name: row for name, row in rows.items() if row.is_oracle}
    main = {name: row for name, row in rows.items() if name not in oracles} or oracles
    outcome = Outcome(main, choose_baselines(main, baseline))
    outcome.notes = notes
    if oracles and main is not oracles:
        outcome.oracle = Outcome(oracles, choose_baselines(oracles, baseline, may_lack=True))
    if len(folders) == 1 and not any(row.plan for row in rows.values()):
        for part in filter(None, [outcome, outcome.oracle]):
            for fold in part.folds:
                if conflict := likeness.data_conflict(part.unadapted(fold)):
                    raise UserError(
                        f"In {folders[0]}, {conflict} ran on different data. "
                        "Move them into separate folders."
                    )
    return outcome


def combined_outcome(outcome: Outcome) -> Outcome | None:
    """Set a sweep's ensembles and weight averages against the rows that they are made of.

    They are a family of comparisons apart, so asking for them changes no other interval or verdict.
    """
    rows: dict[str, MethodRow] = {}
    baselines = {}
    for name, row in outcome.own_rows.items():
        for label, records in row.combined.items():
            method = f"{name} [{label}]"
            runs = [replace(run).move(method=method) for run in records]
            rows |= {name: row, method: MethodRow(runs, row.source, row.plan)}
            baselines[method] = name
    return Outcome(rows, baselines) if rows else None


def _results(runs: Iterable[Record]) -> list[StoredResults]:
    return [run.results for run in runs if run.results]


def _tested_names(runs: Sequence[Record]) -> set[str]:
    """Name the test images of the runs, or none unless they are known for every fold."""
    scores = [run.kept_scores("test") for run in {r.planned.fold: r for r in runs}.values()]
    return {name for own in scores if own for name in own.names} if all(scores) else set()


def _value(split: SplitScores, score: Score) -> float | None:
    if score.metric == WORST:
        return split.worst
    if score.metric.key:
        return split.metrics.get(score.metric.key)
    if score.domain is not None:
        return split.domains[score.domain].value if score.domain in split.domains else None
    return split.worst if score.quantity == "worst" else split.mean
