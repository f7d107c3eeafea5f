"""Objects that were dotted or outlined in a GIS, over GeoTIFFs. `layers.py` has the formats.

A layer marks the GeoTIFF of its own name, or else each one that holds some of its objects, in or
below its folder. Every object in such an image needs its mark. An outline gives the upright box
around its part in each image. The classes are found as a table's are, and the properties on which
an image's objects agree are its fields. Folders give the domain and the split.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from dg_keras.data.dataset import RUN_BEGUN, DomainDataset, Problem, is_widespread
from dg_keras.data.domains.side_table import columns_named
from dg_keras.data.io import layout, walking
from dg_keras.data.io.georeferencing import Ground, unnamed_crs
from dg_keras.data.readers import columns, confidences, layers, parsing, table_kinds
from dg_keras.data.readers.annotation_files import AnnotatedPath, AnnotationFile, DatasetBuilder
from dg_keras.errors import UserError, counted, unknown

_AN_AREA = re.compile(
    r"(?<![a-z])(plot|aoi|roi|area|boundary|border|extent|footprint|grid|tile)s?(?![a-z])", re.I
)
_SLIVER = 0.1  # Of an outline that an image's edge cuts, a smaller share is no object there.


def owns_points(file: Path) -> bool:
    """Recognise a layer of points that has a TIFF to lie over."""
    is_certain = file.suffix.lower() in (".json", ".geojson", ".shp", ".gpkg")
    return is_certain and "Point" in layers.kinds_in(file) and bool(_tiffs_in(file.parent))


def is_layer(file: Path) -> bool:
    """Recognise any layer, also as QGIS saves one in a table: with WKT, and with no images."""
    if table_kinds.is_table(file) and layers.wkt_column(file):
        images = columns.images_among(table_kinds.header_of(file, {}), {})
        return set(images) <= set(columns.VAGUE_IMAGES) and bool(_tiffs_in(file.parent))
    return bool(layers.kinds_in(file))


def among(files: Sequence[Path]) -> list[Path]:
    """Find a folder's layers of objects. One with a name such as `plots` outlines an area."""
    stems = {layout.folded(file.stem) for file in files if _is_tiff(file)}

    def is_area(file: Path) -> bool:
        is_named_so = _AN_AREA.search(file.stem) and layout.folded(file.stem) not in stems
        return bool(is_named_so) and layers.kinds_in(file) != {"Point"}

    return [file for file in files if is_layer(file) and not is_area(file)] if stems else []


def read(given: AnnotatedPath) -> DomainDataset:
    builder, marked_by = DatasetBuilder(), dict[Path, Path]()
    paths = among(given.files) or list(filter(given.owns, given.files))
    for path in paths if given.path.is_dir() else [given.path]:
        before = len(builder.examples)
        _read_file(AnnotationFile(path, given, "", None, per_domain=False), builder)
        for image in (example.file for example in builder.examples[before:]):
            if image and (other := marked_by.setdefault(image, path)) != path:
                raise UserError(
                    f"Both {other} and {path} have objects in {image.name}. Give the path of one "
                    "or, if each has some of the objects, merge them into one layer."
                )
    return builder.build(given.root.name if given.path.is_dir() else given.path.stem)


def _read_file(file: AnnotationFile, builder: DatasetBuilder) -> None:
    name = file.given.columns.get("layer", "")
    layer = layers.read(file.path, ("Point", "Polygon"), lambda x: not _AN_AREA.search(x), name)
    import shapely  # By now it is known to be there.

    shapes, properties = _objects(file.path, layer)
    keys = {key for own in properties for key in own}
    if cut := confidences.cut_of(file, builder, keys, lambda k: (p.get(k, "") for p in properties)):
        kept = [cut.keeps(own.get(cut.column, "")) for own in properties]
        shapes, properties = shapes[kept], list(compress(properties, kept))
    grounds, labels = _grounds_under(file), _labels(file, properties, builder.problems)
    places, is_point = shapely.get_coordinates(shapes), shapely.get_dimensions(shapes) == 0
    image_keys = columns.present(columns.IMAGES, keys)
    stems = {layout.image_id(image.name) for image in grounds}
    drawn_on = np.array([_image_named(own, image_keys, stems) for own in properties], str)
    uses, unmarked = np.zeros(len(shapes), int), []
    trained, scored = np.zeros((2, len(shapes)), bool)
    for image, ground in grounds.items():
        pixels = ground.in_pixels(places, layer.crs or unnamed_crs(places, ground.crs)).round(2)
        moved = shapely.set_coordinates(shapes.copy(), np.nan_to_num(pixels, nan=-1))
        moved[~np.isin(drawn_on, ["", layout.image_id(image.name)])] = None
        rows, boxes, centred = _shown_in(moved, ground.size)
        uses[centred] += 1
        if not len(rows) and len(shapes):
            unmarked.append(image)
            continue
        fields = parsing.agreed_fields(pair for at in rows for pair in properties[at].items())
        own_name = layout.relative_name(image, file.given.root)
        example = file.example(own_name, image, f"{file.path}, {image.name}", fields)
        if example.split:
            (trained if example.split == "train" else scored)[centred] = True
        marks = list(zip(rows, boxes, strict=True))
        with parsing.reporting(example.origin, builder.problems):
            builder.add(
                replace(example, group=fields.get("group")),
                [(labels[at], box) for at, box in marks if not is_point[at]],
                points=[(labels[at], box[:2]) for at, box in marks if is_point[at]]
                if is_point.any()
                else None,
            )
    if len(shapes) and len(unmarked) == len(grounds):
        raise UserError(
            f"No object of {file.path} lies in a GeoTIFF beside it. The first is at "
            f"{places[0, 0]:.10g}, {places[0, 1]:.10g} in {layer.crs or 'no stated CRS'!s:.60}. "
            "See that the layer has its true CRS."
        )
    builder.problems += _faults_of_place(file.path, uses, "point" if is_point.all() else "object")
    if shared := int((trained & scored).sum()):
        message = (
            f"GeoTIFFs that train overlap others that are scored, and share "
            f"{counted(shared, 'object')}. Put those that overlap in one split"
        )
        builder.problems.append(Problem("error", str(file.path), message, unless=RUN_BEGUN))
    builder.problems += parsing.counted_warnings(unmarked, "a GeoTIFF without a mark is left out")


def _shown_in(shapes: np.ndarray, size: tuple[int, int]) -> tuple[np.ndarray, list, np.ndarray]:
    """Find the shapes that an image shows, their boxes in it, and those whose middle it holds."""
    import shapely

    frame = shapely.box(0, 0, *size)
    rows = np.flatnonzero(shapely.intersects(shapely.envelope(shapes), frame))
    whole = shapely.make_valid(shapes[rows])
    parts = shapely.intersection(whole, frame)
    middles = shapely.bounds(whole).reshape(-1, 2, 2).mean(axis=1)
    is_centred = ((middles >= 0) & (middles < size)).all(axis=1)
    shows = is_centred | (shapely.area(parts) > _SLIVER * shapely.area(whole))
    shows &= ~shapely.is_empty(parts)
    return rows[shows], shapely.bounds(parts[shows]).round(2).tolist(), rows[is_centred]


def _objects(path: Path, layer: layers.GisLayer) -> tuple[np.ndarray, list[dict[str, str]]]:
    """Give each object's point or outline, and its properties."""
    import shapely

    shapes, properties = [], []
    for origin, feature in parsing.numbered(f"{path}, feature", layer.features):
        if not (geometry := feature.get("geometry")):  # A row that was never placed.
            continue
        try:
            shape = shapely.force_2d(shapely.geometry.shape(geometry))
            if not np.isfinite(shapely.get_coordinates(shape)).all():
                raise ValueError
        except (ValueError, TypeError, LookupError, AttributeError, shapely.errors.ShapelyError):
            raise UserError(f"{origin}: its coordinates are malformed.") from None
        if shapely.get_dimensions(shape) == 1:
            raise UserError(f"{origin} is a line, and only points and polygons are read.")
        own: Any = shapely.get_parts(shape) if shape.geom_type == "MultiPoint" else [shape]
        own = [part for part in own if not part.is_empty]
        described = feature.get("properties")
        fields = parsing.json_fields(described if isinstance(described, dict) else {})
        shapes += own
        properties += [fields] * len(own)
    return np.array(shapes, object), properties


def _image_named(own: dict[str, str], keys: Sequence[str], stems: set[str]) -> str:
    """Give the image that an object says it was drawn on, as DeepForest's do, or ""."""
    cells = (own[key] for name in keys for key in columns_named(name, own))
    names = (layout.image_id(cell).rpartition("/")[2] for cell in cells if _is_tiff(Path(cell)))
    return next((name for name in names if name in stems), "")


def _faults_of_place(path: Path, uses: np.ndarray, noun: str) -> list[Problem]:
    """Report objects in no image or in several, given the number that each lies in."""
    problems = []
    if outside := int((uses == 0).sum()):
        message = f"{counted(outside, noun)} of {len(uses):,} left out, as in no GeoTIFF"
        problems.append(Problem("warning", str(path), message))
    if is_widespread(int((uses > 1).sum()), int((uses > 0).sum())):
        message = (
            f"{(uses > 1).sum():,} {noun}s lie in several GeoTIFFs, which may be of other dates or "
            "share their ground across a split. Name the layer as the one that it was drawn on"
        )
        problems.append(Problem("error", str(path), message))
    return problems


def _labels(
    file: AnnotationFile, properties: Sequence[dict[str, str]], problems: list[Problem]
) -> list[str]:
    keys, named = dict.fromkeys(key for own in properties for key in own), file.given.columns
    if named.get("label") and not columns_named(named["label"], keys):
        raise columns.ColumnsAbsentError(
            f"{file.path}: {unknown('property', named['label'], keys)}"
        )
    # In a GIS, a `name` is an object's own.
    names = columns.classes_among(keys, of_objects=False, taken=file.given.fields_in_use)
    names = columns.present([named["label"]], keys) if "label" in named else names
    choices = [columns_named(name, keys)[0] for name in names]
    key, doubts = columns.one_of_classes(file.path, choices, properties)
    problems += doubts
    if not key:
        if "label" not in named:
            problems += columns.unread_classes(file.path, [[own] for own in properties])
        return [layout.DEFAULT_CLASS] * len(properties)
    if lacking := sum(key not in own for own in properties):
        raise UserError(
            f"{file.path}: {key!r} gives the classes, but is empty for {counted(lacking, 'object')}"
            ". Fill it in; or, to count all as one class, add --columns label=."
        )
    return [own[key] for own in properties]


def _is_tiff(file: Path) -> bool:
    return file.suffix.lower() in (".tif", ".tiff")


def _tiffs_in(folder: Path) -> list[Path]:
    try:
        return list(filter(_is_tiff, walking.all_files(layout.root_of(folder))))
    except UserError:
        return []


def _grounds_under(file: AnnotationFile) -> dict[Path, Ground]:
    layer = file.path
    tiffs = _tiffs_in(layer.parent) or _tiffs_in(file.given.root)
    namesakes = [each for each in tiffs if layout.folded(each.stem) == layout.folded(layer.stem)]
    beside = [each for each in namesakes if each.parent == layer.parent]
    grounds = {each: Ground.if_known(each) for each in beside or namesakes or tiffs}
    if placed := {each: ground for each, ground in grounds.items() if ground}:
        return placed
    raise UserError(
        f"{layer} has no GeoTIFF with a CRS in its folder. Put the image that the objects were "
        "drawn on beside it."
    )
