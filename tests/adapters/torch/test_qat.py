"""Quantization-aware training in PyTorch produces a float model with fake-quantized weights."""

import numpy as np
import pytest
from support.framework_process import run_in_framework_process
from support.torch_helpers import create_zoo_model

from trimkit.adapters.protocols.qat import get_weight_quant_range
from trimkit.adapters.protocols.training import StepBlock, TrainerSettings
from trimkit.algorithms.pruning.magnitude import get_nonzero_masks
from trimkit.algorithms.quantization.graph import OperatorRole
from trimkit.algorithms.quantization.learned_parameters import compute_fingerprint
from trimkit.algorithms.training.losses import LossTerm
from trimkit.options.quantize import QuantizeOptions


def is_quantized(values, quant_min, quant_max):
    """Whether some scale maps all of `values` to integers in [quant_min, quant_max]."""
    candidates = values[None] / np.abs(values).max() * np.arange(1, -quant_min + 1)[:, None]
    is_integer = np.abs(candidates - np.rint(candidates)).max(1) < 1e-3
    return bool(np.any(is_integer & (candidates.max(1) < quant_max + 0.5)))


@pytest.mark.parametrize("bits", [8, 3])
@run_in_framework_process("torch")
def test_qat_preserves_masks_and_qparams_match_the_onnx_file(bits, tmp_path):
    from trimkit.adapters.torch import provider
    from trimkit.adapters.torch.pruning import kernels
    from trimkit.adapters.torch.quantization import qat
    from trimkit.adapters.torch.training import trainer as torch_trainer
    from trimkit.formats.registry import get_graph_format

    model = create_zoo_model("Small")
    model.network.head.weight.data[:, ::2] = 0
    (images,) = model.signature.create_example_inputs(256)
    float_outputs = model.predict([images])
    labels = (float_outputs - float_outputs.mean(0)).argmax(1)
    options = QuantizeOptions(mode="qat", weight_bits=bits, activation_bits=bits)
    qat_model = qat.prepare_qat(model, iter([[images[:64]], [images[64:]]]), options)
    initial = qat_model.finalize()[1]

    terms = (LossTerm(0, "cross_entropy", "logits", float_outputs.shape[1]),)
    with torch_trainer.open_trainer(
        qat_model, TrainerSettings(terms, "adam", 0.9, 0, 0, "tiny", 80)
    ) as trainer:
        trainer.set_masks(get_nonzero_masks(kernels.get_kernels(qat_model)))
        steps = [images.reshape(8, 32, 8, 8, 3)], [[labels.reshape(8, 32)]], None
        losses = [trainer.train_block(StepBlock(8 * i, np.full(8, 3e-3), *steps, 0)) for i in range(10)]
    finalized, learned = qat_model.finalize()
    finalized.save(tmp_path)
    signature = provider.load_model(tmp_path).export("onnx", tmp_path / "model.onnx")

    assert losses[-1] < 0.8 * losses[0]
    np.testing.assert_array_equal(model.predict([images]), float_outputs)
    assert [entry[1] for entry in learned.qparams] != [entry[1] for entry in initial.qparams]
    graph = get_graph_format("onnx").open_graph(tmp_path / "model.onnx", signature)
    assert not graph.layers["head"].weight[:, ::2].any()
    for layer in graph.layers.values():
        quant_range = get_weight_quant_range(bits, layer.is_depthwise)
        assert all(is_quantized(channel.ravel(), *quant_range) for channel in layer.weight)
    layer_inputs = {node.name: node.inputs[0] for node in graph.nodes if node.role == OperatorRole.LAYER}
    probe = dict(zip(graph.inputs, signature.to_model_layout(learned.probe), strict=True))
    computed_names = sorted(set(layer_inputs.values()) - set(probe))
    values = probe | graph.compile_subgraph(graph.nodes, computed_names, graph.layers)(probe)
    qparams = learned.match_tensors({name: compute_fingerprint(array) for name, array in values.items()})
    input_bits = {name: qparams[tensor].bits for name, tensor in layer_inputs.items()}
    assert input_bits == {"stem.0": 8, "depthwise": bits, "head": 8}


@pytest.mark.parametrize(("name", "excluded_layer"), [("Convolutions", "gate.1"), ("Sequences", "head")])
@run_in_framework_process("torch")
def test_qat_model_is_close_to_float_and_skips_excluded_layers(name, excluded_layer):
    import torch

    from trimkit.adapters.torch.quantization import qat

    model = create_zoo_model(name)
    batch = model.signature.create_example_inputs(16)

    qat_model = qat.prepare_qat(model, [batch], QuantizeOptions(mode="qat", exclude=[excluded_layer]))
    finalized, _ = qat_model.finalize()

    assert 0 < np.abs(qat_model.predict(batch) - model.predict(batch)).max() < 0.05
    assert 0 < np.abs(finalized.predict(batch) - model.predict(batch)).max() < 0.05
    assert torch.equal(*(x.network.get_submodule(excluded_layer).weight for x in (finalized, model)))
