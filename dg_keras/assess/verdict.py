"""An assessment, and its verdict in words that someone in the field can act on."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dg_keras.assess.classifier import Labels, missed_class
from dg_keras.assess.detector import Counts
from dg_keras.assess.estimates import FLAWS
from dg_keras.assess.survey import ALARMING_SHARE, ORDINARY_SHARE, AssessedImage, Survey
from dg_keras.errors import counted
from dg_keras.predict.reference import Reason
from dg_keras.runs.results import classes_table

POOR_ACCURACY = 0.75
_REMEDIES = {
    Reason.UNLIKE: "Look through the {} unlike the training images. Remove any that show "
    "something else, and retake any from another distance or angle than in training.",
    Reason.BLURRED: "Retake the {} blurred: clean the lens, focus, hold the camera still, and "
    "save at full size.",
    Reason.DARK: "Retake the {} dark, in more light or with a longer exposure.",
    Reason.GLARING: "Retake the {} washed out, in shade or with a shorter exposure.",
    Reason.SMALL_OBJECTS: "Retake from closer the {} showing small objects.",
    Reason.LARGE_OBJECTS: "Retake from farther away the {} showing large objects.",
    Reason.NO_OBJECTS: "Look at the {} counted as empty. If there are objects, they may be too "
    "small or too faint: retake from the distance of the training images.",
}
_MOSAIC_REMEDIES = _REMEDIES | {
    Reason.BLURRED: "Look at the {} blurred. Stitching smears plants that moved, and so does "
    "enlarging a coarse mosaic. Fly lower, or in less wind.",
    Reason.SMALL_OBJECTS: "Look at the {} showing small objects. If most are, raise --scale.",
    Reason.LARGE_OBJECTS: "Look at the {} showing large objects. If most are, lower --scale.",
    Reason.NO_OBJECTS: "Look at the {} counted as empty. Paths and bare soil should be. If there "
    "are objects, see that the scale is right.",
}


class Verdict(NamedTuple):
    level: str
    """One of `familiar`, `doubtful` and `unfamiliar`; or `checked`, once a valid sample is in."""
    headline: str
    explanation: str


class Assessment(dict[str, Any]):
    """The result of `assess`, as `--json` prints it. `str` gives the command's text.

    After a hand check, `total` (or `accuracy`) has `estimate`, `low`, `high`, `basis`, and any
    `per_m2` and `classes`; `checked` has `images`, `as_drawn`, `margin` and `more_for_margin`.

    Attributes:
        verdict: its `level`, `headline` and `explanation`.
        findings: sentences that give the total or the accuracy.
        steps: what to do next.
        to_label: the names of the images most worth labelling.
        files: those that were written, by kind.
    """

    def __init__(self, survey: Survey) -> None:
        self.survey = survey
        counts = {reason: int(np.count_nonzero(survey.reasons & reason)) for reason in Reason}
        self.reasons = {reason: count for reason, count in counts.items() if count}
        self.findings: list[str] = []
        self.steps: list[str] = []
        self.to_label: list[str] = []
        self.files: dict[str, Path] = {}
        super().__init__(
            images=len(survey.names),
            unfamiliar=int(np.count_nonzero(survey.reasons)),
            reasons={str(reason.name).lower(): count for reason, count in self.reasons.items()},
            broken=survey.broken,
        )

    def __str__(self) -> str:
        lines = [self.verdict.headline, self.verdict.explanation, *self.findings]
        if self.class_scores:
            lines += ["", classes_table(self.class_scores, self.class_scores_title), ""]
        lines += [f"Warning: {warning}" for warning in self["warnings"]]
        if self.steps:
            lines.append("What to do next:")
            lines += [f"  {number}. {step}" for number, step in enumerate(self.steps, start=1)]
        return "\n".join(lines)

    @property
    def verdict(self) -> Verdict:
        return verdict_on(self)

    @property
    def class_scores(self) -> dict[str, Any]:
        """Each class's recall and precision in a classifier's hand check."""
        return self.get("accuracy", {}).get("classes", {})

    @property
    def class_scores_title(self) -> str:
        flaw = FLAWS.get(self["accuracy"]["basis"])
        return f"Classes in the hand check ({flaw})" if flaw else "Classes in the hand check"

    def each_image(self) -> Iterator[AssessedImage]:
        """Give the rows of images.csv."""
        return map(self.survey.image, range(self["images"]))


def weakness_of(results: Mapping[str, Any], quantity: Labels | Counts) -> str | None:
    """Say why a run's own validation does not show that it works; None if it does.

    Familiar images are no comfort then: the model may fail on the very images that it knows.
    """
    scores = results["splits"].get("val") or results.get("adaptation", {}).get("validation_before")
    if not scores or scores["metrics"].get(quantity.metric) is None:
        return "The run has no validation score, so nothing shows that the model works."
    return quantity.weakness(scores)


def verdict_on(entries: Mapping[str, Any]) -> Verdict:
    images, unfamiliar = entries.get("judged", entries["images"]), entries["unfamiliar"]
    verb = "is" if unfamiliar == 1 else "are"
    count = f"{unfamiliar:,} of {counted(images, 'image')} {verb} unfamiliar to the model."
    if "checked" in entries:
        return _verdict_on_checks(entries, count)
    if unfamiliar >= ALARMING_SHARE * images:
        return Verdict("unfamiliar", "Do not trust the model on these images yet.", count)
    if weakness := entries.get("weakness"):
        headline = "Do not rely on this model until you have checked it by hand."
        return Verdict("doubtful", headline, f"{weakness} {count}")
    if entries.get("total", {}).get("predicted") == 0:
        headline = "The model found nothing at all. Check some images by hand."
        return Verdict("doubtful", headline, count)
    if unfamiliar > ORDINARY_SHARE * images:
        headline = "Check some images by hand before you trust the model."
        return Verdict("doubtful", headline, f"{count} That is more than is usual at a new site.")
    if entries.get("accuracy", {}).get("estimate", 1) < POOR_ACCURACY:
        headline = "The model is probably often wrong here. Check some images by hand."
        return Verdict("doubtful", headline, count)
    headline = "These images are like those the model knows. Check a few by hand."
    return Verdict("familiar", headline, f"{count} A familiar image can still be misread.")


def _verdict_on_checks(entries: Mapping[str, Any], count: str) -> Verdict:
    checked = entries["checked"]
    for is_flawed, remedy in (
        (checked.get("other_site"), "See that the sheet is this site's"),
        (checked.get("learnt"), "Check a fresh sample"),
        (not checked["as_drawn"], "Check the images that were drawn"),
    ):
        if is_flawed:
            return Verdict("doubtful", f"{remedy} before you use these figures.", count)
    if total := entries.get("total"):  # It holds even for a poor model, with a wide interval.
        return Verdict("checked", f"Use the corrected total: {total['estimate']:,.0f}.", count)
    accuracy = entries["accuracy"]
    headline = f"The model is right on about {accuracy['estimate']:.0%} of these images."
    # Where one class is common, a model that says nothing else is mostly right.
    if missed := missed_class(accuracy["classes"], "In the hand check"):
        return Verdict("doubtful", headline, f"{missed} {count}")
    level = "checked" if accuracy["estimate"] >= POOR_ACCURACY else "doubtful"
    return Verdict(level, headline, count)


def next_steps(assessment: Assessment, requests: list[str]) -> list[str]:
    """List what to do: mend the images; and, if there are files, check by hand and label."""
    remedies = _MOSAIC_REMEDIES if "mosaics" in assessment else _REMEDIES
    steps = [
        remedies[reason].format("image that is" if count == 1 else f"{count:,} images that are")
        for reason, count in sorted(assessment.reasons.items(), key=lambda pair: -pair[1])
    ]
    if not assessment.files:
        return steps
    if steps:
        steps[-1] += " images.csv says what is wrong with each image."
    labelling = "label the images in to_label.csv, and give them to `dg-keras adapt --dataset`"
    return [*steps, *requests, f"For a better model at this site, {labelling}."]
