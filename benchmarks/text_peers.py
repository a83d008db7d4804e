"""Other tools' quantizers for text encoders. `samples` is a list of feeds, each with one sentence."""

import common  # noqa: F401  (turns telemetry off)


def quantize_onnxruntime_dynamic_default(source, target, samples):
    from onnxruntime import quantization

    quantization.quantize_dynamic(source, target)


def quantize_onnxruntime_dynamic_per_channel(source, target, samples):
    from onnxruntime import quantization

    quantization.quantize_dynamic(source, target, per_channel=True, reduce_range=True)


def quantize_onnxruntime_static(source, target, samples):
    """Only the operators with weights, because the default also quantizes the attention mask."""
    from onnxruntime import quantization

    class SampleReader(quantization.CalibrationDataReader):
        feeds = iter(samples)

        def get_next(self):
            return next(self.feeds, None)

    quantization.quantize_static(
        source,
        target,
        SampleReader(),
        op_types_to_quantize=["MatMul", "Gemm", "Gather"],
        nodes_to_exclude=_list_attention_products(source),
        per_channel=True,
        reduce_range=True,
        activation_type=quantization.QuantType.QUInt8,
        extra_options={"OpTypesToExcludeOutputQuantization": ["MatMul", "Gemm"]},
    )


def _list_attention_products(source):
    import onnx

    graph = onnx.load(source).graph
    weights = {tensor.name for tensor in graph.initializer}
    return [node.name for node in graph.node if node.op_type == "MatMul" and node.input[1] not in weights]


def quantize_nncf_transformer(source, target, samples):
    """Its transformer setting, which includes SmoothQuant."""
    import nncf
    import onnx

    model = onnx.load(source)
    for opset in model.opset_import:
        opset.version = min(opset.version, 20)  # At 21, onnxruntime fails to load some of NNCF's files.
    data, model_type = nncf.Dataset(samples), nncf.ModelType.TRANSFORMER
    onnx.save(nncf.quantize(model, data, model_type=model_type, subset_size=len(samples)), target)


DYNAMIC_QUANTIZERS = [quantize_onnxruntime_dynamic_default, quantize_onnxruntime_dynamic_per_channel]
STATIC_QUANTIZERS = [quantize_onnxruntime_static, quantize_nncf_transformer]
