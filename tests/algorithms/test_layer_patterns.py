from types import SimpleNamespace

import pytest

from trimkit.algorithms.layer_patterns import match_excluded_nodes
from trimkit.core.errors import InputError

STEM, CONV, INNER, FC = LAYERS = (
    "functional/stem/convolution",
    "functional/conv1/convolution/biased",
    "functional/block/conv2/convolution#2",
    "functional/fc/MatMul",
)
FLATTEN = "functional/flatten/Reshape_parts/Reshape"
GRAPH = SimpleNamespace(
    layers=dict.fromkeys(LAYERS), nodes=[SimpleNamespace(name=name) for name in (*LAYERS, FLATTEN)]
)


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [("conv*", {CONV}), ("conv2", {INNER}), ("f*", {FC, FLATTEN}), ("block", {INNER}), (STEM, {STEM})],
)
def test_patterns_match_layer_names_before_node_names(pattern, expected):
    assert match_excluded_nodes(GRAPH, [pattern]) == expected


@pytest.mark.parametrize(
    ("pattern", "message"), [("*", "leaves no layer"), ("head", "are: stem, conv1, block/conv2#2, fc$")]
)
def test_pattern_that_matches_all_or_no_layers_is_rejected(pattern, message):
    with pytest.raises(InputError, match=message):
        match_excluded_nodes(GRAPH, [pattern])
