"""Converts float PyTorch networks to ONNX."""

import io
import warnings
from collections.abc import Sequence
from contextlib import suppress

import torch
from onnx import ModelProto
from onnx_ir.passes.common import RemoveInitializersFromInputsPass
from onnxscript import ir
from torch import nn

from trimkit.adapters.dynamic_axes import fix_dynamic_axes, to_model_axes
from trimkit.adapters.torch.export import conversion, onnx_passes
from trimkit.adapters.torch.export.conversion import ReferenceCase
from trimkit.adapters.torch.export.decompositions import DECOMPOSITIONS
from trimkit.adapters.torch.fx.archive import capture_network, create_example_tensors
from trimkit.adapters.torch.loading.recorder import record_operators
from trimkit.core.errors import StageError
from trimkit.core.signature import Signature

OPSET = 21
_IR_VERSION = 10
_TRACER_OPSET = 20
"""The tracer's newest opset. Its operators mean the same in `OPSET`, which only adds dtypes."""


def convert_to_onnx(network: nn.Module, signature: Signature) -> tuple[bytes, Signature]:
    """Return the file's content and its signature."""
    if sum(tensor.nbytes for tensor in network.parameters()) >= onnx_passes.MAX_FILE_BYTES:
        raise StageError("the model's weights exceed the 2 GB size limit of an ONNX file")
    size_cases = conversion.create_size_cases(network, signature)
    cases = [*conversion.create_batch_cases(network, signature), *size_cases]
    # Tracing is many times faster, but supports fewer operators and can freeze any size.
    with suppress(Exception):
        recorder, _ = record_operators(network, create_example_tensors(signature, 2))
        if not recorder.reads_values:
            content = _optimize_and_serialize(_trace_network(network, signature), signature, cases)
            if conversion.matches_cases(cases, onnx_passes.create_runner(content, signature)):
                return content, signature
    try:
        content = _convert_program(capture_network(network, signature), signature, cases)
    except StageError as error:
        if not size_cases:
            raise
        reason = str(error)
    else:
        if not size_cases or conversion.matches_cases(
            size_cases, onnx_passes.create_runner(content, signature)
        ):
            return content, signature
        reason = conversion.SPECIALIZED_REASON
    return convert_to_onnx(network, fix_dynamic_axes(signature, "ONNX", reason))


def _convert_program(
    program: torch.export.ExportedProgram, signature: Signature, cases: Sequence[ReferenceCase]
) -> bytes:
    try:
        if operators := {node.target for node in program.graph.nodes} & DECOMPOSITIONS.keys():
            program = program.run_decompositions({op: DECOMPOSITIONS[op] for op in operators})
        names = [spec.name for spec in signature.inputs]
        exported = torch.onnx.export(program, input_names=names, opset_version=OPSET, verbose=False)
        return _optimize_and_serialize(exported.model, signature, cases)
    except Exception as error:
        raise conversion.create_conversion_error("ONNX", error) from error


def _trace_network(network: nn.Module, signature: Signature) -> ir.Model:
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network,
            create_example_tensors(signature, 2),
            buffer,
            dynamo=False,
            opset_version=_TRACER_OPSET,
            input_names=[spec.name for spec in signature.inputs],
            dynamic_axes={spec.name: {0: "batch", **to_model_axes(spec)} for spec in signature.inputs},
            # These two options preserve the weights' names.
            do_constant_folding=False,
            keep_initializers_as_inputs=True,
        )
    model = ir.from_proto(ModelProto.FromString(buffer.getvalue()))
    model.opset_imports[""] = OPSET
    return RemoveInitializersFromInputsPass()(model).model


def _optimize_and_serialize(model: ir.Model, signature: Signature, cases: Sequence[ReferenceCase]) -> bytes:
    model.ir_version = _IR_VERSION
    onnx_passes.optimize_model(model, signature, cases)
    return ir.to_proto(model).SerializeToString()
