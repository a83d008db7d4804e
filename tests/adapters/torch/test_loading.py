"""Each type of PyTorch model source loads, and invalid or unsafe files are rejected."""

import argparse
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from support.framework_process import run_in_framework_process
from support.torch_helpers import ZOO, create_model, rewrite_archive

from trimkit.adapters.architectures import build_architecture
from trimkit.adapters.checkpoint_bridge import load_checkpoint_weights
from trimkit.adapters.protocols.provider import ExampleData
from trimkit.core.errors import InputError
from trimkit.options.model import ModelOptions


def create_small_model(**options):
    return create_model(factory=f"{ZOO}:Small", **options)


def save_and_reload(model, directory):
    from trimkit.adapters.torch import provider

    (directory / "saved").mkdir()
    model.save(directory / "saved")
    return provider.load_model(Path(shutil.move(directory / "saved", directory / "moved")))


def assert_same_outputs(left, right):
    batch = left.signature.create_example_inputs(3)
    np.testing.assert_allclose(left.predict(batch), right.predict(batch), atol=1e-5)


def export_small_pt2(directory):
    create_small_model().export("native", directory / "small.pt2")
    return directory / "small.pt2"


class FileCreatingPickle:
    """Creates the file at `path` when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize(
    ("name", "shape", "expected_shape"),
    [
        ("mlp", (5,), (5,)),
        ("mlp", (4, 4, 3), (4, 4, 3)),
        ("small_cnn", (8, 8), (8, 8, 1)),
        ("resnet20", (9, 9, 3), (9, 9, 3)),
        ("resnet18_cifar", (8, 8, 3), (8, 8, 3)),
    ],
)
@run_in_framework_process("torch")
def test_architectures_match_the_data_shape_and_reload(name, shape, expected_shape, tmp_path):
    model = create_model(shape, class_count=7, seed=3, architecture=name)

    assert (model.signature.inputs[0].shape, model.signature.outputs[0].shape) == (expected_shape, (7,))
    assert_same_outputs(model, save_and_reload(model, tmp_path))


@run_in_framework_process("torch")
def test_resnet20_loads_the_published_checkpoint(assets):
    model = create_model(None, architecture="resnet20", weights=str(assets / "models/cifar10_resnet20.th"))
    with np.load(assets / "data/cifar10.npz") as data:
        images, labels = data["x_test"][:500], data["y_test"][:500].ravel()
    pixels = (images / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]

    assert np.mean(model.predict([pixels.astype(np.float32)]).argmax(1) == labels) > 0.9


@pytest.mark.parametrize(
    ("wrapper", "prefix"),
    [
        (None, ""),
        ("state_dict", "module."),
        ("model", "_orig_mod."),
        ("state_dict", "model.module._orig_mod."),
    ],
)
@run_in_framework_process("torch")
def test_checkpoints_are_unwrapped(wrapper, prefix, tmp_path):
    import torch

    original = create_small_model(seed=1)
    state = {prefix + name: tensor for name, tensor in original.network.state_dict().items()}
    extras = {"optimizer": {"state": {}}, "args": argparse.Namespace(rate=0.1), "best": np.float64(0.9)}
    torch.save({**extras, wrapper: state} if wrapper else state, tmp_path / "weights.pth")

    assert_same_outputs(create_small_model(weights=str(tmp_path / "weights.pth")), original)


def test_checkpoint_bridge_loads_weights_in_a_child_process(tmp_path):
    options = ModelOptions(architecture="small_cnn", weights=str(tmp_path / "weights.safetensors"))
    trained = build_architecture(options, None, None, seed=1)
    save_file({f"module.{name}": array for name, array in trained.weights.items()}, options.weights)

    loaded = load_checkpoint_weights(build_architecture(options, None, None, seed=2), options)

    np.testing.assert_equal(loaded.weights, trained.weights)
    with pytest.raises(InputError, match="class count"):
        load_checkpoint_weights(build_architecture(options, None, 3, seed=2), options)


@run_in_framework_process("torch")
def test_weights_load_strictly(tmp_path):
    from safetensors.torch import save_file

    original, path = create_small_model(seed=1), str(tmp_path / "weights.safetensors")
    state = original.network.state_dict()
    save_file(state, path)
    assert_same_outputs(create_small_model(weights=path), original)
    with pytest.raises(InputError, match=r"wrong shape.*head\.weight is \[4, 128\]"):
        create_small_model(weights=path, arguments={"width": 4})
    save_file({name.replace("head", "tail"): tensor for name, tensor in state.items()}, path)
    with pytest.raises(InputError, match=r"2 missing: head\.weight.*2 unexpected"):
        create_small_model(weights=path)


@run_in_framework_process("torch")
def test_checkpoints_from_before_pytorch_1_6_load(tmp_path):
    import torch

    from trimkit.adapters.torch.loading.checkpoints import read_state_dict

    base = torch.arange(24.0).reshape(4, 6)
    state = torch.nn.BatchNorm1d(2).state_dict(keep_vars=True)
    state |= {"base": base, "view": base[1:, 2::2].T, "half": base.bfloat16(), "empty": base[:0].clone()}
    extras = {"best": np.float64(0.9), "arguments": argparse.Namespace(rate=0.1)}
    torch.save({"state_dict": state, **extras}, tmp_path / "old.th", _use_new_zipfile_serialization=False)

    torch.testing.assert_close(read_state_dict(tmp_path / "old.th"), dict(state), rtol=0, atol=0)


@pytest.mark.parametrize("use_zip", [True, False])
@run_in_framework_process("torch")
def test_unsafe_pickle_is_rejected_without_execution(use_zip, tmp_path):
    import torch

    content = {"state_dict": FileCreatingPickle(tmp_path / "ran")}
    torch.save(content, tmp_path / "weights.pt", _use_new_zipfile_serialization=use_zip)

    with pytest.raises(InputError, match=r"unsafe pickle.*state_dict\(\)"):
        create_small_model(weights=str(tmp_path / "weights.pt"))
    assert not (tmp_path / "ran").exists()


@run_in_framework_process("torch")
def test_truncated_files_are_rejected(tmp_path):
    import torch
    from safetensors.torch import save_file

    state = create_small_model().network.state_dict()
    torch.save(state, tmp_path / "weights.pt")
    torch.save(state, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    save_file(state, tmp_path / "weights.safetensors")
    export_small_pt2(tmp_path)
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
        with pytest.raises(InputError, match="truncated"):
            create_model(file=str(path)) if path.suffix == ".pt2" else create_small_model(weights=str(path))


@run_in_framework_process("torch")
def test_loading_a_pt2_file_executes_no_code(tmp_path):
    import pickle

    path, marker = export_small_pt2(tmp_path), tmp_path / "ran"
    code = f"open({str(marker)!r}, 'w')"

    def inject_code(text):
        graph = json.loads(text.replace(b"Symbol(", code.encode() + b" and Symbol("))
        return json.dumps({**graph, "guards_code": [code]})

    assert_same_outputs(
        create_model(file=rewrite_archive(path, "models/model.json", inject_code)), create_small_model()
    )
    assert_same_outputs(
        create_model(
            file=rewrite_archive(path, "model.pt", lambda _: pickle.dumps(FileCreatingPickle(marker)))
        ),
        create_small_model(),
    )
    rejected_edits = [
        ("weights_config.json", b'"use_pickle": false', b'"use_pickle": true', "unsafe"),
        ("models/model.json", b"torch.ops.aten.relu.default", b"torch.load", "unsafe"),
        ("models/model.json", b"torch.ops.aten.relu.default", b"torch.ops.aten.from_file.default", "unsafe"),
        ("models/model.json", b'"head.bias"', b'"head.bias; pass"', "not valid"),
    ]
    for suffix, old, new, message in rejected_edits:
        with pytest.raises(InputError, match=message):
            create_model(
                file=rewrite_archive(path, suffix, lambda text, old=old, new=new: text.replace(old, new))
            )
    assert not marker.exists()


@run_in_framework_process("torch")
def test_decompression_bomb_is_rejected(tmp_path):
    with pytest.raises(InputError, match="unpacks to"):
        create_model(
            file=rewrite_archive(export_small_pt2(tmp_path), "weight_0", lambda _: bytes(40 * 2**20))
        )


@pytest.mark.parametrize("decompose", [False, True])
@run_in_framework_process("torch")
def test_a_pt2_file_trains_like_its_original(decompose, tmp_path):
    import torch

    original = create_small_model()
    program = torch.export.export(original.network, (torch.zeros(2, 3, 8, 8),))
    torch.export.save(program.run_decompositions() if decompose else program, tmp_path / "model.pt2")
    model = save_and_reload(create_model(file=str(tmp_path / "model.pt2")), tmp_path)
    assert_same_outputs(model, original)
    assert isinstance(model.network.head, torch.nn.Linear)

    # Decomposing a model in inference mode drops its dropout.
    original.network.dropout.p = 0 if decompose else 0.5
    for network in (model.network, original.network):
        torch.manual_seed(0)
        network.train()(torch.randn(6, 3, 8, 8)).square().sum().backward()
        torch.optim.SGD(network.parameters(), lr=0.01).step()

    assert_same_outputs(model, original)
    batch = model.signature.create_example_inputs(1)
    assert not np.allclose(model.predict(batch), create_small_model().predict(batch))


@pytest.mark.parametrize("from_file", [False, True])
@run_in_framework_process("torch")
def test_pruned_channels_and_added_biases_reload(from_file, tmp_path):
    import torch
    import torch_pruning

    model = create_model(file=str(export_small_pt2(tmp_path))) if from_file else create_small_model()
    stem = model.network.get_submodule("stem.0")
    graph = torch_pruning.DependencyGraph().build_dependency(model.network, torch.zeros(2, 3, 8, 8))
    graph.get_pruning_group(stem, torch_pruning.prune_conv_out_channels, [0, 3, 5]).prune()
    stem.bias = torch.nn.Parameter(torch.ones(5))

    copy = save_and_reload(model, tmp_path)

    assert (copy.network.depthwise.groups, copy.network.head.in_features) == (5, 80)
    assert_same_outputs(copy, model)


@run_in_framework_process("torch")
def test_saved_model_includes_factory_source_files(tmp_path):
    import sys

    (tmp_path / "code").mkdir()
    (tmp_path / "code/saved_helper.py").write_text("from torch.nn import Linear\n")
    (tmp_path / "code/saved_factory.py").write_text("from saved_helper import Linear\n")
    model = create_model(
        (3,),
        factory=f"{tmp_path}/code/saved_factory.py:Linear",
        arguments={"in_features": 3, "out_features": 2},
    )
    shutil.rmtree(tmp_path / "code")
    del sys.modules["saved_factory"], sys.modules["saved_helper"]

    assert_same_outputs(save_and_reload(model, tmp_path), model)


@pytest.mark.parametrize(
    ("name", "shape", "expected_shape", "channels_first", "output"),
    [
        ("build_conv1d", (4, 4), (4, 4), True, "logits"),
        ("build_grayscale", (8, 8), (8, 8, 1), True, "logits"),
        ("ClassToken", (4, 6), (4, 6), False, "logits"),
        ("Convolutions", (8, 8, 3), (8, 8, 3), True, "probabilities"),
    ],
)
@run_in_framework_process("torch")
def test_layout_and_output_kind_are_inferred_from_operators(
    name, shape, expected_shape, channels_first, output, tmp_path
):
    model = create_model(shape, factory=f"{ZOO}:{name}")

    (spec,) = model.signature.inputs
    assert (spec.shape, spec.channels_first, model.signature.outputs[0].kind) == (
        expected_shape,
        channels_first,
        output,
    )
    assert_same_outputs(save_and_reload(model, tmp_path), model)


@run_in_framework_process("torch")
def test_models_incompatible_with_the_data_are_rejected(tmp_path):
    for source in ({"factory": f"{ZOO}:Small"}, {"file": str(export_small_pt2(tmp_path))}):
        for shape in [(6, 6, 3), (3, 8, 8)]:
            with pytest.raises(InputError, match="wrong input shape"):
                create_model(shape, **source)
    with pytest.raises(InputError, match="wrong input shape"):
        create_model((64,), architecture="small_cnn")
    with pytest.raises(InputError, match=r"inputs are \['tokens', 'extras'\]"):
        create_model(factory=f"{ZOO}:Sequences")
    with pytest.raises(InputError, match=r"2 samples give an output of \[6, 4\]"):
        create_model((12, 8, 2), factory=f"{ZOO}:FixedView")
    with pytest.raises(InputError, match="input_shape"):
        create_small_model(shape=None)


@run_in_framework_process("torch")
def test_saving_an_in_memory_model_does_not_modify_it(tmp_path):
    from trimkit.adapters.torch import provider

    original = create_small_model()
    data = ExampleData({"input": np.zeros((2, 8, 8, 3), np.float32)}, 4)

    options = provider.save_in_memory_model(original.network.train(), data, tmp_path)
    model = provider.create_model(options, data, 0)

    first_content = (tmp_path / "model.pt2").read_bytes()
    assert (
        Path(provider.save_in_memory_model(original.network, data, tmp_path).file).read_bytes()
        == first_content
    )
    assert original.network.training
    assert_same_outputs(model, original)
    assert_same_outputs(original, create_small_model())


@pytest.mark.parametrize("name", ["timm:test_resnet.r160_in1k", "torchvision:squeezenet1_1"])
@run_in_framework_process("torch")
def test_hub_models_load_local_weights_without_a_download(name, tmp_path):
    import socket
    from unittest import mock

    import timm
    import torch
    import torchvision

    from trimkit.adapters.torch import provider

    hub, _, model_name = name.partition(":")
    network = (timm.create_model if hub == "timm" else torchvision.models.get_model)(
        model_name, num_classes=3
    )
    torch.save(network.state_dict(), tmp_path / "weights.pth")
    with mock.patch.object(socket, "getaddrinfo", side_effect=socket.gaierror("offline")) as lookup:
        model = create_model(None, pretrained=name, num_classes=3, weights=str(tmp_path / "weights.pth"))
        assert_same_outputs(save_and_reload(model, tmp_path), model)
    assert not lookup.called
    assert model.signature.outputs[0].shape == (3,)
    assert provider.get_preprocessing_steps(name)[1] == {"center_crop": model.signature.inputs[0].shape[0]}
    with pytest.raises(InputError, match="has no"):
        create_model(pretrained=f"{hub}:nonsense")


@run_in_framework_process("torch")
def test_hub_weights_come_from_the_cache_or_fail_clearly(tmp_path):
    import os
    import socket
    from unittest import mock

    import torch
    from torchvision import models

    offline = mock.patch.object(socket, "getaddrinfo", side_effect=socket.gaierror("offline"))
    with offline, mock.patch.dict(os.environ, TORCH_HOME=str(tmp_path)):
        with pytest.raises(InputError, match=r"offline.*model\.weights"):
            create_model(None, pretrained="torchvision:squeezenet1_1")
        state = models.squeezenet1_1().state_dict()
        torch.save(state, tmp_path / "hub/checkpoints" / Path(models.SqueezeNet1_1_Weights.DEFAULT.url).name)
        model = create_model(None, pretrained="torchvision:squeezenet1_1", num_classes=5)

    assert model.signature.outputs[0].shape == (5,)
    assert torch.equal(model.network.features[0].weight, state["features.0.weight"])
