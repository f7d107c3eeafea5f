from dg_keras.data.loading import load_dataset
from tests.data import formats
from tests.data.formats import assert_reported, put

HEADER = "image_id,width,height,bbox,source\n"


def test_rows_gather_by_image_and_images_without_rows_are_counted(tmp_path):
    images = [formats.put_image(tmp_path / "train" / f"{name}.jpg") for name in ("0e1", "b", "c")]
    rows = ['0e1,40,30,"[1.0, 2.0, 3.0, 4.0]",usask_1', "b,40,30,[0 0 5 5],ethz_1"]
    put(tmp_path / "train.csv", HEADER + "\n".join([*rows, '0E1,40,30,"[5,5,1,1]",usask_1']))
    put(tmp_path / "sample_submission.csv", "image_id,PredictionString\n")
    dataset = load_dataset(tmp_path)
    assert [(e.name, e.domain, e.source, e.boxes.tolist()) for e in dataset.examples] == [
        ("0e1", "usask_1", images[0], [[1, 2, 4, 6], [5, 5, 6, 6]]),
        ("b", "ethz_1", images[1], [[0, 0, 5, 5]]),
    ]
    assert dataset.classes == ["wheat_head"]
    assert_reported(dataset, "warning", "c.jpg: an image without a row")


def test_every_malformed_row_is_named_and_spoils_only_its_image(tmp_path):
    bad = {
        "a,40,30,,north": "'bbox' must be",
        "a,40,30,[1 2 x 4],north": "'bbox': 'x'",
        "a,40,30,[1 2 3 4],south": "an earlier row gives this image the source 'north'",
        "a,40,30,[1 2 3 4],": "'source' is empty",
        ",40,30,[1 2 3 4],north": "'image_id' is empty",
    }
    text = HEADER + "\n".join([*bad, "b,40,30,[1 2 3 4],north"])
    dataset = load_dataset(put(tmp_path / "train.csv", text))
    assert [example.name for example in dataset.examples] == ["b"]
    rows = [f"train.csv, row {row}: {text}" for row, text in enumerate(bad.values(), start=2)]
    assert_reported(dataset, "error", *rows)


def test_without_the_source_it_is_a_table_like_any_other(tmp_path):
    (example,) = load_dataset(put(tmp_path / "train.csv", "image_id,bbox\na,[1 2 3 4]\n")).examples
    assert (example.box_labels, example.boxes.tolist()) == (("object",), [[1, 2, 4, 6]])
