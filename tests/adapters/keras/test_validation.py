"""Validation of configs and graph definitions before a Keras file is loaded. None is executed."""

import json

import pytest
from support.framework_process import run_in_framework_process

from trimkit.core.errors import InputError

OP_LAYER_MODULE = "tf_keras.src.layers.core.tf_op_layer"
REJECTED_ENTRIES = [
    {"class_name": "ClassMethod", "module": OP_LAYER_MODULE, "config": {}},
    {"class_name": "InstanceMethod", "module": "keras.layers", "config": {}},
    {"class_name": "InstanceProperty", "config": {}},
    {"class_name": "Lambda", "config": {}},
]


@run_in_framework_process("keras")
def test_classes_are_allowed_by_name_regardless_of_module():
    from trimkit.adapters.keras.loading.validation import check_config

    entries = [
        *REJECTED_ENTRIES,
        {"class_name": "Dense", "module": OP_LAYER_MODULE, "registered_name": "ClassMethod", "config": {}},
        {"class_name": "load_model", "module": "keras.models", "config": {}},
        {"class_name": "deserialize", "config": {}},
        {"class_name": "__typespec__", "config": []},
        {"class_name": "function", "module": "builtins", "config": "relu", "registered_name": "get"},
    ]
    for entry in entries:
        with pytest.raises(InputError, match="factory"):
            check_config("model", {"class_name": "Sequential", "config": {"layers": [entry]}})


@run_in_framework_process("keras")
def test_training_configs_are_checked_at_every_depth():
    from trimkit.adapters.keras.loading.validation import check_config, check_metadata

    for entry in REJECTED_ENTRIES:
        for key in ("training_config", "compile_config", "build_config"):
            outer = {"class_name": "Sequential", key: {"loss": entry}}
            for config in (outer, {"class_name": "Sequential", "config": {"layers": [outer]}}):
                with pytest.raises(InputError, match=entry["class_name"]):
                    check_config("model", config)
                with pytest.raises(InputError, match=entry["class_name"]):
                    check_metadata("model", [json.dumps(config)])
    custom = {"class_name": "Sequential", "training_config": {"loss": {"class_name": "Custom>FocalLoss"}}}
    check_metadata("model", [json.dumps(custom)])
    with pytest.raises(InputError, match="FocalLoss"):
        check_metadata("model", [json.dumps({"class_name": "Sequential", "config": {"layers": [custom]}})])


@run_in_framework_process("keras")
def test_operations_and_nested_compiled_models_are_allowed():
    import keras

    from trimkit.adapters.keras.loading.validation import check_config

    inner = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4, "gelu", kernel_constraint="non_neg")])
    inner.compile("adam", keras.losses.Huber(), metrics=[keras.metrics.AUC()])
    x = keras.Input((4,))
    network = keras.Model(x, keras.activations.relu(keras.ops.softmax(inner(x) * 2)[..., 1:]))

    check_config("model", keras.saving.serialize_keras_object(network))


def build_meta_graph(*nodes):
    """Return a TensorFlow 1 graph whose signature outputs the first of `nodes`."""
    import tensorflow as tf

    meta_graph = tf.compat.v1.MetaGraphDef(graph_def={"node": nodes})
    meta_graph.signature_def["serving_default"].outputs["y"].name = f"{nodes[0]['name']}:0"
    return meta_graph


@run_in_framework_process("keras")
def test_operations_that_take_a_path_are_rejected():
    from trimkit.adapters.keras.loading.validation import check_config, check_graph

    for op in ("GenerateVocabRemapping", "LoadAndRemapMatrix", "DecodeProtoV2", "EncodeProto", "RestoreV2"):
        callee = {"name": "y", "op": "If", "attr": {"then_branch": {"func": {"name": op}}}}
        for node in ({"name": "y", "op": op}, callee):
            with pytest.raises(InputError, match=f"uses {op}"):
                check_graph("model", build_meta_graph(node))
        with pytest.raises(InputError, match=f"uses {op}"):
            check_config("model", {"class_name": "TensorFlowOpLayer", "config": {"node_def": {"op": op}}})


@run_in_framework_process("keras")
def test_a_tensorflow_1_model_restores_only_its_own_checkpoint():
    from trimkit.adapters.keras.loading.validation import check_graph

    constants = [{"name": name, "op": "Const"} for name in ("y", "checkpoint", "other")]
    meta_graph = build_meta_graph(*constants, {"name": "restore", "op": "RestoreV2", "input": ["checkpoint"]})
    meta_graph.saver_def.restore_op_name, meta_graph.saver_def.filename_tensor_name = (
        "restore",
        "checkpoint:0",
    )
    check_graph("model", meta_graph)

    meta_graph.graph_def.node[-1].input[0] = "other"
    with pytest.raises(InputError, match="uses RestoreV2"):
        check_graph("model", meta_graph)
