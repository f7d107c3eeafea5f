"""GeoTIFFs and plots, written as GDAL and QGIS write them."""

import csv
import json
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest

rasterio = pytest.importorskip("rasterio")
pytest.importorskip("shapely")
from rasterio import Affine, warp  # noqa: E402
from rasterio.enums import ColorInterp  # noqa: E402

UTM = "EPSG:32631"
CENTIMETRE = Affine(0.01, 0, 500_000, 0, -0.01, 5_300_000)
"""On its zone's central meridian, where a metre of the grid is 1 / 0.9996 of ground."""


def write_tiff(path, pixels, transform=CENTIMETRE, crs=UTM, roles=None, mask=None, **options):
    """`pixels` are (height, width, bands)."""
    height, width, count = pixels.shape
    palette, names = options.pop("palette", None), options.pop("names", None)
    options = {"driver": "GTiff", "transform": transform, "crs": crs, **options}
    path.parent.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        with rasterio.open(
            path, "w", width=width, height=height, count=count, dtype=pixels.dtype, **options
        ) as file:
            if roles:
                file.colorinterp = [ColorInterp[role] for role in roles.split()]
            if palette:
                file.write_colormap(1, palette)
            if names:
                file.descriptions = names
            file.write(np.moveaxis(pixels, -1, 0))
            if mask is not None:
                file.write_mask(mask)
    return path


def ring(frame, crs="OGC:CRS84", transform=CENTIMETRE, own=UTM):
    """The outline of some of a mosaic's pixels."""
    left, top, right, bottom = frame
    corners = [(left, top), (left, bottom), (right, bottom), (right, top), (left, top)]
    xs, ys = zip(*(transform @ corner for corner in corners), strict=True)
    return np.column_stack(warp.transform(own, crs, xs, ys)).tolist()


def feature(*rings, kind="Polygon", **properties):
    geometry = {"type": kind, "coordinates": list(rings)}
    return {"type": "Feature", "properties": properties, "geometry": geometry}


def write_plots(path, features, crs=None, encoding="utf-8"):
    document = {"type": "FeatureCollection", "features": features}
    if crs:
        document["crs"] = {"type": "name", "properties": {"name": crs}}
    path.write_text(json.dumps(document, ensure_ascii=False), encoding=encoding)
    return path


def rows_of(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()))


def write_layer(path, frames, crs=UTM, layer=None, **fields):
    """Rectangles over a mosaic's pixels, in the format that the file's name says."""
    import shapely

    raw = pytest.importorskip("pyogrio.raw")
    if path.suffix in (".zip", ".kmz"):
        inner = path.parent / ".parts" / ("doc.kml" if path.suffix == ".kmz" else "layer.shp")
        inner.parent.mkdir()
        write_layer(inner, frames, crs, layer, **fields)
        Path(shutil.make_archive(path.with_suffix(""), "zip", inner.parent)).rename(path)
        return path
    outlines = [shapely.Polygon(ring(frame, crs or UTM)) for frame in frames]
    values = [
        np.array(own, object if isinstance(own[0], str) else float) for own in fields.values()
    ]
    options = {"layer_options": {"GEOMETRY": "AS_WKT"}} if path.suffix == ".csv" else {}
    options["driver"] = "KML" if path.suffix == ".kml" else None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That there is no CRS.
        shapes, names = shapely.to_wkb(outlines), list(fields)
        raw.write(
            path, shapes, values, names, layer=layer, geometry_type="Polygon", crs=crs, **options
        )
    return path
