"""Numerical conventions: dtypes, validity, overflow and mixed-precision matrix products.

Accelerators apply `jax.default_matmul_precision("bfloat16")` themselves. XLA's CPU backend ignores
it, although many CPUs multiply bfloat16 twice as fast. Every other bfloat16 operation is slow on a
CPU, so only the operands of matrix products are cast.
"""

import functools
from typing import Any, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from flowunc.limits import UNKNOWN_FLOW
from flowunc.ops.backend import is_cpu_backend

# Differences saturate here, far beyond any valid flow, so that their squares fit float32.
MAX_DIFFERENCE = 1e12
MIN_DIRECTION_LENGTH = 1e-18  # The square of a shorter vector underflows float32.
_MAX_DISTANCE = 1e30  # The sum over an image fits float32.
_MIN_BFLOAT16_DIMENSION = 96  # For smaller matrices, the cast takes longer than it saves.


def promote_to_float32(value: Array) -> Array:
    """Converts `value` to a JAX array of at least float32 precision."""
    return jnp.asarray(value, jnp.result_type(value, jnp.float32))


@overload
def compute_valid_flow_mask(flow: np.ndarray) -> np.ndarray: ...
@overload
def compute_valid_flow_mask(flow: Array) -> Array: ...
def compute_valid_flow_mask(flow: Any) -> Any:
    """Marks the flow vectors whose components are both smaller in magnitude than `UNKNOWN_FLOW`.

    Args:
        flow: (..., 2) displacements in pixels. NaN and infinite components are invalid.

    Returns:
        (...) boolean mask: a NumPy array for NumPy input, and a JAX array otherwise.
    """
    # The threshold is float32, because it overflows float16.
    in_range = abs(flow) < np.float32(UNKNOWN_FLOW)
    return in_range[..., 0] & in_range[..., 1]


def compute_largest_component(vectors: Array) -> Array:
    """Returns the (...) largest magnitude in each (..., D) vector, with its gradient stopped."""
    magnitudes = jnp.abs(lax.stop_gradient(promote_to_float32(vectors)))
    return functools.reduce(jnp.maximum, jnp.unstack(magnitudes, axis=-1))


def convert_to_mask(values: Any) -> Any:
    """Marks the positive, finite elements of a NumPy or JAX array. A cast would include NaN."""
    return values if values.dtype == bool else (values > 0) & (values < np.inf)


def clip_finite(values: Any, low: float, high: float) -> Array:
    """Clips the finite `values`, in at least float32.

    Unlike in `jnp.clip`, infinities remain detectable, and the derivative at a bound is 1.
    """
    values = promote_to_float32(values)
    is_clipped = ((values < low) | (values > high)) & jnp.isfinite(values)
    return jnp.where(is_clipped, lax.stop_gradient(values).clip(low, high), values)


def subtract_saturating(first: Any, second: Any, limit: float = MAX_DIFFERENCE) -> Array:
    """Computes `first - second` in at least float32, clipped to `limit` if both are finite."""
    difference = promote_to_float32(first) - second
    is_clipped = (jnp.abs(difference) > limit) & jnp.isfinite(first) & jnp.isfinite(second)
    return jnp.where(is_clipped, lax.stop_gradient(difference).clip(-limit, limit), difference)


def compute_safe_abs(values: Array) -> Array:
    """Computes the absolute value, with a derivative of 0 at zero. That of `jnp.abs` is 1."""
    return values * jnp.sign(values)


def compute_safe_sqrt(values: Array) -> Array:
    """Computes the square root, with a derivative of 0 instead of infinity at zero."""
    is_zero = values == 0
    return jnp.where(is_zero, 0, jnp.sqrt(jnp.where(is_zero, 1, values)))


def compute_distance(first: Any, second: Any) -> Array:
    """Computes the (...) Euclidean distances between (..., D) vectors, in at least float32.

    The distance between finite vectors is finite: each difference saturates at 1e30. The gradient
    is 0 where the distance is zero or not finite, so that a mask on the result excludes a NaN.
    """
    first, second = jnp.broadcast_arrays(promote_to_float32(first), promote_to_float32(second))
    differences = [
        subtract_saturating(first[..., axis], second[..., axis], _MAX_DISTANCE)
        for axis in range(first.shape[-1])
    ]
    l1_norm = lax.stop_gradient(functools.reduce(jnp.add, map(jnp.abs, differences)))
    is_finite, is_large = l1_norm < np.inf, l1_norm > 2.0**60
    scale = jnp.where(is_large, 2.0**-60, 1)  # A power of two changes no rounding.
    squares = [jnp.square(scale * jnp.where(is_finite, x, 0)) for x in differences]
    norm = compute_safe_sqrt(functools.reduce(jnp.add, squares)) * jnp.where(is_large, 2.0**60, 1)
    return jnp.where(is_finite, norm, l1_norm)


def is_bfloat16_enabled() -> bool:
    """Returns whether the backend is a CPU and the default matmul precision is bfloat16."""
    return is_cpu_backend() and jax.default_matmul_precision.value == "bfloat16"


def maybe_cast_to_bfloat16(operand: Array) -> Array:
    """Casts `operand` to bfloat16 if `is_bfloat16_enabled()`."""
    return operand.astype(jnp.bfloat16) if is_bfloat16_enabled() else operand


def multiply_matrices(left: Array, right: Array) -> Array:
    """Computes `left @ right`, accumulated and returned in at least float32."""
    accumulation_dtype = jnp.result_type(left, right, jnp.float32)
    if min(right.shape[-2:]) >= _MIN_BFLOAT16_DIMENSION:
        left, right = maybe_cast_to_bfloat16(left), maybe_cast_to_bfloat16(right)
    return jnp.matmul(left, right, preferred_element_type=accumulation_dtype)


@jax.custom_jvp
def multiply_matrices_keep_gradient_dtype(left: Array, right: Array) -> Array:
    """Computes `multiply_matrices`, with derivatives in the dtype of the operands.

    For bfloat16 operands, that makes the gradient twice as fast.
    """
    return multiply_matrices(left, right)


multiply_matrices_keep_gradient_dtype.defjvps(
    lambda tangent, result, _, right: (tangent @ right).astype(result.dtype),
    lambda tangent, result, left, _: (left @ tangent).astype(result.dtype),
)
