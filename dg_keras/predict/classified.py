"""A classifier's answer as users get it, and the rule that accepts it. Needs no TensorFlow."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Real
from pathlib import Path

import numpy as np

from dg_keras.data.io.text_files import as_cell, csv_rows
from dg_keras.data.prediction import Prediction
from dg_keras.errors import UserError
from dg_keras.predict.model import Model

COLUMNS = ("image_name", "label", "score", "runner_up", "runner_up_score", "unfamiliar")


@dataclass(frozen=True)
class Classified:
    """An image's label, and its probability as `score`."""

    image_name: str
    label: str
    score: float
    runner_up: str | None = None
    """The next likeliest class, or None if the model has only one."""
    runner_up_score: float | None = None
    unfamiliar: bool | None = None
    """None for a run that has nothing to compare images with until it is first assessed."""
    accepted: bool | None = None
    """Whether it is familiar and scores at least `min_confidence`; None if that was not given."""

    @classmethod
    def of(
        cls,
        name: str,
        prediction: Prediction,
        classes: list[str],
        unfamiliar: bool | None,
        min_confidence: float | None,
    ) -> "Classified":
        """Make the answer from a prediction that carries its observation."""
        assert prediction.observation and prediction.observation.probabilities is not None
        label, score = prediction.labels[0], prediction.scores[0]
        runner_up = runner_up_score = accepted = None
        if len(classes) > 1:
            others = np.array(prediction.observation.probabilities)
            others[classes.index(label)] = -1
            runner_up, runner_up_score = classes[others.argmax()], float(others.max())
        if min_confidence is not None:
            accepted = is_accepted(score, unfamiliar, min_confidence)
        return cls(name, label, float(score), runner_up, runner_up_score, unfamiliar, accepted)

    def in_words(self) -> list[str]:
        """Give the lines that a gallery shows beneath the label."""
        lines = []
        if self.runner_up is not None:
            lines.append(f"Runner-up: {self.runner_up} {self.runner_up_score:.2f}")
        if self.unfamiliar:
            lines.append("Unfamiliar to the model")
        if self.accepted is not None:
            lines.append("Accepted" if self.accepted else "For review")
        return lines


def is_accepted(score: float, unfamiliar: bool | None, min_confidence: float) -> bool:
    """Accept an image that is known to be familiar, and scores at least `min_confidence`.

    Scores are float32, and so is the comparison: a row that shows 0.9 is accepted at 0.9.
    """
    return unfamiliar is False and bool(np.float32(score) >= np.float32(min_confidence))


def require_min_confidence(model: Model, min_confidence: object) -> None:
    """Refuse a --min_confidence that is no score, or that is given for a detector."""
    if model.task.counts_objects:
        raise UserError(
            "--min_confidence accepts a classifier's labels, but this run is a detector. To count "
            "only its surer boxes, give --threshold."
        )
    if not isinstance(min_confidence, Real) or not 0 <= float(min_confidence) <= 1:
        raise UserError(
            f"--min_confidence is a score from 0 to 1, such as 0.9; not {min_confidence!r}."
        )


@contextmanager
def classified_rows(path: Path, with_accepted: bool) -> Iterator[Callable[[Classified], None]]:
    """Yield a function that writes an answer's row. What is not known is left empty."""

    def score_cell(score: float | None) -> str:
        # NumPy prints the fewest digits that read back to the same float32.
        return "" if score is None else str(np.float32(score))

    def add(answer: Classified) -> None:
        cells: list[object] = [
            score_cell(answer.score),
            as_cell(answer.runner_up or ""),
            score_cell(answer.runner_up_score),
            "" if answer.unfamiliar is None else int(answer.unfamiliar),
        ]
        if with_accepted:
            cells.append(int(bool(answer.accepted)))
        write([answer.image_name, answer.label], cells)

    with csv_rows(path, [*COLUMNS, "accepted"] if with_accepted else COLUMNS) as write:
        yield add
