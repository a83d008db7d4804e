"""Compiles a full-integer TFLite file for an Ethos-U NPU, with Arm's Vela."""

import csv
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from trimkit.core.errors import StageError
from trimkit.core.manifest import EthosUReport, MicroRequirements
from trimkit.formats.tflite.flatbuffer import decode_name
from trimkit.formats.tflite.micro.model import MicroModel
from trimkit.formats.tflite.micro.operators import NPU_OPERATOR
from trimkit.formats.tflite.micro.validation import validate_kernels
from trimkit.options.vela import VelaOptions

_DEFAULT_CONFIG_FILE = "Arm/vela.ini"
"""Relative to Vela's own `config_files` directory."""
_DEFAULT_SYSTEM_CONFIGS = {
    "u55": "Ethos_U55_High_End_Embedded",
    "u65": "Ethos_U65_Embedded",
    "u85": "Ethos_U85_SYS_Flash_High",
}
_MEMORY_AREAS = ("sram", "dram", "on_chip_flash", "off_chip_flash")


def compile_with_vela(source_path: Path, compiled_path: Path, options: VelaOptions) -> MicroRequirements:
    """Write `compiled_path`, and return its requirements with Vela's estimates."""
    with tempfile.TemporaryDirectory(dir=compiled_path.parent) as directory:
        _run_vela(source_path, Path(directory), options)
        Path(directory, f"{source_path.stem}_vela.tflite").move(compiled_path)
        with next(Path(directory).glob("*_summary_*.csv")).open(encoding="utf-8", newline="") as stream:
            summary = next(csv.DictReader(stream))
    model = MicroModel(compiled_path)
    validate_kernels(model.file)
    if _list_io_names(model) != _list_io_names(MicroModel(source_path)):
        raise StageError("Vela changed the inputs or outputs of the model; remove any that are unused")
    file = model.file
    operators = (operator for graph in file.model.subgraphs for operator in graph.operators)
    cpu_operators = (op for op in operators if file.get_custom_name(op) != NPU_OPERATOR)
    memory_bytes = {area: round(1024 * float(summary[f"{area}_memory_used"])) for area in _MEMORY_AREAS}
    report = EthosUReport(
        accelerator=options.accelerator,
        system_config=summary["system_config"],
        memory_mode=summary["memory_mode"],
        bytes=len(model.content),
        cycles=round(float(summary["cycles_total"])),
        latency_ms=1000 * float(summary["inference_time"]),
        memory_bytes={area: byte_count for area, byte_count in memory_bytes.items() if byte_count},
        cpu_operators=Counter(sorted(map(file.get_operator_type, cpu_operators))),
    )
    return model.estimate_requirements().model_copy(update={"ethos_u": report})


def _list_io_names(model: MicroModel) -> list[str]:
    graph = model.file.graph
    return [decode_name(graph.tensors[index]) for index in (*graph.inputs, *graph.outputs)]


def _run_vela(source_path: Path, output_directory: Path, options: VelaOptions) -> None:
    """Use the command line, which is Vela's only public interface for a whole model."""
    arguments = {
        "output-dir": output_directory,
        "accelerator-config": options.accelerator,
        "config": options.config_file or _DEFAULT_CONFIG_FILE,
        "system-config": options.system_config or _DEFAULT_SYSTEM_CONFIGS[options.accelerator.split("-")[1]],
        "memory-mode": options.memory_mode,
        "optimise": options.optimize.capitalize(),
        "arena-cache-size": options.arena_cache_bytes,
    }
    command = [sys.executable, "-P", "-m", "ethosu.vela", str(source_path)]
    command += [f"--{name}={value}" for name, value in arguments.items() if value is not None]
    process = subprocess.run(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    if process.returncode:
        lines = process.stdout.decode(errors="replace").strip().splitlines()
        raise StageError(f"Vela failed with exit status {process.returncode}: {''.join(lines[-1:])[:400]}")
