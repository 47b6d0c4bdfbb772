"""Weighted least-squares affine fits around every pixel."""

import jax.numpy as jnp
from jax import Array, lax

_MIN_TOTAL_WEIGHT = 1e-12  # The derivative of its reciprocal fits float32.


def local_affine_fit(values: Array, weights: Array, reach: float) -> Array:
    """Evaluates at each pixel the weighted least-squares affine fit to its neighbourhood.

    Unlike a blur, the fit extrapolates a slope into regions without weight, which flow needs where
    it leaves the frame.

    Args:
        values: (..., H, W, C) field to fit.
        weights: (..., H, W, 1) non-negative weights. Only their ratios matter.
        reach: decay length in pixels. A neighbour's weight is multiplied by
            exp(-distance / reach) along each axis.

    Returns:
        (..., H, W, C) fitted values. A pixel whose value or weight is not finite is excluded from
        every fit, and its result is NaN unless its weight is zero. A pixel with no weight in its
        neighbourhood keeps its value.
    """

    def compute_moments(field: Array, axis: int, order_count: int) -> list[Array]:
        position = jnp.arange(field.shape[axis], dtype=field.dtype) / reach
        offset = position - position[:, None]
        # The kernel is truncated to keep denormal numbers out of the products.
        kernel = jnp.where(jnp.abs(offset) < 16, jnp.exp(-jnp.abs(offset)), 0)
        kernels = jnp.stack([kernel * offset**order for order in range(order_count)])
        subscripts = "oij,...jwc->o...iwc" if axis == -3 else "oij,...hjc->o...hic"
        return list(jnp.einsum(subscripts, kernels, field, precision="highest"))

    is_finite = jnp.isfinite(values).all(-1, keepdims=True) & jnp.isfinite(weights)
    is_defined = is_finite | (weights == 0)
    weights = jnp.where(is_finite & (weights >= 0), weights, 0)
    max_weight = lax.stop_gradient(weights).max((-3, -2), keepdims=True)
    is_extreme = (max_weight > 1e3) | ((max_weight < 1e-3) & (max_weight > 1e-18))
    weights *= jnp.where(is_extreme, 1 / jnp.minimum(max_weight, 1e37), 1)

    # Channel 0 holds the moments of the weights, and the others those of the weighted values.
    stacked = jnp.concatenate([weights, weights * jnp.where(is_finite, values, 0)], -1)
    row_sum, sum_x, sum_xx = compute_moments(stacked, -2, 3)
    total, sum_y, sum_yy = compute_moments(row_sum, -3, 3)
    sum_x, sum_xy = compute_moments(sum_x, -3, 2)
    (sum_xx,) = compute_moments(sum_xx[..., :1], -3, 1)

    has_weight = total[..., :1] > _MIN_TOTAL_WEIGHT
    mass = jnp.where(has_weight, total[..., :1], 1)
    x, y, mean = sum_x[..., :1] / mass, sum_y[..., :1] / mass, total[..., 1:] / mass
    ridge = 0.02  # Regularises the slope where the weight lies on one point or one line.
    xx, yy = sum_xx / mass - x * x + ridge, sum_yy[..., :1] / mass - y * y + ridge
    xy = sum_xy[..., :1] / mass - x * y
    cov_x, cov_y = sum_x[..., 1:] / mass - x * mean, sum_y[..., 1:] / mass - y * mean
    fit = mean - ((yy * x - xy * y) * cov_x + (xx * y - xy * x) * cov_y) / (xx * yy - xy * xy)
    return jnp.where(is_defined, jnp.where(has_weight, fit, values), jnp.nan)
