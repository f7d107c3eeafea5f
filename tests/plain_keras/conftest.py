import pytest

from dg_keras.backend.devices import Devices


@pytest.fixture
def two_replicas():
    return Devices(2).strategy
