"""What a reader of annotations gathers, and the data set that comes of it."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from dg_keras.data.dataset import (
    BoxFormat,
    DomainDataset,
    Example,
    Problem,
    TaskName,
    widespread_in,
)
from dg_keras.data.io import layout, text_files
from dg_keras.data.io.layout import skip_containers
from dg_keras.data.readers import fields, parsing

Labelled = tuple[str, list[float]]
"""A box's class and corners."""
Skipped = tuple[str, str]
"""The class and kind of a shape that gives no box, such as a point."""


@dataclass
class Findings:
    """If no image has a box, labels of whole images make the data set one for classification."""

    examples: list[Example] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    _tags: dict[Example, set[str]] = field(default_factory=dict)
    _lacking_boxes: list[Example] = field(default_factory=list)
    _skipped: list[tuple[Example, Skipped]] = field(default_factory=list)

    def add(
        self,
        example: Example,
        objects: Sequence[Labelled],
        *,
        tags: Iterable[str] = (),
        boxless: Collection[str] = (),
        skipped: Iterable[Skipped] = (),
        box_format: BoxFormat = "xyxy",
        size: tuple[object, object] = (None, None),
    ) -> None:
        """Add an image with its boxes.

        Args:
            tags: labels of the whole image, which do no harm beside boxes.
            boxless: the classes of objects that have no box, which are errors beside boxes.
            skipped: the shapes that are left out.
            box_format: how the annotation gave the boxes, which are corners by now.
            size: the width and height that the annotation states.
        """
        boxes = text_files.box_array([corners for _, corners in objects])
        example = replace(
            example,
            boxes=boxes,
            box_labels=tuple(label for label, _ in objects),
            box_format=box_format,
            stated_size=parsing.stated_size(*size),
        )
        self.examples.append(example)
        self._skipped += [(example, shape) for shape in skipped]
        if labels := {*boxless, *fields.plain_tags(tags)}:
            self._tags[example] = labels
        if boxless:
            self._lacking_boxes.append(example)

    def dataset(self, name: str, domains: Collection[str] = ()) -> DomainDataset:
        """`domains` are those that the annotation files' names give."""
        task: TaskName
        if self._tags and not any(example.box_labels for example in self.examples):
            task, examples = "classification", _past_classes(self._classified(), name)
        else:
            task, examples = "detection", self._boxed()
        for kind in dict.fromkeys(kind for _, (_, kind) in self._skipped):
            self.problems.append(self._skipping(kind))
        return DomainDataset(
            name, task, skip_containers(examples, domains), self.problems, self.notes
        )

    def _skipping(self, kind: str) -> Problem:
        """Landmarks beside boxes do no harm. Objects that are left out become background."""
        shapes = [(example, label) for example, (label, own) in self._skipped if own == kind]
        classes = {label for example in self.examples for label in example.box_labels}
        objects = [e for e, label in shapes if label in classes or not e.box_labels]
        boxes = [example for example in self.examples for _ in example.box_labels]
        message = f"{kind} gives no box, and is left out"
        if (boxes or not self._tags) and (found := widespread_in(objects, objects + boxes)):
            first, share = found
            remedy = "So many objects cannot pass as background: make them boxes, or remove them"
            return Problem("error", first.origin, f"{message}, like {share}. {remedy}")
        return Problem("warning", shapes[0][0].origin, f"{message} ({len(shapes):,} such in all)")

    def _boxed(self) -> list[Example]:
        lacking = dict.fromkeys(self._lacking_boxes)
        for example in lacking:
            message = f"{example.name} has an object without a box, though others have boxes"
            self.problems.append(Problem("error", example.origin, message))
        return [example for example in self.examples if example not in lacking]

    def _classified(self) -> list[Example]:
        everywhere = set.intersection(*self._tags.values())  # Such as `checked`.
        examples = []
        for example, tags in self._tags.items():
            label, *others = sorted(tags - everywhere or tags)
            if others:
                message = f"{example.name} needs one class, but has {', '.join([label, *others])}"
                self.problems.append(Problem("error", example.origin, message))
            else:
                examples.append(replace(example, label=label, boxes=None))
        self.problems += parsing.counted_warnings(
            [Path(example.origin) for example in self.examples if example not in self._tags],
            "an image without a label is left out",
        )
        self.notes.append("No image has a box, so the labels of whole images are the classes.")
        return examples


def _past_classes(examples: list[Example], default: str) -> list[Example]:
    """Images that were sorted into classes before they were labelled have no domains from that."""
    classes = {layout.folded(str(example.label)) for example in examples}
    if not all(layout.folded(e.domain) in classes and "domain" not in e.fields for e in examples):
        return examples

    def domain(example: Example) -> str:
        folders = example.name.split("/")[:-1]
        return layout.domain_of([f for f in folders if layout.folded(f) not in classes], default)

    return [replace(example, domain=domain(example)) for example in examples]
