"""Rewrites a float TFLite model into static shapes and operators that TFLite Micro runs in integers."""

import itertools

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from trimkit.formats.tflite.builder import serialize_model
from trimkit.formats.tflite.flatbuffer import TfliteFlatbuffer, get_dtype_name
from trimkit.formats.tflite.metadata import append_associated_files, select_metadata
from trimkit.formats.tflite.micro.graph_editor import GraphEditor
from trimkit.formats.tflite.micro.static_shapes import make_shapes_static

MAX_CONCATENATION_INPUT_COUNT = 10
"""A compile-time limit of TFLite Micro's kernel."""
_RESHAPING_OPERATORS = ("RESHAPE", "EXPAND_DIMS", "SQUEEZE")
_DATA_DEPENDENT_OPERATORS = ("WHERE", "UNIQUE", "NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5", "CUSTOM")
"""Their output shapes may depend on the input's values."""
_CLIP_BOUNDS = {"RELU_0_TO_1": (0, 1), "RELU_N1_TO_1": (-1, 1)}


def lower_for_micro(content: bytes) -> bytes:
    """Return an equivalent model, except that embedding indices must be nonnegative int32 values."""
    editor = GraphEditor(file := TfliteFlatbuffer.from_bytes(content))
    if editor.list_operators(*_DATA_DEPENDENT_OPERATORS):
        return content  # `validate_kernels` rejects these operators by name.
    make_shapes_static(editor, content)
    for rewrite in (
        _replace_embedding_lookups,
        _remove_index_wrapping,
        _narrow_index_inputs,
        _replace_upsampling,
        _replace_half_pixel_resizes,
        _replace_tiles,
        _split_concatenations,
        _replace_elementwise_operators,
    ):
        rewrite(editor)
        editor.remove_dead_operators()
    editor.remove_unused_tensors()
    editor.remove_unused_operator_codes()
    file.model.metadata = select_metadata(file.model)
    return append_associated_files(serialize_model(file.model), content)


def _replace_embedding_lookups(editor: GraphEditor) -> None:
    """TFLite Micro's EMBEDDING_LOOKUP is for float outputs."""
    for operator in editor.list_operators("EMBEDDING_LOOKUP"):
        editor.replace_operator(operator, "GATHER", operator.inputs[::-1], schema.GatherOptionsT())


def _remove_index_wrapping(editor: GraphEditor) -> None:
    """Keras reads an embedding table at `where(index < 0, index + size, index)`, an integer SELECT_V2."""
    file = editor.file
    for gather in editor.list_operators("GATHER"):
        table, wrapped = gather.inputs
        select = editor.find_producer(wrapped, "SELECT_V2") or editor.find_producer(wrapped, "SELECT")
        if not select or not file.is_constant(table):
            continue
        condition, shifted, indices = select.inputs
        row_count = editor.get_shape(table)[gather.builtinOptions.axis if gather.builtinOptions else 0]
        steps = (
            (editor.find_producer(condition, "LESS"), 0),
            (editor.find_producer(shifted, "ADD"), row_count),
        )
        if all(
            step
            and step.inputs[0] == indices
            and file.is_constant(step.inputs[1])
            and (file.get_constant(step.inputs[1]) == operand).all()
            for step, operand in steps
        ):
            gather.inputs[1] = indices


def _narrow_index_inputs(editor: GraphEditor) -> None:
    """Make an input int32 if it holds only indices. Keras's default is float32, and GATHER needs int32."""
    file, consumers = editor.file, editor.map_consumers()

    def is_index_operand(index: int, operator: schema.OperatorT) -> bool:
        if (operator_type := file.get_operator_type(operator)) == "CAST":
            output = operator.outputs[0]
            return "int" in get_dtype_name(file.tensors[output]) and holds_only_indices(output)
        return operator_type == "GATHER" and operator.inputs[0] != index

    def holds_only_indices(index: int) -> bool:
        return index not in file.graph.outputs and all(is_index_operand(index, op) for op in consumers[index])

    def read_directly(source: int, index: int) -> None:
        for operator in consumers[index]:
            if file.get_operator_type(operator) == "CAST":
                read_directly(source, operator.outputs[0])
            else:
                operator.inputs[1] = source

    for index in map(int, file.graph.inputs):
        tensor = file.tensors[index]
        if get_dtype_name(tensor) in ("float32", "int64") and consumers[index] and holds_only_indices(index):
            tensor.type = schema.TensorType.INT32
            read_directly(index, index)


def _replace_upsampling(editor: GraphEditor) -> None:
    """Replace each chain of reshapes and tiles that repeats every pixel by RESIZE_NEAREST_NEIGHBOR."""
    if not editor.list_operators("TILE"):
        return
    for first in editor.list_operators(*_RESHAPING_OPERATORS):
        if first in editor.file.operators and (last := _find_upsampling_end(editor, first)):
            size = editor.add_constant(np.array(editor.get_shape(*last.outputs)[1:3], np.int32))
            options = schema.ResizeNearestNeighborOptionsT()
            editor.replace_operator(last, "RESIZE_NEAREST_NEIGHBOR", [first.inputs[0], size], options)
            editor.remove_dead_operators()


def _find_upsampling_end(editor: GraphEditor, first: schema.OperatorT) -> schema.OperatorT | None:
    """Run element indices through the chain from `first`, and return its last operator that upsamples."""
    file, shape = editor.file, editor.get_shape(first.inputs[0])
    if len(shape) != 4:
        return None
    consumers, operator, last = editor.map_consumers(), first, None
    source = indices = np.arange(np.prod(shape)).reshape(shape)
    while True:
        operator_type = file.get_operator_type(operator)
        if operator_type == "TILE" and file.is_constant(operator.inputs[1]):
            indices = np.tile(indices, file.get_constant(operator.inputs[1]))
        elif operator_type in _RESHAPING_OPERATORS:
            indices = indices.reshape(editor.get_shape(*operator.outputs))
        else:
            return last
        if indices.ndim == 4 and indices.size > source.size:
            rows, columns = (indices.shape[axis] // shape[axis] for axis in (1, 2))
            if np.array_equal(indices, source.repeat(rows, 1).repeat(columns, 2)):
                last = operator
        if len(consumers[operator.outputs[0]]) != 1:
            return last
        (operator,) = consumers[operator.outputs[0]]


def _replace_half_pixel_resizes(editor: GraphEditor) -> None:
    """Gather rows and columns where `half_pixel_centers` matters: older builds silently ignore it."""
    for resize in editor.list_operators("RESIZE_NEAREST_NEIGHBOR"):
        source, output, options = resize.inputs[0], resize.outputs[0], resize.builtinOptions
        if not options or not options.halfPixelCenters or options.alignCorners:
            continue
        input_shape, output_shape = editor.get_shape(source), editor.get_shape(output)
        sizes = list(zip(input_shape[1:3], output_shape[1:3], strict=True))
        if all(new_size % size == 0 for size, new_size in sizes):
            continue
        centers = ((np.arange(new, dtype=np.float32) + 0.5) * np.float32(size / new) for size, new in sizes)
        rows, columns = (editor.add_constant(values.astype(np.int32)) for values in centers)
        gathered = editor.add_activation(output, (*output_shape[:2], *input_shape[2:]))
        editor.insert_operator(resize, "GATHER", [source, rows], gathered, schema.GatherOptionsT(axis=1))
        editor.replace_operator(resize, "GATHER", [gathered, columns], schema.GatherOptionsT(axis=2))


def _replace_tiles(editor: GraphEditor) -> None:
    """Concatenate copies of the input, along one axis at a time."""
    for tile in editor.list_operators("TILE"):
        source, multiples = tile.inputs
        if not editor.file.is_constant(multiples):
            continue
        counts = editor.file.get_constant(multiples).tolist()
        *other_axes, last_axis = [axis for axis, count in enumerate(counts) if count != 1] or [0]
        for axis in other_axes:
            source = _insert_concatenation(editor, tile, [source] * counts[axis], axis)
        options = schema.ConcatenationOptionsT(axis=last_axis)
        editor.replace_operator(tile, "CONCATENATION", [source] * counts[last_axis], options)


def _split_concatenations(editor: GraphEditor) -> None:
    for operator in editor.list_operators("CONCATENATION"):
        while len(operator.inputs) > MAX_CONCATENATION_INPUT_COUNT:
            axis = operator.builtinOptions.axis
            operator.inputs = [
                _insert_concatenation(editor, operator, list(group), axis) if len(group) > 1 else group[0]
                for group in itertools.batched(operator.inputs, MAX_CONCATENATION_INPUT_COUNT, strict=False)
            ]


def _insert_concatenation(
    editor: GraphEditor, successor: schema.OperatorT, inputs: list[int], axis: int
) -> int:
    shape = list(editor.get_shape(inputs[0]))
    shape[axis] = sum(editor.get_shape(index)[axis] for index in inputs)
    output, options = (
        editor.add_activation(successor.outputs[0], shape),
        schema.ConcatenationOptionsT(axis=axis),
    )
    return editor.insert_operator(successor, "CONCATENATION", inputs, output, options)


def _replace_elementwise_operators(editor: GraphEditor) -> None:
    """TFLite Micro lacks these operators, or has no integer kernel for them."""

    def add_scalar(value: float) -> int:
        return editor.add_constant(np.array(value, np.float32))

    for operator in editor.list_operators("SQUARE", "NEG", "SELECT", *_CLIP_BOUNDS):
        operator_type, source, (output,) = (
            editor.file.get_operator_type(operator),
            operator.inputs[0],
            operator.outputs,
        )
        if get_dtype_name(editor.file.tensors[output]) != "float32":
            continue
        if operator_type in _CLIP_BOUNDS:
            lower, upper = map(add_scalar, _CLIP_BOUNDS[operator_type])
            rectified = editor.add_activation(output, editor.get_shape(output))
            editor.insert_operator(operator, "MAXIMUM", [source, lower], rectified)
            editor.replace_operator(operator, "MINIMUM", [rectified, upper])
        elif operator_type != "SELECT":
            factor = source if operator_type == "SQUARE" else add_scalar(-1)
            editor.replace_operator(operator, "MUL", [source, factor], schema.MulOptionsT())
        elif editor.get_shape(source) == editor.get_shape(output):  # The two broadcast differently.
            editor.replace_operator(operator, "SELECT_V2", operator.inputs)
