"""Other tools' annotation formats: which of them a file or a folder holds."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import ModuleType

from dg_keras.data.dataset import DomainDataset, Problem, is_widespread
from dg_keras.data.io import layout, walking
from dg_keras.data.io.layout import nested_domains
from dg_keras.data.readers import (
    box_csv,
    coco,
    cvat,
    folders,
    hugging_face,
    kaggle_wheat,
    label_studio,
    label_studio_json,
    labelme,
    lists,
    manifest,
    other_exports,
    roboflow_classes,
    unread_labels,
    voc,
    yolo,
    yolo_settings,
)
from dg_keras.errors import UserError

# Each has `owns(file)`, a look at a file's start, and `read(path, files under it)`.
FORMATS: dict[str, ModuleType] = {
    "COCO JSON": coco,
    "CVAT XML": cvat,
    "Pascal VOC": voc,
    "YOLO": yolo,
    "Kaggle's wheat CSV": kaggle_wheat,
    "'path label' lists": lists,
    "TensorFlow's detection CSV": box_csv,
    "Roboflow's _classes.csv": roboflow_classes,
    "LabelMe JSON": labelme,
    "Label Studio JSON": label_studio_json,
    "Hugging Face's metadata": hugging_face,
}
# The others often lie beside what was converted from them or to them, and give way to it.
_FOREMOST = (coco, cvat, voc, yolo, kaggle_wheat, lists)
# A damaged file still goes to its reader, which says what is wrong with it.
_BY_SUFFIX = {".json": coco, ".yaml": yolo, ".yml": yolo}

Found = dict[str, tuple[ModuleType, Path]]


def recognises(path: Path, *, needs_domain: bool = True) -> bool:
    """`needs_domain` is as a manifest's, which outranks these formats."""
    if path.is_dir() and manifest.recognises(path):
        return False
    found = _found(_files(path))
    if path.is_dir() and not _is_foremost(found):
        return bool(found) and not manifest.recognises(path, needs_domain=needs_domain)
    return path.suffix.lower() in _BY_SUFFIX or bool(found)


def read(path: Path, taken: Sequence[str] = ()) -> DomainDataset:
    """`taken` are the fields that give domains or groups."""
    files = _files(path)
    found = _found(files)
    sorted_into_classes = None if _is_foremost(found) else _as_class_folders(path)
    if sorted_into_classes is None:
        return _read(path, files, found, taken)
    name, (reader, file) = next(iter(found.items()))
    try:
        dataset = _read(path, files, found, taken)
    except UserError as error:
        problem = Problem("error", str(file), f"{error} {unread_labels.REMEDY}")
        return replace(sorted_into_classes, problems=[problem])
    by_folder = {example.source: example.label for example in sorted_into_classes.examples}
    pairs = [(by_folder.get(example.source), example.label) for example in dataset.examples]
    is_sound = all(problem.severity != "error" for problem in dataset.problems)
    has_boxes = any(example.boxes is not None for example in dataset.examples)
    agrees = is_sound and not has_boxes and unread_labels.follow_folders(pairs)
    if agrees and reader is hugging_face:  # Its labels are often the folders' numbers.
        return sorted_into_classes
    has_other_classes = set(dataset.classes).isdisjoint(sorted_into_classes.classes)
    if 2 * len(dataset) > len(by_folder) and (
        has_other_classes or sorted_into_classes.has_splits or reader in (labelme, hugging_face)
    ):
        return dataset
    if agrees or (is_sound and not is_widespread(len(dataset), len(by_folder))):
        message = f"the folders give the classes, so this is not read as {name}"
        return replace(sorted_into_classes, problems=[Problem("warning", str(file), message)])
    message = (
        f"{name} labels {len(dataset):,} of these {len(by_folder):,} images, but the folders give "
        "classes too. Give the annotation file as --dataset, or move away the images that it "
        "lacks. If the folders are the classes, move the annotations out of the data"
    )
    problems = [Problem("error", str(file), message), *dataset.problems]
    return replace(sorted_into_classes, problems=problems)


def is_part(file: Path) -> bool:
    """Whether a file holds annotations, or the classes or splits that go with them."""
    companion = yolo_settings.is_names_file(file) or label_studio.is_notes_file(file)
    return companion or voc.is_split_list(file) or bool(_found([file]))


def _read(path: Path, files: list[Path], found: Found, taken: Sequence[str]) -> DomainDataset:
    if len(found) > 1:
        listed = " and ".join(f"{name} ({file})" for name, (_, file) in found.items())
        raise UserError(
            f"{path} holds {listed}. Give the path of one annotation file, "
            "or of the Annotations or labels folder."
        )
    reader = next(iter(found.values()))[0] if found else _BY_SUFFIX[path.suffix.lower()]
    dataset = box_csv.read(path, files, taken) if reader is box_csv else reader.read(path, files)
    problems = [*dataset.problems, *nested_domains(dataset.examples)]
    return replace(dataset, problems=problems, whole_groups=True)


def _as_class_folders(path: Path) -> DomainDataset | None:
    if path.is_dir():
        with suppress(UserError):
            dataset = folders.read(path)
            if not dataset.problems and len(layout.own_folders(dataset.classes)) > 1:
                return dataset
    return None


def _files(path: Path) -> list[Path]:
    return walking.all_files(path) if path.is_dir() else [path]


def _is_foremost(found: Found) -> bool:
    return any(reader in _FOREMOST for reader, _ in found.values())


def _found(files: list[Path]) -> Found:
    """A file of each format that is present, and that no other outranks."""
    others = [file for file in files if file.suffix.lower() not in walking.IMAGE_SUFFIXES]
    if len(files) > 1:  # Darknet's settings also lie beside annotations that await converting.
        others = [file for file in others if not yolo_settings.is_darknet_file(file)]
    foremost = {name: reader for name, reader in FORMATS.items() if reader in _FOREMOST}
    rest = {name: reader for name, reader in FORMATS.items() if name not in foremost}
    for rank in (foremost, rest, {"annotations": other_exports}):
        first = {name: next(filter(reader.owns, others), None) for name, reader in rank.items()}
        if found := {name: (rank[name], file) for name, file in first.items() if file}:
            return found
    return {}
