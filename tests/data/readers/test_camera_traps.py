"""COCO Camera Traps and MegaDetector's results, after their specifications."""

import json

import pytest

from dg_keras.cli import main
from dg_keras.data.loading import load_dataset
from dg_keras.data.splits.splitting import split_dataset
from dg_keras.errors import UserError
from tests.data.formats import assert_reported, put, put_image

CLASSES = ["empty", "fox", "hare", "animal"]
BOX, CORNERS = {"bbox": [10, 3, 20, 15]}, [[10, 3, 30, 18]]


def seen(name, **more):
    return {"category_id": CLASSES.index(name), **more}


def write_traps(root, frames, name="traps.json"):
    """`frames` has each image's further keys and its annotations, by its name."""
    content = {
        "images": [
            {"id": id_, "file_name": f"{id_}.jpg", "location": "A", **keys}
            for id_, (keys, _) in frames.items()
        ],
        "annotations": [{"image_id": id_, **a} for id_, (_, own) in frames.items() for a in own],
        "categories": [{"id": id_, "name": label} for id_, label in enumerate(CLASSES)],
    }
    for id_ in frames:
        put_image(root / f"{id_}.jpg")
    return put(root / name, json.dumps(content))


def labels(dataset):
    return {e.source.stem: e.label or e.boxes.tolist() for e in dataset.examples}


def test_only_a_frame_that_is_called_empty_is_background(tmp_path):
    frames = {
        "boxed": ({}, [seen("fox", **BOX), seen("fox")]),
        "relative": ({}, [seen("hare", bbox_relative=[0.25, 0.1, 0.5, 0.5])]),
        "empty": ({}, [seen("empty")]),
        "later/unboxed": ({}, [seen("fox")]),
        "half": ({}, [seen("fox", **BOX), seen("hare")]),
        "unseen": ({}, []),
        "corrupt": ({"corrupt": True}, [seen("fox", **BOX)]),
    }
    write_traps(tmp_path, frames)
    put(tmp_path / "corrupt.jpg", "")
    dataset = load_dataset(tmp_path)
    assert labels(dataset) == {"boxed": CORNERS, "relative": CORNERS, "empty": []}
    assert_reported(dataset, "error")
    assert_reported(dataset, "warning", "no box is left out (2", "without annot", "corrupt")


def test_a_file_of_only_empty_frames_joins_those_with_boxes(tmp_path):
    write_traps(tmp_path, {"a": ({}, [seen("fox", **BOX)])}, "north.json")
    write_traps(tmp_path, {"b": ({"location": "B"}, [seen("empty")])}, "south.json")
    dataset = load_dataset(tmp_path)
    assert (labels(dataset), list(dataset.problems)) == ({"a": CORNERS, "b": []}, [])


def test_where_few_frames_have_boxes_the_species_are_classes(tmp_path):
    frames = {
        "a": ({}, [seen("fox", **BOX), seen("fox", **BOX)]),
        "b": ({}, [seen("hare", sequence_level_annotation=True)]),
        "c": ({}, [seen("empty")]),
        "d": ({}, [seen("fox"), seen("hare")]),
    }
    dataset = load_dataset(write_traps(tmp_path, frames))
    assert labels(dataset) == {"a": "fox", "b": "hare", "c": "empty"}
    assert_reported(dataset, "error")
    assert_reported(dataset, "warning", "images[3]: an image of several classes")
    assert "Only 1 of 3" in dataset.notes[0] and "whole sequences" in dataset.notes[1]


def test_a_class_of_every_frame_is_no_second_species(tmp_path):
    frames = {name: ({}, [seen("animal"), seen(name)]) for name in ("fox", "hare")}
    assert labels(load_dataset(write_traps(tmp_path, frames))) == {"fox": "fox", "hare": "hare"}


def bursts(**keys_by_frame):
    return {
        f"{burst}_{frame}": (
            {"seq_id": burst, **{key: own(burst, frame) for key, own in keys_by_frame.items()}},
            [seen(CLASSES[1 + burst % 2])],
        )
        for burst in range(20)
        for frame in range(3)
    }


def sequences(splits):
    return {name: {e.fields["seq_id"] for e in part} for name, part in splits.parts.items()}


def test_no_drawn_split_divides_a_sequence(tmp_path):
    dataset = load_dataset(write_traps(tmp_path, bursts()))
    for seed in range(3):
        parts = sequences(split_dataset(dataset, unseen=["none"], seed=seed))
        assert parts["val"] and parts["val"].isdisjoint(parts["train"])
    parts = sequences(split_dataset(dataset, unseen=["none"], rule=1))  # As stored runs have it.
    assert not parts["val"].isdisjoint(parts["train"])


def test_a_sequence_that_the_datas_own_test_shares_does_not_train(tmp_path):
    frames = bursts(split=lambda burst, frame: "test" if burst < 2 and frame else "train")
    splits = split_dataset(load_dataset(write_traps(tmp_path, frames)))
    assert len(splits.parts["test"]) == 4
    assert {e.fields["seq_id"] for e in splits.sources} == set(map(str, range(2, 20)))


def test_a_location_in_several_folders_asks_to_be_the_domain(tmp_path):
    frames = {"may/a": ({}, [seen("fox")]), "june/b": ({}, [seen("hare")])}
    file = write_traps(tmp_path, frames)
    assert_reported(load_dataset(file), "warning", "--domain_field location")
    dataset = load_dataset(file, domain_field="location")
    assert (dataset.domains, list(dataset.problems)) == (["A"], [])


def found(confidence, **more):
    return {"category": "1", "conf": confidence, "bbox": [0.25, 0.1, 0.5, 0.5], **more}


def write_results(root, images, **more):
    content = {"images": images, "detection_categories": {"1": "animal", "2": "person"}, **more}
    return put(root / "md.json", json.dumps(content))


@pytest.mark.parametrize(
    ("info", "threshold"),
    [
        ({}, 0.2),
        ({"detector": "md_v4.1.0.pb"}, 0.8),
        ({"detection_completion_time": "2021-07-14 14:57:28"}, 0.8),
        ({"detection_completion_time": "2023-07-14 14:57:28"}, 0.2),
        ({"detection_completion_time": "07/14/2023"}, 0.2),
        ({"detector": "md_v1000.0.0-spruce.pt"}, 0.2),
        ({"detector_metadata": {"typical_detection_threshold": 0.5}}, 0.5),
    ],
)
def test_a_box_needs_the_confidence_that_suits_its_model(tmp_path, info, threshold):
    put_image(tmp_path / "a.jpg")
    faint = found(threshold - 0.01, category="2")
    # Removing repeats makes a confidence negative. An unlisted category is no detection.
    detections = [found(threshold), faint, found(-0.9), found(0.9, category="7")]
    write_results(tmp_path, [{"file": "a.jpg", "detections": detections}], info=info)
    dataset = load_dataset(tmp_path)
    assert (labels(dataset), dataset.domains) == ({"a": CORNERS}, [tmp_path.name])
    assert f"model-labelled: those with a confidence of {threshold} or" in dataset.notes[0]


def test_results_from_another_machine_with_failures_and_videos(tmp_path):
    names = ["north/DCIM/100RECNX/1.JPG", "south/DCIM/100RECNX/1.JPG", "west/2.JPG", "west/3.AVI"]
    images = [{"file": "D:\\traps\\" + n.replace("/", "\\"), "detections": []} for n in names]
    images[0] |= {"detections": [found(0.9)], "failure": None}
    images[2] |= {"detections": None, "failure": "Failure image access"}
    images[3] |= {"detections": [found(0.9, frame_number=0)]}
    for name in names[:3]:
        put_image(tmp_path / name)
    write_results(tmp_path, images)
    dataset = load_dataset(tmp_path)
    read = [(e.name, e.domain, e.boxes.tolist()) for e in dataset.examples]
    assert read == [(names[0], "north", CORNERS), (names[1], "south", [])]
    assert_reported(dataset, "error")
    assert_reported(dataset, "warning", "images[2]: an image on which", "images[3]: a video")


def test_a_sure_species_names_its_box(tmp_path):
    put_image(tmp_path / "a.jpg")
    guesses = [[["0", 0.9], ["1", 0.1]], [["0", 0.4]], [["1", 0.9]], []]
    images = [{"file": "a.jpg", "detections": [found(0.9, classifications=g) for g in guesses]}]
    file = write_results(tmp_path, images, classification_categories={"0": "fox", "1": "blank"})
    assert load_dataset(file).examples[0].box_labels == ("fox", "animal", "animal")


def test_a_score_against_a_models_boxes_says_so(tmp_path, capsys):
    put_image(tmp_path / "a.jpg")
    file = write_results(tmp_path, [{"file": "a.jpg", "detections": [found(0.9)]}])
    answers = put(tmp_path / "answers.csv", "image_name,score,x1,y1,x2,y2\na.jpg,0.9,10,3,30,18")
    assert main(["evaluate", "--dataset", str(file), "--predictions", str(answers)]) == 0
    assert "model-labelled" in capsys.readouterr().err


def test_malformed_results_say_why(tmp_path):
    records = [
        {"file": "a.jpg"},
        {"file": "a.jpg", "detections": [found("high")]},
        {"file": "a.jpg", "detections": [found(0.9, classifications=["fox"])]},
    ]
    file = write_results(tmp_path, records)
    with pytest.raises(UserError, match="folder that MegaDetector was run on"):
        load_dataset(file)
    put_image(tmp_path / "a.jpg")
    assert_reported(load_dataset(file), "error", "[0]: 'detections'", "[1]: 'conf'", "[2]: 'class")
