"""Lists the files that Optimum and sentence-transformers read beside a model's ONNX files."""

from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save

from trimkit.adapters.torch.loading.huggingface.configuration import ModelConfiguration
from trimkit.adapters.torch.loading.huggingface.repository import (
    CONFIG_FILE,
    WEIGHTS_FILE,
    ModelFiles,
    encode_json,
    parse_json,
)
from trimkit.core.tokenizer_spec import SENTENCE_MODULES_PREFIX


def build_hub_files(configuration: ModelConfiguration, weights_path: Path) -> ModelFiles:
    """sentence-transformers runs the modules after the encoder itself, so it gets their current weights."""
    files = dict(configuration.files)
    with safe_open(weights_path, "pt") as weights:
        for index, entry in enumerate(configuration.sentence_modules):
            prefix, config_name = f"{SENTENCE_MODULES_PREFIX}{index}.", f"{entry['path']}/{CONFIG_FILE}"
            names = (name for name in list(weights.keys()) if name.startswith(prefix))
            if tensors := {name.removeprefix(prefix): weights.get_tensor(name) for name in names}:
                files[f"{entry['path']}/{WEIGHTS_FILE}"] = save(tensors)
            if "linear.weight" in tensors:  # Channel pruning may have changed its shape.
                widths = zip(("out_features", "in_features"), tensors["linear.weight"].shape, strict=True)
                files[config_name] = encode_json(parse_json(files, config_name) | dict(widths))
    return files
