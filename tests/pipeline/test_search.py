"""`compress` with `max_drop`, on the real runtimes."""

import json

import numpy as np
import pytest
from support.framework_process import run_in_framework_process
from support.in_process import compress_in_process, run_in_process
from support.model_builders import build_onnx, create_array, save_onnx
from support.stage_runner import DIGIT_ROWS

from trimkit.report.page import write_report

SAMPLES = create_array(3000, 16)
FIRST_KERNEL, SECOND_KERNEL = create_array(16, 24, scale=0.25), create_array(24, 4, scale=0.5)
OUTPUTS = np.maximum(SAMPLES @ FIRST_KERNEL, 0) @ SECOND_KERNEL
DATA_WITH_LARGE_VALIDATION = {"data.split": {"validation": 0.3, "test": 0.2}}


def save_redundant_model(directory, outputs="float[N, 4] y", extra_nodes=""):
    """Save a network that approximates `OUTPUTS` with 24 of the 384 units of each hidden layer."""
    first, second, third = create_array(16, 384), create_array(384, 384, scale=1e-5), np.zeros((384, 4), "f4")
    first[:, :24], second[:24, :24], third[:24] = FIRST_KERNEL, np.eye(24), SECOND_KERNEL
    model = build_onnx(
        f"""model (float[N, 16] x) => ({outputs}) {{
            a = MatMul(x, first)  b = Relu(a)  c = MatMul(b, second)  d = Relu(c)  y = MatMul(d, third)
            {extra_nodes}
        }}""",
        first=first,
        second=second,
        third=third + create_array(384, 4, scale=1e-3),
    )
    return save_onnx(model, directory)


def search_model(directory, data, path=None, **keywords):
    keywords = {"max_drop": 2, "settings": DATA_WITH_LARGE_VALIDATION} | keywords
    return compress_in_process(path or save_redundant_model(directory), data, directory / "out", **keywords)


def get_selected_candidate(artifact):
    (selected,) = (item for item in artifact["candidates"] if item["is_selected"])
    return selected


def test_file_is_pruned_to_the_fastest_candidate_within_the_budget(tmp_path):
    run = search_model(tmp_path, (SAMPLES, OUTPUTS.argmax(axis=1)))

    source, result = run.artifacts
    selected, candidates = get_selected_candidate(result), result["candidates"]
    assert (result["model"], result["baseline"], selected["method"]) == ("quantized", "source", "refit")
    assert result["macs"] < source["macs"] / 4 and result["metrics"]["drop"] <= 2
    assert selected["drop"] < selected["drop_with_margin"] <= 2 and selected["bytes"] == result["bytes"]
    assert selected["latency_ms"] <= 1.03 * min(x["latency_ms"] for x in candidates if not x["rejection"])
    assert {item["precision"] for item in candidates} == {"float32", "int8"}
    for item in candidates:
        faster_drops = [x["drop"] for x in candidates if x["latency_ms"] < item["latency_ms"]]
        assert item["is_pareto_optimal"] == all(item["drop"] < drop for drop in faster_drops)
        assert item["rejection"] or item["drop_with_margin"] <= 2
    write_report(json.loads((run.folder / "results.json").read_bytes()), run.folder, tmp_path / "report")
    assert "Candidates for onnx/quantized.onnx" in (tmp_path / "report/report.html").read_text()
    assert (tmp_path / "report/search.png").exists()


def test_scored_pairs_limit_spearman_and_not_the_token_states(tmp_path):
    path = save_redundant_model(
        tmp_path, "float[N, 4] y, float[N, 384] last_hidden_state", "last_hidden_state = Sin(a)"
    )
    vectors = OUTPUTS / np.linalg.norm(OUTPUTS, axis=1, keepdims=True)
    np.savez(tmp_path / "pairs.npz", x_x_a=SAMPLES, x_x_b=SAMPLES[::-1], y=np.vecdot(vectors, vectors[::-1]))

    task = {"y": "embedding", "last_hidden_state": "tensor"}
    source, result = search_model(tmp_path, tmp_path / "pairs.npz", path, task=task).artifacts

    assert result["primary_metric"] == "spearman" and result["macs"] < source["macs"] / 2
    assert result["metrics"]["drop"] == result["outputs"]["y"]["drop"] <= 2
    assert result["outputs"]["last_hidden_state"]["is_intermediate"]


def test_custom_metric_decides_on_the_validation_split(tmp_path):
    np.savez(tmp_path / "expected.npz", x=SAMPLES[:200], y=OUTPUTS[:200])
    (tmp_path / "scoring.py").write_text(
        "import numpy as np\n"
        "def score(predict, split):\n"
        f"    arrays = np.load({str(tmp_path / 'expected.npz')!r})\n"
        "    error = np.abs(predict(arrays['x'])['y'] - arrays['y']).mean()\n"
        "    return 1 - error if split == 'validation' else 0.5\n"
    )

    result = search_model(tmp_path, SAMPLES, metric=f"{tmp_path / 'scoring.py'}:score").artifacts[-1]

    selected = get_selected_candidate(result)
    assert selected["method"] and selected["drop_with_margin"] == pytest.approx(2 * selected["drop"])
    assert selected["drop"] <= 1 and any(item["drop"] > 1 for item in result["candidates"])


@pytest.mark.parametrize(
    ("keywords", "expected_note"),
    [({"prune": False}, None), ({"no_prune": True}, None), ({"max_drop": 0.1}, "too few to measure")],
)
def test_model_is_only_quantized(keywords, expected_note, tmp_path):
    source, result = search_model(tmp_path, (SAMPLES, OUTPUTS.argmax(axis=1)), **keywords).artifacts

    assert result["macs"] == source["macs"] and result["bytes"] < 0.6 * source["bytes"]
    assert not result["is_pruned"] and bool(result["candidates"]) == bool(expected_note)
    assert not expected_note or expected_note in result["notes"][0]


def test_model_without_removable_channels_is_quantized(tmp_path):
    graph = "model (float[N, 16] x) => (float[N, 24] y) { y = MatMul(x, kernel) }"

    run = search_model(tmp_path, SAMPLES, save_onnx(build_onnx(graph, kernel=FIRST_KERNEL), tmp_path))

    assert run.artifacts[-1]["precision"] == "int8"
    assert "cannot be pruned" in run.artifacts[-1]["notes"][0]


@pytest.mark.parametrize(("full_integer", "precision"), [(False, "float32"), (True, "int8")])
def test_expired_time_limit_still_delivers_a_valid_file(full_integer, precision, tmp_path):
    settings = {"stages.quantized.full_integer": full_integer}

    result = search_model(tmp_path, SAMPLES, minutes=1e-6, settings=settings).artifacts[-1]

    assert result["precision"] == precision and not result["is_pruned"]
    assert "time limit" in result["notes"][0]


@run_in_framework_process("keras")
def test_trainable_model_is_distilled_and_stays_full_integer(tmp_path):
    recipe = {
        "frameworks": "keras",
        "target": "tflite_micro",
        "data": DIGIT_ROWS | {"split": {"validation": 0.25}},
        "model": {"architecture": "mlp", "hidden": [24]},
        "stages": [
            {"stage": "train", "epochs": 15},
            {"stage": "quantize", "max_drop": 5, "prune": True},
            {"stage": "export", "c_array": False},
            {"stage": "evaluate"},
        ],
    }

    trained, result = run_in_process(recipe, tmp_path).artifacts

    selected = get_selected_candidate(result)
    assert (selected["method"], result["precision"], result["integer_share"]) == ("distillation", "int8", 1)
    assert result["is_pruned"] and result["history"] and result["baseline"] == "train"
    np.testing.assert_allclose(result["macs"] / trained["macs"], selected["kept_fraction"], rtol=0.01)
    assert selected["kept_fraction"] < 0.5 and selected["drop_with_margin"] <= 5
    assert result["metrics"]["accuracy"] > 0.88
