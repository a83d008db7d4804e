# Train one small network in Keras and in PyTorch, prune it, quantize it, and compare the files.
# Run it with `trimkit run quickstart.yaml`. Nothing is downloaded.
name: quickstart
seed: 0
frameworks: [keras, torch]

data:
  source: builtin      # or table, arrays, images, openml, python
  name: digits         # 1,797 handwritten digits of 8 by 8 pixels
  split: {test: 0.2, validation: 0.1}
  preprocess: [{scale: 0.0625}]

model:
  architecture: mlp    # or your own model: file, factory or pretrained
  hidden: [128, 64]

stages:
  - {stage: train, name: dense, epochs: 30, batch_size: 32, learning_rate: 3e-3}
  # Each stage starts from the last float model, and inherits the training keys.
  - {stage: prune, name: sparse, sparsity: 0.75}
  - {stage: quantize, name: sparse-int8}
  - {stage: quantize, name: dense-int8, from: dense}
  # TFLite for Keras and ONNX for PyTorch; `formats: [onnx, tflite]` gives both for each.
  - {stage: export}
  # The run exits with status 3 if an int8 file misses this.
  - {stage: evaluate, require: {min_accuracy: 0.95}}
