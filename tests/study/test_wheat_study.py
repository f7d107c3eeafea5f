"""What a comparison of detectors needs: the worst domain, the detectable gain, and the weights."""

import shutil
import subprocess
import unicodedata
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy import optimize, stats

import dg_keras as dg
from dg_keras.metrics import intervals
from tests.study.fabricated import plan_sweep, write_scored_run, write_sweep
from tests.study.test_report_of_schemes import TESTS, wheat_report

AWKWARD = "a_b 5% R&D #1 $2 ~x^2 \\y {z} [1] <i>|--\"q' Lie\u0300ge ULiège Łódź Việt 小麦 поле Ω λ"


def write_study(folder, methods=("erm", "dp", "groupdro"), domains="abc", noise=0.02, **config):
    """The scores of each method, as (seed, domain, image)."""
    draw = np.random.default_rng(0)
    images = draw.uniform(0.4, 0.6, (len(domains), 40))
    shape = (5, len(domains), 1)
    scores = {
        method: images + draw.normal(0, 0.01, shape) + draw.normal(0, noise, images.shape)
        for method in methods
    }
    for run in plan_sweep(folder, methods, ["own_splits"], 5, folds_are="schemes"):
        write_scored_run(
            folder / run.folder,
            dict(zip(domains, scores[run.method][run.seed], strict=True)),
            count_errors=draw.integers(-5, 6, images.size).tolist(),
            ap50=draw.uniform(0.6, 0.7),
            algo=run.method if run.method in ("erm", "groupdro") else "dp",
            seed=run.seed,
            **config,
        )
    return scores


def figure_of(report, quantity):
    (found,) = [f for f in report.figures if (f["method"], f["quantity"]) == ("dp", quantity)]
    return found


def test_the_worst_domain_is_paired_by_seed_in_every_format(tmp_path):
    scores = write_study(tmp_path)
    report = dg.report(tmp_path)
    ours, theirs = (scores[method].mean(2).min(1) for method in ("dp", "erm"))
    low, high = stats.ttest_rel(ours, theirs).confidence_interval(1 - 0.05 / 2)
    found = figure_of(report, "worst_difference")
    assert (found["low"], found["high"]) == pytest.approx((low, high))
    assert figure_of(report, "worst")["mean"] == pytest.approx(ours.mean())
    texts = [(tmp_path / f"report.{kind}").read_text() for kind in ("md", "tex", "html")]
    for text in (str(report), *texts):
        assert f" {50 * (high - low):.1f}" in text
        assert "80" in text.partition("The detectable")[2]


def test_the_detectable_gain_is_where_the_t_test_has_80_percent_power(tmp_path):
    scores = write_study(tmp_path, noise=0.001)
    spread = stats.sem((scores["dp"] - scores["erm"]).mean((1, 2)))
    critical = stats.t.ppf(1 - 0.025 / 2, 4)
    expected = optimize.brentq(lambda gain: stats.nct.sf(critical, 4, gain / spread) - 0.8, 0, 0.2)
    assert figure_of(dg.report(tmp_path), "difference")["detectable"] == pytest.approx(expected)


@pytest.mark.parametrize(("seeds", "comparisons"), [(2, 1), (3, 20), (5, 5)])
def test_simulated_studies_show_the_detectable_gain_four_times_in_five(seeds, comparisons):
    gain = intervals.detectable_over_seeds(stats.zscore(range(seeds), ddof=1), comparisons)
    studies = np.random.default_rng(0).normal(gain, 1, (20_000, seeds))
    seen = stats.ttest_1samp(studies, 0, axis=1).pvalue < 0.05 / comparisons
    assert seen.mean() == pytest.approx(0.8, abs=0.01)


def test_few_images_can_hide_a_gain_that_the_seeds_would_show(tmp_path):
    scores = write_study(tmp_path, ("erm", "dp"), noise=0.1)
    error = stats.sem((scores["dp"] - scores["erm"]).mean(0).ravel())
    found = figure_of(dg.report(tmp_path), "difference")
    assert found["detectable"] == pytest.approx((1.96 + 0.84) * error, rel=0.05)


def test_the_weights_are_an_svg_file_that_the_markdown_shows(tmp_path):
    sources = ["<p>&\x1b", "q"]
    write_study(tmp_path, sources=sources)
    dg.report(tmp_path)
    dg.report(tmp_path)
    drawing = ElementTree.parse(tmp_path / "report_weights.svg")
    lines = drawing.findall(".//{*}polyline")
    assert [line.findtext("{*}title") for line in lines] == ["<p>&\\x1b", "q"] * 2
    light, heavy = (float(line.get("points").split()[0].split(",")[1]) for line in lines[:2])
    assert heavy < light
    assert {"dp", "groupdro"} <= {text.text for text in drawing.findall(".//{*}text")}
    assert "](report_weights.svg)" in (tmp_path / "report.md").read_text()


@pytest.fixture(scope="module")
def paper(tmp_path_factory):
    """Reports of detectors, of wheat's schemes, and of unseen domains with failures."""
    folder = tmp_path_factory.mktemp("paper")
    write_study(folder / "detectors", ("erm", "dp", AWKWARD), ("a", "[b]", AWKWARD))
    wheat_report(folder / "wheat", TESTS)
    letters = [chr(at) for at in range(0xA0, 0x400) if unicodedata.category(chr(at)) != "Cn"]
    names = [" ".join(letters[at : at + 144]) for at in range(0, len(letters), 144)]
    write_sweep(folder / "letters", {name: {"a": [0.5]} for name in names})
    scores = {"erm": {"sketch": [0.5, 0.6]}, AWKWARD: {"sketch": [0.5, "failed"]}}
    write_sweep(folder / "pacs", scores, dataset="pacs", data_dir=str(folder))
    (folder / "pacs/run3/failure.txt").write_text(f"{AWKWARD} " * 5)
    plan_sweep(folder / "many", ["erm"], map(str, range(60)), 1, folds_are="schemes")
    choosing = {"selection": "leave_one_domain_out", "chooses_row": True}
    plan_sweep(folder / "chosen", ["erm", "dp"], [AWKWARD], 1, held_out="pq", **choosing)
    reports = ("detectors", "wheat", "pacs", "chosen", "letters", "many")
    for name in reports:
        dg.report(folder / name, pictures=False)
    return folder, "".join(rf"\input{{{name}/report}}\clearpage" for name in reports)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="There is no pdflatex on PATH.")
@pytest.mark.parametrize("fonts", [r"\usepackage[T1]{fontenc}", ""])
def test_pdflatex_compiles_every_table_whatever_the_names(paper, fonts):
    folder, inputs = paper
    (folder / "paper.tex").write_text(
        rf"\documentclass{{article}}{fonts}\usepackage{{booktabs,graphicx}}"
        rf"\begin{{document}}{inputs}\listoftables\end{{document}}"
    )
    for _ in range(2):  # The second pass reads the captions back.
        command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper"]
        done = subprocess.run(command, cwd=folder, capture_output=True, check=False)
        log = done.stdout.decode(errors="replace")
        assert done.returncode == 0, log[-2000:]
    tables = log.partition("paper.lot")[0]
    assert "Float too large" not in tables and "Overfull" not in tables, log
