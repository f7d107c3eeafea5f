"""Match annotation files with their images, and build a data set of their marks or tags."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from pathlib import Path

from dg_keras.data.dataset import (
    PAGE_MARK,
    PARTLY_LABELLED,
    BoxFormat,
    DomainDataset,
    Example,
    Problem,
    TaskName,
    is_widespread,
    widespread_in,
)
from dg_keras.data.io import layout, text_files, walking
from dg_keras.data.readers import parsing
from dg_keras.data.readers.parsing import LabelledBox, LabelledPoint, SkippedShape
from dg_keras.errors import UserError

UNLISTED = "unlisted"  # The split of an image that the data's lists of splits leave out.
ReadFile = Callable[["AnnotationFile", "DatasetBuilder"], None]
_MEANT_UNLABELLED = re.compile(r"test|unlabel|unannotat|mask|preview|thumb|predict|visuali[sz]")


@dataclass(frozen=True)
class AnnotatedPath:
    """What a format's reader is given: a user's file or folder that holds its annotations."""

    path: Path
    owns: Callable[[Path], object]
    fields_in_use: Sequence[str]  # They give domains or groups, and so hold no classes.
    outer: Path | None = None  # The data set's folder, if `with_images_beside` found it.
    beside: Sequence[Path] = ()  # The files that were found there.
    columns: Mapping[str, str] = field(default_factory=dict)  # As `--columns` has.

    @cached_property
    def root(self) -> Path:
        return self.outer or layout.root_of(self.path if self.path.is_dir() else self.path.parent)

    @cached_property
    def files(self) -> Sequence[Path]:
        return walking.all_files(self.path) if self.path.is_dir() else [self.path]

    def files_under(self, folder: Path) -> Sequence[Path]:
        if self.outer:
            return [*self.files, *self.beside]
        return self.files if folder == self.path else walking.all_files(folder)

    def with_images_beside(self) -> "AnnotatedPath":
        """Find the images of a folder such as `voc`, which holds only a file for each of them.

        What lies around it may be any part of a disk. So a neighbour is searched only if it is
        named as images' folders are, or as a folder within this one, or by the first annotation.
        """
        if not self.path.is_dir() or self.root != self.path or images_among(self.files):
            return self
        outer = layout.root_of(self.path.parent)
        first = next(filter(self.owns, self.files), self.path)
        named = set(re.split(r"[<>/\\]", text_files.peek_text(first)))
        named.update(folder.name for folder in walking.folders_in(self.path))
        with suppress(UserError):  # It may not be ours to read.
            beside = walking.files_in(outer)
            for folder in walking.folders_in(outer):
                is_likely = folder.name in named or layout.may_hold_images(folder.name)
                if is_likely and not self.path.is_relative_to(folder):
                    beside += walking.all_files(folder)
            stems = {layout.folded(file.stem) for file in self.files}
            if any(layout.folded(image.stem) in stems for image in images_among(beside)):
                return replace(self, outer=outer, beside=beside)
        return self


@dataclass(frozen=True)
class AnnotationFile:
    """A file that describes many images, with any domain and split that its path gives."""

    path: Path
    given: AnnotatedPath
    domain: str
    split: str | None
    per_domain: bool  # True if `domain` holds for all its images, whatever their folders.

    def finder(self) -> walking.ImageFinder:
        """Look for images first in folders named after this file: others may reuse their names."""
        base = layout.root_of(self.path.parent)
        usual = [base, base / "images"]
        names = [self.path.stem.removeprefix("instances_"), self.domain, self.split]
        own = [parent / name for name in names if name for parent in usual]
        # Annotations may have a folder of their own beside `images`, as TensorFlow's `data` is.
        is_apart = not walking.folders_in(base) and not images_among(walking.files_in(base))
        outer = [base.parent / "images"] if is_apart or base.name.casefold() == "data" else []
        parents = filter(Path.is_dir, usual + outer if self.split else [])
        inner = (folder for parent in parents for folder in walking.folders_in(parent))
        of_split = [folder for folder in inner if layout.split_of([folder.name]) == self.split]
        further = of_split + [folder / "images" for folder in of_split] + outer
        return walking.ImageFinder([folder for folder in own if folder.is_dir()] + usual, further)

    def example(self, name: str, source: Path, origin: str, fields: dict[str, str]) -> Example:
        """Make an example without labels. Fields named `domain` and `split` outrank the paths."""
        folders = name.split("/")[:-1]
        domain = self.domain or self.given.root.name
        if not self.per_domain:
            domain = layout.domain_of(folders, domain)
        split = layout.split_name(fields["split"]) if fields.get("split") else self.split
        if PAGE_MARK not in fields:  # The page for marking gives whole paths, and states splits.
            split = split or layout.split_of(folders)
        domain = fields.get("domain") or domain
        return Example(name, domain, source, split=split, origin=origin, fields=fields)


class DatasetBuilder:
    """Collects annotated images. If none has a box, their points or their tags are the labels."""

    def __init__(self) -> None:
        self.examples: list[Example] = []
        self.problems: list[Problem] = []
        self.notes: list[str] = []
        self.left_out: dict[str, list[Example]] = defaultdict(list)
        self._tags: dict[Example, set[str]] = {}
        self._points: dict[Example, Example] = {}  # Each image as it is if points are the labels.
        self._landmarks: list[tuple[str, Example, str]] = []  # The same points, if they are not.
        self._undrawn: dict[Example, Problem] = {}
        self._skipped: dict[str, list[tuple[Example, str]]] = defaultdict(list)

    def add(
        self,
        example: Example,
        objects: Sequence[LabelledBox],
        *,
        tags: Iterable[str] = (),
        points: Sequence[LabelledPoint] | None = None,
        point_kind: str = "a point",
        skipped: Iterable[SkippedShape] = (),
        box_format: BoxFormat = "xyxy",
        size: tuple[object, object] = (None, None),
    ) -> None:
        """Add an image with its labels.

        Args:
            example: the image, without labels.
            objects: what it shows. If any image has boxes, each needs one, but for `empty`.
            tags: labels of the whole image, which do no harm beside boxes.
            points: its points, which are left out if any image has boxes.
            point_kind: what the format calls them.
            skipped: the shapes that are left out.
            box_format: how the annotation gave the boxes, which are corners by now.
            size: the width and height that the annotation states.
        """
        try:
            stated = parsing.number_of(size[0], "width"), parsing.number_of(size[1], "height")
        except UserError:
            stated = 0, 0  # Some tools leave the size out, and others write 0.
        example = replace(
            example,
            boxes=text_files.box_array([box for _, box in objects if box]),
            box_labels=tuple(label for label, box in objects if box),
            box_format=box_format,
            stated_size=stated if min(stated) > 0 else None,
        )
        if points is not None:
            self._points[example] = _with_points(example, points)
        self.examples.append(example)
        self._landmarks += [(point_kind, example, label) for label, _ in points or ()]
        for label, kind in skipped:
            self._skipped[kind].append((example, label))
        undrawn = {label for label, box in objects if not box}
        if not all(map(parsing.means_empty, undrawn)):
            message = f"{example.name} has an object without a box, though others have boxes"
            self._undrawn[example] = Problem("error", example.origin, message)
        plain_tags = {tag.strip() for tag in tags if not parsing.NAMED_TAG.fullmatch(tag)} - {""}
        if undrawn or plain_tags:
            self._tags[example] = undrawn | plain_tags

    def leave_out(self, example: Example, kind: str) -> None:
        """Pass over an image that its format allows, but that cannot serve, with a warning."""
        self.left_out[kind].append(example)

    def build(self, name: str, named_domains: Collection[str] = ()) -> DomainDataset:
        """Make the data set. `named_domains` are those that the annotation files' names give."""
        task: TaskName
        has_boxes = any(example.box_labels for example in self.examples)
        if self._points and not has_boxes and not self._tags_are_classes():
            self._landmarks.clear()
            self._tags.clear()
            self.examples = [self._points.get(e) or _with_points(e, []) for e in self.examples]
            task, examples = "detection", self.examples
        elif self._tags and not has_boxes:
            task, examples = "classification", self._classified(name)
        else:
            task, examples = "detection", [e for e in self.examples if e not in self._undrawn]
            self.problems += self._undrawn.values()
        for kind, example, label in self._landmarks:
            self._skipped[kind].append((example, label))
        self.problems += map(self._skipped_problem, self._skipped)
        for kind, unused in self.left_out.items():
            origins = [example.origin for example in unused]
            self.problems += parsing.counted_warnings(origins, f"{kind} is left out")
        examples = layout.skip_containers(examples, named_domains)
        return DomainDataset(name, task, examples, self.problems, list(dict.fromkeys(self.notes)))

    def _tags_are_classes(self) -> bool:
        """Tell whether points are only landmarks: one of each kind, in images that tags sort."""
        marked = [e for e, dotted in self._points.items() if dotted.box_labels]
        labels = (self._points[example].box_labels for example in marked)
        are_landmarks = all(len(set(own)) == len(own) for own in labels)
        sorts = len(set(map(frozenset, self._tags.values()))) > 1
        return sorts and are_landmarks and all(example in self._tags for example in marked)

    def _skipped_problem(self, kind: str) -> Problem:
        """Warn of landmarks beside boxes. Refuse many objects, which would become background."""
        shapes = self._skipped[kind]
        classes = {label for example in self.examples for label in example.box_labels}
        objects = [e for e, label in shapes if label in classes or not e.box_labels]
        boxes = [example for example in self.examples for _ in example.box_labels]
        message = f"{kind} gives no box, and is left out"
        if (boxes or not self._tags) and (found := widespread_in(objects, objects + boxes)):
            first, share = found
            remedy = "So many objects cannot pass as background: make them boxes, or remove them"
            return Problem("error", first.origin, f"{message}, like {share}. {remedy}")
        return Problem("warning", shapes[0][0].origin, f"{message} ({len(shapes):,} such in all)")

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
        # Images that were sorted into a folder for each class take their domains from further up.
        classes = {layout.folded(str(example.label)) for example in examples}
        if all(layout.folded(e.domain) in classes and "domain" not in e.fields for e in examples):
            for at, example in enumerate(examples):
                above = [f for f in example.name.split("/")[:-1] if layout.folded(f) not in classes]
                examples[at] = replace(example, domain=layout.domain_of(above, default_domain))
        return examples


def _with_points(example: Example, points: Sequence[LabelledPoint]) -> Example:
    places = text_files.point_array([place for _, place in points])
    labels = tuple(label for label, _ in points)
    return replace(example, boxes=None, points=places, box_labels=labels)


def read_each(read_file: ReadFile, may_overlap: bool, given: AnnotatedPath) -> DomainDataset:
    """Read files that each describe many images. With `may_overlap`, two may describe the same."""
    # A damaged file is in no format. It is read as its suffix promises, to say what is wrong.
    files = list(filter(given.owns, given.files)) or [given.path]
    named = layout.named_by_files(files, given.root)
    domains = {domain for domain, _ in named.values()}
    builder = DatasetBuilder()
    described_by: dict[str, Path] = {}
    for file, (domain, split) in named.items():
        before = len(builder.examples)
        read_file(AnnotationFile(file, given, domain, split, len(domains) > 1), builder)
        for example in builder.examples[before:]:
            other = described_by.setdefault(image := str(example.source), file)
            if other != file and not may_overlap and os.path.exists(image):  # noqa: PTH110
                raise UserError(
                    f"Both {other} and {file} describe {example.name}. Remove one, "
                    "or give each file to read with a --dataset of its own."
                )
    # After an error, images lack entries for a reason that has been given.
    if all(problem.severity != "error" for problem in builder.problems):
        described = {
            example.file for example in chain(builder.examples, *builder.left_out.values())
        }
        left = [image for image in images_among(given.files) if image not in described]
        lack = "an entry in a readable annotation file"
        builder.problems += unlabelled_images(left, builder.examples, lack, file_each=False)
    name = given.root.name if given.path.is_dir() else layout.dataset_name(given.path)
    dataset = builder.build(name, domains)
    return replace(dataset, examples=layout.with_distinct_names(dataset.examples, given.root))


class ImagePairing:
    """Finds the image of each annotation file, in a format that has a file for each image."""

    def __init__(self, given: AnnotatedPath) -> None:
        if not given.path.is_dir():
            raise UserError(f"{given.path} describes one image. Give the data set's folder.")
        self._given = given
        self.files = given.files_under(given.root)
        # VOC's masks are named as their images are.
        images = images_among(self.files)
        self._images = [each for each in images if not each.parent.name.startswith("Segmentation")]
        self._claimed: dict[Path, Path] = {}
        self._places: set[tuple[str, ...]] = set()
        # An image is listed under each folder above it: `Annotations` may be flatter.
        self._index: dict[tuple[str, ...], list[Path]] = defaultdict(list)
        for image in self._images:
            place = folder_key(image, given.root)
            self._places.add(place)
            for depth in range(len(place) + 1):
                for name in (image.name, image.stem):
                    self._index[(*place[:depth], layout.folded(name))].append(image)
        self._folders = {folder for place in self._places for folder in place}

    def read(self, suffix: str, read_file: Callable[[Path, DatasetBuilder], None]) -> DomainDataset:
        """Add each annotation file's image with `read_file`, and report the images left over."""
        builder = DatasetBuilder()
        for file in self._given.files:
            # A damaged file shows by its name that it belongs to an image.
            has_suffix = file.suffix.lower() == suffix
            if has_suffix and (self._named(file, file.stem) or self._given.owns(file)):
                with parsing.reporting(str(file), builder.problems):
                    read_file(file, builder)
        lack = f"a readable {suffix[1:].upper()} file"
        builder.problems += unlabelled_images(self.unclaimed(), builder.examples, lack)
        builder.problems += unlisted_images(builder.examples)
        return builder.build(self._given.root.name)

    def unclaimed(self) -> list[Path]:
        return [image for image in self._images if image not in self._claimed]

    def claim(self, file: Path, written: str, folder: str = "", stem: str = "") -> Path:
        """Find a file's image, or where it should be.

        The file's own name goes first: the name and folder `written` in it are stale after a move.
        `stem` is that name without what its tool adds.
        """
        root, written = self._given.root, layout.image_name(written)
        stated, place = written.rpartition("/")[2], folder_key(file, root)
        found = self._named(file, stem or file.stem) or self._named(file, stated)
        found = found or self._elsewhere(file, written)
        found = [image for image in found if folder_key(image, root) == place] or found
        found = [image for image in found if image.name == stated] or found
        found = [image for image in found if image.parent.name == folder] or found
        # A folder such as `voc`, in which no image lies, says nothing of the place.
        shared = tuple(part for part in place if part in self._folders)
        found = [image for image in found if folder_key(image, root) == shared] or found
        if len(found) > 1:
            raise UserError(f"this could describe {found[0]} or {found[1]}; rename one")
        image = found[0] if found else self._expected(file, stated)
        if (other := self._claimed.setdefault(image, file)) != file:
            raise UserError(f"{other} describes {image.name} too; remove one")
        return image

    def _named(self, file: Path, name: str) -> list[Path]:
        """Find the images so named in the folder that matches the file's, or below it."""
        return self._index.get((*folder_key(file, self._given.root), layout.folded(name)), [])

    def _elsewhere(self, file: Path, written: str) -> list[Path]:
        """Find the image of a file that was saved in a folder apart, where no image lies."""
        stated = Path(os.path.normpath(file.parent / written))
        if os.path.isfile(stated):  # noqa: PTH113
            return [stated]
        if folder_key(file, self._given.root) in self._places:
            return []
        return self._index.get((layout.folded(file.stem),), [])

    def _expected(self, file: Path, stated: str) -> Path:
        """Say where a missing image should be. Scoring needs no images; the checks report it."""
        folders = [
            "JPEGImages" if folder.casefold() in layout.ANNOTATION_FOLDERS else folder
            for folder in layout.folders_of(file, self._given.root)
        ]
        name = stated if Path(stated).stem == file.stem else file.stem
        return self._given.root.joinpath(*folders, name)


def folder_key(file: Path, root: Path) -> tuple[str, ...]:
    """Name a file's folder alike for an image and its annotation, also in parallel trees."""
    return tuple(map(layout.folded, layout.without_containers(layout.folders_of(file, root))))


def images_among(files: Iterable[Path]) -> list[Path]:
    return [file for file in files if file.suffix.lower() in walking.IMAGE_SUFFIXES]


def split_lists(files: Sequence[Path]) -> dict[Path, str]:
    """Find lists such as `valid.txt`, and their splits. `trainval` is last: it repeats `val`."""
    named = {f: layout.split_of([f.stem]) for f in files if f.suffix.lower() == ".txt"}
    ordered = sorted(named, key=lambda f: ("trainval" in f.stem.casefold(), named[f] != "train"))
    return {file: split for file in ordered if (split := named[file])}


def unlisted_images(examples: Sequence[Example]) -> list[Problem]:
    images = [str(example.source) for example in examples if example.split == UNLISTED]
    message = f"an image that no split lists is in the split {UNLISTED!r}"
    return parsing.counted_warnings(images, message)


def unlabelled_images(
    images: Sequence[Path], examples: Sequence[Example], lack: str, *, file_each: bool = True
) -> list[Problem]:
    """Report `images` that `lack` labels, beside `examples`: a few as a warning, many as an error.

    Without a `file_each`, one file lists some of a folder's images, and was made so on purpose.
    """

    def place_of(image: Path) -> tuple[str, ...]:
        return layout.without_containers([folder.casefold() for folder in image.parts[:-1]])

    if not images:
        return []
    labelled = Counter(place_of(example.file) for example in examples if example.file)
    above = {place[:-1] for place in labelled}
    for place, count in Counter(map(place_of, images)).items():
        if labelled[place]:
            is_lost = file_each and count > labelled[place]
        else:  # A domain or a split, beside others that have their labels.
            is_lost = place[:-1] in above and not _MEANT_UNLABELLED.search(place[-1])
        total = count + labelled[place]
        if is_lost and is_widespread(count, total):
            first = next(image for image in images if place_of(image) == place)
            message = (
                f"{count:,} of the {total:,} images in this folder, such as {first.name}, lack "
                f"{lack}. Restore their annotations; an image with nothing in it needs one too. "
                "If they were never labelled, move them out of the data"
            )
            return [Problem("error", str(first.parent), message, unless=PARTLY_LABELLED)]
    return parsing.counted_warnings(images, f"an image without {lack} is left out")
