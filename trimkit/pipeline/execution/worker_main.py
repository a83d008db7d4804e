"""A worker process: reads requests and writes events as JSON lines. Other output goes to its log."""

import contextlib
import errno
import gc
import importlib
import json
import os
import queue
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, TextIO

from trimkit.adapters import get_frameworks
from trimkit.core import progress, user_code
from trimkit.core.errors import TrimkitError, summarize_error
from trimkit.core.parallel import get_core_count
from trimkit.pipeline.cache.file_tracking import track_file_reads
from trimkit.stages.job import Job, import_task_function

_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT)


@contextlib.contextmanager
def _suspend_garbage_collection() -> Iterator[None]:
    """Imports create about a million long-lived objects, which the collector would scan repeatedly."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@cache
def _load_framework(name: str) -> None:
    with _suspend_garbage_collection():
        get_frameworks()[name].provider.set_thread_count(get_core_count())


def _preload_modules(request: dict[str, Any]) -> dict[str, Any]:
    with contextlib.suppress(Exception):  # The task that needs the module reports the error.
        if request["framework"]:
            _load_framework(request["framework"])
        with _suspend_garbage_collection():
            for name in request["preload"]:
                getattr(importlib.import_module(name), "preload_resources", lambda: None)()
    return {"event": "preloaded"}


def _run_task(request: dict[str, Any]) -> dict[str, Any]:
    framework, options = request["framework"], request["options"]
    inputs = {name: Path(directory) for name, directory in request["inputs"].items()}
    output, scratch = Path(request["output"]), Path(request["scratch"])
    tracker: contextlib.AbstractContextManager[list[str]] = contextlib.nullcontext([])
    section = options.get("data") or options.get("model") or {}
    if section.get("factory") or options.get("metric"):
        user_code.unload_modules()  # Also track the files that a module reads at import.
        tracker = track_file_reads(section.get("arguments") or {}, request["files"], output.parents[2])
    try:
        if framework:
            _load_framework(framework)
        function, options_type = import_task_function(request["function"])
        job = Job(framework, options_type.model_validate(options), inputs, output, scratch)
        with (
            user_code.prefer_original_source(request["original_factory"]),
            tracker as reads,
            job.use_device(request["device"]),
        ):
            function(job)
    except (Exception, SystemExit) as error:
        with contextlib.suppress(OSError):  # The log may be on a full disk.
            traceback.print_exc()
        if _is_disk_full_error(error):
            return {"event": "full"}
        if isinstance(error, TrimkitError):
            return {"event": "failed", "status": error.exit_status, "message": str(error)}
        return {"event": "crashed", "message": f"{type(error).__name__}: {summarize_error(error)}"}
    return {"event": "done", "reads": reads}


def _is_disk_full_error(error: BaseException | None) -> bool:
    """Search the messages of the exception chain, because libraries wrap or only quote the OSError."""
    while error:
        if any(os.strerror(number) in str(error) for number in _DISK_FULL_ERRNOS):
            return True
        error = error.__cause__ or error.__context__
    return False


def _receive_requests(request_stream: TextIO, requests: queue.Queue[str]) -> None:
    for line in request_stream:
        requests.put(line)
    # End of input means that the parent died, even by SIGKILL. Also kill processes started by user code.
    if os.name == "posix":
        os.killpg(os.getpid(), signal.SIGKILL)
    os._exit(0)


def main() -> None:
    request_stream, event_stream = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    if os.name == "posix":  # A forked child that held the pipe would hide this process's death.
        os.register_at_fork(after_in_child=lambda: os.dup2(2, event_stream.fileno()))
    last_send_time = 0.0

    def send_event(event: dict[str, Any]) -> None:
        nonlocal last_send_time
        if event["event"] != "progress" or time.monotonic() - last_send_time > 0.1:
            last_send_time = time.monotonic()
            event_stream.write(json.dumps(event) + "\n")

    progress.set_listener(send_event)
    requests: queue.Queue[str] = queue.Queue()
    threading.Thread(target=_receive_requests, args=(request_stream, requests), daemon=True).start()
    sys.path.extend(entry for entry in json.loads(sys.argv[1]) if entry not in sys.path)
    while True:
        request = json.loads(requests.get())
        send_event(_preload_modules(request) if "preload" in request else _run_task(request))


if __name__ == "__main__":
    main()
