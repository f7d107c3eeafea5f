import threading

import pytest
import tensorflow as tf
from tensorflow.python.framework.kernels import get_registered_kernels_for_op

from dg_keras.backend import devices
from dg_keras.backend.devices import PREFETCHED, Devices, prefetch_to


def counting(_):
    return tf.data.Dataset.counter(10)


def stages(iterator):
    """Its data sets, from the last one back to where the batches arrive."""
    chain = [iterator._dataset]
    while chain[-1]._inputs():
        chain += chain[-1]._inputs()
    return chain


def test_each_replica_gets_its_turns_in_order_on_its_own_device():
    two = Devices(2)
    feed = two.feed(counting)
    for step in range(20):
        shares = two.strategy.experimental_local_results(feed())
        assert [int(share) for share in shares] == [10 + 2 * step, 11 + 2 * step]
    assert [share.backing_device[-5:] for share in shares] == ["CPU:0", "CPU:1"]


def test_a_traced_step_reads_each_share_from_its_replicas_device():
    graph = tf.function(Devices(2).feed(counting), autograph=False).get_concrete_function().graph
    reads = [op for op in graph.get_operations() if op.type == "IteratorGetNext"]
    held_on = {inner.ref(): outer.device for outer, inner in graph.captures}
    assert [held_on[op.inputs[0].ref()][-5:] for op in reads] == ["CPU:0", "CPU:1"]


def test_batches_are_fetched_before_they_are_asked_for():
    # The host alone holds no more than this many, so the last has made room by moving on.
    beyond_the_host, reached = 1 + PREFETCHED + 1, threading.Event()

    def note(number):
        if number >= beyond_the_host:
            reached.set()
        return number

    shares = tf.data.Dataset.counter().map(lambda at: tf.numpy_function(note, [at], tf.int64))
    options = tf.data.Options()
    options.autotune.enabled = False
    [iterator] = prefetch_to(["/device:CPU:1"], shares.with_options(options))
    assert int(next(iterator)) == 0
    assert reached.wait(60)


def test_the_devices_side_has_no_autotuner_and_only_stages_that_a_gpu_has():
    [iterator] = prefetch_to(["/device:CPU:1"], counting(None))
    assert iterator._dataset.options().autotune.enabled is False
    options, prefetch, arrival = stages(iterator)
    assert int(prefetch._buffer_size) == PREFETCHED
    assert {stage._variant_tensor.device[-5:] for stage in (options, prefetch, arrival)} == {
        "CPU:1"
    }
    if tf.test.is_built_with_cuda():
        for kind in ("OptionsDataset", "PrefetchDataset", "GeneratorDataset", "IteratorGetNext"):
            assert "GPU" in {k.device_type for k in get_registered_kernels_for_op(kind).kernel}


@pytest.mark.parametrize(("gpus", "copied_to"), [([], []), (["GPU:0"], [["GPU:0"]])])
def test_one_gpu_is_prefetched_to_and_one_cpu_is_not(gpus, copied_to, monkeypatch):
    one, listed, asked = Devices(1), tf.config.list_logical_devices, []
    found = [tf.config.LogicalDevice(name, "GPU") for name in gpus]
    monkeypatch.setattr(
        tf.config, "list_logical_devices", lambda k: found if k == "GPU" else listed(k)
    )
    monkeypatch.setattr(
        devices, "prefetch_to", lambda on, shares: asked.append(on) or [iter(shares)]
    )
    assert (int(one.feed(counting)()), asked) == (10, copied_to)
