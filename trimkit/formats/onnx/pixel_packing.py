"""Rewrites convolutions with few channels so that onnxruntime uses its fast integer kernel.

That kernel needs a multiple of 4 input channels and at least 16 output channels; the general one takes twice
as long. In a channels-last image, n adjacent pixels are the same bytes as one pixel with n times as many
channels. A convolution over such packed pixels computes identical values.
"""

import math
from dataclasses import dataclass, replace

from trimkit.algorithms.layer import LayerGeometry, LinearLayer

INPUT_CHANNEL_MULTIPLE, MIN_OUTPUT_CHANNELS, OUTPUT_CHANNEL_MULTIPLE = 4, 16, 8


@dataclass(frozen=True)
class PixelPacking:
    input_factor: int
    """The number of input pixels per packed pixel."""
    geometry: LayerGeometry
    kernel_padding: list[tuple[int, int]]
    """For each output pixel in a packed pixel, the number of zero columns left and right of the kernel."""

    @property
    def output_factor(self) -> int:
        return len(self.kernel_padding)


def find_pixel_packing(layer: LinearLayer, input_width: int, output_width: int) -> PixelPacking | None:
    """Return the smallest packing that enables the fast kernel, or None if none is needed or possible."""
    geometry, (output_channels, *_, input_channels) = layer.geometry, layer.weight.shape
    if len(geometry.kernel) != 2 or geometry.groups > 1 or geometry.dilations[1] > 1:
        return None
    (height, width), stride, left_padding = geometry.kernel, geometry.strides[1], geometry.padding[1][0]
    input_factor = INPUT_CHANNEL_MULTIPLE // math.gcd(input_channels, INPUT_CHANNEL_MULTIPLE)
    valid_factors = (
        factor
        for factor in (1, 2, 4)
        if factor * output_channels >= MIN_OUTPUT_CHANNELS
        and factor * output_channels % OUTPUT_CHANNEL_MULTIPLE == 0
        and factor * stride % input_factor == output_width % factor == 0
    )
    output_factor = next(valid_factors, None)
    if not output_factor or input_factor == output_factor == 1 or input_width % input_factor or width == 1:
        return None
    # `left`, `right`, `packed_stride` and `span` count packed input pixels.
    left, packed_stride = math.ceil(left_padding / input_factor), output_factor * stride // input_factor
    starts = [left * input_factor - left_padding + pixel * stride for pixel in range(output_factor)]
    span = math.ceil((starts[-1] + width) / input_factor)
    right = (output_width // output_factor - 1) * packed_stride + span - left - input_width // input_factor
    strides, padding = (geometry.strides[0], packed_stride), (geometry.padding[0], (left, max(right, 0)))
    geometry = replace(geometry, kernel=(height, span), strides=strides, padding=padding)
    return PixelPacking(input_factor, geometry, [(x, span * input_factor - width - x) for x in starts])
