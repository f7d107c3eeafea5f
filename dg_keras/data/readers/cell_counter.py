"""ImageJ's Cell Counter: an XML file per image, with the markers of each type.

A type's name is its class, and `Type 1` where the file has none. The image is the one that the file
is named after, with or without `CellCounter_`, or else the one that it names. A file without
markers is an empty image, and an image without a file is left out. Folders give the domain and the
split.
"""

import re
from pathlib import Path
from xml.etree.ElementTree import Element

from dg_keras.data.dataset import DomainDataset, Example, Problem
from dg_keras.data.io import images, layout, limits, text_files
from dg_keras.data.readers import parsing
from dg_keras.data.readers.annotation_files import AnnotatedPath, DatasetBuilder, ImagePairing
from dg_keras.data.readers.parsing import LabelledPoint

_ROOT_TAG = re.compile(r"<CellCounter_Marker_File[\s>]", re.I)
_WINDOW = "Counter Window - "  # The start of the title of the copy that the markers are put on.


def owns(file: Path) -> bool:
    return file.suffix.lower() == ".xml" and bool(_ROOT_TAG.search(text_files.peek_text(file)))


def read(given: AnnotatedPath) -> DomainDataset:
    pairing, builder = ImagePairing(AnnotatedPath(given.root, owns, ())), DatasetBuilder()
    for file in filter(owns, given.files):
        with parsing.reporting(str(file), builder.problems):
            _read_file(file, given.root, pairing, builder)
    if given.path.is_dir():
        message = "an image without a Cell Counter file is left out"
        builder.problems += parsing.counted_warnings(pairing.unclaimed(), message)
    return builder.build(given.root.name)


def _read_file(file: Path, root: Path, pairing: ImagePairing, builder: DatasetBuilder) -> None:
    document = parsing.load_xml(file, limits.MAX_ANNOTATION_BYTES)
    stated = document.findtext(".//image_filename", "").strip().removeprefix(_WINDOW)
    image = pairing.claim(file, stated, stem=file.stem.removeprefix("CellCounter_"))
    markers = [
        (kind, marker) for kind in document.iter("marker_type") for marker in kind.iter("marker")
    ]
    numbered = parsing.numbered(f"{file}, marker", markers)
    points = parsing.parse_all(_labelled_point, numbered, builder.problems)
    if len(slices := {marker.findtext("markerz", "").strip() for _, marker in markers}) > 1:
        message = f"its markers lie on {len(slices)} slices, and are all read as of one picture"
        builder.problems.append(Problem("warning", str(file), message))
    name, turn = layout.relative_name(image, root), images.point_turner(image)
    folders = name.split("/")[:-1]
    domain, split = layout.domain_of(folders, root.name), layout.split_of(folders)
    example = Example(name, domain, image, split=split, origin=str(file))
    builder.add(example, [], points=[(label, turn(place)) for label, place in points])


def _labelled_point(of_kind: tuple[Element, Element]) -> LabelledPoint:
    kind, marker = of_kind
    label = kind.findtext("name", "").strip() or f"Type {kind.findtext('type', '').strip()}"
    tags = ("MarkerX", "MarkerY")
    return label, [parsing.number_of(marker.findtext(tag.lower()), f"<{tag}>") for tag in tags]
