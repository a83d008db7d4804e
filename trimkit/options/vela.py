"""The recipe key `vela`: the Ethos-U system that `target: ethos_u` compiles for."""

from typing import Literal

from pydantic import Field, PositiveInt

from trimkit.options.base import Options, UserPath

AcceleratorName = Literal[
    "ethos-u55-32",
    "ethos-u55-64",
    "ethos-u55-128",
    "ethos-u55-256",
    "ethos-u65-256",
    "ethos-u65-512",
    "ethos-u85-128",
    "ethos-u85-256",
    "ethos-u85-512",
    "ethos-u85-1024",
    "ethos-u85-2048",
]


class VelaOptions(Options):
    accelerator: AcceleratorName = Field(
        "ethos-u55-128", description="The NPU and its MACs per cycle. A compiled file runs on no other."
    )
    config_file: UserPath | None = Field(None, description="Your board's `.ini` file; unset, Arm's.")
    system_config: str | None = Field(
        None, description="A `System_Config` of that file; unset, Arm's 500 MHz system with SRAM and flash."
    )
    memory_mode: str = Field("Shared_Sram", description="A `Memory_Mode` of that file.")
    optimize: Literal["performance", "size"] = Field(
        "performance", description="Minimize the cycle count, or the arena."
    )
    arena_cache_bytes: PositiveInt | None = Field(
        None, description="The SRAM that `optimize: performance` may use."
    )
