"""Finds the axes along which an operator computes each position independently of the others."""

import numpy as np
import onnx_ir as ir

from trimkit.formats.onnx.rewrites.shapes import TracedShapes, is_static

InputAxes = dict[int, int]
"""An axis by input index. Inputs that are not listed are read whole for every position."""

ELEMENTWISE_OPERATORS = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Sum", "Where", "Clip", "Cast", "Identity", "IsNaN"),
    *("Abs", "Neg", "Sqrt", "Reciprocal", "Exp", "Log", "Erf", "Tanh", "Sigmoid", "Softplus", "Gelu", "Mish"),
    *("Relu", "LeakyRelu", "Elu", "Selu", "HardSigmoid", "HardSwish", "Swish"),
}
NORMALIZATIONS = {"LayerNormalization", "RMSNormalization"}
SOFTMAXES = {"Softmax", "LogSoftmax"}
REDUCTIONS = {"ReduceMean", "ReduceSum", "ReduceMax", "ReduceL2"}
MATRIX_PRODUCTS = {"MatMul", "Gemm"}
_OPERATORS = {"Transpose", "Reshape"}.union(
    ELEMENTWISE_OPERATORS, NORMALIZATIONS, SOFTMAXES, REDUCTIONS, MATRIX_PRODUCTS
)


def has_row_wise_axes(node: ir.Node) -> bool:
    return not node.domain and node.op_type in _OPERATORS and len(node.outputs) == 1


def find_input_axes(node: ir.Node, axis: int, shapes: TracedShapes, has_free_sizes: bool) -> InputAxes | None:
    """Return the input axes that correspond to the output's `axis`, or None if positions interact.

    `axis` must have more than one position. `has_free_sizes` says that the model has a dynamic axis other
    than the batch.
    """
    op_type, attributes, output = node.op_type, node.attributes, shapes[node.outputs[0]]
    inputs = {index: shapes[value] for index, value in enumerate(node.inputs) if value is not None}
    rank = len(output)
    if op_type == "Transpose":
        return {0: attributes.get_ints("perm", range(rank)[::-1])[axis]}
    if op_type == "Reshape":
        # Beside a dynamic axis, a size that did not change can be a window or a padded length.
        is_uncertain = has_free_sizes and is_static(output[axis])
        return None if is_uncertain else _match_reshaped_axis(inputs[0], output, axis)
    if op_type in REDUCTIONS:
        return {0: axis} if attributes.get_int("keepdims", 1) else None
    if op_type in MATRIX_PRODUCTS:
        is_transposed = attributes.get_int("transA", 0) != 0
        if axis != rank - 2 or is_transposed or min(len(inputs[0]), len(inputs[1])) < 2:
            return None
        del inputs[1]
    if op_type in NORMALIZATIONS and axis >= attributes.get_int("axis", -1) % rank:
        return None
    if op_type in SOFTMAXES and axis == attributes.get_int("axis", -1) % rank:
        return None
    return _match_broadcast_axes(inputs, output, axis)


def _match_broadcast_axes(inputs: dict[int, np.ndarray], output: np.ndarray, axis: int) -> InputAxes | None:
    axes = {}
    for index, shape in inputs.items():
        input_axis = axis - len(output) + len(shape)
        if input_axis >= 0 and (shape[input_axis] != 1).any():
            if (shape[input_axis] != output[axis]).any():
                return None
            axes[index] = input_axis
    return axes


def _match_reshaped_axis(source: np.ndarray, output: np.ndarray, axis: int) -> InputAxes | None:
    """Return the input axis with the size of `axis` and as many elements before it."""
    for input_axis, sizes in enumerate(source):
        has_equal_prefix = (source[:input_axis].prod(axis=0) == output[:axis].prod(axis=0)).all()
        if has_equal_prefix and (sizes == output[axis]).all():
            # A 0 in the target would copy the narrowed size to another output axis.
            is_copied = (
                input_axis != axis and input_axis < len(output) and (output[input_axis] == sizes).all()
            )
            return None if is_copied else {0: input_axis}
    return None
