"""An assessment, and its verdict in words that someone in the field can act on."""

import os
import shlex
import subprocess
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from dg_keras.assess.classifier import Labels, missed_class
from dg_keras.assess.detector import Counts
from dg_keras.assess.estimates import FLAWS
from dg_keras.assess.left_out import LeftOutErrors, threshold_of
from dg_keras.assess.survey import ALARMING_SHARE, ORDINARY_SHARE, AssessedImage, Survey
from dg_keras.assess.unlabelled import NOTICEABLE_SHARE, Sources, estimate_accuracy
from dg_keras.errors import counted
from dg_keras.geo.mosaic import COARSE
from dg_keras.metrics.scoring import shortlist
from dg_keras.predict.model import Model
from dg_keras.predict.reference import Reason, Reference
from dg_keras.predict.scale_summary import in_words
from dg_keras.runs.results import LEFT_OUT, classes_table

POOR_ACCURACY = 0.75
POOR_LOW_END = 0.6  # An estimate whose range reaches below this is no reassurance.
MOST_NAMED = 12
ROUGH = 0.25  # A corrected total is rough if its interval reaches beyond this share of it.
_PHOTO_REMEDIES = {
    Reason.UNLIKE: "Look through the {} unlike the training images. Remove any that show "
    "something else, and retake any from another angle than in training.",
    Reason.BLURRED: "Retake the {} blurred: clean the lens, focus, and hold the camera still.",
    Reason.DARK: "Retake the {} dark, in more light or with a longer exposure.",
    Reason.GLARING: "Retake the {} washed out, in shade or with a shorter exposure.",
    Reason.SMALL_OBJECTS: "Look at the {} showing small objects. If most are, raise --scale, or "
    "leave it out so that the scale is found.",
    Reason.LARGE_OBJECTS: "Look at the {} showing large objects. If most are, lower --scale, or "
    "leave it out so that the scale is found.",
    Reason.NO_OBJECTS: "Look at the {} counted as empty. If there are objects, the model misses "
    "them: mark some for `dg-keras adapt`.",
    Reason.NO_SCALE: "Look at the {} not read well at any scale. If the objects are the right "
    "kind, give --scale: their width in pixels in training, over their width here.",
}
# A classifier is given no scale, so another distance or size does change what it sees.
_CLASSIFIER_REMEDIES = _PHOTO_REMEDIES | {
    Reason.UNLIKE: "Look through the {} unlike the training images. Remove any that show "
    "something else, and retake any from another distance or angle than in training.",
    Reason.BLURRED: "Retake the {} blurred: clean the lens, focus, hold the camera still, and "
    "save at full size.",
}
_BY_HAND = "Count by hand any plot there that matters."
_PATCH_REMEDIES = _PHOTO_REMEDIES | {
    Reason.UNLIKE: "Look at the {} unlike the training images. Tracks and verges should be, and "
    "`--plots` leaves them out. If it is the crop, count some by hand.",
    Reason.BLURRED: f"Look at the {{}} blurred. Stitching smears plants that moved. {_BY_HAND}",
    Reason.DARK: f"Look at the {{}} dark. Shadow hides objects. {_BY_HAND} If all of the mosaic "
    "is dark, export it brighter, or give a narrower --value_range.",
    Reason.GLARING: f"Look at the {{}} washed out. Glare hides objects. {_BY_HAND} If all of the "
    "mosaic is pale, export it darker, or give a wider --value_range.",
    Reason.NO_OBJECTS: "Look at the {} counted as empty. Paths and bare soil should be. If there "
    "are objects, the model misses them: mark some for `dg-keras adapt`.",
}


class Verdict(NamedTuple):
    level: str
    """One of `familiar`, `doubtful` and `unfamiliar`; or `checked`, once a valid sample is in."""
    headline: str
    explanation: str


class Step(str):
    """Something to do next. As a string, it has any command that ends it on a second line."""

    text: str
    command: list[str] | None
    page: Path | None
    """The page to open for it."""

    def __new__(cls, text: str, command: list[str] | None = None, page: Path | None = None) -> Self:
        step = super().__new__(cls, f"{text}\n{command_line(command)}" if command else text)
        step.text, step.command, step.page = text, command, page
        return step


def command_line(words: Iterable[str]) -> str:
    """Join a command's words, quoted for this system's shell."""
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


class Assessment(dict[str, Any]):
    """The result of `assess`, as `--json` prints it. `str` gives the command's text.

    A detector's `total` has `status` and `predicted`; and until it is checked, `left_out`.
    After a hand check, `total` (or `accuracy`) has `estimate`, `low`, `high`, `basis`, and any
    `per_m2`, `classes` and `model_error`; `checked` has `images`, `as_drawn`, `margin`,
    `more_for_margin`, and a detector's `by_hand` and `by_model`.
    Before one, `accuracy` also has `left_out_sources`, `like_sources` and `no_class`.

    Attributes:
        verdict: its `level`, `headline` and `explanation`.
        findings: sentences that give the total or the accuracy.
        steps: what to do next. One that ends with a command has it on a second line.
        by_hand: the hand count of each image that has one.
        to_label: the names of the images most worth labelling.
        files: those that were written, by kind.
    """

    def __init__(self, survey: Survey) -> None:
        self.survey = survey
        counts = {reason: int(np.count_nonzero(survey.reasons & reason)) for reason in Reason}
        self.reasons = {reason: count for reason, count in counts.items() if count}
        self.findings: list[str] = []
        self.steps: list[Step] = []
        self.by_hand: dict[str, int] = {}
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
        lines += self.scales_in_words
        if self.class_scores:
            lines += ["", classes_table(self.class_scores, self.class_scores_title), ""]
        lines += [f"Warning: {warning}" for warning in self["warnings"]]
        if self.steps:
            lines.append("What to do next:")
            for number, step in enumerate(self.steps, start=1):
                lines.append(f"  {number}. {step}".replace("\n", "\n       "))
        return "\n".join(lines)

    @property
    def verdict(self) -> Verdict:
        return verdict_on(self)

    @property
    def colour(self) -> str:
        """The style of the page's head: a verdict's level, or `neutral` if unchecked."""
        status = self.get("total", {}).get("status")
        if status == "unchecked":
            return "neutral"
        return "doubtful" if status == "checked" and _is_rough(self["total"]) else self["verdict"]

    @property
    def scales_in_words(self) -> list[str]:
        entries = self.get("scales", ())
        sentences = [in_words(entry) for entry in entries]
        # A mosaic whose recorded pixels are so coarse has a warning of its own.
        if any(each["scale"] > COARSE and each["how"] != "pixel size" for each in entries):
            sentences.append("So much enlarging adds no detail, and small objects may be missed.")
        return sentences

    @property
    def class_scores(self) -> dict[str, Any]:
        """Each class's recall and precision in a classifier's hand check."""
        return self.get("accuracy", {}).get("classes", {})

    @property
    def class_scores_title(self) -> str:
        flaw = FLAWS.get(self["accuracy"]["basis"])
        return f"Classes in the hand check ({flaw})" if flaw else "Classes in the hand check"

    @property
    def no_class_examples(self) -> list[str]:
        """The names of the images that fit a classifier's classes worst, of any that fit none."""
        return self.get("accuracy", {}).get("no_class", {}).get("examples", [])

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


def describe_accuracy(assessment: Assessment, model: Model, reference: Reference) -> None:
    """Give a classifier's assessment its accuracy without labels, and say what that rests on."""
    survey, sources = assessment.survey, Sources.of_run(model, reference)
    novelty = survey.novelty[survey.sampled]
    found = estimate_accuracy(survey.features, survey.probabilities, novelty, sources)
    left_out = sources.left_out
    accuracy = {key: round(value, 4) for key, value in found.interval._asdict().items()}
    assessment["accuracy"] = accuracy = accuracy | {
        "basis": "unlabelled",
        LEFT_OUT: left_out and {key: left_out[key] for key in ("mean", "worst", "domains")},
        "left_out_errors": {name: round(error, 4) for name, error in found.errors.items()},
        "like_sources": round(found.like_sources, 4),
        "no_class": {
            "share": round(len(found.strays) / len(novelty), 4),
            "examples": [survey.names[at] for at in survey.sampled[found.strays[:MOST_NAMED]]],
        },
    }
    assessment.findings += _accuracy_in_words(accuracy)
    if lack := _lack_of_evidence(sources, accuracy):
        assessment["warnings"].append(lack)
    if found.unlike_share > ORDINARY_SHARE:
        assessment["warnings"].append(
            f"With {found.unlike_share:.0%} of the images unlike the training images, the accuracy "
            "estimate may be far too high. Its range allows for all of those being wrong."
        )


def _accuracy_in_words(accuracy: Mapping[str, Any]) -> Iterator[str]:
    if left_out := accuracy[LEFT_OUT]:
        yield (
            f"When its {len(left_out['domains']):,} training sites were left out in turn, the "
            f"model's accuracy there was {left_out['mean']:.0%} on average, and "
            f"{left_out['worst']:.0%} at the worst."
        )
    reason = "From that and from" if left_out else "From"
    reason += " how well the model's answers agree among look-alike images"
    if _is_like_sources(accuracy):
        reason = "Most of these images are like a training site's own. So by validation"
    yield (
        f"{reason}, accuracy here is estimated at {accuracy['estimate']:.0%}, probably between "
        f"{accuracy['low']:.0%} and {accuracy['high']:.0%}. That is an estimate without labels, "
        "not a measurement."
    )
    if share := accuracy["no_class"]["share"]:
        yield (
            f"It counts as wrong the {max(share, 0.01):.0%} of the images that seem to show none "
            "of the model's classes. There may be more."
        )
    else:
        yield (
            "It takes every image to show one of the model's classes. Without labels, other things "
            "are noticed only if they look quite different."
        )


def _lack_of_evidence(sources: Sources, accuracy: Mapping[str, Any]) -> str | None:
    """Say what the run lacks for an estimate at a new site, if anything."""
    if sources.is_adapted:
        guess = "The accuracy is a wide guess: only a hand check can measure an adapted model."
        unscored = " No validation image shows if it is too sure, so the guess may be too high."
        return guess if sources.validation.images else guess + unscored
    if sources.left_out or (accuracy["left_out_errors"] and _is_like_sources(accuracy)):
        return None
    if accuracy["left_out_errors"]:
        return (
            "The run did not leave its training sites out in turn, so a simple model on its "
            "features stood in for it there. The run itself may fare better or worse."
        )
    unknown = "At a new site the accuracy is a wide guess. Nothing shows how the model fares there"
    if len(set(sources.domains)) < 2:
        return f"{unknown}, as it trained on only one site."
    if sources.is_fine_tuned:
        return f"{unknown}. To learn that, repeat its train command with --leave_out_sources."
    return f"{unknown}, as its training sites have too few images."


def _is_like_sources(accuracy: Mapping[str, Any]) -> bool:
    return accuracy.get("like_sources", 0) > 0.5


def describe_total(assessment: Assessment, model: Model, threshold: float | None) -> None:
    """Lead a detector's assessment with its total, and say how far off an unchecked one may be."""
    total = {"status": _status_of(assessment), **assessment.pop("total")}
    others = dict(assessment)
    assessment.clear()  # So that the total comes first in the JSON too.
    assessment.update(total=total, **others)
    if total["status"] != "unchecked":
        return
    wanted = threshold_of(model.results) if threshold is None else threshold
    known = LeftOutErrors.of_run(model.folder, model.results, model.recorded.trained_on, wanted)
    # Errors at ordinary sites give no figure for an odd one, or for the one a model was fitted to.
    is_unlike = assessment["verdict"] == "unfamiliar"
    is_adapted = bool(model.recorded.adaptations)
    predicted = None if is_unlike or is_adapted else total["predicted"]
    total["left_out"], sentences = known.as_json(predicted), known.in_words(predicted)
    if known.errors:
        if is_unlike:
            sentences.append("With so many unfamiliar images, this total may be much further off.")
        elif "classes" in total or "groups" in assessment:
            sentences.append("The count of one class or one group can be further off than the sum.")
        if is_adapted:
            sentences.append("That says little of the site that the model was adapted to.")
    if known.threshold != wanted and (known.totals or known.biases):
        sentences.append(
            f"Those figures are for the run's own threshold, {known.threshold:g}. It did not store "
            f"enough to give them for {wanted:g}, which this total was counted by."
        )
    assessment.findings[:0] = sentences


def _status_of(entries: Mapping[str, Any]) -> str:
    if "checked" in entries:
        return "invalid" if _remedy_for(entries["checked"]) else "checked"
    is_unusable = _without_scale(entries) > ORDINARY_SHARE * entries["images"]
    return "unusable" if is_unusable else "unchecked"


def _without_scale(entries: Mapping[str, Any]) -> int:
    """Count the images that no scale fits."""
    return sum(entry["images"] for entry in entries.get("scales", ()) if not entry["fits"])


def _is_rough(total: Mapping[str, Any]) -> bool:
    return (total["high"] - total["low"]) / 2 > ROUGH * total["estimate"]


def verdict_on(entries: Mapping[str, Any]) -> Verdict:
    images, unfamiliar = entries.get("judged", entries["images"]), entries["unfamiliar"]
    verb = "is" if unfamiliar == 1 else "are"
    count = f"{unfamiliar:,} of {counted(images, 'image')} {verb} unfamiliar to the model."
    if not unfamiliar:
        count = "No image is unfamiliar to the model."
    if "checked" in entries:
        return _verdict_on_checks(entries, count)
    doubt = _doubt(entries, unfamiliar / max(images, 1), count)
    if "total" in entries:
        return _verdict_on_total(entries, doubt, count)
    headline = "These images are like those the model knows. Check a few by hand."
    return doubt or Verdict("familiar", headline, f"{count} A familiar image can still be misread.")


def _verdict_on_total(entries: Mapping[str, Any], doubt: Verdict | None, count: str) -> Verdict:
    """Lead with the lack of hand counts. Familiar images do not show that a total is right."""
    predicted, images = entries["total"]["predicted"], counted(entries["images"], "image")
    if unfit := _without_scale(entries):
        fault = f"No scale fits {unfit:,} of {images}, so their counts may be far too high or low."
        if _status_of(entries) == "unusable":
            headline = f"Unusable total: do not use the model's count of {predicted:,}."
            return Verdict("unfamiliar", headline, f"{fault} {count}")
        level, first, rest = doubt or ("doubtful", "Check some images by hand.", count)
        doubt = Verdict(level, first, f"{fault} {rest}")
    headline = f"Unchecked total: {predicted:,} in {images}."
    if doubt:
        return Verdict(doubt.level, headline, f"{doubt.headline} {doubt.explanation}")
    why = "This is the model's own count, and only hand counts can show how far off it is."
    return Verdict("familiar", headline, f"{why} {count} Even familiar ones get miscounted.")


def _doubt(entries: Mapping[str, Any], unfamiliar_share: float, count: str) -> Verdict | None:
    """Give the gravest reason to doubt answers that nobody has checked, if there is one."""
    if unfamiliar_share >= ALARMING_SHARE:
        return Verdict("unfamiliar", "Do not trust the model on these images yet.", count)
    if weakness := entries.get("weakness"):
        headline = "Do not rely on this model until you have checked it by hand."
        return Verdict("doubtful", headline, f"{weakness} {count}")
    if entries.get("total", {}).get("predicted") == 0:
        headline = "The model found nothing at all. Check some images by hand."
        return Verdict("doubtful", headline, count)
    accuracy = entries.get("accuracy", {})
    if accuracy.get("no_class", {}).get("share", 0) >= NOTICEABLE_SHARE:
        headline = "Some of these images may show none of the model's classes. Check them by hand."
        return Verdict("doubtful", headline, count)
    if unfamiliar_share > ORDINARY_SHARE:
        headline = "Check some images by hand before you trust the model."
        return Verdict("doubtful", headline, f"{count} That is more than is usual at a new site.")
    if doubt := _doubt_of_accuracy(accuracy):
        return Verdict("doubtful", f"{doubt} Check some images by hand.", count)
    return None


def _doubt_of_accuracy(accuracy: Mapping[str, Any]) -> str | None:
    if accuracy.get("estimate", 1) < POOR_ACCURACY:
        return "The model is probably often wrong here."
    left_out = accuracy.get(LEFT_OUT)
    if left_out and left_out["mean"] < POOR_ACCURACY and not _is_like_sources(accuracy):
        return "The model is often wrong at sites that are new to it."
    if accuracy.get("low", 1) < POOR_LOW_END:
        return "The model may be often wrong here."
    return None


def _remedy_for(checked: Mapping[str, Any]) -> str | None:
    """Say what would mend a hand check that is not valid; None if it is."""
    for is_flawed, remedy in (
        (checked.get("other_site"), "See that the sheet is this site's"),
        (checked.get("learnt"), "Check a fresh sample"),
        (not checked["as_drawn"], "Check the images that were drawn"),
    ):
        if is_flawed:
            return remedy
    return None


def _verdict_on_checks(entries: Mapping[str, Any], count: str) -> Verdict:
    if remedy := _remedy_for(entries["checked"]):
        return Verdict("doubtful", f"{remedy} before you use these figures.", count)
    if total := entries.get("total"):  # It holds even for a poor model, with a wide interval.
        estimate, low, high = (f"{total[key]:,.0f}" for key in ("estimate", "low", "high"))
        figure = estimate if low == high else f"{estimate}, probably between {low} and {high}"
        headline = f"Use the corrected total: {figure}."
        if _is_rough(total):
            headline = f"The corrected total is still rough: {figure}."
        return Verdict("checked", headline, f"It rests on your hand counts being right. {count}")
    accuracy = entries["accuracy"]
    headline = f"The model is right on about {accuracy['estimate']:.0%} of these images."
    # Where one class is common, a model that says nothing else is mostly right.
    if missed := missed_class(accuracy["classes"], "In the hand check"):
        return Verdict("doubtful", headline, f"{missed} {count}")
    level = "checked" if accuracy["estimate"] >= POOR_ACCURACY else "doubtful"
    return Verdict(level, headline, count)


def next_steps(assessment: Assessment, follow_up: Sequence[Step]) -> list[Step]:
    """List what to do: mend the images, and then `follow_up` with the files."""
    steps = _remedies(assessment)
    if steps and assessment.files:
        steps[-1] += " images.csv says what is wrong with each image."
    return [*map(Step, [*steps, *_steps_for_other_things(assessment)]), *follow_up]


def _steps_for_other_things(assessment: Assessment) -> Iterator[str]:
    """Advise on images of none of a classifier's classes, which it cannot answer rightly."""
    if examples := assessment.no_class_examples:
        yield (
            f"Look at the images that seem to fit no class, such as {shortlist(examples[:3])}. "
            "Label any that show something else as `other`."
        )
    other = assessment.get("none_of_these", {})
    if other.get("estimate") and not other["predicted"]:
        yield (
            "Give the checked sheet to `dg-keras adapt --dataset`, so that the model can learn to "
            "answer `other` for images of none of its classes."
        )


def _remedies(assessment: Assessment) -> list[str]:
    """Advise on each fault, the commonest first. A photo can be retaken, and a patch cannot."""
    survey = assessment.survey
    mosaics = {each["image_name"] for each in assessment.get("mosaics", ())}
    faults = Counter(
        (reason, name.rpartition("/")[0] in mosaics)
        for name, reasons in zip(survey.names, survey.reasons.tolist(), strict=True)
        for reason in Reason(reasons)
    )
    of_photos = _PHOTO_REMEDIES if "total" in assessment else _CLASSIFIER_REMEDIES
    steps = []
    for (reason, is_patch), count in faults.most_common():
        one, many = ("patch", "patches") if is_patch else ("image", "images")
        subject = f"{one} that is" if count == 1 else f"{count:,} {many} that are"
        steps.append((_PATCH_REMEDIES if is_patch else of_photos)[reason].format(subject))
    return steps
