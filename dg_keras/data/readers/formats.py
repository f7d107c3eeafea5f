"""Find out which format a user's file, folder or zip is in, and read it.

To add a format, write a file in this folder with two functions. Name them in `FORMATS`, or in
`MINOR_FORMATS` if its files often lie beside another format's:

- `owns(file)` says from a file's name and start whether it is in the format. It never raises.
- `read(given)` turns an `AnnotatedPath` into a `DomainDataset`, whose `problems` hold malformed
  rows. If each file describes many images, write `read_file(file, builder)` instead, for `_each`.

`labelme.py` is a short example with `read`, and `hugging_face.py` one with `read_file`.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, NoReturn

from dg_keras.data.dataset import DomainDataset, Problem, is_widespread
from dg_keras.data.io import archives, layout, text_files, walking
from dg_keras.data.readers import (
    cell_counter,
    coco,
    cvat,
    dotdotgoose,
    folders,
    gis_points,
    hdf5_features,
    hugging_face,
    label_studio,
    labelme,
    lists,
    megadetector,
    tables,
    voc,
    yolo,
)
from dg_keras.data.readers.annotation_files import AnnotatedPath, ReadFile, read_each
from dg_keras.errors import UserError


class Format(NamedTuple):
    name: str
    owns: Callable[[Path], object]
    read: Callable[[AnnotatedPath], DomainDataset]


def _each(read_file: ReadFile, *, may_overlap: bool = False) -> partial[DomainDataset]:
    return partial(read_each, read_file, may_overlap)


_COCO = Format("COCO JSON", coco.owns, _each(coco.read_file, may_overlap=True))
_YOLO = Format("YOLO", yolo.owns, yolo.read)
FORMATS = [
    _COCO,
    Format("CVAT XML", cvat.owns, _each(cvat.read_file, may_overlap=True)),
    Format("Pascal VOC", voc.owns, voc.read),
    _YOLO,
    Format("Kaggle's wheat CSV", tables.owns_wheat, tables.read_wheat),
    Format("'path label' lists", lists.owns, lists.read),
]
# These often lie beside what was converted from them or to them, and yield to the above.
MINOR_FORMATS = [
    Format("TensorFlow's detection CSV", tables.owns_boxes, _each(tables.read_boxes)),
    Format("a CSV of points", tables.owns_points, _each(tables.read_points)),
    Format("Roboflow's _classes.csv", tables.owns_classes, _each(tables.read_classes)),
    Format("LabelMe JSON", labelme.owns, labelme.read),
    Format("Label Studio JSON", label_studio.owns, _each(label_studio.read_file)),
    Format("MegaDetector's results", megadetector.owns, _each(megadetector.read_file)),
    Format("Hugging Face's metadata", hugging_face.owns, _each(hugging_face.read_file)),
]
_GIS = Format("a GIS layer of points", gis_points.owns, gis_points.read)
_DOTDOTGOOSE = Format("DotDotGoose's .pnt", dotdotgoose.owns, _each(dotdotgoose.read_file))
# Counting tools' own files, which yield to all others.
POINT_FORMATS = [
    Format("ImageJ's Cell Counter XML", cell_counter.owns, cell_counter.read),
    _DOTDOTGOOSE,
    _GIS,
]
_UNKNOWN = (
    "in none of the known formats: a manifest, a folder for each class, "
    f"{', '.join(each.name for each in FORMATS + MINOR_FORMATS + POINT_FORMATS)} "
    "or MLDG's HDF5 features."
)
# A damaged file still goes to a reader, which says what is wrong with it.
_BY_SUFFIX = {".json": _COCO, ".yaml": _YOLO, ".yml": _YOLO, ".pnt": _DOTDOTGOOSE}
_BY_SUFFIX |= dict.fromkeys(gis_points.SUFFIXES, _GIS)
_EXPORT_SUFFIXES = (".csv", ".data", ".json", ".xml", ".yaml")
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
        raise UserError(f"{path} is {_UNKNOWN}")
    if hdf5_features.recognises(path):
        dataset = hdf5_features.read(path)
    elif found := recognises(path, needs_domain=needs_domain):
        dataset = _read_annotated(path, found, fields_in_use)
    elif tables.recognises(path, needs_domain=needs_domain):
        dataset = tables.read(path, needs_domain=needs_domain)
    elif path.is_dir():
        dataset = folders.read(path, splits_as_domains=splits_as_domains, classes_alone=True)
        unread = folders.unread_labels(walking.all_files(path), dataset.examples)
        dataset = replace(dataset, problems=[*unread, *dataset.problems])
    else:
        raise UserError(f"{path} is {_UNKNOWN}")
    if archive:  # Its own name stands for that of its folder in the cache.
        examples = [
            replace(example, domain=archive.stem) if example.domain == unpacked.name else example
            for example in dataset.examples
        ]
        dataset = replace(dataset, name=archive.stem, examples=examples)
    # A failed export leaves empty files, which no reader claims.
    empty = [
        Problem("warning", str(file), "is empty, so the folder was read without it")
        for file in (walking.files_in(path) if path.is_dir() else [])
        if file.suffix.lower() in _EXPORT_SUFFIXES and not file.stat().st_size
    ]
    return replace(dataset, problems=[*dataset.problems, *empty])


def recognises(path: Path, *, needs_domain: bool = True) -> dict[Format, Path]:
    """Find a path's formats, with a file of each. A manifest beside them may outrank them."""
    if path.is_dir() and tables.recognises(path):
        return {}
    files = walking.all_files(path) if path.is_dir() else [path]
    others = [file for file in files if file.suffix.lower() not in walking.IMAGE_SUFFIXES]
    if len(files) > 1:  # Darknet's settings also lie beside annotations that await converting.
        others = [file for file in others if not yolo.is_darknet_file(file)]
    unsupported = [Format("annotations", _advice_for, _refuse)]
    for rank in (FORMATS, MINOR_FORMATS, POINT_FORMATS, unsupported):
        firsts = {each: next(filter(each.owns, others), None) for each in rank}
        if found := {each: file for each, file in firsts.items() if file}:
            return found
        if path.is_dir() and tables.recognises(path, needs_domain=needs_domain):
            return {}
    if path.is_dir():
        return {}
    promised = _GIS if gis_points.holds_points(path) else _BY_SUFFIX.get(path.suffix.lower())
    return {promised: path} if promised else {}


def _read_annotated(path: Path, found: dict[Format, Path], in_use: Sequence[str]) -> DomainDataset:
    first, file = next(iter(found.items()))

    def read() -> DomainDataset:
        if len(found) > 1:
            listed = " and ".join(f"{each.name} ({file})" for each, file in found.items())
            raise UserError(
                f"{path} holds {listed}. Give the path of one annotation file, "
                "or of the folder that holds only one format's files."
            )
        dataset = first.read(AnnotatedPath(path, first.owns, in_use))
        problems = [*dataset.problems, *layout.nested_domains(dataset.examples)]
        return replace(dataset, problems=problems, whole_groups=True)

    by_folders = None
    if first not in FORMATS and path.is_dir():
        with suppress(UserError):
            by_folders = folders.read(path)
    if not by_folders or by_folders.problems or len(layout.own_folders(by_folders.classes)) < 2:
        return read()
    try:
        return _annotations_or_folders(read(), by_folders, first, file)
    except UserError as error:
        problem = Problem("error", str(file), f"{error} {folders.REMEDY}")
        return replace(by_folders, problems=[problem])


def _annotations_or_folders(
    annotated: DomainDataset, by_folders: DomainDataset, annotations: Format, file: Path
) -> DomainDataset:
    """Choose between two readings of images that are both annotated and sorted into classes."""
    folder_classes = {example.source: example.label for example in by_folders.examples}
    pairs = [(folder_classes.get(example.source), example.label) for example in annotated.examples]
    is_sound = all(problem.severity != "error" for problem in annotated.problems)
    has_boxes = any(example.marks is not None for example in annotated.examples)
    agrees = is_sound and not has_boxes and folders.follow_folders(pairs)
    if agrees and annotations.owns is hugging_face.owns:  # Its labels often number the folders.
        return by_folders
    covers_most = 2 * len(annotated) > len(folder_classes)
    has_other_classes = set(annotated.classes).isdisjoint(by_folders.classes)
    lies_among_images = annotations.owns in (labelme.owns, hugging_face.owns)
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


def _refuse(given: AnnotatedPath) -> NoReturn:
    file = next(filter(given.owns, given.files))
    raise UserError(f"{file} {_advice_for(file)}")
