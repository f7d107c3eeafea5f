"""YAML: names keep their spelling, numbers stay numbers, and no key is given twice."""

from pathlib import Path
from typing import Any, Literal

import pytest
import yaml

from dg_keras.config.keys import Config
from dg_keras.data.io.yaml_files import as_wanted, parse, read_mapping
from dg_keras.data.loading import load_dataset
from dg_keras.errors import UserError
from dg_keras.training.request import resolve
from tests.data.samples import put

NAMES = ["010", "01", "08", "1_2", "2024-06-12", "2024-13-45", "1.10", "no", "On", "true", "12:30"]
NAMES += ["0x1F", "0x_", "+1", "1.", ".inf", "1.0e+3", "7", "="]
ROOT = Path(__file__).parents[2]


def configured(tmp_path, text):
    (tmp_path / "c.yaml").write_text(text)
    return resolve(Config(preset=tmp_path / "c.yaml"))


@pytest.mark.parametrize("name", NAMES)
def test_a_name_keeps_its_spelling(tmp_path, name):
    config = configured(tmp_path, f"unseen: {name}\nval_domains: [a, {name}]\nout: {name}")
    assert (config.unseen, config.val_domains, config.out) == ((name,), ("a", name), name)


@pytest.mark.parametrize("form", ["[{}]", "{{{}}}"])
def test_yolo_classes_keep_their_spelling(tmp_path, form):
    items = NAMES if form == "[{}]" else [f"{at:02}: {name}" for at, name in enumerate(NAMES)]
    put(tmp_path / "data.yaml", f"test: false\nnames: {form.format(', '.join(items))}")
    put(tmp_path / "images/a.png")
    put(tmp_path / "labels/a.txt", "\n".join(f"{at} .5 .5 .2 .2" for at in range(len(NAMES))))
    dataset = load_dataset(tmp_path)
    assert dataset.examples[0].box_labels == tuple(NAMES)
    assert not dataset.problems


def test_numbers_booleans_and_null_are_still_those(tmp_path):
    text = "steps: 1_000\nseed: 010\nlr: 0.10\ntile: Yes\nfreeze: no\nhidden: 0x10\ndetector: ~"
    config = configured(tmp_path, text)
    found = [config.steps, config.seed, config.lr, config.tile, config.freeze, config.hidden]
    assert repr(found) == "[1000, 10, 0.1, True, 'none', (16,)]"
    assert config.detector is None


@pytest.mark.parametrize(
    ("annotation", "text", "expected"),
    [
        (str | None, "010", "010"),
        (str | None, "null", None),
        (Literal["on", "off"], "off", "off"),
        (list[Path], "[1.10]", ["1.10"]),
        (dict[str, float] | None, "{010: 0.50}", {"010": 0.5}),
        (Literal["auto"] | float, "0.50", 0.5),
        (Any, "[no, 1_0, {a: True}]", [False, 10, {"a": True}]),
    ],
)
def test_a_methods_setting_follows_its_annotation(annotation, text, expected):
    kept = resolve(Config(own=parse(text, "--set"))).settings["own"]
    value = as_wanted(kept, annotation)
    assert (value, yaml.safe_dump(value)) == (expected, yaml.safe_dump(expected))


@pytest.mark.parametrize(
    "path", [*sorted(ROOT.glob("configs/*.yaml")), ROOT / "tests/fixtures/format_1/run/config.yaml"]
)
def test_presets_and_stored_configs_read_as_pyyaml_reads_them(path):
    expected = yaml.safe_load(path.read_text())
    assert repr(as_wanted(read_mapping(path))) == repr(expected)


def test_what_a_run_writes_comes_back():
    written = {"names": NAMES, "numbers": [1e-5, 1e22, 0.1, -3, 0, True, None], "tab": "a\tb"}
    assert as_wanted(parse(yaml.safe_dump(written), "config.yaml")) == written


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lr: 1\nseed: 2\nlr: 3", "lr twice, on lines 1 and 3"),
        ("mldg: {alpha: 1, 'alpha': 2}", "alpha twice"),
        ("names: {1: a, 01: b}", "01 twice"),
        ("names: {1: a, '1': b}", "1 twice"),
    ],
)
def test_a_key_given_twice_is_an_error(text, message):
    with pytest.raises(UserError, match=message):
        parse(text, "c.yaml")


def test_a_merged_key_may_be_overridden():
    text = "a: &a {x: 1, y: 2}\nb: &b {<<: *a, x: 3}\nc: {<<: *b, y: 4}"
    assert parse(text, "c.yaml")["c"] == {"x": 3, "y": 4}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("mldg:\n\talpha: 1\n  beta: 2", "Line 2 is indented with a tab"),
        ("lr:\xa01\nsteps: 2", "Line 1 has a no-break"),
        ("lr:\xa01", "Line 1 has a no-break"),
        ("```yaml\nlr: 1\n```", "Line 1 is a Markdown fence"),
    ],
)
def test_a_cause_that_cannot_be_seen_is_named(tmp_path, text, cause):
    (tmp_path / "c.yaml").write_text(text, encoding="utf-8")
    with pytest.raises(UserError, match=cause):
        read_mapping(tmp_path / "c.yaml")


@pytest.mark.parametrize(
    "text",
    [
        *(f"!!{tag} a: 1" for tag in ("seq", "map", "set", "omap", "pairs", "merge", "unknown")),
        *("a: &a [*a]", "&a {b: *a}", "a: !!timestamp [1]", "a: !!binary YQ==", "[a]: 1"),
    ],
)
def test_yaml_that_is_no_plain_data_is_refused(text):
    with pytest.raises(UserError, match=r"c\.yaml is not plain YAML"):
        parse(text, "c.yaml")
