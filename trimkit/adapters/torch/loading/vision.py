"""Adapts torchvision's segmentation and detection modules to one image batch in, and tensors out."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import nn

from trimkit.core import progress
from trimkit.core.errors import InputError
from trimkit.core.signature import Signature, TensorSpec

AUXILIARY_HEAD = "aux_classifier"
"""The head of FCN and DeepLabV3 that only contributes to their original training loss."""
_MIN_PIXEL_PEAK = 16
"""Samples with larger values hold 0-255 pixels, since neither 0-1 nor normalized ones reach it."""

type DetectorInput = dict[str, float]
"""The `height`, `width` and `pixel_scale` of a detector's input."""


def _get_family(network: nn.Module) -> str:
    """Return the torchvision module that defines `forward`; "" if a subclass overrides it."""
    module_name = getattr(type(network).forward, "__module__", None) or ""
    return module_name.removeprefix("torchvision.models.") if module_name.startswith("torchvision.") else ""


def is_segmenter(network: nn.Module) -> bool:
    return _get_family(network).startswith("segmentation.")


def is_detector(network: nn.Module) -> bool:
    """Whether `network` is a single-stage detector. Raise InputError for a two-stage one."""
    if (family := _get_family(network)) == "detection.generalized_rcnn":
        raise create_two_stage_error(type(network).__name__)
    return family in ("detection.ssd", "detection.retinanet", "detection.fcos")


def create_two_stage_error(name: str) -> InputError:
    return InputError(
        f"{name} is a two-stage detector: its second stage runs on proposals from non-maximum suppression, "
        "so it has no fixed outputs before that step. Use a single-stage detector (SSD, SSDLite, RetinaNet, "
        "FCOS), or compress its `backbone` alone through `model.factory`."
    )


def describe_detector_input(network: nn.Module, sample: Mapping[str, np.ndarray]) -> DetectorInput:
    images, *others = sample.values()
    mean = network.transform.image_mean
    if others or images.ndim != 4 or images.shape[-1] != len(mean):
        shapes = [list(array.shape[1:]) for array in sample.values()]
        raise InputError(
            f"{type(network).__name__} takes one image with {len(mean)} channels, but the data has {shapes} "
            "(channels last). Check `data.layout` and `data.color`."
        )
    has_raw_pixels = images.max() > _MIN_PIXEL_PEAK and max(mean) <= 1
    if has_raw_pixels:
        progress.add_note(
            "the samples are 0-255 pixels, so the detector's files scale them to 0-1 themselves"
        )
    return {
        "height": images.shape[1],
        "width": images.shape[2],
        "pixel_scale": 1 / 255 if has_raw_pixels else 1,
    }


def adapt_network(network: nn.Module, detector_input: DetectorInput | None) -> nn.Module:
    """Return `network`, or a module with the same state dict that `describe_outputs` accepts."""
    if detector_input:
        size = int(detector_input["height"]), int(detector_input["width"])
        return SingleStageDetector(network, size, detector_input["pixel_scale"]).eval()
    if is_segmenter(network) and hasattr(network, AUXILIARY_HEAD):
        setattr(network, AUXILIARY_HEAD, None)
    return network


def free_image_size(network: nn.Module, inputs: tuple[TensorSpec, ...]) -> tuple[TensorSpec, ...]:
    """Return `inputs`, with a dynamic height and width for a segmentation network, which takes any size."""
    if not is_segmenter(network):
        return inputs
    return (inputs[0].model_copy(update={"dynamic_axes": {0: "height", 1: "width"}}),)


def declare_tasks(network: nn.Module, signature: Signature) -> Signature:
    """Return `signature` with the task that the class of the adapted `network` implies, if any."""
    if isinstance(network, SingleStageDetector):
        update = {"task": "tensor", "kind": "values", "channels_first": False, "is_task_declared": True}
    elif is_segmenter(network):
        task = "classification" if signature.outputs[0].shape[0] > 1 else "tensor"
        update = {"task": task, "kind": "logits", "channels_first": True}
    else:
        return signature
    outputs = tuple(spec.model_copy(update=update) for spec in signature.outputs)
    return signature.model_copy(update={"outputs": outputs})


class SingleStageDetector(nn.Module):
    """SSD, RetinaNet or FCOS for one image size, up to the score threshold and non-maximum suppression.

    It returns `boxes` (batch, anchors, 4) as x1, y1, x2, y2 in input pixels, and `scores` (batch, anchors,
    classes).
    """

    def __init__(self, detector: nn.Module, image_size: tuple[int, int], pixel_scale: float) -> None:
        super().__init__()
        self.backbone, self.head = detector.backbone, detector.head
        self.family, self.box_coder = _get_family(detector), detector.box_coder
        transform = detector.eval().transform
        with torch.no_grad():
            images, _ = transform([torch.zeros(len(transform.image_mean), *image_size)])
            (anchors,) = detector.anchor_generator(images, self._compute_features(images.tensors))
        self.image_size, self.resized_size = image_size, tuple(images.image_sizes[0])
        self.padding = tuple(np.subtract(images.tensors.shape[2:], self.resized_size).tolist())
        image_limits, resized_limits = (
            torch.tensor(size[::-1] * 2) for size in (image_size, self.resized_size)
        )
        # Decoding is linear in the anchors, so rescaling them gives boxes in input pixels.
        top_left, bottom_right = (anchors * image_limits / resized_limits)[None].chunk(2, -1)
        constants = {
            "mean": torch.tensor(transform.image_mean)[:, None, None] / pixel_scale,
            "inverse_std": pixel_scale / torch.tensor(transform.image_std)[:, None, None],
            "anchor_centers": (top_left + bottom_right) / 2,
            "anchor_sizes": bottom_right - top_left,
            "box_limits": image_limits,
        }
        for name, tensor in constants.items():
            self.register_buffer(name, tensor.float(), persistent=False)

    def forward(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        images = (images - self.mean) * self.inverse_std
        if self.resized_size != self.image_size:
            images = nn.functional.interpolate(images, self.resized_size, mode="bilinear")
        if any(self.padding):
            images = nn.functional.pad(images, (0, self.padding[1], 0, self.padding[0]))
        predictions = self.head(self._compute_features(images))
        boxes = self._decode_boxes(predictions["bbox_regression"])
        return {
            "boxes": torch.minimum(boxes.relu(), self.box_limits),
            "scores": self._decode_scores(predictions),
        }

    def _compute_features(self, images: torch.Tensor) -> list[torch.Tensor]:
        features = self.backbone(images)
        return [features] if isinstance(features, torch.Tensor) else list(features.values())

    def _decode_scores(self, predictions: Mapping[str, torch.Tensor]) -> torch.Tensor:
        logits = predictions["cls_logits"]
        if self.family == "detection.ssd":
            return logits.softmax(-1)
        if self.family == "detection.fcos":
            return (logits.sigmoid() * predictions["bbox_ctrness"].sigmoid()).sqrt()
        return logits.sigmoid()

    def _decode_boxes(self, offsets: torch.Tensor) -> torch.Tensor:
        """The box coders of torchvision take one image at a time, and their exports have five axes."""
        first, second = offsets[..., :2], offsets[..., 2:]
        centers, sizes = self.anchor_centers, self.anchor_sizes
        if self.family == "detection.fcos":
            return torch.cat([centers - first * sizes, centers + second * sizes], -1)
        weights = torch.tensor(self.box_coder.weights, dtype=sizes.dtype, device=sizes.device)
        centers = centers + first * (sizes / weights[:2])
        half_sizes = (second / weights[2:]).clamp(max=self.box_coder.bbox_xform_clip).exp() * (sizes / 2)
        return torch.cat([centers - half_sizes, centers + half_sizes], -1)
