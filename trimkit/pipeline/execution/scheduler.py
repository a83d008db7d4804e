"""Runs uncached tasks in dependency order. A failure skips only the tasks that depend on it."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import replace
from heapq import heappop, heappush
from typing import Any

from filelock import Timeout

from trimkit.core.errors import StageError, TrimkitError
from trimkit.pipeline.cache.store import Cache, CacheEntry
from trimkit.pipeline.execution.local import TaskExecutor
from trimkit.pipeline.output.progress_display import ProgressDisplay, TaskProgress
from trimkit.pipeline.planning.task import Task


def _list_file_worker_modules(tasks: Sequence[Task]) -> list[str]:
    """Return the stage modules that the file worker needs for `tasks`."""
    stages = (task.function.partition(":")[0] for task in tasks if task.worker_framework is None)
    return [f"trimkit.stages.{stage}" for stage in dict.fromkeys(stages)]


class _ReadyQueue:
    """The tasks whose inputs are complete, in their original order."""

    def __init__(self, tasks: list[Task], completed: set[Task]) -> None:
        self._tasks = tasks
        self._missing_inputs = [set(task.inputs.values()) - completed for task in tasks]
        self._dependents = defaultdict[Task, list[int]](list)
        for index, sources in enumerate(self._missing_inputs):
            for source in sources:
                self._dependents[source].append(index)
        self._heap = [index for index, sources in enumerate(self._missing_inputs) if not sources]

    def __bool__(self) -> bool:
        return bool(self._heap)

    def peek(self) -> Task:
        return self._tasks[self._heap[0]]

    def pop(self) -> Task:
        return self._tasks[heappop(self._heap)]

    def mark_completed(self, task: Task) -> None:
        for index in self._dependents[task]:
            self._missing_inputs[index].remove(task)
            if not self._missing_inputs[index]:
                heappush(self._heap, index)


class Scheduler:
    def __init__(
        self, cache: Cache, create_executor: Callable[[], TaskExecutor], display: ProgressDisplay, force: bool
    ) -> None:
        self.cache, self.display, self.force = cache, display, force
        self.completed: dict[Task, CacheEntry] = {}
        self.failed: dict[Task, TrimkitError] = {}
        self._create_executor, self._stopping = create_executor, threading.Event()
        self._executor: TaskExecutor | None = None
        self._start_time = time.monotonic()
        self._timed_tasks: list[Task] = []

    def run_tasks(self, tasks: Sequence[Task], preload_modules: Sequence[str] = ()) -> None:
        """`preload_modules` are imported in advance for the tasks of a later call."""
        self.completed |= {} if self.force else self.cache.find_entries(tasks)
        pending = [task for task in tasks if task not in self.completed]
        self.display.add_cached_tasks(len(tasks) - len(pending))
        if not pending:
            return
        self._timed_tasks = [task for task in pending if task.has_run_timeout]
        executor = self._executor = self._executor or self._create_executor()
        concurrent = [task for task in pending if not task.is_exclusive]
        for framework in dict.fromkeys(task.worker_framework for task in concurrent):
            executor.prepare(framework)
        self._run_in_dependency_order(
            concurrent, executor, executor.slot_count, [*_list_file_worker_modules(pending), *preload_modules]
        )
        self._run_in_dependency_order([task for task in pending if task.is_exclusive], executor, 1, [])

    def close(self) -> None:
        self._stopping.set()
        if self._executor:
            self._executor.close()
            self._executor = None

    def _run_in_dependency_order(
        self, tasks: list[Task], executor: TaskExecutor, slot_count: int, preload_modules: list[str]
    ) -> None:
        """The file worker imports `preload_modules` while the first framework task runs."""
        ready = _ReadyQueue(tasks, set(self.completed))
        remaining_counts = Counter(task.worker_framework for task in tasks)
        running: dict[Future[CacheEntry], Task] = {}
        with ThreadPoolExecutor(slot_count) as pool:
            try:
                while ready or running:
                    while ready and len(running) < slot_count:
                        if running and any(x.timeout_seconds for x in (ready.peek(), *running.values())):
                            break
                        task = ready.pop()
                        if task.worker_framework and preload_modules:
                            executor.prepare(None, preload_modules)
                            preload_modules = []
                        running[pool.submit(self._get_or_create_entry, task, executor)] = task
                    for future in wait(running, return_when=FIRST_COMPLETED).done:
                        task = running.pop(future)
                        remaining_counts[task.worker_framework] -= 1
                        try:
                            self.completed[task] = future.result()
                        except TrimkitError as error:
                            self.failed[task] = error
                        else:
                            ready.mark_completed(task)
                    executor.release(+remaining_counts)
            except BaseException:
                self.close()  # Unblocks the pool's threads, which wait on the workers.
                raise

    def _get_or_create_entry(self, task: Task, executor: TaskExecutor) -> CacheEntry:
        inputs = {name: self.completed[source] for name, source in task.inputs.items()}
        key = self.cache.compute_key(task, inputs)
        lock = self.cache.create_lock(key)
        with self.display.track_task(task.label) as bar:
            while not self._stopping.is_set():
                try:
                    with lock.acquire(timeout=0.2):
                        cached_entry = None if self.force else self.cache.find_entry(key, task)
                        bar.is_cached = cached_entry is not None
                        return cached_entry or self._execute_task(task, key, inputs, executor, bar)
                except Timeout:
                    bar.update_progress(0, 1, "waiting for another run")
            raise StageError("the run was stopped")

    def _execute_task(
        self, task: Task, key: str, inputs: dict[str, CacheEntry], executor: TaskExecutor, bar: TaskProgress
    ) -> CacheEntry:
        notes: list[str] = []

        def handle_event(event: dict[str, Any]) -> None:
            if event["event"] == "note":
                notes.append(event["text"])
            else:
                bar.update_progress(event["done"], event["total"], event["text"])

        with self.cache.open_attempt(key, clear_scratch=self.force) as (output, scratch):
            reads = executor.run(self._add_timeout_option(task), inputs, output, scratch, handle_event)
            return self.cache.commit_entry(key, task, output, notes, reads)

    def _add_timeout_option(self, task: Task) -> Task:
        if (seconds := task.timeout_seconds) is None:
            return task
        if task.has_run_timeout:
            remaining_count = sum(x not in self.completed and x not in self.failed for x in self._timed_tasks)
            seconds = max(seconds - (time.monotonic() - self._start_time), 0) / remaining_count
        return replace(task, options=task.options | {"timeout_seconds": seconds})
