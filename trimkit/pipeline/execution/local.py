"""Starts and reuses local worker processes, and reports their crashes as errors."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

from trimkit.adapters import get_frameworks
from trimkit.core.errors import InputError, StageError, TrimkitError
from trimkit.core.parallel import get_core_count
from trimkit.core.progress import EventListener
from trimkit.pipeline.cache.store import CacheEntry
from trimkit.pipeline.gpus import NO_GPU, list_gpu_ids
from trimkit.pipeline.planning.task import Task

MIN_FREE_BYTES = 100_000
SPIN_WAIT_ENVIRONMENT = {"GOMP_SPINCOUNT": "2000", "KMP_BLOCKTIME": "0"}
"""Limits on busy-waiting for GNU OpenMP (iterations) and for LLVM and Intel OpenMP (milliseconds).

By default a thread spins for milliseconds at each barrier. On a busy machine it then occupies the core that
the thread it waits for needs. 2,000 iterations take tens of microseconds, about the cost of a wake-up.
"""


def get_log_stem(framework: str | None) -> str:
    return framework or "files"


def _create_disk_full_error(cache_directory: Path, log_directory: Path) -> StageError:
    """Name the directories on a full disk, among those that a worker writes to."""
    cache = (cache_directory, "the cache", "set TRIMKIT_CACHE")
    temporary = (Path(tempfile.gettempdir()), "the temporary directory", "set TMPDIR")
    output = (log_directory.parent, "the output directory", "choose another --out")
    # A quota, or a large file that was already removed, leaves no disk without free space.
    locations = [item for item in (cache, output, temporary) if _is_disk_full(item[0])] or [cache, temporary]
    descriptions = " or ".join(f"{description} {path}" for path, description, _ in locations)
    fixes = " or ".join(fix for *_, fix in locations)
    return StageError(
        f"the disk that holds {descriptions} is full. Finished stages are kept; free some space "
        f"or {fixes}, and run again"
    )


def _is_disk_full(directory: Path) -> bool:
    return shutil.disk_usage(directory).free < MIN_FREE_BYTES


class TaskExecutor(Protocol):
    """Runs tasks: serially, with `--jobs`, or on Ray."""

    slot_count: int

    def run(
        self,
        task: Task,
        inputs: Mapping[str, CacheEntry],
        output: Path,
        scratch: Path,
        listener: EventListener,
    ) -> list[str]:
        """Write the task's result to `output`, and return the paths that user code read."""

    def prepare(self, framework: str | None, modules: Iterable[str] = ()) -> None:
        """Start a worker in advance. It imports `modules` and calls their `preload_resources`, if any."""

    def release(self, needed_frameworks: Collection[str | None]) -> None:
        """Stop the idle workers of other frameworks, to free their memory."""

    def close(self) -> None: ...


class WorkerProcess:
    def __init__(
        self, framework: str | None, thread_count: int, log_path: Path, gpu_id: str | None = None
    ) -> None:
        """`gpu_id` is the only GPU that the worker sees. With None it inherits this process's GPUs."""
        self.framework, self.thread_count, self.log_path = framework, thread_count, log_path
        self.gpu_id, self._pending_preloads = gpu_id, 0
        thread_limits = dict.fromkeys(
            ("TRIMKIT_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(thread_count)
        )
        # trimkit parallelizes NumPy calls itself, and a BLAS thread pool would compete with it.
        settings = {
            "OPENBLAS_NUM_THREADS": "1",
            "MALLOC_ARENA_MAX": "2",
            "PYTHONUNBUFFERED": "1",
            "PYTHONFAULTHANDLER": "1",
        }
        if gpu_id is not None:
            settings["CUDA_VISIBLE_DEVICES"] = gpu_id
        if framework is None:
            # glibc's caches of small blocks pin the gaps around onnxruntime's aligned tensors.
            settings["GLIBC_TUNABLES"] = "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"
        search_path = json.dumps([str(Path(entry).resolve()) for entry in sys.path])
        log_path.parent.mkdir(parents=True, exist_ok=True)
        with log_path.open("ab") as log_file:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "trimkit.pipeline.execution.worker_main", search_path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log_file,
                env=SPIN_WAIT_ENVIRONMENT | os.environ | thread_limits | settings,
                text=True,
                start_new_session=True,
            )

    def _send_request(self, request: dict[str, Any]) -> None:
        assert self.process.stdin
        # A dead pipe gives EPIPE, or EINVAL on Windows. The next read reports the worker's exit.
        with contextlib.suppress(OSError):
            self.process.stdin.write(json.dumps(request) + "\n")
            self.process.stdin.flush()

    def _receive_event(self) -> dict[str, Any]:
        assert self.process.stdout
        line = self.process.stdout.readline()
        return json.loads(line) if line.endswith("\n") else {"event": "died"}

    def preload_modules(self, modules: Iterable[str]) -> None:
        self._send_request({"framework": self.framework, "preload": list(modules)})
        self._pending_preloads += 1

    def wait_until_idle(self) -> None:
        while self._pending_preloads:
            self._pending_preloads -= self._receive_event()["event"] in ("preloaded", "died")

    def run_task(self, request: dict[str, Any], listener: EventListener) -> list[str]:
        self.wait_until_idle()
        self._send_request(request)
        while (event := self._receive_event())["event"] in ("progress", "note"):
            listener(event)
        if event["event"] == "done":
            return event["reads"]
        error, output = self._create_error(event), Path(request["output"])
        # A full disk also shows as a short write, or as SIGBUS on a mapped file.
        if event["event"] == "full" or _is_disk_full(output):
            error = _create_disk_full_error(output.parents[2], self.log_path.parent)
        raise error

    def _create_error(self, event: dict[str, Any]) -> TrimkitError:
        if event["event"] == "failed":
            return (InputError if event["status"] == InputError.exit_status else StageError)(event["message"])
        if event["event"] != "died":
            return StageError(f"{event.get('message')} (details: {self.log_path})")
        status = self.process.wait()
        self._kill_process_group()
        cause = (
            f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        )
        hint = ", often for lack of memory" if status == -9 else ""
        return StageError(
            f"its worker {cause}{hint}. Run the same command to resume (details: {self.log_path})"
        )

    def _kill_process_group(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL) if os.name == "posix" else self.process.kill()

    def stop(self) -> None:
        if self.process.poll() is None:
            self._kill_process_group()
        # Leaving the context closes both pipes, which fails if a request is still buffered.
        with contextlib.suppress(OSError), self.process:
            pass


class LocalExecutor:
    def __init__(self, slot_count: int, log_directory: Path, thread_count: int | None = None) -> None:
        self.slot_count, self._log_directory = slot_count, log_directory
        self._thread_count = thread_count or max(get_core_count() // slot_count, 1)
        self._idle_workers: list[WorkerProcess] = []
        self._workers: list[WorkerProcess] = []
        self._is_closed = False
        self._lock = threading.Lock()
        self._gpu_task_counts = Counter(dict.fromkeys(list_gpu_ids(), 0))

    @contextlib.contextmanager
    def _reserve_gpu(self, task: Task) -> Iterator[str | None]:
        """Yield the GPU that runs the fewest tasks, or None if `task` needs none."""
        counts = self._gpu_task_counts
        if task.device == "cpu" or not counts:
            yield None
            return
        with self._lock:
            warm_ids = {worker.gpu_id for worker in self._idle_workers if worker.framework == task.framework}
            gpu_id = min(counts, key=lambda gpu_id: (counts[gpu_id], gpu_id not in warm_ids))
            counts[gpu_id] += 1
        try:
            yield gpu_id
        finally:
            with self._lock:
                counts[gpu_id] -= 1

    def _acquire_worker(
        self, framework: str | None, thread_count: int, force_new: bool = False, gpu_id: str | None = None
    ) -> WorkerProcess:
        """`gpu_id` is None for a CPU task."""
        gpu_ids = list(self._gpu_task_counts)
        if gpu_id is None and gpu_ids and framework and get_frameworks()[framework].uses_any_visible_gpu:
            gpu_id = NO_GPU
        with self._lock:
            if self._is_closed:
                raise StageError("the run was stopped")
            for worker in () if force_new else self._idle_workers:
                is_compatible = (worker.framework, worker.thread_count) == (framework, thread_count)
                if is_compatible and gpu_id in (None, worker.gpu_id) and worker.process.poll() is None:
                    self._idle_workers.remove(worker)
                    return worker
            if gpu_id is None and gpu_ids and framework:  # So that a later GPU task can reuse the worker.
                gpu_id = gpu_ids[
                    sum(worker.framework == framework for worker in self._workers) % len(gpu_ids)
                ]
            log_path = self._log_directory / f"{get_log_stem(framework)}.log"
            self._workers.append(WorkerProcess(framework, thread_count, log_path, gpu_id))
            return self._workers[-1]

    def _return_worker(self, worker: WorkerProcess) -> None:
        with self._lock:
            self._idle_workers.append(worker)

    def run(
        self,
        task: Task,
        inputs: Mapping[str, CacheEntry],
        output: Path,
        scratch: Path,
        listener: EventListener,
    ) -> list[str]:
        if task.is_exclusive:
            for other in list(self._idle_workers):
                other.wait_until_idle()
        # The runtimes set their thread count per session, but TensorFlow only once per process.
        thread_count = 1 if task.is_exclusive and task.worker_framework else self._thread_count
        request = {
            "function": task.function,
            "framework": task.framework,
            "device": task.device,
            "options": task.options,
            "inputs": {name: str(entry.directory) for name, entry in inputs.items()} | task.extra_inputs,
            "files": task.files,
            "original_factory": task.original_factory,
            "output": str(output),
            "scratch": str(scratch),
        }
        with self._reserve_gpu(task) as gpu_id:
            worker = self._acquire_worker(task.worker_framework, thread_count, task.is_isolated, gpu_id)
            try:
                return worker.run_task(request, listener)
            finally:
                worker.stop() if task.is_isolated else self._return_worker(worker)

    def prepare(self, framework: str | None, modules: Iterable[str] = ()) -> None:
        worker = self._acquire_worker(framework, self._thread_count)
        worker.preload_modules(modules)
        self._return_worker(worker)

    def release(self, needed_frameworks: Collection[str | None]) -> None:
        with self._lock:
            for worker in [
                worker for worker in self._idle_workers if worker.framework not in (*needed_frameworks, None)
            ]:
                self._idle_workers.remove(worker)
                worker.stop()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            for worker in self._workers:
                worker.stop()
