"""Runs an ONNX model once, to find the dtype and shape of every tensor."""

import re
from typing import NamedTuple

import numpy as np
import onnx

from trimkit.formats.onnx.session import Level, create_inference_session

_NUMPY_TYPE = re.compile(r"tensor\((float|float16|double|bool|string|u?int(8|16|32|64))\)")


class TracedType(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...]


def trace_tensors(
    model: onnx.ModelProto, example_inputs: dict[str, np.ndarray]
) -> tuple[dict[str, TracedType], set[str]]:
    """Return each tensor's type, and the names of the vectors whose length is static."""
    output_names = [value.name for value in model.graph.output]
    for operator in model.graph.node:
        for name in filter(None, operator.output):
            if name not in output_names:
                model.graph.output.add(name=name)
    content = model.SerializeToString()
    session = create_inference_session(content, level=Level.ORT_DISABLE_ALL, is_transient=True)
    names = [value.name for value in session.get_outputs() if _NUMPY_TYPE.fullmatch(value.type)]
    tensors = example_inputs | dict(zip(names, session.run(names, example_inputs), strict=True))
    del model.graph.output[len(output_names) :]
    types = {key: TracedType(x.dtype, x.shape) for key, x in tensors.items() if x.size or key in output_names}
    static_shapes = {value.name: tuple(value.shape) for value in session.get_outputs()}
    vectors = (name for name in types if len(types[name].shape) == 1)
    return types, {name for name in vectors if static_shapes.get(name) == types[name].shape}
