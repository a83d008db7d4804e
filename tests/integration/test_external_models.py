"""Data is checked against a model that was trained elsewhere."""

import numpy as np
import onnx
import pandas as pd
import pytest
from support.in_process import run_in_process

import trimkit
from trimkit.algorithms.metrics.label_checks import LabeledPredictions
from trimkit.pipeline.planning.file_tasks import plan_tasks
from trimkit.pipeline.recipe.document import RecipeDocument
from trimkit.pipeline.recipe.schema import parse_recipe


@pytest.fixture
def evaluate_linear_model(tmp_path):
    """Return a function that exports and evaluates the logits `x @ weight + bias`, and returns the run."""

    def evaluate_linear_model(weight, samples, bias=0, **data_options):
        input_count, output_count = np.shape(weight)
        model = onnx.parser.parse_model(
            f'<ir_version: 9, opset_import: ["": 18]> net (float[N,{input_count}] x) => '
            f"(float[N,{output_count}] y) {{ y = Gemm(x, weight, bias) }}"
        )
        for name, array in (("weight", weight), ("bias", np.broadcast_to(bias, output_count))):
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(array), name))
        onnx.save(model, tmp_path / "model.onnx")
        if isinstance(samples, pd.DataFrame):
            samples.to_csv(tmp_path / "data.csv", index=False)
            data = {"source": "table", "path": str(tmp_path / "data.csv"), "label": "y"}
        else:
            np.savez(tmp_path / "data.npz", x=samples[0], y=samples[1])
            data = {"source": "arrays", "path": str(tmp_path / "data.npz")}
        recipe = {
            "data": data | data_options,
            "model": {"file": str(tmp_path / "model.onnx")},
            "stages": [{"stage": "evaluate"}],
        }
        return run_in_process(recipe, tmp_path / "output")

    return evaluate_linear_model


def get_accuracy(results):
    return results["artifacts"][0]["metrics"]["accuracy"]


def test_text_columns_need_a_declared_encoding(evaluate_linear_model, tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"plan": rng.choice(["basic", "pro"], 200), "region": rng.choice(["eu", "us"], 200)})
    frame["y"] = frame["plan"] == "pro"
    weight = np.eye(4, 2)
    with pytest.raises(trimkit.InputError, match=r"encoded in training: plan, region\."):
        evaluate_linear_model(weight, frame)
    with pytest.raises(trimkit.InputError, match=r"encoded in training: region\."):
        evaluate_linear_model(weight, frame, categorical="plan")
    with pytest.raises(trimkit.InputError, match="encoded in training: plan, region"):
        trimkit.evaluate(tmp_path / "model.onnx", tmp_path / "data.csv", label="y")
    assert get_accuracy(evaluate_linear_model(weight, frame, categorical=["plan", "region"])) == 1

    dummies = pd.get_dummies(frame)
    results = evaluate_linear_model(weight, dummies)
    assert get_accuracy(results) == 1
    prediction = trimkit.load(results.folder / "onnx/source.onnx").predict(dummies)
    assert prediction.labels == [str(label).lower() for label in frame["y"]]


def test_numeric_categories_are_sorted_by_value(evaluate_linear_model):
    months = np.arange(120) % 3 + 9
    frame = pd.DataFrame({"month": months, "y": months})
    assert get_accuracy(evaluate_linear_model(np.eye(3), frame, categorical="month")) == 1


def test_a_constant_model_is_rejected_but_an_uncalibrated_one_is_not(evaluate_linear_model):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(3000, 2))
    labels = (features[:, 0] + rng.normal(size=3000) > 2.5).astype(int)
    results = evaluate_linear_model([[0.5], [0]], (features, labels), bias=-5)
    assert get_accuracy(results) == pytest.approx(1 - labels.mean(), abs=0.002)
    for weight, bias in (([[0], [0.5]], -5), ([[0.5], [0]], -60)):  # The wrong feature; a saturated sigmoid.
        with pytest.raises(trimkit.InputError, match=r"no better than a constant.*class '0'.*`normalize`"):
            evaluate_linear_model(weight, (features, labels), bias=bias)
    with pytest.raises(trimkit.InputError, match=r'class order.*\["1", "0"\]'):
        evaluate_linear_model([[-0.5], [0]], (features, labels), bias=5)


@pytest.mark.parametrize("feature_count", [5, 3000])
def test_permuted_classes_are_rejected_with_the_correct_order(feature_count, evaluate_linear_model):
    model_classes = ["ash", "oak", "elm", "fir", "yew"]
    indices = np.arange(300) % 5
    features = np.eye(5, feature_count)[indices] + np.random.default_rng(0).normal(
        0, 0.4, (300, feature_count)
    )
    weight, samples = np.eye(feature_count, 5), (features, np.take(model_classes, indices))
    with pytest.raises(trimkit.InputError, match=r'class order.*\["ash", "oak", "elm", "fir", "yew"\]'):
        evaluate_linear_model(weight, samples)
    assert get_accuracy(evaluate_linear_model(weight, samples, classes=model_classes)) > 0.7


@pytest.mark.parametrize(("class_count", "samples_per_class"), [(1000, 2), (100, 20), (10, 200), (3, 4)])
def test_errors_of_a_weak_model_are_not_a_permutation(class_count, samples_per_class):
    rng, labels = np.random.default_rng(0), np.arange(class_count * samples_per_class) % class_count
    confused_classes = rng.integers(0, class_count, class_count)[labels]
    predicted = np.where((rng.random(len(labels)) < 0.45) | (labels == 0), confused_classes, labels)
    frequencies = np.full(class_count, 1 / class_count)
    predictions = LabeledPredictions(np.eye(class_count)[predicted], labels, frequencies)
    assert predictions.find_output_order() is None and not predictions.is_no_better_than_constant()


@pytest.mark.parametrize("present_classes", [[3, 10, 17], [0, 1, 2]])
def test_integer_labels_index_the_outputs_when_classes_are_absent(
    present_classes, evaluate_linear_model, tmp_path
):
    labels = np.tile(present_classes, 30)
    results = evaluate_linear_model(np.eye(20), (np.eye(20)[labels], labels))
    assert (get_accuracy(results), len(results["classes"])) == (1, 20)
    assert trimkit.load(results.folder / "onnx/source.onnx").predict(np.eye(20)[19]).labels == ["19"]
    assert get_accuracy(trimkit.evaluate(tmp_path / "model.onnx", tmp_path / "data.npz")) == 1
    with pytest.raises(trimkit.InputError, match="wrong class count"):
        evaluate_linear_model(np.eye(20), (np.eye(20)[labels], labels + 18))


@pytest.mark.parametrize(
    ("stage", "checks_predictions", "is_fine_tuned"),
    [("quantize", True, False), ("prune", True, True), ("train", False, True)],
)
def test_checks_depend_on_whether_the_recipe_trains(stage, checks_predictions, is_fine_tuned, tmp_path):
    (tmp_path / "model.keras").touch()
    values = {
        "data": {"source": "builtin", "name": "iris"},
        "model": {"file": str(tmp_path / "model.keras")},
        "stages": [{"stage": stage}],
    }
    options = {
        task.function: task.options
        for task in plan_tasks([parse_recipe(RecipeDocument.from_values(values))]).tasks
    }
    assert options["labels:run"] == {
        "should_check_predictions": checks_predictions,
        "is_fine_tuned": is_fine_tuned,
    }
    assert options["data:run"]["is_externally_trained"] == checks_predictions


def test_standardize_adds_a_note_that_recommends_normalize(evaluate_linear_model):
    labels = np.arange(60) % 2
    results = evaluate_linear_model(np.eye(2), (np.eye(2)[labels], labels), preprocess=["standardize"])
    assert any("Use `normalize`" in note for note in results["notes"])
