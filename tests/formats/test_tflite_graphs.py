"""Quantization of TFLite files with unusual operators, state, subgraphs and metadata."""

import zipfile

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from support.model_builders import (
    MODES,
    TfliteModelBuilder,
    assert_close,
    check_quantization,
    create_array,
    quantize_file,
    run_file,
)
from support.planning import create_planner, measure_sqnr_db

import trimkit
from trimkit.formats.model_file import ModelFile
from trimkit.formats.tflite.files import open_graph

SAMPLES, SEQUENCES = create_array(72, 32), create_array(72, 3, 32)
KERNEL = create_array(256, 32, scale=0.2)


def build_dense_model(kernel=KERNEL):
    builder = TfliteModelBuilder()
    builder.add_dense(builder.add_input((1, 32)), kernel, (1, len(kernel)))
    return builder


@pytest.mark.parametrize("mode", MODES)
def test_tied_embedding_table_is_stored_once(mode, tmp_path):
    builder, table = TfliteModelBuilder(), create_array(300, 256)
    rows = builder.add_operator("GATHER", [table, builder.add_input((1, 5), "int32")], (1, 5, 256))
    builder.add_dense(rows, table, (1, 5, 300))
    builder.graph.tensors[-2].buffer = builder.graph.tensors[1].buffer
    builder.model.buffers.pop()
    tokens = np.random.default_rng(0).integers(0, 300, (72, 5), np.int32)
    check_quantization(builder.save(tmp_path), tokens, 0.33, mode)


@pytest.mark.parametrize("axis", [0, 1])
def test_embedding_rows_or_columns_of_small_magnitude_keep_their_precision(axis, tmp_path):
    builder, table = TfliteModelBuilder(), create_array(300, 64)
    table *= np.expand_dims(np.geomspace(1e-3, 10, table.shape[axis], dtype=np.float32), 1 - axis)
    indices = builder.add_operator(
        "RESHAPE", [builder.add_input((1, 1), "int32"), np.int32([1])], (1,), dtype="int32"
    )
    builder.add_operator("EMBEDDING_LOOKUP", [indices, table], (1, 64))
    tokens = np.arange(300, dtype=np.int32)[:, None]

    path = check_quantization(builder.save(tmp_path), tokens, 0.3)

    assert_close(table[:20].take(0, axis), run_file(path, tokens[:20])[0].take(0, axis), 0.02)


@pytest.mark.parametrize("mode", MODES)
def test_transposed_convolution(mode, tmp_path):
    builder, shape = TfliteModelBuilder(), (1, 8, 8, 32)
    options = schema.TransposeConvOptionsT(strideW=2, strideH=2)
    inputs = [np.int32(shape), create_array(32, 4, 4, 24), builder.add_input((1, 4, 4, 24))]
    builder.add_operator("TRANSPOSE_CONV", inputs, shape, options)
    check_quantization(builder.save(tmp_path), create_array(40, 4, 4, 24), 0.3, mode)


@pytest.mark.parametrize("mode", ["static", "weights"])
def test_batch_matmul_with_a_constant(mode, tmp_path):
    builder, options = TfliteModelBuilder(), schema.BatchMatMulOptionsT()
    inputs = [builder.add_input((1, 3, 32)), create_array(1, 32, 256)]
    product = builder.add_operator("BATCH_MATMUL", inputs, (1, 3, 256), options)
    builder.add_dense(product, create_array(8, 256), (1, 3, 8))
    check_quantization(builder.save(tmp_path), SEQUENCES, 0.4, mode)


def test_float16_weights_behind_dequantize(tmp_path):
    builder = TfliteModelBuilder()
    source = builder.add_input((1, 256))
    kernel = builder.add_operator("DEQUANTIZE", [create_array(64, 256, dtype=np.float16)], (64, 256))
    builder.add_dense(source, kernel, (1, 64))

    path = check_quantization(builder.save(tmp_path), create_array(72, 256), 0.6)

    assert trimkit.inspect(path)["integer_share"] == 1


def test_weights_in_if_branches(tmp_path):
    builder = TfliteModelBuilder()
    source = builder.add_input((1, 32))
    first = builder.add_operator("SLICE", [source, np.int32([0, 0]), np.int32([1, 1])], (1, 1))
    condition = builder.add_operator("GREATER", [first, np.float32([0])], (1, 1), dtype="bool")
    options = schema.IfOptionsT(thenSubgraphIndex=1, elseSubgraphIndex=2)
    builder.add_operator("IF", [condition, source], (1, 64), options)
    for scale in (1, -2):
        builder.add_subgraph()
        hidden = builder.add_dense(builder.add_input((1, 32)), KERNEL * scale, (1, 256))
        builder.add_dense(hidden, create_array(64, 256) + scale, (1, 64))
    check_quantization(builder.save(tmp_path), SAMPLES, 0.35)


def build_fused_lstm():
    builder = TfliteModelBuilder()
    source = builder.add_input((1, 3, 32), shapeSignature=[-1, 3, 32])
    kernels = [create_array(4, 48, width, scale=0.2) for width in (32, 48)]
    states = [builder.add_tensor((1, 48), isVariable=True) for _ in range(2)]
    inputs = [source, *kernels[0], *kernels[1], -1, -1, -1, *create_array(4, 48), -1, -1, *states]
    options = schema.UnidirectionalSequenceLSTMOptionsT(schema.ActivationFunctionType.TANH)
    builder.add_operator("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, (1, 3, 48), options)
    return builder


def build_resource_accumulator():
    """Return a model that adds its previous output, which a resource variable stores, to a dense layer's."""
    builder, shape = TfliteModelBuilder(), (1, 3, 256)
    options = schema.VarHandleOptionsT(container="", sharedName="total")
    builder.add_operator("CALL_ONCE", [], options=schema.CallOnceOptionsT(initSubgraphIndex=1))
    handle = builder.add_operator("VAR_HANDLE", [], (), options, "resource")
    product = builder.add_dense(builder.add_input((1, 3, 32)), KERNEL, shape)
    previous = builder.add_operator("READ_VARIABLE", [handle], shape)
    total = builder.add_operator("ADD", [product, previous], shape, schema.AddOptionsT())
    builder.add_operator("ASSIGN_VARIABLE", [handle, total])
    builder.add_subgraph()
    handle = builder.add_operator("VAR_HANDLE", [], (), options, "resource")
    builder.add_operator("ASSIGN_VARIABLE", [handle, np.ones(shape, np.float32)])
    return builder


@pytest.mark.parametrize("build_model", [build_fused_lstm, build_resource_accumulator])
def test_state_is_reset_for_each_sample(build_model, tmp_path):
    path = build_model().save(tmp_path)

    actual = trimkit.load(path).predict(SEQUENCES[:4]).outputs

    np.testing.assert_allclose(actual, run_file(path, SEQUENCES[:4])[0], atol=1e-5)
    interpreter = Interpreter(str(check_quantization(path, SEQUENCES[:40], 0.5)))
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], SEQUENCES[:1])
    outputs = []
    for _ in range(2):
        interpreter.invoke()
        outputs.append(interpreter.get_tensor(interpreter.get_output_details()[0]["index"]))
    assert not np.allclose(*outputs), "the quantized file must still update its state"


def test_argmax_output(tmp_path):
    builder = build_dense_model(KERNEL[:3])
    options = schema.ArgMaxOptionsT(schema.TensorType.INT32)
    builder.add_operator("ARG_MAX", [*builder.graph.outputs, np.int32([1])], (1,), options, "int32")
    path = builder.save(tmp_path)

    (expected,), (actual,) = run_file(path, SAMPLES), run_file(quantize_file(path, SAMPLES), SAMPLES)

    assert actual.dtype == np.int32 and np.mean(actual == expected) > 0.95


def test_constant_output_and_string_constant(tmp_path):
    builder = build_dense_model()
    (scores,), anchors = builder.graph.outputs, create_array(1, 4)
    labels = builder.add_tensor(
        (1,), "string", buffer=builder.add_buffer(np.int32([1, 12, 15]).tobytes() + b"cat")
    )
    first = builder.add_operator("GATHER", [labels, np.int32([0])], (1,), dtype="string")
    is_cat = builder.add_operator("EQUAL", [first, labels], (1,), dtype="bool")
    flag = builder.add_operator("CAST", [is_cat], (1,))
    builder.graph.outputs = [
        scores,
        flag,
        builder.add_tensor((1, 4), buffer=builder.add_buffer(anchors.tobytes())),
    ]
    check_quantization(builder.save(tmp_path), SAMPLES, 0.5)


def test_every_signature_is_kept(tmp_path):
    builder = build_dense_model()
    builder.add_subgraph()
    builder.add_dense(builder.add_input((1, 32)), KERNEL[:8], (1, 8))
    # The interpreter sorts the keys, so the main subgraph's signature is not its first.
    builder.model.signatureDefs = [
        schema.SignatureDefT(
            [schema.TensorMapT("x", graph.inputs[0])], [schema.TensorMapT("y", graph.outputs[0])], key, index
        )
        for index, (key, graph) in enumerate(zip(("score", "embed"), builder.model.subgraphs, strict=True))
    ]
    path = builder.save(tmp_path)

    interpreter = Interpreter(str(check_quantization(path, SAMPLES, 0.5)))

    for key, kernel in {"score": KERNEL, "embed": KERNEL[:8]}.items():
        assert_close(SAMPLES[:1] @ kernel.T, interpreter.get_signature_runner(key)(x=SAMPLES[:1])["y"])
    (entry,) = open_graph(path, ModelFile(path).signature).unsupported_weights
    assert (entry["layer"], entry["weights"]) == ("embed", 256)


def test_metadata_and_associated_files_are_kept_in_sparse_and_quantized_files(tmp_path):
    builder = build_dense_model(KERNEL * (np.abs(KERNEL) > 0.3))
    entries = {b"TFLITE_METADATA": b"schema", b"author": b"example", b"min_runtime_version": b"1.5.0"}
    builder.model.description = b"Tagger"
    builder.model.metadata = [schema.MetadataT(name, builder.add_buffer(v)) for name, v in entries.items()]
    path = builder.save(tmp_path)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("vocabulary.txt", "a\nb\n")

    directory = quantize_file(path, SAMPLES).parent

    assert (directory / "source.tflite").stat().st_size < path.stat().st_size / 2
    for name, expected_names in {"source": list(entries), "quantized": list(entries)[:2]}.items():
        model = schema.ModelT.InitFromPackedBuf((directory / f"{name}.tflite").read_bytes(), 0)
        actual = {entry.name: bytes(model.buffers[entry.buffer].data) for entry in model.metadata}
        assert actual == {key: entries[key] for key in expected_names} and model.description == b"Tagger"
        with zipfile.ZipFile(directory / f"{name}.tflite") as archive:
            assert archive.read("vocabulary.txt") == b"a\nb\n"


@pytest.mark.parametrize("operator_type", ["PRELU", "RELU", "RELU6", "HARD_SWISH", "ABS"])
def test_activation_does_not_take_a_file_off_xnnpack(operator_type, tmp_path):
    builder, shape = TfliteModelBuilder(), (1, 4, 4, 8)
    hidden = builder.add_dense(builder.add_input(shape), create_array(8, 8), shape)
    operands = [hidden, create_array(1, 1, 8, scale=0.3)] if operator_type == "PRELU" else [hidden]
    builder.add_dense(builder.add_operator(operator_type, operands, shape), create_array(8, 8), shape)
    planner = create_planner(builder.save(tmp_path), samples := create_array(40, *shape[1:]))
    plan = planner.plan_min_max()

    interpreter = Interpreter(model_content=planner.graph.serialize(plan))
    interpreter.allocate_tensors()

    assert [operator["op_name"] for operator in interpreter._get_ops_details()].count("DELEGATE") == 1
    assert plan.integer_nodes >= planner.graph.layers.keys()
    assert measure_sqnr_db(planner, plan, samples) > 25
