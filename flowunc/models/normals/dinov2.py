"""The vision transformer DINOv2 (Oquab et al., 2023) and its layers."""

from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from flowunc import ops
from flowunc.models.layers import normalize_imagenet
from flowunc.ops.numerics import multiply_matrices_keep_gradient_dtype


class DINOv2(nn.Module):
    """The DINOv2 vision transformer as an encoder, by default DINOv2-small.

    Attributes:
        taps: the 1-based indices of the blocks whose outputs are concatenated, each after the final
            layer normalisation. Blocks after the last of them are not created.
        width: the token dimension.
        positions: the side length of the stored grid of position embeddings.
        dtype: of the operands of matrix products. Their results are float32.
    """

    taps: tuple[int, ...] = (12,)
    width: int = 384
    positions: int = 37
    dtype: Any = None

    stride: ClassVar[int] = 14

    @nn.compact
    def __call__(self, image: Array) -> Array:
        """Maps (N, H, W, 3) RGB in 0..1 to (N, H // 14, W // 14, len(taps) * width) features."""
        batch_size, rows, columns = len(image), *(size // self.stride for size in image.shape[1:3])
        image = image[:, : rows * self.stride, : columns * self.stride]
        patches = ops.space_to_depth(normalize_imagenet(image), self.stride)
        initializer, side = nn.initializers.normal(0.02), self.positions
        embeddings = self.param("positions", initializer, (side, side, self.width))
        embeddings = jnp.einsum(
            "ih,hwc->iwc", _make_bicubic_matrix(side, rows), embeddings, precision="highest"
        )
        embeddings = jnp.einsum(
            "jw,iwc->ijc", _make_bicubic_matrix(side, columns), embeddings, precision="highest"
        )
        tokens = Linear(self.width, self.dtype, name="patches")(patches) + embeddings
        class_token = self.param("summary", initializer, (self.width,))
        tokens = jnp.concatenate(
            [tokens.reshape(batch_size, -1, self.width), jnp.tile(class_token, (batch_size, 1, 1))],
            1,
        )
        norm, outputs = nn.LayerNorm(name="norm"), []
        for index in range(max(self.taps)):
            tokens = _TransformerBlock(self.dtype, name=f"block_{index}")(tokens)
            if index + 1 in self.taps:
                outputs.append(norm(tokens[:, :-1]))
        return jnp.concatenate(outputs, -1).reshape(batch_size, rows, columns, -1)


class Linear(nn.Module):
    """A dense layer whose operands have `dtype`, and whose result is float32."""

    features: int
    dtype: Any = None
    gain: float = 1.0

    @nn.compact
    def __call__(self, x: Array) -> Array:
        initializer = nn.initializers.variance_scaling(self.gain**2, "fan_in", "normal")
        kernel = self.param("kernel", initializer, (x.shape[-1], self.features))
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        rows, kernel = nn.dtypes.promote_dtype(x.reshape(-1, len(kernel)), kernel, dtype=self.dtype)
        return (multiply_matrices_keep_gradient_dtype(rows, kernel) + bias).reshape(
            *x.shape[:-1], -1
        )


class SelfAttention(nn.Module):
    """Multi-head self-attention over (N, ..., C) tokens, with one head per 64 channels.

    Attributes:
        gain: scales the initial weights of the output projection.
        stride: subsamples the keys and values along each token axis.
    """

    dtype: Any = None
    gain: float = 1.0
    stride: int = 1

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        batch_size, *token_axes, width = tokens.shape
        head_count = max(width // 64, 1)

        def split_heads(x: Array, stride: int) -> Array:
            x = jax.lax.slice(x, [0] * x.ndim, x.shape, (1, *[stride] * len(token_axes), 1))
            x = x.reshape(batch_size, -1, head_count, width // head_count).swapaxes(1, 2)
            return jax.lax.collapse(x, 0, 2).astype(self.dtype or x.dtype)

        qkv = jnp.split(Linear(3 * width, self.dtype, name="qkv")(tokens), 3, -1)
        attended = ops.map_batch(
            _compute_attention, *map(split_heads, qkv, (1, self.stride, self.stride))
        )
        attended = (
            attended.reshape(batch_size, head_count, -1, width // head_count)
            .swapaxes(1, 2)
            .reshape(tokens.shape)
        )
        return Linear(width, self.dtype, self.gain, name="out")(attended)


class _TransformerBlock(nn.Module):
    dtype: Any = None

    @nn.compact
    def __call__(self, x: Array) -> Array:
        width = x.shape[-1]
        scale1, scale2 = (self.param(f"scale{i}", nn.initializers.ones, (width,)) for i in (1, 2))
        attention = SelfAttention(self.dtype, name="attention")
        x += scale1 * attention(nn.LayerNorm(name="norm1")(x))
        hidden = Linear(4 * width, self.dtype, name="fc1")(nn.LayerNorm(name="norm2")(x))
        hidden *= 0.5 + 0.5 * jax.lax.erf(hidden * 0.5**0.5)  # GELU; `nn.gelu` uses a slower erfc.
        return x + scale2 * Linear(width, self.dtype, name="fc2")(hidden)


@jax.checkpoint
def _compute_attention(queries: Array, keys: Array, values: Array) -> Array:
    """Computes one head of softmax attention over (L, C) arrays."""
    logits = multiply_matrices_keep_gradient_dtype(keys, queries.T)
    weights = jnp.exp((logits - jax.lax.stop_gradient(logits).max(0)) * keys.shape[-1] ** -0.5)
    # A row of ones makes the product also sum the weights. A separate sum is slow on a CPU.
    values = jnp.pad(values.T, ((0, 1), (0, 0)), constant_values=1)
    sums = multiply_matrices_keep_gradient_dtype(values, weights.astype(values.dtype))
    return (sums[:-1] / sums[-1:]).T


def _make_bicubic_matrix(input_size: int, output_size: int) -> np.ndarray:
    """Returns PyTorch's (output_size, input_size) weights. JAX's kernel and border rule differ."""
    centres = (np.arange(output_size) + 0.5) * input_size / output_size - 0.5
    taps = np.floor(centres)[:, None] + np.arange(-1, 3)
    t = np.abs(taps - centres[:, None])
    weights = np.where(t <= 1, (1.25 * t - 2.25) * t * t + 1, -0.75 * (t - 1) * (t - 2) ** 2)
    one_hot = np.eye(input_size)[np.clip(taps, 0, input_size - 1).astype(int)]
    return np.einsum("nt,nto->no", weights, one_hot).astype(np.float32)
