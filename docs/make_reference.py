"""Prints docs/reference.md from the recipe's schema: python docs/make_reference.py > docs/reference.md"""

import json

from trimkit.options.data import Augmentation, DataOptions, SplitOptions, Step
from trimkit.options.model import ModelOptions
from trimkit.options.stages import STAGE_OPTIONS, RecipeOptions, Requirements, StageHeader
from trimkit.options.training import PlateauSchedule, StepSchedule, TrainOptions

SECTIONS = {
    "Top level": RecipeOptions,
    "data": DataOptions,
    "data.split": SplitOptions,
    "data.preprocess": Step,
    "data.augment": Augmentation,
    "model": ModelOptions,
    "Every stage": StageHeader,
    "train": TrainOptions,
    "train.schedule.step": StepSchedule,
    "train.schedule.plateau": PlateauSchedule,
    **STAGE_OPTIONS,
    "evaluate.require": Requirements,
}
_TYPES = {"string": "text", "integer": "whole number", "boolean": "true or false", "array": "list", "object": "mapping"}


def values(schema: dict) -> str:
    if "anyOf" in schema:
        return ", ".join(dict.fromkeys(values(option) for option in schema["anyOf"] if option.get("type") != "null"))
    if "enum" in schema:
        return ", ".join(f"`{value}`" for value in schema["enum"])
    return "no value" if "const" in schema else _TYPES.get(kind := schema.get("type", "object"), kind)


def reference() -> str:
    lines = ["# Recipe reference", "", "Generated from the schema by `docs/make_reference.py`. [Recipes](recipes.md) explains how the parts fit."]
    for title, section in SECTIONS.items():
        inherited = TrainOptions.model_fields if TrainOptions in section.__bases__ else {}
        lines += ["", f"## {title}", "", *(["It also takes the keys of [train](#train).", ""] if inherited else [])]
        lines += ["| Key | Values | Default | Meaning |", "|---|---|---|---|"]
        schema = section.model_json_schema()
        for key, field in schema["properties"].items():
            default = field.get("default")
            shown = "" if default in (None, [], {}) else f"`{default if isinstance(default, str) else json.dumps(default)}`"
            if key not in inherited:
                required = key in schema.get("required", ())
                lines.append(f"| `{key}` | {values(field)} | {'required' if required else shown} | {field['description']} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(reference(), end="")
