"""The compact network's encoder, which maps one frame to features at strides 16, 8 and 4."""

import functools
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from flowunc import ops
from flowunc.models.layers import Conv, Residual, normalize_rms

_RGB_TO_CELL = np.tile(np.eye(3), 16)  # (3, 48): copies a colour to the 16 pixels of a cell.


class Level(struct.PyTreeNode):
    """One level of the feature pyramid. Both fields are (N, h, w, C)."""

    context: Array  # The input of the update blocks.
    descriptors: Array  # Unit vectors, for matching.


class Encoding(struct.PyTreeNode):
    """The encoder's output for one frame. A video stream reuses it for both of a frame's pairs."""

    levels: tuple[Level, ...]  # From coarse to fine.
    grey: Array  # (N, H, W, 1): the padded and downscaled frame.
    colour: Array  # The mean RGB of each 4x4 cell.
    half_resolution_level: Level | None = None  # The coarsest level of the frame at half its size.
    # The padded frame's size divided by that of `grey`.
    downscale_factor: int = struct.field(pytree_node=False, default=1)


class PyramidEncoder(nn.Module):
    """A feature pyramid network. `widths` are the channels at strides 4, 8, 16 and 32."""

    widths: tuple[int, ...]
    dtype: Any = None

    @nn.compact
    def __call__(self, image: Array) -> Encoding:
        conv = functools.partial(Conv, dtype=self.dtype)
        cells = ops.space_to_depth(image, 4)
        detail, local_statistics = _normalize_local_contrast(cells)
        x = conv(self.widths[0])(detail) + conv(self.widths[0], 1)(local_statistics)
        pyramid = [Residual(self.dtype)(x)]
        for width, block_count in zip(self.widths[1:], (1, 2, 1), strict=True):
            x = conv(width, stride=2)(normalize_rms(pyramid[-1]))
            for _ in range(block_count):
                x = Residual(self.dtype)(x)
            pyramid.append(x)

        levels, context = [], normalize_rms(pyramid.pop())
        for x in reversed(pyramid):
            context = normalize_rms(x + ops.upsample(conv(x.shape[-1], 1, gain=0.3)(context), 2))
            channels = min(x.shape[-1], 64)
            descriptors = normalize_rms(conv(channels, 1)(context)) * channels**-0.5
            levels.append(Level(context, descriptors))
        grey = _project_channels(cells, np.kron(np.eye(16), [[0.3], [0.5], [0.2]]))
        colour = _project_channels(cells, _RGB_TO_CELL.T / 16)
        return Encoding(tuple(levels), ops.depth_to_space(grey, 4), colour)


def _project_channels(cells: Array, matrix: np.ndarray) -> Array:
    """Applies a constant matrix, which is much faster than slicing interleaved RGB channels."""
    return jnp.matmul(cells, matrix.astype(cells.dtype), precision="highest")


def _normalize_local_contrast(cells: Array) -> tuple[Array, Array]:
    """Returns 4x4 cells normalised by the local mean colour and contrast, and those statistics.

    Dark and low-contrast regions then match as well as bright ones, even in half precision.
    """

    def apply_box_filter(field: Array) -> Array:
        return jnp.asarray(sum(ops.shifted(field, ops.window_offsets(1)))) / 9

    colour = apply_box_filter(_project_channels(cells, _RGB_TO_CELL.T / 16))
    detail = cells - _project_channels(colour, _RGB_TO_CELL)
    contrast = jnp.sqrt(apply_box_filter(jnp.square(detail).mean(-1, keepdims=True)) + 0.01**2)
    return detail / contrast, jnp.concatenate([2 * colour - 1, jnp.log(contrast) / 2 + 1.5], -1)
