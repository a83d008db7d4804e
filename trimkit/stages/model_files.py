"""Opens the model file in a task's directory, on its runtime or, if it is native, in its framework."""

from collections.abc import Callable
from pathlib import Path

from trimkit.algorithms.quantization.graph import ModelGraph
from trimkit.core.manifest import read_micro_requirements
from trimkit.core.signature import InputArrays, Signature
from trimkit.formats.model_file import ModelFile
from trimkit.formats.model_info import ModelInfo
from trimkit.formats.protocols import LoadedFile
from trimkit.formats.registry import RUNTIME_FORMATS, get_graph_format
from trimkit.stages.job import Job

SIGNATURE_FILE = "signature.json"


class _NativeFile:
    def __init__(self, job: Job, path: Path, signature: Signature) -> None:
        self._job, self._path, self.signature = job, path, signature
        model = job.adapter.framework_provider.load_native_model(path, signature)
        self.predict, self.predict_outputs = model.predict, model.predict_outputs

    def create_timed_call(self, sample: InputArrays) -> Callable[[], object]:
        return lambda: self.predict_outputs(sample)

    def inspect_model(self) -> ModelInfo:
        inspection = self._job.adapter.native_inspection
        return ModelInfo(inspection.describe_layers(self._path, self.signature), [])


def find_model_path(directory: Path) -> Path:
    return next(path for path in sorted(directory.glob("model.*")) if path.is_file())


def read_signature(directory: Path) -> Signature:
    return Signature.model_validate_json((directory / SIGNATURE_FILE).read_bytes())


def open_file(job: Job, directory: Path, threads: int | None = None) -> LoadedFile:
    path, signature = find_model_path(directory), read_signature(directory)
    if path.suffix[1:] in RUNTIME_FORMATS:
        return ModelFile(path, signature, threads, micro=read_micro_requirements(directory))
    return _NativeFile(job, path, signature)


def open_graph(job: Job, directory: Path) -> ModelGraph:
    path, signature = find_model_path(directory), read_signature(directory)
    if path.suffix[1:] in RUNTIME_FORMATS:
        return get_graph_format(path.suffix[1:]).open_graph(path, signature)
    return job.adapter.native_graph.open_graph(path, signature)
