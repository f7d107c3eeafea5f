"""TensorFlow's CSV, the JSON of LabelMe and Label Studio, and labels of whole images."""

import base64
import json

import pytest

from dg_keras.cli import main
from dg_keras.config.keys import Config
from dg_keras.data.loading import load_dataset
from dg_keras.errors import UserError
from dg_keras.training.plan import make_plan
from tests.data import formats
from tests.data.exports import cvat_text
from tests.data.formats import PICTURES, assert_reported, content, expected, put, put_image
from tests.data.samples import image_folders, picture

HEADER = "filename,width,height,class,xmin,ymin,xmax,ymax\n"


def boxes(dataset):
    return [box for example in dataset.examples for box in example.boxes.tolist()]


def test_roboflows_csv_files_are_splits(tmp_path):
    for split, row in [("train", "head,1,2,3,4"), ("valid", "weed,5,6,7,8")]:
        put_image(tmp_path / split / "a.jpg")
        put(tmp_path / split / "_annotations.csv", f"{HEADER}\na.jpg,40,30,{row}\n")
    dataset = load_dataset(tmp_path)
    assert [(e.name, e.split, e.box_labels) for e in dataset.examples] == [
        ("train/a.jpg", "train", ("head",)),
        ("valid/a.jpg", "val", ("weed",)),
    ]
    assert (boxes(dataset), dataset.domains) == ([[1, 2, 3, 4], [5, 6, 7, 8]], [tmp_path.name])


def test_the_csv_files_of_tensorflows_tutorials(tmp_path):
    for split in ("train", "test"):
        put_image(tmp_path / "images" / split / f"{split}1.jpg")
        put(tmp_path / f"data/{split}_labels.csv", f"{HEADER}{split}1.jpg,40,30,head,1,2,3,4")
    dataset = load_dataset(tmp_path)
    assert [(e.split, e.source.is_file()) for e in dataset.examples] == [
        ("test", True),
        ("train", True),
    ]
    put(tmp_path / "data/all_labels.csv", f"{HEADER}train/train1.jpg,40,30,head,1,2,3,4")
    with pytest.raises(UserError, match=r"Both .*all_labels.csv and .*train_labels.csv"):
        load_dataset(tmp_path)


def test_each_malformed_row_of_boxes_is_named(tmp_path):
    rows = ["a,n,x,1,2,3,", "b,n,,1,2,3,4", "c,n,x,1,2,3,4", "c,s,x,1,2,3,4", "d,n,x,,,,"]
    text = "\n".join(["Image,Domain,Label,x_min,y_min,x_max,y_max", *rows, "e,s,x,1,2,3,4"])
    dataset = load_dataset(put(tmp_path / "boxes.csv", text))
    assert [(e.name, e.domain) for e in dataset.examples] == [("e", "s")]
    causes = ["2: 'ymax'", "3: 'label' is empty", "5: an earlier row", "6: d has an object without"]
    assert_reported(dataset, "error", *causes)


def shape(kind, points, **more):
    return {"label": "head", "points": points, "shape_type": kind, **more}


def put_labelme(path, shapes=(), **more):
    return put(path, json.dumps({"version": "5.5.0", "flags": {}, "shapes": shapes, **more}))


def test_labelmes_shapes(tmp_path):
    put_image(tmp_path / "a.png")
    shapes = [
        shape("rectangle", [[9, 2], [1, 8]]),
        shape("circle", [[20, 10], [23, 14]]),
        shape("polygon", [[1, 1], [4, 2], [2, 3]], group_id=0),
        shape("polygon", [[7, 7], [9, 8], [8, 9]], group_id=0),
        shape("point", [[1, 1]]),
    ]
    put_labelme(tmp_path / "a.json", shapes, imagePath="before_renaming.png")
    dataset = load_dataset(tmp_path)
    assert boxes(dataset) == [[1, 2, 9, 8], [15, 5, 25, 15], [1, 1, 9, 9]]
    assert_reported(dataset, "warning", "a point or line")


def test_labelmes_images_may_lie_apart_or_in_the_file(tmp_path):
    found = [put_image(tmp_path / "north" / name) for name in ("a.png", "b.png")]
    put_labelme(tmp_path / "saved/a.json", imagePath="..\\north\\a.png")
    put_labelme(tmp_path / "saved/b.json", imagePath="D:\\old\\b.png")
    put_labelme(tmp_path / "south/c.json", imageData=base64.b64encode(picture(1)).decode())
    put_image(tmp_path / "south/d.png")
    put(tmp_path / "south/d.json", '{"shapes": [')
    dataset = load_dataset(tmp_path)
    assert [example.source for example in dataset.examples] == [*found, picture(1)]
    assert dataset.domains == ["north", "south"]
    assert_reported(dataset, "error", "d.json, line 1: not valid JSON")


def region(kind, **value):
    return {"type": kind, "original_width": 80, "original_height": 60, "value": value}


def load_tasks(root, *annotations):
    put_image(root / "images/a.png")
    task = {"annotations": annotations, "data": {"photo": "/data/upload/3/0fa1b2c3-a.png"}}
    return load_dataset(
        put(root / "project-3-at-2024-06-12-09-41-0fa1b2c3.json", json.dumps([task]))
    )


def test_label_studios_regions_fit_the_image_whatever_its_size(tmp_path):
    upright = {"x": 50, "y": 10, "width": 25, "height": 20}
    results = [
        region("rectanglelabels", **upright, rotation=90, rectanglelabels=["a"]),
        region("polygonlabels", points=[[10, 10], [50, 20], [20, 90]], polygonlabels=["b"]),
        region("ellipselabels", x=50, y=50, radiusX=10, radiusY=10, ellipselabels=["c"]),
        region("rectangle", **upright) | {"id": "r"},
        region("labels", **upright, labels=["d"]) | {"id": "r"},
        region("choices", **upright, choices=["hidden"]) | {"id": "r"},
        region("choices", choices=["north"]) | {"from_name": "domain"},
        region("keypointlabels", x=1, y=1, keypointlabels=["tip"]),
        {"type": "relation"},
    ]
    dataset = load_tasks(tmp_path, {"result": results})
    assert boxes(dataset) == [[14, 3, 20, 13], [4, 3, 20, 27], [16, 12, 24, 18], [20, 3, 30, 9]]
    assert (dataset.examples[0].box_labels, dataset.domains) == (tuple("abcd"), ["north"])
    assert_reported(dataset, "warning", "keypointlabels gives no box")


def test_which_of_a_tasks_annotations_is_read(tmp_path):
    def choosing(label, **more):
        return {"result": [region("choices", choices=[label])], **more}

    skipped = choosing("c", was_cancelled=True)
    dataset = load_tasks(tmp_path, choosing("a"), choosing("b"), skipped)
    assert (dataset.classes, dataset.domains) == (["b"], [tmp_path.name])
    assert_reported(dataset, "warning", "of 2 annotations the last")
    assert load_tasks(tmp_path, choosing("a", ground_truth=True), choosing("b")).classes == ["a"]
    assert_reported(load_tasks(tmp_path, skipped), "warning", "skipped or not yet annotated")
    export = str(next(tmp_path.glob("*.json")))
    with pytest.raises(UserError, match="holds no examples"):
        make_plan(Config(dataset=export))
    assert main(["check", "--dataset", export]) != 0


TAGS = {"a": ["Ripe"], "b": ["green"], "c": [], "d": ["Ripe", "green"]}


def tags_in_cvat(root):
    images = ""
    for stem, tags in TAGS.items():
        elements = "".join(f'<tag label="{tag}"/>' for tag in [*tags, "site:north"])
        images += f'<image name="{stem}.png">{elements}</image>'
    put(root / "annotations.xml", cvat_text(images))


def tags_in_coco(root):
    pictures = [formats.Picture("", s, (40, 30), [[0] * 4] * len(t), t) for s, t in TAGS.items()]
    coco = formats.coco_content(pictures, lambda p: f"{p.stem}.png")
    for annotation in coco["annotations"]:
        del annotation["bbox"]
    put(root / "labels.json", json.dumps(coco))


def tags_in_voc(root):
    for stem, tags in TAGS.items():
        objects = "".join(f"<object><name>{tag}</name></object>" for tag in tags)
        put(root / f"{stem}.xml", f"<annotation>{objects}</annotation>")


def tags_in_vocs_lists(root):
    for label in ("Ripe", "green"):
        lines = [f"{stem} {1 if label in tags else -1}" for stem, tags in TAGS.items()]
        put(root / f"ImageSets/Main/{label}_default.txt", "\n".join(lines))
    for stem in TAGS:
        put(root / f"Annotations/{stem}.xml", "<annotation/>")


def tags_in_labelme(root):
    for stem, tags in TAGS.items():
        flags = {flag: flag in tags for flag in ("__ignore__", "Ripe", "green")}
        put_labelme(root / f"{stem}.json", flags=flags)


def tags_in_label_studio(root):
    tasks = []
    for stem, tags in TAGS.items():
        results = [region("choices", choices=tags) | {"from_name": "choice"}]
        results.append(region("choices", choices=[stem]) | {"from_name": "site"})
        tasks.append({"annotations": [{"result": results}], "data": {"image": f"{stem}.png"}})
    put(root / "export.json", json.dumps(tasks))


def tags_in_csv(root):
    rows = [f"{stem}.png,40,30,{tag},,,,\n" for stem, tags in TAGS.items() for tag in tags or [""]]
    put(root / "labels.csv", HEADER + "".join(rows))


def tags_in_roboflows_columns(root):
    rows = [f"{s}.png, {int('Ripe' in t)}, {int('green' in t)}\n" for s, t in TAGS.items()]
    put(root / "_classes.csv", "filename, Ripe, green\n" + "".join(rows))


@pytest.mark.parametrize(
    "write",
    [
        *(tags_in_cvat, tags_in_coco, tags_in_voc, tags_in_vocs_lists, tags_in_labelme),
        *(tags_in_label_studio, tags_in_csv, tags_in_roboflows_columns),
    ],
)
def test_labels_of_whole_images_are_classes(tmp_path, write):
    images = [put_image(tmp_path / f"{stem}.png") for stem in TAGS]
    write(tmp_path)
    dataset = load_dataset(tmp_path)
    assert dataset.task == "classification"
    assert [(e.source, e.label, e.boxes) for e in dataset.examples] == [
        (images[0], "Ripe", None),
        (images[1], "green", None),
    ]
    assert_reported(dataset, "warning", "an image without a label is left out (1 such")
    assert_reported(dataset, "error", "d.png needs one class, but has Ripe, green")


@pytest.mark.parametrize(
    ("name", "text", "advice"),
    [
        ("via.json", '{"a.png1": {"regions": [{"shape_attributes": {}}]}}', "VIA.*COCO format"),
        ("via.json", '{"_via_settings": {}}', "VIA.*COCO format"),
        ("a.json", '[{"image": "a.png", "annotations": [{"coordinates": {}}]}]', "CreateML.*COCO"),
        ("a.json", '[{"annotation_id": 1, "annotator": 1, "lead_time": 2}]', "MIN.*as JSON"),
    ],
)
def test_an_export_that_is_not_read_names_one_that_is(tmp_path, name, text, advice):
    put_image(tmp_path / "train/images/a.png")
    for given in (put(tmp_path / "train" / name, text), tmp_path):
        with pytest.raises(UserError, match=advice):
            load_dataset(given)


def test_what_was_converted_outranks_its_source(tmp_path):
    formats.write_labelme(tmp_path / "yolo", [PICTURES[0]._replace(boxes=[], labels=[])])
    formats.write_yolo(tmp_path / "yolo")
    assert content(load_dataset(tmp_path / "yolo")) == expected()
    pets = image_folders(tmp_path / "pets", count=1)
    put(pets / "boxes.csv", HEADER + "art/cat/0.png,40,30,cat,1,2,3,4")
    assert load_dataset(pets).task == "classification"
    assert_reported(load_dataset(pets), "warning", "boxes.csv: the folders give the classes")


def test_damaged_annotations_do_not_turn_domains_into_classes_unnoticed(tmp_path):
    file = formats.write_label_studio(tmp_path)
    put(file, file.read_text()[:-1])
    with pytest.raises(UserError, match="not valid JSON"):
        load_dataset(tmp_path)
    put(file, "not annotations")
    assert_reported(load_dataset(tmp_path), "warning", "'images' is read as a domain")


def test_a_box_of_an_unknown_type_is_an_error(tmp_path):
    put_labelme(tmp_path / "labelme/a.json", [shape("rectangel", [[1, 2], [3, 4]])])
    assert_reported(load_dataset(tmp_path / "labelme"), "error", "Did you mean 'rectangle'")
    dataset = load_tasks(tmp_path, {"result": [region("box", x=1, y=1, width=2, height=2)]})
    assert_reported(dataset, "error", "the unknown type 'box'")


def test_a_column_of_remarks_is_no_class(tmp_path):
    file = put(tmp_path / "_classes.csv", "filename,cat,dog,site\na,0,1.0,north\nb,1,2,south")
    dataset = load_dataset(file, domain_field="site")
    assert (dataset.classes, dataset.domains) == (["dog"], ["north"])
    assert_reported(dataset, "error", "row 3: 'dog' is '2'")


def test_columns_of_classes_that_differ_only_in_signs(tmp_path):
    file = put(tmp_path / "_classes.csv", "filename, A+, A-, +\na, 1, 0, 0\nb, 0, 1, 0\nc, 0, 0, 1")
    assert [example.label for example in load_dataset(file).examples] == ["A+", "A-", "+"]
