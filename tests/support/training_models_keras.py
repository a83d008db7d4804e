import keras
from keras import layers


def build_branched_cnn():
    """Has an addition, a concatenation, depthwise layers, a gate, a nested model and a flatten."""
    image = keras.Input((8, 8, 1))
    x = layers.Conv2D(24, 3, padding="same", use_bias=False, name="stem")(image)
    x = layers.ReLU()(layers.BatchNormalization(momentum=0.8)(x))
    inner = [
        layers.Conv2D(32, 1, activation="relu"),
        layers.DepthwiseConv2D(3, padding="same"),
        layers.Conv2D(24, 1),
    ]
    x = x + keras.Sequential(inner, name="block")(x)
    left = layers.SeparableConv2D(16, 3, strides=2, padding="same", activation="relu", name="left")(x)
    right = layers.Conv2D(16, 3, strides=2, padding="same", activation="relu", name="right")(x)
    x = layers.Concatenate()([left, right])
    gate = layers.Dense(32, activation="sigmoid", name="gate")(layers.GlobalAveragePooling2D()(x))
    x = layers.Multiply()([x, layers.Reshape((1, 1, 32))(gate)])
    x = layers.Dense(32, activation="relu", name="hidden")(layers.Flatten()(x))
    return keras.Model(image, layers.Dense(10, activation="softmax", name="head")(x))


class FixedWidthMlp(keras.Model):
    """The first layer's width is hard-coded in `call`."""

    def __init__(self):
        super().__init__()
        self.first = layers.Dense(32, activation="relu", name="first")
        self.second = layers.Dense(64, activation="relu", name="second")
        self.head = layers.Dense(10, name="head")

    def call(self, x):
        x = keras.ops.reshape(
            keras.ops.transpose(keras.ops.reshape(self.first(x), (-1, 4, 8)), (0, 2, 1)), (-1, 32)
        )
        return self.head(self.second(x))


def build_dropout_mlp():
    hidden = [layers.Dense(32, activation="relu"), layers.BatchNormalization(), layers.Dropout(0.3)]
    return keras.Sequential([keras.Input((64,)), *hidden, layers.Dense(10)])


def build_binary_classifier():
    return keras.Sequential([keras.Input((30,)), layers.Dense(16, "relu"), layers.Dense(1, "sigmoid")])


def build_lstm():
    return keras.Sequential([keras.Input((8, 8)), layers.LSTM(24), layers.Dense(10)])


def build_sequential_cnn():
    convolutions = [layers.Conv2D(width, 3, padding="same", activation="relu") for width in (32, 64, 32)]
    return keras.Sequential([keras.Input((8, 8, 1)), *convolutions, layers.Flatten(), layers.Dense(10)])


def build_parametrized(kind):
    """Return a CNN whose three layers have a LoRA adapter or spectral normalization."""

    def build_layer(layer_class, name, *arguments):
        if kind == "lora":
            return layer_class(*arguments, lora_rank=2, name=name)
        return layers.SpectralNormalization(layer_class(*arguments), name=name)

    first, second = (build_layer(layers.Conv2D, name, 16, 3) for name in ("first", "second"))
    hidden = [first, layers.ReLU(), second, layers.ReLU(), layers.Flatten()]
    model = keras.Sequential([keras.Input((8, 8, 1)), *hidden, build_layer(layers.Dense, "head", 10)])
    for weight in model.weights:
        if weight.name == "lora_kernel_b":
            weight.assign(keras.random.normal(weight.shape, stddev=0.05))
    return model


def build_unet():
    image = keras.Input((None, None, 1))
    skip = layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(12, 3, padding="same")(image)))
    x = layers.Conv2D(24, 3, padding="same", activation="relu")(layers.MaxPooling2D()(skip))
    x = layers.Conv2DTranspose(12, 3, 2, padding="same", name="upsample")(x)
    x = layers.Conv2D(12, 3, padding="same", activation="relu")(layers.Concatenate()([x, skip]))
    return keras.Model(image, layers.Conv2D(3, 1, activation="softmax", name="head")(x))


def build_multi_head_mlp():
    """Also returns the hidden layer that both heads read."""
    x = keras.Input((6,))
    features = layers.Dense(24, "relu", name="hidden")(layers.Dense(64, "relu", name="stem")(x))
    heads = {name: layers.Dense(2, name=name)(features) for name in ("amounts", "category")}
    return keras.Model(x, heads | {"features": features})


def build_regressor(head):
    x = keras.Input((6,))
    regularizer = keras.regularizers.L2(1e-4)
    y = layers.Dense(2, use_bias=head != "no_bias", kernel_regularizer=regularizer)(
        layers.Dense(32, "relu")(x)
    )
    if head == "sum":
        return keras.Model(x, y + layers.Dense(2)(x))
    return keras.Model(
        x, {"relu": layers.ReLU(), "batch_norm": layers.BatchNormalization()}.get(head, layers.Identity())(y)
    )


def build_tagger():
    hidden = [layers.Embedding(12, 8), layers.Dense(32, "relu")]
    return keras.Sequential([keras.Input((None,), dtype="int32"), *hidden, layers.Dense(3)])
