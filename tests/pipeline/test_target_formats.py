"""A `target` that would change none of a recipe's files is refused."""

import pytest
from support.in_process import run_in_process

import trimkit

DATA = {"source": "builtin", "name": "iris"}


@pytest.mark.parametrize(
    ("format_name", "target", "message"),
    [
        ("onnx", "tflite_micro", "target: tflite_micro needs the tflite format, but a model from onnx"),
        ("tflite", "portable", "target: portable needs the onnx format, but a model from tflite"),
    ],
)
@pytest.mark.parametrize("has_formats", [False, True])
def test_target_of_another_file_format_is_refused(format_name, target, message, has_formats, tmp_path):
    (path := tmp_path / f"model.{format_name}").touch()
    export = {"stage": "export"} | ({"formats": [format_name]} if has_formats else {})
    stages = [{"stage": "quantize"}, export]
    recipe = {"target": target, "data": DATA, "model": {"file": str(path)}, "stages": stages}

    with pytest.raises(trimkit.InputError, match=message):
        run_in_process(recipe, tmp_path / "out")


@pytest.mark.parametrize(("target", "format_name"), [("ethos_u", "onnx"), ("portable", "tflite")])
def test_target_whose_format_is_not_exported_is_refused(target, format_name, tmp_path):
    recipe = {
        "frameworks": ["keras"],
        "target": target,
        "data": DATA,
        "model": {"architecture": "mlp"},
        "stages": [{"stage": "train"}, {"stage": "quantize"}, {"stage": "export", "formats": [format_name]}],
    }

    with pytest.raises(trimkit.InputError, match=f"target: {target} applies only to .* no `export` stage"):
        run_in_process(recipe, tmp_path / "out")


def test_vela_options_need_the_ethos_u_target(tmp_path):
    (path := tmp_path / "model.tflite").touch()
    recipe = {"model": {"file": str(path)}, "target": "tflite_micro", "stages": [{"stage": "export"}]}

    with pytest.raises(trimkit.InputError, match="vela: this needs `target: ethos_u`, not tflite_micro"):
        run_in_process(recipe | {"vela": {"optimize": "size"}}, tmp_path / "out")
