"""Estimates the size of a model's exported file, for `target_bytes`."""

import tempfile
from pathlib import Path

from trimkit.adapters.protocols.provider import FloatModel
from trimkit.options.jobs import PruneJobOptions
from trimkit.options.quantize import QuantizeOptions
from trimkit.stages.convert import write_float_file
from trimkit.stages.export import encode_sparse_weights
from trimkit.stages.job import Job
from trimkit.stages.model_files import find_model_path, open_graph, read_signature
from trimkit.stages.quantize import stage as quantize

SIZE_MARGIN = 1.01
"""Training changes which small constants are equal, and therefore deduplicated."""


def estimate_exported_bytes(model: FloatModel, job: Job[PruneJobOptions]) -> int:
    """Return the largest size over the formats that the recipe exports."""
    export = job.options.final_export
    assert export
    sizes = [_measure_file_bytes(model, job, name, export.quantize) for name in export.formats]
    return round(SIZE_MARGIN * max(sizes))


def _measure_file_bytes(
    model: FloatModel, job: Job[PruneJobOptions], format_name: str, options: QuantizeOptions | None
) -> int:
    with tempfile.TemporaryDirectory(dir=job.scratch_directory) as name:
        directory = Path(name)
        write_float_file(job, model, format_name, directory)
        content = find_model_path(directory).read_bytes()
        if options:
            signature, graph = read_signature(directory), open_graph(job, directory)
            calibration_options = options.model_copy(update={"calibration_samples": 16})
            samples = quantize.load_calibration_samples(job, calibration_options, signature, graph)
            planner = quantize.create_planner(job, graph, samples, signature, options)
            content = graph.serialize(quantize.create_fast_plan(planner, options))
        return len(encode_sparse_weights(content, format_name))
