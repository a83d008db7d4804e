"""Quantization of ONNX files with unusual operators, dtypes, control flow and metadata."""

import numpy as np
import onnx
import pytest
from support.model_builders import (
    MODES,
    assert_close,
    assert_same_outputs,
    build_onnx,
    check_quantization,
    create_array,
    quantize_file,
    run_file,
    save_onnx,
)

import trimkit
from trimkit.formats.model_file import ModelFile
from trimkit.formats.onnx.files import open_graph

SAMPLES, IMAGES = create_array(136, 32), create_array(40, 4, 8, 8)
TOKENS = np.random.default_rng(0).integers(0, 600, (136, 5))
KERNEL, CONV_KERNEL = create_array(32, 96, scale=0.2), create_array(16, 4, 3, 3, scale=0.2)


def get_integer_fraction(path):
    return trimkit.inspect(path)["integer_share"]


@pytest.mark.parametrize("mode", MODES)
def test_tied_embedding_table_is_stored_once(mode, tmp_path):
    model = build_onnx(
        """graph (int64[n, 5] x) => (float[n, 5, 600] y) {
            rows = Gather(table, x)
            hidden = Tanh(rows)
            transposed = Transpose(table)
            y = MatMul(hidden, transposed)
        }""",
        table=create_array(600, 96),
    )
    check_quantization(save_onnx(model, tmp_path), TOKENS, 0.35, mode)


@pytest.mark.parametrize("axis", [0, 1])
def test_embedding_rows_or_columns_of_small_magnitude_keep_their_precision(axis, tmp_path):
    table = create_array(600, 64)
    table *= np.expand_dims(np.geomspace(1e-3, 10, table.shape[axis], dtype=np.float32), 1 - axis)
    model = build_onnx("graph (int64[n, 5] x) => (float[n, 5, 64] y) { y = Gather(table, x) }", table=table)

    path = check_quantization(save_onnx(model, tmp_path), TOKENS, 0.3)

    actual = run_file(path, np.arange(600).reshape(-1, 5))[0].reshape(table.shape)
    assert_close(table.take(0, axis), actual.take(0, axis), 0.02)
    assert onnx.load(path).graph.node[0].op_type == "Gather"


@pytest.mark.parametrize("mode", MODES)
def test_grouped_transposed_convolution(mode, tmp_path):
    model = build_onnx(
        """graph (float[n, 4, 8, 8] x) => (float[n, 192, h, w] y) {
            hidden = Conv(x, kernel)
            y = ConvTranspose<group = 2, strides = [2, 2]>(hidden, upsampling)
        }""",
        kernel=CONV_KERNEL,
        upsampling=create_array(16, 96, 3, 3),
    )
    check_quantization(save_onnx(model, tmp_path), IMAGES, 0.35, mode)


@pytest.mark.parametrize(
    ("body", "shapes"),
    [
        ('y = Einsum<equation = "nti,oi->nto">(x, a)', [(256, 32)]),
        ("t = Transpose<perm = [0, 2, 1]>(x)  y = MatMul(a, t)", [(256, 32)]),
        ("y = MatMul(x, a)", [(1, 32, 256)]),
        (
            't = Transpose<perm = [1, 0, 2]>(x)  "", h = LSTM<hidden_size = 48>(t, a, b)'
            "  r = Relu(h)  y = Transpose<perm = [1, 0, 2]>(r)",
            [(1, 192, 32), (1, 192, 48)],
        ),
        (
            "t = Transpose<perm = [1, 0, 2]>(x)  s, h = GRU<hidden_size = 48>(t, a, b)"
            "  y = Transpose<perm = [1, 0, 2]>(h)",
            [(1, 144, 32), (1, 144, 48)],
        ),
    ],
    ids=["einsum", "constant_first", "rank_3", "lstm", "gru"],
)
def test_model_without_layers_stores_int8_weights(body, shapes, tmp_path):
    weights = {name: create_array(*shape, scale=0.15) for name, shape in zip("ab", shapes, strict=False)}
    model = build_onnx(f"graph (float[n, 3, 32] x) => (float[n, p, q] y) {{ {body} }}", **weights)
    check_quantization(save_onnx(model, tmp_path), create_array(72, 3, 32), 0.35)


def test_weights_in_loop_and_if_bodies(tmp_path):
    model = build_onnx(
        """graph (float[n, 32] x) => (float[n, 96] y, float[n, 96] hidden) {
            hidden = MatMul(x, kernel)
            y = Loop(count, , hidden) <body = step (int64 i, bool go, float[n, 96] state) =>
                (bool again, float[n, 96] next) {
                again = Identity(go)
                is_first = Less(i, one)
                next = If(is_first) <
                    then_branch = a () => (float[n, 96] p) { p = MatMul(state, first) },
                    else_branch = b () => (float[n, 96] q) { r = MatMul(state, later)  q = Add(r, hidden) }
                >
            }>
        }""",
        kernel=KERNEL,
        first=create_array(96, 96, scale=0.1),
        count=np.array(3),
        one=np.array(1),
    )
    else_branch = model.graph.node[1].attribute[0].g.node[2].attribute[1].g
    else_branch.initializer.append(onnx.numpy_helper.from_array(create_array(96, 96).T / 10, "later"))
    check_quantization(save_onnx(model, tmp_path), SAMPLES, 0.35)


@pytest.mark.parametrize(
    "body",
    [
        "s = Shape<end = 2>(h)  sizes = Concat<axis = 0>(s, size)  y = Resize(h, , , sizes)",
        's = Shape<end = 2>(h)  t = Concat<axis = 0>(s, size)  y = Resize<mode = "linear">(h, e, e, t)',
        "none = Slice(h, zero, zero, one)  y = Concat<axis = 1>(h, none)",
        "parts = SplitToSequence<axis = 1>(h)  y = ConcatFromSequence<axis = 2>(parts)",
        "optional = Optional(h)  y = OptionalGetElement(optional)",
        "y = com.microsoft.QuickGelu(h)",
        "y = local.Double(h)",
    ],
    ids=["omitted_inputs", "empty_constants", "empty_tensor", "sequence", "optional", "domain", "function"],
)
def test_unknown_operator_stays_float(body, tmp_path):
    model = build_onnx(
        f"""graph (float[n, 4, 8, 8] x) => (float[n, c, p, q] y) {{ h = Conv(x, kernel)  {body} }}
        <domain: "local", opset_import: ["": 18]> Double (a) => (b) {{ b = Add(a, a) }}""",
        '"": 18, "com.microsoft": 1, "local": 1',
        kernel=CONV_KERNEL,
        size=np.array([9, 11]),
        e=np.empty(0, np.float32),
        zero=np.array([0]),
        one=np.array([1]),
    )
    path = save_onnx(model, tmp_path)

    quantized_path = quantize_file(path, IMAGES[8:])

    assert_same_outputs(path, quantized_path, IMAGES[:8])
    assert get_integer_fraction(quantized_path) == 1


def test_sequence_and_constant_outputs_are_kept(tmp_path):
    model = build_onnx(
        """graph (float[n, 32] x) => (float[n, 96] y, seq(float[n, 96]) parts, float[3] anchors) {
            y = MatMul(x, kernel)
            parts = SequenceConstruct(y, y)
        }""",
        kernel=KERNEL,
        anchors=create_array(3),
    )
    check_quantization(save_onnx(model, tmp_path), SAMPLES, 0.45)


def test_map_output_is_kept(tmp_path):
    model = build_onnx(
        """graph (float[n, 32] x) => (float[n, 3] y, seq(map(int64, float)) scores) {
            y = MatMul(x, kernel)
            scores = ai.onnx.ml.ZipMap<classlabels_int64s = [4, 5, 6]>(y)
        }""",
        '"": 15, "ai.onnx.ml": 1',
        kernel=create_array(32, 3),
    )

    path = quantize_file(save_onnx(model, tmp_path), SAMPLES)

    onnx.checker.check_model(path)
    scores = run_file(path, SAMPLES)[1]
    assert_close(
        SAMPLES @ create_array(32, 3), np.float32([[row[key] for key in (4, 5, 6)] for row in scores])
    )


def test_string_output_is_kept(tmp_path):
    model = build_onnx(
        """graph (float[n, 32] x) => (string[n] label, float[n, 3] y) {
            y = MatMul(x, kernel)
            index = ArgMax<axis = 1, keepdims = 0>(y)
            label = Gather(names, index)
        }""",
        kernel=create_array(32, 3),
        names=np.array(["ant", "bee", "cat"], object),
    )
    path = save_onnx(model, tmp_path)

    (expected, _), (actual, _) = run_file(path, SAMPLES), run_file(quantize_file(path, SAMPLES), SAMPLES)

    assert np.mean(actual == expected) > 0.95
    del model.graph.output[1]
    with pytest.raises(trimkit.InputError, match="only string, sequence or map outputs"):
        quantize_file(save_onnx(model, tmp_path), SAMPLES)


def test_sparse_initializer(tmp_path):
    model = build_onnx("graph (float[n, 32] x) => (float[n, 96] y) { y = MatMul(x, kernel) }")
    indices = np.arange(0, KERNEL.size, 2)
    parts = (
        onnx.numpy_helper.from_array(KERNEL.flat[indices], "kernel"),
        onnx.numpy_helper.from_array(indices),
    )
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, KERNEL.shape))
    check_quantization(save_onnx(model, tmp_path), SAMPLES, 0.35)


def test_argmax_output(tmp_path):
    model = build_onnx(
        """graph (float[n, 32] x) => (int64[n] y) {
            logits = MatMul(x, kernel)
            y = ArgMax<axis = 1, keepdims = 0>(logits)
        }""",
        kernel=create_array(32, 3),
    )
    path = save_onnx(model, tmp_path)

    (expected,), (actual,) = run_file(path, SAMPLES), run_file(quantize_file(path, SAMPLES), SAMPLES)

    assert actual.dtype == np.int64 and np.mean(actual == expected) > 0.95


@pytest.mark.parametrize(
    ("type_name", "dtype", "max_size_ratio"), [("float16", np.float16, 0.7), ("double", np.float64, 0.2)]
)
def test_other_float_dtypes_keep_their_inputs_and_outputs(type_name, dtype, max_size_ratio, tmp_path):
    model = build_onnx(
        f"""graph ({type_name}[n, 32] x) => ({type_name}[n, 64] y, {type_name}[n, 96] hidden) {{
            product = MatMul(x, kernel)
            hidden = Relu(product)
            y = Gemm(hidden, head, bias)
        }}""",
        kernel=KERNEL.astype(dtype),
        head=create_array(96, 64, scale=30, dtype=dtype),
        bias=create_array(64, dtype=dtype),
    )
    path = check_quantization(save_onnx(model, tmp_path), SAMPLES.astype(dtype), max_size_ratio)
    assert get_integer_fraction(path) == 1


@pytest.mark.parametrize(
    "body", ["p = MatMul(h, inner)  y = Add(p, h)", "y = Gemm<alpha = 2.0, beta = 0.5>(h, inner, h)"]
)
def test_residual_matmul_is_a_layer(body, tmp_path):
    model = build_onnx(
        f"graph (float[n, 32] x) => (float[n, 96] y) {{ a = MatMul(x, kernel)  h = Relu(a)  {body} }}",
        kernel=KERNEL,
        inner=create_array(96, 96, scale=0.1),
    )
    assert get_integer_fraction(check_quantization(save_onnx(model, tmp_path), SAMPLES, 0.35)) == 1


@pytest.mark.parametrize("mode", ["static", "weights"])
def test_same_padding_follows_the_input_size(mode, tmp_path):
    model = build_onnx(
        """graph (float[n, 4, h, w] x) => (float[n, 16, p, q] y) {
            y = Conv<auto_pad = "SAME_LOWER", strides = [3, 2]>(x, kernel)
        }""",
        kernel=CONV_KERNEL,
    )
    path = save_onnx(model, tmp_path)
    assert_same_outputs(path, quantize_file(path, IMAGES, mode=mode), create_array(2, 4, 10, 7))


def test_metadata_is_kept_in_float_and_quantized_files(tmp_path):
    model = build_onnx("graph (float[n, 32] x) => (float[n, 96] y) { y = MatMul(x, kernel) }", kernel=KERNEL)
    model.doc_string, model.domain, model.model_version = "Tagger", "org.example", 7
    model.graph.doc_string, model.graph.output[0].doc_string = "One layer", "Scores"
    model.metadata_props.add(key="license", value="MIT")
    model.graph.metadata_props.add(key="stage", value="release")

    directory = quantize_file(save_onnx(model, tmp_path), SAMPLES, full_integer=True).parent

    for name in ("source.onnx", "quantized.onnx"):
        actual = onnx.load(directory / name)
        assert (actual.doc_string, actual.domain, actual.model_version) == ("Tagger", "org.example", 7)
        assert (actual.graph.doc_string, actual.graph.output[0].doc_string) == ("One layer", "Scores")
        assert actual.metadata_props[0] == model.metadata_props[0]
        assert actual.graph.metadata_props == model.graph.metadata_props


def test_weights_that_stay_float_are_listed_with_reasons(tmp_path):
    model = build_onnx(
        """graph (float[n, 8, 32] x) => (float[n, 8, 2] y) {
            shifted = Add(x, positions)
            y = Einsum<equation = "nti,io->nto">(shifted, head)
        }""",
        positions=create_array(8, 32),
        head=create_array(32, 2),
    )
    path = save_onnx(model, tmp_path)

    positions, head = open_graph(path, ModelFile(path).signature).unsupported_weights

    assert (positions["layer"], positions["weights"]) == ("shifted", 256)
    assert (head["layer"], head["weights"]) == ("y", 64)
    assert "Add" in positions["reason"] and "fewer than" in head["reason"]
