"""Finds NVIDIA GPUs without importing a framework, and without initializing CUDA in this process."""

import ctypes
import os
from itertools import takewhile

NO_GPU = "-1"
"""The value of `CUDA_VISIBLE_DEVICES` that hides every GPU. Windows deletes a variable that is empty."""


def list_gpu_ids() -> list[str]:
    """Return the GPUs that this process may use, each as a value for `CUDA_VISIBLE_DEVICES`."""
    indices = [str(index) for index in range(count_installed_gpus())]
    if not indices or (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return indices
    # CUDA ignores the first invalid entry and all later ones.
    entries = map(str.strip, visible.split(","))
    return list(takewhile(lambda entry: entry in indices or entry.startswith(("GPU-", "MIG-")), entries))


def count_installed_gpus() -> int:
    """Query the driver's management library (NVML)."""
    try:
        nvml = ctypes.CDLL("nvml.dll" if os.name == "nt" else "libnvidia-ml.so.1")
    except OSError:
        return 0
    count = ctypes.c_uint(0)
    if nvml.nvmlInit_v2() == 0:
        nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
        nvml.nvmlShutdown()
    return count.value
