# Each framework's own int8 quantizer beside trimkit's, on one float model and the same calibration samples.
# The digits are downloaded once. For a table, such as UCI's MAGIC gamma telescope:
#   --set "data={source: table, path: magic04.data, label: 10}" --set "model={architecture: mlp}"
name: compare_quantizers
seed: 0
frameworks: [keras, torch]

data:
  source: builtin
  name: mnist

model:
  architecture: small_cnn

stages:
  - {stage: train, name: float, epochs: 3}
  - {stage: quantize, name: framework-int8, quantizer: framework}    # the TFLite converter, or PT2E
  - {stage: quantize, name: trimkit-int8}
  - {stage: export}    # TFLite from Keras; ONNX from PyTorch, but .pt2 from PT2E
  - {stage: export, name: export-pt2, from: trimkit-int8, formats: [native]}    # to compare in PT2E's format
  - {stage: evaluate}
