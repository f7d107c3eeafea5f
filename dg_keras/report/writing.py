"""A study's report, from its folders. Needs no TensorFlow."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from dg_keras import files, outputs
from dg_keras.report import page, run_status, text_formats
from dg_keras.report.class_tables import class_tables, confusion_tables
from dg_keras.report.combined import combined_outcome, combined_tables
from dg_keras.report.figure_data import figure_data
from dg_keras.report.latex import as_latex
from dg_keras.report.lone_figure import as_svg
from dg_keras.report.outcome import Outcome
from dg_keras.report.published import ORACLE_TITLE, published_tables
from dg_keras.report.score_tables import score_tables
from dg_keras.report.table_contents import Table, scores_in
from dg_keras.report.training_figures import WEIGHTS_TITLE, training_figures
from dg_keras.report.verdict import verdict
from dg_keras.runs.run_data import data_files
from dg_keras.settings.config import Config
from dg_keras.settings.private_paths import without_folders
from dg_keras.sweep.plan_file import PLAN_NAME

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
                page.as_page(outcome, self._head, with_trials, training, pictures=pictures),
                text_formats.as_markdown(outcome.dataset, self._head, with_trials, plots),
                as_latex(outcome.dataset, self._head, self._tables),
                text_formats.as_csv(self.figures),
                *map(as_svg, plots.values()),
            )
            for name, text in zip((*FILE_NAMES, *plots), texts, strict=True):
                files.write_text(folder / name, text)
        self.folder = folder

    def __repr__(self) -> str:
        return text_formats.as_terminal(self._outcome.dataset, self._head, self._tables)

    def _repr_html_(self) -> str:
        return page.as_fragment(self._outcome.dataset, self._head, self._tables)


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
