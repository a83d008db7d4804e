# Multi-label classification on a table: train, prune and quantize a network with 14 independent outputs.
# The data is Yeast (Elisseeff and Weston, 2001): 2,417 genes with 103 features, and their functional classes.
# Download yeast.arff from the directory data/multi-label/yeast of https://github.com/tsoumakas/mulan.
# Put it beside this recipe, or: --set data.path=PATH
name: yeast
seed: 0
frameworks: [keras, torch]
task: multi_label

data:
  source: table
  path: yeast.arff
  label: [Class1, Class2, Class3, Class4, Class5, Class6, Class7,
          Class8, Class9, Class10, Class11, Class12, Class13, Class14]
  split: {test: 0.2, validation: 0.15}
  preprocess: [standardize]

model:
  architecture: mlp
  hidden: [256]

stages:
  - {stage: train, name: dense, epochs: 30, optimizer: adamw, weight_decay: 3}
  - {stage: prune, name: pruned, method: channels, macs: 0.5}
  - {stage: quantize, name: dense-int8, from: dense}
  - {stage: quantize, name: pruned-int8, from: pruned}
  - {stage: export}
  - {stage: evaluate}
