import json
import shutil
import zipfile

import pytest

from dg_keras import files
from dg_keras.data.io import archives, limits
from dg_keras.data.loading import load_dataset
from dg_keras.errors import UserError
from tests.data import exports, formats
from tests.data.exports import PHOTOS, cvat_text, photo_of, zipped
from tests.data.formats import assert_reported
from tests.data.samples import put


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DG_KERAS_CACHE", str(tmp_path / "cache"))


def described(dataset):
    return [(e.name, e.domain, e.split, e.group, e.boxes.tolist()) for e in dataset.examples]


@pytest.mark.parametrize("write", exports.WRITERS)
def test_every_export_gives_the_same_trial(tmp_path, write):
    folder = write(tmp_path / "trial")
    dataset = load_dataset(folder, domain_pattern="^([a-z]+)_")
    assert (dataset.problems, dataset.classes) == ([], ["head"])
    assert set(map(photo_of, dataset.examples)) == set(PHOTOS)
    for example in dataset.examples:
        photo = photo_of(example)
        assert (example.domain, example.boxes.tolist()) == (photo.site, photo.boxes)
        assert example.source.is_file()
        own = photo.split.replace("valid", "val") if "roboflow" in write.__name__ else None
        assert example.split == own

    table = exports.side_csv(tmp_path / "photos.csv")
    by_table = described(load_dataset(folder, side_csv=table, domain_field="site"))
    plots = [f"{p.site}: plot {p.site}_{p.plot}" for p in map(photo_of, dataset.examples)]
    rows = zip(described(dataset), plots, strict=True)
    assert by_table == [(*row[:3], row[3] or plot, row[4]) for row, plot in rows]

    plain = load_dataset(folder)
    assert plain.domains == ["trial"]
    for inside in ("", "trial/"):
        from_zip = load_dataset(zipped(folder, tmp_path / "trial.zip", inside))
        assert (from_zip.name, described(from_zip)) == ("trial", described(plain))


@pytest.mark.parametrize(
    ("write", "field"),
    [
        (exports.roboflow_coco, "Site"),
        (exports.cvat_xml, "task"),
        (exports.cvat_xml, "site"),
        (exports.cvat_coco, "site"),
    ],
)
def test_fields_of_exports(tmp_path, write, field):
    dataset = load_dataset(write(tmp_path / "trial"), domain_field=field)
    assert not dataset.problems
    assert all(example.domain == photo_of(example).site for example in dataset.examples)


def test_a_zip_is_unpacked_once_by_content(tmp_path, monkeypatch):
    folder = exports.cvat_coco(tmp_path / "trial")
    first = load_dataset(zipped(folder, tmp_path / "a.zip")).examples[0].source
    with monkeypatch.context() as patch:
        patch.delattr(archives, "unpack_zip")
        copy = shutil.copy(tmp_path / "a.zip", tmp_path / "b.zip")
        assert load_dataset(copy).examples[0].source == first
    put(folder / "images/default" / first.name, b"changed")
    changed = load_dataset(zipped(folder, tmp_path / "a.zip")).examples[0].source
    assert changed.read_bytes() == b"changed" != first.read_bytes()


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ([("../../../escaped", "a")], "outside its folder"),
        ([("a", "a" * 101)], "over 100 bytes"),
        ([("a", "one"), ("a", "other")], "two different files"),
        ([("a", "file"), ("a/b", "under a file")], "Could not unpack"),
    ],
)
def test_a_refused_zip_leaves_nothing(tmp_path, monkeypatch, members, cause):
    monkeypatch.setattr(limits, "MAX_UNPACKED_BYTES", 100)
    with zipfile.ZipFile(tmp_path / "bad.zip", "w") as archive:
        for member in members:
            archive.writestr(*member)
    with pytest.raises(UserError, match=cause):
        load_dataset(tmp_path / "bad.zip")
    assert not list(tmp_path.rglob("escaped"))
    assert not [path for path in (files.cache_dir() / "unpacked").iterdir() if path.is_dir()]


def test_a_zip_that_was_cut_short(tmp_path):
    whole = zipped(exports.cvat_coco(tmp_path / "trial"), tmp_path / "a.zip").read_bytes()
    with pytest.raises(UserError, match="not a sound zip"):
        load_dataset(put(tmp_path / "a.zip", whole[:5000]))


def test_accents_in_a_zip_from_macos(tmp_path):
    put(tmp_path / "photos/ZXXrich/cat/1.png")
    put(tmp_path / "photos/Bern/cat/1.png")
    content = zipped(tmp_path / "photos", tmp_path / "a.zip").read_bytes()
    archive = put(tmp_path / "a.zip", content.replace(b"ZXXrich", "Zürich".encode()))
    assert load_dataset(archive).domains == ["Bern", "Zürich"]


def test_the_yaml_file_tells_a_roboflow_outline_from_keypoints(tmp_path):
    stem = f"a_jpg.rf.{'c4' * 16}"
    formats.put_image(tmp_path / f"train/images/{stem}.jpg")
    put(tmp_path / f"train/labels/{stem}.txt", "0 0.25 0.5 0.5 0.1 0.75 0.9")
    assert load_dataset(tmp_path).examples[0].boxes.tolist() == [[10, 3, 30, 27]]
    put(tmp_path / "data.yaml", "names: [head]\nkpt_shape: [1, 2]")
    assert load_dataset(tmp_path).examples[0].boxes.tolist() == [[0, 13.5, 20, 16.5]]


def load_cvat(root, shapes, image='name="a.png"'):
    formats.put_image(root / "images/a.png")
    return load_dataset(
        put(root / "annotations.xml", cvat_text(f"<image {image}>{shapes}</image>"))
    )


def test_cvats_shapes_give_the_boxes_around_them(tmp_path):
    dataset = load_cvat(
        tmp_path,
        '<box label="a" xtl="10" ytl="13" xbr="30" ybr="17" rotation="90.00"/>'
        '<box label="a" xtl="10" ytl="10" xbr="20" ybr="20" rotation="45"/>'
        '<polygon label="b" points="3.5,4;9,2;5,8"/>'
        '<ellipse label="b" cx="20" cy="15" rx="6" ry="2" rotation="90"/>'
        '<mask label="b" rle="0, 6" left="1" top="2" width="3" height="2"/>'
        '<points label="c" points="1,1"/>',
    )
    assert dataset.examples[0].boxes.tolist() == [
        [18, 5, 22, 25],
        [7.93, 7.93, 22.07, 22.07],
        [3.5, 2, 9, 8],
        [18, 9, 22, 21],
        [1, 2, 4, 4],
    ]
    assert_reported(dataset, "warning", "<points> gives no box, and is left out (1 such")


def test_a_turned_box_in_cvats_coco(tmp_path):
    coco = formats.coco_content(formats.PICTURES[2:])
    coco["annotations"][0] |= {"bbox": [10, 13, 20, 4], "attributes": {"rotation": 90.0}}
    dataset = load_dataset(put(tmp_path / "instances_default.json", json.dumps(coco)))
    assert dataset.examples[0].boxes.tolist() == [[18, 5, 22, 25]]


def test_cvats_faults_are_named(tmp_path):
    shapes = '<box label="a" xtl="1" ytl="x" xbr="3" ybr="4"/><box/><polygon label="a" points="1"/>'
    dataset = load_cvat(tmp_path, shapes)
    assert not dataset.examples
    assert_reported(dataset, "error", "image 1, shape 1: 'ytl'", "2: 'label'", "3: 'points'")
    for text, cause in [("<track/>", "CVAT for images"), ("<image>", "not readable as XML")]:
        with pytest.raises(UserError, match=cause):
            load_dataset(put(tmp_path / "annotations.xml", cvat_text(text)))


def test_cvats_subsets_are_splits_or_domains_and_may_reuse_names(tmp_path):
    subsets = ["Train", "Validation", "east"]
    for subset in subsets:
        formats.put_image(tmp_path / "images" / subset / "a.png")
    images = "".join(f'<image name="a.png" subset="{subset}"/>' for subset in subsets)
    dataset = load_dataset(put(tmp_path / "annotations.xml", cvat_text(images)))
    assert [(e.name, e.split, e.domain) for e in dataset.examples] == [
        ("images/Train/a.png", "train", tmp_path.name),
        ("images/Validation/a.png", "val", tmp_path.name),
        ("images/east/a.png", None, "east"),
    ]


def load_label_studio(root, *written):
    images = [{"id": at, "file_name": name, "width": None} for at, name in enumerate(written)]
    coco = {"images": images, "categories": [], "annotations": []}
    text = json.dumps({**coco, "info": {"contributor": "Label Studio"}})
    return load_dataset(put(root / "result.json", text))


@pytest.mark.parametrize(
    ("written", "on_disk", "name"),
    [
        ("images\\0fa1b2c3-a.png", "0fa1b2c3-a.png", "images/0fa1b2c3-a.png"),
        ("/data/upload/12/0fa1b2c3-a.png", "a.png", "images/0fa1b2c3-a.png"),
        ("/data/local-files/?d=north/a%201.png", "north/a 1.png", "north/a 1.png"),
        ("s3://trial/north/a.png", "0fa1b2c3__a.png", "north/a.png"),
    ],
)
def test_label_studios_paths(tmp_path, written, on_disk, name):
    image = formats.put_image(tmp_path / "images" / on_disk)
    (example,) = load_label_studio(tmp_path, written).examples
    assert (example.name, example.source) == (name, image)


def test_two_uploads_of_one_name_cannot_share_an_image(tmp_path):
    formats.put_image(tmp_path / "images/a.png")
    dataset = load_label_studio(tmp_path, "images/0fa1b2c3-a.png", "images/e5d4c3b2-a.png")
    assert_reported(dataset, "error", "could be the image of")


def test_label_studios_yolo_with_own_images_and_own_class_numbers(tmp_path):
    formats.put_image(tmp_path / "images/a.png")
    put(tmp_path / "labels/0fa1b2c3-a.txt", "5 0.5 0.5 0.5 0.5")
    put(tmp_path / "classes.txt", "head\nweed\n")
    categories = [{"id": 1, "name": "head"}, {"id": 5, "name": "weed"}]
    put(tmp_path / "notes.json", json.dumps({"categories": categories}))
    dataset = load_dataset(tmp_path)
    assert (dataset.problems, dataset.examples[0].box_labels) == ([], ("weed",))


@pytest.mark.parametrize("ending", [b"\r", b"\r\n"])
def test_class_names_are_found_under_any_line_ending(tmp_path, ending):
    settings = exports.roboflow_yolo(tmp_path) / "data.yaml"
    settings.write_bytes(settings.read_bytes().replace(b"\n", ending))
    assert list(load_dataset(tmp_path).classes) == ["head"]


def test_an_export_that_left_an_empty_file_is_named(tmp_path):
    (exports.cvat_xml(tmp_path) / "annotations.xml").write_bytes(b"")
    assert_reported(load_dataset(tmp_path), "error", "annotations.xml")


def test_a_split_whose_annotation_file_is_lost_is_named(tmp_path):
    (exports.roboflow_coco(tmp_path) / "test/_annotations.coco.json").unlink()
    assert_reported(load_dataset(tmp_path), "warning", "without an entry in a readable")


def test_cvats_masks_are_objects_though_coco_calls_them_crowds(tmp_path):
    file = exports.cvat_coco(tmp_path) / "annotations/instances_default.json"
    coco = json.loads(file.read_text())
    coco["annotations"] = [{**record, "iscrowd": 1} for record in coco["annotations"]]
    file.write_text(json.dumps(coco))
    assert [e.boxes.tolist() for e in load_dataset(tmp_path).examples] == [p.boxes for p in PHOTOS]


def test_yolos_lists_decide_the_splits_and_the_rest_is_not_trained_on(tmp_path):
    for name in "abc":
        exports.put_picture(tmp_path / f"images/{name}.jpg")
        put(tmp_path / f"labels/{name}.txt", "0 0.5 0.5 0.2 0.2")
    put(tmp_path / "data.yaml", "names: [head]\ntrain: train.txt\ntest: test.txt")
    put(tmp_path / "train.txt", "./images/a.jpg")
    put(tmp_path / "test.txt", "./images/b.JPG\nimages/gone.jpg")
    dataset = load_dataset(tmp_path)
    assert [example.split for example in dataset.examples] == ["train", "test", "unlisted"]
    assert_reported(dataset, "error", "gone.jpg is missing")


def test_a_pattern_for_names_does_not_take_in_their_folders(tmp_path):
    names = ["june/north_1.jpg", "july/north_1.jpg", "july/south_1.jpg"]
    manifest = put(tmp_path / "m.csv", "image_name,label\n" + "".join(f"{n},x\n" for n in names))
    assert list(load_dataset(manifest, domain_pattern="^([^_]+)_").domains) == ["north", "south"]
