"""The fidelity check covers the rounding of a file's integer inputs and outputs."""

import numpy as np
import pytest
from support.in_process import get_artifacts_by_name, run_in_process
from support.random_graphs import BUILDERS, compute_centered_sqnr_db, create_parameters, run_outputs

import trimkit
from trimkit.formats.model_file import ModelFile

SAMPLES = np.random.default_rng(1).standard_normal((400, 8), np.float32)
COLUMN_SCALES = np.float32([1e4, *[1] * 7])


def write_recipe(directory, format_name, samples, input_factors=None, output_offset=0, **quantize_options):
    """Return a recipe with `io: integer` for a two-layer model, which first multiplies by `input_factors`."""
    rng, builder = np.random.default_rng(0), BUILDERS[format_name]((8,))
    hidden = builder.input
    if input_factors is not None:
        hidden = builder.add_elementwise("Mul", hidden, input_factors)
    hidden = builder.add_elementwise("Relu", builder.add_dense(hidden, *create_parameters(rng, 16, 8)))
    kernel, bias = create_parameters(rng, 2, 16)
    output = builder.add_dense(hidden, kernel, bias + output_offset)
    (path := directory / f"model.{format_name}").write_bytes(builder.serialize([output]))
    np.savez(directory / "data.npz", x=samples)
    return {
        "data": {"source": "arrays", "path": str(directory / "data.npz")},
        "model": {"file": str(path)},
        "stages": [
            {"stage": "quantize", "name": "net", **quantize_options},
            {"stage": "export", "io": "integer"},
        ],
    }


def measure_delivered_sqnr_db(recipe, directory, format_name, samples):
    results = run_in_process(recipe, directory / "out")
    file = ModelFile(results.folder / get_artifacts_by_name(results)[f"net.{format_name}"]["path"])
    (expected,) = run_outputs((directory / f"model.{format_name}").read_bytes(), samples)
    return compute_centered_sqnr_db(expected, file.predict([samples]))


@pytest.mark.parametrize("format_name", BUILDERS)
def test_output_with_a_large_offset_is_not_delivered_as_int8(format_name, tmp_path):
    recipe = write_recipe(tmp_path, format_name, SAMPLES, output_offset=300)

    assert measure_delivered_sqnr_db(recipe, tmp_path, format_name, SAMPLES) > 21


@pytest.mark.parametrize("format_name", BUILDERS)
def test_raw_columns_are_not_delivered_as_int8(format_name, tmp_path):
    samples = SAMPLES * COLUMN_SCALES
    recipe = write_recipe(tmp_path, format_name, samples, input_factors=1 / COLUMN_SCALES)

    assert measure_delivered_sqnr_db(recipe, tmp_path, format_name, samples) > 21


def test_int16_fallback_cannot_hide_an_inaccurate_int8_output(tmp_path):
    recipe = write_recipe(tmp_path, "tflite", SAMPLES, output_offset=300, full_integer=True)

    with pytest.raises(trimkit.StageError, match=r"no quantized file passes.*`activation_bits: 16`"):
        run_in_process(recipe, tmp_path / "out")

    recipe["stages"][0]["activation_bits"] = 16
    assert measure_delivered_sqnr_db(recipe, tmp_path, "tflite", SAMPLES) > 21


def test_error_names_raw_columns_that_the_model_normalizes_itself(tmp_path):
    recipe = write_recipe(tmp_path, "tflite", SAMPLES * COLUMN_SCALES, 1 / COLUMN_SCALES, full_integer=True)

    with pytest.raises(trimkit.StageError, match="one int8 scale cannot hold its raw columns"):
        run_in_process(recipe, tmp_path / "out")
