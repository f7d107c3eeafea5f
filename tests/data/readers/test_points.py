"""Points as labels: the CSV, other tools' files, and their faults."""

import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import dg_keras as dg
from dg_keras.data.io import images
from dg_keras.data.loading import load_dataset
from dg_keras.data.splits.splitting import split_dataset
from dg_keras.errors import UserError
from tests.data.samples import put

TABLE = """image_name,x,y,label,domain
a.png,10.5,12,seal,north
b.png,,,,north
a.png,30,20,pup,north
c.png,5,6,seal,south
"""
DOTS = {"a.png": [("seal", 10.5, 12), ("pup", 30, 20)], "b.png": [], "c.png": [("seal", 5, 6)]}


@pytest.fixture
def folder(tmp_path):
    for name in DOTS:
        put(tmp_path / name)
    return tmp_path


def dots(dataset):
    assert not [problem for problem in dataset.problems if problem.severity == "error"]
    assert dataset.task == "detection" and dataset.has_points
    assert all(example.boxes is None and example.file.exists() for example in dataset.examples)
    return {
        e.file.name: [(label, *at) for label, at in zip(e.box_labels, e.points, strict=True)]
        for e in dataset.examples
    }


def errors(dataset):
    return "\n".join(map(str, dg.check(dataset, sheets="none").errors))


@pytest.mark.parametrize("given", ["points.csv", "."])
def test_a_table_gives_points_and_no_boxes(folder, given):
    put(folder / "points.csv", TABLE)
    dataset = load_dataset(folder / given)
    assert dots(dataset) == DOTS
    assert [example.domain for example in dataset.examples] == ["north", "north", "south"]


def test_a_table_needs_only_names_and_places(folder):
    dataset = load_dataset(put(folder / "few.csv", "image_name,x,y\na.png,1,2\nc.png,3,4\n"))
    assert dots(dataset) == {"a.png": [("object", 1, 2)], "c.png": [("object", 3, 4)]}


def test_a_table_of_empty_images_still_holds_points(folder):
    table = put(folder / "none.csv", "image_name,x,y,label\na.png,,,\nb.png,NA,NA,\n")
    assert dots(load_dataset(table)) == {"a.png": [], "b.png": []}


def test_half_a_point_is_an_error(folder):
    table = put(folder / "points.csv", TABLE.replace("30,20", "30,"))
    assert "row 4: 'y' is missing" in errors(table)


def test_a_manifest_with_the_places_of_its_photos_is_still_classified(folder):
    rows = "image_name,label,domain,x,y\na.png,rust,north,3,4\nb.png,healthy,north,5,6\n"
    dataset = load_dataset(put(folder / "manifest.csv", rows))
    assert dataset.task == "classification"
    assert dataset.examples[0].fields == {"x": "3", "y": "4"}


def test_boxes_by_their_corner_and_size_are_not_taken_for_points(folder):
    table = put(folder / "boxes.csv", "image_name,x,y,w,h\na.png,1,2,9,9\na.png,5,5,9,9\n")
    assert load_dataset(table).examples[0].boxes.tolist() == [[1, 2, 10, 11], [5, 5, 14, 14]]


def test_points_do_not_join_boxes(folder):
    boxes = put(folder / "boxes.csv", "filename,xmin,ymin,xmax,ymax\nb.png,1,2,9,9\n")
    with pytest.raises(UserError, match=r"points, on images.*cannot be joined"):
        load_dataset([put(folder / "points.csv", TABLE), boxes])


def test_check_counts_points_and_draws_them(folder, tmp_path_factory):
    found = dg.check(put(folder / "points.csv", TABLE), sheets=tmp_path_factory.mktemp("sheets"))
    assert "3 examples, 3 points, 2 domains, 1 empty image" in repr(found)
    assert not found.errors and len(found["sheets"]) == 2


def test_a_table_of_counts_with_the_places_of_its_photos_holds_no_points(folder):
    table = put(folder / "counts.csv", "survey id,image,seal,x,y\ns,a.png,2,,\ns,c.png,1,,\n")
    with pytest.raises(UserError, match="the header lacks"):
        load_dataset(table)


@pytest.mark.parametrize(
    "rows",
    [
        "image_name,x,y,label,domain,checksum\na.png,1,2,seal,n,1\nc.png,3,4,pup,s,2\n",
        "image_name,xmin,ymin,xmax,ymax,label,domain,checksum\na.png,1,2,8,9,seal,n,1\n",
        "image_name,label,domain,checksum\na.png,seal,n,1\nc.png,pup,n,2\n",
    ],
)
def test_a_handful_from_the_page_all_train(folder, rows):
    dataset = load_dataset(put(folder / "labels.csv", rows))
    assert dataset.has_points == (",x,y," in rows)
    assert split_dataset(dataset).parts == {"train": dataset.examples}


def test_many_points_of_several_domains_still_need_a_test(tmp_path):
    rows = "".join(f"{number}.png,5,5,{'ab'[number % 2]}\n" for number in range(16))
    with pytest.raises(UserError, match="--unseen"):
        split_dataset(load_dataset(put(tmp_path / "p.csv", f"image_name,x,y,domain\n{rows}")))


def cvat(size=(40, 30), extra=""):
    images = [
        f'<image name="{name}" width="{size[0]}" height="{size[1]}">{extra}'
        + "".join(f'<points label="{label}" points="{x},{y}"/>' for label, x, y in own)
        + "</image>"
        for name, own in DOTS.items()
    ]
    return f"<annotations><version>1.1</version>{''.join(images)}</annotations>"


def label_studio():
    def region(label, x, y):
        value = {"x": x / 0.4, "y": y / 0.3, "width": 0.8, "keypointlabels": [label]}
        return {"id": label, "type": "keypointlabels", "value": value}

    tasks = [
        {"data": {"image": name}, "annotations": [{"result": [region(*dot) for dot in own]}]}
        for name, own in DOTS.items()
    ]
    return json.dumps(tasks)


def labelme(name):
    shapes = [{"label": c, "points": [[x, y]], "shape_type": "point"} for c, x, y in DOTS[name]]
    return json.dumps({"shapes": shapes, "imagePath": name})


def cell_counter(name, own):
    kinds = "".join(
        f"<Marker_Type><Type>{number}</Type><Name>{label}</Name><Marker><MarkerX>{x}</MarkerX>"
        f"<MarkerY>{y}</MarkerY><MarkerZ>1</MarkerZ></Marker></Marker_Type>"
        for number, (label, x, y) in enumerate(own, start=1)
    )
    return (
        '<?xml version="1.0" encoding="UTF-8"?>\r\n<CellCounter_Marker_File><Image_Properties>'
        f"<Image_Filename>{name}</Image_Filename></Image_Properties><Marker_Data>{kinds}"
        "<Marker_Type><Type>8</Type></Marker_Type></Marker_Data></CellCounter_Marker_File>"
    )


def dotdotgoose(marks=DOTS):
    points = {
        name: {"seal": []} | {label: [{"x": x, "y": y}] for label, x, y in own}
        for name, own in marks.items()
    }
    fields = {"fields": [["site", "line"]], "data": {"site": {"a.png": "Reef"}}}
    return json.dumps({"points": points | {"unopened.png": {}}, "custom_fields": fields})


EXPORTS = {
    "cvat": {"annotations.xml": cvat()},
    "cvat with a tag": {"annotations.xml": cvat(extra='<tag label="checked"/>')},
    "label studio": {"export.json": label_studio()},
    "labelme": {f"{name[0]}.json": labelme(name) for name in DOTS},
    "cell counter": {f"CellCounter_{n[0]}.xml": cell_counter(n, own) for n, own in DOTS.items()},
    "renamed": {f"{at}.xml": cell_counter(n, own) for at, (n, own) in enumerate(DOTS.items())},
    "dotdotgoose": {"survey.pnt": dotdotgoose()},
}


@pytest.mark.parametrize("tool", EXPORTS)
def test_every_tools_points_are_read_alike(folder, tool):
    paths = [put(folder / name, content) for name, content in EXPORTS[tool].items()]
    assert dots(load_dataset(folder)) == DOTS
    if tool != "labelme":
        assert dots(load_dataset(paths[0]))["a.png"] == DOTS["a.png"]


def test_each_point_of_one_cvat_shape_is_an_object(folder):
    export = put(folder / "annotations.xml", cvat().replace('"5,6"', '"5,6;7,8"'))
    assert dots(load_dataset(export))["c.png"] == [("seal", 5, 6), ("seal", 7, 8)]


def test_dotdotgoose_gives_fields_and_leaves_out_what_was_only_loaded(folder):
    dataset = load_dataset(put(folder / "survey.pnt", dotdotgoose()))
    assert dataset.examples[0].fields == {"site": "Reef"}
    assert "unopened.png: an image without a point is left out" in str(dataset.problems[0])


def test_dotdotgooses_own_table_is_read(folder):
    rows = "survey id,image,class,x,y\n,a.png,seal,10.5,12.0\n,a.png,pup,30.0,20.0"
    assert dots(load_dataset(put(folder / "points.csv", rows))) == {"a.png": DOTS["a.png"]}


@pytest.mark.parametrize("orientation", range(1, 9))
def test_points_of_tools_that_ignore_exif_are_turned_upright(tmp_path, orientation):
    photo, exif = Image.new("L", (40, 30)), Image.Exif()
    photo.putpixel((9, 4), 255)
    exif[0x112] = orientation
    photo.save(tmp_path / "a.png", exif=exif)
    row, column = np.argwhere(np.asarray(images.picture(tmp_path / "a.png"))[..., 0])[0]
    own = [("seal", 9.5, 4.5)]
    for name, text in [("a.pnt", dotdotgoose({"a.png": own})), ("a.xml", cell_counter("", own))]:
        found = dots(load_dataset(put(tmp_path / name, text)))
        assert found == {"a.png": [("seal", column + 0.5, row + 0.5)]}


def test_points_on_a_resized_copy_are_scaled_unless_its_shape_differs(folder):
    export = put(folder / "annotations.xml", cvat(size=(80, 60)))
    assert dots(load_dataset(export))["c.png"] == [("seal", 2.5, 3)]
    assert "is for 30 x 40 pixels" in errors(put(export, cvat(size=(30, 40))))


@pytest.mark.parametrize(
    ("factor", "fault"), [(0.02, "within the first pixel"), (30, "outside its image")]
)
def test_many_misplaced_points_are_refused_and_one_is_a_warning(folder, factor, fault):
    def table(wrong):
        places = [(at + 5) * (factor if at < wrong else 1) for at in range(20)]
        rows = "".join(f"a.png,{at},{at}\n" for at in places)
        return put(folder / "points.csv", f"image_name,x,y\n{rows}")

    assert fault in errors(table(wrong=20))
    (problem,) = load_dataset(table(wrong=1)).problems
    assert problem.severity == "warning" and fault in problem.message


def test_a_table_joined_to_itself_counts_each_point_once(folder):
    rows = "".join(f"a.png,{at + 5},9\n" for at in range(20))
    dataset = load_dataset(put(folder / "points.csv", f"image_name,x,y\n{rows}{rows}"))
    assert len(dots(dataset)["a.png"]) == 20


def test_a_users_own_examples_may_have_points(folder):
    one = dg.Example("a.png", "north", folder / "a.png", points=[[1, 2]])
    own = dg.DomainDataset("own", "detection", [one])
    assert dots(load_dataset(own)) == {"a.png": [("object", 1, 2)]}
    boxed = replace(one, name="b.png", points=None, boxes=[[1, 2, 3, 4]])
    assert "give all one kind" in errors(replace(own, examples=[one, boxed]))
