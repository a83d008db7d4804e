"""QAT, data-free synthesis and low-bit reconstruction. They need gradients, so they run in the framework."""

import numpy as np

from trimkit.adapters.protocols.provider import FloatModel
from trimkit.algorithms.quantization.learned_parameters import LearnedParameters
from trimkit.algorithms.quantization.synthetic_samples import SyntheticSamples
from trimkit.data.dataset import Dataset, iter_group_batches
from trimkit.options.jobs import QuantizeJobOptions
from trimkit.stages.job import Job
from trimkit.stages.quantize.calibration_data import select_calibration_samples
from trimkit.stages.train.loop import load_training_data, train_model

SYNTHESIS_MINUTES = 1
LOW_BIT_MINUTES = 5


def run_qat(job: Job[QuantizeJobOptions]) -> None:
    options, model = job.options.stage, job.load_model()
    data, seed = load_training_data(job, model), job.options.seed
    samples = select_calibration_samples(data, model.signature, options.calibration_samples, seed)
    groups = samples.group_by_size(np.arange(len(samples)))
    batches = map(samples.take, iter_group_batches(groups, 32))
    qat_model = job.adapter.qat.prepare_qat(model, batches, options, job.options.target)
    job.write_json("history.json", train_model(qat_model, job, options))
    for result in qat_model.finalize():
        result.save(job.output_directory)


def run_synthesis(job: Job[QuantizeJobOptions]) -> None:
    options = job.options.stage
    sample_count, seconds = options.calibration_samples, 60 * (options.minutes or SYNTHESIS_MINUTES)
    assert options.data_free is not None
    job.adapter.synthesis.synthesize_samples(
        job.load_model(), options.data_free, sample_count, seconds, job.options.seed, job.scratch_directory
    ).save(job.output_directory)


def run_reconstruction(job: Job[QuantizeJobOptions]) -> None:
    options, model = job.options.stage, job.load_model()
    seconds, seed = 60 * (options.minutes or LOW_BIT_MINUTES), job.options.seed
    method, count, scratch = options.data_free, options.calibration_samples, job.scratch_directory
    synthesis, reconstruct = job.adapter.low_bit_synthesis, job.adapter.reconstruction.reconstruct_model
    results: tuple[FloatModel | LearnedParameters | SyntheticSamples, ...]
    if method in synthesis.ALTERNATING_METHODS:
        results = synthesis.train_generator_and_student(model, options, seconds, seed, scratch)
    elif method:
        fraction = synthesis.SYNTHESIS_TIME_FRACTIONS[method]
        synthetic = synthesis.synthesize_samples(model, method, count, seconds * fraction, seed, scratch)
        seconds *= 1 - fraction
        results = (*reconstruct(model, [synthetic.inputs], options, seconds, seed, scratch), synthetic)
    else:
        data = Dataset.open(job.inputs["data"])
        samples = select_calibration_samples(data, model.signature, count, seed)
        size_groups = list(map(samples.take, samples.group_by_size(np.arange(len(samples)))))
        results = reconstruct(model, size_groups, options, seconds, seed, scratch)
    for result in results:
        result.save(job.output_directory)
