"""A study's report, from its folders. Needs no TensorFlow."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import filelock

from dg_keras import files, outputs
from dg_keras.config import trust
from dg_keras.config.keys import Config
from dg_keras.config.private_paths import without_folders
from dg_keras.errors import UserError
from dg_keras.pages.rendering import rendered
from dg_keras.runs.run_data import data_files
from dg_keras.study import formats
from dg_keras.study import summary as run_status
from dg_keras.study.charts import Figure
from dg_keras.study.figures import WEIGHTS_TITLE, score_figures, training_figures
from dg_keras.study.formats import as_latex, as_svg, figure_data
from dg_keras.study.mistakes import class_tables, confusion_tables, find_mistakes
from dg_keras.study.outcome import Outcome, read_outcome
from dg_keras.study.plan_file import PLAN_NAME
from dg_keras.study.published import ORACLE_TITLE, published_tables
from dg_keras.study.scores import Table, scores_in
from dg_keras.study.summary import verdict
from dg_keras.study.tables import combined_outcome, combined_tables, score_tables

# SEAM The report as one HTML page, with no script and no request.


def as_page(
    outcome: Outcome,
    summary: Sequence[str],
    tables: Sequence[Table],
    training: Sequence[Figure],
    *,
    pictures: bool,
) -> str:
    return rendered(
        "report.html",
        title=outcome.dataset,
        summary=summary,
        tables=tables,
        score_figures=score_figures(outcome),
        training_figures=training,
        mistakes=find_mistakes(outcome, pictures=pictures),
    )


def as_fragment(title: str, summary: Sequence[str], tables: Sequence[Table]) -> str:
    """The main tables for a notebook. It holds no style, which would spread to the notebook."""
    return rendered("notebook.html", title=title, summary=summary, tables=tables)


FILE_NAMES = ("report.html", "report.md", "report.tex", "report.csv")
PLOT_NAMES = {WEIGHTS_TITLE: "report_weights.svg"}
"""The plots that are also files of their own, where a study has them."""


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
        """`home` is the folder of the runs, if they have only one."""
        self._home = home and home.resolve()
        self._outcome = outcome
        self._studies = [outcome, outcome.oracle] if outcome.oracle else [outcome]
        self._tables: list[Table] = []
        self.figures: list[dict[str, Any]] = []
        self.failures: dict[str, str] = {}
        for study in self._studies:
            self._add(study)
        self.verdict = without_folders(verdict(outcome))
        self.notes = run_status.summary(outcome)
        if outcome.oracle:
            first, *others = run_status.summary(outcome.oracle)
            self.notes += [f"{without_folders(verdict(outcome.oracle))} {first}", *others]
        self.folder: Path | None = None

    def _add(self, outcome: Outcome) -> None:
        own, (by_class, of_classes) = score_tables(outcome), class_tables(outcome)
        combined = combined_outcome(outcome)
        further = combined_tables(combined) if combined else []
        records = dict.fromkeys([*outcome.records, *(combined.records if combined else ())])
        tables = [
            *(table for table in own if not table.is_detail),
            *confusion_tables(outcome),
            *by_class,
            *further,
            *run_status.unfinished_runs(records),
            *published_tables(outcome),
            *(table for table in own if table.is_detail),
        ]
        self._tables += _marked(tables, outcome)
        self.figures += figure_data(outcome, [*scores_in(own), *of_classes])
        if combined:
            new = (score for score in scores_in(further) if score.method in combined.baselines)
            self.figures += figure_data(combined, new)
        self.failures |= {run.planned.folder: run.failure for run in records if run.failure}

    @property
    def _head(self) -> list[str]:
        return [self.verdict, *self.notes]

    def write(self, folder: str | Path, *, pictures: bool = True, set_aside: bool = False) -> None:
        """Write report.html, .md, .tex and .csv. Without `pictures`, none shows the data.

        It refuses to replace a file that it did not write, that has been changed, or that reports
        other data. With `set_aside`, it renames such a file and goes on.
        """
        folder, outcome = Path(folder).expanduser(), self._outcome
        trials = (_marked(run_status.chosen_trials(study), study) for study in self._studies)
        with_trials = [*self._tables, *chain(*trials)]
        training = training_figures(outcome)
        plots = {PLOT_NAMES[plot.title]: plot for plot in training if plot.title in PLOT_NAMES}
        results = [run.results for run in outcome.records if run.results]
        # The runs' own folder is reported as it now is, whatever it held before.
        is_own = bool(self._home) and folder.resolve() == self._home
        set_aside = set_aside or (is_own and _has_no_receipts(folder))
        with outputs.claimed(
            [folder / name for name in (*FILE_NAMES, *plots)],
            inputs=_inputs(run.stored.config for run in outcome.chosen() if run.stored),
            made_from=() if is_own else [r.data_digest or r.data_fingerprint for r in results],
            set_aside=set_aside,
        ):
            texts = (
                as_page(outcome, self._head, with_trials, training, pictures=pictures),
                formats.as_markdown(outcome.dataset, self._head, with_trials, plots),
                as_latex(outcome.dataset, self._head, self._tables),
                formats.as_csv(self.figures),
                *map(as_svg, plots.values()),
            )
            for name, text in zip((*FILE_NAMES, *plots), texts, strict=True):
                files.write_text(folder / name, text)
        self.folder = folder

    def __repr__(self) -> str:
        return formats.as_terminal(self._outcome.dataset, self._head, self._tables)

    def _repr_html_(self) -> str:
        return as_fragment(self._outcome.dataset, self._head, self._tables)


def _marked(tables: Iterable[Table], outcome: Outcome) -> list[Table]:
    """A table may be pasted into a paper alone, so each of an oracle's says what it is."""
    return [
        replace(table, title=f"Oracle selection. {table.title}")
        if outcome.is_oracle and table.title != ORACLE_TITLE
        else table
        for table in tables
    ]


def _has_no_receipts(folder: Path) -> bool:
    """Whether it holds a whole report, of which nothing tells if it was changed.

    Stored studies have such reports, and must not be refused for them.
    """
    paths = [folder / name for name in FILE_NAMES]
    return all(path.is_file() and not outputs.is_ours(path) for path in paths)


def require_room(sweep_folder: Path, config: Config) -> None:
    """Refuse, before a sweep begins, a folder where its report would take others' files' place."""
    targets = [sweep_folder / name for name in (*FILE_NAMES, *PLOT_NAMES.values())]
    has_begun = (sweep_folder / PLAN_NAME).is_file()
    outputs.require_replaceable(targets, inputs=_inputs([config]), set_aside=has_begun)


def _inputs(configs: Iterable[Config]) -> set[Path]:
    return {path for config in configs for path in data_files(config)}


_REPORT_LOCK = ".report.lock"


Folder = str | Path


def report(
    folder: Folder | Iterable[Folder],
    *more: Folder,
    out: Folder | None = None,
    baseline: str | None = None,
    pictures: bool = True,
    trust_code: bool = False,
) -> Report:
    """Do what `dg-keras report` does. Needs no TensorFlow.

    Args:
        folder, more: each a sweep's folder, finished or not, or any folder of run folders.
        out: where to write the files. By default into a lone folder, and nowhere for several.
        baseline: the row that the others are compared with; by default the sweep's, or ERM's.
        pictures: whether report.html may show images of the data.
        trust_code: run the Python files that the runs name, though someone else trained them.
    """
    folders = [*([folder] if isinstance(folder, Folder) else folder), *more]
    if not folders or "" in folders:
        raise UserError("Name a folder: a sweep's, or one that holds runs.")
    paths = [Path(each).expanduser() for each in folders]
    home = paths[0] if len(paths) == 1 else None
    lock: AbstractContextManager[Any] = nullcontext()
    if home and not out and (home / PLAN_NAME).is_file():
        lock = filelock.FileLock(home / _REPORT_LOCK)  # A shard that ends meanwhile must wait.
    with trust.granted(trust_code), lock:
        found = Report(read_outcome(*paths, baseline=baseline), home)
        if target := out or home:
            found.write(target, pictures=pictures)
    return found
