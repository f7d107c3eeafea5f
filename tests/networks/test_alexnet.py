"""AlexNet from torchvision's weights, against values that benchmarks/alexnet_parity.py pinned."""

import numpy as np
import pytest

import dg_keras as dg
from benchmarks import alexnet_parity
from dg_keras.networks.backbones.catalogue import backbone_spec
from dg_keras.networks.torch_checkpoints import alexnet_from_torchvision

TORCHVISION_FEATURES = [[0.95064, 0.49665, 0.3651], [0.9437, 0.65147, 0.53399]]


def test_converted_weights_give_torchvisions_features():
    arrays = {f"module.{key}": values for key, values in alexnet_parity.weights().items()}
    features = alexnet_from_torchvision(arrays)(alexnet_parity.images()).numpy()
    np.testing.assert_allclose(alexnet_parity.summary(features), TORCHVISION_FEATURES, rtol=1e-3)


def test_a_checkpoint_with_a_layer_missing_is_refused():
    with pytest.raises(dg.UserError, match=r"features\.0\.bias is absent"):
        alexnet_from_torchvision({"features.0.weight": np.zeros((64, 3, 11, 11))})


def test_an_untrained_one_is_never_passed_off_as_the_papers(caplog):
    with pytest.raises(dg.UserError, match="dg-keras convert"):
        backbone_spec("alexnet").create(224)
    backbone_spec("alexnet").create(64, pretrained=False)
    assert "untrained" in caplog.text
