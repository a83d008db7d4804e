"""Implements `ModelGraph` for a float `.pt2` file."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import fx

from trimkit.adapters.torch.fx import archive, deserialize
from trimkit.adapters.torch.fx.folding import AffineLayer
from trimkit.adapters.torch.fx.nodes import FoldedModel, list_constants
from trimkit.adapters.torch.outputs import list_outputs, to_numpy
from trimkit.adapters.torch.weights import to_array, to_tensor
from trimkit.algorithms.layer import LayerGeometry, LinearLayer
from trimkit.algorithms.quantization.graph import (
    CompiledModel,
    GraphNode,
    OperatorRole,
    SubgraphRunner,
    Tensors,
    list_external_inputs,
)
from trimkit.algorithms.quantization.plan import QuantizationPlan
from trimkit.core.signature import Signature


def open_graph(path: Path, signature: Signature) -> TorchGraph:
    return TorchGraph(FoldedModel(archive.read_program(path), signature))


class TorchGraph:
    weight_quant_max = 64
    """x86 kernels without VNNI accumulate pairs of uint8 * int8 products in 16 bits."""
    supports_channel_scales = True
    has_int16_kernels = False
    batch_size: int | None = None

    def __init__(self, folded: FoldedModel) -> None:
        self._folded = folded
        self.nodes, self.inputs, self.outputs = folded.nodes, folded.inputs, folded.outputs
        self.unsupported_weights = folded.inventory.unsupported_weights
        layers = {
            node.name: _convert_layer(folded.layers[node.name], folded.shapes[node.inputs[0]])
            for node in self.nodes
            if node.role == OperatorRole.LAYER
        }
        self.layers = folded.inventory.tie_layers(layers)

    def compile_subgraph(
        self,
        nodes: Sequence[GraphNode],
        outputs: Sequence[str],
        layers: Mapping[str, LinearLayer],
        plan: QuantizationPlan | None = None,
    ) -> SubgraphRunner:
        folded, inputs = self._folded, list_external_inputs(nodes)
        graph, attributes = fx.Graph(), deserialize.get_state_tensors(folded.module)
        copies = {name: graph.placeholder(name) for name in inputs}

        def copy_node(fx_node: fx.Node) -> fx.Node:
            if fx_node.name not in copies:
                copies[fx_node.name] = graph.node_copy(fx_node, copy_node)
            return copies[fx_node.name]

        for index, node in enumerate(nodes):
            main_node, *_ = (copy_node(fx_node) for fx_node in folded.fx_nodes[node.name])
            if node.role == OperatorRole.LAYER:
                layer, main_node.target = layers[node.name], f"_layer_{index}"
                weight, bias = to_tensor(layer.weight).float(), torch.tensor(layer.bias).float()
                attributes[main_node.target] = AffineLayer(weight, bias, folded.layers[node.name].settings)
            for constant in list_constants(main_node):
                if plan and (compressed := folded.inventory.compress(node.name, constant.target, plan)):
                    attributes[constant.target] = torch.from_numpy(compressed.dequantize())
        nodes_by_name = {fx_node.name: fx_node for fx_node in folded.module.graph.nodes}
        graph.output([copy_node(nodes_by_name[name]) for name in outputs])
        module = deserialize.assemble_module(graph, attributes)

        def run_module(tensors: Mapping[str, np.ndarray]) -> Tensors:
            results = _run_module(module, [tensors[name] for name in inputs])
            return {name: result.detach().numpy() for name, result in zip(outputs, results, strict=True)}

        return run_module

    def serialize(self, plan: QuantizationPlan, integer_io: bool = False) -> bytes:
        """Return a PT2E program. Its inputs and outputs are always float."""
        return archive.serialize_network(self._apply_plan(plan), self._folded.signature)

    def compile(self, plan: QuantizationPlan, threads: int | None = None) -> CompiledModel:
        module = self._apply_plan(plan)

        def run_module(batch: Sequence[np.ndarray]) -> list[np.ndarray]:
            previous_threads = torch.get_num_threads()
            torch.set_num_threads(threads or previous_threads)
            try:
                return list(map(to_numpy, list_outputs(_run_module(module, batch), self._folded.signature)))
            finally:
                torch.set_num_threads(previous_threads)

        return run_module

    def _apply_plan(self, plan: QuantizationPlan) -> fx.GraphModule:
        from trimkit.adapters.torch.export import pt2e

        return pt2e.apply_plan(self._folded, plan)


@torch.no_grad()
def _run_module(module: fx.GraphModule, arrays: Sequence[np.ndarray]) -> Any:
    return module(*(torch.from_numpy(np.require(array, requirements="W")) for array in arrays))


def _convert_layer(layer: AffineLayer, input_shape: tuple[int, ...]) -> LinearLayer:
    geometry, kernel = LayerGeometry(), tuple(layer.weight.shape[2:])
    if kernel:
        stride, padding, dilation, groups = layer.settings.values()

        def broadcast_to_axes(sizes: Sequence[int]) -> tuple[int, ...]:
            return tuple(np.broadcast_to(sizes, len(kernel)).tolist())

        pads = tuple((size, size) for size in broadcast_to_axes([0] if isinstance(padding, str) else padding))
        geometry = LayerGeometry(
            kernel, broadcast_to_axes(stride), broadcast_to_axes(dilation), pads, groups, channel_axis=1
        )
        if padding == "same":
            geometry = geometry.with_same_padding(input_shape[2:])
    return LinearLayer(to_array(layer.weight), layer.bias.detach().numpy().copy(), geometry)
