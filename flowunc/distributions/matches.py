"""A categorical distribution over the correspondences between the cells of two frames."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from flowunc.distributions.base import Distribution
from flowunc.ops import pixel_grid
from flowunc.ops.numerics import MAX_DIFFERENCE, clip_finite


class Matches(Distribution):
    """A distribution over flow, in pixels, from each cell of frame 1 to the cells of frame 2.

    Attributes:
        log_weights: (..., H, W, H, W) normalised log probabilities, over the last two axes.
        stride: side of a cell, in pixels.
    """

    log_weights: Array
    stride: int = struct.field(pytree_node=False)

    @property
    def mean(self) -> Array:
        centres = self._compute_cell_centres()
        weights = jnp.exp(clip_finite(self.log_weights, -np.inf, 0))
        return jnp.einsum("...yx,yxc->...c", weights, centres, precision="highest") - centres

    def log_prob(self, value: Array) -> Array:
        """Interpolates the log weight per square pixel between the four cells around the target."""
        height, width = self.log_weights.shape[-2:]
        target = pixel_grid(height, width) + value / self.stride

        def compute_linear_weights(position: Array, size: int) -> Array:
            distance = jnp.abs(jnp.clip(position, 0, size - 1)[..., None] - jnp.arange(size))
            return jnp.maximum(1 - distance, 0)

        weights_y = compute_linear_weights(target[..., 1], height)
        weights_x = compute_linear_weights(target[..., 0], width)
        bilinear_weights = weights_y[..., :, None] * weights_x[..., None, :]
        # Without the clipping, a cell with zero probability would contribute 0 * -inf.
        terms = bilinear_weights * jnp.clip(self.log_weights, -MAX_DIFFERENCE, MAX_DIFFERENCE)
        return terms.sum((-1, -2)) - 2 * jnp.log(self.stride)

    def sample(self, key: Array) -> Array:
        logits = self.log_weights.reshape(*self.log_weights.shape[:-2], -1)
        centres = self._compute_cell_centres()
        samples = centres.reshape(-1, 2)[jax.random.categorical(key, logits)] - centres
        return jnp.where(jnp.isnan(logits).any(-1, keepdims=True), jnp.nan, samples)

    def _compute_cell_centres(self) -> Array:
        height, width = self.log_weights.shape[-2:]
        return pixel_grid(height, width, self.stride)
