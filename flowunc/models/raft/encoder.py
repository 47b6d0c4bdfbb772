"""The residual encoder that maps frames to features at stride 8."""

import functools
from typing import Any

import flax.linen as nn
from jax import Array

from flowunc.models.layers import NormFunction, apply_conv

_apply_he_conv = functools.partial(
    apply_conv, kernel_init=nn.initializers.variance_scaling(2, "fan_out", "normal")
)


class Encoder(nn.Module):
    """Maps (N, H, W, C) to (N, H / 8, W / 8, `features`). `widths` are at strides 2, 4 and 8."""

    features: int
    widths: tuple[int, ...]
    norm: NormFunction
    blocks: tuple[int, ...] = (2, 2, 2)
    bottleneck: bool = False
    dtype: Any = None

    @nn.compact
    def __call__(self, x: Array, update_statistics: bool = False) -> Array:
        """With `update_statistics`, batch normalisation runs in training mode."""
        x = _apply_he_conv(x, self.widths[0], 7, stride=2, dtype=self.dtype, name="conv1")
        x = nn.relu(self.norm(x, name="norm1", update_statistics=update_statistics))
        for level, (width, block_count) in enumerate(zip(self.widths, self.blocks, strict=True), 1):
            for index in range(block_count):
                stride, name = 2 if level > 1 and index == 0 else 1, f"layer{level}_{index}"
                block = EncoderBlock(
                    width, stride, self.norm, self.bottleneck, self.dtype, name=name
                )
                x = block(x, update_statistics)
        return _apply_he_conv(x, self.features, 1, dtype=self.dtype, name="conv2")


class EncoderBlock(nn.Module):
    """A residual block that, unlike ResNet's, has a ReLU both before and after the sum."""

    width: int
    stride: int
    norm: NormFunction
    bottleneck: bool
    dtype: Any = None

    @nn.compact
    def __call__(self, x: Array, update_statistics: bool) -> Array:
        layers = [(self.width, 3, self.stride), (self.width, 3, 1)]
        if self.bottleneck:
            layers = [
                (self.width // 4, 1, 1),
                (self.width // 4, 3, self.stride),
                (self.width, 1, 1),
            ]
        y = x
        for index, (width, size, stride) in enumerate(layers, 1):
            y = _apply_he_conv(y, width, size, stride=stride, dtype=self.dtype, name=f"conv{index}")
            y = nn.relu(self.norm(y, name=f"norm{index}", update_statistics=update_statistics))
        if self.stride > 1:
            x = _apply_he_conv(
                x, self.width, 1, stride=self.stride, dtype=self.dtype, name="shortcut"
            )
            x = self.norm(x, name="shortcut_norm", update_statistics=update_statistics)
        return nn.relu(x + y)
