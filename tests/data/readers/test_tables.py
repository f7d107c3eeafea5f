"""Tables of labels as other tools write them, and columns that a user names."""

import json
import re

import pyarrow
import pyarrow.parquet
import pytest

import dg_keras as dg
from dg_keras.cli import main
from dg_keras.config.keys import Config
from dg_keras.data.io import text_files
from dg_keras.data.loading import load_dataset
from dg_keras.errors import UserError
from dg_keras.runs.run_data import as_trained_on, dataset_of
from tests.data.formats import messages
from tests.data.samples import image_folders, put

BOXES = {"a.png": [("fox", 4, 6, 20, 18), ("hare", 20, 3, 40, 15)], "b.png": []}
CLASSES = {"a.png": "fox", "b.png": "hare"}


@pytest.fixture
def folder(tmp_path):
    for name in BOXES:
        put(tmp_path / "images" / name)
    return tmp_path


def labels(path, **flags):
    dataset = load_dataset(path, **flags)
    assert not messages(dataset, "error") and all(e.file.is_file() for e in dataset.examples)
    return {
        e.file.name: e.label or [(x, *at) for x, at in zip(e.box_labels, e.marks, strict=True)]
        for e in dataset.examples
    }


def table(folder, text):
    return put(folder / "labels.csv", text.replace(" / ", "\n").replace("'", '"'))


FOX, HARE = "((4 6,20 6,12 18,4 6))", "Z (((20 3 0,40 3 0,40 15 0,20 3 0)))"
VIA = "filename,file_attributes,region_count,region_id,region_shape_attributes,region_attributes"
OF_BOXES = {
    "corners": "photo,species,x1,y1,x2,y2 / a,fox,4,6,20,18 / a,hare,20,3,40,15 / b,,NA,NA,NA,NA",
    "R": "filename,species,xmin,ymin,xmax,ymax / a,fox,4,6,20,18 / a,hare,20,3,40,15 / "
    "b,NA,NA,NA,NA,NA",
    "sides": "id,label,x,y,w,h,width,height / a,fox,4,6,16,12,40,30 / a,hare,20,3,20,12,40,30 / b",
    "makesense": "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name / "
    "fox,4,6,16,12,a.png / hare,20,3,20,12,a.png / ,,,,,b.png",
    "centres in fractions": "file,class,x_center,y_center,width,height / a,fox,.3,.4,.4,.4 / "
    "a,hare,.75,.3,.5,.4 / b",
    "Open Images": "ImageID,Source,LabelName,Confidence,XMin,XMax,YMin,YMax / "
    "a,x,fox,1,.1,.5,.2,.6 / a,x,hare,1,.5,1,.1,.5 / b",
    "four corners": "img,cls,x1,y1,x2,y2,x3,y3,x4,y4 / a,fox,4,9,9,6,20,9,9,18 / "
    "a,hare,20,3,40,3,40,15,20,15 / b",
    "RetinaNet": "images/a.png,4,6,20,18,fox / images/a.png,20,3,40,15,hare / images/b.png,,,,,",
    "no finding": "image_id,class_name,class_id,x_min,y_min,x_max,y_max / a,fox,0,4,6,20,18 / "
    "a,hare,1,20,3,40,15 / b,No finding,2,,,,",
    "a cell": "image_id,category,bbox / a,fox,'[4, 6, 16, 12]' / a,hare,20 3 20 12 / b,,",
    "lists": "file_name,labels,bboxes / a,'[''fox'',''hare'']',"
    "'[[4,6,16,12],[20,3,20,12]]' / b,[],[]",
    "WKT": f"image_name,label,WKT / a,fox,'POLYGON {FOX}' / a,hare,'MultiPolygon {HARE}' / b",
    "strings": "file,BoxesString,LabelsString / a,4 6 20 18;20 3 40 15,fox;hare / b,no_box,",
    "two that agree": "file,label,x1,y1,x2,y2,bbox / a,fox,4,6,20,18,4 6 16 12 / "
    "a,hare,20,3,40,15,20 3 20 12 / b",
    "VIA": f"{VIA} / a.png,{{}},2,0,"
    "'{''name'':''rect'',''x'':4,''y'':6,''width'':16,''height'':12}','{''name'':''fox''}' / "
    "a.png,{},2,1,'{''name'':''polygon'',''all_points_x'':[20,40,30],''all_points_y'':[3,3,15]}',"
    "'{''name'':''hare''}' / b.png,{},0,0,{},{}",
}


@pytest.mark.parametrize("kind", OF_BOXES)
def test_boxes_under_their_usual_names(folder, kind):
    assert labels(table(folder, OF_BOXES[kind])) == labels(folder) == BOXES


def test_vias_ellipse(folder):
    region = "{''name'':''ellipse'',''cx'':12,''cy'':12,''rx'':8,''ry'':6,''theta'':0}"
    text = f"{VIA} / a.png,{{}},1,0,'{region}','{{''name'':''fox''}}'"
    assert labels(table(folder, text)) == {"a.png": BOXES["a.png"][:1]}


def test_objects_as_python_prints_them(folder):
    objects = [
        dict(zip(["label", "xmin", "ymin", "xmax", "ymax"], x, strict=True)) for x in BOXES["a.png"]
    ]
    assert labels(put(folder / "a.csv", f'image,annotations\na,"{objects}"\nb,[]')) == BOXES


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_hugging_faces_metadata_in_each_form(tmp_path, suffix):
    own = {"bbox": [[4, 6, 16, 12], [20, 3, 20, 12]], "category": ["fox", "hare"], "id": [1, 2]}
    objects = {"a.png": own, "b.png": {key: [] for key in own}}
    records = [{"file_name": put(tmp_path / n).name, "objects": x} for n, x in objects.items()]
    file = tmp_path / f"metadata.{suffix}"
    if suffix == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file)
    elif suffix == "jsonl":
        put(file, "\n".join(map(json.dumps, records)))
    else:
        put(file, "file_name,objects\n" + "".join(f'{n},"{x}"\n' for n, x in objects.items()))
    assert labels(tmp_path) == BOXES


@pytest.mark.parametrize(
    "text",
    [
        "file,species,cx,cy / a,fox,4,6 / a,hare,9,3 / b,,,",
        "file,species,geometry / a,fox,POINT (4 6) / a,hare,MULTIPOINT ((9 3)) / b,,POINT EMPTY",
    ],
)
def test_points(folder, text):
    assert labels(table(folder, text)) == {"a.png": [("fox", 4, 6), ("hare", 9, 3)], "b.png": []}


@pytest.mark.parametrize(
    "text",
    [
        "id,label / a,fox / b,hare",
        "image_name,label / a,fox / b,hare",
        "image_id,species_id,species / a,0,fox / b,1,hare",
        "filepaths,class id,labels / a,0,fox / b,1,hare",
        "image_id,fox,hare / a,1,0 / b,0.0,1.0",
        "image_id,file,diagnosis,box / 17,a.png,fox,Box 3 / 18,b.png,hare,Box 4",
        "url,image_url,label / ,https://example.org/set/a.png,fox / ,gs://set/b.png,hare",
        "file,label,x,y / a,fox,500000,5300000 / b,hare,500010,5300000",
        "image_name,domain,label,geometry / a,n,fox,POINT (3 47) / b,n,hare,POINT (3 48)",
    ],
)
def test_classes_of_whole_images(folder, text):
    assert labels(table(folder, text)) == labels(folder) == CLASSES


def test_kaggles_folder(tmp_path):
    for name in ("part_1/a.png", "part_2/b.png", "test/c.png"):
        put(tmp_path / "jpeg" / name)
    put(tmp_path / "sample_submission.csv", "id,label\nc,fox")
    put(tmp_path / "classes.csv", "id,label\n0,fox\n1,hare")
    file = table(tmp_path, "id,label / a,fox / b,hare")
    assert labels(tmp_path) == labels(file) == CLASSES
    put(tmp_path / "jpeg/part_2/a.png")
    assert "'a' could be" in messages(load_dataset(file), "error")[0]


def test_timelapses_cameras_repeat_their_names(tmp_path):
    for camera in ("north", "south"):
        put(tmp_path / camera / "1.JPG")
    rows = "1.JPG,north,fox / 1.JPG,south,fox / 2.AVI,south,hare"
    table(tmp_path, f"File,RelativePath,Species / {rows}")
    dataset = load_dataset(tmp_path)
    assert [(e.domain, e.label) for e in dataset.examples] == [("north", "fox"), ("south", "fox")]
    assert "a video is left out" in messages(dataset, "warning")[0]


def test_a_table_does_not_displace_folders_of_domains_and_classes(tmp_path):
    image_folders(tmp_path, count=1)
    rows = "0.png,art/cat,tabby / 0.png,photo/cat,manx"
    file = table(tmp_path, f"File,RelativePath,Species / {rows}")
    assert "other classes than the folders" in messages(load_dataset(tmp_path), "error")[0]
    assert load_dataset(tmp_path, columns="label=Species").classes == ["manx", "tabby"]
    assert load_dataset(file).domains == ["cat"]


@pytest.mark.parametrize(
    ("text", "both", "columns", "expected"),
    [
        (
            "file,label,species / a,wild,fox / b,wild,hare",
            "'label' and 'species'",
            "label=species",
            CLASSES,
        ),
        (
            "filename,class,species,xmin,ymin,xmax,ymax / a,x,fox,4,6,20,18 / a,x,hare,20,3,40,15",
            "'class' and 'species'",
            "label=species",
            {"a.png": BOXES["a.png"]},
        ),
        (
            "image,photo,class,x,y / b,a,fox,4,6",
            "'image' and 'photo'",
            "image=photo",
            {"a.png": [("fox", 4, 6)]},
        ),
        (
            "file,objects / a,'[{''bbox'':[4,6,16,12],''label'':''wild'',''species'':''fox''}]'",
            "'label' and 'species'",
            "label=species",
            {"a.png": BOXES["a.png"][:1]},
        ),
        ("image,photo,label / b,a,fox / a,b,hare", "'image' and 'photo'", "image=photo", CLASSES),
        (
            "file,label,x1,y1,x2,y2,bbox / a,fox,1,1,5,5,4 6 16 12",
            r"\(x1, y1, x2, y2\) and \(bbox\)",
            "geometry=bbox",
            {"a.png": BOXES["a.png"][:1]},
        ),
    ],
)
def test_between_two_columns_the_user_decides(folder, text, both, columns, expected):
    (error,) = messages(load_dataset(file := table(folder, text)), "error")
    assert re.search(f"both {both}.*--columns", error)
    assert labels(file, columns=columns) == expected


def test_a_begun_run_keeps_its_reading_of_two_columns(folder):
    text = "filename,class,species,xmin,ymin,xmax,ymax / a,wild,fox,1,1,9,9 / b,wild,hare,1,1,9,9"
    dataset = as_trained_on(load_dataset(table(folder, text)))
    assert (dataset.classes, dataset.examples[0].fields) == (["wild"], {"species": "fox"})
    assert not dataset.problems


def test_splits_under_another_name(folder):
    def splits(file, **flags):
        assert labels(file, **flags)
        return [example.split for example in load_dataset(file, **flags).examples]

    file = table(folder, "file,label,data set / a,fox,Training / b,hare,test")
    assert splits(file) == ["train", "test"]
    assert splits(file, columns="split=") == splits(file, domain_field="data set") == [None] * 2
    for text in (
        "file,label,set,other / a,fox,train,val / b,hare,test,train",
        "image,xmin,ymin,xmax,ymax,set / a,1,1,9,9,train / b,1,1,9,9,test",
    ):
        assert "'split=set'" in messages(load_dataset(table(folder, text)), "error")[0]
        assert splits(file, columns="split=set") == ["train", "test"]


def test_a_turned_box_is_not_read_as_upright(folder):
    text = "file,cx,cy,w,h,angle / a,20,15,16,4,0.0 / b,20,15,16,4,"
    assert labels(table(folder, f"{text}0"))
    assert "may turn the boxes" in messages(load_dataset(table(folder, f"{text}90")), "error")[0]


def test_degrees_are_not_taken_for_points(folder):
    put(folder / "images/c.png")
    file = table(folder, "image,species,x,y / a,fox,12.5,8.1 / b,hare,12.6,8.2 / c,fox,12.6,8.3")
    assert "where it was taken" in messages(load_dataset(file), "error")[0]
    assert labels(file, columns="geometry=") == CLASSES | {"c.png": "fox"}
    assert labels(file, columns="x=x,y=y")["a.png"] == [("fox", 12.5, pytest.approx(8.1))]


def test_places_under_odd_names_do_not_make_a_classifier(folder):
    file = table(folder, "file,label,row,col / a,fox,6,4 / a,fox,3,9 / b,hare,1,2")
    assert "differ in row, col" in messages(load_dataset(file), "error")[0]
    assert labels(file, columns="x=col,y=row")["b.png"] == [("hare", 2, 1)]
    assert labels(file, columns="geometry=") == CLASSES


def test_an_images_size_is_not_taken_for_a_boxs(folder):
    file = table(folder, "file,width,height,x,y / a,40,30,4,6")
    with pytest.raises(UserError, match="those of the images"):
        load_dataset(file)
    assert labels(file, columns="x=x,y=y") == {"a.png": [("object", 4, 6)]}


GERMAN = "Bild,Art,L,O,R,U / a,fox,4,6,20,18 / a,hare,20,3,40,15 / b"
NAMED = {"image": "Bild", "label": "Art", "xmin": "L", "ymin": "O", "xmax": "R", "ymax": "U"}


def test_named_columns_from_python_the_shell_and_a_stored_config(folder, capsys):
    with pytest.raises(UserError, match=r"lacks a column of images.*Bild, Art.*image=NAME"):
        load_dataset(file := table(folder, GERMAN))
    assert labels(file, columns=NAMED) == labels(folder, columns=NAMED) == BOXES
    assert dg.check(file, columns=NAMED, sheets="none")["boxes"] == 2
    flags = [word for pair in NAMED.items() for word in ("--columns", "=".join(pair))]
    assert main(["check", "--dataset", str(file), "--sheets", "none", "--json", *flags]) == 0
    assert json.loads(capsys.readouterr().out)["classes"] == ["fox", "hare"]
    stored = Config(dataset=file, columns=NAMED).model_dump(mode="json")
    assert dataset_of(Config(**stored)).classes == ["fox", "hare"]
    assert load_dataset(file, columns=NAMED | {"label": ""}).classes == ["object"]


def test_named_columns_serve_the_joined_table_that_has_them(folder):
    other = put(folder / "more.csv", "file,label,x1,y1,x2,y2\nc.png,fox,1,1,9,9")
    assert len(load_dataset([table(folder, GERMAN), other], columns=NAMED)) == 3


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ("Bild", "takes pairs"),
        ("picture=Bild", "Unknown role"),
        ("image=Bild,image=Art", "twice"),
        ("image=Bild,xmin=L", "all of one of these"),
        ("image=Bilt", "Did you mean 'Bild'"),
    ],
)
def test_badly_named_columns(folder, columns, cause):
    with pytest.raises(UserError, match=cause):
        load_dataset(table(folder, GERMAN), columns=columns)


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ("'POLYGON ((1 1, 9 9, 1'", "cut short"),
        ("'LINESTRING (1 1, 9 9)'", "a line gives no box"),
        ("'[1, 2, 3]'", "four numbers"),
        ("'{''bbox'': [[1, 2, 3, 4]], ''category'': []}'", "has 0 classes"),
    ],
)
def test_a_bad_cell_is_named_and_spoils_only_its_image(folder, cell, cause):
    dataset = load_dataset(table(folder, f"file,geometry / a,9 9 5 5 / b,{cell}"))
    (error,) = messages(dataset, "error")
    assert len(dataset) == 1 and "row 3" in error and cause in error


def test_a_long_table_of_points_is_read_whole_only_once(folder, monkeypatch):
    rows = "".join(f"a.png,{at % 40}.{at},5\n" for at in range(9000))
    file, reads, read = put(folder / "points.csv", f"image,x,y\n{rows}"), [], text_files.read_text
    monkeypatch.setattr(text_files, "read_text", lambda path: reads.append(path) or read(path))
    assert load_dataset(folder).has_points and reads == [file]


CELLS = {  # The same boxes of a 40 x 30 image.
    "sides": ("geometry", "[[4,6,16,12],[20,3,20,12],[28,18,8,9]]"),
    "corners": ("corners", "[[4,6,20,18],[20,3,40,15],[28,18,36,27]]"),
    "sides in fractions": ("geometry", "[[.1,.2,.4,.4],[.5,.1,.5,.4],[.7,.6,.2,.3]]"),
    "corners in fractions": ("corners", "[[.1,.2,.5,.6],[.5,.1,1,.5],[.7,.6,.9,.9]]"),
    "centres in fractions": ("center", "[[.3,.4,.4,.4],[.75,.3,.5,.4],[.8,.75,.2,.3]]"),
    "centres": ("center", "[[12,12,16,12],[30,9,20,12],[32,22.5,8,9]]"),
}
IN_CELLS = [("object", 4, 6, 20, 18), ("object", 20, 3, 40, 15), ("object", 28, 18, 36, 27)]


@pytest.mark.parametrize("kind", CELLS)
def test_a_cells_boxes_are_read_in_the_one_format_that_fits(tmp_path, kind):
    role, cell = CELLS[kind]
    names = [put(tmp_path / f"{at}.png").name for at in range(6)]
    file = table(tmp_path, " / ".join(["file,bbox", *(f"{name},'{cell}'" for name in names)]))
    assert labels(file) == labels(file, columns=f"{role}=bbox") == dict.fromkeys(names, IN_CELLS)


@pytest.mark.parametrize(
    ("cell", "readings"),
    [
        ("4 6 16 12", {"geometry": (4, 6, 20, 18), "corners": (4, 6, 16, 12)}),
        (".5 .5 .2 .2", {"geometry": (20, 15, 28, 21), "center": (16, 12, 24, 18)}),
    ],
)
def test_between_two_formats_that_fit_the_user_decides(folder, cell, readings):
    file = table(folder, f"file,bbox / a,{cell} / b,0 0 0 0")
    (error,) = messages(load_dataset(file), "error")
    assert re.findall(r"(\w+)=bbox", error) == list(readings)
    for role, box in readings.items():
        assert labels(file, columns=f"{role}=bbox") == {"a.png": [("object", *box)], "b.png": []}


def test_hugging_faces_boxes_are_cocos_unless_any_of_its_splits_shows_otherwise(tmp_path):
    def write(split, boxes):
        record = {"file_name": put(tmp_path / split / f"{split}.png").name, "objects": boxes}
        put(tmp_path / split / "metadata.jsonl", json.dumps(record))

    write("test", {"bbox": [[4, 6, 16, 12]]})
    assert labels(tmp_path)["test.png"] == [("object", 4, 6, 20, 18)]
    write("train", {"bbox": [[20, 3, 40, 15], [28, 18, 36, 27], [25, 20, 30, 25]]})
    assert labels(tmp_path)["test.png"] == [("object", 4, 6, 16, 12)]


def test_a_few_boxes_past_the_edge_do_not_prove_corners(folder):
    boxes = [[1, 1, 10 + at, 20] for at in range(27)] + [[9, at, 38, 20] for at in range(3)]
    (error,) = messages(load_dataset(table(folder, f"file,bbox / a,'{boxes}'")), "error")
    assert "corners=bbox" in error


SCORED = "a,fox,4,6,20,18,0.25 / a,hare,20,3,40,15, / a,owl,1,1,9,9,0.1 / b,owl,1,1,9,9,0.24"


@pytest.mark.parametrize(
    "text",
    [
        f"file,class,x1,y1,x2,y2,Confidence / {SCORED}",
        "file,labels,bboxes,scores / a,'[''fox'',''owl'',''hare'']',"
        "'[[4,6,16,12],[1,1,8,8],[20,3,20,12]]','[0.9,0.1,0.8]' / b,[],[],[]",
        "file,objects / a,'{''bbox'':[[4,6,16,12],[1,1,8,8],[20,3,20,12]],"
        "''label'':[''fox'',''owl'',''hare''],''score'':[0.9,0.1,0.8]}' / b,{}",
        "file,objects / a,'[{''bbox'':[4,6,16,12],''label'':''fox''},"
        "{''bbox'':[20,3,20,12],''label'':''hare'',''conf'':0.9}]' / "
        "b,'[{''bbox'':[1,1,8,8],''label'':''owl'',''conf'':0.1}]'",
    ],
)
def test_a_models_faint_boxes_are_left_out(folder, text):
    assert labels(file := table(folder, text)) == BOXES
    assert "model-labelled" in load_dataset(file).notes[0]
    assert "owl" in load_dataset(file, columns="confidence=").classes


@pytest.mark.parametrize(
    "text",
    [
        f"filename,class,xmin,ymin,xmax,ymax,score / {SCORED}",  # Stored runs kept every box.
        "file,class,x1,y1,x2,y2,score / a,fox,4,6,20,18,90 / a,hare,20,3,40,15,25 / "
        "b,owl,1,1,9,9,9",
    ],
)
def test_the_user_says_whether_a_doubtful_score_is_a_confidence(folder, text):
    dataset = load_dataset(file := table(folder, text))
    assert "confidence=score" in messages(dataset, "error")[0]
    assert "owl" in dataset.classes and not messages(as_trained_on(dataset), "error")
    assert labels(file, columns="confidence=score") == BOXES


def test_a_grade_is_no_confidence(folder):
    file = table(folder, "file,class,x1,y1,x2,y2,score / a,fox,4,6,20,18,0 / b,owl,1,1,9,9,3")
    assert labels(file)["a.png"] and not load_dataset(file).notes
    with pytest.raises(UserError, match="'class' must hold objects' confidences"):
        load_dataset(file, columns="confidence=class")


@pytest.mark.parametrize(
    "text",
    [
        "name,label,is_valid / a,fox,False / b,hare,True",
        "name,fox,hare,is_valid / a,1,0,0 / b,0,1,1",
        "name,x1,y1,x2,y2,is_valid / a,1,1,9,9,FALSE / a,2,2,9,9,FALSE / b,1,1,9,9,TRUE",
    ],
)
def test_fastais_is_valid_gives_the_splits(folder, text):
    assert labels(file := table(folder, text))
    for columns in (None, "split=is_valid"):
        assert [e.split for e in load_dataset(file, columns=columns).examples] == ["train", "val"]


def test_is_valid_may_mean_sound_if_most_rows_have_it(folder):
    put(folder / "images/c.png")
    file = table(folder, "name,label,is_valid / a,fox,1 / b,hare,1 / c,fox,0")
    assert "'split=is_valid'" in messages(load_dataset(file), "error")[0]


@pytest.mark.parametrize(("odd", "column"), [("#DIV/0!,False", "score"), ("5,", "split")])
def test_one_odd_cell_hides_neither_confidences_nor_splits(folder, odd, column):
    rows = f"a,1,1,9,9,0.1,False / b,1,1,9,9,0.9,True / c,1,1,9,9,{odd}"
    dataset = load_dataset(table(folder, f"file,x1,y1,x2,y2,score,is_valid / {rows}"))
    (error,) = messages(dataset, "error")
    assert "row 4" in error and column in error
    assert [(e.split, len(e.boxes)) for e in dataset.examples] == [("train", 0), ("val", 1)]


def with_column(folder, name, cells):
    rows = [f"{put(folder / f'{at}.png').name},c{at % 2},{cell}" for at, cell in enumerate(cells)]
    return table(folder, " / ".join([f"file,label,{name}", *rows]))


def test_a_stray_cell_lets_no_test_image_train(tmp_path):
    file = with_column(tmp_path, "set", ["train", "train", "test", "spare"])
    put(file, file.read_text() + "\nTotal,,4")
    assert labels(file)
    assert [e.split for e in load_dataset(file).examples] == ["train", "train", "test", "spare"]
    file = with_column(tmp_path, "is_valid", ["0.0", "0.0", "0.0", "1.0"])  # As pandas may write.
    assert [e.split for e in load_dataset(file).examples] == ["train", "train", "train", "val"]


@pytest.mark.parametrize(
    ("cells", "asks"),
    [
        (["train", "test", *["extra"] * 10], True),
        (["train", "holdout"] * 6, True),
        (["trainval", "test"] * 6, True),
        (["", "test"] * 6, True),
        (["test", *["blurred", ""] * 6], False),
        (["", *["train"] * 11], False),
    ],
)
def test_the_user_says_whether_a_column_of_some_splits_gives_them(tmp_path, cells, asks):
    file = with_column(tmp_path, "part", cells)
    assert ("'split=part'" in "".join(messages(load_dataset(file), "error"))) == asks
    assert labels(file, columns="split=")


@pytest.mark.parametrize("scores", [(-1, -1), (-1, 1), (-0.3, 0.1), (-1, 0.9)])
def test_a_negative_score_drops_no_box_unasked(folder, scores):
    text = "file,x1,y1,x2,y2,conf / a,4,6,20,18,{} / b,1,1,9,9,{}".format(*scores)
    dataset = load_dataset(table(folder, text))
    assert all(example.box_labels for example in dataset.examples)
    assert "confidence=conf" in messages(dataset, "error")[0]


def test_boxes_drawn_on_larger_copies_do_not_pass_for_corners(tmp_path):
    rows = [f"{put(tmp_path / f'{at}.png').name},{4 + at} 4 {38 - at} 28,80,60" for at in range(8)]
    file = table(tmp_path, " / ".join(["file,bbox,width,height", *rows]))
    assert "geometry=bbox" in messages(load_dataset(file), "error")[0]
