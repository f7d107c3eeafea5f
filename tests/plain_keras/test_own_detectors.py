"""The package's own detectors in a Keras user's script."""

import numpy as np
import pytest
import tensorflow as tf

import dg_keras as dg
from tests.networks.detection import tiny


@pytest.mark.parametrize("name", tiny.OURS)
@pytest.mark.parametrize("counts", [(3, 0, 1), pytest.param((0, 0), marks=pytest.mark.slow)])
def test_ragged_labels_give_the_losses_of_masked_ones(name, counts):
    network, batch = tiny.new_detector(name), tiny.new_batch(counts)
    if name == "faster_rcnn":
        network.sampled_regions = 40  # More than there are proposals and boxes.
    labels = batch["labels"]
    ragged = {
        key: tf.ragged.boolean_mask(labels[key], labels["mask"]) for key in ("boxes", "classes")
    }

    @tf.function(autograph=False)
    def terms(ragged):
        standard = network.standard_batch({**batch, "labels": ragged})
        assert network.truth(standard).slots is None
        return network.loss_terms(standard)

    found = terms(ragged)
    for term, expected in network.loss_terms(batch).items():
        np.testing.assert_allclose(found[term], expected, rtol=1e-4, atol=1e-6, err_msg=term)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fcos", "retinanet"])
def test_a_detector_exports_by_itself_once_it_has_seen_an_image(name, tmp_path):
    network, images = tiny.new_detector(name), tiny.new_batch()["inputs"]
    with pytest.raises(dg.UserError, match="Call fit or predict first"):
        network.export(tmp_path)
    expected = network.predict(images, verbose=0)
    network.export(tmp_path, verbose=False)
    served = tf.saved_model.load(str(tmp_path))
    np.testing.assert_allclose(served.serve(images)["boxes"], expected["boxes"], atol=1e-3)
