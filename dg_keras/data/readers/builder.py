"""Build a data set from what annotations say of each image: its boxes or its tags."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace

from dg_keras.data.dataset import BoxFormat, DomainDataset, Example, Problem, widespread_in
from dg_keras.data.io import layout, text_files
from dg_keras.data.readers import parsing
from dg_keras.errors import UserError

LabelledBox = tuple[str, list[float]]
"""An object's class, and its box. That is empty if the object is named but not drawn."""
SkippedShape = tuple[str, str]
"""The class and kind of a shape that gives no box, such as a point."""


@dataclass
class DatasetBuilder:
    """Collects annotated images. If none has a box, their tags make a data set to classify."""

    examples: list[Example] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    _tags: dict[Example, set[str]] = field(default_factory=dict)
    _lacking_boxes: list[Example] = field(default_factory=list)
    _skipped: list[tuple[Example, SkippedShape]] = field(default_factory=list)

    def add(
        self,
        example: Example,
        objects: Sequence[LabelledBox],
        *,
        tags: Iterable[str] = (),
        skipped: Iterable[SkippedShape] = (),
        box_format: BoxFormat = "xyxy",
        size: tuple[object, object] = (None, None),
    ) -> None:
        """Add an image with its labels.

        Args:
            example: the image, without labels.
            objects: what it shows. One without a box is an error if any image has boxes.
            tags: labels of the whole image, which do no harm beside boxes.
            skipped: the shapes that are left out.
            box_format: how the annotation gave the boxes, which are corners by now.
            size: the width and height that the annotation states.
        """
        example = replace(
            example,
            boxes=text_files.box_array([box for _, box in objects if box]),
            box_labels=tuple(label for label, box in objects if box),
            box_format=box_format,
            stated_size=_stated_size(*size),
        )
        self.examples.append(example)
        self._skipped += [(example, shape) for shape in skipped]
        undrawn = {label for label, box in objects if not box}
        if undrawn:
            self._lacking_boxes.append(example)
        plain_tags = {tag.strip() for tag in tags if not parsing.NAMED_TAG.fullmatch(tag)} - {""}
        if undrawn or plain_tags:
            self._tags[example] = undrawn | plain_tags

    def build(self, name: str, named_domains: Collection[str] = ()) -> DomainDataset:
        """Make the data set. `named_domains` are those that the annotation files' names give."""
        classifies = self._tags and not any(example.box_labels for example in self.examples)
        examples = self._classified(name) if classifies else self._boxed()
        for kind in dict.fromkeys(kind for _, (_, kind) in self._skipped):
            self.problems.append(self._skipped_problem(kind))
        examples = layout.skip_containers(examples, named_domains)
        if classifies:
            return DomainDataset(name, "classification", examples, self.problems, self.notes)
        return DomainDataset(name, "detection", examples, self.problems, self.notes)

    def _skipped_problem(self, kind: str) -> Problem:
        """Warn of landmarks beside boxes. Refuse many objects, which would become background."""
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
        for example in self._lacking_boxes:
            message = f"{example.name} has an object without a box, though others have boxes"
            self.problems.append(Problem("error", example.origin, message))
        lacking = set(self._lacking_boxes)
        return [example for example in self.examples if example not in lacking]

    def _classified(self, default_domain: str) -> list[Example]:
        everywhere = set.intersection(*self._tags.values())  # Such as `checked`.
        examples = []
        for example, tags in self._tags.items():
            labels = sorted(tags - everywhere or tags)
            if len(labels) > 1:
                message = f"{example.name} needs one class, but has {', '.join(labels)}"
                self.problems.append(Problem("error", example.origin, message))
            else:
                examples.append(replace(example, label=labels[0], boxes=None))
        untagged = [example.origin for example in self.examples if example not in self._tags]
        self.problems += parsing.counted_warnings(untagged, "an image without a label is left out")
        self.notes.append("No image has a box, so the labels of whole images are the classes.")
        return _skip_class_folders(examples, default_domain)


def _skip_class_folders(examples: list[Example], default: str) -> list[Example]:
    """Take domains from further up, if the images were sorted into a folder for each class."""
    classes = {layout.folded(str(example.label)) for example in examples}
    if not all(layout.folded(e.domain) in classes and "domain" not in e.fields for e in examples):
        return examples

    def domain(example: Example) -> str:
        folders = example.name.split("/")[:-1]
        return layout.domain_of([f for f in folders if layout.folded(f) not in classes], default)

    return [replace(example, domain=domain(example)) for example in examples]


def _stated_size(width: object, height: object) -> tuple[float, float] | None:
    """Read an image's size from its annotation. Some tools leave it out, or write 0."""
    try:
        size = parsing.number_of(width, "width"), parsing.number_of(height, "height")
    except UserError:
        return None
    return size if min(size) > 0 else None
