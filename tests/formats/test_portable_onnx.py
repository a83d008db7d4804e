"""`target: portable` files: TensorRT's documented rules, and their results on OpenVINO and onnxruntime."""

import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper
from support import in_process, openvino_runtime
from support.model_builders import build_onnx, create_array, run_file, save_onnx
from support.planning import create_planner, measure_sqnr_db
from support.random_graphs import build_random_graph, compute_centered_sqnr_db

import trimkit
from trimkit.algorithms.quantization.simulation import simulate_plan
from trimkit.formats.onnx.operators import get_attribute

IMAGES = create_array(160, 3, 16, 16) / 2 + create_array(160, 3, 1, 1)
CONVOLUTION_COUNT = 6
LAYER_TYPES = ("Conv", "Gemm", "MatMul")


def build_resnet():
    def create_kernel(*shape):
        return create_array(*shape, scale=np.sqrt(2 / np.prod(shape[1:])))

    return build_onnx(
        """resnet (float[n, 3, 16, 16] x) => (float[n, 10] y) {
            [stem] a = Conv <pads = [1, 1, 1, 1]> (x, stem_kernel, bias16)
            b = Relu(a)
            pooled = MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (b)
            [first] c = Conv <pads = [1, 1, 1, 1]> (pooled, first_kernel, bias16)
            d = Relu(c)
            [second] e = Conv <pads = [2, 2, 2, 2]> (d, second_kernel, bias16)
            f = Add(e, pooled)
            block = Relu(f)
            [third] g = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (block, third_kernel, bias32)
            h = Relu(g)
            [fourth] i = Conv <pads = [1, 1, 1, 1]> (h, fourth_kernel, bias32)
            [shortcut] j = Conv <strides = [2, 2]> (block, shortcut_kernel, bias32)
            k = Add(i, j)
            l = Relu(k)
            m = GlobalAveragePool(l)
            features = Flatten(m)
            [head] y = Gemm <transB = 1> (features, head_kernel, bias10)
        }""",
        stem_kernel=create_kernel(16, 3, 3, 3),
        first_kernel=create_kernel(16, 16, 3, 3),
        second_kernel=create_kernel(16, 16, 5, 5),
        third_kernel=create_kernel(32, 16, 3, 3),
        fourth_kernel=create_kernel(32, 32, 3, 3),
        shortcut_kernel=create_kernel(32, 16, 1, 1),
        head_kernel=create_kernel(10, 32),
        **{f"bias{count}": create_array(count, scale=0.1) for count in (10, 16, 32)},
    )


def quantize_resnet(directory, io="float", **options):
    """Return the paths of the float file and of the portable one, and the latter's entry in results.json."""
    path = save_onnx(build_resnet(), directory)
    np.savez(directory / "data.npz", x=IMAGES[32:])
    recipe = {
        "target": "portable",
        "data": {"source": "arrays", "path": str(directory / "data.npz"), "layout": "channels_first"},
        "model": {"file": str(path)},
        "stages": [{"stage": "quantize", **options}, {"stage": "export", "from": "quantize", "io": io}],
    }
    (artifact,) = in_process.run_in_process(recipe, directory / "out").artifacts
    return path, directory / "out" / artifact["path"], artifact


def assert_follows_tensorrt_rules(model):
    """The rules of "Explicit Quantization" in TensorRT's manual, and the types that its ONNX parser takes."""
    onnx.checker.check_model(model, full_check=True)
    graph = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    dtypes = {value.name: value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.input)}
    dtypes |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    assert not {TensorProto.UINT8, TensorProto.INT4, TensorProto.INT16} & set(dtypes.values())
    for node in graph.node:
        assert not node.domain
        if node.op_type not in ("QuantizeLinear", "DequantizeLinear"):
            assert TensorProto.INT8 not in map(dtypes.get, node.input), node
            continue
        scale, zero_point = constants[node.input[1]], constants[node.input[2]]
        assert (scale.dtype, zero_point.dtype) == (np.float32, np.int8)
        assert (scale > 0).all()
        assert not zero_point.any()
        if node.input[0] not in constants:
            assert scale.ndim == 0, "an activation has one scale"
            continue
        assert constants[node.input[0]].min() >= -127
        for layer in (other for other in graph.node if node.output[0] in other.input):
            assert layer.op_type in LAYER_TYPES
            assert layer.input[1] == node.output[0], "a bias stays in float"
            assert get_attribute(node, "axis", 1) == (layer.op_type == "MatMul"), (
                "scales are per output channel"
            )


@pytest.mark.parametrize("effort", ["fast", "best"])
def test_openvino_runs_every_convolution_in_integers_with_onnxruntimes_results(effort, tmp_path):
    float_path, path, artifact = quantize_resnet(tmp_path, effort=effort, full_integer=True)

    compiled = openvino_runtime.compile_model(path, IMAGES[:32].shape)

    precisions = openvino_runtime.list_kernel_precisions(compiled, "Convolution")
    assert [precision in ("u8", "i8") for precision in precisions] == [True] * CONVOLUTION_COUNT
    (expected,), (actual,) = run_file(float_path, IMAGES[:32]), run_file(path, IMAGES[:32])
    assert compute_centered_sqnr_db(expected, actual) > 24
    assert compute_centered_sqnr_db(actual, compiled([IMAGES[:32]])[0]) > 30
    assert (artifact["precision"], artifact["integer_share"]) == ("int8", 1)
    assert_follows_tensorrt_rules(model := onnx.load(path))
    assert not {"Transpose", "Pad", "Reshape"} & {node.op_type for node in model.graph.node}, "pixel packing"


def test_openvino_is_imported_without_telemetry():
    assert not [
        name for name, module in sys.modules.items() if module and "openvino" in name and "telemetry" in name
    ]


def test_excluded_layer_stays_in_float_on_onnxruntime(tmp_path):
    _, path, artifact = quantize_resnet(tmp_path, effort="fast", exclude=["second"])

    assert [layer["name"] for layer in artifact["layers"] if not layer["integer"]] == ["second"]
    assert_follows_tensorrt_rules(onnx.load(path))


def test_integer_inputs_are_signed(tmp_path):
    _, path, _ = quantize_resnet(tmp_path, io="integer", effort="fast")

    (spec,) = trimkit.inspect(path)["inputs"]
    assert (spec["dtype"], spec["quantization"]["zero_point"]) == ("int8", 0)


@pytest.mark.parametrize("seed", range(10))
def test_random_graph_follows_the_rules_and_runs_on_both_runtimes(seed, tmp_path):
    content, samples = build_random_graph("onnx", seed, 100)
    (path := tmp_path / "model.onnx").write_bytes(content)
    planner = create_planner(path, samples, target="portable")
    plan = planner.plan_weight_only(is_dynamic=False) if seed % 5 == 0 else planner.plan_min_max()

    path.write_bytes(planner.graph.serialize(plan))

    assert_follows_tensorrt_rules(onnx.load(path))
    ((expected, *_),) = simulate_plan(planner.executor, plan, [[samples]])
    compiled = openvino_runtime.compile_model(path, samples.shape)
    for actual in (run_file(path, samples)[0], compiled([samples])[0]):
        assert compute_centered_sqnr_db(expected, actual) > 18


def test_embedding_and_gated_activations(tmp_path):
    model = build_onnx(
        """text (int64[n, 6] tokens) => (float[n, 6, 50] y) {
            rows = Gather(table, tokens)
            a = MatMul(rows, kernel)
            b = HardSwish(a)
            c = MatMul(b, kernel)
            gate = Sigmoid(c)
            d = Mul(c, gate)
            transposed = Transpose(table)
            y = MatMul(d, transposed)
        }""",
        table=create_array(50, 16),
        kernel=create_array(16, 16, scale=0.3),
    )
    tokens = np.random.default_rng(0).integers(0, 50, (64, 6))
    planner = create_planner(save_onnx(model, tmp_path), tokens, target="portable")

    plan = planner.plan_min_max()

    assert_follows_tensorrt_rules(onnx.load_from_string(planner.graph.serialize(plan)))
    assert measure_sqnr_db(planner, plan, tokens) > 22


@pytest.mark.parametrize(
    "options", [{"mode": "dynamic"}, {"activation_bits": 16}, {"weight_bits": 4}], ids=str
)
def test_other_precisions_are_refused(options, tmp_path):
    with pytest.raises(trimkit.InputError, match=rf"`target: portable`.*`{next(iter(options))}"):
        quantize_resnet(tmp_path, **options)
