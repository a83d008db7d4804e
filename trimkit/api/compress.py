"""`trimkit compress`: builds a recipe from a model and its data, and runs it."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from trimkit.adapters import get_frameworks
from trimkit.api.data_argument import (
    apply_task_arguments,
    build_data_document,
    parse_data_options,
)
from trimkit.api.run import PathArgument, RecipeOverrides
from trimkit.core.errors import InputError
from trimkit.core.manifest import read_manifest
from trimkit.core.results import Run, TaskName
from trimkit.core.targets import TargetName
from trimkit.options.base import ColumnArgument
from trimkit.options.model import HUGGINGFACE_PREFIX, ModelOptions
from trimkit.options.quantize import QuantizeOptions
from trimkit.options.stages import DeviceName
from trimkit.pipeline import runner
from trimkit.pipeline.cache.store import list_files
from trimkit.pipeline.output.directory import OutputDirectory
from trimkit.pipeline.recipe.document import RecipeDocument

INPUTS_DIRECTORY = "inputs"
"""The subdirectory of the output directory for an in-memory model or in-memory samples."""
_QUANTIZE_STAGE = {"stage": "quantize", "name": "quantized"}


def compress(
    model: Any,
    data: Any = None,
    *,
    label: ColumnArgument = None,
    text: ColumnArgument = None,
    task: TaskName | Mapping[str, TaskName] | None = None,
    metric: str | None = None,
    format: str | Sequence[str] | None = None,
    max_drop: float | None = None,
    minutes: float | None = None,
    prune: bool = True,
    no_prune: bool = False,
    target: TargetName | None = None,
    device: DeviceName | None = None,
    settings: RecipeOverrides = (),
    out: PathArgument | None = None,
    force: bool = False,
    quiet: bool = False,
) -> Run:
    """Quantize, export and evaluate a model, and return the content of results.json.

    `model` is a file, a name such as `timm:resnet18`, `file.py:function`, an `nn.Module` or a `keras.Model`.
    `data` is a path, a `data` section, a DataFrame, a list of strings, or what a `python` source returns.
    `text` is a table's text column, or two for pairs.
    `max_drop` searches for the fastest file within that many points, for at most `minutes` (10 by default).
    It may prune the model, unless `prune` is False or, as on the command line, `no_prune` is True.
    `task`, `metric`, `target` and `device` are the recipe keys of those names.
    """
    is_reference = isinstance(model, str | os.PathLike)
    name = _derive_run_name(os.fspath(model)) if is_reference else type(model).__name__
    output_directory = Path(out) if out else Path("runs", name)
    formats = format.replace(",", " ").lower().split() if isinstance(format, str) else format
    stages = [
        _QUANTIZE_STAGE | ({} if max_drop is None else {"max_drop": max_drop}),
        {"stage": "export"} | ({"formats": list(formats)} if formats else {}),
        {"stage": "evaluate"},
    ]
    with TemporaryDirectory() as temporary_directory:
        scratch = Path(temporary_directory).resolve()
        document = (
            RecipeDocument.from_values({})
            if data is None
            else build_data_document(data, label, text, scratch)
        )
        model_section = _build_model_section(os.fspath(model)) if is_reference else {}
        values = {"name": name, **document.values, "model": model_section}
        if is_reference and "data" in values:
            values["data"] = _read_original_split(Path(model)) | values["data"]
        document = replace(document, values=values | {"stages": stages}, origin="compress")
        document = document.with_value("target", target, "--target") if target else document
        document = document.with_value("device", device, "--device") if device else document
        if minutes is not None:
            document = document.with_value("stages.quantized.minutes", minutes, "--minutes")
        document = apply_task_arguments(document, task, metric).with_settings(settings)
        document = _enable_pruning(document) if max_drop is not None and prune and not no_prune else document
        _validate_arguments(document.values)
        if not is_reference:
            model_path = _save_in_memory_model(model, document, scratch)
            document = document.with_value("model.file", model_path, "model")
        document = _persist_in_memory_inputs(document, scratch, output_directory)
    return runner.run_recipe(document, output_directory, force, quiet=quiet)


def _enable_pruning(document: RecipeDocument) -> RecipeDocument:
    """Set `prune: true`, unless a setting has replaced the stage or conflicts with pruning."""
    stages = document.values.get("stages")
    stage = stages[0] if isinstance(stages, list) and stages else None
    if "data" not in document.values or not isinstance(stage, dict) or stage.get("stage") != "quantize":
        return document
    values = {"prune": True} | {key: stage[key] for key in stage.keys() & QuantizeOptions.model_fields.keys()}
    try:
        options = QuantizeOptions.model_validate(values)
    except ValueError:
        return document
    return document.with_value("stages.0.prune", options.prune, "--max-drop")


def _derive_run_name(model: str) -> str:
    stem = Path(model).stem if Path(model).exists() else model.rpartition(":")[2]
    if model.startswith(HUGGINGFACE_PREFIX) or _is_huggingface_directory(Path(model)):
        stem = Path(model.removeprefix(HUGGINGFACE_PREFIX)).absolute().name
    return re.sub(r"[^\w.-]", "_", stem)[:80].strip("-.") or "model"


def _build_model_section(model: str) -> dict[str, str]:
    prefix, colon, _ = model.rpartition(":")
    if _is_checkpoint(Path(model)):
        return {"weights": model}
    if _is_huggingface_directory(Path(model)):
        return {"pretrained": f"{HUGGINGFACE_PREFIX}{Path(model).absolute()}"}
    if not colon or Path(model).exists():
        return {"file": model}
    is_hub = any(prefix.partition(":")[0] in framework.hubs for framework in get_frameworks().values())
    return {"pretrained" if is_hub else "factory": model}


def _is_huggingface_directory(path: Path) -> bool:
    """An unzipped Keras model also has a config.json, but beside a metadata.json."""
    has_config = (path / "config.json").is_file() or (path / "modules.json").is_file()
    return has_config and not any((path / name).exists() for name in ("metadata.json", "saved_model.pb"))


def _is_checkpoint(path: Path) -> bool:
    weight_suffixes = {
        suffix
        for framework in get_frameworks().values()
        for suffix in set(framework.weight_suffixes) - set(framework.model_suffixes)
    }
    return path.name.lower().endswith((".weights.h5", *weight_suffixes))


def _validate_arguments(values: dict[str, Any]) -> None:
    """Report missing recipe keys in terms of the command's options."""
    model, stages = values.get("model"), values.get("stages")
    if isinstance(model, dict) and list(model) == ["weights"]:
        raise InputError(
            f"{model['weights']} holds weights only. Specify its architecture with "
            "`--set model.factory=FILE.py:NAME`, `model.architecture` or `model.pretrained`."
        )
    if "data" not in values and isinstance(stages, list) and _QUANTIZE_STAGE in stages:
        raise InputError(
            "calibration requires `--data`. Without data, add `--set stages.quantized.data_free=auto` "
            "or `--set stages.quantized.mode=dynamic`."
        )


def _read_original_split(model: Path) -> dict[str, Any]:
    """Return the split in the model's manifest, if any, so that its test samples stay the same."""
    manifest = read_manifest(model) if model.is_file() else None
    return {"split": manifest.data.split} if manifest and manifest.data else {}


def _save_in_memory_model(network: Any, document: RecipeDocument, scratch: Path) -> str:
    from trimkit.data.dataset import Dataset
    from trimkit.data.prepare import prepare_dataset
    from trimkit.stages.source import get_example_data

    packages = {base.__module__.partition(".")[0] for base in type(network).__mro__}
    frameworks = [item for item in get_frameworks().values() if packages.intersection(item.top_level_modules)]
    if not frameworks:
        type_name = type(network).__name__
        raise InputError(f"the model must be a path, an nn.Module or a keras.Model, not a {type_name}")
    if "data" not in document.values:
        raise InputError("an in-memory model requires `data`, which determines its input shape")
    with TemporaryDirectory(ignore_cleanup_errors=True) as data_directory:
        prepare_dataset(parse_data_options(document), Path(data_directory), is_externally_trained=True)
        example_data = get_example_data(Dataset.open(Path(data_directory)))
        example_data = replace(example_data, dynamic_axes=_parse_dynamic_axes(document))
        options = frameworks[0].framework_provider.save_in_memory_model(network, example_data, scratch)
    assert options.file is not None
    return options.file


def _parse_dynamic_axes(document: RecipeDocument) -> dict[str, dict[int, str]]:
    """Return `model.dynamic_axes`, or nothing if it is invalid, which recipe validation then reports."""
    try:
        return ModelOptions.model_validate(document.values["model"] | {"factory": "model:model"}).dynamic_axes
    except ValueError, TypeError:
        return {}


def _persist_in_memory_inputs(document: RecipeDocument, scratch: Path, directory: Path) -> RecipeDocument:
    """Copy saved in-memory inputs from `scratch` to the output `directory`, so that the recipe can rerun."""
    for section, key in (("model", "file"), ("data", "path")):
        path = Path(str(document.values.get(section, {}).get(key)))
        if path.parent == scratch:
            files = list_files(path) if path.is_dir() else [path]
            OutputDirectory(directory).write_files(
                {f"{INPUTS_DIRECTORY}/{file.relative_to(scratch).as_posix()}": file for file in files}
            )
            saved_path = directory.resolve() / INPUTS_DIRECTORY / path.name
            document = document.with_value(f"{section}.{key}", str(saved_path), section)
    return document
