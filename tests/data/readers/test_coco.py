import json

import pytest

from dg_keras.data.loading import load_dataset
from dg_keras.errors import UserError
from tests.data import formats
from tests.data.formats import PICTURES, assert_reported, coco_content, content, expected, put


def load(root, coco):
    formats.put_images(root / "images", PICTURES)
    return load_dataset(put(root / "coco.json", json.dumps(coco)))


def test_one_file_per_domain_with_repeated_image_names(tmp_path):
    formats.put_images(tmp_path / "images", PICTURES)
    for domain, split in [("north", "train"), ("south", "test")]:
        own = [picture for picture in PICTURES if picture.domain == domain]
        coco = coco_content(own, lambda picture: f"{picture.stem}.png")
        put(tmp_path / "annotations" / f"{domain}_{split}.json", json.dumps(coco))
    dataset = load_dataset(tmp_path)
    assert content(dataset) == expected()
    assert [(e.name, e.split) for e in dataset.examples] == [
        ("images/north/a.png", "train"),
        ("images/north/b.png", "train"),
        ("images/south/a.png", "test"),
    ]


def test_cocos_own_layout(tmp_path):
    image = formats.put_image(tmp_path / "val2017" / "a.png")
    coco = json.dumps(coco_content(PICTURES[:1], lambda _: "a.png"))
    put(tmp_path / "annotations" / "instances_val2017.json", coco)
    put(tmp_path / "annotations" / "captions_val2017.json", '{"images": [], "annotations": []}')
    [example] = load_dataset(tmp_path).examples
    assert (example.source, example.split, example.domain) == (image, "val", tmp_path.name)


def test_an_images_own_domain_and_split_fields_win(tmp_path):
    coco = coco_content(PICTURES)
    coco["images"][0] |= {"domain": "east", "split": "Validation"}
    placed = [(e.domain, e.split) for e in load(tmp_path, coco).examples]
    assert placed == [("east", "val"), ("north", None), ("south", None)]


def test_other_tools_spellings(tmp_path):
    coco = coco_content(PICTURES, lambda picture: picture.name.replace("/", "\\"))
    coco["annotations"][0] |= {"image_id": "0", "category_id": 1.0}
    coco["annotations"][2]["bbox"] = ["5", "6", "20.0", "40"]
    coco["Images"] = coco.pop("images")
    assert content(load(tmp_path, coco)) == expected()


def test_crowds_are_left_out_with_a_warning(tmp_path):
    coco = coco_content(PICTURES)
    coco["annotations"].append({**coco["annotations"][0], "iscrowd": 1})
    dataset = load(tmp_path, coco)
    assert content(dataset) == expected()
    assert_reported(dataset, "warning", "iscrowd")


def test_every_malformed_element_is_named_and_spoils_only_its_image(tmp_path):
    coco = coco_content(PICTURES)
    good = coco["annotations"][2]
    changes = [
        {"bbox": [1, 2, 3]},
        {"bbox": [1, 2, float("nan"), 4]},
        {"bbox": [1, 2, True, 4]},
        {"category_id": 9},
        {"image_id": 9},
    ]
    coco["annotations"] += [*({**good, **change} for change in changes), None]
    coco["images"] += [{"id": 0, "file_name": "c.png"}, {"id": 5}]
    dataset = load(tmp_path, coco)
    assert content(dataset) == expected(PICTURES[:2])
    assert_reported(
        dataset,
        "error",
        "coco.json, annotations[3]: 'bbox' must be",
        "annotations[4]: 'bbox': 'nan'",
        "annotations[5]: 'bbox': 'True'",
        "annotations[6]: no category has the id 9",
        "annotations[7]: no image has the id 9",
        "annotations[8]: 'image_id' is missing",
        "images[3]: the id 0 is used twice",
        "images[4]: 'file_name' is missing",
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"images": [\n{"id": 1', "line 2: not valid JSON"),
        ('{"images": [], "categories": []}', "no list named 'annotations'"),
        ("[]", "no list named 'images'"),
        ('{"images": [], "images": []}', "'images' twice"),
        pytest.param("[" * 200_000, "nested", id="deep"),
    ],
)
def test_unreadable_files_say_why(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        load_dataset(put(tmp_path / "coco.json", text))


def test_a_file_in_a_folder_of_any_name_finds_the_images_beside_that(tmp_path):
    folder = formats.write_coco(tmp_path).parent.rename(tmp_path / "export")
    assert content(load_dataset(folder)) == expected()
