"""The properties of this installation that can change a task's result."""

import hashlib
import platform
import re
from functools import cache
from importlib import metadata
from pathlib import Path

from trimkit.adapters import get_frameworks
from trimkit.core.version import __version__

_LIBRARIES = (
    *("numpy", "scipy", "scikit-learn", "pandas", "pillow", "onnx", "onnxruntime", "ai-edge-litert"),
    *("tflite-micro", "ethos-u-vela"),
)


@cache
def _get_version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def get_library_versions(framework: str | None = None) -> dict[str, str]:
    names = (*_LIBRARIES, *(get_frameworks()[framework].libraries if framework else ()))
    return {"trimkit": __version__} | {name: version for name in names if (version := _get_version(name))}


@cache
def hash_package_source() -> str:
    root, digest = Path(__file__).parents[1], hashlib.sha256()
    for path in sorted(root.rglob("*")):
        if path.is_file() and "__pycache__" not in path.parts:
            digest.update(path.relative_to(root).as_posix().encode() + path.read_bytes())
    return digest.hexdigest()


@cache
def get_cpu_name() -> str:
    cpuinfo_path = Path("/proc/cpuinfo")
    cpuinfo = cpuinfo_path.read_text() if cpuinfo_path.exists() else ""
    fields = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)$", cpuinfo, re.M))
    if len(fields) < 3:
        return platform.processor() or platform.machine()
    return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"
