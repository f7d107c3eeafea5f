"""An interval stands only on a random sample, also when the counting stops early."""

import csv
from collections import Counter

import numpy as np
import pytest

from dg_keras.assess import sample
from dg_keras.assess.classifier import Labels
from dg_keras.assess.detector import Counts
from dg_keras.assess.estimates import PairedAnswers
from dg_keras.assess.hand_check import HandCheck

SIZES = {"large": 300, "middle": 40, "small": 20}
NAMES = [f"{field}/{at}.jpg" for field, size in SIZES.items() for at in range(size)]
NAMED = {name: name.encode() for name in NAMES}
SAID = {name: Counter(ear=20) for name in NAMES}
TRUE = {name: 20 if name.startswith("large") else 50 for name in NAMES}


def rows_of(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.fixture
def check(tmp_path):
    """Counts the images of these names, or these rows of the sheet that is drawn by field."""
    side = tmp_path / "side.csv"
    side.write_text("\n".join(["image,field,area", *(f"{n},{n.split('/')[0]},2" for n in NAMES)]))

    def assess(checked=None, were_trained_on=None, **flags):
        flags = {"checked": checked, "side_csv": side, "total_by": "field", **flags}
        return HandCheck(NAMED, Counts(["ear"]), tmp_path, **flags).compare(SAID, were_trained_on)

    def with_counts(which, **keys):
        names = assess().sample[which] if isinstance(which, slice) else which
        sheet = tmp_path / "counted.csv"
        sheet.write_text("\n".join(["image_name,count", *(f"{n},{TRUE[n]}" for n in names)]))
        return assess(sheet, **keys)

    return with_counts


def test_the_groups_take_turns_in_the_sheet(check, tmp_path):
    check(slice(20))
    fields = [row["image_name"].split("/")[0] for row in rows_of(tmp_path / "to_check.csv")]
    assert all(set(fields[at : at + 3]) == set(SIZES) for at in range(0, 18, 3))


@pytest.mark.parametrize("rows", [5, 6, 10, 14, 15, 20])
def test_stopping_early_weighs_each_group_by_its_size(check, rows):
    found = check(slice(rows))
    assert found.entries["checked"]["as_drawn"]
    total = found.entries["total"]
    assert (total["estimate"], total["basis"]) == (300 * 20 + 60 * 50, "checked")


@pytest.mark.parametrize(
    ("sizes", "rows"), [([400, 30], 5), ([300, 40, 40, 20], 9), ([200] + [15] * 9, 6)]
)
def test_the_interval_covers_when_the_counting_stops_early(sizes, rows):
    random, covered, errors = np.random.default_rng(0), [], []
    field = np.repeat(range(len(sizes)), sizes)
    true = random.poisson(random.gamma(8, 5, len(field)))
    said = random.binomial(true, np.where(field, random.uniform(0.3, 0.7, len(sizes))[field], 0.95))
    for _ in range(150):
        queue = random.permutation(len(field))
        strata = [np.flatnonzero(field[queue] == each) for each in range(len(sizes))]
        done = set(sample.in_sheet_order(strata)[:rows])
        answers = [{"count": n} if at in done else None for at, n in enumerate(true[queue])]
        paired = PairedAnswers([{"ear": n} for n in said[queue]], answers, strata)
        estimate, low, high = Counts([]).estimates(paired, [])[0].main.interval
        covered.append(low <= true.sum() <= high)
        errors.append(estimate / true.sum() - 1)
    assert np.mean(covered) >= 0.94 and abs(np.mean(errors)) < 0.03


@pytest.mark.parametrize("whole_group", [False, True])
def test_images_chosen_by_eye_are_marked_wherever_their_interval_stands(check, whole_group):
    drawn = check(slice(20)).sample
    found = check([n for n in drawn if "small" in n] if whole_group else NAMES[::25])
    assert found.entries["total"]["basis"] == "not_random"
    assert {group["total"]["basis"] for group in found.entries["groups"]} == {"not_random"}
    assert {row["basis"] for row in rows_of(found.files["estimates"])} == {"not_random"}
    assert all(row[2].startswith("not valid") for row in found.table[1:])
    with_limits = [words for words in found.sentences if ")" in words]
    assert len(with_limits) == 5 and all("not valid" in words for words in with_limits)


def test_a_total_is_marked_if_the_model_was_fitted_to_its_very_sample(check):
    drawn = {NAMED[name] for name in check(slice(20)).sample}
    found = check(slice(20), were_trained_on=lambda sources: [each in drawn for each in sources])
    assert (found.entries["total"]["basis"], found.entries["checked"]["learnt"]) == (
        "trained_on",
        20,
    )
    found = check(slice(20), were_trained_on=lambda sources: [b"1" in each for each in sources])
    assert found.entries["total"]["basis"] == "checked"


def test_accuracy_leaves_out_the_images_that_the_model_trained_on(tmp_path):
    """It is right on those alone."""
    sheet = tmp_path / "labelled.csv"
    rows = (f"{n},{'a' if '2' in n else 'b'}" for n in sample.queued(NAMES, 0)[:50])
    sheet.write_text("\n".join(["image_name,label", *rows]))
    check = HandCheck(NAMED, Labels("ab"), tmp_path, checked=sheet)
    found = check.compare(dict.fromkeys(NAMES, "a"), lambda sources: [b"2" in s for s in sources])
    assert (found.entries["accuracy"]["estimate"], found.flaw) == (0, None)


def test_an_older_sheet_that_lists_copies_is_still_a_random_sample(tmp_path):
    copies, sheet = {f"backup/{name}": NAMED[name] for name in NAMES}, tmp_path / "old.csv"
    rows = (f"{name},25" for name in sample.queued([*NAMES, *copies], 0)[:20])
    sheet.write_text("\n".join(["image_name,count", *rows]))
    found = HandCheck(NAMED, Counts(["ear"]), tmp_path, checked=sheet, copies=copies).compare(SAID)
    assert (found.entries["total"]["estimate"], found.flaw) == (360 * 25, None)
