# A pretrained ResNet-50 to static int8, as ONNX and as a PyTorch program. Needs the `vision` extra.
# The weights are downloaded once. Point it at your copy of ImageNet:
#   --set data.path=/data/imagenet
name: imagenet_resnet50

data:
  source: images
  path: imagenet    # holds train/ and val/, each with one directory per class
  # If the directories lack some of the 1,000 classes, list all of them in the model's order:
  # classes: classes.txt
  preprocess:
    - {resize: 256}
    - {center_crop: 224}
    - {scale: 0.00392157}
    - {normalize: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}}

model:
  pretrained: timm:resnet50.tv_in1k

stages:
  - {stage: quantize, name: int8}
  - {stage: export, formats: [onnx, native]}
  - {stage: evaluate}
