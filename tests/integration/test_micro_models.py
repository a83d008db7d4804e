"""Keras and PyTorch models, compressed for TFLite Micro and run on its interpreter and through Vela."""

import numpy as np
import pytest
from PIL import Image
from support.framework_process import call_in_framework_process
from support.in_process import compress_in_process
from support.micro_runtime import create_micro_interpreter, read_header_macros, run_on_both_runtimes

from trimkit.formats.tflite.micro.model import MicroModel
from trimkit.formats.tflite.micro.vela import compile_with_vela
from trimkit.options.vela import VelaOptions

pytest.importorskip("tflite_micro")
pytest.importorskip("ethosu")

INPUT_SHAPES = {"mlp": (16,), "lstm": (4, 3), "gru": (4, 3), "torch_gru": (4, 3), "upsampling": (4, 5, 3)}
PUBLISHED_MODELS = {"resnet8": "cifar10_resnet8.h5", "wake_words": "wake_words_mobilenet.h5"}
NPU_MODELS = [*INPUT_SHAPES, *PUBLISHED_MODELS]


def build_keras_model(name):
    import keras
    from keras import layers

    keras.utils.set_random_seed(0)
    hidden_layers = {
        "mlp": [layers.Dense(32, activation="relu"), layers.Dense(32, activation="relu")],
        "lstm": [layers.LSTM(8)],
        "gru": [layers.GRU(8)],
        "upsampling": [layers.Conv2D(4, 1), layers.UpSampling2D(2), layers.Conv2D(4, 3), layers.Flatten()],
        "embedding": [layers.Embedding(30, 8), layers.Flatten()],
    }
    return keras.Sequential(
        [keras.Input(INPUT_SHAPES.get(name, (6,))), *hidden_layers[name], layers.Dense(3)]
    )


def compress_model(name, source, samples, directory, options=None):
    model = source or build_keras_model(name)
    stages = [
        {"stage": "quantize", "name": "quantized", **(options or {"effort": "fast"})},
        {"stage": "export", "from": "quantized"},
    ]
    settings = {"stages": stages, "data.preprocess": []}
    results = compress_in_process(model, samples, directory, target="tflite_micro", settings=settings)
    return {artifact["model"]: artifact for artifact in results.artifacts}["quantized"]


def create_samples(name, request):
    if name == "resnet8":
        return np.load(request.getfixturevalue("assets") / "data/cifar10.npz")["x_test"][:100]
    if name == "wake_words":
        paths = sorted(request.getfixturevalue("assets").glob("data/imagenet/train/*/*"))[:40]
        return np.stack([Image.open(path).convert("RGB").resize((96, 96)) for path in paths]) / 255
    rng = np.random.default_rng(0)
    return (
        rng.integers(0, 30, (200, 6))
        if name == "embedding"
        else rng.uniform(-1, 1, (200, *INPUT_SHAPES[name]))
    )


TORCH_GRU = """
import torch


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.head = torch.nn.GRU(3, 8, batch_first=True), torch.nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.gru(x)[0][:, -1])
"""


@pytest.fixture(scope="module", params=[*NPU_MODELS, "embedding"])
def compressed(request, tmp_path_factory):
    """The model's name, the quantized file's path, its entry in results.json, and input samples."""
    name, directory = request.param, tmp_path_factory.mktemp("micro")
    samples, framework, source = create_samples(name, request).astype(np.float32), "keras", None
    if name in PUBLISHED_MODELS:
        source = request.getfixturevalue("assets") / "models" / PUBLISHED_MODELS[name]
    elif name == "torch_gru":
        (directory / "network.py").write_text(TORCH_GRU)
        framework, source = "torch", f"{directory / 'network.py'}:Network"
    artifact = call_in_framework_process(framework, compress_model, name, source, samples, directory / "out")
    return name, directory / "out" / artifact["path"], artifact, samples


def test_model_runs_in_exactly_the_stated_arena_and_matches_litert(compressed):
    _, path, artifact, samples = compressed
    arena_bytes = int(read_header_macros(path)["ARENA_BYTES"])

    actual, expected = run_on_both_runtimes(path, samples[:8], arena_bytes)

    assert np.ptp(expected, axis=0).max() > 10
    np.testing.assert_allclose(actual, expected, atol=2)
    assert (artifact["micro"]["arena_bytes"], artifact["micro"]["is_arena_measured"]) == (arena_bytes, True)


def test_stated_arena_is_the_minimum_plus_the_documented_margin(compressed):
    _, path, artifact, _ = compressed
    min_bytes = artifact["micro"]["arena_bytes"] - 1024 - 16 * len(MicroModel(path).file.operators)
    create_micro_interpreter(path, min_bytes)
    with pytest.raises(RuntimeError, match="failed to allocate"):
        create_micro_interpreter(path, min_bytes - 16)


def test_converters_own_quantizer_also_gives_a_checked_file(tmp_path):
    samples = create_samples("embedding", None)
    arguments = "embedding", None, samples, tmp_path, {"quantizer": "framework"}
    artifact = call_in_framework_process("keras", compress_model, *arguments)
    assert artifact["micro"]["is_arena_measured"] and "GATHER" in artifact["micro"]["operators"]


def test_static_arena_estimate_is_an_upper_bound(compressed):
    _, path, artifact, _ = compressed
    measured_bytes = artifact["micro"]["arena_bytes"]
    assert measured_bytes <= MicroModel(path).estimate_requirements().arena_bytes <= 2 * measured_bytes + 4096


def test_vela_leaves_only_embedding_lookups_on_the_cpu(compressed, tmp_path):
    name, path, _, _ = compressed

    report = compile_with_vela(path, tmp_path / "compiled.tflite", VelaOptions()).ethos_u

    assert report.cpu_operators == ({} if name in NPU_MODELS else {"GATHER": 1})
    assert report.cycles > 0 and report.memory_bytes["sram"] > 0
