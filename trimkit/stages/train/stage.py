"""The train stage."""

from trimkit.options.jobs import TrainJobOptions
from trimkit.stages.job import Job
from trimkit.stages.train.loop import save_trained_model, train_model


def run(job: Job[TrainJobOptions]) -> None:
    options = job.options.stage
    model = job.load_model()
    history = train_model(model, job, options, "adjust" if job.options.is_trained else "new")
    save_trained_model(model, job, history)
