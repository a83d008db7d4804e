"""`FilePruner` on hand-built files. Duplicated channels make a correct pruning lossless."""

import numpy as np
import onnx
import onnxruntime
import pytest
from ai_edge_litert import schema_py_generated as schema
from support.model_builders import TfliteModelBuilder, assert_close, build_onnx, run_file, save_onnx
from support.transformer_graphs import EncoderBuilder, create_token_batch

from trimkit.algorithms.pruning.channel_analysis import NoPrunableChannelsError
from trimkit.core.errors import InputError, StageError
from trimkit.formats.model_file import ModelFile
from trimkit.formats.onnx import channels as onnx_channels
from trimkit.formats.registry import get_graph_format
from trimkit.stages.prune.file_pruner import FilePruner
from trimkit.stages.samples import wrap_arrays

RNG = np.random.default_rng(0)


def create_weights(*shape, repeated_axis=None):
    """Along `repeated_axis`, each odd entry equals the one before it."""
    values = RNG.standard_normal(shape, np.float32) / np.float32(np.sqrt(np.prod(shape[1:])))
    if repeated_axis is None:
        return values
    return values.take(np.arange(shape[repeated_axis]) // 2 * 2, repeated_axis)


def create_pruner(path, samples=None, sample_shapes=None, **options):
    signature = ModelFile(path, sample_shapes=sample_shapes).signature
    get_graph_format(path.suffix[1:]).normalize_graph(path, signature)
    return FilePruner(
        path, signature, wrap_arrays(samples or signature.create_example_inputs(300)), **options
    )


def list_weight_shapes(path):
    file = ModelFile(path)
    graph = get_graph_format(file.format).open_graph(path, file.signature)
    return [layer.weight.shape for layer in graph.layers.values()]


def check_lossless_halving(path, expected_widths, sample_shape):
    """Halve every group, and compare the outputs on new samples on the bare runtime."""
    pruner = create_pruner(path)
    assert sorted(pruner.cost.full_widths) == sorted(expected_widths)
    pruned = pruner.write_widths(pruner.cost.full_widths // 2, path.with_stem("pruned"))
    samples = RNG.standard_normal((5, *sample_shape), np.float32)
    for expected, actual in zip(run_file(path, samples), run_file(pruned.path, samples), strict=True):
        assert_close(expected, actual, 0.03)
    return list_weight_shapes(pruned.path)


def test_onnx_convolutions_with_depthwise_gate_padded_shortcut_and_flatten(tmp_path):
    model = build_onnx(
        """g (float[N, 3, 6, 6] x) => (float[N, 5] y) {
            a = Conv <pads = [1, 1, 1, 1]> (x, stem)
            b = PRelu(a, slopes)
            c = Conv <pads = [1, 1, 1, 1], group = 8> (b, depthwise)
            pooled = GlobalAveragePool(c)
            gate_logits = Conv(pooled, gate_weight)
            gate = Sigmoid(gate_logits)
            gated = Mul(c, gate)
            padded = Pad(gated, pads)
            wide = Conv(gated, widening)
            total = Add(wide, padded)
            normalized = BatchNormalization(total, scale, scale, scale, scale)
            small = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (normalized)
            flat = Reshape(small, target)
            y = MatMul(flat, head)
        }""",
        stem=create_weights(8, 3, 3, 3, repeated_axis=0),
        slopes=create_weights(8, 1, 1, repeated_axis=0),
        depthwise=create_weights(8, 1, 3, 3, repeated_axis=0),
        gate_weight=create_weights(8, 8, 1, 1, repeated_axis=0),
        pads=np.array([0, 2, 0, 0, 0, 4, 0, 0]),
        widening=create_weights(14, 8, 1, 1, repeated_axis=0),
        scale=np.exp(create_weights(14, repeated_axis=0) / 4),
        target=np.array([-1, 14 * 9]),
        head=create_weights(14 * 9, 5),
    )
    shapes = check_lossless_halving(save_onnx(model, tmp_path), [8, 6], (3, 6, 6))
    assert shapes == [(4, 3, 3, 3), (4, 3, 3, 1), (4, 1, 1, 4), (7, 1, 1, 4), (5, 63)]


def test_onnx_split_slice_and_concat(tmp_path):
    model = build_onnx(
        """g (float[N, 4] x) => (float[N, 3] y) {
            a = MatMul(x, first)
            b = Tanh(a)
            left, right = Split <axis = 1, num_outputs = 2> (b)
            tail = Slice(right, starts, ends, axes)
            c = Concat <axis = 1> (tail, x, left, right)
            y = MatMul(c, second)
        }""",
        first=create_weights(4, 24, repeated_axis=1),
        starts=np.array([-4]),
        ends=np.array([2**62]),
        axes=np.array([1]),
        second=create_weights(32, 3),
    )
    assert check_lossless_halving(save_onnx(model, tmp_path), [12, 8, 4], (4,)) == [(12, 4), (3, 18)]


def test_tflite_convolutions_with_depthwise_padded_shortcut_and_computed_flatten(tmp_path):
    builder = TfliteModelBuilder()
    source = builder.add_input((1, 6, 6, 3))

    def add_convolution(source, weight, channel_count, operator="CONV_2D"):
        options_type = schema.Conv2DOptionsT if operator == "CONV_2D" else schema.DepthwiseConv2DOptionsT
        options = options_type(strideH=1, strideW=1)
        options.depthMultiplier = 1
        inputs = [source, weight, np.zeros(channel_count, np.float32)]
        return builder.add_operator(operator, inputs, (1, 6, 6, channel_count), options)

    hidden = add_convolution(source, create_weights(8, 3, 3, 3, repeated_axis=0), 8)
    hidden = builder.add_operator("PRELU", [hidden, create_weights(1, 1, 8, repeated_axis=2)], (1, 6, 6, 8))
    hidden = add_convolution(hidden, create_weights(1, 3, 3, 8, repeated_axis=3), 8, "DEPTHWISE_CONV_2D")
    amounts = np.array([[0, 0], [0, 0], [0, 0], [0, 4]], np.int32)
    padded = builder.add_operator("PAD", [hidden, amounts], (1, 6, 6, 12))
    wide = add_convolution(hidden, create_weights(12, 1, 1, 8, repeated_axis=0), 12)
    total = builder.add_operator("ADD", [wide, padded], (1, 6, 6, 12), schema.AddOptionsT())
    shape = builder.add_operator(
        "SHAPE", [source], (4,), schema.ShapeOptionsT(schema.TensorType.INT32), "int32"
    )
    batch = builder.add_operator("SLICE", [shape, np.int32([0]), np.int32([1])], (1,), dtype="int32")
    target = builder.add_operator(
        "CONCATENATION", [batch, np.int32([432])], (2,), schema.ConcatenationOptionsT(), "int32"
    )
    builder.add_dense(
        builder.add_operator("RESHAPE", [total, target], (1, 432)), create_weights(5, 432), (1, 5)
    )
    shapes = check_lossless_halving(builder.save(tmp_path), [8, 4], (6, 6, 3))
    assert shapes == [(4, 3, 3, 3), (4, 3, 3, 1), (6, 1, 1, 4), (5, 216)]


def test_tflite_attention_heads_with_a_fused_projection(tmp_path):
    builder = TfliteModelBuilder()
    weight = create_weights(3, 4, 2, 6, repeated_axis=1).reshape(24, 6) * 3
    fused = builder.add_dense(builder.add_input((1, 5, 6)), weight, (1, 5, 24))
    builder.add_operator("SPLIT", [np.array(2, np.int32), fused], (1, 5, 8), schema.SplitOptionsT(3))
    parts = builder.graph.operators[-1].outputs
    parts += [builder.add_tensor((1, 5, 8)) for _ in range(2)]
    permutation = np.int32([0, 2, 1, 3])

    def add_heads(part):
        heads = builder.add_operator("RESHAPE", [part, np.int32([1, 5, 4, 2])], (1, 5, 4, 2))
        return builder.add_operator("TRANSPOSE", [heads, permutation], (1, 4, 5, 2))

    query, key, value = map(add_heads, list(parts))
    scores = builder.add_operator(
        "BATCH_MATMUL", [query, key], (1, 4, 5, 5), schema.BatchMatMulOptionsT(adjY=True)
    )
    weights = builder.add_operator("SOFTMAX", [scores], (1, 4, 5, 5), schema.SoftmaxOptionsT(1))
    context = builder.add_operator(
        "BATCH_MATMUL", [weights, value], (1, 4, 5, 2), schema.BatchMatMulOptionsT()
    )
    context = builder.add_operator("TRANSPOSE", [context, permutation], (1, 5, 4, 2))
    context = builder.add_operator("RESHAPE", [context, np.int32([1, 5, 8])], (1, 5, 8))
    builder.add_dense(context, create_weights(6, 8), (1, 5, 6))
    assert check_lossless_halving(builder.save(tmp_path), [4], (5, 6)) == [(12, 6), (6, 4)]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    """A two-block encoder with two outputs, and its pruner."""
    builder, path = EncoderBuilder(width=16, head_count=4), tmp_path_factory.mktemp("encoder") / "model.onnx"
    hidden = builder.add_blocks(has_nan_guard=True)
    path.write_bytes(
        builder.serialize(builder.add_dense(builder.add("Gather", hidden, 0, axis=1), "head"), hidden)
    )
    samples = list(create_token_batch(300, 8).values())
    return path, create_pruner(path, samples, {"input_ids": (8,), "attention_mask": (8,)})


def test_an_encoder_loses_heads_and_units_and_keeps_its_dynamic_axes(encoder):
    path, pruner = encoder
    assert sorted(pruner.cost.full_widths) == [4, 4, 64, 64]
    results = [pruner.write_pruned_file(x, path.with_stem(f"kept{x}")) for x in (0.95, 0.6)]
    assert results[0].divergence < results[1].divergence
    assert results[1].cost_fraction <= 0.6 < results[0].cost_fraction <= 0.95
    assert pruner.estimate_divergence(0.6) == pytest.approx(results[1].divergence)
    original, pruned = (onnxruntime.InferenceSession(x) for x in (path, results[0].path))
    assert [x.shape for x in pruned.get_inputs()] == [["batch", "length"]] * 2
    assert [x.name for x in pruned.get_outputs()] == [x.name for x in original.get_outputs()]
    batch = create_token_batch(3, 13, seed=1)
    for expected, actual in zip(original.run(None, batch), pruned.run(None, batch), strict=True):
        assert_close(expected, actual, 0.4)


def test_refitting_beats_zeroing_the_same_heads_and_units(encoder, monkeypatch):
    path, pruner = encoder
    widths = pruner.cost.full_widths // 2
    refitted = pruner.write_widths(widths, path.with_stem("refitted"))
    monkeypatch.setattr("trimkit.algorithms.pruning.graph_refit.GraphRefitter.refit_layers", lambda *_: None)
    assert refitted.divergence < 0.95 * pruner.write_widths(widths, path.with_stem("compensated")).divergence


def test_a_wrong_slice_is_an_error(encoder, monkeypatch):
    path, pruner = encoder
    apply_edit = onnx_channels.apply_edit

    def apply_shifted_edit(graph, edit):
        if edit.masks:
            node = next(node for node in edit.nodes if node.op == "softmax")
            edited = apply_edit(graph, edit)
            edited.reader.operators[node.name][0].attribute[0].i = -2
            return edited
        return apply_edit(graph, edit)

    monkeypatch.setattr(onnx_channels, "apply_edit", apply_shifted_edit)
    with pytest.raises(StageError, match="differs from the masked original"):
        pruner.write_widths(pruner.cost.full_widths // 2, path.with_stem("wrong"))


def build_residual_onnx(directory):
    model = build_onnx(
        """g (float[N, 4, 6, 6] x) => (float[N, 4, 6, 6] y) {
            a = Conv <pads = [1, 1, 1, 1]> (x, up1)
            b = Relu(a)
            c = Conv <pads = [1, 1, 1, 1]> (b, down1)
            first = Add(c, x)
            d = Conv <pads = [1, 1, 1, 1]> (first, up2)
            e = Relu(d)
            f = Conv <pads = [1, 1, 1, 1]> (e, down2)
            second = Add(f, first)
            y = Relu(second)
        }""",
        up1=create_weights(16, 4, 3, 3),
        down1=create_weights(4, 16, 3, 3),
        up2=create_weights(16, 4, 3, 3),
        down2=create_weights(4, 16, 3, 3) / 1000,
    )
    return save_onnx(model, directory)


def build_residual_tflite(directory):
    builder = TfliteModelBuilder()
    hidden = builder.add_input((1, 4, 6, 6))
    for scale in (1, 0.001):
        expanded = builder.add_dense(hidden, create_weights(32, 6), (1, 4, 6, 32))
        activated = builder.add_operator("RELU", [expanded], (1, 4, 6, 32))
        branch = builder.add_dense(activated, create_weights(6, 32) * scale, (1, 4, 6, 6))
        hidden = builder.add_operator("ADD", [branch, hidden], (1, 4, 6, 6), schema.AddOptionsT())
    return builder.save(directory)


@pytest.mark.parametrize("build_file", [build_residual_onnx, build_residual_tflite])
def test_a_residual_block_without_effect_is_removed_whole(build_file, tmp_path):
    path = build_file(tmp_path)
    pruned = create_pruner(path, unit="macs").write_pruned_file(0.51, path.with_stem("pruned"))
    assert list_weight_shapes(pruned.path) == list_weight_shapes(path)[:2]
    assert "without 1 residual block" in pruned.description
    samples = RNG.standard_normal((3, 4, 6, 6), np.float32)
    assert_close(run_file(path, samples)[0], run_file(pruned.path, samples)[0], 0.01)


@pytest.mark.parametrize(
    "operators",
    [
        "b = Softmax(a)",
        "b = CumSum(a, one)",
        "pairs = Reshape(a, grid) swapped = Transpose <perm = [0, 2, 1]> (pairs) b = Flatten(swapped)",
        "shape = Shape <start = 1> (a) width = Cast <to = 1> (shape) b = Div(a, width)",
    ],
    ids=["normalized", "unknown", "shuffled", "scaled by the width"],
)
def test_a_structure_that_is_not_understood_stays_whole(operators, tmp_path):
    model = build_onnx(
        f"""g (float[N, 4] x) => (float[N, 3] y) {{
            a = MatMul(x, first)
            {operators}
            c = MatMul(b, second)
            d = Tanh(c)
            y = MatMul(d, third)
        }}""",
        first=create_weights(4, 16),
        one=np.array(1),
        grid=np.array([-1, 2, 8]),
        second=create_weights(16, 24),
        third=create_weights(24, 3),
    )
    assert create_pruner(save_onnx(model, tmp_path)).cost.full_widths.tolist() == [24]


def test_excluded_layers_and_outputs_keep_their_channels(tmp_path):
    model = build_onnx(
        """g (float[N, 4] x) => (float[N, 3] y, float[N, 24] d) {
            a = MatMul(x, first)
            b = Tanh(a)
            c = MatMul(b, second)
            d = Tanh(c)
            y = MatMul(d, third)
        }""",
        first=create_weights(4, 16),
        second=create_weights(16, 24),
        third=create_weights(24, 3),
    )
    model.graph.node[0].name = "stem"
    onnx.save(model, path := tmp_path / "model.onnx")
    assert create_pruner(path).cost.full_widths.tolist() == [16]
    with pytest.raises(NoPrunableChannelsError):
        create_pruner(path, exclude=["stem"])
    with pytest.raises(InputError, match="needs 8 training samples, but the data has 3"):
        create_pruner(path, [np.zeros((3, 4), np.float32)])
