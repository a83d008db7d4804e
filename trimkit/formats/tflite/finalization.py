"""The last step before a TFLite file is delivered: operator versions and buffer alignment."""

from trimkit.formats.tflite.builder import create_quantization, serialize_model
from trimkit.formats.tflite.flatbuffer import (
    AlignedBuffer,
    TfliteFlatbuffer,
    get_quantization,
    has_aligned_buffers,
)
from trimkit.formats.tflite.metadata import append_associated_files
from trimkit.formats.tflite.versions import raise_operator_versions


def finalize_flatbuffer(content: bytes) -> bytes:
    """Return `content` with valid operator versions and aligned buffers. It is unchanged if it has both."""
    file = TfliteFlatbuffer.from_bytes(content)
    if not raise_operator_versions(file) and has_aligned_buffers(content):
        return content
    file.model.buffers = [AlignedBuffer(data=buffer.data) for buffer in file.model.buffers]
    for tensor in (tensor for graph in file.model.subgraphs for tensor in graph.tensors):
        qparams = get_quantization(tensor)
        if qparams and qparams.zeroPoint is not None and len(zero_points := set(qparams.zeroPoint)) == 1:
            # Unpacking duplicated the vectors that the writer had stored once.
            tensor.quantization = create_quantization(
                qparams.scale, zero_points.pop(), qparams.quantizedDimension
            )
    return append_associated_files(serialize_model(file.model), content)
