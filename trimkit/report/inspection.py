"""Prints the result of `trimkit inspect`."""

from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from trimkit.report.columns import format_count, format_size
from trimkit.report.escaping import escape_unprintable


def print_inspection(info: dict[str, Any], console: Console) -> None:
    sizes = f"{format_size(info['bytes'])}, {format_size(info['compressed_bytes'])} gzipped"
    lines = [
        ("File", f"{info['path']} ({sizes})"),
        *(("Input", _format_tensor(tensor, tensor["layout"].replace("_", " "))) for tensor in info["inputs"]),
        *(("Output", _format_tensor(tensor, _describe_output(tensor))) for tensor in info["outputs"]),
        ("Sparsity", f"{info['sparsity']:.1%}"),
        ("MACs", f"{format_count(info['macs'])}, {info['integer_share']:.1%} in integer kernels"),
    ]
    if info["integer_share"] and info["float_operators"]:
        lines.append(("In float", ", ".join(info["float_operators"])))
    for title, text in lines:
        console.print(Text.assemble((f"{title:<10}", "bold"), escape_unprintable(text)), soft_wrap=True)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for title in ("Layer", "Kind", "Weights", "Sparsity", "MACs", "Runs in"):
        table.add_column(title, justify="left" if title in ("Layer", "Kind") else "right", overflow="fold")
    for layer in info["layers"]:
        numbers = (format_count(layer["weights"]), f"{layer['sparsity']:.1%}", format_count(layer["macs"]))
        arithmetic = "integers" if layer["integer"] else "float"
        table.add_row(Text(escape_unprintable(layer["name"])), layer["kind"], *numbers, arithmetic)
    console.print("", table)


def _describe_output(tensor: dict[str, Any]) -> str:
    text = tensor["kind"] if tensor["task"] == "tensor" else f"{tensor['kind']} for {tensor['task']}"
    return text if tensor["is_batched"] else f"{text}, no batch axis"


def _format_axis(tensor: dict[str, Any], index: int) -> str:
    size = tensor["shape"][index]
    if name := tensor.get("fixed_axes", {}).get(str(index)):
        return f"{size} ({name}, fixed by the format)"
    return tensor["dynamic_axes"].get(str(index)) or ("any" if size is None else str(size))


def _format_tensor(tensor: dict[str, Any], suffix: str) -> str:
    shape = ", ".join(_format_axis(tensor, index) for index in range(len(tensor["shape"])))
    text = f"{tensor['name']}: [{shape}] {tensor['dtype']}"
    if qparams := tensor["quantization"]:
        text += f" (scale {qparams['scale']:.6g}, zero point {qparams['zero_point']})"
    return f"{text}, {suffix}"
