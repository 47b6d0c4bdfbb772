"""A small U-Net that predicts flow uncertainty from a large receptive field."""

import functools
from typing import Any

import flax.linen as nn
from jax import Array

from flowunc import ops
from flowunc.models.layers import Conv, Residual, normalize_rms
from flowunc.ops.numerics import promote_to_float32


class UncertaintyUNet(nn.Module):
    """Maps two feature maps on one grid to `output_channels` channels in at least float32.

    Its coarse levels detect failures that span a whole region.

    Attributes:
        widths: the channels of each level. Each level has half the resolution of the previous one.
    """

    widths: tuple[int, ...]
    output_channels: int
    dtype: Any = None

    @nn.compact
    def __call__(self, context: Array, confidence_features: Array) -> Array:
        conv = functools.partial(Conv, dtype=self.dtype)
        width = self.widths[0]
        x = nn.silu(conv(2 * width, 1)(confidence_features) + conv(2 * width, 1, gain=0.5)(context))
        skips = [conv(width, 1, gain=1.4)(x)]
        for width in self.widths[1:]:
            skips.append(Residual(self.dtype)(conv(width, 1)(ops.average_pool(skips[-1], 2))))
        x = skips.pop()
        for skip in reversed(skips):
            x = skip + ops.upsample(conv(skip.shape[-1], 1, gain=0.5)(normalize_rms(x)), 2)
        x = Residual(self.dtype)(x)
        x = nn.silu(conv(x.shape[-1], 1, gain=1.4)(normalize_rms(x)))
        return promote_to_float32(conv(self.output_channels, 1, gain=0.1)(x))
