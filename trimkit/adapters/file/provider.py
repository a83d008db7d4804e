"""Implements `trimkit.adapters.protocols.provider` for a float ONNX or TFLite file."""

from pathlib import Path
from tempfile import TemporaryDirectory

from trimkit.adapters.file.dynamic_axes import free_axes
from trimkit.adapters.protocols.provider import ExampleData
from trimkit.core.errors import InputError
from trimkit.core.manifest import read_manifest
from trimkit.core.signature import Signature
from trimkit.formats.model_file import ModelFile
from trimkit.formats.model_info import summarize_layers
from trimkit.formats.registry import get_graph_format
from trimkit.options.model import ModelOptions


class FileModel(ModelFile):
    temporary_directory: TemporaryDirectory[str] | None = None
    """Holds `path` if the source file was rewritten."""

    def save(self, directory: Path) -> None:
        self.export(self.format, directory / f"model.{self.format}")
        (directory / "signature.json").write_text(self.signature.model_dump_json(), encoding="utf-8")

    def export(self, format_name: str, path: Path) -> Signature:
        path.write_bytes(get_graph_format(self.format).inline_external_data(self.path))
        return self.signature


def create_model(options: ModelOptions, data: ExampleData, seed: int) -> FileModel:
    path = Path(str(options.file))
    shapes = {name: array.shape[1:] for name, array in (data.inputs or {}).items()}
    shapes = shapes or {"": tuple(options.input_shape or ())}
    manifest = read_manifest(path)
    model = FileModel(path, manifest.get_signature() if manifest else None, sample_shapes=shapes)
    if summarize_layers(model.inspect_model())["integer_share"]:
        raise InputError(
            f"{path} is already quantized. Start from the float model, or score it with `trimkit evaluate`."
        )
    if len(described := model.signature.outputs) < len(model.session.outputs):
        # A version 1 manifest describes only the first output.
        outputs = (*described, *model.probe_outputs()[len(described) :])
        model.signature = model.signature.model_copy(update={"outputs": outputs})
    model.restore_output_kinds()
    if options.dynamic_axes:
        directory = TemporaryDirectory()
        freed_path = Path(directory.name, path.name)
        model = FileModel(freed_path, free_axes(model, options.dynamic_axes, freed_path))
        model.temporary_directory = directory
    return model


def load_model(directory: Path) -> FileModel:
    signature = Signature.model_validate_json((directory / "signature.json").read_bytes())
    return FileModel(next(directory.glob("model.*")), signature)


def set_thread_count(count: int) -> None:
    """The runtimes take their thread count per session."""
