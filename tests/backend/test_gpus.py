import pytest
import tensorflow as tf

from dg_keras.backend import devices
from dg_keras.backend.devices import Devices, exact_float32, prepare_gpus
from dg_keras.errors import UserError

TF32_IS_ON = tf.config.experimental.tensor_float_32_execution_enabled


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """A folder in which a test puts signs of a driver, on a machine that shows no GPU."""
    listed = tf.config.list_physical_devices
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda k: listed(k) * (k != "GPU"))
    monkeypatch.setattr(devices, "DRIVER_FILE", tmp_path / "version")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    devices._warn_of_an_unusable_gpu.cache_clear()
    return tmp_path


@pytest.mark.parametrize("sign", ["version", "nvidia-smi"])
@pytest.mark.parametrize("start", [lambda: Devices(None), prepare_gpus])
def test_a_driver_without_a_gpu_is_warned_of_once(sign, start, machine, caplog):
    (machine / sign).touch(mode=0o755)
    start()
    start()
    assert caplog.text.count("pip install '.[gpu]'") == 1


def test_no_driver_is_no_warning(machine, caplog):
    prepare_gpus()
    assert not caplog.text


@pytest.mark.parametrize("hidden", ["", "-1"])
def test_a_gpu_hidden_on_purpose_is_no_warning(hidden, machine, monkeypatch, caplog):
    (machine / "version").touch()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", hidden)
    prepare_gpus()
    assert not caplog.text


def test_each_replica_is_named(monkeypatch):
    one, two = Devices(None), Devices(2)
    assert (one.description(), two.description()) == (["CPU:0"], ["CPU:0", "CPU:1"])
    parts = {"A": None, "B": ["half", "half"]}
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda _: list(parts))
    monkeypatch.setattr(tf.config, "get_logical_device_configuration", parts.get)
    monkeypatch.setattr(tf.config.experimental, "get_device_details", lambda x: {"device_name": x})
    assert (one.description(), two.description()) == (["GPU:0 (A)"], ["GPU:0 (A)", "GPU:1 (B)"])
    with pytest.raises(UserError, match="--devices is 4, but TensorFlow finds 3 GPUs"):
        Devices(4)


@pytest.mark.parametrize("callers", [False, True])
def test_tf32_is_off_inside_and_the_callers_choice_afterwards(callers):
    tf.config.experimental.enable_tensor_float_32_execution(callers)
    with pytest.raises(KeyError), exact_float32():
        with exact_float32():
            assert not TF32_IS_ON()
        assert not TF32_IS_ON()
        raise KeyError
    assert TF32_IS_ON() == callers


def test_tf32_stays_off_until_the_last_of_two_overlapping_blocks_ends():
    first, second = exact_float32(), exact_float32()
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert not TF32_IS_ON()
    assert TF32_IS_ON()
