"""Validates a recipe document against the option models, and formats validation errors."""

import difflib
import hashlib
import itertools
import json
import math
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from trimkit.options.base import Options
from trimkit.options.stages import STAGE_OPTIONS, RecipeOptions, StageHeader
from trimkit.pipeline.recipe.document import KeyPath, RecipeDocument, suggest_closest_name

MAX_COMBINATIONS = 1000
MAX_SWEPT_STAGES = 20_000
MAX_SUBDIRECTORY_BYTES = 120
_HEADER_KEYS = ("stage", "name", "from")
_FILE_NAME = re.compile(r"\w([\w .,+=%@()-]{0,98}[\w%)])?")


@dataclass(frozen=True)
class RecipeStage:
    kind: str
    name: str
    sources: list[str] | None
    options: Options
    key_path: KeyPath


@dataclass(frozen=True)
class Recipe:
    document: RecipeDocument
    options: RecipeOptions
    stages: list[RecipeStage]
    params: dict[str, Any]
    """The matrix values of this combination."""

    @property
    def name(self) -> str:
        stem = re.sub(r"[^\w.-]+", "_", Path(self.document.origin).stem)[:100].strip(".-")
        return self.options.name or stem or "run"

    @cached_property
    def subdirectory(self) -> str:
        parts = (
            f"{key.removeprefix('stages.')}={value if isinstance(value, str) else json.dumps(value)}"
            for key, value in self.params.items()
        )
        name = re.sub(r"[^\w.,=+-]+", "_", ",".join(parts)).encode()
        if len(name) > MAX_SUBDIRECTORY_BYTES:
            name = name[: MAX_SUBDIRECTORY_BYTES - 13] + b"-" + hashlib.sha256(name).hexdigest()[:12].encode()
        return name.decode(errors="ignore")


def dump_options(options: BaseModel) -> dict[str, Any]:
    return options.model_dump(mode="json", exclude_unset=True)


def validate_section[Section: BaseModel](
    section_type: type[Section], values: Any, document: RecipeDocument, path: KeyPath = ()
) -> Section:
    try:
        context = {"directory": document.base_directory, "override_strings": document.override_strings}
        return section_type.model_validate(values, context=context)
    except ValidationError as error:
        problems = [(_get_key_path(values, problem), problem) for problem in error.errors()]
    # Prefer an unknown key, which often explains a missing one, and then the deepest union branch.
    key_path, problem = max(problems, key=lambda pair: (pair[1]["type"] == "extra_forbidden", len(pair[0])))
    message, actual = problem["msg"].removeprefix("Value error, "), problem["input"]
    if problem["type"] == "extra_forbidden":
        valid_names = [
            *_list_valid_keys(section_type, key_path[:-1]),
            *(_HEADER_KEYS if path[:1] == ("stages",) else ()),
        ]
        message = f"unknown key; {suggest_closest_name(key_path[-1], valid_names)}"
    elif problem["type"] == "literal_error":
        valid_names = re.findall(r"'([^']*)'", problem["ctx"]["expected"])
        message = f"{actual!r} is not valid; {suggest_closest_name(actual, valid_names)}"
    elif problem["type"] == "missing":
        message = "this key is required"
    elif problem["type"] == "model_type":
        message = f"needs keys and values, not {actual!r:.60}"
    elif problem["type"] != "value_error":
        message = f"{message.removeprefix('Input ')}, not {actual!r:.60}"
    raise document.create_error((*path, *key_path), message)


def _get_key_path(values: Any, problem: Any) -> KeyPath:
    """Keep the parts of pydantic's location that are keys of the document."""
    key_path = []
    for part in problem["loc"]:
        if (isinstance(values, dict) and part in values) or (
            isinstance(values, list) and isinstance(part, int)
        ):
            key_path.append(part)
            values = values[part]
    return (*key_path, problem["loc"][-1]) if problem["type"] == "missing" else tuple(key_path)


def _list_valid_keys(annotation: Any, key_path: KeyPath) -> list[str]:
    if not (isinstance(annotation, type) and issubclass(annotation, BaseModel)):
        return [key for inner in get_args(annotation) for key in _list_valid_keys(inner, key_path)]
    names = [part for part in key_path if isinstance(part, str)]
    if not names:
        return [info.alias or name for name, info in annotation.model_fields.items()]
    inner = annotation.model_fields.get(names[0])
    return _list_valid_keys(inner.annotation, tuple(names[1:])) if inner else []


def _validate_file_name(name: str, document: RecipeDocument, path: KeyPath) -> str:
    if not _FILE_NAME.fullmatch(name):
        raise document.create_error(
            path, f"{name!r:.60} cannot be a file name; use letters, digits, '-', '_' and '.'"
        )
    return name


def parse_recipe(document: RecipeDocument, params: dict[str, Any] | None = None) -> Recipe:
    options = validate_section(RecipeOptions, document.values, document)
    if options.name:
        _validate_file_name(options.name, document, ("name",))
    stages = []
    for index, entry in enumerate(options.stages):
        path = ("stages", index)
        misspelled = [] if "stage" in entry else difflib.get_close_matches("stage", entry, 1)
        header_values = {key: entry[key] for key in (*_HEADER_KEYS, *misspelled) if key in entry}
        header = validate_section(StageHeader, header_values, document, path)
        option_values = {key: value for key, value in entry.items() if key not in _HEADER_KEYS}
        name = _validate_file_name(header.name or header.stage, document, (*path, "name"))
        stage_options = validate_section(STAGE_OPTIONS[header.stage], option_values, document, path)
        stages.append(RecipeStage(header.stage, name, header.source, stage_options, path))
    return Recipe(document, options, stages, params or {})


def expand_matrix(recipe: Recipe) -> list[Recipe]:
    """Return a recipe for each combination of the matrix."""
    matrix, document = recipe.options.matrix, recipe.document
    if not matrix:
        return [recipe]
    if (count := math.prod(map(len, matrix.values()))) > MAX_COMBINATIONS:
        raise document.create_error(
            ("matrix",), f"{count:,} combinations are over the limit of {MAX_COMBINATIONS:,}"
        )
    if (stage_count := count * len(recipe.stages)) > MAX_SWEPT_STAGES:
        raise document.create_error(
            ("matrix",), f"{stage_count:,} stages in all are over the limit of {MAX_SWEPT_STAGES:,}"
        )
    if fixed_keys := [key for key in matrix if key.partition(".")[0] in ("name", "matrix")]:
        raise document.create_error(("matrix", fixed_keys[0]), "this key cannot vary")
    recipes: dict[str, Recipe] = {}
    for values in itertools.product(*matrix.values()):
        overridden, params = document, dict(zip(matrix, values, strict=True))
        for key, value in params.items():
            overridden = overridden.with_value(
                key, value, document.source_locations.get(("matrix", key), f"matrix.{key}")
            )
        combination = parse_recipe(overridden, params)
        if recipes.setdefault(combination.subdirectory.lower(), combination) is not combination:
            raise document.create_error(
                ("matrix",), f"two combinations would share the directory '{combination.subdirectory}'"
            )
    return list(recipes.values())


def dump_resolved_recipe(recipe: Recipe, combinations: list[Recipe]) -> dict[str, Any]:
    """Return the recipe's values with overrides applied and absolute paths, to run from any directory."""
    values = (
        {"name": None, "seed": recipe.options.seed} | dump_options(recipe.options) | {"name": recipe.name}
    )
    if recipe.options.matrix:
        values["matrix"] = {
            key: list(
                {
                    json.dumps(combination.params[key]): _resolve_matrix_value(combination, key)
                    for combination in combinations
                }.values()
            )
            for key in recipe.options.matrix
        }
    return values


def _resolve_matrix_value(recipe: Recipe, key: str) -> Any:
    """Return the matrix value of `key`, with any paths in it made absolute."""
    value, parts = recipe.params[key], key.split(".")
    if key == "metric":
        return recipe.options.metric
    if parts[0] not in ("data", "model") or len(parts) > 2 or value is None:
        return value
    section = dump_options(recipe.options).get(parts[0]) or {}
    return section.get(parts[1], value) if parts[1:] else section
