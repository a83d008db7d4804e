"""The quantize stage for `quantizer: framework`. It has no fidelity check and no fallback."""

import shutil
from collections.abc import Iterator
from itertools import batched

import numpy as np

from trimkit.adapters.protocols.framework_quantizer import QuantizerInputs
from trimkit.core import progress
from trimkit.core.errors import StageError, TrimkitError, summarize_error
from trimkit.core.signature import InputArrays
from trimkit.options.jobs import QuantizeJobOptions
from trimkit.stages.job import Job
from trimkit.stages.model_files import SIGNATURE_FILE, find_model_path, open_graph, read_signature
from trimkit.stages.quantize.stage import load_calibration_samples
from trimkit.stages.samples import LazySamples, choose_batch_size


def run(job: Job[QuantizeJobOptions]) -> None:
    """Write the quantized file in the convert stage's layout, so that the export stage needs no plan."""
    options, float_directory = job.options, job.inputs["float"]
    float_path, signature = find_model_path(float_directory), read_signature(float_directory)
    samples = load_calibration_samples(job, options.stage, signature, open_graph(job, float_directory))
    inputs = QuantizerInputs(
        job.inputs["model"], float_path, signature, _read_batches(samples), options.integer_io, options.target
    )
    try:
        content = job.adapter.framework_quantizer.quantize_model(inputs)
    except TrimkitError, OSError:
        raise
    except Exception as error:
        raise StageError(
            f"the framework's quantizer cannot quantize this model: {summarize_error(error)}. "
            "Try `quantizer: trimkit`."
        ) from error
    (job.output_directory / float_path.name).write_bytes(content)
    shutil.copy(float_directory / SIGNATURE_FILE, job.output_directory)
    job.write_json("precision.json", options.stage.precision)


def _read_batches(samples: LazySamples) -> Iterator[InputArrays]:
    read_count = 0
    for group in samples.group_by_size(np.arange(len(samples))):
        batch_size = choose_batch_size(sum(array.nbytes for array in samples.take(group[:1])))
        for indices in batched(group, batch_size, strict=False):
            progress.report_progress(read_count, len(samples), "calibrating")
            yield samples.take(np.array(indices))
            read_count += len(indices)
