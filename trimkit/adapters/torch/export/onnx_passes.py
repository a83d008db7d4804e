"""The onnx-ir passes that follow `torch.onnx.export`."""

from collections.abc import Callable, Sequence

import numpy as np
import onnxruntime
import torch
from onnx_ir.passes.common import NameFixPass
from onnxscript import ir, optimizer, rewriter
from onnxscript.rewriter.rules import common

from trimkit.adapters.dynamic_axes import to_model_axes
from trimkit.adapters.torch.export.conversion import ReferenceCase
from trimkit.core.signature import InputArrays, Signature

MAX_FILE_BYTES = 2**31
_LAYER_OPERATORS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_DATA_DEPENDENT_OPERATORS = ("NonZero", "Compress", "Unique", "NonMaxSuppression", "If", "Loop")
_BATCH_NORM_RULES = [
    common.fuse_batchnorm_into_conv_rule,
    common.fuse_batchnorm_into_conv_transpose_rule,
    common.fuse_batchnorm_into_gemm_rule,
]


def optimize_model(model: ir.Model, signature: Signature, cases: Sequence[ReferenceCase]) -> None:
    NameLayersPass()(model)
    rewriter.rewrite(model, _BATCH_NORM_RULES)
    NameLayersPass()(model)
    _fold_constants(model)
    NameLayersPass()(model)  # Removing a zero bias creates a new node.
    NameFixPass()(model)  # A layer that is called twice has two nodes, whose names must differ.
    NameInputAxesPass(signature)(model)
    axes = (
        (value, axis)
        for value, spec in zip(model.graph.inputs, signature.inputs, strict=True)
        for axis in (0, *to_model_axes(spec))
    )
    if all(value.shape.is_dynamic(axis) for value, axis in axes):
        FreezeReshapesPass(signature, cases)(model)
    ir.passes.Sequential(DeclareOutputsPass(signature, cases), ClearMetadataPass())(model)


def create_runner(content: bytes, signature: Signature) -> Callable[[InputArrays], InputArrays]:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    names = [spec.name for spec in signature.inputs]
    return lambda batch: session.run(None, dict(zip(names, signature.to_model_layout(batch), strict=True)))


class NameLayersPass(ir.passes.InPlacePass):
    """Names each convolution and dense node after its weight, which carries the user's layer name."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        layers = [node for node in model.graph if node.op_type in _LAYER_OPERATORS]
        for node in layers:
            weight = node.inputs[1]
            if (producer := weight.producer()) and producer.op_type == "Transpose":
                weight = producer.inputs[0]
            if weight.is_initializer() and weight.name.endswith("weight"):
                node.name = weight.name.removesuffix(".weight")
        return ir.passes.PassResult(model, modified=bool(layers))


class NameInputAxesPass(ir.passes.InPlacePass):
    """Gives the signature's names to the input axes that the exporter kept dynamic."""

    def __init__(self, signature: Signature) -> None:
        self.signature = signature

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        for value, spec in zip(model.graph.inputs, self.signature.inputs, strict=True):
            names = {0: "batch", **to_model_axes(spec)}
            sizes = enumerate(value.shape)
            value.shape = ir.Shape([size if isinstance(size, int) else names[axis] for axis, size in sizes])
        return ir.passes.PassResult(model, modified=True)


class FreezeReshapesPass(ir.passes.InPlacePass):
    """Replaces computed target shapes, as from `x.view(x.size(0), -1)`, by constants with at most one -1."""

    def __init__(self, signature: Signature, cases: Sequence[ReferenceCase]) -> None:
        self.signature, self.cases = signature, cases

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        excluded_nodes = _find_data_dependent_nodes(model.graph)
        nodes = [x for x in model.graph if x.op_type == "Reshape" and x.inputs[1].const_value is None]
        if not (nodes := [node for node in nodes if node not in excluded_nodes]):
            return ir.passes.PassResult(model, modified=False)
        shapes = self._trace_shapes(model, [value for x in nodes for value in (x.inputs[0], x.outputs[0])])
        for node, sources, results in zip(nodes, shapes[::2], shapes[1::2], strict=True):
            if len(set(map(len, results))) > 1:
                continue
            target = self._derive_target(node, sources, results)
            if target.count(-1) <= 1:
                tensor = ir.tensor(np.array(target, np.int64))
                constant = ir.val(f"{node.outputs[0].name}.shape", const_value=tensor)
                model.graph.register_initializer(constant)
                node.replace_input_with(1, constant)
                node.attributes.pop("allowzero", None)
        _fold_constants(model)
        return ir.passes.PassResult(model, modified=True)

    def _trace_shapes(self, model: ir.Model, values: Sequence[ir.Value]) -> list[Sequence[np.ndarray]]:
        """Return the shapes of each of `values`, one per case."""
        probe = ir.to_proto(model)
        del probe.graph.output[:]
        for index, value in enumerate(values):
            probe.graph.node.add(op_type="Shape", input=[value.name], output=[f"probe:{index}"])
            probe.graph.output.add(name=f"probe:{index}")
        run_probe = create_runner(probe.SerializeToString(), self.signature)
        return list(zip(*(run_probe(case.inputs) for case in self.cases), strict=True))

    def _derive_target(
        self, node: ir.Node, sources: Sequence[np.ndarray], results: Sequence[np.ndarray]
    ) -> list[int]:
        """Return a size for each constant axis, 0 for one that is copied from the input, and else -1."""
        axes = list(zip(*results, strict=True))
        if not self.signature.dynamic_sizes:
            return [int(sizes[0]) if len(set(sizes)) == 1 else -1 for sizes in axes]
        # A size can be equal in every case and still depend on a dynamic axis, as `min(length, 512)` does.
        target = _get_constant_entries(node.inputs[1], len(axes))
        source_axes = list(zip(*sources, strict=False))
        for axis, sizes in enumerate(axes):
            if target[axis] < 0 and len(set(sizes)) > 1 and source_axes[axis : axis + 1] == [sizes]:
                target[axis] = 0
        return target


def _get_constant_entries(shape: ir.Value, rank: int) -> list[int]:
    """Return the positive constants of a concatenated `shape`, with -1 for every other entry."""
    producer = shape.producer()
    if producer is None or producer.op_type != "Concat":
        return [-1] * rank
    pieces = ([-1] if x.const_value is None else x.const_value.numpy().tolist() for x in producer.inputs)
    entries = [size if size > 0 else -1 for piece in pieces for size in piece]
    return entries if len(entries) == rank else [-1] * rank


def _find_data_dependent_nodes(graph: ir.Graph) -> set[ir.Node]:
    """Return the nodes whose shapes may depend on the values of the inputs."""
    nodes: set[ir.Node] = set()
    for node in graph:
        if node.op_type in _DATA_DEPENDENT_OPERATORS or any(x and x.producer() in nodes for x in node.inputs):
            nodes.add(node)
    return nodes


class DeclareOutputsPass(ir.passes.InPlacePass):
    """Gives each output a value of its own, with the signature's name, sizes and axis names."""

    def __init__(self, signature: Signature, cases: Sequence[ReferenceCase]) -> None:
        self.signature, self.cases = signature, cases

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        graph, specs = model.graph, self.signature.outputs
        names = {spec.name for spec in specs}
        for value in (*graph.initializers.values(), *(x for node in graph for x in node.outputs)):
            if value.name in names:
                value.name = f"{value.name}:internal"
        for index, (spec, output) in enumerate(zip(specs, list(graph.outputs), strict=True)):
            if output.producer() is None or output.name in names:
                graph.append(identity := ir.node("Identity", [output]))
                identity.outputs[0].type = output.type
                graph.outputs[index] = output = identity.outputs[0]
            output.name, output.shape = spec.name, self._derive_shape(index, graph.inputs[0].shape[0])
        return ir.passes.PassResult(model, modified=True)

    def _derive_shape(self, index: int, batch_size: int | ir.SymbolicDim) -> ir.Shape:
        spec = self.signature.outputs[index]
        # The case with one sample comes first, and lacks axes if the model calls `squeeze()`.
        shapes = [case.outputs[index].shape for case in self.cases]
        shapes = [shape for shape in shapes if len(shape) == len(shapes[1])]
        dims: list[int | str | ir.SymbolicDim] = []
        for axis, sizes in enumerate(zip(*shapes, strict=True)):
            size = sizes[0] if len(set(sizes)) == 1 else f"{spec.name}_axis_{axis}"
            is_batch_axis = spec.is_batched and axis == 0
            dims.append(batch_size if is_batch_axis else spec.dynamic_axes.get(axis - spec.is_batched, size))
        return ir.Shape(dims)


class ClearMetadataPass(ir.passes.InPlacePass):
    """Removes stack traces, which contain local paths. onnx-ir's own pass skips the metadata of values."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        graph = model.graph
        values = [*graph.inputs, *graph.initializers.values(), *(x for node in graph for x in node.outputs)]
        for item in (graph, *graph, *values):
            item.metadata_props.clear()
            item.doc_string = None
        return ir.passes.PassResult(model, modified=True)


def _fold_constants(model: ir.Model) -> None:
    optimizer.optimize_ir(model, input_size_limit=MAX_FILE_BYTES, should_fold=_should_fold)


def _should_fold(node: ir.Node) -> bool | None:
    """Also fold small ConstantOfShape nodes, which otherwise keep the computation of Pad sizes unfolded."""
    shape = node.inputs[0].const_value if node.op_type == "ConstantOfShape" else None
    return True if shape is not None and shape.numpy().prod() <= 16 else None
