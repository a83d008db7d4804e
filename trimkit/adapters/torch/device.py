"""Selects the device, memory format and precision that a network runs with."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import fx, nn
from torch.overrides import TorchFunctionMode

from trimkit.adapters.torch.fx.deserialize import get_operator_name
from trimkit.adapters.torch.fx.dynamic_shapes import RECURRENT_OPERATORS
from trimkit.adapters.torch.outputs import list_outputs, list_tensors
from trimkit.algorithms.quantization.synthetic_samples import find_class_output
from trimkit.core import progress
from trimkit.core.errors import InputError, summarize_error
from trimkit.core.signature import InputArrays, Signature
from trimkit.options.stages import DeviceName

InputTensors = Sequence[torch.Tensor]
"""One tensor per input, channels-last."""

MAX_BATCH_ELEMENTS = 2**20
"""Limits the batch size for large inputs, which bounds the memory of the backward pass."""
MIN_BFLOAT16_ELEMENTS = 2048
"""For samples with fewer elements, casting costs more time than it saves."""


_requested_device = ContextVar[DeviceName]("requested_device", default="cpu")


@contextmanager
def use_device(name: DeviceName) -> Iterator[None]:
    """Implements `DeviceAdapter`. Outside this context, every network runs on the CPU."""
    if name != "cpu" and not torch.cuda.is_available():
        reason = (
            "PyTorch cannot use the GPU. Install a CUDA build that suits the driver, or set `device: cpu`."
        )
        if name == "cuda":
            raise InputError(f"`device` is `cuda`, but {reason}")
        progress.add_note(f"The stage runs on the CPU, because {reason}")
        name = "cpu"
    token = _requested_device.set(name)
    try:
        yield
    finally:
        _requested_device.reset(token)
        torch.cuda.empty_cache()  # The worker may stay idle while others need the memory.


def get_max_input_size(signature: Signature) -> int:
    return max(math.prod(spec.shape) for spec in signature.inputs)


def supports_bfloat16(device: torch.device) -> bool:
    is_gpu = device.type == "cuda"
    return torch.cuda.is_bf16_supported(False) if is_gpu else torch.cpu._is_avx512_bf16_supported()


def to_memory_format(tensor: torch.Tensor, memory_format: torch.memory_format) -> torch.Tensor:
    """Unlike `contiguous`, this also sets the strides of one-channel images, which select the kernels."""
    return tensor.to(memory_format=memory_format) if tensor.ndim == 4 else tensor.contiguous()


def move_network(network: nn.Module, device: torch.device, memory_format: torch.memory_format) -> nn.Module:
    for weight in network.to(device).parameters():
        weight.data = to_memory_format(weight.data, memory_format)
    # `Module.to` skips tensor attributes that are not registered as buffers.
    for attributes in (module.__dict__ for module in network.modules()):
        attributes.update({name: x.to(device) for name, x in attributes.items() if torch.is_tensor(x)})
    return network


def is_recurrent(network: nn.Module) -> bool:
    modules = list(network.modules())
    nodes = (node for module in modules if isinstance(module, fx.GraphModule) for node in module.graph.nodes)
    has_layer = any(isinstance(module, nn.RNNBase) for module in modules)
    return has_layer or any(get_operator_name(node) in RECURRENT_OPERATORS for node in nodes)


class DifferentiableRnnMode(TorchFunctionMode):
    """Runs eval-mode RNNs in training mode without dropout, the only mode that cuDNN differentiates."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "").partition(".")[0]
        if name not in RECURRENT_OPERATORS:
            return function(*args, **kwargs or {})
        train_index = 7 if isinstance(args[3], list | tuple) else 6  # A packed sequence adds an argument.
        if torch.is_grad_enabled() and not args[train_index]:
            args = (*args[: train_index - 1], 0.0, True, *args[train_index + 1 :])
        return function(*args, **kwargs or {})


class DeviceRunner:
    """Runs networks of one signature in the fastest configuration in which `network` does not fail."""

    def __init__(
        self,
        signature: Signature,
        network: nn.Module,
        allow_bfloat16: bool | None = None,
        prefers_cpu: bool = False,
    ) -> None:
        """By default, allow bfloat16 for large inputs with logit outputs. `prefers_cpu` applies to `auto`."""
        self.signature, self.input_size = signature, get_max_input_size(signature)
        self.is_recurrent = is_recurrent(network)
        if allow_bfloat16 is None:
            class_index = find_class_output(signature)
            allow_bfloat16 = self.input_size >= MIN_BFLOAT16_ELEMENTS and all(
                spec.kind == "logits" or (index == class_index and spec.kind == "values")
                for index, spec in enumerate(signature.outputs)
            )
        requested = _requested_device.get()
        if requested == "cuda" or (requested == "auto" and not prefers_cpu):
            # Under autocast, cuDNN runs an RNN in float16, whose gradients underflow.
            if not (error := self._configure("cuda", network, allow_bfloat16 and not self.is_recurrent)):
                return
            if requested == "cuda":
                raise InputError(f"`device` is `cuda`, but the model fails on the GPU: {error}")
            progress.add_note(f"The stage runs on the CPU, because the model fails on the GPU: {error}")
        self._configure("cpu", network, allow_bfloat16)

    def _configure(self, device: str, network: nn.Module, allow_bfloat16: bool) -> str | None:
        """Move `network` to `device`. Return the error if it fails there in every configuration."""
        self.device, message = torch.device(device), None
        fastest = torch.channels_last, allow_bfloat16 and supports_bfloat16(self.device)
        # `Tensor.view` fails in channels-last.
        for configuration in (fastest, (torch.contiguous_format, False)):
            self.memory_format, self.uses_bfloat16 = configuration
            try:
                with torch.no_grad():
                    self(self.move_to_device(network), self.create_example_inputs(2))
            except (RuntimeError, TypeError) as error:  # `Tensor.numpy` raises TypeError on a GPU.
                message = summarize_error(error)
            else:
                return None
        return message

    def __call__(
        self, network: Callable[..., Any], batch: InputTensors, copies_inputs: bool = True
    ) -> list[torch.Tensor]:
        """Return channels-last outputs, without the auxiliary ones that some models add in training mode."""
        inputs = []
        for spec, tensor in zip(self.signature.inputs, batch, strict=True):
            tensor = (tensor.movedim(-1, 1) if spec.channels_first else tensor).to(self.device)
            tensor = to_memory_format(tensor, self.memory_format) if spec.channels_first else tensor
            inputs.append(tensor.clone() if copies_inputs else tensor)  # A model may modify it in place.
        with self.autocast(), ExitStack() as modes:
            if self.device.type == "cuda":
                modes.enter_context(self.device)  # The default device of tensors that `forward` creates.
                modes.enter_context(DifferentiableRnnMode() if self.is_recurrent else nullcontext())
            result = network(*inputs)
        specs = self.signature.outputs
        tensors = tuple(list_tensors(result)[: len(specs)])
        outputs = []
        for output_spec, tensor in zip(specs, list_outputs(tensors, self.signature), strict=True):
            tensor = (
                tensor.movedim(1, -1) if output_spec.channels_first and output_spec.is_batched else tensor
            )
            outputs.append(tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor)
        return outputs

    def limit_batch_size(self, batch_size: int, input_size: int | None = None) -> int:
        """`input_size` is the element count of a sample, by default at the signature's example sizes."""
        return min(batch_size, max(4, MAX_BATCH_ELEMENTS // (input_size or self.input_size)))

    def move_to_device(self, network: nn.Module) -> nn.Module:
        return move_network(network, self.device, self.memory_format)

    def create_example_inputs(self, batch_size: int) -> InputTensors:
        return self.to_tensors(self.signature.create_example_inputs(batch_size))

    def to_tensors(self, arrays: InputArrays) -> InputTensors:
        return [torch.tensor(array, device=self.device) for array in arrays]

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def autocast(self) -> torch.autocast:
        # CUDA graphs do not support the cache of cast weights.
        is_cpu = self.device.type == "cpu"
        return torch.autocast(self.device.type, torch.bfloat16, self.uses_bfloat16, cache_enabled=is_cpu)
