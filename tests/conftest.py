import gc
import os
import shutil
import sys
from pathlib import Path

import pytest
from hypothesis import settings

# Before any test imports TensorFlow, so that this process and its children use the same kernels.
import dg_keras  # noqa: F401

gc.set_threshold(
    50_000, 10, 10
)  # Traced graphs hold millions of objects, which are slow to search.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Tests of replicas need two devices, which TensorFlow makes only before its first use."""
    if tf := sys.modules.get("tensorflow"):
        processor = tf.config.list_physical_devices("CPU")[0]
        tf.config.set_visible_devices([], "GPU")
        tf.config.set_logical_device_configuration(
            processor, [tf.config.LogicalDeviceConfiguration()] * 2
        )


@pytest.fixture(autouse=True)
def seeded_weights():
    if keras := sys.modules.get("keras"):
        keras.utils.set_random_seed(0)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DG_KERAS_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("DG_KERAS_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(autouse=True)
def no_stored_answers(private_cache):
    """Tests put stand-ins in a network's place, whose answers must not reach another test."""
    shutil.rmtree(Path(os.environ["DG_KERAS_CACHE"], "answers"), ignore_errors=True)


@pytest.fixture(scope="session")
def real_data():
    """A function from a name under $DG_KERAS_DATA to its path; it skips where that is absent."""

    def find(name):
        root = os.environ.get("DG_KERAS_DATA")
        if not root:
            pytest.skip("DG_KERAS_DATA is unset")
        path = Path(root).resolve() / name
        if not path.exists():
            pytest.skip(f"DG_KERAS_DATA holds no {name}")
        return path

    return find
