"""The signature of a file without a manifest comes from its graph and from running it."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from support.model_builders import TfliteModelBuilder, build_onnx, create_array, save_onnx

from trimkit.core.errors import InputError, StageError
from trimkit.formats.comparison import Tolerance, verify_equivalence
from trimkit.formats.model_file import ModelFile
from trimkit.formats.model_info import summarize_layers

CONSTANTS = {"axes": np.array([1]), "one": np.float32(1), "two": np.float32(2), "index": np.array(1)}


def open_onnx(directory, graph_text, **initializers):
    directory.mkdir(exist_ok=True)
    return ModelFile(save_onnx(build_onnx(graph_text, **initializers), directory))


@pytest.mark.parametrize(
    ("nodes", "expected_kind"),
    [
        ("y = Softmax(x)", "probabilities"),
        ("p = Softmax(x) y = Gather<axis = 1>(p, index)", "probabilities"),
        ("e = Exp(x) s = ReduceSum(e, axes) y = Div(e, s)", "probabilities"),
        ("e = Exp(x) s = ReduceSum(e, axes) r = Reciprocal(s) y = Mul(r, e)", "probabilities"),
        ("s = ReduceLogSumExp(x, axes) d = Sub(x, s) y = Exp(d)", "probabilities"),
        ("e = Exp(x) s = Add(e, one) y = Div(one, s)", "probabilities"),
        ("p = Sigmoid(x) q = Sub(one, p) y = Concat<axis = 1>(q, p)", "probabilities"),
        ("y = LogSoftmax(x)", "logits"),
        ("y = Relu(x)", "values"),
        ("s = ReduceSum(x, axes) y = Div(x, s)", "values"),
        ("e = Exp(x) s = Add(e, one) y = Div(two, s)", "values"),
        ("p = Sigmoid(x) y = Concat<axis = 1>(p, x)", "values"),
    ],
)
def test_output_kind_needs_evidence_in_the_graph(nodes, expected_kind, tmp_path):
    file = open_onnx(tmp_path, f"g (float[n, 4] x) => (float[] y) {{ {nodes} }}", **CONSTANTS)

    assert file.signature.outputs[0].kind == expected_kind


def test_each_output_has_its_own_layout_dtype_and_axes(tmp_path):
    file = open_onnx(
        tmp_path,
        """g (float[n, 3, h, w] x)
        => (float[] maps, float[] pixels, int64[] mask, float[] total, int64[] hits) {
            maps = Conv(x, kernel)
            pixels = Transpose<perm = [0, 2, 3, 1]>(maps)
            mask = ArgMax<axis = 1, keepdims = 0>(maps)
            total = ReduceSum<keepdims = 0>(maps)
            is_large = Greater(maps, limit)
            hits = NonZero(is_large)
        }""",
        kernel=create_array(5, 3, 1, 1),
        limit=np.float32(1e6),
    )
    maps, pixels, mask, total, hits = file.signature.outputs

    assert file.signature.inputs[0].dynamic_axes == {0: "h", 1: "w"}
    assert (maps.channels_first, maps.dynamic_axes) == (True, {1: "h", 2: "w"})
    assert (pixels.channels_first, pixels.dynamic_axes) == (False, {0: "h", 1: "w"})
    assert (mask.dtype, mask.channels_first, mask.is_batched) == ("int64", False, True)
    assert (total.shape, total.is_batched, total.is_selection) == ((), False, False)
    assert (list(hits.dynamic_axes), hits.is_batched, hits.is_selection) == ([1], False, True)


def test_example_size_is_one_that_the_model_accepts(tmp_path):
    file = open_onnx(
        tmp_path,
        "g (float[1, 1, h, w] x) => (float[] y) { c = Conv(x, k) y = SpaceToDepth<blocksize = 64>(c) }",
        k=create_array(1, 1, 1, 1),
    )

    assert file.signature.inputs[0].shape == (256, 256, 1)
    assert list(file.signature.outputs[0].dynamic_axes) == [1, 2]
    assert file.predict([create_array(3, 64, 128, 1)]).shape == (3, 4096, 1, 2)


def test_published_detector_has_twelve_outputs_of_dynamic_size(assets):
    signature = ModelFile(assets / "models/face_yunet.onnx").signature

    assert [list(spec.dynamic_axes) for spec in signature.outputs] == [[0]] * 12


@pytest.mark.parametrize("state_type", ["float[2, n, 4]", "float[2, 1, 4]", "float"])
def test_input_without_a_leading_batch_axis_is_rejected_by_name(state_type, tmp_path):
    with pytest.raises(InputError, match=r"'state' .* batch axis first"):
        open_onnx(tmp_path, f"g (float[n, 4] x, {state_type} state) => (float[] y) {{ y = Add(x, state) }}")


def test_tflite_layers_are_measured_at_the_example_size(tmp_path):
    builder = TfliteModelBuilder()
    source = builder.add_input((1, 1, 8), shapeSignature=[-1, -1, 8])
    logits = builder.add_dense(source, create_array(5, 8), (1, 1, 5))
    scores = builder.add_operator("SOFTMAX", [logits], (1, 1, 5), schema.SoftmaxOptionsT(beta=1))
    builder.graph.outputs = [logits, scores]
    builder.graph.tensors[scores].name = builder.graph.tensors[logits].name

    file = ModelFile(builder.save(tmp_path), sample_shapes={"": (7, 8)})

    assert summarize_layers(file.inspect_model())["macs"] == 7 * 5 * 8
    assert [(x.kind, x.dynamic_axes) for x in file.signature.outputs] == [
        ("values", {0: "length"}),
        ("probabilities", {0: "length"}),
    ]


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("z = Abs(m)", "output 'z' has an SQNR"),
        ("s = ReduceSum<keepdims = 0>(x, axes) z = Div(s, length)", r"length 193: its output 'z'"),
    ],
)
def test_equivalence_covers_later_outputs_and_other_sizes(nodes, message, tmp_path):
    template = """g (float[n, length, 4] x) => (float[] y, float[] z) {{
        y = Relu(x) m = ReduceMean<keepdims = 0>(x, axes) {} }}"""
    constants = {"axes": np.array([1]), "length": np.float32(128)}
    reference = open_onnx(tmp_path / "reference", template.format("z = Identity(m)"), **constants)
    file = open_onnx(tmp_path / "file", template.format(nodes), **constants)
    arguments = reference.signature.create_example_inputs(3), Tolerance(absolute=1e-5), "it differs"

    verify_equivalence(reference, reference, *arguments)
    with pytest.raises(StageError, match=message):
        verify_equivalence(reference, file, *arguments)
