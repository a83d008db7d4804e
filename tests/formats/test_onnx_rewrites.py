"""The rewrites before quantization must remove work without changing any output."""

from collections import Counter
from unittest import mock

import numpy as np
import onnx
import onnxruntime
import pytest
from support.in_process import compress_in_process
from support.random_graphs import compute_centered_sqnr_db
from support.transformer_graphs import EncoderBuilder, create_token_batch

from trimkit.algorithms.quantization.graph_executor import GraphExecutor
from trimkit.algorithms.quantization.plan import QuantizationPlan
from trimkit.algorithms.quantization.planner import QuantizationPlanner, QuantizationSettings
from trimkit.formats.model_file import ModelFile
from trimkit.formats.onnx.files import open_graph
from trimkit.formats.onnx.session import Level, optimize_model
from trimkit.stages.samples import wrap_arrays

LAST_BLOCK_LAYERS = {f"block1.{name}" for name in ("query", "projection", "up", "down")}


def run_model(content, inputs):
    return onnxruntime.InferenceSession(content).run(None, inputs)


def open_model(content, directory):
    (path := directory / "model.onnx").write_bytes(content)
    return open_graph(path, ModelFile(path).signature)


def assert_equivalent(expected_content, actual_content, input_shapes):
    for inputs in (create_token_batch(*shape) for shape in input_shapes):
        pairs = zip(run_model(expected_content, inputs), run_model(actual_content, inputs), strict=True)
        for expected, actual in pairs:
            np.testing.assert_allclose(actual, expected, atol=2e-5, strict=True)


def rewrite_and_verify(content, directory, input_shapes=((3, 5), (1, 9), (2, 200))):
    """Return the number of positions that each dense layer computes after the rewrites."""
    graph = open_model(content, directory)
    assert_equivalent(content, graph.serialize(QuantizationPlan()), input_shapes)
    inputs = create_token_batch(*input_shapes[0])
    outputs = {node.name: node.outputs[0] for node in graph.nodes if node.name in graph.layers}
    tensors = graph.compile_subgraph(graph.nodes, list(outputs.values()), graph.layers)(inputs)
    return {name: tensors[output].shape[-2] for name, output in outputs.items()}


@pytest.mark.parametrize(
    ("operator", "operands", "attributes", "position_count"),
    [
        ("Gather", [0], {"axis": 1}, 1),
        ("Gather", [-1], {"axis": -2}, 1),
        ("Gather", [[3, 1, 3]], {"axis": 1}, 2),
        ("Slice", [[0], [1], [1]], {}, 1),
        ("Slice", [[-1], [2**63 - 1], [1], [1]], {}, 1),
    ],
)
def test_last_block_computes_only_selected_positions(
    tmp_path, operator, operands, attributes, position_count
):
    builder = EncoderBuilder()
    output = builder.add(
        operator, builder.add_blocks(has_nan_guard=operator == "Slice"), *operands, **attributes
    )

    counts = rewrite_and_verify(builder.serialize(output), tmp_path)

    assert len(counts) == 12
    assert counts == {name: position_count if name in LAST_BLOCK_LAYERS else 5 for name in counts}


def test_static_length_allows_several_selections_and_position_dependent_constants(tmp_path):
    builder = EncoderBuilder(input_shape=("batch", 6))
    hidden = builder.add("Mul", builder.add_blocks(), builder.create_weights(6, 1))
    outputs = builder.add("Gather", hidden, 4, axis=1), builder.add("Slice", hidden, [0], [2], [1])

    counts = rewrite_and_verify(builder.serialize(*outputs), tmp_path, [(3, 6), (1, 6)])

    assert counts == {name: 3 if name in LAST_BLOCK_LAYERS else 6 for name in counts}


SEQUENCE_CONSUMERS = {
    "output": lambda builder, hidden: [builder.add("Gather", hidden, 0, axis=1), hidden],
    "mean": lambda builder, hidden: [
        builder.add("Gather", hidden, 0, axis=1),
        builder.add("ReduceMean", hidden, [1]),
    ],
    "softmax": lambda builder, hidden: [
        builder.add("Gather", builder.add("Softmax", hidden, axis=1), 0, axis=1)
    ],
    "normalization": lambda builder, hidden: [
        builder.add(
            "Gather", builder.add("LayerNormalization", hidden, np.ones(1, np.float32), axis=1), 0, axis=1
        )
    ],
    "centering": lambda builder, hidden: [
        builder.add("Gather", builder.add("Sub", hidden, builder.add("ReduceMean", hidden, [1])), 0, axis=1)
    ],
    "channel": lambda builder, hidden: [builder.add("Gather", hidden, 0, axis=2)],
    "clamped_slice": lambda builder, hidden: [builder.add("Slice", hidden, [0], [7], [1])],
    "reshape": lambda builder, hidden: [
        builder.add("Gather", builder.add("Reshape", hidden, [0, -1, 8]), 3, axis=1)
    ],
}


@pytest.mark.parametrize("name", SEQUENCE_CONSUMERS)
def test_layers_keep_all_positions_that_an_output_can_depend_on(tmp_path, name):
    builder = EncoderBuilder()
    outputs = SEQUENCE_CONSUMERS[name](builder, builder.add_blocks(1))

    assert set(rewrite_and_verify(builder.serialize(*outputs), tmp_path).values()) == {5}


def test_quantized_classifier_keeps_layer_names_and_accuracy(tmp_path):
    builder = EncoderBuilder()
    content = builder.serialize(
        builder.add_dense(builder.add("Gather", builder.add_blocks(), 0, axis=1), "head")
    )
    (tmp_path / "model.onnx").write_bytes(content)
    np.savez(tmp_path / "data.npz", **{f"x_{name}": x for name, x in create_token_batch(200, 8).items()})

    run = compress_in_process(tmp_path / "model.onnx", tmp_path / "data.npz", tmp_path / "output")

    float_macs, macs = ({x["name"]: x["macs"] for x in artifact["layers"]} for artifact in run.artifacts)
    assert float_macs.keys() == macs.keys()
    assert macs["block1.up"] < macs["block0.up"] == float_macs["block1.up"]
    inputs = create_token_batch(50, 21, seed=1)
    (actual,) = run_model((run.folder / run.artifacts[-1]["path"]).read_bytes(), inputs)
    assert compute_centered_sqnr_db(run_model(content, inputs)[0], actual) > 20


@pytest.mark.parametrize(
    ("output_operator", "removed_counts"),
    [
        (None, {"Add": 2, "Mul": 2}),
        ("block0.key", {"Add": 1, "Mul": 2}),
        ("block0.value", {"Add": 2, "Mul": 1}),
    ],
)
def test_key_bias_and_context_scales_are_folded_unless_an_output_reads_them(
    tmp_path, output_operator, removed_counts
):
    builder = EncoderBuilder()
    outputs = [builder.add_blocks()]
    outputs += [
        builder.nodes[index + 1].output[0]
        for index, x in enumerate(builder.nodes)
        if x.name == output_operator
    ]
    graph = open_model(builder.serialize(*outputs), tmp_path)
    executor = GraphExecutor(graph, wrap_arrays(list(create_token_batch(8, 6).values())))
    plan = QuantizationPlanner(executor, QuantizationSettings(())).plan_min_max()
    for node in (node for node in graph.nodes if node.op == "channel_scale"):
        plan.output_scales[node.name] = np.float32(
            builder.rng.uniform(0.5, 1, executor.shapes[node.outputs[0]][-1])
        )

    folded = graph.serialize(plan)
    with mock.patch("trimkit.formats.onnx.graph.fold_attention_constants", return_value=plan):
        unfolded = graph.serialize(plan)

    expected, actual = (
        Counter(
            node.op_type for node in onnx.load_from_string(optimize_model(x, Level.ORT_ENABLE_ALL)).graph.node
        )
        for x in (unfolded, folded)
    )
    assert expected - actual == removed_counts
    assert actual["MatMulIntegerToFloat"] == 12
    inputs = create_token_batch(3, 11)
    for expected, actual in zip(run_model(unfolded, inputs), run_model(folded, inputs), strict=True):
        assert compute_centered_sqnr_db(expected, actual) > 50
