"""Train, prune and quantize Keras and PyTorch models into small, fast ONNX and TFLite files."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from trimkit.core.errors import InputError, RequirementError, StageError, TrimkitError
from trimkit.core.version import __version__

# These libraries read these variables once, at import.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"

if TYPE_CHECKING:
    from trimkit.api.compress import compress
    from trimkit.api.evaluate import evaluate
    from trimkit.api.inspect import inspect
    from trimkit.api.predict import load
    from trimkit.api.run import run

__all__ = [
    "InputError",
    "RequirementError",
    "StageError",
    "TrimkitError",
    "__version__",
    "compress",
    "evaluate",
    "inspect",
    "load",
    "run",
]


def __getattr__(name: str) -> Any:
    """Import each function on first use, so that a command imports only the modules that it needs."""
    if name not in __all__:
        raise AttributeError(f"module 'trimkit' has no attribute '{name}'")
    return getattr(import_module("trimkit.api.predict" if name == "load" else f"trimkit.api.{name}"), name)
