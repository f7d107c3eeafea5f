"""`dg.report`: a study's tables, figures and files, from its folders. Needs no TensorFlow."""

from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import filelock

from dg_keras import files, outputs
from dg_keras.config import trust
from dg_keras.config.keys import Config
from dg_keras.errors import UserError
from dg_keras.pages.rendering import rendered
from dg_keras.runs.run_data import data_files
from dg_keras.study.charts import WEIGHTS_TITLE, as_svg, score_figures, training_figures
from dg_keras.study.formats import as_csv, as_latex, as_markdown, as_terminal, figure_data
from dg_keras.study.mistakes import class_tables, confusion_tables, find_mistakes
from dg_keras.study.naming import distinct
from dg_keras.study.outcome import Outcome, combined_outcome, read_outcome
from dg_keras.study.plan_file import PLAN_NAME
from dg_keras.study.published import ORACLE_TITLE, published_tables
from dg_keras.study.summary import notes_on, verdict
from dg_keras.study.tables import (
    Table,
    chosen_trials,
    combined_tables,
    score_tables,
    scores_in,
    unfinished_runs,
)

Folder = str | Path
FILE_NAMES = ("report.html", "report.md", "report.tex", "report.csv")
WEIGHTS_NAME = "report_weights.svg"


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
    folders = [*([folder] if isinstance(folder, Folder) else folder), *more]
    if not folders or "" in folders:
        raise UserError("Name a folder: a sweep's, or one that holds runs.")
    paths = [Path(each).expanduser() for each in folders]
    home = paths[0] if len(paths) == 1 else None
    writes_into_sweep = home and not out and (home / PLAN_NAME).is_file()
    with trust.granted(trust_code), report_lock(paths[0]) if writes_into_sweep else nullcontext():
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
        self.verdict, self.notes = verdict(outcome), notes_on(outcome)
        if outcome.oracle:
            self._add(outcome.oracle)
            first, *others = notes_on(outcome.oracle)
            self.notes += [f"{verdict(outcome.oracle)} {first}", *others]

    def _add(self, outcome: Outcome) -> None:
        own, (by_class, of_classes) = score_tables(outcome), class_tables(outcome)
        self.figures += figure_data(outcome, [*scores_in(own), *of_classes])
        further, records = [], outcome.records
        if combined := combined_outcome(outcome):
            further, records = combined_tables(combined), distinct(records + combined.records)
            new = (score for score in scores_in(further) if score.method in combined.baselines)
            self.figures += figure_data(combined, new)
        tables = [
            *(table for table in own if not table.is_detail),
            *confusion_tables(outcome),
            *by_class,
            *further,
            *unfinished_runs(records),
            *published_tables(outcome),
            *(table for table in own if table.is_detail),
        ]
        self._tables += (_marked(table, outcome) for table in tables)
        self._trials += (_marked(table, outcome) for table in chosen_trials(outcome))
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
            set_aside |= all(
                p.is_file() and not outputs.is_ours(p) for p in paths[: len(FILE_NAMES)]
            )
        configs = [run.stored.config for run in outcome.chosen() if run.stored]
        inputs = {path for config in configs for path in data_files(config)}
        with outputs.claimed(paths, inputs=inputs, made_from=made_from, set_aside=set_aside):
            title, summary = outcome.dataset, [self.verdict, *self.notes]
            tables = self._tables + self._trials
            page = rendered(
                "report.html",
                title=title,
                summary=summary,
                tables=tables,
                score_figures=score_figures(outcome),
                training_figures=training,
                mistakes=find_mistakes(outcome, pictures=pictures),
            )
            texts = [page, as_markdown(title, summary, tables, plots)]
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
    """Put the oracle in the title of each of its tables, which may be pasted into a paper alone."""
    if outcome.is_oracle and table.title != ORACLE_TITLE:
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
