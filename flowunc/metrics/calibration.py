"""Calibration metrics: the agreement between nominal confidence levels and observed coverage."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from flowunc.metrics.aggregation import sum_by_group

LEVELS = np.arange(1, 20) / 20


@jax.jit
def coverage(probability: Array, valid: Array) -> Array:
    """Computes the fraction of valid pixels whose error is within `radius(p)`, for p in `LEVELS`.

    Args:
        probability: (..., H, W) result of `prediction.probability(error)`: the confidence level
            whose radius equals the error.
        valid: (..., H, W) boolean mask.

    Returns:
        (..., 19) coverage curve, which equals `LEVELS` for a calibrated model. It is NaN for an
        image with no valid pixel, or with a valid pixel whose probability is NaN.
    """
    bin_count = len(LEVELS) + 1
    level = (jnp.ceil(probability * bin_count).astype(jnp.int32) - 1).clip(0, bin_count - 1)
    totals, counts = sum_by_group(probability, valid, level, bin_count)
    fractions = counts.cumsum(-1)[..., :-1] / counts.sum(-1, keepdims=True)
    return jnp.where(jnp.isnan(totals).any(-1, keepdims=True), jnp.nan, fractions)


def calibration_error(curve: Array) -> Array:
    """Computes the mean absolute difference between a coverage curve and `LEVELS`.

    Args:
        curve: (..., 19) result of `coverage`.

    Returns:
        (...) errors. Zero is perfect calibration.
    """
    return jnp.abs(curve - LEVELS).mean(-1)
