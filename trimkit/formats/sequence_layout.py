"""Matches the input of a 1-D convolution to data that is channels-last or in the file's own layout."""

from trimkit.core.errors import InputError
from trimkit.core.signature import TensorSpec


def match_sequence_layout(
    spec: TensorSpec, sample_shape: tuple[int, ...], declared_layout: str | None, stored_layout: str | None
) -> TensorSpec:
    """Return `spec`, or its transpose, so that samples of `sample_shape` reach the file channels-first.

    Without `spec.channels_first`, samples are passed unchanged, as all version 1 manifests specify.
    `declared_layout` is `data.layout`, and `stored_layout` is that of the manifest's preprocessing.
    """
    transposed = _transpose_spec(spec)
    if not _fits_shape(transposed, sample_shape):
        return spec
    if not _fits_shape(spec, sample_shape):
        return transposed
    if not spec.channels_first:
        is_transposed_by_data = declared_layout == "channels_first" != stored_layout
        return transposed if is_transposed_by_data else spec
    if not (declared_layout or stored_layout or 1 in sample_shape):
        raise InputError(
            f"samples of shape {list(sample_shape)} fit the input '{spec.name}' of a 1-D convolution in both "
            "layouts. Set `data.layout` to `channels_first` for (channels, length), as the file takes them, "
            "or to `channels_last` for (length, channels)."
        )
    return spec


def _fits_shape(spec: TensorSpec, shape: tuple[int, ...]) -> bool:
    return len(shape) == 2 and all(
        axis in spec.dynamic_axes or size == spec.shape[axis] for axis, size in enumerate(shape)
    )


def _transpose_spec(spec: TensorSpec) -> TensorSpec:
    """Return the spec of the same file input for samples whose two axes are swapped."""
    return spec.model_copy(
        update={
            "shape": spec.shape[::-1],
            "channels_first": not spec.channels_first,
            "dynamic_axes": {1 - axis: name for axis, name in spec.dynamic_axes.items()},
            "fixed_axes": {1 - axis: name for axis, name in spec.fixed_axes.items()},
        }
    )
