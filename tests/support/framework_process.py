"""Runs test code in one persistent process per framework: TensorFlow and PyTorch can crash in one process."""

import functools
import multiprocessing
import runpy
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

_pools = {}
_load_namespace = functools.cache(runpy.run_path)


def _call_by_name(path, name, arguments, keywords):
    function = _load_namespace(path)[name]
    return getattr(function, "__wrapped__", function)(*arguments, **keywords)


def call_in_framework_process(framework, function, /, *arguments, **keywords):
    """Call a test file's module-level `function`, and return its result or raise its exception."""
    if framework not in _pools:
        _pools[framework] = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    path = function.__code__.co_filename
    try:
        return _pools[framework].submit(_call_by_name, path, function.__name__, arguments, keywords).result()
    except BrokenProcessPool:
        del _pools[framework]
        raise


def run_in_framework_process(framework=None):
    """Decorate a test to run in the process of `framework`, by default the test's parameter of that name."""

    def decorate(test):
        @functools.wraps(test)
        def wrapper(**keywords):
            call_in_framework_process(framework or keywords["framework"], test, **keywords)

        return wrapper

    return decorate
