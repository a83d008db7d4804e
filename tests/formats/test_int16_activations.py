"""16-bit activations: on request in both formats, and as the fallback of a full-integer TFLite file."""

import numpy as np
import onnx
import pytest
from ai_edge_litert import schema_py_generated as schema
from support.model_builders import TfliteModelBuilder, create_array, quantize_file
from support.planning import create_planner, fit_best_plan, measure_sqnr_db
from support.random_graphs import (
    BUILDERS,
    build_random_graph,
    compute_centered_sqnr_db,
    create_parameters,
    run_outputs,
)
from tflite_micro.python.tflite_micro import runtime as micro_runtime

import trimkit
from trimkit.algorithms.quantization.learned_parameters import LearnedParameters
from trimkit.algorithms.quantization.simulation import simulate_plan
from trimkit.core.manifest import read_manifest
from trimkit.formats.model_file import ModelFile
from trimkit.formats.tflite.flatbuffer import TfliteFlatbuffer, get_dtype_name
from trimkit.formats.tflite.session import open_session

SHAPE = (1, 4, 4, 8)
SAMPLES = create_array(40, *SHAPE[1:])
FIRST, SECOND, POSITIVE = "first", "second", "positive"
PADDING, AXES = np.int32([[0, 0], [1, 1], [1, 1], [0, 0]]), np.int32([1, 2])
POOL = schema.Pool2DOptionsT(strideW=1, strideH=1, filterWidth=2, filterHeight=2)
# Operator: (operands, output shape, options).
OPERATORS = {
    **dict.fromkeys(("LOGISTIC", "TANH", "HARD_SWISH", "ABS", "RELU6"), ([FIRST], SHAPE, None)),
    **dict.fromkeys(("SQUARED_DIFFERENCE", "MAXIMUM"), ([FIRST, SECOND], SHAPE, None)),
    **dict.fromkeys(("AVERAGE_POOL_2D", "MAX_POOL_2D"), ([FIRST], SHAPE, POOL)),
    **dict.fromkeys(("MEAN", "SUM", "REDUCE_MAX"), ([FIRST, AXES], (1, 8), schema.ReducerOptionsT())),
    "RSQRT": ([POSITIVE], SHAPE, None),
    "SOFTMAX": ([FIRST], SHAPE, schema.SoftmaxOptionsT(1)),
    "LEAKY_RELU": ([FIRST], SHAPE, schema.LeakyReluOptionsT(0.1)),
    "ADD": ([FIRST, SECOND], SHAPE, schema.AddOptionsT()),
    "SUB": ([create_array(8), FIRST], SHAPE, schema.SubOptionsT()),
    "MUL": ([FIRST, create_array(8)], SHAPE, schema.MulOptionsT()),
    "BATCH_MATMUL": ([FIRST, SECOND], (1, 4, 4, 4), schema.BatchMatMulOptionsT(adjY=True)),
    "CONCATENATION": ([FIRST, SECOND], (1, 4, 4, 16), schema.ConcatenationOptionsT(3)),
    "PAD": ([FIRST, PADDING], (1, 6, 6, 8), None),
    "MIRROR_PAD": ([FIRST, PADDING], (1, 6, 6, 8), schema.MirrorPadOptionsT()),
    "RESIZE_BILINEAR": ([FIRST, np.int32([8, 8])], (1, 8, 8, 8), schema.ResizeBilinearOptionsT()),
    "SPACE_TO_DEPTH": ([FIRST], (1, 2, 2, 32), schema.SpaceToDepthOptionsT(2)),
    "LOG_SOFTMAX": ([FIRST], SHAPE, None),
    "CONV_2D": (
        [FIRST, create_array(8, 3, 3, 8), create_array(8)],
        SHAPE,
        schema.Conv2DOptionsT(strideW=1, strideH=1),
    ),
    "DEPTHWISE_CONV_2D": (
        [FIRST, create_array(1, 3, 3, 8), create_array(8)],
        SHAPE,
        schema.DepthwiseConv2DOptionsT(strideW=1, strideH=1, depthMultiplier=1),
    ),
    "TRANSPOSE_CONV": (
        [np.int32([1, 8, 8, 8]), create_array(8, 2, 2, 8), FIRST],
        (1, 8, 8, 8),
        schema.TransposeConvOptionsT(strideW=2, strideH=2),
    ),
}
INT8_ONLY = {"cpu": ("SPACE_TO_DEPTH", "LOG_SOFTMAX")}
INT8_ONLY["tflite_micro"] = (*INT8_ONLY["cpu"], "REDUCE_MAX", "MIRROR_PAD", "RESIZE_BILINEAR")


def write_operator_model(operator_type, directory):
    operands, shape, options = OPERATORS[operator_type]
    builder = TfliteModelBuilder()
    source, kernels = builder.add_input(SHAPE), create_array(2, 8, 8, scale=0.5)
    tensors = {FIRST: builder.add_dense(source, kernels[0], SHAPE)}
    if operator_type == "RSQRT":
        magnitudes = builder.add_operator("ABS", [tensors[FIRST]], SHAPE)
        tensors[POSITIVE] = builder.add_operator(
            "ADD", [magnitudes, np.float32([1])], SHAPE, schema.AddOptionsT()
        )
    elif any(operand is SECOND for operand in operands):
        tensors[SECOND] = builder.add_dense(source, kernels[1], SHAPE)
    inputs = [tensors[operand] if isinstance(operand, str) else operand for operand in operands]
    output = builder.add_operator(operator_type, inputs, shape, options)
    builder.add_dense(output, create_array(4, shape[-1]), (*shape[:-1], 4))
    return builder.save(directory)


def run_on_micro(content, samples):
    session, interpreter = (
        open_session(content),
        micro_runtime.Interpreter.from_bytes(content, arena_size=2**17),
    )
    outputs = []
    for sample in samples:
        interpreter.set_input(session.inputs[0].encode(sample[None]), 0)
        interpreter.invoke()
        outputs.append(session.outputs[0].decode(interpreter.get_output(0)))
    return np.concatenate(outputs)


def list_activation_dtypes(content):
    file = TfliteFlatbuffer.from_bytes(content)
    return {get_dtype_name(file.tensors[index]) for operator in file.operators for index in operator.outputs}


@pytest.mark.parametrize("target", INT8_ONLY)
@pytest.mark.parametrize("operator_type", OPERATORS)
def test_operator_matches_its_simulation_on_the_target(operator_type, target, tmp_path):
    path = write_operator_model(operator_type, tmp_path)
    planner = create_planner(path, SAMPLES, activation_bits=16, full_integer=True, target=target)
    plan, samples = planner.plan_min_max(), SAMPLES[:8]

    content = planner.graph.serialize(plan, integer_io=True)

    batches = [[sample[None]] for sample in samples]
    expected = np.concatenate([output for (output,) in simulate_plan(planner.executor, plan, batches)])
    if target == "cpu":
        actual = np.concatenate([open_session(content).predict_batch(batch)[0] for batch in batches])
    else:
        actual = run_on_micro(content, samples)
    has_int8 = operator_type in INT8_ONLY[target]
    assert list_activation_dtypes(content) == ({"int8", "int16"} if has_int8 else {"int16"})
    # The simulation does not round the weights of a transposed convolution as its integer kernel does.
    assert compute_centered_sqnr_db(expected, actual) > (
        35 if has_int8 or operator_type == "TRANSPOSE_CONV" else 55
    )


def test_operator_without_an_int16_kernel_runs_in_float_if_allowed(tmp_path):
    planner = create_planner(write_operator_model("LOG_SOFTMAX", tmp_path), SAMPLES, activation_bits=16)

    assert list_activation_dtypes(planner.graph.serialize(planner.plan_min_max())) == {"float32", "int16"}


@pytest.mark.parametrize("format_name", BUILDERS)
@pytest.mark.parametrize("seed", [1, 2, 4, 5, 6, 7])  # The others have a mask, which is a step function.
def test_random_graph_is_more_accurate_than_in_int8(format_name, seed, tmp_path):
    content, samples = build_random_graph(format_name, seed, 300)
    (path := tmp_path / f"model.{format_name}").write_bytes(content)
    planners = [create_planner(path, samples[:200], activation_bits=bits) for bits in (8, 16)]

    int8_sqnr, int16_sqnr = (measure_sqnr_db(x, fit_best_plan(x), samples[200:]) for x in planners)

    assert int16_sqnr > int8_sqnr + 3


@pytest.mark.parametrize("format_name", BUILDERS)
def test_equalization_crosses_hard_swish(format_name, tmp_path):
    rng, builder = np.random.default_rng(0), BUILDERS[format_name]((8,))
    gains, (kernel, bias) = np.float32([500, *[1] * 15]), create_parameters(rng, 16, 8)
    hidden = builder.add_dense(builder.input, kernel * gains[:, None], bias)
    hidden = builder.add_elementwise("HardSwish" if format_name == "onnx" else "Hard_Swish", hidden)
    kernel, bias = create_parameters(rng, 4, 16)
    content = builder.serialize([builder.add_dense(hidden, kernel / gains, bias)])
    (path := tmp_path / f"model.{format_name}").write_bytes(content)
    samples = create_array(400, 8)
    planner = create_planner(path, samples[:300], activation_bits=16, full_integer=True)

    plan = fit_best_plan(planner)

    assert measure_sqnr_db(planner, plan, samples[300:]) > 30
    assert measure_sqnr_db(planner, planner.plan_min_max(), samples[300:]) < 15
    ((simulated,),) = simulate_plan(planner.executor, plan, [[samples]])
    assert compute_centered_sqnr_db(simulated, planner.graph.compile(plan)([samples])[0]) > 40


def test_learned_plan_calibrates_16_bit_tensors(tmp_path):
    planner = create_planner(write_operator_model("TANH", tmp_path), SAMPLES, activation_bits=16)

    plan = planner.plan_learned(LearnedParameters([SAMPLES[:1]], []))

    assert {(qparams.bits, qparams.is_symmetric) for qparams in plan.qparams.values()} == {(16, True)}


def write_outlier_model(format_name, directory):
    """One channel is large between two multiplications, which equalization cannot cross."""
    rng, builder = np.random.default_rng(0), BUILDERS[format_name]((8,))
    hidden = builder.add_dense(builder.input, *create_parameters(rng, 16, 8))
    gains = np.float32([300, *[1] * 15])
    hidden = builder.add_elementwise("Mul", builder.add_elementwise("Mul", hidden, gains), 1 / gains)
    hidden = builder.add_dense(builder.add_elementwise("Relu", hidden), *create_parameters(rng, 16, 16))
    output = builder.add_dense(builder.add_elementwise("Relu", hidden), *create_parameters(rng, 4, 16))
    (path := directory / f"model.{format_name}").write_bytes(builder.serialize([output]))
    return path


def quantize_outlier_model(format_name, directory, **options):
    """Return the quantized file, and its SQNR on unseen samples."""
    samples, path = create_array(700, 8), write_outlier_model(format_name, directory)
    file = ModelFile(quantize_file(path, samples[:500], **options))
    (expected,) = run_outputs(path.read_bytes(), samples[500:])
    return file, compute_centered_sqnr_db(expected, file.predict([samples[500:]]))


def test_full_integer_falls_back_to_int16_behind_an_int8_interface(tmp_path):
    file, sqnr_db = quantize_outlier_model("tflite", tmp_path, full_integer=True)

    description = trimkit.inspect(file.path)
    assert sqnr_db > 20
    assert [spec["dtype"] for spec in (*description["inputs"], *description["outputs"])] == ["int8", "int8"]
    assert list_activation_dtypes(file.path.read_bytes()) == {"int8", "int16"}
    tensors = TfliteFlatbuffer.from_bytes(file.path.read_bytes()).tensors
    assert sum(get_dtype_name(tensor) == "int32" for tensor in tensors) >= 1, "an int8 layer must remain"
    actual = run_on_micro(file.path.read_bytes(), samples := create_array(50, 8))
    assert compute_centered_sqnr_db(file.predict([samples]), actual) > 30


@pytest.mark.parametrize("format_name", BUILDERS)
def test_recipe_with_16_bit_activations(format_name, tmp_path):
    file, sqnr_db = quantize_outlier_model(format_name, tmp_path, full_integer=True, activation_bits=16)

    assert sqnr_db > 30
    assert read_manifest(file.path).precision == "w8a16"
    if format_name == "tflite":
        assert list_activation_dtypes(file.path.read_bytes()) == {"int16"}
    else:
        model = onnx.shape_inference.infer_shapes(onnx.load(file.path), strict_mode=True)
        dtypes = {value.name: value.type.tensor_type.elem_type for value in model.graph.value_info}
        quantizers = [node for node in model.graph.node if node.op_type == "QuantizeLinear"]
        assert {dtypes[node.output[0]] for node in quantizers} == {onnx.TensorProto.INT16}
