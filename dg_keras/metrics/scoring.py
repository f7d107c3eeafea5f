"""Scoring a split's predictions domain by domain, and the score that selects a model."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from dg_keras.data.dataset import Example, classes_of
from dg_keras.data.model_output import NO_BOXES, Prediction
from dg_keras.errors import UserError
from dg_keras.metrics.classes import ByClass
from dg_keras.metrics.detection_f1 import BOX_COUNTS, DETECTION_F1, boxes_in, charged_f1
from dg_keras.metrics.matching import class_speller, match_names

_NOTHING = Prediction((), np.zeros(0, np.float32), NO_BOXES)
FULL_VOTE = 5
"""In selection, a domain needs this many validation images to weigh as much as any other."""
_A_FEW, _A_FEW_SHARE = 4, 0.02


class Judgement(NamedTuple):
    """Of each example of a split, in order."""

    values: list[float]
    metrics_of: Callable[[Sequence[int]], dict[str, float]]
    """The task's other metrics, over the examples at some positions."""
    count_errors: list[int] | None = None
    boxes: np.ndarray | None = None
    """A detector's `BOX_COUNTS`, a row for each image."""
    classes: ByClass | None = None
    """Of the whole split, unless a detector has only one class."""


def paired(
    examples: Sequence[Example], predictions: Mapping[str, Prediction], classes: Sequence[str]
) -> tuple[list[Prediction], list[str]]:
    """Each example's prediction, with labels spelt as the data spells them; and all classes."""
    if not examples:
        raise UserError("There are no examples to score.")
    matches = match_names([example.name for example in examples], predictions.keys())
    answers = [predictions[matches[e.name]] if e.name in matches else _NOTHING for e in examples]
    known = sorted({*classes, *classes_of(examples)})
    spell = class_speller(known)
    return [replace(answer, labels=tuple(map(spell, answer.labels))) for answer in answers], known


def by_domain(examples: Sequence[Example], judgement: Judgement) -> dict[str, Any]:
    """A split's entry in `results.json`."""
    values, other_metrics, boxes = judgement.values, judgement.metrics_of, judgement.boxes
    domains: dict[str, dict[str, Any]] = {
        domain: {
            "value": fmean(values[row] for row in rows),
            "count": len(rows),
            "metrics": other_metrics(rows),
            **({} if boxes is None else {"boxes": box_totals(boxes[rows])}),
        }
        for domain, rows in grouped([example.domain for example in examples]).items()
    }
    domain_values = [scored["value"] for scored in domains.values()]
    return {
        "mean": fmean(domain_values),
        "worst": min(domain_values),
        "metrics": {"pooled_accuracy": fmean(values), **other_metrics(range(len(examples)))},
        "domains": domains,
        **({"classes": judgement.classes} if judgement.classes else {}),
    }


def box_totals(boxes: np.ndarray) -> dict[str, int]:
    """A domain's `boxes` in `results.json`, from a row of `BOX_COUNTS` for each of its images."""
    totals = dict(zip(BOX_COUNTS, boxes.sum(axis=0).tolist(), strict=True))
    return totals | {"empty_images": int(np.count_nonzero(boxes[:, 0] == 0))}


def votes(sizes: Sequence[int] | np.ndarray) -> np.ndarray:
    """The weight in selection of validation domains of these sizes.

    Each has one vote, unless it is so small that its score is mostly noise. Its images then count
    as much as those of the average other domain.
    """
    sizes = np.asarray(sizes, float)
    large = sizes >= FULL_VOTE
    return np.where(large, 1, sizes / (sizes[large].mean() if large.any() else sizes.max()))


def selection_score(domains: Sequence[Mapping[str, Any]], metric: str) -> float:
    """What checkpoints and trials are chosen by, from the entries of their validation domains.

    A detector that hits nothing scores 0, whatever empty images would earn it.
    """
    values, sizes = (np.array([each[key] for each in domains]) for key in ("value", "count"))
    if all(domain.get("boxes") for domain in domains):
        boxes = boxes_in(domains)
        if not boxes[:, 2].any():
            return 0.0
        if metric == DETECTION_F1:
            held = boxes[:, 0] > 0
            values, sizes = charged_f1(boxes)[held], np.minimum(sizes, boxes[:, 0])[held]
    return fmean(values.tolist(), votes(sizes).tolist())


def coverage_warnings(
    examples: Sequence[Example],
    predictions: Mapping[str, Prediction],
    classes: Sequence[str] | None = None,
) -> list[str]:
    """What of the two sides does not pair up. `classes` defaults to those of `examples`.

    It is an error if so much is amiss that the scores would be those of the file, not the model.
    """
    names = list(dict.fromkeys(example.name for example in examples))
    matches = match_names(names, predictions.keys())
    if names and predictions and not matches:
        raise UserError(
            f"No predicted name matches exactly one image: the predictions have names such as "
            f"{next(iter(predictions))!r}, and the images being scored such as {names[0]!r}. "
            "Are these predictions for another split or data set?"
        )
    used = set(matches.values())
    warnings = []
    if absent := [name for name in names if name not in matches]:
        _require_most_images(examples, predictions, set(absent))
        warnings.append(
            f"{len(absent)} of {len(names)} images are absent from the predictions and score as "
            f"if nothing was predicted, such as {absent[0]!r}."
        )
    if spare := [name for name in predictions if name not in used]:
        warnings.append(
            f"{len(spare)} of {len(predictions)} predicted names match no single image being "
            f"scored and are ignored, such as {spare[0]!r}."
        )
    known = {*(classes or ()), *classes_of(examples)}
    if labels_are_compared(examples, known):
        labels = [label for name in sorted(used) for label in predictions[name].labels]
        spell = class_speller(known)
        if strange := [label for label in labels if spell(label) not in known]:
            said = {name: set(map(spell, predictions[own].labels)) for name, own in matches.items()}
            _require_same_class_names(examples, said, known)
            warnings.append(
                f"{len(strange)} of {len(labels)} predicted labels are not classes of the data "
                f"and count as wrong, such as {strange[0]!r}. Its classes: "
                f"{shortlist(sorted(known))}."
            )
    return warnings


def _require_most_images(
    examples: Sequence[Example], predictions: Mapping[str, Prediction], absent: set[str]
) -> None:
    """A file that never says of an image that nothing was found may mean that by leaving it out."""
    is_detection = any(example.boxes is not None for example in examples)
    only_finds = is_detection and all(each.labels for each in predictions.values())
    expected = [example for example in examples if example.class_names or not only_finds]
    parts = [("", list(range(len(expected))), 0.5 if only_finds else _A_FEW_SHARE)]
    for domain, rows in grouped([example.domain for example in expected]).items():
        parts.append((f" of {domain}", rows, 0.5))
    for whose, rows, share in parts:
        missing = [expected[row].name for row in rows if expected[row].name in absent]
        if len(missing) > max(_A_FEW, share * len(rows)):
            raise UserError(
                f"{len(missing):,} of the {len(rows):,} images{whose}"
                f"{' with objects' * only_finds} are absent from the predictions, such as "
                f"{missing[0]!r}, so the scores would be too low. Predict them too, or score data "
                "without them."
                + " If nothing was found in an image, give it a row with only its name."
                * is_detection
            )


def _require_same_class_names(
    examples: Sequence[Example], said: Mapping[str, set[str]], known: set[str]
) -> None:
    """A class is called otherwise if it is never said, and its images mostly get unknown labels."""
    ever_said = set[str]().union(*said.values())
    unknown_labels = defaultdict(list)
    for example in examples:
        for name in set(example.class_names) - ever_said:
            unknown_labels[name].append(said.get(example.name, set()) - known)
    for name, of_images in sorted(unknown_labels.items()):
        called = Counter(label for labels in of_images for label in sorted(labels))
        mostly = sum(map(bool, of_images)) > max(_A_FEW, len(of_images) / 2)
        if called and (mostly or (len(examples) > _A_FEW and not ever_said & known)):
            raise UserError(
                f"The predictions never say {name!r}, and give its images labels that are no "
                f"class of the data, such as {called.most_common(1)[0][0]!r}. Name the classes "
                f"in the file as the data does: {shortlist(sorted(known))}."
            )


def shortlist(names: Sequence[str], most: int = 20) -> str:
    """The first names of a list that may be long."""
    return ", ".join(names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most)


def labels_are_compared(examples: Sequence[Example], classes: Collection[str]) -> bool:
    """Boxes of a lone class are right whatever they are called."""
    return len(classes) > 1 or any(example.label is not None for example in examples)


def grouped(keys: Sequence[str]) -> dict[str, list[int]]:
    """The positions of each key, keys sorted."""
    positions = defaultdict(list)
    for position, key in enumerate(keys):
        positions[key].append(position)
    return dict(sorted(positions.items()))
