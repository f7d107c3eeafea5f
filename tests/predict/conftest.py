import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

import dg_keras as dg
from dg_keras.data.prediction import Observation, Prediction
from tests.training import samples
from tests.training.conftest import backbone, boxes, features, folders  # noqa: F401


@pytest.fixture(scope="session")
def run_folder(tmp_path_factory):
    """Of a detector at 64 px, on five-band GeoTIFFs of 128 px that each cover a centimetre."""
    from tests.geo.files import write_tiff

    root = tmp_path_factory.mktemp("five_bands")
    manifest = samples.write_boxes(root / "data", per_domain=3)
    for photo in manifest.parent.glob("*.png"):
        pixels = np.asarray(Image.open(photo).convert("RGB")).astype(np.uint16) * 40
        write_tiff(photo.with_suffix(".tif"), np.dstack([pixels[..., ::-1], pixels[..., :2]]))
        photo.rename(root / photo.name)
    manifest.write_text(manifest.read_text().replace(".png", ".tif"))
    keys = {"bands": "3,2,1", "value_range": "0,10200", "augment": (), "choose_threshold": False}
    dg.train(samples.detection_config(manifest, root / "run", steps=1, **keys))
    return root / "run"


@pytest.fixture
def windows_seen(run_folder, monkeypatch):
    """In place of the network, each bright red patch is an object. It lists the windows given."""
    from dg_keras.predict.detector import BoxPredictor

    seen, width = [], dg.load_run(run_folder).model.reference.features.shape[1]

    class Finder(BoxPredictor):
        def of_batch(self, canvases, shapes, filled):
            for canvas in canvases:
                seen.append(canvas)
                is_red = canvas[..., 0] - canvas[..., 1] > 100
                found = ndimage.find_objects(ndimage.label(is_red)[0])
                corners = [(x.start, y.start, x.stop, y.stop) for y, x in found]
                observation = Observation(np.ones((1, width), np.float32))
                yield Prediction(
                    (self.classes[0],) * len(found), [0.9] * len(found), corners, observation
                )

    def for_windows(real):
        return Finder(real.network, real.classes, real.image_size)

    monkeypatch.setattr(BoxPredictor, "for_windows", for_windows)
    return seen
