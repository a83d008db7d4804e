"""Small Keras models that together cover every standard layer and activation."""

import keras
import numpy as np
from keras import layers

ACTIVATIONS = (
    "celu elu exponential gelu glu hard_shrink hard_sigmoid hard_silu hard_tanh leaky_relu linear "
    "log_sigmoid log_softmax mish relu relu6 selu sigmoid silu soft_shrink softmax softplus softsign "
    "sparse_plus sparse_sigmoid sparsemax squareplus tanh tanh_shrink"
)


def _concatenate_branches(inputs, branches):
    """Concatenate all branches so that an error in any is visible, and randomize the 1-D weights."""
    model = keras.Model(inputs, layers.Concatenate()([layers.Flatten()(branch) for branch in branches]))
    rng = np.random.default_rng(0)
    for weight in model.weights:
        if weight.ndim == 1 and weight.dtype == "float32":
            weight.assign(weight + rng.uniform(0.1, 0.5, weight.shape).astype("float32"))
    return model


def build_activations():
    x = keras.Input((6,))
    y = layers.Dense(6)(x)
    variants = [
        *map(layers.Activation, ACTIVATIONS.split()),
        layers.PReLU(),
        layers.ReLU(3.0, 0.1, 0.2),
        layers.ELU(0.5),
        layers.LeakyReLU(),
    ]
    return _concatenate_branches(x, [*(layer(y) for layer in variants), keras.ops.gelu(x, approximate=True)])


def build_images():
    x = keras.Input((8, 8, 4))
    convolutions = [
        layers.Conv2D(4, 3, strides=2, padding="same"),
        layers.Conv2D(4, 3, dilation_rate=2, padding="same"),
        layers.Conv2D(4, 3, groups=2),
        layers.DepthwiseConv2D(3, depth_multiplier=2),
        layers.DepthwiseConv2D(3, dilation_rate=2),
        layers.SeparableConv2D(4, 3),
        layers.Conv2DTranspose(2, 3, strides=2, padding="same"),
    ]
    others = [
        *(layers.MaxPooling2D(), layers.AveragePooling2D(3, padding="same"), layers.GlobalMaxPooling2D()),
        *(
            layers.GlobalAveragePooling2D(),
            layers.UpSampling2D(),
            layers.UpSampling2D(interpolation="bilinear"),
        ),
        *(
            layers.ZeroPadding2D(),
            layers.Cropping2D(1),
            layers.Permute((2, 1, 3)),
            layers.Reshape((-1, 2)),
            layers.Resizing(5, 5),
        ),
        *(
            layers.CenterCrop(4, 4),
            layers.Rescaling(0.5, 1),
            layers.Normalization(mean=1.0, variance=2.0),
            layers.RandomFlip(),
        ),
        *(
            layers.RandomRotation(0.2),
            layers.SpatialDropout2D(0.5),
            layers.GaussianNoise(1.0),
            layers.BatchNormalization(),
        ),
        *(
            layers.GroupNormalization(2),
            layers.LayerNormalization(),
            layers.UnitNormalization(),
            layers.RMSNormalization(),
        ),
    ]
    normalized = [layers.BatchNormalization()(layer(x)) for layer in convolutions]
    return _concatenate_branches(x, normalized + [layer(x) for layer in others])


def build_volumes():
    x = keras.Input((4, 4, 4, 2))
    variants = [
        layers.Conv3D(2, 2),
        layers.Conv3DTranspose(2, 2),
        layers.MaxPooling3D(),
        layers.AveragePooling3D(2),
        layers.UpSampling3D(),
    ]
    variants += [
        layers.GlobalAveragePooling3D(),
        layers.GlobalMaxPooling3D(),
        layers.ZeroPadding3D(),
        layers.Cropping3D(),
    ]
    return _concatenate_branches(
        x,
        [
            layer(x)
            for layer in [*variants, layers.TimeDistributed(layers.Conv2D(2, 2)), layers.ConvLSTM2D(1, 2)]
        ],
    )


def build_signals():
    x = keras.Input((8, 4))
    convolutions = [
        layers.Conv1D(4, 3, dilation_rate=2, padding="causal"),
        layers.Conv1D(4, 3),
        layers.DepthwiseConv1D(3),
    ]
    convolutions += [layers.SeparableConv1D(4, 3), layers.Conv1DTranspose(2, 3), layers.Dense(3)]
    others = [
        layers.MaxPooling1D(),
        layers.AveragePooling1D(2),
        layers.GlobalAveragePooling1D(),
        layers.GlobalMaxPooling1D(),
    ]
    others += [
        layers.UpSampling1D(),
        layers.ZeroPadding1D(),
        layers.Cropping1D(),
        layers.TimeDistributed(layers.Dense(2)),
    ]
    shared = layers.Dense(4)
    pair = [shared(x), shared(layers.Dropout(0.5)(layers.Activation("tanh")(x)))]
    merges = [
        layers.Add(),
        layers.Subtract(),
        layers.Multiply(),
        layers.Average(),
        layers.Maximum(),
        layers.Minimum(),
        layers.Dot(2),
    ]
    branches = [layers.BatchNormalization()(layer(x)) for layer in convolutions] + [
        layer(x) for layer in others
    ]
    return _concatenate_branches(
        x, [*branches, *(merge(pair) for merge in merges), layers.RepeatVector(2)(layers.Flatten()(x))]
    )


def build_recurrent():
    x = keras.Input((3, 4))
    variants = [
        layers.LSTM(3),
        layers.GRU(3, return_sequences=True),
        layers.GRU(2, reset_after=False),
        layers.SimpleRNN(2),
    ]
    variants += [
        layers.Bidirectional(layers.LSTM(2)),
        keras.Sequential([layers.Masking(), layers.RNN(layers.GRUCell(2))]),
    ]
    return _concatenate_branches(x, [layer(x) for layer in variants])


def build_text():
    inputs = {"words": keras.Input((5,), dtype="int32"), "extra": keras.Input((3,))}
    x = layers.Embedding(10, 8)(inputs["words"])
    attended = [
        layers.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True),
        layers.GroupQueryAttention(2, 4, 2)(x, x),
    ]
    attended += [layers.Attention()([x, x]), layers.AdditiveAttention()([x, x])]
    masked = layers.LSTM(2)(layers.Embedding(10, 4, mask_zero=True)(inputs["words"]))
    return _concatenate_branches(
        inputs, [*attended, masked, layers.EinsumDense("ab,bc->ac", 2)(inputs["extra"])]
    )


def build_mobile():
    x = keras.Input((6, 6, 3))
    y = layers.Activation("hard_swish")(layers.BatchNormalization()(layers.Conv2D(4, 3)(x)))
    gate = layers.Conv2D(4, 1, activation="hard_sigmoid")(layers.GlobalAveragePooling2D(keepdims=True)(y))
    return _concatenate_branches(
        x, [layers.GlobalAveragePooling2D()(layers.DepthwiseConv2D(3)(layers.Multiply()([y, gate])))]
    )


def build_channels_first():
    x = keras.Input((3, 6, 5))
    y = layers.Conv2D(4, 3, data_format="channels_first")(x)
    return _concatenate_branches(x, [layers.BatchNormalization(axis=1)(y)])


class Block(layers.Layer):
    def __init__(self, width, **kwargs):
        super().__init__(**kwargs)
        self.dense = layers.Dense(width, activation="relu")

    def build(self, shape):
        self.scale = self.add_weight(shape=(), initializer="random_uniform")

    def call(self, x):
        return self.dense(x) * (1 + self.scale)


class Subclassed(keras.Model):
    def __init__(self, width=8, custom_layer=True):
        super().__init__()
        self.body = Block(width) if custom_layer else layers.Dense(width, activation="relu")
        self.dropout, self.head = layers.Dropout(0.5), layers.Dense(1, activation="sigmoid")

    def call(self, x, training=False):
        return self.head(self.dropout(self.body(x), training=training))


def build_lambda():
    return keras.Sequential(
        [keras.Input((4,)), layers.Dense(8), layers.Lambda(lambda x: x * 2), layers.Dense(3)]
    )


def build_unconvertible():
    import tensorflow as tf

    return keras.Sequential([keras.Input((4,)), layers.Lambda(tf.math.digamma, name="odd")])


def build_fixed_batch():
    flatten_all = layers.Lambda(lambda x: keras.ops.reshape(x, (1, 4)))
    return keras.Sequential([keras.Input((4,)), flatten_all, layers.Dense(2)])


def build_residual():
    x = keras.Input((8, 8, 1))
    stem = keras.Sequential(
        [layers.Conv2D(8, 3, name="first"), layers.BatchNormalization(momentum=0.8), layers.ReLU()],
        name="stem",
    )
    y = stem(x)
    z = layers.BatchNormalization(momentum=0.8)(
        layers.DepthwiseConv2D(3, padding="same", name="depthwise")(y)
    )
    y = layers.Flatten()(layers.MaxPooling2D()(layers.ReLU()(layers.Add()([y, z]))))
    return keras.Model(
        x, layers.Dense(10, name="head")(layers.Dropout(0.1)(layers.Dense(24, "relu", name="hidden")(y)))
    )
