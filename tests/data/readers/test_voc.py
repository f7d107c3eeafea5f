import pytest

from dg_keras.data.loading import load_dataset
from dg_keras.errors import UserError
from tests.data import formats
from tests.data.formats import (
    PICTURES,
    assert_reported,
    content,
    expected,
    put,
    voc_object,
    voc_text,
    write_voc,
)

SOUTH = "Annotations/south/a.xml"


def test_peopleart(real_data):
    dataset = load_dataset(real_data("peopleart_voc"))
    assert (len(dataset), list(dataset.problems)) == (15, [])
    assert (dataset.domains, dataset.classes) == (["Cubism", "cartoon", "photo"], ["person"])
    assert sum(len(example.boxes) for example in dataset.examples) == 47
    [cards] = [example for example in dataset.examples if "card-trick" in example.name]
    assert cards.boxes.tolist() == [[32, 18, 219, 255]]


@pytest.mark.parametrize(
    ("xml", "image"),
    [
        ("{domain}/{stem}.xml", "{domain}/{stem}.png"),
        ("{domain}/Annotations/{stem}.XML", "{domain}/JPEGImages/{stem}.png"),
        ("annotations/{domain}/{stem}.png.xml", "images/{domain}/{stem}.png"),
        ("Annotations/{domain}_{stem}.xml", "JPEGImages/{domain}/{stem}.png"),
    ],
)
def test_layouts(tmp_path, xml, image):
    for p in PICTURES:
        text = voc_text(p).replace("<size>", f"<folder>{p.domain}</folder><size>")
        put(tmp_path / xml.format(**p._asdict()), text)
        formats.put_image(tmp_path / image.format(**p._asdict()), p.size)
    dataset = load_dataset(tmp_path)
    assert (content(dataset), list(dataset.problems)) == (expected(), [])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        pytest.param("a.png", "before_renaming.png", id="stale file name"),
        pytest.param("<name>", "<difficult>1</difficult><name>", id="difficult is kept"),
        pytest.param("</name>", "</name><part><name>leaf</name><bndbox/></part>", id="part"),
        pytest.param("<annotation>", '<annotation xmlns="urn:x">', id="namespace"),
        pytest.param("bndbox", "BndBox", id="letter case"),
        pytest.param(">5<", ">\n 5.0 <", id="padding"),
    ],
)
def test_what_does_not_change_the_boxes(tmp_path, old, new):
    write_voc(tmp_path)
    put(tmp_path / SOUTH, voc_text(PICTURES[2]).replace(old, new))
    assert content(load_dataset(tmp_path)) == expected()


def test_image_sets_give_the_splits(tmp_path):
    write_voc(tmp_path)
    put(tmp_path / "ImageSets/Main/trainval.txt", "north/a\nsouth/a\n")
    put(tmp_path / "ImageSets/Main/val.txt", "south\\a.png\n")
    put(tmp_path / "ImageSets/Main/weed_train.txt", "north/a.png 1\n")
    dataset = load_dataset(tmp_path)
    assert [example.split for example in dataset.examples] == ["train", "unlisted", "val"]
    assert_reported(dataset, "warning", "b.png: an image that no split")


def test_an_image_without_xml_is_counted(tmp_path):
    write_voc(tmp_path)
    formats.put_image(tmp_path / "JPEGImages/south/extra.png")
    formats.put_image(tmp_path / "SegmentationClass/a.png")
    assert_reported(load_dataset(tmp_path), "warning", "extra.png: an image without")


def test_every_malformed_object_is_named(tmp_path):
    write_voc(tmp_path)
    objects = [
        voc_object("weed", [1, 2, 3, 4]),
        voc_object("", [1, 2, 3, 4]),
        voc_object("weed", [1, "two", 3, 4]),
        voc_object("weed", [1, 2, 3, ""]),
        "<object><name>weed</name><polygon/></object>",
    ]
    put(tmp_path / SOUTH, f"<annotation>{''.join(objects)}</annotation>")
    dataset = load_dataset(tmp_path)
    assert content(dataset) == expected(PICTURES[:2])
    assert_reported(
        dataset,
        "error",
        "a.xml, object 2: <name>",
        "object 3: <ymin>: 'two'",
        "object 4: <ymax> is missing",
        "object 5: an object needs exactly one <bndbox>",
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not readable as XML"),
        ("<annotation><object>", "not readable as XML"),
        ("<annotations/>", "the outer element"),
        ("<annotation><item><bndbox/></item></annotation>", "outside any <object>"),
        ('<!DOCTYPE a [<!ENTITY x "y">]><annotation>&x;</annotation>', "entities"),
        pytest.param("<annotation>" + " " * 2000, "over the limit", id="large"),
    ],
)
def test_an_unreadable_file_never_becomes_an_image_without_boxes(
    tmp_path, monkeypatch, text, message
):
    monkeypatch.setattr("dg_keras.data.readers.voc.MAX_XML_BYTES", 1000)
    write_voc(tmp_path)
    put(tmp_path / SOUTH, text)
    dataset = load_dataset(tmp_path)
    assert content(dataset) == expected(PICTURES[:2])
    assert_reported(dataset, "error", message)


def test_two_files_for_one_image_are_an_error(tmp_path):
    write_voc(tmp_path)
    put(tmp_path / "Annotations/south/copy.xml", voc_text(PICTURES[2]))
    assert_reported(load_dataset(tmp_path), "error", "describes a.png too")


def test_a_single_file_asks_for_the_folder(tmp_path):
    write_voc(tmp_path)
    with pytest.raises(UserError, match="Give the data set's folder"):
        load_dataset(tmp_path / SOUTH)


def in_folder_named_voc(root):
    return formats.write_voc(root).rename(root / "voc")


def test_a_folder_of_any_name_finds_the_images_and_the_splits_beside_it(tmp_path):
    folder = in_folder_named_voc(tmp_path)
    put(tmp_path / "ImageSets/Main/train.txt", "north/a\nnorth/b")
    put(tmp_path / "ImageSets/Main/test.txt", "south/a")
    for given in (folder, tmp_path):
        dataset = load_dataset(given)
        assert (content(dataset), list(dataset.problems)) == (expected(), [])
        assert [example.split for example in dataset.examples] == ["train", "train", "test"]


def test_another_neighbour_is_searched_only_if_the_annotations_name_it(tmp_path):
    image = formats.put_image(tmp_path / "june/a.png")
    text = formats.voc_text(formats.PICTURES[0])
    put(tmp_path / "boxes/a.xml", text)
    assert not load_dataset(tmp_path / "boxes").examples[0].source.exists()
    put(tmp_path / "boxes/a.xml", text.replace("<filename>", "<folder>june</folder><filename>"))
    assert load_dataset(tmp_path / "boxes").examples[0].source == image


def test_an_image_that_is_given_by_its_path_keeps_that_name(tmp_path):
    formats.put_image(tmp_path / "images/a.png")
    text = formats.voc_text(formats.PICTURES[0]).replace("a.png", "../images/a.png")
    [example] = load_dataset(put(tmp_path / "voc/a.xml", text).parent).examples
    assert (example.name, example.domain) == ("../images/a.png", "voc")
