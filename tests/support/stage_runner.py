"""Runs the train and prune stages without the pipeline, inside a framework's process."""

import json
import tempfile
from pathlib import Path

import numpy as np
import pytest

from trimkit.adapters import get_frameworks
from trimkit.algorithms.metrics.classification import compute_accuracy
from trimkit.core import progress
from trimkit.data.dataset import Dataset
from trimkit.data.prepare import prepare_dataset
from trimkit.options.data import DataOptions
from trimkit.options.jobs import SourceJobOptions
from trimkit.stages import source
from trimkit.stages.job import Job, import_task_function
from trimkit.stages.train.batches import iterate_batches, predict_channels_last

both_frameworks = pytest.mark.parametrize("framework", ["keras", "torch"])
DIGIT_ROWS = {"source": "builtin", "name": "digits", "preprocess": [{"reshape": [64]}, {"scale": 0.0625}]}
DIGIT_IMAGES = DIGIT_ROWS | {"preprocess": [{"reshape": [8, 8, 1]}, {"scale": 0.0625}]}


class StageRunner:
    def __init__(self, framework, root, data=DIGIT_ROWS, task=None):
        self.framework, self.root, self.events = framework, root, []
        self.adapter, self.task = get_frameworks()[framework], task
        self.data_directory = self.make_directory()
        prepare_dataset(DataOptions.model_validate(data), self.data_directory, task=task)
        self.data = Dataset.open(self.data_directory)
        progress.set_listener(self.events.append)

    def make_directory(self):
        return Path(tempfile.mkdtemp(dir=self.root))

    def create_source(self, **options):
        model = options or {"architecture": "mlp"}
        job_options = SourceJobOptions(
            model=model, seed=0, is_trained=False, install_time=None, task=self.task
        )
        directory, inputs = self.make_directory(), {"data": self.data_directory}
        source.run(Job(self.framework, job_options, inputs, directory, self.make_directory()))
        return directory

    def run_stage(
        self, stage, model, options, trained=True, inputs=None, scratch=None, seed=0, **job_options
    ):
        function, options_type = import_task_function(f"{stage}.stage:run")
        job_options = options_type(stage=options, seed=seed, is_trained=trained, **job_options)
        all_inputs = {"model": model, "data": self.data_directory} | (inputs or {})
        job_inputs = {name: directory for name, directory in all_inputs.items() if directory}
        scratch = scratch or self.make_directory()
        function(job := Job(self.framework, job_options, job_inputs, self.make_directory(), scratch))
        return job.output_directory

    def train_source(self, epochs=8, **model_options):
        return self.run_stage("train", self.create_source(**model_options), {"epochs": epochs}, trained=False)

    def load_model(self, directory):
        return self.adapter.provider.load_model(directory)

    def get_kernels(self, directory):
        kernels = self.adapter.kernels.get_kernels(self.load_model(directory))
        return {name: kernel.weight for name, kernel in kernels.items()}

    def get_sparsities(self, directory):
        return {name: float(np.mean(weight == 0)) for name, weight in self.get_kernels(directory).items()}

    def count_macs(self, directory):
        layers = self.adapter.layer_view.create_layer_view(self.load_model(directory)).layers.values()
        return sum(entry.layer.weight.size * entry.position_count for entry in layers)

    def predict_split(self, directory, split="test", output_index=0):
        """Return one output, channels-last."""
        model = self.load_model(directory)
        batches = iterate_batches(getattr(self.data, split), model.signature)
        return np.concatenate([predict_channels_last(model, batch)[output_index] for _, batch in batches])

    def compute_accuracy(self, directory, split="test"):
        kind = self.load_model(directory).signature.outputs[0].kind
        return compute_accuracy(self.predict_split(directory, split), kind, getattr(self.data, split).labels)


def read_history(directory, key):
    return [epoch[key] for epoch in json.loads((directory / "history.json").read_text())]


def get_factory(framework, name):
    return f"{Path(__file__).parent / f'training_models_{framework}.py'}:{name}"
