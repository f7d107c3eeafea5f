"""YOLO: a text file per image, with a line for each object, as `yolo_lines.py` describes.

Label files lie beside their images or under `labels/`, and the domain is the image's folder. Class
names come from the nearest `data.yaml`, `classes.txt` or `*.names` at or above a label file;
without one, the numbers are the names. Splits come from `data.yaml`, else from Darknet's `obj.data`
and lists such as `train.txt`, else from folders.
"""

import math
import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from dg_keras.data.dataset import DomainDataset, Example, Problem, group_by, widespread_in
from dg_keras.data.domains import originals
from dg_keras.data.io import images, layout, limits, text_files, walking
from dg_keras.data.io.yaml_files import as_wanted, read_mapping
from dg_keras.data.readers import annotation_files, confidences, label_studio, parsing
from dg_keras.data.readers.annotation_files import UNLISTED, AnnotatedPath, folder_key
from dg_keras.data.readers.yolo_lines import Line, LineForm
from dg_keras.errors import UserError

_LABEL_LINE = re.compile(r"\d[\d.]*([\s,;]+[-+\d.eE]+){4,}")
_NAMES_KEY = re.compile(r"""(^|[{,\r])\s*["']?names["']?\s*:""", re.I | re.M)
_BACKGROUND = re.compile(r"(?<![a-z])(backgrounds?|bg|negatives?|neg|empty)(?![a-z])")
_YAML_SUFFIXES = (".yaml", ".yml")
_SPLIT_KEYS = ("train", "val", "valid", "test")
_MISSING = "{!r} names {}, which is missing or empty"
_FilesByKey = dict[tuple[str, ...], list[Path]]
_Listing = tuple[str, list[Path], Path]
"""A split, the images or folders listed for it, and the folder that the list speaks for."""


def owns(file: Path) -> bool:
    return _is_label_file(file) or _is_data_yaml(file) or is_darknet_file(file)


def read(given: AnnotatedPath) -> DomainDataset:
    if _is_label_file(given.path):
        raise UserError(f"{given.path} describes one image. Give the data set's folder.")
    given = given.with_images_beside()
    settings = _load_settings(given.outer or given.path)
    root = settings.root
    # The path may name the images' own folder, with their labels beside it.
    files = given.files_under(settings.base if layout.own_folders([settings.base.name]) else root)
    settings.take_darknet_names(files)
    pictures = _by_key(annotation_files.images_among(files), root)
    if given.outer:
        labels, problems = _label_files(given.files, pictures, given.path)
    else:
        labels, problems = _label_files(files, pictures, root)
    labelled_folders = {key[:-1] for key in labels}
    if not labelled_folders and not problems:
        raise UserError(f"{root}: no image has a label file, beside it or under labels/.")
    by_folder = group_by((found[0] for found in labels.values()), lambda file: file.parent)
    forms = {folder: settings.line_form(folder, own) for folder, own in by_folder.items()}
    examples, backgrounds, strays = [], [], []
    for key, found in pictures.items():
        if key not in labels:
            folders = layout.folders_of(found[0], root)
            if key[:-1] not in labelled_folders and folders == layout.without_containers(folders):
                strays += found
                continue
            backgrounds += found
        for image in found:
            with parsing.reporting(str(image), problems):
                if key in labels and len(found + labels[key]) > 2:
                    listed = ", ".join(map(str, found + labels[key]))
                    raise UserError(f"it is unclear which labels belong to which image: {listed}")
                label_file = labels[key][0] if key in labels else None
                lines = _lines(label_file, forms[label_file.parent], problems) if label_file else []
                examples.append(_example(image, lines, label_file or image, root))
    examples = layout.skip_containers(_with_splits(examples, settings, files, problems))
    problems += _taken_as_empty(set(backgrounds), examples)
    problems += annotation_files.unlabelled_images(strays, examples, "a label file")
    problems += annotation_files.unlisted_images(examples)
    notes = []
    if any(form.has_confidences for form in forms.values()):
        notes.append(confidences.note(confidences.MIN_CONFIDENCE))
    if any(form.keypoint_values for form in forms.values()):
        notes.append("The lines are read as boxes with keypoints, and the keypoints are left out.")
    return DomainDataset(root.name, "detection", examples, problems, notes)


# Images and their label files


def _is_label_file(file: Path) -> bool:
    lines = parsing.first_lines(file) if file.suffix.lower() == ".txt" else []
    return any(map(_LABEL_LINE.fullmatch, lines))


def _by_key(files: Sequence[Path], root: Path) -> _FilesByKey:
    """Group files by a key that an image shares with its label file."""
    return group_by(files, lambda file: (*folder_key(file, root), layout.folded(file.stem)))


def _label_files(
    files: Sequence[Path], pictures: _FilesByKey, root: Path
) -> tuple[_FilesByKey, list[Problem]]:
    """Match text files with images, and report the label files that have none."""
    matched: _FilesByKey = {}
    problems = []
    for key, found in _by_key([f for f in files if f.suffix.lower() == ".txt"], root).items():
        # Label Studio may export labels alone, under prefixes that their owner's images lack.
        plain = (*key[:-1], originals.before_label_studio(key[-1], certain=True))
        in_labels = "labels" in map(str.casefold, layout.folders_of(found[0], root))
        if key in pictures or plain in pictures:
            matched.setdefault(key if key in pictures else plain, []).extend(found)
        elif _is_label_file(found[0]) or (in_labels and not _is_names_file(found[0])):
            message = "its image is missing, and YOLO's boxes need the image's size"
            problems.append(Problem("error", str(found[0]), message))
    return matched, problems


def _lines(file: Path, form: LineForm, problems: list[Problem]) -> list[Line]:
    """Parse a label file, without the boxes of which a model was unsure."""
    texts = parsing.read_lines(file)
    limits.require_box_count(len(texts))
    lines = parsing.parse_all(form.parse, texts, problems)
    return [line for line in lines if line.confidence >= confidences.MIN_CONFIDENCE]


def _example(image: Path, lines: list[Line], origin: Path, root: Path) -> Example:
    boxes = np.zeros((0, 4))
    if lines:
        fractions = np.array([line.box for line in lines])
        centres, sizes = np.hsplit(fractions * np.tile(images.upright_size(image), 2), 2)
        # Files keep about six digits; rounding gives back the pixels that they were made from.
        boxes = np.hstack([centres - sizes / 2, centres + sizes / 2]).round(2) + 0.0  # No -0.0.
    return Example(
        layout.relative_name(image, root),
        layout.domain_of(layout.folders_of(image, root), root.name),
        image,
        boxes=text_files.box_array(boxes),
        box_labels=tuple(line.label for line in lines),
        origin=str(origin),
        box_format="center_xywh",
    )


def _taken_as_empty(pictures: Collection[Path], examples: Sequence[Example]) -> list[Problem]:
    """Report the images without a label file, which YOLO's own tools take to show nothing."""
    if not pictures:
        return []
    # Each is counted with the images beside it, wherever their label files lie.
    examples = [replace(example, origin=str(example.file)) for example in examples]
    # A word in their names may say that they are empty, unless images with boxes have it too.
    words = {example: set(_BACKGROUND.findall(example.name.casefold())) for example in examples}
    idle_words = {word for e in examples if e.box_labels for word in words[e]}
    unexplained = [e for e in examples if e.file in pictures and words[e] <= idle_words]
    if not (found := widespread_in(unexplained, examples)):
        message = "an image without a label file has no boxes"
        return parsing.counted_warnings(sorted(pictures), message)
    first, share = found
    message = (
        f"this image has no label file, like {share}, so any objects in them would count as "
        "background. Restore the files, or move those images out of the data. If they show "
        "nothing, give each an empty .txt file of its name, beside it or among the other labels"
    )
    return [Problem("error", first.origin, message)]


# The data set's folder and the names of its classes


@dataclass
class _Settings:
    root: Path  # Images are named from here.
    base: Path  # The settings' paths start here, and nothing outside it is read.
    file: Path | None = None
    names: dict[Path, dict[int, str] | None] = field(default_factory=dict)
    """The class names that hold in each folder."""
    keypoint_values: dict[Path, int] = field(default_factory=dict)
    """How many values the keypoints of a line take, as each folder's YAML file states."""
    _darknet_names: dict[int, str] | None = None

    def darknet_files(self, files: Sequence[Path]) -> list[Path]:
        """List Darknet's settings files. One that the user gave is the only one."""
        if self.file and is_darknet_file(self.file):
            return [self.file]
        return list(filter(is_darknet_file, files))

    def darknet_path(self, file: Path, written: str) -> Path | None:
        """Find a file that Darknet's settings name, by a path from wherever it was run."""
        path = parsing.find_under(file.parent, written) or parsing.find_under(self.root, written)
        return path if path and path.is_file() else None

    def take_darknet_names(self, files: Sequence[Path]) -> None:
        """Read the names from the file that `obj.data` says, which may lie apart."""
        written = {f: _darknet_entries(f).get("names", "") for f in self.darknet_files(files)}
        listed = list(filter(None, map(self.darknet_path, written, written.values())))
        if len(listed) == 1 and not self.names:
            self._darknet_names = dict(enumerate(name for _, name in parsing.read_lines(listed[0])))
            self.names[listed[0].parent] = self._darknet_names

    def take_yaml(self, file: Path, folder: Path) -> None:
        """Read what a YAML file says of the label files in and below `folder`."""
        content = _load_yaml(file)
        self.names[folder] = _yaml_names(file, content)
        shape = [str(size) for size in parsing.as_list(content.get("kpt_shape"))]
        if not all(map(str.isdecimal, shape)):
            raise UserError(f"{file}: 'kpt_shape' must be two whole numbers, such as [17, 3].")
        self.keypoint_values[folder] = math.prod(map(int, shape)) if shape else 0

    def line_form(self, folder: Path, files: Sequence[Path]) -> LineForm:
        names, stated = self.class_names(folder), self.keypoint_values
        nearest = next((stated[each] for each in (folder, *folder.parents) if each in stated), 0)
        return LineForm.of(files, names, nearest)

    def class_names(self, folder: Path) -> dict[int, str] | None:
        """Find the nearest names at or above `folder`: each domain may number them its own way."""
        if folder not in self.names:
            files = walking.files_in(folder)
            if data_yaml := _only(filter(_is_data_yaml, files)):
                self.take_yaml(data_yaml, folder)
            elif listed := _listed_names(files):
                self.names[folder] = listed
            elif folder == self.root:
                self.names[folder] = self._darknet_names
            else:
                self.names[folder] = self.class_names(folder.parent)
        return self.names[folder]


def _load_settings(path: Path) -> _Settings:
    """Read the settings of a YAML file, of Darknet's file, or of a data set's folder."""
    if path.is_file() and is_darknet_file(path):
        root = path.parent.parent if path.parent.name.casefold() == "cfg" else path.parent
        return _Settings(root, root, path)
    root = layout.root_of(path) if path.is_dir() else path.parent
    file = _only(filter(_is_data_yaml, walking.files_in(root))) if path.is_dir() else path
    if file is None:
        return _Settings(root, root)
    content = _load_yaml(file)
    stated = None
    # `path` often names the folder on its author's machine, so a given folder outranks it.
    if file == path and isinstance(content.get("path"), str):
        stated = Path(os.path.normpath(root / layout.image_name(content["path"])))
    if stated and os.path.isdir(stated):  # noqa: PTH112
        root = base = stated
    else:
        outer = [root.parent, root.parent / "datasets"] if file == path else []
        base = _base_of(file, [root, root / "datasets", *outer])
        root = root if base.is_relative_to(root) else base
    settings = _Settings(root, base, file)
    settings.take_yaml(file, root)
    return settings


def _base_of(file: Path, folders: Sequence[Path]) -> Path:
    """Choose a YAML file's own folder, unless more of its splits lie where its `path` ends."""
    written = _load_yaml(file).get("path")
    ends = [parsing.find_under(folder, written) for folder in folders if isinstance(written, str)]
    moved = [end for end in ends if end and end.is_dir() and end not in folders]
    entries = [entry for _, entry in _split_entries(file)]

    def parts_found(base: Path) -> int:
        found = [parsing.find_under(base, entry) for entry in entries]
        return sum(len(path.parts) - len(base.parts) for path in found if path)

    return max([file.parent, *moved], key=parts_found)


def _is_data_yaml(file: Path) -> bool:
    is_yaml = file.suffix.lower() in _YAML_SUFFIXES
    return is_yaml and bool(_NAMES_KEY.search(text_files.peek_text(file)))


def _load_yaml(file: Path) -> dict[str, Any]:
    content = {key.lower(): value for key, value in read_mapping(file).items()}
    # `test: false` names no folder.
    stated = {key: value for key, value in content.items() if value or key not in _SPLIT_KEYS}
    return as_wanted(stated, dict[str, str | dict[str, str]])


def _yaml_names(file: Path, content: dict[str, Any]) -> dict[int, str]:
    names = content.get("names")
    names = dict(enumerate(names)) if isinstance(names, list) else names
    if not isinstance(names, dict) or not all(str(key).isdecimal() for key in names):
        raise UserError(f"{file}: 'names' must list the classes, or map their numbers to names.")
    for key, name in names.items():
        if not isinstance(name, str) or not name.strip():
            raise UserError(f"{file}: the name of class {key} is not text; put it in quotes.")
    return {int(key): name.strip() for key, name in names.items()}


def is_darknet_file(file: Path) -> bool:
    entries = _darknet_entries(file) if file.suffix.lower() == ".data" else {}
    return "train" in entries or "names" in entries


def _darknet_entries(file: Path) -> dict[str, str]:
    """Read the `key = value` lines of a file such as `obj.data`."""
    pairs = (line.partition("=") for _, line in parsing.content_lines(text_files.peek_text(file)))
    stated = {key.strip().casefold(): value for key, _, value in pairs if value.strip()}
    return {key: value.partition(" #")[0].strip() for key, value in stated.items()}


def _is_names_file(file: Path) -> bool:
    is_so_named = file.name.casefold() in ("classes.txt", "_darknet.labels")
    return is_so_named or file.suffix.lower() == ".names"


def _listed_names(files: list[Path]) -> dict[int, str]:
    """Read a list of names. Label Studio's notes hold their numbers, which need not be 0, 1, 2."""
    names_file = _only(filter(_is_names_file, files))
    names = [name for _, name in parsing.read_lines(names_file)] if names_file else []
    notes_file = next(filter(label_studio.is_notes_file, files), None)
    noted = label_studio.noted_classes(notes_file) if notes_file else {}
    if not names or sorted(names) == sorted(noted.values()):
        return noted
    numbers = sorted(noted) if len(noted) == len(names) else range(len(names))
    return dict(zip(numbers, names, strict=True))


def _only(files: Iterator[Path]) -> Path | None:
    first, second = next(files, None), next(files, None)
    if second:
        raise UserError(f"{first} and {second.name} both name the classes. Remove one.")
    return first


# Splits


def _with_splits(
    examples: list[Example], settings: _Settings, files: Sequence[Path], problems: list[Problem]
) -> list[Example]:
    """Take splits from the data's YAML file, or its parts', or Darknet's lists, or the folders."""
    root, in_yaml = settings.root, list[_Listing]()
    if settings.file and settings.file.suffix.lower() in _YAML_SUFFIXES:
        in_yaml += _yaml_lists(settings.file, settings.base, root, problems)
    if not in_yaml:
        for file in filter(_is_data_yaml, files):
            # Training leaves copies among its results, where no labels lie below.
            if file.parent != root and file.parent in settings.names:
                base = _base_of(file, [file.parent])
                in_yaml += _yaml_lists(file, base, file.parent, problems)
    listings = in_yaml or list(_darknet_lists(settings, files, problems))
    by_place = {place: split for split, places, _ in reversed(listings) for place in places}
    complete = {folder for split, _, folder in listings if split == "train"}
    divided, in_split_folders = [], False
    for example in examples:
        image = Path(str(example.source))
        folders = layout.folders_of(image, root)
        in_split_folders |= bool(layout.split_of(layout.without_containers(folders)))
        listed = next(filter(None, map(by_place.get, (image, *image.parents))), None)
        unlisted = None if complete.isdisjoint(image.parents) else UNLISTED
        divided.append(replace(example, split=listed or layout.split_of(folders) or unlisted))
    # CVAT calls all images `train` unless they were divided.
    is_undivided = all(e.split == "train" for e in divided) and not (in_yaml or in_split_folders)
    return examples if is_undivided else divided


def _yaml_lists(file: Path, base: Path, top: Path, problems: list[Problem]) -> Iterator[_Listing]:
    for key, entry in _split_entries(file):
        target = parsing.find_under(base, entry)
        listed = [target] if target else []
        if target and target.is_file():
            listed = _images_in(target, base, target.parent, problems, strict=True)
        if listed:
            yield layout.split_name(key), listed, top
        else:
            problems.append(Problem("warning", str(file), _MISSING.format(key, entry)))


def _darknet_lists(
    settings: _Settings, files: Sequence[Path], problems: list[Problem]
) -> Iterator[_Listing]:
    # What `obj.data` calls a list outranks its name: `valid = test.txt` is usual.
    lists: dict[Path, str] = {}
    for file in settings.darknet_files(files):
        for key, entry in _darknet_entries(file).items():
            if split := layout.split_of([key]):
                target = settings.darknet_path(file, entry)
                if target and parsing.first_lines(target):
                    lists.setdefault(target, split)
                else:
                    problems.append(Problem("warning", str(file), _MISSING.format(key, entry)))
    suffixes = tuple(walking.IMAGE_SUFFIXES)
    for file, split in annotation_files.split_lists(files).items():
        if any(line.lower().endswith(suffixes) for line in parsing.first_lines(file)):
            lists.setdefault(file, split)
    for file, split in lists.items():
        if listed := _images_in(file, file.parent, settings.root, problems, strict=False):
            are_inside = all(image.is_relative_to(file.parent) for image in listed)
            yield split, listed, file.parent if are_inside else settings.root


def _images_in(
    file: Path, base: Path, other: Path, problems: list[Problem], *, strict: bool
) -> list[Path]:
    """Find the images that a list names, under `base` or else under `other`."""
    finder, listed = walking.ImageFinder([base], [other]), []
    for origin, line in parsing.read_lines(file):
        with parsing.reporting(origin, problems):
            path = parsing.find_under(base, line) or parsing.find_under(other, line)
            path = path or finder.find(layout.image_name(line))
            if os.path.exists(path):  # noqa: PTH110
                listed.append(path)
            else:
                message = f"{line} is missing"
                problems.append(Problem("error" if strict else "warning", origin, message))
    return listed


def _split_entries(file: Path) -> Iterator[tuple[str, str]]:
    """Yield each split's key in a YAML file, with each folder or list that it names."""
    content = _load_yaml(file)
    for key in _SPLIT_KEYS:
        for entry in parsing.as_list(content.get(key) or None):
            if not isinstance(entry, str):
                raise UserError(f"{file}: {key!r} must be a path or a list of paths.")
            yield key, entry
