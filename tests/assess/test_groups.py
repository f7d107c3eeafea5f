"""One sample for many groups and dates: its size, its sums, its densities, and later images."""

import shutil
from collections import Counter
from itertools import product

import numpy as np
import pytest
from scipy import stats

from benchmarks.field import group_totals
from dg_keras.assess import sample
from dg_keras.assess.batches import RECORD_NAME
from dg_keras.assess.detector import Counts
from dg_keras.assess.hand_check import HandCheck
from dg_keras.runs.seen_images import checksum_of
from tests.assess.test_hand_check import names_in, rows_of, write

BY_PLOT = "date,field,plot"


class Trial:
    """Three photos of four plots in each field, on each date, which a model miscounts by field."""

    def __init__(self, dates=2, fields=2):
        places = product(range(dates), range(fields), range(4), range(3))
        self.true, self.said, random = {}, {}, np.random.default_rng(0)
        for date, field, plot, photo in places:
            name = f"d{date}/f{field}/p{plot}/{photo}.jpg"
            self.true[name] = random.poisson([25, 10])
            ears, weeds = random.binomial(self.true[name], 0.9 - 0.3 * (field % 2)).tolist()
            self.said[name] = Counter(ear=ears, weed=weeds)
        self.under = ""

    def assess(self, out, **flags):
        names = {name.removeprefix(self.under): name for name in self.said if self.under in name}
        named = {short: name.encode() for short, name in names.items()}
        said = {short: self.said[name] for short, name in names.items()}
        return HandCheck(named, Counts(["ear", "weed"]), out, **flags).compare(said)

    def fill(self, sheet):
        rows = [
            (row["image_name"], *self.true[self.under + row["image_name"]], row["checksum"])
            for row in rows_of(sheet)
        ]
        return write(sheet, "image_name,count_ear,count_weed,checksum", rows)


@pytest.mark.parametrize(("dates", "fields", "asked"), [(2, 2, 20), (10, 3, 45), (20, 12, 60)])
def test_the_sample_grows_far_more_slowly_than_the_groups(dates, fields, asked, tmp_path):
    assert len(Trial(dates, fields).assess(tmp_path, total_by=BY_PLOT).sample) == asked


def test_groups_add_up_to_the_site_and_classes_to_their_group(tmp_path):
    trial = Trial()
    trial.assess(tmp_path, total_by=BY_PLOT)
    sheet = trial.fill(tmp_path / "to_check.csv")
    found = trial.assess(tmp_path, total_by=BY_PLOT, checked=sheet)
    site, plots = found.entries["total"], [group["total"] for group in found.entries["groups"]]
    assert len(plots) == 16 and sum(plot["estimate"] for plot in plots) == site["estimate"]
    for total in (site, *plots):
        assert sum(each["estimate"] for each in total["classes"].values()) == total["estimate"]
        for each in (total, *total["classes"].values()):
            assert each["low"] <= each["estimate"] <= each["high"]
    ears = sum(plot["classes"]["ear"]["estimate"] for plot in plots)
    assert ears == site["classes"]["ear"]["estimate"]

    missed = site["estimate"] - sum(each.total() for each in trial.said.values())
    assert site["model_error"] == -missed
    assert f"{missed} too few, {missed / site['estimate']:.0%}." in " ".join(found.sentences)
    checked = found.entries["checked"]
    assert checked["by_hand"] == sum(trial.true[name].sum() for name in names_in(sheet))
    assert checked["by_model"] == sum(trial.said[name].total() for name in names_in(sheet))


def test_a_sheet_with_ten_counts_for_each_group_is_a_longer_sample(tmp_path):
    trial = Trial()
    queue = sample.queued(trial.true, 0)
    fronts = [[n for n in queue if n.startswith(f"d{d}/f{f}")][:10] for d in "01" for f in "01"]
    rows = [(name, trial.true[name].sum(), "same") for front in fronts for name in front]
    sheet = write(tmp_path / "old.csv", "image_name,count,checksum", rows)
    found = trial.assess(tmp_path, total_by=BY_PLOT, checked=sheet)
    assert (found.entries["checked"]["images"], found.flaw, found.warnings) == (40, None, [])


def densities(tmp_path, *plots):
    """Count all photos of these plots, each of a quarter of a square metre."""
    true = {f"{p}/{at}.jpg": n for p, counts in enumerate(plots) for at, n in enumerate(counts)}
    side = write(tmp_path / "side.csv", "image,area_m2", [(name, 0.25) for name in true])
    sheet = write(
        tmp_path / "c.csv", "image_name,count,checksum", [(*x, "same") for x in true.items()]
    )
    named, flags = {name: name.encode() for name in true}, {"side_csv": side, "total_by": "folder"}
    check = HandCheck(named, Counts(["ear"]), tmp_path, checked=sheet, **flags)
    return check.compare({name: Counter(ear=20) for name in true})


def test_a_plots_density_allows_for_where_its_photos_lay(tmp_path):
    found = densities(tmp_path, (26, 21, 11))
    total = found.entries["groups"][0]["total"]
    assert (total["low"], total["estimate"], total["high"]) == (58, 58, 58)
    peer = stats.ttest_1samp([104, 84, 44], 0).confidence_interval()
    density = total["per_m2"]
    assert (density["estimate"], density["low"]) == pytest.approx((232 / 3, peer.low))
    assert density["high"] > peer.high
    written = rows_of(found.files["estimates"])[1]
    assert (written["low"], written["low_per_m2"]) == ("58", f"{peer.low:.4f}")
    assert found.table[2][1:4] == ["58", "all counted", f"77.3 (1.44 to {density['high']:.1f})"]


@pytest.mark.parametrize(
    "plots", [[(7, 7, 7), (7, 7, 7)], [(0, 0, 0), (0, 0)], [(n,) for n in range(6)]]
)
def test_no_plot_gets_a_density_without_doubt(plots, tmp_path):
    for group in densities(tmp_path, *plots).entries["groups"]:
        density = group["total"]["per_m2"]
        assert 0 <= density["low"] <= density["estimate"] < density["high"] - 1


@pytest.mark.parametrize("layout", ["16 plots, 48 photos", "30 plots on a mosaic"])
def test_each_kind_of_interval_covers_when_fields_are_miscounted_apart(layout):
    random = np.random.default_rng(0)
    domains = [random.negative_binomial(12, 12 / (12 + mean), (60, 1)) for mean in (15, 30, 60)]
    row = group_totals.scored(domains, layout, "by field", 40)
    assert row.pop("checks") == "20"
    for kind, cell in row.items():
        coverage, half_width = map(float, cell.split("±"))
        assert coverage >= 92 and half_width < (60 if kind == "group density" else 30), kind


@pytest.mark.parametrize("total_by", [None, "folder"])
@pytest.mark.parametrize("way", ["same", "unasked", "moved up", "new folder", "no record"])
def test_earlier_counts_carry_over_to_a_later_date(way, total_by, tmp_path):
    first, both, out = Trial(1, 4), Trial(2, 4), tmp_path / "out"
    first.under = "d0/" if way == "moved up" else ""
    first.assess(out, total_by=total_by)
    sheet = first.fill(out / "to_check.csv")
    before = first.assess(out, total_by=total_by, checked=sheet).entries["total"]
    if way == "no record":
        (out / RECORD_NAME).unlink()
    out = tmp_path / "new" if way == "new folder" else out

    found = both.assess(
        out, total_by=total_by, checked=None if way == "unasked" else sheet, margin=0.9
    )
    assert (found.entries["checked"]["images"], found.flaw, found.warnings) == (20, None, [])
    assert "No hand count is of the 48 images" in " ".join(found.sentences)
    total, truth = found.entries["total"], sum(both.true.values()).sum()
    assert total["low"] < truth < total["high"]
    assert total["high"] - total["low"] > 3 * (before["high"] - before["low"])
    if total_by:
        earlier = sum(group["total"]["estimate"] for group in found.entries["groups"][:16])
        assert earlier == pytest.approx(before["estimate"], abs=3)
    assert 10 <= len(found.awaited) <= 12 and {name[:2] for name in found.awaited} == {"d1"}

    # The later date's counts alone will do, since the folder remembers the others.
    rows = [(n, both.true[n].sum(), checksum_of(n.encode())) for n in found.awaited]
    later = write(out / "later.csv", "image_name,count,checksum", rows)
    after = both.assess(out, total_by=total_by, checked=later)
    assert (after.entries["checked"]["images"], after.flaw) == (20 + len(rows), None)
    narrow = after.entries["total"]
    assert narrow["high"] - narrow["low"] < (total["high"] - total["low"]) / 1.5


def test_a_sheet_of_two_dates_is_read_without_its_folder(tmp_path):
    first, both, out = Trial(1, 4), Trial(2, 4), tmp_path / "out"
    first.assess(out)
    longer = both.assess(out, checked=first.fill(out / "to_check.csv"), margin=0.9).sheet_to_give
    sent = shutil.copy(both.fill(longer), tmp_path / "sent.csv")
    here, there = (both.assess(folder, checked=sent) for folder in (out, tmp_path / "there"))
    assert there.entries["total"] == here.entries["total"] and not there.flaw


def test_a_row_that_is_passed_over_in_a_later_date_is_noticed(tmp_path):
    first, both = Trial(1, 4), Trial(2, 4)
    first.assess(tmp_path)
    found = both.assess(tmp_path, checked=first.fill(tmp_path / "to_check.csv"), margin=0.9)
    rows = [(name, 30, "same") for name in found.awaited[1:]]
    later = write(tmp_path / "later.csv", "image_name,count,checksum", rows)
    after = both.assess(tmp_path, checked=[tmp_path / "to_check.csv", later])
    assert after.flaw == "not_random" and after.warnings[0].startswith(found.awaited[0])


def test_the_count_of_a_retaken_photo_is_not_carried_over(tmp_path):
    first, both = Trial(1, 4), Trial(2, 4)
    first.assess(tmp_path)
    retaken = first.assess(tmp_path, checked=first.fill(tmp_path / "to_check.csv")).sample[-1]
    named = {name: name.encode() for name in both.said} | {retaken: b"sharper"}
    found = HandCheck(named, Counts(["ear", "weed"]), tmp_path).compare(both.said)
    assert len(found.answers) == 19 and retaken in found.awaited
