"""Implements `FrameworkQuantizerAdapter` with torchao's PT2E flow and its default x86 observers."""

from operator import attrgetter

import torch
from torch import fx
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer.x86_inductor_quantizer import (
    X86InductorQuantizer,
    get_default_x86_inductor_quantization_config,
)

from trimkit.adapters.protocols.framework_quantizer import QuantizerInputs
from trimkit.adapters.torch.fx import archive, deserialize
from trimkit.adapters.torch.fx.modules import CONVOLUTIONS
from trimkit.adapters.torch.inference import inference_mode, to_input_tensors
from trimkit.adapters.torch.loading.parametrizations import merge_parametrizations
from trimkit.adapters.torch.model import TorchModel
from trimkit.core.errors import StageError


def quantize_model(inputs: QuantizerInputs) -> bytes:
    signature = inputs.signature
    network = merge_parametrizations(TorchModel.load(inputs.model_directory).network)
    with inference_mode(network):
        program = archive.capture_network(network, signature)
    # With 8-bit activations, the compiled kernels saturate on x86 CPUs without VNNI.
    config = get_default_x86_inductor_quantization_config(reduce_range=True)
    module = program.module(check_guards=False)
    weight_names = {node.name: node.args[1].target for node in module.graph.nodes if _is_layer(node)}
    observed = prepare_pt2e(module, X86InductorQuantizer().set_global(config))
    with torch.no_grad():
        for batch in inputs.batches:
            observed(*to_input_tensors(signature, batch))
    return archive.serialize_network(_rebuild_module(convert_pt2e(observed), weight_names), signature)


def _is_layer(node: fx.Node) -> bool:
    return deserialize.get_operator_name(node) in ("linear", *CONVOLUTIONS) and node.args[1].op == "get_attr"


def _rebuild_module(module: fx.GraphModule, weight_names: dict[str, str]) -> fx.GraphModule:
    """Return a plain module in which each int8 constant has the name of the float weight that it replaces.

    `weight_names` has the name of each layer's weight, by node name.
    """
    graph = module.graph
    constants = {node.target: attrgetter(node.target)(module) for node in graph.find_nodes(op="get_attr")}
    weights = [x for x in graph.nodes if deserialize.get_operator_name(x) == "dequantize_per_channel"]
    if not weights:
        raise StageError("PT2E quantizes no layer of this model. Try `quantizer: trimkit`.")
    for weight in weights:
        constant, name = weight.args[0], weight_names.get(next(iter(weight.users)).name)
        # A tied embedding table still reads the float weight.
        if name and name not in constants:
            constants[name], constant.target = constants[constant.target], name
    graph.set_codegen(fx.CodeGen())
    outputs = graph.output_node().args[0]
    graph.output_node().args = (outputs[0] if len(outputs) == 1 else tuple(outputs),)
    return deserialize.assemble_module(graph, constants)
