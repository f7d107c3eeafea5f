"""`dg.report`: a study's files, and the sentences that open them. Needs no TensorFlow."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import filelock

from dg_keras import files, outputs
from dg_keras.config import trust
from dg_keras.config.keys import Config
from dg_keras.config.private_paths import without_folders
from dg_keras.errors import UserError
from dg_keras.metrics.scoring import never_predicted, shortlist
from dg_keras.pages.rendering import rendered
from dg_keras.runs.run_data import data_files
from dg_keras.study import likeness, tables
from dg_keras.study.charts import WEIGHTS_TITLE, as_svg, score_figures, training_figures
from dg_keras.study.formats import as_csv, as_latex, as_markdown, as_terminal, figure_data
from dg_keras.study.mistakes import class_tables, confusion_tables, find_mistakes
from dg_keras.study.naming import distinct, listed, name_states, value_text
from dg_keras.study.outcome import Outcome, combined_outcome, read_outcome
from dg_keras.study.own_search import choice_tables, search_notes
from dg_keras.study.plan_file import PLAN_NAME
from dg_keras.study.scores import Score
from dg_keras.study.tables import Table, scores_in

Folder = str | Path
FILE_NAMES = ("report.html", "report.md", "report.tex", "report.csv")
WEIGHTS_NAME = "report_weights.svg"
MOST_NAMED, MOST_VALUES = 4, 3
_FINDINGS = {
    "better": ("is better than", "are better than"),
    "worse": ("is worse than", "are worse than"),
    "not distinguishable": ("cannot be told apart from", "cannot be told apart from"),
}
_MODEL_CHOICES = {
    "source_validation": "on source validation",
    "held_out_domains": "on held-out validation domains",
    "test_domain": "on a test domain, which is therefore not unseen",
    "last": "as the last step's, with no validation split",
    "oracle": "as the last step's",
}
_TRIAL_CHOICES = {
    "source_validation": "by their validation scores",
    "leave_one_domain_out": "by leaving out each source domain in turn",
    "oracle": "by an oracle: their scores on a fifth of the test domain",
}


def report(
    folder: Folder | Iterable[Folder],
    *more: Folder,
    out: Folder | None = None,
    baseline: str | None = None,
    pictures: bool = True,
    trust_code: bool = False,
) -> "Report":
    """Compare the runs in some folders, and write the tables as HTML, Markdown, LaTeX and CSV.

    Args:
        folder: a sweep's folder, finished or not, or any folder of run folders; or a list of such.
        more: further folders.
        out: where to write the files. By default into a lone folder, and nowhere for several.
        baseline: the row that the others are compared with; by default the sweep's, or ERM's.
        pictures: whether report.html may show images of the data.
        trust_code: run the Python files that the runs name, though someone else trained them.

    Example:
        >>> import dg_keras as dg
        >>> found = dg.report(run_folder, out="paper")
        >>> found.notes[0]
        '1 of 1 runs finished. Models were chosen on source validation.'
        >>> sorted(path.name for path in found.folder.glob("report.*"))
        ['report.csv', 'report.html', 'report.md', 'report.tex']
    """
    folders = [folder, *more] if isinstance(folder, Folder) else [*folder, *more]
    if not folders or "" in folders:
        raise UserError("Name a folder: a sweep's, or one that holds runs.")
    paths = [Path(each).expanduser() for each in folders]
    home = paths[0] if len(paths) == 1 else None
    writes_into_sweep = home and not out and (home / PLAN_NAME).is_file()
    lock = report_lock(paths[0]) if writes_into_sweep else nullcontext()
    with trust.granted(trust_code), lock:
        found = Report(read_outcome(*paths, baseline=baseline), home)
        if target := out or home:
            found.write(target, pictures=pictures)
    return found


class Report:
    """A study's results. It shows its main tables when printed, and in a notebook.

    Attributes:
        verdict: what the study found, in a sentence.
        figures: a dict for each row of report.csv, as `pandas.DataFrame` takes them.
        notes: how the runs were chosen, and how the rows differ.
        failures: the reason for each run that failed, by its folder.
        folder: where the files were written, if they were.
    """

    def __init__(self, outcome: Outcome, home: Path | None = None) -> None:
        """Make the report of `outcome`. `home` is the folder of its runs, if they have only one."""
        self._outcome, self._home = outcome, home and home.resolve()
        self._tables: list[Table] = []
        self._trials: list[Table] = []
        self.figures: list[dict[str, Any]] = []
        self.failures: dict[str, str] = {}
        self.folder: Path | None = None
        self._add(outcome)
        self.verdict, self.notes = _verdict(outcome), _notes_on(outcome)
        if outcome.oracle:
            self._add(outcome.oracle)
            first, *others = _notes_on(outcome.oracle)
            self.notes += [f"{_verdict(outcome.oracle)} {first}", *others]

    def _add(self, outcome: Outcome) -> None:
        own = tables.score_tables(outcome)
        by_class, of_classes = class_tables(outcome)
        self.figures += figure_data(outcome, [*scores_in(own), *of_classes])
        further, records = [], outcome.records
        if combined := combined_outcome(outcome):
            further = tables.combined_tables(combined)
            records = distinct(records + combined.records)
            new = (score for score in scores_in(further) if score.method in combined.baselines)
            self.figures += figure_data(combined, new)
        in_order = [
            *(table for table in own if not table.is_detail),
            *choice_tables(outcome),
            *confusion_tables(outcome),
            *by_class,
            *further,
            *tables.unfinished_runs(records),
            *tables.published_tables(outcome),
            *(table for table in own if table.is_detail),
        ]
        self._tables += (_marked(table, outcome) for table in in_order)
        self._trials += (_marked(table, outcome) for table in tables.chosen_trials(outcome))
        self.failures |= {run.planned.folder: run.failure for run in records if run.failure}

    def write(self, folder: str | Path, *, pictures: bool = True, set_aside: bool = False) -> None:
        """Write report.html, .md, .tex and .csv.

        Args:
            folder: where to write them.
            pictures: whether report.html may show images of the data.
            set_aside: rename a file that is in the way. By default it is an error if one was not
                written by dg_keras, has been changed, or reports other data.
        """
        folder, outcome = Path(folder).expanduser(), self._outcome
        training = training_figures(outcome)
        weights = next((plot for plot in training if plot.title == WEIGHTS_TITLE), None)
        plots = {WEIGHTS_NAME: weights} if weights else {}
        paths = [folder / name for name in (*FILE_NAMES, *plots)]
        results = [run.results for run in outcome.records if run.results]
        made_from = [own.data_digest or own.data_fingerprint for own in results]
        if folder.resolve() == self._home:
            # The runs' own folder is reported as it now is. A whole report there may have no
            # receipts, if the study was copied or is old, and must not stop this one.
            made_from = []
            whole = paths[: len(FILE_NAMES)]
            set_aside |= all(path.is_file() and not outputs.is_ours(path) for path in whole)
        configs = [run.stored.config for run in outcome.chosen() if run.stored]
        inputs = {path for config in configs for path in data_files(config)}
        with outputs.claimed(paths, inputs=inputs, made_from=made_from, set_aside=set_aside):
            title, summary = outcome.dataset, [self.verdict, *self.notes]
            every_table = self._tables + self._trials
            page = rendered(
                "report.html",
                title=title,
                summary=summary,
                tables=every_table,
                score_figures=score_figures(outcome),
                training_figures=training,
                of_detectors=outcome.of_detectors,
                mistakes=find_mistakes(outcome, pictures=pictures),
            )
            texts = [page, as_markdown(title, summary, every_table, plots)]
            texts += [as_latex(title, summary, self._tables), as_csv(self.figures)]
            for path, text in zip(paths, [*texts, *map(as_svg, plots.values())], strict=True):
                files.write_text(path, text)
        self.folder = folder

    def __repr__(self) -> str:
        return as_terminal(self._outcome.dataset, [self.verdict, *self.notes], self._tables)

    def _repr_html_(self) -> str:
        title, summary = self._outcome.dataset, [self.verdict, *self.notes]
        return rendered("notebook.html", title=title, summary=summary, tables=self._tables)


def _marked(table: Table, outcome: Outcome) -> Table:
    """Say with a table what has seen the test domain, since it may be pasted into a paper alone."""
    if scores_in([table]):
        table = replace(table, notes=[*table.notes, *_of_scale(outcome)])
    if outcome.is_oracle and table.title != tables.ORACLE_TITLE:
        return replace(table, title=f"Oracle selection. {table.title}")
    return table


def report_lock(sweep_folder: Path) -> filelock.BaseFileLock:
    """Keep a shard that read the folder early from writing over a later one's whole report."""
    return filelock.FileLock(sweep_folder / ".report.lock")


def require_room_for_report(sweep_folder: Path, config: Config) -> None:
    """Refuse, before a sweep begins, a folder where its report would replace other files."""
    targets = [sweep_folder / name for name in (*FILE_NAMES, WEIGHTS_NAME)]
    has_begun = (sweep_folder / PLAN_NAME).is_file()
    outputs.require_replaceable(targets, inputs=data_files(config), set_aside=has_begun)


def _verdict(outcome: Outcome) -> str:
    """Put the main table's verdicts into one sentence, which claims nothing more than it does."""
    if not outcome.chosen():
        return "There is no result yet."
    fold, place = _main_test(outcome)
    first = next(iter(outcome.baselines.values()), outcome.methods[0])
    clauses = list(_comparisons(outcome, fold))
    if not clauses:
        score = outcome.score(first, fold)
        found = f"scores {score}%" if score.estimate else f"has no score ({score})"
        clauses = [f"{outcome.label(first)} {found}"]
    if outcome.has_gap and (gap := outcome.gap_scores(first)[-1]).estimate:
        clauses.append(f"the generalisation gap of {outcome.label(first)} is {gap} points")
    start = "With oracle selection, in" if outcome.is_oracle else "In"
    return without_folders(f"{start} {outcome.metric} on {place}, {'; '.join(clauses)}.")


def _main_test(outcome: Outcome) -> tuple[str | None, str]:
    """Pick and describe the test of the verdict: of schemes, the first out of distribution."""
    if not outcome.schemes:
        count = len(outcome.folds)
        return None, f"{count} unseen domains" if count > 1 else f"the unseen {outcome.folds[0]}"
    fold = min(outcome.schemes, key=lambda scheme: outcome.in_distribution(scheme, "test"))
    kind = "in-distribution test" if outcome.in_distribution(fold, "test") else "test"
    return fold, f"the {kind} of {outcome.scheme_title(fold)}"


def _comparisons(outcome: Outcome, fold: str | None) -> Iterator[str]:
    rows = defaultdict(list)
    for method in outcome.methods:
        if difference := outcome.difference(method, fold):
            rows[difference.problem or difference.reason or difference.verdict].append(difference)
    baselines = set(outcome.baselines.values())
    baseline = outcome.baseline_name if len(baselines) == 1 else "the baseline"
    if any(map(outcome.saw_test_domain, baselines)):
        baseline += " [test-domain selection]"
    for finding, (of_one, of_several) in _FINDINGS.items():
        if found := rows.pop(finding, []):
            verb = of_several if len(found) > 1 else of_one
            yield f"{_largest(outcome, found)} {verb} {baseline}"
    for reason, found in rows.items():
        yield f"there is no verdict on {_largest(outcome, found)} against {baseline} ({reason})"


def _largest(outcome: Outcome, differences: Sequence[Score]) -> str:
    """Name the rows with the largest differences, each with its figure."""
    largest = sorted(differences, key=lambda own: -abs(own.estimate.mean) if own.estimate else 0)
    names = [outcome.label(own.method) + (f" ({own})" if own.estimate else "") for own in largest]
    if len(names) > MOST_NAMED:
        names[MOST_NAMED - 1 :] = [f"{len(names) - MOST_NAMED + 1} other rows"]
    return listed(names)


def _notes_on(outcome: Outcome) -> list[str]:
    """Say how many runs finished and how they were chosen, and then give every caveat."""
    counts = Counter(record.setback for record in outcome.records)
    setbacks = "".join(f", {counts[kind]} {kind}" for kind in ("failed", "missing") if counts[kind])
    line = f"{counts[None]} of {len(outcome.records)} runs finished{setbacks}."
    ways = {way for method in outcome.methods for way in outcome.selections(method)}
    if chosen := [words for way, words in _MODEL_CHOICES.items() if way in ways]:
        line += f" Models were chosen {', or '.join(chosen)}."
    searches = defaultdict(list)
    for name, row in outcome.own_rows.items():
        searches[row.trials, row.selection].append(name)
    for (trials, selection), names in searches.items():
        whose = f" of {listed(names)}" if len(searches) > 1 else ""
        if trials > 1:
            line += f" The best of {trials} trials{whose} was chosen {_TRIAL_CHOICES[selection]}."
    notes = [line, *search_notes(outcome), *outcome.notes]
    notes += [*_of_data(outcome), *_of_selection(outcome), *_of_scale(outcome)]
    for caveats in (_within_rows, _between_rows, _of_precision, _never_predicted):
        notes += caveats(outcome)
    return list(map(without_folders, notes))


def _of_data(outcome: Outcome) -> Iterator[str]:
    if drawn := list(filter(outcome.is_drawn, outcome.schemes)):
        yield (
            f"The splits of {listed(drawn)} are drawn by dg_keras and are not WILDS's own, so "
            "their scores do not compare with published ones."
        )
    if conflict := likeness.data_conflict(outcome.unadapted()):
        yield (
            f"Warning: {conflict} ran on different data. "
            "Runs that did are neither averaged nor paired."
        )
    elif not likeness.had_same_data(outcome.chosen()):
        yield (
            "The data is not here as the runs had it, so it was not checked that all seeds and "
            "folds had the same."
        )


def _of_selection(outcome: Outcome) -> Iterator[str]:
    if folder := next(filter(None, map(likeness.false_domain, outcome.chosen())), None):
        yield (
            f"Warning: runs took the folder {folder!r} for a domain, which it is not, so they "
            "may have trained on images of their test domain, and are not compared. "
            "Train them anew."
        )
    if names := list(filter(outcome.saw_test_domain, outcome.methods)):
        yield (
            f"Warning: the models of {listed(names)} were chosen on labels from a test domain, "
            "so their scores are not those of an unseen one."
        )
    if outcome.is_oracle:
        yield (
            "Warning: rows marked [oracle] may choose their settings on labels from a fifth of "
            "the test domain, and are scored on the rest. Theirs are no scores of an unseen "
            "domain, and they are compared only with each other."
        )
    if names := distinct(run.planned.method for run in outcome.chosen() if run.is_adapted):
        yield (
            f"Warning: the models of {listed(names)} were adapted to a target's images. They have "
            "seen the target, so their scores are not those of domain generalisation."
        )


def _of_scale(outcome: Outcome) -> Iterator[str]:
    if names := list(filter(outcome.searched_scale, outcome.methods)):
        whose = "" if names == outcome.methods else f" for {listed(names)}"
        yield f"Each unseen domain's scale was searched{whose}, on its images without their labels."


def _within_rows(outcome: Outcome) -> Iterator[str]:
    """Name the settings in which the runs of one row differ."""
    warnings, notes = defaultdict[str, list[str]](list), defaultdict[str, list[str]](list)
    for name, row in outcome.own_rows.items():
        runs = distinct([*row.first_trials, *outcome.chosen(method=name)])
        settings = [likeness.settings_of(run) for run in runs if run.stored]
        grave = likeness.keys_preventing_average(runs)
        harmless = [key for key in likeness.unsearched_differences(runs) if key not in grave]
        for keys, rows in ((grave, warnings), (harmless, notes)):
            if keys:
                parts = [f"{key} ({_values([own.get(key) for own in settings])})" for key in keys]
                rows[listed(parts)].append(name)
    for text, names in warnings.items():
        yield f"Warning: the runs of {listed(names)} differ in {text}, so are not averaged."
    for text, names in notes.items():
        yield f"The runs of {listed(names)} differ in {text}."


def _between_rows(outcome: Outcome) -> Iterator[str]:
    """Name the settings in which a row differs from its baseline, unless their names do."""
    rows = defaultdict(list)
    for name, baseline in outcome.baselines.items():
        ours, theirs = outcome.rows[name], outcome.rows[baseline]
        if ours.recipes or theirs.recipes:
            continue
        paired = likeness.pairs_of(ours.first_trials, theirs.first_trials)
        found = likeness.differences_from_baseline(paired)
        if ours.trials != theirs.trials:
            found["trials"] = [(ours.trials, theirs.trials)]
        parts = []
        for key, pairs in found.items():
            own, base = zip(*pairs, strict=True)
            if not (name_states(name, key, own) and name_states(baseline, key, base)):
                parts.append(f"{key} ({_values(own)} against {_values(base)})")
        if parts:
            also = "also " if ours.algo != theirs.algo else ""
            rows[baseline, listed(parts), also].append(name)
    for (baseline, text, also), names in rows.items():
        verb = "differs" if len(names) == 1 else "differ"
        yield f"{listed(names)} {also}{verb} from {baseline} in {text}."


def _of_precision(outcome: Outcome) -> Iterator[str]:
    """Name the precisions of frozen backbones, in the folds whose runs do not share one."""
    folds, rows = [], defaultdict(list)
    for fold in outcome.folds:
        runs = outcome.chosen(fold)
        found = [(likeness.frozen_precision(run), run.planned.method) for run in runs]
        if len({precision for precision, _ in found if precision}) > 1:
            folds.append(fold)
            for precision, method in found:
                rows[precision].append(method)
    if folds:
        parts = [f"{key} for {listed(distinct(names))}" for key, names in rows.items() if key]
        yield (
            f"On {listed(folds)}, the runs computed their frozen backbone in different precisions "
            f"({'; '.join(parts)}), which may explain a small difference. To compare like with "
            "like, train all with one --set frozen_precision."
        )


def _values(values: Sequence[Any]) -> str:
    if all(isinstance(value, int | float) for value in values):
        values = sorted(set(values))
        if len(values) > MOST_VALUES:
            return f"{value_text(values[0])} to {value_text(values[-1])}"
    texts = distinct(map(value_text, values))
    if len(texts) > MOST_VALUES:
        texts[MOST_VALUES:] = ["..."]
    return ", ".join(texts)


def _never_predicted(outcome: Outcome) -> Iterator[str]:
    """Name the classes that some run never predicts, which a mean over runs would hide."""
    methods = defaultdict(list)
    for method in outcome.own_rows:
        of_runs = [run.classes for run in outcome.chosen(method=method) if run.classes]
        if missed := sorted({name for classes in of_runs for name in never_predicted(classes)}):
            methods[shortlist(missed, 8)].append(method)
    for classes, names in methods.items():
        yield f"Never predicted on the test, by some run of {listed(names)}: {classes}."
