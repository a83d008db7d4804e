"""`target: tflite_micro` and `ethos_u` on handmade TFLite files, which need no framework."""

import json
import shutil
import sys

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from support.in_process import get_artifacts_by_name, run_in_process
from support.micro_runtime import read_header_macros, run_on_both_runtimes
from support.model_builders import TfliteModelBuilder, create_array, run_file

import trimkit
from trimkit.core.errors import InputError, StageError
from trimkit.formats.tflite.micro.interpreter import MicroSession
from trimkit.formats.tflite.micro.lowering import lower_for_micro
from trimkit.formats.tflite.micro.model import MicroModel
from trimkit.pipeline import environment
from trimkit.report.page import write_report

pytest.importorskip("tflite_micro")
pytest.importorskip("ethosu")


def build_mlp(directory, activation="TANH", options=None):
    builder = TfliteModelBuilder()
    source = builder.add_input((1, 8), shapeSignature=[-1, 8])
    hidden = builder.add_dense(source, create_array(16, 8, scale=0.2), (1, 16))
    builder.add_dense(
        builder.add_operator(activation, [hidden], (1, 16), options), create_array(3, 16), (1, 3)
    )
    return builder.save(directory)


def run_recipe(path, samples=None, quantize=(), export=(), **keys):
    np.savez(path.with_name("data.npz"), x=create_array(200, 8) if samples is None else samples)
    recipe = {
        "data": {"source": "arrays", "path": str(path.with_name("data.npz"))},
        "model": {"file": str(path)},
        "stages": [
            {"stage": "quantize", "name": "net", "effort": "fast", **dict(quantize)},
            {"stage": "export", **dict(export)},
            {"stage": "evaluate"},
        ],
    }
    results = run_in_process(recipe | keys, path.with_name("out"))
    artifact = get_artifacts_by_name(results)["net.tflite"]
    return results, artifact, results.folder / artifact["path"]


def test_scores_and_predictions_come_from_the_micro_interpreter(tmp_path):
    results, artifact, path = run_recipe(build_mlp(tmp_path), target="tflite_micro")

    scores, macros = np.load(results.folder / artifact["scores"]), read_header_macros(path)
    samples = create_array(200, 8)[scores["rows"]]
    stored, _ = run_on_both_runtimes(path, samples, int(macros["ARENA_BYTES"]))
    expected = (stored - int(macros["OUTPUT_ZERO_POINT"].strip("()"))) * float(macros["OUTPUT_SCALE"][:-1])
    np.testing.assert_allclose(scores["outputs"], expected, atol=1e-5)
    np.testing.assert_allclose(trimkit.load(path).predict(samples).outputs, expected, atol=1e-5)


def test_c_array_without_the_extra_has_a_sufficient_arena(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "tflite_micro", None)
        patch.setattr(environment, "_LIBRARIES", ())  # As in such an installation, the cache key differs.
        _, artifact, path = run_recipe(
            build_mlp(tmp_path), quantize={"full_integer": True}, export={"c_array": True}
        )

    assert not artifact["micro"]["is_arena_measured"]
    assert any("install the `micro` extra" in note for note in artifact["notes"])
    actual, expected = run_on_both_runtimes(
        path, create_array(4, 8), int(read_header_macros(path)["ARENA_BYTES"])
    )
    np.testing.assert_allclose(actual, expected, atol=2)


def build_pow(directory):
    builder = TfliteModelBuilder()
    builder.add_operator("POW", [builder.add_input((1, 8)), np.float32([2])], (1, 8))
    return builder.save(directory)


def build_int64_product(directory):
    """The operator passes the static checks, and only the interpreter finds that it lacks this dtype."""
    builder = TfliteModelBuilder()
    indices = builder.add_input((1, 8), "int64")
    builder.add_operator("MUL", [indices, indices], (1, 8), schema.MulOptionsT(), dtype="int64")
    return builder.save(directory)


def build_ellipsis_slice(directory):
    """TFLite Micro does not implement the ellipsis of `x[..., 2:]`."""
    builder, options = TfliteModelBuilder(), schema.StridedSliceOptionsT(endMask=2, ellipsisMask=1)
    operands = [builder.add_input((1, 4, 4)), np.int32([0, 2]), np.int32([0, 0]), np.int32([1, 1])]
    builder.add_operator("STRIDED_SLICE", operands, (1, 4, 2), options)
    return builder.save(directory)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (build_pow, "TFLite Micro has no kernel for POW"),
        (build_int64_product, "TFLite Micro cannot run the file: .*MUL"),
        (build_ellipsis_slice, "TFLite Micro cannot run the file: [ -~]+$"),
    ],
)
def test_file_that_does_not_run_correctly_is_not_delivered(tmp_path, build, message):
    recipe = {
        "target": "tflite_micro",
        "model": {"file": str(build(tmp_path))},
        "stages": [{"stage": "export"}],
    }
    with pytest.raises(StageError, match=message):
        run_in_process(recipe, tmp_path / "out")
    assert not list(tmp_path.glob("out/**/*.tflite"))


def test_wrong_outputs_on_the_interpreter_fail_float_and_int8_exports(tmp_path, monkeypatch):
    predict_outputs = MicroSession.predict_outputs
    monkeypatch.setattr(MicroSession, "predict_outputs", lambda *x: [-y for y in predict_outputs(*x)])
    with pytest.raises(StageError) as error:
        run_recipe(build_mlp(tmp_path, "RELU"), target="tflite_micro")
    assert "on TFLite Micro, the file differs from LiteRT" in str(error.value)
    assert "differs from its simulation" in str(error.value)
    assert not list(tmp_path.glob("out/**/*.tflite"))


def test_16_bit_activations_run_on_the_interpreter(tmp_path):
    _, artifact, path = run_recipe(
        build_mlp(tmp_path), quantize={"activation_bits": 16}, target="tflite_micro"
    )

    arena_bytes = int(read_header_macros(path)["ARENA_BYTES"])
    np.testing.assert_allclose(*run_on_both_runtimes(path, create_array(8, 8), arena_bytes), atol=16)
    assert "int16_t net_quantize_input" in path.with_suffix(".h").read_text()
    assert artifact["precision"] == "w8a16"


def test_mode_without_micro_kernels_is_rejected_before_any_work(tmp_path):
    with pytest.raises(InputError, match="mode: TFLite Micro has no kernels for `dynamic`"):
        run_recipe(build_mlp(tmp_path), quantize={"mode": "dynamic"}, target="tflite_micro")


def test_c_array_leaves_the_recipes_other_files_to_litert(tmp_path):
    np.savez(tmp_path / "data.npz", x=create_array(200, 8))
    recipe = {
        "data": {"source": "arrays", "path": str(tmp_path / "data.npz")},
        "model": {"file": str(build_mlp(tmp_path))},
        "stages": [
            {"stage": "quantize", "name": "net", "effort": "fast", "full_integer": True},
            {"stage": "quantize", "name": "dynamic", "mode": "dynamic"},
            {"stage": "export", "c_array": True},
        ],
    }
    artifacts = run_in_process(recipe, tmp_path / "out").artifacts
    assert {x["model"]: "micro" in x for x in artifacts} == {"source": False, "net": True, "dynamic": False}


@pytest.mark.parametrize(
    ("activation", "options", "accelerator", "cpu_operators"),
    [
        ("GELU", schema.GeluOptionsT(), "ethos-u85-256", {}),
        ("L2_NORMALIZATION", schema.L2NormOptionsT(), "ethos-u65-256", {"L2_NORMALIZATION": 1}),
    ],
)
def test_ethos_u_delivers_and_reports_the_compiled_file(
    tmp_path, activation, options, accelerator, cpu_operators
):
    source_path = build_mlp(tmp_path, activation, options)
    results, artifact, path = run_recipe(source_path, target="ethos_u", vela={"accelerator": accelerator})

    micro, macros = artifact["micro"], read_header_macros(path)
    report, compiled = micro["ethos_u"], MicroModel(path.with_name("net.vela.tflite"))
    assert json.loads(path.with_suffix(".tflite.json").read_text())["micro"] == micro
    assert (report["file"], report["cpu_operators"]) == ("net.vela.tflite", cpu_operators)
    assert compiled.operators == micro["operators"] == [*cpu_operators, "ethos-u"]
    assert (macros["ACCELERATOR"], int(macros["MODEL_BYTES"])) == (f'"{accelerator}"', len(compiled.content))
    assert int(macros["ARENA_BYTES"]) > report["memory_bytes"]["sram"] > 0
    assert "AddEthosU()" in path.with_suffix(".h").read_text()
    assert any(f"{report['cycles']:,} cycles on {accelerator}" in note for note in results["notes"])
    if cpu_operators:
        write_report(results, results.folder, tmp_path / "report")
        page = (tmp_path / "report/report.html").read_text()
        assert f"needs at most {micro['arena_bytes']:,} bytes" in page and "1 L2_NORMALIZATION" in page


def test_vela_reads_a_config_file_and_reports_a_missing_section(tmp_path):
    from ethosu.vela.architecture_features import CONFIG_FILES_PATH

    config_path = shutil.copy(f"{CONFIG_FILES_PATH}/Arm/vela.ini", tmp_path / "board.ini")
    vela = {"config_file": str(config_path), "system_config": "Absent"}
    with pytest.raises(StageError, match=r"Vela failed.*Absent"):
        run_recipe(build_mlp(tmp_path), target="ethos_u", vela=vela)
    assert not list(tmp_path.glob("out/**/*.[ch]"))


def test_index_out_of_range_is_an_error(tmp_path):
    builder = TfliteModelBuilder()
    operands = [builder.add_input((1, 1), "int32"), np.int32([1])]
    indices = builder.add_operator("RESHAPE", operands, (1,), dtype="int32")
    builder.add_operator("EMBEDDING_LOOKUP", [indices, create_array(30, 8)], (1, 8))
    _, artifact, path = run_recipe(builder.save(tmp_path), np.arange(90)[:, None] % 30, target="tflite_micro")

    assert artifact["micro"]["operators"] == ["GATHER", "RESHAPE"]
    with pytest.raises(InputError, match="out of"):
        trimkit.load(path).predict(np.array([[30]]))


def add_upsampling(builder, source):
    for axis, factor, shape in ((2, 2, (1, 4, 3, 4)), (3, 3, (1, 4, 9, 4))):
        unit_shape = np.insert(builder.graph.tensors[source].shape, axis, 1)
        multiples = np.where(np.arange(5) == axis, factor, 1).astype(np.int32)
        expanded = builder.add_operator("EXPAND_DIMS", [source, np.array(axis, np.int32)], unit_shape)
        tiled = builder.add_operator("TILE", [expanded, multiples], unit_shape * multiples)
        source = builder.add_operator("RESHAPE", [tiled, np.int32(shape)], shape)


def add_half_pixel_resize(builder, source):
    options = schema.ResizeNearestNeighborOptionsT(halfPixelCenters=True)
    builder.add_operator("RESIZE_NEAREST_NEIGHBOR", [source, np.int32([5, 7])], (1, 5, 7, 4), options)


def add_tile(builder, source):
    builder.add_operator("TILE", [source, np.int32([1, 2, 23, 1])], (1, 4, 69, 4))


def add_computed_fill(builder, source):
    shape = builder.add_operator(
        "SHAPE", [source], (4,), schema.ShapeOptionsT(schema.TensorType.INT32), "int32"
    )
    filled = builder.add_operator("FILL", [shape, np.array(2, np.float32)], (1, 1, 1, 1))
    builder.add_operator("ADD", [source, filled], (1, 2, 3, 4), schema.AddOptionsT())


def add_elementwise_chain(builder, source):
    for operator_type in ("RELU_N1_TO_1", "NEG", "RELU_0_TO_1", "SQUARE"):
        source = builder.add_operator(operator_type, [source], (1, 2, 3, 4))


@pytest.mark.parametrize(
    ("add_operators", "expected_operators"),
    [
        (add_upsampling, ["RESIZE_NEAREST_NEIGHBOR"]),
        (add_half_pixel_resize, ["GATHER"]),
        (add_tile, ["CONCATENATION"]),
        (add_computed_fill, ["ADD"]),
        (add_elementwise_chain, ["MAXIMUM", "MINIMUM", "MUL"]),
    ],
)
def test_lowering_preserves_the_outputs(tmp_path, add_operators, expected_operators):
    builder, samples, path = TfliteModelBuilder(), create_array(3, 2, 3, 4), tmp_path / "lowered.tflite"
    add_operators(builder, builder.add_input((1, 2, 3, 4), shapeSignature=[-1, 2, 3, 4]))
    source_path = builder.save(tmp_path)

    path.write_bytes(lower_for_micro(source_path.read_bytes()))

    assert MicroModel(path).operators == expected_operators
    for actual in run_on_both_runtimes(path, samples, 2**16):
        np.testing.assert_allclose(actual, run_file(source_path, samples)[0], atol=1e-6)
