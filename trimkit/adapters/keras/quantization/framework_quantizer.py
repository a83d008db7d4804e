"""Implements `FrameworkQuantizerAdapter` with the TFLite converter's full-integer quantization.

`TFLiteConverter` writes a float flatbuffer, calibrates it and quantizes it. This module runs the last two
steps on the float file that trimkit's quantizer also reads, so that only the quantizer differs.
"""

from collections.abc import Iterator

import numpy as np
from tensorflow.lite.python.convert import mlir_quantize
from tensorflow.lite.python.optimize.calibrator import Calibrator, add_intermediate_tensors

from trimkit.adapters.keras.backend import tf
from trimkit.adapters.protocols.framework_quantizer import QuantizerInputs
from trimkit.core.targets import MICRO_TARGETS


def quantize_model(inputs: QuantizerInputs) -> bytes:
    def iterate_samples() -> Iterator[list[np.ndarray]]:
        for batch in map(inputs.signature.to_model_layout, inputs.batches):
            for index in range(len(batch[0])):
                yield [array[[index]] for array in batch]

    calibrator = Calibrator(add_intermediate_tensors(inputs.float_path.read_bytes()))
    io_type = tf.int8 if inputs.integer_io else tf.float32
    return mlir_quantize(
        calibrator.calibrate(iterate_samples),
        input_data_type=io_type,
        output_data_type=io_type,
        # TFLite Micro builds before November 2024 reject per-channel dense layers, or miscompute them.
        disable_per_channel_for_dense_layers=inputs.target in MICRO_TARGETS,
    )
