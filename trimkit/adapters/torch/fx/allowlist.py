"""Resolves the operator names of a `.pt2` graph, allowing only tensor operators that validate arguments."""

import importlib
import math
import operator
import re
from collections.abc import Callable
from typing import Any

import torch

from trimkit.core.errors import InputError

aten = torch.ops.aten

_OPERATOR = re.compile(r"torch\.ops\.(aten|quantized_decomposed)\.(\w+)\.(\w+)")
_ARITHMETIC = "add sub mul floordiv truediv mod neg pow eq ne lt le gt ge and_ or_ getitem pos"
_SIZE_FUNCTIONS = {
    **{f"_operator.{name}": getattr(operator, name) for name in _ARITHMETIC.split()},
    **{f"torch.sym_{name}": getattr(torch, f"sym_{name}") for name in ("int", "float", "max", "min", "not")},
    **{f"math.{name}": getattr(math, name) for name in ("trunc", "floor", "ceil")},
    "torch._sym_sqrt": torch._sym_sqrt,
    "torch.sym_ite": torch.sym_ite,
}
# Private operators rely on their callers' checks, so only those that exported models contain are allowed.
_ALLOWED_PRIVATE_OPERATOR = re.compile(
    r"__i?(and|or|xor|lshift|rshift)__|_(log_|safe_)?softmax|_to_copy|_adaptive_avg_pool[23]d|_[cp]dist_forward"
    r"|_euclidean_dist|_embedding_bag(_forward_only)?|_fft_(c2c|c2r|r2c)|_local_scalar_dense|_prelu_kernel"
    r"|_upsample_\w+|_pad_(circular|enum)|_convolution(_mode)?|_trilinear|_weight_norm(_interface)?|_conj"
    r"|_fused_rms_norm|_scaled_dot_product_(attention_math|flash_attention_for_cpu)|_shape_as_tensor|_unique2?"
    r"|_native_multi_head_attention|_transformer_encoder_layer_fwd|_pack_padded_sequence|_pad_packed_sequence"
    r"|_is_(all|any)_true|_dim_arange|_logcumsumexp|_is_zerotensor"
)
# These open files, replace a tensor's storage, or use indices, sizes or pointers without a bounds check.
_REFUSED_OPERATOR = re.compile(
    r"from_file|set_?|set_data|shallow_copy_data_|resize.*|.*(unsafe|backward|sparse|nested).*|batch_norm_.+"
    r"|(mkldnn|cudnn|miopen|fbgemm|quantized|thnn|slow)_.*|to_(mkldnn|padded_tensor)|fractional_max_pool[23]d"
    r"|segment_reduce|linalg_ldl_solve|choose_qparams_optimized"
)
_CHECKED_EQUIVALENTS = {
    aten._unsafe_view.default: aten.reshape.default,
    aten._reshape_alias.default: aten.reshape.default,
    aten._unsafe_index.Tensor: aten.index.Tensor,
    aten._unsafe_index_put.default: aten.index_put.default,
    aten.unsafe_chunk.default: aten.chunk.default,
    aten.unsafe_split.Tensor: aten.split.Tensor,
    aten.unsafe_split_with_sizes.default: aten.split_with_sizes.default,
}
"""The replacement of each unchecked operator. Arguments keep their names, except `reshape`'s `shape`."""
_BATCH_NORM_KERNELS = (
    "native_batch_norm",
    "_native_batch_norm_legit",
    "_native_batch_norm_legit_functional",
    "_native_batch_norm_legit_no_training",
)
"""These do not check the sizes of their statistics, and are replaced by `batch_norm`."""


def resolve_operator(target: str) -> Callable[..., Any]:
    """Return the function that `target` names, or its bounds-checked equivalent."""
    if target in _SIZE_FUNCTIONS:
        return _SIZE_FUNCTIONS[target]
    if match := _OPERATOR.fullmatch(target):
        namespace, name, overload = match.groups()
        if namespace == "quantized_decomposed":
            importlib.import_module("torch.ao.quantization.fx._decomposed")
        function = getattr(getattr(getattr(torch.ops, namespace), name), overload)
        if name in _BATCH_NORM_KERNELS:
            return aten.batch_norm.default
        if function in _CHECKED_EQUIVALENTS:
            return _CHECKED_EQUIVALENTS[function]
        if _is_allowed(name) and torch._C._dispatch_has_kernel(function.name()):
            return function
    raise InputError(
        f"the .pt2 file calls {target!r}, which is not a bounds-checked tensor operator and is unsafe to "
        "load. Give `model.factory` and `model.weights` instead."
    )


def _is_allowed(name: str) -> bool:
    if _REFUSED_OPERATOR.fullmatch(name):
        return False
    return not name.startswith("_") or bool(_ALLOWED_PRIVATE_OPERATOR.fullmatch(name))
