"""Maps labels to a trained model's output indices, if the data lacks classes or orders them differently."""

import os
import shutil
from pathlib import Path

import numpy as np

from trimkit.core.data_index import DataIndex
from trimkit.core.files import is_link, link_directory
from trimkit.core.signature import Signature
from trimkit.data.dataset import SPLIT_NAMES, Dataset
from trimkit.data.storage import open_samples, write_samples
from trimkit.tasks import match_targets
from trimkit.tasks.classification import ClassificationTask


def align_labels(directory: Path, output_directory: Path, signature: Signature) -> Dataset:
    """Write the prepared data in `directory` to `output_directory`, with one class per model output.

    An inferred class list is replaced if its labels are all label names of the model's hub, or else all valid
    output indices. Samples are hard-linked, not copied.
    """
    index = DataIndex.read(directory)
    for split in SPLIT_NAMES:
        shutil.copytree(directory / split, output_directory / split, copy_function=os.link)
    for key, names in _list_output_classes(signature, index).items():
        spec = index.target_specs[key]
        classes = [name.casefold() for name in spec.names or ()]
        indices_by_name = {name.casefold(): position for position, name in enumerate(names)}
        index.target_specs[key] = spec.model_copy(update={"names": tuple(names)})
        index.classes = index.class_names = index.classes and names
        if not spec.shape:  # Labels per position are output indices already.
            output_indices = np.array([indices_by_name[name] for name in classes])
            name = f"y{list(index.target_specs).index(key)}"
            for split in (split for split in SPLIT_NAMES if index.sizes[split]):
                labels = np.asarray(open_samples(directory / split / name))
                for path in (output_directory / split).glob(f"{name}.*"):
                    path.unlink()  # Writing through the hard link would modify `directory`.
                write_samples(output_directory / split / name, [output_indices[labels]])
    if is_link(image_root := directory / "root"):
        link_directory(output_directory / "root", image_root.resolve())
    index.write(output_directory)
    return Dataset(output_directory, index)


def _list_output_classes(signature: Signature, index: DataIndex) -> dict[str, list[str]]:
    """Return the classes in output order, for each target whose inferred classes are to be replaced."""
    output_classes = {}
    for key, class_count in _count_output_classes(signature, index).items():
        spec = index.target_specs[key]
        indices = list(map(str, range(class_count)))
        if len(signature.outputs) == 1 and (
            label_names := ClassificationTask(signature.outputs[0]).find_output_labels(spec)
        ):
            output_classes[key] = label_names
        elif spec.names and set(spec.names) < set(indices):
            output_classes[key] = indices
    return output_classes


def _count_output_classes(signature: Signature, index: DataIndex) -> dict[str, int]:
    """Return the model's class count for each target whose classes were inferred."""
    counts: dict[str, int] = {}
    for output, key in zip(signature.outputs, match_targets(signature, index.target_specs), strict=True):
        if key is not None and key in index.inferred_class_keys and output.task == "classification":
            # An output of class indices does not declare its class count.
            labels = [int(name) for name in index.target_specs[key].names or () if name.isdecimal()]
            count = ClassificationTask(output).class_count or max(labels, default=0) + 1
            counts[key] = max(count, counts.get(key, 0))
    return counts
