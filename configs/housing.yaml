# Regression on a table: train, prune and quantize a network that predicts house values in dollars.
# The data is California housing (Pace and Barry, 1997): 20,640 districts, with a text column and missing values.
#   curl -LO https://raw.githubusercontent.com/ageron/handson-ml2/master/datasets/housing/housing.csv
# For a copy elsewhere: --set data.path=PATH
name: housing
seed: 0
frameworks: [keras, torch]
task: regression

data:
  source: table
  path: housing.csv
  label: median_house_value
  split: {test: 0.2, validation: 0.1}
  preprocess: [standardize]

model:
  architecture: mlp
  hidden: [128, 64, 64]

stages:
  - {stage: train, name: dense, epochs: 60, batch_size: 128, optimizer: adamw, weight_decay: 0.1}
  - {stage: prune, name: pruned, method: channels, macs: 0.5, epochs: 20}
  - {stage: quantize, name: dense-int8, from: dense}
  - {stage: quantize, name: pruned-int8, from: pruned}
  - {stage: export}
  - {stage: evaluate}
