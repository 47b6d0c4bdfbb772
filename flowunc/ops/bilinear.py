"""Bilinear sampling, and backward and forward warping by a flow.

Pixel coordinates have at least float32 precision.
"""

import functools
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from flowunc.ops.correlation import window_offsets
from flowunc.ops.numerics import compute_valid_flow_mask, promote_to_float32

type Border = Literal["zero", "edge"]
type _Taps = list[tuple[Array, Array]]  # The (index, weight) of two adjacent pixels along one axis.


def pixel_grid(height: int, width: int, stride: int = 1) -> Array:
    """Returns the (x, y) centres of a grid of square cells.

    Args:
        height, width: size of the grid, in cells.
        stride: side of a cell, in pixels.

    Returns:
        (height, width, 2) float32 pixel coordinates.
    """
    y, x = jnp.indices((height, width), jnp.float32)
    return jnp.stack([x, y], -1) * stride + (stride - 1) / 2


def inside(points: Array, height: int | Array, width: int | Array) -> Array:
    """Tests whether points lie within the image, which extends half a pixel past the outer centres.

    Args:
        points: (..., 2) pixel coordinates.
        height, width: size of the image, in pixels.

    Returns:
        (...) boolean mask.
    """
    x, y = points[..., 0], points[..., 1]
    return (x >= -0.5) & (x <= width - 0.5) & (y >= -0.5) & (y <= height - 0.5)


def sample(image: Array, points: Array, *, border: Border = "zero") -> Array:
    """Samples an image at arbitrary points by bilinear interpolation.

    Args:
        image: (*batch, H, W, C).
        points: (*batch, ..., 2) pixel coordinates.
        border: the value outside the image: "zero", or "edge" for that of the nearest pixel.

    Returns:
        (*batch, ..., C) values, in the dtype of `image` if that is a floating-point type.
        They are NaN at a point that is not finite.
    """
    return _map_samples(_sample_image, image, points, border)


def sample_finite(image: Array, points: Array, *, border: Border = "zero") -> Array:
    """Computes `sample` faster, for a finite `image` and finite `points`."""
    return _map_samples(_interpolate_image, image, points, border)


def _map_samples(
    function: Callable[..., Array], image: Array, points: Array, border: Border
) -> Array:
    if image.ndim > 3:
        return jax.vmap(functools.partial(_map_samples, function, border=border))(image, points)
    values = function(jnp.asarray(image), promote_to_float32(points), border)
    return jnp.asarray(values, image.dtype if jnp.issubdtype(image.dtype, jnp.floating) else None)


def _interpolate_image(image: Array, points: Array, border: Border) -> Array:
    return _sum_taps(image, *_compute_taps(points, image.shape, border))


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _sample_image(image: Array, points: Array, border: Border) -> Array:
    """Reads no pixel whose weight is zero, since 0 * NaN is NaN."""

    def redirect_taps(taps: _Taps) -> _Taps:
        return [
            (jnp.where(weight == 0, other_index, index), weight)
            for (index, weight), (other_index, _) in zip(taps, taps[::-1], strict=True)
        ]

    rows, columns = _compute_taps(points, image.shape, border)
    has_weight = (rows[0][1] + rows[1][1] > 0) & (columns[0][1] + columns[1][1] > 0)
    fill_value = jnp.where(jnp.isfinite(points[..., 0]) & jnp.isfinite(points[..., 1]), 0, jnp.nan)
    values = _sum_taps(image, redirect_taps(rows), redirect_taps(columns))
    return jnp.where(has_weight[..., None], values, fill_value[..., None])


@functools.partial(_sample_image.defjvp, symbolic_zeros=True)
def _compute_sample_jvp(border: Border, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """Reads all four pixels, because a zero weight has a non-zero derivative."""
    (image, points), (image_tangent, points_tangent) = primals, tangents
    values, terms = _sample_image(image, points, border), []
    if not isinstance(image_tangent, SymbolicZero):
        terms.append(_interpolate_image(image_tangent, points, border))
    if not isinstance(points_tangent, SymbolicZero):
        interpolate_at = functools.partial(_interpolate_image, image, border=border)
        terms.append(jax.jvp(interpolate_at, (points,), (points_tangent,))[1])
    return values, functools.reduce(jnp.add, terms) if terms else jnp.zeros_like(values)


def _sum_taps(image: Array, rows: _Taps, columns: _Taps) -> Array:
    _, width, channels = image.shape
    pixels = image.reshape(-1, channels)
    terms = [
        pixels.at[row * width + column].get(mode="promise_in_bounds", wrap_negative_indices=False)
        * (row_weight * column_weight)[..., None]
        for row, row_weight in rows
        for column, column_weight in columns
    ]
    return functools.reduce(jnp.add, terms)


def _compute_taps(points: Array, shape: tuple[int, ...], border: Border) -> tuple[_Taps, _Taps]:
    """The rows and the columns around `points`. A non-finite coordinate has zero weights."""

    def compute_axis_taps(position: Array, size: int) -> _Taps:
        lower, taps = jnp.floor(position), []
        for index, weight in ((lower, 1 - (position - lower)), (lower + 1, position - lower)):
            is_read = (index >= 0) & (index < size) if border == "zero" else jnp.isfinite(index)
            taps.append(
                (jnp.clip(index.astype(jnp.int32), 0, size - 1), jnp.where(is_read, weight, 0))
            )
        return taps

    return compute_axis_taps(points[..., 1], shape[0]), compute_axis_taps(points[..., 0], shape[1])


def warp(image2: Array, flow: Array, *, border: Border = "zero") -> Array:
    """Reconstructs frame 1 by sampling frame 2 at each pixel's position plus its flow.

    Args:
        image2: (..., H, W, C) frame 2.
        flow: (..., H, W, 2) displacement from frame 1 to frame 2, in pixels.
        border: as for `sample`.

    Returns:
        (..., H, W, C) warped image.
    """
    return sample(image2, pixel_grid(*flow.shape[-3:-1]) + flow, border=border)


def warp_finite(image2: Array, flow: Array, *, border: Border = "zero") -> Array:
    """Computes `warp` faster, for finite inputs such as a network's activations."""
    return sample_finite(image2, pixel_grid(*flow.shape[-3:-1]) + flow, border=border)


def inconsistent(
    forward: Array, backward: Array, *, relative: float = 0.01, absolute: float = 0.5
) -> Array:
    """Marks the pixels of frame 1 that leave the image or fail the forward-backward check.

    A pixel fails if its forward vector, or a backward vector that it reads, is invalid.

    Args:
        forward: (..., H, W, 2) flow from frame 1 to frame 2, in pixels.
        backward: (..., H, W, 2) flow from frame 2 to frame 1, in pixels.
        relative: tolerance of the squared mismatch, as a fraction of the sum of the two flows'
            squared lengths.
        absolute: tolerance that is added to the relative one, in square pixels.

    Returns:
        (..., H, W) boolean mask.
    """
    size = forward.shape[-3:-1]
    forward = promote_to_float32(forward)
    backward = jnp.where(
        compute_valid_flow_mask(backward)[..., None], promote_to_float32(backward), jnp.nan
    )
    warped_backward = warp(backward, forward, border="edge")
    squared_mismatch = jnp.square(forward + warped_backward).sum(-1)
    tolerance = relative * (jnp.square(forward) + jnp.square(warped_backward)).sum(-1) + absolute
    return ~((squared_mismatch <= tolerance) & inside(pixel_grid(*size) + forward, *size))


@jax.vmap
def forward_interpolate_flow(flow: Array) -> Array:
    """Extrapolates (N, H, W, 2) flow to the next frame pair, as an initial estimate.

    Each cell takes the vector whose endpoint is nearest to it. Vectors that leave the map are
    discarded. The search uses jump flooding, so its cost is linear in the cells, and on rare
    occasions it returns the second nearest vector.
    """
    height, width, _ = flow.shape
    grid = pixel_grid(height, width).reshape(-1, 2)
    endpoints = grid + flow.reshape(-1, 2)
    in_bounds = ((endpoints > 0) & (endpoints < jnp.array([width, height]))).all(-1)
    endpoints = jnp.where(in_bounds[:, None], endpoints, jnp.inf)

    def get_cell_index(points: Array) -> Array:
        cells = jnp.clip(points, 0, jnp.array([width - 1, height - 1])).astype(jnp.int32)
        return cells[..., 1] * width + cells[..., 0]

    # Of several endpoints in one cell, the nearest to its centre seeds the search.
    cell = get_cell_index(jnp.round(endpoints))
    distance = jnp.square(endpoints - grid[cell]).sum(-1)
    is_seed = in_bounds & (
        distance == jnp.full(len(grid), jnp.inf, distance.dtype).at[cell].min(distance)[cell]
    )
    source = jnp.zeros(len(grid), int).at[cell].max(jnp.where(is_seed, jnp.arange(len(grid)), 0))

    def propagate_sources(source: Array, step: Array) -> tuple[Array, None]:
        # A vector that is not a seed usually starts next to the seed of its cell.
        offsets = np.array(window_offsets(1))[:, None]
        candidates = jnp.concatenate(
            [source[get_cell_index(grid + step * offsets)], get_cell_index(grid[source] + offsets)]
        )
        nearest = jnp.square(endpoints[candidates] - grid).sum(-1).argmin(0)
        return jnp.take_along_axis(candidates, nearest[None], 0)[0], None

    steps = [2**power for power in reversed(range(max(height, width).bit_length()))]
    source, _ = jax.lax.scan(propagate_sources, source, jnp.array([1, *steps, 2, 1]))
    return jnp.where(in_bounds[source, None], flow.reshape(-1, 2)[source], 0).reshape(flow.shape)


@jax.vmap
def compute_range_map(flow: Array) -> Array:
    """Splats a weight of 1 from every pixel along (N, H, W, 2) `flow`, giving (N, H, W) sums.

    Weights are distributed bilinearly, and those of invalid or outgoing vectors are discarded.
    """
    ones = jnp.ones_like(flow[..., :1])
    return jax.linear_transpose(lambda image: warp_finite(image, flow), ones)(ones)[0][..., 0]
