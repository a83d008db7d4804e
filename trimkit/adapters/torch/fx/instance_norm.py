"""Restores `instance_norm` in the JSON graph of a decomposed `.pt2` archive.

Decomposition reshapes (N, C, ...) to (1, N * C, ...), repeats the parameters N times, applies batch
normalization and reshapes back. That form fixes the batch size, and does not convert with a dynamic one.
"""

from typing import Any

type SerializedNode = dict[str, Any]

_VIEW, _REPEAT = "torch.ops.aten.view.default", "torch.ops.aten.repeat.default"
_PARAMETERS = ("weight", "bias", "running_mean", "running_var")


def restore_instance_norms(
    nodes: list[SerializedNode], tensor_values: dict[str, Any]
) -> list[SerializedNode]:
    """Return `nodes` with the last reshape of each such pattern replaced by `instance_norm`."""
    producers = {_get_tensor_name(node["outputs"][0]): node for node in nodes if node["outputs"]}
    return [_match_instance_norm(node, producers, tensor_values) or node for node in nodes]


def _match_instance_norm(
    last: SerializedNode, producers: dict[str, SerializedNode], tensor_values: dict[str, Any]
) -> SerializedNode | None:
    def get_producer(argument: dict[str, Any], target_prefix: str) -> SerializedNode | None:
        producer = producers.get(name) if (name := _get_tensor_name(argument)) else None
        return producer if producer and producer["target"].startswith(target_prefix) else None

    def get_sizes(argument: dict[str, Any]) -> list[Any]:
        return tensor_values[_get_tensor_name(argument)]["sizes"]

    if last["target"] != _VIEW:
        return None
    norm = get_producer(_get_first_input(last), "torch.ops.aten._native_batch_norm_legit")
    first = norm and get_producer(_get_first_input(norm), _VIEW)
    if not norm or not first:
        return None
    source = _get_first_input(first)
    sizes, merged_sizes = get_sizes(source), get_sizes(_get_first_input(norm))
    is_round_trip = len(sizes) > 2 and get_sizes(last["outputs"][0]) == sizes
    if not is_round_trip or merged_sizes[0] != {"as_int": 1} or merged_sizes[2:] != sizes[2:]:
        return None
    arguments = {entry["name"]: entry["arg"] for entry in norm["inputs"]} | {"input": source}
    parameter_names = [name for name in _PARAMETERS if "as_tensor" in arguments.get(name, {})]
    for name in parameter_names:
        if not (repeat := get_producer(arguments[name], _REPEAT)):
            return None
        arguments[name] = _get_first_input(repeat)
    arguments["use_input_stats"] = {"as_bool": "running_mean" not in parameter_names}
    arguments["cudnn_enabled"] = {"as_bool": False}
    inputs = [{"name": name, "arg": argument} for name, argument in arguments.items()]
    return {"target": "torch.ops.aten.instance_norm.default", "inputs": inputs, "outputs": last["outputs"]}


def _get_first_input(node: SerializedNode) -> dict[str, Any]:
    return node["inputs"][0]["arg"]


def _get_tensor_name(argument: dict[str, Any]) -> str:
    return argument.get("as_tensor", {}).get("name", "")
