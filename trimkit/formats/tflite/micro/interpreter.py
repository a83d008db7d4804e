"""Runs files on the TFLite Micro interpreter of the `micro` extra.

It runs in child processes, because it aborts on a failed assertion, logs to file descriptor 2, and holds
the GIL.
"""

import atexit
import contextlib
import itertools
import math
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import override

import numpy as np

from trimkit.core.errors import InputError, RuntimeRejectionError, summarize_error
from trimkit.core.manifest import MicroRequirements
from trimkit.core.parallel import get_core_count
from trimkit.formats.session import predict_in_fixed_batches
from trimkit.formats.tflite.flatbuffer import (
    ALIGNMENT,
    TfliteFlatbuffer,
    has_operator,
    has_quantized_tensors,
)
from trimkit.formats.tflite.micro.arena import compute_peak_activation_bytes, estimate_arena_bytes
from trimkit.formats.tflite.micro.model import MicroModel
from trimkit.formats.tflite.micro.operators import NPU_ONLY_OPERATORS
from trimkit.formats.tflite.session import TfliteSession

type Batches = Iterable[Sequence[np.ndarray]]

MIN_SAMPLES_PER_PROCESS = 32
MAX_LOG_LINE_COUNT = 3
ARENA_MARGIN_BYTES = 1024
ARENA_MARGIN_BYTES_PER_OPERATOR = 16
"""The interpreter's records differ by release. That of April 2024 needs about 8 bytes more per operator."""


class _InterpreterProcess:
    def __init__(self) -> None:
        self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        command = [sys.executable, "-P", str(Path(__file__).with_name("interpreter_main.py"))]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log
        )

    def send_request(self, *request: object) -> list[list[np.ndarray]] | str:
        """Return the outputs, or the interpreter's error message. Raise EOFError if the process died."""
        assert self._process.stdin and self._process.stdout
        self._log.seek(0)  # The child process shares this offset.
        self._log.truncate()
        pickle.dump(request, self._process.stdin)
        self._process.stdin.flush()
        outputs = pickle.load(self._process.stdout)
        return self.read_log() if outputs is None else outputs

    def read_log(self) -> str:
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        return "; ".join(line.strip().rstrip(".") for line in lines[-MAX_LOG_LINE_COUNT:])

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()
        self._log.close()


_idle_processes: list[_InterpreterProcess] = []


@atexit.register
def _close_idle_processes() -> None:
    while _idle_processes:
        _idle_processes.pop().close()


def is_interpreter_installed() -> bool:
    return find_spec("tflite_micro") is not None


def _run_batches(
    content: bytes, arena_bytes: int, output_count: int, batches: Batches
) -> list[list[np.ndarray]]:
    """Run each batch from the initial state. Inputs and outputs are in the order of the main subgraph."""
    try:
        process = _idle_processes.pop()
    except IndexError:
        process = _InterpreterProcess()
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(process.close)
        try:
            reply = process.send_request(content, arena_bytes, output_count, list(batches))
        except EOFError, BrokenPipeError, pickle.UnpicklingError:
            reply = process.read_log() or "the interpreter crashed"
        else:
            on_failure.pop_all()
            _idle_processes.append(process)
    if isinstance(reply, str):
        raise RuntimeRejectionError(f"TFLite Micro cannot run the file: {reply}")
    return reply


def measure_arena_bytes(model: MicroModel) -> int:
    """Return the smallest arena in which the interpreter allocates and invokes the model, plus a margin.

    The minimum can exceed `arena_used_bytes()`, which omits the temporary allocations of `AllocateTensors`.
    """
    content, file = model.content, model.file
    batches = [[np.ones(spec.shape, spec.dtype) for spec in model.inputs]]
    too_small, sufficient = compute_peak_activation_bytes(file), 2 * estimate_arena_bytes(file)
    _run_batches(content, sufficient, 0, batches)
    while sufficient - too_small > ALIGNMENT:
        size = (too_small + sufficient) // (2 * ALIGNMENT) * ALIGNMENT
        try:
            _run_batches(content, size, 0, batches)
            sufficient = size
        except RuntimeRejectionError:
            too_small = size
    operator_count = sum(len(graph.operators) for graph in file.model.subgraphs)
    return sufficient + ARENA_MARGIN_BYTES + ARENA_MARGIN_BYTES_PER_OPERATOR * operator_count


def should_predict_on_micro(content: bytes) -> bool:
    """Integer kernels round differently on each runtime. Float results agree, and LiteRT is much faster."""
    is_npu_only = any(has_operator(content, name) for name in NPU_ONLY_OPERATORS)
    return is_interpreter_installed() and has_quantized_tensors(content) and not is_npu_only


class MicroSession(TfliteSession):
    """Predicts on TFLite Micro. Timed calls use LiteRT, so that all files' latencies are comparable."""

    def __init__(self, content: bytes, requirements: MicroRequirements, threads: int | None = None) -> None:
        super().__init__(content, threads)
        self._content, self._max_process_count = content, threads
        measured_bytes = requirements.arena_bytes if requirements.is_arena_measured else None
        self._arena_bytes = measured_bytes or estimate_arena_bytes(TfliteFlatbuffer.from_bytes(content))
        interpreter = self._interpreter.interpreter
        graph_inputs, graph_outputs = (
            [details["index"] for details in tensors]
            for tensors in (interpreter.get_input_details(), interpreter.get_output_details())
        )
        self._input_order = list(map(self._input_indices.index, graph_inputs))
        self._output_order = list(map(graph_outputs.index, self._output_indices))
        self._output_count = len(graph_outputs)
        self._has_index_inputs = any("int" in spec.dtype and not spec.quantization for spec in self.inputs)

    @override
    def predict_batch(self, batch: Sequence[np.ndarray]) -> list[np.ndarray]:
        return self._predict_batches([batch])[0]

    @override
    def predict_outputs(self, batch: Sequence[np.ndarray]) -> list[np.ndarray]:
        return predict_in_fixed_batches(self.predict_batch, batch, self.batch_size, self._predict_batches)

    def _validate_indices(self, batches: Batches) -> None:
        """Run on LiteRT, which rejects an index that is out of range. TFLite Micro reads past the table."""
        try:
            for arrays in batches:
                self._invoke_from_initial_state(arrays)
        except RuntimeError as error:
            raise InputError(
                f"the model rejects the values of its inputs: {summarize_error(error)}"
            ) from error

    def _predict_batches(self, batches: Batches) -> list[list[np.ndarray]]:
        encoded = list(map(self.encode_inputs, batches))
        if self._has_index_inputs:
            self._validate_indices(encoded)
        inputs = [[arrays[index] for index in self._input_order] for arrays in encoded]
        process_count = self._max_process_count or get_core_count()
        chunk_size = max(math.ceil(len(inputs) / process_count), MIN_SAMPLES_PER_PROCESS)
        with ThreadPoolExecutor(process_count) as pool:
            chunks = pool.map(
                lambda chunk: _run_batches(self._content, self._arena_bytes, self._output_count, chunk),
                itertools.batched(inputs, chunk_size, strict=False),
            )
        return [
            [spec.decode(arrays[i]) for spec, i in zip(self.outputs, self._output_order, strict=True)]
            for arrays in itertools.chain.from_iterable(chunks)
        ]
