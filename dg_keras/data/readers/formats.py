"""Find out which format a user's file, folder or zip is in, and read it.

To add a format, write a file in this folder with two functions. Name them in `FORMATS`, or in
`MINOR_FORMATS` if its files often lie beside another format's:

- `owns(file)` says from a file's name and start whether it is in the format. It never raises.
- `read(given)` turns an `AnnotatedPath` into a `DomainDataset`, whose `problems` hold malformed
  rows. If each file describes many images, write `read_file(file, builder)` instead, for `_each`.

`labelme.py` is a short example with `read`, and `dotdotgoose.py` one with `read_file`.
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
    camtrap,
    cell_counter,
    coco,
    cvat,
    dotdotgoose,
    folders,
    gis,
    hdf5_features,
    label_studio,
    labelme,
    layers,
    lists,
    manifest,
    megadetector,
    table_kinds,
    tables,
    voc,
    yolo,
)
from dg_keras.data.readers.annotation_files import AnnotatedPath, ReadFile, read_each
from dg_keras.data.readers.columns import ColumnsAbsentError, Named
from dg_keras.errors import UserError, unknown


class Format(NamedTuple):
    name: str
    owns: Callable[[Path], object]
    read: Callable[[AnnotatedPath], DomainDataset]


def _each(read_file: ReadFile, *, may_overlap: bool = False) -> partial[DomainDataset]:
    return partial(read_each, read_file, may_overlap)


_COCO = Format("COCO JSON", coco.owns, _each(coco.read_file, may_overlap=True))
_YOLO = Format("YOLO", yolo.owns, yolo.read)
_TABLE = Format("a table of labels", table_kinds.is_table, tables.read)
_METADATA = Format("Hugging Face's metadata", table_kinds.owns_metadata, _TABLE.read)
FORMATS = [
    _COCO,
    Format("CVAT XML", cvat.owns, _each(cvat.read_file, may_overlap=True)),
    Format("Pascal VOC", voc.owns, voc.read),
    _YOLO,
    Format("Kaggle's wheat CSV", table_kinds.owns_wheat, tables.read_wheat),
    Format("'path label' lists", lists.owns, lists.read),
]
# These often lie beside what was converted from them or to them, and yield to the above.
MINOR_FORMATS = [
    Format("TensorFlow's detection CSV", table_kinds.owns_boxes, _TABLE.read),
    Format("a CSV of points", table_kinds.owns_points, _TABLE.read),
    Format("Roboflow's _classes.csv", table_kinds.owns_classes, _TABLE.read),
    Format("LabelMe JSON", labelme.owns, labelme.read),
    Format("Label Studio JSON", label_studio.owns, _each(label_studio.read_file)),
    Format("MegaDetector's results", megadetector.owns, _each(megadetector.read_file)),
    _METADATA,
]
_GIS = Format("a GIS layer", gis.owns_points, gis.read)
_CAMTRAP = Format("Camtrap DP or Wildlife Insights", camtrap.owns, camtrap.read)
_DOTDOTGOOSE = Format("DotDotGoose's .pnt", dotdotgoose.owns, _each(dotdotgoose.read_file))
# Counting tools' own files, which yield to all others.
POINT_FORMATS = [
    Format("ImageJ's Cell Counter XML", cell_counter.owns, cell_counter.read),
    _DOTDOTGOOSE,
    _GIS,
]
_UNKNOWN = (
    "in none of the known formats: a table of labels, a folder for each class, Camtrap DP, "
    f"{', '.join(each.name for each in FORMATS + MINOR_FORMATS + POINT_FORMATS)} "
    "or MLDG's HDF5 features."
)
# A damaged file still goes to a reader, which says what is wrong with it.
_BY_SUFFIX = {".json": _COCO, ".yaml": _YOLO, ".yml": _YOLO, ".pnt": _DOTDOTGOOSE}
_BY_SUFFIX |= dict.fromkeys(layers.SUFFIXES, _GIS)
_EXPORT_SUFFIXES = (".csv", ".data", ".json", ".xml", ".yaml")
# Exports that are not read: the patterns that all occur near a file's start, and the advice.
_UNSUPPORTED = {
    (r'"_via_|"(shape|file)_attributes"\s*:',): (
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
    side_table: Path | None = None,
    columns: Named | None = None,
    splits_as_domains: bool = False,
) -> DomainDataset:
    """Read a file, a folder or a zip in whichever format it is.

    Args:
        path: an absolute path that exists.
        needs_domain: whether a manifest must have the column `domain`.
        fields_in_use: the fields that give domains or groups, and so hold no classes.
        side_table: a table that describes the images, and so does not label them.
        columns: those that the user names, of a table or a GIS layer.
        splits_as_domains: whether folders of `split/class/image` are `domain/class/image`.
    """
    archive = path if archives.is_archive(path) and not gis.is_layer(path) else None
    if archive:
        unpacked = archives.unpacked(archive)
        path = archives.without_wrapper(unpacked)
    if not path.is_dir() and not path.is_file():  # Such as a pipe, which a look would empty.
        raise UserError(f"{path} is {_UNKNOWN}")
    given = AnnotatedPath(path, _TABLE.owns, fields_in_use, columns=columns or {})
    if columns:
        dataset = _read_by_columns(given)
    elif hdf5_features.recognises(path):
        dataset = hdf5_features.read(path)
    elif found := recognises(path, needs_domain=needs_domain):
        dataset = _read_annotated(given, found)
    elif manifest.recognises(path, needs_domain=needs_domain):
        dataset = manifest.read(path, needs_domain=needs_domain)
    elif path.is_dir():
        dataset = _read_folder(given, side_table, splits_as_domains)
    elif table_kinds.is_table(path):
        dataset = _read_as(_TABLE, given)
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
    if path.is_dir() and manifest.recognises(path):
        return {}
    files = walking.all_files(path) if path.is_dir() else [path]
    others = [file for file in files if file.suffix.lower() not in walking.IMAGE_SUFFIXES]
    if len(files) > 1:  # Darknet's settings also lie beside annotations that await converting.
        others = [file for file in others if not yolo.is_darknet_file(file)]
    unsupported = [Format("annotations", _advice_for, _refuse)]
    for rank in (FORMATS, [_CAMTRAP], MINOR_FORMATS, POINT_FORMATS, unsupported):
        firsts = {each: next(filter(each.owns, others), None) for each in rank}
        if found := {each: file for each, file in firsts.items() if file}:
            return found
        if path.is_dir() and manifest.recognises(path, needs_domain=needs_domain):
            return {}
    if path.is_dir():
        return {}
    promised = _GIS if gis.is_layer(path) else _BY_SUFFIX.get(path.suffix.lower())
    return {promised: path} if promised else {}


def _read_as(kind: Format, given: AnnotatedPath, files: Sequence[Path] = ()) -> DomainDataset:
    """Read the `files`, or else all that are in a format."""
    dataset = kind.read(replace(given, owns=set(files).__contains__ if files else kind.owns))
    problems = [*dataset.problems, *layout.nested_domains(dataset.examples)]
    return replace(dataset, problems=problems, whole_groups=True)


def _read_by_columns(given: AnnotatedPath) -> DomainDataset:
    """Read the package, the tables or the layers whose columns the user names."""
    path, named = given.path, given.columns
    if any(map(camtrap.owns, given.files)):
        return _read_as(_CAMTRAP, given)
    if path.is_dir():
        if found := table_kinds.among(given.files, named):
            return _read_as(_TABLE, given, found)
        if gis.among(given.files):
            return _read_as(_GIS, given)
    elif gis.is_layer(path) and "image" not in named:
        return _read_as(_GIS, given)
    elif table_kinds.is_table(path):
        if not (absent := table_kinds.absent_from(path, named)):
            return _read_as(_TABLE, given)
        if header := table_kinds.header_of(path, named):
            raise ColumnsAbsentError(f"{path}: {unknown('column', absent[0], header)}")
    names = ", ".join(map(repr, filter(None, named.values())))
    raise ColumnsAbsentError(
        f"--columns names {names or 'no column'}, but {path} holds no table or GIS layer that has "
        "such columns and labels its images."
    )


def _read_folder(
    given: AnnotatedPath, side_table: Path | None, splits_as_domains: bool
) -> DomainDataset:
    """Read a folder for each class, or else the tables or layers that lie among the images."""
    found = table_kinds.among(given.files, {})
    own, layered = [file for file in found if file != side_table], gis.among(given.files)

    def by_files() -> DomainDataset:
        if len(found) == 1 and text_files.has_columns(found[0], ["image_name", "BoxesString"]):
            return manifest.read(found[0])
        return _read_as(_TABLE, given, own or found) if found else _read_as(_GIS, given)

    try:
        by_folders = folders.read(
            given.path, splits_as_domains=splits_as_domains, classes_alone=True
        )
    except UserError:
        if found or layered:
            return by_files()
        raise
    is_flat = not by_folders.has_splits and by_folders.domains == [given.path.name]
    is_faulty = any(problem.severity == "error" for problem in by_folders.problems)
    if (is_faulty and found) or ((is_faulty or is_flat) and layered and not own):
        return by_files()
    unread = list(folders.unread_labels(given.files, by_folders.examples))
    if own:
        # Under domains or splits, the folders may as well be the classes as a table's column.
        yields = is_flat or bool(by_folders.problems)
        try:
            by_table = by_files()
        except UserError:
            if yields:
                raise
        else:
            classes = {example.source: example.label for example in by_folders.examples}
            pairs = [(classes[e.source], e.label) for e in by_table.examples if e.source in classes]
            has_marks = by_table.task == "detection"
            if yields and (has_marks or not folders.follow_folders(pairs)):
                return by_table
            if not (unread or has_marks or folders.follow_folders(pairs)):
                message = f"it gives other classes than the folders do. {folders.REMEDY}"
                unread = [Problem("error", str(own[0]), message)]
    return replace(by_folders, problems=[*unread, *by_folders.problems])


def _read_annotated(given: AnnotatedPath, found: dict[Format, Path]) -> DomainDataset:
    path, (first, file) = given.path, next(iter(found.items()))

    def read() -> DomainDataset:
        if len(found) > 1:
            listed = " and ".join(f"{each.name} ({file})" for each, file in found.items())
            raise UserError(
                f"{path} holds {listed}. Give the path of one annotation file, "
                "or of the folder that holds only one format's files."
            )
        return _read_as(first, given)

    by_folders = None
    if first not in (*FORMATS, _CAMTRAP) and path.is_dir():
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
    if agrees and annotations is _METADATA:  # Its labels often number the folders.
        return by_folders
    covers_most = 2 * len(annotated) > len(folder_classes)
    has_other_classes = set(annotated.classes).isdisjoint(by_folders.classes)
    lies_among_images = annotations.owns in (labelme.owns, _METADATA.owns)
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
