"""This process's core count, and thread-based maps for functions that release the GIL."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from trimkit.core.deadline import check_deadline


def get_core_count() -> int:
    return int(os.environ.get("TRIMKIT_THREADS", 0)) or os.process_cpu_count() or 1


def parallel_map[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Map in order, with a bounded result buffer. Calls must not be nested."""

    def call_function(item: Item) -> Result:
        check_deadline()
        return function(item)

    return _get_thread_pool().map(call_function, items, buffersize=4 * get_core_count())


def prefetch_map[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Map in order, computing each result while the caller consumes the previous one."""
    with ThreadPoolExecutor(1) as pool:
        yield from pool.map(function, items, buffersize=1)


@cache
def _get_thread_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(get_core_count())
