"""Builds output files and results.json entries from completed tasks."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from trimkit.core.manifest import (
    COMPILED_FILE_NAME,
    EXPORT_INFO_FILE_NAME,
    HUB_FILES_DIRECTORY,
    Manifest,
    attach_tokenizer,
    build_manifest,
    read_micro_requirements,
)
from trimkit.core.results import REFERENCE_METRICS, Artifact, create_artifact
from trimkit.options.stages import Requirements
from trimkit.pipeline.cache.store import CacheEntry, list_files
from trimkit.pipeline.environment import get_library_versions
from trimkit.pipeline.planning.task import Task
from trimkit.pipeline.planning.task_graph import PlannedArtifact
from trimkit.report.rows import get_baseline_scores_path


def encode_json(value: Any) -> bytes:
    # A file name that is not UTF-8 contains lone surrogates, whose backslash form is a valid JSON escape.
    return json.dumps(value, indent=1, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def build_artifact(
    planned: PlannedArtifact, completed: Mapping[Task, CacheEntry]
) -> tuple[Artifact, dict[str, bytes | Path]]:
    """Return the results.json entry, and the content of the model file and its sidecar files by path."""
    entries = {role: completed[task] for role, task in planned.tasks.items() if task in completed}
    model, export, path = planned.model, entries["export"], Path(planned.path)

    def read_json(role: str, name: str, default: Any = None) -> Any:
        return entries[role].read_json(name, default) if role in entries else default

    precision = read_json("plan", "precision.json", "float32")
    identity = {
        "model": model.name,
        "framework": planned.framework.name,
        "format": planned.format,
        "precision": precision,
    }
    lineage = [
        {"name": ancestor.name, "stage": ancestor.kind, "options": ancestor.options}
        for ancestor in reversed(model.ancestry)
    ]
    manifest = build_manifest(
        export.directory,
        entries["data"].directory if "data" in entries else None,
        **identity,
        lineage=lineage,
        libraries=get_library_versions(planned.framework.name),
        micro=read_micro_requirements(entries.get("vela", export).directory),
    )
    contents: dict[str, bytes | Path] = {}
    if "tokenizer" in entries:
        attach_tokenizer(manifest, entries["tokenizer"].directory, path.name)
    if manifest.tokenizer:
        contents[path.with_name(manifest.tokenizer.file).as_posix()] = manifest.tokenizer.path
    for source in list_files(export.directory):
        if (name := source.relative_to(export.directory).as_posix()).startswith(
            "model."
        ) and "__pycache__" not in name:
            contents[(path.parent / (path.stem + name.removeprefix("model"))).as_posix()] = source
    contents |= _list_micro_files(path, entries, manifest)
    contents |= _list_hub_files(planned, entries)
    contents[f"{planned.path}.json"] = encode_json(manifest.model_dump())
    sidecar_paths = {}
    for field, role in (("scores", "outputs"), ("synthetic", "samples")):
        sidecar_paths[field] = f"{planned.path}.{field}.npz" if role in entries else None
        if role in entries:
            contents[f"{planned.path}.{field}.npz"] = entries[role].directory / f"{field}.npz"
    if model.baseline and "baseline" in entries:  # For the accuracy drop's confidence interval.
        contents[get_baseline_scores_path(planned.path, model.baseline.name)] = (
            entries["baseline"].directory / "scores.npz"
        )

    reference_role = read_json("score", "reference.json")
    reference = model.baseline if reference_role == "baseline" else model.float_parent
    candidates = read_json("search", "candidates.json", [])
    artifact = create_artifact(
        export.read_json(EXPORT_INFO_FILE_NAME),
        notes=(note for role, entry in entries.items() if role != "data" for note in entry.notes),
        **identity,
        **sidecar_paths,
        **manifest.model_dump(include={"micro"}),
        path=planned.path,
        params=planned.lineage.recipe.params,
        latency_ms=read_json("latency", "latency.json"),
        **read_json("score", "summary.json", {}),
        baseline=model.baseline and model.baseline.name,
        float_parent=reference and reference.name,
        is_pruned=model.is_pruned or any(item["is_selected"] and item["method"] for item in candidates),
        require=planned.lineage.require,
        test_digest=manifest.data and manifest.data.test_digest,
        sensitivity=read_json("plan", "sensitivity.json", []),
        float_weights=read_json("plan", "float_weights.json", []),
        history=read_json("model", "history.json", []),
        candidates=candidates,
    )
    artifact["sensitivity"] = [layer for layer in artifact["sensitivity"] if None not in layer.values()]
    artifact["missed"] = [
        violation
        for require, _ in planned.lineage.requirements
        for violation in list_violations(artifact, require)
    ]
    return artifact, contents


def _list_micro_files(path: Path, entries: Mapping[str, CacheEntry], manifest: Manifest) -> dict[str, Path]:
    """Return the C array and Vela's file by output path, and name the latter in `manifest`."""
    sources = entries["micro"].directory.glob("*.[ch]") if "micro" in entries else ()
    files = {source.name: source for source in sources}
    if manifest.micro and (report := manifest.micro.ethos_u):
        report.file = f"{path.stem}.vela.tflite"
        files[report.file] = entries["vela"].directory / COMPILED_FILE_NAME
    return {path.with_name(name).as_posix(): source for name, source in files.items()}


def _list_hub_files(planned: PlannedArtifact, entries: Mapping[str, CacheEntry]) -> dict[str, Path]:
    """Return the files of `formats: [huggingface]` by output path, or {} for another format."""
    if "hub_files" not in entries:
        return {}
    root = entries["hub_files"].directory / HUB_FILES_DIRECTORY
    files = {source.relative_to(root).as_posix(): source for source in list_files(root)}
    files["onnx/model.onnx"] = entries["hub_float"].directory / "model.onnx"
    if planned.model.quantize:
        files["onnx/model_quantized.onnx"] = entries["export"].directory / "model.onnx"
    return {f"{planned.path.removesuffix('.onnx')}/{name}": source for name, source in files.items()}


def _explain_unmeasured(key: str, artifact: Artifact) -> str:
    if key == "max_latency_ms":
        return "timing the file failed"
    if key == "max_drop" and artifact.get("primary_metric") and not artifact.get("baseline"):
        return "it needs a baseline: a trained model that is neither pruned nor quantized"
    if key == "max_drop":
        return "it needs test data, and finite outputs from the file and its baseline"
    if key == "min_auc" and artifact["metrics"].get("accuracy") is not None:
        return "it needs test samples of at least two classes"
    outputs = artifact.get("outputs") or {}
    tasks = ", ".join(f"'{name}' is {output['task']}" for name, output in outputs.items())
    return f"it needs labeled test data, finite outputs and a `task` that has it{f'; {tasks}' * bool(tasks)}"


def _list_limits(artifact: Artifact, require: Requirements) -> Iterator[tuple[str, float | None, Any]]:
    """Yield the key, the limit and the measured value of each requirement."""
    metrics = artifact["metrics"]
    yield "min_accuracy", require.min_accuracy, metrics.get("accuracy")
    yield "min_auc", require.min_auc, metrics.get("auc")
    yield "max_drop", require.max_drop, metrics.get("drop")
    yield "max_bytes", require.max_bytes, artifact["bytes"]
    yield "max_latency_ms", require.max_latency_ms, artifact["latency_ms"]
    is_own_reference = not artifact.get("float_parent") and metrics.get("drop") == 0
    for key, limit in require.min_metrics.items():
        output_name, _, name = key.rpartition(".")
        values: Mapping[str, Any] = (
            artifact.get("outputs", {}).get(output_name, {}) if output_name else metrics
        )
        if not (is_own_reference and name in REFERENCE_METRICS):
            yield f"min_metrics.{key}", limit, values.get(name)


def list_violations(artifact: Artifact, require: Requirements) -> list[str]:
    """Return a message per violated limit. A limit that could not be measured counts as violated."""
    violations = []
    for key, limit, value in _list_limits(artifact, require):
        if limit is None:
            continue
        if value is None:
            violations.append(
                f"{key} is {limit:.10g}, but it could not be measured ({_explain_unmeasured(key, artifact)})"
            )
        elif (limit - value if key.startswith("min") else value - limit) > 1e-9:
            unit = " points" if key == "max_drop" else ""
            violations.append(f"{key} is {limit:.10g}, and the file has {round(value, 4):.10g}{unit}")
    return violations
