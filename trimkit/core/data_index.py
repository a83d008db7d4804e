"""data.json, the index of a prepared data directory."""

import json
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from trimkit.core.preprocessing_spec import PreprocessingSpec, StepSpec
from trimkit.core.signature import TargetSpec

_FILE_NAME = "data.json"


class DataIndex(BaseModel, defer_build=True):
    classes: list[str] | None
    """None unless the only target is one class per sample."""
    class_names: list[str] | None
    """Equal to `classes`, but also set for other data if the recipe lists the classes."""
    target_specs: dict[str, TargetSpec]
    inferred_class_keys: list[str]
    """The targets whose class list was inferred from their labels."""
    preprocessing: PreprocessingSpec
    augment: list[StepSpec]
    split: dict[str, int | float | str | None]
    """The recipe's `data.split` section."""
    sizes: dict[str, int]
    """The sample count of each split."""
    test_digest: str
    declared_layout: str | None = None
    """The recipe's `data.layout`."""

    @classmethod
    def read(cls, directory: Path) -> Self:
        return cls.model_validate(json.loads((directory / _FILE_NAME).read_bytes()))

    def write(self, directory: Path) -> None:
        (directory / _FILE_NAME).write_text(json.dumps(self.model_dump()))
