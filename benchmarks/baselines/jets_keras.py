"""Jet tagging as a notebook does it: two fits, TFMOT's wrappers, int8, and a per-sample loop.

Arguments: data, first pruning step, output directory. Prints the dense, sparse and int8 accuracies.
"""

import json
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf
import tensorflow_model_optimization as tfmot
import tf_keras as keras
from sklearn.preprocessing import StandardScaler
from tflite_loop import score_file

data, begin_step, directory = np.load(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3])
keras.utils.set_random_seed(0)
scaler = StandardScaler()
x_train, y_train = scaler.fit_transform(data["x_train"]), keras.utils.to_categorical(data["y_train"])
x_test, y_test = scaler.transform(data["x_test"]), data["y_test"]


def build_network(l1):
    def create_dense(width, activation):
        penalty = keras.regularizers.l1(l1) if l1 else None
        return keras.layers.Dense(
            width, activation, kernel_initializer="lecun_uniform", kernel_regularizer=penalty
        )

    hidden = [create_dense(width, "relu") for width in (64, 32, 32)]
    return keras.Sequential([keras.Input((16,)), *hidden, create_dense(5, "softmax")])


def fit_and_score(model, *callbacks):
    model.compile(keras.optimizers.Adam(1e-4), "categorical_crossentropy", ["accuracy"])
    standard_callbacks = [
        keras.callbacks.ReduceLROnPlateau(factor=0.5, patience=10),
        keras.callbacks.EarlyStopping(patience=20),
        keras.callbacks.ModelCheckpoint(
            str(directory / "best.h5"), save_best_only=True, save_weights_only=True
        ),
    ]
    model.fit(x_train, y_train, 1024, 30, 0, [*standard_callbacks, *callbacks], validation_split=0.25)
    return float(np.mean(model.predict(x_test, batch_size=1024, verbose=0).argmax(1) == y_test))


pruning = tfmot.sparsity.keras
sparse = pruning.prune_low_magnitude(
    build_network(1e-4), pruning.ConstantSparsity(0.75, begin_step, frequency=100)
)
accuracies = [fit_and_score(build_network(0)), fit_and_score(sparse, pruning.UpdatePruningStep())]

converter = tf.lite.TFLiteConverter.from_keras_model(pruning.strip_pruning(sparse))
converter.optimizations = [tf.lite.Optimize.DEFAULT]
converter.representative_dataset = lambda: ([row[None]] for row in x_train[:100])
converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
converter.inference_input_type = converter.inference_output_type = tf.int8
(directory / "int8.tflite").write_bytes(converter.convert())
print(json.dumps([*accuracies, score_file(directory / "int8.tflite", x_test, y_test)]))
