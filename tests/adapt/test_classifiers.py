"""`adapt` from end to end, on the run that the first release stored and on ready-made features."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import dg_keras as dg
from dg_keras import cli
from dg_keras.adapt import adapting
from dg_keras.adapt.evidence import OLD_MODEL, Change, Evidence
from dg_keras.assess.unlabelled import Sources
from dg_keras.errors import UserError
from dg_keras.files import sha256_of
from dg_keras.predict.reference import Reference
from tests.training import samples

FORMAT_1 = Path(__file__).parents[1] / "fixtures/format_1"


@pytest.fixture
def released(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMAT_1, tmp_path / "copy"))


def contents(folder):
    return {path: sha256_of(path) for path in Path(folder).rglob("*") if path.is_file()}


def sheet(path, rows, header="image_name,label"):
    Path(path).write_text("\n".join([header, *map(",".join, rows)]))
    return path


def sketches():
    return [
        (f"{p.parent.name}/{p.name}", p.parent.name)
        for p in sorted(Path("data/sketch").glob("*/*"))
    ]


@pytest.fixture(scope="module")
def on_features(tmp_path_factory):
    """A run, and a site at which each class looks like the next."""
    root = tmp_path_factory.mktemp("features")
    dg.train(
        samples.config_for(
            samples.write_features(root / "data"),
            root / "runs/erm",
            steps=40,
            validate_every=40,
            lr=0.1,
        )
    )
    rows = 2 * np.eye(3, 6)[np.arange(90) % 3] + 8 * np.eye(3, 6, k=3)[np.arange(90) % 3]
    rows = (rows + np.random.default_rng(0).normal(0, 0.3, rows.shape)).astype(np.float32)
    run = dg.load_run(root / "runs/erm")
    site = [
        dg.Example(str(at), "north", row, run.classes[(at + 1) % 3]) for at, row in enumerate(rows)
    ]
    return run, dg.DomainDataset("north", "classification", site[:60]), site[60:]


def test_an_adapted_run_is_an_ordinary_one_with_scores_of_its_own(on_features, tmp_path):
    run, labelled, rest = on_features
    before, out = contents(run.path), tmp_path / "north"
    results = run.adapt(dataset=labelled, out=out)
    assert contents(run.path) == before
    rows, truth = np.array([e.source for e in rest]), [e.label for e in rest]
    adapted = dg.load_run(results["run"])
    assert [item.label for item in adapted.predict(rows)] == truth
    assert not any(
        item.label == label for item, label in zip(run.predict(rows), truth, strict=True)
    )

    assert set(Reference.read(out / "reference.npz").domains) == {"a", "b", "c", "north"}

    again = adapted.evaluate()
    assert results["splits"] == again["splits"] != run.results["splits"]
    assert "it has seen the target" in again.table() and "cross-validated" in results.table()
    record = results["adaptation"]
    assert (record["run"], record["domains"], record["labelled"]) == ("erm", ["north"], 60)

    config = samples.config_for(run.config.dataset, tmp_path / "on", steps=1, init_from=out)
    dg.train(config)
    assert "north" in (tmp_path / "on/config.yaml").read_text()
    stored = contents(out)
    for steps in (40, 80):
        with pytest.raises(UserError, match="it is adapted from"):
            dg.train(run.config.replace(out=str(out), steps=steps))
    assert run.adapt(dataset=labelled, out=out) == results
    with pytest.raises(UserError, match="holds another run"):
        run.adapt(dataset=labelled, out=out, seed=1)
    assert contents(out) == stored
    with pytest.raises(UserError, match="takes 6 features, not 4"):
        run.adapt(rows[:, :4], out=tmp_path / "narrow")


def with_strangers(run, label, count, seed, where=4):
    """A site whose every fourth image is of none of the run's classes."""
    kinds = np.arange(count) % 4
    centres = np.vstack([3 * np.eye(3, 6), 6 * np.eye(6)[where]])
    rows = centres[kinds] + np.random.default_rng(seed).normal(0, 0.3, (count, 6))
    labels = np.array([*run.classes[:3], label])[kinds].tolist()
    examples = [
        dg.Example(f"{seed}_{at}", "north", row.astype("f4"), labels[at])
        for at, row in enumerate(rows)
    ]
    return dg.DomainDataset("north", "classification", examples)


def test_an_adapted_run_answers_other_in_every_verb_and_gains_a_named_class(on_features, tmp_path):
    shutil.copytree(on_features[0].path, tmp_path / "run")
    stored = json.loads((tmp_path / "run/results.json").read_text())
    stored["left_out_sources"] = {"mean": 0.5, "worst": 0.5, "domains": {"a": 0.5}}
    (tmp_path / "run/results.json").write_text(json.dumps(stored))
    run = dg.load_run(tmp_path / "run")
    results = run.adapt(dataset=with_strangers(run, "None of these", 24, 0), out=tmp_path / "new")
    new, later = dg.load_run(results["run"]), with_strangers(run, "none_of_these", 40, 1)
    assert new.classes == [*run.classes, "other"] and "left_out_sources" not in results
    assert results["adaptation"]["added_classes"] == ["other"]
    assert "can also answer 'other'" in results.table()

    rows = np.array([example.source for example in later.examples])
    truth = [*run.classes, "other"] * 10
    assert [item.label for item in new.predict(rows)] == truth
    assert [each.evaluate(later)["splits"]["test"]["mean"] for each in (run, new)] == [0.75, 1]
    checks = sheet(tmp_path / "c.csv", [(str(n), e.label) for n, e in enumerate(later.examples)])
    for each, accuracy in ((run, 0.75), (new, 1)):
        found = each.assess(rows, checked=checks)
        assert found["accuracy"]["estimate"] == accuracy
        assert found["none_of_these"]["estimate"] == 0.25

    yaks = with_strangers(run, "yak", 24, 2, where=5)
    with pytest.raises(UserError, match=r"not know 'yak'.*--new_classes"):
        new.adapt(dataset=yaks, out=tmp_path / "newer")
    newer = dg.load_run(new.adapt(dataset=yaks, new_classes="yak", out=tmp_path / "newer")["run"])
    assert newer.classes == [*new.classes, "yak"]
    rows = np.vstack([rows, with_strangers(run, "yak", 4, 3, where=5).examples[3].source])
    assert [item.label for item in newer.predict(rows)] == [*truth, "yak"]


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, {"hidden": 8, "freeze": 1}])
def test_a_fine_tuned_classifier_learns_other_from_a_folder_and_exports_it(tmp_path, changes):
    import tensorflow as tf

    data = samples.write_folders(tmp_path / "data", per_class=18)
    config = samples.config_for(data, tmp_path / "run", export=True, **changes)
    run = dg.load_run(dg.train(config)["run"])
    strangers = shutil.copytree(data / "sketch", tmp_path / "site") / "None of these"
    strangers.mkdir()
    for at in range(12):
        noise = np.random.default_rng(at).integers(0, 60, (32, 32, 3), np.uint8)
        Image.fromarray(noise + np.uint8([190, 0, 190])).save(strangers / f"{at}.png")
    new = dg.load_run(run.adapt(dataset=tmp_path / "site", out=tmp_path / "new")["run"])
    assert new.classes == [*run.classes, "other"]
    assert {item.label for item in new.predict(strangers)} == {"other"}
    pairs = zip(run.network.get_weights(), new.network.get_weights(), strict=True)
    assert sum(not np.array_equal(*pair) for pair in pairs) == 2
    assert new.evaluate()["splits"] == new.results["splits"]
    served = tf.saved_model.load(new.path / "saved_model").signatures["serving_default"]
    assert served(tf.constant([(strangers / "0.png").read_bytes()]))["label"] == [b"other"]


def test_reports_mark_adapted_runs_and_never_call_them_best(on_features, tmp_path):
    run = on_features[0]
    shutil.copytree(run.path, tmp_path / "erm")
    target = [e for e in dg.load_dataset(run.config.dataset).examples if e.domain == "sketch"]
    alone = run.adapt(np.array([e.source for e in target]), out=tmp_path / "a_alone")
    assert alone["unseen"] == [] and run.results["unseen"] == ["sketch"]
    for name, some in {"first": target[:6], "second": target[6:14]}.items():
        results = run.adapt(
            dataset=dg.DomainDataset("site", "classification", some), out=tmp_path / name
        )
        assert results["splits"]["test"]["domains"]["sketch"]["count"] == len(target) - len(some)
    report = dg.report(tmp_path)
    assert {figure["method"] for figure in report.figures} == {
        "erm",
        "erm [adapted without labels]",
        *(f"erm [adapted with labels] in {name}" for name in ("first", "second")),
    }
    assert {figure["baseline"] for figure in report.figures} - {None, ""} == {"erm"}
    assert [
        note for note in report.notes if "Warning" in note and "seen the target" not in note
    ] == []
    assert any("seen the target" in note for note in report.notes)
    assert "bfseries" not in (tmp_path / "report.tex").read_text()


def test_evaluate_leaves_out_the_images_whose_labels_it_was_given(on_features, tmp_path, caplog):
    run = on_features[0]
    target = [e for e in dg.load_dataset(run.config.dataset).examples if e.domain == "sketch"]
    some = [dg.Example(e.name, "north", e.source, e.label) for e in target[:6]]
    labelled = dg.DomainDataset("site", "classification", some)
    adapted = dg.load_run(run.adapt(dataset=labelled, out=tmp_path / "new")["run"])
    scores = adapted.evaluate()["splits"]
    assert scores["test"]["domains"]["sketch"]["count"] == len(target) - 6
    assert "leave out 6 of 24 images" in caplog.text
    with pytest.raises(UserError, match="adapted on all these test images"):
        adapted.evaluate(labelled)


def test_the_hand_check_that_it_learnt_from_does_not_vouch_for_it(on_features, tmp_path):
    run, labelled, rest = on_features
    site = [*labelled.examples, *rest]
    rows = np.array([example.source for example in site])

    def filled(folder):
        names = [line.split(",")[0] for line in (folder / "to_check.csv").read_text().split()[1:]]
        return sheet(folder / "to_check.csv", [(name, site[int(name)].label) for name in names])

    run.assess(rows, out=tmp_path / "old")
    used = filled(tmp_path / "old")
    adapted = dg.load_run(run.adapt(rows, dataset=used, out=tmp_path / "new")["run"])
    assert "another --seed" in str(adapted.assess(rows, out=tmp_path / "same"))
    found = adapted.assess(rows, checked=used)
    assert (found["verdict"], found["checked"]["learnt"]) == ("doubtful", 50)

    assert "flatter" not in str(adapted.assess(rows, out=tmp_path / "fresh", seed=1))
    found = adapted.assess(rows, checked=filled(tmp_path / "fresh"), seed=1)
    assert "learnt" not in found["checked"]


def test_a_released_run_adapts_without_its_data_and_then_again(released, capsys):
    rows = sketches()
    shutil.move("data/sketch", "site")
    shutil.rmtree("data")
    sheet("to_check.csv", [*[(name, label.upper()) for name, label in rows[1:]], (rows[0][0], "")])
    flags = ["--run=run", "--images=site", "--dataset=to_check.csv", "--out=new", "--json"]
    assert cli.main(["adapt", *flags]) == 0
    results = json.loads(capsys.readouterr().out)
    assert results["splits"] == {} and "gone or has changed" in str(results["adaptation"]["notes"])
    assert (results["adaptation"]["labelled"], results["adaptation"]["unlabelled"]) == (
        len(rows) - 1,
        1,
    )
    assert not {"checkpoint", "history.jsonl", "predictions"} & {
        p.name for p in Path("new").iterdir()
    }

    shutil.rmtree("run")
    dg.load_run("new").adapt(dataset="site", out="newer")  # As class/image.
    assert len(dg.load_run("newer").predict("site")) == len(rows)
    with Path("newer/adapted_to.csv").open() as file:
        seen = list(csv.DictReader(file))
    assert len(seen) == 2 * len(rows)
    assert all(sha256_of(Path("site", row["image_name"])) == row["sha256"] for row in seen)


def test_a_sites_table_may_name_its_columns(released, capsys):
    sheet("data/sketch/site.csv", sketches(), "Bild,Art")
    flags = ["--run=run", "--dataset=data/sketch/site.csv", "--out=new", "--noscore", "--json"]
    assert cli.main(["adapt", *flags, "--columns=image=Bild", "--columns=label=Art"]) == 0
    assert json.loads(capsys.readouterr().out)["adaptation"]["labelled"] == len(sketches())


def test_a_few_images_without_labels_leave_the_model_and_say_so(released):
    Path("data/sketch/broken.png").write_text("no picture")
    before = contents("run")
    found = dg.load_run("run").adapt("data/sketch", out="new")["adaptation"]
    assert contents("run") == before and Path("new/reference.npz").exists()
    assert found["kept"] == OLD_MODEL and "label the 9 images" in found["notes"][1]
    assert found["unlabelled"] == len(sketches())
    assert sha256_of(Path("new/model.keras")) == sha256_of(Path("run/model.keras"))


def test_bad_input_is_named_and_writes_nothing(released, monkeypatch):
    rows, site = sketches(), {"images": "data/sketch"}
    shutil.copy(Path("data/sketch", rows[0][0]), "data/sketch/copy.png")
    cases = [
        ({}, "Give the site's --images"),
        (
            {**site, "dataset": sheet("few.csv", [*rows[:4], ("copy.png", rows[0][1])])},
            "4 different",
        ),
        (
            {**site, "dataset": sheet("two.csv", [*rows, ("copy.png", rows[-1][1])])},
            "labels differ",
        ),
        ({**site, "dataset": sheet("new.csv", [*rows[1:], (rows[0][0], "yak")])}, "not know 'yak'"),
        (
            {**site, "dataset": sheet("slip.csv", [*rows[1:], (rows[0][0], "circel")])},
            "'circle'[?]",
        ),
        (
            {**site, "dataset": sheet("no.csv", [(n, "none") for n, _ in rows])},
            "everything at this",
        ),
        ({**site, "dataset": sheet("ok.csv", rows), "new_classes": "yak"}, "no image has that"),
        ({**site, "dataset": sheet("blank.csv", [(rows[0][0], "")])}, "has its label filled in"),
        ({"dataset": sheet("alone.csv", rows)}, "Give their folder as --images"),
        ({"dataset": "absent.csv"}, "no such file"),
        (
            {"dataset": sheet("boxes.csv", [("a.png", "0 0 4 4")], "image_name,BoxesString")},
            "is for detection",
        ),
        ({"images": np.zeros((30, 6))}, "takes images, not features"),
        ({**site, "out": "run"}, "never changes a run"),
        ({**site, "out": "run/inside"}, "never changes a run"),
        ({**site, "out": "data"}, "is not an empty folder"),
    ]
    before = contents("."), set(Path().iterdir())
    for given, message in cases:
        with pytest.raises(UserError, match=message):
            dg.load_run("run").adapt(**{"out": "new", **given})
    monkeypatch.setattr(adapting.seen_images, "write_adapted_to", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        dg.load_run("run").adapt(out="new", **site)
    assert (contents("."), set(Path().iterdir())) == before


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, {"algo": "dsn", "hidden": 8, "freeze": 1}])
def test_a_fine_tuned_classifier_changes_only_its_class_layer_and_exports(
    tmp_path, monkeypatch, changes
):
    data = samples.write_folders(tmp_path / "data", per_class=18)
    run = dg.load_run(
        dg.train(samples.config_for(data, tmp_path / "run", export=True, **changes))["run"]
    )
    monkeypatch.setattr(Evidence, "suffices", True)  # Twelve steps leave nothing to build on.
    new = dg.load_run(run.adapt(dataset=data / "sketch", out=tmp_path / "new")["run"])
    pairs = zip(run.network.get_weights(), new.network.get_weights(), strict=True)
    assert sum(not np.array_equal(*pair) for pair in pairs) == 2
    assert (new.path / "saved_model/saved_model.pb").exists()
    assert new.evaluate()["splits"] == new.results["splits"]


def test_without_labels_the_model_stays_and_a_sheet_asks_for_the_labels_that_teach_most(
    on_features, tmp_path
):
    run = on_features[0]
    classes = np.arange(300) % 3
    noise = np.random.default_rng(1).normal(0, 1, (300, 6)) * [1, 1, 1, 0.2, 0.2, 0.2]
    rows = (1.5 * np.eye(3, 6)[classes] + 4 * np.eye(3, 6, k=3)[classes] + noise).astype("f4")

    def accuracy(folder):
        labels = [item.label for item in dg.load_run(folder).predict(rows)]
        return np.mean(np.array(labels) == np.array(run.classes)[classes])

    results = run.adapt(rows, out=tmp_path / "alone")
    assert sha256_of(tmp_path / "alone/model.keras") == sha256_of(run.path / "model.keras")
    outcome, reason, *_ = results.table().splitlines()
    assert outcome.startswith("The model is unchanged") and reason.startswith("Without labels")
    header, *lines = (asked := tmp_path / "alone/to_label.csv").read_text().splitlines()
    assert len(lines) == 50
    filled = [
        (name, run.classes[classes[int(name)]], checksum)
        for name, _, checksum in (line.split(",") for line in lines)
    ]
    results = run.adapt(rows, dataset=sheet(asked, filled, header), out=tmp_path / "tested")
    assert accuracy(tmp_path / "tested") > accuracy(run.path) + 0.05
    assert "Noise alone gives such a gain" in results.table() and "precision" in results.table()

    with pytest.raises(UserError, match="another site's"):
        run.adapt(rows[::-1].copy(), dataset=asked, out=tmp_path / "other")
    sheet(asked, [(*row, "north") for row in filled], f"{header},domain")
    with pytest.raises(UserError, match="another site's"):
        run.adapt(rows[::-1].copy(), dataset=asked, out=tmp_path / "other")


def test_images_that_the_run_trained_on_are_no_evidence(on_features, tmp_path):
    run, labelled, _ = on_features
    own = [e for e in dg.load_dataset(run.config.dataset).examples if e.domain == "b"]
    validated = (run.path / "predictions/val.csv").read_text()
    trained = [e for e in own if f"{e.name}," not in validated][:20]
    renamed = [dg.Example(f"copy{e.name}", "north", e.source, e.label) for e in trained]
    for fresh, scored in ((4, []), (9, [9])):
        site = dg.DomainDataset("north", "classification", [*renamed, *labelled.examples[:fresh]])
        found = run.adapt(dataset=site, out=tmp_path / str(fresh))["adaptation"]
        assert [each["images"] for each in found["evidence"].values()] == scored
        assert "trained on 20 of the labelled images" in str(found["notes"])
        assert sum(each["count"] for each in found["classes"].values()) == sum(scored)


def test_a_second_adaptation_into_one_folder_fails_whenever_it_starts(
    on_features, tmp_path, monkeypatch
):
    run, labelled, rest = on_features
    other, out = dg.DomainDataset("north", "classification", rest), tmp_path / "out"
    store = adapting.NewRun.write

    def with_a_rival(*arguments):
        monkeypatch.setattr(adapting.NewRun, "write", store)
        with pytest.raises(UserError, match="Another command is writing"):
            run.adapt(dataset=other, out=out)
        store(*arguments)

    monkeypatch.setattr(adapting.NewRun, "write", with_a_rival)
    assert run.adapt(dataset=labelled, out=out)["adaptation"]["labelled"] == 60
    stored = contents(out)
    with pytest.raises(UserError, match="holds another run"):
        run.adapt(dataset=other, out=out)
    assert contents(out) == stored

    def filling_the_folder(*arguments):
        shutil.copytree(out, tmp_path / "late")
        store(*arguments)

    monkeypatch.setattr(adapting.NewRun, "write", filling_the_folder)
    with pytest.raises(UserError, match="holds another run"):
        run.adapt(dataset=other, out=tmp_path / "late")
    assert sorted(contents(tmp_path / "late").values()) == sorted(stored.values())

    (out / "notes.txt").write_text("mine")
    assert run.adapt(dataset=labelled, out=out)["adaptation"]["labelled"] == 60
    assert (out / "notes.txt").read_text() == "mine"


def test_an_adapted_run_holds_no_folders_name_stale_export_or_stray_code(released, tmp_path):
    for name in ("model.onnx", "detector_code.py"):
        Path("run", name).write_text("stale")
    paths = [path.absolute() for path in sorted(Path("data/sketch").glob("*/*"))]
    dg.load_run(Path("run").absolute()).adapt(
        paths, dataset=sheet(tmp_path / "a.csv", sketches()), out="new"
    )
    assert not {"model.onnx", "detector_code.py"} & {path.name for path in Path("new").iterdir()}
    assert [path for path in contents("new") if tmp_path.name.encode() in path.read_bytes()] == []
    assert "\ncircle/0.png," in Path("new/adapted_to.csv").read_text()


def test_twelve_bit_photos_stop_it(released):
    for path in Path("data/sketch").glob("*/*"):
        Image.fromarray(16 * np.asarray(Image.open(path).convert("L"), np.uint16)).save(path)
    with pytest.raises(UserError, match="--value_range"):
        dg.load_run("run").adapt(dataset="data/sketch", out="new")


def test_old_splits_are_scored_unasked_only_if_cached_and_else_sampled(tmp_path, monkeypatch):
    monkeypatch.setenv("DG_KERAS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(adapting, "MOST_NEW_PIXELS", 2 * 32**2)
    monkeypatch.setattr(Evidence, "suffices", True)
    data, backbone = samples.write_folders(tmp_path / "data"), tmp_path / "mine.keras"
    frozen = {"backbone": samples.write_backbone(backbone), "freeze": "all", "augment": ()}
    run = dg.load_run(dg.train(samples.config_for(data, tmp_path / "run", **frozen))["run"])
    some = [e for e in dg.load_dataset(data).examples if e.domain == "sketch"][::2]
    site = dg.DomainDataset("site", "classification", some)
    cached = run.adapt(dataset=site, out=tmp_path / "cached")
    assert set(cached["splits"]) == {"val", "test"}

    shutil.rmtree(tmp_path / "cache")
    bare = run.adapt(dataset=site, out=tmp_path / "bare")
    assert bare["splits"] == {} and "slow to score" in bare.table()
    assert "On a sample of 2 of them, the old model scored" in bare.table()
    assert run.adapt(dataset=site, out=tmp_path / "all", score=True)["splits"] == cached["splits"]

    def validation(name):
        model = dg.load_run(tmp_path / name).model
        return Sources.of_run(model, model.reference).validation

    assert validation("bare").images == 2
    # A sample that is the whole of val must give what scoring it does.
    monkeypatch.setattr(adapting, "MOST_NEW_PIXELS", 2**22)
    monkeypatch.setattr(adapting.NewRun, "_is_quick", lambda *_: False)
    run.adapt(dataset=site, out=tmp_path / "sampled")
    assert validation("sampled") == pytest.approx(validation("all"), abs=1e-3)
    assert validation("all") != pytest.approx(validation("run"), abs=1e-3)
    run.adapt([example.source for example in some], out=tmp_path / "unchanged", score=False)
    assert validation("unchanged") == validation("run")
    unscored = dg.load_run(run.adapt(dataset=site, out=tmp_path / "unscored", score=False)["run"])
    assert "too sure" in " ".join(unscored.assess(data / "sketch")["warnings"])
    # If a refit changes no answer, the luck of a small sample must cancel.
    monkeypatch.setattr(adapting, "MOST_NEW_PIXELS", 2 * 32**2)
    monkeypatch.setattr(adapting.classifier, "refit", lambda *_: Change(kept="a copy"))
    run.adapt(dataset=site, out=tmp_path / "copy")
    assert validation("copy") == pytest.approx((2, validation("run").overconfidence), abs=1e-3)
