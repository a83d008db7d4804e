"""Pretrained models from timm and torchvision."""

import math
import re
from typing import Any

from torch import nn

from trimkit.adapters.torch.loading.vision import create_two_stage_error
from trimkit.core.errors import InputError, summarize_error
from trimkit.core.signature import Signature


def get_input_shape(reference: str) -> tuple[int, int, int]:
    """Return the channels-last image shape that the checkpoint was trained on."""
    hub, _, name = reference.partition(":")
    if hub == "timm":
        channels, height, width = _get_timm_config(name).input_size
        return height, width, channels
    transform = _get_torchvision_weights(name).transforms()
    if _get_torchvision_task(name) == "detection":
        side = _get_detector_side(name)
    else:
        side = getattr(transform, "crop_size", transform.resize_size)[0]
    return side, side, 3


def get_class_count(reference: str) -> int:
    """Return the number of outputs of the checkpoint's own head; 0 if it has no head."""
    hub, _, name = reference.partition(":")
    if hub == "timm":
        return _get_timm_config(name).num_classes
    return len(_get_torchvision_weights(name).meta["categories"])


def name_classes(reference: str, signature: Signature) -> Signature:
    """Return `signature` with the class names of a segmentation or detection checkpoint, if they fit."""
    hub, _, name = reference.partition(":")
    if hub == "timm" or _get_torchvision_task(name) == "classification":
        return signature
    names = tuple(_get_torchvision_weights(name).meta["categories"])
    *others, scores = signature.outputs
    if scores.channels_last_shape[-1] != len(names):
        return signature
    return signature.model_copy(
        update={"outputs": (*others, scores.model_copy(update={"label_names": names}))}
    )


def get_preprocessing_steps(reference: str) -> list[Any]:
    """Return the `data.preprocess` steps that equal the hub's evaluation transform."""
    hub, _, name = reference.partition(":")
    if hub == "timm":
        config = _get_timm_config(name)
        resize, crop = _get_timm_resize_and_crop(config)
        sizing_steps = [{"resize": resize}, {"center_crop": crop}]
    elif _get_torchvision_task(name) == "detection":
        return [*_get_detector_sizing_steps(name), {"scale": 1 / 255}]
    else:
        config = _get_torchvision_weights(name).transforms()
        sizing_steps = [
            {"resize": {"size": config.resize_size[0], "interpolation": config.interpolation.value}}
        ]
        if hasattr(config, "crop_size"):
            sizing_steps.append({"center_crop": config.crop_size[0]})
    normalize = {"mean": list(config.mean), "std": list(config.std)}
    return [*sizing_steps, {"scale": 1 / 255}, {"normalize": normalize}]


def _get_detector_side(name: str) -> int:
    """SSD's name holds its size. RetinaNet and FCOS resize the short side to 800 pixels."""
    match = re.match(r"ssd(?:lite)?(\d+)", name)
    return int(match[1]) if match else 800


def _get_detector_sizing_steps(name: str) -> list[Any]:
    """SSD distorts an image to its size. The others keep the aspect ratio, and pad with the mean color."""
    size = [_get_detector_side(name)] * 2
    if name.startswith("ssd"):
        return [{"resize": {"size": size}}]
    return [
        {"resize": {"size": size, "fit": "contain"}},
        {"center_crop": {"size": size, "fill": [124, 116, 104]}},
    ]


def _get_timm_resize_and_crop(config: Any) -> tuple[dict[str, Any], Any]:
    """Return the settings of `resize` and `center_crop` for a config's `crop_mode` and `crop_pct`."""
    _, height, width = config.input_size
    scaled_size = [math.floor(side / config.crop_pct) for side in (height, width)]
    resize = {"size": scaled_size, "interpolation": config.interpolation}
    crop_size = height if height == width else [height, width]
    if config.crop_mode == "border":
        fill = [round(255 * mean) for mean in config.mean]
        return resize | {"fit": "contain"}, {"size": crop_size, "fill": fill}
    if config.crop_mode != "squash":
        resize |= {"size": scaled_size[0]} if scaled_size[0] == scaled_size[1] else {"fit": "cover"}
    return resize, {"size": crop_size, "fill": [0]} if config.crop_pct > 1 else crop_size


def build_pretrained(reference: str, class_count: int | None, download: bool) -> nn.Module:
    """Return the network, with the hub's weights if `download`. A different `class_count` resets the head."""
    hub, _, name = reference.partition(":")
    build_network = _build_timm if hub == "timm" else _build_torchvision
    try:
        return build_network(name, class_count, download).eval()
    except InputError:
        raise
    except Exception as error:
        if not download:
            raise
        raise InputError(
            f"cannot download the weights of {reference} ({summarize_error(error)}). If this machine is "
            "offline, download the checkpoint elsewhere and set `model.weights` to its path."
        ) from error


def _build_timm(name: str, class_count: int | None, download: bool) -> nn.Module:
    import timm

    _get_timm_config(name)
    return timm.create_model(name, pretrained=download, num_classes=class_count, exportable=True)


def _get_timm_config(name: str) -> Any:
    import timm

    try:
        config = timm.models.get_pretrained_cfg(name)
    except RuntimeError:
        config = None
    if config is None:
        raise InputError(f"timm has no model '{name}'; `timm.list_pretrained()` lists them")
    return config


def _build_torchvision(name: str, class_count: int | None, download: bool) -> nn.Module:
    from torchvision import models

    weights, family = _get_torchvision_weights(name), name.partition(".")[0]
    settings: dict[str, Any] = {}
    if family in ("googlenet", "inception_v3"):
        # torchvision applies these settings when it loads the weights itself.
        settings = {"transform_input": True, "init_weights": False}
    if family.startswith("vit_"):
        settings["image_size"] = weights.meta["min_size"][0]
    if family == "googlenet":
        settings["aux_logits"] = True
    if _get_torchvision_task(name) != "classification":
        settings["weights_backbone"] = None
    network = models.get_model(family, num_classes=class_count or len(weights.meta["categories"]), **settings)
    if family == "retinanet_resnet50_fpn":
        # torchvision runs this checkpoint with `eps=0`, which BatchNorm rejects in training.
        for layer in network.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.eps = 1e-12
    if download:
        initial = network.state_dict()
        pretrained = models.get_model(family, weights=weights, progress=False, **settings).state_dict()
        matching = {
            key: x for key, x in pretrained.items() if key in initial and x.shape == initial[key].shape
        }
        network.load_state_dict(initial | matching)
    return network


def _get_torchvision_task(name: str) -> str:
    """Return "classification", "segmentation" or "detection". Raise InputError for any other model."""
    from torchvision import models

    family = name.partition(".")[0]
    packages = {"classification": models, "segmentation": models.segmentation, "detection": models.detection}
    for task, package in packages.items():
        if family in models.list_models(package):
            if "rcnn" in family:
                raise create_two_stage_error(family)
            return task
    raise InputError(
        f"torchvision has no classifier, segmentation model or detector '{family}'; see "
        "`torchvision.models.list_models`"
    )


def _get_torchvision_weights(name: str) -> Any:
    from torchvision import models

    family, _, tag = name.partition(".")
    _get_torchvision_task(name)
    choices = models.get_model_weights(family).__members__
    if (tag := tag or "DEFAULT") not in choices:
        raise InputError(f"torchvision's {family} has no weights '{tag}', only {', '.join(choices)}")
    return choices[tag]
