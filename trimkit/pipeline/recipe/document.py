"""A recipe's YAML: plain values, the source location of every key, and `--set` overrides."""

import copy
import datetime
import difflib
import io
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.nodes import Node, ScalarNode

from trimkit.core.errors import InputError, summarize_error

KeyPath = tuple[str | int, ...]
MAX_BYTES = 256_000
MAX_DEPTH = 24
MAX_VALUES = 100_000
"""Counted with aliases expanded."""


def suggest_closest_name(name: object, valid_names: Iterable[str]) -> str:
    """Return a hint that names the closest of `valid_names`, or else all of them."""
    names = list(valid_names)
    matches = difflib.get_close_matches(str(name).lower(), names, n=1, cutoff=0.5)
    return f"did you mean '{matches[0]}'?" if matches else f"choose from {', '.join(names)}"


@dataclass(frozen=True)
class RecipeDocument:
    values: dict[str, Any]
    origin: str
    base_directory: Path
    """The base of relative paths in `values`."""
    source_locations: dict[KeyPath, str] = field(default_factory=dict)
    override_strings: frozenset[str] = frozenset()
    """Strings from `--set`. As paths, they resolve against the working directory first."""

    @classmethod
    def from_file(cls, path: Path) -> Self:
        try:
            with path.open("rb") as file:
                content = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise InputError(f"cannot read the recipe {path}: {error.strerror}") from error
        if len(content) > MAX_BYTES:
            raise InputError(f"{path} is over the limit of {MAX_BYTES:,} bytes for a recipe")
        locations: dict[KeyPath, str] = {}
        values = _to_plain_values(_parse_yaml(content, str(path)), str(path), locations)
        if not isinstance(values, dict):
            raise InputError(f"{path} must hold keys such as `model:` and `stages:`; try `trimkit init`")
        return cls(values, str(path), path.resolve().parent, locations)

    @classmethod
    def from_values(cls, values: Mapping[str, Any], origin: str = "recipe") -> Self:
        return cls(_to_plain_values(values, origin, {}), origin, Path.cwd())

    def create_error(self, path: KeyPath, message: str) -> InputError:
        """Prefix `message` with the source location of `path`, or of its nearest located parent."""
        prefixes = (path[:end] for end in range(len(path), 0, -1))
        location = next(filter(None, map(self.source_locations.get, prefixes)), self.origin)
        key = ".".join(map(str, path))
        return InputError(f"{location}: {f'{key}: ' if key else ''}{message}")

    def with_settings(self, settings: Iterable[str] | Mapping[str, Any]) -> Self:
        """Apply overrides, given as `KEY=VALUE` strings or as a mapping."""
        document = self
        settings = [settings] if isinstance(settings, str) else settings
        pairs = settings.items() if isinstance(settings, Mapping) else map(_parse_setting, settings)
        for key, value in pairs:
            value = _to_plain_values(value, f"--set {key}", {})
            if isinstance(matrix := document.values.get("matrix"), dict) and key in matrix:
                document = document.with_value(f"matrix.{key}", None, "")  # It would override the setting.
            document = document.with_value(key, value, f"--set {key}")
            document = replace(
                document, override_strings=document.override_strings | set(_list_path_candidates(value))
            )
        return document

    def with_value(self, key: str, value: Any, location: str) -> Self:
        values = copy.deepcopy(self.values)
        container: Any = values
        path: list[str | int] = []
        parts = key.split(".", 1 if key.startswith("matrix.") else -1)  # Matrix keys contain dots.
        while parts:
            segment = (
                _pop_list_index(container, parts, location) if isinstance(container, list) else parts.pop(0)
            )
            if segment == "":
                raise InputError(f"{location}: a part of the key is empty")
            if not isinstance(container, dict | list):
                raise InputError(f"{location}: `{'.'.join(map(str, path))}` has no keys")
            path.append(segment)
            if parts:
                if isinstance(container, dict) and container.get(segment) is None:
                    if value is None:
                        return self
                    container[segment] = {}
                container = container[segment]
        if value is not None:
            container[segment] = value
        elif isinstance(segment, int) or segment in container:
            container.pop(segment)
        return replace(
            self,
            values=values,
            source_locations=_update_locations(self.source_locations, tuple(path), location, value is None),
        )


def _update_locations(
    locations: dict[KeyPath, str], path: KeyPath, location: str, is_removed: bool
) -> dict[KeyPath, str]:
    remaining = {key: line for key, line in locations.items() if key[: len(path)] != path}
    *parent, last = path
    if not (is_removed and isinstance(last, int)):
        return remaining | {path: location}

    def shift_index(key: KeyPath) -> KeyPath:
        index = key[len(parent)] if len(key) > len(parent) and list(key[: len(parent)]) == parent else None
        return (*parent, index - 1, *key[len(path) :]) if isinstance(index, int) and index > last else key

    return {shift_index(key): line for key, line in remaining.items()}


def _pop_list_index(items: list[Any], parts: list[str], location: str) -> int:
    """Pop an item's name (which may contain dots), stage kind or index from `parts`; return the index."""
    names = [str(item.get("name") or item.get("stage")) if isinstance(item, dict) else "" for item in items]
    kinds = [item.get("stage") if isinstance(item, dict) else None for item in items]
    for count in range(len(parts), 0, -1):
        if names.count(name := ".".join(parts[:count])) > 1:
            raise InputError(f"{location}: several stages are called '{name}'; give each a `name`")
        if name in names:
            del parts[:count]
            return names.index(name)
    if kinds.count(parts[0]) == 1:
        return kinds.index(parts.pop(0))
    if parts[0].isdecimal() and int(parts[0]) < len(items):
        return int(parts.pop(0))
    raise InputError(
        f"{location}: no item is named '{parts[0]}'; {suggest_closest_name(parts[0], filter(None, names))}"
    )


def _parse_setting(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"--set {text}: write it as KEY=VALUE")
    return key.strip(), _parse_yaml(value, f"--set {key}")


def _list_path_candidates(value: Any) -> Iterable[str]:
    if isinstance(value, dict | list):
        return (
            text
            for item in (value.values() if isinstance(value, dict) else value)
            for text in _list_path_candidates(item)
        )
    return [value, value.rpartition(":")[0]] if isinstance(value, str) else []


def _create_size_error(origin: str) -> InputError:
    return InputError(
        f"{origin} is over the limit of {MAX_VALUES:,} values or {MAX_DEPTH} levels, aliases expanded"
    )


def _check_size_limits(root: Node, origin: str) -> None:
    """Check the nodes before constructing values, because keys and error messages also expand aliases."""
    pending, count = [(root, 0)], 1
    while pending:
        node, depth = pending.pop()
        children = [] if isinstance(node, ScalarNode) else node.value
        count += len(children)
        if count > MAX_VALUES or depth > MAX_DEPTH:
            raise _create_size_error(origin)
        for child in children:
            pending += [(part, depth + 1) for part in (child if isinstance(child, tuple) else [child])]


def _parse_yaml(content: str | bytes, origin: str) -> Any:
    reader = YAML()
    reader.max_depth = MAX_DEPTH + 1
    try:
        if (root := reader.compose(content)) is None:
            return None
        _check_size_limits(root, origin)
        return reader.constructor.construct_document(root)
    except MaxDepthExceededError as error:
        raise _create_size_error(origin) from error
    except (YAMLError, ValueError, TypeError, KeyError, IndexError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or summarize_error(error)
        raise InputError(
            f"{origin}{f':{mark.line + 1}' if mark else ''}: not valid YAML: {problem:.200}"
        ) from error


def _to_plain_values(root: Any, origin: str, locations: dict[KeyPath, str]) -> Any:
    count = 0

    def convert_value(value: Any, path: KeyPath) -> Any:
        nonlocal count
        count += 1
        if count > MAX_VALUES or len(path) > MAX_DEPTH:
            raise _create_size_error(origin)
        if isinstance(value, Mapping | list | tuple):
            for key, position in (getattr(getattr(value, "lc", None), "data", None) or {}).items():
                locations[(*path, key)] = f"{origin}:{position[0] + 1}"
            if isinstance(value, Mapping):
                return {str(key): convert_value(item, (*path, str(key))) for key, item in value.items()}
            return [convert_value(item, (*path, index)) for index, item in enumerate(value)]
        if hasattr(value, "tolist"):  # NumPy's numbers and arrays, from the Python API
            return convert_value(value.tolist(), path)
        return None if value is None else _to_plain_scalar(value, path, locations.get(path, origin))

    return convert_value(root, ())


def _to_plain_scalar(value: Any, path: KeyPath, location: str) -> bool | int | float | str:
    if isinstance(value, Path | datetime.date):
        return str(value)
    for scalar_type in (bool, int, float, str):
        if isinstance(value, scalar_type):
            return bool(value) if type(value).__name__ == "ScalarBoolean" else scalar_type(value)
    raise InputError(f"{location}: `{'.'.join(map(str, path))}` must be plain YAML, with no tag")


def format_yaml(values: Mapping[str, Any]) -> str:
    writer, text = YAML(), io.StringIO()
    writer.width = 1000
    writer.dump(dict(values), text)
    return text.getvalue()
