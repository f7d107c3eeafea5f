"""Pair predictions with a data set's examples, and report what does not pair up."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from dg_keras.data.class_names import is_catch_all
from dg_keras.data.dataset import Example, classes_of, group_by
from dg_keras.data.io.layout import folded, image_id
from dg_keras.data.prediction import NO_BOXES, Prediction
from dg_keras.errors import UserError
from dg_keras.metrics.scoring import shortlist

_NOTHING = Prediction((), np.zeros(0, np.float32), NO_BOXES)
_A_FEW, _A_FEW_SHARE = 4, 0.02


def pair_predictions(
    examples: Sequence[Example], predictions: Mapping[str, Prediction], classes: Sequence[str]
) -> tuple[list[Prediction], list[str]]:
    """Return each example's prediction, with its labels named as in the data; and all classes."""
    if not examples:
        raise UserError("There are no examples to score.")
    matches = match_names([example.name for example in examples], predictions.keys())
    answers = [predictions[matches[e.name]] if e.name in matches else _NOTHING for e in examples]
    known = sorted({*classes, *classes_of(examples)})
    as_class = class_name_matcher(known)
    renamed = [replace(answer, labels=tuple(map(as_class, answer.labels))) for answer in answers]
    return renamed, known


def coverage_warnings(
    examples: Sequence[Example],
    predictions: Mapping[str, Prediction],
    classes: Sequence[str] | None = None,
) -> list[str]:
    """Warn of images, predictions and labels that have no partner on the other side.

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
        as_class = class_name_matcher(known)
        if strange := [label for label in labels if as_class(label) not in known]:
            said = {n: set(map(as_class, predictions[own].labels)) for n, own in matches.items()}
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
    """Refuse predictions that lack more than a few images, overall or of any one domain."""
    is_detection = any(example.marks is not None for example in examples)
    # A file that never says that nothing was found in an image may mean that by leaving it out.
    omits_empty = is_detection and all(each.labels for each in predictions.values())
    expected = [example for example in examples if example.class_names or not omits_empty]
    parts = [("", expected, 0.5 if omits_empty else _A_FEW_SHARE)]
    for domain, rows in sorted(group_by(expected, lambda example: example.domain).items()):
        parts.append((f" of {domain}", rows, 0.5))
    for whose, rows, share in parts:
        missing = [example.name for example in rows if example.name in absent]
        if len(missing) > max(_A_FEW, share * len(rows)):
            kind = f"images{whose} with objects" if omits_empty else f"images{whose}"
            message = (
                f"{len(missing):,} of the {len(rows):,} {kind} are absent from the predictions, "
                f"such as {missing[0]!r}, so the scores would be too low. Predict them too, or "
                "score data without them."
            )
            if is_detection:
                message += " If nothing was found in an image, give it a row with only its name."
            raise UserError(message)


def _require_same_class_names(
    examples: Sequence[Example], said: Mapping[str, set[str]], known: set[str]
) -> None:
    """Refuse predictions that never say some class, and mostly give its images unknown labels."""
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


def labels_are_compared(examples: Sequence[Example], classes: Collection[str]) -> bool:
    """Tell whether labels matter. Boxes of a lone class are right whatever they are called."""
    return len(classes) > 1 or any(example.label is not None for example in examples)


def match_names(true_names: Collection[str], predicted_names: Collection[str]) -> dict[str, str]:
    """Map each true name to its predicted name, if it has one.

    Beyond equal names, one side may leave out the extension (as the 2021 wheat challenge does) or
    leading folders, or differ in letter case or slashes, if only one pairing is then possible.
    """
    truths, predicted = set(true_names), set(predicted_names)
    matches = {name: name for name in truths & predicted}
    spare = predicted - truths
    if not spare or len(matches) == len(truths):
        return matches
    pairs = _shortenings(truths, spare)
    pairs |= {(true, name) for name, true in _shortenings(spare, truths)}
    true_uses = Counter(true for true, _ in pairs)
    predicted_uses = Counter(name for _, name in pairs)
    for true, name in pairs:
        if true_uses[true] == predicted_uses[name] == 1:
            matches.setdefault(true, name)
    return matches


def class_name_matcher(classes: Collection[str]) -> Callable[[str], str]:
    """Make a function from a label to the class that it names in any letter case, or to itself.

    `other` and `none of these` name the same class.
    """
    uses = Counter(map(folded, classes))
    by_folded_name = {folded(name): name for name in classes if uses[folded(name)] == 1}
    catch_alls = list(filter(is_catch_all, classes))

    @cache
    def class_named(label: str) -> str:
        otherwise = catch_alls[0] if len(catch_alls) == 1 and is_catch_all(label) else label
        return by_folded_name.get(folded(label), otherwise)

    return class_named


def _shortenings(full_names: set[str], short_names: set[str]) -> set[tuple[str, str]]:
    """Find each (full, short) where `short` is `full`, less any leading folders or extension."""
    by_folded_name = group_by(short_names, folded)
    pairs: set[tuple[str, str]] = set()
    for full in full_names:
        parts = folded(full).split("/")
        for kept in ("/".join(parts[start:]) for start in range(len(parts))):
            for form in (kept, image_id(kept)):
                pairs.update((full, short) for short in by_folded_name.get(form, ()))
    return pairs
