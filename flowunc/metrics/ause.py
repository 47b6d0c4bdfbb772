"""Sparsification metrics: how well an uncertainty ranks the errors (Ilg et al., 2018)."""

import functools
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from flowunc.errors import InputError
from flowunc.metrics.aggregation import map_images
from flowunc.metrics.radix_select import (
    SortKeys,
    compute_retained_means,
    compute_sort_keys,
    encode_sort_keys,
)
from flowunc.ops.backend import copy_to_device
from flowunc.ops.numerics import compute_safe_sqrt, convert_to_mask

type Metric = Literal["mean", "rmse", "outliers"]
type Rule = Literal["count", "quantile"]


class Sparsification(NamedTuple):
    """The result of `sparsification`: two (..., steps) curves and three (...) areas.

    Attributes:
        curve: at index k, the metric after the most uncertain k / steps of the pixels are removed.
        oracle: the same curve when the pixels with the largest errors are removed.
        ause: area under the sparsification error, `curve - oracle`. Zero is a perfect ranking.
        ausc: area under `curve`. Lower is better.
        aurg: area between the metric over all pixels and `curve`. Zero is a random ranking.
    """

    curve: Array
    oracle: Array
    ause: Array
    ausc: Array
    aurg: Array


def sparsification(
    error: ArrayLike,
    uncertainty: ArrayLike,
    valid: ArrayLike | None = None,
    *,
    steps: int = 100,
    pooled: bool = False,
    normalise: bool = True,
    metric: Metric = "mean",
    threshold: float | None = None,
    rule: Rule = "count",
) -> Sparsification:
    """Computes sparsification curves and their areas, independently of the order of the pixels.

    Args:
        error: (..., H, W) error of each pixel, converted to float32.
        uncertainty: (..., H, W), larger where more uncertain. Only its order as float32 matters.
        valid: (..., H, W) mask of the pixels to evaluate. Values at other pixels have no effect.
        steps: number of points on a curve.
        pooled: whether to rank the pixels of all images together. `Pool` does so incrementally.
        normalise: whether to divide by the metric over all valid pixels, so that curves start at 1.
        metric: "mean" or "rmse" of the error, or "outliers": the fraction of errors >= `threshold`.
        threshold: in the unit of `error`. It is required for "outliers" and invalid otherwise.
        rule: "count" removes exactly k / steps of the pixels, rounded down, and assigns tied pixels
            their mean; an area is the mean of the points. "quantile" is the rule of Poggi et al.
            and PDC-Net: it retains every pixel up to the quantile, ties included, and integrates by
            the trapezoidal rule to a last point of 0.

    Returns:
        The curves and areas of each image, or of all images if `pooled`. An image's results are all
        NaN if it has no valid pixel, or a valid pixel whose uncertainty is NaN or whose error is
        negative or not finite. They are all 0 if its metric is 0. Derivatives are with respect to
        `error`, with both rankings held constant.

    Raises:
        InputError: if an option is invalid, or the maps are empty or differ in shape.
    """
    validate_options(steps, metric, threshold, rule)
    maps = prepare_maps(error, uncertainty, valid)
    return _compute_sparsification(maps, threshold, steps, pooled, normalise, metric, rule)


@functools.partial(jax.jit, static_argnames=("steps", "pooled", "normalise", "metric", "rule"))
def _compute_sparsification(
    maps: tuple[Array, Array, Array],
    threshold: float | None,
    steps: int,
    pooled: bool,
    normalise: bool,
    metric: Metric,
    rule: Rule,
) -> Sparsification:
    def sparsify_image(error: Array, uncertainty: Array, valid: Array) -> Sparsification:
        uncertainty_keys = compute_sort_keys(uncertainty, valid)
        error_keys = compute_sort_keys(error, valid)
        valid_count = error_keys.valid_count.astype(jnp.int32)
        ranks = compute_retained_counts(valid_count, steps, rule).astype(jnp.int32)
        exponent = _compute_scale_exponent(error_keys.max_key, metric)
        unscaled = compute_pixel_values(error, threshold)
        factored_values = unscaled, _multiply_by_power_of_two(jnp.float32(1), exponent)
        values = jnp.where(valid, unscaled, 0)
        values = _multiply_by_power_of_two(values, exponent, scale_tangent=normalise)
        if metric == "rmse":
            values = jnp.square(values)
            factored_values = values, jnp.float32(1)

        average = functools.partial(
            compute_retained_means,
            values=values,
            valid=valid,
            ranks=ranks,
            factored_values=factored_values,
            retain_ties=rule == "quantile",
        )
        curve = average(uncertainty_keys, values_follow_keys=False)
        means = jnp.stack([curve, average(error_keys, values_follow_keys=metric != "outliers")])
        curves = compute_safe_sqrt(means) if metric == "rmse" else means
        result = summarize_curves(curves, normalise, rule)
        if not normalise:
            result = jax.tree.map(lambda x: _multiply_by_power_of_two(x, -exponent), result)
        is_defined = (valid_count > 0) & are_values_in_range(error_keys, uncertainty_keys)
        return jax.tree.map(lambda field: jnp.where(is_defined, field, jnp.nan), result)

    return map_images(sparsify_image, () if pooled else maps[0].shape[:-2], *maps)


def _compute_scale_exponent(max_error_key: Array, metric: Metric) -> Array:
    """The exponent of a factor on the errors that keeps their sums within the range of float32."""
    if metric == "outliers":
        return jnp.int32(0)
    exponent = (max_error_key >> 23 & 255).astype(jnp.int32) - 127
    return exponent.clip(-10, 47 if metric == "rmse" else 95) - exponent


def _multiply_by_power_of_two(values: Array, exponent: Array, scale_tangent: bool = False) -> Array:
    """Factors that cancel are omitted from the tangent, because its intermediates may overflow."""
    factor = lax.bitcast_convert_type(exponent + 127 << 23, jnp.float32)
    if scale_tangent:
        return factor * values
    constant = lax.stop_gradient(values)
    return factor * constant + (values - constant)


def validate_options(steps: int, metric: Metric, threshold: float | None, rule: Rule) -> None:
    """Raises `InputError` for invalid options of `sparsification`."""
    if steps < 1:
        raise InputError(f"steps must be at least 1, got {steps}")
    for name, value, alias in ("metric", metric, Metric), ("rule", rule, Rule):
        if value not in (allowed_values := get_args(alias.__value__)):
            raise InputError(f"{name} must be one of {allowed_values}, got {value!r}")
    if (metric == "outliers") != (threshold is not None):
        raise InputError(
            "threshold must be set if and only if metric='outliers', "
            f"got metric={metric!r} and threshold={threshold}"
        )


def prepare_maps(error: Any, uncertainty: Any, valid: Any) -> tuple[Array, Array, Array]:
    """Converts the inputs of `sparsification` to JAX arrays, and validates their shapes."""
    error, uncertainty = copy_to_device(error, np.float32), copy_to_device(uncertainty, np.float32)
    if valid is None:
        valid = jnp.ones(error.shape, bool)
    else:
        valid = convert_to_mask(valid if isinstance(valid, Array) else np.asarray(valid))
        valid = copy_to_device(valid, bool)
    shapes_match = error.shape == uncertainty.shape == valid.shape
    if not shapes_match or not 0 < error.size < 2**31:
        raise InputError(
            f"error, uncertainty and valid have shapes {error.shape}, {uncertainty.shape} and "
            f"{valid.shape}; expected one shape, (..., H, W), of 1 to 2**31 - 1 pixels"
        )
    return error, uncertainty, valid


def compute_pixel_values(error: Array, threshold: float | None) -> Array:
    """Returns `error`, or if there is a `threshold`, 1 for an outlier and 0 otherwise."""
    if threshold is None:
        return error
    return (error >= jnp.asarray(threshold, jnp.float32)).astype(jnp.float32)


def compute_retained_counts(pixel_count: Any, steps: int, rule: Rule) -> Any:
    """Returns the (steps,) numbers of pixels that remain at the points of a curve."""

    def multiply_by_fractions(count: Any, numerators: np.ndarray) -> Any:
        """Computes `count * numerators // steps`, whose product may overflow int32."""
        quotient, remainder = divmod(count, steps)
        estimate = (remainder * (numerators / steps)).astype(int)
        residual = remainder * numerators - estimate * steps  # It is small, so overflows cancel.
        return quotient * numerators + estimate + residual // steps

    if rule == "quantile":
        return multiply_by_fractions(pixel_count - 1, steps - np.arange(steps)) + 1
    return pixel_count - multiply_by_fractions(pixel_count, np.arange(steps))


def are_values_in_range(error_keys: SortKeys, uncertainty_keys: SortKeys) -> Array:
    """Returns whether all errors are finite and non-negative, and no uncertainty is NaN."""
    minus_infinity, zero, infinity = encode_sort_keys(
        jnp.array([-jnp.inf, 0, jnp.inf], jnp.float32)
    )
    return (
        (error_keys.min_key >= zero)
        & (error_keys.max_key < infinity)
        & (uncertainty_keys.min_key >= minus_infinity)
        & (uncertainty_keys.max_key <= infinity)
    )


def summarize_curves(curves: Any, normalise: bool, rule: Rule) -> Sparsification:
    """Builds the result from the (2, steps) metrics, ranked by uncertainty and by error."""
    if normalise:
        curves = curves / (curves[0, 0] + (curves[0, 0] == 0))
    curve, oracle = jnp.asarray(curves, jnp.float32)
    if rule == "count":
        oracle = jnp.minimum(oracle, curve)  # Otherwise rounding can make AUSE negative.
    ausc = curve.mean() - (curve[0] / (2 * len(curve)) if rule == "quantile" else 0)
    return Sparsification(curve, oracle, (curve - oracle).mean(), ausc, curve[0] - ausc)
