"""A `.pt2` graph runs only checked operators, and normalizations and mode blocks are preserved."""

import textwrap
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from support import torch_helpers
from support.framework_process import run_in_framework_process
from support.torch_helpers import SUFFIXES, ZOO, rewrite_archive, run_file

import trimkit
from trimkit.core.errors import InputError

create_model = partial(torch_helpers.create_model, (6, 6, 3))


def save_program(network, path, batch_size=None, decompose=False):
    import torch

    shapes = None if batch_size else ({0: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(
        network.eval(), (torch.zeros(batch_size or 4, 3, 6, 6),), dynamic_shapes=shapes
    )
    torch.export.save(program.run_decompositions() if decompose else program, path)
    return str(path)


def assert_outputs_match(model, network, directory, format_names=("onnx",)):
    """Compare the reloaded model and its exported files with `network` on a batch of 5."""
    import torch

    batch = model.signature.create_example_inputs(5, seed=3)
    expected = network(torch.tensor(model.signature.to_model_layout(batch)[0])).detach().numpy()
    model.save(directory)
    model = type(model).load(directory)
    np.testing.assert_allclose(model.predict(batch), expected, atol=1e-4)
    for name in format_names:
        path = directory / f"exported{SUFFIXES[name]}"
        np.testing.assert_allclose(run_file(path, model.export(name, path), batch), expected, atol=1e-4)


@run_in_framework_process("torch")
def test_unchecked_operators_are_rejected():
    from trimkit.adapters.torch.fx.allowlist import resolve_operator

    for name in (
        *("set_.source_Tensor_storage_offset", "set.source_Tensor", "set_data.default", "resize_.default"),
        *("_reshape_alias_copy.default", "_unsafe_masked_index.default", "_index_put_impl_.default"),
        *("_sparse_coo_tensor_unsafe.default", "sparse_coo_tensor.indices_size", "_print.default"),
        *("max_pool2d_with_indices_backward.default", "_nested_view_from_buffer.default"),
    ):
        with pytest.raises(InputError, match=f"{name}.*unsafe to load"):
            resolve_operator(f"torch.ops.aten.{name}")


@run_in_framework_process("torch")
def test_unchecked_operators_are_replaced_by_checked_ones(tmp_path):
    import torch

    aten = torch.ops.aten

    class Unchecked(torch.nn.Module):
        def forward(self, x):
            x = aten._unsafe_index(x, [None, torch.tensor([2, 0])])
            left, right = aten.unsafe_split(aten._unsafe_view(x.contiguous(), [2, 72]), 36, 1)
            return aten._reshape_alias(left * right, [2, 4, 9], [36, 9, 1]).sum(2)

    model = create_model(file=save_program(Unchecked(), tmp_path / "model.pt2", batch_size=2))

    stored_operators = {node["target"].split(".")[-2] for node in model.source.reference["graph"]["nodes"]}
    assert {"_unsafe_index", "_unsafe_view", "unsafe_split"} <= stored_operators
    assert not [node for node in model.network.graph.nodes if "unsafe" in str(node.target)]
    assert "_reshape_alias" not in model.network.code
    images = torch.randn(2, 3, 6, 6)
    torch.testing.assert_close(model.network(images), Unchecked()(images))


@pytest.mark.parametrize("batch_size", [None, 1, 3])
@run_in_framework_process("torch")
def test_decomposed_instance_norms_accept_any_batch_size(batch_size, tmp_path):
    network = create_model(factory=f"{ZOO}:build_instance_norms").network

    model = create_model(file=save_program(network, tmp_path / "model.pt2", batch_size, decompose=True))

    assert_outputs_match(model, network, tmp_path)


@pytest.mark.parametrize("source", ["factory", "program", "decomposed"])
@run_in_framework_process("torch")
def test_batch_norm_without_running_statistics_uses_the_batch(source, tmp_path):
    model = create_model(factory=f"{ZOO}:build_batch_statistics")
    network = model.network
    if source != "factory":
        model = create_model(file=save_program(network, tmp_path / "model.pt2", 4, source == "decomposed"))

    assert_outputs_match(model, network, tmp_path, ("onnx", "native"))


@pytest.mark.parametrize("source", ["factory", "program", "decomposed"])
@run_in_framework_process("torch")
def test_mode_blocks_are_inlined_and_compute_in_float32(source, tmp_path):
    reference = create_model(factory=f"{ZOO}:ModeBlocks", arguments={"use_autocast": False}).network
    if source == "factory":
        model = create_model(factory=f"{ZOO}:ModeBlocks")
    else:
        reference.use_autocast = True
        model = create_model(
            file=save_program(reference, tmp_path / "model.pt2", None, source == "decomposed")
        )
        reference.use_autocast = False

    assert_outputs_match(model, reference, tmp_path)


@run_in_framework_process("torch")
def test_operators_inside_mode_blocks_are_checked(tmp_path):
    network = create_model(factory=f"{ZOO}:ModeBlocks", arguments={"use_autocast": False}).network
    path = Path(save_program(network, tmp_path / "model.pt2"))

    with pytest.raises(InputError, match="from_file"):
        create_model(
            file=rewrite_archive(
                path, "model.json", lambda text: text.replace(b"aten.tanh", b"aten.from_file")
            )
        )


@run_in_framework_process("torch")
def test_batch_statistics_of_flat_features_are_rejected(tmp_path):
    from torch import nn

    network = nn.Sequential(nn.Flatten(), nn.Linear(108, 4), nn.BatchNorm1d(4, track_running_stats=False))

    with pytest.raises(InputError, match=r"track_running_stats=False.*batch of 1"):
        create_model(file=save_program(network, tmp_path / "model.pt2"))


def test_a_model_with_batch_statistics_is_quantized(tmp_path):
    images = np.random.default_rng(0).normal(size=(96, 6, 6, 3)).astype(np.float32)
    np.savez(tmp_path / "data.npz", x=images)
    recipe = f"""
        data: {{source: arrays, path: data.npz}}
        model: {{factory: "{ZOO}:build_batch_statistics"}}
        stages: [{{stage: quantize, name: int8}}]
    """
    (tmp_path / "recipe.yaml").write_text(textwrap.dedent(recipe))

    trimkit.run(tmp_path / "recipe.yaml", out=tmp_path / "output")

    feed = {"input": np.moveaxis(images[:16], -1, 1).copy()}
    expected, actual = (
        onnxruntime.InferenceSession(next((tmp_path / "output").rglob(f"{name}*.onnx"))).run(None, feed)[0]
        for name in ("source", "int8")
    )
    assert np.linalg.norm(actual - expected) < 0.1 * np.linalg.norm(expected)
