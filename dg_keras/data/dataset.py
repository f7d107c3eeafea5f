"""What every reader gives: examples that know their domain, and the problems that it found."""

import math
import os
import re
import unicodedata
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np

from dg_keras.errors import UserError, counted, unknown

TaskName = Literal["classification", "detection"]
Severity = Literal["error", "warning"]
BoxFormat = Literal["xyxy", "xywh", "center_xywh"]
LARGEST_FRACTION = 1.05  # Boxes may run a little past the image.
PARTLY_LABELLED = "partly labelled"
"""A `Problem.unless`, for what is no fault where only some images should have labels."""
DOMAINS_GIVEN = "domains given"
"""A `Problem.unless`, for what is no fault where flags say what the domains are."""
RUN_BEGUN = "run begun"
"""A `Problem.unless`, for a doubt that a run has already settled by training on the data."""
PAGE_MARK = "checksum"
"""The column, and so the field, that shows a table to have been saved by the page for marking."""
CHECKSUM_FORM = re.compile(r"img-[0-9a-f]{12}", re.IGNORECASE)
"""A cell of that column: the start of the SHA-256 of the image's file."""
Item = TypeVar("Item")
Key = TypeVar("Key")
_LISTED_ERRORS = 20


class Rendered(ABC):
    """An image that is made from a file when it is needed, such as three of its five bands."""

    path: Path
    encoding: tuple[str, dict[str, Any]] = ("PPM", {})
    """How Pillow is to save it. A PPM's bytes, and so its digest, depend on the pixels alone."""

    @abstractmethod
    def size(self) -> tuple[int, int]:
        """Give the width and height in which its boxes are measured."""

    @abstractmethod
    def picture(self) -> Any:
        """Make the upright image, as a Pillow image in RGB."""


@dataclass(frozen=True, slots=True, eq=False)
class Example:
    """One image with its domain, and its label, its boxes or its points.

    Args:
        name: identifies the image in predictions and messages.
        domain: the site, camera or style that it comes from.
        source: an image file, an encoded image, or a float32 vector of ready-made features.
        label: its class, for classification.
        boxes: for detection, rows of `x1 y1 x2 y2` in the upright image's pixels.
        box_labels: the class of each box, or of each point.
        split: `train`, `val`, `test` or another name, if the data brings its own splits.
        group: shared by images that no split may divide, such as those of one patient.
        origin: the file and row that it came from, for messages.
        fields: what else is known of the image, for `domain_field` and `group_field`.
        original_name: the file's name before a labelling tool changed it.
        box_format: the format from which a reader converted `boxes`.
        stated_size: the image's width and height, as its annotation gives them.
        points: for detection without boxes, rows of `x y` in the upright image's pixels.

    Example:
        >>> from pathlib import Path
        >>> import numpy as np
        >>> import dg_keras as dg
        >>> dg.Example("rex.jpg", "photo", Path("photo/rex.jpg"), label="dog").class_names
        ('dog',)
        >>> boxes = np.array([[10.0, 20.0, 50.0, 60.0]])
        >>> dg.Example("1.jpg", "north", Path("1.jpg"), boxes=boxes, box_labels=("ear",)).file.name
        '1.jpg'
    """

    name: str
    domain: str
    source: Path | bytes | np.ndarray | Rendered
    label: str | None = None
    boxes: np.ndarray | None = None
    box_labels: tuple[str, ...] = ()
    split: str | None = None
    group: str | None = None
    origin: str = ""
    fields: Mapping[str, str] = field(default_factory=dict)
    original_name: str | None = None
    box_format: BoxFormat = "xyxy"
    stated_size: tuple[float, float] | None = None
    points: np.ndarray | None = None

    @property
    def file(self) -> Path | None:
        """The image's file, or None if it is held in memory."""
        return file_of(self.source)

    @property
    def class_names(self) -> tuple[str, ...]:
        """The image's label, or the label of each box or point."""
        return self.box_labels if self.label is None else (self.label,)

    @property
    def marks(self) -> np.ndarray | None:
        """Its boxes or its points, whichever it has. An image to classify has neither."""
        return self.boxes if self.points is None else self.points

    @property
    def centres(self) -> np.ndarray:
        """Its points, or the centres of its boxes."""
        return self.as_boxes(0).reshape(-1, 2, 2).mean(axis=1)

    def as_boxes(self, side: float) -> np.ndarray:
        """Give its boxes, or else a square around each of its points.

        Args:
            side: that of the squares, in the image's pixels.
        """
        if self.points is not None:
            return np.hstack([self.points - side / 2, self.points + side / 2])
        return np.zeros((0, 4), np.float32) if self.boxes is None else self.boxes


@dataclass(frozen=True, slots=True)
class Problem:
    """A fault in the data. An error stops training; a warning does not."""

    severity: Severity
    origin: str
    message: str
    unless: str = ""
    """A column or side CSV. If the flags for domains or groups name it, there is no problem."""

    def __str__(self) -> str:
        return f"{self.origin}: {self.message}" if self.origin else self.message


@dataclass(frozen=True, eq=False)
class DomainDataset:
    """Examples from several domains, which `train`, `sweep` and `check` take as their `dataset`.

    `load_dataset` reads one from files. Build your own for data that is in no known format.

    Args:
        name: what messages and reports call it.
        task: `classification` or `detection`.
        examples: its images, each an `Example`.
        problems: the faults met in reading it. A malformed row is here, and not in `examples`.
        notes: what a user should know of how it was read.
        split_scheme: the scheme that gives the examples their splits, if it has several.
        splits_per_domain: whether its splits only divide each domain into train and val.
            Choosing unseen domains keeps such splits, and replaces any others.
        when_unseen: by domain, what to test on in place of that domain's examples.
        whole_groups: whether to unite the groups that its own splits divide. Without it, the
            splits stand as given and a divided group is a warning.
        draws_scheme: whether `split_scheme` is still to be drawn, and is not the data's own.

    Example:
        >>> from pathlib import Path
        >>> import dg_keras as dg
        >>> rows = [("1.jpg", "north", "rust"), ("2.jpg", "south", "healthy")]
        >>> examples = [dg.Example(name, site, Path(name), label) for name, site, label in rows]
        >>> leaves = dg.DomainDataset("leaves", "classification", examples)
        >>> len(leaves), leaves.domains, leaves.classes
        (2, ['north', 'south'], ['healthy', 'rust'])
        >>> leaves.domain_named("North")
        'north'
    """

    name: str
    task: TaskName
    examples: Sequence[Example]
    problems: Sequence[Problem] = ()
    notes: Sequence[str] = ()
    split_scheme: str | None = None
    splits_per_domain: bool = False
    when_unseen: Mapping[str, Sequence[Example]] = field(default_factory=dict)
    whole_groups: bool = False
    draws_scheme: bool = False

    def __len__(self) -> int:
        return len(self.examples)

    @cached_property
    def classes(self) -> list[str]:
        """The names of its classes, sorted."""
        return classes_of(self.examples)

    @cached_property
    def domains(self) -> list[str]:
        """The names of its domains, sorted."""
        return domains_of(self.examples)

    @cached_property
    def has_splits(self) -> bool:
        """True if the data says what to train on, so that no unseen domain need be chosen."""
        return not self.splits_per_domain and any(example.split for example in self.examples)

    @property
    def has_images(self) -> bool:
        """True for images, and False for ready-made features."""
        return not any(isinstance(example.source, np.ndarray) for example in self.examples[:1])

    @property
    def has_points(self) -> bool:
        """True if its objects are marked by points, and not by boxes."""
        return are_points(self.examples)

    def domain_named(self, name: str) -> str:
        """Find a domain's name as the data writes it, or raise a `UserError` that lists them all.

        Args:
            name: the domain, in any letter case.
        """
        name = unicodedata.normalize("NFC", name.strip())
        if name in self.domains:
            return name
        matches = [domain for domain in self.domains if domain.casefold() == name.casefold()]
        if len(matches) != 1:
            raise unknown("domain", name, self.domains)
        return matches[0]


def with_problems(dataset: DomainDataset, problems: Iterable[Problem]) -> DomainDataset:
    """Add the problems that a data set lacks, so that loading it again repeats none."""
    known = set(dataset.problems)
    new = [problem for problem in problems if problem not in known]
    return replace(dataset, problems=[*dataset.problems, *new])


def raise_for_errors(name: str, problems: Sequence[Problem]) -> None:
    """Raise a `UserError` that lists the errors among `problems`, if there are any."""
    errors = [problem for problem in problems if problem.severity == "error"]
    if not errors:
        return
    lines = [f"{name} has {counted(len(errors), 'error')}:"]
    lines += [f"  {error}" for error in errors[:_LISTED_ERRORS]]
    if len(errors) > _LISTED_ERRORS:
        lines.append(f"  and {len(errors) - _LISTED_ERRORS:,} more: `dg-keras check` lists all.")
    raise UserError("\n".join(lines))


def is_widespread(count: int, total: int) -> bool:
    """Tell a fault that runs through `total` items from a few odd items.

    It must affect a tenth, and three standard deviations more: 5 of 10, or 21 of 100.
    """
    return count > total / 10 + math.sqrt(total)


def annotation_file(example: Example) -> str:
    """Name the file that describes an image or, where each has its own, their folder."""
    return example.origin.rpartition(", ")[0] or os.path.dirname(example.origin)  # noqa: PTH120


DIVISIONS: list[Callable[[Example], str]] = [
    lambda example: "the data set",
    annotation_file,
    lambda example: f"the split {example.split or 'train'!r}",
    lambda example: f"the domain {example.domain!r}",
]
"""Ways to name an example's part of the data. One part may have a fault that the others lack."""


def widespread_in(
    faulty: Sequence[Example], every: Sequence[Example]
) -> tuple[Example, str] | None:
    """Find a part of the data that a fault runs through. Give an example, and the count there."""
    if not faulty:
        return None
    for divide in DIVISIONS:
        totals = Counter(map(divide, every))
        for part, own in group_by(faulty, divide).items():
            if is_widespread(len(own), totals[part]):
                return own[0], f"{len(own):,} of the {totals[part]:,} in {part}"
    return None


def group_by(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """List the items that have each key. Keys and items keep their order."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def name_key(name: str) -> str:
    """Give a key that is equal for names of one class or domain, such as `Sketch` and `sketch`."""
    # Spreadsheets turn 3 into 3.0. In a data set of letters, "a" and "A" do differ.
    plain = re.sub(r"^(\d+)\.0$", r"\1", unicodedata.normalize("NFKC", name))
    return plain.casefold() if len(plain) > 1 else plain


def as_checksum(digest: str) -> str:
    """Give an image's cell under `PAGE_MARK`. Its letters keep it text in a spreadsheet."""
    return f"img-{digest[:12]}"


def are_points(examples: Iterable[Example]) -> bool:
    return any(example.points is not None for example in examples)


def classes_of(examples: Iterable[Example]) -> list[str]:
    return sorted({name for example in examples for name in example.class_names})


def domains_of(examples: Iterable[Example]) -> list[str]:
    return sorted({example.domain for example in examples})


def images_of(examples: Iterable[Example]) -> list[Path | bytes | Rendered]:
    return [example.source for example in examples if not isinstance(example.source, np.ndarray)]


def file_of(source: object) -> Path | None:
    """Give the file that an image comes from, or None if it is held in memory."""
    file = source.path if isinstance(source, Rendered) else source
    return file if isinstance(file, Path) else None
