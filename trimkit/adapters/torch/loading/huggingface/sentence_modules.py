"""The sentence-transformers modules that turn token embeddings into a sentence embedding."""

from typing import Any

import torch
from torch import nn

from trimkit.adapters.torch.loading.huggingface.repository import CONFIG_FILE, ModelFiles, parse_json
from trimkit.core.errors import InputError

_MODES_BY_FLAG = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
"""In the order in which several modes are concatenated."""
_PADDING_VALUE = -1e9


def select_last_token(hidden_states: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    is_last = (mask.cumsum(1) == mask.sum(1, keepdim=True)) & (mask != 0)
    return (hidden_states * is_last.unsqueeze(-1).to(hidden_states.dtype)).sum(1)


class Pooling(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        modes = config.get("pooling_mode") or [x for flag, x in _MODES_BY_FLAG.items() if config.get(flag)]
        self.modes = [modes] if isinstance(modes, str) else modes or ["mean"]
        if unknown_modes := set(self.modes) - set(_MODES_BY_FLAG.values()):
            raise InputError(f"the pooling mode '{unknown_modes.pop()}' is not supported")

    def forward(self, hidden_states: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        vectors = [_pool_tokens(mode, hidden_states, mask) for mode in self.modes]
        return torch.cat(vectors, 1) if len(vectors) > 1 else vectors[0]


def _pool_tokens(mode: str, hidden_states: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    if mode == "cls":
        return hidden_states[:, 0]
    if mode == "lasttoken":
        return select_last_token(hidden_states, mask)
    if mode == "max":
        return hidden_states.masked_fill(mask.unsqueeze(-1) == 0, _PADDING_VALUE).amax(1)
    weights = (mask.cumsum(1) * mask if mode == "weightedmean" else mask).unsqueeze(-1).float()
    total_weight = weights.sum(1).clamp(min=1)
    divisor = total_weight.sqrt() if mode == "mean_sqrt_len_tokens" else total_weight
    return (hidden_states * weights).sum(1) / divisor


class Dense(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        input_width, output_width = config["in_features"], config["out_features"]
        self.linear = nn.Linear(input_width, output_width, bias=config.get("bias", True))
        self.activation = _create_activation(config.get("activation_function", "torch.nn.Tanh"))
        self.residual: nn.Module | None = None
        if config.get("use_residual"):
            is_square = input_width == output_width
            self.residual = nn.Identity() if is_square else nn.Linear(input_width, output_width, bias=False)

    def forward(self, embeddings: torch.Tensor) -> torch.Tensor:
        outputs = self.activation(self.linear(embeddings))
        return outputs if self.residual is None else outputs + self.residual(embeddings)


def _create_activation(path: str) -> nn.Module:
    """Look the class up by name, because importing `path` could run any code."""
    name = path.rpartition(".")[2]
    if not path.startswith("torch.nn.") or name not in ("Identity", *nn.modules.activation.__all__):
        raise InputError(f"`activation_function` of a Dense module must be in `torch.nn`, but it is {path}")
    return getattr(nn, name)()


class LayerNorm(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(config["dimension"])

    def forward(self, embeddings: torch.Tensor) -> torch.Tensor:
        return self.norm(embeddings)


class Normalize(nn.Module):
    def forward(self, embeddings: torch.Tensor) -> torch.Tensor:
        return embeddings / (embeddings * embeddings).sum(1, keepdim=True).clamp(min=1e-24).sqrt()


_MODULE_FACTORIES: dict[str, Any] = {
    "Pooling": Pooling,
    "Dense": Dense,
    "LayerNorm": LayerNorm,
    "Normalize": lambda config: Normalize(),
    "Dropout": lambda config: nn.Dropout(config.get("dropout", 0.2)),
}


def build_sentence_modules(entries: list[dict[str, Any]], files: ModelFiles) -> nn.ModuleList:
    """Return one module per entry of modules.json after the encoder. Only the first is a `Pooling`."""
    modules = nn.ModuleList()
    for index, entry in enumerate(entries):
        name = entry["type"].rpartition(".")[2]
        config = parse_json(files, f"{entry['path']}/{CONFIG_FILE}", {})
        features = {config.get(key) for key in ("module_input_name", "module_output_name")}
        if (
            not entry["type"].startswith("sentence_transformers.")
            or name not in _MODULE_FACTORIES
            or (name == "Pooling") != (index == 0)
            or features - {None, "sentence_embedding"}
        ):
            raise InputError(
                f"module {index + 1} in modules.json, {entry['type']}, is not supported. The encoder must be "
                "followed by Pooling, and then by any of Dense, LayerNorm, Dropout and Normalize."
            )
        if not config and name not in ("Normalize", "Dropout"):
            raise InputError(f"the model's {entry['path']}/{CONFIG_FILE} is missing")
        modules.append(_MODULE_FACTORIES[name](config))
    return modules
