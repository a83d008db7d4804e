"""The `<file>.json` next to every model file, which holds what is needed to deploy it."""

import hashlib
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import BaseModel, Field, computed_field, model_validator

from trimkit.core.errors import InputError
from trimkit.core.preprocessing_spec import PreprocessingSpec
from trimkit.core.results import TaskName
from trimkit.core.tokenizer_spec import TOKENIZER_FILE_NAME, TextModelSpec, TokenizerSpec

if TYPE_CHECKING:
    from trimkit.core.signature import OutputSpec, Signature, TensorSpec

FORMAT_VERSION = 2
HUB_FILES_DIRECTORY = "huggingface"
EXPORT_INFO_FILE_NAME = "facts.json"
MICRO_FILE_NAME = "micro.json"
COMPILED_FILE_NAME = "compiled.tflite"


class ManifestQuantization(BaseModel, defer_build=True):
    scale: float
    zero_point: int


class ManifestTensor(BaseModel, defer_build=True):
    name: str
    shape: list[int | None]
    """In the file's layout. The batch axis is None if it is dynamic, and other axes have example sizes."""
    dtype: str
    layout: Literal["channels_last", "channels_first"] = "channels_last"
    quantization: ManifestQuantization | None = None
    dynamic_axes: dict[int, str] = {}
    """Names by index into `shape`, of the dynamic axes besides the batch axis."""

    @property
    def is_channels_first(self) -> bool:
        return self.layout == "channels_first"

    @property
    def dequantized_dtype(self) -> str:
        return "float32" if self.quantization else self.dtype


class ManifestInput(ManifestTensor):
    fixed_axes: dict[int, str] = {}
    """Names by index into `shape`, of the model's dynamic axes that this format had to fix."""

    @classmethod
    def from_spec(cls, spec: TensorSpec, batch_size: int | None, **file_fields: Any) -> Self:
        """`file_fields` are the `name`, `dtype` and `quantization` that the file declares."""
        order = _list_file_axes(len(spec.shape), spec.channels_first)
        fields: dict[str, Any] = {
            "name": spec.name,
            "shape": [batch_size, *(spec.shape[index] for index in order.values())],
            "dtype": spec.dtype,
            "layout": "channels_first" if spec.channels_first else "channels_last",
        }
        for key, axes in (("dynamic_axes", spec.dynamic_axes), ("fixed_axes", spec.fixed_axes)):
            fields[key] = {file_axis: axes[index] for file_axis, index in order.items() if index in axes}
        return cls.model_validate(fields | file_fields)

    def to_spec_fields(self) -> dict[str, Any]:
        order = _list_file_axes(len(self.shape) - 1, self.is_channels_first)
        return {
            "name": self.name,
            "shape": [self.shape[file_axis] for file_axis in sorted(order, key=order.__getitem__)],
            "dtype": self.dequantized_dtype,
            "channels_first": self.is_channels_first,
            "dynamic_axes": {order[file_axis]: name for file_axis, name in self.dynamic_axes.items()},
            "fixed_axes": {order[file_axis]: name for file_axis, name in self.fixed_axes.items()},
        }


def _list_file_axes(sample_rank: int, is_channels_first: bool) -> dict[int, int]:
    """Map each axis of a file's input batch, in order, to its index in a channels-last sample."""
    return {axis: (axis - 1 - is_channels_first) % sample_rank for axis in range(1, sample_rank + 1)}


class ManifestOutput(ManifestTensor):
    kind: Literal["logits", "probabilities", "values"]
    task: TaskName = "tensor"
    is_batched: bool = True
    """If not, `shape` has no batch axis, and is the shape for one sample."""
    is_selection: bool = False
    """Whether it holds rows that NMS, TopK or NonZero selects, which are compared as sets."""
    label_names: list[str] | None = None
    """The names of the classes, labels or regression targets, in output order."""
    owns_unnamed_target: bool = Field(default=False, exclude_if=lambda value: not value)
    """Whether an unnamed target belongs to this output, although it also fits another."""

    @classmethod
    def from_spec(cls, spec: OutputSpec, batch_size: int | None, **file_fields: Any) -> Self:
        """`file_fields` are the `name`, `dtype` and `quantization` that the file declares."""
        fields = spec.model_dump(
            include={"name", "dtype", "kind", "task", "is_batched", "is_selection", "label_names"}
        ) | {
            "owns_unnamed_target": spec.owns_unnamed_target,
            "shape": [batch_size, *spec.shape] if spec.is_batched else spec.shape,
            "layout": "channels_first" if spec.channels_first else "channels_last",
            "dynamic_axes": {index + spec.is_batched: name for index, name in spec.dynamic_axes.items()},
        }
        return cls.model_validate(fields | file_fields)

    def to_spec_fields(self) -> dict[str, Any]:
        return self.model_dump(include={"name", "kind", "task", "is_batched", "is_selection"}) | {
            "owns_unnamed_target": self.owns_unnamed_target,
            "shape": self.shape[self.is_batched :],
            "dtype": self.dequantized_dtype,
            "channels_first": self.is_channels_first,
            "dynamic_axes": {index - self.is_batched: name for index, name in self.dynamic_axes.items()},
        }


class DataProvenance(BaseModel, defer_build=True):
    samples: int
    split: dict[str, Any]
    """The recipe's `data.split`."""
    test_digest: str | None


class EthosUReport(BaseModel, defer_build=True):
    """Vela's estimates. The cycles and the latency exclude `cpu_operators`."""

    file: str | None = None
    """The name of the compiled file, in the model file's directory."""
    bytes: int
    accelerator: str
    system_config: str
    memory_mode: str
    cycles: int
    latency_ms: float
    memory_bytes: dict[str, int]
    """By memory area, such as `sram` or `off_chip_flash`."""
    cpu_operators: dict[str, int]
    """The number of operators of each type that the NPU does not run."""


class MicroRequirements(BaseModel, defer_build=True):
    """With `ethos_u`, the other fields describe the compiled file."""

    peak_activation_bytes: int
    operators: list[str]
    arena_bytes: int | None = Field(default=None, exclude_if=lambda value: value is None)
    is_arena_measured: bool | None = Field(default=None, exclude_if=lambda value: value is None)
    """Whether `arena_bytes` comes from the interpreter. Otherwise it is an upper bound."""
    ethos_u: EthosUReport | None = Field(default=None, exclude_if=lambda value: value is None)


class ManifestTokenizer(TokenizerSpec):
    file: str
    """The name of a `tokenizers` file in the model file's directory."""
    sha256: str
    path: Path = Field(Path(), exclude=True)
    """Where the file is now. It is set when the manifest is built or read."""


class Manifest(BaseModel, defer_build=True, extra="allow"):
    """The fields are in stored order. docs/deploying.md describes them."""

    format_version: int
    inputs: list[ManifestInput] = Field(min_length=1)
    outputs: list[ManifestOutput] = Field(min_length=1)
    batch_size: int | None = None
    sha256: str
    classes: list[str] | None = None
    preprocessing: PreprocessingSpec | None = None
    tokenizer: ManifestTokenizer | None = Field(None, exclude_if=lambda value: value is None)
    data: DataProvenance | None = None
    model: str | None = None
    framework: str | None = None
    format: str | None = None
    precision: str | None = None
    lineage: list[dict[str, Any]] = []
    libraries: dict[str, str] = {}
    micro: MicroRequirements | None = Field(None, exclude_if=lambda value: value is None)

    @model_validator(mode="before")
    @classmethod
    def _drop_computed_fields(cls, content: Any) -> Any:
        """They would otherwise be kept as extra fields, and be written twice."""
        if not isinstance(content, dict):
            return content
        return {key: value for key, value in content.items() if key not in cls.model_computed_fields}

    @computed_field  # type: ignore[prop-decorator]
    @property
    def output(self) -> ManifestOutput:
        return self.outputs[0]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def task(self) -> TaskName | dict[str, TaskName]:
        """In the notation of the recipe key `task`."""
        tasks = {output.name: output.task for output in self.outputs}
        return tasks if len(tasks) > 1 else self.output.task

    def get_signature(self) -> Signature:
        from trimkit.core.signature import Signature  # It imports NumPy, which a cached run does not need.

        inputs = [tensor.to_spec_fields() for tensor in self.inputs]
        outputs = [tensor.to_spec_fields() for tensor in self.outputs]
        return Signature.model_validate({"inputs": inputs, "outputs": outputs})


def build_manifest(export_directory: Path, data_directory: Path | None, **fields: Any) -> Manifest:
    """Build a manifest from the outputs of the export and data stages, and from the recipe's `fields`."""
    export_info = json.loads((export_directory / EXPORT_INFO_FILE_NAME).read_bytes())
    fields |= {name: export_info[name] for name in Manifest.model_fields.keys() & export_info.keys()}
    if data_directory:
        index = json.loads((data_directory / "data.json").read_bytes())
        sample_count = sum(index["sizes"].values())
        data = DataProvenance(samples=sample_count, split=index["split"], test_digest=index["test_digest"])
        fields.update(classes=index.get("class_names"), preprocessing=index.get("preprocessing"), data=data)
        fields["outputs"] = list(map(ManifestOutput.model_validate, fields["outputs"]))
        names = {key: spec["names"] for key, spec in index["target_specs"].items() if spec["names"]}
        _assign_label_names(fields["outputs"], names or {"": fields["classes"]})
    return Manifest(format_version=FORMAT_VERSION, **fields)


def read_micro_requirements(task_directory: Path) -> MicroRequirements | None:
    path = task_directory / MICRO_FILE_NAME
    return MicroRequirements.model_validate_json(path.read_bytes()) if path.exists() else None


def attach_tokenizer(manifest: Manifest, directory: Path, model_file_name: str) -> None:
    """Add the tokenizer in `directory`, if any, and the model's own label names where the data has none."""
    if not (spec := TextModelSpec.read(directory)):
        return
    path = directory / TOKENIZER_FILE_NAME
    sha256 = hashlib.sha256(path.read_bytes()).hexdigest()
    file_name = f"{model_file_name}.{TOKENIZER_FILE_NAME}"
    manifest.tokenizer = ManifestTokenizer(**dict(spec), file=file_name, sha256=sha256, path=path)
    if not any(output.label_names for output in manifest.outputs):
        _assign_label_names(manifest.outputs, {"": spec.label_names})
        if manifest.output.task == "classification":
            manifest.classes = manifest.classes or manifest.output.label_names


def find_tokenizer_path(model_path: Path) -> Path | None:
    """Return the tokenizer that the manifest of `model_path` names, without validating the manifest."""
    try:
        content = json.loads(Path(f"{model_path}.json").read_bytes())
        return model_path.with_name(content["tokenizer"]["file"])
    except OSError, ValueError, KeyError, TypeError:
        return None


def _assign_label_names(outputs: list[ManifestOutput], names_by_key: dict[str, list[str] | None]) -> None:
    """An unnamed target describes the first output of scores that it fits, and any of class indices."""
    is_unnamed_used = False
    for output in sorted(outputs, key=lambda output: not output.owns_unnamed_target):
        key = (
            next(iter(names_by_key))
            if len(outputs) == 1
            else output.name
            if output.name in names_by_key
            else ""
        )
        names = names_by_key.get(key)
        if not names or output.task in ("tensor", "embedding"):
            continue
        width = output.shape[1 if output.is_channels_first else -1] if output.shape else 1
        if output.task == "classification" and not output.dequantized_dtype.startswith("float"):
            output.label_names = names
        elif len(names) == (max(width or 1, 2) if output.task == "classification" else width) and (
            key or not is_unnamed_used
        ):
            output.label_names, is_unnamed_used = names, is_unnamed_used or not key


def _migrate_version_1(content: dict[str, Any]) -> dict[str, Any]:
    """Version 1 has one output, which holds class scores unless its kind is `values`."""
    output, classes = content["output"], content.get("classes")
    task = "classification" if classes or output["kind"] != "values" else "tensor"
    output = output | {"task": task, "label_names": classes}
    return content | {"format_version": FORMAT_VERSION, "outputs": [output]}


def read_manifest(model_path: Path, verify_checksum: bool = True) -> Manifest | None:
    """Return the manifest of the file at `model_path`, or None if it has none."""
    path = model_path.with_name(f"{model_path.name}.json")
    if not path.is_file():
        return None
    try:
        content = json.loads(path.read_bytes())
        if (version := content["format_version"]) == 1:
            content = _migrate_version_1(content)
        elif version != FORMAT_VERSION and "sha256" in content:
            raise InputError(f"{path} has format version {version}, which requires a newer trimkit")
        manifest = Manifest.model_validate(content)
        manifest.get_signature()
        if manifest.tokenizer:
            manifest.tokenizer.path = model_path.with_name(manifest.tokenizer.file)
    except (ValueError, KeyError, TypeError, IndexError) as error:
        raise InputError(f"{path} is damaged, or is not a trimkit manifest") from error
    if verify_checksum and manifest.sha256 != hashlib.sha256(model_path.read_bytes()).hexdigest():
        raise InputError(f"{model_path} is truncated or changed: its SHA-256 is not the one in {path.name}")
    return manifest
