"""Hub models get their hub's preprocessing, and an untrained head is never exported."""

import numpy as np
import pytest
from support.framework_process import run_in_framework_process

from trimkit.adapters.protocols.provider import ExampleData
from trimkit.core.errors import InputError
from trimkit.data.preprocessing.steps import compile_steps
from trimkit.options.data import DataOptions
from trimkit.options.model import ModelOptions
from trimkit.pipeline.planning.file_tasks import plan_tasks
from trimkit.pipeline.recipe.document import RecipeDocument
from trimkit.pipeline.recipe.schema import parse_recipe


@run_in_framework_process("torch")
def test_preprocessing_equals_the_timm_transform_for_every_kind_of_config():
    import timm
    from PIL import Image

    from trimkit.adapters.torch import provider

    names_by_kind = {}
    for name in timm.list_pretrained():
        config = timm.models.get_pretrained_cfg(name)
        channels, height, width = config.input_size
        if channels == 3:
            kind = (config.crop_mode, np.sign(config.crop_pct - 1), height == width, config.interpolation)
            names_by_kind.setdefault(kind, name)
    assert {"center", "squash"} <= {kind[0] for kind in names_by_kind}
    assert any(kind[1] > 0 for kind in names_by_kind)
    rng = np.random.default_rng(0)
    for name in names_by_kind.values():
        data_config = timm.data.resolve_data_config(
            pretrained_cfg=timm.models.get_pretrained_cfg(name).to_dict()
        )
        options = DataOptions(
            source="builtin", name="digits", preprocess=provider.get_preprocessing_steps(f"timm:{name}")
        )
        for shape in [(301, 457, 3), (150, 67, 3)]:
            pixels = rng.integers(0, 256, shape, np.uint8)
            expected = timm.data.create_transform(**data_config)(Image.fromarray(pixels)).permute(1, 2, 0)
            actual = compile_steps(options.model_dump()["preprocess"], shape)(pixels[None])[0]
            np.testing.assert_allclose(actual, expected, atol=1e-5, err_msg=name)


@pytest.mark.parametrize(("fit", "expected"), [("cover", (6, 12)), ("contain", (2, 4))])
def test_resize_keeps_the_aspect_ratio(fit, expected):
    resize = compile_steps([{"resize": {"size": [6, 4], "fit": fit}}], (10, 20))

    assert resize(np.zeros((1, 10, 20), np.uint8)).shape[1:] == expected


def test_center_crop_pads_one_axis_and_crops_the_other():
    crop = compile_steps([{"center_crop": {"size": 2, "fill": [9]}}], (1, 4))

    assert crop(np.array([[[1, 2, 3, 4]]])).tolist() == [[[2, 3], [9, 9]]]
    with pytest.raises(InputError, match="`fill` has 2 values"):
        compile_steps([{"center_crop": {"size": 2, "fill": [1, 2]}}], (4, 4, 3))


def plan_recipe(directory, model, stages):
    path = directory / "recipe.yaml"
    path.write_text(f"data: {{source: builtin, name: digits}}\nmodel: {{{model}}}\nstages: [{stages}]\n")
    return plan_tasks([parse_recipe(RecipeDocument.from_file(path))])


@pytest.mark.parametrize(
    ("model", "stages"),
    [
        ("pretrained: 'timm:resnet18', num_classes: 10", "{stage: quantize}"),
        ("pretrained: 'keras:MobileNetV2', num_classes: 10", "{stage: export}"),
        ("pretrained: 'timm:convnext_tiny.fb_in22k', num_classes: 1000", "{stage: prune, epochs: 0}"),
        (
            "pretrained: 'torchvision:resnet18', num_classes: 3",
            "{stage: train}, {stage: quantize, from: source}",
        ),
    ],
)
def test_untrained_head_is_rejected_at_planning(model, stages, tmp_path):
    with pytest.raises(InputError, match=r"num_classes.*random weights.*`train`"):
        plan_recipe(tmp_path, model, stages)


@pytest.mark.parametrize(
    ("class_count", "stage", "expected"),
    [(10, "train", ["result"]), (10, "prune", ["result"]), (1000, "quantize", ["source", "result"])],
)
def test_only_trained_heads_are_exported(class_count, stage, expected, tmp_path):
    model = f"pretrained: 'timm:resnet18.a1_in1k', num_classes: {class_count}"

    task_graph = plan_recipe(tmp_path, model, f"{{stage: {stage}, name: result}}")

    assert [artifact.model.name for artifact in task_graph.artifacts] == expected


@run_in_framework_process("torch")
def test_default_checkpoint_without_imagenet_head_is_rejected():
    from trimkit.adapters.torch import provider

    options = ModelOptions(pretrained="timm:vit_small_patch14_dinov2", num_classes=1000)

    with pytest.raises(InputError, match=r"has 0 classes.*random head"):
        provider.create_model(options, ExampleData(None, None), seed=0)
