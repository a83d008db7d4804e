"""Operator versions and buffer alignment of delivered TFLite files."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from support.in_process import run_in_process
from support.model_builders import TfliteModelBuilder, assert_same_outputs, create_array, quantize_file

from trimkit.formats.tflite.flatbuffer import TfliteFlatbuffer


def test_int8_operators_have_the_versions_that_tensorflow_assigns(tmp_path):
    builder, shape = TfliteModelBuilder(), (1, 4, 4, 4)
    tensor = builder.add_operator("TILE", [builder.add_input((1, 2, 2, 4)), np.int32([1, 2, 2, 1])], shape)
    tensor = builder.add_operator("REVERSE_V2", [tensor, np.int32([1])], shape)
    tensor = builder.add_operator("SPACE_TO_DEPTH", [tensor], (1, 2, 2, 16), schema.SpaceToDepthOptionsT(2))
    tensor = builder.add_operator("DEPTH_TO_SPACE", [tensor], shape, schema.DepthToSpaceOptionsT(2))
    builder.add_dense(builder.add_operator("ABS", [tensor], shape), create_array(4, 4), shape)

    path = quantize_file(builder.save(tmp_path), create_array(100, 2, 2, 4), effort="fast", full_integer=True)

    file = TfliteFlatbuffer.from_bytes(path.read_bytes())
    codes = file.model.operatorCodes
    versions = {file.get_operator_type(op): codes[op.opcodeIndex].version for op in file.operators}
    expected = {"TILE": 3, "REVERSE_V2": 3, "SPACE_TO_DEPTH": 2, "DEPTH_TO_SPACE": 2, "ABS": 2}
    assert versions.items() >= expected.items()


@pytest.mark.parametrize("sparsity", [0, 0.9])
def test_float_and_sparse_buffers_are_aligned(tmp_path, sparsity):
    builder = TfliteModelBuilder()
    tensor = builder.add_input((1, 41))
    for shape in ((43, 41), (45, 43), (47, 45)):
        weight = create_array(*shape) * (np.random.default_rng(0).random(shape) >= sparsity)
        tensor = builder.add_dense(tensor, weight, (1, shape[0]))
    source_path = builder.save(tmp_path)

    def list_misalignments(content):
        model = schema.Model.GetRootAs(content)
        buffers = (model.Buffers(index) for index in range(model.BuffersLength()))
        return [content.index(x.DataAsNumpy().tobytes()) % 16 for x in buffers if x.DataLength()]

    results = run_in_process(
        {"model": {"file": str(source_path)}, "stages": [{"stage": "export"}]}, tmp_path / "out"
    )

    path = results.folder / results.artifacts[0]["path"]
    assert any(list_misalignments(source_path.read_bytes()))
    assert list_misalignments(path.read_bytes()) == [0, 0, 0]
    assert (path.stat().st_size < source_path.stat().st_size / 2) == bool(sparsity)
    assert_same_outputs(source_path, path, create_array(3, 41))
