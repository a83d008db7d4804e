"""`TorchGraph` reads a float `.pt2` file, and serializes quantization plans as PT2E programs."""

import numpy as np
import pytest
from support.framework_process import run_in_framework_process
from support.torch_helpers import create_zoo_model, run_file

from trimkit.algorithms.layer import LinearLayer
from trimkit.algorithms.quantization.graph import OperatorRole
from trimkit.algorithms.quantization.parameters import QuantizationParameters
from trimkit.algorithms.quantization.plan import LayerWeights, QuantizationPlan


def open_zoo_graph(name, directory):
    from trimkit.adapters.torch.quantization.graph import open_graph

    model = create_zoo_model(name)
    model.export("native", directory / "float.pt2")
    graph, batch = (
        open_graph(directory / "float.pt2", model.signature),
        model.signature.create_example_inputs(5),
    )
    return model, graph, batch, dict(zip(graph.inputs, model.signature.to_model_layout(batch), strict=True))


def simulate_plan(graph, inputs, plan):
    """Return every tensor, computed node by node with the plan's fake quantization in NumPy."""
    values = dict(inputs)
    addends = {name for node in graph.nodes if node.op == "add" for name in node.inputs}
    # One kernel computes such a convolution and the addition, without rounding in between.
    fused = addends & {node.outputs[0] for node in graph.nodes if node.op == "conv" and not node.clip}

    def fake_quantize(name, array):
        return array if name in fused else plan.qparams[name].fake_quantize(array)

    for node in graph.nodes:
        is_integer, layers = node.name in plan.integer_nodes, graph.layers
        feed = {name: values[name] for name in node.inputs}
        if is_integer:
            feed = {name: fake_quantize(name, array) for name, array in feed.items()}
        if weights := plan.weights.get(node.name):
            bias = weights.bias
            if is_integer:
                bias = np.multiply(*weights.quantize_bias(plan.qparams[node.inputs[0]]))
            layers = {node.name: LinearLayer(weights.dequantize(), bias, layers[node.name].geometry)}
        if node.name in plan.input_scales:
            feed = {name: array * plan.input_scales[node.name] for name, array in feed.items()}
        for name, array in graph.compile_subgraph([node], node.outputs, layers)(feed).items():
            array = array * plan.output_scales[node.name] if node.name in plan.output_scales else array
            values[name] = fake_quantize(name, array) if is_integer else array
    return values


def quantize_weights(graph):
    weights = {}
    for name, layer in graph.layers.items():
        scales = np.abs(layer.matrix).max(-1).ravel() / 64
        quantized = np.rint(layer.weight.T / scales).T.astype(np.int8)
        weights[name] = LayerWeights(quantized, layer.bias, scales)
    return weights


def create_static_plan(graph, inputs):
    values = simulate_plan(graph, inputs, QuantizationPlan())
    qparams = {
        name: QuantizationParameters.from_range(array.min(), array.max()) for name, array in values.items()
    }
    for node in graph.nodes:
        if node.role == OperatorRole.DATA_MOVEMENT:
            qparams |= dict.fromkeys(node.outputs, qparams[node.inputs[0]])
    integer_nodes = {node.name for node in graph.nodes if node.role != OperatorRole.FLOAT}
    return QuantizationPlan(integer_nodes=integer_nodes, qparams=qparams, weights=quantize_weights(graph))


@pytest.mark.parametrize("name", ["Convolutions", "Sequences", "ClassToken", "SliceAssignment"])
@run_in_framework_process("torch")
def test_nodes_and_layers_compute_the_model(name, tmp_path):
    model, graph, batch, inputs = open_zoo_graph(name, tmp_path)

    values = simulate_plan(graph, inputs, QuantizationPlan())

    np.testing.assert_allclose(values[graph.outputs[0]], model.predict(batch), atol=1e-5)
    assert "batch_norm" not in {node.op for node in graph.nodes}
    for node in (node for node in graph.nodes if node.role == OperatorRole.LAYER):
        layer, source = graph.layers[node.name], values[node.inputs[0]]
        indices = np.nonzero(np.ones(layer.geometry.compute_output_shape(source.shape)))
        products = layer.geometry.extract_patches(source, indices) @ layer.matrix.transpose(0, 2, 1)
        expected = np.clip(np.hstack(products) + layer.bias, *node.clip or (None, None))
        actual = np.moveaxis(values[node.outputs[0]], layer.geometry.channel_axis, -1)[indices]
        np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("name", ["Small", "Convolutions", "Sequences"])
@run_in_framework_process("torch")
def test_a_static_plan_is_applied_exactly(name, tmp_path):
    from trimkit.adapters.torch import provider
    from trimkit.adapters.torch.inspection import describe_layers

    model, graph, batch, inputs = open_zoo_graph(name, tmp_path)
    plan, path = create_static_plan(graph, inputs), tmp_path / "int8.pt2"

    path.write_bytes(graph.serialize(plan))

    actual, expected = (
        run_file(path, model.signature, batch),
        simulate_plan(graph, inputs, plan)[graph.outputs[0]],
    )
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    np.testing.assert_array_equal(graph.compile(plan)(list(inputs.values()))[0], actual)
    first_output = provider.load_native_model(path, model.signature).predict([array[:1] for array in batch])
    np.testing.assert_allclose(first_output, actual[:1], atol=1e-5)
    stored_weights = {
        layer_info["name"]: weights for layer_info, weights in describe_layers(path, model.signature)
    }
    for layer, weights in plan.weights.items():
        np.testing.assert_array_equal(
            np.moveaxis(stored_weights[layer.partition("#")[0]], 1, -1), weights.dequantize()
        )


@pytest.mark.parametrize("mode", ["weights", "float16", "dynamic", "channel_scales"])
@run_in_framework_process("torch")
def test_plans_without_static_activation_qparams(mode, tmp_path):
    import torch

    model, graph, batch, inputs = open_zoo_graph("Small", tmp_path)
    float16_weights = {
        name: LayerWeights(x.weight.astype(np.float16), x.bias) for name, x in graph.layers.items()
    }
    plan = QuantizationPlan(weights=float16_weights if mode == "float16" else quantize_weights(graph))
    if mode == "channel_scales":
        plan.output_scales["stem.0"] = np.linspace(1, 2, 8, dtype=np.float32).reshape(8, 1, 1)
        plan.input_scales["head"] = np.linspace(1, 2, 128, dtype=np.float32)
    plan.dynamic_nodes = {"head"} if mode == "dynamic" else set()

    (path := tmp_path / "small.pt2").write_bytes(graph.serialize(plan))

    expected = simulate_plan(graph, inputs, plan)[graph.outputs[0]]
    error = np.abs(run_file(path, model.signature, batch) - expected).max()
    assert 1e-5 < error < 0.03 if mode == "dynamic" else error < 1e-5
    kernels = [tensor for tensor in torch.export.load(path).state_dict.values() if tensor.ndim in (2, 4)]
    assert [tensor.dtype for tensor in kernels] == [torch.float16 if mode == "float16" else torch.int8] * 3


@run_in_framework_process("torch")
def test_layers_are_described_from_the_file(tmp_path):
    from trimkit.adapters.torch.inspection import describe_layers

    model = create_zoo_model("Sequences")
    model.network.head.weight.data[0, :5] = 0
    model.export("native", tmp_path / "model.pt2")

    layer_info = {
        entry["name"]: entry for entry, _ in describe_layers(tmp_path / "model.pt2", model.signature)
    }

    assert (layer_info["convolution.0"]["kind"], layer_info["convolution.0"]["macs"]) == (
        "conv",
        6 * 8 * 8 * 3,
    )
    assert (layer_info["gru"]["kind"], layer_info["gru"]["macs"]) == ("recurrent", 3 * 2 * 24 * 8)
    assert layer_info["head"]["sparsity"] == pytest.approx(5 / 19)
    assert not any(entry["integer"] for entry in layer_info.values())


@pytest.mark.parametrize("dtype", ["int8", "float16"])
@run_in_framework_process("torch")
def test_weights_outside_layers_are_compressed(dtype, tmp_path):
    import torch
    from torch import nn

    from trimkit.adapters.torch.fx import archive
    from trimkit.adapters.torch.quantization.graph import open_graph
    from trimkit.core.signature import OutputSpec, Signature, TensorSpec

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.positions = nn.Embedding(50, 16), nn.Parameter(torch.randn(9, 16))
            self.upsampling, self.lstm = nn.ConvTranspose1d(9, 8, 3), nn.LSTM(18, 16, batch_first=True)

        def forward(self, tokens):
            return self.lstm(self.upsampling(self.table(tokens) + self.positions))[0]

    torch.manual_seed(0)
    network, spec = Network().eval(), TensorSpec(name="tokens", shape=(9,), dtype="int64")
    signature = Signature(inputs=(spec,), outputs=(OutputSpec(shape=(8, 16)),))
    (path := tmp_path / "model.pt2").write_bytes(archive.serialize_network(network, signature))
    graph, batch = open_graph(path, signature), signature.create_example_inputs(3)
    plan = QuantizationPlan(constant_dtypes={node.name: dtype for node in graph.nodes if node.weight_count})
    expected = network(torch.from_numpy(batch[0])).detach().numpy()

    path.write_bytes(graph.serialize(plan))

    actual = run_file(path, signature, batch)
    run_simulation = graph.compile_subgraph(graph.nodes, graph.outputs, {}, plan)
    np.testing.assert_allclose(actual, expected, atol=0.01)
    np.testing.assert_allclose(
        actual, run_simulation({graph.inputs[0]: batch[0]})[graph.outputs[0]], atol=1e-6
    )
    tensors = torch.export.load(path).state_dict.values()
    weight_count = sum(tensor.numel() for tensor in tensors if tensor.dtype == getattr(torch, dtype))
    assert weight_count == 50 * 16 + 9 * 8 * 3 + 64 * (18 + 16)
    assert [entry["weights"] for entry in graph.unsupported_weights] == [9 * 16]
