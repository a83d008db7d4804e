"""Opens `.keras` and HDF5 files, SavedModels and checkpoints."""

import json
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
from tensorflow.core.protobuf import saved_model_pb2

from trimkit.adapters.keras import FRAMEWORK
from trimkit.adapters.keras.backend import keras, tf
from trimkit.adapters.keras.loading import validation
from trimkit.core.errors import InputError, TrimkitError, summarize_error


def open_model(path: Path) -> Any:
    """Return a Keras 3 model, a Keras 2 model or, for a plain SavedModel, its serving function."""
    with _translate_read_errors(path):
        if path.is_dir():
            return _open_saved_model(path)
        validation.check_container(path)
        version, config = _read_version_and_config(path)
        validation.check_config(path, config | {"compile_config": None})
        if version.startswith("3"):
            with _ensure_matching_suffix(path) as model_path:
                return keras.saving.load_model(model_path, compile=False, safe_mode=True)
        import tf_keras

        with _ensure_matching_suffix(path) as model_path:  # Early MobileNets use relu6, which Keras 2 lacks.
            return tf_keras.models.load_model(model_path, {"relu6": tf.nn.relu6}, compile=False)


def load_weights(network: Any, path: Path) -> None:
    """Load all weights of a built `network` from a checkpoint or model file that has no extra ones."""
    if path.suffix not in FRAMEWORK.weight_suffixes:
        suffixes = ", ".join(FRAMEWORK.weight_suffixes)
        raise InputError(f"cannot load {path} into a Keras model: the supported suffixes are {suffixes}")
    with _translate_read_errors(path):
        validation.check_container(path)
    try:
        network.load_weights(str(path))
    except Exception as error:
        detail = " ".join(str(error).split())[:500]
        raise InputError(f"the weights in {path} do not fit the model: {detail}") from error
    stored_count = _count_stored_values(path)
    expected_count = sum(int(tf.size(weight)) for weight in network.weights)
    if stored_count > expected_count:
        raise InputError(f"the {stored_count} weights in {path} do not fit the model's {expected_count}")


def _count_stored_values(path: Path) -> int:
    sizes = []

    def record_size(name: str, item: Any) -> None:
        parts = name.split("/")
        is_training_state = any(part.startswith(("optimizer", "metrics", "_compile")) for part in parts)
        if isinstance(item, h5py.Dataset) and item.dtype.kind == "f" and item.shape and not is_training_state:
            sizes.append(item.size)

    with h5py.File(path if h5py.is_hdf5(path) else zipfile.Path(path, "model.weights.h5").open("rb")) as file:
        file.visititems(record_size)
    return sum(sizes)


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except TrimkitError:
        raise
    except zipfile.BadZipFile as error:
        raise InputError(f"cannot read {path}: it is truncated, or not a Keras file") from error
    except Exception as error:
        raise InputError(f"cannot read {path} (truncated or corrupt?): {summarize_error(error)}") from error


@contextmanager
def _ensure_matching_suffix(path: Path) -> Iterator[str]:
    """Keras selects its reader by suffix, but older versions also wrote HDF5 to `.keras` files."""
    suffixes = (".h5", ".hdf5") if h5py.is_hdf5(path) else (".keras",)
    if path.suffix in suffixes:
        yield str(path)
    else:
        with tempfile.TemporaryDirectory() as directory:
            yield shutil.copy(path, f"{directory}/model{suffixes[0]}")


def _read_version_and_config(path: Path) -> tuple[str, dict[str, Any]]:
    if not h5py.is_hdf5(path):
        with zipfile.ZipFile(path) as archive:
            version = json.loads(archive.read("metadata.json"))["keras_version"]
            return version, json.loads(archive.read("config.json"))
    with h5py.File(path) as file:
        if "model_config" not in file.attrs:
            raise InputError(
                f"{path} contains weights but no model. Pass it as `model.weights`, with `model.factory`, "
                "`model.pretrained` or `model.architecture`."
            )
        version = file.attrs.get("keras_version", "2")
        config = json.loads(file.attrs["model_config"])
        return version if isinstance(version, str) else version.decode(), config


def _open_saved_model(path: Path) -> Any:
    if not (path / "saved_model.pb").is_file():
        raise InputError(f"{path} is not a SavedModel: it has no saved_model.pb")
    graphs = saved_model_pb2.SavedModel.FromString((path / "saved_model.pb").read_bytes()).meta_graphs
    for graph in graphs:
        validation.check_graph(path, graph)
    if metadata := _read_keras_metadata(path, graphs[0]):
        import tf_keras

        try:
            validation.check_metadata(path, metadata)
            return tf_keras.models.load_model(str(path), compile=False)
        except validation.CustomObjectError:
            pass  # The stored graph computes the same outputs without the class.
    loaded = tf.saved_model.load(str(path), tags=["serve"] if len(graphs) > 1 else None)
    if not loaded.signatures:
        raise InputError(f"{path} has no serving signature. Write it with `model.export(directory)`.")
    function = loaded.signatures.get("serving_default") or next(iter(loaded.signatures.values()))
    function.owner = loaded  # Keeps the variables from being garbage-collected.
    return function


def _read_keras_metadata(path: Path, graph: Any) -> list[str]:
    if (path / "keras_metadata.pb").is_file():
        from tf_keras.protobuf.saved_metadata_pb2 import SavedMetadata

        nodes = SavedMetadata.FromString((path / "keras_metadata.pb").read_bytes()).nodes
    else:
        nodes = [node.user_object for node in graph.object_graph_def.nodes]
    return [node.metadata for node in nodes if node.metadata]
