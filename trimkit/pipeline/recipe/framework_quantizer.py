"""Selects the export format of a stage with `quantizer: framework`, and rejects what it cannot deliver."""

from trimkit.adapters import Framework
from trimkit.options.stages import ExportOptions
from trimkit.pipeline.recipe.lineage import Lineage, RecipeModel
from trimkit.pipeline.recipe.schema import RecipeStage


def select_quantizer_format(
    lineage: Lineage, stage: RecipeStage, model: RecipeModel, framework: Framework
) -> str:
    """Return the format in which the export `stage` writes `model`."""
    assert model.stage and model.quantize and isinstance(stage.options, ExportOptions)
    if not (format_name := framework.quantizer_format):
        message = f"`framework` needs the Keras or PyTorch model, not a file of {framework.name}"
        raise lineage.create_error(model.stage, "quantizer", message)
    limit = (
        f"for {framework.name}, `quantizer: framework` writes only a {framework.formats[format_name]} file"
    )
    target = lineage.recipe.options.target
    if target != "cpu" and lineage.get_target(format_name) != target:
        raise lineage.create_error(model.stage, "quantizer", f"{limit}, which `target: {target}` cannot use")
    for name in stage.options.formats or ():
        if name not in (format_name, "native"):
            raise lineage.create_error(
                stage,
                "formats",
                f"{limit}, so '{model.name}' cannot be {name}. "
                f"Export it with `{{stage: export, from: {model.name}, formats: [native]}}`.",
            )
    if model.quantize.full_integer and format_name == "native":
        raise lineage.create_error(
            model.stage, "full_integer", f"{limit}, which keeps some operators in float"
        )
    for ancestor in model.ancestry:
        if ancestor.stage and ancestor.options.get("target_bytes"):
            message = (
                f"this predicts the size of trimkit's file, but '{model.name}' has `quantizer: framework`"
            )
            raise lineage.create_error(ancestor.stage, "target_bytes", message)
    return format_name
