"""How a whole run's time and memory grow at ten times the usual size, on generated data and a cold cache."""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from common import create_workspace, parse_benchmarks, print_table, run_trimkit
from PIL import Image

STAGES = [
    {"stage": "train", "epochs": 1, "batch_size": 256},
    {"stage": "prune", "method": "channels", "macs": 0.7},
    {"stage": "quantize", "name": "int8"},
    {"stage": "export"},
    {"stage": "evaluate"},
]


def write_table(
    directory: Path, count: int, class_count: int = 5, hidden: tuple[int, ...] = (64, 32)
) -> dict:
    rng = np.random.default_rng(0)
    labels = np.arange(count) % class_count
    points = rng.normal(size=(class_count, 16))[labels] + rng.normal(size=(count, 16))
    frame = pd.DataFrame(points.round(4)).add_prefix("x").assign(label=labels)
    frame.to_csv(directory / "table.csv", index=False)
    data = {"source": "table", "path": "table.csv", "label": "label"}
    return {"data": data, "model": {"architecture": "mlp", "hidden": hidden}}


def scale_rows(directory: Path, factor: int) -> tuple[int, dict]:
    return (count := 100_000 * factor), write_table(directory, count)


def scale_images(directory: Path, factor: int) -> tuple[int, dict]:
    rng, count = np.random.default_rng(0), 2000 * factor
    for index in range(count):
        path = directory / "images" / f"class{index % 4}" / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 64 + 64 * (index % 4), (64, 64, 3), np.uint8)).save(path)
    data = {"source": "images", "path": "images", "preprocess": [{"resize": [32, 32]}, {"scale": 1 / 255}]}
    return count, {"data": data, "model": {"architecture": "small_cnn"}}


def scale_classes(directory: Path, factor: int) -> tuple[int, dict]:
    return (count := 100 * factor), write_table(directory, 50_000, class_count=count)


def scale_layers(directory: Path, factor: int) -> tuple[int, dict]:
    return (count := 20 * factor), write_table(directory, 10_000, hidden=(64,) * count)


def scale_branches(directory: Path, factor: int) -> tuple[int, dict]:
    count = 6 * factor
    matrix = {"stages.int8.calibration_samples": list(range(200, 200 + count))}
    return count, write_table(directory, 10_000) | {"matrix": matrix}


def measure_run(create_recipe, factor: int) -> list[str]:
    with tempfile.TemporaryDirectory() as scratch:
        size, recipe = create_recipe(directory := Path(scratch), factor)
        (directory / "recipe.json").write_text(
            json.dumps(recipe | {"frameworks": ["torch"], "stages": STAGES})
        )
        os.environ["TRIMKIT_CACHE"] = str(directory / "cache")
        start = time.perf_counter()
        log, gigabytes = run_trimkit("run", directory / "recipe.json", "--out", directory / "out")
        seconds = time.perf_counter() - start
    (create_workspace("growth") / f"{create_recipe.__name__}-{size}.log").write_text(log)
    return [f"{size:,}", f"{seconds:.0f}", f"{gigabytes:.2f}"]


if __name__ == "__main__":
    dimensions = (scale_rows, scale_images, scale_classes, scale_layers, scale_branches)
    benchmarks = {function.__name__.removeprefix("scale_"): function for function in dimensions}
    selected = parse_benchmarks(argparse.ArgumentParser(description=__doc__), benchmarks).benchmarks
    print_table(
        ["Of", "Usual", "Seconds", "GB", "Ten times", "Seconds", "GB"],
        (
            [name, *measure_run(function, 1), *measure_run(function, 10)]
            for name, function in selected.items()
        ),
    )
