"""Imports user code, which a recipe references as `file.py:name` or `package.module:name`.

Either form may have a directory prefix, which becomes the import root.
"""

import ast
import contextlib
import importlib
import importlib.util
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from trimkit.core.errors import InputError, summarize_error


@dataclass(frozen=True)
class _SourceTree:
    """An import root of user modules. Only one is active at a time, because module names can collide."""

    root: Path
    sources: dict[str, bytes]
    preexisting_modules: frozenset[str]


_active_trees: list[_SourceTree] = []
_original_references: list[str] = []


def import_object(reference: str) -> Any:
    """Import the referenced object, with its import root added to `sys.path`."""
    sources, (location, _, name) = _read_sources(reference), reference.rpartition(":")
    for original in _original_references:
        with contextlib.suppress(OSError, InputError):  # The original was removed or is being edited.
            if sources and _read_sources(original) == sources and _is_same_module(original, reference):
                location = original.rpartition(":")[0]
    if root := _find_import_root(location):
        _activate_tree(root, sources)
    try:
        module = _import_module(Path(location))
    except Exception as error:
        raise InputError(
            f"cannot import {location}: {type(error).__name__}: {summarize_error(error)}"
        ) from error
    if not hasattr(module, name):
        raise InputError(f"{location} has no '{name}'")
    return getattr(module, name)


@contextlib.contextmanager
def prefer_original_source(original_reference: str | None) -> Iterator[None]:
    """Import `original_reference` instead of an identical copy, so that it finds adjacent data files."""
    search_path, _original_references[:] = list(sys.path), [original_reference] if original_reference else []
    try:
        yield
    finally:
        sys.path[:], _original_references[:] = search_path, []


def unload_modules() -> None:
    """Remove user modules from `sys.modules`, so that the next import executes them again."""
    while _active_trees:
        tree = _active_trees.pop()
        for name in sys.modules.keys() - tree.preexisting_modules:
            package = name.partition(".")[0]
            if package not in tree.preexisting_modules and _is_imported_from(tree.root, package):
                del sys.modules[name]
        if str(tree.root) in sys.path:
            sys.path.remove(str(tree.root))


def _is_imported_from(root: Path, package: str) -> bool:
    """Return whether the top-level `package` was imported from `root`, or is already unloaded."""
    if (module := sys.modules.get(package)) is None:
        return package not in sys.modules
    locations = [vars(module).get("__file__"), *vars(module).get("__path__", ())]
    return any(location and Path(location).parent == root for location in locations)


def _activate_tree(root: Path, sources: dict[str, bytes]) -> None:
    if not any((tree.root, tree.sources) == (root, sources) for tree in _active_trees):
        unload_modules()
        _active_trees.append(_SourceTree(root, sources, frozenset(sys.modules)))
        importlib.invalidate_caches()
    if str(root) not in sys.path:
        sys.path.insert(0, str(root))


def _import_module(location: Path) -> ModuleType:
    # Cached bytecode would hide an edit that keeps the file's size and modification time in seconds.
    previous_setting, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        return _import_file(location) if location.suffix == ".py" else importlib.import_module(location.name)
    finally:
        sys.dont_write_bytecode = previous_setting


def _import_file(path: Path) -> ModuleType:
    name = path.stem
    while name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return sys.modules[name]
        name += "_"  # Avoid a collision with a loaded module, such as the standard library's `code`.
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _is_same_module(first_reference: str, second_reference: str) -> bool:
    first, second = (
        Path(reference.rpartition(":")[0]).name for reference in (first_reference, second_reference)
    )
    return first == second


def _read_sources(reference: str) -> dict[str, bytes]:
    return {name: path.read_bytes() for name, path in find_source_files(reference).items()}


def _find_top_level_path(module: str) -> Path | None:
    """Return the path of the top-level package of `module`, without importing it."""
    package = module.partition(".")[0]
    spec = PathFinder.find_spec(package)
    if spec is None and package.isidentifier() and package not in sys.modules:
        spec = importlib.util.find_spec(package)  # An editable install uses a custom finder.
    location = spec and next(iter(spec.submodule_search_locations or [spec.origin or ""]))
    return Path(location) if location else None


def _is_installed(top_level: Path) -> bool:
    return top_level.parent.name in ("site-packages", "dist-packages")


def _find_import_root(location: str) -> Path | None:
    if location.endswith(".py") or Path(location).is_absolute():
        return Path(location).parent
    top_level = _find_top_level_path(location)
    return top_level.parent if top_level and not _is_installed(top_level) else None


def get_install_time(reference: str) -> int | None:
    """Return the modification time of a module in an installed package, or None for other code."""
    location = reference.rpartition(":")[0]
    top_level = None if _find_import_root(location) else _find_top_level_path(location)
    files = _find_module_files(top_level.parent, location) if top_level else ()
    return max((path.stat().st_mtime_ns for path in files), default=None)


def find_source_files(reference: str) -> dict[str, Path]:
    """Return the referenced file and its transitive local imports, by path relative to the import root."""
    location = reference.rpartition(":")[0]
    if (root := _find_import_root(location)) is None:
        return {}
    pending = (
        [Path(location)] if location.endswith(".py") else list(_find_module_files(root, Path(location).name))
    )
    files: dict[str, Path] = {}
    while pending:
        path = pending.pop()
        if (relative_path := path.relative_to(root).as_posix()) not in files:
            files[relative_path] = path
            for module in list_imported_modules(path, path.relative_to(root).parts[:-1]):
                pending.extend(_find_module_files(root, module))
    return dict(sorted(files.items()))


def list_imported_modules(path: Path, package: tuple[str, ...] = ()) -> Iterator[str]:
    """Yield every dotted name that a file may import, without running it."""
    try:
        tree = ast.parse(path.read_bytes())
    except SyntaxError as error:
        raise InputError(f"{path}:{error.lineno}: {error.msg}") from error
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parents = package[: len(package) + 1 - node.level] if node.level else ()
            yield from (".".join(filter(None, (*parents, node.module, alias.name))) for alias in node.names)


def _find_module_files(root: Path, module: str) -> Iterator[Path]:
    for part in module.split("."):
        root = root / part
        yield from (path for path in (root.with_name(f"{part}.py"), root / "__init__.py") if path.is_file())
