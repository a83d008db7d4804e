import shutil
import subprocess

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from support import in_process
from support.model_builders import TfliteModelBuilder, create_array
from support.report_fixtures import create_manifest, write_tflite

from trimkit.core.errors import StageError
from trimkit.data.preprocessing.steps import compile_steps
from trimkit.formats.tflite.micro.c_array import write_c_array
from trimkit.formats.tflite.micro.model import MicroModel
from trimkit.formats.tflite.micro.validation import validate_kernels

CLASSES = ['say "hi" \\', "*/ int x; /*", "??/\n#error no", "猫1", "%s"]
STRICT_FLAGS = ["-Wall", "-Wextra", "-pedantic", "-Werror"]
COMPILERS = {"c": ["gcc", "-std=c11", "-x", "c"], "c++": ["g++", "-std=c++11", "-x", "c++"]}


def write_sources(model, manifest):
    """Write the C array next to `model`, after the static checks, and return its requirements."""
    validate_kernels((micro_model := MicroModel(model)).file)
    manifest.micro = micro_model.estimate_requirements()
    write_c_array(model, manifest, model.parent, model.stem)
    return manifest.micro


def compile_and_run(model, body, language="c", caller_language=None):
    """Compile the source, link it with a main function that runs `body`, and return its stdout."""
    directory = model.parent
    if not shutil.which(COMPILERS[caller_language or language][0]):
        pytest.skip("no compiler")
    shutil.copy(model.with_suffix(".h"), directory / "header.h")
    (directory / "main.c").write_text(
        f'#include <stdio.h>\n#include "header.h"\nint main(void) {{ {body} }}\n'
    )
    for command in (
        [*COMPILERS[language], *STRICT_FLAGS, "-c", model.with_suffix(".c"), "-o", "model.o"],
        [
            *COMPILERS[caller_language or language],
            *STRICT_FLAGS,
            "main.c",
            "-x",
            "none",
            "model.o",
            "-o",
            "main",
        ],
    ):
        subprocess.run(command, cwd=directory, check=True)
    return subprocess.run([directory / "main"], capture_output=True, check=True).stdout


@pytest.mark.parametrize(("language", "caller_language"), [("c", "c"), ("c", "c++"), ("c++", "c++")])
def test_array_equals_the_file_and_names_are_escaped(tmp_path, language, caller_language):
    model = write_tflite(tmp_path / '8 "bit".v2.tflite', ["RELU", "TANH"], inputs=['in"*/'])
    write_sources(model, create_manifest(classes=CLASSES))
    body = """
        if ((uintptr_t)net_8_bit_v2_model % 16) return 1;
        for (int i = 0; i < NET_8_BIT_V2_CLASS_COUNT; i++) printf("%s|", net_8_bit_v2_class_names[i]);
        printf("%s|", NET_8_BIT_V2_INPUT_NAME);
        fwrite(net_8_bit_v2_model, 1, sizeof net_8_bit_v2_model, stdout);"""
    names = "|".join([*CLASSES, 'in"*/', ""]).encode()
    assert compile_and_run(model, body, language, caller_language) == names + model.read_bytes()


@pytest.mark.parametrize(
    "steps",
    [
        [],
        [{"scale": 0.02}, {"normalize": {"mean": [0.5, 1, 2, 3], "std": [0.2]}}, "bgr", {"reshape": [40]}],
        [{"normalize": {"mean": [9, 3, 2, 1], "std": [4, 3, 2, 1]}}, {"reshape": [40]}, {"scale": 0.1}],
    ],
)
def test_c_preprocessing_matches_python(tmp_path, steps):
    model = write_tflite(tmp_path / "net.tflite", ["RELU"])
    preprocessing = {"inputs": {"input": {"shape": [40], "steps": steps}}}
    write_sources(model, create_manifest(classes=CLASSES, preprocessing=preprocessing))
    raw = np.random.default_rng(0).uniform(-20, 120, (1, 10, 4)).astype(np.float32)
    expected = np.clip(np.rint(compile_steps(steps, (10, 4))(raw).ravel() / 0.05) - 3, -128, 127)
    values = ", ".join(map(str, (raw[..., ::-1] if "bgr" in steps else raw).ravel()))
    body = f"""
        const float raw[] = {{{values}}};
        for (int i = 0; i < NET_INPUT_SIZE; i++) printf("%d ", net_quantize_input(raw[i], i));
        printf("%f", net_dequantize_output(17));"""
    assert [float(token) for token in compile_and_run(model, body).split()] == [*expected, 1.0]


def test_table_features_and_operators_are_listed(tmp_path):
    model = write_tflite(tmp_path / "net.tflite", ["RELU6", "HARD_SWISH", "RELU6"], width=3)
    features = [{"name": "mass", "fill": 2.5}, {"name": "kind", "fill": "b", "categories": ["a", "b"]}]
    preprocessing = {"table": {"columns": [], "features": features}}
    requirements = write_sources(model, create_manifest(classes=CLASSES, preprocessing=preprocessing))
    body = """
        struct { void AddRelu6() { printf("relu6 "); } void AddHardSwish() { printf("swish "); } } resolver;
        NET_REGISTER_OPERATORS(resolver);
        for (int i = 0; i < NET_FEATURE_COUNT; i++)
            printf("%s:%g ", net_feature_names[i], net_feature_fills[i]);"""
    assert compile_and_run(model, body, "c++") == b"swish relu6 mass:2.5 kind=a:0 kind=b:1 "
    assert requirements.operators == ["HARD_SWISH", "RELU6"]


def test_each_input_has_its_own_constants_in_interpreter_order(tmp_path):
    model = write_tflite(tmp_path / "net.tflite", ["ADD", "RELU", "RELU"], inputs=["left", "right"])
    scales = {"left": 0.5, "right": 0.25}
    inputs = {name: {"shape": [40], "steps": [{"scale": scale}]} for name, scale in scales.items()}
    manifest = create_manifest(classes=CLASSES, preprocessing={"inputs": inputs})
    requirements = write_sources(model, manifest)
    body = 'printf("%s %g %g", NET_INPUT0_NAME, net_input0_std[0], net_input1_std[0]);'
    assert compile_and_run(model, body) == b"right 4 2"
    # The addition holds three tensors of 40 bytes, each padded to 48. Later operators reuse that memory.
    assert requirements.peak_activation_bytes == 3 * 48


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"operators": ["RELU", "GELU"]}, "no kernel for GELU"),
        ({"operators": ["EXP"]}, "no integer kernel for EXP"),
        ({"operators": ["RELU"], "dtype": "FLOAT32"}, "float tensor 'tensor0'.*full_integer"),
        ({"operators": ["RELU"], "batch_size": 4}, "batch of 1"),
    ],
)
def test_model_that_tflite_micro_cannot_run_is_rejected(tmp_path, options, message):
    model = write_tflite(tmp_path / "net.tflite", **options)
    with pytest.raises(StageError, match=message):
        write_sources(model, create_manifest(classes=CLASSES))
    assert list(tmp_path.iterdir()) == [model]


def test_published_resnet(assets, tmp_path):
    model = shutil.copy(assets / "models/cifar10_resnet8_int8.tflite", tmp_path / "net.tflite")
    requirements = write_sources(model, create_manifest(classes=CLASSES))
    assert compile_and_run(model, "fwrite(net_model, 1, NET_MODEL_BYTES, stdout);") == model.read_bytes()
    assert requirements.peak_activation_bytes == 3 * 32 * 32 * 16


def test_each_output_has_its_own_constants_and_dynamic_axes_have_the_example_size(tmp_path):
    builder, options = TfliteModelBuilder(), schema.SoftmaxOptionsT(beta=1)
    source = builder.add_input((1, 1, 8), shapeSignature=[-1, -1, 8])
    values = builder.add_dense(source, create_array(2, 8), (1, 1, 2))
    logits = builder.add_dense(source, create_array(3, 8), (1, 1, 3))
    builder.graph.outputs = [builder.add_operator("SOFTMAX", [logits], (1, 1, 3), options), values]
    np.savez(tmp_path / "data.npz", x=create_array(200, 5, 8))
    recipe = {
        "data": {"source": "arrays", "path": str(tmp_path / "data.npz"), "classes": ["a", "b", "c"]},
        "model": {"file": str(builder.save(tmp_path))},
        "stages": [
            {"stage": "quantize", "name": "net", "full_integer": True},
            {"stage": "export", "from": "net", "c_array": True},
        ],
    }

    results = in_process.run_in_process(recipe, tmp_path / "out")

    body = """printf("%d %s %d %s %d %g", NET_OUTPUT_COUNT, NET_OUTPUT0_KIND, NET_OUTPUT0_SIZE,
        NET_OUTPUT1_KIND, NET_OUTPUT1_SIZE, net_dequantize_output0(0));"""
    model = results.folder / results.artifacts[0]["path"]
    assert compile_and_run(model, body) == b"2 probabilities 15 values 10 0.5"
    body = 'printf("%d %s", NET_OUTPUT0_LABEL_COUNT, net_output0_label_names[2]);'
    assert compile_and_run(model, body) == b"3 c"


def test_channels_first_input_is_normalized_per_channel(tmp_path):
    builder, options = TfliteModelBuilder(), schema.Conv2DOptionsT(strideW=1, strideH=1)
    source = builder.add_input((1, 3, 2, 4))
    image = builder.add_operator("TRANSPOSE", [source, np.int32([0, 2, 3, 1])], (1, 2, 4, 3))
    builder.add_operator("CONV_2D", [image, create_array(2, 1, 1, 3), create_array(2)], (1, 2, 4, 2), options)
    mean, std = np.float32([100, 0, -50]), np.float32([10, 1, 5])
    np.savez(tmp_path / "data.npz", x=(raw := create_array(200, 2, 4, 3) * std + mean))
    steps = [{"normalize": {"mean": mean.tolist(), "std": std.tolist()}}]
    recipe = {
        "data": {"source": "arrays", "path": str(tmp_path / "data.npz"), "preprocess": steps},
        "model": {"file": str(builder.save(tmp_path))},
        "stages": [
            {"stage": "quantize", "name": "net", "full_integer": True, "effort": "fast"},
            {"stage": "export", "from": "net", "c_array": True},
        ],
    }

    results = in_process.run_in_process(recipe, tmp_path / "out")

    body = f"""
        const float raw[] = {{{", ".join(map(str, raw[0].transpose(2, 0, 1).ravel()))}}};
        for (int i = 0; i < NET_INPUT_SIZE; i++)
            printf("%f ", (net_quantize_input(raw[i], i) - NET_INPUT_ZERO_POINT) * NET_INPUT_SCALE);"""
    actual = np.float32(compile_and_run(results.folder / results.artifacts[0]["path"], body).split())
    np.testing.assert_allclose(actual, ((raw[0] - mean) / std).transpose(2, 0, 1).ravel(), atol=0.03)


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        ({"pad_to_multiple": 4}, b"[{pad_to_multiple: {size: 4, fill: [100.0, 50.0]}}]"),
        ({"center_crop": {"size": 4, "fill": [1]}}, b"[{center_crop: {size: 4, fill: [110.0, 60.0]}}]"),
    ],
)
def test_padding_after_normalization_is_stated_in_raw_units(tmp_path, step, expected):
    model = write_tflite(tmp_path / "net.tflite", ["RELU"], width=32)
    steps = [{"normalize": {"mean": [100, 50], "std": [10]}}, step]
    preprocessing = {"inputs": {"input": {"shape": [3, 3, 2], "steps": steps}}}
    write_sources(model, create_manifest(preprocessing=preprocessing))
    assert compile_and_run(model, 'printf("%s", NET_INPUT_STEPS);') == expected
