"""Records the paths that user code passes to libraries.

Native code (HDF5, Arrow, TensorFlow, OpenCV) opens files without an audit event, but the path has to reach it
through Python. `sys.monitoring` observes that: in user code itself, and in the path parameters of libraries.
"""

import contextlib
import inspect
import os
import re
import sys
import sysconfig
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path, PurePath
from types import CodeType
from typing import Any

_TOOL_ID = 4

_MAX_PATH_LENGTH = 4096
_PATH_PARAMETER = re.compile(r"path|file|name$|source|^ur[il]|dir|root|folder|store|database|query|sql", re.I)
_PATH_BUILDERS = (PurePath.__str__.__code__, PurePath.__fspath__.__code__, os.path.join.__code__)
_OWN_PREFIXES = ("<", sysconfig.get_path("stdlib"), f"{Path(__file__).parents[2]}{os.sep}")


@dataclass
class PathArguments:
    """Strings that may be paths, and the `sys.monitoring` callbacks that record them."""

    files: set[str] = field(default_factory=set)
    """Any of these that names a file may have been read."""
    directories: set[str] = field(default_factory=set)
    """Those that user code passed to a library. If one names a directory, all of it may have been read."""

    def on_start(self, code: CodeType, offset: int) -> Any:
        if _is_user_code(code.co_filename):
            events = sys.monitoring.events
            sys.monitoring.set_local_events(_TOOL_ID, code, events.CALL | events.PY_RETURN | events.PY_YIELD)
            self.files.update(text for constant in code.co_consts for text in list_strings(constant))
            return sys.monitoring.DISABLE
        parameters = _list_path_parameters(code)
        if not parameters:
            return sys.monitoring.DISABLE
        frame = sys._getframe(1)
        is_user_call = frame.f_back is not None and _is_user_code(frame.f_back.f_code.co_filename)
        for parameter in parameters:
            for text in list_strings(frame.f_locals.get(parameter)):
                if is_user_call and parameter != "name":
                    self.directories.add(text)
                self.files.add(text)
        return None

    def on_call(self, code: CodeType, offset: int, function: Any, first_argument: Any) -> None:
        if strings := list(list_strings(first_argument)):
            self.files.update(strings)
            package = (getattr(function, "__module__", None) or "builtins").partition(".")[0]
            # OpenCV's functions have no module, and read no directories.
            if package not in sys.stdlib_module_names:
                self.directories.update(strings)

    def on_return(self, code: CodeType, offset: int, value: Any) -> None:
        frame = sys._getframe(1)
        if code not in _PATH_BUILDERS:
            for local in list(frame.f_locals.values()):
                if issubclass(type(local), str | PurePath):
                    self.files.update(list_strings(local))
        elif frame.f_back and _is_user_code(frame.f_back.f_code.co_filename):
            self.files.update(list_strings(value))


def list_strings(value: Any) -> Iterator[str]:
    """Yield `value` if it is a string or a path, or else those in a list, tuple or dict of them."""
    items = value.values() if type(value) is dict else value if type(value) in (list, tuple) else (value,)
    for item in items:
        if not issubclass(type(item), str | PurePath):
            if type(value) is dict:
                continue
            return
        if len(text := os.fspath(item)) <= _MAX_PATH_LENGTH:
            yield text


@cache
def _is_library(file_name: str) -> bool:
    return "site-packages" in file_name or "dist-packages" in file_name


@cache
def _is_user_code(file_name: str) -> bool:
    return not _is_library(file_name) and not file_name.startswith(_OWN_PREFIXES)


@contextlib.contextmanager
def record_path_arguments() -> Iterator[PathArguments]:
    """Yield a record that is filled while the context is active, from every thread."""
    monitoring, events, recorded = sys.monitoring, sys.monitoring.events, PathArguments()

    callbacks: dict[int, Callable[..., Any]] = {
        events.PY_START: recorded.on_start,
        events.CALL: recorded.on_call,
        events.PY_RETURN: recorded.on_return,
        events.PY_YIELD: recorded.on_return,
    }
    monitoring.use_tool_id(_TOOL_ID, "trimkit")
    try:
        for event, callback in callbacks.items():
            monitoring.register_callback(_TOOL_ID, event, callback)
        for builder in _PATH_BUILDERS:
            monitoring.set_local_events(_TOOL_ID, builder, events.PY_RETURN)
        monitoring.restart_events()
        monitoring.set_events(_TOOL_ID, events.PY_START)
        yield recorded
    finally:
        monitoring.free_tool_id(_TOOL_ID)


def _list_path_parameters(code: CodeType) -> tuple[str, ...]:
    if not _is_library(code.co_filename):
        return ()
    count = code.co_argcount + code.co_kwonlyargcount + bool(code.co_flags & inspect.CO_VARARGS)
    return _filter_path_parameters(code.co_varnames[:count])


@cache
def _filter_path_parameters(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(filter(_PATH_PARAMETER.search, names))
