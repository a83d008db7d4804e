"""Imports Keras 3 with the TensorFlow backend, regardless of `KERAS_BACKEND`. Import both from here."""

import os
import platform
import sys

if "keras" not in sys.modules:
    os.environ["KERAS_BACKEND"] = "tensorflow"
    # By default TensorFlow reserves all GPU memory, which leaves none for other workers.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    if platform.machine().lower() in ("x86_64", "amd64"):
        # TensorFlow enables oneDNN only for AVX-512, but it trains up to twice as fast with AVX2 too.
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")

# Keras and TensorFlow import these optional packages for unused features, which takes seconds.
_blocked_modules = {"jax", "matplotlib", "pandas", "scipy", "sklearn"} - sys.modules.keys()
sys.modules.update(dict.fromkeys(_blocked_modules))  # type: ignore[arg-type]
try:
    import keras
    import tensorflow as tf
finally:
    for _name in _blocked_modules:
        del sys.modules[_name]

__all__ = ["keras", "tf"]

# `tf.keras` selects its Keras version on first access. Access it before importing TFMOT can switch it.
dir(tf.keras)
