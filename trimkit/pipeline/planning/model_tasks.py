"""Plans the tasks that prepare the data and the float models, for one recipe and one framework."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

from trimkit.adapters import Framework
from trimkit.core import user_code
from trimkit.core.manifest import find_tokenizer_path
from trimkit.options import jobs
from trimkit.options.base import Options
from trimkit.options.quantize import QuantizeOptions
from trimkit.options.training import PruneOptions
from trimkit.pipeline.planning.task import Task
from trimkit.pipeline.planning.task_graph import TaskGraph
from trimkit.pipeline.recipe import validation
from trimkit.pipeline.recipe.lineage import SOURCE, Lineage, RecipeModel
from trimkit.pipeline.recipe.schema import dump_options

_GRADIENT_MODULES = ("train.stage", "prune.stage", "quantize.gradient_methods", "search.stage")
"""The stage modules whose tasks run on the recipe's `device`."""


def _list_source_paths(reference: str | None) -> list[str]:
    return [str(path) for path in user_code.find_source_files(reference).values()] if reference else []


def _get_install_time(reference: str | None) -> int | None:
    return user_code.get_install_time(reference) if reference else None


class ModelTaskPlanner:
    def __init__(self, graph: TaskGraph, lineage: Lineage, framework: Framework) -> None:
        self.graph, self.lineage, self.framework = graph, lineage, framework
        self.recipe_options, self._source = lineage.recipe.options, lineage.models[SOURCE]
        derived_models = [model for model in lineage.models.values() if model.stage]
        for model in derived_models:
            validation.check_stage(lineage, model, framework)
        validation.check_head_is_trained(lineage)
        self._has_train_stage = any(model.kind == "train" for model in derived_models)
        self._float_tasks: dict[RecipeModel, Task] = {}
        self.tokenizer = self._plan_tokenizer()
        """The task that stores the source model's tokenizer, if it may have one."""
        self.data = self._prepared_data = self._plan_data()
        source, quantize_stages = self.recipe_options.model, [model.quantize for model in derived_models]
        is_data_free = quantize_stages and all(stage and stage.data_free for stage in quantize_stages)
        has_input_shape = source.input_shape or source.file or source.pretrained
        self.example_data = None if is_data_free and has_input_shape else self.data
        """For shape inference and conversion checks. A data-free recipe uses its data only to evaluate."""
        if self.data and self._source.is_trained and (self.example_data or lineage.has_evaluate_stage):
            self.data = self._plan_label_check(self.data)
            self.example_data = self.example_data and self.data

    def add_task(
        self,
        function: str,
        label: str,
        options: Options,
        inputs: Mapping[str, Task | None],
        format_name: str = "native",
        **task_fields: Any,
    ) -> Task:
        """Add a task, which needs the framework only if `format_name` is `native`."""
        present_inputs = {name: task for name, task in inputs.items() if task}
        subdirectory = self.lineage.recipe.subdirectory
        label = " ".join(word for word, _ in groupby(label.split(" ")))  # "train train" -> "train"
        label = f"{label} ({', '.join(filter(None, (self.framework.name, subdirectory)))})"
        if format_name == "native":
            task_fields.update(
                framework=self.framework.name, original_factory=self.recipe_options.model.factory
            )
        if function.partition(":")[0] in _GRADIENT_MODULES and self.framework.can_use_gpu:
            task_fields.update(device=self.recipe_options.device)
        return self.graph.add_task(
            Task(function, label, dump_options(options), present_inputs, **task_fields)
        )

    def add_metric_task(
        self,
        function: str,
        label: str,
        options: jobs.MetricJobOptions,
        inputs: Mapping[str, Task | None],
        format_name: str = "native",
        **task_fields: Any,
    ) -> Task:
        """Add a task that calls the recipe's `metric`, whose code and files then belong to its cache key."""
        metric = self.recipe_options.metric
        options = options.model_copy(
            update={"metric": metric, "metric_install_time": _get_install_time(metric)}
        )
        files = tuple(_list_source_paths(metric))
        task_fields.update(files=files, is_local=True)
        return self.add_task(function, label, options, inputs, format_name, **task_fields)

    def _plan_preprocessing(self, pretrained: str) -> Task:
        data, model = self.recipe_options.data, self.recipe_options.model
        exports = (stage.options for stage, _ in self.lineage.exports)
        exports_tflite = any("tflite" in (getattr(export, "formats", None) or ()) for export in exports)
        function = "data:write_pretrained_steps"
        options = jobs.PretrainedStepsJobOptions(pretrained=pretrained, is_size_fixed=exports_tflite)
        if model.is_huggingface:
            function = "data:write_hub_preprocessing"
            has_images = bool(data and data.source == "images" and data.preprocess is None)
            options = jobs.HubPreprocessingJobOptions(
                pretrained=pretrained, class_count=model.num_classes, has_images=has_images
            )
        files = model.hub_directories
        return self.add_task(function, "look up preprocessing", options, {}, files=files, is_local=True)

    def _plan_tokenizer(self) -> Task | None:
        model = self.recipe_options.model
        if model.pretrained and model.is_huggingface:
            return self._plan_preprocessing(model.pretrained)
        if not (model.file and (path := find_tokenizer_path(Path(model.file))) and path.is_file()):
            return None
        options = dump_options(jobs.TokenizerJobOptions(model_path=model.file))
        files = (model.file, f"{model.file}.json", str(path))
        return self.graph.add_task(
            Task("data:copy_tokenizer", "read the tokenizer", options, files=files, is_local=True)
        )

    def _plan_data(self) -> Task | None:
        data, model = self.recipe_options.data, self.recipe_options.model
        if model.pretrained:
            hub, key_path = model.pretrained.partition(":")[0], ("model", "pretrained")
            validation.check_extra_installed(self.framework, hub, self.lineage.recipe, key_path)
        if data is None:
            return None
        inputs = {"tokenizer": self.tokenizer} if self.tokenizer else {}
        if model.pretrained and data.source == "images" and data.preprocess is None:
            inputs["steps"] = self._plan_preprocessing(model.pretrained)
        files, manifest_model_path = (*data.list_user_paths(), *_list_source_paths(data.factory)), None
        if model.file and Path(f"{model.file}.json").is_file():
            files, manifest_model_path = (*files, model.file, f"{model.file}.json"), model.file
        output_model_path = None
        is_runtime_file = Path(model.file or "").suffix.lower() in (".onnx", ".tflite")
        if model.file and is_runtime_file and data.label is not None and not manifest_model_path:
            files, output_model_path = (*files, model.file), model.file
        options = jobs.DataJobOptions(
            data=data,
            task=self.recipe_options.task,
            default_steps=["standardize"] if model.architecture and not model.is_trained else [],
            is_externally_trained=self._source.is_trained and not self._has_train_stage,
            replaces_head=model.replaces_head,
            output_model_path=output_model_path,
            manifest_model_path=manifest_model_path,
            install_time=_get_install_time(data.factory),
        )
        task = Task("data:run", "prepare data", dump_options(options), inputs, files=files, is_local=True)
        is_isolated = data.source == "python" or data.name in ("mnist", "fashion_mnist", "cifar10")
        return self.graph.add_task(replace(task, is_isolated=is_isolated))

    def _plan_label_check(self, data: Task) -> Task:
        """Return the task that yields `data` with its labels aligned to the source model's outputs."""
        options = jobs.LabelsJobOptions(
            should_check_predictions=not self._has_train_stage,
            is_fine_tuned=any(model.updates_weights for model in self.lineage.models.values()),
        )
        inputs = {"model": self.plan_float_model(self._source), "data": data}
        return self.add_task("labels:run", "check labels", options, inputs, files=data.files, is_local=True)

    def plan_float_model(self, model: RecipeModel) -> Task:
        if model not in self._float_tasks:
            self._float_tasks[model] = self._plan_training(model) if model.stage else self._plan_source()
        return self._float_tasks[model]

    def _plan_source(self) -> Task:
        source, inputs = self.recipe_options.model, {"data": self.example_data}
        # The shape of the samples determines the input layout of an ONNX file.
        is_onnx_file = Path(source.file or "").suffix.lower() == ".onnx"
        if not self.example_data and (is_onnx_file or not (self.recipe_options.task or source.pretrained)):
            inputs["targets"] = self._prepared_data
        files = (
            *filter(None, (source.file, source.weights, *source.hub_directories)),
            *_list_source_paths(source.factory),
        )
        options = jobs.SourceJobOptions(
            model=source,
            seed=0 if source.file else self.recipe_options.seed,
            is_trained=self._source.is_trained,
            install_time=_get_install_time(source.factory),
            task=self.recipe_options.task,
        )
        return self.add_task("source:run", "load source", options, inputs, files=files, is_local=True)

    def _plan_training(self, model: RecipeModel) -> Task:
        assert model.parent
        # A pretrained backbone under a new head is fine-tuned, not trained from scratch.
        is_trained = model.parent.is_trained or self.recipe_options.model.replaces_head
        inputs = {"model": self.plan_float_model(model.parent), "data": self.data}
        if model.teacher:
            inputs["teacher"] = self.plan_float_model(model.teacher)
        stage, seed = model.build_stage_options(), self.recipe_options.seed
        options = jobs.TrainJobOptions(stage=stage, seed=seed, is_trained=is_trained)
        if isinstance(stage, QuantizeOptions):
            target = self.lineage.get_target("onnx" if self.recipe_options.target == "portable" else "tflite")
            options = jobs.QuantizeJobOptions(stage=stage, seed=seed, is_trained=is_trained, target=target)
            return self.add_task("quantize.gradient_methods:run_qat", f"train {model.name}", options, inputs)
        if isinstance(stage, PruneOptions):
            if stage.max_drop is not None and model.baseline:
                inputs["baseline"] = self.plan_float_model(model.baseline)
            export = self._describe_final_export(model) if stage.target_bytes else None
            options = jobs.PruneJobOptions(stage=stage, seed=seed, is_trained=is_trained, final_export=export)
            if stage.max_drop is not None and self.recipe_options.metric:
                return self.add_metric_task("prune.stage:run", f"prune {model.name}", options, inputs)
        return self.add_task(f"{model.kind}.stage:run", f"{model.kind} {model.name}", options, inputs)

    def _describe_final_export(self, model: RecipeModel) -> jobs.FinalExport:
        descendants = [other for other in self.lineage.models.values() if model in other.ancestry]
        final = next((other for other in descendants if other.quantize), model)
        formats = [
            name
            for stage, models in self.lineage.exports
            if final in models
            for name in validation.select_export_formats(self.lineage, stage, final, self.framework)
        ]
        quantize = QuantizeOptions.model_validate(final.options) if final.quantize else None
        return jobs.FinalExport(formats=formats or list(self.framework.formats)[:1], quantize=quantize)
