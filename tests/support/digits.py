"""Small trained classifiers of scikit-learn's digits. Frameworks are imported only inside the factories."""

import contextlib
import functools
from unittest import mock

import numpy as np
from sklearn.datasets import load_digits

INPUT_SHAPE = [8, 8, 1]


def load_arrays():
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    images, labels = ((images[order] - 5) / 6).reshape(-1, *INPUT_SHAPE).astype(np.float32), labels[order]
    return {"x_train": images[500:], "y_train": labels[500:], "x_test": images[:500], "y_test": labels[:500]}


@functools.cache
def train_classifier(has_batch_norm=True):
    """Return a PyTorch model whose `source` can rebuild it."""
    import torch

    from trimkit.adapters.protocols.provider import ExampleData
    from trimkit.adapters.torch import provider
    from trimkit.options.model import ModelOptions

    options = ModelOptions(**get_model_options(has_batch_norm))
    model = provider.create_model(options, ExampleData(None, None), seed=0)
    data = load_arrays()
    images, labels = torch.tensor(data["x_train"]).movedim(-1, 1), torch.tensor(data["y_train"])
    optimizer = torch.optim.Adam(model.network.train().parameters(), 0.01)
    for indices in torch.randint(len(labels), (150, 32)):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model.network(images[indices]), labels[indices]).backward()
        optimizer.step()
    model.network.eval().zero_grad()
    return model


@contextlib.contextmanager
def limit_torch_steps():
    """Limit the step counts, so that no result depends on the machine's speed."""
    from trimkit.adapters.torch.data_free import synthesis
    from trimkit.adapters.torch.data_free.settings import DataFreeSettings, GdfqSettings, InversionSettings
    from trimkit.adapters.torch.quantization import reconstruction

    gdfq = GdfqSettings(max_steps=24, epochs=2, centroid_samples_per_class=8)
    settings = DataFreeSettings(InversionSettings(max_steps=15), gdfq)
    names = ("synthesize_samples", "train_generator_and_student")
    functions = {name: functools.partial(getattr(synthesis, name), settings=settings) for name in names}
    with (
        mock.patch.multiple(synthesis, **functions),
        mock.patch.object(reconstruction, "MAX_STEPS", 30),
    ):
        yield


def get_model_options(has_batch_norm=True):
    path = __file__.replace("digits.py", "residual_net.py")
    return {
        "factory": f"{path}:ResidualNet",
        "arguments": {"has_batch_norm": has_batch_norm},
        "input_shape": INPUT_SHAPE,
    }


def iterate_multi_task_samples():
    """Yield digits in three sizes with their class, a regression target far from 0, and a pixel mask."""
    arrays = load_arrays()
    for index, (image, label) in enumerate(zip(arrays["x_train"], arrays["y_train"], strict=True)):
        image = np.pad(image, [(0, 2 * (index % 3)), (0, index % 3), (0, 0)], constant_values=image.min())
        ink = np.float32([5000 + 1000 * image.mean()])
        yield image, {"classes": label, "ink": ink, "mask": (image[..., 0] > 0).astype(np.int64)}


def build_keras_multi_head():
    """The Keras counterpart of `gradient_models.MultiHead`. Its class heads end in a softmax."""
    import keras

    features = images = keras.Input((None, None, 1))
    for _ in range(2):
        features = keras.layers.Conv2D(16, 3, padding="same")(features)
        features = keras.layers.ReLU()(keras.layers.BatchNormalization(momentum=0.8)(features))
    outputs = {
        "classes": keras.layers.Dense(10, "softmax", name="classes")(
            keras.layers.GlobalMaxPooling2D()(features)
        ),
        "ink": keras.layers.Dense(1, name="ink")(keras.layers.GlobalAveragePooling2D()(features)),
        "mask": keras.layers.Conv2D(2, 1, activation="softmax", name="mask")(features),
    }
    return keras.Model(images, outputs)
