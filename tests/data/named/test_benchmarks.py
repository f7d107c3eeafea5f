"""The benchmarks that users fetch themselves, on small generated copies of their layouts."""

import json
import re
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import dg_keras as dg
from dg_keras.cli import main
from dg_keras.data import checks
from dg_keras.data.io.image_facts import facts_of
from dg_keras.data.named import domainbed
from dg_keras.data.splits.splitting import split_dataset
from tests.study.fabricated import write_report, write_sweep

VLCS = {"CALTECH": "Caltech101", "LABELME": "LabelMe", "SUN": "SUN09", "PASCAL": "VOC2007"}


def write_images(root, names):
    for number, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        noise = np.random.default_rng(number).integers(0, 256, (16, 16, 3), np.uint8)
        Image.fromarray(noise).save(root / name)


def rows_of(dataset):
    return [(example.name, example.domain, example.label) for example in dataset.examples]


def messages(dataset):
    return " ".join(problem.message for problem in dataset.problems)


@pytest.mark.parametrize(
    ("name", "folder"),
    [
        ("vlcs", "VLCS"),
        ("office_home", "office_home"),
        ("office_home", "office_home/OfficeHomeDataset_10072016"),
        ("terra_incognita", "terra_incognita"),
        ("domain_net", "domain_net"),
        ("office_caltech", "office_caltech"),
    ],
)
def test_a_set_is_found_from_its_folder_or_above(tmp_path, monkeypatch, name, folder):
    domains = domainbed.BENCHMARKS[name].counts
    write_images(tmp_path / folder, [f"{d}/{label}/1.jpg" for d in domains for label in "ab"])
    (tmp_path / folder / "imagelist.txt").write_text("Not an image.")
    monkeypatch.setenv("DG_KERAS_DATA", str(tmp_path))
    plain = rows_of(dg.load_dataset(tmp_path / folder))
    for data_dir in (None, tmp_path, tmp_path / folder):
        dataset = dg.load_dataset(name.upper(), data_dir)
        assert (dataset.name, rows_of(dataset), dataset.has_splits) == (name, plain, False)
    assert {problem.severity for problem in dataset.problems} == {"warning"}
    assert "holds 2 classes" in messages(dataset)


def test_the_warning_names_each_difference_and_only_those(tmp_path, monkeypatch):
    counts = {"Art": 2, "Clipart": 1, "Product": 3, "Real World": 1}
    small = replace(domainbed.BENCHMARKS["office_home"], counts=counts, classes=1)
    monkeypatch.setitem(domainbed.BENCHMARKS, "office_home", small)
    write_images(tmp_path, [f"{d}/a/{n}.jpg" for d in ("art", "Real_World") for n in range(2)])
    write_images(tmp_path, ["Clipart/a/0.jpg"])
    (warning,) = dg.load_dataset("office_home", tmp_path).problems
    assert warning.message.endswith(
        ": Product has 0, 3 fewer than 3; Real World has 2, 1 more than 1"
    )


@pytest.mark.parametrize("name", ["vlcs", "domain_net", "camelyon17", "iwildcam"])
def test_an_absent_set_says_where_to_get_it(tmp_path, name):
    write_images(tmp_path, ["sketch/dog/1.jpg", "photo/dog/1.jpg"])
    with pytest.raises(dg.UserError, match=r"is not in .* Get it"):
        dg.load_dataset(name, tmp_path)


def test_vlcs_as_shipped_gets_the_usual_names_and_loses_its_truncated_image(tmp_path):
    parts = ("train/0/1", "crossval/4/2", "full/0/1", "full/4/2", "test/3/3")
    write_images(tmp_path / "VLCS", [f"{domain}/{part}.jpg" for domain in VLCS for part in parts])
    cut = tmp_path / "VLCS/SUN/test/3/3.jpg"
    cut.write_bytes(cut.read_bytes()[:-100])
    dataset = dg.load_dataset("vlcs", tmp_path)
    expected = Counter((d, label) for d in VLCS.values() for label in ("bird", "dog", "person"))
    expected["SUN09", "dog"] = 0
    assert Counter((e.domain, e.label) for e in dataset.examples) == expected
    assert [p.origin for p in dataset.problems if "cut short" in p.message] == [str(cut)]
    assert not list(checks.unreadable_images(facts_of(dataset.examples)))


def test_terra_incognita_as_shipped_equals_what_domainbed_makes_of_it(tmp_path):
    shipped, species = tmp_path / "shipped", {6: "bobcat", 30: "empty", 33: "car", 8: "dog"}
    seen = [(38, [6, 6]), (100, [30]), (43, [33, 8]), (46, [8, 6]), (7, [6])]
    write_images(shipped / domainbed.TERRA_IMAGES, [f"{at}.jpg" for at in range(5)])
    (shipped / domainbed.TERRA_ANNOTATIONS).mkdir()
    for at, (part, (location, ids)) in enumerate(zip(domainbed.TERRA_PARTS, seen, strict=True)):
        document = {
            "images": [{"id": f"i{at}", "file_name": f"{at}.jpg", "location": location}],
            "annotations": [{"image_id": f"i{at}", "category_id": each} for each in ids],
            "categories": [{"id": key, "name": name} for key, name in species.items()],
        }
        file = shipped / domainbed.TERRA_ANNOTATIONS / f"{part}_annotations.json"
        file.write_text(json.dumps(document))
    made = ("38/bobcat/0", "100/empty/1", "43/dog/2", "46/dog/3", "46/bobcat/3")
    write_images(tmp_path / "made", [f"location_{name}.jpg" for name in made])
    ours = dg.load_dataset("terra_incognita", shipped)
    assert rows_of(ours) == rows_of(dg.load_dataset(tmp_path / "made"))
    assert all(example.source.is_file() for example in ours.examples)
    file.write_text('{"images": []}')
    with pytest.raises(dg.UserError, match=r"trans_test_annotations.json: 'categories'"):
        dg.load_dataset("terra_incognita", shipped)


def test_domain_nets_duplicates_are_left_out_by_either_list(tmp_path):
    write_images(tmp_path, [f"{d}/ant/{n}.jpg" for d in ("real", "sketch") for n in range(3)])
    (tmp_path / "real_train.txt").write_bytes(b"real/ant/0.jpg 7\r\n\r\n")
    assert len(dg.load_dataset("domain_net", tmp_path)) == 6
    (tmp_path / "real_test.txt").write_text("real/ant/2.jpg 7")
    (tmp_path / "domain_net_duplicates.txt").write_text("sketch/ant/0.jpg\nclipart/ant/9.jpg\n")
    dataset = dg.load_dataset("domain_net", tmp_path)
    kept = ("real/ant/0", "real/ant/2", "sketch/ant/1", "sketch/ant/2")
    assert [example.name for example in dataset.examples] == [f"{name}.jpg" for name in kept]
    assert dataset.notes[0].startswith("2 images are left out")
    for useless in ("", "/data/real/ant/0.jpg 7"):
        (tmp_path / "real_train.txt").write_text(useless)
        with pytest.raises(dg.UserError, match=r"real_train.txt names none of the images"):
            dg.load_dataset("domain_net", tmp_path)


def test_the_terra_incognita_of_domainbeds_paper_is_whole_too(tmp_path, monkeypatch):
    table = {"erm": {"location_38": [0.5]}}
    write_sweep(tmp_path / "runs", table, dataset="terra_incognita", data_dir=str(tmp_path))
    assert "measured on 24,788 images" in " ".join(write_report(tmp_path / "runs").split())
    papers = {"location_38": 2, "location_43": 1}
    small = replace(domainbed.BENCHMARKS["terra_incognita"], papers_counts=papers, classes=1)
    monkeypatch.setitem(domainbed.BENCHMARKS, "terra_incognita", small)
    write_images(tmp_path, [f"{d}/cat/{n}.jpg" for d, size in papers.items() for n in range(size)])
    assert not dg.load_dataset("terra_incognita", tmp_path).problems
    (tmp_path / "location_38/cat/1.jpg").unlink()
    assert "location_38 has 1" in messages(dg.load_dataset("terra_incognita", tmp_path))


def test_real_office_caltech_is_whole_and_equals_its_folder(real_data):
    folder = real_data("office_caltech")
    dataset = dg.load_dataset("office_caltech", folder.parent)
    assert not dataset.problems and rows_of(dataset) == rows_of(dg.load_dataset(folder))


def test_domainbeds_figures_stand_under_their_domains(tmp_path):
    write_sweep(tmp_path, {"erm": {"LabelMe": [0.5]}}, dataset="vlcs", data_dir=str(tmp_path))
    table = r"Caltech101 +LabelMe +SUN09 +VOC2007 +mean\n.*\nERM .* 97\.7 +64\.3 +73\.4 +74\.6"
    assert re.search(table, write_report(tmp_path))


@pytest.mark.parametrize("usual", [10, 2656])
def test_a_report_says_when_its_copy_is_not_the_published_one(tmp_path, monkeypatch, usual):
    vlcs = replace(domainbed.BENCHMARKS["vlcs"], counts=dict.fromkeys(VLCS.values(), usual))
    monkeypatch.setitem(domainbed.BENCHMARKS, "vlcs", vlcs)
    write_sweep(tmp_path, {"erm": {"LabelMe": [0.5]}}, dataset="vlcs", data_dir=str(tmp_path))
    said = " ".join(write_report(tmp_path).split())
    assert ("not the usual" in said) == ("10 images of LabelMe, not 2,656" in said) == (usual > 10)


def test_domains_with_no_images_are_refused(tmp_path):
    for domain in VLCS.values():
        (tmp_path / "VLCS" / domain).mkdir(parents=True)
    with pytest.raises(dg.UserError, match="holds none of VLCS's images"):
        dg.load_dataset("vlcs", tmp_path)


def write_camelyon17(folder):
    """Slides 22 and 23 are the test hospital's."""
    places = [(0, 0, 0), (0, 0, 1), (1, 10, 0), (1, 10, 1), (2, 22, 1), (2, 23, 0), (4, 40, 0)]
    lines = [",patient,node,x_coord,y_coord,tumor,slide,center,split"]
    for at, (center, slide, split) in enumerate(places):
        lines.append(f"{at},004,3,{at},96,{at % 2},{slide},{center},{split}")
        write_images(
            folder, [f"patches/patient_004_node_3/patch_patient_004_node_3_x_{at}_y_96.png"]
        )
    (folder / "metadata.csv").write_text("\n".join(lines))
    return folder


def test_camelyon17_has_wilds_splits_by_name_or_by_its_folder(tmp_path):
    folder = write_camelyon17(tmp_path / "camelyon17_v1.0")
    official = ["train", "id_val", "val", "val", "test", "test", "train"]
    for dataset in (dg.load_dataset("camelyon17", tmp_path), dg.load_dataset(folder)):
        assert [example.split for example in dataset.examples] == official
        assert [example.label for example in dataset.examples[:2]] == ["normal", "tumor"]
        assert all(example.source.is_file() for example in dataset.examples)
        assert "test has 2, 85,052 fewer than 85,054" in messages(dataset)
    splits = split_dataset(dataset)
    assert (splits.unseen, splits.selection) == (["hospital_2"], "held_out_domains")
    mixed = dg.load_dataset(folder, split_scheme="mixed_to_test")
    assert [example.split for example in mixed.examples[4:6]] == ["test", "train"]
    partner = dg.load_dataset(folder, split_scheme="official_with_subsampled_test")
    tests = [[e.name for e in own.examples if e.split == "test"] for own in (partner, mixed)]
    assert tests[0] == tests[1] and len(partner) == len(mixed) - 1
    assert "Ours is its official split" in partner.notes[0]
    with pytest.raises(dg.UserError, match="split scheme"):
        dg.load_dataset(folder, split_scheme="competition")
    metadata = folder / "metadata.csv"
    metadata.write_text(metadata.read_text().replace(",004,", ",4,") + "\n7,4,3,1,1,2,0,0,0")
    resaved = dg.load_dataset(folder)
    assert rows_of(resaved) == rows_of(dataset) and "'tumor' is 2" in messages(resaved)
    metadata.write_text(metadata.read_text().replace("center", "hospital"))
    with pytest.raises(dg.UserError, match="the header lacks 'center'"):
        dg.load_dataset("camelyon17", tmp_path)


def test_iwildcam_has_its_five_splits_and_is_scored_by_macro_f1(tmp_path, capsys):
    folder = tmp_path / "iwildcam_v2.0"
    rows = [("train", 0, 2), ("id_val", 0, 0), ("id_test", 0, 1), ("val", 1, 3)]
    rows += [("test", 2, 0), ("test", 2, 0), ("test", 3, 0), ("test", 3, 1)]
    write_images(folder, [f"train/{at}.jpg" for at in range(8)])
    lines = [f"{at},{s},{place},77,{at},{y},{at}.jpg" for at, (s, place, y) in enumerate(rows)]
    header = ",split,location_remapped,location,sequence_remapped,y,filename"
    (folder / "metadata.csv").write_text("\n".join([header, *lines]))
    assert dg.load_dataset(folder).classes == ["0", "1", "2", "3"]
    (folder / "categories.csv").write_text("y,category_id,name\n0,0,empty\nn/a,2,deer")
    with pytest.raises(dg.UserError, match=r"categories.csv, row 3: 'y' is 'n/a'"):
        dg.load_dataset(folder)
    (folder / "categories.csv").write_text(
        "y,category_id,name\n0,0,empty\n1.0,2,deer\n2,3,fox\n3,4,Fox\n99999,5,a\n99999,6,b"
    )
    dataset = dg.load_dataset("iwildcam", folder)
    assert dataset.classes == ["Fox (3)", "deer", "empty", "fox"]
    assert split_dataset(dataset).in_distribution == ["id_val", "id_test"]

    said = zip(range(4, 8), ("empty", "fox", "deer", "deer"), strict=True)
    predictions = tmp_path / "said.csv"
    predictions.write_text("image_name,label\n" + "".join(f"{at}.jpg,{y}\n" for at, y in said))
    command = ["evaluate", f"--dataset={folder}", f"--predictions={predictions}", "--split=test"]
    assert main([*command, "--json"]) == 0
    test = json.loads(capsys.readouterr().out)["splits"]["test"]
    # Precision and recall are 1 and 1/3 for empty, and 1/2 and 1 for deer. No image shows a fox.
    assert test["metrics"]["macro_f1"] == pytest.approx((1 / 2 + 2 / 3) / 2)
    assert test["domains"].keys() == {"location_2", "location_3"}
    assert main(command) == 0 and "58.3" in capsys.readouterr().out
