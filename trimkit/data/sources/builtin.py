"""Loads the data sets that scikit-learn bundles or Keras downloads."""

import importlib
from dataclasses import replace

import numpy as np

from trimkit.core.errors import InputError, summarize_error
from trimkit.data.samples import DEFAULT_INPUT_NAME, SourceData
from trimkit.data.sources import SourceRequest
from trimkit.data.sources.arrays import build_array_partition
from trimkit.data.targets import TargetArray

_KERAS_DATASET_CLASSES = {
    "mnist": "0,1,2,3,4,5,6,7,8,9",
    "fashion_mnist": "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot",
    "cifar10": "airplane,automobile,bird,cat,deer,dog,frog,horse,ship,truck",
}


def read_source(request: SourceRequest) -> SourceData:
    name = str(request.options.name)
    if name in _KERAS_DATASET_CLASSES:
        return _load_keras_dataset(name)
    from sklearn import datasets

    bunch = getattr(datasets, f"load_{name}")()
    inputs = {DEFAULT_INPUT_NAME: bunch.data.astype(np.uint8) if name == "digits" else bunch.data}
    names = tuple(map(str, bunch.get("target_names", ["progression"])))
    if name in ("diabetes", "linnerud"):
        target = TargetArray(bunch.target.reshape(len(bunch.target), -1), name, names)
        return SourceData({"train": replace(build_array_partition(inputs, {}, name), targets={"": target})})
    return SourceData({"train": build_array_partition(inputs, {"": bunch.target}, name)}, list(names))


def _load_keras_dataset(name: str) -> SourceData:
    module = importlib.import_module(f"keras.datasets.{name}")
    try:
        splits = module.load_data()
    except Exception as error:  # Keras reports a failed download as a bare Exception.
        raise InputError(
            f"cannot download {name}; is this machine offline? ({summarize_error(error)}) "
            "A local copy can be read with `source: arrays`."
        ) from error
    partitions = {
        split: build_array_partition({DEFAULT_INPUT_NAME: images}, {"": labels}, name)
        for split, (images, labels) in zip(("train", "test"), splits, strict=True)
    }
    return SourceData(partitions, _KERAS_DATASET_CLASSES[name].split(","))
