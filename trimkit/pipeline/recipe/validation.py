"""Selects a recipe's frameworks and export formats, and checks that they support its stages."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from trimkit.adapters import Framework, get_frameworks
from trimkit.core import user_code
from trimkit.core.targets import MICRO_TARGETS, TARGET_FORMATS
from trimkit.options.model import ModelOptions
from trimkit.options.stages import ExportOptions
from trimkit.options.training import TrainOptions
from trimkit.pipeline.recipe.document import KeyPath, suggest_closest_name
from trimkit.pipeline.recipe.framework_quantizer import select_quantizer_format
from trimkit.pipeline.recipe.lineage import Lineage, RecipeModel
from trimkit.pipeline.recipe.schema import Recipe, RecipeStage


def _filter_frameworks(predicate: Callable[[Framework], object]) -> set[str]:
    return {name for name, framework in get_frameworks().items() if predicate(framework)}


def _find_compatible_frameworks(model: ModelOptions) -> set[str]:
    """Return the names of the frameworks that may be able to load `model`."""
    if model.file:
        suffix = "/" if Path(model.file).is_dir() else Path(model.file).suffix.lower()
        return _filter_frameworks(lambda framework: suffix in framework.model_suffixes)
    if model.pretrained:
        hub = model.pretrained.partition(":")[0]
        return _filter_frameworks(lambda framework: hub in framework.hubs)
    names = _filter_frameworks(lambda framework: framework.can_train)
    if model.weights:
        suffix = Path(model.weights).suffix.lower()
        names = names & _filter_frameworks(lambda framework: suffix in framework.weight_suffixes) or names
    if not model.factory:
        return names
    modules = [model.factory]
    for path in user_code.find_source_files(model.factory).values():
        modules += user_code.list_imported_modules(path)
    packages = {module.partition(":")[0].partition(".")[0] for module in modules}
    return names & _filter_frameworks(lambda framework: packages & set(framework.top_level_modules)) or names


def select_frameworks(recipe: Recipe) -> list[Framework]:
    model, names, document = recipe.options.model, recipe.options.frameworks, recipe.document
    installed = get_frameworks()
    compatible = _find_compatible_frameworks(model)
    if names and model.architecture:  # The adapter converts a foreign checkpoint, or reports why it cannot.
        compatible = _filter_frameworks(lambda framework: framework.can_train)
    candidates = [name for name in installed if name in compatible]
    if not candidates and model.pretrained:
        hubs = [f"{hub}:NAME" for framework in installed.values() for hub in framework.hubs]
        raise document.create_error(("model", "pretrained"), f"write it as one of {', '.join(hubs)}")
    if not candidates:
        suffixes = [suffix for framework in installed.values() for suffix in framework.model_suffixes]
        suffixes = [suffix for suffix in suffixes if suffix != "/"]
        raise document.create_error(
            ("model", "file"),
            f"{model.file} is not a whole model ({', '.join(suffixes)} or a SavedModel). A checkpoint holds "
            "weights only: give it as `model.weights`, beside `factory`, `architecture` or `pretrained`.",
        )
    key_path, choices = ("frameworks",), " or ".join(candidates)
    if not names and len(candidates) > 1 and not model.architecture:
        raise document.create_error(key_path, f"specify the model's framework: {choices}")
    for name in names or ():
        if name not in installed:
            hint = suggest_closest_name(name, installed)
            raise document.create_error(key_path, f"'{name}' is not a framework; {hint}")
        if name not in candidates:
            raise document.create_error(key_path, f"this model belongs to {choices}, not {name}")
    return [installed[name] for name in dict.fromkeys(names or candidates)]


def resolve_devices(recipes: list[Recipe], has_gpu: Callable[[], object]) -> list[Recipe]:
    """Return `recipes`, with `device: cpu` in place of `auto` if there is no GPU."""
    if all(recipe.options.device == "cpu" for recipe in recipes) or has_gpu():
        return recipes
    for recipe in recipes:
        if recipe.options.device == "cuda":
            raise recipe.document.create_error(
                ("device",),
                "`cuda` needs an NVIDIA GPU, but none is visible. Check `nvidia-smi` and "
                "CUDA_VISIBLE_DEVICES, or set `device` to `auto` or `cpu`.",
            )
    return [replace(item, options=item.options.model_copy(update={"device": "cpu"})) for item in recipes]


def check_extra_installed(framework: Framework, feature: str, recipe: Recipe, key_path: KeyPath) -> None:
    module, extra = framework.extras.get(feature, ("", ""))
    if module and find_spec(module) is None:
        command = f'pip install ".[{extra}]"'
        if packages := framework.no_deps_packages.get(extra):
            command += f" && pip install --no-deps {packages}"
        raise recipe.document.create_error(
            key_path,
            f"{feature} with {framework.name} needs the `{extra}` extra. "
            f"In trimkit's directory, run: {command}",
        )


def _check_file_stage(lineage: Lineage, model: RecipeModel, framework: Framework) -> None:
    """Of the stages that can train, a file allows only channel pruning without fine-tuning."""
    assert model.stage
    stage, options = model.stage, model.options
    prefix = f"needs the Keras or PyTorch model; a file of {framework.name}"
    if options.get("method") != "channels":
        feature = {"quantize": "`mode: qat`", "prune": "`method: magnitude`"}.get(
            stage.kind, f"`{stage.kind}`"
        )
        message = f"{feature} {prefix} can only be quantized, or pruned with `method: channels`"
        raise lineage.create_error(stage, "stage", message)
    for key in (key for key in TrainOptions.model_fields if options.get(key)):
        raise lineage.create_error(stage, key, f"`{key}` {prefix} is refitted, but cannot be fine-tuned")
    if not lineage.recipe.options.data:
        raise lineage.create_error(
            stage, "stage", "pruning a file needs a `data` section, with or without labels"
        )


def check_vela_installed(recipe: Recipe) -> None:
    if find_spec("ethosu") is None:
        raise recipe.document.create_error(
            ("target",),
            'ethos_u needs the `micro` extra. In trimkit\'s directory, run: pip install ".[micro]"',
        )


def check_target_is_exported(recipe: Recipe, exported_formats: Collection[str]) -> None:
    """Refuse a `target` or a `vela` section that would change none of the files."""
    target = recipe.options.target
    if recipe.options.vela and target != "ethos_u" and "target" not in recipe.params:
        raise recipe.document.create_error(("vela",), f"this needs `target: ethos_u`, not {target}")
    if target in TARGET_FORMATS and TARGET_FORMATS[target] not in exported_formats:
        raise recipe.document.create_error(
            ("target",),
            f"{target} applies only to the {TARGET_FORMATS[target]} format, which no `export` stage writes. "
            "Add it to `formats`, or remove `target`.",
        )


def check_stage(lineage: Lineage, model: RecipeModel, framework: Framework) -> None:
    assert model.stage
    stage, quantize, data = model.stage, model.quantize, lineage.recipe.options.data
    create_error = partial(lineage.create_error, stage)
    if model.uses_training and not framework.can_train:
        _check_file_stage(lineage, model, framework)
    if quantize and quantize.data_free and quantize.data_free not in framework.data_free_methods:
        methods = ", ".join(framework.data_free_methods)
        hint = f"choose from {methods}" if methods else "start from the Keras or PyTorch model"
        raise create_error("data_free", f"{quantize.data_free} is not available for {framework.name}; {hint}")
    if not data and model.options.get("max_drop") is not None and not lineage.recipe.options.metric:
        raise create_error("max_drop", "this needs `data` or a `metric`")
    if not data and quantize and quantize.prune:
        raise create_error("prune", "this needs a `data` section")
    if not data and model.updates_weights:
        raise create_error("stage", f"`{stage.kind}` needs a `data` section")
    is_unlabeled = data and data.source == "table" and data.label is None
    if is_unlabeled and not lineage.recipe.options.model.file and model.updates_weights and not model.teacher:
        raise create_error("stage", f"`{stage.kind}` needs labels; name their column as `data.label`")
    task = lineage.recipe.options.task
    needs_classes = quantize and quantize.data_free in ("gdfq", "clusterq")
    if quantize and needs_classes and isinstance(task, str) and task != "classification":
        raise create_error(
            "data_free", f"{quantize.data_free} needs classes, but `task` is {task}. Use `data_free: auto`."
        )
    if not data and quantize and quantize.mode == "static" and not quantize.data_free:
        raise create_error("stage", "static quantization needs a `data` section, or `data_free: auto`")


def check_head_is_trained(lineage: Lineage) -> None:
    """Refuse a recipe that would export the random head that `num_classes` gives a pretrained model."""
    source = lineage.recipe.options.model
    untrained = [model.name for _, models in lineage.exports for model in models if not model.is_trained]
    if source.replaces_head and untrained:
        raise lineage.recipe.document.create_error(
            ("model", "num_classes"),
            f"`num_classes: {source.num_classes}` gives {source.pretrained} a head with random weights, and "
            f"'{untrained[0]}' would be exported untrained. Add a `train` stage before it, give trained "
            "`model.weights`, or remove `num_classes` to keep the pretrained head.",
        )


def _check_activation_format(
    lineage: Lineage, model: RecipeModel, format_name: str, framework: Framework
) -> None:
    """Refuse a quantize stage whose precision the format or the target cannot represent."""
    stage, quantize = model.stage, model.quantize
    assert stage and quantize
    if quantize.activation_bits == 16 and format_name == "native" and framework.can_quantize_native:
        raise lineage.create_error(
            stage, "activation_bits", "16 bits need the onnx or tflite format, not native"
        )
    is_for_micro = format_name == "tflite" and lineage.recipe.options.target in MICRO_TARGETS
    if is_for_micro and quantize.mode not in ("static", "qat"):
        message = f"TFLite Micro has no kernels for `{quantize.mode}`; use `static` or `qat`"
        raise lineage.create_error(stage, "mode", message)
    if lineage.get_target(format_name) != "portable":
        return
    for key in ("weight_bits", "activation_bits"):
        if (bits := getattr(quantize, key)) != 8:
            raise lineage.create_error(stage, key, f"`target: portable` is int8, but `{key}` is {bits}")
    if quantize.mode == "dynamic":
        message = (
            "`target: portable` cannot take `mode: dynamic`, whose operators TensorRT lacks; use `static`"
        )
        raise lineage.create_error(stage, "mode", message)


def select_export_formats(
    lineage: Lineage, stage: RecipeStage, model: RecipeModel, framework: Framework
) -> list[str]:
    """Return the formats in which an export stage writes a model."""
    assert isinstance(stage.options, ExportOptions)
    if model.quantize and model.quantize.quantizer == "framework":
        return [select_quantizer_format(lineage, stage, model, framework)]
    default_format = next(iter(framework.formats))
    formats: Sequence[str] = stage.options.formats or (default_format,)
    if "huggingface" in formats:
        if not lineage.recipe.options.model.is_huggingface:
            raise lineage.create_error(stage, "formats", "huggingface needs `model.pretrained: hf:NAME`")
        if stage.options.io == "integer":
            raise lineage.create_error(stage, "io", "the huggingface format needs `io: float`")
        formats = ["onnx" if name == "huggingface" else name for name in formats]
    target = lineage.recipe.options.target
    if (target_format := TARGET_FORMATS.get(target, default_format)) not in framework.formats:
        raise lineage.recipe.document.create_error(
            ("target",),
            f"{target} needs the {target_format} format, but a model from {framework.name} exports only to "
            f"{', '.join(framework.formats)}. Start from the Keras or PyTorch model.",
        )
    for name in formats:
        if name not in framework.formats:
            message = f"a model from {framework.name} exports to {', '.join(framework.formats)}, not {name}"
            raise lineage.create_error(stage, "formats", message)
        if model.quantize and model.quantize.is_low_bit and name != "onnx":
            raise lineage.create_error(
                stage,
                "formats",
                f"{name} cannot hold '{model.name}', which has fewer than 8 bits; "
                "export it with `{stage: export, formats: [onnx]}`",
            )
        if model.quantize:
            _check_activation_format(lineage, model, name, framework)
        check_extra_installed(framework, name, lineage.recipe, (*stage.key_path, "formats"))
    # Without a native quantized file, the framework's default format takes the place of `native`.
    native_format = default_format if model.quantize and not framework.can_quantize_native else "native"
    return list(dict.fromkeys(native_format if name == "native" else name for name in formats))
