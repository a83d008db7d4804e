"""Builds a run's output directory from random scores, and small TFLite files."""

import json

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from trimkit.algorithms.metrics.classification import to_probabilities
from trimkit.core.manifest import Manifest
from trimkit.core.results import FORMAT_VERSION

# Name, parent, stage, precision, bytes, milliseconds, sparsity and the noise on the logits.
MODELS = [
    ("dense", "source", "train", "float32", 20_000, 0.030, 0.0, 0.0),
    ("sparse", "dense", "prune", "float32", 20_000, 0.031, 0.75, 0.6),
    ("sparse-int8", "sparse", "quantize", "int8", 7_000, 0.020, 0.75, 0.63),
]
TARGETS = [("keras", "tflite", 1.0, 1.0), ("torch", "onnx", 1.2, 0.8)]


def create_run(
    directory, classes=("gluon", "quark", "top"), sample_count=400, branches=({},), digest="digits"
):
    """Write the scores, manifests and results.json, and return the results."""
    labels = np.arange(sample_count) % len(classes)
    artifacts = []
    for branch_index, params in enumerate(branches):
        for framework, suffix, size_factor, time_factor in TARGETS:
            rng = np.random.default_rng(len(artifacts))
            logits, noise = rng.standard_normal((2, sample_count, len(classes)), dtype=np.float32)
            logits[np.arange(sample_count), labels] += 2.5
            subdirectory = f"{branch_index}/{framework}" if params else framework
            (directory / subdirectory).mkdir(parents=True)
            for name, parent, _, precision, size, milliseconds, sparsity, noise_scale in MODELS:
                path = f"{subdirectory}/{name}.{suffix}"
                outputs = logits + noise_scale * noise
                probabilities = to_probabilities(outputs, "logits").astype(np.float32)
                np.savez(
                    directory / f"{path}.npz", outputs=outputs, probabilities=probabilities, labels=labels
                )
                manifest = create_manifest(format=suffix, precision=precision, classes=classes)
                (directory / f"{path}.json").write_text(manifest.model_dump_json())
                accuracy = float(np.mean(outputs.argmax(axis=1) == labels))
                is_quantized = precision == "int8"
                metrics = {
                    "accuracy": accuracy,
                    "top5": 1.0,
                    "auc": 0.96,
                    "auc_by_class": {label: 0.97 - index / 1e4 for index, label in enumerate(classes)},
                    "drop": 100 * (float(np.mean(logits.argmax(axis=1) == labels)) - accuracy),
                    "agreement": 0.99 if is_quantized else None,
                    "kl": 0.0012 if is_quantized else None,
                    "sqnr_db": 33.0 if is_quantized else None,
                }
                artifacts.append(
                    {
                        "model": name,
                        "framework": framework,
                        "format": suffix,
                        "path": path,
                        "params": dict(params),
                        "bytes": int(size * size_factor) + 50 * branch_index,
                        "compressed_bytes": int(size * (1 - sparsity * 0.8)),
                        "sparsity": sparsity,
                        "macs": 4256,
                        "integer_share": float(is_quantized),
                        "latency_ms": milliseconds * time_factor,
                        "metrics": metrics,
                        "precision": precision,
                        "baseline": "dense",
                        "float_parent": parent if is_quantized else None,
                        "test_digest": digest,
                        "scores": f"{path}.npz",
                        "missed": [],
                        "synthetic": None,
                        "notes": [],
                        **_create_layer_fields(rng, sparsity, is_quantized),
                    }
                )
    results = {
        "format_version": FORMAT_VERSION,
        "artifacts": artifacts,
        "name": "jets",
        "classes": list(classes),
        "graph": [{"name": name, "stage": stage, "parent": parent} for name, parent, stage, *_ in MODELS],
        "require": {},
        "cpu": "Some CPU",
        "libraries": {"numpy": np.__version__},
        "failures": [],
        "missed": [],
    }
    save_results(results, directory)
    return results


def save_results(results, directory):
    (directory / "results.json").write_text(json.dumps(results))


def create_manifest(kind="logits", **fields):
    """Return the manifest of a float model with 16 inputs, with `fields` replaced."""
    tensor = {"shape": [None, 16], "dtype": "float32"}
    defaults = {"inputs": [{"name": "x", **tensor}], "outputs": [{"name": "y", "kind": kind, **tensor}]}
    return Manifest(format_version=2, sha256="", **defaults | fields)


def _create_layer_fields(rng, sparsity, is_quantized):
    weights = rng.standard_normal(4000) * (rng.random(4000) > sparsity)
    counts, edges = np.histogram(weights, 60)
    names = [f"dense_{index}" for index in range(4)]
    layer = {"kind": "dense", "weights": 1000, "sparsity": sparsity, "macs": 1064, "integer": is_quantized}
    epoch = {"validation_loss": 0.5, "learning_rate": 1e-3}
    return {
        "layers": [{"name": name, **layer} for name in names],
        "weight_histogram": {"edges": edges.tolist(), "counts": counts.tolist()},
        "sensitivity": [
            {"layer": name, "sqnr_db": 30.0 + index, "harm_share": 0.4 - index / 10, "left_float": not index}
            for index, name in enumerate(names if is_quantized else [])
        ],
        "history": [
            {
                "epoch": index,
                "loss": (1 + sparsity) / index,
                "validation_accuracy": 0.9 - 0.3 / index,
                **epoch,
            }
            for index in ([] if is_quantized else range(1, 9))
        ],
    }


def write_tflite(path, operators, inputs=("x",), dtype="INT8", batch_size=1, width=40, has_signature=True):
    """Write a chain of elementwise operators. The first takes every input, listed in reverse."""
    tensors = []
    for index, name in enumerate([*inputs, *(f"t{index}" for index in range(len(operators)))]):
        qparams = schema.QuantizationParametersT(scale=[0.05], zeroPoint=[-3]) if dtype == "INT8" else None
        label = f"tensor{index}" if has_signature else name
        tensor_type = getattr(schema.TensorType, dtype)
        tensors.append(
            schema.TensorT(shape=[batch_size, width], type=tensor_type, name=label, quantization=qparams)
        )
    nodes, tensor_indices = [], list(range(len(inputs)))
    for index in range(len(operators)):
        nodes.append(
            schema.OperatorT(opcodeIndex=index, inputs=tensor_indices, outputs=[len(inputs) + index])
        )
        tensor_indices = nodes[-1].outputs
    codes = [getattr(schema.BuiltinOperator, name) for name in operators]
    signature = schema.SignatureDefT(
        inputs=[schema.TensorMapT(name, index) for index, name in enumerate(inputs)],
        outputs=[schema.TensorMapT("y", tensor_indices[0])],
        signatureKey="serving_default",
    )
    graph = schema.SubGraphT(tensors, list(range(len(inputs)))[::-1], tensor_indices, nodes)
    model = schema.ModelT(
        version=3,
        operatorCodes=[schema.OperatorCodeT(min(code, 127), builtinCode=code) for code in codes],
        subgraphs=[graph],
        buffers=[schema.BufferT()],
        signatureDefs=[signature] if has_signature else None,
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    path.write_bytes(builder.Output())
    return path
