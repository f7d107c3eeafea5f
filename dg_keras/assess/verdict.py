"""An assessment in words that someone in the field can act on."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from scipy import stats

from dg_keras.errors import counted
from dg_keras.predict.reference import Reason

ORDINARY_SHARE = 0.15
"""Of a new site's images, about so many may be unfamiliar when nothing is wrong."""
ALARMING_SHARE = 0.5
POOR_ACCURACY = 0.75
POOR_AP50 = 0.3
LEAST_SKILL = 0.25
"""How much of the way from guessing to being always right a classifier that works has come."""
FEWEST_OF_A_CLASS = 5
"""If none of so many images of a class is recognised, that is more than bad luck."""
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
_ON_MOSAICS = {
    Reason.BLURRED: "Look at the {} blurred. Stitching smears plants that moved, and so does "
    "enlarging a coarse mosaic. Fly lower, or in less wind.",
    Reason.SMALL_OBJECTS: "Look at the {} showing small objects. If most are, raise --scale.",
    Reason.LARGE_OBJECTS: "Look at the {} showing large objects. If most are, lower --scale.",
    Reason.NO_OBJECTS: "Look at the {} counted as empty. Paths and bare soil should be. If there "
    "are objects, see that the scale is right.",
}


class Verdict(NamedTuple):
    level: str
    """`familiar`, `doubtful`, `unfamiliar`, or `checked` once a valid sample says more."""
    headline: str
    explanation: str


def weakness_of(results: Mapping[str, Any], class_count: int, counts_objects: bool) -> str | None:
    """Why a run's own validation does not show that it works; None if it does.

    Familiar images are no comfort then: the model may fail on the very images that it knows.
    """
    scored = results["splits"].get("val") or results.get("adaptation", {}).get("validation_before")
    metrics = (scored or {}).get("metrics", {})
    score = metrics.get("ap50" if counts_objects else "balanced_accuracy")
    if score is None:
        return "The run has no validation score, so nothing shows that the model works."
    if counts_objects:
        poor = f"On validation the model finds few objects correctly: its AP50 is {score:.0%}."
        return poor if score < POOR_AP50 else None
    chance, size = 1 / class_count, sum(each["count"] for each in scored["domains"].values())
    if score <= max(
        chance + LEAST_SKILL * (1 - chance), stats.binom.isf(0.05, size, chance) / size
    ):
        return (
            f"On {counted(size, 'validation image')} the model is not clearly better than "
            f"guessing: it is right on {score:.0%} of a class on average, and a guess on "
            f"{chance:.0%}."
        )
    return _missed_class(scored.get("classes", {}), "On validation")


def _missed_class(classes: Mapping[str, Any], where: str) -> str | None:
    for name, scores in classes.items():
        if scores["count"] >= FEWEST_OF_A_CLASS and not scores["recall"]:
            return f"{where} the model recognises none of the {scores['count']:,} images of {name}."
    return None


def verdict_on(entries: Mapping[str, Any]) -> Verdict:
    """`entries` are those of the assessment's JSON."""
    images, unfamiliar = entries.get("judged", entries["images"]), entries["unfamiliar"]
    verb = "is" if unfamiliar == 1 else "are"
    count = f"{unfamiliar:,} of {counted(images, 'image')} {verb} unfamiliar to the model."
    if "checked" in entries:
        return _on_checks(entries, count)
    if unfamiliar >= ALARMING_SHARE * images:
        return Verdict("unfamiliar", "Do not trust the model on these images yet.", count)
    if weakness := entries.get("weakness"):
        headline = "Do not rely on this model until you have checked it by hand."
        return Verdict("doubtful", headline, f"{weakness} {count}")
    if entries.get("total", {}).get("predicted") == 0:
        headline = "The model found nothing at all. Check some images by hand."
        return Verdict("doubtful", headline, count)
    if unfamiliar > ORDINARY_SHARE * images:
        explanation = f"{count} That is more than is usual at a new site."
        headline = "Check some images by hand before you trust the model."
        return Verdict("doubtful", headline, explanation)
    if entries.get("accuracy", {}).get("estimate", 1) < POOR_ACCURACY:
        headline = "The model is probably often wrong here. Check some images by hand."
        return Verdict("doubtful", headline, count)
    headline = "These images are like those the model knows. Check a few by hand."
    return Verdict("familiar", headline, f"{count} A familiar image can still be misread.")


def _on_checks(entries: Mapping[str, Any], count: str) -> Verdict:
    """A total is corrected even for a poor model, whose interval is then wide."""
    if entries["checked"].get("other_site"):
        headline = "See that the sheet is this site's before you use these figures."
        return Verdict("doubtful", headline, count)
    if entries["checked"].get("learnt"):
        return Verdict("doubtful", "Check a fresh sample before you use these figures.", count)
    if not entries["checked"]["as_drawn"]:
        headline = "Check the images that were drawn before you use these figures."
        return Verdict("doubtful", headline, count)
    if total := entries.get("total"):
        return Verdict("checked", f"Use the corrected total: {total['estimate']:,.0f}.", count)
    accuracy = entries["accuracy"]
    headline = f"The model is right on about {accuracy['estimate']:.0%} of these images."
    # Where one class is common, a model that says nothing else is mostly right.
    if missed := _missed_class(accuracy["classes"], "In the hand check"):
        return Verdict("doubtful", headline, f"{missed} {count}")
    return Verdict(
        "checked" if accuracy["estimate"] >= POOR_ACCURACY else "doubtful", headline, count
    )


def next_steps(
    entries: Mapping[str, Any], reasons: Mapping[Reason, int], files: Mapping[str, Path]
) -> list[str]:
    """Besides the hand check, which speaks for itself."""
    remedies = _REMEDIES | (_ON_MOSAICS if "mosaics" in entries else {})
    steps = [
        remedies[reason].format("image that is" if count == 1 else f"{count:,} images that are")
        for reason, count in sorted(reasons.items(), key=lambda pair: -pair[1])
    ]
    if steps and files:
        steps[-1] += f" {files['table of images'].name} says what is wrong with each image."
    if files:
        condition = "For a better model here"
        if entries["unfamiliar"] >= ALARMING_SHARE * entries.get("judged", entries["images"]):
            condition = "If this is how the site's images must look"
        steps.append(
            f"{condition}, label the images in {files['list to label'].name}, and give the labels "
            "to `dg-keras adapt` as --dataset."
        )
    return steps


def on_accuracy(accuracy: Mapping[str, Any]) -> str:
    return (
        f"Accuracy is estimated at {accuracy['estimate']:.0%}, probably between "
        f"{accuracy['low']:.0%} and {accuracy['high']:.0%}. That is an estimate without labels, "
        "not a measurement."
    )
