"""Camtrap DP, and the download of Wildlife Insights."""

import pytest

from dg_keras.data.loading import load_dataset
from dg_keras.errors import UserError
from tests.data.formats import messages
from tests.data.samples import put

SEEN = (
    "deploymentID,mediaID,eventID,eventStart,eventEnd,observationType,scientificName,"
    "bboxX,bboxY,bboxWidth,bboxHeight"
)


def package(root, *observations):
    """Six frames, a minute apart. The deployments d0 and d1 are at one place."""
    media = ["mediaID,deploymentID,timestamp,filePath,fileName,fileMediatype"]
    for at in range(6):
        name = f"media/d{at // 2}/{at % 2}.png"
        path = f"https://example.org/{at}/file" if at == 5 else name
        media.append(f"m{at},d{at // 2},2024-05-01T12:0{at}:00+02:00,{path},{at % 2}.png,image/png")
        put(root / name)
    media.append("m6,d0,2024-05-01T13:00:00Z,media/1.mp4,1.mp4,video/mp4")
    media.append("m7,d0,2024-05-01T13:00:00Z,https://example.org/7/file,7.png,image/png")
    put(root / "media.csv", "\n".join(media))
    put(root / "deployments.csv", "deploymentID,locationName,habitat\nd0,ford,a\nd1,ford,b\nd2,,c")
    put(root / "observations.csv", "\n".join([SEEN, *observations]))
    return put(root / "datapackage.json", '{"profile": "camtrap-dp-profile.json"}')


def test_boxes_and_what_cannot_teach(tmp_path):
    file = package(
        tmp_path,
        "d0,m0,e0,,,animal,Lynx lynx,0.1,0.2,0.4,0.4",
        "d0,m0,e0,,,human,,0.5,0.1,0.5,0.4",
        "d0,m1,e0,,,blank,,,,,",
        "d1,m2,e1,,,animal,Lynx lynx,,,,",
        "d1,m3,e1,,,unknown,,,,,",
        "d2,m5,e2,,,animal,Lynx lynx,0,0,1,1",
    )
    for given in (file, tmp_path):
        dataset = load_dataset(given)
        assert [(e.name, e.domain, e.box_labels, e.boxes.tolist()) for e in dataset.examples] == [
            ("media/d0/0.png", "ford", ("Lynx lynx", "human"), [[4, 6, 20, 18], [20, 3, 40, 15]]),
            ("media/d0/1.png", "ford", (), []),
            ("media/d2/1.png", "d2", ("Lynx lynx",), [[0, 0, 40, 30]]),
        ]
    first, second, third = (example.group for example in dataset.examples)
    assert first == second != third
    warnings = " ".join(messages(dataset, "warning"))
    for words in ("no image", "not in the folder", "identified is left out (2", "without its box"):
        assert words in warnings
    assert load_dataset(file, domain_field="habitat").domains == ["a", "c"]
    assert load_dataset(file, columns="label=observationType").classes == ["animal", "human"]


def test_an_events_frames_take_its_species_unless_they_have_their_own(tmp_path):
    package(
        tmp_path,
        "d0,,e0,2024-05-01T10:00:00Z,2024-05-01T10:01:00Z,animal,Lynx lynx",
        "d0,m1,e0,,,blank",
        "d1,,e1,2024-05-01T10:02:00Z,2024-05-01T10:02:00Z,animal,Meles meles",
        "d2,m4,e2,,,animal,Meles meles",
        "d2,m4,e2,,,animal,Lynx lynx",
    )
    dataset = load_dataset(tmp_path)
    assert [example.label for example in dataset.examples] == ["Lynx lynx", "blank", "Meles meles"]
    assert "several species" in " ".join(messages(dataset, "warning"))


def test_wildlife_insights(tmp_path):
    rows = [
        "deployment_id,image_id,filename,location,class,species,common_name",
        "d0,u0,1.JPG,gs://b/deployment/7/u0.JPG,Mammalia,lynx,Eurasian Lynx",
        "d1,u1,1.JPG,gs://b/deployment/8/u1.JPG,,,Blank",
        "d1,u2,2.JPG,gs://b/deployment/8/u2.JPG,,,No CV Result",
    ]
    put(tmp_path / "images_2001.csv", "\n".join(rows))
    put(tmp_path / "deployments.csv", "deployment_id,placename\nd0,ford\nd1,ridge")
    with pytest.raises(UserError, match="Download the images"):
        load_dataset(tmp_path)
    for name in ("deployment/7/u0.JPG", "d1/1.JPG", "d1/2.JPG"):
        put(tmp_path / name)
    found = [(e.name, e.domain, e.label) for e in load_dataset(tmp_path).examples]
    assert found == [
        ("deployment/7/u0.JPG", "ford", "Eurasian Lynx"),
        ("d1/1.JPG", "ridge", "blank"),
    ]
