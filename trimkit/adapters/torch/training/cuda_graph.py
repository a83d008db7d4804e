"""Replays a training step's forward and backward passes as a CUDA graph, in a single kernel launch."""

import pickle
import random
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

WARMUP_STEP_COUNT = 3
"""Eager steps before the capture, in which cuDNN selects its kernels and the libraries initialize."""

type StepFunction = Callable[[Any], Tensor]
"""Takes a nested structure of tensors, sets the weights' `grad`, and returns the detached loss."""


class CudaGraphStep:
    """A `StepFunction` that replays one shape of arguments. The gradients must be None before each call.

    A replay runs no Python code, so a step that depends on the host's state stays eager.
    """

    def __init__(self, run_step: StepFunction, network: nn.Module) -> None:
        self._run_step, self._network = run_step, network
        self._stream = torch.cuda.Stream()
        self._graph: torch.cuda.CUDAGraph | None = None
        self._static_tensors: Sequence[Tensor] = ()
        self._warmup_count, self._is_capturable = 0, True

    def __call__(self, arguments: Any) -> Tensor:
        if self._warmup_count < WARMUP_STEP_COUNT:
            return self._run_warmup_step(arguments)
        if self._graph is None and self._is_capturable:
            self._capture_graph(arguments)
        tensors = _list_tensors(arguments)
        if self._graph is None or [x.shape for x in tensors] != [x.shape for x in self._static_tensors]:
            return self._run_step(arguments)
        for static_tensor, tensor in zip(self._static_tensors, tensors, strict=True):
            static_tensor.copy_(tensor)
        self._graph.replay()
        for weight, gradient in self._gradients:
            weight.grad = gradient
        return self._loss

    def _run_warmup_step(self, arguments: Any) -> Tensor:
        """Run eagerly on the capture stream, and detect any synchronization or change of host state."""
        host_state, debug_mode = self._get_host_state(), torch.cuda.get_sync_debug_mode()
        torch.cuda.synchronize()
        with warnings.catch_warnings(record=True, action="always") as caught, torch.cuda.stream(self._stream):
            torch.cuda.set_sync_debug_mode("warn")
            try:
                loss = self._run_step(arguments)
            finally:
                torch.cuda.set_sync_debug_mode(debug_mode)
        torch.cuda.synchronize()
        self._warmup_count += 1
        if self._warmup_count > 1:  # The first step may fill caches.
            has_synchronized = any("called a synchronizing" in str(warning.message) for warning in caught)
            self._is_capturable &= not has_synchronized and self._get_host_state() == host_state
        return loss

    def _get_host_state(self) -> list[Any]:
        """Return the CPU generators' states, the modules' scalar attributes and their tensors' addresses."""
        generators = random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()
        attributes = [value for module in self._network.modules() for value in vars(module).values()]
        tensors = [*self._network.buffers(), *(x for x in attributes if isinstance(x, Tensor))]
        scalars = [x for x in attributes if isinstance(x, int | float | np.generic)]
        return [pickle.dumps(generators), scalars, [tensor.data_ptr() for tensor in tensors]]

    def _capture_graph(self, arguments: Any) -> None:
        static_arguments = pytree.tree_map_only(Tensor, Tensor.clone, arguments)
        graph = torch.cuda.CUDAGraph()
        try:
            # The outer context restores the current stream if the capture fails.
            with torch.cuda.stream(self._stream), torch.cuda.graph(graph, stream=self._stream):
                self._loss = self._run_step(static_arguments)
        except RuntimeError:
            self._is_capturable = False
            self._network.zero_grad()
            return
        self._graph, self._static_tensors = graph, _list_tensors(static_arguments)
        self._gradients = [(weight, weight.grad) for weight in self._network.parameters()]


def _list_tensors(arguments: Any) -> Sequence[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(arguments) if isinstance(leaf, Tensor)]
