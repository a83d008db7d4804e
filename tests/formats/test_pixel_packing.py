"""Pixel packing of narrow int8 convolutions must change only their latency."""

import numpy as np
import onnx
from hypothesis import example, given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper
from support import bare_runtimes

import trimkit
from trimkit.algorithms.quantization.graph_executor import GraphExecutor
from trimkit.algorithms.quantization.planner import QuantizationPlanner, QuantizationSettings
from trimkit.core.signature import Signature, TensorSpec
from trimkit.formats.onnx.graph import OnnxGraph
from trimkit.stages.samples import wrap_arrays

HEIGHT = 7


def build_int8_model(weight, images, declared_width, bits=8, **attributes):
    _, channels, _, width = images.shape
    graph = helper.make_graph(
        [
            helper.make_node("Conv", ["x", "w", "b"], ["y"], **attributes),
            helper.make_node("Relu", ["y"], ["z"]),
        ],
        "network",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["n", channels, HEIGHT, declared_width])],
        [helper.make_tensor_value_info("z", onnx.TensorProto.FLOAT, None)],
        [numpy_helper.from_array(weight, "w"), numpy_helper.from_array(weight[:, 0, 0, 0], "b")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    spec = TensorSpec(name="x", shape=(HEIGHT, width, channels), channels_first=True)
    graph = OnnxGraph(model, Signature(inputs=(spec,)))
    planner = QuantizationPlanner(
        GraphExecutor(graph, wrap_arrays([images])), QuantizationSettings("values", weight_bits=bits)
    )
    return graph.serialize(planner.plan_min_max())


def create_weight_and_images(inputs, outputs, kernel, width):
    rng = np.random.default_rng(0)
    shapes = (outputs, inputs, 3, kernel), (3, inputs, HEIGHT, width)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


@settings(max_examples=60, deadline=None)
@example(3, 64, 7, 2, 3, 3, 16, 8)
@example(3, 16, 3, 2, 0, 1, 16, 4)
@given(
    inputs=st.sampled_from([1, 2, 3, 6, 8]),
    outputs=st.sampled_from([4, 6, 8, 12, 16]),
    kernel=st.integers(2, 7),
    stride=st.integers(1, 4),
    left=st.integers(0, 3),
    right=st.integers(0, 3),
    width=st.sampled_from([8, 12, 15, 16, 32]),
    bits=st.sampled_from([4, 8]),
)
def test_packing_preserves_outputs(inputs, outputs, kernel, stride, left, right, width, bits):
    weight, images = create_weight_and_images(inputs, outputs, kernel, width)
    geometry = {"strides": [1, stride], "pads": [1, left, 1, right]}
    # A dynamic width disables packing.
    packed, unpacked = (
        build_int8_model(weight, images, declared, bits, **geometry) for declared in (width, "width")
    )
    np.testing.assert_array_equal(
        bare_runtimes.run_model(packed, images), bare_runtimes.run_model(unpacked, images)
    )


def test_packed_kernel_is_stored_and_counted_once(tmp_path):
    weight, images = create_weight_and_images(3, 8, 3, 32)
    content = build_int8_model(weight, images, 32, pads=[1] * 4)
    (tmp_path / "net.onnx").write_bytes(content)

    (layer,) = trimkit.inspect(tmp_path / "net.onnx")["layers"]
    assert content.count(b"Shifted copies") == 1
    assert (layer["weights"], layer["macs"], layer["integer"]) == (
        weight.size,
        weight.size * HEIGHT * 32,
        True,
    )
    assert layer["sparsity"] < 0.05
