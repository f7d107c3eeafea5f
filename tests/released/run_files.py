"""Reading and comparing run folders without the code under test."""

import csv
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

NUMBER = re.compile(r"-?\d+(?:\.\d+)?(?:e[-+]?\d+)?")


def final_state(run):
    """Every array of the last checkpoint: network, algorithm, optimiser and best model."""
    with np.load(max(Path(run).glob("checkpoint/step_*.npz"))) as arrays:
        return {key: arrays[key] for key in arrays if key != "progress"}


def history(run):
    return [json.loads(line) for line in Path(run, "history.jsonl").read_text().splitlines()]


def results(run):
    return json.loads((run / "results.json").read_text())


def times_of(folder):
    """A folder's time changes even for a file that came and went."""
    return {path: path.stat().st_mtime_ns for path in (folder, *folder.rglob("*"))}


def checkpoint(run, step):
    return run / f"checkpoint/step_{step:09}.npz"


def rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def numbers(text):
    return [float(number) for number in NUMBER.findall(text)]


def without_counts(scores):
    if not isinstance(scores, dict):
        return scores
    return {k: without_counts(v) for k, v in scores.items() if not k.startswith("count_")}


def assert_same_table(path, expected_path):
    """But for rounding, and for columns that were added since."""
    found, expected = rows(path), rows(expected_path)
    assert expected
    for row, wanted in zip(found, expected, strict=True):
        for column, text in wanted.items():
            assert NUMBER.sub("#", row[column]) == NUMBER.sub("#", text)
            assert numbers(row[column]) == pytest.approx(numbers(text), rel=1e-3, abs=1e-5)


def assert_holds(found, expected):
    """But for rounding, and for keys that were added since."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_holds(found[key], value)
    else:
        assert found == (pytest.approx(expected, 1e-4) if type(expected) is float else expected)


def assert_same_scores(splits, run, was_capped=False):
    """Errors of counts that were capped then are rightly others now."""
    stored = results(run)["splits"]
    assert stored
    assert_holds(splits, without_counts(stored) if was_capped else stored)


def assert_same_ending(run, expected, was_capped=False):
    state, wanted = final_state(run), final_state(expected)
    assert state.keys() == wanted.keys()
    for key, array in wanted.items():
        np.testing.assert_allclose(state[key], array, rtol=1e-5, atol=1e-7, err_msg=key)
    assert [row["step"] for row in history(run)] == [row["step"] for row in history(expected)]
    assert_same_scores(results(run)["splits"], expected, was_capped)
    if not was_capped:
        assert_same_table(run / "predictions/test.csv", expected / "predictions/test.csv")


def assert_went_on(run, original, step):
    """Starting again would reach the same weights, but rewrite this checkpoint and its timing."""
    assert checkpoint(run, step).read_bytes() == checkpoint(original, step).read_bytes()


def assert_extended(run, original, steps):
    """To `steps`, which is at most one logged step further."""
    before = results(original)["steps"]
    assert results(run)["steps"] == history(run)[-1]["step"] == steps > before
    assert history(run)[:-1] == history(original)
    assert results(run / f"earlier/steps_{before}") == results(original)
    assert_went_on(run, original, before)
    old, new = final_state(original), final_state(run)
    assert any((new[key] != old[key]).any() for key in old if key.startswith("network/"))


def forget_last_step(run):
    for path in (max(run.glob("checkpoint/*.npz")), run / "results.json", run / "model.keras"):
        path.unlink()
    shutil.rmtree(run / "predictions")


def scores_in(report):
    """Without intervals and verdicts, which better statistics may change."""
    columns = ("method", "fold", "split", "quantity", "domain", "mean", "by_seed")
    return {tuple(row[column] for column in columns) for row in rows(report)}


def assert_same_answers(folder, expected):
    """Both hold what `predict --out found.csv` wrote."""
    assert any(row["score"] for row in rows(expected / "found.csv"))
    for path in expected.glob("[!.]*"):
        assert_same_table(Path(folder, path.name), path)


def assert_same_report(folder, expected):
    assert all((folder / f"report.{kind}").stat().st_size for kind in ("html", "md", "tex"))
    assert set() < scores_in(expected / "report.csv") <= scores_in(folder / "report.csv")
