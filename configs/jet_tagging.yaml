# Jet tagging for the LHC: a dense and a 75%-sparse network, each with dynamic-range and full-integer weights.
# OpenML's table (830,000 jets, 16 features, 5 classes) is downloaded once. For a table of your own:
#   --set 'data={source: table, path: jets.csv, label: class}'
# PyTorch's TFLite files need the `torch-tflite` extra.
name: jet_tagging
seed: 42
frameworks: [keras, torch]

data:
  source: openml
  name: hls4ml_lhc_jets_hlf
  split: {test: 0.2, validation: 0.25}
  preprocess: [standardize]

model:
  architecture: mlp
  hidden: [64, 32, 32]
  initializer: lecun_uniform

stages:
  - stage: train
    name: dense
    epochs: 30
    batch_size: 1024
    optimizer: adam
    learning_rate: 1e-4
    schedule: {plateau: {patience: 10, factor: 0.5}}
    early_stopping: 20
    keep: best
  # A second network, trained from scratch while it is pruned.
  - stage: prune
    name: sparse
    from: source
    l1: 1e-4
    sparsity: 0.75
    ramp: constant
    begin_step: 2000
    frequency: 100
  - {stage: quantize, name: dense-dynamic, from: dense, mode: dynamic}
  - {stage: quantize, name: dense-int8, from: dense, full_integer: true, calibration_samples: 100}
  - {stage: quantize, name: sparse-dynamic, from: sparse, mode: dynamic}
  - {stage: quantize, name: sparse-int8, from: sparse, full_integer: true, calibration_samples: 100}
  - {stage: export, formats: [tflite]}
  - {stage: evaluate}
