"""Labels that lie in the data are read, or stop the command. They are never passed over."""

import json

import pytest

from dg_keras.data.loading import load_dataset
from tests.data import formats
from tests.data.formats import messages, put, put_image

NAMES = [
    f"{site}/{kind}/{site}_{kind}{n}.png" for site in "ab" for kind in ("cat", "dog") for n in "012"
]


def errors(path, **flags):
    return " ".join(messages(load_dataset(path, **flags), "error"))


def herd(tmp_path, column, first="goat", second="sheep", image="image_path"):
    rows = "".join(f"{n},2,2,12,12,{first}\n{n},20,20,40,40,{second}\n" for n in range(4))
    return put(tmp_path / "herd.csv", f"{image},xmin,ymin,xmax,ymax,{column}\n{rows}")


@pytest.mark.parametrize("image", ["image_path", "image_name"])
@pytest.mark.parametrize("column", ["label", "labels", "Species", "Category Name"])
def test_a_column_of_classes_by_a_known_name(tmp_path, column, image):
    dataset = load_dataset(herd(tmp_path, column, image=image))
    assert [example.box_labels for example in dataset.examples] == [("goat", "sheep")] * 4


@pytest.mark.parametrize(
    ("column", "values", "stops"),
    [
        *((column, "ab", True) for column in ("Tierart", "size_class", "FieldSpecies")),
        *((column, "01", True) for column in ("kind", "class_index")),
        *((column, "01", False) for column in ("occluded", "class_score")),
        ("labelled_by_user", "ab", False),
        ("x", "aa", False),
    ],
)
def test_a_column_that_may_hold_classes(tmp_path, column, values, stops):
    assert ("rename it 'class'" in errors(herd(tmp_path, column, *values))) == stops


def test_numbered_classes_of_which_each_image_has_one(tmp_path):
    rows = "image,xmin,ymin,xmax,ymax,plant_class\na,1,1,5,5,0\nb,1,1,5,5,1"
    assert "rename it 'class'" in errors(put(tmp_path / "plants.csv", rows))


@pytest.mark.parametrize("column", ["species", "crop"])
def test_a_column_that_gives_the_domains_holds_no_classes(tmp_path, column):
    rows = f"image,xmin,ymin,xmax,ymax,{column}\na,1,1,5,5,rye\nb,1,1,5,5,oat"
    dataset = load_dataset(put(tmp_path / "heads.csv", rows), domain_field=column)
    assert (dataset.classes, dataset.domains, dataset.problems) == (["object"], ["oat", "rye"], [])


def test_a_manifests_further_columns(tmp_path):
    rows = "image_name,domain,BoxesString,species\na,n,1 1 5 5,rye\nb,n,1 1 5 5,oat"
    file = put(tmp_path / "boxes.csv", rows)
    assert "rename it 'LabelsString'" in errors(file)
    assert not errors(file, domain_field="Species")
    file = put(tmp_path / "classes.csv", "image_name,domain,label,x1,y1,x2,y2\na,n,rye,1,1,5,5")
    assert load_dataset(file).examples[0].boxes.tolist() == [[1, 1, 5, 5]]


def test_kaggles_table_with_classes(tmp_path):
    rows = 'image_id,bbox,source,label\na,"[1,1,4,4]",n,rye\na,"[5,5,4,4]",n,oat'
    assert load_dataset(put(tmp_path / "train.csv", rows)).examples[0].box_labels == ("rye", "oat")


@pytest.mark.parametrize(
    "objects",
    [
        {"bbox": [[2, 2, 10, 10], [20, 5, 6, 7]], "categories": [0, 1]},
        [{"bbox": [2, 2, 10, 10], "label": 0}, {"bbox": [20, 5, 6, 7], "label": 1}],
    ],
)
def test_hugging_faces_boxes(tmp_path, objects):
    for folder in ("train/left", "train/right", "test/left"):
        put_image(tmp_path / folder / "a.png")
        put(
            tmp_path / folder / "metadata.jsonl",
            json.dumps({"file_name": "a.png", "objects": objects}),
        )
    dataset = load_dataset(tmp_path)
    assert [(e.split, e.box_labels, e.boxes.tolist()) for e in dataset.examples] == [
        (split, ("0", "1"), [[2, 2, 12, 12], [20, 5, 26, 12]])
        for split in ("test", "train", "train")
    ]


@pytest.fixture
def pets(tmp_path):
    for name in NAMES:
        put_image(tmp_path / name)
    return tmp_path


def table(header, cell):
    return "\n".join([header, *(f"{name},{cell(name)}" for name in NAMES)])


def test_hugging_faces_labels_outrank_folders_unless_they_repeat_them(pets):
    put(pets / "metadata.csv", table("file_name,label", lambda name: name[-5]))
    assert [example.label for example in load_dataset(pets).examples] == list("012" * 4)
    put(pets / "metadata.csv", table("file_name,label", lambda name: int("cat" in name)))
    assert (load_dataset(pets).classes, errors(pets)) == (["cat", "dog"], "")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("all.csv", table("image_name,label", lambda name: name[-5])),
        ("a/metadata.csv", table("file_name,species", lambda name: name[-5])),
        ("all.csv", table("image,x,y,w,h", lambda _: "1,1,5,5")),
        ("all.csv", table("image,class,xmin,ymin,xmax,ymax", lambda _: "cat,1,1,5,5")),
        ("export.json", json.dumps([{"file": name, "detections": []} for name in NAMES])),
        ("via.json", '{"_via_settings": {}}'),
        ("annotations.xml", ""),
        ("labels.xlsx", "PK"),
    ],
)
def test_a_file_of_labels_among_class_folders(pets, name, text):
    file = put(pets / name, text)
    assert errors(pets).startswith(str(file))


@pytest.mark.parametrize(
    ("suffix", "text", "stops"),
    [
        (".txt", "Car 0 0 -1.5 10 12 30 28", True),
        (".png.json", '{"objects": []}', True),
        (".txt", "a photo of 2 pets", False),
        (".png.json", '{"title": "a pet"}', False),
    ],
)
def test_a_file_beside_each_image(pets, suffix, text, stops):
    for name in NAMES:
        put(pets / name.replace(".png", suffix), text)
    assert ("12 images have labels" in errors(pets)) == stops


@pytest.mark.parametrize(
    ("record", "stops"),
    [
        ('{"species": "KIND"}', False),
        ('{"species": "fox", "folder": "KIND"}', True),
        ('{"species": "KIND", "bbox": [1, 1, 5, 5]}', True),
    ],
)
def test_a_file_beside_each_image_may_repeat_its_folders_class(pets, record, stops):
    for name in NAMES:
        put(pets / name.replace(".png", ".json"), record.replace("KIND", name.split("/")[1]))
    assert bool(errors(pets)) == stops


def test_labelmes_boxes_in_folders_of_their_classes(tmp_path):
    places = [(site, kind) for site in "ab" for kind in ("cat", "dog")]
    pictures = [formats.Picture("/".join(p), "1", (40, 30), [[1, 2, 9, 9]], [p[1]]) for p in places]
    formats.write_labelme(tmp_path, pictures)
    dataset = load_dataset(tmp_path / "images")
    assert [example.boxes.tolist() for example in dataset.examples] == [[[1, 2, 9, 9]]] * 4


def test_files_that_add_no_labels_do_no_harm(pets):
    put(pets / "sites.csv", table("image,site,date", lambda name: f"{name[0]},2024"))
    put(pets / "index.csv", table("image,label", lambda name: int("cat" in name)))
    put(pets / "README.txt", f"Classes: cat and dog. See {NAMES[0]}.")
    assert not load_dataset(pets).problems
    side = put(pets / "breeds.csv", table("image,species", lambda name: name[-5]))
    assert not errors(pets, side_csv=side, domain_field="species")


@pytest.mark.parametrize(
    ("names", "stops"),
    [
        *(
            (form.format(1) + "," + form.format(2), True)
            for form in (
                "2024-06-1{}",
                "2024061{}_1030",
                "1{}.6.2024",
                "24061{}",
                "June {}",
                "1{}jun2024",
                "flight_2024_06_1{}",
                "202{}",
                "shard_{}",
                "10{}MEDIA",
                "flight {}",
            )
        ),
        ("images", True),
        *(
            (names, False)
            for names in (
                "0,1,2",
                "00010,00011",
                "n01440764,n02019213",
                "stage_1,stage_2",
                "mayfly,marten",
                "10-19,20-29",
                "may,oak,ash",
                "class_2023,class_2024",
            )
        ),
    ],
)
def test_folders_that_are_no_classes(tmp_path, names, stops):
    for site in ("north", "south"):
        for name in names.split(","):
            put_image(tmp_path / site / name / "1.png")
    assert ("no classes" in errors(tmp_path)) == stops


@pytest.mark.parametrize("folders", [("north", "south"), ("train", "test")])
@pytest.mark.parametrize("form", ["day{}", "week_{}", "part {}"])
@pytest.mark.parametrize(("later", "severity"), [((3, 5), "warning"), ((4, 6), "error")])
def test_days_are_stages_of_growth_if_they_recur(tmp_path, folders, form, later, severity):
    for folder, numbers in zip(folders, [(3, 5), later], strict=True):
        for number in numbers:
            put_image(tmp_path / folder / form.format(number) / "1.png")
    assert [problem.severity for problem in load_dataset(tmp_path).problems] == [severity]
