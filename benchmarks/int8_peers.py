"""Other tools' quantizers, called as their documentation recommends, each in a new process."""

import time
from pathlib import Path

import common  # noqa: F401  (turns telemetry off)
import numpy as np


def _quantize_onnxruntime(source, target, input_name, samples, **settings):
    from onnxruntime import quantization

    class SampleReader(quantization.CalibrationDataReader):
        rows = iter(samples)

        def get_next(self):
            return None if (row := next(self.rows, None)) is None else {input_name: np.array(row[None])}

    quantization.quantize_static(source, target, SampleReader(), **settings)


def quantize_onnxruntime_default(source, target, input_name, samples):
    _quantize_onnxruntime(source, target, input_name, samples)


def quantize_onnxruntime_per_channel(source, target, input_name, samples, **settings):
    from onnxruntime.quantization import QuantType

    _quantize_onnxruntime(
        source, target, input_name, samples, per_channel=True, activation_type=QuantType.QUInt8, **settings
    )


def quantize_onnxruntime_percentile(source, target, input_name, samples):
    from onnxruntime.quantization import CalibrationMethod

    # It holds every activation of every sample at once, which 256 images do not fit.
    quantize_onnxruntime_per_channel(
        source, target, input_name, samples[:64], calibrate_method=CalibrationMethod.Percentile
    )


def quantize_onnxruntime_entropy(source, target, input_name, samples):
    from onnxruntime.quantization import CalibrationMethod

    method = CalibrationMethod.Entropy
    quantize_onnxruntime_per_channel(source, target, input_name, samples[:64], calibrate_method=method)


def quantize_nncf_mixed(source, target, input_name, samples):
    """The more accurate of its two presets, with asymmetric activations."""
    import nncf
    import onnx

    data = nncf.Dataset(list(samples), lambda row: {input_name: np.array(row[None])})
    preset = nncf.QuantizationPreset.MIXED
    model = onnx.load(source)
    for opset in model.opset_import:
        opset.version = min(opset.version, 20)  # At 21, onnxruntime fails to load some of NNCF's files.
    onnx.save(nncf.quantize(model, data, preset=preset, subset_size=len(samples)), target)


def quantize_tflite_converter(source, target, input_name, samples):
    import keras
    import tensorflow as tf

    converter = tf.lite.TFLiteConverter.from_keras_model(keras.saving.load_model(source))
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([np.array(row[None])] for row in samples)
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
    Path(target).write_bytes(converter.convert())


def quantize_ai_edge(source, target, input_name, samples):
    from ai_edge_litert import schema_py_generated as schema
    from ai_edge_litert.tools import flatbuffer_utils
    from ai_edge_quantizer import quantizer, recipe

    model = flatbuffer_utils.read_model(str(source))
    if not model.signatureDefs:  # It calibrates through a signature, which older files lack.
        graph = model.subgraphs[0]
        inputs, outputs = (
            [schema.TensorMapT(graph.tensors[index].name, index) for index in indices]
            for indices in (graph.inputs, graph.outputs)
        )
        model.signatureDefs = [schema.SignatureDefT(inputs, outputs, b"serving_default")]
    signature = model.signatureDefs[0].signatureKey.decode()
    tool = quantizer.Quantizer(bytearray(flatbuffer_utils.convert_object_to_bytearray(model)))
    tool.load_quantization_recipe(recipe.static_wi8_ai8())
    ranges = tool.calibrate({signature: [{input_name: np.array(row[None])} for row in samples]})
    Path(target).write_bytes(tool.quantize(ranges).quantized_model)


def time_quantizer(tool, source, target, input_name, samples_path):
    start = time.perf_counter()
    tool(source, target, input_name, np.load(samples_path, mmap_mode="r"))
    return time.perf_counter() - start
