"""torchvision's segmentation models and single-stage detectors need no wrapper code."""

import numpy as np
import pytest
from support.framework_process import run_in_framework_process
from support.torch_helpers import ZOO, assert_file_matches, create_model

from trimkit.adapters.protocols.provider import ExampleData
from trimkit.core.errors import InputError
from trimkit.data.preprocessing.steps import compile_steps, fix_image_size, infer_output_shape
from trimkit.options.model import ModelOptions
from trimkit.tasks import resolve_tasks


@pytest.mark.parametrize(("family", "peak"), [("SSD", 1), ("RetinaNet", 255), ("FCOS", 1)])
@run_in_framework_process("torch")
def test_detector_outputs_contain_the_detections_of_torchvision(family, peak, tmp_path):
    import torch
    from support.torch_zoo import build_detector

    from trimkit.adapters.torch import provider

    detector = build_detector(family).eval()
    for weight in detector.head.parameters():
        weight.data += 0.03 * torch.randn_like(weight)
    torch.save(detector.state_dict(), tmp_path / "weights.pt")
    images = np.random.default_rng(0).random((2, 24, 40, 3), np.float32)
    options = ModelOptions(
        factory=f"{ZOO}:build_detector", arguments={"family": family}, weights=str(tmp_path / "weights.pt")
    )
    provider.create_model(options, ExampleData({"x": peak * images}, None), seed=1).save(tmp_path)
    model = provider.load_model(tmp_path)

    boxes, scores = model.predict_outputs([peak * images])

    with torch.no_grad():
        detections = detector(list(torch.tensor(images).movedim(-1, 1)))[1]
    assert len(detections["boxes"]) > 3
    if family == "SSD":
        assert_file_matches(
            model, tmp_path / "model.onnx", model.export("onnx", tmp_path / "model.onnx"), [images]
        )
    for box, label, score in zip(
        *(detections[key].numpy() for key in ("boxes", "labels", "scores")), strict=True
    ):
        distances = np.abs(boxes[1] - box).max(1) + 100 * np.abs(scores[1, :, label] - score)
        assert distances.min() < 0.01


@run_in_framework_process("torch")
def test_in_memory_modules_keep_their_task(tmp_path):
    from support.torch_zoo import build_detector, build_segmenter

    from trimkit.adapters.torch import provider

    data = ExampleData({"x": np.full((2, 32, 32, 3), 0.5, np.float32)}, None)
    for network, expected_tasks, expected_axes in [
        (build_detector("SSD"), {"boxes": "tensor", "scores": "tensor"}, []),
        (build_segmenter(), {"output": "classification"}, ["height", "width"]),
    ]:
        model = provider.create_model(provider.save_in_memory_model(network, data, tmp_path), data, seed=0)

        signature = resolve_tasks(model.signature, model.predict_outputs)

        assert {spec.name: spec.task for spec in signature.outputs} == expected_tasks
        assert list(signature.dynamic_sizes) == expected_axes


@run_in_framework_process("torch")
def test_hub_segmenter_has_the_preprocessing_and_classes_of_its_checkpoint(tmp_path):
    import torch
    from PIL import Image
    from torchvision import models

    from trimkit.adapters.torch import provider

    name = "lraspp_mobilenet_v3_large"
    weights = models.get_model_weights(name).DEFAULT
    torch.save(models.get_model(name, weights_backbone=None).state_dict(), tmp_path / "weights.pt")
    pixels = np.random.default_rng(0).integers(0, 256, (30, 47, 3), np.uint8)

    model = create_model((32, 32, 3), pretrained=f"torchvision:{name}", weights=str(tmp_path / "weights.pt"))

    (output,) = model.signature.outputs
    assert (output.task, output.label_names) == ("classification", tuple(weights.meta["categories"]))
    steps = provider.get_preprocessing_steps(f"torchvision:{name}")
    assert infer_output_shape(fix_image_size(steps), pixels.shape) == (520, 520, 3)
    actual = compile_steps(steps, pixels.shape)(pixels[None])
    np.testing.assert_allclose(
        actual[0], weights.transforms()(Image.fromarray(pixels)).movedim(0, -1), atol=1e-5
    )


@run_in_framework_process("torch")
def test_two_stage_detectors_are_rejected():
    for source in (
        {"pretrained": "torchvision:maskrcnn_resnet50_fpn"},
        {"factory": f"{ZOO}:build_detector", "arguments": {"family": "FasterRCNN"}},
    ):
        with pytest.raises(InputError, match="two-stage detector"):
            create_model(**source)
