"""Builds BERT-style encoders as ONNX files, with the operators that PyTorch's exporters write."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

VOCABULARY_SIZE = 50


class EncoderBuilder:
    """The inputs are `input_ids` and `attention_mask`, with a dynamic batch and length by default."""

    def __init__(self, width=16, head_count=2, input_shape=("batch", "length"), mask_value=-3e38):
        self.width, self.head_count, self.input_shape = width, head_count, input_shape
        self.nodes, self.initializers, self.rng = [], [], np.random.default_rng(0)
        is_attended = self.add("Cast", self.add("Unsqueeze", "attention_mask", [1, 2]), to=TensorProto.BOOL)
        mask = self.add("Where", is_attended, np.float32(0), np.float32(mask_value))
        length = self.add("Shape", "input_ids", start=1)
        self.mask = self.add("Expand", mask, self.add("Concat", [1, 1], length, length, axis=0))
        self.embeddings = self.add("Gather", self.create_weights(VOCABULARY_SIZE, width), "input_ids")

    def add(self, operator, *inputs, name=None, **attributes):
        """Inputs other than value names become initializers."""
        output, input_names = f"value{len(self.nodes)}", []
        for value in inputs:
            if not isinstance(value, str):
                self.initializers.append(
                    numpy_helper.from_array(np.asarray(value), f"c{len(self.initializers)}")
                )
            input_names.append(value if isinstance(value, str) else self.initializers[-1].name)
        self.nodes.append(helper.make_node(operator, input_names, [output], name or output, **attributes))
        return output

    def create_weights(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def add_dense(self, source, name, input_width=None, output_width=None):
        shape = input_width or self.width, output_width or self.width
        product = self.add("MatMul", source, self.create_weights(*shape) / shape[0] ** 0.5, name=name)
        return self.add("Add", product, self.create_weights(shape[1]) / 4)

    def add_layer_norm(self, source):
        return self.add(
            "LayerNormalization",
            source,
            np.exp(self.create_weights(self.width) / 4),
            self.create_weights(self.width) / 4,
        )

    def add_block(self, source, name, has_nan_guard=False):
        head_width = self.width // self.head_count
        head_shape = self.add("Concat", self.add("Shape", source, end=2), [-1, head_width], axis=0)

        def add_heads(layer_name, permutation):
            heads = self.add("Reshape", self.add_dense(source, f"{name}.{layer_name}"), head_shape)
            return self.add("Transpose", heads, perm=permutation)

        query = add_heads("query", [0, 2, 1, 3])
        scores = self.add(
            "Mul", self.add("MatMul", query, add_heads("key", [0, 2, 3, 1])), np.float32(head_width**-0.5)
        )
        weights = self.add("Softmax", self.add("Add", scores, self.mask), axis=-1)
        if has_nan_guard:
            weights = self.add("Where", self.add("IsNaN", weights), np.float32(0), weights)
        context = self.add("MatMul", weights, add_heads("value", [0, 2, 1, 3]))
        sizes = self.add("Gather", self.add("Shape", query), [0, 2])
        context = self.add("Transpose", context, perm=[0, 2, 1, 3])
        context = self.add("Reshape", context, self.add("Concat", sizes, [-1], axis=0))
        hidden = self.add_layer_norm(self.add("Add", self.add_dense(context, f"{name}.projection"), source))
        expanded = self.add("Gelu", self.add_dense(hidden, f"{name}.up", output_width=4 * self.width))
        return self.add_layer_norm(
            self.add("Add", self.add_dense(expanded, f"{name}.down", 4 * self.width), hidden)
        )

    def add_blocks(self, block_count=2, **options):
        hidden = self.add_layer_norm(self.embeddings)
        for index in range(block_count):
            hidden = self.add_block(hidden, f"block{index}", **options)
        return hidden

    def serialize(self, *outputs):
        inputs = [
            helper.make_tensor_value_info(name, TensorProto.INT64, self.input_shape)
            for name in ("input_ids", "attention_mask")
        ]
        output_infos = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs]
        graph = helper.make_graph(self.nodes, "encoder", inputs, output_infos, self.initializers)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
        return model.SerializeToString()


def create_token_batch(batch_size, length, seed=0):
    """Return inputs in which the second half of every other sample is padding."""
    mask = np.ones((batch_size, length), np.int64)
    mask[1::2, (length + 1) // 2 :] = 0
    return {
        "input_ids": np.random.default_rng(seed).integers(VOCABULARY_SIZE, size=mask.shape),
        "attention_mask": mask,
    }
