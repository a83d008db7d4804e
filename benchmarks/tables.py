"""Test scores of the regression and multi-label recipes, beside scikit-learn's MLP on the same split.

python benchmarks/tables.py [housing] [yeast]

Exits with status 1 if a file scores below scikit-learn, or if int8 costs a point or more.
"""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import yaml
from common import create_workspace, get_asset_path, parse_benchmarks, print_table
from sklearn.compose import TransformedTargetRegressor
from sklearn.metrics import average_precision_score, r2_score
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import trimkit
from trimkit.data.dataset import Dataset, Split
from trimkit.data.prepare import prepare_dataset
from trimkit.options.data import DataOptions

CONFIGS = Path(__file__).parents[1] / "configs"
MAX_ITERATIONS = 5000
"""scikit-learn stops earlier, at its default tolerance."""
BASELINE_SEEDS = range(3)
MAX_INT8_COST = 1


def load_arrays(split: Split) -> tuple[np.ndarray, np.ndarray]:
    inputs, targets = split.load_labeled_batch(np.arange(len(split)))
    return next(iter(inputs.values())), next(iter(targets.values())).squeeze()


def score_scikit_learn(data: Dataset, task: str, seed: int) -> float:
    (train_inputs, train_targets), (test_inputs, test_targets) = map(load_arrays, (data.train, data.test))
    is_regression = task == "regression"
    mlp = (MLPRegressor if is_regression else MLPClassifier)(max_iter=MAX_ITERATIONS, random_state=seed)
    pipeline = make_pipeline(StandardScaler(), mlp)
    if is_regression:
        regressor = TransformedTargetRegressor(pipeline, transformer=StandardScaler())
        return r2_score(test_targets, regressor.fit(train_inputs, train_targets).predict(test_inputs))
    probabilities = pipeline.fit(train_inputs, train_targets).predict_proba(test_inputs)
    return average_precision_score(test_targets, probabilities)


def run_benchmark(name: str, file_name: str, metric: str) -> bool:
    """Print the scores in points, and return whether every file meets both targets."""
    recipe_path, data_path = CONFIGS / f"{name}.yaml", str(get_asset_path(f"data/tables/{file_name}"))
    run = trimkit.run(recipe_path, create_workspace(f"tables/{name}"), {"data.path": data_path}, quiet=True)
    recipe = yaml.safe_load(recipe_path.read_text())
    data_options = DataOptions.model_validate(recipe["data"] | {"path": data_path})
    with tempfile.TemporaryDirectory() as directory:
        prepare_dataset(data_options, Path(directory), task=recipe["task"])
        data = Dataset.open(Path(directory))
        baselines = [100 * score_scikit_learn(data, recipe["task"], seed) for seed in BASELINE_SEEDS]
    scores = {(item["framework"], item["model"]): 100 * item["metrics"][metric] for item in run.artifacts}
    costs = {
        (framework, model): scores[framework, model.removesuffix("-int8")] - score
        for (framework, model), score in scores.items()
        if model.endswith("-int8")
    }
    rows = [("scikit-learn", f"seed {seed}", f"{score:.2f}", "") for seed, score in enumerate(baselines)]
    rows += [
        (*key, f"{score:.2f}", f"{costs[key]:.2f}" if key in costs else "") for key, score in scores.items()
    ]
    print_table((name, "Model", f"Test {metric} (%)", "int8 cost (points)"), rows)
    return min(scores.values()) >= max(baselines) and max(costs.values()) < MAX_INT8_COST


BENCHMARKS = {
    "housing": partial(run_benchmark, "housing", "housing.csv", "r2"),
    "yeast": partial(run_benchmark, "yeast", "yeast.arff", "average_precision"),
}

if __name__ == "__main__":
    arguments = parse_benchmarks(argparse.ArgumentParser(description=__doc__), BENCHMARKS)
    failures = [name for name, benchmark in arguments.benchmarks.items() if not benchmark()]
    sys.exit(f"Targets missed: {', '.join(failures)}" if failures else 0)
