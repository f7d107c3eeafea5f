"""Match annotation files with their images, whether a file describes many images or one."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from dg_keras.data.dataset import PARTLY_LABELLED, DomainDataset, Example, Problem, is_widespread
from dg_keras.data.io import layout, walking
from dg_keras.data.readers import parsing
from dg_keras.data.readers.builder import DatasetBuilder
from dg_keras.errors import UserError

UNLISTED = "unlisted"
"""The split of an image that the data's lists of splits leave out."""
_MEANT_UNLABELLED = re.compile(r"test|unlabel|unannotat|mask|preview|thumb|predict|visuali[sz]")


@dataclass(frozen=True)
class AnnotatedPath:
    """What a format's reader is given: a user's file or folder that holds its annotations."""

    path: Path
    files: Sequence[Path]
    """The file itself, or every file under the folder."""
    owns: Callable[[Path], bool]
    """Says whether a file is in the format."""
    fields_in_use: Sequence[str] = ()
    """The fields that give domains or groups, and so hold no classes."""

    @cached_property
    def root(self) -> Path:
        """The data set's folder."""
        return layout.root_of(self.path if self.path.is_dir() else self.path.parent)

    def files_under(self, folder: Path) -> Sequence[Path]:
        return self.files if folder == self.path else walking.all_files(folder)


@dataclass(frozen=True)
class AnnotationFile:
    """A file that describes many images, with the domain and split that its path gives."""

    path: Path
    root: Path
    domain: str
    """Empty if its path gives none."""
    split: str | None
    per_domain: bool
    """Whether `domain` holds for all its images, whatever folders they are in."""

    def finder(self) -> walking.ImageFinder:
        """Look for images first in folders named after this file: others may reuse their names."""
        base = layout.root_of(self.path.parent)
        usual = [base, base / "images"]
        names = [self.path.stem.removeprefix("instances_"), self.domain, self.split]
        own = [parent / name for name in names if name for parent in usual]
        # TensorFlow's tutorials keep the tables in `data`, beside `images`.
        outer = [base.parent / "images"] if base.name.casefold() == "data" else []
        of_split = [
            folder
            for parent in usual + outer
            if self.split and parent.is_dir()
            for folder in walking.folders_in(parent)
            if layout.split_of([folder.name]) == self.split
        ]
        further = of_split + [folder / "images" for folder in of_split] + outer
        return walking.ImageFinder([folder for folder in own if folder.is_dir()] + usual, further)

    def example(self, name: str, source: Path, origin: str, fields: dict[str, str]) -> Example:
        """Make an example without labels. Fields named `domain` and `split` outrank the paths."""
        folders = name.split("/")[:-1]
        domain = self.domain or self.root.name
        if not self.per_domain:
            domain = layout.domain_of(folders, domain)
        split = layout.split_name(fields["split"]) if fields.get("split") else self.split
        split = split or layout.split_of(folders)
        domain = fields.get("domain") or domain
        return Example(name, domain, source, split=split, origin=origin, fields=fields)


def read_each(
    given: AnnotatedPath,
    read_file: Callable[[AnnotationFile, DatasetBuilder], None],
    *,
    may_overlap: bool = False,
) -> DomainDataset:
    """Read a format whose files each describe many images.

    Args:
        given: where the files are.
        read_file: adds one file's images to the builder.
        may_overlap: whether two files may describe the same image.
    """
    # A damaged file is in no format. It is read as its suffix promises, to say what is wrong.
    files = list(filter(given.owns, given.files)) or [given.path]
    named = layout.named_by_files(files, given.root)
    domains = {domain for domain, _ in named.values()}
    builder = DatasetBuilder()
    described_by: dict[str, Path] = {}
    for file, (domain, split) in named.items():
        before = len(builder.examples)
        read_file(AnnotationFile(file, given.root, domain, split, len(domains) > 1), builder)
        if may_overlap:
            continue
        for example in builder.examples[before:]:
            other = described_by.setdefault(str(example.source), file)
            if other != file and os.path.exists(str(example.source)):  # noqa: PTH110
                raise UserError(
                    f"Both {other} and {file} describe {example.name}. Remove one, "
                    "or give each file to read with a --dataset of its own."
                )
    # After an error, images lack entries for a reason that has been given.
    if all(problem.severity != "error" for problem in builder.problems):
        described = {example.file for example in builder.examples}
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
        self._images = [
            image
            for image in images_among(self.files)
            if not image.parent.name.startswith("Segmentation")
        ]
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

    def annotation_files(self, suffix: str) -> Iterator[Path]:
        """Yield the files to read. A damaged one shows by its name that it belongs to an image."""
        for file in self._given.files:
            has_suffix = file.suffix.lower() == suffix
            if has_suffix and (self._named(file, file.stem) or self._given.owns(file)):
                yield file

    def claim(self, file: Path, written: str, folder: str = "") -> Path:
        """Find a file's image, or where it should be.

        The file's own name goes first: the name and folder `written` in it are stale after a move.
        """
        root, written = self._given.root, layout.image_name(written)
        stated, place = written.rpartition("/")[2], folder_key(file, root)
        found = self._named(file, file.stem) or self._named(file, stated)
        found = found or self._elsewhere(file, written)
        found = [image for image in found if folder_key(image, root) == place] or found
        found = [image for image in found if image.name == stated] or found
        found = [image for image in found if image.parent.name == folder] or found
        if len(found) > 1:
            raise UserError(f"this could describe {found[0]} or {found[1]}; rename one")
        image = found[0] if found else self._expected(file, stated)
        if (other := self._claimed.setdefault(image, file)) != file:
            raise UserError(f"{other} describes {image.name} too; remove one")
        return image

    def unclaimed(self, examples: Sequence[Example], lack: str) -> list[Problem]:
        """Report the images that no file has claimed, as `unlabelled_images` does."""
        images = [image for image in self._images if image not in self._claimed]
        return unlabelled_images(images, examples, lack)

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


def unlabelled_images(
    images: Sequence[Path], examples: Sequence[Example], lack: str, *, file_each: bool = True
) -> list[Problem]:
    """Report images that are left out for want of labels: a few as a warning, many as an error.

    Args:
        images: those that are left out.
        examples: those that have labels.
        lack: what the images lack, as in "an XML file".
        file_each: whether each image has an annotation file of its own. One file that lists
            some of a folder's images was made so on purpose.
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
