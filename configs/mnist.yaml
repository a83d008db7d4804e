# MNIST: one small convolutional network, with dynamic and static quantization side by side.
# The digits are downloaded once.
name: mnist
seed: 0
frameworks: [keras, torch]

data:
  source: builtin
  name: mnist
  preprocess:
    - {scale: 0.00392157}
    - {normalize: {mean: [0.1307], std: [0.3081]}}

model:
  architecture: small_cnn    # a 3x3 convolution to 12 channels, ReLU, 2x2 max-pool, one dense layer

stages:
  - {stage: train, name: dense, epochs: 1, batch_size: 32, optimizer: adam}
  - {stage: quantize, name: dynamic, mode: dynamic}    # integer weights; activations are scaled as it runs
  - {stage: quantize, name: static, mode: static}      # integer weights and activations
  - {stage: export}
  - {stage: evaluate}
