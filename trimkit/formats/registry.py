"""Finds a file format's modules. Each is imported on first use, because its libraries are slow to import."""

from importlib import import_module
from pathlib import Path

from trimkit.algorithms.pruning.channel_rules import GraphSlicer
from trimkit.core.errors import InputError
from trimkit.formats.protocols import GraphFormat, Inspector, Runtime

RUNTIME_FORMATS = ("onnx", "tflite")


def detect_format(path: Path) -> str:
    name = path.suffix.lower().removeprefix(".")
    if not path.is_file():
        raise InputError(f"no such file: {path}")
    if name not in RUNTIME_FORMATS:
        raise InputError(f"{path} is not an .onnx or .tflite file; `trimkit compress` exports a model as one")
    return name


def get_runtime(format_name: str) -> Runtime:
    return import_module(f"{__package__}.{format_name}.session")


def get_inspector(format_name: str) -> Inspector:
    return import_module(f"{__package__}.{format_name}.inspection")


def get_graph_format(format_name: str) -> GraphFormat:
    return import_module(f"{__package__}.{format_name}.files")


def get_graph_slicer(format_name: str) -> GraphSlicer:
    return import_module(f"{__package__}.{format_name}.channels")
