"""Accuracy of optical flow, of surface normals and of an ensemble's members.

The definitions are those of the Sintel, KITTI and Spring benchmarks, of Bae et al. (2021) and of
Ilg et al. (2018), respectively.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from flowunc.distributions import Laplace, Point
from flowunc.distributions.ensemble import compute_member_moments, select_nearest_member
from flowunc.distributions.spherical import compute_angle
from flowunc.errors import InputError
from flowunc.metrics.aggregation import Ratio, RootRatio, sum_by_group
from flowunc.ops import materialized
from flowunc.ops.numerics import (
    MIN_DIRECTION_LENGTH,
    compute_distance,
    compute_largest_component,
    compute_valid_flow_mask,
    convert_to_mask,
    subtract_saturating,
)

ANGLE_THRESHOLDS = 5, 7.5, 11.25, 22.5, 30  # In degrees.
_FLOW_GROUP_SHAPE = 5, 2, 3, 2  # Error bin, outlier or not, speed bin, occluded or not.


def endpoint_error(flow: Array, truth: Array) -> Array:
    """Computes the Euclidean distance between predicted and ground-truth flow.

    Args:
        flow: (..., 2) predicted flow, in pixels.
        truth: (..., 2) ground-truth flow, in pixels.

    Returns:
        (...) float32 errors, in pixels. The gradient is 0 where an error is zero or not finite.

    Raises:
        InputError: if the shapes differ or are not (..., 2).
    """
    if flow.shape != truth.shape or flow.shape[-1:] != (2,):
        raise InputError(
            f"flow and truth must have equal shapes (..., 2), got {flow.shape} and {truth.shape}"
        )
    return compute_distance(jnp.asarray(flow, jnp.float32), jnp.asarray(truth, jnp.float32))


@jax.jit
def flow_accuracy(
    flow: Array, truth: Array, valid: Array | None = None, occluded: Array | None = None
) -> dict[str, Ratio]:
    """Computes the standard accuracy metrics of optical flow.

    Args:
        flow: (..., H, W, 2) predicted flow, in pixels. A non-finite vector makes the endpoint
            errors NaN, and is an outlier at every threshold.
        truth: (..., H, W, 2) ground-truth flow, in pixels. A vector is invalid if a component is
            not finite, or has a magnitude of 1e9 or more, which marks unknown flow.
        valid: (..., H, W) mask of the pixels to evaluate. The default is all of them.
        occluded: (..., H, W) mask, which adds metrics for the visible and the occluded pixels.

    Returns:
        A `Ratio` of (...) arrays for each metric. Each key ends in the type of average, "pooled" or
        "per_image". Errors are in pixels, and rates are fractions in [0, 1].

    Raises:
        InputError: if the shapes do not match.
    """
    error, truth = endpoint_error(flow, truth), truth.astype(jnp.float32)
    speed = jax.lax.stop_gradient(jnp.sqrt(truth[..., 0] ** 2 + truth[..., 1] ** 2))
    for name, mask in ("valid", valid), ("occluded", occluded):
        if mask is not None and mask.shape != error.shape:
            raise InputError(
                f"{name} has shape {mask.shape}; expected {error.shape} for flow of {flow.shape}"
            )
    valid = compute_valid_flow_mask(truth) & (True if valid is None else convert_to_mask(valid))
    error, speed, valid = materialized((error, speed, valid))  # Else the loop is not vectorised.
    indices = (
        4 - (error < 1) - (error < 3) - (error <= 3) - (error < 5),
        1 - ((error <= 3) | (error <= 0.05 * speed)),
        1 * (speed >= 10) + (speed >= 40),
        0 if occluded is None else 1 * convert_to_mask(occluded),
    )
    group = jnp.ravel_multi_index(indices, _FLOW_GROUP_SHAPE, mode="clip")
    totals, counts = sum_by_group(error, valid, group, int(np.prod(_FLOW_GROUP_SHAPE)))
    error_bin, is_outlier, speed_bin, is_occluded = np.indices(_FLOW_GROUP_SHAPE).reshape(
        len(_FLOW_GROUP_SHAPE), -1
    )

    def compute_epe(subset: np.ndarray | bool = True) -> Ratio:
        return Ratio(jnp.where(subset, totals, 0).sum(-1), (counts * subset).sum(-1))

    def compute_rate(event: np.ndarray, subset: np.ndarray | bool = True) -> Ratio:
        return Ratio((counts * (event & subset)).sum(-1), (counts * subset).sum(-1))

    metrics = {
        "epe_per_image": compute_epe().per_image(),
        "epe_pooled": compute_epe(),
        "fl_all_pooled": compute_rate(is_outlier == 1),
        "over_1px_per_image": compute_rate(error_bin >= 1).per_image(),
        "over_3px_pooled": compute_rate(error_bin >= 3),
        "under_1px_pooled": compute_rate(error_bin < 1),
        "under_3px_pooled": compute_rate(error_bin < 2),
        "under_5px_pooled": compute_rate(error_bin < 4),
        "epe_speed_0_10_pooled": compute_epe(speed_bin == 0),
        "epe_speed_10_40_pooled": compute_epe(speed_bin == 1),
        "epe_speed_40_up_pooled": compute_epe(speed_bin == 2),
    }
    if occluded is not None:
        metrics["epe_visible_pooled"] = compute_epe(is_occluded == 0)
        metrics["epe_occluded_pooled"] = compute_epe(is_occluded == 1)
        metrics["fl_visible_pooled"] = compute_rate(is_outlier == 1, is_occluded == 0)
    return metrics


def angular_error(normals: Array, truth: Array) -> Array:
    """Computes the angle between predicted and ground-truth normals.

    Args:
        normals: (..., 3) predicted vectors of any length.
        truth: (..., 3) ground-truth vectors of any length.

    Returns:
        (...) angles in degrees, NaN where either vector is zero or not finite.

    Raises:
        InputError: if the shapes differ or are not (..., 3).
    """
    if normals.shape != truth.shape or normals.shape[-1:] != (3,):
        raise InputError(
            "normals and truth must have equal shapes (..., 3), "
            f"got {normals.shape} and {truth.shape}"
        )
    is_defined = _has_direction(normals) & _has_direction(truth)
    # Replacing the other vectors keeps their gradients at 0, so a mask on the result excludes them.
    normals, truth = (jnp.where(is_defined[..., None], x, 1) for x in (normals, truth))
    return jnp.where(is_defined, jnp.degrees(compute_angle(normals, truth)), jnp.nan)


@jax.jit
def normal_accuracy(normals: Array, truth: Array, valid: Array | None = None) -> dict[str, Ratio]:
    """Computes the standard accuracy metrics of surface normals.

    Args:
        normals: (..., H, W, 3) predicted vectors. A zero or non-finite vector makes the errors NaN,
            and exceeds every threshold.
        truth: (..., H, W, 3) ground-truth vectors. Zero and non-finite vectors are invalid.
        valid: (..., H, W) mask of the pixels to evaluate. The default is all of them.

    Returns:
        A `Ratio` of (...) arrays for each metric. Each key ends in the type of average, "pooled" or
        "per_image". Errors are in degrees. Rates are the fractions of errors that are strictly less
        than a threshold.

    Raises:
        InputError: if the shapes do not match.
    """
    error = angular_error(normals, truth)
    if valid is not None and valid.shape != error.shape:
        raise InputError(
            f"valid has shape {valid.shape}; expected {error.shape} for normals of {normals.shape}"
        )
    valid = _has_direction(truth) & (True if valid is None else convert_to_mask(valid))
    bin_count = len(ANGLE_THRESHOLDS) + 1
    error_bin = jnp.asarray(
        len(ANGLE_THRESHOLDS) - sum(1 * (error < threshold) for threshold in ANGLE_THRESHOLDS)
    )
    totals, counts = sum_by_group(error, valid, error_bin, bin_count)
    mean_error = Ratio(totals.sum(-1), counts.sum(-1))
    metrics = {
        "mean_error_per_image": mean_error.per_image(),
        "mean_error_pooled": mean_error,
        "rmse_pooled": RootRatio(
            sum_by_group(error**2, valid, error_bin, bin_count).total.sum(-1), mean_error.weight
        ),
    }
    for index, threshold in enumerate(ANGLE_THRESHOLDS):
        inlier_count = (counts * (np.arange(bin_count) <= index)).sum(-1)
        metrics[format_threshold_key(threshold)] = Ratio(inlier_count, mean_error.weight)
    return metrics


def format_threshold_key(threshold: float) -> str:
    """Returns the key in `normal_accuracy` of the rate of errors below `threshold` degrees."""
    return f"under_{threshold:g}_pooled".replace(".", "_")


def _has_direction(vectors: Array) -> Array:
    largest = compute_largest_component(vectors)
    return (largest >= MIN_DIRECTION_LENGTH) & (largest < jnp.inf)


def oracle_error(flows: Array, truth: Array) -> Array:
    """Computes the smallest endpoint error among the members of an ensemble.

    Args:
        flows: (..., M, 2) flow of each member, in pixels.
        truth: (..., 2) ground-truth flow, in pixels.

    Returns:
        (...) errors, in pixels. They are NaN where any member is.

    Raises:
        InputError: if the shapes do not match.
    """
    if flows.shape[:-2] + flows.shape[-1:] != truth.shape:
        raise InputError(
            "flows and truth must have shapes (..., M, 2) and (..., 2), "
            f"got {flows.shape} and {truth.shape}"
        )
    return endpoint_error(select_nearest_member(Point(flows), truth).mean, truth)


def member_variance(flows: Array) -> Array:
    """Computes the variance between the members of an ensemble, summed over x and y.

    Args:
        flows: (..., M, 2) flow of each member, in pixels.

    Returns:
        (...) variances with divisor M, in square pixels.
    """
    variance = compute_member_moments(Point(flows))[1]
    return variance[..., 0] + variance[..., 1]


def oracle_entropy(flow: Array, truth: Array) -> Array:
    """Computes the entropy of the Laplace distribution whose scales b are the true errors.

    As in the code of Ilg et al., 1e-4 is added to 2 b.

    Args:
        flow: (..., 2) predicted flow, in pixels.
        truth: (..., 2) ground-truth flow, in pixels.

    Returns:
        (...) entropies, in nats.
    """
    return Laplace(flow, jnp.log(jnp.abs(subtract_saturating(flow, truth)) + 5e-5)).entropy
