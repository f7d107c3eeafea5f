"""Files that each describe many images: where those lie, and their domain and split."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from dg_keras.data.dataset import DomainDataset, Example
from dg_keras.data.io import layout, walking
from dg_keras.data.io import layout as naming
from dg_keras.data.io.walking import ImageFinder
from dg_keras.data.readers import unlabelled
from dg_keras.data.readers.findings import Findings
from dg_keras.errors import UserError


@dataclass(frozen=True)
class AnnotationFile:
    path: Path
    root: Path
    domain: str
    """What its name or folder gives, or ""."""
    split: str | None
    per_domain: bool
    """Whether `domain` holds for all its images, whatever folders they are in."""

    def finder(self) -> ImageFinder:
        """Folders named after the file come first: other domains may reuse its images' names."""
        base = layout.root_of(self.path.parent)
        stem = self.path.stem.removeprefix("instances_")
        own = [name for name in (stem, self.domain, self.split) if name]
        holders = [base, base / "images"]
        specific = [holder / name for name in own for holder in holders]
        # TensorFlow's tutorials keep the tables in `data`, beside `images`.
        outer = [base.parent / "images"] if base.name.casefold() == "data" else []
        of_split = [
            folder
            for holder in [*holders, *outer]
            if self.split and holder.is_dir()
            for folder in walking.folders_in(holder)
            if layout.split_of([folder.name]) == self.split
        ]
        further = [*of_split, *(folder / "images" for folder in of_split), *outer]
        return ImageFinder([*filter(Path.is_dir, specific), *holders], further)

    def example(self, name: str, source: Path, origin: str, described: dict[str, str]) -> Example:
        """An image that has no labels yet. Its own `domain` and `split` outrank the file's."""
        folders = name.split("/")[:-1]
        domain = self.domain or self.root.name
        domain = domain if self.per_domain else layout.domain_of(folders, domain)
        split = naming.split_name(described["split"]) if described.get("split") else self.split
        return Example(
            name,
            described.get("domain") or domain,
            source,
            split=split or layout.split_of(folders),
            origin=origin,
            fields=described,
        )


def read_each(
    path: Path,
    files: Sequence[Path],
    owned: Sequence[Path],
    read_one: Callable[[AnnotationFile, Findings], None],
    *,
    may_overlap: bool = False,
) -> DomainDataset:
    """The data set in the files `owned`, among all `files` under `path`."""
    root = layout.root_of(path if path.is_dir() else path.parent)
    named = layout.named_by_files(owned, root)
    domains = {domain for domain, _ in named.values()}
    found = Findings()
    describers: dict[str, Path] = {}
    for file, (domain, split) in named.items():
        before = len(found.examples)
        read_one(AnnotationFile(file, root, domain, split, len(domains) > 1), found)
        for example in () if may_overlap else found.examples[before:]:
            image = example.source
            is_there = isinstance(image, Path) and os.path.exists(image)  # noqa: PTH110
            if is_there and (other := describers.setdefault(str(image), file)) != file:
                raise UserError(
                    f"Both {other} and {file} describe {example.name}. Remove one, "
                    "or give each file to read with a --dataset of its own."
                )
    if all(problem.severity != "error" for problem in found.problems):  # It explains its images.
        claimed = {example.file for example in found.examples}
        left = [f for f in files if f.suffix.lower() in walking.IMAGE_SUFFIXES and f not in claimed]
        lack = "an entry in a readable annotation file"
        found.problems += unlabelled.left_out(left, found.examples, lack, file_each=False)
    dataset = found.dataset(root.name if path.is_dir() else naming.dataset_name(path), domains)
    return replace(dataset, examples=layout.with_distinct_names(dataset.examples, root))
