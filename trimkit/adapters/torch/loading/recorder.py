"""Records the operators of a forward pass, and what they imply about each tensor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from trimkit.adapters.torch.outputs import list_tensors
from trimkit.core.signature import OutputKind

CONVOLUTIONS = (*(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)), "convolution")
TRANSPOSES = ("permute", "transpose", "movedim", "moveaxis", "swapaxes", "einsum")
OTHER_LAYERS = ("linear", "addmm", "matmul", "embedding", "lstm", "gru", "rnn_tanh", "rnn_relu")
RESHAPES = ("view", "reshape", "unsqueeze", "flatten", "unflatten")
_VALUE_READS = ("bool", "int", "float", "index", "array")
_DATA_DEPENDENT_SIZES = (
    "nonzero",
    "argwhere",
    "masked_select",
    "unique",
    "unique2",
    "unique_consecutive",
    "nms",
)
_OUTPUT_KINDS: dict[str, OutputKind] = {
    **dict.fromkeys(("softmax", "sigmoid", "special_expit"), "probabilities"),
    **dict.fromkeys(("log_softmax", "linear", "addmm", "batch_norm", *CONVOLUTIONS), "logits"),
}
"""`logits` only says that an output is unbounded. Its task decides whether it holds class scores."""
_KIND_PRESERVING = (
    *("clone", "contiguous", "to", "to_copy", "float", "double", "half", "reshape", "flatten", "dropout"),
    *("getitem", "index", "index_select", "flip", "mean", "interpolate", "adaptive_avg_pool2d"),
)


@dataclass(frozen=True)
class TensorInfo:
    kind: OutputKind = "values"
    channel_axis: int | None = None
    """None if no operator identifies it."""


class OperatorRecorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.operator_names: list[str] = []
        self.sizes: set[int] = set()
        self.uses_autocast = False
        self.normalizes_over_batch_only = False
        """Whether a BatchNorm without running statistics got an input of shape (batch, channels)."""
        self.reads_values = False
        """Whether Python code read a tensor's values, which a trace would freeze."""
        self.has_data_dependent_sizes = False
        self.splits_samples = False
        """Whether a dense layer got rows that are parts of samples, as after a wrong `view(-1, size)`."""
        self._has_regrouped_rows = False
        self._infos = WeakIdKeyDictionary()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        full_name, kwargs = getattr(func, "__name__", "").partition(".")[0], kwargs or {}
        self.operator_names.append(full_name)
        self.uses_autocast |= torch.is_autocast_enabled("cpu")
        name = full_name.strip("_")
        self.reads_values |= name in (_VALUE_READS if full_name[:2] == "__" else ("item", "tolist", "numpy"))
        self.has_data_dependent_sizes |= _has_data_dependent_size(name, args)
        if name == "batch_norm" and args[0].ndim == 2:
            running_mean = args[1 if func is nn.functional.batch_norm else 3]
            self.normalizes_over_batch_only |= running_mean is None
        result = func(*args, **kwargs)
        sources = list_tensors([args, kwargs])
        dims = kwargs.get("dim", args[1] if len(args) > 1 else None)
        for tensor in list_tensors(result):
            self.sizes.update(tensor.shape)
            if sources:
                self._record_rows(name, sources[0], tensor)
                channel_axis = self._infer_channel_axis(name, sources, tensor, dims)
                self._infos[tensor] = TensorInfo(self._infer_kind(full_name, sources, tensor), channel_axis)
        return result

    def get_info(self, tensor: torch.Tensor) -> TensorInfo:
        return self._infos.get(tensor, TensorInfo())

    def find_first(self, *groups: Sequence[str]) -> str | None:
        return next((name for name in self.operator_names if any(name in group for group in groups)), None)

    def _record_rows(self, name: str, source: torch.Tensor, result: torch.Tensor) -> None:
        if name in ("view", "reshape") and result.ndim == 2 <= source.ndim:
            self._has_regrouped_rows |= len(result) != len(source) and result.shape[1] != source.shape[-1]
        self.splits_samples |= self._has_regrouped_rows and name in ("linear", "addmm")

    def _infer_kind(self, full_name: str, sources: list[torch.Tensor], result: torch.Tensor) -> OutputKind:
        name, kind = full_name.strip("_"), self.get_info(sources[0]).kind
        if name in _OUTPUT_KINDS:
            return _OUTPUT_KINDS[name]
        is_in_place = full_name.endswith("_") and result is sources[0]
        is_preserved = name in _KIND_PRESERVING or name.startswith("upsample")
        if is_preserved or (_is_view(result, sources[0]) and not is_in_place and result is not sources[0]):
            return kind
        kinds = {self.get_info(source).kind for source in sources}
        return kind if name in ("cat", "concat", "stack") and len(kinds) == 1 else "values"

    def _infer_channel_axis(
        self, name: str, sources: list[torch.Tensor], result: torch.Tensor, dims: Any
    ) -> int | None:
        if result.ndim < 2 or name == "einsum":
            return None
        if name in CONVOLUTIONS or name == "batch_norm":
            return 1
        if name in OTHER_LAYERS and name != "matmul":
            return result.ndim - 1
        if name.endswith("softmax") and isinstance(dims, int) and dims % result.ndim in (1, result.ndim - 1):
            return dims % result.ndim
        axes = [(source, self.get_info(source).channel_axis) for source in sources]
        for source, axis in sorted(axes, key=lambda item: -item[0].numel()):
            if axis is not None:
                return _follow_axis(name, source, axis, result, dims)
        return None


def _follow_axis(name: str, source: torch.Tensor, axis: int, result: torch.Tensor, dims: Any) -> int | None:
    """Return the axis of `result` that corresponds to `axis` of `source`."""
    size = source.shape[axis]
    if result is not source and _is_view(result, source):
        matches = [index for index in range(1, result.ndim) if result.stride(index) == source.stride(axis)]
        is_slice = result.ndim == source.ndim and name not in RESHAPES and axis in matches
        return next((index for index in matches if result.shape[index] == size), axis if is_slice else None)
    if name not in RESHAPES:
        if result.ndim == source.ndim:
            return axis
        reduced_axes = dims if isinstance(dims, tuple | list) else [dims]
        if any(isinstance(index, int) and index % source.ndim == axis for index in reduced_axes):
            return None
    if axis == 1 and result.shape[:2] == source.shape[:2]:
        return 1
    return result.ndim - 1 if axis == source.ndim - 1 and result.shape[-1] == size else None


def _is_view(tensor: torch.Tensor, source: torch.Tensor) -> bool:
    return tensor.layout == source.layout == torch.strided and torch._C._is_alias_of(tensor, source)


def _has_data_dependent_size(name: str, args: Sequence[Any]) -> bool:
    if name in ("getitem", "index"):
        return any(index.dtype == torch.bool for index in list_tensors(args[1:]))
    return name in _DATA_DEPENDENT_SIZES or (name == "where" and len(args) == 1)


def record_operators(network: nn.Module, inputs: Sequence[torch.Tensor]) -> tuple[OperatorRecorder, Any]:
    with torch.no_grad(), OperatorRecorder() as recorder:
        return recorder, network(*inputs)
