"""The recipe's `model` section."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, PositiveInt, Strict, ValidationInfo, model_validator

from trimkit.options.base import CodeReference, Options, UserPath, resolve_existing_path

Initializer = Literal[
    "glorot_uniform", "glorot_normal", "he_uniform", "he_normal", "lecun_uniform", "lecun_normal"
]
IMAGENET_CLASS_COUNT = 1000
# timm's tags end in the last training data set. Every other hub classifier is trained on ImageNet-1k.
_IMAGENET_CHECKPOINT = re.compile(r"(keras|torchvision):.*|timm:([^.]*|.*in1k(_\d+)?)")
HUGGINGFACE_PREFIX = "hf:"
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@.+)?")


def _resolve_hub_directory(reference: str, info: ValidationInfo) -> str:
    """Make the path in `hf:PATH` absolute. An existing directory takes precedence over an equal id."""
    location = reference.removeprefix(HUGGINGFACE_PREFIX)
    if location == reference or not info.context:
        return reference
    if not location:
        raise ValueError("expected hf:NAME or hf:PATH")
    is_override = reference in info.context.get("override_strings", ())
    if is_override and Path(location).expanduser().is_dir():
        location = str(Path(location).expanduser().absolute())
    if _HUB_ID.fullmatch(location) and not (info.context["directory"] / location).is_dir():
        return reference
    if not Path(path := resolve_existing_path(location, info)).is_dir():
        raise ValueError(f"{path} is a file; give the directory that holds config.json")
    return HUGGINGFACE_PREFIX + path


class ModelOptions(Options):
    architecture: Literal["mlp", "small_cnn", "resnet18_cifar", "resnet20"] | None = Field(
        None, description="A built-in network, identical in both frameworks."
    )
    file: UserPath | None = Field(
        None, description="A `.keras`, `.h5`, `.pt2`, float `.onnx` or `.tflite` file, or a SavedModel."
    )
    factory: CodeReference | None = Field(
        None, description="`file.py:name` or `package.module:name`, which returns the model."
    )
    pretrained: Annotated[str, AfterValidator(_resolve_hub_directory)] | None = Field(
        None, description="`hf:NAME`, `hf:PATH`, `timm:NAME`, `torchvision:NAME` or `keras:NAME`."
    )
    weights: UserPath | None = Field(None, description="A checkpoint to load, strictly. Not with `file`.")
    arguments: dict[str, Any] = Field({}, description="Keyword arguments for `factory`.")
    num_classes: PositiveInt | None = Field(
        None,
        description="Outputs of an `architecture`, or of a new, untrained head on a `pretrained` model.",
    )
    hidden: list[PositiveInt] | None = Field(None, description="Layer widths of `mlp`; 64, 32, 32 if unset.")
    initializer: Initializer | None = Field(
        None, description="For an `architecture`; unset, He for convolutions and Glorot for dense layers."
    )
    input_shape: list[PositiveInt] | None = Field(
        None, description="The sample shape, channels-last. Required only without data."
    )
    dynamic_axes: dict[str, dict[Annotated[PositiveInt, Strict(False)], str]] = Field(
        {}, description="`{INPUT: {AXIS_INDEX: AXIS_NAME}}`: axes to free, indexed as the model takes them."
    )

    @model_validator(mode="after")
    def _validate_keys(self) -> Self:
        sources = [key for key in ("architecture", "file", "factory", "pretrained") if getattr(self, key)]
        if len(sources) != 1:
            detail = f"; found {' and '.join(sources)}" if sources else ""
            raise ValueError(f"give exactly one of architecture, file, factory and pretrained{detail}")
        conflicts = {
            "`weights` cannot be combined with `file`": self.weights and self.file,
            "`arguments` needs `factory`": self.arguments and not self.factory,
            "`hidden` needs `architecture: mlp`": self.hidden is not None and self.architecture != "mlp",
            "`initializer` needs `architecture`": self.initializer and not self.architecture,
            "`num_classes` needs `pretrained` or `architecture`": self.num_classes
            and (self.file or self.factory),
        }
        for message, has_conflict in conflicts.items():
            if has_conflict:
                raise ValueError(message)
        return self

    @property
    def is_huggingface(self) -> bool:
        return (self.pretrained or "").startswith(HUGGINGFACE_PREFIX)

    @property
    def hub_directories(self) -> tuple[str, ...]:
        """The directory of `pretrained: hf:PATH`, if any."""
        location = (self.pretrained or "").removeprefix(HUGGINGFACE_PREFIX)
        return (location,) if self.is_huggingface and Path(location).is_absolute() else ()

    @property
    def is_trained(self) -> bool:
        """Whether the model has trained weights."""
        return bool(self.file or self.pretrained or self.weights)

    @property
    def replaces_head(self) -> bool:
        """Whether `num_classes` replaces the head of a `pretrained` model with random weights."""
        if not (self.pretrained and self.num_classes) or self.weights:
            return False
        return not (
            self.num_classes == IMAGENET_CLASS_COUNT and _IMAGENET_CHECKPOINT.fullmatch(self.pretrained)
        )
