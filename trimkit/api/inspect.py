"""`trimkit inspect`: describes a file's inputs, outputs and layers, as its runtime executes them."""

import os
from pathlib import Path
from typing import Any

from trimkit.api.predict import open_with_tasks
from trimkit.core.manifest import read_manifest
from trimkit.formats.model_file import describe_file


def inspect(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return a file's inputs, outputs, size and sparsity, and which of its layers run in integers."""
    manifest = read_manifest(Path(path))
    file = open_with_tasks(Path(path), manifest)
    info = describe_file(file, file.path.read_bytes())
    del info["weight_histogram"]
    return {"path": os.fspath(path), "format": file.format, **info, "classes": manifest and manifest.classes}
