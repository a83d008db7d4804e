"""The `preprocessing` section of a manifest and of data.json."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

StepSpec = str | dict[str, Any]
"""A preprocessing or augmentation step in recipe notation: `NAME` or `{NAME: settings}`."""
_OMIT_NONE = Field(exclude_if=lambda value: value is None)


class InputPreprocessing(BaseModel, defer_build=True):
    shape: tuple[int, ...]
    """The shape of one raw sample, channels-last."""
    dtype: Annotated[str | None, _OMIT_NONE] = None
    layout: Annotated[Literal["channels_last", "channels_first"] | None, _OMIT_NONE] = None
    """The layout of raw arrays."""
    takes_image_files: Annotated[bool | None, _OMIT_NONE] = None
    """False if raw samples are not 0-255 pixels, so that the scale of an image file is unknown."""
    bit_depth: Annotated[int | None, _OMIT_NONE] = None
    """16 if the samples are full-range 16-bit images."""
    steps: list[StepSpec] = []


class TableFeature(BaseModel, defer_build=True):
    name: str
    fill: float | str = 0.0
    """The replacement for a missing value: the median, or the most frequent category."""
    categories: Annotated[list[str] | None, _OMIT_NONE] = None
    """The one-hot categories, or None for a numeric feature."""

    @property
    def width(self) -> int:
        return 1 if self.categories is None else len(self.categories)


class TableSchema(BaseModel, defer_build=True):
    """The format of the training table, and its features in model order."""

    columns: list[str]
    header: bool = True
    decimal: str = "."
    encoding: str | None = None
    units: list[str] | None = None
    """The row below the header, if it was skipped as units."""
    label: str | list[str] | None = None
    weight: Annotated[str | None, _OMIT_NONE] = None
    features: list[TableFeature] = []

    @property
    def label_names(self) -> list[str]:
        return [self.label] if isinstance(self.label, str) else self.label or []

    @property
    def feature_names(self) -> list[str]:
        return [feature.name for feature in self.features]


class PreprocessingSpec(BaseModel, defer_build=True):
    table: Annotated[TableSchema | None, _OMIT_NONE] = None
    """Applied before the steps of `inputs`."""
    text: Annotated[TableSchema | None, _OMIT_NONE] = None
    """The table of a text model. Its features are the columns that are tokenized."""
    inputs: dict[str, InputPreprocessing] = {}


def parse_step(step: StepSpec) -> tuple[str, Any]:
    """Return the name and the settings of `step`."""
    return (step, None) if isinstance(step, str) else next(iter(step.items()))
