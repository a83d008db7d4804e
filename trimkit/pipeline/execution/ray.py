"""Runs tasks on a Ray cluster. Directories are sent as tar archives, so nodes need no shared file system."""

import contextlib
import dataclasses
import io
import logging
import math
import queue
import shutil
import socket
import tarfile
import tempfile
import threading
import time
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from trimkit.core.errors import InputError, StageError, TrimkitError, summarize_error
from trimkit.core.progress import EventListener
from trimkit.pipeline.cache.store import CacheEntry
from trimkit.pipeline.environment import get_library_versions, hash_package_source
from trimkit.pipeline.execution.local import LocalExecutor
from trimkit.pipeline.planning.task import Task

_NODE_LOSS_ERRORS = (
    ray.exceptions.RayActorError,
    ray.exceptions.ActorUnschedulableError,
    ray.exceptions.ObjectLostError,
)


def _pack_directory(directory: Path) -> bytes:
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w", dereference=True) as archive:
        archive.add(directory, ".")
    return content.getvalue()


def _unpack_directory(content: bytes, directory: Path) -> None:
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        archive.extractall(directory, filter="data")


def _get_installed_versions(framework: str | None) -> dict[str, str]:
    return get_library_versions(framework) | {"trimkit": hash_package_source()}


def _connect_to_cluster(address: str) -> None:
    try:
        # Ray retries an unreachable address for many minutes, so test the connection first.
        if (parts := urlsplit(address if "://" in address else f"//{address}")).hostname and parts.port:
            socket.create_connection((parts.hostname, parts.port), timeout=10).close()
        ray.init(address, logging_level=logging.CRITICAL, log_to_driver=False)
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise InputError(f"cannot reach a Ray cluster at {address}: {summarize_error(error)}") from error


def count_gpus(address: str) -> float:
    """Return the number of GPUs in the cluster."""
    with contextlib.ExitStack() as stack:
        if not ray.is_initialized():
            _connect_to_cluster(address)
            stack.callback(ray.shutdown)
        return ray.cluster_resources().get("GPU", 0)


def _compute_gpu_fraction(gpu_count: float, slot_count: int) -> float:
    """Return the GPUs that each of a node's slots requests. Ray never splits a request between GPUs."""
    return 100 // math.ceil(slot_count / gpu_count) / 100 if gpu_count else 0


class _TaskActor:
    """A Ray actor with its own worker processes and copies of the inputs."""

    def __init__(self, thread_count: int) -> None:
        self._root = Path(tempfile.mkdtemp(prefix="trimkit-"))
        self._executor = LocalExecutor(1, self._root / "logs", thread_count)

    def get_state(self, framework: str | None, digests: list[str]) -> tuple[dict[str, str], list[str]]:
        """Return the node's library versions, and the `digests` whose inputs it does not have yet."""
        return _get_installed_versions(framework), [
            digest for digest in digests if not (self._root / digest).exists()
        ]

    def store_input(self, digest: str, content: bytes) -> None:
        temporary = Path(tempfile.mkdtemp(dir=self._root))
        _unpack_directory(content, temporary)
        temporary.rename(self._root / digest)

    def run(self, task: Task, digests: dict[str, str]) -> tuple[bytes | TrimkitError, list[dict[str, Any]]]:
        inputs = {name: CacheEntry(self._root / digest, digest, []) for name, digest in digests.items()}
        events: list[dict[str, Any]] = []
        with tempfile.TemporaryDirectory(dir=self._root) as directory:
            output, scratch = Path(directory, "output"), Path(directory, "scratch")
            output.mkdir()
            scratch.mkdir()
            try:
                self._executor.run(task, inputs, output, scratch, events.append)
            except TrimkitError as error:
                return error, []
            return _pack_directory(output), [event for event in events if event["event"] == "note"]

    def close(self) -> None:
        self._executor.close()
        shutil.rmtree(self._root, ignore_errors=True)


class RayExecutor:
    def __init__(self, address: str, jobs: int, log_directory: Path, uses_gpu: bool = False) -> None:
        """Create `jobs` actors per node, and divide its cores and, if `uses_gpu`, its GPUs between them."""
        self._owns_connection = not ray.is_initialized()
        if self._owns_connection:
            _connect_to_cluster(address)
        self._local_executor = LocalExecutor(1, log_directory)
        self._actors: list[Any] = []
        self._gpu_actors: list[Any] = []
        for node in ray.nodes():
            if not node["Alive"] or not (cpu_count := node["Resources"].get("CPU", 0)):
                continue
            gpu_fraction = _compute_gpu_fraction(node["Resources"].get("GPU", 0), jobs) if uses_gpu else 0
            actor_type = ray.remote(_TaskActor).options(
                # Ray requires an integer above 1.
                num_cpus=cpu_count // jobs or int(cpu_count / jobs * 100) / 100,
                num_gpus=gpu_fraction,
                max_concurrency=2,  # So that `close` need not wait for a task.
                scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False),
            )
            actors = [actor_type.remote(max(int(cpu_count) // jobs, 1)) for _ in range(jobs)]
            self._actors += actors
            self._gpu_actors += actors if gpu_fraction else []
        self.slot_count = max(len(self._actors), 1)
        self._idle_actors: queue.Queue[Any] = queue.Queue()
        for actor in self._actors:
            self._idle_actors.put(actor)
        self._closed = threading.Event()

    def run(
        self,
        task: Task,
        inputs: Mapping[str, CacheEntry],
        output: Path,
        scratch: Path,
        listener: EventListener,
    ) -> list[str]:
        eligible_actors = self._actors if task.device == "cpu" else self._gpu_actors
        while eligible_actors and not task.is_local and not self._closed.is_set():
            try:
                actor = self._idle_actors.get(timeout=0.2)
            except queue.Empty:
                continue
            if actor not in eligible_actors:
                self._idle_actors.put(actor)
                time.sleep(0.05)
                continue
            try:
                result, notes = self._run_on_actor(actor, task, inputs)
            except _NODE_LOSS_ERRORS:
                self._actors.remove(actor)  # Its node is lost; retry on another actor.
                if actor in self._gpu_actors:
                    self._gpu_actors.remove(actor)
                continue
            finally:
                if actor in self._actors:
                    self._idle_actors.put(actor)
            if isinstance(result, TrimkitError):
                raise result
            _unpack_directory(result, output)
            for note in notes:
                listener(note)
            return []
        return self._local_executor.run(task, inputs, output, scratch, listener)

    def _run_on_actor(
        self, actor: Any, task: Task, inputs: Mapping[str, CacheEntry]
    ) -> tuple[bytes | TrimkitError, list[Any]]:
        directories = {entry.digest: entry.directory for entry in inputs.values()}
        node_versions, missing = self._wait_for_result(
            actor.get_state.remote(task.framework, list(directories))
        )
        for name, version in _get_installed_versions(task.framework).items():
            if node_versions.get(name, version) != version:
                return InputError(
                    f"a Ray node has another version of {name}; install the same one on all"
                ), []
        for digest in missing:
            self._wait_for_result(actor.store_input.remote(digest, _pack_directory(directories[digest])))
        digests = {name: entry.digest for name, entry in inputs.items()}
        return self._wait_for_result(actor.run.remote(dataclasses.replace(task, inputs={}), digests))

    def _wait_for_result(self, reference: Any) -> Any:
        while not self._closed.is_set():
            if ray.wait([reference], timeout=0.2)[0]:
                try:
                    return ray.get(reference)
                except ray.exceptions.RayTaskError as error:
                    raise StageError(f"a Ray node failed: {summarize_error(error.cause)}") from error
        raise StageError("the run was stopped")

    def prepare(self, framework: str | None, modules: Iterable[str] = ()) -> None:
        self._local_executor.prepare(framework, modules)

    def release(self, needed_frameworks: Collection[str | None]) -> None:
        self._local_executor.release(needed_frameworks)

    def close(self) -> None:
        self._closed.set()
        self._local_executor.close()
        with contextlib.suppress(queue.Empty):  # A call to Ray after its shutdown would start a new cluster.
            for _ in list(self._actors):
                self._idle_actors.get(timeout=5)
        if self._actors:
            ray.wait(
                [actor.close.remote() for actor in self._actors], num_returns=len(self._actors), timeout=10
            )
        for actor in self._actors:
            ray.kill(actor)
        if self._owns_connection:
            ray.shutdown()
