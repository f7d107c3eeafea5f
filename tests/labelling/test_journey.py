"""From unlabelled photos to a checked total, by the pages and the files that they save."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest

import dg_keras as dg
from dg_keras.cli import main
from tests.cli.overriding import overridden
from tests.manual import examples_of, rows_of
from tests.training import samples

TINY = ["--backbone=small_cnn", "--steps=2", "--batch_size=4", "--set=export=false"]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    """The work lies far from the downloads, which hold another photo by one of its names."""
    downloads = tmp_path / "home/Downloads"
    for folder in (downloads, tmp_path / "work"):
        folder.mkdir(parents=True)
    (downloads / "0.png").write_bytes(dg.load_dataset("shapes").examples[-1].source)
    monkeypatch.setattr("platformdirs.user_downloads_path", lambda: downloads)
    monkeypatch.chdir(tmp_path / "work")


def run_printed_command(capsys, *further):
    command = shlex.split(capsys.readouterr().out.splitlines()[-1])
    assert main(overridden(command[1:], *further)) == 0


def dot(person, truth, count):
    """Dot the next photos, and reload the page in the middle of the last."""
    names = []
    for left in reversed(range(count)):
        names.append(person.photo)
        first, *others = truth[person.photo]
        person.click(*first)
        if not left:
            person.reload()
        for place in others:
            person.click(*place)
        person.press("Done")
    return names


def test_dots_by_mouse_train_a_counter_and_dots_by_touch_check_its_total(visit, capsys):
    exec(examples_of("tutorial")[0], {})
    centres = json.loads(Path("truth.json").read_text())
    north, site = (
        {Path(n).name: c for n, c in centres.items() if f in n} for f in ("north", "new")
    )
    assert main(["label", "--images=photos/north", "--out=heads", "--classes=head"]) == 0
    person = visit("heads/label.html")
    dot(person, north, 5)
    for example in dg.load_dataset(person.save()).examples:
        np.testing.assert_allclose(example.points, north[example.source.name], atol=0.5)
    run_printed_command(capsys, *TINY, "--image_size=64")
    run = dg.load_run("heads/run")
    assert run.classes == ["head"]

    for name in list(site)[12:]:
        Path("new_farm", name).unlink()
    assess = ["assess", "--run=heads/run", "--images=new_farm", "--out=farm", "--scale=off"]
    assert main(assess) == 0
    person = visit("farm/check.html", by_touch=True)
    assert person.classes == ["head: 0"]
    counted = dot(person, site, 12)
    assert main([*assess, f"--checked={person.save()}"]) == 0
    (total,) = rows_of("farm/estimates.csv")
    truth = sum(len(site[name]) for name in counted)
    assert [int(total[column]) for column in ("checked", "estimate")] == [12, truth]

    page = run.label("new_farm", out="more", scale="off")
    assert '"kind": "points"' in page.read_text(encoding="utf-8")


def test_tapped_labels_train_check_and_adapt_a_classifier(visit, capsys):
    data = samples.write_folders(Path("data"), per_class=4)
    classes, truth = dg.load_dataset(data).classes, {}
    for domain in ("cartoon", "sketch"):
        Path(domain).mkdir()
        for number, file in enumerate(sorted((data / domain).rglob("*.png"))):
            truth[file.rename(f"{domain}/{number}.png").name] = file.parent.name

    def labelled(page):
        person = visit(page, by_touch=True)
        for _ in truth:
            person.press(truth[person.photo])
        return person.save()

    flags = ["--images=cartoon", "--out=shapes", "--marks=labels", "--classes", ",".join(classes)]
    assert main(["label", *flags]) == 0
    labelled("shapes/label.html")
    run_printed_command(capsys, *TINY, "--image_size=32")
    run = dg.load_run("shapes/run")
    run.assess("sketch", out="site")
    saved = labelled("site/check.html")
    right = np.mean([item.label == truth[item.image_name] for item in run.predict("sketch")])
    assessment = run.assess("sketch", out="site", checked=saved)
    assert assessment["accuracy"]["estimate"] == pytest.approx(right, abs=1e-3)
    run.adapt(dataset=saved, out="adapted", score=False)
    assert [row["labelled"] for row in rows_of(dg.load_run("adapted").model.folder.adapted_to)] == [
        "1"
    ] * 12
