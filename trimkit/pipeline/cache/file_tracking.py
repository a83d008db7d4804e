"""Tracks the files that user factories read, so that changing one invalidates the cache entry."""

# ruff: noqa: PTH100, PTH111, PTH113, PTH117, PTH118, PTH207 (pathlib would raise audit events, and errors on text that is no path)

import contextlib
import glob
import os
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from trimkit.pipeline.cache.path_arguments import list_strings, record_path_arguments

_SYSTEM_DIRECTORIES: tuple[str | Path, ...] = (
    sys.prefix,
    sys.base_prefix,
    "/proc",
    "/sys",
    "/dev",
    "/etc",
    Path(__file__).parents[2],
)
_QUOTED = re.compile(r"""['"]([^'"\n]+)['"]""")
_GLOB = re.compile(r"[^*\n]*(\w[^*\n]*\*[^*\n]*|\*[^*\n]*\.\w+)")
"""One wildcard, as native readers of shards expand it. A bare `*` is too common in other strings."""
_URI = re.compile(r"^(?:sqlite[+\w]*:///|file:(?://)?)([^?]+).*")


@dataclass
class _FileAccesses:
    read: set[str] = field(default_factory=set)
    written: set[str] = field(default_factory=set)
    journals: set[str] = field(default_factory=set)
    """SQLite's write-ahead logs, which are tracked even while they do not exist."""
    command_words: set[str] = field(default_factory=set)
    working_directories: set[str] = field(default_factory=lambda: {str(Path.cwd())})


_active_recordings: list[_FileAccesses] = []


def _record_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if not _active_recordings:
        return
    accesses = _active_recordings[-1]
    if event in ("subprocess.Popen", "os.system"):
        command = arguments[1 if event == "subprocess.Popen" else 0]
        for text in list_strings(os.fsdecode(command) if isinstance(command, bytes) else command):
            accesses.command_words.update((text, *text.split()))
    if event not in ("open", "os.listdir", "os.scandir", "os.chdir", "sqlite3.connect"):
        return
    if not isinstance(arguments[0], str | bytes | os.PathLike):
        return
    path = os.path.abspath(_URI.sub(r"\1", os.fsdecode(arguments[0])))
    if event == "os.chdir":
        accesses.working_directories.add(path)
    elif event == "open" and arguments[2] & (os.O_WRONLY | os.O_TRUNC):  # A memory map reads with O_RDWR.
        accesses.written.add(path)
    elif "importlib" not in sys._getframe(1).f_code.co_filename:  # Imported modules are added at the end.
        accesses.read.add(path)
        if event == "sqlite3.connect" and os.path.isfile(path):
            accesses.journals.add(f"{path}-wal")


@cache
def _install_audit_hook() -> None:
    sys.addaudithook(_record_audit_event)


@contextlib.contextmanager
def track_file_reads(
    arguments: dict[str, Any], known_paths: list[str], cache_root: Path
) -> Iterator[list[str]]:
    """Yield a list that receives, on exit, the user paths that were read, excluding `known_paths`."""
    _install_audit_hook()
    accesses, tracked_paths, preexisting_modules = _FileAccesses(), list[str](), set(sys.modules)
    _active_recordings.append(accesses)
    try:
        with record_path_arguments() as path_arguments:
            yield tracked_paths
    finally:
        _active_recordings.pop()
    strings = path_arguments.files | accesses.command_words
    strings.update(text for value in arguments.values() for text in list_strings(value))
    strings.update([quoted for text in strings for quoted in _QUOTED.findall(text)])  # A path inside SQL.
    passed_files = set(filter(os.path.isfile, _resolve_paths(strings, accesses.working_directories)))
    patterns = _resolve_paths(filter(_GLOB.fullmatch, strings), accesses.working_directories)
    matches = {match for pattern in patterns for match in glob.glob(pattern)}
    passed_files.update(filter(os.path.isfile, matches))
    listings = {str(path.with_name(f"*{path.suffix}")) for path in map(Path, matches) if path.suffix}
    read_paths = accesses.read | (passed_files - accesses.written)
    imported = (
        getattr(sys.modules[name], "__dict__", {}) for name in sys.modules.keys() - preexisting_modules
    )
    read_paths.update(file for module in imported if os.path.isabs(file := str(module.get("__file__"))))
    paths = [
        path for path in _filter_user_paths(read_paths.difference(known_paths), cache_root) if path.exists()
    ]
    for path in paths:
        if str(path) in sys.path:  # An import root also holds recipes and outputs, which change often.
            suffixes = {file.suffix for file in paths if file.parent == path and file.suffix}
            tracked_paths += [str(path / f"*{suffix}") for suffix in sorted(suffixes)]
        else:
            tracked_paths.append(str(path))
    tracked_paths += map(str, _filter_user_paths(accesses.journals | listings, cache_root))
    # A directory that holds the code, the recipe or the cache changes on every run.
    volatile_paths = [*map(Path, (*accesses.working_directories, *known_paths)), cache_root]
    directories = filter(
        os.path.isdir, _resolve_paths(path_arguments.directories, accesses.working_directories)
    )
    tracked_paths += [
        str(directory / "**")
        for directory in _filter_user_paths(directories, cache_root)
        if not any(path.is_relative_to(directory) for path in volatile_paths)
    ]


def _resolve_paths(strings: Iterable[str], working_directories: set[str]) -> set[str]:
    """Return every absolute path that one of `strings` may denote, as a path or as a file URI."""
    return {
        os.path.abspath(os.path.join(directory, os.path.expanduser(_URI.sub(r"\1", text))))
        for text in strings
        if text and "\0" not in text
        for directory in working_directories
    }


def _filter_user_paths(paths: Iterable[str], cache_root: Path) -> list[Path]:
    return [
        path
        for path in map(Path, sorted(paths))
        if "site-packages" not in path.parts
        and not any(map(path.is_relative_to, (*_SYSTEM_DIRECTORIES, cache_root)))
    ]
