"""`predict` and `assess` on orthomosaics."""

import json
import logging
import shutil

import numpy as np
import pytest
import yaml
from PIL import Image

import dg_keras as dg
from dg_keras.cli import main
from dg_keras.data.io import images
from dg_keras.geo.mosaic import Windows, centres_of, filled_with_copies
from dg_keras.predict import mosaics
from dg_keras.predict.predicting import BrokenImages
from dg_keras.runs.run_folder import RunFolder
from tests.geo.files import (
    CENTIMETRE,
    UTM,
    Affine,
    feature,
    ring,
    rows_of,
    warp,
    write_plots,
    write_tiff,
)

CENTRES = np.array([(x, y) for y in range(20, 400, 38) for x in range(20, 480, 46)])
RGBA = "red green blue alpha"


def field(across=1, down=1):
    """Red squares on green, with no data right of 500 px; at so many pixels to the centimetre."""
    pixels = np.full((420, 900, 4), (20, 120, 40, 255), np.uint8)
    for x, y in CENTRES:
        pixels[y - 8 : y + 8, x - 8 : x + 8, 0] = 255
        pixels[y - 8 : y + 8, x - 8 : x + 8, 1] = 0
    pixels[:, 500:] = (255, 0, 0, 0)
    return pixels.repeat(down, 0).repeat(across, 1)


def in_order(points):
    return points[np.lexsort(np.round(points / 10 + 0.05).T)]


@pytest.fixture(scope="module")
def run(run_folder):
    return dg.load_run(run_folder)


@pytest.fixture
def mosaic(tmp_path):
    return write_tiff(tmp_path / "site" / "field.tif", field(), roles=RGBA, compress="deflate")


@pytest.mark.parametrize("part", [np.s_[:, :40], np.s_[50:, 61:], np.s_[33:34, 70:71]])
def test_no_data_is_filled_from_the_data_which_stays_as_it_is(part):
    pixels = np.random.default_rng(0).integers(1, 256, (67, 100, 3), np.uint8)
    valid = np.zeros((67, 100), bool)
    valid[part] = True
    filled = filled_with_copies(pixels * valid[..., None], valid)
    assert (filled[part] == pixels[part]).all()
    assert set(map(bytes, filled.reshape(-1, 3))) == set(map(bytes, pixels[valid]))


def test_blocks_merge_as_one_whole_would_and_hold_only_a_few_rows():
    random, windows = np.random.default_rng(0), Windows((700, 1500), (32, 32), 0.25)
    corners = np.mgrid[3:680:23, 3:1480:23].reshape(2, -1).T + random.uniform(0, 5, (1950, 2))
    boxes = np.hstack([corners, corners + random.uniform(3, 17, corners.shape)]).astype(np.float32)
    seams, most = mosaics.Seams(windows, 0.5), 0
    for place in np.ndindex(windows.shape):
        frame = windows.frame(*place)
        cut = boxes.clip(frame[:2] * 2, frame[2:] * 2).astype(np.float32)
        cut = cut[(cut[:, 2:] > cut[:, :2]).all(axis=1)]
        ones = np.ones(len(cut), np.float32)
        seams.add(place, mosaics.Detections(cut, ones, ones.astype(np.int32)))
        most = max(most, len(seams._waiting))
    assert sorted(seams.finish().boxes.tolist()) == sorted(boxes.tolist())
    assert most <= 16 * windows.shape[1] < np.prod(windows.shape) / 3


@pytest.mark.parametrize(
    ("across", "down", "turn"), [(1, 1, Affine.identity()), (3, 2, Affine.rotation(40))]
)
def test_each_object_is_counted_once_in_its_place_and_its_plot(
    run, windows_seen, tmp_path, across, down, turn
):
    grid = CENTIMETRE @ turn
    transform = grid @ Affine.scale(1 / across, 1 / down)
    path = write_tiff(tmp_path / "field.tif", field(across, down), transform, roles=RGBA)
    frames = {"west": (0, 0, 230, 420), "east": (230, 0, 730, 190), "void": (600, 200, 700, 300)}
    plots = [feature(ring(frame, "EPSG:2154", grid), plot=name) for name, frame in frames.items()]
    plots = write_plots(tmp_path / "plots.geojson", plots, "urn:ogc:def:crs:EPSG::2154")
    files = {"out": tmp_path / "found.csv", "geojson": tmp_path / "found.json", "plots": plots}

    [found] = run.predict(path, **files)

    assert found.count == len(CENTRES) == 100
    np.testing.assert_allclose(
        in_order(centres_of(found.boxes) / (across, down)), CENTRES, atol=1.5
    )
    assert all((window[..., 1] == 120).any() for window in windows_seen)
    rows = rows_of(tmp_path / "found.plots.csv")
    assert [(row["count"], row["coverage"]) for row in rows] == [
        ("50", "1.0"),
        ("25", "0.54"),
        ("", "0.0"),
    ]
    assert [row["count"] for row in run.plots] == [50, 25, None]
    features = json.loads(files["geojson"].read_text())["features"]
    rings = np.array([each["geometry"]["coordinates"][0] for each in features])
    x, y = warp.transform("OGC:CRS84", UTM, *rings[:, :4].mean(axis=1).T)
    np.testing.assert_allclose(
        in_order(np.column_stack(~grid @ (np.array(x), np.array(y)))), CENTRES, atol=1.5
    )
    first, second = rings[0, 1] - rings[0, 0], rings[0, 2] - rings[0, 1]
    assert first[0] * second[1] > first[1] * second[0]  # Anticlockwise.
    assert sum(each["properties"]["plot"] == "east" for each in features) == 25
    run.predict(path, **files)  # Its own outputs may be replaced.


@pytest.mark.slow
def test_a_folder_of_mosaics_photos_and_a_damaged_file(
    run_folder, windows_seen, mosaic, tmp_path, capsys
):
    site = mosaic.parent
    write_tiff(site / "later.tif", field() ^ np.uint8([0, 0, 99, 0]), roles=RGBA)
    whole = write_tiff(site / "cut.tif", field(), roles=RGBA).read_bytes()
    (site / "cut.tif").write_bytes(whole[: len(whole) // 2])
    write_tiff(site / "dsm.tif", field()[..., :1].astype(np.float32))
    Image.fromarray(field()[:90, :90, :3]).save(site / "g.jpg")
    plots = write_plots(tmp_path / "plots.geojson", [feature(ring((0, 0, 230, 420)))])
    files = {"out": "found.csv", "plots": plots, "draw": "drawn", "coco": "coco.json"}
    flags = [f"--{flag}={tmp_path / name}" for flag, name in files.items()]
    assert main(["predict", f"--run={run_folder}", f"--images={site}", *flags]) == 2
    printed, said = capsys.readouterr()
    assert "Predicted 3 images." in printed and "same ground" in printed + said
    assert "Broken image" in said and "cut.tif" in said and "dsm.tif is sound" in said
    assert "cannot be placed, such as g.jpg" in said
    assert "128 × 128 px, at scale 1. Its pixels cover 10 mm" in said
    counts = {row["image_name"]: row["count"] for row in rows_of(tmp_path / "found.counts.csv")}
    assert list(counts) == ["field.tif", "g.jpg", "later.tif"]
    rows = [(row["image_name"], row["count"]) for row in rows_of(tmp_path / "found.plots.csv")]
    assert rows == [("field.tif", "50"), ("later.tif", "50")]
    assert Image.open(tmp_path / "drawn" / "field.tif.drawn.jpg").size == (900, 420)


@pytest.mark.slow
def test_the_real_network_finds_in_one_window_what_it_finds_in_the_photo(run, run_folder, tmp_path):
    chip, photo = run_folder.parent / "data" / "cartoon0.tif", run_folder.parent / "cartoon0.png"
    remembered, plain = run.predict([chip, photo], threshold=0)
    assert plain.count and remembered.boxes.tolist() == plain.boxes.tolist()
    small = np.asarray(Image.open(photo).convert("RGB").resize((64, 64)))
    path = write_tiff(tmp_path / "a.tif", small, CENTIMETRE @ Affine.scale(2))
    [by_windows], [plain] = run.predict(path, threshold=0), run.predict(small, threshold=0)
    np.testing.assert_allclose(by_windows.boxes, plain.boxes, atol=1e-3)


def test_a_run_remembers_its_imagery_and_will_not_resume_with_other_bands(run, run_folder):
    recorded = RunFolder(run_folder).read_config()[1]
    assert (recorded.image_side, recorded.bands_by_count) == (128, {5: [3, 2, 1]})
    assert recorded.pixel_size == pytest.approx(0.010004, rel=1e-5)
    with pytest.raises(dg.UserError, match=r"bands was \[3, 2, 1\], and is now \[1, 2, 3\]"):
        dg.train(run.config.replace(bands="1,2,3", out=run_folder))


@pytest.mark.slow
def test_evaluate_and_adapt_take_the_runs_choice_or_another(run, run_folder, tmp_path):
    data = shutil.copytree(run_folder.parent / "data", tmp_path / "data")
    lines = (data / "boxes.csv").read_text().splitlines()[:6]
    (data / "boxes.csv").write_text("\n".join(lines))
    random = np.random.default_rng(0)
    fresh = {path: random.random((128, 128, 5), np.float32) for path in sorted(data.glob("*.tif"))}
    for path, values in fresh.items():
        write_tiff(path, (values * 10200).astype(np.uint16))
    assert run.evaluate(data / "boxes.csv")["splits"]
    for path, values in fresh.items():
        write_tiff(path, values[..., :3], photometric="rgb")
    with pytest.raises(dg.UserError, match="--value_range"):
        run.evaluate(data / "boxes.csv")
    assert run.evaluate(data / "boxes.csv", value_range="0,1")["splits"]
    names = [line.split(",")[0] for line in lines[1:]]
    (data / "counts.csv").write_text("image_name,count\n" + "".join(f"{n},2\n" for n in names))
    run.adapt(dataset=data / "counts.csv", out=tmp_path / "new", value_range="0,1", score=False)
    ranges = yaml.safe_load((tmp_path / "new/config.yaml").read_text())["recorded"][
        "ranges_by_type"
    ]
    assert ranges == {"uint16": [0, 10200], "float32": [0, 1]}
    to_label = dg.load_run(tmp_path / "new").assess(data).to_label
    assert len(to_label) == 7 and not set(to_label) & set(names)


def as_tiled(run_folder, folder, **keys):
    """The same weights as a tiled run's, which spares training another."""
    path = shutil.copytree(run_folder, folder) / "config.yaml"
    path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | {"tile": True, **keys}))
    return dg.load_run(folder)


def test_a_tiled_run_reads_a_mosaic_in_its_own_tiles(run_folder, windows_seen, tmp_path, caplog):
    tiled = as_tiled(run_folder, tmp_path / "run", tile_scale=0.8, tile_overlap=24)
    path = write_tiff(tmp_path / "a.tif", field(2, 2), CENTIMETRE @ Affine.scale(0.5), roles=RGBA)
    with caplog.at_level(logging.INFO, "dg_keras"):
        [found] = tiled.predict(path)
    assert "windows of 160 × 160 px, at scale 0.5" in caplog.text
    assert len(windows_seen) == 8 * 10  # Of 8 by 16. The others hold no data.
    np.testing.assert_allclose(in_order(centres_of(found.boxes) / 2), CENTRES, atol=1.5)


@pytest.mark.slow
def test_a_tiled_network_finds_in_a_mosaic_what_it_finds_in_the_same_photo(run_folder, tmp_path):
    tiled = as_tiled(run_folder, tmp_path / "run", tile_overlap=24)
    pixels = np.random.default_rng(0).integers(0, 256, (100, 150, 3), np.uint8)
    by_windows, by_tiles = tiled.predict(
        [write_tiff(tmp_path / "a.tif", pixels), pixels], threshold=0
    )
    assert by_windows.count == by_tiles.count > 0
    np.testing.assert_allclose(np.sort(by_windows.boxes, 0), np.sort(by_tiles.boxes, 0), atol=0.01)


def test_an_export_is_checked_on_the_runs_bands_and_warns_that_it_takes_rgb(
    run, run_folder, tmp_path, monkeypatch, caplog
):
    pytest.importorskip("tf2onnx")
    from dg_keras.export.conversion import Conversion

    checked = []

    def note_the_sources(conversion, config, sources):
        checked.extend(sources)
        return b"", {"checked": ""}

    monkeypatch.setattr(Conversion, "checked", note_the_sources)
    with caplog.at_level(logging.WARNING, "dg_keras"):
        run.export("onnx", tmp_path / "a.onnx", images=run_folder.parent / "data/cartoon0.tif")
    assert images.picture(*checked) == images.picture(run_folder.parent / "cartoon0.png")
    assert "--bands 3,2,1 and --value_range 0,10200, and its exported model does not" in caplog.text


def test_mistakes_are_refused_before_any_window_is_read(run, windows_seen, mosaic, tmp_path):
    plots = write_plots(tmp_path / "plots.geojson", [feature(ring((0, 0, 9, 9)))])
    kept = plots.read_bytes()
    for files in (
        {"geojson": plots},
        {"geojson": plots, "plots": plots},
        {"out": plots, "plots": plots},
    ):
        with pytest.raises(dg.UserError, match="Will not overwrite"):
            run.predict(mosaic, **files)
    with pytest.raises(dg.UserError, match=r"Name it heads\.geojson"):
        run.predict(mosaic, geojson=tmp_path / "heads.shp")
    with pytest.raises(dg.UserError, match="cannot be placed on a map"):
        unplaced = write_tiff(tmp_path / "a.tif", field(), crs=None)
        run.predict(unplaced, geojson=tmp_path / "a.json", scale=1)
    with pytest.raises(dg.UserError, match="--value_range"):
        run.predict(write_tiff(tmp_path / "b.tif", field().astype(np.float32), roles=RGBA))
    assert plots.read_bytes() == kept and not windows_seen


def test_an_unmarked_border_is_warned_of_and_an_empty_file_has_no_count(
    run, windows_seen, tmp_path, caplog
):
    pixels = field()
    white = np.where(pixels[..., 3:] > 0, pixels[..., :3], 255).astype(np.uint8)
    with caplog.at_level(logging.WARNING, "dg_keras"):
        assert run.predict(write_tiff(tmp_path / "a.tif", white))[0].count == 100
    assert "gdal_edit -a_nodata" in caplog.text
    assert all(window.min() < 255 for window in windows_seen)
    with pytest.raises(BrokenImages, match="nothing but no-data"):
        run.predict(write_tiff(tmp_path / "b.tif", pixels * 0, roles=RGBA))


def test_assess_divides_a_mosaic_into_patches_that_can_be_counted_by_hand(
    run, windows_seen, mosaic, tmp_path
):
    out, flags = mosaic.parent / "assessed", {"training_pixel_size": 0.004}
    first = run.assess(mosaic.parent, out=out, **flags)
    assert first["total"]["predicted"] == 100
    assert first["total"]["area_m2"] == pytest.approx(5 * 4.2 / 0.9996**2, rel=1e-4)
    assert 0 < first["judged"] < first["images"] == first["mosaics"][0]["patches"]
    assert "expect missed objects" in (out / "assessment.html").read_text(encoding="utf-8")
    on_map = [
        f["properties"] for f in json.loads((out / "patches.geojson").read_text())["features"]
    ]
    assert sum(patch["count"] for patch in on_map) == 100
    assert all((out / "to_label" / name).exists() for name in first.to_label)

    counts = {row["image_name"]: int(row["count"]) for row in rows_of(out / "images.csv")}
    sheet = out / "to_check.csv"
    drawn = [row["image_name"] for row in rows_of(sheet)]
    assert all((out / "to_check" / f"{name}.drawn.jpg").exists() for name in drawn)
    sheet.write_text("image_name,count\n" + "".join(f"{n},{2 * counts[n]}\n" for n in drawn))
    (side := tmp_path / "days.csv").write_text("image,day\nfield.tif,first\n")
    windows_seen.clear()
    second = run.assess(
        mosaic.parent, out=out, checked=sheet, side_csv=side, total_by="day", **flags
    )
    assert not windows_seen and second["images"] == first["images"]
    assert second["total"]["low"] <= 200 <= second["total"]["high"]
    assert second["groups"][0]["group"] == {"day": "first"}
    with pytest.raises(dg.UserError, match="names patches of a mosaic"):
        run.adapt(out / "to_label", dataset=sheet, out=tmp_path / "adapted")


@pytest.mark.parametrize(("white", "no_data"), [(255, None), (65535, None), (65535, 255)])
def test_an_unmarked_border_stops_what_rests_on_area_and_the_advice_mends_it(
    run, windows_seen, tmp_path, white, no_data
):
    pixels = field().astype(np.min_scalar_type(white))
    pixels = np.where(pixels[..., 3:] > 0, pixels[..., :3] * (white // 255), white)
    path = write_tiff(tmp_path / "a.tif", pixels, photometric="rgb", nodata=no_data)
    flags = {"value_range": [0, white]}
    inner, outer = (
        write_plots(tmp_path / f"{right}.geojson", [feature(ring((0, 0, right, 420)))])
        for right in (230, 800)
    )
    assert run.predict(path, plots=inner, **flags) and run.plots[0]["count"] == 50
    with pytest.raises(dg.UserError, match=f"gdal_edit -a_nodata {white} a.tif"):
        run.predict(path, plots=outer, **flags)
    with pytest.raises(dg.UserError, match=f"gdal_edit -a_nodata {white} a.tif"):
        run.assess(path, **flags)
    run.predict(write_tiff(path, pixels, photometric="rgb", nodata=white), plots=outer, **flags)
    assert (run.plots[0]["count"], run.plots[0]["coverage"]) == (100, 0.625)


@pytest.mark.slow
def test_a_warning_of_a_border_is_on_the_page_also_when_answers_are_remembered(run, tmp_path):
    pixels = np.where(field()[..., 3:] > 0, field()[..., :3], 0)
    path = write_tiff(tmp_path / "slide.tif", pixels, None, None)
    for _ in range(2):
        run.assess(path, out=tmp_path / "out", scale=1)
        page = (tmp_path / "out" / "assessment.html").read_text(encoding="utf-8")
        assert page.count("slide.tif may have an unmarked border") == 1
