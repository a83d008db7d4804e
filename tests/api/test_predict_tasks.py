"""`predict`, `load` and `inspect` for every task, several outputs and dynamic axes."""

import csv
import io

import numpy as np
import pytest
from scipy.special import expit, softmax
from support.in_process import compress_in_process
from support.model_builders import build_onnx, create_array, save_onnx
from typer.testing import CliRunner

import trimkit
from trimkit.cli import app

SAMPLES, KERNEL = create_array(6, 4), create_array(4, 3)
LINEAR_GRAPH = "g (float[n, 4] x) => (float[n, 3] y) { y = MatMul(x, kernel) }"
TWO_HEAD_GRAPH = """g (float[n, 4] x) => (float[n, 3] shape, float[n, 3] size) {
    shape = MatMul(x, kernel)
    size = Neg(shape)
}"""


def invoke_command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def write_rows(model, raw):
    stream = io.StringIO()
    model.write_csv(raw, stream)
    return list(csv.reader(stream.getvalue().splitlines()))


@pytest.mark.parametrize(
    ("task", "header", "decode"),
    [
        (None, ["output_0", "output_1", "output_2"], np.asarray),
        ("regression", ["output_0", "output_1", "output_2"], np.asarray),
        ("embedding", ["output_0", "output_1", "output_2"], np.asarray),
        ("multi_label", ["0", "1", "2"], expit),
        ("classification", ["prediction", "0", "1", "2"], lambda logits: softmax(logits, axis=1)),
    ],
)
def test_task_option_decodes_a_file_without_a_manifest(tmp_path, task, header, decode):
    path = save_onnx(build_onnx(LINEAR_GRAPH, kernel=KERNEL), tmp_path)
    np.save(tmp_path / "samples.npy", SAMPLES)

    text = invoke_command("predict", path, tmp_path / "samples.npy", *["--task", task] * bool(task))

    actual_header, *rows = csv.reader(text.splitlines())
    assert actual_header == ["sample", *header]
    np.testing.assert_allclose(np.array(rows, float)[:, -3:], decode(SAMPLES @ KERNEL), atol=1e-5)


def test_multi_label_prediction_lists_the_positive_labels(tmp_path):
    path = save_onnx(build_onnx(LINEAR_GRAPH, kernel=np.eye(4, 3, dtype="float32")), tmp_path)
    prediction = trimkit.load(path, task="multi_label").predict([[2, -1, 3, 0], [-1, -1, -1, 0]])
    assert prediction.labels == [["0", "2"], []]


def test_printed_values_round_trip(tmp_path):
    graph = """g (float[n, 4] x) => (float[n, 4] copy, double[n, 4] third, int64[n, 4] square) {
        copy = Identity(x)
        wide = Cast<to = 11>(x)
        third = Div(wide, three)
        integer = Cast<to = 7>(x)
        square = Mul(integer, integer)
    }"""
    model = trimkit.load(save_onnx(build_onnx(graph, three=np.float64(3)), tmp_path))
    values = np.float32([1234566.5, 0.1, 2_000_000_128, 1.0000001e-20])

    _, row = write_rows(model, values)

    assert row[1] == "1234566.5"
    np.testing.assert_array_equal(np.float32(row[1:5]), values)
    np.testing.assert_array_equal(np.float64(row[5:9]), np.float64(values) / 3)
    assert list(map(int, row[9:])) == [int(value) ** 2 for value in values]


def test_each_output_has_its_own_task_and_label_names(tmp_path):
    samples = create_array(200, 4)
    class_names = np.array(["disc", "rod", "star"])[(samples @ KERNEL).argmax(axis=1)]
    np.savez(tmp_path / "data.npz", x=samples, y_shape=class_names, y_size=-samples @ KERNEL)
    path = save_onnx(build_onnx(TWO_HEAD_GRAPH, kernel=KERNEL), tmp_path)
    run = compress_in_process(path, tmp_path / "data.npz", tmp_path / "out", task={"size": "regression"})
    model = trimkit.load(run.folder / "onnx/source.onnx")

    prediction = model.predict(samples)

    assert model.manifest["task"] == {"shape": "classification", "size": "regression"}
    assert prediction.labels == {"shape": class_names.tolist(), "size": None}
    np.testing.assert_allclose(prediction.outputs["size"], -samples @ KERNEL, atol=1e-5)
    np.testing.assert_allclose(prediction.scores["shape"], softmax(samples @ KERNEL, axis=1), atol=1e-5)
    assert ",".join(write_rows(model, samples)[0]) == (
        "sample,shape.prediction,shape.disc,shape.rod,shape.star,size.0,size.1,size.2"
    )
    text = invoke_command("inspect", run.folder / "onnx/quantized.onnx")
    assert "shape: [any, 3] float32, logits for classification" in text
    assert "size: [any, 3] float32, values for regression" in text


def test_repeated_label_option_names_the_regression_columns(tmp_path):
    samples = create_array(200, 4)
    columns = np.hstack([samples, samples @ KERNEL])
    np.savetxt(tmp_path / "rows.csv", columns, delimiter=",", header="a,b,c,d,u,v,w", comments="")
    path = save_onnx(build_onnx(LINEAR_GRAPH, kernel=KERNEL), tmp_path)
    run = compress_in_process(path, tmp_path / "rows.csv", tmp_path / "out", label=["u", "v", "w"])

    header, *rows = write_rows(trimkit.load(run.folder / "onnx/source.onnx"), tmp_path / "rows.csv")
    options = ["--label", "u", "--label", "5", "--label", "w", "--task", "regression"]
    table = invoke_command("evaluate", path, "--data", tmp_path / "rows.csv", *options)

    assert header == ["sample", "u", "v", "w"]
    np.testing.assert_allclose(np.array(rows, float)[:, 1:], columns[:, 4:], atol=1e-5)
    assert "R²" in table and "1.0000" in table


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["regression", "size=tensor"], "one OUTPUT=TASK per output"),
        (["mass=regression"], "`task` names the output 'mass'"),
        (["detection"], "`task` must be one of"),
    ],
)
def test_invalid_task_option_is_rejected(tmp_path, options, message):
    path = save_onnx(build_onnx(TWO_HEAD_GRAPH, kernel=KERNEL), tmp_path)
    with pytest.raises(trimkit.InputError, match=message):
        invoke_command("predict", path, "samples.npy", *(f"--task={option}" for option in options))


def test_samples_of_different_sizes_share_one_header(tmp_path):
    graph = """g (float[n, length, 4] x) => (float[n, length, 3] tags, float[n, 4] total) {
        logits = MatMul(x, kernel)
        tags = Softmax<axis = -1>(logits)
        total = ReduceSum<keepdims = 0>(x, axes)
    }"""
    path = save_onnx(build_onnx(graph, kernel=KERNEL, axes=np.array([1])), tmp_path)
    model, samples = trimkit.load(path), [create_array(2, 4), create_array(5, 4)]
    expected_tags = [list(map(str, (sample @ KERNEL).argmax(axis=1))) for sample in samples]

    prediction, (header, short_row, long_row) = model.predict(samples), write_rows(model, samples)

    assert [scores.shape for scores in prediction.scores["tags"]] == [(2, 3), (5, 3)]
    assert prediction.labels["tags"] == expected_tags
    assert (header[1], header[6], header[7]) == ("tags.shape", "tags.prediction_4", "total.0")
    assert short_row[1:7] == ["2", *expected_tags[0], "", "", ""] and long_row[1:7] == [
        "5",
        *expected_tags[1],
    ]
    np.testing.assert_allclose(np.array(short_row[7:], float), samples[0].sum(axis=0), atol=1e-6)
    assert "x: [any, length, 4]" in invoke_command("inspect", path)


def test_channels_first_file_without_a_manifest_accepts_either_layout(tmp_path):
    graph = "g (float[n, 3, height, width] x) => (float[n, 2, height, width] y) { y = Conv(x, kernel) }"
    kernel, images = create_array(2, 3, 1, 1), create_array(2, 3, 5, 4)
    model = trimkit.load(save_onnx(build_onnx(graph, kernel=kernel), tmp_path), task="classification")
    expected = np.einsum("nchw,oc->nohw", images, kernel[:, :, 0, 0])

    for raw in (images, np.moveaxis(images, 1, -1)):
        prediction = model.predict(raw)
        np.testing.assert_allclose(prediction.outputs, expected, atol=1e-5)
        assert prediction.labels == expected.argmax(axis=1).astype(str).tolist()
    with pytest.raises(trimkit.InputError, match="wrong input shape"):
        model.predict(create_array(2, 4, 5, 4))


def test_output_without_a_batch_axis_is_returned_per_sample(tmp_path):
    graph = """g (float[1, 4] x) => (float[count] kept) {
        flat = Reshape(x, shape)
        is_positive = Greater(flat, zero)
        kept = Compress(flat, is_positive)
    }"""
    model = trimkit.load(save_onnx(build_onnx(graph, shape=np.array([4]), zero=np.float32(0)), tmp_path))
    samples = np.float32([[1, -2, 3, 4], [-1, -1, -1, -1], [-1, 7, -1, -1]])

    assert [values.tolist() for values in model.predict(samples).outputs] == [[1, 3, 4], [], [7]]
    assert write_rows(model, samples)[2:] == [["1", "0", "", "", ""], ["2", "1", "7", "", ""]]
