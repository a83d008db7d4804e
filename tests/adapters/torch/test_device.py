"""The parts of the GPU support that a CPU can verify. `integration/test_gpu.py` needs a GPU."""

import pytest
from support.framework_process import run_in_framework_process


@pytest.mark.parametrize("layer_name", ["LSTM", "GRU", "RNN"])
@pytest.mark.parametrize("form", ["module", "packed", "graph"])
@run_in_framework_process("torch")
def test_an_eval_mode_rnn_runs_in_training_mode_without_dropout(layer_name, form):
    import torch

    from trimkit.adapters.torch.device import DifferentiableRnnMode, is_recurrent

    network = getattr(torch.nn, layer_name)(3, 4, num_layers=2, dropout=0.5).eval()
    inputs, flags = torch.randn(5, 2, 3), []
    if form == "graph":
        network = torch.export.export(network, (inputs,)).module()
    elif form == "packed":
        inputs = torch.nn.utils.rnn.pack_padded_sequence(inputs, [5, 3])

    class FlagRecorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, _, args=(), kwargs=None):
            if len(args) == 9:
                flags.append(args[7 if form == "packed" else 6])
            return function(*args, **kwargs or {})

    expected = network(inputs)[0].data
    with FlagRecorder(), DifferentiableRnnMode():
        actual = network(inputs)[0].data

    assert is_recurrent(network)
    assert flags == [True]
    torch.testing.assert_close(actual, expected)


@run_in_framework_process("torch")
def test_moving_a_network_moves_its_plain_tensor_attributes():
    import torch
    from support.gradient_models import CreatesTensors

    from trimkit.adapters.torch.device import move_network

    network = CreatesTensors()
    network.trunk = network.head = torch.nn.Identity()
    move_network(network, device := torch.device("meta"), torch.contiguous_format)

    with device:
        assert network(torch.zeros(2, 1, 8, 8)).device == device
