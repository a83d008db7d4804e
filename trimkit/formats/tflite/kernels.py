"""Which of LiteRT's integer kernels exist or are slow, and the operator version that each dtype needs."""

from trimkit.core.targets import MICRO_TARGETS, TargetName

INT8_VERSIONS = {
    **dict.fromkeys(("ADD", "SUB", "MUL", "MEAN", "SUM", "CONCATENATION", "PACK", "UNPACK", "PAD"), 2),
    **dict.fromkeys(("MAX_POOL_2D", "AVERAGE_POOL_2D", "SOFTMAX", "LOG_SOFTMAX", "LOGISTIC", "TANH"), 2),
    **dict.fromkeys(("SLICE", "STRIDED_SLICE", "SPLIT", "SPLIT_V", "GATHER", "TRANSPOSE", "PADV2"), 2),
    **dict.fromkeys(("MAXIMUM", "MINIMUM", "REDUCE_MAX", "REDUCE_MIN", "BATCH_MATMUL", "SELECT"), 2),
    **dict.fromkeys(("RELU", "RELU6", "GELU", "RSQRT", "LOG", "EXP", "ABS", "SQUARED_DIFFERENCE"), 2),
    **dict.fromkeys(("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "MIRROR_PAD", "L2_NORMALIZATION"), 2),
    **dict.fromkeys(("SPACE_TO_DEPTH", "DEPTH_TO_SPACE", "SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND"), 2),
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV"), 3),
    **dict.fromkeys(("FILL", "TILE", "REVERSE_V2", "BROADCAST_TO"), 3),
    "FULLY_CONNECTED": 4,
}
"""The first version of each operator that supports int8, where that is above 1."""
INT16_VERSIONS = {
    **INT8_VERSIONS,
    "LEAKY_RELU": 2,
    **dict.fromkeys(("ADD", "MEAN", "CONCATENATION", "PACK", "PAD", "PADV2", "MIRROR_PAD", "GATHER_ND"), 3),
    **dict.fromkeys(("MAX_POOL_2D", "AVERAGE_POOL_2D", "REDUCE_MAX", "REDUCE_MIN", "BATCH_MATMUL"), 3),
    **dict.fromkeys(("SOFTMAX", "LOGISTIC", "TANH", "RELU", "RELU6", "RSQRT", "ABS"), 3),
    **dict.fromkeys(("CONV_2D", "MUL", "MAXIMUM", "MINIMUM", "GATHER", "SLICE", "SPLIT", "UNPACK"), 4),
    **dict.fromkeys(("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"), 4),
    **dict.fromkeys(("SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND"), 4),
    **dict.fromkeys(("DEPTHWISE_CONV_2D", "SUB", "TRANSPOSE"), 5),
    "FULLY_CONNECTED": 7,
}
DYNAMIC_VERSIONS = {"CONV_2D": 5, "FULLY_CONNECTED": 12}

SLOW_INT8_OPERATORS = {
    *("PRELU", "RELU", "RELU6", "RELU_0_TO_1", "RELU_N1_TO_1", "HARD_SWISH", "ABS", "SQUARED_DIFFERENCE"),
    *("AVERAGE_POOL_2D", "L2_NORMALIZATION"),
}
"""XNNPACK does not take these in int8, and LiteRT's own kernels for them are scalar loops."""

_INT8_ONLY_OPERATORS = {
    *("LOG_SOFTMAX", "L2_NORMALIZATION", "ELU", "RELU_0_TO_1", "RELU_N1_TO_1", "EMBEDDING_LOOKUP"),
    *("SPACE_TO_DEPTH", "DEPTH_TO_SPACE"),
}
_MICRO_INT8_ONLY_OPERATORS = {
    *("PRELU", "REDUCE_MAX", "REDUCE_MIN", "GATHER", "GATHER_ND", "MIRROR_PAD", "RESIZE_BILINEAR", "FILL"),
    *("SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND"),
}


def list_int8_only_targets(operator_type: str) -> tuple[TargetName, ...]:
    """Return the targets that run the operator in int8, but not in int16, even as other operators."""
    if operator_type in _INT8_ONLY_OPERATORS:
        return ("cpu", *MICRO_TARGETS)
    return MICRO_TARGETS if operator_type in _MICRO_INT8_ONLY_OPERATORS else ()
