"""The base class and path types of all recipe sections."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationInfo


class Options(BaseModel):
    """Rejects unknown keys and values of the wrong type."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False, defer_build=True)


def resolve_existing_path(path: str, info: ValidationInfo) -> str:
    """Resolve `path` relative to the recipe's directory. Without a context, it is already resolved."""
    if not info.context:
        return path
    resolved = (info.context["directory"] / Path(path).expanduser()).resolve()
    if path in info.context.get("override_strings", ()) and Path(path).expanduser().exists():
        resolved = Path(path).expanduser().resolve()
    if not resolved.exists():
        raise ValueError(f"no such file or directory: {resolved}")
    return str(resolved)


def resolve_code_reference(reference: str, info: ValidationInfo) -> str:
    location, _, name = reference.rpartition(":")
    if not location or not name:
        raise ValueError("expected file.py:name or package.module:name")
    if location.endswith(".py"):
        return f"{resolve_existing_path(location, info)}:{name}"
    if not all(part.isidentifier() for part in Path(location).name.split(".")):
        raise ValueError(f"'{location}' is neither a .py file nor a module name")
    if info.context:  # Prefix a module in the recipe's directory with it, so that a saved recipe finds it.
        local_path = info.context["directory"] / location
        module = local_path.parent.joinpath(*local_path.name.split("."))
        if module.with_suffix(".py").is_file() or (module / "__init__.py").is_file():
            return f"{local_path}:{name}"
    return reference


UserPath = Annotated[str, AfterValidator(resolve_existing_path)]
CodeReference = Annotated[str, AfterValidator(resolve_code_reference)]


type ColumnArgument = str | int | Sequence[str | int] | None
"""One or more table columns, each by name or by 0-based index."""


def parse_columns(argument: ColumnArgument) -> list[str | int]:
    return [
        int(column) if isinstance(column, str) and column.removeprefix("-").isdecimal() else column
        for column in ([argument] if isinstance(argument, str | int) else argument or ())
    ]
