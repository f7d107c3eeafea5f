"""YOLO: a text file per image with `class x y width height` lines, as fractions of the image."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from dg_keras.data.dataset import DomainDataset, Example, Problem
from dg_keras.data.domains import originals
from dg_keras.data.io import images, layout, limits, text_files, walking
from dg_keras.data.io.layout import skip_containers
from dg_keras.data.readers import parsing, unlabelled, yolo_settings, yolo_splits
from dg_keras.errors import UserError

_LABEL_LINE = re.compile(r"\d[\d.]*([\s,;]+[-+\d.eE]+){4,}")
Key = tuple[str, ...]


def owns(file: Path) -> bool:
    return (
        _is_label_file(file)
        or yolo_settings.is_settings_file(file)
        or yolo_settings.is_darknet_file(file)
    )


def read(path: Path, files: Sequence[Path]) -> DomainDataset:
    if _is_label_file(path):
        raise UserError(f"{path} describes one image. Give the data set's folder.")
    problems: list[Problem] = []
    settings = yolo_settings.load(path)
    root = settings.root
    # `path` may name the images' own folder, with their labels beside it.
    top = settings.base if layout.own_folders([settings.base.name]) else root
    everything = files if top == path else walking.all_files(top)
    settings.take_darknet_names(everything)
    pictures = _by_key([f for f in everything if f.suffix.lower() in walking.IMAGE_SUFFIXES], root)
    labels = _by_key([file for file in everything if file.suffix.lower() == ".txt"], root)
    labels = _with_prefixes_matched(labels, pictures)
    for key, (file, *_) in labels.items():
        if key not in pictures and _describes_an_image(file, root):
            message = "its image is missing, and YOLO's boxes need the image's size"
            problems.append(Problem("error", str(file), message))
    labelled_folders = {key[:-1] for key in labels if key in pictures}
    if not labelled_folders and not any(problem.severity == "error" for problem in problems):
        raise UserError(f"{root}: no image has a label file, beside it or under labels/.")
    examples: list[Example] = []
    backgrounds, strays = [], []
    for key, found in pictures.items():
        if key not in labels:
            folders = layout.folders_of(found[0], root)
            if key[:-1] not in labelled_folders and folders == layout.without_containers(folders):
                strays += found
                continue
            backgrounds += found
        for image in found:
            with parsing.reporting(str(image), problems):
                label_file = _label_file(found, labels.get(key, []))
                examples += _example(image, label_file, settings, problems)
    examples = _with_splits(examples, yolo_splits.load(settings, everything, problems), root)
    examples = skip_containers(examples)
    problems += unlabelled.taken_as_empty(set(backgrounds), examples)
    problems += unlabelled.left_out(strays, examples, "a label file")
    problems += parsing.counted_warnings(
        [Path(str(example.source)) for example in examples if example.split == "unlisted"],
        "an image that no split lists is in the split 'unlisted'",
    )
    return DomainDataset(root.name, "detection", examples, problems)


def _with_splits(
    examples: list[Example], listed: yolo_splits.ListedSplits, root: Path
) -> list[Example]:
    splits, in_split_folders = [], False
    for example in examples:
        image = Path(str(example.source))
        folders = layout.folders_of(image, root)
        in_split_folders |= bool(layout.split_of(layout.without_containers(folders)))
        unlisted = "unlisted" if listed.is_complete_for(image) else None
        splits.append(listed.split_of(image) or layout.split_of(folders) or unlisted)
    # CVAT calls all images `train` unless they were divided.
    if set(splits) == {"train"} and not (listed.from_yaml or in_split_folders):
        return examples
    return [replace(e, split=split) for e, split in zip(examples, splits, strict=True)]


def _with_prefixes_matched(
    labels: dict[Key, list[Path]], pictures: dict[Key, list[Path]]
) -> dict[Key, list[Path]]:
    """Label Studio may export labels alone, under prefixes that their owner's images lack."""
    matched: dict[Key, list[Path]] = defaultdict(list)
    for key, files in labels.items():
        plain = (*key[:-1], originals.before_label_studio(key[-1], certain=True))
        matched[plain if key not in pictures and plain in pictures else key] += files
    return dict(matched)


def _label_file(pictures: list[Path], label_files: list[Path]) -> Path | None:
    if label_files and len(pictures) + len(label_files) > 2:
        listed = ", ".join(map(str, [*pictures, *label_files]))
        raise UserError(f"it is unclear which labels belong to which image among {listed}")
    return label_files[0] if label_files else None


def _example(
    image: Path, label_file: Path | None, settings: yolo_settings.Settings, problems: list[Problem]
) -> Iterator[Example]:
    """The image's example, unless a line of its label file is malformed."""
    objects = _objects(label_file, settings, problems) if label_file else []
    folders = layout.folders_of(image, settings.root)
    if objects is not None:
        yield Example(
            layout.relative_name(image, settings.root),
            layout.domain_of(folders, settings.root.name),
            image,
            boxes=_in_pixels([fractions for _, fractions in objects], image),
            box_labels=tuple(label for label, _ in objects),
            origin=str(label_file or image),
            box_format="center_xywh",
        )


def _is_label_file(file: Path) -> bool:
    return file.suffix.lower() == ".txt" and any(
        _LABEL_LINE.fullmatch(line) for line in parsing.first_lines(file)
    )


def _describes_an_image(file: Path, root: Path) -> bool:
    in_labels = "labels" in map(str.casefold, layout.folders_of(file, root))
    return _is_label_file(file) or (in_labels and not yolo_settings.is_names_file(file))


def _by_key(files: Sequence[Path], root: Path) -> dict[Key, list[Path]]:
    """An image and its label file share a key, whether side by side or in parallel trees."""
    keyed = defaultdict(list)
    for file in files:
        parts = (*layout.without_containers(layout.folders_of(file, root)), file.stem)
        keyed[tuple(map(layout.folded, parts))].append(file)
    return dict(keyed)


def _objects(
    file: Path, settings: yolo_settings.Settings, problems: list[Problem]
) -> list[tuple[str, list[float]]] | None:
    """The class and fractions of each line, or None if any is malformed."""
    lines = parsing.read_lines(file)
    limits.require_box_count(len(lines))
    names = settings.class_names(file.parent)
    # Roboflow writes an outline for what was drawn as one. Elsewhere it could be keypoints.
    outlines = originals.is_from_roboflow(file.name) and not settings.has_keypoints
    objects = []
    for number, line in lines:
        with parsing.reporting(f"{file}, row {number}", problems):
            objects.append(_object(line, names, outlines))
    return objects if len(objects) == len(lines) else None


def _object(line: str, names: dict[int, str] | None, outlines: bool) -> tuple[str, list[float]]:
    # Among spaces a comma is a decimal comma, unless it ends a value.
    values = (
        re.split(r"\s*;\s*|\s*,\s+|\s+", line) if re.search(r"[\s;]", line) else line.split(",")
    )
    is_outline = outlines and len(values) > 5 and len(values) % 2 == 1
    if len(values) != 5 and not is_outline:
        raise UserError(f"{len(values)} values, not the five of: class x y width height")
    class_id, *fractions = map(text_files.parse_number, values)
    if not class_id.is_integer() or class_id < 0:
        raise UserError(f"the class is {values[0]}, not a whole number from 0")
    if names is not None and class_id not in names:
        raise UserError(f"class {class_id:g} is not among the {len(names)} named classes")
    # Boxes may run a little past the image, but not by its whole size.
    if max(map(abs, fractions)) > 2:
        raise UserError("these look like pixels; YOLO's values are fractions of the image's size")
    if is_outline:
        left, top, right, bottom = parsing.around(fractions)
        fractions = [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top]
    return (f"{class_id:.0f}" if names is None else names[int(class_id)]), fractions


def _in_pixels(fractions: list[list[float]], image: Path) -> np.ndarray:
    if not fractions:
        return text_files.box_array([])
    centres, sizes = np.hsplit(np.array(fractions) * (images.upright_size(image) * 2), 2)
    # Files keep about six digits; rounding gives back the pixels that they were made from.
    return text_files.box_array(
        np.hstack([centres - sizes / 2, centres + sizes / 2]).round(2) + 0.0
    )
