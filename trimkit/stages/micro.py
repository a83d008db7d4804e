"""The tasks and checks for the microcontroller targets: TFLite Micro and Vela."""

from pathlib import Path

from trimkit.core import progress
from trimkit.core.manifest import (
    COMPILED_FILE_NAME,
    MICRO_FILE_NAME,
    MicroRequirements,
)
from trimkit.core.targets import TargetName
from trimkit.formats.tflite.micro import interpreter
from trimkit.formats.tflite.micro.model import MicroModel
from trimkit.formats.tflite.micro.operators import NPU_ONLY_OPERATORS
from trimkit.formats.tflite.micro.validation import validate_kernels
from trimkit.formats.tflite.micro.vela import compile_with_vela
from trimkit.options.jobs import VelaJobOptions
from trimkit.stages.job import Job
from trimkit.stages.model_files import find_model_path


def measure_requirements(path: Path, target: TargetName) -> MicroRequirements:
    """Check that the file at `path` runs on `target`, on the interpreter where that is possible."""
    model = MicroModel(path)
    npu_operators = [name for name in model.operators if name in NPU_ONLY_OPERATORS and target == "ethos_u"]
    validate_kernels(model.file, npu_operators)
    requirements = model.estimate_requirements()
    if npu_operators:
        progress.add_note(
            f"only the NPU has an integer kernel for {', '.join(npu_operators)}, so the file was checked "
            "and scored on LiteRT, and a device needs its compiled form"
        )
    elif not interpreter.is_interpreter_installed():
        progress.add_note(
            "the file was not run on TFLite Micro, and its arena size is an upper bound. "
            'To check and measure it, install the `micro` extra: pip install ".[micro]"'
        )
    else:
        requirements.arena_bytes = interpreter.measure_arena_bytes(model)
        requirements.is_arena_measured = True
    return requirements


def compile_for_ethos_u(job: Job[VelaJobOptions]) -> None:
    source_path, options = find_model_path(job.inputs["export"]), job.options.vela
    requirements = compile_with_vela(source_path, job.output_directory / COMPILED_FILE_NAME, options)
    job.write_json(MICRO_FILE_NAME, requirements.model_dump())
    report = requirements.ethos_u
    assert report
    memory = ", ".join(f"{count:,} bytes of {area}" for area, count in report.memory_bytes.items())
    cpu_operators = ", ".join(f"{count} {name}" for name, count in report.cpu_operators.items())
    progress.add_note(
        f"Vela estimates {report.cycles:,} cycles on {report.accelerator} ({report.memory_mode}), with "
        f"{memory or 'no NPU memory'}. "
        f"Operators on the CPU, whose cycles it omits: {cpu_operators or 'none'}."
    )
