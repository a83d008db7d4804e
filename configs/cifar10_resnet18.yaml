# ResNet-18 on CIFAR-10, trained from scratch, then cut to half its work and quantized.
# The images are downloaded once. This wants a GPU, which is used when there is one.
# After an interruption, the same command goes on from the last checkpoint.
name: cifar10_resnet18
seed: 0
frameworks: [keras, torch]

data:
  source: builtin
  name: cifar10
  preprocess:
    - {scale: 0.00392157}
    - {normalize: {mean: [0.4914, 0.4822, 0.4465], std: [0.2470, 0.2435, 0.2616]}}
  augment: [{random_crop: {padding: 4}}, flip]

model:
  architecture: resnet18_cifar    # Kaiming initialization for convolutions, Xavier for the classifier

stages:
  - stage: train
    name: dense
    epochs: 120
    batch_size: 128
    optimizer: sgd
    learning_rate: 0.1
    momentum: 0.9
    weight_decay: 5e-4
    schedule: {step: {every: 30, factor: 0.1}}
  - {stage: prune, name: pruned, method: channels, macs: 0.5, epochs: 20, learning_rate: 0.01, schedule: cosine}
  - {stage: quantize, name: pruned-int8}
  - {stage: quantize, name: dense-int8, from: dense}
  - {stage: export}
  - {stage: evaluate}
