"""Pruned text models, without labels or training, beside onnxruntime's dynamic int8 file.

Each model's float ONNX file is pruned to fixed fractions of its multiply-accumulates, and then quantized.
"""

import argparse

import text_peers as peers
from common import parse_benchmarks, print_table
from text import BENCHMARKS, LATENCY_SHAPES, BenchmarkCase

import trimkit


def prune_and_quantize(case: BenchmarkCase, macs: float) -> dict:
    """Return the paths of the pruned float file and of its int8 file, by name."""
    stages = [
        {"stage": "prune", "name": "float", "method": "channels", "macs": macs},
        {"stage": "quantize", "name": "int8"},
        {"stage": "export", "from": ["float", "int8"]},
    ]
    recipe = {"name": case.name, "data": case.data, "model": {"file": str(case.float_path)}, "stages": stages}
    run = trimkit.run(recipe, case.directory / f"macs{macs:g}")
    return {f"{macs:g} of the MACs, {x['model']}": run.folder / x["path"] for x in run.artifacts}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--macs", type=float, action="append", help="repeatable (default: 0.5 and 0.35)")
    parser.add_argument("--samples", type=int, metavar="N", help="test on N random rows (default: all)")
    parser.add_argument("--rounds", type=int, default=5, metavar="N", help="timing rounds")
    arguments = parse_benchmarks(parser, BENCHMARKS)
    for name, benchmark in arguments.benchmarks.items():
        case = BenchmarkCase(name, benchmark, arguments.samples)
        paths = {
            "float": case.float_path,
            "onnxruntime": case.quantize_with_peer(peers.DYNAMIC_QUANTIZERS[-1]),
        }
        for macs in arguments.macs or (0.5, 0.35):
            paths |= prune_and_quantize(case, macs)
        results = [case.score_file(tool, path) for tool, path in paths.items()]
        case.measure_latencies(results, arguments.rounds)
        print(f"{benchmark.model}, {len(case.test_table)} test samples")
        header = ["File", "Error", "Score", "Bytes", *(f"Speedup, {b} x {n}" for b, n in LATENCY_SHAPES)]
        rows = (
            [
                result.tool,
                f"{result.error:.3g}",
                "" if result.score is None else f"{result.score:.2f}",
                result.path.stat().st_size,
                *(f"{x / y:.2f}" for x, y in zip(results[1].latencies_ms, result.latencies_ms, strict=True)),
            ]
            for result in results
        )
        print_table(header, rows)


if __name__ == "__main__":
    main()
