"""The runtimes that a recipe's `target` can name."""

from typing import Literal

TargetName = Literal["cpu", "portable", "tflite_micro", "ethos_u"]
MICRO_TARGETS: tuple[TargetName, ...] = ("tflite_micro", "ethos_u")
"""The targets whose files run on TFLite Micro."""
TARGET_FORMATS: dict[TargetName, str] = {"portable": "onnx", **dict.fromkeys(MICRO_TARGETS, "tflite")}
"""The only format that each target changes."""
