"""Times float and quantized `.pt2` files under `torch.compile`, and checks the compiled outputs.

python benchmarks/compiled.py [resnet20] [resnet50] [--framework] [--batch-size 1] [--threads 1]

The files and Inductor's cache are kept in runs/benchmarks/compiled, so a second call only compiles from
the cache and times again. Delete a model's directory to quantize it again.
"""

import argparse
import os
import shutil
from functools import partial
from pathlib import Path

import numpy as np
from common import create_workspace, get_asset_path, parse_benchmarks, print_table, run_in_new_process

import trimkit
from trimkit.algorithms.metrics.classification import compute_sqnr_db
from trimkit.core.manifest import read_manifest
from trimkit.data.dataset import Dataset
from trimkit.data.prepare import prepare_dataset
from trimkit.formats.timing import measure_latencies_ms
from trimkit.options.data import DataOptions
from trimkit.pipeline.environment import get_cpu_name

CHECK_SAMPLE_COUNT = 16


def describe_resnet20() -> tuple[dict, dict]:
    model = {"architecture": "resnet20", "weights": str(get_asset_path("models/cifar10_resnet20.th"))}
    normalize = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
    data = {"source": "arrays", "path": str(get_asset_path("data/cifar10.npz"))}
    return model, data | {"preprocess": [{"scale": 1 / 255}, {"normalize": normalize}]}


def describe_resnet50() -> tuple[dict, dict]:
    root = get_asset_path("data/imagenet")
    data = {"source": "images", "path": str(root), "classes": str(root / "classes.txt")}
    return {"pretrained": "timm:resnet50.tv_in1k"}, data


def export_file(directory: Path, model: dict, data: dict, quantizer: str | None) -> Path:
    """Return the float file, or that of `quantizer`. An existing file is reused."""
    name = quantizer or "source"
    if not (path := directory / name / "torch" / f"{name}.pt2").exists():
        stages = [{"stage": "quantize", "name": name, "quantizer": quantizer}] if quantizer else []
        stages.append({"stage": "export", "from": name, "formats": ["native"]})
        trimkit.run(
            {"frameworks": ["torch"], "model": model, "data": data, "stages": stages}, path.parents[1]
        )
    return path


def load_test_images(directory: Path, data: dict, float_path: Path, count: int) -> np.ndarray:
    manifest = read_manifest(float_path)
    if not (path := directory / f"images{count}.npy").exists():
        shutil.rmtree(directory / "data", ignore_errors=True)
        prepare_dataset(DataOptions.model_validate(data), directory / "data", manifest=manifest)
        test, signature = Dataset.open(directory / "data").test, manifest.get_signature()
        batch = signature.bind_inputs(test.load_batch(test.sample_indices(count, 0)))
        np.save(path, signature.to_model_layout(batch)[0])
    return np.load(path)


def measure_files(paths: list[Path], images: np.ndarray, batch_size: int, thread_count: int) -> list[tuple]:
    """Compile each file as docs/pytorch.md shows, and return its table cells. The first file is float."""
    import torch
    import torchao.quantization.pt2e.quantizer.x86_inductor_quantizer  # noqa: F401  (registers the passes)

    torch._inductor.config.freezing = True
    torch.set_num_threads(thread_count)
    torch.set_grad_enabled(False)
    batches = torch.tensor(images).contiguous().split(batch_size)
    calls, kernel_counts, outputs = [], [], []
    for path in paths:
        eager = torch.export.load(path).module()
        compiled = torch.compile(eager)
        outputs.append([torch.cat(list(map(model, batches))).numpy() for model in (eager, compiled)])
        with torch.profiler.profile() as profile:
            compiled(batches[0])
        kernel_counts.append(sum(event.name.startswith("onednn::q") for event in profile.events()))
        calls.append(partial(compiled, batches[0]))
    latencies = np.mean([measure_latencies_ms(calls, seconds=0.5) for _ in range(3)], axis=0)
    sqnrs = [[f"{compute_sqnr_db(outputs[0][0], output):.1f}" for output in pair] for pair in outputs]
    return [
        (count, f"{latency:.3g}", f"{latencies[0] / latency:.2f}", *pair)
        for count, latency, pair in zip(kernel_counts, latencies, sqnrs, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--framework", action="store_true", help="also time the file of PT2E's observers")
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--threads", type=int, default=1)
    arguments = parse_benchmarks(parser, {"resnet20": describe_resnet20, "resnet50": describe_resnet50})
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(create_workspace("compiled/inductor")))
    quantizers = [None, "trimkit", *["framework"] * arguments.framework]
    sample_count = -(-CHECK_SAMPLE_COUNT // arguments.batch_size) * arguments.batch_size
    for name, describe_case in arguments.benchmarks.items():
        (model, data), directory = describe_case(), create_workspace(f"compiled/{name}")
        paths = [export_file(directory, model, data, quantizer) for quantizer in quantizers]
        images = load_test_images(directory, data, paths[0], sample_count)
        rows = run_in_new_process(measure_files, paths, images, arguments.batch_size, arguments.threads)
        print(f"{name} on {get_cpu_name()}. SQNR is against the eager float model.")
        print_table(
            ("Quantizer", "Integer kernels", "ms", "Speedup", "Eager SQNR (dB)", "Compiled SQNR (dB)"),
            ((quantizer or "float", *row) for quantizer, row in zip(quantizers, rows, strict=True)),
        )


if __name__ == "__main__":
    main()
