"""What every reader gives: examples that know their domain, and what is wrong with them."""

import math
import os
import re
import unicodedata
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np

from dg_keras.errors import UserError, counted, unknown

TaskName = Literal["classification", "detection"]
Severity = Literal["error", "warning"]
BoxFormat = Literal["xyxy", "xywh", "center_xywh"]
PARTLY_LABELLED = "partly labelled"
"""As a problem's `unless`: it is no fault where only some images are expected to have labels."""
DOMAINS_GIVEN = "domains given"
"""As a problem's `unless`: it is no fault where flags say what the domains are."""
PASSED_OVER = (
    "A folder that names a split, or only holds images, is no domain. A run that took it for "
    "one still predicts, exports and reports, but must be trained anew, with another --out."
)
_LISTED_ERRORS = 20


class Rendered(ABC):
    """An image that is made from a file when it is needed, such as three of its five bands."""

    path: Path
    encoding: tuple[str, dict[str, Any]] = ("PPM", {})
    """How Pillow is to save it. A PPM's bytes, and so its digest, depend on the pixels alone."""

    @abstractmethod
    def size(self) -> tuple[int, int]:
        """The width and height in which its boxes are given."""

    @abstractmethod
    def picture(self) -> Any:
        """Upright, as a Pillow image in RGB."""


@dataclass(frozen=True, slots=True, eq=False)
class Example:
    """One image with its label or its boxes."""

    name: str
    domain: str
    source: Path | bytes | np.ndarray | Rendered
    """An image file, an encoded image, or a float32 vector of ready-made features."""
    label: str | None = None
    boxes: np.ndarray | None = None
    """Float64 rows of `x1 y1 x2 y2` in the upright image's pixels, unclipped."""
    box_labels: tuple[str, ...] = ()
    split: str | None = None
    group: str | None = None
    origin: str = ""
    """The file and row that it came from, for messages."""
    fields: Mapping[str, str] = field(default_factory=dict)
    """What else the annotation says of the image, for `domain_field` and `group_field`."""
    original_name: str | None = None
    """The file's name before a labelling tool changed it, where the annotation states it."""
    box_format: BoxFormat = "xyxy"
    """What the four numbers were taken for, when `boxes` was made from them."""
    stated_size: tuple[float, float] | None = None
    """The image's width and height, as its annotation gives them."""

    @property
    def file(self) -> Path | None:
        return file_of(self.source)

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.box_labels if self.label is None else (self.label,)


@dataclass(frozen=True, slots=True)
class Problem:
    """An error stops training; a warning does not."""

    severity: Severity
    origin: str
    message: str
    unless: str = ""
    """A column or side CSV. If the flags for domains or groups name it, there is no problem."""

    def __str__(self) -> str:
        return f"{self.origin}: {self.message}" if self.origin else self.message


@dataclass(frozen=True, eq=False)
class DomainDataset:
    """Examples from several domains. Reading one opens no image unless its format needs sizes."""

    name: str
    task: TaskName
    examples: Sequence[Example]
    problems: Sequence[Problem] = ()
    """What the reader met. A malformed row is here, and not among the examples."""
    notes: Sequence[str] = ()
    """What a user should know of how the data was read."""
    split_scheme: str | None = None
    """Which of the data set's own schemes gave the examples their splits."""
    splits_per_domain: bool = False
    """Whether the splits only divide each domain into train and val, for use when it is a source.
    Choosing unseen domains then keeps them, where it replaces any others."""
    when_unseen: Mapping[str, Sequence[Example]] = field(default_factory=dict)
    """What to test on in place of a domain's examples, where the data keeps that apart."""
    whole_groups: bool = False
    """Whether no split may divide a group: the data's own are mended, and any other is an error.
    Without it, the splits stand as given and a divided group is a warning."""
    draws_scheme: bool = False
    """Whether `split_scheme` is not the data's own, and is drawn when the data is divided."""

    def __len__(self) -> int:
        return len(self.examples)

    @cached_property
    def classes(self) -> list[str]:
        return classes_of(self.examples)

    @cached_property
    def domains(self) -> list[str]:
        return domains_of(self.examples)

    @cached_property
    def has_splits(self) -> bool:
        """Whether the data says what to train on, so that no unseen domain need be chosen."""
        return not self.splits_per_domain and any(example.split for example in self.examples)

    @property
    def has_images(self) -> bool:
        """False for ready-made features."""
        return not any(isinstance(example.source, np.ndarray) for example in self.examples[:1])

    def domain_named(self, name: str) -> str:
        """The data's own spelling of a domain, whatever the letter case of `name`."""
        name = unicodedata.normalize("NFC", name.strip())
        if name in self.domains:
            return name
        matches = [domain for domain in self.domains if domain.casefold() == name.casefold()]
        if len(matches) != 1:
            raise UserError(f"{unknown('domain', name, self.domains)}{self.why_no_domain(name)}")
        return matches[0]

    def why_no_domain(self, name: str) -> str:
        """A sentence, if `name` is that of a folder which was passed over."""
        if name in (*self.domains, *self.classes):
            return ""
        if not any(name in example.name.split("/")[:-1] for example in self.examples):
            return ""
        return f" The folder {name!r} is passed over. {PASSED_OVER}"


def raise_for_errors(name: str, problems: Sequence[Problem]) -> None:
    errors = [problem for problem in problems if problem.severity == "error"]
    if errors:
        lines = [f"{name} has {counted(len(errors), 'error')}:"]
        lines += [f"  {error}" for error in errors[:_LISTED_ERRORS]]
        if len(errors) > _LISTED_ERRORS:
            lines.append(
                f"  and {len(errors) - _LISTED_ERRORS:,} more: `dg-keras check` lists all."
            )
        raise UserError("\n".join(lines))


def is_widespread(count: int, total: int) -> bool:
    """Whether a fault of `count` among `total` items runs through them, or a few are odd.

    It must affect a tenth, and three standard deviations more: 5 of 10, or 21 of 100.
    """
    return count > total / 10 + math.sqrt(total)


def annotation_file(example: Example) -> str:
    """The file that describes an image or, where each has its own, their folder."""
    return example.origin.rpartition(", ")[0] or os.path.dirname(example.origin)  # noqa: PTH120


DIVISIONS: list[Callable[[Example], str]] = [
    lambda example: "the data set",
    annotation_file,
    lambda example: f"the split {example.split or 'train'!r}",
    lambda example: f"the domain {example.domain!r}",
]
"""Each names an example's part of the data. A part may have a fault that the others lack."""


def widespread_in(
    faulty: Sequence[Example], every: Sequence[Example]
) -> tuple[Example, str] | None:
    """If the fault runs through any part of the data: an example, and how many have it there."""
    for divide in DIVISIONS if faulty else []:
        totals = Counter(map(divide, every))
        for part, count in Counter(map(divide, faulty)).items():
            if is_widespread(count, totals[part]):
                first = next(example for example in faulty if divide(example) == part)
                return first, f"{count:,} of the {totals[part]:,} in {part}"
    return None


def classes_of(examples: Iterable[Example]) -> list[str]:
    return sorted({name for example in examples for name in example.class_names})


def domains_of(examples: Iterable[Example]) -> list[str]:
    return sorted({example.domain for example in examples})


def field_names(examples: Iterable[Example]) -> list[str]:
    return sorted({name for example in examples for name in example.fields})


def file_of(source: object) -> Path | None:
    """The file that an image comes from, unless it is held in memory."""
    file = source.path if isinstance(source, Rendered) else source
    return file if isinstance(file, Path) else None


def images_of(examples: Iterable[Example]) -> list[Path | bytes | Rendered]:
    return [example.source for example in examples if not isinstance(example.source, np.ndarray)]


def name_key(name: str) -> str:
    # Spreadsheets turn 3 into 3.0. In a data set of letters, "a" and "A" do differ.
    plain = re.sub(r"^(\d+)\.0$", r"\1", unicodedata.normalize("NFKC", name))
    return plain.casefold() if len(plain) > 1 else plain
