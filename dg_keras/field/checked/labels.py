"""Labels given by hand, which measure a classifier's accuracy and correct its class shares."""

import difflib
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dg_keras.data.domains.spellings import spelling_key
from dg_keras.data.io import text_files
from dg_keras.data.io.csv_output import from_cell
from dg_keras.errors import UserError, counted
from dg_keras.field.checked import shares
from dg_keras.field.checked.checksums import CHECKSUM
from dg_keras.field.checked.quantity import BLANK, Estimates, Evidence, Figure, Quantity
from dg_keras.field.checked.sheet import NAME, Sheet, read_sheet
from dg_keras.metrics.classes import by_class

OTHER = "other"
"""The label for an image of none of the model's classes."""
_CLASSES_NAMED = 5
_MISSPELT = 0.85  # By difflib's measure: about one letter in seven differs.


class Labels(Quantity):
    fewest, sample_size, is_summed, verb = 10, 50, False, "label"
    names = ("accuracy", "share_{}")

    def __init__(self, classes: Sequence[str]) -> None:
        super().__init__(classes)
        self.columns = ["label"]

    def read(self, path: Path, named: Mapping[str, Any]) -> Sheet:
        uses = Counter(map(_loosely, self.classes))
        spellings = {_loosely(name): name for name in self.classes if uses[_loosely(name)] == 1}

        def label_in(row: text_files.Row) -> str | None:
            if (label := from_cell(row["label"])) in self.classes:
                return label
            return None if label in BLANK else spellings.setdefault(_loosely(label), label)

        table = text_files.read_table(path, [NAME, "label"], [CHECKSUM])
        sheet = read_sheet(path, table, named, label_in)
        strange = Counter(label for label in sheet.answers.values() if label not in self.classes)
        self._require_meant(path, strange, len(sheet.answers))
        sheet.warnings += [
            f"The model has no class {label!r}, so it is wrong on the "
            f"{counted(count, 'image')} labelled so."
            for label, count in strange.most_common(_CLASSES_NAMED)
        ]
        return sheet

    def _require_meant(self, path: Path, strange: Counter[str], answers: int) -> None:
        """A label that is no class counts against the model, so it must not be a slip."""
        classes = {_loosely(name): name for name in self.classes}
        doubtful = [label for label in strange if _loosely(label) != OTHER]
        remedy = f"For an image of none of the model's classes, write `{OTHER}`."
        for label in doubtful:
            if near := difflib.get_close_matches(_loosely(label), classes, 1, _MISSPELT):
                raise UserError(
                    f"{path}: the model has no class {label!r}. Did you mean "
                    f"{classes[near[0]]!r}? {remedy}"
                )
            if not any(map(str.isalnum, label)):
                raise UserError(f"{path}: {label!r} is no label. Write the class. {remedy}")
        if 2 * sum(strange[label] for label in doubtful) > answers:
            raise UserError(
                f"Most labels in {path}, such as {doubtful[0]!r}, are not the model's classes, "
                f"which include {', '.join(self.classes[: 4 * _CLASSES_NAMED])}. {remedy}"
            )

    def cells(self, answer: str) -> list[str]:
        return [answer]

    def estimates(self, evidence: Evidence, groups: Sequence[Sequence[int]]) -> list[Estimates]:
        classes = list(dict.fromkeys([*self.classes, *filter(None, evidence.true)]))
        everything = range(len(evidence.true))
        return [self._of_rows(evidence, rows, classes) for rows in (everything, *groups)]

    def _of_rows(self, evidence: Evidence, rows: Sequence[int], classes: list[str]) -> Estimates:
        predicted = [evidence.predicted[at] for at in rows]
        true = [evidence.true[at] for at in rows]
        said, checked = Counter(predicted), sum(map(bool, true))
        figures = {name: Figure(said[name] / len(rows)) for name in classes}
        if checked:
            for name, share in shares.class_shares(predicted, true, classes).items():
                figures[name] = Figure(figures[name].predicted, checked, share, "checked")

        tested = [
            (evidence.predicted[at], evidence.true[at]) for at in rows if at not in evidence.learnt
        ]
        if not (pairs := [(answer, label) for answer, label in tested if label]):
            return Estimates(len(rows), Figure(None), figures)
        main = Figure(None, len(pairs), shares.accuracy(*zip(*tested, strict=True)), "checked")
        answers, labels = zip(*pairs, strict=True)
        hits = [label for answer, label in pairs if answer == label]
        return Estimates(len(rows), main, figures, by_class=by_class(labels, answers, hits))

    def margin_after(self, evidence: Evidence, more: np.ndarray) -> float:
        checked, images = int(evidence.is_checked.sum()), len(evidence.true)
        right = sum(
            one == other for one, other in zip(evidence.predicted, evidence.true, strict=True)
        )
        # A run of right answers is not expected to last.
        hits = right + round(len(more) * (right + 1) / (checked + 2))
        return shares.how_many(hits, checked + len(more), images).half_width / images

    def entries(self, estimates: Estimates) -> dict[str, Any]:
        entry = estimates.main.entry() | {"classes": estimates.by_class}
        accuracy = {"accuracy": entry} if estimates.main.interval else {}
        return accuracy | {"class_shares": {n: f.entry() for n, f in estimates.classes.items()}}

    def in_words(self, estimates: Estimates) -> list[str]:
        if not (interval := estimates.main.interval):
            return []
        main, estimate = estimates.main, self.shown(interval.estimate)
        if main.checked == estimates.images and main.basis == "checked":
            return [f"All were labelled by hand: the model is right on {estimate} of the images."]
        return [
            f"By {main.checked:,} hand labels, the model is right on {estimate} of the "
            f"images ({main.limits(self.shown, called='95% interval')})."
        ]

    def shown(self, value: float) -> str:
        return f"{value:.1%}".replace(".0%", "%")

    def margin_in_words(self, margin: float) -> str:
        return f"±{100 * margin:g} point" + "s" * (margin != 0.01)


def _loosely(label: str) -> str:
    """People type a space for an underscore, and spreadsheets turn 007 into 7."""
    return re.sub(r"^0+(?=\d+$)", "", re.sub(r"[\s_]+", " ", spelling_key(label)).strip())
