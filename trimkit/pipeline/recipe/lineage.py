"""The graph of models that a recipe's stages produce, with their exports and requirements."""

from dataclasses import dataclass, field, replace
from typing import Any

from trimkit.core.targets import MICRO_TARGETS, TARGET_FORMATS, TargetName
from trimkit.options.quantize import QuantizeOptions
from trimkit.options.stages import EvaluateOptions, ExportOptions, Requirements
from trimkit.options.training import PruneOptions, TrainOptions
from trimkit.pipeline.recipe.document import suggest_closest_name
from trimkit.pipeline.recipe.schema import Recipe, RecipeStage, dump_options

SOURCE = "source"


@dataclass(eq=False)
class RecipeModel:
    name: str
    stage: RecipeStage | None = None
    parent: RecipeModel | None = None
    is_trained: bool = True
    options: dict[str, Any] = field(default_factory=dict)
    """The stage's options, including those inherited from the last `train` stage."""
    teacher: RecipeModel | None = None
    baseline: RecipeModel | None = None
    """The trained, uncompressed model that accuracy drops are measured against, if there is one."""

    @property
    def kind(self) -> str:
        return self.stage.kind if self.stage else SOURCE

    @property
    def quantize(self) -> QuantizeOptions | None:
        return self.stage.options if self.stage and isinstance(self.stage.options, QuantizeOptions) else None

    @property
    def uses_training(self) -> bool:
        return bool(self.stage) and (not self.quantize or self.quantize.mode == "qat")

    @property
    def updates_weights(self) -> bool:
        return self.uses_training and self.options.get("epochs") != 0

    @property
    def ancestry(self) -> list[RecipeModel]:
        """This model, then its parent, and so on back to the source."""
        models = [self]
        while parent := models[-1].parent:
            models.append(parent)
        return models

    @property
    def is_uncompressed(self) -> bool:
        return self.is_trained and all(model.kind in (SOURCE, "train") for model in self.ancestry)

    @property
    def is_pruned(self) -> bool:
        return any(model.kind == "prune" for model in self.ancestry)

    @property
    def float_parent(self) -> RecipeModel | None:
        return self.parent if self.parent and (self.parent.is_trained or self.quantize) else self.baseline

    def build_stage_options(self) -> TrainOptions:
        """Validate `options` without `teacher`, because model names must not affect cache keys."""
        assert self.stage and isinstance(self.stage.options, TrainOptions)
        values = {key: value for key, value in self.options.items() if key != "teacher"}
        return type(self.stage.options).model_validate(values)


class Lineage:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        kinds, source = {stage.kind for stage in recipe.stages}, recipe.options.model
        # A factory that no stage trains must have loaded its own weights.
        has_weights = source.is_trained or bool(source.factory and "train" not in kinds)
        self.models = {SOURCE: RecipeModel(SOURCE, is_trained=has_weights and not source.replaces_head)}
        self.exports: list[tuple[RecipeStage, list[RecipeModel]]] = []
        self.has_evaluate_stage = "evaluate" in kinds
        last_float, inherited_options = self.models[SOURCE], dict[str, Any]()
        for stage in map(self._apply_target_defaults, recipe.stages):
            if stage.kind == "export":
                self.exports.append((stage, self._select_exported_models(stage)))
            elif stage.kind == "evaluate" and stage.sources:
                raise self.create_error(
                    stage, "from", "`evaluate` scores every file; use `require.models` to select models"
                )
            elif stage.kind != "evaluate":
                model = self._add_model(stage, last_float, inherited_options)
                last_float = last_float if model.quantize else model
                inherited_options = model.options if stage.kind == "train" else inherited_options
        if not self.exports:
            default_export = RecipeStage(
                "export", "export", None, ExportOptions.model_validate({}), ("stages",)
            )
            default_export = self._apply_target_defaults(default_export)
            self.exports.append((default_export, self._select_exported_models(default_export)))
        elif (
            last_stage := [stage for stage in recipe.stages if stage.kind != "evaluate"][-1]
        ).kind != "export":
            raise self.create_error(
                last_stage, "stage", f"no `export` stage follows '{last_stage.name}', so it would never run"
            )
        trained_models = (model for model in self.models.values() if model.kind == "train")
        first_trained = next((model for model in trained_models if model.is_uncompressed), None)
        for model in self.models.values():
            model.baseline = next((other for other in model.ancestry[1:] if other.is_uncompressed), None)
            if not model.baseline and not model.is_uncompressed and model.is_pruned:
                model.baseline = first_trained
        self.requirements = [
            (stage.options.require, self._select_constrained_models(stage, stage.options.require))
            for stage in recipe.stages
            if isinstance(stage.options, EvaluateOptions) and stage.options.require
        ]

    @property
    def require(self) -> dict[str, Any]:
        """The `require` keys of all `evaluate` stages."""
        return {
            key: value for require, _ in self.requirements for key, value in dump_options(require).items()
        }

    def get_target(self, format_name: str) -> TargetName:
        """Return the runtime for the files of one format. A microcontroller target concerns only TFLite."""
        target = self.recipe.options.target
        if format_name != "tflite":
            return "portable" if (target, format_name) == ("portable", "onnx") else "cpu"
        has_c_array = any(dump_options(stage.options).get("c_array") for stage, _ in self.exports)
        return target if target in MICRO_TARGETS else "tflite_micro" if has_c_array else "cpu"

    def _apply_target_defaults(self, stage: RecipeStage) -> RecipeStage:
        target, values = self.recipe.options.target, dump_options(stage.options)
        defaults: dict[str, Any] = {}
        if isinstance(stage.options, ExportOptions) and target != "cpu":
            defaults["formats"] = [TARGET_FORMATS[target]]
        elif isinstance(stage.options, QuantizeOptions) and target in MICRO_TARGETS:
            defaults["full_integer"] = stage.options.mode in ("static", "qat") and not stage.options.exclude
        if not defaults:
            return stage
        return replace(stage, options=type(stage.options).model_validate(defaults | values))

    def create_error(self, stage: RecipeStage, key: str, message: str) -> Exception:
        return self.recipe.document.create_error((*stage.key_path, *key.split(".")), message)

    def _get_model(self, name: str, stage: RecipeStage, key: str) -> RecipeModel:
        if name not in self.models:
            raise self.create_error(
                stage, key, f"no earlier stage makes '{name}'; {suggest_closest_name(name, self.models)}"
            )
        return self.models[name]

    def _get_float_model(self, name: str, stage: RecipeStage, key: str) -> RecipeModel:
        if (model := self._get_model(name, stage, key)).quantize:
            raise self.create_error(stage, key, f"'{name}' is quantized; name a float model")
        return model

    def _add_model(
        self, stage: RecipeStage, last_float: RecipeModel, inherited_options: dict[str, Any]
    ) -> RecipeModel:
        if stage.name.lower() in map(str.lower, self.models):
            raise self.create_error(
                stage,
                "name",
                f"there is already a model called '{stage.name}'; give this stage another `name`",
            )
        if stage.sources and len(stage.sources) > 1:
            raise self.create_error(stage, "from", f"`{stage.kind}` takes exactly one input model")
        parent = self._get_float_model(stage.sources[0], stage, "from") if stage.sources else last_float
        model = self.models[stage.name] = RecipeModel(stage.name, stage, parent)
        model.options = (inherited_options if model.uses_training else {}) | dump_options(stage.options)
        model.is_trained = parent.is_trained or model.updates_weights
        if isinstance(stage.options, PruneOptions) or (model.quantize and model.uses_training):
            model.teacher = next((other for other in parent.ancestry if other.is_uncompressed), None)
        if teacher := model.options.get("teacher"):
            if teacher == stage.name:
                raise self.create_error(stage, "teacher", "a model cannot be its own teacher")
            model.teacher = None if teacher == "none" else self._get_float_model(teacher, stage, "teacher")
            if model.teacher and not model.teacher.is_trained:
                raise self.create_error(
                    stage, "teacher", f"'{teacher}' is untrained, so it cannot be a teacher"
                )
        return model

    def _select_exported_models(self, stage: RecipeStage) -> list[RecipeModel]:
        if stage.sources:
            return [self._get_model(name, stage, "from") for name in stage.sources]
        models = [model for model in self.models.values() if model.stage or model.is_trained]
        return models or [self.models[SOURCE]]

    def _select_constrained_models(self, stage: RecipeStage, require: Requirements) -> list[RecipeModel]:
        options = self.recipe.options
        if "custom" in require.min_metrics and not options.metric:
            raise self.create_error(stage, "require.min_metrics", "`custom` needs the top-level key `metric`")
        needs_data = {
            "min_accuracy": require.min_accuracy is not None,
            "min_auc": require.min_auc is not None,
            "max_drop": require.max_drop is not None and not options.metric,
            "min_metrics": require.min_metrics.keys() - {"custom"},
        }
        if options.data is None and (key := next(filter(needs_data.get, needs_data), None)):
            raise self.create_error(stage, f"require.{key}", "this needs labeled `data`")
        exported = list(dict.fromkeys(model for _, models in self.exports for model in models))
        if not require.models:
            ancestors = {ancestor for model in exported for ancestor in model.ancestry[1:]}
            return [model for model in exported if model not in ancestors]
        models = [self._get_model(name, stage, "require.models") for name in require.models]
        if missing := [model.name for model in models if model not in exported]:
            raise self.create_error(stage, "require.models", f"no `export` stage writes '{missing[0]}'")
        return models
