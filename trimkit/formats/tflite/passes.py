"""In-place edits of a float TFLite model. All but the first are for the output of litert-torch."""

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from trimkit.core.errors import StageError
from trimkit.formats.tflite.flatbuffer import LINEAR_OPERATORS, TfliteFlatbuffer, get_shape

_BROADCASTING_TYPES = ("ADD", "SUB", "MUL", "DIV", "MAXIMUM", "MINIMUM", "POW", "SELECT_V2", "BATCH_MATMUL")


def fold_float16_constants(file: TfliteFlatbuffer) -> None:
    """Replace each DEQUANTIZE of a float16 constant, in any subgraph, by a float32 constant."""
    for subgraph_index, graph in enumerate(file.model.subgraphs):
        for operator in [op for op in graph.operators if file.get_operator_type(op) == "DEQUANTIZE"]:
            index = operator.inputs[0]
            source, output = graph.tensors[index], graph.tensors[operator.outputs[0]]
            if source.type == schema.TensorType.FLOAT16 and file.is_constant(index, subgraph_index):
                values = file.get_constant(index, subgraph_index).astype(np.float32)
                output.buffer, output.shape = file.add_buffer(values), source.shape
                graph.operators.remove(operator)


def validate_builtin_operators(file: TfliteFlatbuffer) -> None:
    for operator in (operator for graph in file.model.subgraphs for operator in graph.operators):
        if name := file.get_custom_name(operator):
            raise StageError(f"cannot convert the model to TFLite: `{name}` is not a built-in operator")


def rename_tensors(
    file: TfliteFlatbuffer,
    input_names: Sequence[str],
    output_names: Sequence[str],
    kernels: Mapping[str, np.ndarray],
) -> None:
    """Apply the model's tensor and layer names. The converter's names can be larger than the weights."""
    (signature,) = file.model.signatureDefs
    for index, tensor in enumerate(file.tensors):
        tensor.name = b"t%d" % index
    for entry in signature.inputs:
        entry.name = input_names[int(entry.name.rpartition(b"_")[2])].encode()
        file.tensors[entry.tensorIndex].name = entry.name
    signature.outputs.sort(key=lambda entry: int(entry.name.rpartition(b"_")[2]))
    for entry, output_name in zip(signature.outputs, output_names, strict=True):
        entry.name = output_name.encode()
    file.model.subgraphs[0].outputs = [entry.tensorIndex for entry in signature.outputs]
    unmatched = {name: _compute_fingerprint(kernels[name]) for name in kernels if name not in input_names}
    for operator in file.operators:
        operator_type = file.get_operator_type(operator)
        if operator_type in LINEAR_OPERATORS and file.is_constant(operator.inputs[1]):
            weight = file.get_constant(operator.inputs[1])
            weight = np.moveaxis(weight, -1, 0) if operator_type == "DEPTHWISE_CONV_2D" else weight
            actual = _compute_fingerprint(weight)
            for name, expected in unmatched.items():
                if kernels[name].size == weight.size and _is_fingerprint_match(expected, actual):
                    del unmatched[name]
                    file.tensors[operator.outputs[0]].name = name.encode()
                    file.tensors[operator.inputs[1]].name = f"{name}.weight".encode()
                    break


def _compute_fingerprint(kernel: np.ndarray) -> np.ndarray:
    """Return a statistic that is invariant to BatchNorm folding and to permuting each channel's weights."""
    rows = np.abs(kernel[:16]).reshape(len(kernel[:16]), -1)
    return rows.mean(axis=1) / (rows.max(axis=1) + 1e-30)


def _is_fingerprint_match(expected: np.ndarray, actual: np.ndarray) -> bool:
    # A channel whose BatchNorm scale is 0 folds to zeros.
    return expected.shape == actual.shape and np.allclose(expected[actual > 0], actual[actual > 0], atol=1e-4)


def fold_flatten_transpose(file: TfliteFlatbuffer) -> None:
    """Remove the TRANSPOSE between a feature map and its dense layer, by permuting the weights."""
    consumers = defaultdict(list)
    for operator in file.operators:
        for index in operator.inputs:
            consumers[index].append(operator)
    for transpose in list(file.operators):
        chain = [transpose]
        while len(chain) < 3 and len(successors := consumers[chain[-1].outputs[0]]) == 1:
            chain += successors
        if list(map(file.get_operator_type, chain)) != ["TRANSPOSE", "RESHAPE", "FULLY_CONNECTED"]:
            continue
        _, reshape, dense = chain
        permutation, shape = file.get_constant(transpose.inputs[1]), file.tensors[transpose.outputs[0]].shape
        if permutation[0] or not file.is_constant(dense.inputs[1]):
            continue
        weight = file.get_constant(dense.inputs[1])
        if weight.shape[1] == np.prod(shape[1:]):
            permuted = weight.reshape(-1, *shape[1:]).transpose(np.argsort(permutation))
            _replace_input(file, dense, 1, permuted.reshape(weight.shape))
            reshape.inputs[0] = transpose.inputs[0]
            file.operators.remove(transpose)


def remove_unused_constants(file: TfliteFlatbuffer) -> None:
    operands = ((graph, i) for graph in file.model.subgraphs for op in graph.operators for i in op.inputs)
    used_buffers = {graph.tensors[index].buffer for graph, index in operands if index >= 0}
    used_buffers |= {file.tensors[index].buffer for index in file.model.subgraphs[0].outputs}
    for index, tensor in enumerate(file.tensors):
        if tensor.buffer not in used_buffers and file.get_data(index) is not None:
            file.model.buffers[tensor.buffer].data, tensor.shape = None, [0]


def make_batch_dynamic(file: TfliteFlatbuffer, batch_size: int) -> None:
    """Make the batch axis dynamic. Only sizes that depend on it may be multiples of `batch_size`."""

    def find_batch_axes(index: int) -> np.ndarray:
        return np.asarray(get_shape(file.tensors[index]), np.int32) % batch_size == 0

    for operator in file.operators:
        operator_type = file.get_operator_type(operator)
        if operator_type in ("RESHAPE", "SLICE"):
            sizes = np.where(find_batch_axes(operator.outputs[0]), -1, file.get_constant(operator.inputs[-1]))
            _replace_input(file, operator, -1, sizes)
        elif operator_type == "STRIDED_SLICE":
            mask = sum(1 << int(axis) for axis in np.flatnonzero(find_batch_axes(operator.inputs[0])))
            operator.builtinOptions.beginMask |= mask
            operator.builtinOptions.endMask |= mask
        elif operator_type in _BROADCASTING_TYPES:
            for input_index, index in enumerate(operator.inputs):
                if (is_batch_axis := find_batch_axes(index)).any() and file.get_data(index) is not None:
                    first_sample = tuple(slice(1 if is_batch else None) for is_batch in is_batch_axis)
                    _replace_input(file, operator, input_index, file.get_constant(index)[first_sample])
    for index, tensor in enumerate(file.tensors):
        if (is_batch_axis := find_batch_axes(index)).any() and file.get_data(index) is None:
            shape = np.asarray(tensor.shape, np.int32)
            tensor.shapeSignature = np.where(is_batch_axis, -1, shape)
            tensor.shape = np.where(is_batch_axis, shape // batch_size, shape)


def mark_dynamic_axes(file: TfliteFlatbuffer, shapes: Mapping[int, Sequence[int]]) -> None:
    """Declare dynamic each axis whose size differs in `shapes`, which has tensor shapes by index."""
    for index, tensor in enumerate(file.tensors):
        shape = get_shape(tensor)
        if file.get_data(index) is None and len(other_shape := shapes.get(index, shape)) == len(shape):
            declared_shape = shape if tensor.shapeSignature is None else tensor.shapeSignature
            if (is_changed := np.not_equal(shape, other_shape)).any():
                tensor.shapeSignature = np.where(is_changed, -1, declared_shape).astype(np.int32)


def _replace_input(
    file: TfliteFlatbuffer, operator: schema.OperatorT, input_index: int, values: np.ndarray
) -> None:
    """Add `values` as a new constant, because other operators may share the existing one."""
    tensor = copy.copy(file.tensors[operator.inputs[input_index]])
    tensor.shape, tensor.buffer = list(values.shape), file.add_buffer(values)
    operator.inputs[input_index] = file.add_tensor(tensor)
