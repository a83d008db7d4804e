"""Groups an ONNX file's operators into the nodes and layers of a `ModelGraph`."""

import copy
import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from trimkit.algorithms.layer import LayerGeometry, LinearLayer
from trimkit.algorithms.quantization.graph import GraphNode, OperatorRole
from trimkit.algorithms.quantization.parameters import QuantizationParameters
from trimkit.core.errors import InputError
from trimkit.formats.names import reserve_unique_name
from trimkit.formats.onnx.operators import get_attribute, get_operator_type, list_operands
from trimkit.formats.onnx.passes import SpatialMeanToPoolingPass, apply_passes
from trimkit.formats.onnx.tracing import TracedType, trace_tensors
from trimkit.formats.onnx.weights import get_module_name, record_constants
from trimkit.formats.weight_inventory import WeightInventory

_DATA_MOVEMENT_OPS = {
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"), "reshape"),
    **{op: op.lower() for op in ("Transpose", "Slice", "Split", "Gather", "Expand", "Tile")},
    "MaxPool": "pool",
}
_COMPUTE_OPS = {
    "Add": "add",
    "Mul": "mul",
    "MatMul": "matmul",
    "Concat": "concat",
    "AveragePool": "pool",
    "GlobalAveragePool": "mean",
    "Sigmoid": "sigmoid",
    "LeakyRelu": "leaky_relu",
    "HardSwish": "hard_swish",
}
_SELF_GATED_OPS = {"sigmoid": "silu", "hard_sigmoid": "hard_swish"}
_TRANSFORMER_OPS = ("layernormalization", "gelu", "matmul")
_FLOAT_OPS = {"Mean": "elementwise_mean", "Pad": "padding"}
"""Operators that do not commute with channel scales as the algorithms' `mean` and `pad` do."""


class OnnxReader:
    def __init__(self, model: onnx.ModelProto, example_inputs: dict[str, np.ndarray]) -> None:
        graph = model.graph
        if any("uantize" in operator.op_type or "Integer" in operator.op_type for operator in graph.node):
            raise InputError("this ONNX file is already quantized: start from the float model")
        self.has_fixed_sizes = all(
            size.dim_value for value in graph.input for size in value.type.tensor_type.shape.dim[1:]
        )
        tensor_types, self.fixed_length_vectors = trace_tensors(model, example_inputs)
        if any(operator.op_type == "ReduceMean" for operator in graph.node):
            graph = apply_passes(model, SpatialMeanToPoolingPass(tensor_types)).graph
        self.tensor_types = tensor_types
        """The dtype and shape of each computed tensor. Other computed values are opaque: sequences, maps,
        optionals and empty tensors never cross a node boundary."""
        self.constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        self.unused_prefix = "q."
        """No name in the file starts with it."""
        while any(name.startswith(self.unused_prefix) for name in (*self.tensor_types, *self.constants)):
            self.unused_prefix = "q" + self.unused_prefix
        self.nodes: list[GraphNode] = []
        self.layers: dict[str, LinearLayer] = {}
        self.operators: dict[str, list[onnx.NodeProto]] = {}
        """By node name. A layer keeps only its main operator; a folded activation is in `GraphNode.clip`."""
        self.prerequisites: dict[str, list[onnx.NodeProto]] = {}
        """By node name: the operators that compute the opaque values which the node reads."""
        self.inventory = WeightInventory()
        self._opaque_producers: dict[str, list[onnx.NodeProto]] = {}
        self._producers: dict[str, GraphNode] = {}
        self._outputs = {value.name for value in graph.output}
        self._node_names: set[str] = set()
        self._fused_outputs: set[str] = set()
        operators = [copy.deepcopy(operator) for operator in graph.node]  # Copies do not keep `model` alive.
        self._consumers = defaultdict(list)
        for operator in operators:
            for name in list_operands(operator):
                self._consumers[name].append(operator)
        for operator in operators:
            if self._fused_outputs.isdisjoint(operator.output):
                self._add_operator(operator)
        for name in sorted(self._outputs & self._opaque_producers.keys()):
            self._add_opaque_output(name)
        self.layers = self.inventory.tie_layers(self.layers)
        # Layers hold their own copy of their weights.
        names = (node.name for node in self.nodes if node.role != OperatorRole.LAYER)
        operators = [op for name in names for op in self.prerequisites[name] + self.operators[name]]
        used_names = {name for operator in operators for name in list_operands(operator)}
        self.constants = {name: values for name, values in self.constants.items() if name in used_names}

    def _get_single_consumer(self, name: str) -> onnx.NodeProto | None:
        consumers = self._consumers[name]
        return consumers[0] if len(consumers) == 1 and name not in self._outputs else None

    def _is_float(self, name: str) -> bool:
        return name in self.tensor_types and self.tensor_types[name].dtype == np.float32

    def _add_opaque_output(self, name: str) -> None:
        """Add a node that computes an opaque graph output, with a placeholder as its tensor output."""
        placeholder = f"{self.unused_prefix}placeholder{len(self.nodes)}"
        self.tensor_types[placeholder] = TracedType(np.dtype(np.int64), (1,))
        constant = helper.make_node("Constant", [], [placeholder], name, value_ints=[0])
        self._add_node(constant, self._opaque_producers[name])

    def _add_operator(self, operator: onnx.NodeProto) -> None:
        producers = (self._opaque_producers.get(name, []) for name in list_operands(operator))
        prerequisites = list({id(producer): producer for group in producers for producer in group}.values())
        for name in filter(None, operator.output):
            if name not in self.tensor_types:
                self._opaque_producers[name] = [*prerequisites, operator]
        if any(name in self.tensor_types for name in operator.output):
            self._add_node(operator, prerequisites)

    def _add_node(self, operator: onnx.NodeProto, prerequisites: list[onnx.NodeProto]) -> None:
        outputs = [name for name in operator.output if name in self.tensor_types]
        operands = (name for member in (*prerequisites, operator) for name in list_operands(member))
        inputs = tuple(dict.fromkeys(name for name in operands if name in self.tensor_types))
        if prerequisites or operator.domain or not set(filter(None, operator.output)) <= set(outputs):
            layer, op, role = None, f"{operator.domain}.{operator.op_type}".lower(), OperatorRole.FLOAT
        elif layer := self._read_layer(operator):
            op, role = "conv" if operator.op_type == "Conv" else "dense", OperatorRole.LAYER
            inputs = (self._add_channel_scale(inputs[0]),) if op == "dense" else inputs
        else:
            op, role = self._classify_operator(operator)
        operators = [operator]
        if layer and operator.op_type == "MatMul":
            layer = self._fuse_bias(layer, outputs)
        product = self._get_single_consumer(outputs[0]) if op in _SELF_GATED_OPS and inputs else None
        if product and _is_product(product, *inputs):
            op, role = _SELF_GATED_OPS[op], OperatorRole.COMPUTE
            operators, outputs = [operator, product], [product.output[0]]
            self._fused_outputs.update(outputs)
        clip = self._get_clip_range(operator)
        can_fuse = role != OperatorRole.DATA_MOVEMENT and len(outputs) == 1
        activation = self._get_single_consumer(outputs[0]) if can_fuse else None
        if activation and (clip := self._get_clip_range(activation)):
            outputs = [activation.output[0]]
            self._fused_outputs.update(outputs)
        # PyTorch's exporter puts the module's name on the weight, and Keras's on the operator.
        name = get_module_name(operator, self.constants) or operator.name
        name = reserve_unique_name(name or next(filter(None, operator.output)), self._node_names)
        self.operators[name], self.prerequisites[name] = operators, prerequisites
        if layer:
            self.layers[name] = layer
        else:
            for member in (*prerequisites, operator):
                record_constants(self.constants, member, name, self.inventory)
        self.nodes.append(
            GraphNode(
                name,
                op,
                role,
                inputs,
                tuple(outputs),
                clip=clip,
                fixed_qparams=QuantizationParameters.from_range(0, 1) if op == "sigmoid" else None,
                supports_float_output=op in ("dense", "matmul"),
                breakpoint_value=3 if op == "hard_swish" else None,
                can_fold_scales=op == "layernormalization"
                and inputs == (operator.input[0],)
                and get_attribute(operator, "axis", -1) in (-1, len(self.tensor_types[inputs[0]].shape) - 1),
                weight_count=self.inventory.count_weights(name),
            )
        )
        self._producers |= dict.fromkeys(outputs, self.nodes[-1])

    def _add_channel_scale(self, tensor: str) -> str:
        """Return the input for a dense layer that reads `tensor`.

        A transformer's outlier channels also reach the residual path, where no weights can absorb a scale.
        A `channel_scale` node, which is the identity until a plan scales it, serves the layers alone.
        """
        scaled = f"{self.unused_prefix}scaled/{tensor}"
        if scaled in self.tensor_types:
            return scaled
        source = self._producers.get(tensor)
        only_layers = all(x.op_type in ("MatMul", "Gemm", "Shape") for x in self._consumers[tensor])
        if source and source.can_fold_scales and only_layers and tensor not in self._outputs:
            return tensor
        while source and source.role == OperatorRole.DATA_MOVEMENT:
            source = self._producers.get(source.inputs[0])
        is_sequence = len(self.tensor_types[tensor].shape) > 2
        if (
            not source
            or source.role == OperatorRole.LAYER
            or not (is_sequence or source.op in _TRANSFORMER_OPS)
        ):
            return tensor
        self.tensor_types[scaled] = self.tensor_types[tensor]
        name = reserve_unique_name(f"{source.name}/channel_scale", self._node_names)
        self.operators[name], self.prerequisites[name] = (
            [helper.make_node("Identity", [tensor], [scaled])],
            [],
        )
        self.nodes.append(GraphNode(name, "channel_scale", OperatorRole.FLOAT, (tensor,), (scaled,)))
        return scaled

    def _classify_operator(self, operator: onnx.NodeProto) -> tuple[str, OperatorRole]:
        op_type, source = operator.op_type, next(iter(operator.input), "")
        is_lookup = op_type == "Gather" and source in self.constants and self.constants[source].ndim >= 2
        if is_lookup and get_attribute(operator, "axis", 0) == 0:
            return "embedding", OperatorRole.FLOAT
        if self._is_float(source):
            if op := self._classify_data_movement(operator):
                return op, OperatorRole.DATA_MOVEMENT
            # A constant operand would be quantized per tensor, which is coarse and barely faster.
            if op_type in _COMPUTE_OPS and all(name in self.tensor_types for name in operator.input):
                return _COMPUTE_OPS[op_type], OperatorRole.COMPUTE
        if op_type == "HardSigmoid" and _is_hard_swish_gate(operator):
            return "hard_sigmoid", OperatorRole.FLOAT
        return _FLOAT_OPS.get(op_type, op_type.lower()), OperatorRole.FLOAT

    def _classify_data_movement(self, operator: onnx.NodeProto) -> str | None:
        if self._get_clip_range(operator):
            return "relu"
        if operator.op_type == "Pad":
            return self._classify_zero_pad(operator)
        if operator.op_type == "Resize":
            return "resize" if self._is_nearest_resize(operator) else None
        has_indices_output = operator.op_type != "Split" and len(operator.output) > 1
        return None if has_indices_output else _DATA_MOVEMENT_OPS.get(operator.op_type)

    def _is_nearest_resize(self, resize: onnx.NodeProto) -> bool:
        """A computed `roi` or `scales` is excluded, because it would be quantized along with the image."""
        return (
            get_attribute(resize, "mode", b"nearest") == b"nearest"
            and get_attribute(resize, "coordinate_transformation_mode", b"") != b"tf_crop_and_resize"
            and not any(map(self._is_float, resize.input[1:]))
        )

    def _classify_zero_pad(self, operator: onnx.NodeProto) -> str | None:
        _, pads, value, axes = (*operator.input, "", "")[:4]
        if axes or pads not in self.constants or (value and self.constants.get(value, 1) != 0):
            return None
        return "pad_channels" if self.constants[pads].reshape(2, -1)[:, 1].any() else "pad"

    def _get_clip_range(self, operator: onnx.NodeProto) -> tuple[float, float] | None:
        if get_operator_type(operator) not in ("Relu", "Clip") or not self._is_float(operator.output[0]):
            return None
        if operator.op_type == "Relu":
            return 0.0, math.inf
        _, low, high = (*operator.input, "", "")[:3]
        if any(name and name not in self.constants for name in (low, high)):
            return None
        minimum = self.constants[low].item() if low else -math.inf
        maximum = self.constants[high].item() if high else math.inf
        return (minimum, maximum) if minimum <= 0 <= maximum else None

    def _read_layer(self, operator: onnx.NodeProto) -> LinearLayer | None:
        if operator.op_type not in ("Conv", "Gemm", "MatMul"):
            return None
        source, kernel, bias_name = (*operator.input, "")[:3]
        weight = self.constants.get(kernel)
        if weight is None or weight.dtype != np.float32 or source not in self.tensor_types:
            return None
        if bias_name and bias_name not in self.constants:
            return None
        bias = self.constants.get(bias_name, np.zeros(1, np.float32)).ravel()
        if operator.op_type == "Conv":
            geometry = _read_geometry(operator, weight.shape[2:], self.tensor_types[source].shape[2:])
            weight = np.moveaxis(weight, 1, -1)
        elif weight.ndim != 2 or get_attribute(operator, "transA", 0):
            return None
        else:
            geometry = LayerGeometry()
            weight = weight if get_attribute(operator, "transB", 0) else weight.T
            weight = weight * get_attribute(operator, "alpha", 1)
            bias = bias * get_attribute(operator, "beta", 1)
        if bias.size not in (1, len(weight)):
            return None
        return LinearLayer(np.ascontiguousarray(weight), np.broadcast_to(bias, len(weight)).copy(), geometry)

    def _fuse_bias(self, layer: LinearLayer, outputs: list[str]) -> LinearLayer:
        """Fold a following Add of a constant vector into `layer`, and update `outputs` in place."""
        addition = self._get_single_consumer(outputs[0])
        if not addition or get_operator_type(addition) != "Add":
            return layer
        if self.tensor_types.get(addition.output[0]) == self.tensor_types[outputs[0]]:
            for bias in (self.constants.get(name) for name in addition.input):
                if bias is not None and bias.shape[-1:] == layer.bias.shape == (bias.size,):
                    outputs[0] = addition.output[0]
                    self._fused_outputs.update(outputs)
                    return LinearLayer(layer.weight, bias.ravel(), layer.geometry)
        return layer


def _is_product(operator: onnx.NodeProto, factor: str) -> bool:
    return get_operator_type(operator) == "Mul" and factor in operator.input


def _is_hard_swish_gate(operator: onnx.NodeProto) -> bool:
    alpha, beta = get_attribute(operator, "alpha", 0.2), get_attribute(operator, "beta", 0.5)
    return abs(alpha - 1 / 6) < 1e-6 and beta == 0.5


def _read_geometry(operator: onnx.NodeProto, kernel: Sequence[int], sizes: Sequence[int]) -> LayerGeometry:
    rank = len(kernel)
    strides, dilations = (tuple(get_attribute(operator, key, [1] * rank)) for key in ("strides", "dilations"))
    pads = get_attribute(operator, "pads", [0] * 2 * rank)
    padding, groups = tuple(zip(pads[:rank], pads[rank:], strict=True)), get_attribute(operator, "group", 1)
    geometry = LayerGeometry(tuple(kernel), strides, dilations, padding, groups, 1)
    if b"SAME" in (auto_pad := get_attribute(operator, "auto_pad", b"NOTSET")):
        return geometry.with_same_padding(sizes, extra_first=auto_pad == b"SAME_LOWER")
    return geometry
