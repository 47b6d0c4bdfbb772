"""Uncertainty-guided sampling (Bae et al., 2021), with static shapes and without sorting."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def sample_uncertain_pixels(
    key: Array, kappa: Array, valid: Array | None, fraction: float, beta: float
) -> Array:
    """Samples the pixels on which a refinement MLP trains.

    Args:
        key: a PRNG key.
        kappa: (N, H, W) concentrations. Lower is more uncertain.
        valid: (N, H', W') mask of the labelled pixels, at any resolution, or None for all.
        fraction: the fraction of the pixels to sample.
        beta: the fraction of the samples that are the most uncertain labelled pixels. The others
            are drawn uniformly from all remaining pixels.

    Returns:
        (N, sample_count) increasing indices into each flattened map.
    """
    batch_size, height, width = kappa.shape
    sample_count = max(1, int(fraction * height * width))
    uncertainty = 1 / (1 + lax.stop_gradient(kappa).astype(jnp.float32))
    if valid is not None:
        rows = np.arange(height) * valid.shape[1] // height
        columns = np.arange(width) * valid.shape[2] // width
        uncertainty = jnp.where(valid[:, rows][:, :, columns] > 0, uncertainty, 0)
    uncertain_mask = _compute_top_k_mask(
        uncertainty.reshape(batch_size, -1), int(beta * sample_count)
    )
    sample_mask = _compute_top_k_mask(
        jnp.where(uncertain_mask, 1, jax.random.uniform(key, uncertain_mask.shape)), sample_count
    )
    return jax.vmap(lambda mask: jnp.flatnonzero(mask, size=sample_count))(sample_mask)


def compute_aligned_points(
    indices: Array, grid_size: tuple[int, ...], image_size: tuple[int, ...]
) -> Array:
    """Converts flat grid indices to (..., 2) image coordinates (x, y), with aligned corners."""
    step_y, step_x = (
        (pixels - 1) / max(cells - 1, 1)
        for cells, pixels in zip(grid_size, image_size, strict=True)
    )
    return jnp.stack([indices % grid_size[1] * step_x, indices // grid_size[1] * step_y], -1)


def _compute_top_k_mask(scores: Array, k: int) -> Array:
    """Masks the `k` largest in each row of (N, L) scores in 0..1. Ties go to the lowest index.

    Non-negative floats are ordered like their bit patterns, so a radix search finds the threshold.
    """
    keys = lax.bitcast_convert_type(scores.astype(jnp.float32), jnp.int32)

    def update_threshold(threshold: Array, bit: Array) -> tuple[Array, None]:
        is_bit_set = (keys >= threshold | bit).sum(-1, keepdims=True) >= k
        return jnp.where(is_bit_set, threshold | bit, threshold), None

    threshold, _ = lax.scan(
        update_threshold, jnp.zeros_like(keys[:, :1]), 1 << jnp.arange(29, -1, -1, jnp.int32)
    )
    above, tied = keys > threshold, keys == threshold
    return above | tied & (tied.cumsum(-1) <= k - above.sum(-1, keepdims=True))
