"""Creates the models of `torch_zoo.py` and runs exported files. Importing this module loads no framework."""

import zipfile
from pathlib import Path

import numpy as np

from trimkit.adapters.protocols.provider import ExampleData
from trimkit.options.model import ModelOptions

ZOO = Path(__file__).with_name("torch_zoo.py")
SUFFIXES = {"onnx": ".onnx", "tflite": ".tflite", "native": ".pt2"}
_INPUT_SHAPES = {
    "Small": (8, 8, 3),
    "Convolutions": (8, 8, 3),
    "Activations": (6,),
    "UncommonLayers": (5, 5, 4),
    "ClassToken": (4, 6),
    "build_autoencoder": (8, 6, 3),
    "SliceAssignment": (6,),
    "Branching": (4,),
    "Eigenvalues": (4,),
}


def create_model(shape=(8, 8, 3), class_count=None, seed=0, **options):
    """Create a model from `ModelOptions` fields, for samples of `shape`; None means no data."""
    from trimkit.adapters.torch import provider

    sample = shape and {"input": np.full((2, *shape), 0.5, np.float32)}
    return provider.create_model(ModelOptions(**options), ExampleData(sample, class_count), seed)


def create_zoo_model(name):
    from trimkit.adapters.torch import provider

    if name != "Sequences":
        return create_model(_INPUT_SHAPES[name], factory=f"{ZOO}:{name}")
    sample = {"extras": np.full((2, 3), 0.5, np.float32), "tokens": np.ones((2, 6), np.int64)}
    return provider.create_model(ModelOptions(factory=f"{ZOO}:{name}"), ExampleData(sample, None), seed=0)


def run_file(path, signature, batch):
    return run_file_outputs(path, signature, batch)["output"]


def run_file_outputs(path, signature, batch):
    """Return the outputs of an exported file by name, computed by the runtime of its format."""
    names = [spec.name for spec in signature.inputs]
    arrays = (array.astype(spec.dtype) for spec, array in zip(signature.inputs, batch, strict=True))
    feed = dict(zip(names, signature.to_model_layout(list(arrays)), strict=True))
    if path.suffix == ".onnx":
        import onnxruntime

        session = onnxruntime.InferenceSession(path)
        return {spec.name: x for spec, x in zip(session.get_outputs(), session.run(None, feed), strict=True)}
    if path.suffix == ".tflite":
        from ai_edge_litert.interpreter import Interpreter

        return Interpreter(str(path)).get_signature_runner()(**feed)
    import torch

    result = torch.export.load(path).module()(*map(torch.tensor, feed.values()))
    if isinstance(result, tuple):
        result = {f"output_{index}": tensor for index, tensor in enumerate(result)}
    result = result if isinstance(result, dict) else {"output": result}
    return {name: tensor.detach().numpy() for name, tensor in result.items()}


def assert_file_matches(model, path, signature, batch):
    """Assert that the file at `path` has the outputs of `model`, in the layouts of `signature`."""
    outputs = run_file_outputs(path, signature, batch)
    assert set(outputs) == {spec.name for spec in model.signature.outputs}
    for model_spec, file_spec, expected in zip(
        model.signature.outputs, signature.outputs, model.predict_outputs(batch), strict=True
    ):
        actual = file_spec.to_channels_last(outputs[model_spec.name])
        assert actual.dtype == file_spec.dtype
        actual = actual[:, None] if actual.ndim == 1 and file_spec.is_batched else actual
        assert actual.shape == model_spec.to_channels_last(expected).shape
        np.testing.assert_allclose(
            actual, model_spec.to_channels_last(expected), atol=1e-4, err_msg=model_spec.name
        )


def rewrite_archive(path, suffix, transform):
    """Return the path of a copy of a ZIP archive, with `transform` applied to entries ending in `suffix`."""
    target = path.with_name("changed.pt2")
    with zipfile.ZipFile(path) as original, zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as copy:
        for name in original.namelist():
            content = original.read(name)
            copy.writestr(name, transform(content) if name.endswith(suffix) else content)
    return str(target)
