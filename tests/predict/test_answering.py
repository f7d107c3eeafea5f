"""No work is lost or done twice, and the rows never depend on what was stored."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import dg_keras as dg
from dg_keras import files
from dg_keras.backend.devices import needs_batches
from dg_keras.predict import answering, model
from dg_keras.predict.given_images import GivenImages
from dg_keras.predict.predicting import predict_images
from dg_keras.predict.predictor import Predictor
from dg_keras.predict.reading import read_images
from dg_keras.predict.store import AnswerStore
from tests.clusters import until
from tests.geo.files import feature, ring, write_plots, write_tiff
from tests.predict.test_mosaics import RGBA, field
from tests.predict.test_scale import run, seeded_weights, site, squares  # noqa: F401
from tests.training import samples

MIXED = [(4,)] * 30 + [(8,), (16,)] * 3 + [(4,)] * 6
"""A site whose group moves, and in which some photos then move by themselves."""


def forget():
    shutil.rmtree(files.cache_dir() / "answers")


def written(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.csv")}


@pytest.fixture
def passes(run):  # noqa: F811
    return run.model.whole_predictor.passes


@pytest.fixture(scope="module")
def classifier(folders, backbone, tmp_path_factory):
    out = tmp_path_factory.mktemp("classifier")
    config = samples.config_for(folders, out, backbone=backbone, freeze="all", augment=(), steps=2)
    return dg.load_run(dg.train(config)["run"])


@pytest.fixture
def seen(monkeypatch):
    """Lists the images that a real network is given."""
    images, real = [], Predictor.of_batch

    def of_batch(self, inputs, *others):
        images.extend(inputs)
        return real(self, inputs, *others)

    monkeypatch.setattr(Predictor, "of_batch", of_batch)
    return images


def stop_after_each_unit(predict, monkeypatch):
    """Repeat a command, killing it whenever it has stored anything, until it ends by itself."""
    real, kills = AnswerStore.add, 0

    def add(self, records):
        real(self, records)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(AnswerStore, "add", add)
        while kills < 99:
            try:
                predict()
                return kills
            except KeyboardInterrupt:
                kills += 1
    raise AssertionError("It gets no further.")


def test_wherever_a_search_is_stopped_the_rows_and_the_work_are_the_same(
    run,  # noqa: F811
    passes,
    tmp_path,
    monkeypatch,
):
    folder, truth = site(tmp_path / "site", *MIXED)
    found = run.predict(folder, out=tmp_path / "whole/found.csv")
    assert sum(item.count for item in found) == sum(truth)
    assert {round(item.scale, 1) for item in found} == {0.5, 1, 2}
    whole = len(passes)
    forget()
    out = tmp_path / "stopped/found.csv"
    assert stop_after_each_unit(lambda: run.predict(folder, out=out), monkeypatch) > 8
    assert written(out.parent) == written(tmp_path / "whole") and len(passes) == 2 * whole


def test_a_mosaic_goes_on_where_it_was_stopped_and_assess_reads_no_window_again(
    run_folder, windows_seen, tmp_path, monkeypatch
):
    opened, mosaic = dg.load_run(run_folder), write_tiff(tmp_path / "a.tif", field(), roles=RGBA)
    plots = write_plots(tmp_path / "plots.geojson", [feature(ring((230, 0, 730, 190)))])
    opened.predict(mosaic, out=tmp_path / "whole/found.csv", plots=plots)
    whole, out = len(windows_seen), tmp_path / "stopped/found.csv"
    forget()
    assert (
        stop_after_each_unit(lambda: opened.predict(mosaic, out=out, plots=plots), monkeypatch) > 3
    )
    assert written(out.parent) == written(tmp_path / "whole")
    assert opened.assess(mosaic.rename(tmp_path / "b.tif"))["total"]["predicted"] == 100
    assert len(windows_seen) == 2 * whole
    assert opened.predict(tmp_path / "b.tif", bands="2,1,3")[0].count != 100


def test_assess_and_predict_share_a_detectors_answers_at_any_higher_threshold(
    run,  # noqa: F811
    passes,
    tmp_path,
):
    folder, truth = site(tmp_path / "site", *MIXED)
    assert run.assess(folder)["total"]["predicted"] == sum(truth)
    passes.clear()
    assert sum(item.count for item in run.predict(folder)) == sum(truth)
    assert not any(item.count for item in run.predict(folder, threshold=0.95)) and not passes
    run.predict(folder, threshold=0.1)
    assert passes


def test_new_photos_cost_only_themselves_and_give_what_a_first_command_would(
    run,  # noqa: F811
    passes,
    tmp_path,
):
    folder, _ = site(tmp_path / "site", *[(8,)] * 30)
    run.predict(folder)
    for number in range(5):
        Image.fromarray(squares(8, seed=99 + number)[0]).save(folder / f"{number}_new.png")
    (folder / "7.png").rename(folder / "seven.png")
    passes.clear()
    run.predict(folder, out=tmp_path / "later/found.csv")
    assert len(passes) == 5
    forget()
    run.predict(folder, out=tmp_path / "anew/found.csv")
    assert written(tmp_path / "later") == written(tmp_path / "anew")


def test_a_later_date_at_another_height_changes_no_earlier_scale(run, tmp_path):  # noqa: F811
    (tmp_path / "site").mkdir()
    site(tmp_path / "site/june", *[(9,)] * 4)
    before = run.assess(tmp_path / "site", out=tmp_path / "out").survey.scales
    site(tmp_path / "site/july", *[(12,)] * 20)
    after = run.assess(tmp_path / "site", out=tmp_path / "out").survey.scales
    assert after[-4:] == before != run.assess(tmp_path / "site").survey.scales[-4:]


def test_an_edited_photo_gets_a_new_answer_and_a_copy_costs_nothing(
    classifier, folders, seen, tmp_path
):
    folder = shutil.copytree(folders / "neon/cross", tmp_path / "site")
    shutil.copy(folder / "0.png", folder / "z.png")
    first = classifier.predict(folder)
    assert len(seen) == 8 and first[0].score == first[-1].score
    shutil.copy(folders / "sketch/circle/0.png", folder / "z.png")
    later = classifier.predict(folder)
    assert len(seen) == 9 and later[:-1] == first[:-1] and later[-1].score != first[-1].score
    classifier.assess(folder)
    assert len(seen) == 9


def test_a_photo_that_is_replaced_meanwhile_leaves_no_false_answer(classifier, folders, tmp_path):
    one, other = folders / "neon/cross/0.png", folders / "sketch/circle/0.png"
    coming = classifier.predict_each([shutil.copy(one, tmp_path / "a.png")])
    shutil.copy(other, tmp_path / "a.png")
    assert next(coming).score != classifier.predict(one)[0].score


def test_other_weights_or_another_engine_never_get_the_stored_answers(
    classifier, folders, seen, tmp_path, monkeypatch
):
    photos, folder = folders / "neon/cross", shutil.copytree(classifier.path, tmp_path / "run")
    first, stale = classifier.predict(photos), dg.load_run(folder)
    assert stale.predict(photos) == first and len(seen) == 8
    earlier = dg.load_run(folder)
    network = earlier.model.predictor.network

    retrained = dg.load_run(folder).model.predictor.network
    retrained.set_weights([2 * weight for weight in network.get_weights()])
    retrained.save(folder / "model.keras")
    assert earlier.predict(photos) == first  # The old network is still in its memory.
    assert dg.load_run(folder).predict(photos) != first

    stale.network.layers[-1].set_weights([0 * x for x in stale.network.layers[-1].get_weights()])
    assert stale.predict(photos)[0].score == pytest.approx(1 / 3)
    seen.clear()
    assert classifier.predict(photos) == first and not seen
    monkeypatch.setattr(answering, "_engine_of", lambda _: "another")
    classifier.predict(photos)
    assert len(seen) == 8
    monkeypatch.setattr(answering, "code_versions", lambda: "the same number, from a later commit")
    classifier.predict(photos)
    assert len(seen) == 16


@pytest.mark.skipif(needs_batches(), reason="Images share batches here.")
@pytest.mark.parametrize("task", ["classifier", "detector"])
def test_the_rows_do_not_depend_on_which_photos_were_stored(task, request, tmp_path):
    opened = request.getfixturevalue("run_folder" if task == "detector" else task)
    opened, folder = dg.load_run(getattr(opened, "path", opened)), noise(tmp_path / "site", 23)

    def answers(images):
        given = read_images(opened.model, GivenImages.of(images), {"scale": "off"})
        return [
            (found.scores.tobytes(), found.observation.features.tobytes())
            for _, found in predict_images(opened.model, given)[1]
        ]

    whole = answers(folder)
    forget()
    answers([folder / "7.jpg"]), answers(sorted(folder.iterdir())[::-3])
    assert answers(folder) == whole


def test_a_setting_changed_in_memory_is_followed_and_spoils_no_answer(run_folder, tmp_path):
    opened, folder = dg.load_run(run_folder), noise(tmp_path / "site", 1)

    def scores():
        return opened.predict(folder, threshold=0, scale="off")[0].scores

    network = opened.network
    first = scores()
    network.nms_iou /= 100
    assert len(scores()) < len(first)


def test_a_network_changed_while_it_predicts_spoils_no_answer(classifier, folders):
    opened = dg.load_run(classifier.path)
    coming = opened.predict_each(folders / "neon")
    layer = opened.network.layers[-1]
    next(coming)
    layer.set_weights([0 * x for x in layer.get_weights()])
    with pytest.raises(dg.UserError, match="changed while it predicted"):
        list(coming)


def test_a_network_that_a_program_holds_is_digested_once_a_call(classifier, folders, monkeypatch):
    opened, digested, real = dg.load_run(classifier.path), [], model._state_of
    assert opened.network
    monkeypatch.setattr(model, "_state_of", lambda network: digested.append(1) or real(network))
    opened.predict(folders / "neon"), opened.assess(folders / "sketch")
    assert len(digested) == 2


def test_the_bar_starts_from_what_is_stored(classifier, folders, monkeypatch):
    classifier.predict(folders / "neon/cross")
    bars, real = [], answering.progress_bar

    def progress_bar(title, *arguments, **options):
        bars.append((title, options.get("initial"), options.get("total")))
        return real(title, *arguments, **options)

    monkeypatch.setattr(answering, "progress_bar", progress_bar)
    classifier.predict(folders / "neon")
    assert ("Predicting", 8, 24) in bars


def test_a_run_folder_is_only_read(classifier, folders):
    before = {path: path.stat().st_mtime_ns for path in classifier.path.rglob("*")}
    classifier.predict(folders / "neon")
    assert {path: path.stat().st_mtime_ns for path in classifier.path.rglob("*")} == before


def noise(folder, count):
    folder.mkdir()
    random = np.random.default_rng(0)
    for number in range(count):
        pixels = random.integers(0, 256, (8, 8, 3), np.uint8)
        Image.fromarray(pixels).resize((128, 128)).save(folder / f"{number}.jpg")
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("task", ["classifier", "detector"])
def test_the_command_resumes_after_a_kill_with_a_chunk_cut_short(task, request, tmp_path):
    path = request.getfixturevalue("run_folder" if task == "detector" else task)
    path, folder = getattr(path, "path", path), noise(tmp_path / "site", 1500)
    script = "import sys, dg_keras.cli as cli; sys.exit(cli.main())"

    def command(out):
        flags = f"--run={path}", f"--images={folder}", f"--out={tmp_path / out}/found.csv"
        return [sys.executable, "-c", script, "predict", *flags]

    def large():
        return [x for x in files.cache_dir().rglob("*.chunk") if x.stat().st_size > 60_000]

    with subprocess.Popen(command("killed")) as process:
        (chunk,) = until(large)
        process.kill()
    assert process.returncode < 0 and not written(tmp_path / "killed")
    chunk.write_bytes(chunk.read_bytes()[:50_000])
    said = subprocess.run(command("killed"), check=True, capture_output=True, text=True).stderr
    assert "The stored answers serve for" in said
    forget()
    subprocess.run(command("whole"), check=True)
    assert written(tmp_path / "killed") == written(tmp_path / "whole")
