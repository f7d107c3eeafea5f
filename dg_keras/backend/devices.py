"""Where a run computes (one device, several, or several workers), and in what precision."""

import json
import logging
import os
import shutil
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache, cached_property
from pathlib import Path

import keras
import tensorflow as tf
from tensorflow.python.data.ops.multi_device_iterator_ops import _PerDeviceGenerator
from tensorflow.python.util._pywrap_util_port import IsMklEnabled

from dg_keras.backend.startup import lacks_avx512, processor_flags
from dg_keras.errors import UserError, counted
from dg_keras.tensors import Tensor

log = logging.getLogger(__name__)
POLICIES = {"float32": "float32", "bf16": "mixed_bfloat16", "fp16": "mixed_float16"}
DRIVER_FILE = Path("/proc/driver/nvidia/version")
PREFETCHED = 2  # The shares of batches that wait on each device.


class Devices:
    """The devices of a run. Make it before TensorFlow's first operation, which fixes them.

    Args:
        count: How many devices to use; by default every GPU, or one CPU. A cluster in `TF_CONFIG`
            takes its place.
    """

    def __init__(self, count: int | None) -> None:
        prepare_gpus()
        self.strategy, self.workers, self.is_chief = tf.distribute.get_strategy(), 1, True
        if _has_cluster():
            self.strategy = _multi_worker_strategy()
            jobs = self.strategy.cluster_resolver.cluster_spec().as_dict()
            self.workers = len(jobs.get("chief", [])) + len(jobs.get("worker", []))
            self.is_chief = self.strategy.extended.should_checkpoint
        elif len(names := _local_devices(count)) > 1:
            self.strategy = _mirrored_strategy(tuple(names))
        self.replicas: int = self.strategy.num_replicas_in_sync

    def description(self) -> list[str]:
        """Name each replica, as in "CPU:0", "GPU:1 (its model)" or "worker 1 GPU:0"."""
        names = [f"GPU:{at} ({model})" for at, model in enumerate(_gpu_models())]
        each = self.replicas // self.workers
        names = names[:each] or [f"CPU:{at}" for at in range(each)]
        if self.workers == 1:
            return names
        # Other workers' models are not known here.
        return [f"worker {at} {name.split()[0]}" for at in range(self.workers) for name in names]

    @contextmanager
    def scope(self, precision: str) -> Iterator[None]:
        """Mirror the layers made in this block on the devices, computing in `precision`."""
        with dtype_policy(precision), self.strategy.scope():
            yield

    def feed(self, batches: Callable[[Sequence[int]], tf.data.Dataset]) -> Callable[[], Tensor]:
        """Return a function that gives each replica its next share of a batch.

        `batches` is told which replicas this process feeds, and gives their shares in turn.
        """
        for_each = self.strategy.experimental_distribute_values_from_function
        numbers = self.strategy.experimental_local_results(
            for_each(lambda replica: replica.replica_id_in_sync_group)
        )
        shares = batches(numbers)
        if self.replicas > 1:
            names = self.strategy.extended.worker_devices
        else:
            names = [gpu.name for gpu in tf.config.list_logical_devices("GPU")[:1]]
        on_the_host = not names or (len(names) == 1 and "CPU" in names[0])
        iterators = [iter(shares)] if on_the_host else prefetch_to(names, shares)
        own = dict(zip(numbers, iterators, strict=True))
        return lambda: for_each(lambda replica: next(own[replica.replica_id_in_sync_group]))

    def mean_over_workers(self, value: float) -> float:
        """Average a number over the workers, which must all call this at the same point."""
        if self.workers == 1:
            return value
        return float(self._mean(tf.constant(float(value), tf.float64)))

    @cached_property
    def _mean(self) -> Callable[[Tensor], Tensor]:
        strategy = self.strategy
        return tf.function(
            lambda x: strategy.reduce("mean", strategy.run(tf.identity, (x,)), None),
            autograph=False,
        )


def prefetch_to(devices: Sequence[str], shares: tf.data.Dataset) -> list[tf.data.Iterator]:
    """Deal `shares` in turn to an iterator on each device, while the step before them runs.

    A distributed data set does the same, with iterators whose autotuning cannot be turned off.
    The autotuner can miss its signal to stop, and then holds a run's end up for up to a minute.
    """
    host = tf.DeviceSpec.from_string(devices[0]).replace(device_type="CPU", device_index=0)
    with tf.device(host):
        source = tf.constant(host.to_string())
        dealer = tf.raw_ops.AnonymousMultiDeviceIteratorV3(
            devices=list(devices), **shares._flat_structure
        )
        deal = tf.raw_ops.MultiDeviceIteratorInit(
            dataset=shares._variant_tensor, multi_device_iterator=dealer, max_buffer_size=PREFETCHED
        )
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False  # None applies.
    iterators = []
    for number, device in enumerate(devices):
        with tf.device(device):
            own = _PerDeviceGenerator(number, dealer, deal, source, shares.element_spec, True)
            own.shares = shares  # The dealer alone would not keep their Python functions alive.
            iterators.append(iter(own.prefetch(PREFETCHED).with_options(options)))
    return iterators


# A process has one of each: a second would reuse the first one's keys for collective operations.
_multi_worker_strategy = cache(tf.distribute.MultiWorkerMirroredStrategy)


@cache
def _mirrored_strategy(names: tuple[str, ...]) -> tf.distribute.Strategy:
    class Mirrored(tf.distribute.MirroredStrategy):
        # Nor may its keys be those of a caller's own strategy, or of one with other devices.
        _collective_key_base = 1000 * len(names)

    return Mirrored(list(names))


def _has_cluster() -> bool:
    try:
        return bool(json.loads(os.environ.get("TF_CONFIG") or "{}").get("cluster"))
    except (ValueError, AttributeError) as error:
        raise UserError(f"TF_CONFIG is not a JSON object: {error}") from None


def _local_devices(count: int | None) -> list[str]:
    """Name `count` GPUs. With no GPU, divide the processor into that many devices."""
    if gpus := len(_gpu_models()):
        if count and count > gpus:
            raise UserError(f"--devices is {count}, but TensorFlow finds {counted(gpus, 'GPU')}.")
        return [f"GPU:{number}" for number in range(count or gpus)]
    count = count or 1
    if count > 1:
        processor = tf.config.list_physical_devices("CPU")[0]
        with suppress(RuntimeError):  # Too late to change; there may be enough already.
            parts = [tf.config.LogicalDeviceConfiguration()] * count
            tf.config.set_logical_device_configuration(processor, parts)
        if len(tf.config.list_logical_devices("CPU")) < count:
            raise UserError(
                f"TensorFlow has already started with fewer than {count} CPU devices. "
                "Train with this many in a new process."
            )
    return [f"CPU:{number}" for number in range(count)]


def _gpu_models() -> list[str]:
    """Name the model of each GPU, or of each part of one that was divided."""
    return [
        tf.config.experimental.get_device_details(gpu).get("device_name", "unknown model")
        for gpu in tf.config.get_visible_devices("GPU")
        for _ in tf.config.get_logical_device_configuration(gpu) or [gpu]
    ]


def prepare_gpus() -> None:
    """Have GPUs take memory as it is needed. Call it before TensorFlow's first operation."""
    for gpu in tf.config.get_visible_devices("GPU"):
        # A program that has used the GPU, or has divided it, has made its own choice.
        with suppress(RuntimeError, ValueError):
            tf.config.experimental.set_memory_growth(gpu, True)
    _warn_of_an_unusable_gpu()


@cache
def _warn_of_an_unusable_gpu() -> None:
    # TensorFlow's own warning is one of many lines at start-up, which the commands hide.
    hidden_on_purpose = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    has_driver = DRIVER_FILE.exists() or shutil.which("nvidia-smi")
    if has_driver and not hidden_on_purpose and not tf.config.list_physical_devices("GPU"):
        log.warning(
            "Warning: this machine has an NVIDIA driver, but TensorFlow finds no GPU, so the CPU "
            "does the work. Install CUDA's libraries with `pip install '.[gpu]'` in dg_keras's "
            "folder, or set CUDA_VISIBLE_DEVICES=-1 if the CPU is what you want."
        )


def needs_batches() -> bool:
    """Tell whether a lone image is slow: on a GPU, or where `choose_kernels` came too late."""
    return bool(tf.config.get_visible_devices("GPU")) or (lacks_avx512() and IsMklEnabled())


def computes_in_bfloat16() -> bool:
    """Tell whether the hardware has bfloat16. Where it does not, that type is only slower."""
    if gpus := tf.config.get_visible_devices("GPU"):
        details = [tf.config.experimental.get_device_details(gpu) for gpu in gpus]
        return all(found.get("compute_capability", (0,))[0] >= 8 for found in details)
    return "avx512_bf16" in processor_flags()


@contextmanager
def dtype_policy(precision: str) -> Iterator[None]:
    """Make this block's layers compute in `precision`: a key of `POLICIES`, or a Keras policy."""
    earlier = keras.config.dtype_policy()
    keras.config.set_dtype_policy(POLICIES.get(precision, precision))
    try:
        yield
    finally:
        keras.config.set_dtype_policy(earlier)


def on_one_thread() -> AbstractContextManager[None]:
    """Have the graphs that this block traces and calls take their operations in turn, on a CPU.

    A head's operations are so small that handing them between threads takes longer than they do.
    """
    if tf.config.get_visible_devices("GPU"):
        return nullcontext()
    return tf.experimental.function_executor_type("SINGLE_THREADED_EXECUTOR")


_tf32_lock = threading.Lock()
_tf32_on_entry: list[bool] = []


@contextmanager
def exact_float32() -> Iterator[None]:
    """Keep GPUs from multiplying float32 as TF32, which has 10 of its 23 bits, in this block.

    TensorFlow reads the switch as an operation runs, so this must enclose the computing and not
    only the tracing. The switch is the process's: the last thread or block to leave restores it.
    """
    with _tf32_lock:
        _tf32_on_entry.append(tf.config.experimental.tensor_float_32_execution_enabled())
        tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        with _tf32_lock:
            tf.config.experimental.enable_tensor_float_32_execution(_tf32_on_entry.pop())
