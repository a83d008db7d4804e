"""Matches the glob patterns of `exclude` against layer names."""

import re
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase

from trimkit.algorithms.quantization.graph import ModelGraph
from trimkit.core.errors import InputError

_SEPARATORS = str.maketrans(".#", "//")
"""Treats PyTorch's `.` and the `#` that numbers a repeated name as path separators."""
_CONVERTED_NAME = re.compile(r"[^/]*/(?P<layer>.+?)/[^/]+?(_parts/.*|/biased)?(?P<repeat>#\d+)?")
"""Converters name a node `model/layer/operator`."""
_MAX_LISTED_LAYERS = 40


def get_layer_name(node_name: str) -> str:
    """Return the name of a node's layer in the source model."""
    match = _CONVERTED_NAME.fullmatch(node_name)
    return match["layer"] + (match["repeat"] or "") if match else node_name


def match_excluded_layers(names: Collection[str], patterns: list[str]) -> set[str]:
    return _match_patterns([{name: name for name in names}], patterns, list(names))


def match_excluded_nodes(graph: ModelGraph, patterns: list[str]) -> frozenset[str]:
    """Try layer names before node names, so that `conv*` does not match every `convolution` operator."""
    node_names = {node.name: node.name for node in graph.nodes}
    layer_names = {name: get_layer_name(name) for name in node_names}
    excluded = _match_patterns([layer_names, node_names], patterns, [*map(get_layer_name, graph.layers)])
    if excluded and excluded.issuperset(graph.layers):
        raise InputError(f"`exclude: [{', '.join(patterns)}]` leaves no layer to quantize")
    return frozenset(excluded)


def _match_patterns(schemes: Sequence[Mapping[str, str]], patterns: list[str], layers: list[str]) -> set[str]:
    """Each pattern uses the first of the naming `schemes` in which it has a match. Errors list `layers`."""
    matched: set[str] = set()
    for pattern in patterns:
        matches = next(filter(None, (_match_pattern(labels, pattern) for labels in schemes)), None)
        if matches is None:
            listed = ", ".join(layers[:_MAX_LISTED_LAYERS]) + ", ..." * (len(layers) > _MAX_LISTED_LAYERS)
            raise InputError(f"`exclude` pattern '{pattern}' matches no layer. The layers are: {listed}")
        matched |= matches
    return matched


def _match_pattern(labels: Mapping[str, str], pattern: str) -> set[str]:
    """Return the keys of `labels` whose leading components match `pattern`, or else any inner components."""
    paths = {name: f"{label.translate(_SEPARATORS)}/" for name, label in labels.items()}
    glob = f"{pattern.translate(_SEPARATORS)}/*"
    prefix_matches = {name for name, path in paths.items() if fnmatchcase(path, glob)}
    return prefix_matches or {name for name, path in paths.items() if fnmatchcase(path, f"*/{glob}")}
