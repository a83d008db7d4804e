# ResNet-20 to 4-bit weights and activations without one real image, by four methods side by side.
# Put cifar10_resnet20.th (from github.com/akamaster/pytorch_resnet_cifar10) beside this file.
name: data_free_resnet20
seed: 0

# Only `evaluate` reads this. Delete the section, and the files are made all the same.
data:
  source: builtin
  name: cifar10
  preprocess:
    - {scale: 0.00392157}
    - {normalize: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}}

model:
  architecture: resnet20
  weights: cifar10_resnet20.th
  input_shape: [32, 32, 3]    # what the data would have told
  num_classes: 10

stages:
  # `minutes` bounds each stage. One that is interrupted resumes where it stopped.
  - {stage: quantize, name: clusterq, data_free: clusterq, weight_bits: 4, activation_bits: 4, minutes: 15}
  - {stage: quantize, name: gdfq, data_free: gdfq, weight_bits: 4, activation_bits: 4, minutes: 15}
  - {stage: quantize, name: zeroq, data_free: zeroq, weight_bits: 4, activation_bits: 4, minutes: 15}
  # The one to keep, unless you are comparing methods.
  - {stage: quantize, name: auto, data_free: auto, weight_bits: 4, activation_bits: 4, minutes: 15}
  - {stage: export, formats: [onnx]}    # the only format that holds fewer than 8 bits
  - {stage: evaluate}
