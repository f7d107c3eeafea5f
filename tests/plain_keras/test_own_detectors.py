"""FCOS and Faster R-CNN on KerasCV's labels, where a graph cannot know the number of boxes."""

import numpy as np
import pytest
import tensorflow as tf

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
