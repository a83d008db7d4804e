"""Running gradient computations on a GPU."""

from contextlib import AbstractContextManager
from typing import Protocol

from trimkit.options.stages import DeviceName


class DeviceAdapter(Protocol):
    def use_device(self, name: DeviceName) -> AbstractContextManager[None]:
        """Return the context in which a task runs on the first visible GPU.

        `auto` may use the CPU instead, and `cuda` raises InputError if the framework cannot use the GPU.
        """
