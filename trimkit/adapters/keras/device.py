"""Implements `DeviceAdapter`. TensorFlow places operations on a visible GPU by itself."""

from collections.abc import Iterator
from contextlib import contextmanager

from trimkit.adapters.keras.backend import tf
from trimkit.core import progress
from trimkit.core.errors import InputError
from trimkit.options.stages import DeviceName

_NO_GPU_REASON = (
    "TensorFlow cannot use the GPU. It needs its own CUDA libraries: "
    'run `pip install "tensorflow[and-cuda]"` on Linux, or set `device: cpu`.'
)


@contextmanager
def use_device(name: DeviceName) -> Iterator[None]:
    if name != "cpu" and not tf.config.list_physical_devices("GPU"):
        if name == "cuda":
            raise InputError(f"`device` is `cuda`, but {_NO_GPU_REASON}")
        progress.add_note(f"Keras runs on the CPU, because {_NO_GPU_REASON}")
    yield
