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
from dg_keras.errors import counted
from dg_keras.field.checked import shares
from dg_keras.field.checked.checksums import CHECKSUM
from dg_keras.field.checked.quantity import BLANK, Estimates, Evidence, Figure, Quantity
from dg_keras.field.checked.sheet import NAME, Sheet, read_sheet

_CLASSES_NAMED = 5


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
        for label, count in strange.most_common(_CLASSES_NAMED):
            nearest = difflib.get_close_matches(label, self.classes, n=1)
            hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
            sheet.warnings.append(
                f"The model has no class {label!r}, so it is wrong on the "
                f"{counted(count, 'image')} labelled so.{hint}"
            )
        return sheet

    def cells(self, answer: str) -> list[str]:
        return [answer]

    def estimates(self, evidence: Evidence, groups: Sequence[Sequence[int]]) -> list[Estimates]:
        classes = list(dict.fromkeys([*self.classes, *filter(None, evidence.true)]))
        found = []
        for rows in [range(len(evidence.true)), *groups]:
            predicted = [evidence.predicted[at] for at in rows]
            true = [evidence.true[at] for at in rows]
            said, checked = Counter(predicted), sum(map(bool, true))
            main, by_class = Figure(None), {n: Figure(said[n] / len(rows)) for n in classes}
            if checked:
                main = Figure(None, checked, shares.accuracy(predicted, true), "checked")
                for name, share in shares.class_shares(predicted, true, classes).items():
                    by_class[name] = Figure(by_class[name].predicted, checked, share, "checked")
            found.append(Estimates(len(rows), main, by_class))
        return found

    def margin_after(self, evidence: Evidence, more: np.ndarray) -> float:
        checked, images = int(evidence.is_checked.sum()), len(evidence.true)
        right = sum(
            one == other for one, other in zip(evidence.predicted, evidence.true, strict=True)
        )
        # A run of right answers is not expected to last.
        hits = right + round(len(more) * (right + 1) / (checked + 2))
        return shares.how_many(hits, checked + len(more), images).half_width / images

    def entries(self, estimates: Estimates) -> dict[str, Any]:
        accuracy = {"accuracy": estimates.main.entry()} if estimates.main.interval else {}
        return accuracy | {"class_shares": {n: f.entry() for n, f in estimates.classes.items()}}

    def in_words(self, estimates: Estimates) -> list[str]:
        if not (interval := estimates.main.interval):
            return []
        estimate, low, high = map(self.shown, interval)
        if estimates.main.checked == estimates.images:
            return [f"All were labelled by hand: the model is right on {estimate} of the images."]
        return [
            f"By {estimates.main.checked:,} hand labels, the model is right on {estimate} of the "
            f"images (95% interval {low} to {high})."
        ]

    def shown(self, value: float) -> str:
        return f"{value:.1%}".replace(".0%", "%")

    def margin_in_words(self, margin: float) -> str:
        return f"±{100 * margin:g} point" + "s" * (margin != 0.01)


def _loosely(label: str) -> str:
    """People type a space for an underscore, and spreadsheets turn 007 into 7."""
    return re.sub(r"^0+(?=\d+$)", "", re.sub(r"[\s_]+", " ", spelling_key(label)).strip())
