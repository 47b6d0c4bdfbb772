"""Photometric distances between (N, H, W, C) images, and edge-aware smoothness of flow.

The computation is channels-first, (N, C, H, W), because a CPU vectorises only a long last axis.
"""

import jax.numpy as jnp
from jax import Array, lax

from flowunc import ops

_LUMA_WEIGHTS = 0.299, 0.587, 0.114


def compute_l1_distance(image1: Array, image2: Array) -> Array:
    """Returns the (N, H, W) absolute difference, averaged over the channels."""
    return _average_channels(jnp.abs(_to_channels_first(image1) - _to_channels_first(image2)))


def compute_ssim_distance(image1: Array, image2: Array) -> Array:
    """Returns the (N, H, W) value (1 - SSIM) / 2 in zero-padded 3x3 windows (Wang et al., 2004).

    The two stabilising constants are those for images in [0, 1].
    """
    x, y = _to_channels_first(image1), _to_channels_first(image2)
    x, y, variance_sum, covariance = _pool_moments(
        *_pool_moments(x, y, 0 * x, 0 * x, axis=-1), axis=-2
    )
    luminance = (2 * x * y + 1e-4) / (x * x + y * y + 1e-4)
    structure = (2 * covariance + 9e-4) / (variance_sum + 9e-4)
    return _average_channels(jnp.clip((1 - luminance * structure) / 2, 0, 1))


def compute_census_distance(image1: Array, image2: Array, radius: int = 3) -> Array:
    """Returns the (N, H, W) soft Hamming distance between census transforms, per neighbour.

    This is the ternary census loss of Meister et al. (2018), for images in [0, 1]. It is invariant
    to an additive change in the brightness of a window of `2 * radius + 1` pixels a side.
    """

    def apply_census_transform(image: Array) -> Array:
        intensity = ops.materialized(255 * convert_to_greyscale(image)[..., 0])
        differences = jnp.stack(_compute_neighbour_differences(intensity, radius))
        return differences / jnp.sqrt(0.81 + differences**2)

    squared_difference = jnp.square(apply_census_transform(image1) - apply_census_transform(image2))
    return (squared_difference / (0.1 + squared_difference)).mean(0)


def convert_to_greyscale(image: Array) -> Array:
    """Converts a (..., 3) RGB image to (..., 1) luma. A (..., 1) image is returned unchanged."""
    if image.shape[-1] == 1:
        return image
    return jnp.asarray(sum(weight * image[..., i, None] for i, weight in enumerate(_LUMA_WEIGHTS)))


def compute_smoothness_loss(
    flow: Array, image: Array, *, order: int = 1, edge_sensitivity: float | Array = 10.0
) -> Array:
    """Computes the edge-aware smoothness loss of a flow.

    Args:
        flow: (N, H, W, 2) flow, in pixels.
        image: (N, H, W, C) first frame.
        order: The order of the flow's finite differences.
        edge_sensitivity: A finite difference has the weight `exp(-edge_sensitivity * g)`, where `g`
            is the image's mean absolute difference between the stencil's last two pixels.

    Returns:
        (N,) weighted absolute differences, averaged over pixels, both axes and both components.
    """
    total = jnp.zeros(())
    for axis in (-1, -2):
        image_gradient = _average_channels(jnp.abs(jnp.diff(_to_channels_first(image), axis=axis)))
        image_gradient = jnp.split(image_gradient, [order - 1], axis)[1]
        flow_gradient = _average_channels(jnp.abs(jnp.diff(_to_channels_first(flow), order, axis)))
        weight = jnp.exp(-edge_sensitivity * image_gradient)
        total += (weight * flow_gradient).sum((1, 2)) / max(flow_gradient[0].size, 1)
    return total / 2


def _pool_moments(*moments: Array, axis: int) -> tuple[Array, ...]:
    """Pools two means, the sum of their variances and their covariance over three neighbours.

    Pooling differences is exact on a constant image, where E[x^2] - E[x]^2 would be rounding noise.
    """
    moments = ops.materialized(moments)
    size, padding = moments[0].shape[axis], [(0, 0)] * 4
    padding[axis] = 1, 1
    x, y, variance_sum, covariance = (
        [lax.slice_in_dim(jnp.pad(field, padding), i, i + size, axis=axis) for i in range(3)]
        for field in moments
    )
    dx, dy = ([a - b, b - c, c - a] for a, b, c in (x, y))
    variance_of_means = sum(a * a + b * b for a, b in zip(dx, dy, strict=True)) / 3
    covariance_of_means = sum(a * b for a, b in zip(dx, dy, strict=True)) / 3
    moment_terms = x, y, [*variance_sum, variance_of_means], [*covariance, covariance_of_means]
    return tuple(jnp.asarray(sum(terms)) / 3 for terms in moment_terms)


def _to_channels_first(image: Array) -> Array:
    return jnp.moveaxis(image, -1, 1)


def _average_channels(planes: Array) -> Array:
    return jnp.asarray(sum(jnp.unstack(planes, axis=1))) / planes.shape[1]


def _compute_neighbour_differences(planes: Array, radius: int) -> list[Array]:
    """Subtracts the centre pixel from each of its neighbours in a square window."""
    height, width = planes.shape[-2:]
    padded = jnp.pad(planes, [(0, 0)] * (planes.ndim - 2) + [(radius, radius)] * 2, "edge")
    return [
        padded[..., radius + dy : radius + dy + height, radius + dx : radius + dx + width] - planes
        for dx, dy in ops.window_offsets(radius)
        if dx or dy
    ]
