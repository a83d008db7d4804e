"""Makes every shape of a float TFLite model static, and folds the operators that then become constant."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from trimkit.formats.tflite.flatbuffer import TfliteFlatbuffer, get_dtype_name, get_shape
from trimkit.formats.tflite.micro.graph_editor import GraphEditor
from trimkit.formats.tflite.weights import list_bodies

_SHAPE_READING_OPERATORS = ("SHAPE", "RANK", "ZEROS_LIKE")
_UNFOLDABLE_OPERATORS = ("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "MULTINOMIAL")


def make_shapes_static(editor: GraphEditor, content: bytes) -> None:
    """Fix the shapes for the stored input shapes. `editor` holds the unmodified model in `content`."""
    file = editor.file
    interpreter = _run_on_ones(content)
    for details in interpreter.get_tensor_details():
        if (index := details["index"]) < len(file.tensors):  # Kernels append scratch tensors.
            file.tensors[index].shapeSignature = None
            if not file.is_constant(index):
                file.tensors[index].shape = details["shape"].tolist()
    for operator in list(file.operators):
        if _is_foldable(file, operator):
            for index in operator.outputs:
                tensor = file.tensors[index]
                tensor.buffer, tensor.sparsity = file.add_buffer(interpreter.get_tensor(index)), None
            file.operators.remove(operator)
    for operator in editor.list_operators("SLICE"):  # Vela does not resolve a size of -1.
        if (
            file.is_constant(operator.inputs[2])
            and (sizes := file.get_constant(operator.inputs[2])).min() < 0
        ):
            operator.inputs[2] = editor.add_constant(
                np.array(editor.get_shape(*operator.outputs), sizes.dtype)
            )


def _run_on_ones(content: bytes) -> Interpreter:
    interpreter = Interpreter(
        model_content=content,
        experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
        experimental_preserve_all_tensors=True,
    )
    interpreter.allocate_tensors()
    for details in interpreter.get_input_details():
        interpreter.set_tensor(details["index"], np.ones(details["shape"], details["dtype"]))
    interpreter.invoke()
    return interpreter


def _is_foldable(file: TfliteFlatbuffer, operator: schema.OperatorT) -> bool:
    operator_type, outputs = file.get_operator_type(operator), [file.tensors[i] for i in operator.outputs]
    if not (operator.inputs and outputs) or operator_type in _UNFOLDABLE_OPERATORS or list_bodies(operator):
        return False
    if any(get_dtype_name(tensor) not in np.sctypeDict or 0 in get_shape(tensor) for tensor in outputs):
        return False
    if any(index in file.graph.outputs for index in operator.outputs):
        return False
    return operator_type in _SHAPE_READING_OPERATORS or all(
        file.is_constant(index) for index in operator.inputs if index >= 0
    )
