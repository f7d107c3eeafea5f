import json
import re
from pathlib import Path

import pytest

from dg_keras.data.loading import load_dataset
from dg_keras.errors import UserError
from tests.cli.test_check import check_json
from tests.data.formats import assert_reported
from tests.data.samples import put

PAGE = Path(__file__).parents[3] / "docs/python.md"
HEAD = "from dg_keras import DomainDataset, Example\n"


def test_the_example_in_the_manual(tmp_path, capsys):
    *_, code = re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.S)
    reader = put(tmp_path / "heads.py", code)
    for farm, heads in [("north", [{"x": 10, "y": 12, "radius": 4}]), ("south", [])]:
        put(tmp_path / f"survey/{farm}.jpg")
        record = {"farm": farm, "plot": 3, "heads": heads}
        put(tmp_path / f"survey/{farm}.json", json.dumps(record))
    north, south = load_dataset(f"{reader}:read", tmp_path).examples
    assert (north.boxes.tolist(), south.boxes.shape) == ([[6, 8, 14, 16]], (0, 4))
    status, summary = check_json(capsys, "--dataset", f"{reader}:read", "--data_dir", tmp_path)
    assert (status, summary["domains"]) == (0, {"north": 1, "south": 1})
    assert (summary["classes"], summary["groups"]) == (["head"], {"north_3": 1, "south_3": 1})


def test_each_faulty_example_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = (
        "[Example('a', 7, 'a.png', boxes=[[1, 2, 3, 4]]), Example('b', 7, 'b.png'), 'c',"
        "Example('d', 7, 'd.png', boxes=[[1, 2]]), Example('e', '', 'e.png', boxes=[])]"
    )
    put(tmp_path / "r.py", f"{HEAD}def read(): return DomainDataset('r', 'detection', {examples})")
    dataset = load_dataset("r.py:read")
    (good,) = dataset.examples
    assert (good.domain, good.source, good.box_labels) == ("7", tmp_path / "a.png", ("object",))
    assert_reported(dataset, "error", "2: 'boxes'", "3: this is a str", "4: 'boxes'", "5: 'domain'")


@pytest.mark.parametrize(
    ("spec", "cause"),
    [("r.py:red", "Did you mean 'read'"), ("r.py:read", "gave a list"), ("s.py:read", "No such")],
)
def test_mistakes(tmp_path, spec, cause):
    put(tmp_path / "r.py", "def read(): return []")
    with pytest.raises(UserError, match=cause):
        load_dataset(f"{tmp_path}/{spec}")


def test_two_images_cannot_share_a_name(tmp_path):
    examples = "[Example('0.jpg', d, f'{d}/0.jpg', label='x') for d in 'ab']"
    body = f"def read(): return DomainDataset('r', 'classification', {examples})"
    reader = put(tmp_path / "r.py", HEAD + body)
    assert_reported(load_dataset(f"{reader}:read"), "error", "another image is named 0.jpg")
