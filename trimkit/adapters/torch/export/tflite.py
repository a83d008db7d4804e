"""Converts float PyTorch networks to channels-last TFLite files."""

from collections.abc import Sequence
from functools import partial
from itertools import count

import litert_torch
import numpy as np
import torch
from ai_edge_litert.interpreter import Interpreter
from ai_edge_litert.tools import flatbuffer_utils
from litert_torch.fx_infra import decomp
from torch import nn

from trimkit.adapters.dynamic_axes import fix_dynamic_axes, is_data_dependent_axis
from trimkit.adapters.torch.export import conversion
from trimkit.adapters.torch.export.decompositions import DECOMPOSITIONS
from trimkit.adapters.torch.fx.archive import capture_network, create_example_tensors
from trimkit.adapters.torch.loading.recorder import record_operators
from trimkit.adapters.torch.outputs import list_tensors
from trimkit.adapters.torch.weights import get_kernel_parameters
from trimkit.core import progress
from trimkit.core.errors import StageError
from trimkit.core.signature import InputArrays, Signature
from trimkit.formats.tflite import passes
from trimkit.formats.tflite.flatbuffer import TfliteFlatbuffer
from trimkit.formats.tflite.session import TfliteSession

for operator, decomposition in DECOMPOSITIONS.items():
    decomp.add_pre_convert_decomp(operator, decomposition)


class _ChannelsLastWrapper(nn.Module):
    def __init__(self, network: nn.Module, signature: Signature) -> None:
        super().__init__()
        self.network, self.signature = network, signature

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        network_inputs = []
        for spec, tensor in zip(self.signature.inputs, inputs, strict=True):
            transposed = tensor.movedim(-1, 1).contiguous() if spec.channels_first else tensor
            network_inputs.append(transposed.to(getattr(torch, spec.dtype)))
        pairs = zip(self.signature.outputs, list_tensors(self.network(*network_inputs)), strict=True)
        outputs = (tensor.movedim(1, -1) if spec.channels_first else tensor for spec, tensor in pairs)
        return tuple(
            tensor.to(getattr(torch, _narrow_dtype(spec.dtype)))
            for spec, tensor in zip(self.signature.outputs, outputs, strict=True)
        )


def convert_to_tflite(network: nn.Module, signature: Signature) -> tuple[bytes, Signature]:
    """Return the file's content and its signature."""
    for spec in signature.outputs:
        if any(is_data_dependent_axis(spec, index) for index in spec.dynamic_axes):
            raise StageError(
                f"cannot convert the model to TFLite: the size of its output '{spec.name}' depends on the "
                "input's values, and the converter needs static shapes. Export to `onnx` instead."
            )
    wrapper = _ChannelsLastWrapper(network, signature).eval()
    signature = _narrow_dtypes(signature.as_channels_last())
    if signature.requires_unit_batch:
        return _convert_at_batch_size(wrapper, signature, 1), signature
    # The converter needs static shapes. With a batch size that divides no other size, the axes that
    # depend on it can be identified in the file afterward.
    recorder, _ = record_operators(wrapper, create_example_tensors(signature, 1))
    content = _convert_at_batch_size(wrapper, signature, _find_unused_prime(recorder.sizes))
    cases = conversion.create_batch_cases(wrapper, signature)
    has_dynamic_batch = conversion.matches_cases(cases, partial(_run_tflite, content, signature))
    if not has_dynamic_batch:
        progress.add_note("the TFLite file takes one sample at a time: its operators fix the batch size")
        content = _convert_at_batch_size(wrapper, signature, 1)
    if not signature.dynamic_sizes:
        return content, signature
    cases = conversion.create_size_cases(wrapper, signature, batch_size=2 if has_dynamic_batch else 1)
    if not conversion.matches_cases(cases, partial(_run_tflite, content, signature)):
        return content, fix_dynamic_axes(signature, "TFLite", "its operators hold the sizes as constants")
    return _declare_dynamic_axes(content, signature, cases), signature


def _narrow_dtype(dtype: str) -> str:
    return {"int64": "int32", "float64": "float32", "float16": "float32"}.get(dtype, dtype)


def _narrow_dtypes(signature: Signature) -> Signature:
    update = {
        field: tuple(spec.model_copy(update={"dtype": _narrow_dtype(spec.dtype)}) for spec in specs)
        for field, specs in (("inputs", signature.inputs), ("outputs", signature.outputs))
    }
    return signature.model_copy(update=update)


def _declare_dynamic_axes(
    content: bytes, signature: Signature, cases: Sequence[conversion.ReferenceCase]
) -> bytes:
    """Mark every axis whose size differs in one of `cases`. The file must already compute them correctly."""
    session = TfliteSession(content, torch.get_num_threads(), uses_delegate=False)
    names = [spec.name for spec in signature.inputs]
    flatbuffer = TfliteFlatbuffer.from_bytes(content)
    for case in cases:
        sample = [case.inputs[names.index(spec.name)] for spec in session.inputs]
        passes.mark_dynamic_axes(flatbuffer, session.trace_shapes(sample))
    return bytes(flatbuffer_utils.convert_object_to_bytearray(flatbuffer.model))


def _find_unused_prime(sizes: set[int]) -> int:
    primes = (n for n in count(11) if all(n % factor for factor in range(2, n)))
    return next(prime for prime in primes if all(size % prime for size in sizes if size))


def _convert_at_batch_size(wrapper: _ChannelsLastWrapper, signature: Signature, batch_size: int) -> bytes:
    try:
        converted = litert_torch.convert(wrapper, create_example_tensors(signature, batch_size))
    except Exception as error:
        capture_network(wrapper, signature)  # Raises a clearer error if `torch.export` is the cause.
        raise conversion.create_conversion_error("TFLite", error) from error
    flatbuffer = TfliteFlatbuffer(flatbuffer_utils.convert_bytearray_to_object(converted.model_content()))
    passes.validate_builtin_operators(flatbuffer)
    passes.fold_flatten_transpose(flatbuffer)
    if batch_size > 1:
        passes.make_batch_dynamic(flatbuffer, batch_size)
    passes.remove_unused_constants(flatbuffer)
    parameters = get_kernel_parameters(wrapper.network)
    weights = {name: weight.detach().numpy() for name, weight in parameters.items()}
    input_names, output_names = ([spec.name for spec in x] for x in (signature.inputs, signature.outputs))
    passes.rename_tensors(flatbuffer, input_names, output_names, weights)
    return bytes(flatbuffer_utils.convert_object_to_bytearray(flatbuffer.model))


def _run_tflite(content: bytes, signature: Signature, batch: InputArrays) -> list[np.ndarray]:
    runner = Interpreter(model_content=content, num_threads=torch.get_num_threads()).get_signature_runner()
    outputs = runner(**{spec.name: x for spec, x in zip(signature.inputs, batch, strict=True)})
    return [outputs[spec.name] for spec in signature.outputs]
