"""Applies `FilePruner` to a job's model: to a file directly, and to a transformer through its ONNX file."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import override

import numpy as np

from trimkit.adapters.protocols.channels import HeadCounts
from trimkit.adapters.protocols.provider import FloatModel
from trimkit.algorithms.layer import LinearLayer
from trimkit.algorithms.layer_patterns import match_excluded_layers
from trimkit.algorithms.pruning.channel_analysis import select_trial_channels
from trimkit.algorithms.pruning.channel_ranking import ChannelGroup, RemovedChannels
from trimkit.algorithms.pruning.channel_tracing import TracedGroup
from trimkit.algorithms.pruning.graph_cost import CostUnit
from trimkit.algorithms.quantization.graph import ModelGraph
from trimkit.data.dataset import Dataset
from trimkit.formats.comparison import verify_equivalence
from trimkit.options.jobs import PruneJobOptions
from trimkit.stages.convert import CONVERSION_TOLERANCE, write_float_file
from trimkit.stages.job import Job
from trimkit.stages.model_files import SIGNATURE_FILE, find_model_path, read_signature
from trimkit.stages.prune.file_pruner import FilePruner
from trimkit.stages.prune.file_samples import select_pruning_samples


class _ConvertingPruner(FilePruner):
    def __init__(
        self,
        job: Job[PruneJobOptions],
        model: FloatModel,
        unit: CostUnit,
        format_name: str,
        exclude: Sequence[str] = (),
        can_remove_blocks: bool = True,
    ) -> None:
        self._job, self._model = job, model
        with TemporaryDirectory(dir=job.scratch_directory) as name:
            write_float_file(job, model, format_name, directory := Path(name))
            signature, seed = read_signature(directory), job.options.seed
            samples = select_pruning_samples(Dataset.open(job.inputs["data"]), signature, seed)
            path = find_model_path(directory)
            super().__init__(path, signature, samples, unit, exclude, 1, can_remove_blocks, seed)


class FileModelPruner(_ConvertingPruner):
    """Prunes a model that is an ONNX or TFLite file."""

    def __init__(self, job: Job[PruneJobOptions], model: FloatModel, unit: CostUnit) -> None:
        super().__init__(job, model, unit, next(iter(job.adapter.formats)), job.options.stage.exclude)

    def prune_to_widths(self, widths: Sequence[int], should_refit: bool = True) -> FloatModel:
        directory = Path(mkdtemp(dir=self._job.scratch_directory))
        self._write_verified_file(
            *self.prune_graph(widths, should_refit), directory / f"model.{self._format}"
        )
        (directory / SIGNATURE_FILE).write_text(self._model.signature.model_dump_json(), encoding="utf-8")
        return self._job.adapter.provider.load_model(directory)


class TransformerPruner(_ConvertingPruner):
    """Prunes the model's ONNX file, whose graph shows the heads, and copies the weights back to the model."""

    def __init__(self, job: Job[PruneJobOptions], model: FloatModel, unit: CostUnit) -> None:
        kernels = job.adapter.kernels.get_kernels(model)
        self._excluded_modules = match_excluded_layers(kernels, job.options.stage.exclude)
        layers = job.adapter.layer_view.create_layer_view(model).layers
        self._names_by_digest = _index_by_digest({name: entry.layer for name, entry in layers.items()})
        self._position_counts = {name: entry.position_count for name, entry in layers.items()}
        super().__init__(job, model, unit, "onnx", can_remove_blocks=False)

    @cached_property
    def _module_names(self) -> dict[str, str]:
        """The model's name for each dense layer of the file. The exporter renames and may rescale them."""
        node_names = _index_by_digest(self._structure.graph.layers)
        return {node_names[key]: name for key, name in self._names_by_digest.items() if key in node_names}

    @override
    def _get_position_counts(self, unit: CostUnit) -> dict[str, int]:
        """The model's MACs include the positions that the graph skips after the class token is selected."""
        names = self._module_names.items() if unit == "macs" else ()
        return {node_name: self._position_counts[name] for node_name, name in names}

    @override
    def _list_candidates(self, excluded: frozenset[str]) -> list[TracedGroup]:
        names = self._module_names
        return [
            traced
            for traced in super()._list_candidates(excluded)
            if traced.group.outputs.keys() | traced.group.inputs.keys() <= names.keys()
            and self._excluded_modules.isdisjoint(names[name] for name in traced.group.outputs)
        ]

    @override
    def _verify_trial_removal(self, traced_groups: list[TracedGroup]) -> None:
        groups = [traced.group for traced in traced_groups]
        channels = select_trial_channels(groups)
        pruned = self._structure.remove_channels(traced_groups, channels, {})
        widths = [group.width - len(removed) for group, removed in zip(groups, channels, strict=True)]
        self._build_model(groups, widths, pruned, RemovedChannels.from_groups(groups, channels), {})

    def prune_to_widths(self, widths: Sequence[int], should_refit: bool = True) -> FloatModel:
        return self._build_model(self._groups, widths, *self.prune_graph(widths, should_refit))

    def _build_model(
        self,
        groups: Sequence[ChannelGroup],
        widths: Sequence[int],
        pruned: ModelGraph,
        removed: RemovedChannels,
        layers: Mapping[str, LinearLayer],
    ) -> FloatModel:
        names, originals = self._module_names, self._structure.graph.layers
        changed = {names[name]: x for name, x in pruned.layers.items() if x is not originals[name]}
        head_counts = {
            names[name]: HeadCounts(group.width, int(width))
            for group, width in zip(groups, widths, strict=True)
            for name in group.outputs
            if group.has_heads
        }
        model = self._job.adapter.attention.replace_layers(self._model, changed, head_counts)
        with TemporaryDirectory(dir=self._job.scratch_directory) as directory:
            file = self._write_verified_file(pruned, removed, layers, Path(directory, "model.onnx"))
        message = "the pruned model differs from its pruned file"
        verify_equivalence(model, file, self._samples.check_batch, CONVERSION_TOLERANCE, message)
        return model


def _index_by_digest(layers: Mapping[str, LinearLayer]) -> dict[bytes, str]:
    """Return the name of each dense layer whose weight is unique, by a digest of that weight."""
    digests = {
        name: hashlib.sha256(np.ascontiguousarray(layer.weight).data).digest()
        for name, layer in layers.items()
        if not layer.geometry.kernel
    }
    counts = Counter(digests.values())
    return {digest: name for name, digest in digests.items() if counts[digest] == 1}
