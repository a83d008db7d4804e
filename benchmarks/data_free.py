"""What quantization without data costs, measured on the saved files.

python benchmarks/data_free.py headline [--minutes 15]
python benchmarks/data_free.py table [--minutes 0.75] [--int8-minutes 0.25]
python benchmarks/data_free.py int8 [--int8-minutes 1] [--models resnet20 resnet8 resnet18]
"""

import argparse

from common import create_workspace, get_asset_path, print_table

import trimkit
from trimkit.core.results import Artifact

METHODS = ("noise", "zeroq", "gdfq", "clusterq", "auto", "real")
NORMALIZATION_STEPS = [
    {"scale": 1 / 255},
    {"normalize": {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}},
]


def get_model_and_data(name: str) -> dict:
    """Return a recipe's `model` and `data`."""
    if name == "resnet18":
        directory, classes = (
            str(get_asset_path("data/imagenet")),
            str(get_asset_path("data/imagenet/classes.txt")),
        )
        data = {"source": "images", "path": directory, "classes": classes}
        return {"model": {"pretrained": "timm:resnet18.a1_in1k"}, "data": data}
    data = {"source": "arrays", "path": str(get_asset_path("data/cifar10.npz"))}
    if name == "resnet8":
        return {"model": {"file": str(get_asset_path("models/cifar10_resnet8.h5"))}, "data": data}
    model = {"architecture": "resnet20", "weights": str(get_asset_path("models/cifar10_resnet20.th"))}
    model |= {"input_shape": [32, 32, 3], "num_classes": 10}
    return {"model": model, "data": data | {"preprocess": NORMALIZATION_STEPS}}


def create_quantize_stage(method: str, bits: int, minutes: float) -> dict:
    options = {"weight_bits": bits, "activation_bits": bits, "minutes": minutes}
    options |= {} if method == "real" else {"data_free": method}
    return {"stage": "quantize", "name": f"{method}-{bits}", **options}


def run_recipe(benchmark_name: str, name: str, stages: list[dict], seed: int) -> dict[str, Artifact]:
    recipe = {
        **get_model_and_data(name),
        "seed": seed,
        "stages": [*stages, {"stage": "export"}, {"stage": "evaluate"}],
    }
    results = trimkit.run(recipe, create_workspace(f"data_free/{benchmark_name}-{name}"), quiet=True)
    return {artifact["model"]: artifact for artifact in results.artifacts}


def format_percent(file: Artifact, metric: str = "accuracy") -> str:
    return f"{100 * file['metrics'][metric]:.2f}"


def format_cells(file: Artifact) -> list[str]:
    """Return the accuracy, the drop and the agreement with the float model."""
    return [format_percent(file), f"{file['metrics']['drop']:.2f}", format_percent(file, "agreement")]


def benchmark_headline(options: argparse.Namespace) -> None:
    minutes = options.minutes or 15
    files = run_recipe("headline", "resnet20", [create_quantize_stage("auto", 4, minutes)], options.seed)
    source, low_bit = files["source"], files["auto-4"]
    rows = (
        ("float", source, [format_percent(source), "", ""]),
        (f"W4A4, `auto`, {minutes:g} min", low_bit, format_cells(low_bit)),
    )
    print_table(
        ["ResNet-20", "Accuracy", "Drop", "Agreement", "Bytes", "Latency (ms)"],
        ([label, *scores, f"{file['bytes']:,}", f"{file['latency_ms']:.2f}"] for label, file, scores in rows),
    )


def benchmark_methods(options: argparse.Namespace) -> None:
    minutes = {8: options.int8_minutes or 0.25, 4: options.minutes or 0.75}
    stages = [create_quantize_stage(method, bits, minutes[bits]) for bits in minutes for method in METHODS]
    files = run_recipe("table", "resnet20", stages, options.seed)
    print(f"\nResNet-20 scores {format_percent(files['source'])} in float.")
    header = [
        text
        for bits in minutes
        for text in (f"W{bits}A{bits}, {60 * minutes[bits]:g} s", "Drop", "Agreement")
    ]
    print_table(
        ["Samples", *header],
        (
            [method, *(cell for bits in minutes for cell in format_cells(files[f"{method}-{bits}"]))]
            for method in METHODS
        ),
    )


def benchmark_int8(options: argparse.Namespace) -> None:
    rows = []
    for name in options.models:
        # On 1,300 images only the agreement with the float model is significant, and that needs no real run.
        methods = ("auto",) if name == "resnet18" else ("auto", "real")
        stages = [create_quantize_stage(method, 8, options.int8_minutes or 1) for method in methods]
        files = run_recipe("int8", name, stages, options.seed)
        source = files["source"]
        rows += [
            [name, source["format"], format_percent(source), method, *format_cells(files[f"{method}-8"])]
            for method in methods
        ]
    print_table(["Model", "Format", "Float", "Samples", "int8", "Drop", "Agreement"], rows)


if __name__ == "__main__":
    benchmarks, models = (
        {"headline": benchmark_headline, "table": benchmark_methods, "int8": benchmark_int8},
        ["resnet20", "resnet8", "resnet18"],
    )
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--minutes", type=float, help="for each 4-bit model")
    parser.add_argument("--int8-minutes", type=float, help="for each 8-bit model's synthesis")
    parser.add_argument("--models", nargs="+", choices=models, default=models, help="of `int8`")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    benchmarks[arguments.benchmark](arguments)
