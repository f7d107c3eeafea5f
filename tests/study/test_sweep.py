"""The sweep command, on real runs."""

import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import dg_keras as dg
from dg_keras.cli import main
from dg_keras.runs.run_folder import RunFolder
from tests.cli.overriding import overridden
from tests.study.fabricated import figure, write_report, write_sweep
from tests.training.samples import TINY_FCOS, write_features, write_wheat

OWN_METHOD = """
import dg_keras as dg


class Scaled(dg.ERM):
    def __init__(self, network, num_domains, factor=1.0):
        super().__init__(network, num_domains)
        self.factor = factor

    def objective(self, batch):
        if self.seed == 1:
            raise RuntimeError("unlucky seed")
        return self.factor * super().objective(batch)
"""


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_features(tmp_path_factory.mktemp("features"))


@pytest.fixture(scope="module")
def study(data):
    return ["sweep", f"--dataset={data}", "--config=shapes", "--batch_size=9", "--epochs=1"]


@pytest.fixture(scope="module")
def table_flags(study):
    return [*study, "--algos=erm,dp", "--unseen=a", "--seeds=2"]


@pytest.fixture(scope="module")
def whole(table_flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    assert main([*table_flags, f"--out={folder}"]) == 0
    return folder


def table(folder):
    return (folder / "report.csv").read_text()


def test_a_cell_is_what_train_gives_alone(whole, data, tmp_path):
    config = {"dataset": data, "preset": "shapes", "batch_size": 9, "epochs": 1, "export": False}
    alone = dg.train({**config, "algo": "dp", "unseen": "a", "seed": 1, "out": tmp_path})
    assert RunFolder(whole / "dp-a-1").read_results()["splits"] == alone["splits"]
    assert figure(whole, "dp", "a")["by_seed"].endswith(f"1={alone['splits']['test']['mean']:.6f}")
    assert not list(whole.glob("*/saved_model"))


def test_a_killed_sweep_gives_the_same_table(whole, table_flags, tmp_path):
    command = [*table_flags, f"--out={tmp_path}"]
    program = Path(sys.executable).with_name("dg-keras")
    process = subprocess.Popen([program, *command], stderr=subprocess.DEVNULL)
    while process.poll() is None and len(list(tmp_path.glob("*/config.yaml"))) < 2:
        time.sleep(0.01)
    process.kill()
    assert process.wait() == -signal.SIGKILL
    assert "missing" in write_report(tmp_path)
    finished = {path: path.stat().st_mtime_ns for path in tmp_path.glob("*/results.json")}
    assert main(command) == 0
    assert table(tmp_path) == table(whole)
    assert finished and all(path.stat().st_mtime_ns == at for path, at in finished.items())


def test_two_shards_give_the_table_of_one(whole, table_flags, tmp_path):
    assert main([*table_flags, "--shard=2/2", f"--out={tmp_path}"]) == 0
    assert len(list(tmp_path.glob("*/results.json"))) == 2
    assert main([*table_flags, "--shard=1/2", f"--out={tmp_path}"]) == 0
    assert table(tmp_path) == table(whole)


def test_other_settings_are_refused_and_the_plan_stays(whole, table_flags, capsys):
    plan = (whole / "sweep.json").read_text()
    assert main([*table_flags, "--lr=0.5", f"--out={whole}"]) == 2
    assert "lr" in capsys.readouterr().err
    assert (whole / "sweep.json").read_text() == plan


def test_a_longer_sweep_never_shows_the_shorter_results(study, tmp_path):
    command = [*study, "--unseen=a", "--seeds=2", f"--out={tmp_path}"]
    assert main(command) == 0
    assert main(overridden(command, "--epochs=2", "--shard=1/2")) == 0
    assert figure(tmp_path, "erm", "a")["problem"] == "1 of 2 missing"


def test_a_failure_of_ones_own_method_is_recorded_and_the_rest_go_on(study, tmp_path, capsys):
    (tmp_path / "mine.py").write_text(OWN_METHOD)
    flags = [f"--algos={tmp_path}/mine.py:Scaled", "--set=factor=2", "--unseen=a", "--seeds=3"]
    assert main([*study, *flags, f"--out={tmp_path}"]) == 1
    printed = capsys.readouterr()
    assert "1 of 3 failed" in printed.out and "\x1b" not in printed.err
    assert "unlucky seed" in (tmp_path / "Scaled-a-1/failure.txt").read_text()
    assert RunFolder(tmp_path / "Scaled-a-2").read_config()[0].settings["Scaled"] == {"factor": 2}


def test_validation_chooses_among_trials(study, tmp_path):
    """The first trial has no learning rate, and so learns nothing."""
    flags = ["--lr=0", "--search=lr=[0.1]", "--trials=2", "--unseen=a", "--seeds=1"]
    assert main([*study, *flags, "--set=val_fraction=0.4", f"--out={tmp_path}"]) == 0
    idle, learnt = (
        RunFolder(tmp_path / name).read_results()["splits"]
        for name in ("erm-a-0", "erm-a-0-trial_1")
    )
    assert learnt["val"]["mean"] > idle["val"]["mean"]
    assert float(figure(tmp_path, "erm", "a")["mean"]) == pytest.approx(
        learnt["test"]["mean"], 1e-5
    )


def test_wheats_schemes_give_the_gap_of_each_domain(tmp_path):
    schemes = ["mixed-to-test", "official_with_subsampled_test"]
    flags = [f"--data_dir={write_wheat(tmp_path)}", f"--split_scheme={','.join(schemes)}"]
    tiny = ["--config=shapes_boxes", f"--set=fcos={json.dumps(TINY_FCOS)}", "--image_size=32"]
    out = tmp_path / "study"
    command = ["sweep", "--dataset=gwhd", "--algos=dp", "--seeds=1", "--steps=2", f"--out={out}"]
    assert main([*command, *flags, *tiny]) == 0
    inside, outside = (
        RunFolder(run).read_results() for run in sorted(out.glob("dp-*"), key=lambda p: p.name)
    )
    assert "test" in inside["in_distribution"] and "test" not in outside["in_distribution"]
    for domain in ("UQ_1", "Usask_1"):
        values = [run["splits"]["test"]["domains"][domain]["value"] for run in (inside, outside)]
        gap = figure(out, "dp", schemes[0], "gap", domain=domain)["mean"]
        assert float(gap) == pytest.approx(values[0] - values[1], abs=1e-6)
    assert "| domain | images | ID dp | OOD dp | gap dp |" in (out / "report.md").read_text()


def test_a_sweep_on_a_domain_that_has_gone_keeps_its_plan(study, tmp_path, capsys):
    write_sweep(tmp_path, {"erm": {"full": [0.5]}})
    plan = (tmp_path / "sweep.json").read_bytes()
    assert main([*study, "--seeds=1", "--unseen=a", f"--out={tmp_path}"]) == 2
    assert "tested on 'full'" in capsys.readouterr().err
    assert (tmp_path / "sweep.json").read_bytes() == plan


def test_a_sweep_of_other_data_or_a_users_own_file_keeps_its_place(whole, study, tmp_path, capsys):
    out = shutil.copytree(whole, tmp_path / "study")
    for file in out.glob("*/results.json"):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"data_digest": "other"}))
    for plan, cause in [(None, "a sweep of other data"), ('{"method": "bayes"}', "is not a plan")]:
        (out / "sweep.json").write_text(plan := plan or (whole / "sweep.json").read_text())
        assert main([*study, "--algos=coral", "--seeds=1", f"--out={out}"]) == 2
        assert cause in capsys.readouterr().err
        assert (out / "sweep.json").read_text() == plan
