"""The splits of a YOLO data set: from `data.yaml`, Darknet's `obj.data`, or its lists alone."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from dg_keras.data.dataset import Problem
from dg_keras.data.io import layout
from dg_keras.data.io import layout as naming
from dg_keras.data.io.walking import ImageFinder
from dg_keras.data.readers import parsing, split_lists, yolo_settings


@dataclass
class ListedSplits:
    problems: list[Problem]
    of_places: dict[Path, str] = field(default_factory=dict)
    """The split of each image or folder that is listed."""
    complete: set[Path] = field(default_factory=set)
    """Folders whose lists say what to train on, so that any other image in them is not."""
    from_yaml: bool = False

    def split_of(self, image: Path) -> str | None:
        places = (image, *image.parents)
        return next((self.of_places[place] for place in places if place in self.of_places), None)

    def is_complete_for(self, image: Path) -> bool:
        return not self.complete.isdisjoint(image.parents)

    def add(self, split: str, places: Sequence[Path], folder: Path) -> None:
        for place in places:
            self.of_places.setdefault(place, split)
        if places and split == "train":
            self.complete.add(folder)


def load(
    settings: yolo_settings.Settings, files: Sequence[Path], problems: list[Problem]
) -> ListedSplits:
    """The data set's own YAML file outranks those of its parts, and both outrank Darknet's."""
    splits = ListedSplits(problems)
    if settings.file and settings.file.suffix.lower() in yolo_settings.YAML_SUFFIXES:
        _add_yaml(splits, settings.file, settings.base, settings.root)
    if not splits.of_places:
        for file in filter(yolo_settings.is_settings_file, files):
            # Training leaves copies among its results, where no labels lie below.
            if file.parent != settings.root and file.parent in settings.names:
                _add_yaml(splits, file, yolo_settings.base_of(file, [file.parent]), file.parent)
    splits.from_yaml = bool(splits.of_places)
    if not splits.of_places:
        for list_file, split in _darknet_lists(settings, files, problems).items():
            listed = _images_in(list_file, [list_file.parent, settings.root], problems, "warning")
            inside = all(image.is_relative_to(list_file.parent) for image in listed)
            splits.add(split, listed, list_file.parent if inside else settings.root)
    return splits


def _add_yaml(splits: ListedSplits, file: Path, base: Path, folder: Path) -> None:
    for key, entry in yolo_settings.split_entries(file):
        target = parsing.inside(base, entry)
        listed = [target] if target else []
        if target and target.is_file():
            listed = _images_in(target, [base, target.parent], splits.problems, "error")
        if not listed:
            message = f"{key!r} names {entry}, which is missing or empty"
            splits.problems.append(Problem("warning", str(file), message))
        splits.add(naming.split_name(key), listed, folder)


def _darknet_lists(
    settings: yolo_settings.Settings, files: Sequence[Path], problems: list[Problem]
) -> dict[Path, str]:
    """What `obj.data` calls a list outranks its name: `valid = test.txt` is usual."""
    lists: dict[Path, str] = {}
    for file in settings.darknet_files(files):
        for key, entry in yolo_settings.darknet_entries(file).items():
            if split := layout.split_of([key]):
                target = yolo_settings.near(file, entry, settings.root)
                if target and target.is_file() and parsing.first_lines(target):
                    lists.setdefault(target, split)
                else:
                    message = f"{key!r} names {entry}, which is missing or empty"
                    problems.append(Problem("warning", str(file), message))
    for file, split in split_lists.among(files).items():
        if split_lists.names_images(file):
            lists.setdefault(file, split)
    return lists


def _images_in(
    file: Path,
    bases: Sequence[Path],
    problems: list[Problem],
    severity: Literal["error", "warning"],
) -> list[Path]:
    finder, listed = ImageFinder(bases[:1], bases[1:]), []
    for number, line in parsing.read_lines(file):
        with parsing.reporting(f"{file}, row {number}", problems):
            path = parsing.inside(bases[0], line) or parsing.inside(bases[1], line)
            if os.path.exists(path := path or finder.find(naming.image_name(line))):  # noqa: PTH110
                listed.append(path)
            else:
                problems.append(Problem(severity, f"{file}, row {number}", f"{line} is missing"))
    return listed
