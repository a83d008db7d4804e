"""The recipe's `data` section."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_serializer,
    model_validator,
)

from trimkit.core.errors import InputError
from trimkit.options.base import CodeReference, Options, UserPath, resolve_existing_path

BuiltinDataset = Literal[
    "digits", "iris", "wine", "breast_cancer", "diabetes", "linnerud", "mnist", "fashion_mnist", "cifar10"
]
IDX_PATTERN = "[!.]*idx[1-9]*"
_TABLE_KEYS = ("label", "weight", "drop", "categorical")
# For each source: the keys of which exactly one is required, and the optional keys.
_SOURCE_KEYS = {
    "builtin": (("name",), ()),
    "table": (("path",), ("text", "test_path", "header", "delimiter", "decimal", "encoding", *_TABLE_KEYS)),
    "arrays": (("path",), ("weight", "layout", "preprocess_by_input")),
    "images": (("path",), ("color", "masks")),
    "openml": (("name", "id"), ("version", *_TABLE_KEYS)),
    "python": (("factory",), ("arguments", "batched", "weight", "layout", "preprocess_by_input")),
}
_SHARED_KEYS = ("source", "classes", "split", "preprocess", "augment")

ImageSize = PositiveInt | Annotated[list[PositiveInt], Field(min_length=2, max_length=2)]


class _OneOf(Options):
    """A list entry with one key. A key without settings is written as a plain string."""

    @model_validator(mode="after")
    def _require_one_key(self) -> Self:
        if sum(value is not None for _, value in self) != 1:
            raise ValueError(f"each entry is exactly one of {', '.join(type(self).model_fields)}")
        return self

    @model_serializer(mode="wrap")
    def _serialize_entry(self, serialize: Any) -> Any:
        ((key, value),) = ((key, value) for key, value in serialize(self).items() if value is not None)
        return key if value is True else {key: value}


def _expand_bare_key(entry: Any) -> Any:
    return {entry: True} if isinstance(entry, str) else entry


def _to_list(value: Any) -> Any:
    return value if value is None or isinstance(value, list) else [value]


class NormalizeOptions(Options):
    mean: Annotated[list[float], BeforeValidator(_to_list), Field(min_length=1)] = Field(
        description="Subtracted: one number, or one per channel."
    )
    std: Annotated[list[PositiveFloat], BeforeValidator(_to_list), Field(min_length=1)] = Field(
        description="Divided by: one number, or one per channel."
    )


class ResizeOptions(Options):
    size: ImageSize = Field(description="The short side, or `[height, width]`.")
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"] = Field(
        "bilinear", description="Pillow's filter."
    )
    fit: Literal["cover", "contain"] | None = Field(
        None,
        exclude_if=lambda fit: fit is None,
        description="Keep the aspect ratio: the smallest size that covers `size`, or the largest within it.",
    )


class CenterCropOptions(Options):
    size: ImageSize = Field(description="A square's side, or `[height, width]`.")
    fill: Annotated[
        list[Annotated[int, Field(ge=0, le=255)]] | None, BeforeValidator(_to_list), Field(min_length=1)
    ] = Field(
        None,
        exclude_if=lambda fill: fill is None,
        description="Pads an image that is smaller than `size`: one pixel value, or one per channel.",
    )
    rounding: Literal["nearest", "floor"] = Field(
        "nearest",
        exclude_if=lambda rounding: rounding == "nearest",
        description="Of a fractional offset: `nearest` as in torchvision, or `floor` as in transformers.",
    )


class PreprocessingStep(_OneOf):
    standardize: Literal[True] | None = Field(
        None, description="Zero mean and unit standard deviation, fitted on the training split."
    )
    scale: PositiveFloat | None = Field(None, description="Multiply by this number.")
    normalize: NormalizeOptions | None = Field(None, description="Subtract `mean`, then divide by `std`.")
    resize: ImageSize | ResizeOptions | None = Field(
        None, description="The short side, `[height, width]`, or a mapping with `size` and `interpolation`."
    )
    center_crop: ImageSize | CenterCropOptions | None = Field(
        None,
        description="A square's side, `[height, width]`, or a mapping with `size`, `fill` and `rounding`.",
    )
    pad_to_multiple: PositiveInt | None = Field(
        None,
        description="Pad the bottom and right with zeros, so that height and width are multiples of this.",
    )
    reshape: list[PositiveInt] | None = Field(None, min_length=1, description="The shape of one sample.")
    bgr: Literal[True] | None = Field(None, description="Reverse the order of the channels.")


class RandomCropOptions(Options):
    padding: PositiveInt = Field(4, description="Black pixels added on each side before cropping back.")


class Augmentation(_OneOf):
    random_crop: RandomCropOptions | None = Field(
        None, description="Shift each image by up to `padding` pixels."
    )
    flip: Literal[True] | None = Field(None, description="Flip each image horizontally with probability 0.5.")


PreprocessingSteps = list[
    Annotated[
        PreprocessingStep,
        BeforeValidator(
            _expand_bare_key, json_schema_input_type=PreprocessingStep | Literal["standardize", "bgr"]
        ),
    ]
]
Augmentations = list[
    Annotated[
        Augmentation, BeforeValidator(_expand_bare_key, json_schema_input_type=Augmentation | Literal["flip"])
    ]
]
ClassList = list[str | bool | int | float]
ColumnSelectors = Annotated[list[str | int] | None, BeforeValidator(_to_list)]


class SplitOptions(Options):
    test: float = Field(0.2, ge=0, lt=1, description="The test fraction, if the source has no test split.")
    validation: float = Field(
        0.1, ge=0, lt=1, description="The validation fraction of the rest, if the source has no such split."
    )
    group: str | int | None = Field(
        None, description="A column, or an array of the `.npz`. Samples that share its value stay together."
    )
    seed: NonNegativeInt = Field(0, description="The split's seed, independent of the recipe's `seed`.")


class DataOptions(Options):
    source: Literal["builtin", "table", "arrays", "images", "openml", "python"] = Field(
        description="The kind of data source."
    )
    name: str | None = Field(None, description="`builtin` and `openml`: the data set's name.")
    id: PositiveInt | None = Field(None, description="`openml`: the data set's ID.")
    version: PositiveInt | None = Field(None, description="`openml`: the version of `name`.")
    path: UserPath | None = Field(
        None, description="A CSV, TSV, Parquet or ARFF table; an `.npz` or IDX directory; an image directory."
    )
    test_path: UserPath | None = Field(None, description="`table`: a second table, for testing.")
    masks: UserPath | None = Field(
        None, description="`images`: a directory with a mask file for each image, at the same relative path."
    )
    label: str | int | Annotated[list[str | int], Field(min_length=1)] | None = Field(
        None,
        description="The target columns, by name, index from 0 or `*` pattern. Unset, a table has no labels.",
    )
    text: Annotated[
        Annotated[list[str | int], Field(min_length=1, max_length=2)] | None,
        BeforeValidator(_to_list, json_schema_input_type=str | int | list[str | int] | None),
    ] = Field(
        None, description="`table`: the text column, or two columns for pairs, by name or index from 0."
    )
    weight: str | int | None = Field(
        None, description="A column, or an array of the `.npz`: sample weights for training and metrics."
    )
    drop: ColumnSelectors = Field(None, description="Columns to exclude, by name or index.")
    categorical: ColumnSelectors = Field(None, description="Numeric columns to one-hot encode.")
    header: bool | None = Field(None, description="Whether a row names the columns. Unset, it is detected.")
    delimiter: str | None = Field(
        None, min_length=1, max_length=1, description="`table`: the cell separator. Unset, it is detected."
    )
    decimal: Literal[".", ","] | None = Field(
        None, description="`table`: the decimal mark. Unset, it is detected."
    )
    encoding: str | None = Field(None, description="`table`: the text encoding; UTF-8 if unset.")
    layout: Literal["channels_last", "channels_first"] | None = Field(
        None, description="How arrays are stored. Unset: channels-last, but first for PyTorch's images."
    )
    color: Literal["rgb", "grey"] | None = Field(
        None, description="`images`: three channels or one. Unset, `grey` only if every image is."
    )
    factory: CodeReference | None = Field(
        None, description="`python`: `file.py:function`, which returns the samples of each split."
    )
    arguments: dict[str, Any] | None = Field(None, description="Keyword arguments for `factory`.")
    batched: bool | None = Field(
        None, description="`python`: whether an iterable yields batches or samples. Unset, it is detected."
    )
    classes: ClassList | str | dict[str, ClassList] | None = Field(
        None,
        description="The classes in the model's order: a list, a file of names, or lists by target.",
    )
    split: SplitOptions = Field(
        default_factory=lambda: SplitOptions.model_validate({}), description="How the samples are split."
    )
    preprocess: PreprocessingSteps | None = Field(
        None, description="Steps from raw samples to model input, in order."
    )
    preprocess_by_input: dict[str, PreprocessingSteps] | None = Field(
        None, description="Steps for individual named inputs, instead of `preprocess`."
    )
    augment: Augmentations = Field([], description="Random augmentation of training images.")

    @field_validator("classes")
    @classmethod
    def _resolve_class_file(cls, classes: Any, info: ValidationInfo) -> Any:
        return resolve_existing_path(classes, info) if isinstance(classes, str) else classes

    @model_validator(mode="after")
    def _validate_source_keys(self) -> Self:
        required, optional = _SOURCE_KEYS[self.source]
        present_keys = [key for key, value in self if value is not None and key not in _SHARED_KEYS]
        for key in present_keys:
            if key not in required + optional:
                keys = ", ".join(required + optional)
                raise ValueError(f"`{key}` does not belong to `source: {self.source}`, which takes {keys}")
        if sum(key in present_keys for key in required) != 1:
            keys = " or ".join(f"`{key}`" for key in required)
            raise ValueError(f"`source: {self.source}` needs {'either ' * (len(required) > 1)}{keys}")
        names = get_args(BuiltinDataset)
        if self.source == "builtin" and self.name not in names:
            raise ValueError(f"no built-in data set has the `name` '{self.name}'; choose {', '.join(names)}")
        if self.split.group is not None and self.source in ("builtin", "images"):
            raise ValueError(f"`split.group` names a column, and `source: {self.source}` has none")
        return self

    def list_user_paths(self) -> list[str]:
        """Return the files and directories whose content determines the prepared data."""
        return [
            path for path in (self.path, self.test_path, self.masks, self.classes) if isinstance(path, str)
        ]


def infer_data_section(path: Path) -> dict[str, Any]:
    """Return the `data` section that `--data PATH` is short for."""
    if not path.exists():
        raise InputError(f"no such file or directory: {path}")
    if path.is_dir():
        source = "arrays" if any(file.is_file() for file in path.glob(IDX_PATTERN)) else "images"
    else:
        source = "arrays" if path.suffix.lower() in (".npz", ".npy") else "table"
    return {"source": source, "path": str(path.resolve())}
