"""Traces tensor shapes at several input sizes. ONNX shape inference stops at a computed Reshape target."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

from trimkit.core.signature import InputArrays, Signature
from trimkit.formats.comparison import find_other_sizes, resize_inputs
from trimkit.formats.onnx.session import Level, OnnxSession, create_inference_session

TracedShapes = dict[ir.Value, np.ndarray]
"""For each value, an array with one row per axis and one column per traced input size."""


def is_static(sizes: np.ndarray) -> bool:
    """Return whether one axis has the same size in every trace."""
    return bool((sizes == sizes[0]).all())


def trace_shapes(model: ir.Model, signature: Signature, values: Sequence[ir.Value]) -> TracedShapes:
    """Return the shapes of `values`, or nothing unless the model runs at two sizes of each dynamic axis."""
    values = list(dict.fromkeys([*model.graph.inputs, *values]))
    probe = ir.to_proto(model)
    del probe.graph.output[:], probe.graph.value_info[:]
    for index, value in enumerate(values):
        probe.graph.node.add(op_type="Shape", input=[value.name], output=[f"<shape {index}>"])
        probe.graph.output.add(name=f"<shape {index}>")
    session = create_inference_session(probe.SerializeToString(), 1, Level.ORT_DISABLE_ALL, is_transient=True)
    del probe
    specs = signature.inputs if len(signature.inputs) > 1 else session.get_inputs()

    def run_probe(inputs: InputArrays) -> list[np.ndarray]:
        arrays = signature.to_model_layout(inputs)
        return session.run(None, {spec.name: array for spec, array in zip(specs, arrays, strict=True)})

    fixed_batch_size = OnnxSession(session).batch_size
    first, second = (signature.create_example_inputs(fixed_batch_size or size, size) for size in (1, 2))
    other_sizes = find_other_sizes(Signature(inputs=signature.inputs), run_probe, first)
    batches = [first, second, *(resize_inputs(signature, first, sizes) for sizes in other_sizes)]
    try:
        traces = list(zip(*map(run_probe, batches), strict=True))
    except Fail, InvalidArgument, RuntimeException:
        return {}
    if any(len(set(map(len, shapes))) > 1 for shapes in traces):
        return {}
    result = {value: np.stack(shapes, axis=1) for value, shapes in zip(values, traces, strict=True)}
    for value in model.graph.inputs:
        if value.shape is None or any(
            value.shape.is_dynamic(axis) and is_static(sizes) for axis, sizes in enumerate(result[value])
        ):
            return {}
    return result
