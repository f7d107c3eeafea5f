"""Which of the things that a user gives `predict` are images, and which are copies."""

import shutil
from pathlib import PureWindowsPath

import numpy as np
import pytest
from PIL import ExifTags, Image

from dg_keras.data.dataset import Example, group_by
from dg_keras.data.io.image_facts import ImageFacts
from dg_keras.data.io.perceptual_hashes import as_array
from dg_keras.data.prediction import Prediction
from dg_keras.data.splits.copies import Copies, alike_at_one_site
from dg_keras.errors import UserError
from dg_keras.pages import gallery
from dg_keras.predict.given_copies import without_copies
from dg_keras.predict.given_images import GivenImages


def photo(path, seed, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(0, 256, (90, 120, 3), "uint8")
    Image.fromarray(pixels).save(path, **options)
    return path


def test_copies_links_and_retagged_photos_are_one_image(tmp_path):
    first, _ = photo(tmp_path / "a.jpg", 0), photo(tmp_path / "b.png", 1)
    photo(tmp_path / "0 backup/a.jpg", 0)
    photo(tmp_path / "0 backup/b.png", 2)
    photo(tmp_path / "a tagged.jpg", 0, comment="north field")
    (tmp_path / "link.png").symlink_to(tmp_path / "b.png")
    once = without_copies(GivenImages.of(tmp_path))
    assert list(once.named) == ["0 backup/b.png", "a.jpg", "b.png"]
    assert once.copies == {"0 backup/a.jpg": "a.jpg", "a tagged.jpg": "a.jpg", "link.png": "b.png"}
    twice = without_copies(GivenImages.of([tmp_path, first]))
    assert list(twice.named.values()) == list(once.named.values())


def scene(seed, insects=()):
    coarse = np.random.default_rng(seed).integers(60, 256, (12, 16, 3), "uint8")
    picture = Image.fromarray(coarse).resize((640, 480), Image.Resampling.BICUBIC)
    for left in insects:
        picture.paste("black", (left, 200, left + 6, 206))
    return picture


def test_a_backup_that_was_resized_or_compressed_anew_counts_once(tmp_path):
    for folder in ("backup", "sent"):
        (tmp_path / folder).mkdir()
    for at in range(4):
        scene(at).save(tmp_path / f"{at}.jpg", quality=95)
        scene(at).save(tmp_path / f"backup/{at}.jpg", quality=40)
        scene(at).resize((213, 160)).save(tmp_path / f"sent/WA{9 - at}.png")
    shutil.copy(tmp_path / "sent/WA9.png", tmp_path / "sent/WA9 (1).png")
    once = without_copies(GivenImages.of(tmp_path))
    assert list(once.named) == ["0.jpg", "1.jpg", "2.jpg", "3.jpg"]
    assert once.copies["backup/2.jpg"] == once.copies["sent/WA7.png"] == "2.jpg"
    assert once.copy_scales["sent/WA9 (1).png"] == 213 / 640


def test_beside_its_original_a_version_is_known_by_its_name_too(tmp_path):
    for name in ("plot.jpg", "Plot_small.png", "other.png"):
        scene(0).save(tmp_path / name, compress_level=len(name) % 9)
    assert len(without_copies(GivenImages.of(tmp_path)).named) == 2


def test_a_fixed_cameras_photos_of_other_days_are_no_copies(tmp_path):
    def saved(name, picture, day=None):
        exif = Image.Exif()
        if day:
            exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = f"2024:06:{day} 12:00"
        (path := tmp_path / "site" / name).parent.mkdir(parents=True, exist_ok=True)
        picture.save(path, exif=exif, quality=90 if name.startswith("a") else 91)

    saved("a/one_more.jpg", scene(0, [100])), saved("b/one_more.jpg", scene(0, [100, 300]))
    saved("a/dated.jpg", scene(1), 10), saved("b/dated.jpg", scene(1), 11)
    saved("a/listed.jpg", scene(2)), saved("b/listed.jpg", scene(2))
    (side := tmp_path / "side.csv").write_text("image,day\na/listed.jpg,1\nb/listed.jpg,2\n")
    given = GivenImages.of(tmp_path / "site")
    assert without_copies(given).copies == {"b/listed.jpg": "a/listed.jpg"}
    assert not without_copies(given, side, "day").copies


@pytest.mark.parametrize("sizes", [[2, 1, 3], [5, 1], [5, 1, 1, 8, 2], [40, 2, 1], [1, 1]])
def test_a_sites_photos_are_alike_as_a_data_sets_would_be(sizes):
    random, hashes = np.random.default_rng(0), []
    for size in sizes:
        bits = random.random(256) < 0.5
        for at in range(size):  # Shots of one scene, of which some pairs are far closer.
            if at % 4 != 1:
                shot = bits ^ (random.random(256) < 0.07)
            hashes.append(np.packbits(shot).tobytes() + bytes([9, 9, 9, 1]))
    hashes = [hashes[at] for at in random.permutation(len(hashes))]
    facts = {
        Example(str(at), "site", b""): ImageFacts(digest=str(at), perceptual_hash=found)
        for at, found in enumerate(hashes)
    }
    picture_of = list(Copies(facts, facts).picture_of.values())
    expected = [x for x in group_by(range(len(facts)), picture_of.__getitem__).values() if x[1:]]
    assert alike_at_one_site(as_array(hashes)) == expected and bool(expected) == (max(sizes) > 1)


def test_files_that_differ_only_where_they_are_not_sampled_are_no_copies(tmp_path):
    for name, dot in (("a.bmp", 0), ("b.bmp", 255)):
        picture = Image.new("RGB", (200, 200))
        picture.putpixel((50, 50), (dot, 0, 0))
        picture.save(tmp_path / name)
    given = GivenImages.of(tmp_path)
    assert len(set(given.fingerprints.values())) == 1
    assert list(without_copies(given).named) == ["a.bmp", "b.bmp"]


def test_equal_tiffs_in_different_places_and_equal_arrays_are_no_copies(tmp_path):
    for name, east in (("a", 0), ("b", 500)):
        photo(tmp_path / f"{name}.tif", 0)
        (tmp_path / f"{name}.tfw").write_text(f"1\n0\n0\n-1\n{east}\n0\n")
    assert not without_copies(GivenImages.of(tmp_path)).copies
    assert not without_copies(GivenImages.of(np.zeros((2, 8, 8, 3), "uint8"))).copies


def test_a_copy_stays_in_each_group_that_lists_it(tmp_path):
    for name in ("0.png", "east/1.png", "east/2.png", "west/3.png"):
        photo(tmp_path / "site" / name, 0)
    (side := tmp_path / "side.csv").write_text("image,plot\n1.png,A\n2.png,A\n3.png,B\n")
    once = without_copies(GivenImages.of(tmp_path / "site"), side, "plot")
    assert list(once.named) == ["east/1.png", "west/3.png"]
    assert once.copies["west/3.png"] == "east/1.png"


def test_equal_names_in_two_folders_stay_apart(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    photo(tmp_path / "A/1.png", 0), photo(tmp_path / "B/1.png", 1)
    assert list(without_copies(GivenImages.of(["A", "B"])).named) == ["A/1.png", "B/1.png"]


def test_pictures_that_dg_keras_made_are_left_out_under_any_name(tmp_path):
    named = {"a.png": photo(tmp_path / "site/a.png", 0)}
    with gallery.gallery_of_predictions(tmp_path / "out", named, ["ear"], 0.5) as draw:
        draw("a.png", Prediction(("ear",), [0.9], [[1, 1, 9, 9]]))
    moved = shutil.copy(tmp_path / "out/a.png.drawn.jpg", tmp_path / "site/for anna.jpg")
    photo(tmp_path / "site/sheet.jpg", 1, comment=b"dg_keras contact sheet 2")
    patch = photo(tmp_path / "site/field/to_label/map.tif/x0_y64.png", 2)
    assert GivenImages.of(tmp_path / "site").named == named
    assert list(GivenImages.of(tmp_path / "site/field").named.values()) == [patch]
    for given in (tmp_path / "out", [moved]):
        with pytest.raises(UserError, match="that dg-keras drew"):
            GivenImages.of(given)


@pytest.mark.parametrize(
    ("images", "advice"),
    [
        (np.zeros((3, 20, 30), "uint8"), "channels come first"),
        (np.zeros((2, 3, 20, 30), "uint8"), "channels come first"),
        (np.zeros((20, 30, 5), "uint8"), "choose three"),
        (np.zeros((20, 30, 3)), "Scale its values"),
        (np.zeros((20, 30), bool), "Scale its values"),
        (Image.new("F", (20, 30), 0.5), "Scale its values"),
        (np.full((20, 30, 4), 90, "uint8"), "fourth channel"),
    ],
)
def test_an_array_that_is_not_plainly_an_image_is_refused(images, advice):
    with pytest.raises(UserError, match=advice):
        GivenImages.of(images)


@pytest.mark.parametrize(
    ("shape", "count"), [((20, 30), 1), ((3, 30, 3), 1), ((20, 30, 4), 1), ((3, 20, 30, 1), 3)]
)
def test_images_in_arrays_are_told_apart(shape, count):
    assert len(GivenImages.of(np.full(shape, 255, "uint8")).named) == count


def test_no_name_leads_a_picture_out_of_its_folder():
    for name in ("a/C:/x.jpg", "..\\x.jpg", "/x.jpg", ".. /x.jpg"):
        path = gallery.path_inside(PureWindowsPath("D:/out"), name)
        assert path.is_relative_to("D:/out") and not {"..", ".. "} & set(path.parts)
