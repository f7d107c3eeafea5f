"""Find out which format a user's file, folder or zip is in, and read it.

To add a format, write a file in this folder with two functions, and name them in `FORMATS`:

- `owns(file)` says from a file's name and start whether it is in the format. It never raises.
- `read(given)` gives the `DomainDataset`. A malformed row becomes one of its `problems`.

`hugging_face.py` is a short example whose files describe many images, and `labelme.py` one with
a file for each image. Both rest on `annotation_files.py`, `builder.py` and `parsing.py`.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

from dg_keras.data.dataset import DomainDataset, Problem, is_widespread
from dg_keras.data.io import archives, layout, text_files, walking
from dg_keras.data.readers import (
    coco,
    csv_exports,
    cvat,
    folders,
    hdf5_features,
    hugging_face,
    label_studio,
    labelme,
    lists,
    manifest,
    unread_labels,
    voc,
    yolo,
)
from dg_keras.data.readers.annotation_files import AnnotatedPath
from dg_keras.errors import UserError


@dataclass(frozen=True)
class Format:
    """Another tool's annotation format. Of those in a folder, the lowest `rank` is read."""

    name: str
    owns: Callable[[Path], bool]
    read: Callable[[AnnotatedPath], DomainDataset]
    rank: int = 0


_COCO = Format("COCO JSON", coco.owns, coco.read)
_YOLO = Format("YOLO", yolo.owns, yolo.read)
# In order of rank. Those of rank 1 often lie beside what was converted from them or to them.
FORMATS = [
    _COCO,
    Format("CVAT XML", cvat.owns, cvat.read),
    Format("Pascal VOC", voc.owns, voc.read),
    _YOLO,
    Format("Kaggle's wheat CSV", csv_exports.owns_wheat, csv_exports.read_wheat),
    Format("'path label' lists", lists.owns, lists.read),
    Format("TensorFlow's detection CSV", csv_exports.owns_boxes, csv_exports.read_boxes, rank=1),
    Format("Roboflow's _classes.csv", csv_exports.owns_classes, csv_exports.read_classes, rank=1),
    Format("LabelMe JSON", labelme.owns, labelme.read, rank=1),
    Format("Label Studio JSON", label_studio.owns, label_studio.read, rank=1),
    Format("Hugging Face's metadata", hugging_face.owns, hugging_face.read, rank=1),
]
# A damaged file still goes to a reader, which says what is wrong with it.
_BY_SUFFIX = {".json": _COCO, ".yaml": _YOLO, ".yml": _YOLO}
# Exports that are not read: the patterns that all occur near a file's start, and the advice.
_UNSUPPORTED = {
    (r'"_via_|"(shape|file)_attributes"\s*:|\bregion_shape_attributes\b',): (
        "is from the VGG Image Annotator (VIA). Open it there, and choose "
        'Annotation > "Export Annotations (COCO format)".'
    ),
    (r"\A\s*\[", r'"image(filename)?"\s*:', r'"coordinates"\s*:\s*\{'): (
        "is CreateML's JSON. Export it again from the tool that made it, such as Roboflow or "
        "labelImg, as COCO JSON, Pascal VOC or YOLO."
    ),
    (r"\bannotation_id\b", r"\bannotator\b", r"\blead_time\b"): (
        "is Label Studio's JSON-MIN or CSV. Export the project as JSON, COCO or YOLO."
    ),
}


def read_path(
    path: Path,
    *,
    needs_domain: bool = True,
    fields_in_use: Sequence[str] = (),
    splits_as_domains: bool = False,
) -> DomainDataset:
    """Read a file, a folder or a zip in whichever format it is.

    Args:
        path: an absolute path that exists.
        needs_domain: whether a manifest must have the column `domain`.
        fields_in_use: the fields that give domains or groups, and so hold no classes.
        splits_as_domains: whether folders of `split/class/image` are `domain/class/image`.
    """
    archive = path if archives.is_archive(path) else None
    if archive:
        unpacked = archives.unpacked(archive)
        path = archives.without_wrapper(unpacked)
    if not path.is_dir() and not path.is_file():  # Such as a pipe, which a look would empty.
        raise _unknown_format(path)
    if hdf5_features.recognises(path):
        dataset = hdf5_features.read(path)
    elif recognises(path, needs_domain=needs_domain):
        dataset = _read_annotated(path, fields_in_use)
    elif manifest.recognises(path, needs_domain=needs_domain):
        dataset = manifest.read(path, needs_domain=needs_domain)
    elif path.is_dir():
        dataset = folders.read(path, splits_as_domains=splits_as_domains)
        unread = unread_labels.among_class_folders(walking.all_files(path), dataset.examples)
        dataset = replace(dataset, problems=[*unread, *dataset.problems])
    else:
        raise _unknown_format(path)
    if archive:  # Its own name stands for that of its folder in the cache.
        examples = [
            replace(example, domain=archive.stem) if example.domain == unpacked.name else example
            for example in dataset.examples
        ]
        dataset = replace(dataset, name=archive.stem, examples=examples)
    return replace(dataset, problems=[*dataset.problems, *_empty_files(path)])


def recognises(path: Path, *, needs_domain: bool = True) -> bool:
    """Say whether a path holds one of `FORMATS`, and no manifest that outranks it."""
    if path.is_dir() and manifest.recognises(path):
        return False
    found = _formats_among(_files(path))
    if path.is_dir() and not any(each.rank == 0 for each in found):
        return bool(found) and not manifest.recognises(path, needs_domain=needs_domain)
    return path.suffix.lower() in _BY_SUFFIX or bool(found)


def _files(path: Path) -> list[Path]:
    return walking.all_files(path) if path.is_dir() else [path]


def _formats_among(files: list[Path]) -> dict[Format, Path]:
    """Find the formats of the lowest rank that is present, with a file of each."""
    others = [file for file in files if file.suffix.lower() not in walking.IMAGE_SUFFIXES]
    if len(files) > 1:  # Darknet's settings also lie beside annotations that await converting.
        others = [file for file in others if not yolo.is_darknet_file(file)]
    found: dict[Format, Path] = {}
    for each in [*FORMATS, Format("annotations", _is_unsupported, _refuse, rank=2)]:
        if any(other.rank < each.rank for other in found):
            break
        if file := next(filter(each.owns, others), None):
            found[each] = file
    return found


def _read_annotated(path: Path, fields_in_use: Sequence[str]) -> DomainDataset:
    files = _files(path)
    found = _formats_among(files)

    def read() -> DomainDataset:
        if len(found) > 1:
            listed = " and ".join(f"{each.name} ({file})" for each, file in found.items())
            raise UserError(
                f"{path} holds {listed}. Give the path of one annotation file, "
                "or of the Annotations or labels folder."
            )
        reader = next(iter(found), None) or _BY_SUFFIX[path.suffix.lower()]
        dataset = reader.read(AnnotatedPath(path, files, reader.owns, fields_in_use))
        problems = [*dataset.problems, *layout.nested_domains(dataset.examples)]
        return replace(dataset, problems=problems, whole_groups=True)

    by_folders = None if any(each.rank == 0 for each in found) else _as_class_folders(path)
    if by_folders is None:
        return read()
    first, file = next(iter(found.items()))
    try:
        return _annotations_or_folders(read(), by_folders, first, file)
    except UserError as error:
        problem = Problem("error", str(file), f"{error} {unread_labels.REMEDY}")
        return replace(by_folders, problems=[problem])


def _as_class_folders(path: Path) -> DomainDataset | None:
    """Read a folder as `domain/class/image`, if it is faultlessly so."""
    try:
        dataset = folders.read(path) if path.is_dir() else None
    except UserError:
        return None
    if dataset and not dataset.problems and len(layout.own_folders(dataset.classes)) > 1:
        return dataset
    return None


def _annotations_or_folders(
    annotated: DomainDataset, by_folders: DomainDataset, annotations: Format, file: Path
) -> DomainDataset:
    """Choose between two readings of images that are both annotated and sorted into classes."""
    folder_classes = {example.source: example.label for example in by_folders.examples}
    pairs = [(folder_classes.get(example.source), example.label) for example in annotated.examples]
    is_sound = all(problem.severity != "error" for problem in annotated.problems)
    has_boxes = any(example.boxes is not None for example in annotated.examples)
    agrees = is_sound and not has_boxes and unread_labels.follow_folders(pairs)
    if agrees and annotations.read is hugging_face.read:  # Its labels often number the folders.
        return by_folders
    covers_most = 2 * len(annotated) > len(folder_classes)
    has_other_classes = set(annotated.classes).isdisjoint(by_folders.classes)
    lies_among_images = annotations.read in (labelme.read, hugging_face.read)
    if covers_most and (has_other_classes or by_folders.has_splits or lies_among_images):
        return annotated
    if agrees or (is_sound and not is_widespread(len(annotated), len(folder_classes))):
        message = f"the folders give the classes, so this is not read as {annotations.name}"
        return replace(by_folders, problems=[Problem("warning", str(file), message)])
    message = (
        f"{annotations.name} labels {len(annotated):,} of these {len(folder_classes):,} images, "
        "but the folders give classes too. Give the annotation file as --dataset, or move away the "
        "images that it lacks. If the folders are the classes, move the annotations out of the data"
    )
    return replace(by_folders, problems=[Problem("error", str(file), message), *annotated.problems])


def _advice_for(file: Path) -> str:
    """Say what to export in place of an unsupported file. Any other gives ""."""
    if file.suffix.lower() in (".json", ".csv", ".tsv"):
        start = text_files.peek_text(file)
        for patterns, advice in _UNSUPPORTED.items():
            if all(re.search(pattern, start) for pattern in patterns):
                return advice
    return ""


def _is_unsupported(file: Path) -> bool:
    return bool(_advice_for(file))


def _refuse(given: AnnotatedPath) -> NoReturn:
    file = next(filter(given.owns, given.files))
    raise UserError(f"{file} {_advice_for(file)}")


def _unknown_format(path: Path) -> UserError:
    return UserError(
        f"{path} is in none of the known formats: a manifest, domain/class/image folders, "
        f"{', '.join(each.name for each in FORMATS)} or MLDG's HDF5 features."
    )


def _empty_files(path: Path) -> list[Problem]:
    """Warn of the empty files that a failed export leaves, which no reader claims."""
    return [
        Problem("warning", str(file), "is empty, so the folder was read without it")
        for file in (walking.files_in(path) if path.is_dir() else [])
        if file.suffix.lower() in (".csv", ".data", ".json", ".xml", ".yaml")
        and not file.stat().st_size
    ]
