import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import ExifTags, Image

import dg_keras as dg
from dg_keras.training.building import starting_network
from dg_keras.training.plan import make_plan
from tests.training.conftest import backbone, boxes, features, folders  # noqa: F401
from tests.training.samples import detection_config

FORMAT_1 = Path(__file__).parents[1] / "fixtures/format_1"


@pytest.fixture(scope="session")
def stored(tmp_path_factory):
    """The first release's classifier: a user's backbone and a hidden layer. Its data has gone."""
    return dg.load_run(shutil.copytree(FORMAT_1 / "run", tmp_path_factory.mktemp("old") / "run"))


@pytest.fixture(scope="session")
def detector(boxes, tmp_path_factory):  # noqa: F811
    """Untrained, which is far quicker. Many of its boxes have no area."""
    out = tmp_path_factory.mktemp("detector")
    plan = make_plan(detection_config(boxes, out, score_threshold=0.07))
    keras.utils.set_random_seed(0)
    starting_network(plan, []).save(plan.folder.model)
    plan.folder.write_config(plan.config, plan.recorded)
    plan.folder.results_file.write_text(json.dumps({"format": 2, "steps": 0, "data_digest": None}))
    return dg.load_run(out)


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """As cameras and editors save them. None has a flat area, where boxes would tie."""
    folder, random = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    image = Image.fromarray(random.integers(0, 256, (9, 9, 4), "uint8")).resize((300, 171))
    colour, sideways = image.convert("RGB"), Image.Exif()
    sideways[ExifTags.Base.Orientation] = 6
    colour.save(folder / "wide.jpg")
    colour.save(folder / "sideways.jpg", exif=sideways)
    colour.save(folder / "xmp.jpg", xmp=b'<rdf:Description tiff:Orientation="6"/>')
    colour.convert("L").resize((41, 50)).save(folder / "small_grey.png")
    image.save(folder / "transparent.png")
    Image.fromarray(np.asarray(colour, "uint16")[..., 0] * 257).save(folder / "deep.png")
    return sorted(folder.iterdir())
