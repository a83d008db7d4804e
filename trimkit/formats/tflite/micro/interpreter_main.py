"""The child process of `interpreter`. It answers pickled requests on stdin until that is closed."""

import os
import pickle
import signal
import sys
from functools import lru_cache

import numpy as np
from tflite_micro import runtime

# Every new interpreter calls this, which unpacks the whole model. The arena search creates many.
runtime.count_resource_variables = lru_cache(maxsize=1)(runtime.count_resource_variables)


@lru_cache(maxsize=1)
def _create_interpreter(content: bytes, arena_bytes: int) -> runtime.Interpreter:
    return runtime.Interpreter.from_bytes(content, arena_size=arena_bytes)


def _run_batches(
    content: bytes, arena_bytes: int, output_count: int, batches: list[list[np.ndarray]]
) -> list[list[np.ndarray]]:
    interpreter, results = _create_interpreter(content, arena_bytes), []
    for arrays in batches:
        interpreter.reset()
        for index, array in enumerate(arrays):
            interpreter.set_input(array, index)
        interpreter.invoke()
        results.append([interpreter.get_output(index).copy() for index in range(output_count)])
    return results


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        try:
            reply = _run_batches(*pickle.load(sys.stdin.buffer))
        except (RuntimeError, ValueError) as error:
            print(error, file=sys.stderr, flush=True)
            _create_interpreter.cache_clear()
            reply = None
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    main()
