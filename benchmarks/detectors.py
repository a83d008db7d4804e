"""The int8 error of detectors and a super-resolution model, beside the best setting of another quantizer.

python benchmarks/detectors.py [yunet] [fastestdet] [super_resolution] [blazeface]

Every tool calibrates on the COCO training images, and is scored on the validation images. A file's error is
that of its worst output: the squared error divided by the output's variance.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import int8_peers as peers
import numpy as np
import onnxruntime
from coco import load_images
from common import (
    create_workspace,
    get_asset_path,
    measure_latencies,
    parse_benchmarks,
    print_table,
    run_in_new_process,
)

import trimkit
from trimkit.algorithms.quantization.plan import QuantizationPlan
from trimkit.core.manifest import read_manifest
from trimkit.formats.model_file import open_model_file
from trimkit.formats.registry import get_graph_format, get_runtime

ONNX_PEERS = (
    peers.quantize_onnxruntime_default,
    peers.quantize_onnxruntime_per_channel,
    peers.quantize_onnxruntime_percentile,
    peers.quantize_onnxruntime_entropy,
)
LUMA_WEIGHTS = np.float32([0.299, 0.587, 0.114])


@dataclass(frozen=True)
class DetectorCase:
    file_name: str
    preprocess: Callable[[np.ndarray], np.ndarray]
    """Maps RGB pixels from 0 to 255 to the model's channels-last input."""
    sizes: tuple[tuple[int, int], ...]
    """The heights and widths to score at. Calibration uses the first."""
    metric: str | None = None

    def load_samples(self, split: str, size: tuple[int, int]) -> np.ndarray:
        return np.ascontiguousarray(self.preprocess(load_images(split, size)), np.float32)

    def to_file_layout(self, samples: np.ndarray) -> np.ndarray:
        return np.moveaxis(samples, -1, 1).copy() if self.file_name.endswith(".onnx") else samples


CASES = {
    "yunet": DetectorCase("face_yunet.onnx", lambda rgb: rgb[..., ::-1], ((320, 320), (480, 640))),
    "fastestdet": DetectorCase(
        "coco_fastestdet.onnx",
        lambda rgb: rgb[..., ::-1] / 255,
        ((352, 352),),
        f"{Path(__file__).with_name('coco.py')}:compute_fastestdet_ap50",
    ),
    "super_resolution": DetectorCase(
        "super_resolution.onnx", lambda rgb: (rgb @ LUMA_WEIGHTS)[..., None] / 255, ((224, 224),)
    ),
    "blazeface": DetectorCase("face_blazeface.tflite", lambda rgb: rgb / 127.5 - 1, ((128, 128),)),
}


def predict_file(path: Path, samples: np.ndarray, is_peer: bool) -> list[np.ndarray]:
    """Peers' ONNX files run unfused, since their full-range weights saturate integer kernels without VNNI."""
    if is_peer and path.suffix == ".onnx":
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        unfused = onnxruntime.InferenceSession(path, options)
        batches = [unfused.run(None, {unfused.get_inputs()[0].name: sample[None]}) for sample in samples]
    else:
        session = get_runtime(path.suffix[1:]).open_session(path)
        batches = [session.predict_outputs([sample[None]]) for sample in samples]
    return [np.concatenate(outputs) for outputs in zip(*batches, strict=True)]


def compute_worst_error(expected: list[np.ndarray], actual: list[np.ndarray]) -> float:
    pairs = zip(expected, actual, strict=True)
    return max(float(np.square(first - second).mean() / first.var(axis=0).mean()) for first, second in pairs)


def benchmark_case(name: str, case: DetectorCase) -> list[list[str]]:
    directory, calibration = create_workspace(f"detectors/{name}"), case.load_samples("train", case.sizes[0])
    data = {"train": calibration, "test": case.load_samples("val", case.sizes[0])}
    settings = {"metric": case.metric} if case.metric else {}
    run = trimkit.compress(
        get_asset_path(f"models/{case.file_name}"),
        data,
        out=directory / "trimkit",
        settings=settings,
        quiet=True,
    )
    float_file, int8_file = run.artifacts
    float_path, int8_path = (run.folder / artifact["path"] for artifact in run.artifacts)
    if case.metric:
        print(f"{name}: AP50 is {float_file['metrics']['custom']:.2%} in float", end=" ")
        print(f"and {int8_file['metrics']['custom']:.2%} in int8")

    manifest = read_manifest(float_path)
    np.save(samples_path := directory / "samples.npy", case.to_file_layout(calibration))
    tools = ONNX_PEERS if float_path.suffix == ".onnx" else (peers.quantize_ai_edge,)
    peer_paths = [
        directory / f"{tool.__name__.removeprefix('quantize_')}{float_path.suffix}" for tool in tools
    ]
    # The same graph with float32 constants, since ai-edge-quantizer misreads float16 ones.
    graph = get_graph_format(float_path.suffix[1:]).open_graph(float_path, manifest.get_signature())
    peer_source = float_path if float_path.suffix == ".onnx" else directory / "float32.tflite"
    if peer_source != float_path:
        peer_source.write_bytes(graph.serialize(QuantizationPlan()))
    for tool, path in zip(tools, peer_paths, strict=True):
        if not path.exists():
            run_in_new_process(
                peers.time_quantizer, tool, peer_source, path, manifest.inputs[0].name, samples_path
            )

    rows = []
    for size in case.sizes:
        samples = case.to_file_layout(case.load_samples("val", size))
        expected = predict_file(float_path, samples, is_peer=False)
        error = compute_worst_error(expected, predict_file(int8_path, samples, is_peer=False))
        peer_error, peer_path = min(
            (compute_worst_error(expected, predict_file(path, samples, is_peer=True)), path)
            for path in peer_paths
        )
        figures = [f"{error:.5f}", f"{peer_error:.5f} ({peer_path.stem})", f"{error / peer_error:.2f}"]
        rows.append([name, "x".join(map(str, size)), *figures, f"{int8_file['integer_share']:.0%}"])
    files = [open_model_file(path, manifest, threads=1) for path in (int8_path, float_path, peer_path)]
    rows[0] += [f"{latency_ms:.2f}" for latency_ms in measure_latencies(files)]
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    cases = parse_benchmarks(parser, CASES).benchmarks
    print_table(
        [
            "Model",
            "Size",
            "Error",
            "Best other error",
            "Ratio",
            "Integer share",
            "ms",
            "Float ms",
            "Other ms",
        ],
        [row for name, case in cases.items() for row in benchmark_case(name, case)],
    )
