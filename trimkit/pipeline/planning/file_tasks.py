"""Plans the tasks that convert, quantize, export and evaluate each float model."""

from collections.abc import Callable

from trimkit.core.targets import MICRO_TARGETS, TargetName
from trimkit.options import jobs
from trimkit.options.base import Options
from trimkit.options.quantize import DEFAULT_SEARCH_MINUTES, QuantizeOptions
from trimkit.options.stages import ExportOptions
from trimkit.options.vela import VelaOptions
from trimkit.pipeline.environment import get_cpu_name
from trimkit.pipeline.gpus import list_gpu_ids
from trimkit.pipeline.planning.model_tasks import ModelTaskPlanner
from trimkit.pipeline.planning.task import Task
from trimkit.pipeline.planning.task_graph import PlannedArtifact, TaskGraph
from trimkit.pipeline.recipe import validation
from trimkit.pipeline.recipe.lineage import Lineage, RecipeModel
from trimkit.pipeline.recipe.schema import Recipe, RecipeStage, dump_options


def plan_tasks(recipes: list[Recipe], has_gpu: Callable[[], object] = list_gpu_ids) -> TaskGraph:
    graph = TaskGraph()
    for recipe in validation.resolve_devices(recipes, has_gpu):
        graph.lineages.append(lineage := Lineage(recipe))
        for framework in validation.select_frameworks(recipe):
            _FileTaskPlanner(graph, lineage, framework).plan_artifacts()
    return graph


class _FileTaskPlanner(ModelTaskPlanner):
    def _build_convert_options(self, format_name: str) -> jobs.ConvertJobOptions:
        is_tflite, lineage = format_name == "tflite", self.lineage
        has_full_integer = any(x.quantize and x.quantize.full_integer for x in lineage.models.values())
        return jobs.ConvertJobOptions(
            format=format_name,
            target=lineage.get_target(format_name),
            for_full_integer=is_tflite and has_full_integer,
        )

    def _plan_conversion(self, model: RecipeModel, format_name: str, source: Task | None = None) -> Task:
        inputs = {"model": source or self.plan_float_model(model), "data": self.example_data}
        options = self._build_convert_options(format_name)
        return self.add_task("convert:run", f"convert {model.name} to {format_name}", options, inputs)

    def _plan_gradient_methods(self, model: RecipeModel, options: jobs.QuantizeJobOptions) -> dict[str, Task]:
        """Return the tasks that learn quantization parameters (`model`) or synthesize `samples`, if any."""
        assert model.parent
        stage, parent = options.stage, self.plan_float_model(model.parent)
        prefers_reconstruction = stage.mode == "static" and stage.is_low_bit and stage.effort == "best"
        tasks: dict[str, Task] = {}
        if stage.mode == "qat":
            tasks["model"] = self.plan_float_model(model)
        elif prefers_reconstruction and self.framework.can_reconstruct:
            function = "quantize.gradient_methods:run_reconstruction"
            inputs = {"model": parent, "data": None if stage.data_free else self.data}
            tasks["model"] = self.add_task(function, f"reconstruct {model.name}", options, inputs)
        if stage.data_free:
            function, label = "quantize.gradient_methods:run_synthesis", f"synthesize for {model.name}"
            tasks["samples"] = tasks.get("model") or self.add_task(
                function, label, options, {"model": parent}
            )
        return tasks

    def _plan_quantization(self, model: RecipeModel, format_name: str, integer_io: bool) -> dict[str, Task]:
        stage = model.build_stage_options()
        assert model.parent and isinstance(stage, QuantizeOptions)
        options = jobs.QuantizeJobOptions(stage=stage, seed=self.recipe_options.seed)
        tasks = self._plan_gradient_methods(model, options)
        learned = tasks.get("model")
        tasks["float"] = self._plan_conversion(model if learned else model.parent, format_name, learned)
        if stage.quantizer == "framework":
            return tasks  # Its task also needs the export options.
        baseline = (model.baseline if stage.max_drop is not None else None) or model.parent
        inputs = {
            "float": tasks["float"],
            "learned": learned,
            "samples": tasks.get("samples"),
            "data": None if stage.data_free else self.data,
            "parent": self._plan_conversion(model.parent, format_name),
            "baseline": self._plan_conversion(baseline, format_name),
        }
        label = f"quantize {model.name} for {format_name}"
        has_metric = stage.max_drop is not None and self.recipe_options.metric
        add_task = self.add_metric_task if has_metric else self.add_task
        target = self.lineage.get_target(format_name)
        options = options.model_copy(update={"target": target, "integer_io": integer_io})
        return tasks | {"plan": add_task("quantize.stage:run", label, options, inputs, format_name)}

    def _plan_search(self, model: RecipeModel, export: jobs.ExportJobOptions) -> Task:
        """Return the task that prunes, quantizes and exports `model`, for `prune: true`."""
        stage, recipe = model.build_stage_options(), self.recipe_options
        assert model.parent and isinstance(stage, QuantizeOptions)
        baseline = model.baseline or model.parent
        options = jobs.SearchJobOptions(
            stage=stage,
            seed=recipe.seed,
            target=export.target,
            integer_io=export.integer_io,
            convert=self._build_convert_options(export.format),
            export=export,
            is_externally_trained=baseline.ancestry[-1].is_trained,
            has_gpu=recipe.device != "cpu" and self.framework.can_use_gpu,
        )
        inputs = {
            "model": self.plan_float_model(model.parent),
            "teacher": self.plan_float_model(baseline),
            "float": self._plan_conversion(model.parent, export.format),
            "baseline": self._plan_conversion(baseline, export.format),
            "data": self.data,
        }
        add_task = self.add_metric_task if recipe.metric else self.add_task
        return add_task(
            "search.stage:run",
            f"search {model.name} for {export.format}",
            options,
            inputs,
            is_local=True,
            timeout_seconds=60 * (stage.minutes or DEFAULT_SEARCH_MINUTES),
            has_run_timeout=len(self.lineage.models) == 2 and not recipe.matrix,
        )

    def _get_export_target(self, format_name: str, is_full_integer: bool) -> TargetName:
        """An NPU and a C array take only full-integer files. The recipe's other files are for LiteRT."""
        target = self.lineage.get_target(format_name)
        is_for_device = is_full_integer or self.recipe_options.target == "tflite_micro"
        return "cpu" if target in MICRO_TARGETS and not is_for_device else target

    def _plan_export(self, model: RecipeModel, format_name: str, io: str | None = None) -> dict[str, Task]:
        full_integer = integer_io = False
        if quantize := model.quantize:
            full_integer = quantize.full_integer
            io = io or ("integer" if full_integer and format_name == "tflite" else "float")
            integer_io = io == "integer" and quantize.mode in ("static", "qat") and format_name != "native"
        options = jobs.ExportJobOptions(
            format=format_name,
            integer_io=integer_io,
            full_integer=full_integer,
            target=self._get_export_target(format_name, full_integer),
        )
        if quantize and quantize.prune and format_name != "native":
            return dict.fromkeys(("search", "model", "plan", "export"), self._plan_search(model, options))
        if quantize:
            tasks = self._plan_quantization(model, format_name, integer_io)
        else:
            tasks = {
                "model": self.plan_float_model(model),
                "float": self._plan_conversion(model, format_name),
            }
        inputs = {"float": tasks["float"], "plan": tasks.get("plan")}
        if quantize and quantize.quantizer == "framework":
            tasks["plan"] = inputs["float"] = self._plan_framework_quantizer(model, tasks, options)
        label = f"export {model.name} as {format_name}"
        return tasks | {"export": self.add_task("export:run", label, options, inputs, format_name)}

    def _plan_framework_quantizer(
        self, model: RecipeModel, tasks: dict[str, Task], export: jobs.ExportJobOptions
    ) -> Task:
        """Return the task that writes the quantized file from the `float` and `samples` of `tasks`."""
        stage, seed = model.quantize, self.recipe_options.seed
        assert model.parent and stage
        target = self.lineage.get_target(export.format)
        options = jobs.QuantizeJobOptions(stage=stage, seed=seed, target=target, integer_io=export.integer_io)
        data = None if stage.data_free else self.data
        inputs = {**tasks, "model": self.plan_float_model(model.parent), "data": data}
        label = f"quantize {model.name} for {export.format}"
        return self.add_task("quantize.framework:run", label, options, inputs)

    def _plan_measurements(
        self, model: RecipeModel, format_name: str, export: Task | None = None
    ) -> dict[str, Task]:
        """Return a file's `export`, and its test `outputs` and `custom` metric if they are measured."""
        tasks = {"export": export or self._plan_export(model, format_name)["export"]}
        inputs, subject = dict(tasks), f"{model.name} as {format_name}"
        if self.data:
            tasks["outputs"] = self.add_task(
                "evaluate:run", f"evaluate {subject}", Options(), {**inputs, "data": self.data}, format_name
            )
        if self.recipe_options.metric:
            tasks["custom"] = self.add_metric_task(
                "evaluate:run_custom_metric",
                f"run the metric on {subject}",
                jobs.MetricJobOptions(),
                inputs,
                format_name,
            )
        return tasks

    def _plan_scoring(self, model: RecipeModel, format_name: str, export: Task) -> dict[str, Task]:
        measurements = {"own": self._plan_measurements(model, format_name, export)}
        if model.baseline:
            measurements["baseline"] = self._plan_measurements(model.baseline, format_name)
        if model.float_parent and model.float_parent is not model.baseline:
            measurements["parent"] = self._plan_measurements(model.float_parent, format_name)
        inputs = {
            f"{role}_{name}": task for role, tasks in measurements.items() for name, task in tasks.items()
        }
        label = f"score {model.name} as {format_name}"
        options = jobs.ScoreJobOptions(is_baseline=model.is_uncompressed)
        tasks = {
            "outputs": inputs.get("own_outputs"),
            "baseline": inputs.get("baseline_outputs"),
            "score": self.add_task(
                "evaluate:score_outputs", label, options, {**inputs, "data": self.data}, format_name
            ),
        }
        return {role: task for role, task in tasks.items() if task}

    def _plan_hub_directory(self, model: RecipeModel, export: Task) -> dict[str, Task]:
        """A quantized model's directory also holds the file of its float parent."""
        float_model = model.parent if model.quantize and model.parent else model
        inputs = {"model": self.plan_float_model(float_model), "export": export, "data": self.data}
        label = f"write {model.name} as huggingface"
        return {
            "hub_files": self.add_task("export:export_hub_files", label, Options(), inputs),
            "hub_float": self._plan_conversion(float_model, "onnx"),
        }

    def _plan_device_files(self, model: RecipeModel, export: Task, has_c_array: bool) -> dict[str, Task]:
        """Return the tasks that compile a full-integer TFLite file (`vela`) and write it as C (`micro`)."""
        tasks: dict[str, Task] = {}
        if self.recipe_options.target == "ethos_u":
            validation.check_vela_installed(self.lineage.recipe)
            vela = self.recipe_options.vela or VelaOptions.model_validate({})
            tasks["vela"] = self.add_task(
                "micro:compile_for_ethos_u",
                f"compile {model.name} with Vela",
                jobs.VelaJobOptions(vela=vela),
                {"export": export},
                "tflite",
                files=(vela.config_file,) if vela.config_file else (),
            )
        if has_c_array:
            options, label = jobs.CArrayJobOptions(model_name=model.name), f"write {model.name} as C"
            inputs = {**tasks, "export": export, "data": self.data}
            tasks["micro"] = self.add_task("export:export_c_array", label, options, inputs, "tflite")
        return tasks

    def _plan_artifact(self, stage: RecipeStage, model: RecipeModel, format_name: str) -> PlannedArtifact:
        assert isinstance(stage.options, ExportOptions)
        tasks = self._plan_export(model, format_name, stage.options.io)
        inputs, is_full_integer = {"export": tasks["export"]}, model.quantize and model.quantize.full_integer
        if self.data:
            tasks["data"] = self.data
        if self.tokenizer:
            tasks["tokenizer"] = self.tokenizer
        has_c_array = dump_options(stage.options).get("c_array", self.recipe_options.target in MICRO_TARGETS)
        if format_name == "tflite" and is_full_integer:
            tasks |= self._plan_device_files(model, tasks["export"], has_c_array)
        if format_name == "onnx" and "huggingface" in (stage.options.formats or ()):
            tasks |= self._plan_hub_directory(model, tasks["export"])
        if self.lineage.has_evaluate_stage:
            if self.data or self.recipe_options.metric:
                tasks |= self._plan_scoring(model, format_name, tasks["export"])
            label, cpu = f"time {model.name} as {format_name}", jobs.CacheKeyJobOptions(key=get_cpu_name())
            tasks["latency"] = self.add_task(
                "evaluate:measure_latency", label, cpu, inputs, format_name, is_local=True, is_exclusive=True
            )
        return PlannedArtifact(self.lineage, model, self.framework, format_name, tasks)

    def plan_artifacts(self) -> None:
        artifacts: dict[tuple[RecipeModel, str], PlannedArtifact] = {}
        for stage, models in self.lineage.exports:
            stage_artifacts = [
                self._plan_artifact(stage, model, name)
                for model in models
                for name in validation.select_export_formats(self.lineage, stage, model, self.framework)
            ]
            has_c_array = any("micro" in planned.tasks for planned in stage_artifacts)
            if dump_options(stage.options).get("c_array") and not has_c_array:
                raise self.lineage.create_error(
                    stage,
                    "c_array",
                    "this needs `tflite` in `formats`, and a `quantize` stage with `full_integer: true`",
                )
            for planned in stage_artifacts:
                existing = artifacts.setdefault((planned.model, planned.format), planned)
                if existing.tasks["export"] is not planned.tasks["export"]:
                    raise self.lineage.create_error(
                        stage, "io", f"an earlier stage writes {planned.path} with another `io`"
                    )
                existing.tasks.update(planned.tasks)
        validation.check_target_is_exported(self.lineage.recipe, {name for _, name in artifacts})
        self.graph.artifacts.extend(artifacts.values())
