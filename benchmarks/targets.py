"""MobileNetV3-Small with 16-bit activations as TFLite, and a portable ResNet-18 on OpenVINO."""

import argparse
import sys
from pathlib import Path

import numpy as np
from common import parse_benchmarks, print_table
from int8 import BenchmarkCase, create_timm_case

import trimkit
from trimkit.formats.model_file import ModelFile

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import openvino_runtime


def quantize_case(case: BenchmarkCase, target: str, *stages: dict, **options) -> trimkit.Run:
    """Return a run whose artifacts are the float file and the quantized one."""
    export = {"stage": "export", "formats": [case.format]}
    recipe = case.create_recipe({"stage": "quantize", **options}, export, *stages) | {"target": target}
    return trimkit.run(recipe, case.directory / target)


def benchmark_int16(**options) -> None:
    case = create_timm_case("mobilenetv3_small_100.lamb_in1k", "tflite")
    run = quantize_case(case, "cpu", {"stage": "evaluate"}, activation_bits=16, full_integer=True, **options)
    rows = (
        [
            artifact["precision"],
            f"{100 * artifact['metrics']['accuracy']:.2f}",
            f"{artifact['integer_share']:.0%}",
            artifact["bytes"],
            f"{artifact['latency_ms']:.3g}",
        ]
        for artifact in run.artifacts
    )
    print_table(["Precision", "Accuracy", "Integer", "Bytes", "ms"], rows)


def compare_runtimes(case: BenchmarkCase, path: Path) -> None:
    """Print how OpenVINO runs the portable file at `path`, beside onnxruntime."""
    file, batches = ModelFile(path, case.file_manifest.get_signature()), case.test_batches
    inputs = list(map(file.signature.to_model_layout, batches))
    compiled = openvino_runtime.compile_model(path, inputs[0][0].shape)
    precisions = openvino_runtime.list_kernel_precisions(compiled, "Convolution")
    integer_count = sum(precision in ("u8", "i8") for precision in precisions)
    print(f"OpenVINO runs {integer_count} of {len(precisions)} convolutions in integers")
    predictions = {
        "float": case.predict_probabilities(case.float_files[0]).argmax(axis=1),
        "onnxruntime": np.concatenate(list(map(file.predict, batches))).argmax(axis=1),
        "OpenVINO": np.concatenate([compiled(batch)[0] for batch in inputs]).argmax(axis=1),
    }
    references = case.dataset.test.labels, predictions["float"], predictions["onnxruntime"]
    rows = (
        [name, *(f"{100 * np.mean(actual == expected):.2f}" for expected in references)]
        for name, actual in predictions.items()
    )
    print_table(["Runtime", "Accuracy", "Agreement with float", "Agreement with onnxruntime"], rows)


def benchmark_portable(**options) -> None:
    case = create_timm_case("resnet18.a1_in1k")
    run = quantize_case(case, "portable", full_integer=True, **options)
    compare_runtimes(case, run.folder / run.artifacts[-1]["path"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--effort", choices=["fast", "best"], default="best")
    arguments = parse_benchmarks(parser, {"int16": benchmark_int16, "portable": benchmark_portable})
    for benchmark in arguments.benchmarks.values():
        benchmark(effort=arguments.effort)


if __name__ == "__main__":
    main()
