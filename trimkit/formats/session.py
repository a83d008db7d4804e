"""The base class of both runtimes' sessions. It handles quantized inputs and outputs, and fixed batches."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from trimkit.core.signature import Signature, cast_input

type AxisNames = Mapping[str, Mapping[int, str]]
"""By input or output name: axis names by index into the file's shape, which includes the batch axis."""


@dataclass(frozen=True)
class FileTensorSpec:
    """An input or output as the file declares it."""

    name: str
    shape: tuple[int | None, ...]
    dtype: str
    quantization: tuple[float, int] | None = None
    """Scale and zero point."""
    axis_names: dict[int, str] = field(default_factory=dict)
    """The names that the file gives to dynamic axes, by index into `shape`."""

    def encode(self, values: np.ndarray) -> np.ndarray:
        if self.quantization:
            scale, zero_point = self.quantization
            limits = np.iinfo(self.dtype)
            values = np.clip(np.rint(values / np.float32(scale)) + zero_point, limits.min, limits.max)
        else:
            values = cast_input(values, self.dtype, self.name)
        return np.ascontiguousarray(values, dtype=self.dtype)

    def decode(self, values: np.ndarray) -> np.ndarray:
        if not self.quantization:
            return values
        scale, zero_point = self.quantization
        return (values.astype(np.float32) - zero_point) * np.float32(scale)


class RuntimeSession(ABC):
    inputs: list[FileTensorSpec]
    outputs: list[FileTensorSpec]

    @abstractmethod
    def invoke(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Run one batch. The inputs and outputs have the file's own dtypes."""

    def reset_state(self) -> None:  # noqa: B027
        """Discard the state that earlier calls left in the model. Most models have none."""

    def _invoke_from_initial_state(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        self.reset_state()
        return self.invoke(arrays)

    @property
    def batch_size(self) -> int | None:
        return get_fixed_batch_size(spec.shape[0] for spec in self.inputs)

    def encode_inputs(self, batch: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [spec.encode(array) for spec, array in zip(self.inputs, batch, strict=True)]

    def encode_sample(self, sample: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Encode the first sample, repeated to the file's batch size."""
        return self.encode_inputs([array[:1].repeat(self.batch_size or 1, 0) for array in sample])

    def predict_batch(self, batch: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return every output for one unquantized batch, of a size that the file accepts."""
        outputs = self._invoke_from_initial_state(self.encode_inputs(batch))
        return [spec.decode(array) for spec, array in zip(self.outputs, outputs, strict=True)]

    def predict_outputs(self, batch: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return every output for an unquantized batch of any size, in the file's layout."""
        return predict_in_fixed_batches(self.predict_batch, batch, self.batch_size)

    def reorder_arguments(
        self, input_order: Sequence[int], output_order: Sequence[int]
    ) -> Callable[[Sequence[np.ndarray]], list[np.ndarray]]:
        """Return `predict_outputs`, applied to the inputs at `input_order` and giving `output_order`."""

        def predict_outputs(batch: Sequence[np.ndarray]) -> list[np.ndarray]:
            outputs = self.predict_outputs([batch[index] for index in input_order])
            return [outputs[index] for index in output_order]

        return predict_outputs

    def create_timed_call(self, sample: Sequence[np.ndarray]) -> Callable[[], object]:
        """Return a function that runs `sample`, which is encoded in advance."""
        arrays = self.encode_sample(sample)
        return lambda: self.invoke(arrays)


def get_fixed_batch_size(first_axis_sizes: Iterable[int | None]) -> int | None:
    """One input with a fixed batch size fixes it for the whole file."""
    return next(filter(None, first_axis_sizes), None)


def match_input_order(signature: Signature, file_names: Sequence[str]) -> list[int]:
    """Return the index in `signature` of each input in `file_names`. A single input may have any name."""
    names = [spec.name for spec in signature.inputs]
    return [names.index(name) if len(names) > 1 else 0 for name in file_names]


def match_output_order(signature: Signature, file_names: Sequence[str]) -> list[int]:
    """Return the index in `file_names` of each output of `signature`: by name, or else by position."""
    names = [spec.name for spec in signature.outputs]
    if names and set(names) <= set(file_names):
        return [file_names.index(name) for name in names]
    return list(range(len(names) or len(file_names)))


def predict_in_fixed_batches(
    predict: Callable[[Sequence[np.ndarray]], list[np.ndarray]],
    batch: Sequence[np.ndarray],
    size: int | None,
    predict_batches: Callable[[Iterable[Sequence[np.ndarray]]], list[list[np.ndarray]]] | None = None,
) -> list[np.ndarray]:
    """Apply `predict`, which takes only `size` samples unless that is None, to a `batch` of any size.

    `predict_batches` is a faster equivalent of mapping `predict` over several batches.
    """
    sample_count = len(batch[0])
    if size is None or size == sample_count:
        return predict(batch)
    # The last batch is padded with repeated samples, whose outputs are dropped.
    chunks = (np.arange(start, start + size) % sample_count for start in range(0, sample_count, size))
    batches = ([array[chunk] for array in batch] for chunk in chunks)
    results = predict_batches(batches) if predict_batches else list(map(predict, batches))
    return [_join_chunks(arrays, size, sample_count) for arrays in zip(*results, strict=True)]


def _join_chunks(arrays: Sequence[np.ndarray], batch_size: int, sample_count: int) -> np.ndarray:
    """Concatenate one output of several batches. Axes of a data-dependent size are padded with zeros."""
    if len(arrays) == 1 and arrays[0].shape[:1] != (batch_size,):
        return arrays[0]
    arrays = [np.atleast_1d(array) for array in arrays]
    if len(shapes := {array.shape[1:] for array in arrays}) > 1:
        shape = np.max(list(shapes), axis=0)
        arrays = [np.pad(x, [(0, 0), *((0, size) for size in shape - x.shape[1:])]) for x in arrays]
    is_batched = all(len(array) == batch_size for array in arrays)
    return np.concatenate(arrays)[: sample_count if is_batched else None]
