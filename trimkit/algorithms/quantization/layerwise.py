"""Layer-wise reconstruction: refits and quantizes each layer in turn to compensate for earlier errors."""

import ctypes
import platform
from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from trimkit.algorithms.layer import LinearLayer, OutputPositions
from trimkit.algorithms.least_squares import LeastSquaresSolver, LeastSquaresTuning
from trimkit.algorithms.quantization import weight_rounding
from trimkit.algorithms.quantization.activation_plan import ActivationPlan
from trimkit.algorithms.quantization.calibration.equalization import find_shared_layers
from trimkit.algorithms.quantization.graph import GraphNode, SubgraphRunner, Tensors
from trimkit.algorithms.quantization.graph_executor import GraphExecutor
from trimkit.algorithms.quantization.plan import LayerWeights
from trimkit.core import progress
from trimkit.core.parallel import parallel_map
from trimkit.core.tokenizer_spec import SENTENCE_MODULES_PREFIX

MAX_ACTIVATION_BYTES = 1_000_000_000
"""For the live activations. Samples beyond it are added at later nodes, where tensors are smaller."""


@dataclass
class _ChunkState:
    sample_count: int
    float_tensors: Tensors
    quantized_tensors: Tensors

    def has_aligned_rows(self, name: str) -> bool:
        shape = self.float_tensors[name].shape
        return all(shape) and shape == self.quantized_tensors[name].shape


class LayerwiseReconstruction:
    def __init__(
        self,
        executor: GraphExecutor,
        plan: ActivationPlan,
        quant_max: Mapping[str, int],
        bits: int,
        per_tensor_layers: Container[str] = (),
    ) -> None:
        """`quant_max` lists the layers that get integer weights. The others are refitted in float."""
        self.executor, self.activation_plan = executor, plan
        self._quant_max, self._bits, self._per_tensor_layers = quant_max, bits, per_tensor_layers
        self._shared_layers = find_shared_layers(executor)
        """Only rounded, because refitting would untie their weights."""
        self._weights: dict[str, LayerWeights] = {}
        self._runners: dict[int, SubgraphRunner] = {}
        """By node index: the fitted nodes, for as long as there are chunks to replay through them."""
        self.sqnr_db: dict[str, float] = {}
        """Of each node's output against the float model's, including all earlier errors."""

    def fit_weights(self, indices: np.ndarray) -> dict[str, LayerWeights]:
        executor, graph = self.executor, self.executor.graph
        executor.release_segment_runners()
        pending, chunks = executor.split_chunks(indices), list[_ChunkState]()
        for index, (node, capacity) in enumerate(zip(graph.nodes, self._compute_capacities(), strict=True)):
            progress.report_progress(index, len(graph.nodes), "fitting layers")
            added, pending = pending[: capacity - len(chunks)], pending[capacity - len(chunks) :]
            if added and platform.libc_ver()[0] == "glibc":
                # glibc retains the blocks that larger tensors freed, and new chunks seldom fit them.
                ctypes.CDLL(None).malloc_trim(0)
            chunks.extend(parallel_map(self._replay_chunk, added))
            runner = executor.get_runner(index, index + 1)
            if node.name in graph.layers:
                layer = self._fit_layer(node, chunks)
                runner = graph.compile_subgraph([node], node.outputs, {node.name: layer})
            self._runners = (self._runners if pending else {}) | {index: runner}
            signal, noise = np.sum(list(parallel_map(partial(self._run_node, index), chunks)), axis=0)
            sqnr = (signal + 1e-30) / (noise + signal * 1e-15 + 1e-30)
            self.sqnr_db[node.name] = float(10 * np.log10(sqnr))
        return self._weights

    def _compute_capacities(self) -> list[int]:
        """Return, for each node, how many chunks fit in memory from there to the end of the graph."""
        executor, chunk_bytes = self.executor, []
        live_sizes = {name: executor.sizes[name] for name in executor.graph.inputs}
        for index, node in enumerate(executor.graph.nodes):
            live_sizes = executor.select_live(live_sizes, index)
            chunk_bytes.append(2 * 4 * executor.chunk_size * sum(live_sizes.values()))
            live_sizes |= {name: executor.sizes[name] for name in node.outputs}
        peak_bytes = np.maximum.accumulate(chunk_bytes[::-1])[::-1]
        return [max(int(MAX_ACTIVATION_BYTES / (peak + 1)), 1) for peak in peak_bytes]

    def _replay_chunk(self, indices: np.ndarray) -> _ChunkState:
        """Run a new chunk through the nodes that are already fitted."""
        inputs = self.executor.read_inputs(indices)
        chunk = _ChunkState(len(indices), inputs, inputs)
        for index in self._runners:
            self._run_node(index, chunk)
        return chunk

    def _run_node(self, index: int, chunk: _ChunkState) -> tuple[float, float]:
        """Run one node in float and quantized, and return the signal and noise power of its output."""
        executor, plan, node = self.executor, self.activation_plan, self.executor.graph.nodes[index]
        inputs = plan.quantize_inputs(node, chunk.quantized_tensors, executor.producers)
        actual = chunk.quantized_tensors | plan.simulate_node(node, self._runners[index], inputs)
        expected = executor.run_node(chunk.float_tensors, index)
        chunk.float_tensors = executor.select_live(expected, index + 1)
        chunk.quantized_tensors = executor.select_live(actual, index + 1)
        # Strings have no signal power, and tensors of a data-dependent size may not line up.
        if (
            expected[name := node.outputs[0]].dtype.kind in "OSU"
            or expected[name].shape != actual[name].shape
        ):
            return 0.0, 0.0
        signal, noisy = (tensors[name].ravel()[::7].astype(np.float64) for tensors in (expected, actual))
        return float(np.square(signal).sum()), float(np.square(signal - noisy).sum())

    def _fit_layer(self, node: GraphNode, chunks: list[_ChunkState]) -> LinearLayer:
        """Record the layer's stored weights, and return the equivalent float layer."""
        plan = self.activation_plan
        layer = plan.apply_channel_scales(node, self.executor.graph.layers[node.name])
        if node.name.startswith(SENTENCE_MODULES_PREFIX) and node.name not in self._quant_max:
            # sentence-transformers runs this layer with its original weights, so it is not refitted.
            return self._record_weights(node, layer, LayerWeights(layer.weight, layer.bias))
        # After NMS, the input may have no rows, or other rows than in the float model.
        chunks = [chunk for chunk in chunks if chunk.has_aligned_rows(node.inputs[0])]
        if not chunks:
            solver = LeastSquaresSolver(layer, 1, LeastSquaresTuning(max_gram_size=0))
            return self._record_weights(node, layer, self._quantize_weights(node, solver))
        solver = LeastSquaresSolver(layer, sum(chunk.sample_count for chunk in chunks))
        positions = [
            solver.sample_positions(self._get_layer_input(node, chunk.float_tensors), chunk.sample_count)
            for chunk in chunks
        ]
        sample = partial(self._sample_errors, node, self._find_residual(node, chunks[0].float_tensors))
        for errors in parallel_map(lambda pair: sample(*pair), zip(chunks, positions, strict=True)):
            solver.add_errors(*errors)
        weights = self._quantize_weights(node, solver)
        if node.name not in self._shared_layers:
            weights = replace(weights, bias=solver.compute_bias(weights.dequantize()))
        return self._record_weights(node, layer, weights)

    def _record_weights(self, node: GraphNode, layer: LinearLayer, weights: LayerWeights) -> LinearLayer:
        self._weights[node.name] = weights
        layer = replace(layer, weight=weights.dequantize(), bias=weights.bias)
        return self.activation_plan.apply_channel_scales(node, layer, exponent=-1)

    def _quantize_weights(self, node: GraphNode, solver: LeastSquaresSolver) -> LayerWeights:
        layer, plan = solver.layer, self.activation_plan
        quant_max, bits = self._quant_max.get(node.name), self._bits
        input_qparams = plan.qparams[node.inputs[0]] if node.name in plan.assignment.integer_nodes else None
        is_paired = weight_rounding.can_pair_channels(layer.weight, quant_max or 127, bits)
        options = {"is_paired": is_paired, "is_per_tensor": node.name in self._per_tensor_layers}
        if node.name in self._shared_layers or not solver.has_covariance:
            if not quant_max:
                return LayerWeights(layer.weight, layer.bias)
            return weight_rounding.quantize_round_to_nearest(
                layer.weight, layer.bias, quant_max, bits, input_qparams, None, **options
            )
        nonzero = layer.matrix != 0
        fitted = solver.solve(mask=None if nonzero.mean() > 0.99 else nonzero)
        if not quant_max:
            return LayerWeights(fitted.weight * (layer.weight != 0), fitted.bias)
        values, scales = weight_rounding.quantize_gptq(
            fitted.matrix, fitted.bias, solver.hessian, nonzero, quant_max, bits, input_qparams, **options
        )
        return LayerWeights(values.reshape(layer.weight.shape), fitted.bias, scales, bits)

    def _get_layer_input(self, node: GraphNode, tensors: Tensors) -> np.ndarray:
        layer, values = self.executor.graph.layers[node.name], tensors[node.inputs[0]]
        return values if layer.geometry.kernel else values.reshape(-1, layer.weight.shape[-1])

    def _find_residual(self, node: GraphNode, live: Tensors) -> str | None:
        """Return the `live` tensor that is added to `node`'s output. The layer can cancel its error too."""
        consumers, shapes = self.executor.consumers[node.outputs[0]], self.executor.shapes
        if node.clip or len(consumers) != 1 or consumers[0].op != "add":
            return None
        operands = (name for name in consumers[0].inputs if name in live)
        return next((name for name in operands if shapes.get(name) == shapes[node.outputs[0]]), None)

    def _sample_errors(
        self, node: GraphNode, residual: str | None, chunk: _ChunkState, positions: OutputPositions
    ) -> tuple[np.ndarray, np.ndarray | None, np.ndarray]:
        """Return the arguments of `LeastSquaresSolver.add_errors` at `positions`, with channel scales."""
        layer, scales = self.executor.graph.layers[node.name], self.activation_plan.channel_scales
        geometry = layer.geometry
        inputs = self.activation_plan.quantize_inputs(node, chunk.quantized_tensors, self.executor.producers)
        patches = geometry.extract_patches(self._get_layer_input(node, inputs), positions)
        float_input = self._get_layer_input(node, chunk.float_tensors)
        input_errors, errors = geometry.extract_patches(float_input, positions) - patches, None
        if residual:
            expected, actual = (
                geometry.gather_outputs(x if geometry.kernel else x.reshape(-1, len(layer.bias)), positions)
                for x in (chunk.float_tensors[residual], chunk.quantized_tensors[residual])
            )
            errors = expected - actual
            if node.outputs[0] in scales:
                errors *= scales[node.outputs[0]].reshape(geometry.groups, 1, -1)
        if node.inputs[0] in scales:
            input_scales = layer.broadcast_input_channels(scales[node.inputs[0]])
            patches, input_errors = patches * input_scales, input_errors * input_scales
        return patches, errors, input_errors
