"""What is said of a total that nobody has checked, from runs whose errors are known."""

import json
import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from dg_keras.assess.assessing import _page
from dg_keras.assess.survey import Survey
from dg_keras.assess.verdict import Assessment, describe_total, next_steps
from dg_keras.data.dataset import DomainDataset, Example
from dg_keras.data.prediction import Prediction
from dg_keras.predict.reference import Reason
from dg_keras.runs.results import LEFT_OUT
from dg_keras.runs.run_folder import RunFolder
from dg_keras.tasks import task_named

FIELDS = {"val": {"west": 44}, "test": {"north": 56, "<b>south": 32}}
"""The model's count in each domain. Each holds 40 objects, in four images."""
FOLDS_THRESHOLDS = {"home": 0.2, "barn": 0.6}


def run_of(path, counts=FIELDS, trained_on=("home",), true=10, adaptations=()):
    """Store scores as training does. Each image has two more boxes, at 0.3 and at 0.1."""
    folder, task, splits = RunFolder(path), task_named("detection"), {}
    for split, domains in counts.items():
        examples, found = [], {}
        for domain, count in domains.items():
            for name in (f"{domain}/{at}.jpg" for at in range(4)):
                boxes = np.tile(np.float32([0, 0, 9, 9]), (true, 1))
                examples.append(Example(name, domain, b"", boxes=boxes, box_labels=("ear",) * true))
                scores = [0.9] * (count // 4) + [0.3, 0.1]
                found[name] = Prediction(("ear",) * len(scores), scores, [0, 0, 9, 9] * len(scores))
        dataset = DomainDataset("fields", "detection", examples)
        cut = FOLDS_THRESHOLDS if split == LEFT_OUT else 0.45
        splits[split] = task.store_split(folder, split, dataset, examples, found, cut)
    results = {"splits": splits, "counting": {"threshold": 0.45}}
    if LEFT_OUT in splits:
        results[LEFT_OUT] = {"scores": splits.pop(LEFT_OUT), "thresholds": FOLDS_THRESHOLDS}
    return SimpleNamespace(
        path=path,
        folder=folder,
        results=results,
        recorded=SimpleNamespace(trained_on=set(trained_on), adaptations=adaptations, box_side=30),
    )


def assessed(run, threshold=None, reasons=(0,) * 10, names="abcdefghij", **entries):
    """Assess ten images, in which the model counts 700."""
    none = np.zeros((0, 0))
    flags = np.array(reasons, np.uint8)
    counts, scales = [{"ear": 70}] * 10, [None] * 10
    ones = np.ones(10)
    found = Assessment(Survey(list(names), counts, scales, ones, flags, ones, [], *[none] * 4))
    found.update({"total": {"predicted": 700}, "source_domains": 2, "warnings": []} | entries)
    found["verdict"] = found.verdict.level
    describe_total(found, run, threshold)
    found.steps = next_steps(found, [])
    return found


def page_of(assessment, run):
    given = SimpleNamespace(named=dict.fromkeys(assessment.survey.names, np.zeros(1)))
    return _page(assessment, [], run, given, "farm", None)


def head_of(assessment, run):
    """Give the style and the text of the page's head."""
    return re.search(r'(?s)<header class="(\w+)">(.*)</header>', page_of(assessment, run)).groups()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return run_of(tmp_path_factory.mktemp("run"))


def test_text_json_and_page_lead_with_an_unchecked_total_and_the_range(run):
    found = assessed(run)
    assert json.dumps(found).startswith('{"total": {"status": "unchecked", "predicted": 700')
    known = found["total"]["left_out"]
    assert (known["error_low"], known["error_high"]) == pytest.approx((-0.2, 0.4))
    assert (known["domain_count"], known["total_low"], known["total_high"]) == (3, 500, 875)
    assert found["verdict"] == "familiar" and "estimate" not in found["total"]
    style, head = head_of(found, run)
    assert style == "neutral" and str(found).startswith("Unchecked total: 700")
    for words in ("3 sites", "20% too few to 40% too many", "500 and 875", "outside", "about 50%"):
        assert words in head and words in str(found)
    assert "&lt;b&gt;south" in page_of(found, run) and "<b>south" not in page_of(found, run)


def test_a_domain_that_trained_is_not_left_out_and_one_gives_no_range(tmp_path):
    found = assessed(run_of(tmp_path, trained_on=["west", "north"]))
    known = found["total"]["left_out"]
    assert [row["domain"] for row in known["domains"]] == ["<b>south"] and "error_low" not in known
    for words in ("20% too few", "true total 875", "One site gives no range"):
        assert words in str(found)


def test_equal_errors_give_no_range(tmp_path):
    found = assessed(run_of(tmp_path, {"test": {"north": 40, "south": 40}}))
    assert "were each under 1% off" in str(found) and "between" not in str(found)
    assert "total_low" not in found["total"]["left_out"]


def test_errors_elsewhere_put_no_figure_on_an_adapted_models_total(tmp_path):
    found = assessed(run_of(tmp_path, adaptations=["farm"]))
    assert "40% too many" in str(found) and "adapted to" in str(found)
    assert "total_low" not in found["total"]["left_out"] and "true total" not in str(found)


def test_a_domain_in_two_splits_counts_once_and_as_one_that_tuned_the_model(tmp_path):
    found = assessed(run_of(tmp_path, {"val": {"west": 40}, "test": {"west": 56}}))
    (row,) = found["total"]["left_out"]["domains"]
    assert (row["true"], row["predicted"]) == (80, 96) and "flatter" in str(found)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"counts": {"val": {"home": 44}}}, "its training sites, its total was 10% too many"),
        ({"counts": {}}, "nothing shows how far off"),
        ({"counts": {"test": {"north": 8, "south": 0}}, "true": 1}, "too few objects"),
        ({"counts": {"test": {"north": 40, "south": 0}}, "true": 0}, "too few objects"),
    ],
)
def test_without_left_out_errors_no_range_is_made_up(keys, words, tmp_path):
    found = assessed(run := run_of(tmp_path, **keys))
    assert found["total"]["left_out"]["domain_count"] == 0 and words in str(found)
    assert "between" not in str(found) and head_of(found, run)[0] == "neutral"


def test_a_site_where_nothing_was_found_leaves_the_total_no_upper_limit(tmp_path):
    found = assessed(run_of(tmp_path, {"test": {"north": 56, "south": 0}}))
    assert found["total"]["left_out"]["total_high"] is None and "500 or more" in str(found)


def test_errors_are_for_the_threshold_in_force_or_else_say_which(run, tmp_path):
    known = assessed(run, threshold=0.2)["total"]["left_out"]
    assert (known["threshold"], known["error_high"]) == (0.2, pytest.approx(0.5))
    shutil.rmtree((bare := run_of(tmp_path)).folder.predictions)
    # No box was stored below 0.1, so there may have been more.
    for found in (assessed(run, threshold=0.05), assessed(bare, threshold=0.2)):
        assert found["total"]["left_out"]["error_high"] == pytest.approx(0.4)
        assert "for the run's own threshold, 0.45" in str(found)


def test_results_without_true_totals_give_what_the_other_files_show(run, tmp_path):
    older = run_of(tmp_path)
    for split in older.results["splits"].values():
        for domain in split["domains"].values():
            del domain["boxes"]
    assert assessed(older) == assessed(run)
    shutil.rmtree(older.folder.image_scores)
    assert "per image was off by -2.0 to +4.0" in str(assessed(older))


def test_errors_at_a_scale_that_was_searched_for_are_marked(run, tmp_path):
    searched = run_of(tmp_path)
    searched.results["splits"]["test"]["domains"]["north"]["scale_searched"] = True
    assert "found by a search" in page_of(assessed(searched), searched)
    assert "found by a search" not in page_of(assessed(run), run)


def test_real_warnings_stand_under_the_unchecked_total(run):
    found = assessed(run, reasons=[Reason.DARK] * 6 + [0] * 4)
    style, head = head_of(found, run)
    assert (found["verdict"], style) == ("unfamiliar", "neutral")
    assert '<p class="unfamiliar">Do not trust' in head and "much further off" in head
    assert "total_low" not in found["total"]["left_out"] and "Retake the 6" in found.steps[0]


@pytest.mark.parametrize(
    ("unfit", "status", "level", "style"),
    [(1, "unchecked", "doubtful", "neutral"), (4, "unusable", "unfamiliar", "unfamiliar")],
)
def test_where_no_scale_fits_the_total_is_doubtful_or_unusable(unfit, status, level, style, run):
    scales = [
        {"scale": 2.0, "how": "search", "images": 10 - unfit, "fits": True},
        {"scale": 1.0, "how": "usual", "images": unfit, "fits": False},
    ]
    found = assessed(run, reasons=[0] * (10 - unfit) + [Reason.NO_SCALE] * unfit, scales=scales)
    assert (found["total"]["status"], found["verdict"]) == (status, level)
    assert head_of(found, run)[0] == style and str(found).lower().startswith(f"{status} total")
    assert f"No scale fits {unfit} of 10" in str(found) and "--scale" in found.steps[0]
    assert "at scale 2" in page_of(found, run) and "at scale 2" in str(found)
    assert ("left_out" in found["total"]) == (status == "unchecked")


@pytest.mark.parametrize(
    ("low", "as_drawn", "status", "style", "words"),
    [
        (450, True, "checked", "checked", "Use the corrected total: 500, probably between 450"),
        (200, True, "checked", "doubtful", "still rough: 500, probably between 200"),
        (450, False, "invalid", "doubtful", "before you use these figures"),
    ],
)
def test_a_checked_total_is_vouched_for_only_if_valid_and_narrow(
    low, as_drawn, status, style, words, run
):
    total = {"predicted": 700, "estimate": 500, "low": low, "high": 1000 - low}
    found = assessed(run, total=total, checked={"as_drawn": as_drawn})
    assert found["total"] == {"status": status, **total}
    assert head_of(found, run)[0] == style and words in found.verdict.headline


@pytest.mark.parametrize("reason", Reason)
def test_nobody_is_told_to_retake_a_patch_even_beside_photos(reason, run):
    names = [*(f"maps/a.tif/x{at}_y0.png" for at in range(7)), "maps/1.jpg", "2.jpg", "3.jpg"]
    found = assessed(
        run, reasons=[reason] * 10, names=names, mosaics=[{"image_name": "maps/a.tif"}]
    )
    of_patches, of_photos = found.steps
    assert "7 patches" in of_patches and not re.search("(?i)retake|lens", of_patches)
    assert "3 images" in of_photos and not re.search("distance|closer|farther", of_photos)


@pytest.mark.parametrize(("threshold", "counts"), [(None, [20, 52]), (0.5, [20, 48])])
def test_sources_that_were_left_out_are_counted_as_their_folds_did(threshold, counts, tmp_path):
    stored = {"val": {"home": 40, "barn": 40}, LEFT_OUT: {"home": 48, "barn": 20}}
    run = run_of(tmp_path, stored, trained_on=("home", "barn"))
    found = assessed(run, threshold)
    rows = found["total"]["left_out"]["domains"]
    assert [(row["domain"], row["split"], row["true"], row["predicted"]) for row in rows] == [
        ("barn", LEFT_OUT, 40, counts[0]),
        ("home", LEFT_OUT, 40, counts[1]),
    ]
    assert "2 sites that the model, or a trial version of it, never trained on" in found.findings[0]
    assert "<td>barn†</td>" in page_of(found, run)
