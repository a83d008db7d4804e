"""Files with several outputs, dynamic axes or data-dependent sizes are quantized and verified."""

import json
from unittest import mock

import numpy as np
import onnx
import pytest
from ai_edge_litert.interpreter import Interpreter
from PIL import Image
from support import in_process
from support.model_builders import (
    TfliteModelBuilder,
    assert_same_outputs,
    build_onnx,
    create_array,
    run_file,
    save_onnx,
)

import trimkit
from trimkit.adapters.file.provider import FileModel
from trimkit.formats.onnx.graph import OnnxGraph

FIRST_KERNEL, SECOND_KERNEL = create_array(16, 3, 3, 3, scale=0.2), create_array(4, 16, 3, 3, scale=0.1)


def run_quantization(path, arrays, model=None, recipe=None, **options):
    """Return the quantized file's entry in results.json and its path. `arrays` may be the data's options."""
    data = arrays
    if "source" not in arrays:
        np.savez(path.with_name("data.npz"), **arrays)
        data = {"source": "arrays", "path": str(path.with_name("data.npz"))}
    stages = [{"stage": "quantize", **options}, {"stage": "export", "from": "quantize"}]
    recipe = {"data": data, "model": {"file": str(path), **(model or {})}, "stages": stages, **(recipe or {})}
    results = in_process.run_in_process(recipe, path.with_name("out"))
    (artifact,) = results.artifacts
    return artifact, results.folder / artifact["path"]


def read_manifest(path):
    return json.loads(path.with_name(f"{path.name}.json").read_text())


def save_convolutions(directory, height, width):
    graph = f"""g (float[n, 3, {height}, {width}] x)
    => (float[n, 16] pooled, float[n, 4, {height}, {width}] maps) {{
        convolved = Conv<pads = [1, 1, 1, 1]>(x, first)
        hidden = Relu(convolved)
        maxima = GlobalMaxPool(hidden)
        pooled = Flatten(maxima)
        maps = Conv<pads = [1, 1, 1, 1]>(hidden, second)
    }}"""
    return save_onnx(build_onnx(graph, first=FIRST_KERNEL, second=SECOND_KERNEL), directory)


@pytest.mark.parametrize("score_threshold", [0.5, 0.93])
def test_detector_with_nms_stays_in_integers(score_threshold, tmp_path):
    model = build_onnx(
        """g (float[1, 40, 16] x) => (float[count, 4] boxes, int64[count] indices, float[count, 8] codes) {
            product = MatMul(x, kernel)
            hidden = Relu(product)
            all_boxes = MatMul(hidden, box_kernel)
            logits = MatMul(hidden, score_kernel)
            scores = Sigmoid(logits)
            transposed = Transpose<perm = [0, 2, 1]>(scores)
            selected = NonMaxSuppression(all_boxes, transposed, limit, overlap, threshold)
            indices = Gather<axis = 1>(selected, two)
            first_boxes = Gather(all_boxes, zero)
            boxes = Gather(first_boxes, indices)
            codes = MatMul(boxes, code_kernel)
        }""",
        kernel=create_array(16, 64, scale=0.3),
        box_kernel=create_array(64, 4, scale=0.2),
        score_kernel=create_array(64, 1, scale=0.2),
        code_kernel=create_array(4, 8),
        limit=np.array([30]),
        overlap=np.float32([0.5]),
        threshold=np.float32([score_threshold]),
        two=np.array(2),
        zero=np.array(0),
    )
    path, samples = save_onnx(model, tmp_path), create_array(140, 40, 16)

    artifact, quantized_path = run_quantization(path, {"x": samples[:80]}, calibration_samples=24)

    expected, actual = (
        {(row, index) for row in range(80, 140) for index in run_file(file, samples[[row]])[1]}
        for file in (path, quantized_path)
    )
    assert 0.8 < len(expected & actual) / len(expected | actual) < 1
    assert artifact["integer_share"] > 0.9
    assert not read_manifest(quantized_path)["outputs"][0]["is_batched"]


def test_selected_indices_are_scored_as_sets(tmp_path):
    graph = "g (float[n, 16] x) => (int64[2, k] y) { p = MatMul(x, w) m = Greater(p, zero) y = NonZero(m) }"
    path = save_onnx(build_onnx(graph, w=create_array(16, 256), zero=np.float32(0)), tmp_path)
    np.savez(tmp_path / "data.npz", x=create_array(100, 16))

    _, quantized = in_process.compress_in_process(path, tmp_path / "data.npz", tmp_path / "out").artifacts

    assert quantized["precision"] == "int8"
    assert 0.98 < quantized["metrics"]["agreement"] < 1


def test_images_of_different_sizes_calibrate_a_dynamic_file(tmp_path):
    path, rng = save_convolutions(tmp_path, "h", "w"), np.random.default_rng(0)
    (tmp_path / "images").mkdir()
    for index in range(60):
        pixels = rng.integers(0, 256, (8 + index % 5, 20 - index % 7, 3), np.uint8)
        Image.fromarray(pixels).save(tmp_path / f"images/{index}.png")

    artifact, quantized_path = run_quantization(path, {"source": "images", "path": str(tmp_path / "images")})

    assert artifact["integer_share"] == 1
    assert_same_outputs(path, quantized_path, np.float32(rng.integers(0, 256, (3, 3, 31, 9))))


def test_dynamic_axes_option_frees_an_onnx_file(tmp_path):
    path, axes = save_convolutions(tmp_path, 8, 8), {"dynamic_axes": {"x": {2: "rows", 3: "columns"}}}

    _, quantized_path = run_quantization(path, {"x": create_array(64, 8, 8, 3)}, axes)

    assert [x["dynamic_axes"] for x in read_manifest(quantized_path)["outputs"]] == [
        {},
        {"2": "rows", "3": "columns"},
    ]
    assert_same_outputs(save_convolutions(tmp_path, "h", "w"), quantized_path, create_array(2, 3, 13, 6))


def test_dynamic_axes_option_frees_a_tflite_file(tmp_path):
    builder, weight = TfliteModelBuilder(), create_array(32, 16)
    builder.add_dense(builder.add_input((1, 5, 16)), weight, (1, 5, 32))
    axes, sample = {"dynamic_axes": {"tensor0": {1: "length"}}}, create_array(1, 9, 16)

    _, quantized_path = run_quantization(builder.save(tmp_path), {"x": create_array(64, 5, 16)}, axes)

    interpreter = Interpreter(str(quantized_path))
    (details,) = interpreter.get_input_details()
    interpreter.resize_tensor_input(details["index"], sample.shape, strict=True)
    interpreter.allocate_tensors()
    interpreter.set_tensor(details["index"], sample)
    interpreter.invoke()
    actual = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
    np.testing.assert_allclose(actual, sample @ weight.T, atol=0.5)


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ({"x": {1: "channels"}}, "cannot free the axis 'channels'"),
        ({"x": {4: "depth"}}, "axis 4 of 'x'"),
        ({"image": {2: "rows"}}, "'image'"),
    ],
)
def test_dynamic_axes_option_says_why_it_cannot_apply(axes, message, tmp_path):
    with pytest.raises(trimkit.InputError, match=f"`model.dynamic_axes` .*{message}"):
        run_quantization(
            save_convolutions(tmp_path, 8, 8), {"x": create_array(16, 8, 8, 3)}, {"dynamic_axes": axes}
        )


def test_axis_that_a_format_fixes_is_in_a_note_and_in_the_manifest(tmp_path):
    export = FileModel.export

    def export_with_fixed_axes(model, format_name, path):
        signature = export(model, format_name, path)
        inputs = tuple(spec.model_copy(update={"dynamic_axes": {0: "h"}}) for spec in signature.inputs)
        return signature.model_copy(update={"inputs": inputs})

    with mock.patch.object(FileModel, "export", export_with_fixed_axes):
        artifact, path = run_quantization(
            save_convolutions(tmp_path, "h", "w"), {"x": create_array(64, 8, 6, 3)}
        )

    assert any("fixes 'w' at 6" in note for note in artifact["notes"])
    assert read_manifest(path)["inputs"][0]["fixed_axes"] == {"3": "w"}


def test_export_rejects_a_later_output_that_is_wrong_only_at_another_size(tmp_path):
    serialize = OnnxGraph.serialize

    def crop_last_output(graph, plan, integer_io=False):
        model = onnx.load_from_string(serialize(graph, plan, integer_io))
        next(node for node in model.graph.node if "maps" in node.output).output[0] = "uncropped"
        model.graph.node.add(op_type="Slice", input=["uncropped", "start", "end", "axis"], output=["maps"])
        for name, value in {"start": 0, "end": 8, "axis": 3}.items():
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([value]), name))
        return model.SerializeToString()

    with (
        mock.patch.object(OnnxGraph, "serialize", crop_last_output),
        pytest.raises(trimkit.StageError, match=r"w 11, the output 'maps' .* differs from its simulation"),
    ):
        run_quantization(save_convolutions(tmp_path, "h", "w"), {"x": create_array(64, 8, 8, 3)})


def save_regressor(directory):
    graph = "g (float[n, 16] x) => (float[n, 1] y) { p = MatMul(x, first) h = Relu(p) y = MatMul(h, second) }"
    return save_onnx(build_onnx(graph, first=create_array(16, 64), second=create_array(64, 1)), directory)


@pytest.mark.parametrize(("max_drop", "is_met"), [(1, True), (1e-4, False)])
def test_max_drop_is_in_points_of_r2_for_regression(max_drop, is_met, tmp_path):
    path, samples = save_regressor(tmp_path), create_array(1500, 16)
    arrays = {"x": samples, "y": run_file(path, samples)[0]}

    artifact, _ = run_quantization(path, arrays, recipe={"task": "regression"}, max_drop=max_drop)

    assert (artifact["precision"] == "int8") == is_met
    assert any("(r2) drops" in note for note in artifact["notes"]) != is_met


def test_max_drop_obeys_the_custom_metric(tmp_path):
    (tmp_path / "metric.py").write_text(
        "import numpy as np\n"
        "def score_large_inputs(predict, split):\n"
        "    small, large = (predict({'x': np.full((1, 16), x, 'f')})['y'].item() for x in (1, 100))\n"
        "    return 1 - abs(large / small / 100 - 1)\n"
    )
    recipe = {"metric": f"{tmp_path}/metric.py:score_large_inputs"}

    artifact, _ = run_quantization(
        save_regressor(tmp_path), {"x": create_array(400, 16)}, recipe=recipe, max_drop=1
    )

    assert artifact["precision"] == "weights"
    assert any("(custom) drops" in note for note in artifact["notes"])
