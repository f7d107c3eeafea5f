"""Images that their annotations leave out: a few are a warning, and many are an error."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from dg_keras.data.dataset import PARTLY_LABELLED, Example, Problem, is_widespread, widespread_in
from dg_keras.data.io import layout
from dg_keras.data.readers import parsing

_MEANT_SO = re.compile(r"test|unlabel|unannotat|mask|preview|thumb|predict|visuali[sz]")
_BACKGROUND = re.compile(r"(?<![a-z])(backgrounds?|bg|negatives?|neg|empty)(?![a-z])")


def left_out(
    images: Sequence[Path], examples: Sequence[Example], lack: str, *, file_each: bool = True
) -> list[Problem]:
    """The problem of `images`, which are not among the examples for want of labels.

    Args:
        lack: what they lack, as in "an XML file".
        file_each: whether each image has an annotation file of its own. One file that lists
            some of a folder's images was made so on purpose.
    """
    if not images:
        return []
    labelled = Counter(_place(example.file) for example in examples if example.file)
    above = {place[:-1] for place in labelled}
    for place, count in Counter(map(_place, images)).items():
        if labelled[place]:
            is_lost = file_each and count > labelled[place]
        else:  # A domain or a split, beside others that have their labels.
            is_lost = place[:-1] in above and not _MEANT_SO.search(place[-1])
        if is_lost and is_widespread(count, total := count + labelled[place]):
            first = next(image for image in images if _place(image) == place)
            message = (
                f"{count:,} of the {total:,} images in this folder, such as {first.name}, lack "
                f"{lack}. Restore their annotations; an image with nothing in it needs one too. "
                "If they were never labelled, move them out of the data"
            )
            return [Problem("error", str(first.parent), message, unless=PARTLY_LABELLED)]
    return parsing.counted_warnings(images, f"an image without {lack} is left out")


def taken_as_empty(images: Collection[Path], examples: Sequence[Example]) -> list[Problem]:
    """The problem of YOLO's images without a label file, which its own tools take as empty."""
    # Each is counted with the images beside it, wherever their label files lie.
    examples = [replace(e, origin=str(e.file)) for e in examples] if images else []
    lacking = [example for example in examples if example.file in images]
    # A word in their names may say that they are empty, unless images with boxes have it too.
    idle = {word for e in examples if e.box_labels for word in _background_words(e)}
    doubtful = [example for example in lacking if _background_words(example) <= idle]
    if not (found := widespread_in(doubtful, examples)):
        return parsing.counted_warnings(
            sorted(images), "an image without a label file has no boxes"
        )
    first, share = found
    message = (
        f"this image has no label file, like {share}, so any objects in them would count as "
        "background. Restore the files, or move those images out of the data. If they show "
        "nothing, give each an empty .txt file of its name, beside it or among the other labels"
    )
    return [Problem("error", first.origin, message)]


def _background_words(example: Example) -> set[str]:
    return set(_BACKGROUND.findall(example.name.casefold()))


def _place(image: Path) -> tuple[str, ...]:
    return layout.without_containers([folder.casefold() for folder in image.parts[:-1]])
