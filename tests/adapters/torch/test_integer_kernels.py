"""A quantized `.pt2` file lowers to oneDNN's integer kernels, which give the eager program's outputs.

These tests run the graph passes of `torch.compile` without its C++ compiler, which takes a minute.
`python benchmarks/compiled.py resnet20` checks the whole compilation.
"""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from support.framework_process import run_in_framework_process
from support.in_process import run_in_process

NETWORK = Path(__file__).parents[2] / "support" / "skip_net.py"


@pytest.mark.parametrize(
    ("options", "expected_kernels"),
    [
        ({}, {"qconv_pointwise": 4, "qconv2d_pointwise": 2, "qlinear_pointwise": 1}),
        ({"mode": "dynamic"}, {"qlinear_pointwise": 1}),
    ],
)
@run_in_framework_process("torch")
def test_quantized_layers_lower_to_integer_kernels(options, expected_kernels, tmp_path):
    import torch
    import torchao.quantization.pt2e.quantizer.x86_inductor_quantizer  # noqa: F401  (registers the passes)
    from torchao.quantization.pt2e.lowering import lower_pt2e_quantized_to_x86

    # Extreme pixels make adjacent products large, which saturates 8-bit weights on a CPU without VNNI.
    images = np.random.default_rng(0).choice(np.float32([-1, 1]), (40, 8, 8, 3))
    np.savez(tmp_path / "images.npz", x=images)
    quantize = {"stage": "quantize", "name": "int8", **options}
    recipe = {
        "model": {"factory": f"{NETWORK}:SkipNet"},
        "data": {"source": "arrays", "path": str(tmp_path / "images.npz")},
        "stages": [quantize, {"stage": "export", "from": "int8", "formats": ["native"]}],
    }
    run = run_in_process(recipe, tmp_path / "out")
    eager = torch.export.load(run.folder / "torch/int8.pt2").module(check_guards=False)
    batch = torch.tensor(images).movedim(-1, 1).contiguous()

    with torch.no_grad():
        lowered = lower_pt2e_quantized_to_x86(eager, (batch,))
        expected, actual = eager(batch), lowered(batch)

    names = (str(node.target).split(".") for node in lowered.graph.nodes)
    assert Counter(name[1] for name in names if name[0] == "onednn") == expected_kernels
    assert (actual - expected).norm() < 0.01 * (expected - expected.mean(0)).norm()
